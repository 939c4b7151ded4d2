"""The marker and the gate."""

import copy
import logging
import pickle
from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.ephemeral_value import EphemeralValue
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.graph import MessagesState

from delta_savers import CheckpointModeMismatchError, GatedSaver, InMemorySaver
from delta_savers.model.marker import COUNTERS, MARKER
from tests.support.graphs import State, delta_state, echo, line, read, say, talk, thread

REFUSAL = "Thread t: Thread requires delta mode; materialize and convert its checkpoints before using full mode."
CALLS = {
    "invoke": lambda app, saver, head: app.invoke(say("more"), thread()),
    "stream": lambda app, saver, head: list(app.stream(say("more"), thread())),
    "get_state": lambda app, saver, head: app.get_state(thread()),
    "get_state_history": lambda app, saver, head: list(app.get_state_history(thread())),
    "update_state": lambda app, saver, head: app.update_state(thread(), say("more")),
    "get": lambda app, saver, head: saver.get(thread()),
    "get_tuple": lambda app, saver, head: saver.get_tuple(head),
    "list": lambda app, saver, head: list(saver.list(None)),
    "history": lambda app, saver, head: saver.get_delta_channel_history(config=head, channels=["messages"]),
    "put": lambda app, saver, head: saver.put(head, empty_checkpoint(), {}, {}),
    "put_writes": lambda app, saver, head: saver.put_writes(head, [("messages", [])], "task"),
}


def never(state):
    raise AssertionError("a node ran")


def test_every_call_is_refused_before_a_node_runs_or_a_row_is_written(db, via):
    writer = db.open().attach(line(echo))
    talk(writer, 2)
    head, saver, before = writer.get_state(thread()).config, db.open("full"), db.dump()
    for call in CALLS.values():
        with pytest.raises(CheckpointModeMismatchError) as refusal:
            call(via(saver.attach(line(never))), via(saver), head)
        assert (str(refusal.value), refusal.value.thread_id) == (REFUSAL, "t")
    assert db.dump() == before
    assert saver.status()["gate_refusals"] == len(CALLS)
    assert pickle.loads(pickle.dumps(refusal.value)).thread_id == "t"
    assert [(info.thread_id, info.mode) for info in saver.threads()] == [("t", "delta")]
    saver.delete_thread("t")
    assert saver.thread_mode("t") is None


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_only_the_savers_mode_decides_the_marker(db, mode):
    lie = "delta" if mode == "full" else "full"
    config = {"configurable": {"thread_id": "t", MARKER: lie, f"__{MARKER}": lie}, "metadata": {MARKER: lie}}
    metadata, given = {MARKER: lie, "step": 9}, copy.deepcopy(config)
    saver = db.open(mode)
    app = saver.attach(line(echo))
    app.invoke(say("hello"), config)
    app.update_state(config, None, as_node="__copy__")
    saver.put(config, empty_checkpoint(), metadata, {})
    assert [found.metadata.get(MARKER) for found in saver.list(None)] == [{"delta": "delta"}.get(mode)] * 5
    assert (config, metadata) == (given, {MARKER: lie, "step": 9})


@pytest.mark.parametrize("frequency", [1, 2, 50], ids=["only snapshots", "snapshot head", "counters"])
def test_an_unmarked_thread_is_refused_whatever_its_channel_is_called(shared, frequency):
    channel = DeltaChannel(lambda files, writes: files | dict(w for each in writes for w in each.items()), dict)
    channel.snapshot_frequency = frequency
    files = line(lambda _: {"files": {"b": 2}}, state=TypedDict("Files", {"files": Annotated[dict, channel]}))
    files.copy({"checkpointer": shared.official()}).invoke({"files": {"a": 1}}, thread())
    saver = shared.open("full")
    with pytest.raises(CheckpointModeMismatchError):
        saver.get_tuple(thread())
    assert saver.thread_mode("t") == "delta"
    assert shared.open().attach(files).get_state(thread()).values == {"files": {"a": 1, "b": 2}}


