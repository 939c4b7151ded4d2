"""Storing a checkpoint or a task's writes: by the store's quick check, or else carefully, under the thread's lock.

These run several times in each step of a graph, so they make few objects: each is work for the garbage collector.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from delta_savers._plans import Plan
from delta_savers._upstream import NULL_TASK_ID
from delta_savers.codec import packer
from delta_savers.codec.pieces import NO_PIECES, Batch, Known
from delta_savers.codec.wire import Blob
from delta_savers.errors import BrokenHistoryError
from delta_savers.history import conflicts, leftovers
from delta_savers.history.chain import Step
from delta_savers.history.runs import Run, Superstep
from delta_savers.history.stubs import new_stub
from delta_savers.mode.marker import counted
from delta_savers.stores import layout
from delta_savers.stores.database import Database
from delta_savers.stores.layout import Pack, Record
from delta_savers.stores.reader import Reader
from delta_savers.stores.rows import NO_RIVALS, Key, Rivals, Row, Write

T = TypeVar("T")

Saved = tuple[Key, dict[str, Step]]
"""A stored checkpoint, and its step for each delta channel."""

_WORTH_A_READ = 4096


class _PiecesGone(Exception):
    """A delete, prune or repack removed pieces that this worker still knew."""


class _Put:
    """Something to encode in the saver's format, and to commit together with its pieces."""

    __slots__ = ("database", "key", "run")

    database: Database
    key: Key
    run: Run | None

    def encode(self, pack: Pack) -> Any:
        raise NotImplementedError

    def commit(self, encoded: Any, batch: Batch) -> Plan[Any]:
        raise NotImplementedError

    def store(self, size: int) -> Plan[Any]:
        compact = self.database.compact
        if compact and size >= packer.WORTH_SHARING:
            return self._with_pieces()
        return self.commit(self.encode(packer.whole if compact else None), NO_PIECES)

    def store_unless_deleted(self, size: int, at: Key) -> Plan[Any]:
        """A run whose checkpoint was deleted takes back what it has stored since: writes can come before their row."""
        if not (run := self.run):
            return (yield from self.store(size))
        try:
            result = None if run.deleted else (yield from self.store(size))
        except conflicts.Deleted:
            run.deleted = at
        if not (gone := run.deleted):
            return result
        yield from self._locked(leftovers.remove, {at, *list(run.steps)})
        raise conflicts.deleted(gone)

    def _with_pieces(self) -> Plan[Any]:
        codec = self.database.codec
        known = (memo := codec.memos.of(self.key.thread_id)).pieces
        try:
            encoded, batch = yield from self._holding(known, packer.packed, known, codec.seal, self.encode)
            result = yield from self.commit(encoded, batch)
        except Exception as error:
            codec.memos.forget(self.key.thread_id)
            if not isinstance(error, _PiecesGone):
                raise
            return (yield from self.commit(*packer.packed(Known(), codec.seal, self.encode)))
        if batch.new:
            yield from self._holding(known, known.committed, batch)
            codec.memos.weigh(memo, "pieces", known.size)
        return result

    def _holding(self, known: Known, function: Callable[..., T], *args: Any) -> Plan[T]:
        """Call something that takes `known.lock`. An event loop does not wait for a large write to let go of it."""
        if not known.lock.acquire(blocking=False):
            return (yield from self.database.do(function, *args))
        try:
            return function(*args)
        finally:
            known.lock.release()

    def _locked(self, work: Callable[..., T], *args: Any) -> Plan[T]:
        return self.database.do(self.database.write, self.key.thread_id, partial(work, *args))


class PutWrites(_Put):
    __slots__ = ("_rivals", "_step", "_writes")

    def __init__(self, database: Database, key: Key, writes: Sequence[Write], run: Run | None) -> None:
        self.database, self.key, self.run, self._writes = database, key, run, writes
        self._rivals = NO_RIVALS
        self._step: Superstep | None = None

    def plan(self, size: int) -> Plan[None]:
        database, run, writes = self.database, self.run, self._writes
        database.require_writable()
        if not (writes and run):
            yield from self.store(size) if writes else ()
            return
        self._step = step = run.at(self.key)
        step.wrote(writes)
        known, deltas, unclaimed = run.delta_channels, [], []
        for write in writes:
            if write.idx >= 0 and (known is None or write.channel in known):
                deltas.append(write)
                if known and write.channel not in step.claimed and write.channel not in unclaimed:
                    unclaimed.append(write.channel)
        # The first run to store a write has the step, so that of two in a race, one wins.
        self._rivals = Rivals(unclaimed, step.tasks() if unclaimed else (), step.saved)
        count = yield from self.store_unless_deleted(size, self.key)
        step.claimed += tuple(unclaimed)
        if count < len(writes):
            step.unstored[writes[0].task_id] = writes
        elif deltas:
            database.recent().add(step, deltas)

    def encode(self, pack: Pack) -> Sequence[Write]:
        return layout.store_writes(self._writes, self.database.codec, pack)

    def commit(self, encoded: Sequence[Write], batch: Batch) -> Plan[int]:
        # Interrupts, errors and the like have negative places, and replace what was there.
        run, key, overwrite = self.run, self.key, max(encoded).idx < 0
        early = self._is_early if run and run.awaits(key) else None
        count = yield from self.database.store.try_writes(key, encoded, overwrite, self._rivals, batch, early)
        return count or (yield from self._locked(self._carefully, encoded, overwrite, batch))

    def _is_early(self) -> bool:
        return self.run is not None and self.run.awaits(self.key)

    def _carefully(self, encoded: Sequence[Write], overwrite: bool, batch: Batch, reader: Reader) -> int:
        if self.run and self._step and self._step.saved and not reader.tx.exists(self.key):
            if self.key in self.run.steps:
                raise conflicts.deleted(self.key)
            return 0  # the run has moved on to a child, and a prune took this one
        if self._step and self._step.inherited and self._rivals.channels:
            reader.tx.require_current()
        admitted = conflicts.admit_writes(reader, self.key, self._writes, self._step, self._rivals.channels)
        places = {write.idx for write in admitted}
        _put_batch(reader, batch)
        return reader.tx.put_writes(self.key, [write for write in encoded if write.idx in places], overwrite)


