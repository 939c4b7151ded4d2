"""Stored data keeps opening. The fixtures are never written again: they stand for the databases that users have."""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

from tests.support.graphs import echo, history, line, read, talk

FIXTURES = Path(__file__).parent / "fixtures"


def assert_opens(database, thread_ids, digest):
    saver = database.open()
    app = saver.attach(line(echo))
    states = [[(m.id, m.content) for m in v["messages"]] for t in thread_ids for v in history(app, t).values()]
    assert hashlib.sha256(ascii(states).encode()).hexdigest() == digest
    assert saver.verify() == []
    for thread_id in thread_ids:
        before = read(app, thread_id)
        added = talk(app, 1, thread_id)
        assert read(database.open().attach(app), thread_id) == before + added


def test_format_1_on_sqlite(new_database):
    database = new_database("sqlite", compact=True)
    shutil.copy(FIXTURES / "compact-1.db", database.address)
    digest = "90b6932cd87f5e0b191eb1265c27eb4b407c8b186a3dcb1e799c6b4fa25eacfe"
    assert_opens(database, ["full", "delta", "pruned"], digest)


def test_format_1_on_postgres(new_database):
    database = new_database("postgres", compact=True)
    database.open()
    for table, rows in json.loads(gzip.decompress((FIXTURES / "compact-1.postgres.json.gz").read_bytes())).items():
        database.sql(f"INSERT INTO {table} SELECT * FROM jsonb_populate_recordset(NULL::{table}, ?)", json.dumps(rows))
    digest = "6cba46b50018e9c0c557f4431a7d259632e91c8605352cc164086b58f5e372a6"
    assert_opens(database, ["full", "delta", "pruned", "tail"], digest)
