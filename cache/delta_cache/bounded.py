"""A least-recently-used map, bounded by entries, bytes and age."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from delta_cache.process import keep_swept

MAX_AGE_SECONDS = 600.0


class Sized(Protocol):
    key: str
    size: int
    born: float


E = TypeVar("E", bound=Sized)


class Bounded(Generic[E]):
    """Age counts from an entry's birth, not its last use, so use cannot keep deleted content alive.

    Callers hold `lock`. `dropped` is told of each entry that leaves, and whether it was evicted for room.
    """

    def __init__(self, max_entries: int, max_bytes: int, dropped: Callable[[E, bool], None]) -> None:
        self.lock = threading.RLock()
        self.size = 0
        self._max_entries, self._max_bytes, self._dropped = max_entries, max_bytes, dropped
        self._entries: OrderedDict[str, E] = OrderedDict()
        # A call that still holds an evicted entry finds it again, so the call's steps all see one entry.
        self._evicted: WeakValueDictionary[str, E] = WeakValueDictionary()
        keep_swept(self)

    def get(self, key: str) -> E | None:
        if (entry := self._entries.get(key)) is None:
            return self._evicted.get(key)
        self._entries.move_to_end(key)
        return entry

    def values(self) -> list[E]:
        return list(self._entries.values())

    def add(self, entry: E) -> None:
        self._entries[entry.key] = entry
        self.size += entry.size
        self._make_room(entry)

    def resize(self, entry: E, size: int) -> None:
        growth, entry.size = size - entry.size, size
        if self.holds(entry):
            self.size += growth
            self._make_room(entry)

    def holds(self, entry: E) -> bool:
        return self._entries.get(entry.key) is entry

    def remove(self, key: str) -> None:
        self._evicted.pop(key, None)
        if key in self._entries:
            self._drop(self._entries[key], evicted=False)

    def sweep(self) -> None:
        oldest = time.monotonic() - MAX_AGE_SECONDS
        with self.lock:
            for entry in self.values():
                if entry.born < oldest:
                    self.remove(entry.key)

    def _make_room(self, entry: E) -> None:
        if entry.size > self._max_bytes:
            self._drop(entry, evicted=True)
        while self.size > self._max_bytes or len(self._entries) > self._max_entries:
            self._drop(next(iter(self._entries.values())), evicted=True)

    def _drop(self, entry: E, evicted: bool) -> None:
        del self._entries[entry.key]
        self.size -= entry.size
        if evicted:
            self._evicted[entry.key] = entry
        self._dropped(entry, evicted)
