"""Statements in one round trip and one transaction, through libpq's pipeline mode.

psycopg's own `pipeline()` and its cursors take several times longer over a small write than the server does.
"""

import itertools
import re
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from psycopg import Connection, errors, generators
from psycopg.abc import PQGen
from psycopg.pq import ConnStatus, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

from delta_cache.process import unique

Parameter = str | int | bytes | None
Statement = tuple[str, Sequence[Parameter]]
"""SQL as psycopg takes it, and its parameters. The SQL must give each parameter's type, or let it be inferred."""

_MAX_PREPARED = 100
_TEXT = (str, int)

_prepared: WeakKeyDictionary[Connection[Any], dict[bytes, bytes]] = WeakKeyDictionary()


@lru_cache(512)
def _numbered(query: str, encoding: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub("%[s%]", lambda found: "%" if found[0] == "%%" else f"${next(numbers)}", query).encode(encoding)


def run(connection: Connection[Any], statements: Sequence[Statement], prepare: bool) -> bytes | None:
    """The first value that the last statement gives, as text. Nothing is run inside a caller's own pipeline."""
    if connection.pgconn.pipeline_status:
        return None
    with connection.lock, closing(exchange(connection, statements, prepare)) as steps:
        return connection.wait(steps)


def exchange(connection: Connection[Any], statements: Sequence[Statement], prepare: bool) -> PQGen[bytes | None]:
    # A lost statement would abort a transaction that the caller has open.
    idle = connection.pgconn.transaction_status == TransactionStatus.IDLE
    if not (prepare and idle and connection.prepare_threshold is not None):
        return (yield from _round_trip(connection, statements, {}, 0))
    prepared = _prepared.setdefault(connection, {})
    try:
        return (yield from _round_trip(connection, statements, prepared, _MAX_PREPARED))
    except errors.InvalidSqlStatementName:  # psycopg drops all prepared statements after a rollback
        prepared.clear()
        return (yield from _round_trip(connection, statements, prepared, _MAX_PREPARED))


def _round_trip(
    connection: Connection[Any], statements: Sequence[Statement], prepared: dict[bytes, bytes], room: int
) -> PQGen[bytes | None]:
    pgconn, encoding = connection.pgconn, connection.info.encoding
    encoding = "utf-8" if encoding == "ascii" else encoding  # as psycopg writes to SQL_ASCII
    encoded = [(_numbered(query, encoding), *_parameters(given, encoding)) for query, given in statements]
    preparing: dict[int, tuple[bytes, bytes]] = {}
    pgconn.enter_pipeline_mode()
    try:
        for place, (text, values, formats) in enumerate(encoded):
            if (name := prepared.get(text)) is None and len(prepared) + len(preparing) < room:
                pgconn.send_prepare(name := f"delta_savers_{unique().getrandbits(64):x}".encode(), text)
                preparing[place + len(preparing)] = text, name
            if name:
                pgconn.send_query_prepared(name, values, formats)
            else:
                pgconn.send_query_params(text, values, None, formats)
        pgconn.pipeline_sync()
        results = yield from _results(pgconn)
    finally:
        try:
            pgconn.exit_pipeline_mode()
        except errors.OperationalError:
            pgconn.finish()  # its unread replies would be taken for the next statement's
    for place, result in enumerate(results):
        if result.status == ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result, encoding)
        if place in preparing:
            prepared.update([preparing[place]])
    return results[-1].get_value(0, 0)


def _parameters(given: Sequence[Parameter], encoding: str) -> tuple[list[bytes | None], list[int]]:
    """Bytes go in libpq's binary format, which is 1, and the rest as text."""
    values = [p.encode(encoding) if isinstance(p, str) else b"%d" % p if isinstance(p, int) else p for p in given]
    return values, [not isinstance(p, _TEXT) for p in given]


def _results(pgconn: PGconn) -> PQGen[list[PGresult]]:
    """One result for each command, and then one more if the commit failed."""
    yield from generators.send(pgconn)
    results: list[PGresult] = []
    while True:
        if (result := (yield from generators.fetch(pgconn))) is None:
            if pgconn.status != ConnStatus.OK:
                raise errors.OperationalError("the connection was lost")
        elif result.status == ExecStatus.PIPELINE_SYNC:
            return results
        else:
            results.append(result)
