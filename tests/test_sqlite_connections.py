"""A SQLite connection that the caller owns, in the states that it can be in."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from delta_savers import SettingError, SqliteSaver, StorageError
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


@pytest.mark.parametrize("isolation_level", [None, "DEFERRED", "IMMEDIATE"])
def test_a_write_on_the_callers_sqlite_connection_is_committed(database, compact, isolation_level):
    with closing(sqlite3.connect(database.address, check_same_thread=False, isolation_level=isolation_level)) as given:
        said = talk(SqliteSaver(given, mode="delta", compact=compact).attach(line(echo)), 3, words=long_text)
        assert not given.in_transaction and stored(database) == said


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


@pytest.mark.parametrize("name", ["007", "1e3", "0"])
def test_a_name_that_looks_like_a_number_stays_text(database, name):
    saver = database.open()
    said = talk(saver.attach(line(echo)), 2, name, words=long_text)
    saver.put_writes(saver.get_tuple(thread(name)).config, [(name, 1)], name, name)
    assert stored(database, name) == said
    found = database.sql("SELECT thread_id, task_id, task_path, channel FROM writes WHERE length(task_id) < 9")
    assert found == [(name,) * 4]
