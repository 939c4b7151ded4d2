"""Pruning and expiry in the background."""

import gc
import os
import sqlite3
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.types import Command

from benchmarks.workloads import chat, question, transcript
from delta_savers import GatedSaver, InMemorySaver, Retention, SettingError, SqliteSaver, StorageError, from_config
from delta_savers.backends.sqlite.tx import SqliteTx
from delta_savers.lifecycle import retention
from delta_savers.model.options import parse_duration
from tests.support.connections import CONNECTIONS
from tests.support.databases import internals
from tests.support.graphs import Paused, ask, contents, echo, line, long_text, read, say, talk, thread
from tests.support.servers import wait_until

QUICK = timedelta(seconds=0.02)
# Long enough for a worker on a busy machine to take its leases.
SAFE = timedelta(seconds=0.4)
DAY = timedelta(days=1)


def count(saver, thread_id="t"):
    return len(list(saver.list(thread(thread_id, checkpoint_ns=""))))


def settles(saver, wanted, thread_id="t"):
    wait_until(lambda: count(saver, thread_id) == wanted, f"{wanted} checkpoints", 20)


def put_old(saver, thread_id):
    checkpoint = {**empty_checkpoint(), "ts": (datetime.now(UTC) - 2 * DAY).isoformat()}
    saver.put(thread(thread_id, checkpoint_ns=""), checkpoint, {"source": "loop", "step": 0}, {})


def background():
    return {each for each in threading.enumerate() if each.name in ("delta-savers-retention", "delta-savers-leases")}


@contextmanager
def paused(node, call):
    """Holds a run in its slow node for the length of the block."""
    with ThreadPoolExecutor() as pool:
        result = pool.submit(call)
        try:
            node.wait()
            yield result
        finally:
            node.release.set()


@pytest.mark.parametrize(("kind", "connection"), [(k, c) for k, kinds in CONNECTIONS.items() for c in kinds])
def test_it_prunes_and_expires_what_was_written_before_and_since(kind, connection, new_database, caplog):
    db = new_database(kind, compact=True, connection=connection)
    before = db.open()
    earlier = talk(before.attach(line(echo)), 3, "earlier", words=long_text)
    put_old(before, "old")
    saver = db.open(retention=Retention(2, DAY, grace=QUICK))
    if kind == "memory":  # its store is shared only once it is open
        saver._retainer._worker()._next_sweep = 0
    settles(before, 2, "earlier")
    settles(before, 0, "old")
    said = talk(app := saver.attach(line(echo)), 3, words=long_text)
    settles(before, 2)
    assert (read(app), read(app, "earlier"), saver.verify()) == (said, earlier, [])
    assert "Retention could not" not in caplog.text


@pytest.mark.parametrize(("kind", "mode"), [("sqlite", "delta"), ("postgres", "full")])
def test_two_workers_bring_a_busy_thread_back_to_its_window_again_and_again(kind, mode, new_database, caplog):
    db = new_database(kind, compact=True)
    savers = [db.open(mode, retention=Retention(6, grace=SAFE / 4)) for _ in range(2)]
    apps = [saver.attach(line(echo)) for saver in savers]
    for turn in range(40):
        said = talk(apps[turn % 2], 1, start=turn, words=long_text)
        if turn % 20 == 19:
            settles(savers[0], 6)
    assert read(apps[0]) == said and savers[0].verify() == [] and "Retention could not" not in caplog.text


def test_a_long_thread_is_pruned_in_parts_that_each_leave_it_whole(new_database, compact, monkeypatch):
    db, seen, prune_part = new_database("sqlite", compact), [], retention.prune.prune_part
    other = db.open(cache=None)
    said = talk(app := other.attach(line(echo)), 8, words=long_text)

    def watched(*args):
        seen.append((count(other), read(app) == said, {p.kind for p in other.verify()} - {"orphaned_pieces"}))
        return prune_part(*args)

    monkeypatch.setattr(retention, "_FEWEST_AT_ONCE", 8)
    monkeypatch.setattr(retention.prune, "prune_part", watched)
    db.open(retention=Retention(2, grace=QUICK))
    settles(other, 2)
    assert seen == [(left, True, set()) for left in (24, 16, 8)] and other.verify() == []


