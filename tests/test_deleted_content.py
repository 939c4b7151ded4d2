"""What is deleted stays deleted, and no copy of it is left: in rows, pieces, files, caches or memory."""

import asyncio
import gc
import sqlite3
import tracemalloc
import weakref
from contextlib import closing, suppress
from datetime import timedelta

import psycopg
import pytest
import zstandard
from langchain_core.messages import HumanMessage, RemoveMessage
from langchain_core.runnables import ensure_config
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.types import interrupt

from delta_savers import GatedSaver, InMemorySaver, SqliteSaver, ThreadConflictError
from tests.support.databases import STORES
from tests.support.graphs import echo, line, long_text, read, say, talk, thread
from tests.support.servers import wait_until

SECRET = "the code is 4929-1735-0286"
each_mode = pytest.mark.parametrize("mode", ["full", "delta"])


@pytest.fixture(params=STORES)
def store(request, new_database):
    return new_database(request.param)


AFTERWARDS = {
    "ends": lambda deleting: line(deleting),
    "goes on": lambda deleting: line(deleting, echo, echo),
    "interrupts": lambda deleting: line(
        lambda state: (deleting(state), last_is(state, "doomed") and interrupt("?"))[0]
    ),
    "calls a subgraph": lambda deleting: line(deleting, line(echo)),
    "is in a subgraph": lambda deleting: line(line(deleting, echo)),
}


def last_is(state, content):
    return state["messages"][-1].content == content or None


def run_under_a_delete(database, mode, durability, shape):
    saver, deleter = database.open(mode), database.open()

    def deleting(state):
        if last_is(state, "doomed"):
            if durability == "async":
                wait_until(lambda: "doomed" in repr(list(deleter.list(thread()))), "the run's first write")
            deleter.delete_thread("t")
        return {"notes": [long_text(0)], **echo(state)}

    app = saver.attach(shape(deleting))
    app.invoke(say("hello"), thread(), durability=durability)
    with pytest.raises(ThreadConflictError, match="deleted"):
        app.invoke(say("doomed"), thread(), durability=durability)
    assert not database.dump()
    app.invoke(say("again"), thread(), durability=durability)
    assert read(app)[:2] == ["again", "re:again"]
    deleter.delete_thread("t")


@each_mode
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_run_whose_thread_is_deleted_leaves_no_row(store, mode, durability):
    for shape in AFTERWARDS.values():
        run_under_a_delete(store, mode, durability, shape)


@pytest.mark.parametrize("kind", STORES)
def test_a_run_whose_thread_is_deleted_leaves_no_piece(new_database, kind):
    run_under_a_delete(new_database(kind, compact=True), "delta", "async", AFTERWARDS["goes on"])


@each_mode
def test_a_config_from_before_a_delete_cannot_bring_the_thread_back(store, mode):
    saver, other = store.open(mode), store.open(mode)
    talk(saver.attach(line(echo)), 1)
    head = saver.get_tuple(thread())
    saver.delete_thread("t")
    child = {**head.checkpoint, "id": empty_checkpoint()["id"]}
    # To another worker, a full checkpoint that brings all its values looks like an import, newest first.
    for worker, versions in [(saver, {}), (saver, child["channel_versions"]), (other, {})]:
        for config in (head.config, ensure_config(head.config)):
            with pytest.raises(ThreadConflictError, match="deleted"):
                worker.put(config, child, head.metadata, versions)
    assert not store.dump()


@each_mode
@pytest.mark.parametrize("operation", ["prune", "delete_for_runs", "convert"])
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_no_piece_keeps_a_message_that_no_checkpoint_has(new_database, kind, mode, operation):
    database = new_database(kind, compact=True)
    saver = database.open(mode, snapshot_frequency=1)
    app = saver.attach(line(lambda _: None))
    messages = [HumanMessage(f"{number} {long_text(number)[:100]}", id=str(number)) for number in range(20)]
    secret = HumanMessage(f"{SECRET} {long_text(30)}", id="secret")
    first, second = ({**thread(), "metadata": {"run_id": run_id}} for run_id in "12")
    app.invoke({"messages": [*messages[:10], secret, *messages[10:]]}, first)
    app.invoke({"messages": [RemoveMessage("secret")]}, second)
    app.invoke(say("later"), thread(), durability="exit")
    assert holds_secret(database)
    if operation == "prune":
        saver.prune(["t"])
    elif operation == "convert":
        saver.convert("t", app, head_only=True)
    else:
        saver.delete_for_runs(["1", "2"])
    assert not holds_secret(database)
    app.invoke(say("0"), thread())
    assert read(database.open().attach(app)) == [*(message.content for message in messages), "later", "0"]


