"""Stored data keeps opening. The fixtures are never written again: they stand for the databases that users have."""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

import pytest
from langgraph.types import Command

from delta_savers import with_delta
from tests.support.graphs import ask, contents, echo, history, line, read, say, talk, thread
from tests.support.wrappers import plain_walk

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


def misread(database, saver, thread_id):
    """For a plain walk, and for the official saver if it can read the format: the checkpoints that it gets wrong."""
    app = saver.attach(line(echo), CHANNELS)
    right = history(app, thread_id)
    readers = [plain_walk(saver)] if database.compact else [plain_walk(saver), database.official()]
    return [
        [id_ for id_ in right if other.get_state(thread(thread_id, checkpoint_id=id_)).values != right[id_]]
        for other in (app.copy({"checkpointer": reader}) for reader in readers)
    ]


def assert_is_reported_and_mended(database, thread_id, compact):
    saver = database.open(cache=None)
    before = states(saver, [thread_id])
    wrong, wrong_to_official = misread(database, saver, thread_id)
    assert wrong and wrong == wrong_to_official
    reported = [(thread_id, "stray_writes", min(wrong))]
    for dry_run in (True, False):
        assert [(problem.thread_id, problem.kind, problem.checkpoint_id) for problem in saver.verify()] == reported
        assert saver.repack(thread_id, compact, dry_run=dry_run) == len(before[thread_id])
    database.compact = compact
    assert saver.verify() == [] and not any(misread(database, saver, thread_id))
    assert states(database.open(), [thread_id]) == before


def test_a_released_thread_that_a_plain_walk_gets_wrong_is_reported_and_mended(shared, released, compact):
    saver = shared.open(cache=None)
    assert [thread_id for thread_id in released if any(misread(shared, saver, thread_id))] == ["overlap"]
    assert_is_reported_and_mended(shared, "overlap", compact)


def test_an_official_savers_thread_that_it_gets_wrong_is_reported_and_mended(shared, compact):
    app = with_delta(line(ask), CHANNELS, 50).copy({"checkpointer": shared.official()})
    app.invoke(say("ask"), thread())
    asked = app.get_state(thread()).config
    app.invoke(say("u2"), thread())
    head = app.get_state(thread()).config
    app.invoke(Command(resume="late"), asked)
    assert read(app, head) == ["ask", "late", "u2", "re:u2"]
    assert_is_reported_and_mended(shared, "t", compact)
    assert read(shared.open().attach(app), head) == ["ask", "u2", "re:u2"]


TWINNED = {
    # An interrupt was resumed after the thread had moved on, so a saved child was moved to a twin.
    "late": [["ask", "late"], ["ask", "u2", "re:u2"], ["ask", "u2"], ["ask"], ["ask"], []],
    # Two exit runs began at one checkpoint, so each hangs on a twin.
    "exit": [["0", "re:0", "outer", "re:outer"], ["0", "re:0", "inner", "re:inner"], ["0", "re:0"], ["0"], []],
}


def test_threads_with_twins_read_as_they_did_and_go_on(disk):
    name = f"twins-{'compact' if disk.compact else 'official'}"
    if disk.kind == "sqlite":
        Path(disk.address).write_bytes(unzipped(f"{name}.db.gz"))
    else:
        restore_postgres(disk, f"{name}.postgres.json.gz")
    saver = disk.open()
    app = saver.attach(line(echo))
    assert saver.verify() == [] and disk.sql("SELECT count(*) FROM checkpoints") == [(11 + 3,)]
    assert {info.thread_id: info.checkpoints for info in saver.threads()} == {t: len(s) for t, s in TWINNED.items()}
    for thread_id, expected in TWINNED.items():
        # The fixtures pad some messages, so that the compact format stores them as pieces.
        found = [[text.rstrip(".") for text in contents(values)] for values in history(app, thread_id).values()]
        assert found == expected and not any(misread(disk, saver, thread_id))
        assert read(app, thread_id) + talk(app, 1, thread_id) == read(disk.open().attach(app), thread_id)
