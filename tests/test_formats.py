"""Stored data keeps opening. The fixtures are never written again: they stand for the databases that users have."""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tests.support.graphs import echo, history, line, read, talk

FIXTURES = Path(__file__).parent / "fixtures"
CHANNELS = ("messages", "notes")


def unzipped(name):
    return gzip.decompress((FIXTURES / name).read_bytes())


def restore_postgres(database, name):
    database.open()
    for table, rows in json.loads(unzipped(name)).items():
        database.sql(f"INSERT INTO {table} SELECT * FROM jsonb_populate_recordset(NULL::{table}, ?)", json.dumps(rows))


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
    restore_postgres(database, "compact-1.postgres.json.gz")
    digest = "6cba46b50018e9c0c557f4431a7d259632e91c8605352cc164086b58f5e372a6"
    assert_opens(database, ["full", "delta", "pruned", "tail"], digest)


@pytest.fixture
def released(shared):
    """Fills `shared` with delta threads that release 0.1 wrote in the official format. Gives the states that it read.

    pruned      What the survivors need is in a hidden parent.
    command     Begun with a `Command`, whose update is in a hidden parent.
    shorthand   Messages given as tuples and strings, whose ids are derived on each read.
    bare tuple  `("user", "Hi")` with no list around it, which was stored as two messages.
    overlap     A second message came while the first was being answered. Only versions tell whose writes are whose.
    """
    if shared.kind == "sqlite":
        Path(shared.address).write_bytes(unzipped("official-0.1.db.gz"))
    else:
        restore_postgres(shared, "official-0.1.postgres.json.gz")
    return json.loads(unzipped("official-0.1.states.json.gz"))[shared.kind]


def states(saver, thread_ids):
    def outline(values):
        return {"messages": [[m.type, m.id, m.content] for m in values["messages"]], "notes": values["notes"]}

    app = saver.attach(line(echo), CHANNELS)
    return {t: {id_: outline(values) for id_, values in history(app, t).items()} for t in thread_ids}


def test_released_threads_read_as_they_did_and_go_on(shared, released):
    saver = shared.open()
    assert {info.thread_id: info.checkpoints for info in saver.threads()} == {t: len(s) for t, s in released.items()}
    assert states(saver, released) == states(saver, released) == released
    app = saver.attach(line(echo), CHANNELS)
    assert read(app, "bare tuple") == ["user", "Hi", "re:Hi"]
    for thread_id in released:
        talk(app, 1, thread_id)
    for thread_id, now in states(shared.open(cache=None), released).items():
        head, old_head = (next(iter(found.values()))["messages"] for found in (now, released[thread_id]))
        assert head[:-2] == old_head and [content for *_, content in head[-2:]] == ["0", "re:0"]
        assert released[thread_id].items() <= now.items()


@pytest.mark.parametrize("operation", ["repack", "convert", "prune"])
def test_released_threads_keep_their_states_when_they_are_rewritten(shared, released, operation):
    saver = shared.open()
    for thread_id in released:
        if operation == "prune":
            saver.prune([thread_id], keep_last=3)
        elif operation == "convert":
            saver.convert(thread_id, line(echo))
        else:
            saver.repack(thread_id)
    kept = {t: dict(list(found.items())[: 3 if operation == "prune" else None]) for t, found in released.items()}
    assert states(shared.open("full" if operation == "convert" else "delta"), released) == kept
    assert saver.verify() == []
