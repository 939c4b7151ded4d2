"""An empty database of any kind, with ways to open it and to reach behind the saver."""

import copy
import sqlite3
from contextlib import ExitStack, closing

import psycopg
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.checkpoint.postgres import PostgresSaver as OfficialPostgres
from langgraph.checkpoint.sqlite import SqliteSaver as OfficialSqlite

from delta_savers import InMemorySaver, PostgresSaver, SqliteSaver
from delta_savers.history.records import HistoryCache

STORES = ("memory", "sqlite", "postgres")
ON_DISK = ("sqlite", "postgres")


class Database:
    def __init__(self, kind, address, compact=False):
        self.kind, self.address, self.compact = kind, address, compact
        self.stack = ExitStack()
        self.writes_table = "writes" if kind == "sqlite" else "checkpoint_writes"
        self._memory = None

    def open(self, mode="delta", **options):
        """A new worker."""
        options = {"mode": mode, "compact": self.compact, **options}
        if self.kind == "memory":
            return self._share_memory(InMemorySaver(**options))
        return self.stack.enter_context(
            (SqliteSaver if self.kind == "sqlite" else PostgresSaver)(self.address, **options)
        )

    def _share_memory(self, saver):
        """Have several memory savers stand in for workers on one database."""
        self._memory = self._memory or saver.base._store
        saver.base._store = saver.base.database.store = self._memory
        for layer in (saver, saver.inner):
            if cache := getattr(layer, "history_cache", None):
                layer.history_cache = HistoryCache(cache.backend, self._memory.identity)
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

    def dump(self):
        """Every row of every table that holds threads."""
        if self.kind == "memory":
            return copy.deepcopy(self._memory.threads)
        names = "SELECT name FROM sqlite_master WHERE type = 'table'"
        if self.kind == "postgres":
            names = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        tables = [name for (name,) in self.sql(names) if name != "checkpoint_migrations"]
        return {name: rows for name in tables if (rows := sorted(self.sql(f"SELECT * FROM {name}"), key=repr))}

    def close(self):
        self.stack.close()
