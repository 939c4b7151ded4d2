"""SQLite's quick writes: the commits that they share, their temporary view, and a caller's own connection."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import NoneType

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from delta_savers import SettingError, SqliteSaver, StorageError, ThreadConflictError
from delta_savers.stores import sqlite_commits
from tests.support import servers
from tests.support.graphs import echo, line, long_text, read, talk, thread


def stored(database, thread_id="t"):
    return read(database.open().attach(line(echo)), thread_id)


@pytest.fixture
def database(new_database, compact):
    return new_database("sqlite", compact)


@pytest.fixture
def given(database):
    with closing(sqlite3.connect(database.address, check_same_thread=False)) as connection:
        yield connection


@pytest.fixture
def commits(monkeypatch):
    """How many calls shared each commit."""
    sizes, commit = [], sqlite_commits._commit
    monkeypatch.setattr(sqlite_commits, "_commit", lambda *args: commit(*args) or sizes.append(len(args[1])))
    return sizes


def begin_run(saver):
    """A run's config, its first checkpoint, and the config for writes to that."""
    config, checkpoint = {**thread(checkpoint_ns=""), "recursion_limit": 9, "metadata": {}}, empty_checkpoint()
    saver.get_tuple(config)
    return config, checkpoint, {**config, **thread(checkpoint_ns="", checkpoint_id=checkpoint["id"])}


def test_writes_that_come_before_their_checkpoint_share_its_commit(database, commits, monkeypatch):
    monkeypatch.setattr(sqlite_commits, "PATIENCE_SECONDS", 600)
    config, checkpoint, at_it = begin_run(saver := database.open())
    with ThreadPoolExecutor(2) as pool:
        early = [pool.submit(saver.put_writes, at_it, [("topic", long_text(0))], task) for task in "ab"]
        servers.wait_until(lambda: len(saver.base.database.store._connections.waiting) == 2, "the writes to queue")
        acknowledged = [write.done() for write in early]
        saver.put(config, checkpoint, {}, {})
    saver.put_writes(at_it, [("topic", long_text(0))], "c")
    assert acknowledged == [False, False] and commits == [3, 1]
    assert database.open().get_tuple(thread()).pending_writes == [(task, "topic", long_text(0)) for task in "abc"]


def test_writes_whose_checkpoint_never_comes_are_committed(database):
    _, _, at_it = begin_run(saver := database.open())
    saver.put_writes(at_it, [("topic", "alone")], "a")
    assert database.sql("SELECT task_id FROM writes") == [("a",)]


@pytest.mark.parametrize("isolation_level", [None, "DEFERRED", "IMMEDIATE"])
def test_a_write_on_the_callers_sqlite_connection_is_committed(database, compact, isolation_level):
    with closing(sqlite3.connect(database.address, check_same_thread=False, isolation_level=isolation_level)) as given:
        said = talk(SqliteSaver(given, mode="delta", compact=compact).attach(line(echo)), 3, words=long_text)
        assert not given.in_transaction and stored(database) == said


def test_a_refused_sqlite_write_costs_nothing_to_those_that_share_its_commit(database):
    said = talk((saver := database.open()).attach(line(echo)), 1)
    head, connections = saver.get_tuple(thread()), saver.base.database.store._connections
    writes = [(head.config, "topic", "a"), (head.parent_config, "messages", "late"), (head.config, "topic", "b")]
    with ThreadPoolExecutor(3) as pool, connections.write_lock:
        waiting = []
        for config, channel, task in writes:
            waiting.append(pool.submit(saver.put_writes, config, [(channel, [task]), ("notes", [])], task))
            servers.wait_until(lambda: len(connections.waiting) == len(waiting), "the write to queue")
    assert [type(write.exception()) for write in waiting] == [NoneType, ThreadConflictError, NoneType]
    tasks = database.sql("SELECT task_id, count(*) FROM writes WHERE length(task_id) < 9 GROUP BY 1")
    assert tasks == [("a", 2), ("b", 2)] and stored(database) == said


def test_an_interrupted_write_is_not_stored_later(database):
    def interrupt(*_):
        raise KeyboardInterrupt

    saver = database.open()
    talk(saver.attach(line(echo)), 1)
    connections = saver.base.database.store._connections
    with pytest.raises(KeyboardInterrupt):
        sqlite_commits.together(connections, lambda connection: connection.execute("DELETE FROM writes"), interrupt)
    assert talk(saver.attach(line(echo)), 1, start=1) == stored(database) and len(stored(database)) == 4