def holds_secret(database):
    """Pieces are zstd frames. With zeros in place of the format's dictionary, their own text still comes out."""
    blank = zstandard.ZstdCompressionDict(bytes(2**16), dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    for (frame,) in database.sql("SELECT blob FROM delta_pieces"):
        unchecked = frame[:4] + bytes([frame[4] & ~0b100]) + frame[5:-4]
        if b"4929-1735-0286" in zstandard.ZstdDecompressor(dict_data=blank).decompress(unchecked):
            return True
    return False


REMOVALS = {
    "delete_thread": lambda saver: saver.delete_thread("t"),
    "prune": lambda saver: saver.prune(["t"]),
    "prune all": lambda saver: saver.prune(["t"], strategy="delete"),
    "expire": lambda saver: saver.expire(timedelta(0)),
    "delete_for_runs": lambda saver: saver.delete_for_runs(["first"]),
}


@pytest.mark.parametrize("given", [False, True], ids=["path", "connection"])
@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_deleted_text_is_in_none_of_sqlites_files(tmp_path, remove, given):
    def on_disk():
        return any(SECRET.encode() in file.read_bytes() for file in tmp_path.iterdir())

    with closing(sqlite3.connect(path := tmp_path / "a.db", check_same_thread=False)) as connection:
        connection.execute("PRAGMA secure_delete = OFF")
        with SqliteSaver(connection if given else path) as saver:
            app = saver.attach(line(lambda _: None))
            app.invoke({"topic": f"{SECRET} " * 400}, {**thread(), "metadata": {"run_id": "first"}})
            app.invoke({"topic": "nothing"}, thread(), durability="exit")
            assert on_disk()
            remove(saver)
            assert not on_disk()
        assert connection.execute("PRAGMA secure_delete").fetchall() == [(0,)]
        assert connection.execute("PRAGMA busy_timeout").fetchall() == [(5000,)]


def test_a_delete_does_not_wait_for_a_reader_of_the_file(new_database):
    database = new_database("sqlite")
    talk((saver := database.open()).attach(line(echo)), 1)
    with closing(sqlite3.connect(database.address)) as reader:
        reader.executescript("BEGIN; SELECT * FROM checkpoints")
        saver.delete_thread("t")
        assert saver.get_tuple(thread()) is None


@pytest.mark.parametrize("operation", ["adelete_thread", "aprune"])
async def test_a_cancelled_delete_purges_the_cache_if_it_deletes(shared, operation):
    saver = shared.open()
    talk(saver.attach(line(echo)), 2)
    assert saver.stats()["entries"] == 1
    with closing((sqlite3 if shared.kind == "sqlite" else psycopg).connect(shared.address)) as blocker:
        blocker.execute("BEGIN IMMEDIATE" if shared.kind == "sqlite" else "LOCK checkpoints IN EXCLUSIVE MODE")
        deleting = asyncio.create_task(getattr(saver, operation)("t" if operation == "adelete_thread" else ["t"]))
        await asyncio.sleep(0.05)
        deleting.cancel()
        await asyncio.sleep(0.01)
    with suppress(asyncio.CancelledError):
        await deleting
    # A copy waits its turn behind whatever is left of the cancelled call.
    await saver.acopy_thread("t", "copy")
    deleted = len([found async for found in saver.alist(thread())]) < 6
    await asyncio.to_thread(wait_until, lambda: saver.stats()["entries"] == (0 if deleted else 1), "the purge")


async def test_a_cancelled_delete_around_another_saver_purges_the_cache():
    deleted, release = asyncio.Event(), asyncio.Event()

    class SlowToAnswer(OfficialMemory):
        async def adelete_thread(self, thread_id):
            self.delete_thread(thread_id)
            deleted.set()
            await release.wait()

    saver = GatedSaver(SlowToAnswer(), mode="delta")
    assert talk(app := saver.attach(line(echo)), 2) == read(app) and saver.stats()["entries"] == 1
    deleting = asyncio.create_task(saver.adelete_thread("t"))
    await deleted.wait()
    deleting.cancel()
    release.set()
    with suppress(asyncio.CancelledError):
        await deleting
    await asyncio.to_thread(wait_until, lambda: saver.stats()["entries"] == 0, "the purge")


class Session:
    """Stands for something large or private that a caller puts in a config."""


def test_an_object_in_a_runs_config_is_let_go(new_database):
    savers = [new_database(kind).open(mode) for kind in STORES for mode in ("full", "delta")]
    held = weakref.WeakSet()
    for saver in [*savers, GatedSaver(OfficialMemory())]:
        app = saver.attach(line(line(echo)))
        for name in ("kept", "deleted"):
            held.add(session := Session())
            config = {**thread(name, session=session), "metadata": {"session": session}}
            app.invoke(say("hello"), config)
            app.update_state(config, say("edit"))
            app.get_state(ensure_config(config))
        saver.delete_thread("deleted")
    del session, config
    gc.collect()
    wait_until(lambda: not held, "the sessions to be freed")


@each_mode
def test_reading_with_one_metadata_dict_takes_no_more_memory_as_it_goes_on(mode):
    saver, shared_metadata = InMemorySaver(mode=mode, cache=None), {"user": "u"}
    config, configs = thread(checkpoint_ns=""), []
    for _ in range(3000):
        configs.append(config := saver.put(config, empty_checkpoint(), {}, {}))
    tracemalloc.start()
    try:
        held = []
        for half in (configs[:1500], configs[1500:]):
            for config in half:
                assert saver.get_tuple({**config, "metadata": shared_metadata, "recursion_limit": 25})
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        assert held[1] - held[0] < 30 * 1500
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("subclassed", [False, True])
def test_a_number_is_encrypted_like_text(disk, encrypted, subclassed):
    serde = type("Custom", (type(encrypted),), {})(encrypted.cipher) if subclassed else encrypted
    app = disk.open("full", serde=serde).attach(line(lambda _: None))
    values = [4929173502861234, -4929173502861234, 4929173502.861234, "4929173502861234", 0, True, False, None]
    for value in values:
        app.invoke({"topic": value}, thread())
    assert "4929173502" not in repr(disk.dump())
    readers = [disk.open("full", serde=serde), *([] if disk.compact else [disk.official(serde)])]
    for reader in readers:
        ends = [s for s in app.copy({"checkpointer": reader}).get_state_history(thread()) if not s.next]
        assert [repr(state.values["topic"]) for state in ends[::-1]] == list(map(repr, values))
