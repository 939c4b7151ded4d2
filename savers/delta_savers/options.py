"""Checking the options that the savers share."""

import re
from typing import Any, TypedDict

from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_cache import Cache, MemoryCache, RedisCache
from delta_cache.base import whole_number
from delta_savers.errors import SettingError
from delta_savers.mode.marker import Mode

DEFAULT_FREQUENCY = 10


class GateOptions(TypedDict, total=False):
    mode: Mode
    snapshot_frequency: int | None
    cache: Cache | str | None
    serde: SerializerProtocol | None


class Options(GateOptions, total=False):
    compact: bool
    read_only: bool


def check_mode(mode: Any) -> Mode:
    if mode not in ("full", "delta"):
        raise SettingError(f"mode must be 'full' or 'delta', not {mode!r}")
    return "full" if mode == "full" else "delta"


def check_number(name: str, value: Any, minimum: int = 1) -> int:
    try:
        return whole_number(name, value, minimum)
    except ValueError as error:
        raise SettingError(str(error)) from None


def check_flag(name: str, value: Any) -> bool:
    if type(value) is not bool:
        raise SettingError(f"{name} must be True or False, not {value!r}")
    return value


def scheme_of(url: str) -> str:
    """The scheme alone, which is all of a URL that is safe to repeat."""
    return found[1].lower() if (found := re.match(r"\s*([A-Za-z][\w+.-]*)://", url)) else ""


def made_for_saver(cache: Cache | None, given: object) -> bool:
    """Whether the cache is the saver's to close: it was made from `given` or from a config, not passed in."""
    return cache is not None and (cache is not given or cache._made_for_saver)


def resolve_cache(cache: Any, required: bool = False) -> Cache | None:
    if isinstance(cache, Cache):
        return None if getattr(cache, "max_entries", None) == 0 and not required else cache
    if cache is None and not required:
        return None
    if cache == "memory":
        return MemoryCache()
    if isinstance(cache, str) and scheme_of(cache) in ("redis", "rediss", "unix"):
        try:
            return RedisCache(cache.strip())
        except ValueError as error:
            raise SettingError(str(error)) from None
    found = type(cache).__name__
    if isinstance(cache, str):
        found = repr(cache) if cache.isalnum() else f"a URL with scheme {scheme_of(cache)!r}"
    raise SettingError(f"cache must be 'memory', a redis:// URL, a MemoryCache, a RedisCache or None, not {found}")
