"""Values to bytes and back, as the saver's serializer would do it, only faster."""

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any, NamedTuple

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import EXT_DELTA_SNAPSHOT, EXT_PYDANTIC_V2, JsonPlusSerializer

from delta_savers import _upstream
from delta_savers._upstream import MSGPACK_OPTIONS, DeltaSnapshot
from delta_savers.codec import messages, wire
from delta_savers.codec.memo import Memos
from delta_savers.codec.wire import MSGPACK, Blob
from delta_savers.errors import InputError, StorageError
from delta_savers.limits import MAX_VALUE_BYTES

_LONG_LIST = 16
_BLOCK = 32
_TEMPLATE_OVERHEAD = 500


class Slot(NamedTuple):
    """Where a value belongs. The next value there will be mostly the same."""

    thread_id: str
    ns: str
    channel: str

    @property
    def name(self) -> str:
        return f"{self.ns.partition(':')[0]}|{self.channel}"


def _default(value: Any) -> Any:
    return messages.encode(value) or _upstream.msgpack_default(value)


def _pack(value: Any) -> bytes:
    return ormsgpack.packb(value, default=_default, option=MSGPACK_OPTIONS)


class _Decoder:
    def __init__(self, official: Callable[[int, bytes], Any]) -> None:
        self._official = official

    def unpack(self, data: bytes) -> Any:
        return ormsgpack.unpackb(data, ext_hook=self._ext, option=ormsgpack.OPT_NON_STR_KEYS)

    def _ext(self, code: int, payload: bytes) -> Any:
        if code == EXT_PYDANTIC_V2 and (message := messages.decode(payload)) is not None:
            return message
        if code == EXT_DELTA_SNAPSHOT:
            return DeltaSnapshot(self.unpack(payload))
        return self._official(code, payload)


class Codec:
    """Splits a serializer in two: `dump` and `load` for plain bytes, `seal` and `unseal` for encryption.

    A serializer that is not exactly LangGraph's is *opaque*: all work is left to it.
    """

    def __init__(self, serde: SerializerProtocol, memos: Memos | None = None) -> None:
        self.serde = serde
        self.memos = memos or Memos()
        self.cipher = serde.cipher if type(serde) is EncryptedSerializer else None
        self.plain = serde.serde if type(serde) is EncryptedSerializer else serde
        official = _upstream.ext_hook(self.plain) if type(self.plain) is JsonPlusSerializer else None
        self._decoder = _Decoder(official) if official else None
        self.opaque = official is None

    def dump(self, value: Any, name: str, slot: Slot | None = None) -> Blob:
        """`value` as plain bytes. `name` says what it is, should it be refused."""
        try:
            blob = self._dump(value, slot)
        except (TypeError, RecursionError) as error:
            if "recursion" not in str(error).lower():
                error.add_note(f"while serializing {name}")
                raise
            raise InputError(f"{name} is nested more than 250 levels deep, or contains itself") from None
        if len(blob.data) > MAX_VALUE_BYTES:
            raise InputError(f"{name} is {len(blob.data):,} bytes long; the limit is {MAX_VALUE_BYTES:,}")
        return blob

    def load(self, blob: Blob, slot: Slot | None = None) -> Any:
        """A new object, which shares nothing mutable with any other."""
        if self._decoder is None or blob.type != MSGPACK:
            return self.plain.loads_typed(blob)
        if slot is not None:
            start = wire.header(blob.data)[1] if wire.is_snapshot(blob.data) else 0
            if (items := self._load_messages(blob.data, start, slot, self._decoder)) is not None:
                return DeltaSnapshot(items) if start else items
        return self._decoder.unpack(blob.data)

    def seal(self, blob: Blob) -> Blob:
        if self.cipher is None:
            return blob
        cipher_name, data = self.cipher.encrypt(blob.data)
        return Blob(f"{blob.type}+{cipher_name}", data)

    def unseal(self, blob: Blob) -> Blob:
        if "+" not in blob.type or (self.cipher is None and self.opaque):
            return blob
        if self.cipher is None:
            raise StorageError(f"The data is encrypted ({blob.type}): open it with the serde= that wrote it")
        plain_type, _, cipher_name = blob.type.partition("+")
        return Blob(plain_type, self.cipher.decrypt(cipher_name, blob.data))

    def _dump(self, value: Any, slot: Slot | None) -> Blob:
        if not (self.opaque or value is None or isinstance(value, bytes | bytearray)):
            try:
                if type(value) is DeltaSnapshot:
                    snapshot = ormsgpack.Ext(EXT_DELTA_SNAPSHOT, self._pack(value.value, slot))
                    return Blob(MSGPACK, ormsgpack.packb(snapshot))
                return Blob(MSGPACK, self._pack(value, slot))
            except TypeError:
                pass  # the official serializer has the right error, or a pickle fallback
        kind, data = self.plain.dumps_typed(value)
        return Blob(kind, bytes(data))

    def _pack(self, value: Any, slot: Slot | None) -> bytes:
        """A long list of messages is encoded in blocks, and a block that has not changed is not encoded again."""
        if not (slot and type(value) is list and len(value) >= _BLOCK and type(value[0]) in messages.SHAPES):
            return _pack(value)
        memo = self.memos.of(slot.thread_id)
        known, blocks, parts = memo.blocks.get(slot.name, {}), {}, [wire.array_header(len(value))]
        for start in range(0, len(value), _BLOCK):
            block = value[start : start + _BLOCK]
            mark = messages.fingerprint(block) if len(block) == _BLOCK else None
            if mark is None or (encoded := known.get(mark)) is None:
                encoded = (packed := _pack(block))[wire.header(packed)[1] :]
                # A node may have changed a message meanwhile.
                mark = mark if mark and mark == messages.fingerprint(block) else None
            parts.append(encoded)
            if mark:
                blocks[mark] = encoded
        memo.blocks[slot.name] = blocks
        self.memos.weigh(memo, ("blocks", slot.name), sum(map(len, blocks.values())))
        return b"".join(parts)

    def _load_messages(self, data: bytes, start: int, slot: Slot, decoder: _Decoder) -> list[Any] | None:
        """A long list of messages, copied from the templates of the last one. None for any other value."""
        kind, first = wire.header(data, start)
        if kind is not wire.Kind.ARRAY or wire.count(data, start) < _LONG_LIST:
            return None
        if wire.ext_code(data, first) != EXT_PYDANTIC_V2:
            return None
        memo = self.memos.of(slot.thread_id)
        if (known := memo.templates.get(slot.name)) is None:
            memo.templates[slot.name] = []  # templates pay off only for a thread that is read again
            return None
        items = wire.members(data, start)
        templates = [
            template if template and template.encoded == item else messages.template(item)
            for item, template in zip(items, chain(known, repeat(None)), strict=False)
        ]
        # History is read newest first, and the newest list is the one that the next turn needs.
        if templates != known[: len(templates)]:
            memo.templates[slot.name] = templates
            self.memos.weigh(memo, ("templates", slot.name), 2 * len(data) + _TEMPLATE_OVERHEAD * len(templates))
        regular = list(filter(None, templates))
        if len(regular) == len(items):
            return messages.copies(regular)
        copies = iter(messages.copies(regular))
        return [next(copies) if t else decoder.unpack(item) for t, item in zip(templates, items, strict=True)]
