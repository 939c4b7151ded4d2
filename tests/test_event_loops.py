"""Async calls never hold up a loop, and a loop that is held up or gives up never holds up anyone else."""

import asyncio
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
    pool = app.checkpointer.base.database.store._connections._pool()
    await asyncio.to_thread(
        servers.wait_until, lambda: (s := pool.get_stats())["pool_available"] == s["pool_size"], "the pool"
    )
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
def postgres(new_database, compact):
    return new_database("postgres", compact)


@pytest.fixture
def on_loop(monkeypatch):
    """The server process of each write that the event loop waited for itself."""
    backends, arun = [], postgres_pipeline.arun

    def noting(connection, *args):
        backends.append(connection.info.backend_pid)
        return arun(connection, *args)

    monkeypatch.setattr(postgres_pipeline, "arun", noting)
    monkeypatch.setattr(postgres_connections, "_NO_WAIT_SECONDS", 30)  # else a busy machine could run out of it
    return backends


@contextmanager
def writes_held(postgres):
    with psycopg.connect(postgres.address) as holder:
        holder.execute("LOCK checkpoint_writes IN SHARE MODE")
        yield


async def held_write(saver, task_id, on_loop):
    """Start a write, and return its task once the loop is waiting for the server."""
    head, before = saver.get_tuple(thread()).config, len(on_loop)
    task = asyncio.create_task(saver.aput_writes(head, [("topic", long_text(7))], task_id))
    await asyncio.sleep(0)
    assert len(on_loop) == before + 1
    return task


def pending(saver):
    return saver.get_tuple(thread()).pending_writes


async def test_only_small_postgres_writes_stay_on_the_loop(postgres, on_loop):
    saver = postgres.open()
    talk(saver.attach(line(echo)), 1)
    head = saver.get_tuple(thread()).config
    await saver.aput_writes(head, [("topic", large := " ".join(map(long_text, range(30))))], "large")
    assert not on_loop
    for number in range(5):
        await saver.aput_writes(head, [("topic", number)], f"small {number}")
    assert on_loop and [value for *_, value in pending(saver)] == [large, *range(5)]


async def test_a_sync_call_on_the_loops_thread_still_finds_a_connection(postgres, on_loop):
    saver = postgres.open(pool_size=1)
    talk(saver.attach(line(echo)), 1)
    writing = asyncio.create_task(saver.aput_writes(saver.get_tuple(thread()).config, [("topic", 1)], "task"))
    await asyncio.sleep(0)
    assert saver.get_tuple(thread()) and not on_loop
    await writing


async def test_a_write_whose_connection_is_lost_is_sent_again(postgres, on_loop):
    saver = postgres.open()
    talk(saver.attach(line(echo)), 1)
    with writes_held(postgres):
        writing = await held_write(saver, "task", on_loop)
        postgres.sql("SELECT pg_terminate_backend(?::int, 10000)", on_loop[-1])
    await writing
    assert pending(postgres.open()) == [("task", "topic", long_text(7))]


async def test_a_write_that_the_server_cancels_is_not_acknowledged(postgres, on_loop):
    saver = postgres.open()
    talk(saver.attach(line(echo)), 1)
    with writes_held(postgres):
        writing = await held_write(saver, "task", on_loop)
        cancel = "SELECT pg_cancel_backend(pid) FROM pg_locks WHERE pid = ? AND NOT granted"
        servers.wait_until(lambda: postgres.sql(cancel, on_loop[-1]), "the write to wait")
        with pytest.raises(StorageError, match="canceling statement"):
            await writing
    assert pending(saver) == []


async def test_a_cancelled_write_leaves_later_ones_whole(postgres, on_loop):
    saver = postgres.open()
    talk(saver.attach(line(echo)), 1, words=long_text)
    with writes_held(postgres):
        (writing := await held_write(saver, "cancelled", on_loop)).cancel()
        await asyncio.gather(writing, return_exceptions=True)
        postgres.sql("SELECT pg_terminate_backend(?::int, 10000)", on_loop[-1])
    await saver.aput_writes(saver.get_tuple(thread()).config, [("topic", long_text(7))], "task")
    assert pending(postgres.open()) == [("task", "topic", long_text(7))]
    assert saver.verify() == []
