"""Async calls never hold up a loop, and a loop that is held up or gives up never holds up anyone else."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from delta_savers import StorageError
from tests.support import servers
from tests.support.databases import internals
from tests.support.graphs import Awaited, contents, echo, line, long_text, read, say, talk, thread


async def test_cancelled_runs_leak_no_connection(new_database):
    postgres = new_database("postgres")
    app = postgres.open(pool_size=2).attach(line(echo))
    for number in range(60):
        task = asyncio.create_task(app.ainvoke(say("cancelled"), thread(number)))
        await asyncio.sleep(number / 4000)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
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


def head_of(saver):
    return saver.get_tuple(thread()).config


def pending(saver):
    return saver.get_tuple(thread()).pending_writes


@contextmanager
def writes_held(postgres):
    """Yields a function that waits for a write to be held up, and returns its server process."""
    with psycopg.connect(postgres.address) as holder:
        holder.execute("LOCK checkpoint_writes IN SHARE MODE")
        waiting = f"SELECT pid FROM pg_stat_activity WHERE {holder.info.backend_pid} = ANY(pg_blocking_pids(pid))"
        yield lambda: servers.wait_until(lambda: postgres.sql(waiting), "the write to wait")[0][0]


async def started_write(saver, head):
    task = asyncio.create_task(saver.aput_writes(head, [("topic", long_text(7))], "task"))
    await asyncio.sleep(0.01)
    return task


@pytest.fixture
def saver(postgres):
    talk((saver := postgres.open(pool_size=1)).attach(line(echo)), 1)
    return saver


async def test_a_sync_call_on_the_loops_thread_works_beside_async_writes(postgres, saver):
    head = head_of(saver)
    writing = [asyncio.create_task(saver.aput_writes(head, [("topic", n)], str(n))) for n in range(5)]
    with writes_held(postgres):
        await asyncio.sleep(0)
    saver.put_writes(head, [("topic", 5)], "5")
    assert len(pending(saver)) == 6
    await asyncio.gather(*writing)


async def test_a_write_whose_connection_is_lost_is_sent_again(postgres, saver):
    with writes_held(postgres) as held:
        writing = await started_write(saver, head_of(saver))
        postgres.sql("SELECT pg_terminate_backend(?::int)", held())
    await writing
    assert pending(postgres.open()) == [("task", "topic", long_text(7))]


async def test_a_write_that_the_server_cancels_is_not_acknowledged(postgres, saver):
    with writes_held(postgres) as held:
        writing = await started_write(saver, head_of(saver))
        postgres.sql("SELECT pg_cancel_backend(?::int)", held())
        with pytest.raises(StorageError, match="canceling statement"):
            await writing
    assert pending(saver) == []


async def test_a_cancelled_write_costs_later_ones_nothing(postgres, saver):
    head = head_of(saver)
    with writes_held(postgres) as held:
        writing = await started_write(saver, head)
        held()
        writing.cancel()
        await asyncio.gather(writing, return_exceptions=True)
    for number in range(2):
        await saver.aput_writes(head, [("topic", long_text(7))], f"task {number}")
    assert [value for *_, value in pending(postgres.open())] == [long_text(7)] * 3 and saver.verify() == []


async def test_a_small_write_does_not_make_the_loop_wait_for_a_large_ones_packing(new_database):
    talk((saver := new_database("sqlite", compact=True).open()).attach(line(echo)), 1)
    head, lock = head_of(saver), internals(saver).codec.memos.of("t").pieces.lock
    with ThreadPoolExecutor(1) as packing:
        packing.submit(lock.acquire).result()
        (watchdog := threading.Timer(30, packing.submit, [lock.release])).start()
        writing = await started_write(saver, head)
        assert watchdog.is_alive() and not writing.done()
        watchdog.cancel()
        packing.submit(lock.release)
    await writing
    assert pending(saver) == [("task", "topic", long_text(7))]
