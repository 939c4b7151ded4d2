"""Taking msgpack apart without decoding it."""

import enum
import secrets
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

import msgpack
from langgraph.checkpoint.serde.jsonplus import EXT_DELTA_SNAPSHOT

MSGPACK = "msgpack"

HOLE = secrets.token_hex(16)
_PACKED_HOLE = msgpack.packb(HOLE)


class Kind(enum.Enum):
    ARRAY = enum.auto()
    MAP = enum.auto()
    EXT = enum.auto()
    OTHER = enum.auto()


# By first byte: the kind of object, and the length of its header.
_HEADERS = {
    **dict.fromkeys(range(0x80, 0x90), (Kind.MAP, 1)),
    **dict.fromkeys(range(0x90, 0xA0), (Kind.ARRAY, 1)),
    **dict.fromkeys(range(0xD4, 0xD9), (Kind.EXT, 2)),
    0xC7: (Kind.EXT, 3),
    0xC8: (Kind.EXT, 4),
    0xC9: (Kind.EXT, 6),
    0xDC: (Kind.ARRAY, 3),
    0xDD: (Kind.ARRAY, 5),
    0xDE: (Kind.MAP, 3),
    0xDF: (Kind.MAP, 5),
}


def header(data: bytes, start: int = 0) -> tuple[Kind, int]:
    """The kind of the object at `start`, and where its contents begin."""
    kind, length = _HEADERS.get(data[start], (Kind.OTHER, 0)) if start < len(data) else (Kind.OTHER, 0)
    return kind, start + length


def ext_code(data: bytes, start: int = 0) -> int | None:
    kind, contents = header(data, start)
    return data[contents - 1] if kind is Kind.EXT and contents <= len(data) else None


def is_snapshot(data: bytes) -> bool:
    return ext_code(data) == EXT_DELTA_SNAPSHOT


def count(data: bytes, start: int = 0) -> int:
    """How many objects the array or map at `start` holds. A map's keys count too."""
    kind, contents = header(data, start)
    length = int.from_bytes(data[start + 1 : contents]) if contents > start + 1 else data[start] & 0x0F
    return length * 2 if kind is Kind.MAP else length


def members(data: bytes) -> list[bytes]:
    """The objects in an array or map. Raises ValueError if it is damaged."""
    return _cut(data, header(data)[1], count(data), 1)


def runs(data: bytes, start: int, objects: int, length: int) -> Iterator[tuple[int, bytes]]:
    """The objects that fill `data` from `start`, in runs of `length`, each with how many it has."""
    lengths = (min(length, left) for left in range(objects, 0, -length))
    return zip(lengths, _cut(data, start, objects, length), strict=True)


def _cut(data: bytes, start: int, objects: int, every: int) -> list[bytes]:
    unpacker = _reader(memoryview(data)[start:])
    skip, tell = unpacker.skip, unpacker.tell
    try:
        ends = [start, *[skip() or start + tell() for _ in range(objects)]]
    except msgpack.UnpackException as error:
        raise ValueError("truncated msgpack") from error
    if ends[-1] != len(data):
        raise ValueError("trailing bytes after msgpack")
    return [data[begin:end] for begin, end in pairwise([*ends[:-1:every], len(data)])]


def lift_map(data: bytes, key: str) -> tuple[bytes, dict[str, bytes]]:
    """Empty the map under `key` in the map `data`. Returns what is left, and the entries taken out."""
    unpacker = _reader(data)
    for _ in range(unpacker.read_map_header()):
        if unpacker.unpack() == key:
            start, entries = unpacker.tell(), {}
            for _ in range(unpacker.read_map_header()):
                name, begin = unpacker.unpack(), unpacker.tell()
                unpacker.skip()
                entries[name] = data[begin : unpacker.tell()]
            return data[:start] + b"\x80" + data[unpacker.tell() :], entries
        unpacker.skip()
    return data, {}


def filled(data: bytes, objects: Sequence[bytes]) -> bytes:
    """`data` with `objects` where it was packed with `HOLE`s. An ormsgpack `Fragment` would parse each again."""
    first, *rest = data.split(_PACKED_HOLE)
    return b"".join([first, *chain.from_iterable(zip(objects, rest, strict=True))])


def array_header(length: int) -> bytes:
    header: bytes = msgpack.Packer(buf_size=8).pack_array_header(length)
    return header


def _reader(data: bytes | memoryview) -> msgpack.Unpacker:
    unpacker = msgpack.Unpacker(max_buffer_size=max(len(data), 1))
    unpacker.feed(data)
    return unpacker
