"""The one history algorithm: which of its ancestors' writes a checkpoint's state is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import DeltaChannelHistory

from delta_savers.codec.layout import Record, reading
from delta_savers.codec.values import Codec
from delta_savers.model.errors import broken
from delta_savers.model.keys import Key
from delta_savers.model.marker import counted
from delta_savers.model.rows import Write


class Step(NamedTuple):
    """A channel's state at checkpoint `id`: its state at `parent_id`, or else `seed`, and then `writes`."""

    id: str
    parent_id: str | None
    seed: Any = None
    writes: Sequence[tuple[str, Any]] = ()
    stored: bool = False
    """Whether the checkpoint itself holds `seed`."""

    def map(self, function: Callable[[Any], Any]) -> "Step":
        seed = None if self.seed is None else function(self.seed)
        return Step(self.id, self.parent_id, seed, [(t, function(w)) for t, w in self.writes], self.stored)


class Trace(NamedTuple):
    steps: list[Step]
    """Newest first."""
    settled: bool
    """Whether no later write can change these steps, which makes them fit to cache."""
    joined: bool = False
    """Whether the older steps came from the cache."""


def moved(child: Record, parent: Record, channel: str) -> bool:
    """Nothing records which child took a checkpoint's writes, but one that kept the version took none."""
    return bool(child.versions.get(channel) != parent.versions.get(channel))


def moved_channels(child: Record, parent: Record) -> list[str]:
    return [channel for channel in child.replayed() if channel in child.versions and moved(child, parent, channel)]


def depends(record: Record, channel: str) -> bool:
    """Whether LangGraph left this channel's value out, counting on the checkpoint's ancestors."""
    # A loop checkpoint names all its delta channels. One that langgraph 1.2 made in update_state may not,
    # and may have no writes behind it either.
    written_as_delta = channel in counted(record.metadata) or record.metadata.get("source") == "loop"
    return written_as_delta and channel in record.versions and not record.holds(channel)


def taken(child: Record, parent: Record | None, channel: str) -> list[Write]:
    """The parent's writes that made the child's value. Raises if the stored data shows a gap."""
    thread_id, _, child_id = child.key
    if parent is None:
        if child.parent_id and not child.holds(channel):
            raise broken(thread_id, child_id, f"its ancestor {child.parent_id} is missing")
        # Step -1 never had an ancestor. Official savers leave a run that begins with a Command like this.
        if depends(child, channel) and child.metadata.get("step") != -1:
            raise broken(thread_id, child_id, f"it has no value for {channel!r} and no ancestor")
        return []
    if not moved(child, parent, channel):
        return []
    writes = [write for write in parent.writes if write.channel == channel]
    if depends(child, channel) and (not writes or _has_gap(parent.writes)):
        raise broken(thread_id, child_id, f"a write to {channel!r} is missing from {parent.key.id}")
    return writes


def _has_gap(writes: Iterable[Write]) -> bool:
    """A task numbers its writes from 0, though an interrupt, resume or error takes a number with it."""
    numbers: dict[str, list[int]] = {}
    for write in writes:
        numbers.setdefault(write.task_id, []).append(write.idx)
    return any(min(task) >= 0 and max(task) >= len(task) for task in numbers.values())


def trace(
    target: Record,
    channel: str,
    ancestor: Callable[[str], Record | None],
    seed: Callable[[Record], Any],
    cached: Mapping[str, Step] | None = None,
) -> Trace:
    """Walk from `target` back to the nearest stored value, or `cached` history. The steps hold each write's blob."""
    # LangGraph only asks about a channel that has a version. Without one, the version rule has no say.
    versioned = channel in target.versions
    steps: dict[str, Step] = {}
    settled = versioned and not target.holds(channel)
    child: Record | None = target
    while child is not None:
        child_id = child.key.id
        if child_id in steps:
            raise broken(target.key.thread_id, target.key.id, f"its ancestors form a loop at {child_id}")
        if child is not target and child.holds(channel):
            steps[child_id] = Step(child_id, None, seed(child), stored=True)
            break
        if cached and child is not target and (older := follow(cached, child_id)):
            return Trace([*steps.values(), *older], settled, joined=True)
        if versioned and channel not in child.versions:
            steps[child_id] = Step(child_id, None)
            break
        parent = ancestor(child.parent_id) if child.parent_id else None
        if versioned or parent is None:
            writes = taken(child, parent, channel) if versioned else []
        else:
            writes = [write for write in parent.writes if write.channel == channel]
        # A conversion can give the target a value and drop its ancestors between a reader's two calls.
        own = seed(child) if parent is None and child.holds(channel) else None
        steps[child_id] = Step(child_id, parent.key.id if parent else None, own, [(w.task_id, w.blob) for w in writes])
        settled = settled and channel in counted(child.metadata)
        child = parent
    return Trace(list(steps.values()), settled)


def follow(steps: Mapping[str, Step], checkpoint_id: str) -> list[Step] | None:
    """The steps from a checkpoint back to its seed, if they are all there."""
    found: list[Step] = []
    next_id: str | None = checkpoint_id
    while next_id is not None:
        if next_id not in steps or len(found) >= len(steps):
            return None
        found.append(steps[next_id])
        next_id = found[-1].parent_id
    return found


def fold(steps: Sequence[Step]) -> Step:
    """The same history as one step."""
    return Step(steps[0].id, None, steps[-1].seed, [write for step in reversed(steps) for write in step.writes])


def steps_of(record: Record, taken_writes: Sequence[Write]) -> dict[str, Step]:
    """A new checkpoint's step for each of its delta channels."""
    id_, steps = record.key.id, {}
    for channel in record.snapshots() if record.values else ():
        steps[channel] = Step(id_, None, record.values[channel], stored=True)
    for channel in record.replayed():
        writes = [(write.task_id, write.blob) for write in taken_writes if write.channel == channel]
        steps[channel] = Step(id_, record.parent_id if channel in record.versions else None, None, writes)
    return steps


def to_history(
    channel: str, steps: Sequence[Step], load_seed: Callable[[Any], Any], load_write: Callable[[Any], Any]
) -> DeltaChannelHistory:
    if not steps:
        return {"writes": []}
    folded = fold(steps)
    found: DeltaChannelHistory = {"writes": [(task_id, channel, load_write(blob)) for task_id, blob in folded.writes]}
    if folded.seed is not None:
        found["seed"] = load_seed(folded.seed)
    return found


def load(codec: Codec, key: Key, channel: str, steps: Sequence[Step]) -> DeltaChannelHistory:
    with reading(key):
        return to_history(channel, steps, lambda seed: codec.load(seed, (key.thread_id, key.ns, channel)), codec.load)
