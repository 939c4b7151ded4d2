"""The operator's calls that only read, as blocking functions. Each sees one state of a thread."""

from collections.abc import Sequence
from functools import partial

from delta_savers.engine.database import Database
from delta_savers.graph.attach import Graph
from delta_savers.lifecycle import sizes, states, timeline
from delta_savers.lifecycle.operations import Track, checked_ids, for_graphs
from delta_savers.lifecycle.sizes import ThreadSize
from delta_savers.lifecycle.states import Difference, ThreadState
from delta_savers.lifecycle.timeline import CheckpointInfo
from delta_savers.model.limits import checked_text
from delta_savers.model.options import check_number


def thread_history(
    database: Database, thread_id: str, *, checkpoint_ns: str = "", limit: int | None = None
) -> list[CheckpointInfo]:
    limit = None if limit is None else check_number("limit", limit, 0)
    work = partial(timeline.timeline, ns=checked_text("checkpoint_ns", checkpoint_ns), limit=limit)
    return database.inspect(checked_text("thread_id", thread_id), work)


def thread_state(
    database: Database,
    thread_id: str,
    checkpoint_id: str | None = None,
    *,
    checkpoint_ns: str | None = None,
    graph: Graph | None = None,
) -> ThreadState:
    ns = None if checkpoint_ns is None else checked_text("checkpoint_ns", checkpoint_ns)
    checkpoint_id = checked_text("checkpoint_id", checkpoint_id) if checkpoint_id else None
    work = partial(states.state, ns=ns, checkpoint_id=checkpoint_id, graph=graph)
    return for_graphs(database, [graph] if graph else []).inspect(checked_text("thread_id", thread_id), work)


def thread_diff(
    database: Database, thread_id: str, first: str, second: str, *, graph: Graph | None = None
) -> list[Difference]:
    first, second = checked_ids("checkpoint_id", [first, second])
    work = partial(states.diff, first=first, second=second, graph=graph)
    return for_graphs(database, [graph] if graph else []).inspect(checked_text("thread_id", thread_id), work)


def thread_sizes(database: Database, thread_ids: Sequence[str], *, track: Track = iter) -> list[ThreadSize]:
    found = (database.inspect(thread_id, sizes.size) for thread_id in track(checked_ids("thread_id", thread_ids)))
    return list(filter(None, found))


def disk_bytes(database: Database) -> int:
    return database.query(lambda tx: tx.disk_bytes())
