"""Crashes, restarts, full disks and forks lose nothing."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from delta_savers import PostgresSaver, SqliteSaver, StorageError
from tests.conftest import LONG, needs
from tests.support import servers, workers
from tests.support.databases import Database
from tests.support.graphs import contents, echo, history, line, long_text, read, talk, thread
from tests.support.relays import losing_commit_replies
from tests.support.tripwires import tripwire


@pytest.fixture
def breakable(own_postgres, compact):
    with servers.scratch_schema(own_postgres.url) as (address, _):
        database = Database("postgres", address, compact)
        yield database
        database.close()


@pytest.mark.timeout(0 if LONG else 300)
@pytest.mark.parametrize("transcript", [False, pytest.param(True, marks=needs("langgraph", "1.3"))])
def test_a_killed_writer_loses_no_acknowledged_checkpoint(disk, transcript):
    """Half of the kills land inside a write. The rest land anywhere, such as in a commit."""
    chance = random.Random(1)
    if transcript:  # so that the tripwire is on its table too
        talk(disk.open().attach(workers.echoing(transcript)), 1)
    for kill in range(200 if LONG else 2 if transcript else 8):
        name, mode, inside = str(kill), chance.choice(["delta", "delta", "full"]), kill % 2
        with tripwire(disk, stop_at=chance.randrange(40, 140) if inside else None) as wire:
            process, pipe = workers.start(workers.write_until_killed, disk, name, mode, wire.changes, transcript)
            acknowledged = [pipe.recv()]
            if inside:
                wire.wait()
            else:
                time.sleep(chance.uniform(0, 0.15))
            kill_running(process)
        with disk.open(mode) as saver:
            states = history(app := saver.attach(workers.echoing(transcript)), name)
            assert {*acknowledged, *workers.received(pipe)} <= states.keys()
            for said in map(contents, states.values()):
                assert said == [f"{'re:' * (n % 2)}{long_text(n // 2)}" for n in range(len(said))]
            finished = contents(app.invoke(None, thread(name)))
            assert talk(app, 1, name, len(finished) // 2, long_text) == read(app, name)
            assert saver.verify([name]) == []


def kill_running(process):
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("operation", workers.OPERATIONS)
def test_an_operation_killed_after_it_changed_rows_happens_whole_or_not_at_all(disk, operation):
    saver = disk.open(cache=None)
    talk(app := saver.attach(line(echo)), 8, words=long_text)
    whole = list(history(app).items())

    def make_victim():
        saver.delete_thread("victim")
        if operation != "copy":
            saver.copy_thread("t", "victim")

    def assert_done():
        assert list(history(app, "victim").items()) == {"prune": whole[:2], "delete": []}.get(operation, whole)
        assert saver.thread_mode("victim") == {"convert": "full", "delete": None}.get(operation, "delta")
        assert saver.verify() == []
        if operation == "repack" and disk.compact:
            assert not disk.sql("SELECT 1 FROM delta_pieces WHERE thread_id = 'victim'")

    make_victim()
    with tripwire(disk, stop_at=None) as wire:
        workers.start(workers.operate, disk, operation, wire.changes)[0].join()
        last = wire.count()
    assert_done()
    assert last > 20
    for row in range(2, last + 1, 3) if LONG else (last // 2, last):
        make_victim()
        before = disk.dump()
        with tripwire(disk, stop_at=row) as wire:
            process, _ = workers.start(workers.operate, disk, operation, wire.changes)
            wire.wait()
            kill_running(process)
        # Postgres finishes an operation that was sent together with its commit.
        if disk.kind == "sqlite" or disk.dump() == before:
            assert disk.dump() == before
            workers.OPERATIONS[operation](saver, disk.compact)
        assert_done()


def end_connections(server):
    server.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND datname = 'postgres'"
    )


def restart(server):
    server.stop()
    server.start()


@pytest.mark.parametrize("fault", [end_connections, restart])
def test_postgres_goes_away_between_turns_and_during_one(own_postgres, breakable, fault):
    def node(state):
        if state["messages"][-1].content == long_text(4):
            fault(own_postgres)
        return echo(state)

    app = breakable.open().attach(line(node))
    talk(app, 2, words=long_text)
    fault(own_postgres)
    assert talk(app, 5, start=2, words=long_text) == read(breakable.open().attach(line(echo)))
    assert breakable.sql("SELECT count(*) FROM checkpoints") == [(21,)]


def test_a_write_whose_acknowledgement_is_lost_is_not_doubled(own_postgres, breakable):
    reader = breakable.open().attach(line(echo))
    with (
        losing_commit_replies(breakable, own_postgres.port) as (address, lost),
        PostgresSaver(address, mode="delta", compact=breakable.compact) as saver,
    ):
        assert talk(saver.attach(line(echo)), 4, words=long_text) == read(reader)
    assert len(lost) >= 4
    assert breakable.sql("SELECT count(*) FROM checkpoint_writes WHERE channel = 'messages'") == [(8,)]


def test_through_pgbouncer_with_schemas_and_several_workers_starting_at_once(own_postgres, compact):
    def work(number):
        with PostgresSaver(
            bouncer.url, schema=f"tenant_{compact}_{number % 2}", mode="delta", compact=compact, cache=None
        ) as saver:
            app = saver.attach(line(echo))
            said = talk(app, 12, str(number), words=long_text)
            saver.prune([str(number)])
            return said == read(app, str(number)), {int(info.thread_id) % 2 for info in saver.threads()}

    with servers.PgBouncer(own_postgres) as bouncer, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [(True, {number % 2}) for number in range(6)]


def test_a_role_that_may_not_create_tables(breakable):
    breakable.open()
    ((schema,),) = breakable.sql("SELECT current_schema()")
    breakable.sql(
        f"CREATE ROLE {schema} LOGIN; GRANT USAGE ON SCHEMA {schema} TO {schema}; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}"
    )
    with PostgresSaver(
        f"{breakable.address} user={schema}", schema=schema, mode="delta", compact=breakable.compact
    ) as saver:
        app = saver.attach(line(echo))
        assert talk(app, 7, words=long_text) == read(app)
        assert saver.prune(["t"]) == 20
    with pytest.raises(StorageError, match="permission denied"):
        PostgresSaver(f"{breakable.address} user={schema}", schema="not_yet")


def test_eight_processes_start_at_once_on_an_empty_database(disk):
    started = [workers.start(workers.converse, disk, str(number), 12) for number in range(8)]
    for _, pipe in started:
        pipe.send("go")
    assert [workers.received(pipe) for _, pipe in started] == [[True]] * 8


def test_a_file_that_cannot_grow_gives_a_clear_error_and_stays_sound(new_database, compact):
    sqlite = new_database("sqlite", compact)
    *_, said, error = workers.received(workers.start(workers.fill_the_disk, sqlite)[1])
    assert sqlite.address in error and "disk" in error
    assert sqlite.sql("PRAGMA integrity_check") == [("ok",)]
    app = sqlite.open().attach(line(echo))
    assert read(app)[: len(said)] == said and app.checkpointer.verify() == []


def test_a_full_database_works_again_once_there_is_room(tmp_path, compact):
    connection = sqlite3.connect(tmp_path / "full.db", check_same_thread=False)
    app = SqliteSaver(connection, mode="delta", compact=compact).attach(line(echo))
    connection.execute("PRAGMA max_page_count = 30")
    with pytest.raises(StorageError, match="disk is full"):
        talk(app, 500, words=long_text)
    connection.execute("PRAGMA max_page_count = 100000")
    turns = len(contents(app.invoke(None, thread()))) // 2
    assert talk(app, 6, start=turns, words=long_text) == read(SqliteSaver(connection, mode="delta").attach(line(echo)))
    connection.close()


READ_ONLY_FILE = """
import os, sys
from delta_savers import *
from tests.support.graphs import *
with InMemorySaver(mode="delta") as saver:
    talk(saver.attach(line(echo)), 1)  # all imports happen while they still can
