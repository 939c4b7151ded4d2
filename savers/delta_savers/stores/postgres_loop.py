"""Small writes that an event loop waits for itself, since a hop to the executor and back takes longer than they do."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from psycopg import Connection, Error, waiting
from psycopg.abc import PQGen

from delta_savers._plans import in_background
from delta_savers.stores import postgres_pipeline
from delta_savers.stores.postgres_connections import Connections
from delta_savers.stores.postgres_pipeline import Statement

_SOCKET_BYTES = 8192
_SIZED = (str, bytes)


def suits(statements: Sequence[Statement]) -> bool:
    """Whether the socket takes them at once. Half sent, they would hold locks for as long as the loop was busy."""
    size = sum([len(p) for _, parameters in statements for p in parameters if isinstance(p, _SIZED)])
    # The default loop on Windows cannot watch a socket.
    return size <= _SOCKET_BYTES and sys.platform != "win32"


async def run(connections: Connections, statements: Sequence[Statement]) -> bytes | None:
    """As `postgres_pipeline.run`. Raises `PoolTimeout` if no connection is spare."""
    with ExitStack() as held:
        connection = held.enter_context(connections.spare())
        exchange = held.enter_context(closing(postgres_pipeline.exchange(connection, statements, connections.prepare)))
        try:
            return await waiting.wait_async(exchange, connection.pgconn.socket, interval=1.0)
        except asyncio.CancelledError:
            # A server process that waits for a lock outlives its socket, so closing ours would let them pile up.
            in_background(_finish, held.pop_all(), connection, exchange)
            raise


def _finish(held: ExitStack, connection: Connection[Any], exchange: PQGen[bytes | None]) -> None:
    with held, suppress(Error):
        connection.wait(exchange)
