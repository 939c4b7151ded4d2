"""The `conn` of a saver that was given a URL. The saver itself stays on its pool."""

import asyncio
import os
import re
from typing import Any

from psycopg import AsyncConnection, Connection, sql
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from delta_savers.backends.postgres.store import PostgresStore
from delta_savers.savers.connected import wait_for

ASYNC = (AsyncConnection, AsyncConnectionPool)


class _Connection(Connection[Any]):
    store: PostgresStore

    def close(self) -> None:
        super().close()
        self.store.close()


class _AsyncConnection(AsyncConnection[Any]):
    store: PostgresStore

    async def close(self) -> None:
        await super().close()
        await asyncio.to_thread(self.store.close)


def connect(store: PostgresStore, schema: str | None, is_async: bool) -> Any:
    """As the official `from_conn_string` makes it. Closing it closes the saver's pool too."""
    options: dict[str, Any] = {**store.parameters, "autocommit": True, "row_factory": dict_row}
    if schema:
        # Not by SET, which behind a pooler would stay on a connection that others go on to use.
        path = re.sub(r"[\s\\]", r"\\\g<0>", sql.Identifier(schema).as_string())
        options["options"] = f"{options.get('options', os.environ.get('PGOPTIONS', ''))} -c search_path={path}"
    conn = wait_for(lambda: _AsyncConnection.connect(**options)) if is_async else _Connection.connect(**options)
    conn.store = store
    return conn
