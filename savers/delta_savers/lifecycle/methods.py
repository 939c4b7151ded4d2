"""The operator's methods. Each is atomic for a thread, and clears that thread from the caches."""

import builtins
import sys
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar, cast

from langgraph.checkpoint.base import BaseCheckpointSaver

from delta_savers._plans import Plan, arun, awaitable, called, run, shielded, sync, work
from delta_savers._upstream import graph_allowlist
from delta_savers.errors import SettingError, ThreadConflictError
from delta_savers.lifecycle import convert, foreign, prune, rewrite, threads, verify
from delta_savers.lifecycle.threads import ThreadInfo
from delta_savers.lifecycle.verify import Problem
from delta_savers.limits import MAX_ID_BYTES, checked_text
from delta_savers.mode import attach
from delta_savers.mode.marker import Mode
from delta_savers.options import check_flag, check_number
from delta_savers.stores.reader import Reader
from delta_savers.stores.rows import Key, Query, Tx
from delta_savers.stores.saver import StoreSaver

T = TypeVar("T")

Track = Callable[[Sequence[str]], Iterable[str]]
"""Wraps the threads that a method works through, as `rich.progress.track` or `tqdm` does."""

_THREAD_PAGE = 256


def _ids(name: str, given: Sequence[Any]) -> list[str]:
    if isinstance(given, str | bytes):
        raise TypeError(f"Expected a list of {name}s, not one string")
    return [checked_text(name, value) for value in given]


