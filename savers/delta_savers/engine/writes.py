"""Storing a checkpoint or a task's writes.

Each is encoded, and offered to a shared commit with conditions that hold unless runs overlap. If one does not hold,
it is stored under the thread's lock instead, by the rules in `overlaps`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint, CheckpointMetadata

from delta_savers.backends.commits import Change, Outcome
from delta_savers.codec import entries, layout
from delta_savers.codec.compact import packer
from delta_savers.codec.compact.pieces import PieceIndex
from delta_savers.codec.layout import Pack, Record
from delta_savers.engine import appends, history, leftovers, overlaps, reads, transcripts
from delta_savers.engine.appends import Append
from delta_savers.engine.database import Database
from delta_savers.engine.reader import Reader
from delta_savers.engine.runs import Run, Superstep, is_from_graph
from delta_savers.model.errors import BrokenHistoryError, CheckpointDeleted, InputError, UnsupportedError
from delta_savers.model.keys import SCALARS, Key, key_to_write, stored_metadata
from delta_savers.model.limits import MAX_SHORT_ID_BYTES, checked_channel, checked_size, checked_text
from delta_savers.model.plans import Plan, pauses, sleep
from delta_savers.model.rows import Blob, Write
from delta_savers.model.upstream import DeltaSnapshot, TranscriptConflictError, is_input_task, starts_tasks, update_path

T = TypeVar("T")

# Compressing or encrypting more would stall an event loop.
_LOOP_BYTES = 2**16
_WORTH_A_READ = 4096


def put_writes(
    database: Database, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
) -> Plan[None]:
    key = key_to_write(config)
    if not key.id:
        raise InputError("checkpoint_id is missing")
    database.require_writable()
    task_path, task_id = checked_text("task_path", task_path), checked_text("task_id", task_id, MAX_SHORT_ID_BYTES)
    run = database.runs.find(config, key)
    step = run.at(key.id) if run else database.runs.update_at(key)
    if step and step.written and not (run or task_path or task_id in step.written):
        task_path = update_path(len(step.written))  # a wrapper has dropped it, but updates arrive in order
    encoded, size = {}, 0
    for place, (channel, value) in enumerate(writes):
        idx, name = WRITES_IDX_MAP.get(channel, place), checked_channel(channel)
        blob = database.codec.dump(value, f"a write to channel {channel!r}", (key.thread_id, key.ns, channel))
        encoded[idx] = Write(task_path, task_id, idx, name, blob)
        size = checked_size("a task's writes", size + len(blob.data))
    if not encoded:
        return
    offered, has_output = list(encoded.values()), max(encoded) >= 0  # an error or an interrupt has a negative index
    if step and has_output:
        step.written[task_id] = offered
        step.unconfirmed.add(task_id)
    stored_as_offered = yield from _NewWrites(database, key, run, size, offered, step).store()
    if step and stored_as_offered and step.written.get(task_id) is offered:
        step.unconfirmed.discard(task_id)


def put(
    database: Database,
    config: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
    use_cache: bool,
) -> Plan[RunnableConfig]:
    parent = key_to_write(config)
    database.require_writable()
    checkpoint, added = appends.split(database.codec, parent, checkpoint, new_versions)
    record = _to_record(database, config, parent, checkpoint, metadata, new_versions)
    key, cache = record.key, database.cache if use_cache else None
    run = database.runs.find(config, key)
    new = _NewCheckpoint(database, record, run, new_versions, added)
    if run:
        new.take_step_of(run)
    else:
        new.step = database.runs.end_update(parent)
        new.needs_parent = new.needs_parent or database.runs.has_read(config, parent)
    # A subgraph call's namespace is read again only if the call is interrupted.
    cache = cache if ":" not in key.ns and database.store.ready else None
    held = (yield from cache.before_put(key, record.snapshots())) if cache else None
    # Holding the memo keeps its pieces through this call, even if it is evicted.
    memo = database.codec.memos.of(key.thread_id) if database.store.compact else None
    index = memo.pieces if memo else None
    if index and parent.id and index.tips.get(key.ns) != parent.id:
        index = index if (yield from _learn_pieces(database, record, parent)) else None
    try:
        yield from new.store()
    except TranscriptConflictError:
        if new.step:  # LangGraph moves the entries to a fork, and puts the checkpoint again
            database.runs.put_back(run, parent, new.step)
        raise
    for append in added:
        if append.fork:
            transcripts.follow_fork(database.codec, append.key, *append.fork)
    if run:
        run.saved = key.id
    if index:
        index.tips[key.ns] = key.id
    if cache and held and new.taken is not None:
        cache.add(database.codec, key, history.steps_of(record, new.taken), held, starts_tasks(checkpoint))
    return key.config()


def _to_record(
    database: Database,
    config: RunnableConfig,
    parent: Key,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
) -> Record:
    """Values are live objects that a node may change, so they are serialized before anything is waited for."""
    codec, single_blob = database.codec, database.store.single_blob
    key = parent.at(checked_text("checkpoint_id", checkpoint["id"], MAX_SHORT_ID_BYTES))
    record = Record(key, parent.id or None, stored_metadata(config, metadata), {**checkpoint, "channel_values": {}})
    left_to_serializer = codec.opaque and single_blob and not database.store.compact
    shares_blobs = not single_blob and bool(parent.id) and is_from_graph(config)
    size = 0
    for channel, value in checkpoint["channel_values"].items():
        checked_channel(channel)
        # The official Postgres saver keeps a scalar in the row, so no blob may exist for its version.
        is_scalar = value is None or isinstance(value, SCALARS)
        if value is None or left_to_serializer or layout.stays_inline(value, codec):
            record.inline[channel] = value
        elif not single_blob and channel not in record.versions:
            if is_scalar:  # a blob needs a version, and the official saver drops any other value too
                record.inline[channel] = value
        elif shares_blobs and channel not in new_versions and not is_scalar and type(value) is not DeltaSnapshot:
            record.carried.add(channel)
        else:
            blob = record.values[channel] = codec.dump(value, f"channel {channel!r}", (key.thread_id, key.ns, channel))
            size = checked_size("the checkpoint's values", size + len(blob.data))
    return record


def _learn_pieces(database: Database, record: Record, parent: Key) -> Plan[bool]:
    """Read the parent's state for its pieces, if there is a large value that could share them."""
    if all(isinstance(value, Blob) and len(value.data) < _WORTH_A_READ for value in record.values.values()):
        return False
    with suppress(BrokenHistoryError):
        found = yield from reads.get_record(database, parent)
        if found and (replayed := found.replayed()):
            yield from reads.traces(database, parent, replayed)
    return True


