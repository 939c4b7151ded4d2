"""A saver uses the database that was meant, and leaves what it was given as it found it."""

import sqlite3
import sys
import uuid
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver as OfficialPostgres
from psycopg.conninfo import make_conninfo
from typer.testing import CliRunner

from delta_savers import (
    CachedHistorySaver,
    DeltaSaverError,
    GatedSaver,
    InMemorySaver,
    MemoryCache,
    PostgresSaver,
    SettingError,
    SqliteSaver,
    StorageError,
    open_saver,
)
from delta_savers.cli.commands import app as cli
from tests.support.graphs import echo, history, line, long_text, read, say, talk, thread

each_mode = pytest.mark.parametrize("mode", ["full", "delta"])


def schema_of(database):
    return database.sql("SELECT current_schema()")[0][0]


def with_search_path(database, *schemas, **more):
    return make_conninfo(database.address, options=f"-csearch_path={','.join(schemas)}", **more)


def test_the_first_schema_is_used_though_a_later_one_has_tables(new_database, compact):
    tenant, public = new_database("postgres"), new_database("postgres", compact=True)
    talk(public.open().attach(line(echo)), 2, words=long_text)
    address, before = with_search_path(tenant, "absent", schema_of(tenant), schema_of(public)), public.dump()
    with pytest.raises(StorageError, match="no checkpoint tables"):
        PostgresSaver(address, read_only=True)
    with PostgresSaver(address, mode="delta", compact=compact) as saver:
        assert saver.get_tuple(thread()) is None
        said = talk(saver.attach(line(echo)), 1, words=long_text)
        assert read(tenant.open().attach(line(echo))) == said
        saver.repack("t")
        assert tenant.dump()["delta_pieces"]
        saver.delete_thread("t")
    assert public.dump() == before and not tenant.dump()


def test_a_role_that_cannot_create_uses_the_tables_that_the_official_saver_finds(new_database):
    empty, public, role = new_database("postgres"), new_database("postgres"), f"role_{uuid.uuid4().hex}"
    said, schemas = talk(public.open("full").attach(line(echo)), 1), (schema_of(empty), schema_of(public))
    public.sql(
        f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA {', '.join(schemas)} TO {role}; "
        f"GRANT ALL ON ALL TABLES IN SCHEMA {schemas[1]} TO {role}"
    )
    try:
        with psycopg.connect(with_search_path(public, *schemas), autocommit=True) as connection:
            connection.execute(f"SET ROLE {role}")
            for saver in (OfficialPostgres(connection), PostgresSaver(connection)):
                assert read(line(echo, checkpointer=saver)) == said
    finally:
        public.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_a_saver_stays_in_its_schema_when_the_search_path_changes(new_database):
    ours, other = new_database("postgres"), new_database("postgres")
    other.open()
    with psycopg.connect(ours.address, autocommit=True) as connection:
        saver = PostgresSaver(connection, mode="delta")
        talk(app := saver.attach(line(echo)), 1, words=long_text)
        connection.execute(f"SET search_path TO {schema_of(other)}")
        saver.repack("t")
        assert talk(app, 1, start=1, words=long_text) == read(ours.open().attach(line(echo)))
    assert not other.dump()


def test_a_search_path_with_no_schema_is_refused(new_database):
    with pytest.raises(StorageError, match="schema"):
        PostgresSaver(with_search_path(new_database("postgres"), "absent"))


def test_the_settings_of_the_callers_transaction_stay_as_they_were(new_database, compact):
    theirs, ours = new_database("postgres"), new_database("postgres")
    settings = "SELECT name, setting FROM pg_settings ORDER BY name"
    with psycopg.connect(theirs.address) as connection:
        before = connection.execute(settings).fetchall()
        saver = PostgresSaver(connection, schema=schema_of(ours), mode="delta", compact=compact)
        assert connection.execute(settings).fetchall() == before
        said = talk(saver.attach(line(echo)), 2)
        saver.prune(["t"])
        assert connection.execute(settings).fetchall() == before
        connection.commit()
        assert connection.execute(settings).fetchall() == before
    assert read(ours.open().attach(line(echo))) == said and not theirs.dump()


