"""A thread's history, state, differences and size, read with no graph."""

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from delta_savers import NotFoundError
from tests.support.graphs import Awaited, State, ask, echo, history, line, long_text, say, talk, thread

CHANNELS = ("messages", "notes")


def test_history_agrees_with_langgraph(db):
    saver = db.open()
    app = saver.attach(line(ask, echo, interrupt_before=["n1"]))
    app.invoke(say("ask"), thread())
    app.invoke(Command(resume="yes"), thread())
    app.invoke(None, thread())
    app.invoke(say("again"), list(app.get_state_history(thread()))[1].config)
    found = Awaited(saver).thread_history("t")
    assert [(c.checkpoint_id, c.parent_id, c.step, c.time.isoformat()) for c in found] == [
        (
            s.config["configurable"]["checkpoint_id"],
            s.parent_config and s.parent_config["configurable"]["checkpoint_id"],
            s.metadata["step"],
            s.created_at,
        )
        for s in app.get_state_history(thread())
    ]
    assert [(c.nodes, c.fork, c.interrupt) for c in found[::-1]] == [
        ([], False, None),
        ([START], False, "passed"),
        (["n0"], False, "passed"),
        (["n1"], False, None),
        ([], True, None),
        ([START], False, None),
        (["n0"], False, "waiting"),
    ]
    assert saver.thread_history("t", limit=3) == found[:3]
    saver.prune(["t"], keep_last=2)
    assert [c.checkpoint_id for c in saver.thread_history("t")] == list(history(app))


def test_history_names_a_node_that_a_send_started(new_database):
    builder = StateGraph(State).add_node("worker", lambda _: {"notes": ["done"]})
    saver = new_database("sqlite").open()
    app = saver.attach(builder.add_conditional_edges(START, lambda _: [Send("worker", {})] * 2).compile())
    talk(app, 2)
    assert [c.nodes for c in saver.thread_history("t")] == [["worker"], [START], []] * 2


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_state_has_every_channel_namespace_and_open_interrupt(db, mode):
    saver, graph = db.open(mode, snapshot_frequency=3), line(lambda _: {"notes": ["note"], "topic": 7}, line(ask))
    app = saver.attach(graph, CHANNELS)
    talk(app, 1)
    app.invoke(say("ask"), thread())
    expected, found = app.get_state(thread(), subgraphs=True), Awaited(saver).thread_state("t", graph=graph)
    assert (found.values, tuple(found.interrupts), found.waiting) == (expected.values, expected.interrupts, True)
    inner = expected.tasks[0].state
    ns, checkpoint_id = (inner.config["configurable"][name] for name in ("checkpoint_ns", "checkpoint_id"))
    assert ns in found.namespaces
    assert saver.thread_state("t", checkpoint_ns=ns) == saver.thread_state("t", checkpoint_id)
    assert saver.thread_state("t", checkpoint_ns=ns, graph=graph).values == inner.values
    assert saver.thread_state("t").values["messages"] == expected.values["messages"]
    app.invoke(Command(resume="yes"), thread())
    assert saver.thread_state("t", found.checkpoint_id)[4:6] == ([], False)
    for arguments in [("nobody",), ("t", "no such id")]:
        with pytest.raises(NotFoundError, match="has no checkpoint"):
            saver.thread_state(*arguments)


def test_a_channel_with_an_unknown_reducer_is_given_as_stored(new_database):
    saver = new_database("memory").open()
    app = saver.attach(line(lambda _: {"notes": ["b"]}), CHANNELS)
    app.invoke({"notes": ["a"]}, thread())
    found = saver.thread_state("t")
    assert (found.values["notes"], found.unreduced) == ({"snapshot": None, "writes": [["a"], ["b"]]}, ["notes"])
    assert saver.thread_diff("t", *list(history(app))[1::-1]) == [("notes", "added", 1, None, ["b"])]


def test_an_entrypoint_thread(db):
    @entrypoint(checkpointer=(saver := db.open("full")))
    def count(given, *, previous=None):
        return entrypoint.final(value=interrupt("sure?") if given < 0 else "ok", save=(previous or 0) + given)

    count.invoke(5, thread())
    assert saver.thread_state("t").values == {"__end__": "ok", "__previous__": 5}
    count.invoke(-1, thread())
    assert [found.value for found in saver.thread_state("t").interrupts] == ["sure?"]
    assert [(c.nodes, c.interrupt) for c in saver.thread_history("t")] == [
        ([], "waiting"),
        (["count"], None),
        ([], None),
    ]


def test_diff_is_by_message_key_and_place(db):
    saver, graph = db.open(), line(lambda _: None)
    app = saver.attach(graph, CHANNELS)
    a, b, c, edited = (HumanMessage(text, id=text[0]) for text in ("a", "b", "c", "b, edited"))
    app.invoke({"messages": [a, b], "notes": ["x"], "topic": {"same": 1, "flag": 1, "gone": 2}}, thread())
    first = next(iter(history(app)))
    app.invoke(
        {"messages": [RemoveMessage("a"), edited, c], "notes": ["y"], "topic": {"same": 1, "flag": True}}, thread()
    )
    second = next(iter(history(app)))
    assert Awaited(saver).thread_diff("t", first, second, graph=graph) == [
        ("messages", "removed", "a", a, None),
        ("messages", "changed", "b", b, edited),
        ("messages", "added", "c", None, c),
        ("notes", "added", 1, None, "y"),
        ("topic", "changed", "flag", 1, True),
        ("topic", "removed", "gone", 2, None),
    ]
    assert saver.thread_diff("t", second, second) == []
    app.invoke({"messages": [RemoveMessage("__remove_all__"), c, edited]}, thread())
    assert saver.thread_diff("t", second, next(iter(history(app))), graph=graph) == [
        ("messages", "changed", None, [edited, c], [c, edited])
    ]


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_size_finds_the_large_channel_and_foresees_a_repack(db, mode):
    saver = db.open(mode)
    app = saver.attach(line(lambda state: {"topic": long_text(len(state["messages"])) * 2 + long_text(99)}, echo))
    talk(app, 6)
    before = db.dump()
    (size,) = saver.thread_sizes(["t", "nobody"])
    assert db.dump() == before and size.bytes == next(saver.threads(sizes=True)).bytes <= saver.disk_bytes()
    assert sum(size.channels.values()) == pytest.approx(size.bytes, abs=len(size.channels))
    assert size.channels["topic"] > size.channels["messages"] > 0
    (result,) = saver.repack_threads(["t"])
    assert (result.bytes_before, result.bytes_after) == (size.bytes, pytest.approx(size.repacked, rel=0.25))
