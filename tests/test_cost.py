"""Cost, counted in round trips and bytes."""

from collections import Counter

import psycopg
import pytest

from benchmarks.workloads import chat, question
from delta_savers import PostgresSaver
from delta_savers.stores.postgres import PostgresStore
from delta_savers.stores.postgres_tx import PostgresTx
from delta_savers.stores.rows import Key
from delta_savers.stores.sqlite_guarded import Entries
from delta_savers.stores.sqlite_tx import SqliteTx
from tests.support.graphs import read, thread


@pytest.fixture
def calls(monkeypatch):
    """Statements that are waited for one by one, and Postgres's pipelines, which are one round trip each."""
    counted = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counting(self, *args):
            counted[name] += 1
            return original(self, *args)

        monkeypatch.setattr(owner, name, counting)

    for owner in (PostgresTx, SqliteTx):
        count(owner, "sql")
        count(owner, "sql_many")
    count(PostgresStore, "_guarded")
    count(Entries, "__call__")
    return counted


def grow(app, turns, start=0):
    for turn in range(start, start + turns):
        app.invoke({"messages": [question(turn)]}, thread(), durability="sync")


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_turn_on_postgres_is_one_read_and_one_round_trip_for_each_write(new_database, compact, mode, calls):
    app = new_database("postgres", compact).open(mode).attach(chat(None))
    grow(app, 5)
    calls.clear()
    grow(app, 10, 5)
    assert calls == {"sql": 10, "_guarded": 90}


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_turn_on_sqlite_is_one_read_and_at_most_one_statement_for_each_write(new_database, compact, mode, calls):
    app = (saver := new_database("sqlite", compact).open(mode)).attach(chat(None))
    grow(app, 1)
    traced = set()
    saver.base.database.store._connections.writer().set_trace_callback(lambda text: traced.add(text.split()[0]))
    calls.clear()
    grow(app, 3, 1)
    # Writes that meet share a statement, and none needs a BEGIN.
    assert 15 <= calls.pop("__call__") <= 27 and calls == {"sql": 3} and not traced & {"BEGIN", "COMMIT"}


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


def test_a_turn_takes_one_redis_call_for_each_checkpoint_and_one_to_read(new_database, redis_cache, monkeypatch):
    app = new_database("sqlite").open(cache=redis_cache, snapshot_frequency=1000).attach(chat(None))
    grow(app, 1)
    commands, execute = [], redis_cache._client.execute_command
    monkeypatch.setattr(redis_cache._client, "execute_command", lambda *args: commands.append(1) or execute(*args))
    grow(app, 10, 1)
    assert len(commands) == 60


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
    rows = saver.base.database.store.read(lambda tx: tx.chain(key, ["messages"]))
    assert len(rows) <= head.metadata["counters_since_delta_snapshot"]["messages"][1] + 1 == 6