def test_the_callers_open_transaction_outlives_a_repeated_write_and_a_failed_one(database, compact, given):
    said = talk((saver := SqliteSaver(given, mode="delta", compact=compact)).attach(line(echo)), 1)
    head = saver.get_tuple(thread())
    given.execute("CREATE TABLE mine (n)")
    for number in range(2):
        given.execute("INSERT INTO mine VALUES (?)", [number])
        saver.put_writes(head.config, [("topic", "again")], "task")
    given.execute("INSERT INTO mine VALUES (2)")
    given.execute("CREATE TRIGGER no BEFORE INSERT ON writes WHEN new.idx = 1 BEGIN SELECT RAISE(FAIL, 'no'); END")
    with pytest.raises(StorageError):
        saver.put_writes(head.config, [("topic", "half"), ("topic", "failed")], "other")
    assert given.in_transaction and database.sql("SELECT n FROM mine") == [(0,), (1,)]
    given.commit()
    assert database.sql("SELECT n FROM mine") == [(0,), (1,), (2,)] and stored(database) == said
    assert saver.get_tuple(thread()).pending_writes == [("task", "topic", "again")]


def test_a_write_that_fails_at_commit_is_not_acknowledged(database, compact, given):
    saver = SqliteSaver(given, compact=compact)
    given.executescript("""PRAGMA foreign_keys = ON;
        CREATE TABLE mine (n PRIMARY KEY, other REFERENCES mine DEFERRABLE INITIALLY DEFERRED);
        CREATE TRIGGER dangle AFTER INSERT ON checkpoints BEGIN INSERT INTO mine VALUES (1, 2); END""")
    with pytest.raises(StorageError, match="FOREIGN KEY"):
        saver.put(thread(checkpoint_ns=""), empty_checkpoint(), {}, {})
    assert not given.in_transaction and saver.get_tuple(thread()) is None


def test_savers_on_one_connection_can_write_at_once(database, compact, given):
    apps = {name: SqliteSaver(given, mode="delta", compact=compact).attach(line(echo)) for name in "abcd"}
    with ThreadPoolExecutor(4) as pool:
        said = list(pool.map(lambda name: talk(apps[name], 25, name), apps))
    assert said == [stored(database, name) for name in apps]


def test_the_caller_may_rebuild_a_table_on_its_connection(database, compact, given):
    app = SqliteSaver(given, mode="delta", compact=compact).attach(line(echo))
    talk(app, 1, words=long_text)
    ((create,),) = given.execute("SELECT sql FROM sqlite_master WHERE name = 'writes'")
    given.executescript(f"ALTER TABLE writes RENAME TO old; {create}; INSERT INTO writes SELECT * FROM old")
    assert talk(app, 1, start=1, words=long_text) == stored(database) and len(stored(database)) == 4
    assert given.execute("SELECT name FROM sqlite_temp_master").fetchall() == []


def test_a_connection_that_reads_text_as_bytes_is_refused(given):
    given.text_factory = bytes
    with pytest.raises(SettingError, match="text_factory"):
        SqliteSaver(given)


def test_a_view_that_could_not_be_finished_is_never_used(database):
    def only_the_first_trigger(action, name, *_):
        refused = action == sqlite3.SQLITE_CREATE_TEMP_TRIGGER and not name.endswith("0")
        return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK

    app = (saver := database.open()).attach(line(echo))
    writer = saver.base.database.store._connections.writer()
    writer.set_authorizer(only_the_first_trigger)
    with pytest.raises(StorageError, match="not authorized"):
        talk(app, 1, "refused")
    writer.set_authorizer(None)
    assert talk(app, 1) == stored(database) != []


def test_the_view_stays_out_of_the_file(database):
    talk(database.open().attach(line(echo)), 2, words=long_text)
    assert database.sql("SELECT DISTINCT type FROM sqlite_master ORDER BY 1") == [("index",), ("table",)]


@pytest.mark.parametrize("name", ["007", "1e3", "0"])
def test_a_name_that_looks_like_a_number_stays_text(database, name):
    saver = database.open()
    said = talk(saver.attach(line(echo)), 2, name, words=long_text)
    saver.put_writes(saver.get_tuple(thread(name)).config, [(name, 1)], name, name)
    assert stored(database, name) == said
    found = database.sql("SELECT thread_id, task_id, task_path, channel FROM writes WHERE length(task_id) < 9")
    assert found == [(name,) * 4]
