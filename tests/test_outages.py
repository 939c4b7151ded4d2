"""A Postgres that freezes, fails over or loses replies: calls go on if they can, and raise in time if not."""

import asyncio
import itertools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from delta_savers import PostgresSaver, SettingError, StorageError
from tests.conftest import EFFORT, LONG
from tests.support import servers
from tests.support.connections import CONNECTIONS
from tests.support.databases import Database, internals
from tests.support.graphs import Awaited, echo, history, line, long_text, read, talk, thread
from tests.support.relays import losing_commit_replies, relayed

KINDS = CONNECTIONS["postgres"]
POOLS = ("address", "pool", "async pool")


@pytest.fixture
def database(own_postgres):
    with servers.scratch_schema(own_postgres.url) as (address, _), closing(Database("postgres", address)) as database:
        yield database


@pytest.fixture
def connect(database):
    """Opens a saver on that kind of connection."""
    with ExitStack() as stack:
        yield lambda kind, address=database.address, **options: stack.enter_context(
            closing(Database("postgres", address, connection=kind))
        ).open(**options)


def logged(caplog):
    said = [record.getMessage() for record in caplog.records if record.name == "delta_savers"]
    return ["down" if "is not answering" in text else "up" if "answering again" in text else text for text in said]


def at_once(*calls):
    """What each call returned or raised."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.exception() or future.result() for future in [pool.submit(call) for call in calls]]


def test_a_standby_is_promoted_in_the_middle_of_runs(own_postgres, caplog):
    def node(state):
        if state["messages"][-1].content == long_text(2):
            paused.append(True)
            servers.wait_until(lambda: primary.process.poll() is not None, "the crash")
        return echo(state)

    with ExitStack() as stack:
        primary = stack.enter_context(servers.Postgres(standby_of=own_postgres))
        primary.sql("SELECT pg_promote()")
        standby, paused = stack.enter_context(servers.Postgres(standby_of=primary)), []
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.sql("SELECT pg_reload_conf()")
        servers.wait_until(lambda: primary.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"), "sync")
        url = f"postgresql://postgres@127.0.0.1:{primary.port},127.0.0.1:{standby.port}/postgres"
        addresses = {kind: url if kind == "address" else f"{url}?target_session_attrs=read-write" for kind in POOLS}
        pool, runs = stack.enter_context(ThreadPoolExecutor(6)), {}
        for kind, address in addresses.items():
            saver = stack.enter_context(closing(Database("postgres", address, kind == "pool", kind))).open()
            app = saver.attach(line(node))
            for name, caller in {f"{kind}, sync": app, f"{kind}, async": Awaited(app)}.items():
                runs[name] = pool.submit(talk, caller, 5, name, words=long_text)
        servers.wait_until(lambda: len(paused) == len(runs), "every run to reach its node")
        primary.process.send_signal(signal.SIGQUIT)
        servers.wait_until(lambda: len(logged(caplog)) >= len(POOLS), "each saver to notice")
        standby.sql("SELECT pg_promote()")
        reader = stack.enter_context(PostgresSaver(standby.url, mode="delta")).attach(line(echo))
        for name, run in runs.items():
            assert run.result() == read(reader, name) and len(history(reader, name)) == 15
        assert reader.checkpointer.verify() == []
    assert logged(caplog) == ["down"] * len(POOLS) + ["up"] * len(POOLS)


def test_an_outage_is_logged_once_and_the_first_call_after_it_works(own_postgres, connect, database, caplog):
    saver = connect("address", f"{database.address} password=hunter2", timeout=0.5)
    app = saver.attach(line(echo))
    at_once(*[lambda n=n: talk(app, 1, str(n)) for n in range(4)])
    own_postgres.stop()
    try:
        errors = at_once(*[lambda: read(app)] * 4, *[lambda: read(Awaited(app))] * 4) + at_once(saver.verify)
    finally:
        own_postgres.start()
    assert all(isinstance(error, StorageError) and "Connection refused" in str(error) for error in errors)
    assert talk(app, 1, "0", start=1) == read(app, "0")
    assert logged(caplog) == ["down", "up"] and len(caplog.records) == 2
    assert "hunter2" not in f"{caplog.text} {errors}"


@pytest.mark.parametrize("kind", POOLS)
def test_a_connection_that_has_become_read_only_or_was_ended_is_replaced(database, connect, kind):
    ((name,),) = database.sql("SELECT current_schema()")
    app = connect(kind, f"{database.address} application_name={name}").attach(line(echo))
    talk(app, 1)
    # The next write makes its own session read-only, as if the server had been demoted under it.
    database.sql(
        """CREATE SEQUENCE calls; CREATE FUNCTION demote() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('calls') IN (1, 4) THEN SET default_transaction_read_only = on; END IF; RETURN NULL; END $$;
        CREATE TRIGGER demote AFTER INSERT ON checkpoints FOR EACH ROW EXECUTE FUNCTION demote()"""
    )
    talk(app, 2, start=1, durability="sync")
    assert database.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = ?", name)
    assert talk(app, 1, start=3) == read(database.open().attach(line(echo)))


@pytest.mark.parametrize("kind", ["connection", "async connection"])
def test_a_single_connection_that_was_ended_gives_the_drivers_error(database, connect, kind):
    saver = connect(kind)
    database.sql("SELECT pg_terminate_backend(?::int)", saver.conn.info.backend_pid)
    for call in (lambda: read(saver.attach(line(echo))), lambda: saver.delete_thread("t"), saver.verify, saver.setup):
        with pytest.raises(StorageError) as raised:
            call()
        assert isinstance(raised.value, psycopg.OperationalError)


def test_a_frozen_server_gives_errors_and_then_works_again(own_postgres, database, connect):
    talk((writer := database.open()).attach(line(echo)), 1)
    head = writer.get_tuple(thread()).config
    uses = [
        lambda saver: saver.get_tuple(thread()),
        lambda saver: saver.put_writes(head, [("topic", 1)], "task"),
        lambda saver: saver.copy_thread("nothing", "copy"),
    ]
    savers = [(kind, connect(kind, timeout=1), use) for kind in KINDS for use in uses]
    for _, saver, _ in savers:
        saver.get_tuple(thread())
    # The first call has the connection, and the others queue behind it or wait for another.
    calls = [lambda s=s, use=use: use(s) for _, saver, use in savers for s in [saver, Awaited(saver)] * 2]
    with own_postgres.frozen(accepting=False):
        errors = at_once(*calls)
    assert [error for error in errors if not isinstance(error, StorageError)] == []
    assert all("timeout=" in str(error) or "closed" in str(error) or "lost" in str(error) for error in errors)
    for kind, saver, use in savers:
        if kind in POOLS:
            servers.wait_until(lambda saver=saver, use=use: use(saver) or True, "the saver to work again")
    assert writer.get_tuple(thread()).pending_writes == [("task", "topic", 1)]


def test_one_frozen_backend_costs_one_call(own_postgres, connect):
    app = connect("address", timeout=0.5).attach(line(echo))
    at_once(*[lambda n=n: talk(app, 1, str(n)) for n in range(4)])
    with own_postgres.frozen():
        with pytest.raises(StorageError, match=r"gave up after 0\.5 s.*no reply"):
            read(app)
        assert talk(app, 1) == read(app)


def test_a_server_that_is_slow_to_wake_is_tried_again(own_postgres, database, monkeypatch):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "2")
    attempts = itertools.count()
    with relayed(database, own_postgres.port, answers=lambda: next(attempts) > 0) as address:
        with PostgresSaver(address, mode="delta") as saver:
            assert talk(app := saver.attach(line(echo)), 1) == read(app)
        with pytest.raises(SettingError, match="connect_timeout"):
            PostgresSaver(make_conninfo(address, connect_timeout="soon"))


@pytest.mark.skipif(not LONG, reason="set LONG_TESTS=1")
@pytest.mark.parametrize("variable", [{}, {"PGCONNECT_TIMEOUT": "20"}])
def test_a_server_that_takes_seven_seconds_for_each_connection(own_postgres, database, monkeypatch, variable):
    for name, value in variable.items():
        monkeypatch.setenv(name, value)
    with relayed(database, own_postgres.port, answers=lambda: not time.sleep(7)) as url, PostgresSaver(url) as saver:
        assert saver.get_tuple(thread()) is None


@pytest.mark.parametrize("kind", POOLS)
def test_an_operation_whose_commit_reply_is_lost_gives_its_true_result(own_postgres, database, connect, kind):
    said = talk(app := database.open().attach(line(echo)), 3)
    with losing_commit_replies(database, own_postgres.port) as (address, lost):
        saver = connect(kind, address)
        saver.copy_thread("t", "copy")
        assert saver.prune(["copy"]) == 8 and len(lost) == 2
    assert read(app, "copy") == said and len(history(app, "copy")) == 1


def slow_deletes(database, seconds):
    database.sql(
        f"""CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_sleep({seconds}); RETURN NULL; END $$;"""
        + ";".join(
            f"CREATE TRIGGER slow AFTER DELETE ON {table} EXECUTE FUNCTION slow()"
            for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
        )
    )


def test_an_operation_may_take_longer_than_the_timeout(database, connect):
    talk((writer := database.open()).attach(line(echo)), 1)
    for kind in KINDS:
        writer.copy_thread("t", kind)
    savers = {kind: connect(kind, timeout=1) for kind in KINDS}
    slow_deletes(database, 0.45)
    assert at_once(*[lambda k=kind: savers[k].prune([k], strategy="delete") for kind in KINDS]) == [3] * len(KINDS)
    assert [info.thread_id for info in writer.threads()] == ["t"]


def test_a_long_operation_whose_commit_reply_is_lost(own_postgres, database, connect):
    talk(database.open().attach(line(echo)), 1)
    slow_deletes(database, 0.4)
    with losing_commit_replies(database, own_postgres.port) as (address, lost):
        assert connect("address", address, timeout=1).prune(["t"], strategy="delete") == 3 and lost == [0]


def test_the_callers_default_pools_and_connections_behind_pgbouncer(own_postgres, database):
    def work(kind):
        with closing(Database("postgres", bouncer.url, True, kind)) as pooled:
            app = (saver := pooled.open(schema=schema, cache=None)).attach(line(echo))
            said = talk(Awaited(app) if "async" in kind else app, 7, kind, words=long_text)
            saver.repack(kind, compact=False)
            return saver.prune([kind]), read(app, kind) == said

    ((schema,),) = database.sql("SELECT current_schema()")
    with servers.PgBouncer(own_postgres) as bouncer:
        assert at_once(*[lambda kind=kind: work(kind) for kind in KINDS[1:]]) == [(20, True)] * 4


async def test_a_pool_keeps_to_its_size_and_closes_old_connections(database, connect, monkeypatch):
    ((name,),) = database.sql("SELECT current_schema()")
    saver = connect("address", f"{database.address} application_name={name}", pool_size=3)

    def connections():
        return database.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = ?", name)[0][0]

    with psycopg.connect(database.address) as holder:
        holder.execute("LOCK checkpoints")
        reads = asyncio.gather(*(saver.aget_tuple(thread()) for _ in range(9)))
        await asyncio.to_thread(servers.wait_until, lambda: connections() >= 3, "three connections")
    assert await reads == [None] * 9 and connections() == 3
    monkeypatch.setattr("delta_savers.backends.postgres.pool._LIFETIME_SECONDS", 0)
    internals(saver).store._driver._pools().sweep()
    servers.wait_until(lambda: connections() == 0, "the connections to close")
    assert saver.get_tuple(thread()) is None


@pytest.mark.parametrize("kind", POOLS)
def test_connections_that_are_ended_at_any_moment_fail_no_write(database, connect, kind):
    ((name,),) = database.sql("SELECT current_schema()")
    saver, chance = connect(kind, f"{database.address} application_name={name}"), random.Random(0)
    app = saver.attach(line(echo))
    end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s"
    with ThreadPoolExecutor(1) as pool, psycopg.connect(database.address, autocommit=True) as killer:
        for turn in range(8 * EFFORT):
            talking = pool.submit(talk, app, 1, start=turn)
            time.sleep(chance.uniform(0, 0.02))
            killer.execute(end, [name])
            said = talking.result()
    assert said == read(database.open().attach(line(echo)))