if os.geteuid() == 0:
    os.setuid(65534)
assert read(SqliteSaver(sys.argv[1], mode="delta", read_only=True).attach(line(echo))) == ["0", "re:0"]
try:
    talk(SqliteSaver(sys.argv[1], mode="delta").attach(line(echo)), 1)
except StorageError as error:
    print(error)
"""


def test_a_read_only_file():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        with SqliteSaver(path := Path(folder, "a.db"), mode="delta") as saver:
            talk(saver.attach(line(echo)), 1)
        path.chmod(0o444)
        before = path.read_bytes()
        error = subprocess.check_output([sys.executable, "-c", READ_ONLY_FILE, path], text=True)
        assert str(path) in error and "readonly" in error and path.read_bytes() == before


FORK_AND_EXIT = """
import asyncio, os, sys
from delta_savers import *
from tests.support.databases import Database
from tests.support.graphs import *
saver = Database(sys.argv[1], sys.argv[2], sys.argv[3] == "True").open(cache=sys.argv[4])
app = saver.attach(line(echo))
talk(Awaited(app), 2)
parent_done, tell_child = os.pipe()
if child := os.fork():
    talk(Awaited(app), 3, "parent")
    saver.close()
    os.write(tell_child, b".")
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
talk(Awaited(app), 2, start=2)
os.read(parent_done, 1)
assert talk(app, 2, start=4) == read(app)
next(half_read := saver.list(None))
"""


def test_a_saver_made_before_a_fork_works_in_the_child_which_exits_without_closing_it(disk, redis_url):
    arguments = [disk.kind, disk.address, str(disk.compact), redis_url]
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORK_AND_EXIT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    app = disk.open().attach(line(echo))
    assert (len(read(app)), len(read(app, "parent"))) == (12, 6)


async def test_a_half_read_list_blocks_nobody_and_holds_one_page(db):
    saver = db.open(**({"pool_size": 1} if db.kind == "postgres" else {}))
    for number in range(200):
        checkpoint = {
            **empty_checkpoint(),
            "channel_values": {"x": os.urandom(100_000)},
            "channel_versions": {"x": number},
        }
        saver.put(thread("big"), checkpoint, {}, {"x": number})
    tracemalloc.start()
    listing, async_listing = saver.list(thread("big")), saver.alist(None)
    assert next(listing) == await anext(async_listing)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 200 * 100_000 * 0.7
    app = saver.attach(line(echo))
    assert talk(app, 2) == read(app)
    saver.vacuum()
    assert len(list(listing)) == 199
