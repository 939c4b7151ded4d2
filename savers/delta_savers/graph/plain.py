"""Plain data: the values that come back from storage as they went in, whatever the serializer's allowlist."""

import copy
import pickle
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID

import ormsgpack

T = TypeVar("T")

# Each of these options sends a kind of value to `_extension`, where msgpack would have changed its type.
_OPTIONS = (
    ormsgpack.OPT_NON_STR_KEYS
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_SET, _FROZENSET, _SCALAR = range(3)


def pack(value: Any) -> bytes | None:
    """Bytes that are equal for equal plain data of equal types, or None for anything else. They are never stored."""
    try:
        packed = _packb(value)
    except ormsgpack.MsgpackEncodeError:
        return None
    # No option covers the keys of a dict: a date or a UUID there turns into a string.
    return packed if unpack(packed) == value else None


def unpack(packed: bytes) -> Any:
    return ormsgpack.unpackb(packed, ext_hook=_from_extension, option=ormsgpack.OPT_NON_STR_KEYS)


def matches(value: Any, packed: bytes) -> bool:
    """Whether `value` packs to these bytes. Raises `TypeError` if it holds what cannot be packed."""
    return _packb(value) == packed


def copy_if_plain(value: T) -> T:
    return value if pack(value) is None else copy.deepcopy(value)


def _packb(value: Any) -> bytes:
    return ormsgpack.packb(value, default=_extension, option=_OPTIONS)


def _extension(value: Any) -> ormsgpack.Ext:
    kind = type(value)
    if kind in (set, frozenset):
        return ormsgpack.Ext(_SET if kind is set else _FROZENSET, _packb(sorted(map(_packb, value))))
    # LangGraph stores a time zone as its offset.
    if kind in (date, timedelta, Decimal, UUID) or (kind is datetime and value.tzinfo in (None, UTC)):
        return ormsgpack.Ext(_SCALAR, pickle.dumps(value))
    raise TypeError(kind)


def _from_extension(code: int, data: bytes) -> Any:
    if code == _SCALAR:
        return pickle.loads(data)
    return (set if code == _SET else frozenset)(map(unpack, unpack(data)))
