"""Checking the options that the savers share."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from difflib import get_close_matches
from typing import Any, TypedDict

from delta_cache import Cache, RedisCache
from delta_cache.base import whole_number
from delta_savers.model.errors import SettingError
from delta_savers.model.marker import Mode

DEFAULT_FREQUENCY = 10
DEFAULT_POOL_SIZE = 10
DEFAULT_TIMEOUT = 30.0
DEFAULT_MEMORY_LIMIT = 128 * 2**20
_SMALLEST_MEMORY_LIMIT = 2**16
_LONGEST_WAIT_SECONDS = 7 * 86400
_LONGEST_AGE = timedelta(days=365_000)
_UNITS = {"s": "second", "m": "minute", "h": "hour", "d": "day", "w": "week"}
_UNIT_NAMES = {name: unit for letter, unit in _UNITS.items() for name in (letter, unit, f"{unit}s")}
_UNIT_NAMES |= {"sec": "second", "min": "minute"}


@dataclass(frozen=True)
class Retention:
    """What a saver deletes by itself, in the background. docs/retention.md has the details.

    keep_last: How many checkpoints each namespace of a thread keeps.
    idle: Delete a thread whose newest checkpoint is older than this.
    keep_interrupted: Spare the idle threads that wait at an interrupt.
    grace: The wait between finding something to delete and deleting it, in which workers mark what their runs use.
    """

    keep_last: int | None = None
    idle: timedelta | None = None
    _: KW_ONLY
    keep_interrupted: bool = True
    grace: timedelta = timedelta(seconds=10)

    def __post_init__(self) -> None:
        if self.keep_last is not None:
            check_number("keep_last", self.keep_last)
        if self.idle is not None:
            _check_age("idle", self.idle, _LONGEST_AGE)
        _check_age("grace", self.grace, timedelta(seconds=_LONGEST_WAIT_SECONDS))
        check_flag("keep_interrupted", self.keep_interrupted)


def describe_retention(retention: Retention | None) -> dict[str, Any] | None:
    """The policy in values that JSON can hold."""
    if not (policy := check_retention(retention)):
        return None
    return {
        "keep_last": policy.keep_last,
        "idle_seconds": policy.idle.total_seconds() if policy.idle else None,
        "keep_interrupted": policy.keep_interrupted,
        "grace_seconds": policy.grace.total_seconds(),
    }


def _check_age(name: str, value: Any, longest: timedelta) -> None:
    if not isinstance(value, timedelta) or not timedelta(0) < value <= longest:
        raise SettingError(f"{name} must be a timedelta above zero and up to {longest.days:,} days, not {value!r}")


def parse_duration(name: str, text: str) -> timedelta:
    """A duration as people type it: `90m`, `1.5h`, `30 days`. A capital `M` is refused, as it may mean months."""
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) *([A-Za-z]+)", text.strip())
    if not found or found[2] == "M" or found[2].lower() not in _UNIT_NAMES:
        raise SettingError(f"{name} takes a number and s, m, h, d or w, such as 30d; not {text!r}")
    return timedelta(**{f"{_UNIT_NAMES[found[2].lower()]}s": float(found[1])})


class Options(TypedDict, total=False):
    """What every saver on one of our stores takes. `DeltaSaver` says what each means."""

    mode: Mode
    snapshot_frequency: int | None
    cache: Cache | str | None
    compact: bool
    read_only: bool
    timeout: float
    retention: Retention | None
    memory_limit: int | str


def check_names(options: Mapping[str, object]) -> None:
    for name in options.keys() - Options.__annotations__:
        meant = get_close_matches(name, [*Options.__annotations__, "serde"], 1)
        raise TypeError(f"Unknown option {name!r}" + (f"; did you mean {meant[0]!r}?" if meant else ""))


def check_seconds(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value <= _LONGEST_WAIT_SECONDS:
        raise SettingError(f"{name} must be a number of seconds above 0 and up to a week, not {value!r}")
    return float(value)


def check_size(name: str, value: Any) -> int:
    """Bytes, from a number or from a size as people type it: `128MiB`, `128Mi`, `256 MB`, `1.5g`."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not found:
        raise SettingError(f"{name} takes a number of bytes, or a size such as 128MiB or 1GB; not {value!r}")
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    if float(found[1]) and size < _SMALLEST_MEMORY_LIMIT:
        raise SettingError(f"{name} must be 0 or at least 64KiB, and a bare number counts bytes; not {value!r}")
    return size


def check_retention(retention: Any) -> Retention | None:
    """None if it would delete nothing."""
    if retention is not None and not isinstance(retention, Retention):
        raise SettingError(f"retention must be a Retention or None, not {type(retention).__name__}")
    return retention if retention and (retention.keep_last or retention.idle) else None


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


def resolve_cache(cache: Any, memory: Cache, required: bool = False) -> Cache | None:
    """`memory` is the cache that the word "memory" stands for."""
    if isinstance(cache, Cache):
        return None if getattr(cache, "max_entries", None) == 0 and not required else cache
    if cache is None and not required:
        return None
    if cache == "memory":
        return memory
    if isinstance(cache, str) and scheme_of(cache) in ("redis", "rediss", "unix"):
        try:
            return RedisCache(cache.strip())
        except ValueError as error:
            raise SettingError(str(error)) from None
    found = type(cache).__name__
    if isinstance(cache, str):
        found = repr(cache) if cache.isalnum() else f"a URL with scheme {scheme_of(cache)!r}"
    raise SettingError(f"cache must be 'memory', a redis:// URL, a MemoryCache, a RedisCache or None, not {found}")
