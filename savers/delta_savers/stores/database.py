"""The saver core: what each saver call does to a store, once for all three and for sync and async."""

# The annotations of an inner function are otherwise evaluated on every call of the outer one.
from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from delta_cache.process import PerProcess
from delta_savers._plans import Plan, work
from delta_savers._upstream import NULL_TASK_ID
from delta_savers.codec import packer
from delta_savers.codec.pieces import NO_PIECES, Batch, Known
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import Blob
from delta_savers.errors import BrokenHistoryError, StorageError
from delta_savers.history import conflicts
from delta_savers.history.chain import Step, Trace
from delta_savers.history.recent import RecentWrites
from delta_savers.history.runs import Run, Runs, Superstep
from delta_savers.history.stubs import new_stub
from delta_savers.mode.marker import STUB, counted
from delta_savers.stores import layout
from delta_savers.stores.layout import Pack, Record
from delta_savers.stores.reader import Reader
from delta_savers.stores.rows import NO_RIVALS, Key, Query, Rivals, Row, Store, Write

T = TypeVar("T")
R = TypeVar("R")

Saved = tuple[Key, dict[str, Step]]
"""A stored checkpoint, and its step for each delta channel."""

_WORTH_A_READ = 4096


class _PiecesGone(Exception):
    """A delete, prune or repack removed pieces that this worker still knew."""


