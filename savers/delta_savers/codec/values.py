"""Values to bytes and back, as the saver's serializer would do it, only faster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import EXT_DELTA_SNAPSHOT, EXT_PYDANTIC_V2, JsonPlusSerializer

from delta_savers.codec import lists, messages, wire
from delta_savers.codec.lists import Slot
from delta_savers.codec.memo import Memos
from delta_savers.codec.models import Models
from delta_savers.codec.wire import MSGPACK
from delta_savers.model import upstream
from delta_savers.model.errors import InputError, StorageError
from delta_savers.model.limits import MAX_VALUE_BYTES
from delta_savers.model.rows import Blob
from delta_savers.model.upstream import MSGPACK_OPTIONS, DeltaSnapshot

_RAW = (bytes, bytearray)
_NONE = Blob(*JsonPlusSerializer().dumps_typed(None))


def _default(value: Any) -> Any:
    return messages.encode(value) or upstream.msgpack_default(value)


_pack = partial(ormsgpack.packb, default=_default, option=MSGPACK_OPTIONS)


def _decoder(official: Callable[[int, bytes], Any], models: Models | None = None) -> Callable[[bytes], Any]:
    def extension(code: int, payload: bytes) -> Any:
        if code == EXT_PYDANTIC_V2:
            if payload.startswith(messages.PREFIXES) and (message := messages.decode(payload)) is not None:
                return message
            if models:
                return models.decode(payload, decode)
        return DeltaSnapshot(decode(payload)) if code == EXT_DELTA_SNAPSHOT else official(code, payload)

    decode = partial(ormsgpack.unpackb, ext_hook=extension, option=ormsgpack.OPT_NON_STR_KEYS)
    return decode


class Codec:
    """Splits a serializer in two: `dump` and `load` for plain bytes, `encrypt` and `decrypt` for encryption.

    A serializer that is not exactly LangGraph's is *opaque*: all work is left to it.
    """

    def __init__(self, serde: SerializerProtocol, memos: Memos | None = None) -> None:
        self.serde = serde
        self.memos = memos or Memos()
        self.cipher = serde.cipher if type(serde) is EncryptedSerializer else None
        self.plain = serde.serde if type(serde) is EncryptedSerializer else serde
        self._official = upstream.ext_hook(self.plain) if type(self.plain) is JsonPlusSerializer else None
        self._decode = _decoder(self._official) if self._official else None
        self.opaque = self._official is None

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec, (self.serde, self.memos)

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
        if self._decode is None or blob.type != MSGPACK:
            return self.plain.loads_typed(blob)
        if slot is not None and self._official:
            start = wire.header(blob.data)[1] if wire.is_snapshot(blob.data) else 0
            if lists.holds_long(blob.data, start):
                items = lists.load(blob.data, start, slot, self.memos, _decoder(self._official, Models(self._official)))
                return DeltaSnapshot(items) if start else items
        return self._decode(blob.data)

    def encrypt(self, blob: Blob) -> Blob:
        if self.cipher is None:
            return blob
        cipher_name, data = self.cipher.encrypt(blob.data)
        return Blob(f"{blob.type}+{cipher_name}", bytes(data))

    def decrypt(self, blob: Blob) -> Blob:
        if "+" not in blob.type or (self.cipher is None and self.opaque):
            return blob
        if self.cipher is None:
            raise StorageError(f"The data is encrypted ({blob.type}): open it with the serde= that wrote it")
        plain_type, _, cipher_name = blob.type.partition("+")
        return Blob(plain_type, self.cipher.decrypt(cipher_name, blob.data))

    def _dump(self, value: Any, slot: Slot | None) -> Blob:
        if value is None and not self.opaque:
            return _NONE
        if not (self.opaque or isinstance(value, _RAW)):
            try:
                if type(value) is DeltaSnapshot:
                    return Blob(MSGPACK, ormsgpack.packb(ormsgpack.Ext(EXT_DELTA_SNAPSHOT, _pack(value.value))))
                if slot and lists.is_long(value):
                    return Blob(MSGPACK, lists.dump(value, slot, self.memos, _pack))
                return Blob(MSGPACK, _pack(value))
            except TypeError:
                pass  # the official serializer has the right error, or a pickle fallback
        kind, data = self.plain.dumps_typed(value)
        return Blob(kind, bytes(data))
