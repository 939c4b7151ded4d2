"""What the SQLite and Postgres savers share: `conn`, on which callers run SQL of their own."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from delta_cache.process import PerProcess
from delta_savers.model.errors import UnsupportedError
from delta_savers.savers.base import DeltaSaver

T = TypeVar("T")


class ConnectedSaver(DeltaSaver):
    _conn: Any
    """The caller's connection or pool, or ours once it is closed. Otherwise None."""
    _opened: PerProcess[Any]

    @property
    def conn(self) -> Any:
        """The connection or pool that was passed in.

        For a path or a URL, a connection of the kind that the official class has, opened when it is first asked for.
        Closing it releases all of the saver's connections.
        """
        return self._opened() if self._conn is None else self._conn

    @conn.setter
    def conn(self, conn: Any) -> None:
        if conn is not self.conn:
            raise UnsupportedError("A saver's conn cannot be replaced. Make a new saver for the new connection.")

    def close(self) -> None:
        """Close the connections that this saver opened. Those that it was given stay open."""
        if (conn := self._opened.take()) is not None:
            self._conn = conn
            if inspect.iscoroutinefunction(conn.close):
                wait_for(conn.close)
            else:
                conn.close()
        super().close()


def wait_for(start: Callable[[], Awaitable[T]]) -> T:
    """Open or close an async connection from sync code, which may be on an event loop's thread.

    The thread is a daemon, since aiosqlite's inherits that, and would otherwise keep the process from exiting.
    """
    outcome: Future[T] = Future()

    async def settle() -> None:
        try:
            outcome.set_result(await start())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=asyncio.run, args=(settle(),), daemon=True).start()
    return outcome.result()


def given(**options: Any) -> dict[str, Any]:
    """The official `from_conn_string` passes only a connection, so a subclass's `__init__` may take no more."""
    return {name: value for name, value in options.items() if value is not None}