def test_a_head_with_no_sign_is_refused_when_its_history_is_asked_for(shared):
    official = shared.official()
    talk(line(echo, state=delta_state(50), checkpointer=official), 1)
    head = official.get_tuple(thread())
    del head.metadata[COUNTERS]
    official.put(head.parent_config, head.checkpoint, {**head.metadata, "source": "update"}, {})
    with pytest.raises(CheckpointModeMismatchError):
        read(shared.open("full").attach(line(echo)))
    assert read(shared.open().attach(line(echo))) == ["0", "re:0"]


def test_an_ephemeral_channel_is_not_taken_for_a_delta_one(db):
    class Fleeting(State):
        hint: Annotated[str, EphemeralValue]

    saver = db.open("full")
    app = saver.attach(line(lambda _: {"hint": "x"}, echo, state=Fleeting))
    assert talk(app, 2) == read(app)
    assert saver.thread_mode("t") == "full"
    app.update_state(thread(), say("edit"))
    assert saver.prune(["t"]) == 8 and read(app)[-1] == "edit"


def test_a_full_thread_that_another_graph_has_used_is_not_taken_for_a_delta_one(db):
    saver = db.open("full")
    noting = saver.attach(line(lambda _: {"notes": ["note"]}))
    noting.invoke(say("a"), thread())
    saver.attach(line(echo, state=MessagesState)).invoke(say("b"), thread())
    assert noting.invoke(say("c"), thread())["notes"] == ["note", "note"]


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_delta_graph_on_a_full_saver_fails_at_once_and_the_thread_stays_usable(db, durability, nested):
    graph = line(echo, state=delta_state(10))
    graph = line(graph) if nested else graph
    advice = r"""'messages'.*mode="delta\""""
    with pytest.raises(CheckpointModeMismatchError, match=advice):
        db.open("full").attach(graph)
    # A subgraph that finishes saves nothing under exit durability.
    if not (nested and durability == "exit"):
        with pytest.raises(CheckpointModeMismatchError, match=advice):
            graph.copy({"checkpointer": db.open("full")}).invoke(say("lost"), thread(), durability=durability)
    app = db.open().attach(graph)
    app.invoke(say("again"), thread())
    assert read(app)[-2:] == ["again", "re:again"]


def test_a_full_thread_continues_in_delta_mode_with_no_rewrite(db, cache, via):
    talk(db.open("full").attach(line(echo)), 3)
    saver = db.open(cache=cache, snapshot_frequency=5)
    app, before = via(saver.attach(line(echo))), db.dump()
    assert len(read(app)) == 6
    assert (db.dump(), saver.thread_mode("t")) == (before, "full")
    assert talk(app, 6, start=3) == read(app) == read(db.open().attach(line(echo)))
    assert via(saver).thread_mode("t") == "delta"


def test_the_gate_works_around_another_saver(via):
    official = OfficialMemory()
    talk(via(GatedSaver(official, mode="delta").attach(line(echo))), 2)
    assert {found.metadata[MARKER] for found in official.list(None)} == {"delta"}
    with pytest.raises(CheckpointModeMismatchError):
        read(via(GatedSaver(official).attach(line(echo))))
    assert via(GatedSaver(official)).thread_mode("t") == "delta"


def test_delta_mode_with_no_delta_channel_warns_once(caplog):
    talk(InMemorySaver(mode="delta").attach(line(echo)), 2)
    talk(line(line(echo, state=delta_state(5)), checkpointer=InMemorySaver(mode="delta")), 2)
    assert caplog.messages == []
    talk(line(echo, checkpointer=InMemorySaver(mode="delta")), 3)
    (warning,) = caplog.messages
    assert "attach" in warning and "delta_messages()" in warning


def test_one_line_is_logged_at_start_up(caplog):
    with caplog.at_level(logging.INFO, "delta_savers"):
        saver = InMemorySaver(mode="delta", snapshot_frequency=7)
    (logged,) = caplog.messages
    assert "backend=memory mode=delta snapshot_frequency=7 cache=memory" in logged
    with pytest.raises(AttributeError):
        saver.mode = "full"
