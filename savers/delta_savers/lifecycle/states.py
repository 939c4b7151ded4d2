"""A checkpoint's state, read with or without its graph, and the difference between two."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.types import TASKS
from langgraph.types import Interrupt

from delta_savers.codec.layout import Record, reading
from delta_savers.engine import transcripts
from delta_savers.engine.reader import Reader
from delta_savers.graph.attach import Graph
from delta_savers.graph.messages import delta_messages
from delta_savers.lifecycle import convert, interrupts, prune
from delta_savers.model.errors import ThreadError
from delta_savers.model.keys import Query
from delta_savers.model.marker import HIDDEN
from delta_savers.model.upstream import MISSING, DeltaSnapshot, replay


class NotFoundError(ThreadError, LookupError):
    """There is no such thread, namespace or checkpoint."""


class ThreadState(NamedTuple):
    checkpoint_ns: str
    checkpoint_id: str
    values: dict[str, Any]
    unreduced: list[str]
    """The delta channels whose reducer is unknown. The value of each is `{"snapshot": ..., "writes": [...]}`."""
    interrupts: list[Interrupt]
    """The calls of `interrupt()` that have no answer, a subgraph's included."""
    waiting: bool
    """Whether it is its namespace's newest checkpoint and waits at an interrupt, dynamic or static."""
    namespaces: list[str]
    """All of the thread's."""


class Difference(NamedTuple):
    channel: str
    change: Literal["added", "removed", "changed"]
    item: Any
    """A message's id, a dict's key or a list's index. None stands for the whole value."""
    before: Any
    after: Any


def state(reader: Reader, ns: str | None, checkpoint_id: str | None, graph: Graph | None) -> ThreadState:
    """With no `ns`, a checkpoint that is named is looked for in every namespace."""
    query = Query(reader.thread_id, ns if checkpoint_id else ns or "", checkpoint_id)
    record = next(map(reader.get, reader.tx.keys(query, None, 1)), None)
    if record is None or HIDDEN in record.metadata:
        what = f"checkpoint {checkpoint_id}" if checkpoint_id else "checkpoint"
        raise NotFoundError(reader.thread_id, f"it has no {what}" + (f" in namespace {ns!r}" if ns else ""))
    values, unreduced = _values(reader, record, graph)
    with reading(key := record.key):
        raised = [reader.codec.load(w.blob) for w in reader.plain_writes(key, interrupts.unanswered(record.writes))]
    heads = [head for head, _ in reader.tx.namespaces([reader.thread_id])]
    return ThreadState(
        key.ns,
        key.id,
        {ch: values[ch] for ch in sorted(values) if ch != TASKS and not ch.startswith(("branch:", "join:"))},
        unreduced,
        [found for held in raised for found in (held if isinstance(held, list | tuple) else [held])],
        key in heads and interrupts.waits(reader, record),
        sorted(head.ns for head in heads),
    )


def _values(reader: Reader, record: Record, graph: Graph | None) -> tuple[dict[str, Any], list[str]]:
    def plain(value: Any) -> Any:
        return value.value if type(value) is DeltaSnapshot else value

    specs = convert.reducers(graph, {}, record.key.ns) if graph else {"messages": delta_messages()}
    values = {ch: plain(transcripts.value(reader, record, ch)) for ch in (*record.inline, *record.values)}
    unreduced = []
    for channel, trace in reader.traces(record.key, prune.replayed_channels(reader, record)).items():
        found = transcripts.load_history(reader, record.key, channel, trace.steps)
        if channel in specs:
            values[channel] = replay(specs[channel], found).get()
        elif found["writes"] or "seed" in found:
            values[channel] = {"snapshot": plain(found.get("seed")), "writes": [write[2] for write in found["writes"]]}
            unreduced.append(channel)
    return values, unreduced


def diff(reader: Reader, first: str, second: str, graph: Graph | None) -> list[Difference]:
    states = [state(reader, None, checkpoint_id, graph) for checkpoint_id in (first, second)]
    found: list[Difference] = []
    for channel in sorted(states[0].values | states[1].values):
        before, after = (side.values.get(channel, MISSING) for side in states)
        if any(channel in side.unreduced for side in states):
            before, after = (_as_writes(side, channel) for side in states)
        found += _differences(channel, before, after)
    return found


def _as_writes(side: ThreadState, channel: str) -> list[Any]:
    """A channel with no known reducer, as its snapshot and then its writes."""
    if channel not in side.unreduced:
        return [side.values[channel]] if channel in side.values else []
    snapshot, writes = side.values[channel].values()
    return [*([] if snapshot is None else [snapshot]), *writes]


def _differences(channel: str, before: Any, after: Any) -> Iterator[Difference]:
    present = [value for value in (before, after) if value is not MISSING]
    old, new = ({} if value is MISSING else {None: value} for value in (before, after))
    if all(isinstance(value, list) for value in present) or all(isinstance(value, dict) for value in present):
        items = [{} if value is MISSING else _items(value) for value in (before, after)]
        # Messages that only changed places are shown as a change of the whole.
        if items[0] != items[1] or not any(present):
            old, new = items
    for item in {**old, **new}:
        if item not in new:
            yield Difference(channel, "removed", item, old[item], None)
        elif item not in old:
            yield Difference(channel, "added", item, None, new[item])
        elif old[item] != new[item] or type(old[item]) is not type(new[item]):
            yield Difference(channel, "changed", item, old[item], new[item])


def _items(value: list[Any] | dict[Any, Any]) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    by_id = {item.id: item for item in value if isinstance(item, BaseMessage) and item.id}
    return by_id if len(by_id) == len(value) else dict(enumerate(value))
