"""Convert, prune, expire, copy, delete and list."""

import threading
import tracemalloc
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Command, interrupt

from delta_savers import GatedSaver, SettingError, ThreadConflictError, UnsupportedError
from delta_savers.model.marker import MARKER
from tests.conftest import needs
from tests.support.graphs import Awaited, State, ask, contents, echo, history, line, long_text, read, say, talk, thread

CHANNELS = ("messages", "notes")
each_mode = pytest.mark.parametrize("mode", ["full", "delta"])


class Busy:
    """A thread with two channels out of step, a fork, exit-durability turns and an interrupt in a subgraph."""

    def __init__(self, db, mode="delta", **options):
        self.db, self.mode, self.calls = db, mode, Counter()
        builder = StateGraph(State).add_node("sub", line(ask)).add_node("tool", self.tool)
        self.graph = builder.add_edge(START, "sub").add_edge(START, "tool").compile()
        self.saver = db.open(mode, snapshot_frequency=7, **options)
        self.app = self.saver.attach(self.graph, CHANNELS)
        talk(self.app, 5, words=long_text)
        self.app.invoke(say("fork"), list(self.app.get_state_history(thread()))[3].config)
        talk(self.app, 2, durability="exit")
        self.app.invoke(say("ask"), thread())
        self.before = self.everything(self.fresh())

    def tool(self, state):
        self.calls[last := state["messages"][-1].content] += 1
        return {"notes": ["used"]} if not state["notes"] or last == "ask" else None

    def fresh(self, mode=None):
        return self.db.open(mode or self.mode).attach(self.graph, CHANNELS)

    def everything(self, app, name="t"):
        at = [found.config["configurable"] for found in app.checkpointer.list(thread(name))]
        snapshots = {(a["checkpoint_ns"], a["checkpoint_id"]): app.get_state({"configurable": a}) for a in at}
        return {key: (s.values, s.next, s.interrupts) for key, s in snapshots.items()}

    def assert_resumes(self, app, name="t"):
        said = read(app, name)
        assert contents(app.invoke(Command(resume="yes"), thread(name))) == [*said, "yes"] == read(app, name)
        assert self.calls["ask"] == 1, "the finished tool ran again"


@each_mode
def test_convert_keeps_every_checkpoint(db, via, mode):
    busy = Busy(db)
    saver = via(db.open(mode))
    assert saver.convert("t", busy.graph, dry_run=True) == saver.convert("t", busy.graph) == len(busy.before)
    assert (saver.convert("t", busy.app), saver.thread_mode("t"), saver.verify()) == (0, "full", [])
    assert not any(MARKER in found.metadata for found in saver.list(None))
    full = busy.fresh("full")
    assert busy.everything(full) == busy.everything(busy.app) == busy.before
    if db.kind != "memory" and not db.compact:
        full = busy.graph.copy({"checkpointer": db.official()})
        assert busy.everything(full) == busy.before
    busy.assert_resumes(full)


def test_convert_can_keep_only_the_head(db):
    busy = Busy(db)
    assert busy.saver.convert("t", busy.graph, head_only=True) == 2
    after = busy.everything(full := busy.fresh("full"))
    assert len(after) == 2 and after.items() <= busy.before.items()
    busy.assert_resumes(full)


def test_convert_refuses_a_graph_that_lacks_a_channel_or_is_not_deterministic(db):
    saver = db.open()
    talk(saver.attach(line(lambda _: {"notes": ["note"]}, echo), CHANNELS), 3)
    random = DeltaChannel(lambda state, writes: [*state, *(uuid.uuid4().hex for _ in writes)])
    before = db.dump()
    for fields, found in [
        ({}, "no reducer for channel 'notes'"),
        ({"notes": Annotated[list, random]}, "different results"),
    ]:
        state = TypedDict("Other", {"messages": Annotated[list, add_messages], **fields})
        with pytest.raises(SettingError, match=found):
            saver.convert("t", line(echo, state=state))
        assert db.dump() == before


