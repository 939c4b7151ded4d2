"""Refusing the writes that would change a saved state, and the checkpoints that would read back wrong.

These run under the thread's lock, for the few writes that the store's quick check did not pass.
"""

from collections.abc import Sequence

from delta_savers._upstream import NULL_TASK_ID
from delta_savers.codec.wire import Blob
from delta_savers.errors import ThreadConflictError
from delta_savers.history import chain
from delta_savers.history.runs import Superstep, digests
from delta_savers.mode.marker import counted
from delta_savers.stores.layout import Record
from delta_savers.stores.reader import Reader
from delta_savers.stores.rows import Key, Write


def conflict(key: Key, found: str) -> ThreadConflictError:
    return ThreadConflictError(
        key.thread_id, f"{found} Nothing that was saved has changed: read the thread's state again and retry."
    )


class Deleted(ThreadConflictError):
    """The checkpoint that a write builds on is gone."""


def deleted(key: Key) -> Deleted:
    return Deleted(
        key.thread_id,
        f"checkpoint {key.id} was deleted, or was never saved, so nothing can be built on it. "
        "Read the thread's state again and retry. To import a thread, put its oldest checkpoint first.",
    )


def _overlap(key: Key, channel: str) -> ThreadConflictError:
    return conflict(key, f"another run or update also wrote {channel!r} at checkpoint {key.id}.")


def _sealed(reader: Reader, key: Key, channels: Sequence[str], but: str | None = None) -> set[str]:
    """Those of `channels` for which a saved child's state is made of the writes at `key`."""
    children = [key.at(child) for child in reader.tx.delta_children(key, channels) if child != but]
    parent = reader.get(key) if children else None
    return {
        channel
        for child in map(reader.open, reader.pages(children))
        for channel in counted(child.metadata).keys() & channels
        if parent and chain.depends(child, channel) and chain.moved(child, parent, channel)
    }


def admit_writes(
    reader: Reader, key: Key, writes: Sequence[Write], step: Superstep | None, unclaimed: Sequence[str]
) -> Sequence[Write]:
    """The writes that may be stored at `key`."""
    task_id = writes[0].task_id
    channels = sorted({write.channel for write in writes if write.idx >= 0})
    sealed = _sealed(reader, key, channels)
    stored = digests(reader.plain_writes(key, reader.tx.writes(key, [*sealed, *unclaimed])))
    wanted = step.written if step else digests(writes)
    changed = [ch for ch in sorted(sealed) if wanted[ch, task_id] != stored.get((ch, task_id))]
    for channel in changed:
        # A run that loaded writes to a channel is replaying the step, and its checkpoint will be a snapshot.
        if task_id == NULL_TASK_ID or not (step and any(ch == channel for ch, _ in step.loaded)):
            raise conflict(
                key,
                f"a later checkpoint is built on the writes to {channel!r} at {key.id}, so they cannot change.",
            )
    if sealed:
        # Even an equal write may come in another place, where it would be stored a second time.
        return [write for write in writes if write.idx < 0]
    for channel, other_task in stored:
        if step and channel in unclaimed and other_task not in step.tasks():
            raise _overlap(key, channel)
    return writes


def admit_replacement(reader: Reader, new: Record) -> None:
    """A checkpoint may be put again, but not so that its delta channels, or its children's, read differently."""
    if (old := reader.get(new.key)) is None:
        return
    reader.make_plain([old])

    def basis(record: Record, channel: str) -> object:
        if not record.holds(channel):
            return record.versions.get(channel), record.parent_id, channel in counted(record.metadata)
        blob = record.values.get(channel)
        return record.versions.get(channel), reader.codec.load(blob) if type(blob) is Blob else record.inline[channel]

    for channel in sorted(old.versions.keys() | new.versions.keys()):
        replayed = channel in counted(old.metadata) or reader.tx.delta_children(new.key, [channel])
        if replayed and channel not in new.carried and basis(old, channel) != basis(new, channel):
            raise conflict(new.key, f"checkpoint {new.key.id} exists, with another parent or another {channel!r}.")


def admit_checkpoint(
    reader: Reader, child: Record, step: Superstep | None, continues: bool
) -> tuple[list[Write], list[Write]]:
    """The parent's writes that `child` is made of, and those among them that must be stored first.

    `continues` says that the parent must have been saved.
    """
    channels = [channel for channel in counted(child.metadata) if chain.depends(child, channel)]
    key = child.key.at(child.parent_id or "")
    parent = reader.get(key) if child.parent_id else None
    if parent is None:
        if child.parent_id and (channels or continues):
            raise deleted(key)
        if channels and child.metadata.get("step") != -1:
            raise conflict(key, f"checkpoint {child.key.id} has no value for {channels[0]!r}, and names no parent.")
        return [], []
    channels = [channel for channel in channels if chain.moved(child, parent, channel)]
    taken = reader.plain_writes(key, [write for write in parent.writes if write.channel in channels])
    if step is None:
        if lacking := set(channels) - {write.channel for write in taken}:
            raise conflict(key, f"checkpoint {child.key.id} needs writes to {min(lacking)!r} that {key.id} lacks.")
        return taken, []
    stored, expected = digests(taken), step.expected(channels)
    missing: list[Write] = []
    for name in sorted(stored.keys() | expected.keys()):
        channel, task_id = name
        have, want = stored.get(name, []), expected.get(name, [])
        if have == want:
            continue
        # A task that runs again may write a channel in a place where it first wrote another.
        made = [write for write in step.unstored.get(task_id, ()) if write.channel == channel]
        if have != want[: len(have)] or len(made) != len(want) or _sealed(reader, key, [channel], child.key.id):
            raise _overlap(key, channel)
        for write in made[len(have) :]:
            place = max((w.idx for w in (*parent.writes, *missing) if w.task_id == task_id), default=-1)
            missing.append(write._replace(idx=max(place, -1) + 1))
    if unwritten := set(channels) - {write.channel for write in (*taken, *missing)}:
        raise _overlap(key, min(unwritten))
    return sorted(taken + missing), missing
