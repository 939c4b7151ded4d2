"""The in-process backend."""

import itertools
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from delta_cache.base import Cache, Found, Lanes, whole_number
from delta_cache.bounded import Bounded
from delta_cache.process import PerProcess

_RECORD_OVERHEAD = 160
# Pressure rises by one when a full cache misses and falls by two when it hits, so it stays high below one hit in three.
_THRASHING = 256

_leases = map(str, itertools.count())


@dataclass(slots=True)
class _Entry:
    lease: str = field(default_factory=_leases.__next__)
    born: float = field(default_factory=time.monotonic)
    lanes: dict[str, dict[str, bytes]] = field(default_factory=dict)
    newest: str = ""
    size: int = 0


class MemoryCache(Cache):
    """Keeps the history of up to `max_entries` threads in up to `max_bytes`, for ten minutes at most."""

    name = "memory"
    blocking = False

    def __init__(self, max_entries: int = 128, max_bytes: int = 512 * 2**20) -> None:
        super().__init__()
        self.max_entries = whole_number("max_entries", max_entries, 0)
        self.max_bytes = whole_number("max_bytes", max_bytes, 0)
        self._entries: PerProcess[Bounded[_Entry]] = PerProcess(partial(Bounded, max_bytes, max_entries))
        self._pressure = 0
        self._turned_away: deque[str] = deque(maxlen=min(max_entries, _THRASHING))

    def read(self, key: str, lanes: Collection[str]) -> Found:
        entries = self._entries()
        with entries.lock:
            if entry := entries.get(key):
                self._pressure = max(self._pressure - 2, 0)
            elif self._admits(key, entries.usage()[0]):
                entries.set(key, entry := _Entry())
            else:
                return Found(next(_leases), {})
            return Found(entry.lease, {lane: entry.lanes[lane].copy() for lane in lanes if lane in entry.lanes})

    def _admits(self, key: str, held: int) -> bool:
        """When threads are evicted before their next turn, only one that comes back soon takes another's place."""
        if key in self._turned_away:
            self._turned_away.remove(key)
        elif held >= self.max_entries:
            self._pressure = min(self._pressure + 1, 2 * _THRASHING)
            if self._pressure > _THRASHING:
                self._turned_away.append(key)
                return False
        return True

    def keeps(self, key: str) -> bool:
        return key not in self._turned_away

    def write(self, key: str, lanes: Lanes, lease: str | None, replace: Collection[str]) -> None:
        entries = self._entries()
        with entries.lock:
            entry = entries.get(key)
            if entry is None or lease not in (None, entry.lease):
                return
            for lane, records in lanes.items():
                held = entry.lanes.setdefault(lane, {})
                while held and lane in replace:
                    entry.size -= len(held.popitem()[1]) + _RECORD_OVERHEAD
                for name, record in records.items():
                    entry.size += len(record) - (len(held[name]) if name in held else -_RECORD_OVERHEAD)
                    held[name] = record
                    if name > entry.newest:
                        entry.newest = name
            entries.set(key, entry)

    def invalidate(self, key: str, after: str | None = None) -> None:
        entries = self._entries()
        with entries.lock:
            if entry := entries.get(key):
                entry.lease = next(_leases)
                if after is None or entry.newest > after:
                    entries.pop(key)

    def stats(self) -> dict[str, int]:
        entries = self._entries()
        count, size = entries.usage()
        return super().stats() | {"evictions": entries.evictions, "entries": count, "bytes": size}

    def __repr__(self) -> str:
        return f"MemoryCache(max_entries={self.max_entries}, max_bytes={self.max_bytes})"
