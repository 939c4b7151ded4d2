"""The operator's methods of a saver. Each is atomic for a thread, and safe beside a live run."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

from langgraph.checkpoint.base import BaseCheckpointSaver

from delta_savers.engine.database import Database
from delta_savers.engine.engine import Engine, Keeper
from delta_savers.graph.attach import Graph
from delta_savers.lifecycle import bulk, operations
from delta_savers.lifecycle.bulk import ThreadResult
from delta_savers.lifecycle.operations import THREAD_PAGE, Track
from delta_savers.lifecycle.threads import Order, Selection, ThreadInfo, Where, checked_where, ranked
from delta_savers.lifecycle.verify import Problem
from delta_savers.model.errors import SettingError, UnsupportedError
from delta_savers.model.marker import Mode
from delta_savers.model.options import check_flag, check_number
from delta_savers.model.plans import Plan, arun, run

P = ParamSpec("P")
T = TypeVar("T")

Operation = Callable[Concatenate[Database, P], T]


class Operations(BaseCheckpointSaver[Any]):
    _keeper: Keeper

    def _find_database(self) -> Database | None:
        return self._keeper.database if isinstance(self._keeper, Engine) else None

    def _database(self, needed_for: str) -> Database:
        if (database := self._find_database()) is None:
            raise UnsupportedError(
                f"{type(getattr(self, 'inner', self)).__name__} has no {needed_for}. "
                "Open the same database with delta_savers.open_saver to use it."
            )
        return database

    def _operate(self, operation: Operation[P, T], /, *args: P.args, **options: P.kwargs) -> Plan[T]:
        """Run a function of `lifecycle.operations`: on a worker thread, if the caller is async."""
        database = self._database(operation.__name__)
        return database.store.workers.call_long(partial(operation, database, *args, **options))

    def threads(
        self,
        *,
        where: Where | None = None,
        interrupted: bool | None = None,
        sizes: bool = False,
        sort: Order = "id",
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[ThreadInfo]:
        """The threads whose newest root checkpoint has the metadata in `where`, read a page at a time.

        `interrupted` picks those that wait at an interrupt, or those that do not. `sizes` fills in `bytes`, which reads
        every row. `sort` by `"size"` or `"activity"` puts the greatest first. `after` is an id to start after.
        """
        for page in self._thread_pages(where, interrupted, sizes, sort, after, limit):
            yield from run(page)

    async def athreads(
        self,
        *,
        where: Where | None = None,
        interrupted: bool | None = None,
        sizes: bool = False,
        sort: Order = "id",
        after: str | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[ThreadInfo]:
        """The async twin of `threads`."""
        for page in self._thread_pages(where, interrupted, sizes, sort, after, limit):
            for info in await arun(page):
                yield info

    def _thread_pages(
        self,
        where: Where | None,
        interrupted: bool | None,
        sizes: bool,
        sort: Order,
        after: str | None,
        limit: int | None,
    ) -> Iterator[Plan[list[ThreadInfo]]]:
        database = self._database("threads")
        left = sys.maxsize if limit is None else check_number("limit", limit, 0)
        if sort not in get_args(Order):
            raise SettingError(f"sort must be 'id', 'size' or 'activity', not {sort!r}")
        if sort != "id" and after is not None:
            raise SettingError(f"after continues a listing in order of id, so it cannot go with sort {sort!r}")
        selection = Selection(
            checked_where(where), None if interrupted is None else check_flag("interrupted", interrupted)
        )
        sizes = check_flag("sizes", sizes) or sort == "size"
        held: list[ThreadInfo] = []

        def page() -> Plan[list[ThreadInfo]]:
            nonlocal after, left
            size = min(left, THREAD_PAGE) if sort == "id" and not any(f is not None for f in selection) else THREAD_PAGE
            read = partial(operations.thread_page, database, after, size, selection, sizes)
            found, after = yield from database.store.workers.call(read)
            if sort != "id":
                held.extend(found)
                found = ranked(held, sort) if after is None else []
            found = found[:left]
            left = 0 if after is None else left - len(found)
            return found

        while left:
            yield page()

    def thread_mode(self, thread_id: str) -> Mode | None:
        """`"delta"` if any checkpoint of the thread is, `"full"` if none is, and None if there is no such thread."""
        return run(self._operate(operations.thread_mode, thread_id))

    async def athread_mode(self, thread_id: str) -> Mode | None:
        """The async twin of `thread_mode`."""
        return await arun(self._operate(operations.thread_mode, thread_id))

    def delete_thread(self, thread_id: str) -> None:
        """Delete a thread, in either mode, and purge it from the cache."""
        run(self._operate(operations.delete_thread, thread_id))

    async def adelete_thread(self, thread_id: str) -> None:
        """The async twin of `delete_thread`."""
        await arun(self._operate(operations.delete_thread, thread_id))

    def prune(
        self,
        thread_ids: Sequence[str],
        *,
        strategy: str = "keep_latest",
        keep_last: int | None = None,
        dry_run: bool = False,
    ) -> Any:
        """Keep each namespace's newest checkpoint, or its newest `keep_last`; or with `"delete"`, nothing.

        On our stores, returns how many checkpoints went.
        """
        return run(self._operate(operations.prune, thread_ids, strategy=strategy, keep_last=keep_last, dry_run=dry_run))

    async def aprune(
        self,
        thread_ids: Sequence[str],
        *,
        strategy: str = "keep_latest",
        keep_last: int | None = None,
        dry_run: bool = False,
    ) -> Any:
        """The async twin of `prune`."""
        plan = self._operate(operations.prune, thread_ids, strategy=strategy, keep_last=keep_last, dry_run=dry_run)
        return await arun(plan)

    def expire(
        self,
        older_than: timedelta,
        *,
        where: Where | None = None,
        keep_interrupted: bool = False,
        dry_run: bool = False,
        track: Track = iter,
    ) -> list[str]:
        """Delete each thread whose newest checkpoint is older than `older_than`. Returns their ids.

        `where` is as for `threads`. `keep_interrupted` spares the threads that wait at an interrupt.
        """
        return run(
            self._operate(
                operations.expire,
                older_than,
                where=where,
                keep_interrupted=keep_interrupted,
                dry_run=dry_run,
                track=track,
            )
        )

    async def aexpire(
        self,
        older_than: timedelta,
        *,
        where: Where | None = None,
        keep_interrupted: bool = False,
        dry_run: bool = False,
        track: Track = iter,
    ) -> list[str]:
        """The async twin of `expire`."""
        return await arun(
            self._operate(
                operations.expire,
                older_than,
                where=where,
                keep_interrupted=keep_interrupted,
                dry_run=dry_run,
                track=track,
            )
        )

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy a thread, with its history and open interrupts, to an id that is not in use."""
        run(self._operate(operations.copy_thread, source_thread_id, target_thread_id))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The async twin of `copy_thread`."""
        await arun(self._operate(operations.copy_thread, source_thread_id, target_thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete the checkpoints whose metadata has one of these `run_id`s, unless a survivor is built on them."""
        run(self._operate(operations.delete_for_runs, run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """The async twin of `delete_for_runs`."""
        await arun(self._operate(operations.delete_for_runs, run_ids))

    def convert(
        self,
        thread_id: str,
        graph: Graph,
        *,
        subgraphs: Mapping[str, Graph] | None = None,
        head_only: bool = False,
        dry_run: bool = False,
    ) -> int:
        """Rewrite a delta thread in full mode, with the graph's reducers. Returns how many checkpoints changed."""
        convert = operations.convert
        return run(self._operate(convert, thread_id, graph, subgraphs=subgraphs, head_only=head_only, dry_run=dry_run))

    async def aconvert(
        self,
        thread_id: str,
        graph: Graph,
        *,
        subgraphs: Mapping[str, Graph] | None = None,
        head_only: bool = False,
        dry_run: bool = False,
    ) -> int:
        """The async twin of `convert`."""
        convert = operations.convert
        plan = self._operate(convert, thread_id, graph, subgraphs=subgraphs, head_only=head_only, dry_run=dry_run)
        return await arun(plan)

    def repack(self, thread_id: str, compact: bool = True, *, dry_run: bool = False) -> int:
        """Rewrite a thread in the compact or the official format. Returns how many checkpoints it has."""
        return run(self._operate(operations.repack, thread_id, compact, dry_run=dry_run))

    async def arepack(self, thread_id: str, compact: bool = True, *, dry_run: bool = False) -> int:
        """The async twin of `repack`."""
        return await arun(self._operate(operations.repack, thread_id, compact, dry_run=dry_run))

    def prune_threads(
        self,
        thread_ids: Sequence[str],
        keep_last: int = 1,
        *,
        graph: Graph | None = None,
        dry_run: bool = False,
        track: Track = iter,
    ) -> list[ThreadResult]:
        """`prune`, with each thread's checkpoints, bytes and refusal. `keep_last=0` deletes the threads.

        With the `graph` that wrote them, delta channels keep nothing that was removed before the oldest survivor.
        """
        return run(self._operate(bulk.prune_threads, thread_ids, keep_last, graph=graph, dry_run=dry_run, track=track))

    async def aprune_threads(
        self,
        thread_ids: Sequence[str],
        keep_last: int = 1,
        *,
        graph: Graph | None = None,
        dry_run: bool = False,
        track: Track = iter,
    ) -> list[ThreadResult]:
        """The async twin of `prune_threads`."""
        return await arun(
            self._operate(bulk.prune_threads, thread_ids, keep_last, graph=graph, dry_run=dry_run, track=track)
        )

    def repack_threads(
        self, thread_ids: Sequence[str], compact: bool = True, *, dry_run: bool = False, track: Track = iter
    ) -> list[ThreadResult]:
        """`repack` for many threads, with each one's checkpoints, bytes and refusal."""
        return run(self._operate(bulk.repack_threads, thread_ids, compact, dry_run=dry_run, track=track))

    async def arepack_threads(
        self, thread_ids: Sequence[str], compact: bool = True, *, dry_run: bool = False, track: Track = iter
    ) -> list[ThreadResult]:
        """The async twin of `repack_threads`."""
        return await arun(self._operate(bulk.repack_threads, thread_ids, compact, dry_run=dry_run, track=track))

    def convert_threads(
        self,
        thread_ids: Sequence[str],
        graph: Graph,
        *,
        subgraphs: Mapping[str, Graph] | None = None,
        head_only: bool = False,
        dry_run: bool = False,
        track: Track = iter,
    ) -> list[ThreadResult]:
        """`convert` for many threads, with each one's checkpoints, bytes and refusal."""
        return run(
            self._operate(
                bulk.convert_threads,
                thread_ids,
                graph,
                subgraphs=subgraphs,
                head_only=head_only,
                dry_run=dry_run,
                track=track,
            )
        )

    async def aconvert_threads(
        self,
        thread_ids: Sequence[str],
        graph: Graph,
        *,
        subgraphs: Mapping[str, Graph] | None = None,
        head_only: bool = False,
        dry_run: bool = False,
        track: Track = iter,
    ) -> list[ThreadResult]:
        """The async twin of `convert_threads`."""
        return await arun(
            self._operate(
                bulk.convert_threads,
                thread_ids,
                graph,
                subgraphs=subgraphs,
                head_only=head_only,
                dry_run=dry_run,
                track=track,
            )
        )

    def verify(self, thread_ids: Sequence[str] | str | None = None, *, track: Track = iter) -> list[Problem]:
        """Broken chains, damaged rows, stray writes and orphans, in these threads or in all. Changes nothing."""
        return run(self._operate(operations.verify, thread_ids, track=track))

    async def averify(self, thread_ids: Sequence[str] | str | None = None, *, track: Track = iter) -> list[Problem]:
        """The async twin of `verify`."""
        return await arun(self._operate(operations.verify, thread_ids, track=track))

    def vacuum(self, *, dry_run: bool = False, track: Track = iter) -> list[Problem]:
        """Drop orphaned pieces and writes, and shrink a SQLite file. Returns the orphans."""
        return run(self._operate(operations.vacuum, dry_run=dry_run, track=track))

    async def avacuum(self, *, dry_run: bool = False, track: Track = iter) -> list[Problem]:
        """The async twin of `vacuum`."""
        return await arun(self._operate(operations.vacuum, dry_run=dry_run, track=track))
