"""Each of an operator's calls, on threads that hold transcripts."""

import io
from datetime import timedelta
from pathlib import Path

import pytest
from langchain_core.messages import RemoveMessage

from delta_savers import Retention
from tests.conftest import needs
from tests.support.databases import STORES, internals
from tests.support.graphs import contents, delta_state, echo, history, line, long_text, read, say, talk, thread
from tests.support.servers import wait_until
from tests.test_cli import run
from tests.test_formats import FIXTURES, restore_postgres, unzipped
from tests.test_transcripts import chat, edit, in_one_format, states

pytestmark = needs("langgraph", "1.3")


def forked(saver, thread_id="t"):
    """A subgraph's transcripts, and three in the root namespace, each a fork of the last."""
    app = chat(saver, chat(None))
    talk(app, 2, thread_id, words=long_text)
    edit(app, 2, "edited", thread_id)
    app.invoke(say("more"), thread(thread_id))
    edit(app, -1, "last", thread_id)
    return app


def stored(saver, thread_id="t"):
    """How many entries the thread has, headers aside, and how many transcripts."""

    def count(tx):
        extents = tx.transcripts.extents(thread_id)
        return sum(len(tx.transcripts.own(key, 1, extent.last)) for key, extent in extents.items()), len(extents)

    return internals(saver).query(count)


def test_prune_keeps_exactly_the_entries_that_survivors_reach(db):
    app = forked(saver := db.open("full"))
    before = states(app)
    saver.prune(["t"], keep_last=2)
    assert states(chat(db.open("full"))) == before[:2] and saver.verify() == []
    saver.prune(["t"])
    assert stored(saver) == (6, 3)
    app.invoke(say("on"), thread())
    assert read(chat(db.open("full"))) == [*before[0], "on", "re:on"]


@in_one_format
def test_a_window_behind_a_fixed_first_message_leaves_nothing_of_old_forks(db):
    def node(state):
        return {"messages": [*(RemoveMessage(m.id) for m in state["messages"][1:-1]), *echo(state)["messages"]]}

    app = chat(saver := db.open("full"), node)
    talk(app, 5, words="secret {}".format)
    saver.prune(["t"])
    assert read(app) == ["secret 0", "secret 4", "re:secret 4"]
    assert stored(saver) == (3, 2) and "secret 2" not in repr(db.dump())


def test_retention_removes_entries_too(shared):
    before = states(app := forked(saver := shared.open("full")))
    with shared.open("full", retention=Retention(keep_last=1, grace=timedelta(seconds=0.02))):
        wait_until(lambda: stored(saver) == (6, 3), "the prune", 20)
    assert states(app) == before[:1]


@in_one_format
def test_deleting_a_thread_in_any_way_leaves_nothing(db):
    for thread_id in ("deleted", "pruned", "expired"):
        talk(chat(saver := db.open("full")), 1, thread_id)
    saver.delete_thread("deleted")
    saver.prune(["pruned"], strategy="delete")
    saver.expire(timedelta(0))
    assert db.dump() == {}


def test_a_copy_needs_nothing_of_the_original(db):
    app = forked(saver := db.open("full"))
    before, size = states(app), stored(saver)
    saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    assert states(app, "copy") == before and stored(saver, "copy") == size
    assert contents(app.invoke(say("on"), thread("copy"))) == [*before[0], "on", "re:on"]


def test_repack_changes_the_format_of_entries_and_size_counts_them(disk):
    def entry_bytes():
        return disk.sql("SELECT sum(length(blob)) FROM delta_transcripts")[0][0]

    app = forked(saver := disk.open("full"))
    before, as_written, sizes = states(app), entry_bytes(), {}
    for compact in (False, True):
        saver.repack("t", compact)
        sizes[compact] = entry_bytes()
        assert states(chat(disk.open("full"))) == before and saver.verify() == []
    assert sizes[True] < 0.7 * sizes[False] and sizes[disk.compact] == as_written
    (size,) = saver.thread_sizes(["t"])
    assert size.channels["messages"] > 0.9 * sizes[True] and 0.8 < size.repacked / size.bytes < 1.2
    disk.sql("DELETE FROM delta_transcripts")
    assert size.bytes - saver.thread_sizes(["t"])[0].bytes >= sizes[True]


