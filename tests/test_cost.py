"""Cost, counted in round trips and bytes."""

from collections import Counter
from threading import current_thread

import psycopg
import pytest

from benchmarks.workloads import chat, question
from delta_savers import PostgresSaver
from delta_savers.backends.postgres import sessions
from delta_savers.backends.sqlite.tx import SqliteTx
from delta_savers.model.keys import Key
from tests.conftest import PARTITIONED
from tests.support.databases import internals
from tests.support.graphs import read, thread
from tests.support.servers import wait_until


@pytest.fixture
def calls(monkeypatch):
    """SQLite's statements and Postgres's round trips."""
    counted = Counter()

    def count(owner, name, label):
        original = getattr(owner, name)

        def counting(*args):
            counted[label(*args)] += 1
            return original(*args)

        monkeypatch.setattr(owner, name, counting)

    count(SqliteTx, "_execute", lambda _, statement, __: "write" if statement.startswith("INSERT") else "read")
    count(sessions, "run", lambda _, statements, *__: "write" if len(statements) == 2 else "read")
    return counted


def grow(app, turns, start=0):
    for turn in range(start, start + turns):
        app.invoke({"messages": [question(turn)]}, thread(), durability="sync")


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_turn_on_postgres_is_one_read_and_at_most_one_round_trip_for_each_write(new_database, compact, mode, calls):
    app = new_database("postgres", compact).open(mode).attach(chat(None))
    grow(app, 5)
    calls.clear()
    grow(app, 10, 5)
    assert 50 <= calls.pop("write") <= 90 and calls == {"read": 10}


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_turn_on_sqlite_is_one_read_and_one_statement_for_each_write(new_database, mode, calls):
    app = new_database("sqlite").open(mode).attach(chat(None))
    grow(app, 1)
    calls.clear()
    grow(app, 3, 1)
    assert calls == {"read": 3, "write": 27}


@pytest.mark.skipif(PARTITIONED, reason="a partitioned table has no statistics of its own")
def test_a_turn_on_postgres_reads_no_more_rows_late_in_a_thread(new_database):
    database = new_database("postgres")
    with psycopg.connect(database.address, autocommit=True) as connection:
        app, counts = PostgresSaver(connection, mode="delta").attach(chat(None)), []
        # With statistics, the planner may rightly prefer to scan a table this small.
        connection.execute("ALTER TABLE checkpoint_writes SET (autovacuum_enabled = false)")
        read_so_far = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relid = %s::regclass"
        for start in (0, 40):
            grow(app, 35, start)
            with connection.transaction():
                (before,) = connection.execute(read_so_far, ["checkpoint_writes"]).fetchone()
                grow(app, 5, start + 35)
                counts.append(connection.execute(read_so_far, ["checkpoint_writes"]).fetchone()[0] - before)
    assert 0 < counts[1] <= counts[0] < 100


def test_a_turn_makes_one_redis_call_and_does_not_wait_for_it(new_database, redis_cache, monkeypatch):
    app = new_database("sqlite").open(cache=redis_cache, snapshot_frequency=1000).attach(chat(None))
    grow(app, 1)
    redis_cache.flush()
    commands, execute = [], redis_cache._client.execute_command
    monkeypatch.setattr(
        redis_cache._client, "execute_command", lambda *args: commands.append(current_thread().name) or execute(*args)
    )
    grow(app, 10, 1)
    wait_until(lambda: not redis_cache._queue()._waiting, "the last write", 3)
    assert 0 < len(commands) <= 12 and all(name.startswith("delta-cache-writer") for name in commands)


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_reads_take_as_many_statements_late_in_a_thread_as_early(disk, mode, calls):
    writer, counts = disk.open(mode).attach(chat(None)), []
    for start, turns in [(0, 12), (12, 40)]:
        grow(writer, turns, start)
        cold = disk.open(mode).attach(chat(None))
        for app in (cold, writer):
            calls.clear()
            read(app)
            counts.append(calls.total())
    # The checkpoint; in delta mode its history; and if compact, the list's pieces and then the texts in them.
    assert counts == [1 + (mode == "delta") + 2 * disk.compact, 1] * 2


def test_history_reads_only_the_chain(shared):
    saver = shared.open(cache=None)
    grow(saver.attach(chat(None)), 21)
    head = saver.get_tuple(thread())
    key = Key("t", "", head.checkpoint["id"])
    rows = internals(saver).query(lambda tx: tx.ancestors(key, ["messages"]))
    assert len(rows) <= head.metadata["counters_since_delta_snapshot"]["messages"][1] + 1 == 6
