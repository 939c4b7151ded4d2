"""Transactions on a connection that may be the caller's, in any of sqlite3's modes."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from delta_savers.backends.sqlite.tx import SqliteTx

T = TypeVar("T")


def write(connection: sqlite3.Connection, work: Callable[[], T]) -> T:
    """A transaction that the connection's owner has open is committed, as by the official saver, but never undone."""
    undo: tuple[str, ...] = () if connection.in_transaction else ("ROLLBACK",)
    try:
        if not _try(connection, "BEGIN IMMEDIATE"):
            undo = ()
            connection.execute("SAVEPOINT delta_savers")
            undo = ("ROLLBACK TO delta_savers", "RELEASE delta_savers")
        result = work()
        if always_in_transaction(connection):
            connection.commit()  # which opens the next, as its owner expects
        elif connection.in_transaction:
            _try(connection, "COMMIT")
    except BaseException:
        for statement in undo if connection.in_transaction else ():
            connection.execute(statement)
        raise
    return result


def read(connection: sqlite3.Connection, work: Callable[[], T]) -> T:
    connection.execute("SAVEPOINT reading")
    try:
        return work()
    finally:
        connection.execute("RELEASE reading")


def commits_each_statement(connection: sqlite3.Connection) -> bool:
    return connection.isolation_level is None and not connection.in_transaction


@contextmanager
def outside_any(connection: Any) -> Iterator[None]:
    """Leave the standing transaction of `autocommit=False`, for statements that cannot run in one."""
    if switch := always_in_transaction(connection):
        connection.autocommit = True
    try:
        yield
    finally:
        if switch:
            connection.autocommit = False


@contextmanager
def pragma(connection: sqlite3.Connection, name: str, value: int, at_most: bool = False) -> Iterator[None]:
    """Change a setting for a while. With `at_most`, only lower it."""
    tx = SqliteTx(connection, True)
    ((before,),) = tx.sql(f"PRAGMA {name}")
    if change := before > value if at_most else before != value:
        connection.execute(f"PRAGMA {name} = {value}").fetchall()
    try:
        yield
    finally:
        if change:
            tx.sql(f"PRAGMA {name} = {'FAST' if (name, before) == ('secure_delete', 2) else before}")


def always_in_transaction(connection: sqlite3.Connection) -> bool:
    """Whether it was made with `autocommit=False`, which Python 3.12 added."""
    return getattr(connection, "autocommit", None) is False


def _try(connection: sqlite3.Connection, statement: str) -> bool:
    """Begin or commit. False if the owner has done so, as a node can at any moment. Real failures have other codes."""
    try:
        connection.execute(statement)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
            raise
        return False
    return True
