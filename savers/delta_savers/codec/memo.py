"""What a worker remembers of the threads it has just served, so as not to decode or store it twice.

Everything here is checked against the store before use. Losing it costs only time.
"""

import time
from dataclasses import dataclass, field
from functools import partial

from delta_cache.bounded import Bounded
from delta_cache.process import PerProcess
from delta_savers.codec import turnover
from delta_savers.codec.compact.pieces import PieceIndex
from delta_savers.codec.templates import Template

MAX_BYTES = 256 * 2**20
MAX_THREADS = 256
_SLACK_BYTES = 4096

Sighting = tuple[int, int]
"""The digest of a block that has no template yet, and how many reads in a row have met it."""


@dataclass(slots=True)
class Memo:
    thread_id: str
    born: float = field(default_factory=time.monotonic)
    size: int = 0
    templates: dict[str, list[Template | Sighting]] = field(default_factory=dict)
    """Each block of the list that was last read."""
    blocks: dict[str, dict[bytes, bytes]] = field(default_factory=dict)
    sizes: dict[object, int] = field(default_factory=dict)
    pieces: PieceIndex = field(default_factory=PieceIndex)


class Memos:
    def __init__(self) -> None:
        self._memos: PerProcess[Bounded[Memo]] = PerProcess(partial(Bounded, MAX_BYTES, MAX_THREADS))

    def of(self, thread_id: str) -> Memo:
        memos = self._memos()
        with memos.lock:
            if (memo := memos.get(thread_id)) is None:
                memos.set(thread_id, memo := Memo(thread_id))
            return memo

    def weigh(self, memo: Memo, part: object, size: int) -> None:
        """Account for the new size of one part of `memo`, unless it was forgotten meanwhile."""
        if abs(size - memo.sizes.get(part, 0)) > _SLACK_BYTES:
            memos = self._memos()
            with memos.lock:
                memo.sizes[part] = size
                memo.size = sum(memo.sizes.values())
                if memos.get(memo.thread_id) is memo:
                    memos.set(memo.thread_id, memo)

    def forget(self, thread_id: str) -> None:
        self._memos().pop(thread_id)
        turnover.forget(thread_id)
