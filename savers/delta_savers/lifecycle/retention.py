"""Pruning and expiry in the background.

A round notes what the policy would delete, waits for the grace, and deletes what is still unwanted and has no lease.
The wait gives every worker time to lease what its runs are building on. Workers need no other coordination.
"""

import copy
import logging
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from delta_cache.process import PerProcess, unique
from delta_savers.backends.store import Store
from delta_savers.engine.database import Database
from delta_savers.engine.reader import Reader
from delta_savers.lifecycle import leases, prune, threads
from delta_savers.lifecycle.leases import Lease, Leases
from delta_savers.lifecycle.operations import THREAD_PAGE
from delta_savers.lifecycle.threads import Selection
from delta_savers.model.keys import Key, key_to_read
from delta_savers.model.options import Retention
from delta_savers.model.plans import Plan, run
from delta_savers.model.upstream import at_end_of_run, run_identity

logger = logging.getLogger("delta_savers")

_BETWEEN_SWEEPS = timedelta(hours=1)
# Seconds of rest for each second of CPU time, in a worker that is serving runs and in one that is not.
_REST_WHEN_BUSY, _REST_WHEN_QUIET = 50, 3
# A transaction holds SQLite's one write lock, so a large prune is made in parts.
_FEWEST_AT_ONCE, _PARTS = 64, 16
_RENEW_ONE_IN = 16
_CLOSE_SECONDS = 5.0