@pytest.mark.parametrize(
    ("kind", "mode", "how"),
    [
        ("sqlite", "delta", "exit"),
        ("postgres", "delta", "async"),
        ("postgres", "full", "exit"),
        ("sqlite", "full", "subgraph"),
        ("memory", "delta", "exit subgraph"),
    ],
)
def test_a_slow_run_of_another_worker_outlives_the_pruning_of_all_around_it(kind, mode, how, new_database):
    db, node = new_database(kind, compact=True), Paused()
    graph = line(line(lambda _: {}, node)) if "subgraph" in how else line(node)
    # This worker would never prune so short a thread, so only its leases can stop the other.
    slow = db.open(mode, retention=Retention(1000, grace=SAFE)).attach(graph)
    busy = db.open(mode, retention=Retention(1, grace=SAFE))
    said = talk(slow, 1)
    durability = "exit" if "exit" in how else "async"
    with paused(node, lambda: slow.invoke(say("slow"), thread(), durability=durability)) as result:
        talk(busy.attach(graph), 5)
        settles(busy, 2)
        assert busy.verify() == [] and busy.vacuum() == []
    assert contents(result.result()) == read(busy.attach(graph)) == [*said, "slow", "re:slow"]
    settles(busy, 1)


def test_a_fork_from_the_past_is_leased_before_it_begins(new_database, via):
    db, node = new_database("sqlite"), Paused()
    forking = db.open(retention=Retention(1000, grace=DAY))
    talk(app := forking.attach(line(node)), 3)
    past = list(forking.list(thread()))[6].config
    with paused(node, lambda: via(app).invoke(say("slow"), past, durability="exit")) as result:
        settles(db.open(retention=Retention(1, grace=QUICK)), 2)
    assert contents(result.result()) == read(app) == ["0", "re:0", "slow", "re:slow"]


def test_a_run_that_wakes_an_idle_thread_keeps_it(new_database):
    db, node = new_database("sqlite"), Paused()
    waking = db.open(retention=Retention(idle=DAY, grace=DAY))
    for name in ("t", "u"):
        put_old(waking, name)
    app = waking.attach(line(node))
    with paused(node, lambda: app.invoke(say("slow"), thread(), durability="exit")) as result:
        settles(db.open(retention=Retention(idle=DAY, grace=QUICK)), 0, "u")
    assert contents(result.result()) == read(app) == ["slow", "re:slow"]


def test_the_lease_of_a_worker_that_died_lapses(new_database):
    db, node = new_database("sqlite"), Paused()
    dead = db.open(retention=Retention(1000, grace=DAY))
    talk(app := dead.attach(line(node)), 2)
    app.invoke(say("fork"), list(dead.list(thread()))[3].config)
    settles(live := db.open(retention=Retention(1, grace=QUICK)), 2)
    db.sql("UPDATE writes SET channel = json_replace(channel, '$[0]', 0) WHERE checkpoint_id LIKE 'ffff%'")
    settles(live, 1)
    assert not db.sql("SELECT 1 FROM writes WHERE checkpoint_id LIKE 'ffff%'")


def test_a_run_is_seen_to_end_without_a_garbage_collection_and_costs_no_lease(via):
    saver = InMemorySaver(mode="delta", retention=Retention(1, DAY, grace=DAY))
    runs, during = internals(saver).runs, []
    app = via(saver.attach(line(line(lambda state: during.append(len(runs.positions())) or ask(state)))))
    gc.disable()
    try:
        talk(app, 2, words=["hello", "ask"].__getitem__)
        assert during == [2, 2] and not runs.positions() and not saver._retainer._worker().leases.releases()
    finally:
        gc.enable()


@pytest.mark.parametrize("keep_interrupted", [True, False])
def test_a_thread_at_an_interrupt_is_spared_unless_told_otherwise(keep_interrupted, new_database):
    db = new_database("sqlite")
    app = db.open().attach(line(ask))
    app.invoke(say("ask"), thread("a"))
    talk(app, 1, "b")
    saver = db.open(retention=Retention(1, timedelta(microseconds=1), keep_interrupted=keep_interrupted, grace=QUICK))
    settles(saver, 0, "b")
    settles(saver, int(keep_interrupted), "a")
    saver.close()
    if keep_interrupted:
        assert contents(app.invoke(Command(resume="yes"), thread("a"))) == ["ask", "yes"]


def test_it_reaches_every_page_and_logs_a_thread_that_it_cannot_prune(new_database, monkeypatch, caplog):
    monkeypatch.setattr(retention, "THREAD_PAGE", 2)
    db = new_database("sqlite")
    for name in "abcde":
        talk(db.open().attach(line(echo)), 1, name)
    db.sql("UPDATE checkpoints SET checkpoint = x'c1' WHERE thread_id = 'a'")
    saver = db.open(retention=Retention(1, grace=QUICK))
    for name in "bcde":
        settles(saver, 1, name)
    assert "Retention could not retire thread 'a'" in caplog.text


