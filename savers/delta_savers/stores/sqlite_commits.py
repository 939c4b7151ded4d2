"""Group commit: whoever gets the write lock commits every waiting write, so that they share one fsync."""

import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from delta_savers.stores.sqlite_connections import Pooled, Shared
from delta_savers.stores.sqlite_guarded import Entries

Work = Callable[[sqlite3.Connection], Any]

PATIENCE_SECONDS = 0.002


@dataclass(slots=True)
class _Job:
    work: Work
    bell: "threading.Lock | None" = None
    """Released when the job is done. An `Event` takes several times as long."""
    done: bool = False
    result: Any = None
    error: BaseException | None = None


def alone(connections: Shared | Pooled, work: Work) -> Any:
    with connections.write_lock:
        _commit(connections.writer(), [job := _Job(work)])
    return job.result


def together(connections: Shared | Pooled, work: Work, more_coming: Callable[[], bool] | None) -> Any:
    """If `more_coming`, wait a moment for that write to commit this one. Refused `Entries` give False."""
    job, waiting = _Job(work), connections.waiting
    if more_coming:
        job.bell = threading.Lock()
        job.bell.acquire()
    try:
        waiting.append(job)
        if not (job.bell and more_coming and more_coming() and job.bell.acquire(timeout=PATIENCE_SECONDS)):
            with connections.write_lock:
                if not job.done:
                    jobs = waiting[:]
                    del waiting[: len(jobs)]
                    _settle(connections, [each for each in jobs if not each.done])
    finally:
        job.done = True  # if it was interrupted, it must not be stored later, perhaps after a delete
    if job.error:
        raise job.error
    return job.result


def _settle(connections: Shared | Pooled, jobs: list[_Job]) -> None:
    """One job's failure is not another's."""
    try:
        _commit(connections.writer(), jobs)
    except BaseException as error:
        if isinstance(error, Exception) and len(jobs) > 1:
            for job in jobs:
                _settle(connections, [job])
            return
        for job in jobs:
            if isinstance(error, sqlite3.IntegrityError) and type(job.work) is Entries:
                job.result = False
            else:
                job.error = error
    for job in jobs:
        job.done = True
        if job.bell:
            job.bell.release()


def _commit(connection: sqlite3.Connection, jobs: list[_Job]) -> None:
    """A transaction that the connection's owner has open is committed, as by the official saver, but never undone."""
    undo: tuple[str, ...] = () if connection.in_transaction else ("ROLLBACK",)
    try:
        if entries := _one_statement(jobs):
            entries(connection)
        elif not _switched(connection, "BEGIN IMMEDIATE"):
            undo = ()
            connection.execute("SAVEPOINT delta_savers")
            undo = ("ROLLBACK TO delta_savers", "RELEASE delta_savers")
        for job in jobs:
            job.result = True if entries else job.work(connection)
        if always_in_transaction(connection):
            connection.commit()  # which opens the next, as its owner expects
        elif connection.in_transaction:
            _switched(connection, "COMMIT")
    except BaseException:
        for statement in undo if connection.in_transaction else ():
            connection.execute(statement)
        raise


def always_in_transaction(connection: sqlite3.Connection) -> bool:
    """Whether it was made with `autocommit=False`, which Python 3.12 added."""
    return getattr(connection, "autocommit", None) is False


def _switched(connection: sqlite3.Connection, statement: str) -> bool:
    """Begin or commit. False if the owner has done so, as a node can at any moment. Real failures have other codes."""
    try:
        connection.execute(statement)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
            raise
        return False
    return True


def _one_statement(jobs: list[_Job]) -> Entries | None:
    if len(jobs) == 1:
        return work if type(work := jobs[0].work) is Entries else None
    merged = Entries()
    for job in jobs:
        if type(job.work) is not Entries:
            return None
        merged.extend(job.work)
    return merged if merged.fit() else None
