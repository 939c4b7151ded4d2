"""A thread's checkpoints as a list: what ran, where it forked, and where it stopped."""

from datetime import datetime
from typing import Literal, NamedTuple

from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS

from delta_savers.codec.layout import Record
from delta_savers.engine import hidden
from delta_savers.engine.reader import Reader
from delta_savers.engine.rewrite import ROWS_AT_ONCE
from delta_savers.lifecycle import interrupts
from delta_savers.lifecycle.threads import stamped_at
from delta_savers.model.keys import Key


class CheckpointInfo(NamedTuple):
    checkpoint_id: str
    parent_id: str | None
    step: int | None
    time: datetime | None
    source: str | None
    """LangGraph's word for what made it: `"input"`, `"loop"`, `"update"` or `"fork"`."""
    nodes: list[str]
    """Those that ran between its parent and it."""
    fork: bool
    """Whether its parent has an older child."""
    interrupt: Literal["waiting", "passed"] | None


class _Outline(NamedTuple):
    """What a checkpoint's children need to know of it."""

    seen: dict[str, dict[str, object]]
    sent_to: list[str]
    failed: bool


def timeline(reader: Reader, ns: str, limit: int | None) -> list[CheckpointInfo]:
    """Newest first."""
    stored = {key: parent for key, parent in reader.tx.parents(reader.thread_id).items() if key.ns == ns}
    originals = hidden.among(reader.tx, stored)
    parents = {
        key.id: originals.get(key.at(parent), parent) if parent else None
        for key, parent in sorted(stored.items())
        if key not in originals
    }
    first_child = {parent: child for child, parent in reversed(parents.items()) if parent}
    listed = set(list(parents)[::-1][:limit])
    needed = sorted(listed.union(filter(None, map(parents.get, listed))))
    outlines: dict[str | None, _Outline] = {}
    found: dict[str, CheckpointInfo] = {}
    for record in map(reader.open, reader.pages([Key(reader.thread_id, ns, id_) for id_ in needed], ROWS_AT_ONCE)):
        id_, channels = record.key.id, {write.channel for write in record.writes}
        parent_id, source = parents.get(id_), record.metadata.get("source")
        outline = outlines[id_] = _outline_of(reader, record)
        if id_ not in listed:
            continue
        nodes: list[str] = []
        if (before := outlines.get(parent_id)) and source not in ("input", "fork"):
            moved = {node for node, seen in outline.seen.items() if seen != before.seen.get(node)}
            nodes = sorted({*moved, *(before.sent_to if source == "loop" else ())} - {INTERRUPT, "__input__"})
            # A static interrupt leaves no trace until the run that goes on from it notes what it has seen.
            if INTERRUPT in moved and source == "loop" and not before.failed and parent_id in found:
                found[parent_id] = found[parent_id]._replace(interrupt="passed")
        waiting = id_ == needed[-1] and interrupts.waits(reader, record)
        found[id_] = CheckpointInfo(
            id_,
            parent_id,
            record.metadata.get("step"),
            stamped_at(record),
            source,
            nodes,
            first_child.get(parent_id or "", id_) != id_,
            "waiting" if waiting else "passed" if INTERRUPT in channels else None,
        )
    return list(found.values())[::-1]


def _outline_of(reader: Reader, record: Record) -> _Outline:
    # A node that a `Send` starts leaves no mark in `versions_seen`.
    sends = reader.value(record, TASKS) if record.holds(TASKS) else ()
    failed = any(write.channel == ERROR for write in record.writes)
    return _Outline(record.head.get("versions_seen", {}), [send.node for send in sends], failed)
