"""What programs do with the official classes beyond LangGraph's interface."""

import asyncio
import copy
import inspect
import pickle
import sqlite3
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack, closing
from datetime import timedelta

import aiosqlite
import cloudpickle
import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver as OfficialPostgres
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver as OfficialAsyncPostgres
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver as OfficialSqlite
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver as OfficialAsyncSqlite
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from delta_savers import (
    AsyncPostgresSaver,
    AsyncSqliteSaver,
    CachedHistorySaver,
    GatedSaver,
    InMemorySaver,
    MemorySaver,
    PostgresSaver,
    SqliteSaver,
    StorageError,
    UnsupportedError,
)
from tests.support.connections import connect
from tests.support.graphs import Awaited, contents, delta_state, echo, line, long_text, read, say, talk, thread

THREADS = "SELECT DISTINCT thread_id FROM checkpoints"
ASYNC_KINDS = ["aiosqlite", "async pool", "async connection"]


@pytest.fixture
def url(new_database):
    return new_database("postgres").address


@pytest.fixture
def path(new_database):
    return new_database("sqlite").address


@pytest.fixture(params=["file", "memory"])
def file_or_memory(request, path):
    return path if request.param == "file" else ":memory:"


def database_for(kind, new_database):
    return new_database("sqlite" if "sqlite" in kind else "postgres")


async def turn(app, text="hi", config=None):
    return contents(await app.ainvoke(say(text), config or thread()))


def test_sqlite_conn_and_cursor_are_on_the_savers_database(file_or_memory):
    with SqliteSaver.from_conn_string(file_or_memory) as saver:
        app = line(echo, checkpointer=saver)
        said = talk(app, 1)
        with saver.cursor() as cursor:
            assert cursor.execute(THREADS).fetchall() == [("t",)] and saver.is_setup
            cursor.execute("CREATE TABLE own (n)").execute("INSERT INTO own VALUES (1)")
        saver.conn.execute("DELETE FROM checkpoints")
        saver.conn.rollback()
        assert read(app) == said
        saver.conn.execute("INSERT INTO own VALUES (2)")  # left for the saver's next write to commit
        assert talk(app, 1, start=1) == read(app)
        saver.conn.rollback()
        assert saver.conn.execute("SELECT n FROM own").fetchall() == [(1,), (2,)]
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        saver.conn.execute(THREADS)


async def test_async_sqlite_conn_is_aiosqlite(file_or_memory):
    async with AsyncSqliteSaver.from_conn_string(file_or_memory) as saver:
        app = line(echo, checkpointer=saver)
        await turn(app)
        assert isinstance(saver.conn, aiosqlite.Connection)
        async with saver.lock, saver.conn.execute(THREADS) as cursor:
            assert await cursor.fetchall() == [("t",)]
        assert len(await turn(app)) == 4
    with pytest.raises(ValueError, match="no active connection"):
        await saver.conn.execute(THREADS)


async def test_closing_a_sqlite_conn_shuts_the_saver_down(tmp_path):
    savers = SqliteSaver(tmp_path / "sync.db"), AsyncSqliteSaver(tmp_path / "async.db")
    for saver in savers:
        await turn(line(echo, checkpointer=saver))
    assert len(list(tmp_path.glob("*-wal"))) == 2
    savers[0].conn.close()
    await savers[1].conn.close()
    assert not list(tmp_path.glob("*-wal")), "SQLite removes the log when the last connection closes"
    for saver in savers:
        await saver.aclose()


def test_a_conn_that_is_never_closed_lets_the_process_exit():
    code = "from delta_savers import AsyncSqliteSaver; saver = AsyncSqliteSaver(':memory:'); saver.conn"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize("kind", [PostgresSaver, AsyncPostgresSaver])
