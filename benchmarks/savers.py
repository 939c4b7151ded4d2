"""Opening either side of a comparison on an empty database, and weighing what it stored."""

import gc
import sqlite3
import sys
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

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


def ours(database, given=False, **options):
    """If `given`, the saver gets a SQLite connection in place of a path."""
    if given:
        return delta_savers.SqliteSaver(sqlite3.connect(database.address, check_same_thread=False), **options)
    if database.store == "memory":
        return delta_savers.InMemorySaver(**options)
    saver = delta_savers.SqliteSaver if database.store == "sqlite" else delta_savers.PostgresSaver
    return saver(database.address, **options)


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
    return _held([saver.base.database.store.threads])


def _held(objects):
    seen, total = set(), 0
    while objects:
        item = objects.pop()
        if id(item) not in seen and not callable(item):
            seen.add(id(item))
            total += sys.getsizeof(item)
            objects += [*item, *item.values()] if isinstance(item, dict) else gc.get_referents(item)
    return total
