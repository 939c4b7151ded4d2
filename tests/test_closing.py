"""A saver leaves nothing behind, and one whose connection or event loop has gone raises rather than waits."""

import asyncio
import gc
import sqlite3
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing

import aiosqlite
import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from delta_savers import PostgresSaver, SqliteSaver, StorageError
from tests.support import servers
from tests.support.connections import CONNECTIONS, connect, on_loop
from tests.support.databases import ON_DISK, internals
from tests.support.graphs import Awaited, echo, line, read, say, talk, thread

SAVERS = {"sqlite": SqliteSaver, "postgres": PostgresSaver}
EVERY_KIND = [(store, kind) for store in ON_DISK for kind in CONNECTIONS[store]]
each_async_kind = pytest.mark.parametrize("kind", ["async pool", "async connection"])


async def made(database, kind, stack, **options):
    conn = database.address if kind == "address" else await connect(kind, database.address, stack)
    return SAVERS[database.kind](conn, mode="delta", **options)


def test_a_saver_that_is_dropped_is_collected_with_its_threads_and_connections(new_database):
    databases = {store: new_database(store) for store in ON_DISK}
    stack, before = AsyncExitStack(), threading.enumerate()
    ((name,),) = databases["postgres"].sql("SELECT current_schema()")
    databases["postgres"].address += f" application_name={name}"
    savers = [on_loop(made(databases[store], kind, stack)) for store, kind in EVERY_KIND]
    for number in range(len(savers)):
        talk(Awaited(savers[number].attach(line(echo))), 1, str(number))
    stores = [weakref.ref(internals(saver).store) for saver in savers]
    workers = [new for new in threading.enumerate() if new not in before and new.name.startswith("delta-savers_")]
    del savers
    servers.wait_until(lambda: gc.collect() >= 0 and not any(store() for store in stores), "collection", 20)
    servers.wait_until(lambda: workers and not any(worker.is_alive() for worker in workers), "the threads to end")
    on_loop(stack.aclose())
    others = "SELECT 1 FROM pg_stat_activity WHERE application_name = ? AND pid <> pg_backend_pid()"
    servers.wait_until(lambda: not databases["postgres"].sql(others, name), "the connections to close")


EXIT = """
import asyncio, sys
from contextlib import AsyncExitStack
from delta_savers import *
from tests.support.connections import *
from tests.support.graphs import *

async def main():
    async with AsyncExitStack() as stack:
        for make, store, address in (SqliteSaver, "sqlite", sys.argv[1]), (PostgresSaver, "postgres", sys.argv[2]):
            for kind in CONNECTIONS[store]:
                conn = address if kind == "address" else await connect(kind, address, stack)
                for saver in (closed := make(conn, mode="delta")), make(conn, mode="delta"):
                    savers.append(saver)
                    await saver.attach(line(echo)).ainvoke(say("a"), thread())
                await closed.aclose()
savers = []
asyncio.run(main())
"""


def test_a_process_exits_quietly_whether_or_not_it_closed_its_savers(new_database):
    sqlite, postgres = map(new_database, ON_DISK)
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", EXIT, sqlite.address, postgres.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert [len(read(database.open().attach(line(echo)))) for database in (sqlite, postgres)] == [12, 20]


@pytest.mark.parametrize(("store", "kind"), [pair for pair in EVERY_KIND if pair[1] != "address"])
def test_the_callers_connection_outlives_the_saver_and_is_an_error_once_closed(new_database, store, kind):
    saver = on_loop(made(new_database(store), kind, stack := AsyncExitStack()))
    said = talk(saver.attach(line(echo)), 1)
    saver.close()
    assert read(saver.attach(line(echo))) == said
    head = saver.get_tuple(thread()).config
    on_loop(stack.aclose())
    for caller in (saver, Awaited(saver)):
        with pytest.raises(StorageError, match="closed"):
            caller.get_tuple(head)
        with pytest.raises(StorageError, match="closed"):
            caller.put_writes(head, [("topic", 1)], "task")
        with pytest.raises(StorageError, match="closed"):
            caller.delete_thread("t")