def test_convert_does_not_guess_the_reducer_of_a_graph_that_a_tool_calls(db):
    saver = db.open()
    newest_first = DeltaChannel(lambda state, writes: [note for write in writes[::-1] for note in write] + state)
    nodes = lambda _: {"notes": ["second"]}, lambda _: {"notes": [interrupt("well?")]}
    registry = {"hidden": line(*nodes, state=TypedDict("Hidden", {"notes": Annotated[list, newest_first]}))}
    graph = line(lambda _: {"topic": registry["hidden"].invoke({"notes": ["first"]})["notes"]})
    app = saver.attach(graph, CHANNELS)
    app.invoke({"notes": ["root"]}, thread())
    with pytest.raises(SettingError, match=r"'notes' in subgraph 'n0'.*subgraphs="):
        saver.convert("t", graph)
    saver.convert("t", graph, subgraphs={"n0": registry["hidden"]})
    assert app.invoke(Command(resume="third"), thread())["topic"] == ["third", "second", "first"]


@each_mode
@pytest.mark.parametrize("keep_last", [1, 4, 9])
def test_what_survives_a_prune_reads_as_before(db, mode, keep_last, via, redis_cache):
    busy = Busy(db, mode, cache=redis_cache)
    saver = via(db.open(mode, cache=redis_cache))
    deleted = saver.prune(["t"], keep_last=keep_last, dry_run=True)
    assert saver.prune(["t"], keep_last=keep_last) == deleted
    assert saver.prune(["t"], keep_last=keep_last) == 0
    after = busy.everything(busy.fresh())
    assert after == busy.everything(busy.app) and after.items() <= busy.before.items()
    assert sum(not ns for ns, _ in after) == keep_last
    assert len(after) == len(busy.before) - deleted == next(iter(saver.threads())).checkpoints
    assert saver.verify() == []
    if db.kind != "memory" and not db.compact:
        assert read(busy.app.copy({"checkpointer": db.official()})) == read(busy.app)
    busy.assert_resumes(busy.app)
    head = busy.app.get_state(thread()).values
    saver.prune(["t"])
    busy.app.update_state(thread(), None, as_node="__copy__")
    assert busy.fresh().get_state(thread()).values == head


def test_prune_frees_the_snapshots_behind_a_channel_that_is_rarely_written(db):
    saver = db.open(snapshot_frequency=4)
    app = saver.attach(line(echo), CHANNELS)
    app.invoke({**say("first"), "notes": ["once"]}, thread())
    talk(app, 30, words=long_text)
    saver.prune(["t"])
    assert next(saver.threads(sizes=True)).bytes < 1.5 * 60 * len(long_text(0))
    assert db.open().attach(line(echo), CHANNELS).get_state(thread()).values["notes"] == ["once"]


def test_prune_refuses_bad_arguments_before_any_change(db):
    talk((saver := db.open()).attach(line(echo)), 2)
    before = db.dump()
    for options in [{"strategy": "newest"}, {"keep_last": 0}, {"strategy": "delete", "keep_last": 1}]:
        with pytest.raises(SettingError, match=r"strategy|keep_last"):
            saver.prune(["t"], **options)
    with pytest.raises(TypeError, match="list of thread_ids"):
        saver.prune("t")
    assert db.dump() == before


@each_mode
def test_a_copy_is_whole_and_stands_alone(db, mode, via):
    busy = Busy(db, mode)
    via(busy.saver).copy_thread("t", "copy")
    for target in ("copy", "t"):
        with pytest.raises(ThreadConflictError, match="already exists"):
            busy.saver.copy_thread("t", target)
    busy.saver.delete_thread("t")
    assert busy.everything(busy.fresh(), "copy") == busy.before
    busy.assert_resumes(busy.app, "copy")


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_deleting_a_run_is_refused_if_a_survivor_needs_it(db, durability, via):
    saver = db.open()
    app = saver.attach(line(echo))
    for run in "abc":
        app.invoke(
            say(f"said in {run} {long_text(0)}"), {**thread(), "metadata": {"run_id": run}}, durability=durability
        )
    said, before = read(app), db.dump()
    with pytest.raises(ThreadConflictError, match="built on"):
        via(saver).delete_for_runs(["b"])
    assert db.dump() == before
    via(saver).delete_for_runs(["b", "c"])
    assert read(app) == said[:2] and saver.verify() == []
    assert "said in b" not in repr(list(saver.list(None)))