class Retainer:
    """A saver's handle on its retention. The background threads do not refer to it, and end when it is collected."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self._database, self._retention = database, retention
        self._worker = PerProcess(self._start)
        self._worker()

    def _start(self) -> "_Worker":
        worker = _Worker(self._database, self._retention)
        weakref.finalize(self, worker.stopped.set)
        return worker

    def use(self, database: Database) -> None:
        """The saver has another serializer, which whatever is rewritten must pass through."""
        self._database = self._worker().database = database

    def write(self, put: Plan[RunnableConfig]) -> Plan[RunnableConfig]:
        saved = yield from put
        if not (worker := self._worker()).stopped.is_set():
            worker.written[saved["configurable"]["thread_id"]] = None
        return saved

    def read(
        self, config: RunnableConfig, read: Callable[[], Plan[CheckpointTuple | None]]
    ) -> Plan[CheckpointTuple | None]:
        """A run that starts on a checkpoint that may be due to go leases it at once, and then reads it again."""
        worker, runs, key = self._worker(), self._database.runs, key_to_read(config)
        if worker.stopped.is_set() or not run_identity(config) or runs.find(config, key):
            return (yield from read())
        at_end_of_run(partial(runs.drop, config, key))
        found = yield from read()
        is_fork = self._retention.keep_last and key.id
        if not found or not (is_fork or worker.leases.is_idle(_stamp(found))):
            return found
        with _logged(f"lease a checkpoint of thread {key.thread_id!r}"):
            yield from worker.leases.replace(self._database, key.thread_id, [key_to_read(found.config)], ())
        runs.drop(config, key)
        return (yield from read())

    def close(self) -> None:
        if worker := self._worker.peek():
            worker.stopped.set()
            worker.leasing.join(_CLOSE_SECONDS)


def _stamp(found: CheckpointTuple) -> datetime | None:
    try:
        stamped = datetime.fromisoformat(found.checkpoint["ts"])
    except (KeyError, TypeError, ValueError):
        return None
    return stamped if stamped.tzinfo else stamped.replace(tzinfo=UTC)


@contextmanager
def _logged(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("Retention could not %s, and will try again: %s: %s", action, type(error).__name__, error)


class _Worker:
    """One process's two threads: leases must be taken in time, however long a prune lasts."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self.database, self.leases = database, Leases(retention)
        self.written: dict[str, None] = {}
        """Threads to look at, oldest first."""
        self.stopped = threading.Event()
        self._retention, self._grace = retention, retention.grace.total_seconds()
        self._store: PerProcess[Store] = PerProcess(database.store.for_background)
        self._swept_to: str | None = None
        self._next_sweep = 0.0
        self._retiring = threading.Thread(target=self._retire, name="delta-savers-retention", daemon=True)
        self.leasing = threading.Thread(target=self._lease, name="delta-savers-leases", daemon=True)
        self._retiring.start()
        self.leasing.start()

    def _open(self) -> Database:
        database = copy.copy(self.database)
        database.store = self._store()
        return database

    def _tick(self) -> bool:
        """Wait a moment. False once stopped. A store on an async connection is not ready until it is first used."""
        while not self.stopped.wait(leases.CHECK_EVERY * self._grace):
            if self.database.store.ready:
                return True
        return False

    def _lease(self) -> None:
        while self._tick():
            with _logged("check on this worker's runs"):
                self._change_leases(self.leases.changes(self._open()))
        self._retiring.join()
        self._change_leases(self.leases.releases())
        if (store := self._store.take()) and store is not self.database.store:
            store.close()

    def _change_leases(self, changes: dict[str, tuple[list[Key], list[Lease]]]) -> None:
        for thread_id, (keys, old) in changes.items():
            with _logged(f"change the leases of thread {thread_id!r}"):
                run(self.leases.replace(self._open(), thread_id, keys, old))

    def _retire(self) -> None:
        while self._tick():
            with _logged("look for threads"):
                self._round()
                while self._swept_to is not None and not self.stopped.is_set():
                    self._round()

    def _round(self) -> None:
        with self._paced():
            long, idle = self._sweep() if time.monotonic() >= self._next_sweep else ([], [])
        jobs = [(thread_id, partial(self._expire, thread_id)) for thread_id in idle]
        written = list(self.written)[:THREAD_PAGE]
        for thread_id in dict.fromkeys(written + long):
            self.written.pop(thread_id, None)
            if (keep_last := self._retention.keep_last) and not self.stopped.is_set():
                with self._paced(), _logged(f"read thread {thread_id!r}"):
                    if doomed := self._open().inspect(thread_id, partial(prune.doomed_by_prune, keep_last=keep_last)):
                        jobs.append((thread_id, partial(self._prune, thread_id, keep_last, doomed)))
        if jobs:
            self.stopped.wait(self._grace)
        for thread_id, job in jobs:
            if not self.stopped.is_set():
                with self._paced(), _logged(f"retire thread {thread_id!r}"):
                    job()

    @contextmanager
    def _paced(self) -> Iterator[None]:
        """The rest has a limit, so that a worker that writes faster than it deletes works harder and catches up."""
        start = time.thread_time()
        yield
        factor = _REST_WHEN_BUSY if self.written or self.leases.positions else _REST_WHEN_QUIET
        self.stopped.wait(min(factor * (time.thread_time() - start), self._grace))

    def _sweep(self) -> tuple[list[str], list[str]]:
        """Among the next page of all threads, those that may be too long, and those that are idle."""
        keep_last, idle = self._retention.keep_last, self._retention.idle

        def page(reader: Reader) -> tuple[list[str], list[str], list[str]]:
            ids = reader.tx.thread_ids(self._swept_to, THREAD_PAGE)
            long = (
                [s.root.thread_id for s in reader.tx.summaries(ids) if s.checkpoints > keep_last] if keep_last else []
            )
            found = threads.describe(reader, ids, Selection(idle_since=datetime.now(UTC) - idle)) if idle else []
            return ids, long, [i.thread_id for i in found if not (i.interrupted and self._retention.keep_interrupted)]

        ids, long, expired = self._open().inspect("", page)
        self._swept_to = ids[-1] if len(ids) == THREAD_PAGE else None
        if self._swept_to is None:
            pause = min(_BETWEEN_SWEEPS, idle / 10) if idle else _BETWEEN_SWEEPS
            self._next_sweep = time.monotonic() + pause.total_seconds()
        return [thread_id for thread_id in long if thread_id not in expired], expired

    def _expire(self, thread_id: str) -> None:
        assert self._retention.idle
        interrupted = False if self._retention.keep_interrupted else None
        selection = Selection(None, interrupted, datetime.now(UTC) - self._retention.idle)

        def delete(reader: Reader) -> bool:
            return not leases.in_use(self.database, reader) and threads.delete_if_selected(reader, selection)

        if self._open().change(thread_id, delete):
            logger.info("Retention deleted idle thread %r", thread_id)

    def _prune(self, thread_id: str, keep_last: int, doomed: Collection[Key]) -> None:
        at_once = max(_FEWEST_AT_ONCE, len(doomed) // _PARTS)

        def part(reader: Reader) -> bool:
            if in_use := leases.in_use(self.database, reader):
                self.written[thread_id] = None
            unwanted = prune.doomed_by_prune(reader, keep_last, in_use)
            # Renewing the pieces rewrites every survivor. Where many will soon go too, a later prune does it.
            renew = len(unwanted.difference(doomed)) <= _FEWEST_AT_ONCE or not unique().randrange(_RENEW_ONE_IN)
            return prune.prune_part(reader, unwanted.intersection(doomed), at_once, renew)

        start = time.monotonic()
        # The lock is left free for as long as it was held, so that other processes get it too.
        while self._open().change(thread_id, part) and not self.stopped.wait(time.monotonic() - start):
            start = time.monotonic()
