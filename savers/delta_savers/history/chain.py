"""The one history algorithm: which of its ancestors' writes a checkpoint's state is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import DeltaChannelHistory

from delta_savers.errors import broken
from delta_savers.mode.marker import counted
from delta_savers.stores.layout import Record
from delta_savers.stores.rows import Write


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


def moved(child: Record, parent: Record, channel: str) -> bool:
    """Nothing records which child took a checkpoint's writes, but one that kept the version took none."""
    return bool(child.versions.get(channel) != parent.versions.get(channel))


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
    target: Record, channel: str, ancestor: Callable[[str], Record | None], seed: Callable[[Record], Any]
) -> Trace:
    """Walk from `target` back to the nearest stored value. The steps hold each write's blob."""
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


def to_history(
    channel: str, steps: Sequence[Step], load_seed: Callable[[Any], Any], load: Callable[[Any], Any]
) -> DeltaChannelHistory:
    if not steps:
        return {"writes": []}
    whole = fold(steps)
    history: DeltaChannelHistory = {"writes": [(task_id, channel, load(blob)) for task_id, blob in whole.writes]}
    if whole.seed is not None:
        history["seed"] = load_seed(whole.seed)
    return history