def test_any_run_of_a_full_thread_can_be_deleted(db):
    saver = db.open("full")
    app = saver.attach(line(echo))
    for run in "abc":
        app.invoke({**say(run), "notes": [run] if run == "a" else []}, {**thread(), "metadata": {"run_id": run}})
    before = history(app)
    saver.delete_for_runs(["a", "b"])
    assert list(history(db.open("full").attach(line(echo))).items()) == list(before.items())[:3]


def test_expire_deletes_only_idle_threads(db, via):
    saver = db.open()
    for name, days in [("old", 40), ("revived", 40), ("revived", 0), ("recent", 20)]:
        saver.put(thread(name), {**empty_checkpoint(), "ts": (datetime.now(UTC) - timedelta(days)).isoformat()}, {}, {})
    assert saver.expire(timedelta(30), dry_run=True) == via(saver).expire(older_than=timedelta(30)) == ["old"]
    assert [info.thread_id for info in saver.threads()] == ["recent", "revived"]
    with pytest.raises(SettingError, match="timedelta"):
        saver.expire(30)


def test_threads_are_paged(db, via):
    saver, names = db.open("full"), [f"{number:03}" for number in range(300)]
    for name in names:
        saver.put(thread(name), empty_checkpoint(), {}, {})
    assert [info.thread_id for info in via(saver).threads()] == names
    assert [info.thread_id for info in via(saver).threads(after="010", limit=2)] == ["011", "012"]
    assert [found.config["configurable"]["thread_id"] for found in via(saver).list(None)] == names[::-1]
    info = next(saver.threads(sizes=True))
    assert (info.mode, info.checkpoints) == ("full", 1) and info.bytes > 0
    assert timedelta(0) < datetime.now(UTC) - info.last_activity < timedelta(minutes=10)


def test_list_pages_through_a_long_thread(db):
    saver, config, ids = db.open(), thread(checkpoint_ns=""), []
    for step in range(300):
        config = saver.put(config, empty_checkpoint(), {"odd": step % 2}, {})
        ids.insert(0, config["configurable"]["checkpoint_id"])

    def listed(**options):
        return [found.checkpoint["id"] for found in saver.list(thread(checkpoint_ns=""), **options)]

    assert (listed(), listed(limit=270), listed(limit=0)) == (ids, ids[:270], [])
    assert listed(filter={"odd": 1}, before=thread(checkpoint_id=ids[10]), limit=40) == ids[12:92:2]


@pytest.mark.parametrize("operation", ["prune", "convert", "repack", "copy", "vacuum"])
def test_a_live_run_is_not_disturbed(db, operation):
    saver, done = db.open(), threading.Event()
    app = db.open(snapshot_frequency=5).attach(line(echo))
    work = {
        "prune": lambda n: saver.prune(["t"]),
        "convert": lambda n: saver.convert("t", app),
        "repack": lambda n: saver.repack("t", bool(n % 2)),
        "copy": lambda n: saver.copy_thread("t", str(n)),
        "vacuum": lambda n: saver.vacuum(),
    }[operation]

    def operate():
        for number in range(10**6):
            work(number)
            if done.wait(0.01):
                return

    with ThreadPoolExecutor() as pool:
        operating = pool.submit(operate)
        try:
            said = talk(app, 15, words=long_text)
        finally:
            done.set()
        operating.result()
    assert read(app) == read(db.open().attach(line(echo))) == said
    assert saver.verify() == []