class Lifecycle(BaseCheckpointSaver[Any]):
    base: BaseCheckpointSaver[Any]
    """The saver under all our wrappers."""
    given: "Lifecycle | None"
    """A saver of ours that the caller gave us to wrap. Changes go through its methods, which may be overridden."""

    @abstractmethod
    def forget(self, thread_id: str) -> Plan[None]:
        """Drop the thread from every cache."""

    def _ours(self, name: str) -> StoreSaver:
        if not isinstance(self.base, StoreSaver):
            raise foreign.unsupported(self.base, name)
        return self.base

    def _then_forget(self, thread_ids: Iterable[str], change: Plan[T]) -> Plan[T]:
        """A change that fails may have been made in part, or in whole with its reply lost."""
        try:
            result = yield from change
        except Exception:
            yield from self._forget_all(thread_ids)
            raise
        yield from self._forget_all(thread_ids)
        return result

    def _forget_all(self, thread_ids: Iterable[str]) -> Plan[None]:
        for thread_id in thread_ids:
            yield from self.forget(thread_id)

    def _pass_on(self, thread_ids: Iterable[str], name: str, /, *args: Any, **options: Any) -> Plan[Any]:
        """Have the wrapped saver's own method change these threads."""
        return shielded(self._then_forget(thread_ids, called(self.given or self.base, name, *args, **options)))

    def _change(self, core: StoreSaver, thread_id: str, change: Callable[[Reader], T], *also: str) -> Plan[T]:
        """The change and the purge are one job for the executor, so that a cancelled call does both or neither."""
        changing = work(False, core.database.change, thread_id, change, *also)
        return work(True, run, self._then_forget([thread_id], changing))

    def _apply(self, core: StoreSaver, thread_id: str, work: Callable[[Reader], T], dry_run: bool = False) -> Plan[T]:
        if dry_run:
            return core.database.do(core.database.inspect, thread_id, work)
        return self._change(core, thread_id, work)

    def _describe(self, find: Callable[[Tx], Sequence[str]]) -> Plan[builtins.list[ThreadInfo]]:
        core = self._ours("threads")
        return core.database.do(
            core.database.store.snapshot, lambda tx: threads.describe(tx, core.database.codec, find(tx))
        )

    def _thread_pages(self, after: str | None, limit: int | None) -> Iterator[Plan[builtins.list[ThreadInfo]]]:
        left = sys.maxsize if limit is None else check_number("limit", limit, 0)

        def page() -> Plan[builtins.list[ThreadInfo]]:
            nonlocal after, left
            size = min(left, _THREAD_PAGE)
            found = yield from self._describe(lambda tx: tx.thread_ids(after, size))
            after, left = (found[-1].thread_id, left - size) if len(found) == size else (None, 0)
            return found

        while left:
            yield page()

    def threads(self, *, after: str | None = None, limit: int | None = None) -> Iterator[ThreadInfo]:
        """Every thread, in order of id, read a page at a time. `after` is the last id of an earlier page."""
        for page in self._thread_pages(after, limit):
            yield from run(page)

    async def athreads(self, *, after: str | None = None, limit: int | None = None) -> AsyncIterator[ThreadInfo]:
        for page in self._thread_pages(after, limit):
            for info in await arun(page):
                yield info

    def _thread_mode(self, thread_id: str) -> Plan[Mode | None]:
        """`"delta"` if any checkpoint of the thread is, `"full"` if none is, and None if there is no such thread."""
        thread_id = checked_text("thread_id", thread_id)
        if not isinstance(self.base, StoreSaver):
            return (yield from foreign.thread_mode(self.base, thread_id))
        found = yield from self._describe(lambda _: [thread_id])
        return found[0].mode if found else None

    thread_mode, athread_mode = sync(_thread_mode), awaitable(_thread_mode)

    def _delete_thread(self, thread_id: str) -> Plan[None]:
        thread_id = checked_text("thread_id", thread_id)
        if isinstance(self.base, StoreSaver) and not self.given:
            yield from self._apply(self.base, thread_id, lambda reader: reader.tx.delete_thread(thread_id))
        else:
            yield from self._pass_on([thread_id], "delete_thread", thread_id)

    delete_thread, adelete_thread = sync(_delete_thread), awaitable(_delete_thread)

    def _prune(
        self,
        thread_ids: Sequence[str],
        *,
        strategy: str = "keep_latest",
        keep_last: int | None = None,
        dry_run: bool = False,
    ) -> Plan[Any]:
        """Keep each namespace's newest checkpoint, or its newest `keep_last`; or with `"delete"`, nothing.

        On our stores, returns how many checkpoints went.
        """
        thread_ids = _ids("thread_id", thread_ids)
        if self.given and not dry_run:
            more = {} if keep_last is None else {"keep_last": keep_last}
            return (yield from self._pass_on(thread_ids, "prune", thread_ids, strategy=strategy, **more))
        if strategy == "delete_all":  # the name that LangGraph's server uses
            strategy = "delete"
        if strategy not in ("keep_latest", "keep_last", "delete"):
            raise SettingError(f"strategy must be 'keep_latest', 'keep_last' or 'delete', not {strategy!r}")
        if strategy == ("keep_last" if keep_last is None else "delete"):
            raise SettingError(f"strategy {strategy!r} {'needs' if keep_last is None else 'cannot take'} keep_last=")
        keep = 0 if strategy == "delete" else check_number("keep_last", 1 if keep_last is None else keep_last)
        if not isinstance(self.base, StoreSaver) and keep <= 1 and not dry_run:
            return (yield from self._prune_foreign(thread_ids, bool(keep)))
        core, deleted = self._ours("prune with keep_last or dry_run"), 0
        work = partial(prune.prune, whole=core.database.store.whole_rows, keep_last=keep, dry_run=dry_run)
        for thread_id in thread_ids:
            deleted += yield from self._apply(core, thread_id, work, dry_run)
        return deleted

    prune, aprune = sync(_prune), awaitable(_prune)

    def _prune_foreign(self, thread_ids: Sequence[str], keep_latest: bool) -> Plan[None]:
        if keep_latest:
            foreign.require(self.base, "prune")
            for thread_id in thread_ids:
                yield from foreign.check_prune(self.base, thread_id)
        for thread_id in thread_ids:
            if keep_latest:
                yield from self._pass_on([thread_id], "prune", [thread_id])
            else:
                yield from self._delete_thread(thread_id)

    def _expire(self, older_than: timedelta, *, dry_run: bool = False, track: Track = iter) -> Plan[builtins.list[str]]:
        """Delete each thread whose newest checkpoint is older than `older_than`. Returns their ids."""
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise SettingError(f"older_than must be a timedelta of zero or more, not {older_than!r}")
        core, since = self._ours("expire"), datetime.now(UTC) - min(older_than, timedelta(days=500_000))
        idle: builtins.list[str] = []
        for page in self._thread_pages(None, None):
            idle += [info.thread_id for info in (yield from page) if threads.is_idle(info, since)]
        if dry_run:
            return idle
        if self.given:
            expired: builtins.list[str] = yield from self._pass_on(idle, "expire", older_than, track=track)
            yield from self._forget_all(set(expired).difference(idle))
            return expired
        deleted = []
        for thread_id in track(idle):
            if (yield from self._apply(core, thread_id, partial(threads.delete_if_idle, since=since))):
                deleted.append(thread_id)
        return deleted

    expire, aexpire = sync(_expire), awaitable(_expire)

    def _copy_thread(self, source_thread_id: str, target_thread_id: str) -> Plan[None]:
        """Copy a thread, with its history and open interrupts, to an id that is not in use."""
        source = checked_text("source_thread_id", source_thread_id)
        target = checked_text("target_thread_id", target_thread_id, MAX_ID_BYTES)

        def copy(reader: Reader) -> None:
            if reader.tx.keys(Query(target), None, 1):
                raise ThreadConflictError(target, "it already exists. Delete it first, or copy to another id.")
            reader.tx.delete_thread(target)
            reader.tx.copy_thread(source, target)

        if isinstance(core := self.base, StoreSaver) and not self.given:
            yield from self._change(core, target, copy, source)
        else:
            foreign.require(self.given or core, "copy_thread")
            yield from self._pass_on([target], "copy_thread", source, target)

    copy_thread, acopy_thread = sync(_copy_thread), awaitable(_copy_thread)

    def _delete_for_runs(self, run_ids: Sequence[str]) -> Plan[None]:
        """Delete the checkpoints whose metadata has one of these `run_id`s, unless a survivor is built on them."""
        run_ids = _ids("run_id", run_ids)
        if not isinstance(core := self.base, StoreSaver):
            foreign.require(core, "delete_for_runs")
            changed = yield from foreign.threads_of_runs(core, run_ids)
            yield from self._pass_on(changed, "delete_for_runs", run_ids)
            return

        def keys(tx: Tx, thread_id: str | None = None) -> builtins.list[Key]:
            queries = (Query(thread_id, filter={"run_id": run_id}) for run_id in run_ids)
            return [key for query in queries for key in tx.keys(query, None, sys.maxsize)]

        def delete(reader: Reader) -> None:
            prune.delete_runs(reader, core.database.store.whole_rows, keys(reader.tx, reader.thread_id))

        found = yield from core.database.do(core.database.store.read, keys)
        changed = {key.thread_id for key in found}
        if self.given:
            yield from self._pass_on(changed, "delete_for_runs", run_ids)
            return
        for thread_id in sorted(changed):
            yield from self._apply(core, thread_id, delete)

    delete_for_runs, adelete_for_runs = sync(_delete_for_runs), awaitable(_delete_for_runs)

    def _convert(
        self,
        thread_id: str,
        graph: attach.Graph,
        *,
        subgraphs: Mapping[str, attach.Graph] | None = None,
        head_only: bool = False,
        dry_run: bool = False,
    ) -> Plan[int]:
        """Rewrite a delta thread in full mode, with the graph's reducers. Returns how many checkpoints changed."""
        thread_id = checked_text("thread_id", thread_id)
        if self.given and not dry_run:
            return self._pass_on([thread_id], "convert", thread_id, graph, subgraphs=subgraphs, head_only=head_only)
        allowed: set[tuple[str, ...]] = set()
        for given in (graph, *(subgraphs or {}).values()):
            attach.declared_deltas(given)
            allowed.update(*map(graph_allowlist, attach.graphs(given)))
        core = self._ours("convert")
        core = core.with_allowlist(allowed) if allowed else core  # type: ignore[assignment]
        whole, compact = core.database.store.whole_rows, core.database.compact
        work = partial(
            convert.convert,
            graph=graph,
            subgraphs=subgraphs or {},
            whole=whole,
            compact=compact,
            head_only=head_only,
            dry_run=dry_run,
        )
        return self._apply(core, thread_id, work, dry_run)

    convert, aconvert = sync(_convert), awaitable(_convert)

    def _repack(self, thread_id: str, compact: bool = True, *, dry_run: bool = False) -> Plan[int]:
        """Rewrite a thread in the compact or the official format. Returns how many checkpoints it has."""
        core, thread_id = self._ours("repack"), checked_text("thread_id", thread_id)
        if dry_run:
            return (yield from self._apply(core, thread_id, lambda reader: len(rewrite.oldest_first(reader)), True))
        if self.given:
            return cast(int, (yield from self._pass_on([thread_id], "repack", thread_id, compact)))
        core.database.require_writable()
        if check_flag("compact", compact):
            yield from core.database.do(core.database.store.enable_pieces)
        work = partial(rewrite.repack, whole=core.database.store.whole_rows, compact=compact)
        return (yield from self._apply(core, thread_id, work))

    repack, arepack = sync(_repack), awaitable(_repack)

    def _all_ids(self, core: StoreSaver) -> Plan[builtins.list[str]]:
        return core.database.do(
            core.database.store.read, lambda tx: tx.thread_ids(None, 2**31 - 1) + tx.stray_thread_ids()
        )

    def _verify(
        self, thread_ids: Sequence[str] | str | None = None, *, track: Track = iter
    ) -> Plan[builtins.list[Problem]]:
        """Broken chains, damaged rows and orphans, in these threads or in all. Changes nothing."""
        core, problems = self._ours("verify"), []
        given = [thread_ids] if isinstance(thread_ids, str) else thread_ids
        for thread_id in track((yield from self._all_ids(core)) if given is None else _ids("thread_id", given)):
            problems += yield from self._apply(core, thread_id, verify.verify, dry_run=True)
        return problems

    verify, averify = sync(_verify), awaitable(_verify)

    def _vacuum(self, *, dry_run: bool = False, track: Track = iter) -> Plan[builtins.list[Problem]]:
        """Drop orphaned pieces and writes, and shrink a SQLite file. Returns the orphans."""
        core, dropped = self._ours("vacuum"), []
        if self.given and not dry_run:
            return cast(builtins.list[Problem], (yield from self._pass_on((), "vacuum", track=track)))
        if not dry_run:
            core.database.require_writable()
        for thread_id in track((yield from self._all_ids(core))):
            found = yield from self._apply(core, thread_id, verify.orphans, dry_run=True)
            dropped += (
                (yield from self._apply(core, thread_id, verify.drop_orphans)) if found and not dry_run else found
            )
        if not dry_run:
            yield from core.database.do(core.database.store.shrink)
        return dropped

    vacuum, avacuum = sync(_vacuum), awaitable(_vacuum)
