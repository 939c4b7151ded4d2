"""Statements in one round trip and one transaction, through libpq's pipeline mode.

psycopg's own `pipeline()` and its cursors take several times longer over a small write than the server does.
"""

import itertools
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import xxhash
from psycopg import Connection, errors, generators
from psycopg.abc import PQGen
from psycopg.pq import ConnStatus, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

Statement = tuple[str, Sequence[str | int | bytes | None]]
"""SQL as psycopg takes it, and its parameters. The SQL must give each parameter's type, or let it be inferred."""

_prepared: WeakKeyDictionary[Connection[Any], set[bytes]] = WeakKeyDictionary()


@lru_cache(512)
def _named(query: str, encoding: str) -> tuple[bytes, bytes]:
    numbers = itertools.count(1)
    text = re.sub("%[s%]", lambda found: "%" if found[0] == "%%" else f"${next(numbers)}", query).encode(encoding)
    return f"delta_savers_{xxhash.xxh3_128_hexdigest(text)}".encode(), text


def run(connection: Connection[Any], statements: Sequence[Statement], prepare: bool) -> bytes | None:
    """The first value that the last statement gives, as text."""
    with connection.lock:
        # A lost statement would abort a transaction that the caller has open.
        if not (prepare and connection.pgconn.transaction_status == TransactionStatus.IDLE):
            return _run(connection, statements, None)
        prepared = _prepared.setdefault(connection, set())
        try:
            return _run(connection, statements, prepared)
        except errors.InvalidSqlStatementName:  # psycopg drops all prepared statements after a rollback
            prepared.clear()
            return _run(connection, statements, prepared)


def _run(connection: Connection[Any], statements: Sequence[Statement], prepared: set[bytes] | None) -> bytes | None:
    pgconn, encoding = connection.pgconn, connection.info.encoding
    encoding = "utf-8" if encoding == "ascii" else encoding  # SQL_ASCII takes any bytes
    encoded = [
        (
            *_named(query, encoding),
            [p if p is None or type(p) is bytes else str(p).encode(encoding) for p in parameters],
            [type(p) is bytes for p in parameters],
        )
        for query, parameters in statements
    ]
    preparing: list[bytes | None] = []
    try:
        pgconn.enter_pipeline_mode()
        for name, text, values, formats in encoded:
            if prepared is None:
                pgconn.send_query_params(text, values, None, formats)
            else:
                if name not in prepared:
                    pgconn.send_prepare(name, text)
                    preparing.append(name)
                pgconn.send_query_prepared(name, values, formats)
            preparing.append(None)
        pgconn.pipeline_sync()
        results = connection.wait(_results(pgconn))
        pgconn.exit_pipeline_mode()
    except BaseException:
        pgconn.finish()  # replies may be unread, and would be taken for the next statement's
        raise
    for made, result in zip(preparing, results, strict=False):
        if made and prepared is not None and result.status == ExecStatus.COMMAND_OK:
            prepared.add(made)
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result, encoding)
    return results[-1].get_value(0, 0)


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
