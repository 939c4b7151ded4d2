"""Changes that wait together are committed together, and each caller still gets its own result."""

import asyncio
import random
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from types import NoneType

import psycopg
import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.runtime import Runtime

from delta_savers import SqliteSaver, StorageError, ThreadConflictError
from delta_savers.backends.commits import Change, Outcome
from delta_savers.codec import layout
from delta_savers.codec.compact.pieces import PieceBatch
from delta_savers.model.keys import Key
from delta_savers.model.marker import COUNTERS
from delta_savers.model.rows import Blob, Write
from tests.support.databases import STORES, internals
from tests.support.graphs import echo, line, read, say, talk, thread


@pytest.fixture
def commits(monkeypatch):
    """Call it with a saver, to get a list of how many changes each of its commits has held."""

    def watch(saver):
        sizes, queue = [], internals(saver).store._queue
        commit_all = queue._commit_all
        monkeypatch.setattr(queue, "_commit_all", lambda batch, by: sizes.append(len(batch)) or commit_all(batch, by))
        return sizes

    return watch


@contextmanager
def writes_held(database):
    with closing((sqlite3 if database.kind == "sqlite" else psycopg).connect(database.address)) as holder:
        holder.execute("BEGIN IMMEDIATE" if database.kind == "sqlite" else "LOCK checkpoint_writes IN SHARE MODE")
        yield


async def queued(sizes, first, *rest):
    """Start one call, and the others once its commit is under way."""
    tasks = [asyncio.create_task(first)]
    while not sizes:
        await asyncio.sleep(0.001)
    tasks += map(asyncio.create_task, rest)
    await asyncio.sleep(0)
    return tasks


async def test_changes_that_arrive_during_a_commit_share_the_next(shared, commits):
    talk((saver := shared.open()).attach(line(echo)), 1)
    head, sizes = saver.get_tuple(thread()).config, commits(saver)
    with writes_held(shared):
        tasks = await queued(sizes, *(saver.aput_writes(head, [("topic", n)], str(n)) for n in range(9)))
        await asyncio.sleep(0.05)
        assert not any(task.done() for task in tasks)
    await asyncio.gather(*tasks)
    assert sizes == [1, 8] and len(shared.open().get_tuple(thread()).pending_writes) == 9


async def test_one_callers_refusal_failure_or_cancellation_is_not_anothers(shared, commits):
    said = talk((saver := shared.open()).attach(line(echo)), 1)
    head, sizes = saver.get_tuple(thread()), commits(saver)
    ((answering, *_),) = saver.get_tuple(head.parent_config).pending_writes
    if shared.kind == "sqlite":
        shared.sql(
            "CREATE TRIGGER no BEFORE INSERT ON writes WHEN new.task_id = 'bad' BEGIN SELECT RAISE(ABORT, 'no'); END"
        )
    else:
        shared.sql("ALTER TABLE checkpoint_writes ADD CHECK (task_id <> 'bad')")
    with writes_held(shared):
        tasks = await queued(
            sizes,
            *(saver.aput_writes(head.config, [("topic", task)], task) for task in ("a", "b", "bad", "cancelled", "c")),
            saver.aput_writes(head.parent_config, [("messages", "other")], answering),
        )
        tasks[3].cancel()
        await asyncio.sleep(0)
    results = await asyncio.gather(*tasks, return_exceptions=True)
    kinds = [NoneType, NoneType, StorageError, asyncio.CancelledError, NoneType, ThreadConflictError]
    assert all(map(isinstance, results, kinds)) and sizes == [1, 4]
    assert [task for task, *_ in saver.get_tuple(thread()).pending_writes] == ["a", "b", "c"]
    assert read(shared.open().attach(line(echo))) == said


def begin_run(saver):
    """A run's config, its first checkpoint, and the config for writes at that."""
    runtime, checkpoint = Runtime(stream_writer=lambda _: None), empty_checkpoint()
    saver.get_tuple(config := thread(checkpoint_ns="", __pregel_runtime=runtime))
    return config, checkpoint, thread(checkpoint_ns="", checkpoint_id=checkpoint["id"], __pregel_runtime=runtime)


async def test_writes_that_come_before_their_checkpoint_share_its_commit(shared, commits, monkeypatch):
    monkeypatch.setattr("delta_savers.backends.commits._LINGER_SECONDS", 600)
    config, checkpoint, at_it = begin_run(saver := shared.open())
    sizes = commits(saver)
    early = [asyncio.create_task(saver.aput_writes(at_it, [("topic", task)], task)) for task in "ab"]
    await asyncio.sleep(0.01)
    assert not any(write.done() for write in early)
    await asyncio.gather(saver.aput(config, checkpoint, {}, {}), *early)
    await saver.aput_writes(at_it, [("topic", "c")], "c")
    assert sizes == [3, 1] and len(shared.open().get_tuple(thread()).pending_writes) == 3