async def test_postgres_conn_opens_on_demand_in_the_savers_schema_and_closes_the_pool(new_database, kind):
    async def connections_come_to(count):
        """A server process ends a moment after its connection."""
        while database.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = ?", name) != [(count,)]:
            await asyncio.sleep(0.01)

    async def done(result):
        return await result if inspect.isawaitable(result) else result

    database, name = new_database("postgres"), uuid.uuid4().hex
    url, schema = psycopg.conninfo.make_conninfo(database.address, application_name=name), f'{name} \\"x'
    saver = kind.from_conn_string(url, schema=schema, pool_size=1)
    await turn(line(echo, checkpointer=saver))
    await asyncio.wait_for(connections_come_to(1), 30)
    assert isinstance(saver.conn, psycopg.Connection if kind is PostgresSaver else psycopg.AsyncConnection)
    assert await done((await done(saver.conn.execute(THREADS))).fetchall()) == [{"thread_id": "t"}]
    await done(saver.conn.execute(psycopg.sql.SQL("DROP SCHEMA {} CASCADE").format(psycopg.sql.Identifier(schema))))
    await done(saver.conn.close())
    await asyncio.wait_for(connections_come_to(0), 30)
    async with kind.from_conn_string(url) as saver:
        assert not saver.conn.closed
    assert saver.conn.closed


@pytest.mark.parametrize("kind", ["address", "pool", "connection"])
def test_postgres_cursor(new_database, kind):
    database = new_database("postgres", connection=kind)
    saver = database.open("full")
    talk(line(echo, checkpointer=saver), 1)
    with saver._cursor(pipeline=True) as cursor:
        assert cursor.execute(THREADS).fetchall() == [{"thread_id": "t"}]
        cursor.execute("DELETE FROM checkpoints")
    assert database.sql(THREADS) == []
    assert database.sql("SELECT count(*) FROM checkpoint_migrations") == [(len(PostgresSaver.MIGRATIONS),)]


@pytest.mark.parametrize("kind", ["address", "async pool", "async connection"])
async def test_async_postgres_cursor(url, kind):
    async with AsyncExitStack() as stack:
        saver = await stack.enter_async_context(AsyncPostgresSaver(await connect(kind, url, stack) or url))
        await turn(line(echo, checkpointer=saver))
        async with saver._cursor(pipeline=True) as cursor:
            assert await (await cursor.execute(THREADS)).fetchall() == [{"thread_id": "t"}]
            await cursor.execute("DELETE FROM checkpoints")
        assert await saver.aget(thread()) is None


@pytest.mark.parametrize("kind", ["sqlite3", "connection"])
def test_the_saver_stays_off_a_connection_while_its_lock_is_held(new_database, kind):
    saver = new_database("sqlite" if kind == "sqlite3" else "postgres", connection=kind).open(timeout=0.2)
    with saver.lock, pytest.raises(StorageError, match="gave up"):
        asyncio.run(saver.aget(thread()))
    assert saver.get(thread()) is None


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("aiosqlite", AsyncSqliteSaver),
        ("async connection", AsyncPostgresSaver),
        ("async connection", lambda conn, timeout: GatedSaver(OfficialAsyncPostgres(conn), timeout=timeout)),
    ],
)
async def test_the_saver_stays_off_an_async_connection_while_its_lock_is_held(new_database, kind, make):
    async with AsyncExitStack() as stack:
        database = database_for(kind, new_database)
        database.official()
        saver = make(await connect(kind, database.address, stack), timeout=0.3)
        async with getattr(saver, "inner", saver).lock:
            with pytest.raises(StorageError, match="gave up"):
                await saver.aget(thread())
        assert await saver.aget(thread()) is None


def test_conn_cannot_be_replaced_in_silence():
    with SqliteSaver(":memory:") as saver, pytest.raises(UnsupportedError, match="new saver"):
        saver.conn = object()


def test_a_read_only_sqlite_connection(path):
    with SqliteSaver(path) as saver:
        said = talk(line(echo, checkpointer=saver), 1)
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True, check_same_thread=False)) as connection:
        saver = SqliteSaver(connection)
        saver.is_setup = True
        assert read(line(echo, checkpointer=saver)) == said


def test_each_class_is_told_from_the_others():
    classes = [SqliteSaver, AsyncSqliteSaver, PostgresSaver, AsyncPostgresSaver, InMemorySaver]
    assert [sum(issubclass(one, other) for other in classes) for one in classes] == [1] * 5
    assert MemorySaver is InMemorySaver


