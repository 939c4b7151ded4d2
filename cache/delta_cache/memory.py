"""The in-process backend."""

import itertools
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from delta_cache.base import Cache, Found, Lanes, whole_number
from delta_cache.bounded import Bounded
from delta_cache.process import PerProcess

_RECORD_OVERHEAD = 160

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

    def read(self, key: str, lanes: Collection[str]) -> Found:
        entries = self._entries()
        with entries.lock:
            entry = entries.get(key)
            if entry is None:
                entries.set(key, entry := _Entry())
            return Found(entry.lease, {lane: entry.lanes[lane].copy() for lane in lanes if lane in entry.lanes})

    def write(self, key: str, lanes: Lanes, lease: str | None, replace: Collection[str]) -> None:
        entries = self._entries()
        with entries.lock:
            entry = entries.get(key)
            if entry is None or lease not in (None, entry.lease):
                return
            for lane, records in lanes.items():
                held = entry.lanes.setdefault(lane, {})
                for name in list(held) if lane in replace else held.keys() & records.keys():
                    entry.size -= len(held.pop(name)) + _RECORD_OVERHEAD
                held.update(records)
                entry.size += sum(map(len, records.values())) + _RECORD_OVERHEAD * len(records)
                entry.newest = max([entry.newest, *records])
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
