"""The memory store's transcripts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from delta_savers.backends.transcripts import Extent, Transcripts
from delta_savers.model.keys import Key
from delta_savers.model.rows import Entry

if TYPE_CHECKING:
    from delta_savers.backends.memory import MemoryTx


class MemoryTranscripts(Transcripts):
    def __init__(self, tx: "MemoryTx") -> None:
        self._tx = tx

    def _of(self, thread_id: str) -> dict[Key, dict[int, Entry]]:
        return thread.entries if (thread := self._tx.threads.get(thread_id)) else {}

    def _at(self, key: Key) -> dict[int, Entry]:
        """By `seq`, which only rises as entries are added."""
        return self._of(key.thread_id).get(key, {})

    def exist(self) -> bool:
        return True

    def create(self) -> None:
        pass

    def extents(self, thread_id: str) -> dict[Key, Extent]:
        return {
            key: Extent(held[0].parent_id, held[0].fork_seq, max(held), sum(len(e.blob.data) for e in held.values()))
            for key, held in self._of(thread_id).items()
        }

    def last(self, key: Key) -> int:
        return next(reversed(self._at(key)), 0)

    def own(self, key: Key, first: int, last: int) -> list[Entry]:
        held = self._at(key)
        return [held[seq] for seq in range(first, min(last, self.last(key)) + 1) if seq in held]

    def resolved(self, key: Key, first: int, head: int) -> list[Entry]:
        found = [self._at(key)[last]] if (last := self.last(key)) > head else []
        while head >= first and (header := self._at(key).get(0)):
            found += self.own(key, max(first, header.fork_seq + 1), head)
            key, head = key.at(header.parent_id or ""), min(head, header.fork_seq)
        return found

    def put(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._tx.thread(entry.key.thread_id).entries.setdefault(entry.key, {})[entry.seq] = entry

    def cut(self, lasts: Mapping[Key, int]) -> None:
        for key, last in lasts.items():
            if kept := {seq: entry for seq, entry in self._at(key).items() if seq <= last}:
                self._of(key.thread_id)[key] = kept
            else:
                self._of(key.thread_id).pop(key, None)