def test_it_stays_out_of_a_transaction_on_the_callers_connection(new_database):
    db = new_database("postgres", connection="connection")
    talk((other := db.open()).attach(line(echo)), 2)
    with (saver := db.open(retention=Retention(1, grace=SAFE / 4))).conn.transaction(force_rollback=True):
        saver.conn.execute("SELECT 1")
        settles(other, 1)


def test_it_rewrites_with_a_serializer_that_was_set_later(new_database, encrypted):
    db = new_database("sqlite")
    saver = db.open(retention=Retention(1, grace=QUICK))
    saver.serde = encrypted
    said = talk(app := saver.attach(line(echo)), 2, words="secret {}".format)
    settles(saver, 1)
    assert read(app) == said and "secret" not in repr(db.dump())


def test_its_threads_end_with_the_saver_and_never_start_on_one_that_only_reads(new_database):
    db, others, policy = new_database("sqlite"), background(), Retention(1, grace=DAY)
    with db.open(retention=policy):
        assert [each.daemon for each in background() - others] == [True, True]
    db.open(retention=policy, read_only=True), db.open(retention=Retention())
    assert background() <= others
    talk((saver := SqliteSaver(db.address, retention=policy)).attach(line(echo)), 1)
    saver = weakref.ref(saver)
    gc.collect()
    assert saver() is None
    wait_until(lambda: background() <= others, "the threads to end", 10)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_retention_of_its_own(new_database):
    saver = new_database("sqlite").open(retention=Retention(1, grace=QUICK))
    saver._retainer._worker()._next_sweep = float("inf")  # the parent leaves the thread alone
    if not (child := os.fork()):
        try:
            talk(saver.attach(line(echo)), 2)
            settles(saver, 1)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_wrapper_has_it_around_an_official_database_only(new_database):
    saver = GatedSaver(new_database("sqlite").official(), retention=Retention(1, grace=QUICK))
    with saver:
        talk(saver.attach(line(echo)), 2)
        settles(saver, 1)
    with pytest.raises(SettingError, match="retention needs"):
        GatedSaver(OfficialMemory(), retention=Retention(1))


def test_a_config_file_turns_it_on():
    with from_config({"backend": "memory", "checkpoint_retention": {"keep_last": "2", "grace": "0.02s"}}) as saver:
        talk(saver.attach(line(echo)), 2)
        settles(saver, 2)


@pytest.mark.parametrize("text", ["1w", "7d", " 7 Days ", "168H", "10080min", "604800.0 s"])
def test_durations_as_people_type_them(text):
    assert parse_duration("idle", text) == timedelta(weeks=1)


@pytest.mark.parametrize(
    "options", [{"keep_last": 0}, {"keep_last": True}, {"idle": 30}, {"idle": -DAY}, {"grace": timedelta(0)}]
)
def test_a_bad_policy_names_its_field(options):
    with pytest.raises(SettingError, match=f"{next(iter(options))} must be"):
        Retention(**options)


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_pruned_chat_takes_less_disk_than_its_text(mode, new_database):
    db, messages = new_database("sqlite", compact=True), transcript(195)
    app = (saver := db.open(mode, snapshot_frequency=2)).attach(chat(None))
    app.update_state(thread(), {"messages": messages}, "model")
    for turn in range(195, 200):
        state = app.invoke({"messages": [question(turn)]}, thread())
    saver.prune(["t"], keep_last=20), saver.vacuum()
    with closing(sqlite3.connect(db.address)) as connection:
        ((size,),) = connection.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    assert size < 0.7 * sum(len(message.content) for message in state["messages"])
    assert db.open(mode).attach(chat(None)).get_state(thread()).values == state


def test_no_prune_falls_between_a_writes_check_of_its_pieces_and_its_insert(new_database, monkeypatch):
    db, has_pieces = new_database("sqlite", compact=True), SqliteTx.has_pieces
    writer, pruner = db.open(), db.open(timeout=0.05)
    talk(writer.attach(line(echo)), 1, words=long_text)

    def then_prune(*args):
        found = has_pieces(*args)
        with suppress(StorageError):
            pruner.prune(["t"])
        return found

    head = writer.get_tuple(thread()).config
    writer.put_writes(head, [("topic", long_text(1))], "first")
    monkeypatch.setattr(SqliteTx, "has_pieces", then_prune)
    writer.put_writes(head, [("topic", long_text(1))], "second")
    assert [value for *_, value in pruner.get_tuple(head).pending_writes] == [long_text(1)] * 2
