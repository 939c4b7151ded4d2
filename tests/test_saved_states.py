"""A saved state stays as it is when a step runs again, or when a caller puts checkpoints by hand."""

import itertools
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import ensure_config
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.types import Command, interrupt

from delta_savers import CheckpointModeMismatchError, DeltaSaverError, GatedSaver, ThreadConflictError
from tests.support.databases import STORES
from tests.support.graphs import echo, history, line, read, say, talk, thread

CHANNELS = ("messages", "notes")
ANSWER = {"messages": [AIMessage("approved", id="answer")]}
OUTPUTS = {
    "a channel before it": [ANSWER, {"topic": "x", **ANSWER}],
    "a delta channel before it": [ANSWER, {"notes": ["x"], **ANSWER}],
    "two channels before it": [ANSWER, {"topic": "x", "notes": ["x"], **ANSWER}],
    "a channel less": [{"topic": "x", **ANSWER}, ANSWER],
    "another order": [{"notes": ["x"], **ANSWER}, {**ANSWER, "notes": ["x"]}],
    "a repeated note": [{"notes": ["x"]}, {"topic": "x", "notes": ["x"]}, {**ANSWER, "topic": "y", "notes": ["x"]}],
    "a message with no id": [{"messages": [("ai", "yes")]}, {"topic": "x", "messages": [("ai", "yes")]}],
}


@pytest.fixture(params=STORES)
def store(request, new_database):
    return new_database(request.param)


def outline(values):
    return {**values, "messages": [message.content for message in values["messages"]]}


@pytest.mark.parametrize("outputs", OUTPUTS.values(), ids=OUTPUTS)
def test_an_answered_interrupt_is_resumed_again_and_its_writes_come_in_other_places(store, outputs):
    graph = line(lambda _: outputs[interrupt("well?")["output"]])
    oracle, app = graph.copy({"checkpointer": OfficialMemory()}), store.open().attach(graph, CHANNELS)
    cold = store.open(cache=None).attach(graph, CHANNELS)
    asked = []
    for each in (oracle, app):
        each.invoke(say("ask"), thread())
        asked.append(each.get_state(thread()).config)
    outputs = list(outputs)
    for later in [*outputs[1:], None]:
        before, resume = history(cold), Command(resume={"output": 0})
        expected = outline(oracle.invoke(resume, asked[0]))
        assert outline(app.invoke(resume, asked[1])) == expected == outline(cold.get_state(thread()).values)
        assert before.items() <= history(cold).items() and history(app) == history(cold)
        outputs[0] = later
    assert store.open().verify() == []


def test_a_write_that_is_put_again_in_another_place_is_not_applied_twice(db):
    saver, graph = db.open(), line(lambda _: {"notes": ["once"]})
    saver.attach(graph, CHANNELS).invoke(say("a"), thread())
    parent = saver.get_tuple(thread()).parent_config
    ((task_id, *write),) = saver.get_tuple(parent).pending_writes
    with suppress(ThreadConflictError):
        saver.put_writes(parent, [("topic", "x"), tuple(write)], task_id)
    assert db.open().attach(graph, CHANNELS).get_state(thread()).values["notes"] == ["once"]


def renamed(found):
    return {**found.checkpoint, "id": empty_checkpoint()["id"]}


ROOT = thread(checkpoint_ns="")
BY_HAND = {
    "again, with no parent": lambda old, head: (ROOT, old.checkpoint, old.metadata),
    "again, with no parent or metadata": lambda old, head: (ROOT, old.checkpoint, {}),
    "again, under itself": lambda old, head: (old.config, old.checkpoint, old.metadata),
    "again, under the head": lambda old, head: (head.config, old.checkpoint, old.metadata),
    "again, with other versions": lambda old, head: (
        old.parent_config,
        {**old.checkpoint, "channel_versions": {}},
        old.metadata,
    ),
    "a new id and no parent": lambda old, head: (ROOT, renamed(old), old.metadata),
    "a new id under the head": lambda old, head: (head.config, renamed(old), old.metadata),
}


