"""Async calls never hold up a loop, and a loop that is held up or gives up never holds up anyone else."""

import asyncio
import secrets
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from delta_savers import StorageError
from delta_savers.stores import postgres_connections, postgres_pipeline
from tests.support import servers
from tests.support.graphs import Awaited, contents, echo, line, long_text, read, say, talk, thread


async def test_cancelled_runs_leak_no_connection(new_database):
    postgres = new_database("postgres")
    app = postgres.open(pool_size=2).attach(line(echo))
    for number in range(60):
        task = asyncio.create_task(app.ainvoke(say("cancelled"), thread(number)))
        await asyncio.sleep(number / 4000)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    await asyncio.to_thread(settled, app.checkpointer)
    assert contents(await app.ainvoke(say("a"), thread())) == ["a", "re:a"]
    assert app.checkpointer.verify() == []


async def test_waiting_for_the_database_does_not_block_the_loop(shared):
    app = shared.open().attach(line(echo))
    holder = sqlite3.connect(shared.address) if shared.kind == "sqlite" else psycopg.connect(shared.address)
    holder.execute("BEGIN IMMEDIATE" if shared.kind == "sqlite" else "LOCK checkpoints")
    waiting = asyncio.create_task(app.ainvoke(say("a"), thread()))
    await asyncio.sleep(0.3)
    assert not waiting.done()
    holder.close()
    assert contents(await waiting) == ["a", "re:a"]


def test_one_saver_serves_many_threads_and_event_loops(db, cache):
    app, together = db.open(cache=cache).attach(line(echo)), threading.Barrier(8)

    def work(number):
        together.wait()
        return talk(Awaited(app) if number % 2 else app, 7, str(number), words=long_text) == read(app, str(number))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.fixture
def on_loop(monkeypatch):
    """The server process of each write that the event loop waited for itself."""
    backends, exchange = [], postgres_pipeline.exchange

    def noting(connection, *args):
        if threading.current_thread() is threading.main_thread():
            backends.append(connection.info.backend_pid)
        return exchange(connection, *args)

    monkeypatch.setattr(postgres_pipeline, "exchange", noting)
    monkeypatch.setattr(postgres_connections, "_NO_WAIT_SECONDS", 30)  # else a busy machine could run out of it
    return backends


def settled(saver):
    """Wait until the pool has all its connections."""
    pool = saver.base.database.store._connections._pool()
    servers.wait_until(lambda: (stats := pool.get_stats())["pool_available"] == stats["pool_size"], "the pool")
    return saver


async def warm(postgres, on_loop, **options):
    """A saver with a thread of one turn, and connections to spare."""
    saver = postgres.open(**options)
    await saver.attach(line(echo)).ainvoke(say(long_text(0)), thread())
    on_loop.clear()
    return settled(saver)


@contextmanager
def writes_held(postgres):
    with psycopg.connect(postgres.address) as holder:
        holder.execute("LOCK checkpoint_writes IN SHARE MODE")
        yield


async def started_write(saver, head):
    task = asyncio.create_task(saver.aput_writes(head, [("topic", long_text(7))], "task"))
    await asyncio.sleep(0)
    return task


def head_of(saver):
    return saver.get_tuple(thread()).config


def pending(saver):
    return saver.get_tuple(thread()).pending_writes


async def test_only_small_postgres_writes_stay_on_the_loop(postgres, on_loop):
    saver = await warm(postgres, on_loop)
    await saver.aput_writes(head_of(saver), [("topic", large := secrets.token_hex(20_000))], "large")
    assert not on_loop
    await saver.aput_writes(head_of(saver), [("topic", "small")], "small")
    assert len(on_loop) == 1 and [value for *_, value in pending(saver)] == [large, "small"]


@pytest.mark.parametrize("pool_size", [1, 3])
async def test_a_sync_call_on_the_loops_thread_still_finds_a_connection(postgres, on_loop, pool_size):
    head = head_of(saver := await warm(postgres, on_loop, pool_size=pool_size))
    writing = [asyncio.create_task(saver.aput_writes(head, [("topic", n)], str(n))) for n in range(5)]
    with writes_held(postgres):
        await asyncio.sleep(0)
    assert len(on_loop) == pool_size - 1 and saver.get_tuple(thread())
    await asyncio.gather(*writing)
    assert len(pending(saver)) == 5


async def test_a_write_whose_connection_is_lost_is_sent_again(postgres, on_loop):
    saver = await warm(postgres, on_loop)
    with writes_held(postgres):
        writing = await started_write(saver, head_of(saver))
        postgres.sql("SELECT pg_terminate_backend(?::int, 10000)", *on_loop)
    await writing
    assert pending(postgres.open()) == [("task", "topic", long_text(7))]


async def test_a_write_that_the_server_cancels_is_not_acknowledged(postgres, on_loop):
    saver = await warm(postgres, on_loop)
    with writes_held(postgres):
        writing = await started_write(saver, head_of(saver))
        cancel = "SELECT pg_cancel_backend(pid) FROM pg_locks WHERE pid = ? AND NOT granted"
        servers.wait_until(lambda: postgres.sql(cancel, *on_loop), "the write to wait")
        with pytest.raises(StorageError, match="canceling statement"):
            await writing
    assert pending(saver) == []


async def test_a_cancelled_write_keeps_its_connection_until_the_server_is_done(postgres, on_loop):
    head = head_of(saver := await warm(postgres, on_loop, pool_size=2))
    with writes_held(postgres):
        (writing := await started_write(saver, head)).cancel()
        await asyncio.gather(writing, return_exceptions=True)
    settled(saver)
    for number in range(2):  # the pool lends its connections in turn
        await saver.aput_writes(head, [("topic", long_text(7))], f"task {number}")
    assert on_loop[0] in on_loop[1:]
    assert [value for *_, value in pending(postgres.open())] == [long_text(7)] * 3 and saver.verify() == []


async def test_a_small_write_does_not_make_the_loop_wait_for_a_large_ones_packing(new_database):
    talk((saver := new_database("sqlite", compact=True).open()).attach(line(echo)), 1)
    head, lock = head_of(saver), saver.base.database.codec.memos.of("t").pieces.lock
    with ThreadPoolExecutor(1) as packing:
        packing.submit(lock.acquire).result()
        (watchdog := threading.Timer(30, packing.submit, [lock.release])).start()
        writing = await started_write(saver, head)
        assert watchdog.is_alive() and not writing.done()
        watchdog.cancel()
        packing.submit(lock.release)
    await writing
    assert pending(saver) == [("task", "topic", long_text(7))]