def test_writes_whose_checkpoint_never_comes_are_committed(shared, via):
    _, _, at_it = begin_run(saver := shared.open())
    via(saver).put_writes(at_it, [("topic", "alone")], "a")
    assert shared.sql(f"SELECT task_id FROM {shared.writes_table}") == [("a",)]


@pytest.mark.parametrize("mode", ["full", "delta"])
async def test_many_conversations_take_few_commits(shared, commits, mode):
    sizes = commits(saver := shared.open(mode))
    app = saver.attach(line(echo))
    for turn in range(2):
        await asyncio.gather(*(app.ainvoke(say(str(turn)), thread(str(n))) for n in range(64)))
    assert sum(sizes) >= 128 * 5 and len(sizes) <= 128 * 1.5
    assert all(read(app, str(n)) == ["0", "re:0", "1", "re:1"] for n in range(64))


def random_change(chance, database):
    """Names come from small sets, so that each condition often holds and often does not."""
    ids, channels = "1234567", chance.sample("abc", chance.randint(0, 2))
    key, needs = Key("t", "", chance.choice(ids)), chance.choice([None, None, *ids])
    pieces = PieceBatch(((chance.randint(1, 3), 1, "piece", b"x"),), frozenset(chance.sample([(1, 1), (9, 1)], 1)))
    pieces = chance.choice([PieceBatch(), PieceBatch(), pieces, pieces._replace(needs=frozenset())])
    if chance.random() < 0.3:
        parent = chance.choice([None, *ids[: ids.index(key.id)]])
        record = layout.Record(key, parent, {COUNTERS: dict.fromkeys(channels, (1, 1))}, empty_checkpoint())
        row = layout.to_row(record, database.codec, database.store.single_blob, None)
        counted = channels if parent else []
        return Change(key, 0, parent, counted, row, chance.randint(0, 2) if counted else 0, pieces=pieces)
    task, blob = chance.choice("xyz"), Blob("bytes", chance.randbytes(3))
    writes = [Write("", task, idx, channel, blob) for idx, channel in enumerate(channels)]
    writes += [Write("", task, -1, "__error__", blob)] if not writes or chance.random() < 0.2 else []
    return Change(key, 0, needs, channels, writes=writes, pieces=pieces)


@pytest.mark.parametrize("seed", range(4))
def test_every_store_applies_the_same_conditions(new_database, seed):
    """The memory store has them in Python, and the others in SQL."""
    results = []
    for kind in STORES:
        database, chance, outcomes = internals(new_database(kind, compact=True).open()), random.Random(seed), []
        for _ in range(150):
            outcomes += database.store.commit_all([random_change(chance, database)], database.store.deadline())
        stored = database.query(
            lambda tx: (tx.parents("t"), {key: tx.writes(key) for key in tx.written("t")}, tx.piece_refs("t"))
        )
        results.append((outcomes, stored))
    assert results[0] == results[1] == results[2]
    assert 20 < results[0][0].count(Outcome.STORED) < 130


@pytest.mark.parametrize("seed", range(4))
def test_a_postgres_batch_does_what_its_changes_would_do_one_by_one(new_database, seed):
    memory, postgres = (internals(new_database(kind, compact=True).open()) for kind in ("memory", "postgres"))
    chance = random.Random(seed)
    for _ in range(30):
        changes = [random_change(chance, postgres) for _ in range(6)]
        outcomes = postgres.store.commit_all(changes, postgres.store.deadline())
        stored = [change for change, outcome in zip(changes, outcomes, strict=True) if outcome is Outcome.STORED]
        for change in stored:
            assert memory.store.commit_all([change], 0) == [Outcome.STORED]
    assert memory.query(lambda tx: tx.parents("t")) == postgres.query(lambda tx: tx.parents("t")) != {}


AFTER_MAIN_ENDS = """
import sys, threading
from langgraph.checkpoint.base import empty_checkpoint
from delta_savers import SqliteSaver

saver = SqliteSaver(sys.argv[1])

def put(name):
    saver.put({"configurable": {"thread_id": name, "checkpoint_ns": ""}}, empty_checkpoint(), {}, {})

def write(name):
    threading.main_thread().join()
    for _ in range(20):
        put(name)

put("main")
for name in "abcd":
    threading.Thread(target=write, args=(name,)).start()
"""


def test_threads_that_outlive_the_main_thread_finish_their_writes(tmp_path):
    subprocess.run([sys.executable, "-c", AFTER_MAIN_ENDS, tmp_path / "late.db"], check=True, timeout=60)
    with SqliteSaver(tmp_path / "late.db") as saver:
        assert len(list(saver.list(None))) == 81