@pytest.fixture(params=["REPEATABLE READ", "SERIALIZABLE"])
def in_snapshot(request, new_database):
    """A database with two turns, and a way to start a worker in a transaction that sees no later commit."""
    database = new_database("postgres")
    with psycopg.connect(database.address) as connection:

        def begin(mode):
            talk(database.open(mode).attach(line(echo)), 2)
            saver = PostgresSaver(connection, mode=mode)
            connection.execute(f"SET TRANSACTION ISOLATION LEVEL {request.param}")
            connection.execute("SELECT count(*) FROM checkpoints")
            return database, connection, saver

        yield begin


@each_mode
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_turn_in_a_snapshot_is_refused_if_the_thread_was_deleted_since(in_snapshot, mode, durability):
    database, connection, saver = in_snapshot(mode)
    database.open().delete_thread("t")
    with pytest.raises(DeltaSaverError, match="deleted"):
        saver.attach(line(echo)).invoke(say("late"), thread(), durability=durability)
    connection.commit()
    assert not database.dump()


@each_mode
def test_a_turn_in_a_snapshot_is_stored_if_nothing_came_between(in_snapshot, mode):
    database, connection, saver = in_snapshot(mode)
    said = talk(saver.attach(line(echo)), 1, start=2)
    connection.commit()
    assert read(database.open(mode).attach(line(echo))) == said


@pytest.mark.parametrize("call", ["exit run", "update", "delete", "prune"])
def test_a_call_in_a_snapshot_cannot_break_a_turn_that_it_does_not_see(in_snapshot, call):
    database, connection, saver = in_snapshot("delta")
    app, other = saver.attach(line(echo)), database.open(cache=None).attach(line(echo))
    talk(other, 1, start=2, durability="exit")
    before = history(other)
    with suppress(DeltaSaverError):
        {
            "exit run": lambda: app.invoke(say("unaware"), thread(), durability="exit"),
            "update": lambda: app.update_state(thread(), say("unaware")),
            "delete": lambda: saver.delete_thread("t"),
            "prune": lambda: saver.prune(["t"]),
        }[call]()
    connection.commit()
    after = history(other)
    assert all(after[id_] == before[id_] for id_ in before.keys() & after.keys())
    assert (next(iter(before)) in after or (call == "delete" and not after)) and database.open().verify() == []


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has autocommit= from Python 3.12")
@pytest.mark.parametrize("autocommit", [False, True])
def test_a_sqlite_connection_keeps_its_way_with_transactions(new_database, compact, autocommit):
    database = new_database("sqlite")
    with closing(sqlite3.connect(database.address, check_same_thread=False, autocommit=autocommit)) as connection:
        connection.execute("CREATE TABLE mine (n)")
        saver = SqliteSaver(connection, mode="delta", compact=compact)
        app = saver.attach(line(echo))
        steps = [
            lambda: None,
            lambda: talk(app, 2),
            lambda: saver.prune(["t"]),
            lambda: saver.repack("t"),
            saver.vacuum,
        ]
        for count, step in enumerate(steps, 1):
            step()
            assert (connection.autocommit, connection.in_transaction) == (autocommit, not autocommit)
            connection.execute("INSERT INTO mine VALUES (1)")
            connection.rollback()
            assert database.sql("SELECT count(*) FROM mine") == [(count if autocommit else 0,)]
    assert read(database.open().attach(line(echo))) == ["0", "re:0", "1", "re:1"]


@pytest.mark.parametrize(
    ("opener", "name"),
    [
        (SqliteSaver, "file:real.db?cache=private"),
        (SqliteSaver, "file:real.db"),
        (SqliteSaver, Path("file:real.db?mode=rw")),
        (SqliteSaver.from_conn_string, "file:real.db?cache=private"),
        (SqliteSaver, "sqlite:real.db"),
        (SqliteSaver, Path("sqlite:///real.db")),
        (open_saver, "sqlite:///real.db?timeout=30"),
        (open_saver, "sqlite+aiosqlite:///real.db?check_same_thread=false"),
        (open_saver, "sqlite:///file:real.db?uri=true"),
        (SqliteSaver, "file::memory:?cache=shared"),
        (SqliteSaver, "file:name?mode=memory"),
        (open_saver, "sqlite:///:memory:?cache=shared"),
    ],
)
def test_a_sqlite_name_with_options_is_understood_or_refused(tmp_path, monkeypatch, opener, name):
    monkeypatch.chdir(tmp_path)
    with SqliteSaver("real.db") as real:
        said = talk(real.attach(line(echo)), 1)
    try:
        with opener(name) as saver:
            assert read(saver.attach(line(echo))) == ([] if "memory" in str(name) else said)
    except SettingError as refusal:
        assert "URI" in str(refusal) or "URL" in str(refusal)
    assert [file.name for file in tmp_path.iterdir()] == ["real.db"]


