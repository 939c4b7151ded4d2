"""Changing many threads in one call, with a result for each. One thread's refusal does not stop the rest."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from delta_savers.engine.database import Database
from delta_savers.engine.reader import Reader
from delta_savers.graph.attach import Graph
from delta_savers.lifecycle import convert, operations
from delta_savers.lifecycle import prune as pruning
from delta_savers.lifecycle.operations import THREAD_PAGE, Track, checked_ids
from delta_savers.model.errors import SettingError, ThreadError
from delta_savers.model.options import check_number

_GROUP, _GROUP_BYTES = 32, 2**18


class ThreadResult(NamedTuple):
    thread_id: str
    checkpoints: int
    """How many were deleted, converted or rewritten."""
    bytes_before: int
    """0 if there was no such thread."""
    bytes_after: int | None
    """None in a dry run."""
    error: str | None
    """Why the thread was left as it was."""


def prune_threads(
    database: Database,
    thread_ids: Sequence[str],
    keep_last: int = 1,
    *,
    graph: Graph | None = None,
    dry_run: bool = False,
    track: Track = iter,
) -> list[ThreadResult]:
    reducers = partial(convert.reducers, graph, {}) if graph else None
    work = partial(pruning.prune, keep_last=check_number("keep_last", keep_last, 0), dry_run=dry_run, reducers=reducers)
    return _results(operations.for_graphs(database, [graph] if graph else []), thread_ids, work, dry_run, track)


def repack_threads(
    database: Database, thread_ids: Sequence[str], compact: bool = True, *, dry_run: bool = False, track: Track = iter
) -> list[ThreadResult]:
    return _results(database, thread_ids, operations.repacker(database, compact, dry_run), dry_run, track)


def convert_threads(
    database: Database,
    thread_ids: Sequence[str],
    graph: Graph,
    *,
    subgraphs: Mapping[str, Graph] | None = None,
    head_only: bool = False,
    dry_run: bool = False,
    track: Track = iter,
) -> list[ThreadResult]:
    database, work = operations.converter(database, graph, subgraphs or {}, head_only, dry_run)
    return _results(database, thread_ids, work, dry_run, track)


def _results(
    database: Database, thread_ids: Sequence[str], work: Callable[[Reader], int], dry_run: bool, track: Track
) -> list[ThreadResult]:
    ids = list(dict.fromkeys(checked_ids("thread_id", thread_ids)))
    before = _bytes(database, ids)
    done: dict[str, tuple[int, str | None]] = {}

    def attempt(group: list[str]) -> None:
        try:
            done.update((thread_id, (count, None)) for thread_id, count in zip(group, run(group, work), strict=True))
        except (ThreadError, SettingError) as error:
            if len(group) == 1:
                done[group[0]] = 0, str(error)
            for thread_id in group if len(group) > 1 else ():
                attempt([thread_id])

    with operations.changing(database, dry_run) as run:
        for group in _groups(track(ids), before):
            attempt(group)
    after = {} if dry_run else _bytes(database, ids)
    return [
        ThreadResult(thread_id, count, before.get(thread_id, 0), None if dry_run else after.get(thread_id, 0), error)
        for thread_id, (count, error) in done.items()
    ]


def _groups(ids: Iterable[str], sizes: dict[str, int]) -> Iterator[list[str]]:
    """Small threads share a transaction. A large one has its own, so that no other thread's writers wait for it."""
    group: list[str] = []
    for thread_id in ids:
        if group and (len(group) == _GROUP or sum(sizes.get(t, 0) for t in (*group, thread_id)) > _GROUP_BYTES):
            yield group
            group = []
        group.append(thread_id)
    if group:
        yield group


def _bytes(database: Database, ids: Sequence[str]) -> dict[str, int]:
    def of(page: Sequence[str]) -> dict[str, int]:
        return {thread_id: total.bytes for thread_id, total in database.query(lambda tx: tx.totals(page)).items()}

    pages = (ids[start : start + THREAD_PAGE] for start in range(0, len(ids), THREAD_PAGE))
    return {thread_id: size for page in pages for thread_id, size in of(page).items()}
