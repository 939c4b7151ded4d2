"""Keeping the invariant that every reader relies on: a delta checkpoint's parent holds exactly the writes that it took.

These run under the thread's lock, for the few changes whose conditions did not hold in a shared commit.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import attrgetter

from delta_savers.codec.layout import Record
from delta_savers.engine import hidden, history
from delta_savers.engine.reader import Reader
from delta_savers.engine.runs import Run, Superstep
from delta_savers.model.errors import conflict, deleted
from delta_savers.model.keys import Key, Query
from delta_savers.model.marker import counted
from delta_savers.model.rows import Blob, Row, Write
from delta_savers.model.upstream import is_update_path


def make_room_for(reader: Reader, key: Key, writes: Sequence[Write], run: Run | None, is_known: bool) -> bool:
    """Move to twins the children whose state `writes` would change. Returns whether the writes should be stored.

    `is_known` says that the caller is a run or an update whose checkpoint will be matched with these writes.
    """
    parent = reader.get(key)
    if parent is None:
        return run is None or _is_early(reader, key, run)
    stored = {(write.task_id, write.idx): write for write in parent.writes}
    deltas = {*counted(parent.metadata), *parent.snapshots()}
    if any(write.channel in deltas for write in writes) and not (run and key.id > run.loaded):
        reader.require_current()
    if not is_known:
        _refuse_to_drop(reader, key, [(w, stored.get((w.task_id, w.idx))) for w in writes if w.channel in deltas])
    channels = {write.channel for write in writes if write.idx >= 0 and (write.task_id, write.idx) not in stored}
    children = [key.at(child_id) for child_id in reader.tx.delta_children(key, sorted(channels))] if channels else []
    for child in map(reader.open, reader.pages(children, 1)):
        if not channels.isdisjoint(child.replayed()):
            move_to_twin(reader, child, parent)
    return True


def _is_early(reader: Reader, key: Key, run: Run) -> bool:
    """A run writes at a checkpoint that is not there: either not yet, or no longer."""
    newest = reader.tx.keys(Query(key.thread_id, key.ns), None, 1)
    if run.saved and not (newest and newest[0].id >= run.saved):
        raise deleted(key)
    if key.id == run.saved:
        raise deleted(key)
    return key.id > run.saved


def _refuse_to_drop(reader: Reader, key: Key, pairs: Sequence[tuple[Write, Write | None]]) -> None:
    """A write whose place is taken is dropped, and the caller's checkpoint would be rebuilt from the other."""
    for new, old in pairs:
        if old and (old.channel, reader.plain_writes(key, [old])[0].blob) != (new.channel, new.blob):
            raise conflict(key, f"task {new.task_id} has already written other values at checkpoint {key.id}.")


def move_to_twin(reader: Reader, child: Record, parent: Record) -> None:
    """Give a stored checkpoint a parent of its own, which holds the writes that it is made of."""
    taken = _plain(reader, parent, history.moved_channels(child, parent))
    reader.tx.set_parent(child.key, hidden.store(reader, hidden.new_twin(parent), taken))


def has_stray_writes(child: Record, parent: Record) -> bool:
    """Whether the parent holds writes that the child did not take, and that only the version rule leaves out."""
    unmoved = set(child.replayed()).difference(history.moved_channels(child, parent))
    return any(write.channel in unmoved for write in parent.writes)


