"""Triggers that count the rows that a worker changes, and stop it at one of them, inside its transaction."""

import sqlite3
import threading
from contextlib import contextmanager

import psycopg

from tests.support.servers import wait_until
from tests.support.workers import PROCESSES

EVENTS = ("INSERT", "UPDATE", "DELETE")


class Changes:
    """The part that goes to the worker. SQLite runs triggers there, so they count in shared memory."""

    def __init__(self, stop_at):
        self.stop_at, self.count = stop_at, PROCESSES.RawValue("i", 0)

    def watch_sqlite(self):
        """Give the triggers' function to each connection that this process opens from now on."""
        connect = sqlite3.connect

        def watched(*args, **kwargs):
            connection = connect(*args, **kwargs)
            connection.create_function("row_changed", 0, self._row_changed)
            return connection

        sqlite3.connect = watched

    def _row_changed(self):
        self.count.value += 1
        if self.count.value == self.stop_at:
            threading.Event().wait()


class Tripwire:
    def __init__(self, changes, count, stopped):
        self.changes, self.count, self._stopped = changes, count, stopped

    def wait(self):
        wait_until(self._stopped, f"the worker to change row {self.changes.stop_at}")


def tripwire(database, stop_at):
    """With `stop_at=None` it only counts. The worker must have ended by the end of the block."""
    database.open(compact=True).close()  # so that every table exists
    return (_in_sqlite if database.kind == "sqlite" else _in_postgres)(database, Changes(stop_at))


@contextmanager
def _in_sqlite(database, changes):
    tables = database.sql("SELECT name FROM sqlite_master WHERE type = 'table'")
    triggers = {f"{table}_{event}": f"{event} ON {table}" for (table,) in tables for event in EVENTS}
    for name, when in triggers.items():
        database.sql(f"CREATE TRIGGER {name} AFTER {when} BEGIN SELECT row_changed(); END")
    yield Tripwire(changes, lambda: changes.count.value, lambda: changes.count.value == changes.stop_at)
    for name in triggers:
        database.sql(f"DROP TRIGGER {name}")


@contextmanager
def _in_postgres(database, changes):
    """The trigger waits for a lock that is held here."""
    with psycopg.connect(database.address, autocommit=True) as connection:
        pid = connection.info.backend_pid
        (schema,) = connection.execute("SELECT current_schema()").fetchone()
        connection.execute(
            f"""CREATE SEQUENCE changes;
            CREATE FUNCTION row_changed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF nextval('{schema}.changes') = {changes.stop_at or 0} THEN
                    PERFORM pg_advisory_xact_lock({pid});
                END IF;
                RETURN NULL;
            END $$;
            SELECT pg_advisory_lock({pid})"""
        )
        holding_rows = "SELECT relname FROM pg_class WHERE relkind = 'r' AND relnamespace = %s::regnamespace"
        for (table,) in connection.execute(holding_rows, [schema]):
            connection.execute(
                f"CREATE TRIGGER tripwire AFTER {' OR '.join(EVENTS)} ON {table} "
                "FOR EACH ROW EXECUTE FUNCTION row_changed()"
            )
        waiting = f"SELECT 1 FROM pg_stat_activity WHERE {pid} = ANY(pg_blocking_pids(pid))"
        yield Tripwire(
            changes,
            lambda: connection.execute("SELECT last_value FROM changes").fetchone()[0],
            lambda: connection.execute(waiting).fetchone(),
        )
        connection.execute(f"SELECT pg_advisory_unlock({pid})")
        # This waits for the server to finish what the dead worker sent, and is repeated if the two deadlock.
        wait_until(lambda: connection.execute("DROP FUNCTION row_changed CASCADE; DROP SEQUENCE changes"), "the drop")
