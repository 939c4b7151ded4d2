"""Cost, counted in round trips and bytes."""

from collections import Counter

import pytest

from benchmarks.workloads import chat, question
from delta_savers.stores.postgres import PostgresStore
from delta_savers.stores.postgres_tx import PostgresTx
from delta_savers.stores.rows import Key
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


def test_a_turn_takes_one_redis_call_for_each_checkpoint_and_at_most_one_more(new_database, redis_cache, monkeypatch):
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