def _require_order(writes: Sequence[Write]) -> None:
    """Parallel tasks' writes are replayed in the order of their paths."""
    tasks: dict[str, str] = {}
    for write in writes:
        if write.task_path or is_input_task(write.task_id):
            continue
        if tasks.setdefault(write.channel, write.task_id) != write.task_id:
            raise UnsupportedError(
                f"The order of the writes to delta channel {write.channel!r} is unknown. A wrapper around the saver "
                'must have the parameter task_path="" in its put_writes and aput_writes, and pass it on.'
            )


class _PiecesGone(Exception):
    """A delete, prune or repack removed pieces that this worker still knew."""


class _Pending(ABC):
    """Something on its way to the store."""

    __slots__ = ("database", "key", "may_share", "run", "size")

    def __init__(self, database: Database, key: Key, run: Run | None, size: int) -> None:
        self.database, self.key, self.run, self.size = database, key, run, size
        self.may_share = True

    @abstractmethod
    def encode(self, pack: Pack) -> Change: ...

    @abstractmethod
    def store_under_lock(self, change: Change, reader: Reader) -> None: ...

    def store(self) -> Plan[bool]:
        """Returns whether it went through a shared commit, and so was stored exactly as it was offered."""
        database = self.database
        try:
            if database.store.compact and self.size >= packer.WORTH_SHARING:
                return (yield from self._store_with_pieces())
            pack = packer.unshared if database.store.compact else None
            if self.size > _LOOP_BYTES and database.codec.cipher:
                return (yield from self._commit((yield from database.store.call(self.encode, pack))))
            return (yield from self._commit(self.encode(pack)))
        except CheckpointDeleted as error:
            keys = {self.key.at(id_) for id_ in (error.checkpoint_id, *list(self.run.steps if self.run else ()))}
            yield from database.locked(self.key.thread_id, partial(leftovers.remove, keys), database.store.deadline())
            raise

    def _store_with_pieces(self) -> Plan[bool]:
        memos = self.database.codec.memos
        memo = memos.of(self.key.thread_id)
        try:
            change = yield from self._holding(memo.pieces, self._encode_with_pieces, memo.pieces)
            shared = yield from self._commit(change)
        except _PiecesGone:
            memos.forget(self.key.thread_id)
            change = yield from self.database.store.call(self._encode_with_pieces, PieceIndex())
            return (yield from self._commit(change))
        except Exception:
            memos.forget(self.key.thread_id)
            raise
        if change.pieces.new:
            yield from self._holding(memo.pieces, memo.pieces.committed, change.pieces)
            memos.weigh(memo, "pieces", memo.pieces.size)
        return shared

    def _encode_with_pieces(self, index: PieceIndex) -> Change:
        change, pieces = packer.packed(index, self.database.codec.encrypt, self.encode)
        change.pieces = pieces
        change.size = change.stored_bytes()
        return change

    def _holding(self, index: PieceIndex, function: Callable[..., T], *args: Any) -> Plan[T]:
        """Call something that takes `index.lock`. An event loop does not wait for a large write to let go of it."""
        if self.size > _LOOP_BYTES or not index.lock.acquire(blocking=False):
            return (yield from self.database.store.call(function, *args))
        try:
            return function(*args)
        finally:
            index.lock.release()

    def _commit(self, change: Change) -> Plan[bool]:
        store = self.database.store
        deadline = store.deadline()
        outcome = (yield from store.commit(change, deadline)) if self.may_share else Outcome.REFUSED
        for pause in pauses(deadline) if outcome is Outcome.BUSY else ():
            store.retries += 1
            yield from sleep(pause)
            if (outcome := (yield from store.commit(change, deadline))) is not Outcome.BUSY:
                break
        if outcome is Outcome.STORED:
            store.written_bytes += change.stored_bytes()
            return True
        yield from self.database.locked(self.key.thread_id, partial(self._locked, change), deadline)
        store.written_bytes += change.stored_bytes()
        return False

    def _locked(self, change: Change, reader: Reader) -> None:
        if not reader.tx.can_take(reader.thread_id, change.pieces):
            raise _PiecesGone
        reader.tx.put_pieces(reader.thread_id, change.pieces.new)
        self.store_under_lock(change, reader)


