"""The operator's calls, as blocking functions. Each is atomic for a thread, and clears that thread from the caches."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from langgraph.checkpoint.base import BaseCheckpointSaver

from delta_savers.backends.store import Tx
from delta_savers.engine import hidden, rewrite
from delta_savers.engine.database import Database
from delta_savers.engine.reader import Reader
from delta_savers.graph import attach
from delta_savers.lifecycle import convert as converting
from delta_savers.lifecycle import prune as pruning
from delta_savers.lifecycle import threads
from delta_savers.lifecycle import verify as verifying
from delta_savers.lifecycle.threads import Selection, ThreadInfo, Where
from delta_savers.lifecycle.verify import Problem
from delta_savers.model.errors import SettingError, ThreadConflictError
from delta_savers.model.keys import Key, Query
from delta_savers.model.limits import MAX_ID_BYTES, checked_text
from delta_savers.model.marker import Mode
from delta_savers.model.options import check_flag, check_number
from delta_savers.model.upstream import graph_allowlist

T = TypeVar("T")

Track = Callable[[Sequence[str]], Iterable[str]]
"""Wraps the threads that a call works through, as `rich.progress.track` or `tqdm` does."""

THREAD_PAGE = 256


def checked_ids(name: str, given: Iterable[Any]) -> list[str]:
    if isinstance(given, str | bytes):
        raise TypeError(f"Expected a list of {name}s, not one string")
    return [checked_text(name, value) for value in given]


@contextmanager
def changing(database: Database, dry_run: bool) -> Iterator[Callable[[list[str], Callable[[Reader], Any]], list[Any]]]:
    """A function that runs work on each of some threads, in one transaction. The log is erased once, at the end."""

    def run(thread_ids: list[str], work: Callable[[Reader], T]) -> list[T]:
        def on_each(reader: Reader) -> list[T]:
            return [work(reader.of(thread_id)) for thread_id in thread_ids]

        first, *others = thread_ids
        if dry_run:
            return database.inspect(first, on_each)
        try:
            return database.change(first, on_each, *others)
        finally:
            for thread_id in others:
                database.forget(thread_id)

    try:
        yield run
    finally:
        if not dry_run and database.store.ready and not database.store.read_only:
            database.store.erase_log()


def _each(
    database: Database, thread_ids: Iterable[str], work: Callable[[Reader], T], dry_run: bool, at_once: int = 1
) -> list[T]:
    remaining, results = iter(thread_ids), []
    with changing(database, dry_run) as run:
        while group := list(islice(remaining, at_once)):
            results += run(group, work)
    return results


def thread_page(
    database: Database, after: str | None, limit: int, selection: Selection, sizes: bool = False
) -> tuple[list[ThreadInfo], str | None]:
    """Those of the next `limit` threads that are selected, and the id to go on after, or None at the end."""

    def page(reader: Reader) -> tuple[list[ThreadInfo], str | None]:
        ids = reader.tx.thread_ids(after, limit)
        return threads.describe(reader, ids, selection, sizes), ids[-1] if len(ids) == limit else None

    return database.inspect("", page)


def thread_mode(database: Database, thread_id: str) -> Mode | None:
    thread_id = checked_text("thread_id", thread_id)
    found = database.inspect(thread_id, lambda reader: threads.describe(reader, [thread_id], Selection(), sizes=True))
    return found[0].mode if found else None


def delete_thread(database: Database, thread_id: str) -> None:
    thread_id = checked_text("thread_id", thread_id)
    _each(database, [thread_id], lambda reader: reader.tx.delete_thread(thread_id), dry_run=False)


def checkpoints_to_keep(strategy: str, keep_last: int | None) -> int:
    if strategy in ("delete", "delete_all"):  # the second is the name that LangGraph's server uses
        if keep_last is not None:
            raise SettingError(f"strategy {strategy!r} cannot take keep_last=")
        return 0
    if strategy not in ("keep_latest", "keep_last"):
        raise SettingError(f"strategy must be 'keep_latest', 'keep_last' or 'delete', not {strategy!r}")
    if strategy == "keep_last" and keep_last is None:
        raise SettingError("strategy 'keep_last' needs keep_last=")
    return check_number("keep_last", 1 if keep_last is None else keep_last)


def prune(
    database: Database,
    thread_ids: Sequence[str],
    *,
    strategy: str = "keep_latest",
    keep_last: int | None = None,
    dry_run: bool = False,
) -> int:
    work = partial(pruning.prune, keep_last=checkpoints_to_keep(strategy, keep_last), dry_run=dry_run)
    return sum(_each(database, checked_ids("thread_id", thread_ids), work, dry_run))


def expire(
    database: Database,
    older_than: timedelta,
    *,
    where: Where | None = None,
    keep_interrupted: bool = False,
    dry_run: bool = False,
    track: Track = iter,
) -> list[str]:
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        raise SettingError(f"older_than must be a timedelta of zero or more, not {older_than!r}")
    since = datetime.now(UTC) - min(older_than, timedelta(days=500_000))
    interrupted = False if check_flag("keep_interrupted", keep_interrupted) else None
    selection = Selection(threads.checked_where(where), interrupted, since)
    idle: list[str] = []
    after: str | None = None
    while True:
        page, after = thread_page(database, after, THREAD_PAGE, selection)
        idle += [info.thread_id for info in page]
        if after is None:
            break
    if dry_run:
        return idle
    deleted = _each(database, track(idle), partial(threads.delete_if_selected, selection=selection), dry_run=False)
    return [thread_id for thread_id, gone in zip(idle, deleted, strict=False) if gone]


def copy_thread(database: Database, source_thread_id: str, target_thread_id: str) -> None:
    source = checked_text("source_thread_id", source_thread_id)
    target = checked_text("target_thread_id", target_thread_id, MAX_ID_BYTES)

    def copy(reader: Reader) -> None:
        if reader.tx.keys(Query(target), None, 1):
            raise ThreadConflictError(target, "it already exists. Delete it first, or copy to another id.")
        reader.tx.delete_thread(target)
        rewrite.copy(reader.of(source), reader)

    database.change(target, copy, source)


def delete_for_runs(database: Database, run_ids: Sequence[str]) -> None:
    run_ids = checked_ids("run_id", run_ids)

    def keys(tx: Tx, thread_id: str | None = None) -> list[Key]:
        queries = (Query(thread_id, filter={"run_id": run_id}) for run_id in run_ids)
        return [key for query in queries for key in tx.keys(query, None, sys.maxsize)]

    def delete(reader: Reader) -> None:
        pruning.delete_runs(reader, keys(reader.tx, reader.thread_id))

    _each(database, sorted({key.thread_id for key in database.query(keys)}), delete, dry_run=False)


def for_graphs(database: Database, graphs: Iterable[attach.Graph]) -> Database:
    """The database with a serializer that may build the classes of these graphs' states."""
    allowed: set[tuple[str, ...]] = set()
    for given in graphs:
        attach.declared_deltas(given)
        allowed.update(*map(graph_allowlist, attach.graphs(given)))
    if not allowed:
        return database
    return database.with_serde(BaseCheckpointSaver(serde=database.codec.serde).with_allowlist(allowed).serde)