def sync_calls(saver, head):
    return [
        lambda: saver.get_tuple(head),
        lambda: saver.put_writes(head, [("topic", 1)], "task"),
        lambda: saver.delete_thread("t"),
    ]


@each_async_kind
def test_a_sync_call_raises_on_the_connections_loop_and_while_that_loop_is_stopped(new_database, kind):
    async def on_the_loop():
        saver = await made(new_database("postgres"), kind, stack)
        await saver.attach(line(echo)).ainvoke(say("a"), thread())
        head = (await saver.aget_tuple(thread())).config
        for call in sync_calls(saver, head):
            with pytest.raises(StorageError, match="sync call on the event loop"):
                call()
        return saver, head

    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        saver, head = runner.run(on_the_loop())
        for call in sync_calls(saver, head):
            with pytest.raises(StorageError, match="no running event loop"):
                call()
        assert runner.run(saver.aget_tuple(head)).pending_writes == []
        runner.run(stack.aclose())


@each_async_kind
async def test_a_loop_that_waits_for_a_sync_call_is_no_deadlock(new_database, kind):
    async with AsyncExitStack() as stack:
        saver = await made(new_database("postgres"), kind, stack, timeout=0.5)
        await saver.attach(line(echo)).ainvoke(say("a"), thread())
        head = (await saver.aget_tuple(thread())).config
        with ThreadPoolExecutor(3) as pool:
            for future in [pool.submit(call) for call in sync_calls(saver, head)]:
                with pytest.raises(StorageError, match="timeout="):
                    future.result()
        assert (await saver.aget_tuple(head)).pending_writes == []


def test_a_loop_that_ends_inside_an_operation_leaves_no_transaction_open(new_database):
    entered, ended, database, stack = threading.Event(), threading.Event(), new_database("postgres"), AsyncExitStack()

    class Waiting(JsonPlusSerializer):
        def loads_typed(self, data):
            entered.set()
            assert ended.wait(60)
            return super().loads_typed(data)

    async def start():
        saver = await made(database, "async connection", AsyncExitStack(), serde=Waiting())
        stack.push_async_callback(saver.conn.close)
        converting = pool.submit(saver.convert, "t", line(echo))
        await asyncio.to_thread(entered.wait, 60)
        return saver, converting

    talk(app := database.open().attach(line(echo)), 1)
    with ThreadPoolExecutor(1) as pool:
        saver, converting = asyncio.run(start())
        ended.set()
        with pytest.raises(StorageError, match="event loop"):
            converting.result()
    assert talk(Awaited(saver.attach(line(echo))), 1, start=1) == read(app)
    asyncio.run(stack.aclose())


async def test_a_write_is_withdrawn_if_the_callers_statement_keeps_aiosqlite_busy(tmp_path):
    async with aiosqlite.connect(tmp_path / "a.db") as connection:
        saver, release = SqliteSaver(connection, mode="delta", timeout=0.4), threading.Event()
        await saver.attach(line(echo)).ainvoke(say("a"), thread())
        head = (await saver.aget_tuple(thread())).config
        await connection.create_function("slow", 0, lambda: release.wait(20))
        slow = asyncio.ensure_future(connection.execute_fetchall("SELECT slow()"))
        await asyncio.sleep(0)
        with pytest.raises(StorageError, match="in use"):
            await saver.aput_writes(head, [("topic", 1)], "task")
        release.set()
        assert await slow == [(1,)] and (await saver.aget_tuple(head)).pending_writes == []


@pytest.mark.timeout(60)
def test_the_savers_timeout_holds_on_a_sqlite_connection_that_would_wait_longer(tmp_path):
    path = tmp_path / "a.db"
    with closing(sqlite3.connect(path, timeout=600, check_same_thread=False)) as given:
        saver = SqliteSaver(given, timeout=0.1)
        with closing(sqlite3.connect(path)) as holder, pytest.raises(StorageError, match="database is locked"):
            holder.execute("BEGIN IMMEDIATE")
            saver.delete_thread("t")
        assert given.execute("PRAGMA busy_timeout").fetchall() == [(600_000,)]