class _NewWrites(_Pending):
    __slots__ = ("step", "writes")

    def __init__(
        self, database: Database, key: Key, run: Run | None, size: int, writes: list[Write], step: Superstep | None
    ) -> None:
        super().__init__(database, key, run, size)
        self.writes, self.step = writes, step

    def encode(self, pack: Pack) -> Change:
        # A run's writes need a checkpoint that it knows was saved, so that none lands after the thread is deleted.
        needs = min(self.key.id, self.run.saved) if self.run else None
        channels = [write.channel for write in self.writes if write.idx >= 0]
        stored = layout.store_writes(self.writes, self.database.codec, pack)
        return Change(
            self.key, self.size, needs or None, channels, writes=stored, may_linger=self._precedes_its_checkpoint
        )

    def _precedes_its_checkpoint(self) -> bool:
        return self.run is not None and self.key.id > self.run.sent

    def store_under_lock(self, change: Change, reader: Reader) -> None:
        if overlaps.make_room_for(reader, self.key, self.writes, self.run, self.step is not None):
            reader.tx.put_writes(self.key, change.writes)


class _NewCheckpoint(_Pending):
    __slots__ = ("appends", "needs_parent", "new_versions", "record", "step", "taken", "unsaved")

    def __init__(
        self, database: Database, record: Record, run: Run | None, new_versions: ChannelVersions, added: list[Append]
    ) -> None:
        blobs = record.plain_values() + [entry.blob for append in added for entry in append.entries]
        super().__init__(database, record.key, run, sum(len(blob.data) for blob in blobs))
        self.record, self.new_versions, self.appends = record, new_versions, added
        self.step: Superstep | None = None
        self.unsaved: Key | None = None
        self.needs_parent = run is not None or not record.versions.keys() <= new_versions.keys()
        self.taken: list[Write] | None = None
        """The parent's writes that the checkpoint is made of. None if it was stored before."""

    def take_step_of(self, run: Run) -> None:
        if self.record.parent_id:
            self.step = run.steps.pop(self.record.parent_id, None) or Superstep()
        elif earlier := [id_ for id_ in list(run.steps) if id_ < self.key.id]:
            # A run that begins a thread with a `Command` writes at a checkpoint that is never saved.
            self.unsaved = self.key.at(min(earlier))
            self.step = run.steps.pop(self.unsaved.id)
        else:
            self.step = Superstep()

    def encode(self, pack: Pack) -> Change:
        record, step, replayed = self.record, self.step, self.record.replayed()
        moved = {channel for channel in replayed if channel in self.new_versions}
        self.taken = taken = step.writes_to(moved) if step and moved else []
        _require_order([write for write in taken if step and write.task_id in step.written])
        self.may_share = self._knows_its_writes(replayed, moved, taken)
        row = layout.to_row(record, self.database.codec, self.database.store.single_blob, pack)
        if self.run:
            self.run.sent = self.key.id
        channels = replayed if record.parent_id else ()
        change = Change(self.key, self.size, needs=record.parent_id, channels=channels, row=row, expected=len(taken))
        if self.appends:
            # A run goes on from its parent's pointers. All that can stop it is another run's entries.
            if not (self.run and record.parent_id and all(append.continues() for append in self.appends)):
                self.may_share = False
            plain = (entry for append in self.appends for entry in append.entries)
            change.entries = [entries.to_stored(entry, self.database.codec, pack is not None) for entry in plain]
        return change

    def _knows_its_writes(self, replayed: Sequence[str], moved: set[str], taken: Sequence[Write]) -> bool:
        """Only a run's or an update's word is taken for what moved, and only if the store holds what it wrote."""
        record, step = self.record, self.step
        return not replayed or (
            step is not None
            and not step.follows_full
            and moved == {write.channel for write in taken}
            and step.unconfirmed.isdisjoint([write.task_id for write in taken])
            and (record.parent_id is not None or record.versions.keys().isdisjoint(replayed))
        )

    def store_under_lock(self, change: Change, reader: Reader) -> None:
        assert change.row is not None
        if old := reader.get(self.key):
            appends.check_replay(reader, old, self.appends)
            parent_id, self.taken = overlaps.check_replacement(reader, old, self.record), None
        else:
            parent_id, self.taken = overlaps.find_parent(reader, self.record, self.step, self.needs_parent)
            appends.store(reader, self.key.at(self.record.parent_id or ""), self.appends, change.entries)
        reader.tx.put_row(change.row._replace(parent_id=parent_id))
        if self.unsaved and parent_id:
            reader.tx.delete_tasks(self.unsaved, {write.task_id for write in reader.tx.writes(self.unsaved)})