class PutCheckpoint(_Put):
    __slots__ = ("_channels", "_continues", "_ours", "_record", "_step")

    def __init__(self, database: Database, record: Record, continues: bool, run: Run | None) -> None:
        self.database, self.key, self.run, self._record, self._continues = database, record.key, run, record, continues
        self._channels: list[str] = []
        self._ours: list[Write] | None = None
        """The writes that the checkpoint is made of, if the run made them all, so that they need not be read back."""
        self._step: Superstep | None = None

    def plan(self, parent: Key, moved: Collection[str], size: int) -> Plan[Saved]:
        """`moved` is the channels whose version differs from the parent's. Only a run's word is taken for it."""
        database, record, key, run = self.database, self._record, self.key, self.run
        database.require_writable()
        deltas, replayed = counted(record.metadata), []
        for channel in deltas:
            if not record.holds(channel):
                replayed.append(channel)
                if channel in moved:
                    self._channels.append(channel)
        if run:
            if not record.parent_id and deltas.keys() & moved:
                parent = (yield from self._adopt_command(run)) or parent
            self._step = step = run.steps.pop(parent, None) or Superstep()
            self._ours = step.whole(database.recent().take(step), self._channels)
            self._continues |= step.saved
            if run.at(key).saved or (not record.parent_id and record.versions.keys() & replayed):
                self._ours = None
        known = database.codec.memos.of(key.thread_id).pieces if database.compact else None
        if known and record.parent_id and known.tips.get(key.ns) != record.parent_id:
            known = known if (yield from self._read_parent(record.parent_id)) else None
        taken = yield from self.store_unless_deleted(size, parent)
        if run:
            run.at(key).saved = True
        if known:
            known.tips[key.ns] = key.id
        return key, _steps(record, replayed, self._channels, taken)

    def encode(self, pack: Pack) -> Row:
        return layout.to_row(self._record, self.database.codec, self.database.store.whole_rows, pack)

    def commit(self, encoded: Row, batch: Batch) -> Plan[list[Write]]:
        if self.run:
            self.run.newest = self.key.id
        ours = self._ours
        if ours is not None and (yield from self.database.store.try_row(encoded, self._channels, len(ours), batch)):
            return ours
        return (yield from self._locked(self._carefully, encoded, batch))

    def _carefully(self, row: Row, batch: Batch, reader: Reader) -> list[Write]:
        conflicts.admit_replacement(reader, self._record)
        taken, missing = conflicts.admit_checkpoint(reader, self._record, self._step, self._continues)
        _put_batch(reader, batch)
        if missing:
            parent = self.key.at(row.parent_id or "")
            reader.tx.put_writes(parent, layout.store_writes(missing, self.database.codec, None), False)
        reader.tx.put_row(row)
        return taken

    def _adopt_command(self, run: Run) -> Plan[Key | None]:
        """Give a thread's first checkpoint a stub for a parent, if it is made of writes that would have no home."""
        if (unsaved := run.command_before(self.key)) is None:
            return None
        stub = new_stub(self._record, {})

        def move_writes(reader: Reader) -> None:
            reader.tx.put_row(layout.to_row(stub, reader.codec, self.database.store.whole_rows, None))
            reader.tx.put_writes(stub.key, reader.tx.writes(unsaved), False)
            reader.tx.delete_tasks(unsaved, [NULL_TASK_ID])

        yield from self._locked(move_writes)
        self._record.parent_id, run.steps[stub.key] = stub.key.id, run.steps.pop(unsaved)
        return stub.key

    def _read_parent(self, parent_id: str) -> Plan[bool]:
        """Learn the pieces of the parent's state, if there is a large value that could share them."""
        database = self.database
        if all(isinstance(value, Blob) and len(value.data) < _WORTH_A_READ for value in self._record.values.values()):
            return False
        with suppress(BrokenHistoryError):
            parent = yield from database.do(database.get, self.key.at(parent_id))
            if parent and (replayed := [ch for ch in counted(parent.metadata) if not parent.holds(ch)]):
                yield from database.do(database.traces, parent.key, replayed)
        return True


def _steps(record: Record, replayed: Sequence[str], moved: Sequence[str], taken: Sequence[Write]) -> dict[str, Step]:
    id_, steps = record.key.id, {}
    for channel in record.snapshots() if record.values else ():
        steps[channel] = Step(id_, None, record.values[channel], stored=True)
    for channel in replayed:
        writes = [(write.task_id, write.blob) for write in taken if write.channel == channel]
        if writes or channel not in moved:
            steps[channel] = Step(id_, record.parent_id if channel in record.versions else None, None, writes)
    return steps


def _put_batch(reader: Reader, batch: Batch) -> None:
    if not reader.tx.put_batch(reader.thread_id, batch):
        raise _PiecesGone
