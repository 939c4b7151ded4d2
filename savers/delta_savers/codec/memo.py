"""All that a saver keeps in memory between calls: one memo for each recent thread, under one limit.

Losing a memo costs only time.
"""

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from delta_cache.memory import Entry, LocalCache
from delta_cache.process import PerProcess
from delta_savers.codec.compact.pieces import PieceIndex
from delta_savers.codec.templates import Template
from delta_savers.model.options import DEFAULT_MEMORY_LIMIT

MAX_RETURNED_LISTS = 32
# A part is weighed again only once it has changed by this much. The charge for an empty memo covers the error.
_SLACK_BYTES = 4096
_EMPTY_BYTES = 4 * _SLACK_BYTES
# The rest of the limit is for what the allocator wastes, and for writes on their way to Redis.
_USABLE = 0.8

ReadCount = tuple[int, int]
"""The digest of a block that has no template yet, and how many reads in a row have met it."""


@dataclass(slots=True)
class Memo(Entry):
    """Its key is the thread's id. As an `Entry` it holds the thread's cached history."""

    templates: dict[str, list[Template | ReadCount]] = field(default_factory=dict)
    """Each block of the list that was last read."""
    blocks: dict[str, dict[bytes, bytes]] = field(default_factory=dict)
    """The encoded blocks of the list that was last written, by fingerprint."""
    transcripts: dict[Any, list[Any]] = field(default_factory=dict)
    pieces: PieceIndex = field(default_factory=PieceIndex)
    sizes: dict[object, int] = field(default_factory=dict)


class _Returned(NamedTuple):
    memo: Memo
    items: list[Any]
    size: int


def _references(items: list[Any]) -> int:
    return sys.getrefcount(items[len(items) // 2])


# None on an interpreter without reference counts.
_UNSHARED = _references([object()]) if hasattr(sys, "getrefcount") else None


class Memos(LocalCache[Memo]):
    """The least recently used thread goes first, whole. This is also the default history cache.

    It keeps the long lists that reads have returned, too. CPython starts a collection when containers made outnumber
    those freed by a few hundred, so a long list that is built in one go and freed in one go causes many, and soon a
    full one, which costs more than all the decoding. Once no caller holds such a list, a later read frees it a block
    at a time, as it builds its own. No object is returned twice, so a wrong guess about holders costs only time.
    """

    def __init__(self, limit: int = DEFAULT_MEMORY_LIMIT, max_threads: int | None = None) -> None:
        super().__init__(max_threads or sys.maxsize, int(limit * _USABLE))
        self.limit = limit
        self._returned: PerProcess[list[_Returned]] = PerProcess(list)

    def weigh(self, memo: Memo, part: object, size: int) -> None:
        """Account for the new size of one part of `memo`."""
        if abs(size - memo.sizes.get(part, 0)) > _SLACK_BYTES:
            entries = self._entries()
            with entries.lock:
                growth, memo.sizes[part] = size - memo.sizes.get(part, 0), size
                entries.resize(memo, memo.size + growth)

    def forget(self, thread_id: str) -> None:
        self.invalidate(thread_id)

    def forget_all(self) -> None:
        entries = self._entries()
        with entries.lock:
            for memo in entries.values():
                entries.remove(memo.key)

    def defer_free(self, memo: Memo, items: list[Any], size: int) -> None:
        """Keep a reference to the items of a list that is being returned. Such lists get a third of the room."""
        entries, returned = self._entries(), self._returned()
        with entries.lock:
            if _UNSHARED is None or not entries.holds(memo) or size > self.max_bytes // 3:
                return
            while len(returned) >= MAX_RETURNED_LISTS or size + sum(r.size for r in returned) > self.max_bytes // 3:
                self._release(0)
            returned.append(_Returned(memo, items.copy(), size))
            entries.resize(memo, memo.size + size)

    def take_garbage(self, length: int) -> list[Any]:
        """About `length` items that nothing else refers to, for the caller to free. Empty if there are none."""
        returned = self._returned()
        with self._entries().lock:
            for place in reversed(range(len(returned))):
                items = returned[place].items
                if length / 2 < len(items) < length * 2 and _references(items) == _UNSHARED:
                    return self._release(place)
        return []

    def _release(self, place: int) -> list[Any]:
        memo, items, size = self._returned().pop(place)
        self._entries().resize(memo, memo.size - size)
        return items

    def _new_entry(self, key: str) -> Memo:
        return Memo(key, _EMPTY_BYTES)

    def _dropped(self, entry: Memo, evicted: bool) -> None:
        super()._dropped(entry, evicted)
        returned = self._returned()
        returned[:] = [each for each in returned if each.memo is not entry]
