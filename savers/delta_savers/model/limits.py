"""What can be stored exactly. Anything else is refused here, before a write."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from delta_savers.model.errors import InputError

# Postgres refuses an index row over 2,704 bytes; these leave room for the rest of each key.
MAX_ID_BYTES = 1024
MAX_NAMESPACE_BYTES = 1024
MAX_SHORT_ID_BYTES = 256
MAX_VALUE_BYTES = 256 * 2**20
# SQLite takes no row, and Postgres no statement, of a gigabyte.
MAX_CALL_BYTES = 768 * 2**20
MAX_METADATA_BYTES = 16 * 2**20

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def checked_text(name: str, value: object, limit: int | None = None) -> str:
    """`value` as the text that a database will keep unchanged."""
    if type(value) is str and value.isascii() and "\0" not in value and (limit is None or len(value) <= limit):
        return value
    if value is None:
        raise InputError(f"{name} is missing")
    text = str(value)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InputError(f"{name} holds a lone surrogate, which is not valid Unicode") from None
    if "\0" in text:
        raise InputError(f"{name} holds a NUL character, which a database cannot keep in text")
    if limit is not None and size > limit:
        raise InputError(f"{name} is {size:,} bytes long; the limit is {limit:,}")
    return text


def checked_size(name: str, size: int) -> int:
    if size > MAX_CALL_BYTES:
        raise InputError(f"{name} add up to over {size:,} bytes; the limit is {MAX_CALL_BYTES:,}")
    return size


@lru_cache(1024, typed=True)
def checked_channel(channel: object) -> str:
    """`str` would turn a member of a string enum into its name, where the checkpoint's JSON holds its value."""
    return checked_text("a channel's name", str.__str__(channel) if isinstance(channel, str) else channel)


def checked_json(name: str, mapping: Mapping[str, Any]) -> str:
    """`mapping` as JSON that both SQLite and Postgres keep unchanged."""
    try:
        return _json(name, mapping)
    except InputError:
        for key, value in mapping.items():
            _json(f"{name} {key!r:.80}", {key: value})
        raise


def _json(name: str, value: object) -> str:
    try:
        text = _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be stored as JSON: {error}") from None
    if "\\u0000" in text:
        checked_text(name, text.replace("\\\\", "").replace("\\u0000", "\0"))
    return checked_text(name, text, MAX_METADATA_BYTES)
