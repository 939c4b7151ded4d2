"""A Postgres connection that the caller owns, in the states that it can be in."""

import uuid

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.pq import TransactionStatus

from delta_savers import AsyncPostgresSaver, PostgresSaver, StorageError
from tests.conftest import needs
from tests.support.graphs import echo, line, long_text, read, say, talk, thread


@pytest.fixture
def connection(postgres):
    with psycopg.connect(postgres.address, autocommit=True) as connection:
        yield connection


@pytest.fixture
def app(postgres, connection):
    return PostgresSaver(connection, mode="delta", compact=postgres.compact).attach(line(echo))


def stored(database):
    return read(database.open().attach(line(echo)))


def prepared(connection):
    ours = "SELECT count(*) FROM pg_prepared_statements"
    return connection.execute(ours, prepare=False).fetchone()[0]


@pytest.mark.parametrize("drop", [pytest.param("DEALLOCATE ALL", marks=needs("psycopg", "3.3.5")), "BEGIN; ROLLBACK"])
def test_statements_that_were_dropped_are_prepared_again(postgres, connection, app, drop):
    talk(app, 2, words=long_text)
    assert prepared(connection) > 0
    connection.execute(drop, prepare=False)
    assert prepared(connection) == 0
    assert talk(app, 2, start=2, words=long_text) == stored(postgres)
    assert prepared(connection) > 0


def test_a_connection_that_does_not_prepare_gets_no_statements(postgres, connection, app):
    connection.prepare_threshold = None
    assert talk(app, 2) == stored(postgres) and prepared(connection) == 0


def test_writes_belong_to_the_callers_open_transaction(postgres, connection, app):
    said = talk(app, 1)
    with connection.transaction(force_rollback=True):
        assert talk(app, 2, start=1) == read(app) and stored(postgres) == said
    assert read(app) == said
    with connection.transaction():
        said = talk(app, 2, start=1)
    assert stored(postgres) == said


def test_inside_the_callers_own_pipeline(postgres, connection, app):
    talk(app, 1, words=long_text)
    with connection.pipeline() as pipe:
        app = PostgresSaver(connection, pipe, mode="delta", compact=postgres.compact).attach(app)
        assert talk(app, 3, start=1, words=long_text) == read(app) == stored(postgres)


def test_a_refused_write_leaves_the_connection_usable(postgres, connection, app):
    talk(app, 1)
    postgres.sql("ALTER TABLE checkpoints ADD CONSTRAINT closed CHECK (thread_id <> 'refused')")
    with pytest.raises(StorageError, match="closed"):
        talk(app, 1, "refused", durability="sync")
    assert connection.info.transaction_status == TransactionStatus.IDLE
    assert talk(app, 1, start=1) == stored(postgres)


def test_a_write_that_fails_at_commit_is_not_acknowledged(postgres, app):
    postgres.sql("ALTER TABLE checkpoints ADD UNIQUE (thread_id) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(StorageError, match="duplicate key"):
        talk(app, 1)
    assert postgres.sql("SELECT count(*) FROM checkpoints") == [(1,)]


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1", "SQL_ASCII"])
def test_text_arrives_whole_in_the_connections_encoding(postgres, encoding):
    name = "café 100% $1 %s ? {x}"
    with PostgresSaver(make_conninfo(postgres.address, client_encoding=encoding), mode="delta") as saver:
        said = talk(saver.attach(line(echo)), 2, name)
    assert postgres.sql("SELECT DISTINCT thread_id FROM checkpoint_writes") == [(name,)]
    assert read(postgres.open().attach(line(echo)), name) == said


def test_a_database_with_no_encoding(postgres_url, compact):
    name, database = "café 線", f"ascii_{uuid.uuid4().hex}"
    with psycopg.connect(postgres_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {database} ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
        try:
            address = make_conninfo(postgres_url, dbname=database)
            with PostgresSaver(address, mode="delta", compact=compact, cache=None) as saver:
                said = talk(app := saver.attach(line(echo)), 12, name, words=long_text)
                saver.copy_thread(name, "copy")
                assert read(app, name) == read(app, "copy") == said and saver.thread_mode(name) == "delta"
                assert {found.thread_id for found in saver.threads()} == {name, "copy"}
                assert list(saver.list(None, filter={"source": name})) == []
        finally:
            server.execute(f"DROP DATABASE {database} WITH (FORCE)")


async def test_tables_that_are_rolled_back_with_the_first_call_are_made_again(new_database):
    async with await psycopg.AsyncConnection.connect(new_database("postgres").address, autocommit=True) as connection:
        app = AsyncPostgresSaver(connection, mode="delta").attach(line(echo))
        async with connection.transaction(force_rollback=True):
            await app.ainvoke(say("undone"), thread())
        await app.ainvoke(say("kept"), thread())
        messages = (await app.aget_state(thread())).values["messages"]
    assert len(messages) == 2 and messages[0].content == "kept"