def test_memory_is_memory_however_it_is_spelled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for saver in (SqliteSaver(":memory:"), SqliteSaver(Path(":memory:")), open_saver("sqlite:///:memory:")):
        with saver:
            assert talk(app := saver.attach(line(echo)), 1) == read(app)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["file:a.db", "what?.db", "a#b%20.db"])
def test_an_absolute_path_is_taken_as_it_is(tmp_path, name):
    SqliteSaver(tmp_path / name).close()
    assert [file.name for file in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    "address",
    ["postgresql://user:hunter2@host/db", "host=db password=hunter2", "mysql://u:hunter2@host/db", "sqlite:///b.db"],
)
def test_the_command_takes_no_database_for_a_thread(new_database, address):
    database = new_database("sqlite")
    talk(database.open().attach(line(echo)), 1)
    before = database.dump()
    for command, *arguments in [
        ["copy", "t", address],
        ["copy", "t", address, "--dry-run"],
        ["copy", "t", "other.db"],
        ["copy", address, "t2"],
        ["delete", address, "--yes"],
        ["show", address],
    ]:
        result = CliRunner().invoke(cli, [command, database.address, *arguments])
        assert result.exit_code == 2 and "database" in result.output and "hunter2" not in result.output
    assert database.dump() == before
    assert CliRunner().invoke(cli, ["copy", database.address, "t", "https://example.com/chats/1"]).exit_code == 0


class Closable(MemoryCache):
    closed = False

    def close(self):
        self.closed = True


@each_mode
def test_a_wrapper_closes_nothing_that_it_was_given(mode, via):
    caches = Closable(), Closable()
    with SqliteSaver(":memory:", mode=mode, cache=caches[0]) as given:
        said = talk(given.attach(line(echo)), 1)
        via(GatedSaver(given, mode=mode, cache=caches[1])).close()
        assert read(given.attach(line(echo))) == said
    assert not any(cache.closed for cache in caches)
    with pytest.raises(StorageError):
        given.get_tuple(thread())


CHANGES = {
    "delete_thread": ["t"],
    "prune": [["t"]],
    "copy_thread": ["t", "copy"],
    "delete_for_runs": [["run"]],
    "expire": [timedelta(0)],
    "convert": ["t", line(echo)],
    "repack": ["t", True],
    "vacuum": [],
}
WRAPPERS = {
    "gate": lambda saver: GatedSaver(saver, mode="delta"),
    "gate with no cache": lambda saver: GatedSaver(saver, mode="delta", cache=None),
    "cache": CachedHistorySaver,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("name", CHANGES)
def test_a_wrapper_runs_the_overrides_of_the_saver_that_it_was_given(name, wrap, via):
    calls = []

    def override(method):
        return lambda self, *args, **options: calls.append(args) or method(self, *args, **options)

    overrides = {twin: override(getattr(InMemorySaver, twin)) for twin in (name, f"a{name}")}
    given = type("Audited", (InMemorySaver,), overrides)(mode="delta")
    wrapper = wrap(given)
    app = given.attach(line(echo)).copy({"checkpointer": wrapper})
    app.invoke(say("hello"), {**thread(), "metadata": {"run_id": "run"}})
    assert read(app) == ["hello", "re:hello"]
    getattr(via(wrapper), name)(*CHANGES[name])
    assert calls[0] == calls[-1] == tuple(CHANGES[name])
    if name in ("delete_thread", "delete_for_runs", "expire"):
        assert read(app) == [] and wrapper.stats()["entries"] == given.stats()["entries"] == 0