class Database:
    def __init__(self, store: Store, codec: Codec, compact: bool, read_only: bool) -> None:
        self.store = store
        self.codec = codec
        self.compact = compact
        self.read_only = read_only
        self.runs = Runs()
        self._recent = PerProcess(RecentWrites)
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
        memo = self.codec.memos.of(thread_id)
        try:
            return self.store.read(lambda tx: work(Reader(tx, self.codec, thread_id, memo.pieces)))
        except BrokenHistoryError:
            # A prune or repack between two statements of a read looks like damage. In a snapshot it cannot.
            return self.inspect(thread_id, work)
        finally:
            self.codec.memos.weigh(memo, "pieces", memo.pieces.size)

    def inspect(self, thread_id: str, work: Callable[[Reader], T]) -> T:
        """Run `work` on one state of the thread, trusting nothing that this worker remembers of it."""
        return self.store.snapshot(lambda tx: work(Reader(tx, self.codec, thread_id)))

    def write(self, thread_id: str, work: Callable[[Reader], T], *also: str) -> T:
        """As `inspect`, but in a transaction that no other writer to the thread overlaps."""
        self.require_writable()
        return self.store.write([thread_id, *also], lambda tx: work(Reader(tx, self.codec, thread_id)))

    def get(self, key: Key) -> Record | None:
        def fetch(reader: Reader) -> Record | None:
            record = reader.get(key)
            if record is None or STUB in record.metadata:
                return None
            reader.make_plain([record])
            if self.compact and not counted(record.metadata):
                reader.known.tips[key.ns] = record.key.id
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
                reader.known.tips[key.ns] = latest[0].id
            return traces

        return self.read(key.thread_id, fetch)

    def put_writes(self, key: Key, writes: Sequence[Write], size: int, run: Run | None) -> Plan[None]:
        self.require_writable()
        if not writes:
            return
        ordinary = [write for write in writes if write.idx >= 0]
        step, rivals, deltas = None, NO_RIVALS, ordinary
        if run:
            (step := run.at(key)).wrote(ordinary)
            if run.delta_channels is not None:
                deltas = [write for write in ordinary if write.channel in run.delta_channels]
                # The first run to store a write has the step, so that of two in a race, one wins.
                if channels := {write.channel for write in deltas} - step.claimed:
                    rivals = Rivals(sorted(channels), step.tasks())

        def carefully(stored: list[Write], batch: Batch, reader: Reader) -> int:
            admitted = {w.idx for w in conflicts.admit_writes(reader, key, writes, step, rivals.channels)}
            _put_batch(reader, batch)
            return reader.tx.put_writes(key, [w for w in stored if w.idx in admitted], not ordinary)

        def commit(stored: list[Write], batch: Batch) -> Plan[int]:
            early = partial(run.awaits, key) if run and run.awaits(key) else None
            count = yield from self.store.try_writes(key, stored, not ordinary, rivals, batch, early)
            return count or (yield from self.do(self.write, key.thread_id, partial(carefully, stored, batch)))

        count = yield from self._packed(key.thread_id, size, partial(layout.store_writes, writes, self.codec), commit)
        if step:
            step.claimed.update(rivals.channels)
            if count < len(writes):
                step.unstored[writes[0].task_id] = writes
            elif deltas:
                self._recent().add(step, deltas)

    def put(self, record: Record, moved: Sequence[str], continues: bool, size: int, run: Run | None) -> Plan[Saved]:
        """`moved` is the channels whose version differs from the parent's. Only a run's word is taken for it."""
        self.require_writable()
        deltas = counted(record.metadata)
        if run and not record.parent_id and deltas.keys() & moved:
            yield from self._adopt_command(record, run)
        key, parent = record.key, record.key.at(record.parent_id or "")
        step = (run.steps.pop(parent, None) or Superstep()) if run else None
        replayed = [channel for channel in deltas if not record.holds(channel)]
        channels = [channel for channel in replayed if channel in moved]
        ours = sorted([write for write in self._recent().take(step) if write.channel in channels]) if step else []
        # If the run made every write that it expects, and the store counts no more, they need not be read back.
        plain_sailing = not deltas if step is None else not step.unstored and step.consists_of(ours, channels)
        known = (yield from self._primed(record)) if self.compact else None

        def carefully(row: Row, batch: Batch, reader: Reader) -> list[Write]:
            taken, missing = conflicts.admit_checkpoint(reader, record, step, continues)
            _put_batch(reader, batch)
            if missing:
                reader.tx.put_writes(parent, layout.store_writes(missing, self.codec, None), False)
            reader.tx.put_row(row)
            return taken

        def commit(row: Row, batch: Batch) -> Plan[list[Write]]:
            if run:
                run.newest = key.id
            done = plain_sailing and (yield from self.store.try_row(row, channels, len(ours), batch))
            return ours if done else (yield from self.do(self.write, key.thread_id, partial(carefully, row, batch)))

        encode = partial(layout.to_row, record, self.codec, self.store.whole_rows)
        taken = yield from self._packed(key.thread_id, size, encode, commit)
        if known:
            known.tips[key.ns] = key.id
        steps = {ch: Step(key.id, None, record.values[ch], stored=True) for ch in record.snapshots()}
        for channel in replayed:
            writes = [(write.task_id, write.blob) for write in taken if write.channel == channel]
            if writes or channel not in moved:
                steps[channel] = Step(key.id, record.parent_id if channel in record.versions else None, None, writes)
        return key, steps

    def _adopt_command(self, first: Record, run: Run) -> Plan[None]:
        """Give a thread's first checkpoint a stub for a parent, if it is made of writes that would have no home."""
        if (unsaved := run.command_before(first.key)) is None:
            return
        stub = new_stub(first, {})

        def move_writes(reader: Reader) -> None:
            reader.tx.put_row(layout.to_row(stub, self.codec, self.store.whole_rows, None))
            reader.tx.put_writes(stub.key, reader.tx.writes(unsaved), False)
            reader.tx.delete_tasks(unsaved, [NULL_TASK_ID])

        yield from self.do(self.write, unsaved.thread_id, move_writes)
        first.parent_id, run.steps[stub.key] = stub.key.id, run.steps.pop(unsaved)

    def _primed(self, record: Record) -> Plan[Known | None]:
        """What this worker knows of the thread's pieces, if that covers the parent's state.

        A worker that has not read that state from the store reads it before it stores a large value.
        """
        key, known = record.key, self.codec.memos.of(record.key.thread_id).pieces
        if not record.parent_id or known.tips.get(key.ns) == record.parent_id:
            return known
        if all(isinstance(value, Blob) and len(value.data) < _WORTH_A_READ for value in record.values.values()):
            return None
        with suppress(BrokenHistoryError):
            parent = yield from self.do(self.get, key.at(record.parent_id))
            if parent and (replayed := [ch for ch in counted(parent.metadata) if not parent.holds(ch)]):
                yield from self.do(self.traces, parent.key, replayed)
        return known

    def _packed(
        self, thread_id: str, size: int, encode: Callable[[Pack], R], commit: Callable[[R, Batch], Plan[T]]
    ) -> Plan[T]:
        """Encode values of `size` bytes in the saver's format, and commit them together with their pieces."""
        if self.compact and size >= packer.WORTH_SHARING:
            return self._with_pieces(thread_id, encode, commit)
        return commit(encode(packer.whole if self.compact else None), NO_PIECES)

    def _with_pieces(
        self, thread_id: str, encode: Callable[[Pack], R], commit: Callable[[R, Batch], Plan[T]]
    ) -> Plan[T]:
        memos = self.codec.memos
        known = (memo := memos.of(thread_id)).pieces
        try:
            encoded, batch = yield from self._holding(known, packer.packed, known, self.codec.seal, encode)
            result = yield from commit(encoded, batch)
        except Exception as error:
            memos.forget(thread_id)
            if not isinstance(error, _PiecesGone):
                raise
            return (yield from commit(*packer.packed(Known(), self.codec.seal, encode)))
        if batch.new:
            yield from self._holding(known, known.committed, batch)
            memos.weigh(memo, "pieces", known.size)
        return result

    def _holding(self, known: Known, function: Callable[..., T], *args: Any) -> Plan[T]:
        """Call something that takes `known.lock`. An event loop does not wait for a large write to let go of it."""
        if not known.lock.acquire(blocking=False):
            return (yield from self.do(function, *args))
        try:
            return function(*args)
        finally:
            known.lock.release()


def _put_batch(reader: Reader, batch: Batch) -> None:
    if not reader.tx.put_batch(reader.thread_id, batch):
        raise _PiecesGone
