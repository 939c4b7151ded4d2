"""Taking msgpack apart without decoding it."""

import enum
from itertools import pairwise
from typing import NamedTuple

import msgpack
from langgraph.checkpoint.serde.jsonplus import EXT_DELTA_SNAPSHOT

MSGPACK = "msgpack"


class Blob(NamedTuple):
    """A serialized value, as `dumps_typed` returns it."""

    type: str
    data: bytes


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


def members(data: bytes, start: int = 0) -> list[bytes]:
    """The objects in the array or map that fills `data` from `start`. Raises ValueError if it is damaged."""
    contents = header(data, start)[1]
    unpacker = _reader(memoryview(data)[contents:])
    skip, tell = unpacker.skip, unpacker.tell
    try:
        ends = [contents, *[skip() or contents + tell() for _ in range(count(data, start))]]
    except msgpack.UnpackException as error:
        raise ValueError("truncated msgpack") from error
    if ends[-1] != len(data):
        raise ValueError("trailing bytes after msgpack")
    return [data[begin:end] for begin, end in pairwise(ends)]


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


def array_header(length: int) -> bytes:
    header: bytes = msgpack.Packer(buf_size=8).pack_array_header(length)
    return header


def _reader(data: bytes | memoryview) -> msgpack.Unpacker:
    unpacker = msgpack.Unpacker(max_buffer_size=max(len(data), 1))
    unpacker.feed(data)
    return unpacker
