"""An empty database of any kind, with ways to open it and to reach behind the saver."""

import copy
import sqlite3
from contextlib import ExitStack, closing

import psycopg
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.checkpoint.postgres import PostgresSaver as OfficialPostgres
from langgraph.checkpoint.sqlite import SqliteSaver as OfficialSqlite

from delta_savers import InMemorySaver, PostgresSaver, SqliteSaver
from tests.support.connections import opened

STORES = ("memory", "sqlite", "postgres")
ON_DISK = ("sqlite", "postgres")


def internals(saver):
    """The saver's store, codec and caches, for the tests of those."""
    return saver._keeper.database


class Database:
    def __init__(self, kind, address, compact=False, connection="address"):
        self.kind, self.address, self.compact, self.connection = kind, address, compact, connection
        self.stack = ExitStack()
        self.writes_table = "writes" if kind == "sqlite" else "checkpoint_writes"
        self._memory = None

    def open(self, mode="delta", **options):
        """A new worker."""
        options = {"mode": mode, "compact": self.compact, **options}
        if self.kind == "memory":
            return self._share_memory(InMemorySaver(**options))
        saver = SqliteSaver if self.kind == "sqlite" else PostgresSaver
        return self.stack.enter_context(opened(self.connection, self.address, lambda conn: saver(conn, **options)))

    def _share_memory(self, saver):
        """Have several memory savers stand in for workers on one database."""
        store = internals(saver).store
        first = self._memory = self._memory or store
        store.threads, store.tx, store.lock, store.identity = first.threads, first.tx, first.lock, first.identity
        return saver

    def official(self, serde=None):
        if self.kind == "memory":
            return OfficialMemory(serde=serde)
        saver = self.stack.enter_context(
            (OfficialSqlite if self.kind == "sqlite" else OfficialPostgres).from_conn_string(self.address)
        )
        saver.serde = serde or saver.serde
        saver.setup()
        return saver

    def sql(self, statement, *parameters):
        if self.kind == "postgres":
            with psycopg.connect(self.address) as connection:
                cursor = connection.execute(statement.replace("?", "%s"), parameters or None)
                return cursor.fetchall() if cursor.description else []
        with closing(sqlite3.connect(self.address)) as connection, connection:
            return connection.execute(statement, parameters).fetchall()

    def partition(self):
        """Make the tables of an empty Postgres database, each hash-partitioned by `thread_id`."""
        PostgresSaver(self.address, compact=self.compact).close()
        for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes", *["delta_pieces"] * self.compact):
            parts = "; ".join(
                f"CREATE TABLE {table}_{n} PARTITION OF {table} FOR VALUES WITH (MODULUS 4, REMAINDER {n})"
                for n in range(4)
            )
            self.sql(
                f"ALTER TABLE {table} RENAME TO plain; "
                f"CREATE TABLE {table} (LIKE plain INCLUDING ALL) PARTITION BY HASH (thread_id); "
                f"DROP TABLE plain; {parts}"
            )

    def dump(self):
        """Every row of every table that holds threads."""
        if self.kind == "memory":
            return copy.deepcopy(self._memory.threads)
        names = "SELECT name FROM sqlite_master WHERE type = 'table'"
        if self.kind == "postgres":
            names = """SELECT relname FROM pg_class
                WHERE relnamespace = current_schema()::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition"""
        tables = [name for (name,) in self.sql(names) if name != "checkpoint_migrations"]
        return {name: rows for name in tables if (rows := sorted(self.sql(f"SELECT * FROM {name}"), key=repr))}

    def close(self):
        self.stack.close()
