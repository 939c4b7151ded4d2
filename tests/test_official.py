"""Drop-in: official code runs unchanged, and each side reads what the other wrote."""

import os
import sqlite3
import subprocess
import sys

import aiosqlite
import psycopg
import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import TASKS
from langgraph.types import Command, Send
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from delta_savers import (
    AsyncPostgresSaver,
    AsyncSqliteSaver,
    InMemorySaver,
    PostgresSaver,
    SqliteSaver,
    StorageError,
    open_saver,
)
from tests.conftest import needs
from tests.support.graphs import (
    ask,
    contents,
    delta_state,
    echo,
    history,
    line,
    long_text,
    read,
    say,
    talk,
    thread,
)


class Reversing(JsonPlusSerializer):
    """A serializer that we know nothing about."""

    def dumps_typed(self, obj):
        kind, data = super().dumps_typed(obj)
        return f"reversed-{kind}", data[::-1]

    def loads_typed(self, data):
        return super().loads_typed((data[0].removeprefix("reversed-"), data[1][::-1]))


@pytest.fixture(params=["default", "encrypted", "custom"])
def serde(request, encrypted):
    return {"default": None, "encrypted": encrypted, "custom": Reversing()}[request.param]


@pytest.mark.parametrize("mode", ["full", "delta"])
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_the_two_savers_can_take_turns_on_one_thread(shared, mode, serde, durability):
    graph = line(line(ask), state=delta_state(5)) if mode == "delta" else line(line(ask))
    savers = [shared.official(serde), shared.open(mode, serde=serde)]
    apps = [graph.copy({"checkpointer": saver}) for saver in savers]
    for turn in range(10):
        said = talk(apps[turn % 2], 1, start=turn, durability=durability)
    for first, second in (apps, apps[::-1]):
        first.invoke(say("ask"), thread(), durability=durability)
        said += ["ask", "yes"]
        assert contents(second.invoke(Command(resume="yes"), thread(), durability=durability)) == said
    assert history(apps[0]) == history(apps[1])
    assert list(savers[0].list(None)) == list(savers[1].list(None))
    assert list(savers[0].list(thread(), filter={"step": 1}, limit=3)) == list(
        savers[1].list(thread(), filter={"step": 1}, limit=3)
    )


def test_any_serializer_works_in_both_formats_and_through_convert(db, serde):
    saver = db.open(serde=serde, snapshot_frequency=5)
    app = saver.attach(line(echo))
    assert talk(app, 8, words=long_text) == read(app)
    before = history(db.open(serde=serde).attach(line(echo)))
    saver.repack("t", not db.compact)
    saver.convert("t", app)
    assert history(db.open("full", serde=serde).attach(line(echo))) == before
    assert saver.verify() == []


def test_an_encrypted_database_holds_no_plaintext_and_says_what_it_needs(disk, encrypted):
    app = disk.open(serde=encrypted, snapshot_frequency=3).attach(line(echo))
    for turn in range(8):
        app.invoke({**say(f"secret {long_text(turn)}"), "topic": "secret"}, thread())
    assert "secret" not in repr(disk.dump())
    with pytest.raises(StorageError, match="encrypted"):
        read(disk.open().attach(line(echo)))
    assert [info.checkpoints for info in disk.open().threads()] == [24]


@needs("langgraph-checkpoint-postgres", "3.2")
def test_a_thread_pruned_by_the_official_postgres_saver_still_opens(new_database, compact):
    postgres = new_database("postgres", compact)
    for turns in range(1, 7):
        graph, name = line(echo, lambda _: {"notes": ["note"]}), str(turns)
        app = postgres.open(snapshot_frequency=5).attach(graph, ("messages", "notes"))
        talk(app, turns, name, words=long_text)
        before = app.get_state(thread(name)).values
        postgres.official().prune([name])
        app = postgres.open(snapshot_frequency=5).attach(graph, ("messages", "notes"))
        assert app.get_state(thread(name)).values == before
        assert talk(app, 3, name, turns, long_text) == read(app, name)


def test_sends_of_a_checkpoint_before_version_4_are_found(new_database):
    postgres = new_database("postgres")
    official, saver = postgres.official(), postgres.open("full")
    parent = official.put(thread(checkpoint_ns=""), empty_checkpoint(), {}, {})
    official.put_writes(parent, [(TASKS, Send("node", 1))], "task")
    official.put(parent, {**empty_checkpoint(), "channel_versions": {"x": "1"}}, {}, {})
    assert saver.get(thread()) == official.get(thread())
    saver.prune(["t"])
    assert saver.get(thread())["channel_values"] == {TASKS: [Send("node", 1)]}


def test_only_postgres_takes_a_checkpoints_sends_from_its_parent():
    saver = InMemorySaver()
    parent = saver.put(thread(checkpoint_ns=""), empty_checkpoint(), {}, {})
    saver.put_writes(parent, [(TASKS, Send("node", 1))], "task")
    saver.put(parent, {**empty_checkpoint(), "v": 2}, {}, {})
    assert saver.get(thread())["channel_values"] == {}


def test_a_sqlite_file_from_before_task_path_opens_read_only_as_it_is(new_database):
    sqlite = new_database("sqlite")
    said = talk(line(echo, state=delta_state(5), checkpointer=sqlite.official()), 3)
    sqlite.sql("ALTER TABLE writes DROP COLUMN task_path")
    before = sqlite.dump()
    app = sqlite.open(read_only=True).attach(line(echo))
    assert read(app) == said
    with pytest.raises(StorageError, match="read_only"):
        talk(app, 1)
    assert sqlite.dump() == before


