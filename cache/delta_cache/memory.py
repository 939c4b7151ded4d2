"""The in-process backend."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from delta_cache.base import Cache, Found, Groups, whole_number
from delta_cache.bounded import Bounded
from delta_cache.process import PerProcess

_RECORD_OVERHEAD = 160
_OWN_LEASE = "memory-"

_leases = map(f"{_OWN_LEASE}{{}}".format, itertools.count())


def is_own(lease: str) -> bool:
    """Whether the lease was made in this process, and not taken over from a shared cache."""
    return lease.startswith(_OWN_LEASE)


@dataclass(slots=True, weakref_slot=True)
class Entry:
    key: str
    size: int = 0
    born: float = field(default_factory=time.monotonic)
    lease: str = field(default_factory=_leases.__next__)
    groups: dict[str, dict[str, bytes]] = field(default_factory=dict)
    newest: str = ""
    record_bytes: int = 0


E = TypeVar("E", bound=Entry)


class LocalCache(Cache, Generic[E]):
    """A cache in this process. A subclass may keep more in an entry, under the same bounds."""

    name = "memory"
    blocking = False

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        super().__init__()
        self.max_entries = whole_number("max_entries", max_entries, 0)
        self.max_bytes = whole_number("max_bytes", max_bytes, 0)
        self._entries: PerProcess[Bounded[E]] = PerProcess(partial(Bounded, max_entries, max_bytes, self._dropped))

    def of(self, key: str) -> E:
        """The entry, which is made if there is none."""
        entries = self._entries()
        with entries.lock:
            if (entry := entries.get(key)) is None:
                entries.add(entry := self._new_entry(key))
            return entry

    def read(self, key: str, groups: Collection[str]) -> Found:
        with self._entries().lock:
            entry = self.of(key)
            return Found(entry.lease, {name: entry.groups[name].copy() for name in groups if name in entry.groups})

    def write(self, key: str, groups: Groups, lease: str, replace: Collection[str]) -> None:
        entries = self._entries()
        with entries.lock:
            if (entry := entries.get(key)) is None or entry.lease != lease:
                return
            growth = 0
            for group, records in groups.items():
                held = entry.groups.setdefault(group, {})
                while held and group in replace:
                    growth -= len(held.popitem()[1]) + _RECORD_OVERHEAD
                for name, record in records.items():
                    growth += len(record) - (len(held[name]) if name in held else -_RECORD_OVERHEAD)
                    held[name] = record
                    entry.newest = max(entry.newest, name)
            entry.record_bytes += growth
            entries.resize(entry, entry.size + growth)

    def replace_lease(self, key: str, old: str, new: str | None = None) -> None:
        """If the entry's lease is still `old`, drop its records, and give it the lease `new` or one of its own."""
        entries = self._entries()
        with entries.lock:
            if (entry := entries.get(key)) and entry.lease == old != new:
                entries.resize(entry, entry.size - entry.record_bytes)
                entry.lease, entry.groups, entry.newest, entry.record_bytes = new or next(_leases), {}, "", 0

    def invalidate(self, key: str, after: str | None = None) -> None:
        entries = self._entries()
        with entries.lock:
            if after is None:
                entries.remove(key)
            elif entry := entries.get(key):
                if entry.newest > after:
                    self.replace_lease(key, entry.lease)
                entry.lease = next(_leases)

    def stats(self) -> dict[str, int]:
        entries = self._entries()
        with entries.lock:
            sizes = [entry.record_bytes for entry in entries.values() if entry.groups]
        return super().stats() | {"entries": len(sizes), "bytes": sum(sizes)}

    @abstractmethod
    def _new_entry(self, key: str) -> E: ...

    def _dropped(self, entry: E, evicted: bool) -> None:
        if evicted and entry.groups:
            self.count("evictions")


class MemoryCache(LocalCache[Entry]):
    """Keeps the history of up to `max_entries` threads in up to `max_bytes`, for ten minutes at most.

    Savers can share one. It has these bounds of its own, apart from any saver's `memory_limit`.
    """

    def __init__(self, max_entries: int = 128, max_bytes: int = 512 * 2**20) -> None:
        super().__init__(max_entries, max_bytes)

    def _new_entry(self, key: str) -> Entry:
        return Entry(key)

    def __repr__(self) -> str:
        return f"MemoryCache(max_entries={self.max_entries}, max_bytes={self.max_bytes})"
