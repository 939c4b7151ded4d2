"""The contract between the history layer and a backend."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from delta_cache.process import PerProcess

COUNTERS = ("hits", "misses", "evictions", "entries", "compose_hits", "full_walks", "errors", "bytes")

Groups = Mapping[str, Mapping[str, bytes]]
"""Records by id, in named groups."""


class Found(NamedTuple):
    lease: str
    groups: Groups


@lru_cache(4096)
def digest(*names: str) -> str:
    """A fixed-width key that shows none of `names` and is different for each sequence of them."""
    return hashlib.blake2b(ascii(names).encode(), digest_size=16).hexdigest()


def whole_number(name: str, value: object, minimum: int) -> int:
    if type(value) is not int or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return value


class Cache(ABC):
    """One entry per conversation thread. An entry has groups, and a group has records by id.

    Only `read` may create an entry, and it returns the entry's lease. Invalidating ends the lease, so
    whatever was read from the database before a delete cannot be written here after it.
    """

    name: str
    blocking: bool

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._counting = PerProcess(threading.Lock)

    @abstractmethod
    def read(self, key: str, groups: Collection[str]) -> Found:
        """The records in `groups`. A group with none is left out."""

    @abstractmethod
    def write(self, key: str, groups: Groups, lease: str, replace: Collection[str]) -> None:
        """Add records to an existing entry, emptying the groups in `replace` first.

        Nothing is written unless `lease` is still the entry's. This must not wait for another machine.
        """

    @abstractmethod
    def invalidate(self, key: str, after: str | None = None) -> None:
        """End the lease and drop the entry; with `after`, drop it only if it has a greater record id."""

    def ping(self) -> bool:
        """Whether the backend answers now."""
        return True

    def count(self, *counters: str) -> None:
        with self._counting():
            for counter in counters:
                self._counts[counter] += 1

    def stats(self) -> dict[str, int]:
        return {name: self._counts[name] for name in COUNTERS}

    def close(self) -> None:  # noqa: B027
        """Release connections, if the backend has any of its own."""