def test_subclasses_with_their_own_init_and_setup(path, url):
    class Titled(SqliteSaver):
        def __init__(self, conn):
            super().__init__(conn)
            self.conn, self.table = self.conn, "titles"

        def setup(self):
            if not self.is_setup:
                super().setup()
                self.conn.execute(f"CREATE TABLE {self.table} (title)")

    class Counting(PostgresSaver):
        def __init__(self, conn):
            super().__init__(conn, None, JsonPlusSerializer())
            self.supports_pipeline, self.puts = False, 0

        def put(self, *args):
            self.puts += 1
            return super().put(*args)

    with Titled.from_conn_string(path) as titled, Counting.from_conn_string(url) as counting:
        for saver in (titled, counting):
            app = line(echo, checkpointer=saver)
            assert talk(app, 1) == read(app)
        with titled.cursor(transaction=False) as cursor:
            assert cursor.execute("SELECT * FROM titles").fetchall() == []
        assert counting.puts == 3


async def test_overrides_of_the_memory_savers_sync_methods_run_under_ainvoke():
    called = set()

    def noting(name):
        def method(self, *args, **options):
            called.add(name)
            return getattr(InMemorySaver, name)(self, *args, **options)

        return method

    def put_writes(self, config, writes, task_id):
        noting("put_writes")(self, config, writes, task_id)

    names = {"put", "get_tuple", "list", "delete_thread", "get_delta_channel_history"}
    saver = type("Noting", (InMemorySaver,), {"put_writes": put_writes, **{n: noting(n) for n in names}})(mode="delta")
    app = saver.attach(line(echo))
    await turn(app)
    assert len(await turn(app)) == 4
    assert len([found async for found in saver.alist(None)]) == 6
    await saver.adelete_thread("t")
    assert called == {*names, "put_writes"}


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_storage_lists_and_clears_threads(mode, compact):
    saver = InMemorySaver(mode=mode, compact=compact)
    app, storage = saver.attach(line(echo)), saver.storage
    assert not storage
    for name in ("a", "b", "c", 7):
        talk(app, 2, name, words=long_text)
    assert list(storage) == ["a", "b", "c", "7"] and 7 in storage and storage.get("z") is None
    newest = saver.get_tuple(thread("a"))
    _, metadata, parent_id = storage["a"][""][newest.checkpoint["id"]]
    assert saver.serde.loads_typed(metadata) == newest.metadata
    assert parent_id == newest.parent_config["configurable"]["checkpoint_id"]
    assert len(storage.pop("a", None)[""]) == 6 and storage.pop("a", None) is None
    del storage[7]
    assert {key[0] for view in (saver.writes, saver.blobs) for key in view} == {"b", "c"}
    assert read(app, "a") == [] and talk(app, 1, "a") == read(app, "a")
    storage.clear()
    assert (list(saver.list(None)), len(saver.writes), len(saver.blobs)) == ([], 0, 0)


@pytest.mark.parametrize("order", [("storage", "writes", "blobs"), ("blobs", "writes", "storage")])
def test_a_thread_can_be_deleted_key_by_key(order):
    class ByHand(InMemorySaver):
        def delete_thread(self, thread_id):
            views = [getattr(self, name) for name in order]
            for view, keys in [(view, [key for key in view if key[0] == thread_id]) for view in views]:
                assert keys
                for key in keys:
                    del view[key]
                assert not any(key in view for key in keys)

    app = line(echo, checkpointer=ByHand())
    said = [talk(app, 2, name) for name in "ab"]
    app.checkpointer.delete_thread("a")
    assert [read(app, name) for name in "ab"] == [[], said[1]]


def test_an_edit_of_storage_that_would_have_no_effect_fails():
    saver = InMemorySaver()
    talk(line(echo, checkpointer=saver), 1)
    assert "re:0" in repr(saver.writes) and "re:0" in repr(saver.blobs)
    with pytest.raises(UnsupportedError):
        saver.storage["t"] = {}
    with pytest.raises(TypeError):
        del saver.storage["t"][""][saver.get(thread())["id"]]


@pytest.mark.parametrize("mode", ["full", "delta"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda app: cloudpickle.loads(cloudpickle.dumps(app))])
def test_a_copy_of_a_graph_in_memory_is_independent(duplicate, mode, compact):
    app = InMemorySaver(mode=mode, compact=compact).attach(line(echo))
    said = talk(Awaited(app), 2, words=long_text)
    other = duplicate(app)
    assert read(other) == said
    # LangGraph cannot run a copied graph, whatever its saver: the copy has sentinels of its own.
    other = app.copy({"checkpointer": other.checkpointer})
    assert contents(other.invoke(say("other"), thread())) == [*said, "other", "re:other"]
    assert read(app) == said
    app.checkpointer.delete_thread("t")
    assert read(other) == [*said, "other", "re:other"]


