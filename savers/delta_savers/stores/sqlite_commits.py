"""Group commit: whoever gets the write lock commits every waiting write, so that they share one fsync."""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from delta_savers.stores import sqlite_guarded as guarded
from delta_savers.stores.sqlite_connections import Pooled, Shared

Work = Callable[[sqlite3.Connection], Any] | guarded.Statement
"""A statement's result is how many rows it changed."""


@dataclass(slots=True)
class _Job:
    work: Work
    done: bool = False
    result: Any = None
    error: BaseException | None = None


def alone(connections: Shared | Pooled, work: Work) -> Any:
    with connections.write_lock:
        _commit(connections.writer(), [job := _Job(work)])
    return job.result


def together(connections: Shared | Pooled, work: Work) -> Any:
    waiting = connections.waiting
    waiting.append(job := _Job(work))
    with connections.write_lock:
        if not job.done:
            jobs = waiting[:]
            del waiting[: len(jobs)]
            _settle(connections, jobs)
    if job.error:
        raise job.error
    return job.result


def _settle(connections: Shared | Pooled, jobs: list[_Job]) -> None:
    """One job's failure is not another's."""
    try:
        _commit(connections.writer(), jobs)
    except BaseException as error:
        for job in jobs:
            if isinstance(error, Exception) and len(jobs) > 1:
                _settle(connections, [job])
            else:
                job.error = error
    for job in jobs:
        job.done = True


def _commit(connection: sqlite3.Connection, jobs: list[_Job]) -> None:
    try:
        # A caller's connection may have a transaction open. The official saver commits it too.
        if (len(jobs) > 1 or callable(jobs[0].work)) and not connection.in_transaction:
            connection.execute("BEGIN IMMEDIATE")
        for job in jobs:
            job.result = job.work(connection) if callable(job.work) else guarded.run(connection, job.work)
        if connection.in_transaction:
            connection.execute("COMMIT")
    except BaseException:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
        raise
