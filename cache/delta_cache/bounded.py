"""A least-recently-used map, bounded by entries, bytes and age."""

import math
import threading
import time
from typing import Generic, Protocol, TypeVar

from cachetools import TLRUCache

from delta_cache.process import keep_swept

MAX_AGE_SECONDS = 600.0


class Entry(Protocol):
    size: int
    born: float


E = TypeVar("E", bound=Entry)


class Bounded(Generic[E]):
    """Age counts from an entry's birth, not its last use, so use cannot keep deleted content alive."""

    def __init__(self, max_bytes: int, max_entries: float = math.inf) -> None:
        self.lock = threading.RLock()
        self.evictions = 0
        self._max_entries = max_entries
        self._entries: TLRUCache[str, E] = TLRUCache(
            max_bytes,
            ttu=lambda _key, entry, _now: entry.born + MAX_AGE_SECONDS,
            timer=time.monotonic,
            getsizeof=lambda entry: entry.size,
        )
        keep_swept(self)

    def get(self, key: str) -> E | None:
        with self.lock:
            return self._entries.get(key)

    def set(self, key: str, entry: E) -> None:
        """Store `entry`, or account for its new size."""
        with self.lock:
            self._entries.pop(key, None)
            before = len(self._entries)
            if entry.size <= self._entries.maxsize:
                self._entries[key] = entry
            while len(self._entries) > self._max_entries:
                self._entries.popitem()
            self.evictions += before + 1 - len(self._entries)

    def pop(self, key: str) -> None:
        with self.lock:
            self._entries.pop(key, None)

    def usage(self) -> tuple[int, int]:
        """Entries and bytes held."""
        with self.lock:
            return len(self._entries), int(self._entries.currsize)

    def sweep(self) -> None:
        with self.lock:
            self._entries.expire()
