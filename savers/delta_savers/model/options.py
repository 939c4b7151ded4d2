"""Checking the options that the savers share."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypedDict

from delta_cache import Cache, MemoryCache, RedisCache
from delta_cache.base import whole_number
from delta_savers.model.errors import SettingError
from delta_savers.model.marker import Mode

DEFAULT_FREQUENCY = 10
DEFAULT_POOL_SIZE = 10
DEFAULT_TIMEOUT = 30.0
_LONGEST_WAIT_SECONDS = 7 * 86400


class Options(TypedDict, total=False):
    """What every saver on one of our stores takes. `DeltaSaver` says what each means."""

    mode: Mode
    snapshot_frequency: int | None
    cache: Cache | str | None
    compact: bool
    read_only: bool
    timeout: float


def check_names(options: Mapping[str, object]) -> None:
    for name in options.keys() - Options.__annotations__:
        meant = get_close_matches(name, [*Options.__annotations__, "serde"], 1)
        raise TypeError(f"Unknown option {name!r}" + (f"; did you mean {meant[0]!r}?" if meant else ""))


def check_seconds(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value <= _LONGEST_WAIT_SECONDS:
        raise SettingError(f"{name} must be a number of seconds above 0 and up to a week, not {value!r}")
    return float(value)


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
