"""A least-recently-used map, bounded by entries, bytes and age."""

import math
import threading
import time
from collections.abc import Callable
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from cachetools import Cache, LRUCache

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
        self._entries: LRUCache[str, E] = LRUCache(max_bytes, attrgetter("size"))
        keep_swept(self)

    def get(self, key: str) -> E | None:
        with self.lock:
            try:
                return self._entries[key]
            except KeyError:
                return None

    def set(self, key: str, entry: E) -> None:
        """Store `entry`, or account for its new size."""
        with self.lock:
            entries, known = self._entries, key in self._entries
            wanted = len(entries) + (not known)
            try:
                entries[key] = entry
            except ValueError:  # larger than the whole
                entries.pop(key, None)
            while not known and len(entries) > self._max_entries:
                entries.popitem()
            self.evictions += wanted - len(entries)

    def pop(self, key: str) -> None:
        with self.lock:
            self._entries.pop(key, None)

    def take(self, wanted: Callable[[E], bool]) -> E | None:
        """Remove and return the entry that was added last among those that are `wanted`."""
        with self.lock:
            found = next((key for key in reversed(list(self._entries)) if wanted(self._peek(key))), None)
            return None if found is None else self._entries.pop(found)

    def _peek(self, key: str) -> E:
        """The base class's lookup does not count as a use."""
        return Cache.__getitem__(self._entries, key)

    def usage(self) -> tuple[int, int]:
        """Entries and bytes held."""
        with self.lock:
            return len(self._entries), int(self._entries.currsize)

    def sweep(self) -> None:
        oldest = time.monotonic() - MAX_AGE_SECONDS
        with self.lock:
            for key in [key for key in self._entries if self._peek(key).born < oldest]:
                del self._entries[key]
