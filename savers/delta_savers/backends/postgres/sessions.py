"""Running statements on one psycopg connection, sync or async."""

import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

import psycopg
from psycopg import AsyncConnection, AsyncRawCursor, Connection, RawCursor
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.errors import ReadOnlySqlTransaction
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import tuple_row

from delta_cache.process import PerProcess

Statement = tuple[str, Sequence[Any]]
"""SQL with `$1` for a parameter, and its parameters."""

AnyConnection = Connection[Any] | AsyncConnection[Any]

_WATCH_SECONDS = 0.2
_BEGIN: Statement = "BEGIN ISOLATION LEVEL READ COMMITTED", ()
_COMMIT: Statement = "COMMIT", ()


class ConnectionLost(Exception):
    """The connection can no longer be used, whatever ended it. Another may work."""

    def __init__(self, error: psycopg.Error) -> None:
        self.error = error


def in_transaction(connection: AnyConnection) -> bool:
    return connection.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)


def read_committed(statements: Sequence[Statement]) -> list[Statement]:
    """The statements in an explicit transaction, for `run` on an idle connection."""
    return [_BEGIN, *statements, _COMMIT]


def run(connection: Connection[Any], statements: Sequence[Statement], prepare: bool, deadline: float) -> list[Any]:
    """Send the statements in one round trip and one transaction, and return the rows of the last."""
    begins = statements[0] is _BEGIN
    with _watched(connection, deadline):
        try:
            with connection.pipeline() if _needs_pipeline(connection, statements) else nullcontext():
                cursors = [
                    _cursor(RawCursor, connection).execute(text, values or None, prepare=prepare, binary=True)
                    for text, values in statements
                ]
        except BaseException:
            if begins and in_transaction(connection):
                connection.rollback()
            raise
        cursor = cursors[-1 - begins]
        return list(cursor.fetchall()) if cursor.rownumber is not None else []


async def arun(
    connection: AsyncConnection[Any], statements: Sequence[Statement], prepare: bool, deadline: float
) -> list[Any]:
    begins = statements[0] is _BEGIN
    with _watched(connection, deadline):
        try:
            async with connection.pipeline() if _needs_pipeline(connection, statements) else nullcontext():
                cursors = [
                    await _cursor(AsyncRawCursor, connection).execute(
                        text, values or None, prepare=prepare, binary=True
                    )
                    for text, values in statements
                ]
        except BaseException:
            if begins and in_transaction(connection):
                await connection.rollback()
            raise
        cursor = cursors[-1 - begins]
        return list(await cursor.fetchall()) if cursor.rownumber is not None else []


@contextmanager
def autocommit(connection: Connection[Any]) -> Iterator[None]:
    """Make each write durable on return. Inside the caller's own transaction, committing is left to them."""
    switch = not connection.autocommit and _is_idle(connection)
    if switch:
        connection.set_autocommit(True)
    try:
        yield
    finally:
        if switch and _is_idle(connection):
            connection.set_autocommit(False)


@asynccontextmanager
async def aautocommit(connection: AsyncConnection[Any]) -> AsyncIterator[None]:
    switch = not connection.autocommit and _is_idle(connection)
    if switch:
        await connection.set_autocommit(True)
    try:
        yield
    finally:
        if switch and _is_idle(connection):
            await connection.set_autocommit(False)


def _is_idle(connection: AnyConnection) -> bool:
    return connection.info.transaction_status == TransactionStatus.IDLE


def _needs_pipeline(connection: AnyConnection, statements: Sequence[Statement]) -> bool:
    """In a pipeline that the caller has open, results arrive only when a nested one ends."""
    return len(statements) > 1 or bool(connection.info.pipeline_status)


class _Utf8(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> str:
        return str(data, "utf-8")


def _cursor(kind: Any, connection: AnyConnection) -> Any:
    """One that takes no notice of the connection's cursor and row factories."""
    cursor = kind(connection, row_factory=tuple_row)
    # SQL_ASCII is no encoding at all. There psycopg writes text as UTF-8, but reads it as bytes.
    if connection.info.encoding == "ascii":
        cursor.adapters.register_loader("text", _Utf8)
    return cursor


class _Watchdog:
    """Ends a connection whose statement is overdue. A frozen server or a vanished host would never say so itself."""

    def __init__(self) -> None:
        self.deadlines: dict[AnyConnection, float] = {}
        threading.Thread(target=self._watch, name="delta-savers-watchdog", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            self._end_overdue()

    def _end_overdue(self) -> None:
        for connection, deadline in self.deadlines.copy().items():
            if deadline < time.monotonic() and self.deadlines.get(connection) == deadline:
                with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as twin:
                    twin.shutdown(socket.SHUT_RDWR)


_watchdog = PerProcess(_Watchdog)


@contextmanager
def _watched(connection: AnyConnection, deadline: float) -> Iterator[None]:
    deadlines = _watchdog().deadlines
    deadlines[connection] = deadline
    try:
        yield
    except psycopg.Error as error:
        # A primary that has become read-only keeps its connections, but they are of no more use than closed ones.
        if connection.closed or isinstance(error, ReadOnlySqlTransaction):
            raise ConnectionLost(error) from None
        raise
    finally:
        deadlines.pop(connection, None)