def converter(
    database: Database, graph: attach.Graph, subgraphs: Mapping[str, attach.Graph], head_only: bool, dry_run: bool
) -> tuple[Database, Callable[[Reader], int]]:
    work = partial(converting.convert, graph=graph, subgraphs=subgraphs, head_only=head_only, dry_run=dry_run)
    return for_graphs(database, [graph, *subgraphs.values()]), work


def convert(
    database: Database,
    thread_id: str,
    graph: attach.Graph,
    *,
    subgraphs: Mapping[str, attach.Graph] | None = None,
    head_only: bool = False,
    dry_run: bool = False,
) -> int:
    database, work = converter(database, graph, subgraphs or {}, head_only, dry_run)
    return _each(database, [checked_text("thread_id", thread_id)], work, dry_run)[0]


def repacker(database: Database, compact: bool, dry_run: bool) -> Callable[[Reader], int]:
    def work(reader: Reader) -> int:
        keys = rewrite.oldest_first(reader)
        count = len(keys) - len(hidden.among(reader.tx, keys))
        if not dry_run:
            verifying.repack_and_mend(reader, keys, compact)
        return count

    if check_flag("compact", compact) and not dry_run:
        database.require_writable()
        database.store.enable_pieces()
    return work


def repack(database: Database, thread_id: str, compact: bool = True, *, dry_run: bool = False) -> int:
    work = repacker(database, compact, dry_run)
    return _each(database, [checked_text("thread_id", thread_id)], work, dry_run)[0]


def _all_ids(database: Database) -> list[str]:
    return database.query(lambda tx: tx.thread_ids(None, 2**31 - 1) + tx.stray_thread_ids())


def verify(database: Database, thread_ids: Sequence[str] | str | None = None, *, track: Track = iter) -> list[Problem]:
    given = [thread_ids] if isinstance(thread_ids, str) else thread_ids
    wanted = _all_ids(database) if given is None else checked_ids("thread_id", given)
    reports = _each(database, track(wanted), verifying.verify, dry_run=True, at_once=8)
    return [problem for found in reports for problem in found]


def vacuum(database: Database, *, dry_run: bool = False, track: Track = iter) -> list[Problem]:
    if not dry_run:
        database.require_writable()
    orphans: list[Problem] = []
    for thread_id in track(_all_ids(database)):
        found = database.inspect(thread_id, verifying.orphans)
        orphans += database.change(thread_id, verifying.drop_orphans) if found and not dry_run else found
    if not dry_run:
        database.store.shrink()
    return orphans
