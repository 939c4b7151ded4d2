"""Each way in which a caller can hand a database to a saver."""

import asyncio
import sqlite3
import threading
from contextlib import AsyncExitStack, contextmanager

import aiosqlite
import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from delta_cache.process import PerProcess

CONNECTIONS = {
    "memory": ("address",),
    "sqlite": ("address", "sqlite3", "aiosqlite"),
    "postgres": ("address", "pool", "connection", "async pool", "async connection"),
}


def _start_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


_loop = PerProcess(_start_loop)


def on_loop(coroutine):
    """Runs it on the event loop that async connections belong to. Tests call from other threads, and other loops."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


async def connect(kind, address, stack):
    """With the drivers' defaults, so Postgres connections are not in autocommit mode."""
    match kind:
        case "sqlite3":
            stack.callback((connection := sqlite3.connect(address, check_same_thread=False)).close)
            return connection
        case "aiosqlite":
            return await stack.enter_async_context(aiosqlite.connect(address))
        case "pool":
            return stack.enter_context(ConnectionPool(address, min_size=1, max_size=4, open=False))
        case "connection":
            return stack.enter_context(psycopg.connect(address))
        case "async pool":
            return await stack.enter_async_context(AsyncConnectionPool(address, min_size=1, max_size=4, open=False))
        case "async connection":
            return await stack.enter_async_context(await psycopg.AsyncConnection.connect(address))


@contextmanager
def opened(kind, address, make_saver):
    if kind == "address":
        with make_saver(address) as saver:
            yield saver
        return

    async def make():
        return make_saver(await connect(kind, address, stack))

    stack = AsyncExitStack()
    try:
        with on_loop(make()) as saver:
            saver.setup()
            yield saver
    finally:
        on_loop(stack.aclose())