def test_memory_follows_the_state_and_not_the_history(new_database):
    sqlite = new_database("sqlite")
    app = sqlite.open().attach(line(echo))
    app.invoke(say("x" * 250_000), thread())
    talk(app, 60)
    saver = sqlite.open()
    tracemalloc.start()
    try:
        saver.convert("t", app)
        history_bytes = next(saver.threads(sizes=True)).bytes
        saver.verify()
        saver.copy_thread("t", "copy")
        saver.repack("t")
        saver.prune(["copy"])
        assert tracemalloc.get_traced_memory()[1] < history_bytes / 5
    finally:
        tracemalloc.stop()


@needs("langgraph-checkpoint-postgres", "3.2")
def test_another_savers_own_method_is_used_only_where_it_is_safe(new_database):
    official = new_database("postgres").official()
    official.__class__ = type("PostgresSaver", (type(official),), {})
    talk(GatedSaver(official).attach(line(echo)), 3, "full")
    saver = GatedSaver(official, mode="delta")
    app = saver.attach(line(echo))
    said = talk(app, 3, "delta")
    with pytest.raises(UnsupportedError, match=r"Thread delta: PostgresSaver\.prune"):
        saver.prune(["full", "delta"])
    saver.prune(["full"])
    assert (len(history(app, "full")), len(history(app, "delta")), read(app, "full")) == (1, 9, said)
    memory = GatedSaver(OfficialMemory())
    for name, args in [
        ("prune", [["t"]]),
        ("copy_thread", "ab"),
        ("delete_for_runs", [["r"]]),
        ("convert", ["t", app]),
        ("verify", []),
    ]:
        with pytest.raises(UnsupportedError, match=f"InMemorySaver has no {name}"):
            getattr(memory, name)(*args)


def test_a_refusal_among_many_threads_leaves_only_that_one_unchanged(db):
    saver, graph = db.open(), line(echo, state=TypedDict("Chat", {"messages": Annotated[list, add_messages]}))
    app = saver.attach(graph)
    said = [talk(app, 2, name) for name in "ac"]
    talk(other := saver.attach(line(lambda _: {"notes": ["note"]}), CHANNELS), 1, "b")
    before = history(other, "b")
    results = Awaited(saver).convert_threads(["a", "b", "nobody", "c", "a"], graph)
    assert [(r.thread_id, r.checkpoints, bool(r.error)) for r in results] == [
        ("a", 6, False),
        ("b", 0, True),
        ("nobody", 0, False),
        ("c", 6, False),
    ]
    assert [saver.thread_mode(name) for name in "abc"] == ["full", "delta", "full"] and history(other, "b") == before
    assert [read(app, name) for name in "ac"] == said and saver.verify() == []
    saver.prune_threads(["a", "b", "c"], 0)
    assert db.dump() == {} and saver.stats()["entries"] == 0


@pytest.mark.parametrize("pruned_before", [False, True])
def test_a_prune_with_the_graph_erases_a_message_that_was_removed(db, pruned_before):
    saver = db.open(snapshot_frequency=100)
    app = saver.attach(graph := line(lambda _: {"notes": ["note"]}), CHANNELS)
    app.invoke({"messages": [HumanMessage("secret", id="s"), HumanMessage("kept")]}, thread())
    app.invoke({"messages": [RemoveMessage("s")]}, thread())
    talk(app, 1)
    before = list(history(app).items())[:4]

    def stored():
        *_, oldest = saver.list(thread())
        return repr(saver.get_tuple(saver.get_tuple(oldest.config).parent_config)) + (
            "" if db.compact else repr(db.dump())
        )

    if pruned_before:
        saver.prune(["t"], keep_last=4)
        assert "secret" in stored()
    saver.prune_threads(["t"], 4, graph=graph)
    assert "secret" not in stored() and "kept" in stored() and saver.verify() == []
    assert list(history(db.open().attach(graph, CHANNELS)).items()) == before
    talk(app, 1, start=1)
    assert read(app) == ["kept", "0", "1"]
    if db.kind != "memory" and not db.compact:
        assert history(app.copy({"checkpointer": db.official()})).items() >= history(app).items()