@pytest.mark.parametrize("target_kind", STORES)
def test_threads_move_to_any_store_directly_or_through_a_file(new_database, target_kind, compact, encrypted):
    source = new_database("sqlite" if compact else "postgres", not compact).open("full")
    app = forked(source)
    targets = [new_database(target_kind, compact).open("full", serde=encrypted) for _ in range(2)]
    source.export_threads(file := io.BytesIO())
    file.seek(0)
    targets[0].import_threads(file)
    source.migrate_threads(targets[1])
    for target in targets:
        assert states(chat(target)) == states(app) and stored(target) == stored(source) and target.verify() == []
    app.invoke(say("on"), thread())
    assert [source.migrate_threads(targets[1])[0].outcome for _ in range(2)] == ["replaced", "unchanged"]
    assert read(chat(targets[1])) == read(app)


def test_entries_that_an_official_delete_leaves_are_found_and_removed(shared):
    app = forked(saver := shared.open("full"))
    saver.copy_thread("t", "kept")
    saver.export_threads(file := io.BytesIO(), ["t"])
    app.invoke(say("later"), thread())
    shared.official().delete_thread("t")
    assert [problem[:2] for problem in saver.verify()] == [("t", "orphaned_entries")]
    file.seek(0)
    saver.import_threads(file)
    assert states(app) == states(app, "kept") and saver.verify() == []
    shared.official().delete_thread("t")
    assert [problem.kind for problem in saver.vacuum()] == ["orphaned_entries"]
    assert stored(saver) == (0, 0) and saver.verify() == []


def test_show_and_diff_give_messages(new_database):
    database = new_database("sqlite")
    app = forked(saver := database.open("full"))
    newest, previous = list(history(app))[:2]
    assert contents(saver.thread_state("t").values) == read(app)
    (change,) = saver.thread_diff("t", previous, newest)
    assert (change.change, change.before.content, change.after.content) == ("changed", "re:more", "last")
    assert "edited" in run("show", database.address, "t").stdout
    assert "re:more" in run("diff", database.address, "t", previous, newest).stdout


@pytest.mark.parametrize("operation", ["prune", "prune with the graph", "convert"])
def test_a_delta_channel_that_began_as_a_transcript_survives(db, operation):
    talk(chat(saver := db.open()), 2)
    app = line(echo, state=delta_state(50), checkpointer=saver)
    said = talk(app, 1, start=2)
    assert contents(saver.thread_state("t").values) == said
    if operation == "convert":
        saver.convert("t", chat(None))
    else:
        saver.prune_threads(["t"], graph=app if "graph" in operation else None)
    assert read(app.copy({"checkpointer": db.open()})) == said and saver.verify() == []
    assert stored(saver) == ((0, 0) if "graph" in operation else (4, 1))


@pytest.mark.parametrize("store", STORES)
def test_format_1_keeps_opening(new_database, store, encrypted):
    """The fixtures are never written again. Each thread had two turns, an edit and a third turn."""
    database, options = new_database(store), {"plain": {}, "compact": {}, "encrypted": {"serde": encrypted}}
    if store == "sqlite":
        Path(database.address).write_bytes(unzipped("transcripts-1.db.gz"))
    elif store == "postgres":
        manual = (FIXTURES.parent.parent / "docs" / "transcripts.md").read_text()
        database.sql(manual.partition("```sql")[2].partition("```")[0])
        restore_postgres(database, "transcripts-1.postgres.json.gz")
    else:
        database.open().import_threads(FIXTURES / "transcripts-1.export")
        del options["encrypted"]
    first, edited = ["0", "re:0", "1", "re:1"], ["0", "re:0", "edited", "re:1", "2", "re:2"]
    expected = [edited[:n] for n in (6, 5, 4, 4)] + [first[:n] for n in (4, 3, 2, 2, 1, 0)]
    for thread_id, given in options.items():
        app = chat(saver := database.open("full", **given))
        assert states(app, thread_id) == expected and saver.verify([thread_id]) == []
        assert contents(app.invoke(say("on"), thread(thread_id))) == [*edited, "on", "re:on"]
