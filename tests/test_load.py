"""Wide steps, long waits and large values cost what they should, and hold up nobody else."""

import asyncio
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from delta_savers import InputError, PostgresSaver, SqliteSaver, StorageError
from delta_savers.backends.postgres import sessions
from delta_savers.backends.sqlite import store as sqlite_store
from delta_savers.codec.compact import pieces
from delta_savers.model import limits
from tests.conftest import LONG
from tests.support.connections import CONNECTIONS
from tests.support.graphs import Awaited, State, contents, echo, history, line, long_text, read, say, talk, thread
from tests.support.tripwires import tripwire

MB = 2**20


def fan_out(width):
    async def answer(number):
        return {"messages": [AIMessage(str(number))]}

    builder = StateGraph(State).add_node("answer", answer)
    return builder.add_conditional_edges(START, lambda _: [Send("answer", n) for n in range(width)]).compile()


async def run_wide(saver, width, **options):
    app = saver.attach(fan_out(width))
    assert len(contents(await app.ainvoke(say("go"), thread(width), **options))) == width + 1


async def test_sqlites_work_is_linear_in_the_number_of_sends(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db", check_same_thread=False)) as connection:
        saver, costs = SqliteSaver(connection, mode="delta"), []
        for width in (250, 1000):
            statements, steps = [], []
            connection.set_trace_callback(statements.append)
            connection.set_progress_handler(lambda steps=steps: steps.append(1), 50)
            await run_wide(saver, width)
            costs.append(len(steps))
            assert width < sum("INSERT" in text or "SELECT" in text for text in statements) < 2 * width + 20
    assert costs[1] < 6 * costs[0]


@pytest.mark.parametrize("durability", ["async", "sync"])
async def test_postgress_work_is_linear_in_the_number_of_sends(new_database, monkeypatch, durability):
    trips, run, database = [], sessions.run, new_database("postgres")
    monkeypatch.setattr(sessions, "run", lambda *args: trips.append(1) or run(*args))
    with psycopg.connect(database.address, autocommit=True) as connection:

        def rows_read():
            return connection.execute(
                "SELECT sum(pg_stat_get_tuples_returned(oid) + pg_stat_get_xact_tuples_returned(oid)) FROM pg_class "
                "WHERE relnamespace = current_schema()::regnamespace"
            ).fetchone()[0]

        saver = PostgresSaver(connection, mode="delta")
        for width in (100, 400):
            before = rows_read()
            trips.clear()
            await run_wide(saver, width, durability=durability)
            assert len(trips) < width + 20 and width <= rows_read() - before < 10 * width


@pytest.mark.parametrize("kind", ["address", "pool", "async pool"])
async def test_writes_that_wait_for_a_long_operation_leave_the_pool_to_other_threads(new_database, kind):
    database = new_database("postgres", connection=kind)
    saver = database.open(pool_size=2)
    talk(app := saver.attach(line(echo)), 2)
    head = saver.get_tuple(thread()).config
    with tripwire(database, stop_at=1) as wire:
        converting = asyncio.create_task(saver.aconvert("t", line(echo)))
        await asyncio.to_thread(wire.wait)
        writes = [asyncio.create_task(saver.aput_writes(head, [("topic", n)], str(n))) for n in range(40)]
        assert contents(await app.ainvoke(say("a"), thread("other"))) == ["a", "re:a"]
        assert not any(task.done() for task in [converting, *writes])
        for task in writes:
            task.cancel()
    await asyncio.gather(converting, *writes, return_exceptions=True)


async def test_writes_that_wait_for_a_locked_file_hold_up_no_other_saver(new_database):
    locked, free = new_database("sqlite"), new_database("sqlite")
    app = locked.open().attach(line(echo))
    with closing(sqlite3.connect(locked.address)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        runs = [asyncio.create_task(app.ainvoke(say("a"), thread(n))) for n in range(40)]
        runs += [asyncio.create_task(app.checkpointer.adelete_thread(f"old {n}")) for n in range(40)]
        await asyncio.sleep(0.1)
        assert contents(await free.open().attach(line(echo)).ainvoke(say("b"), thread())) == ["b", "re:b"]
        assert not any(run.done() for run in runs)
    assert [contents(state) for state in (await asyncio.gather(*runs))[:40]] == [["a", "re:a"]] * 40


@pytest.mark.parametrize("kind", CONNECTIONS["sqlite"])
def test_a_locked_file_gives_an_error_after_the_timeout(new_database, kind):
    database = new_database("sqlite", connection=kind)
    saver = database.open(timeout=0.3)
    said = talk(app := saver.attach(line(echo)), 1)
    head = saver.get_tuple(thread()).config
    with ThreadPoolExecutor(4) as pool, closing(sqlite3.connect(database.address)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        writes = [pool.submit(s.put_writes, head, [("topic", 1)], "task") for s in [saver, Awaited(saver)] * 2]
        for write in writes:
            with pytest.raises(StorageError, match=r"gave up after 0\.3 s"):
                write.result()
    assert saver.get_tuple(thread()).pending_writes == [] and read(app) == said


def test_the_wal_stays_small_beside_readers_that_never_pause(new_database, monkeypatch):
    monkeypatch.setattr(sqlite_store, "_MAX_WAL_BYTES", 2 * MB)
    database, done, sizes = new_database("sqlite"), threading.Event(), []
    talk(app := (saver := database.open()).attach(line(echo)), 1)

    def poll(connection):
        while not done.is_set():
            connection.execute("BEGIN")
            connection.execute("SELECT count(*) FROM checkpoints").fetchall()
            history(app)
            done.wait(0.01)
            connection.execute("COMMIT")
        connection.close()

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(poll, sqlite3.connect(database.address, check_same_thread=False)) for _ in range(4)]
        try:
            for _ in range(160):
                put(saver, "big", {"x": bytes(MB // 4)})
                sizes.append(Path(f"{database.address}-wal").stat().st_size)
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [None] * 4 and max(sizes) < 20 * MB


def put(saver, thread_id, values):
    versions = dict.fromkeys(values, saver.get_next_version(None, None))
    checkpoint = {**empty_checkpoint(), "channel_values": values, "channel_versions": versions}
    return saver.put(thread(thread_id, checkpoint_ns=""), checkpoint, {}, versions)


def test_locks_outlast_a_restore_and_are_not_the_applications(new_database):
    database = new_database("postgres")
    talk((before := database.open()).attach(line(echo)), 2)
    database.sql("UPDATE checkpoint_migrations SET v = v")
    after = database.open(timeout=0.3)
    with psycopg.connect(database.address) as application, ThreadPoolExecutor(1) as pool:
        application.execute("SELECT pg_advisory_lock(n), pg_advisory_lock(0, n) FROM generate_series(0, 20) n")
        with tripwire(database, stop_at=1) as wire:
            pruning = pool.submit(before.prune, ["t"])
            wire.wait()
            with pytest.raises(StorageError, match="another operation on thread t"):
                after.delete_thread("t")
        assert pruning.result() == 5
        before.delete_thread("t")
    assert not database.dump()


def test_an_import_in_one_transaction_holds_few_locks(new_database):
    database, count = new_database("postgres"), 4500 if LONG else 40
    talk(database.open().attach(line(echo)), 1, "old")
    with psycopg.connect(database.address, autocommit=True) as connection:
        saver = PostgresSaver(connection, mode="delta")
        with connection.transaction():
            for number in range(count):
                for name in ("old", f"new {number}"):
                    saver.put_writes(put(saver, name, {"x": [number]}), [("x", number)], "task")
            held = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype <> 'relation'"
            assert connection.execute(held).fetchone()[0] <= 3
    assert database.sql("SELECT count(*) FROM checkpoints") == [(3 + 2 * count,)]


def test_values_that_add_up_to_too_much_are_refused_before_anything_is_sent(disk, monkeypatch):
    if not LONG:
        monkeypatch.setattr(limits, "MAX_CALL_BYTES", limits.MAX_CALL_BYTES // 1000)
    saver, value = disk.open(), bytes(220_000_000 if LONG else 220_000)
    head = put(saver, "t", {})
    before = disk.dump()
    with pytest.raises(InputError, match="add up to over"):
        put(saver, "t", dict.fromkeys("abcde", value))
    with pytest.raises(InputError, match="add up to over"):
        saver.put_writes(head, [(name, value) for name in "abcde"], "task")
    assert disk.dump() == before


@pytest.mark.parametrize("shape", ["one text", "many texts"])
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_unchanged_value_larger_than_what_a_worker_keeps_is_stored_once(new_database, monkeypatch, kind, shape):
    if not LONG:
        monkeypatch.setattr(pieces, "_MAX_TEXT_BYTES", 2 * MB)
    size, chance = (52 if LONG else 3) * MB, random.Random(0)
    value = [chance.randbytes(size)]
    if shape == "many texts":
        value = [[chance.randbytes(size // 36) for _ in range(6)] for _ in range(6)]
    saver = new_database(kind, compact=True).open("full")
    app = line(*[lambda state: {"topic": state["topic"]}] * 3, checkpointer=saver)
    app.invoke({"topic": value}, thread())
    assert app.invoke({"notes": ["again"]}, thread())["topic"] == value
    assert size < next(saver.threads(sizes=True)).bytes < 1.1 * size


def test_tables_that_are_partitioned_by_thread(postgres):
    postgres.sql("DROP TABLE IF EXISTS checkpoints, checkpoint_blobs, checkpoint_writes, delta_pieces")
    postgres.sql("DROP TABLE IF EXISTS checkpoint_migrations")
    postgres.partition()
    app = (saver := postgres.open(cache=None)).attach(line(echo))
    for name in "abc":
        said = talk(app, 3, name, words=long_text)
        saver.copy_thread(name, f"{name} copy")
    assert saver.prune(["a"]) == 8 and saver.convert("b", line(echo)) == 9
    saver.delete_thread("c")
    assert [read(app, info.thread_id) for info in saver.threads()] == [said] * 5 and saver.verify() == []
    assert postgres.sql("SELECT count(DISTINCT tableoid) > 1 FROM checkpoints") == [(True,)]