@pytest.mark.parametrize("wrapped", [False, True])
async def test_an_aiosqlite_connection_that_was_not_awaited(path, wrapped):
    connection = aiosqlite.connect(path)
    saver = GatedSaver(OfficialAsyncSqlite(connection)) if wrapped else AsyncSqliteSaver(connection)
    try:
        app = line(echo, checkpointer=saver)
        assert await asyncio.gather(turn(app), turn(app, config=thread("u"))) == [["hi", "re:hi"]] * 2
    finally:
        await connection.close()


def test_a_saver_built_before_its_pool_is_open(url):
    pool = ConnectionPool(url, min_size=1, open=False)
    app = line(echo, checkpointer=PostgresSaver(pool))
    with pool:
        assert talk(app, 1) == read(app)


@pytest.mark.parametrize("in_loop", [False, True])
def test_an_async_saver_built_before_its_pool_is_open(url, in_loop):
    pool = AsyncConnectionPool(url, min_size=1, open=False)
    early = None if in_loop else AsyncPostgresSaver(pool)

    async def serve():
        saver = early or AsyncPostgresSaver(pool)
        async with pool:
            await saver.setup()
            return await turn(line(echo, checkpointer=saver))

    assert asyncio.run(serve()) == ["hi", "re:hi"]


def test_errors_are_the_drivers_and_setup_makes_dropped_tables_again(disk):
    app = disk.open().attach(line(echo))
    talk(app, 1, words=long_text)
    for table in disk.dump():
        disk.sql(f"DROP TABLE {table}")
    expected = sqlite3.OperationalError if disk.kind == "sqlite" else psycopg.errors.UndefinedTable
    with pytest.raises(expected) as raised:
        read(app)
    again = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(again, expected) and isinstance(again, StorageError) and str(again) == str(raised.value)
    app.checkpointer.setup()
    assert talk(app, 2, words=long_text) == read(app)


OFFICIAL = {
    "sqlite3": OfficialSqlite,
    "aiosqlite": OfficialAsyncSqlite,
    "pool": OfficialPostgres,
    "connection": OfficialPostgres,
    "async pool": OfficialAsyncPostgres,
    "async connection": OfficialAsyncPostgres,
}


@pytest.mark.parametrize("wrap", [lambda inner: GatedSaver(inner, mode="delta"), CachedHistorySaver])
@pytest.mark.parametrize("kind", OFFICIAL)
async def test_a_wrapped_official_saver_gains_twins_and_operations_and_stays_usable(new_database, kind, wrap):
    async def run(saver, text, config):
        app = line(echo, state=delta_state(50), checkpointer=saver)
        if kind in ASYNC_KINDS:
            return await turn(app, text, config)
        return contents(await asyncio.to_thread(app.invoke, say(text), config))

    async with AsyncExitStack() as stack:
        conn = await connect(kind, database_for(kind, new_database).address, stack)
        if kind == "connection":
            conn.set_autocommit(True)
        elif kind == "async connection":
            await conn.set_autocommit(True)
        official = OFFICIAL[kind](conn)
        saver = wrap(official)
        await saver.athread_mode("t")
        await run(saver, "a", thread())
        head = await saver.aget_tuple(thread())
        late = [("messages", say("late")["messages"])]
        await saver.aput_writes(head.parent_config, late, "late")
        expected = ["a", "re:a", "b", "re:b"]
        assert await run(official, "b", thread()) == expected, "a write at a saved checkpoint's parent changes nothing"
        assert await saver.aprune(["t"]) == 5
        await saver.acopy_thread("t", "copy")
        await saver.aclose()
        assert await run(official, "c", thread("copy")) == [*expected, "c", "re:c"]


async def test_a_wrapped_official_saver_that_is_in_a_pipeline(url):
    with OfficialPostgres.from_conn_string(url, pipeline=True) as official:
        app = GatedSaver(official, mode="delta").attach(line(echo))
        assert talk(app, 2) == read(app) == read(app.copy({"checkpointer": official}))
    async with OfficialAsyncPostgres.from_conn_string(url, pipeline=True) as official:
        saver = GatedSaver(official, mode="delta")
        assert len(await turn(saver.attach(line(echo)))) == 6
        assert await saver.aprune(["t"]) == 8
        assert len(await turn(app.copy({"checkpointer": official}))) == 8


