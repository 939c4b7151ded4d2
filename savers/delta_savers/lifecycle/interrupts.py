"""Telling, with no graph, whether a checkpoint waits at an interrupt."""

from collections.abc import Sequence

from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME, TASKS
from langgraph.constants import START

from delta_savers.codec.layout import Record
from delta_savers.engine.reader import Reader
from delta_savers.model.rows import Write


def unanswered(writes: Sequence[Write]) -> list[Write]:
    """The calls of `interrupt()` whose task has not finished since. LangGraph leaves an answered one in place."""
    finished = {write.task_id for write in writes if write.channel not in (INTERRUPT, RESUME, ERROR)}
    return [write for write in writes if write.channel == INTERRUPT and write.task_id not in finished]


def waits(reader: Reader, newest: Record) -> bool:
    """Whether a namespace's newest checkpoint is at an interrupt, its own or a subgraph's.

    LangGraph stores nothing for a static interrupt. All that shows is a node that is due to run and has not failed,
    which is also how a run looks that is under way, or was killed.
    """
    failed = any(write.channel == ERROR for write in newest.writes)
    return bool(unanswered(newest.writes)) or (not failed and _has_next(reader, newest))


def _has_next(reader: Reader, record: Record) -> bool:
    def triggers(channel: str) -> bool:
        if channel == TASKS:
            return bool(reader.value(record, channel))
        if channel.startswith("join:"):  # join:a+b:target holds the nodes that are done; if deferred, with a flag
            done = seen if isinstance(seen := reader.value(record, channel), set) else seen[0]
            return len("+".join(done)) == len(channel.split(":")[1])
        return channel == START or channel.startswith("branch:")

    return bool(record.head.get("pending_sends")) or any(map(triggers, [*record.inline, *record.values]))