def test_official_sync_code_runs_with_only_the_import_changed(new_database, tmp_path):
    url = new_database("postgres").address
    with (
        SqliteSaver.from_conn_string(":memory:") as in_memory,
        PostgresSaver.from_conn_string(url, pipeline=True) as from_string,
        psycopg.connect(url, row_factory=dict_row) as connection,
        ConnectionPool(url, kwargs={"autocommit": True, "prepare_threshold": 0}) as pool,
        InMemorySaver() as memory,
    ):
        given = sqlite3.connect(tmp_path / "given.db", check_same_thread=False)
        savers = [in_memory, SqliteSaver(given), from_string, PostgresSaver(connection), PostgresSaver(pool), memory]
        for name, saver in enumerate(savers):
            saver.setup()
            app = line(echo, checkpointer=saver)
            assert talk(app, 2, name) == read(app, str(name))
            assert saver and saver.get_tuple(thread(name)).config["configurable"]["thread_id"] == str(name)
        assert from_string.thread_mode("3") == "full", "a write on the caller's connection is committed"
        savers[1].close()
        assert given.execute("SELECT count(*) FROM checkpoints").fetchone() == (6,)
        given.close()


async def test_official_async_code_runs_with_only_the_import_changed(new_database, tmp_path, cache):
    url, options = new_database("postgres").address, {"mode": "delta", "cache": cache}
    async with (
        AsyncSqliteSaver.from_conn_string(tmp_path / "new" / "folder" / "a.db", **options) as sqlite,
        aiosqlite.connect(tmp_path / "b.db") as connection,
        AsyncPostgresSaver.from_conn_string(url, **options) as postgres,
        AsyncConnectionPool(url, kwargs={"autocommit": True}, open=False) as pool,
    ):
        given = [AsyncSqliteSaver(connection, **options), AsyncPostgresSaver(pool, **options)]
        assert [saver.status()["backend"] for saver in given] == ["sqlite", "postgres"]
        for name, saver in enumerate([sqlite, postgres, *given]):
            await saver.setup()
            app = saver.attach(line(echo))
            for turn in range(7):
                await app.ainvoke(say(str(turn)), thread(name))
            assert len(contents((await app.aget_state(thread(name))).values)) == 14
            assert len([snapshot async for snapshot in app.aget_state_history(thread(name))]) == 21
            await saver.adelete_thread(str(name))
            assert await saver.athread_mode(str(name)) is None


def test_urls(tmp_path, monkeypatch, postgres_url):
    monkeypatch.chdir(tmp_path)
    for url, location in [("sqlite:///rel #1.db", "rel #1.db"), (f"sqlite:///{tmp_path}/abs.db", "abs.db")]:
        with open_saver(url) as saver:
            assert saver.status()["location"] == str(tmp_path / location)
    assert isinstance(open_saver("memory://"), InMemorySaver)
    schema = 'A "b" %s ?{c}'
    with open_saver(postgres_url.replace("postgresql:", "postgresql+asyncpg:"), schema=schema, compact=True) as saver:
        app = saver.attach(line(echo))
        assert talk(app, 2, words=long_text) == read(app)
    with psycopg.connect(postgres_url) as connection:
        connection.execute(psycopg.sql.SQL("DROP SCHEMA {} CASCADE").format(psycopg.sql.Identifier(schema)))


STRICT = """
import operator, sys
from typing import Annotated, TypedDict
from pydantic import BaseModel
from delta_savers import open_saver
from tests.conftest import needs
from tests.support.graphs import line, thread

class Allowed(BaseModel):
    n: int

class Smuggled(BaseModel):
    n: int

class State(TypedDict):
    counts: Annotated[dict[str, Allowed], operator.or_]

graph = line(lambda _: {"counts": {"a": Allowed(n=1), "s": Smuggled(n=2)}}, state=State)
for cache in (None, "memory", sys.argv[2]):
    for compact in (False, True):
        saver = open_saver(sys.argv[1], mode="delta", cache=cache, compact=compact)
        app = saver.attach(graph, ["counts"])
        app.invoke({}, thread())
        for _ in range(2):
            assert app.get_state(thread()).values == {"counts": {"a": Allowed(n=1), "s": {"n": 2}}}
            unlisted = saver.get_delta_channel_history(config=saver.get_tuple(thread()).config, channels=["counts"])
            assert unlisted["counts"]["writes"][-1][2]["a"] == {"n": 1}
        assert bool(saver.stats()["hits"]) == bool(cache)
saver.convert("t", graph)
assert app.get_state(thread()).values["counts"]["a"] == Allowed(n=1)
"""


def test_strict_msgpack_reaches_the_store_and_the_cache(tmp_path, redis_url):
    command = [sys.executable, "-c", STRICT, f"sqlite:///{tmp_path}/strict.db", redis_url]
    subprocess.run(command, env={**os.environ, "LANGGRAPH_STRICT_MSGPACK": "true"}, check=True)


def test_history_of_a_chain_made_by_hand_with_no_versions_is_the_official_one(shared):
    official, config = shared.official(), thread(checkpoint_ns="")
    for step in range(5):
        versions = {"b": step + 1}
        config = official.put(config, {**empty_checkpoint(), "channel_versions": versions}, {}, versions)
        official.put_writes(config, [("a", step), ("b", step)], "task")
    found = [saver.get_delta_channel_history(config=config, channels=["a", "b"]) for saver in (official, shared.open())]
    assert found[0] == found[1] and len(found[0]["a"]["writes"]) == 4


def test_an_official_thread_that_began_with_a_command_opens(shared):
    app = line(echo, state=delta_state(50), checkpointer=shared.official())
    app.invoke(Command(update=say("hi")), thread())
    assert history(shared.open().attach(app)) == history(app)