@pytest.mark.parametrize("kind", ASYNC_KINDS)
async def test_every_option_and_operation_on_an_async_connection(new_database, kind):
    database, make, options = database_for(kind, new_database), AsyncSqliteSaver, {"mode": "delta"}
    if kind != "aiosqlite":
        make, options["schema"] = AsyncPostgresSaver, database.sql("SELECT current_schema()")[0][0] + "_other"
        database.stack.callback(database.sql, f"DROP SCHEMA {options['schema']} CASCADE")
    async with AsyncExitStack() as stack:
        conn = await connect(kind, database.address, stack)
        saver = make(conn, compact=True, **options)
        app = saver.attach(line(echo))
        said = await turn(app, long_text(0))
        assert database.sql(f"SELECT 1 FROM {options.get('schema', 'main')}.delta_pieces")
        reader = make(conn, read_only=True, **options)
        assert contents((await reader.attach(app).aget_state(thread())).values) == said
        with pytest.raises(StorageError, match="read_only"):
            await reader.adelete_thread("t")
        await saver.acopy_thread("t", "copy")
        assert await saver.arepack("copy", False) == await saver.aconvert("copy", app) == 3
        assert [await saver.athread_mode(info.thread_id) async for info in saver.athreads()] == ["full", "delta"]
        assert await saver.aprune(["t"]) == 2
        await app.ainvoke(say("more"), {**thread(), "metadata": {"run_id": "r"}})
        await saver.adelete_for_runs(["r"])
        assert await saver.averify() == await saver.avacuum() == []
        assert await asyncio.to_thread(read, app) == said
        assert await saver.aexpire(timedelta(microseconds=1)) == ["copy", "t"]


@pytest.mark.parametrize("kind", ASYNC_KINDS)
async def test_a_sync_call_on_an_async_connection_never_hangs(new_database, kind):
    async with AsyncExitStack() as stack:
        conn = await connect(kind, database_for(kind, new_database).address, stack)
        saver = (AsyncSqliteSaver if kind == "aiosqlite" else AsyncPostgresSaver)(conn)
        app = line(echo, checkpointer=saver)
        said = await asyncio.to_thread(talk, app, 1)
        assert await asyncio.to_thread(read, app) == said
        head = (await saver.aget_tuple(thread())).config
        busy = asyncio.gather(*(turn(app, config=thread(number)) for number in range(4)))
        for call in (
            lambda: read(app),
            lambda: talk(app, 1, "u"),
            lambda: saver.put_writes(head, [("topic", 1)], "task"),
            lambda: list(saver.list(None)),
            lambda: saver.delete_thread("t"),
        ):
            await asyncio.sleep(0.002)
            if kind == "aiosqlite":
                call()
            else:
                with pytest.raises(psycopg.InterfaceError, match="ainvoke"):
                    call()
        assert await busy == [["hi", "re:hi"]] * 4


async def test_every_public_attribute_is_typed_and_documented(url):
    savers = [SqliteSaver(":memory:"), AsyncSqliteSaver(":memory:"), PostgresSaver(url), AsyncPostgresSaver(url)]
    for saver in [*savers, InMemorySaver(), GatedSaver(InMemorySaver()), CachedHistorySaver(InMemorySaver())]:
        kind = type(saver)
        annotated = {name for base in kind.__mro__ for name in vars(base).get("__annotations__", ())}
        for name in (name for name in dir(saver) if not name.startswith("_")):
            member = inspect.getattr_static(kind, name, None)
            member = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if not inspect.isfunction(member):
                assert name in annotated and f"    {name}: " in kind.__doc__, (kind, name)
                continue
            signature = inspect.signature(member)
            types = [parameter.annotation for parameter in list(signature.parameters.values())[1:]]
            assert member.__name__ == name and member.__doc__, (kind, name)
            assert inspect.Signature.empty not in (*types, signature.return_annotation), (kind, name)
            assert "delta_savers.engine" not in str(signature) and "Generator[tuple" not in str(signature), (kind, name)
        await saver.aclose()