def find_parent(
    reader: Reader, child: Record, step: Superstep | None, needs_parent: bool
) -> tuple[str | None, list[Write]]:
    """The id of a parent that holds exactly the writes that a new checkpoint took, and those writes."""
    key = child.key.at(child.parent_id or "")
    depends = [channel for channel in child.replayed() if channel in child.versions]
    if not child.parent_id:
        if taken := step.writes_to(depends) if step else []:
            return hidden.store(reader, hidden.new_stub(child, {}), taken), taken
        if depends and child.metadata.get("step") != -1:
            raise conflict(key, f"checkpoint {child.key.id} has no value for {depends[0]!r}, and names no parent.")
        return None, []
    if (parent := reader.get(key)) is None:
        if depends or needs_parent:
            raise deleted(key)
        return key.id, []
    moved = history.moved_channels(child, parent)
    stored = _plain(reader, parent, child.replayed())
    taken = step.writes_to(moved) if step else []
    if unknown := set(moved).difference(write.channel for write in taken):
        taken = sorted(taken + _only_candidates(child, [w for w in stored if w.channel in unknown], unknown))
    if _leads_to_other_branches_writes(reader, child, parent):
        return hidden.store(reader, replace(hidden.new_twin(parent), parent_id=None), taken), taken
    if _by_channel(taken) == _by_channel(stored):
        return key.id, taken
    return hidden.store(reader, hidden.new_twin(parent), taken), taken


def _leads_to_other_branches_writes(reader: Reader, child: Record, parent: Record) -> bool:
    """A full checkpoint has no value for a channel that its branch never wrote, so a walk does not stop there."""
    unwritten = [channel for channel in child.replayed() if not parent.holds(channel)]
    if not unwritten or parent.replayed() or not parent.versions.keys().isdisjoint(unwritten):
        return False
    rows: dict[str, Row] = {}
    next_id, seen = parent.parent_id, set()
    while next_id and next_id not in seen:
        seen.add(next_id)
        if next_id not in rows:
            rows = {row.key.id: row for row in reader.tx.ancestors(parent.key.at(next_id), unwritten)}
        if next_id not in rows:
            return False
        if any(write.channel in unwritten for write in rows[next_id].writes):
            return True
        next_id = rows[next_id].parent_id
    return False


def _only_candidates(child: Record, stored: list[Write], channels: Collection[str]) -> list[Write]:
    """Where nothing says which writes a checkpoint took, it took all, unless they show that several runs made them."""
    key = child.key.at(child.parent_id or "")
    if lacking := set(channels).difference(write.channel for write in stored):
        raise conflict(key, f"checkpoint {child.key.id} needs writes to {min(lacking)!r} that {key.id} lacks.")
    tasks = {(write.task_path, write.task_id) for write in stored if write.task_path}
    paths = {path for path, _ in tasks}
    if len(paths) < len(tasks) or len(set(map(is_update_path, paths))) > 1:
        raise conflict(
            key,
            f"several runs wrote at checkpoint {key.id}, and this call's config does not show which it belongs to. "
            "A wrapper around the saver must pass on the whole config, or a copy of it.",
        )
    return stored


def check_replacement(reader: Reader, old: Record, new: Record) -> str | None:
    """A checkpoint may be put again, but not so that its delta channels, or its children's, read differently.

    Returns the parent that it is to have.
    """
    reader.make_plain([old])
    parents = hidden.among(reader.tx, [old.key.at(old.parent_id or "")])
    # `list` names the visible parent, so a caller may give either.
    same_parent = new.parent_id == old.parent_id or list(parents.values()) == [new.parent_id]

    def basis(record: Record, channel: str) -> object:
        if not record.holds(channel):
            return record.versions.get(channel), record is old or same_parent, channel in counted(record.metadata)
        blob = record.values.get(channel)
        return record.versions.get(channel), reader.codec.load(blob) if type(blob) is Blob else record.inline[channel]

    for channel in sorted(old.versions.keys() | new.versions.keys()):
        replayed = channel in counted(old.metadata) or reader.tx.delta_children(new.key, [channel])
        if replayed and channel not in new.carried and basis(old, channel) != basis(new, channel):
            raise conflict(new.key, f"checkpoint {new.key.id} exists, with another parent or another {channel!r}.")
    return old.parent_id if same_parent else new.parent_id


def _plain(reader: Reader, parent: Record, channels: Collection[str]) -> list[Write]:
    return reader.plain_writes(parent.key, [write for write in parent.writes if write.channel in channels])


def _by_channel(writes: Sequence[Write]) -> list[tuple[str, Blob]]:
    return [(write.channel, write.blob) for write in sorted(writes, key=attrgetter("channel"))]
