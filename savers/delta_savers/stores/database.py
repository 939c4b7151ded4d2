"""A store with its codec: its transactions, and the reads that the saver makes, once for all three stores."""

# The annotations of an inner function are otherwise evaluated on every call of the outer one.
from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from delta_cache.process import PerProcess
from delta_savers._plans import Plan, work
from delta_savers.codec.values import Codec
from delta_savers.errors import BrokenHistoryError, StorageError
from delta_savers.history.chain import Trace
from delta_savers.history.recent import RecentWrites
from delta_savers.history.runs import Runs
from delta_savers.mode.marker import STUB, counted
from delta_savers.stores.layout import Record
from delta_savers.stores.reader import Reader
from delta_savers.stores.rows import Key, Query, Store

T = TypeVar("T")


class Database:
    def __init__(self, store: Store, codec: Codec, compact: bool, read_only: bool) -> None:
        self.store = store
        self.codec = codec
        self.compact = compact
        self.read_only = read_only
        self.runs = Runs()
        self.recent = PerProcess(RecentWrites)
        if compact and not read_only:
            store.enable_pieces()

    def with_codec(self, codec: Codec) -> Self:
        clone = copy.copy(self)
        clone.codec = codec
        return clone

    def require_writable(self) -> None:
        if self.read_only:
            raise StorageError("This saver was opened with read_only=True, so it cannot write")

    def do(self, function: Callable[..., T], *args: Any) -> Plan[T]:
        return work(self.store.blocking, function, *args)

    def read(self, thread_id: str, work: Callable[[Reader], T]) -> T:
        try:
            return self.store.read(lambda tx: work(Reader(tx, self.codec, thread_id, remembers=True)))
        except BrokenHistoryError:
            # A prune or repack between two statements of a read looks like damage. In a snapshot it cannot.
            return self.inspect(thread_id, work)

    def inspect(self, thread_id: str, work: Callable[[Reader], T]) -> T:
        """Run `work` on one state of the thread, trusting nothing that this worker remembers of it."""
        return self.store.snapshot(lambda tx: work(Reader(tx, self.codec, thread_id)))

    def write(self, thread_id: str, work: Callable[[Reader], T], *also: str) -> T:
        """As `inspect`, but in a transaction that no other writer to the thread overlaps."""
        self.require_writable()
        return self.store.write([thread_id, *also], lambda tx: work(Reader(tx, self.codec, thread_id)))

    def change(self, thread_id: str, work: Callable[[Reader], T], *also: str) -> T:
        """As `write`, for work that deletes or rewrites a thread's rows."""

        def checked(reader: Reader) -> T:
            reader.tx.require_current()
            return work(reader)

        result = self.write(thread_id, checked, *also)
        self.store.scrub()
        return result

    def get(self, key: Key) -> Record | None:
        def fetch(reader: Reader) -> Record | None:
            record = reader.get(key)
            # A hidden parent is found by its id, since LangGraph's own walk over parents needs it.
            if record is None or (STUB in record.metadata and not key.id):
                return None
            reader.make_plain([record])
            if self.compact and not counted(record.metadata):
                reader.memo().pieces.tips[key.ns] = record.key.id
            return record

        return self.read(key.thread_id, fetch)

    def keys(self, query: Query, after: Key | None, limit: int) -> list[Key]:
        return self.store.read(lambda tx: tx.keys(query, after, limit))

    def page(self, keys: Sequence[Key]) -> list[Record]:
        def fetch(reader: Reader) -> list[Record]:
            rows = reader.tx.rows([key for key in keys if key.thread_id == reader.thread_id])
            records = [record for record in map(reader.open, rows) if STUB not in record.metadata]
            reader.make_plain(records)
            return records

        threads = {key.thread_id for key in keys}
        found = {record.key: record for thread_id in threads for record in self.read(thread_id, fetch)}
        return [found[key] for key in keys if key in found]

    def traces(self, key: Key, channels: Sequence[str]) -> dict[str, Trace]:
        def fetch(reader: Reader) -> dict[str, Trace]:
            latest = [key] if key.id else reader.tx.keys(Query(key.thread_id, key.ns), None, 1)
            if not latest:
                return dict.fromkeys(channels, Trace([], False))
            traces = reader.traces(latest[0], channels)
            if self.compact:
                reader.memo().pieces.tips[key.ns] = latest[0].id
            return traces

        return self.read(key.thread_id, fetch)
