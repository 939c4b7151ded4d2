"""Opening either side of a comparison on an empty database, and weighing what it stored."""

import gc
import sqlite3
import sys
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

import aiosqlite
import psycopg
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

import delta_savers

_POOL = {"min_size": 4, "max_size": 10, "kwargs": {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}}


@dataclass(frozen=True)
class Database:
    store: str
    address: str
    redis_url: str
    checkout: str = ""
    """Another checkout of this project, whose savers take the official ones' place."""


@asynccontextmanager
async def official(database, use_async):
    """The official saver at its best: a pool, prepared statements, and its async class for async calls."""
    if database.store == "memory":
        yield InMemorySaver()
    elif database.store == "sqlite" and use_async:
        async with AsyncSqliteSaver.from_conn_string(database.address) as saver:
            await saver.setup()
            yield saver
    elif database.store == "sqlite":
        with SqliteSaver.from_conn_string(database.address) as saver:
            saver.setup()
            yield saver
    elif use_async:
        async with AsyncConnectionPool(database.address, open=False, **_POOL) as pool:
            await pool.wait()
            await (saver := AsyncPostgresSaver(pool)).setup()
            yield saver
    else:
        with ConnectionPool(database.address, **_POOL) as pool:
            pool.wait()
            (saver := PostgresSaver(pool)).setup()
            yield saver


def ours(database, target=None, **options):
    if database.store == "memory":
        return delta_savers.InMemorySaver(**options)
    saver = delta_savers.AsyncSqliteSaver if database.store == "sqlite" else delta_savers.AsyncPostgresSaver
    return saver(target or database.address, **options)


@asynccontextmanager
async def ours_given(database, use_async, **options):
    """Our saver on the kind of connection or pool that the official one gets."""
    async with AsyncExitStack() as stack:
        if database.store == "sqlite" and use_async:
            target = await stack.enter_async_context(aiosqlite.connect(database.address))
        elif database.store == "sqlite":
            target = stack.enter_context(closing(sqlite3.connect(database.address, check_same_thread=False)))
        elif use_async:
            target = await stack.enter_async_context(AsyncConnectionPool(database.address, open=False, **_POOL))
            await target.wait()
        else:
            (target := stack.enter_context(ConnectionPool(database.address, **_POOL))).wait()
        await (saver := ours(database, target, **options)).setup()
        yield saver


def server_work(database):
    """Postgres's count of writing transactions, its live sessions' CPU seconds if it is local, and its WAL bytes."""
    if database.store != "postgres":
        return 0, 0.0, 0
    with psycopg.connect(database.address) as connection:
        transactions, wal = connection.execute("SELECT txid_current(), pg_current_wal_lsn() - '0/0'").fetchone()
        sessions = connection.execute("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()").fetchall()
    times = [Path(f"/proc/{pid}/schedstat") for (pid,) in sessions]
    return transactions, sum(int(file.read_text().split()[0]) for file in times if file.exists()) / 1e9, int(wal)


def stored_bytes(database, saver):
    """All tables and indexes; in memory, every object that the store holds."""
    if database.store == "sqlite":
        with closing(sqlite3.connect(database.address)) as connection:
            return connection.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]
    if database.store == "postgres":
        with psycopg.connect(database.address) as connection:
            return connection.execute(
                "SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class "
                "WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace"
            ).fetchone()[0]
    if isinstance(saver, InMemorySaver):
        return _held([saver.storage, saver.writes, saver.blobs])
    return _held([saver._keeper.database.store.threads])


def _held(objects):
    seen, total = set(), 0
    while objects:
        item = objects.pop()
        if id(item) not in seen and not callable(item):
            seen.add(id(item))
            total += sys.getsizeof(item)
            objects += [*item, *item.values()] if isinstance(item, dict) else gc.get_referents(item)
    return total