@pytest.mark.parametrize("like_a_run", [False, True])
def test_a_rollback_by_hand_that_would_break_the_thread_is_refused(db, like_a_run):
    saver = db.open()
    app = saver.attach(line(echo))
    talk(app, 1)
    old = saver.get_tuple(thread())
    said, head = talk(app, 1, start=1), saver.get_tuple(thread())
    rows, states = db.dump(), history(app)
    for (name, make), every_version in itertools.product(BY_HAND.items(), [False, True]):
        config, checkpoint, metadata = make(old, head)
        versions = checkpoint["channel_versions"] if every_version else {}
        with pytest.raises(DeltaSaverError, match="checkpoint"):
            saver.put(ensure_config(config) if like_a_run else config, checkpoint, metadata, versions)
            pytest.fail(f"{name} was accepted")
    assert db.dump() == rows and history(app) == history(db.open().attach(app)) == states and read(app) == said


def test_a_snapshot_that_later_checkpoints_are_built_on_cannot_be_replaced(store):
    saver = store.open(snapshot_frequency=3)
    talk(app := saver.attach(line(echo)), 2)
    (snapshot,) = [found for found in saver.list(thread()) if "messages" in found.checkpoint["channel_values"]]
    states = history(app)
    with suppress(DeltaSaverError):
        saver.put(snapshot.parent_config, {**snapshot.checkpoint, "channel_values": ANSWER}, snapshot.metadata, {})
    assert history(app) == history(store.open().attach(app)) == states


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_what_breaks_nothing_can_be_put_by_hand(db, mode):
    saver = db.open(mode, snapshot_frequency=3)
    app = saver.attach(line(echo))
    first, old = talk(app, 1), saver.get_tuple(thread())
    talk(app, 1, start=1)
    states = history(app)
    for found in list(saver.list(thread()))[::-1]:
        saver.put(found.parent_config or ROOT, found.checkpoint, {**found.metadata, "seen": True}, {})
    assert len(list(saver.list(thread(), filter={"seen": True}))) == len(states)
    assert history(app) == history(db.open(mode).attach(app)) == states
    saver.put(old.parent_config, renamed(old), old.metadata, {})
    assert read(app) == read(db.open(mode).attach(app)) == first


def test_a_full_thread_can_be_imported_newest_first(store):
    saver = store.open("full")
    talk(source := line(echo, checkpointer=OfficialMemory()), 2)
    for found in source.checkpointer.list(thread()):
        saver.put(found.parent_config or ROOT, found.checkpoint, found.metadata, found.checkpoint["channel_versions"])
    assert history(saver.attach(line(echo))) == history(source)


@pytest.mark.parametrize("kind", [*STORES, "another saver"])
def test_no_config_takes_a_write_past_the_gate(new_database, kind, via):
    if kind in STORES:
        delta, full = map(new_database(kind).open, ["delta", "full"])
    else:
        delta, full = GatedSaver(official := OfficialMemory(), mode="delta"), GatedSaver(official)
    talk(full.attach(line(echo)), 1, "full")
    talk(app := delta.attach(line(echo)), 1)
    head, before = delta.get_tuple(thread()).config, list(delta.list(thread()))
    refused, elsewhere = ensure_config(head), ensure_config(thread("full"))
    with pytest.raises(CheckpointModeMismatchError):
        full.get_tuple(refused)
    assert full.get_tuple(elsewhere)
    for config in (ensure_config(head), refused, {**elsewhere, **head}):
        with pytest.raises(CheckpointModeMismatchError):
            via(full).put(config, empty_checkpoint(), {}, {})
        with pytest.raises(CheckpointModeMismatchError):
            via(full).put_writes(config, [("messages", ["x"])], "task")
    for config in (ROOT, ensure_config(ROOT)):
        with pytest.raises(CheckpointModeMismatchError):
            via(full).put(config, empty_checkpoint(), {}, {})
    assert list(delta.list(thread())) == before and read(app) == ["0", "re:0"]


@pytest.mark.parametrize("special", ["__error__", "__interrupt__", "__resume__"])
def test_an_error_among_other_writes_replaces_the_one_before(store, special):
    saver = store.open("full")
    config = saver.put(ROOT, empty_checkpoint(), {}, {})
    for attempt in ("first", "second"):
        saver.put_writes(config, [("topic", attempt), (special, attempt)], "task")
    assert sorted(saver.get_tuple(config).pending_writes) == [("task", special, "second"), ("task", "topic", "first")]
