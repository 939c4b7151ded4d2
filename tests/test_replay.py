"""A delta channel gives full mode's state for whatever is written to it, on any saver."""

import copy
import dataclasses
import enum
import operator
import re
import sqlite3
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, ChatMessage, HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.checkpoint.postgres import PostgresSaver as OfficialPostgres
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver as OfficialSqlite
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite
from pydantic import BaseModel

from delta_savers import InMemorySaver, SettingError, delta_messages, with_delta
from tests.conftest import EFFORT
from tests.support.graphs import echo, line, read, talk, thread
from tests.support.wrappers import plain_walk

DURABILITIES = ["sync", "async", "exit"]
ROUTES = ["node", "two steps", "parallel", "input", "command", "update_state", "node command"]


class Color(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass
class Box:
    item: object


class Model(BaseModel):
    item: object


class Text(str):
    pass


class Note(AIMessage):
    pinned: bool = True


def local_message_class():
    class Aside(AIMessage):
        pinned: bool = True

    return Aside


Aside = None  # The serializer looks the class up under this name, and must not find it.
LOCAL = local_message_class()


class Script:
    """A graph with one reducer channel, `x`, and a way to write to it by each route."""

    def __init__(self, annotation):
        self.writes = {}
        builder = StateGraph(TypedDict("Scripted", {"x": annotation}))
        for name in ("a", "b", "c"):
            builder.add_node(name, lambda _, name=name: self.writes.pop(name, None))
        self.graph = builder.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "c").compile()

    def full(self, saver=None):
        return self.graph.copy({"checkpointer": saver or OfficialMemory()})

    def delta(self, saver, frequency=50):
        return with_delta(self.full(saver), ["x"], frequency)

    def write(self, app, route, first, second=None, durability="sync"):
        update, given = {"x": first}, {}
        self.writes = {
            "node": {"a": update},
            "node command": {"a": Command(update=update)},
            "two steps": {"a": update, "c": {"x": second}},
            "parallel": {"a": update, "b": {"x": second}},
        }.get(route, {})
        if route == "update_state":
            return app.get_state(app.update_state(thread(), update, as_node="c")).values
        if route == "command":
            app.invoke({}, thread(), durability=durability, interrupt_before=["c"])
            given = Command(update=update)
        return app.invoke(update if route == "input" else given, thread(), durability=durability)

    def play(self, app, turns):
        """What each turn returned and then every saved state, as text that shows types. Ends at the first error."""
        seen = []
        for turn in copy.deepcopy(turns):
            try:
                seen.append(shown(self.write(app, *turn)))
            except Exception as error:
                return [*seen, type(error)]
            seen.append(shown(app.get_state(thread()).values))
        # Under exit durability, delta mode starts a thread with one more checkpoint, which is empty.
        return seen + [shown(s.values) for s in app.get_state_history(thread()) if s.metadata["step"] > -2]


def shown(value):
    if isinstance(value, set | frozenset):
        return f"{type(value).__name__}{sorted(map(shown, value))}"
    if isinstance(value, dict):
        return f"{type(value).__name__}({', '.join(f'{key!r}: {shown(item)}' for key, item in value.items())})"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({', '.join(map(shown, value))})"
    return re.sub(r"\w{8}-\w{4}-[45]\w{3}-\w{4}-\w{12}", "made up", repr(value))


def snapshots(app, channel="x"):
    return sum(channel in found.checkpoint["channel_values"] for found in app.checkpointer.list(thread()))


def merge(a, b):
    return {**a, **b}


def append_or_extend(a, b):
    return a + (b if isinstance(b, list) else [b])


def extend_each_key(a, b):
    for key, items in b.items():
        if key in a:
            a[key] += items
        else:
            a[key] = items
    return a


def append_in_place(a, b):
    a.append(b)
    return a


def describe(a, b):
    return [*a, shown(b), shown(a[-1:])[:20]]


def number(a, b):
    return [*a, (len(a), b)]


def consume(a, b):
    return [*a, b.pop() if isinstance(b, list) and b else b]


def share_then_edit(a, b):
    if "last" in a:
        a["last"].append(b)
    else:
        a["first"] = a["last"] = [b]
    return a


def count(a, b):
    return a + Counter([shown(b)]) if isinstance(a, Counter) else {**a, "loaded": shown(b)}


simple = st.sampled_from([None, True, 1, 1.0, "a", "user", b"b", [], [1], {"k": [1]}])
odd = st.sampled_from(
    [
        ("step", "done"),
        {1, 2},
        frozenset([(1, 2)]),
        {"type": "system", "level": 3},
        {"role": "user", "content": "hi"},
        {"role": "tool"},
        {1: "a", (2, 3): "b"},
        {date(2020, 1, 2): 1},
        {Color.RED: 1},
        OrderedDict(a=1),
        defaultdict(list, a=[1]),
        deque([1], maxlen=1),
        {"k": bytearray(b"x")},
        float("nan"),
        "\ud800",
        Color.RED,
        Point(1, 2),
        Box((1, 2)),
        Model(item=Box(1)),
        Text("t"),
        Decimal("1.10"),
        uuid.UUID(int=7),
        datetime(2020, 1, 2, tzinfo=UTC),
        datetime(2020, 1, 2, tzinfo=ZoneInfo("Europe/Paris")),
        HumanMessage("no id"),
        ValueError("e"),
    ]
).map(copy.deepcopy)
values = simple | odd | st.lists(simple | odd, max_size=2)
lists = st.lists(values, max_size=2)
keys = st.sampled_from(["k", "role", "type"])
records = st.dictionaries(keys, simple | st.just("system") | odd.map(lambda value: [value]), max_size=2)
odd_keys = st.dictionaries(st.sampled_from([1, date(2020, 1, 2), "2020-01-02", Color.RED, "red"]), values, max_size=2)
records_of_lists = st.dictionaries(st.just("k"), lists)

ids = st.sampled_from(["a", "b", "", None])
message = st.one_of(
    st.sampled_from(["hi", ("user", "hi"), ("ai", [{"type": "text", "text": "hi"}]), Text("hi"), Point("ai", "hi")]),
    st.builds(
        lambda kind, id, extra: kind("hi", id=id, additional_kwargs={"extra": extra}),
        st.sampled_from([HumanMessage, AIMessage, AIMessageChunk, Note, LOCAL]),
        ids,
        values,
    ),
    st.builds(lambda id: ChatMessage("hi", role="critic", id=id), ids),
    st.builds(
        lambda key, id, extra: {key: "user", "content": "hi", "id": id, "extra": extra}, st.just("role"), ids, values
    ),
    st.sampled_from([{"type": "ai", "content": "hi"}, {"role": "assistant", "content": "hi"}]),
    st.builds(lambda id: RemoveMessage(id), st.sampled_from(["a", REMOVE_ALL_MESSAGES])),
)
conversation = st.lists(message | st.just(["ai", "a pair"]), max_size=3)

CHANNELS = {
    "add_messages": (Annotated[list, add_messages], message | conversation, conversation),
    "add": (Annotated[list, operator.add], lists, lists),
    "union": (Annotated[set, operator.or_], st.sets(st.sampled_from([1, "a", Color.RED, Point(1, 2)])), st.builds(set)),
    "or": (Annotated[dict, operator.or_], records | odd_keys, records),
    "sum": (Annotated[int, operator.add], st.sampled_from([1, True, 0.5]), st.just(7)),
    "replace": (Annotated[list, lambda a, b: b], values, values),
    "merge": (Annotated[dict, merge], records, records),
    "extend_each_key": (Annotated[dict, extend_each_key], records_of_lists, records_of_lists),
    "share_then_edit": (Annotated[dict, share_then_edit], simple, st.builds(dict)),
    "count": (Annotated[Counter, count], values, st.builds(dict)),
    **{
        reducer.__name__: (Annotated[list, reducer], values, lists)
        for reducer in (append_or_extend, append_in_place, describe, number, consume)
    },
}
# Full mode saves these reducers' values while the next step edits them, unless it waits for each save.
EDIT_IN_PLACE = {"extend_each_key", "share_then_edit", "append_in_place", "consume"}


def turns_for(name):
    _, writes, wholes = CHANNELS[name]
    overwrites = wholes.map(Overwrite) | wholes.map(lambda whole: {"__overwrite__": whole})
    first = st.integers(0, 6).flatmap(lambda pick: overwrites if pick == 6 else writes)
    durabilities = st.sampled_from(["sync", "exit"] if name in EDIT_IN_PLACE else DURABILITIES)
    turn = st.tuples(st.sampled_from(ROUTES), first, writes, durabilities)
    # One by one, so that no two writes share an object.
    return st.lists(turn.map(lambda parts: [*map(copy.deepcopy, parts)]), min_size=2, max_size=4)


@pytest.mark.parametrize("name", CHANNELS)
def test_every_write_by_every_route_gives_full_modes_state(name):
    script, finished = Script(CHANNELS[name][0]), []

    @settings(max_examples=(60 if name == "add_messages" else 15) * EFFORT)
    @given(turns_for(name), st.sampled_from([2, 3, 50]), st.booleans())
    def check(turns, frequency, official):
        expected = script.play(script.full(), turns)
        saver = OfficialMemory() if official else InMemorySaver(mode="delta")
        assert script.play(script.delta(saver, frequency), turns) == expected
        finished.append(isinstance(expected[-1], str))

    check()
    assert sum(finished) > len(finished) / 2


CASES = [
    (Annotated[list, add_messages], [("user", "Hi"), ("ai", "Hello"), "Bye"]),
    (Annotated[dict, merge], [{"type": "system", "level": 3}, {"role": "user"}, {"k": (1, 2)}]),
    (Annotated[list, append_or_extend], ["a", ("step", "done"), [{"role": "user", "content": "b"}]]),
    (Annotated[dict, extend_each_key], [{"k": [1]}, {"k": [2]}, {"k": [3]}]),
]


def assert_cases_match(new_saver, durability):
    for annotation, (first, second, third) in CASES:
        script, saver = Script(annotation), new_saver()
        turns = [("two steps", first, second, durability), ("input", third, None, durability), ("update_state", second)]
        expected = script.play(script.full(), copy.deepcopy([[*map(copy.deepcopy, turn)] for turn in turns]))
        assert isinstance(expected[-1], str)
        assert script.play(script.delta(saver), [[*map(copy.deepcopy, turn)] for turn in turns]) == expected
        saver.delete_thread("t")


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_our_stores_keep_the_snapshot_of_a_step_that_would_not_replay(db, durability):
    assert_cases_match(db.open, durability)


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_the_official_savers_keep_it_too(new_database, durability):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        assert_cases_match(lambda: OfficialSqlite(connection), durability)
    with OfficialPostgres.from_conn_string(new_database("postgres").address) as saver:
        saver.setup()
        assert_cases_match(lambda: saver, durability)


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_plain_walk_over_parents_finds_it(durability):
    assert_cases_match(lambda: plain_walk(InMemorySaver(mode="delta")), durability)


@pytest.mark.parametrize(
    ("annotation", "write"),
    [
        (Annotated[list, add_messages], ("user", "Hi")),
        (Annotated[list, add_messages], "Hi"),
        (Annotated[list, add_messages], [("user", "Hi"), {"role": "assistant", "content": "Hello"}]),
        (Annotated[list, add_messages], Note("Hi")),
        (Annotated[list, add_messages], AIMessageChunk("", tool_call_chunks=[{"name": "f", "args": "{}", "id": "1"}])),
        (Annotated[list, operator.add], [Model(item=(1, 2)), HumanMessage("Hi")]),
        (Annotated[list, append_in_place], {"type": "system", 1: {2, 3}, "at": datetime(2020, 1, 2, tzinfo=UTC)}),
        (Annotated[dict, operator.or_], {"role": "user", "model": Model(item=(1, 2))}),
        (Annotated[dict, merge], {"role": "user", "id": uuid.UUID(int=7)}),
    ],
)
def test_ordinary_writes_cost_no_snapshot(annotation, write):
    script = Script(annotation)
    app = script.delta(OfficialMemory())
    for route in ["node", "input", "command", "update_state"]:
        assert script.write(app, route, copy.deepcopy(write))["x"]
    assert snapshots(app) == 0


def test_one_write_that_would_not_replay_costs_one_snapshot():
    script = Script(Annotated[list, describe])
    app = script.delta(OfficialSqlite(sqlite3.connect(":memory:", check_same_thread=False)))
    for write in ["a", ("b", "c"), "d", "e"]:
        script.write(app, "node", write)
    assert snapshots(app) == 1
    app.checkpointer.conn.close()


def test_a_declared_channel_takes_shorthand():
    state = TypedDict("Declared", {"messages": Annotated[list, delta_messages()]})
    app = line(lambda _: {"messages": ("ai", "Hello")}, state=state, checkpointer=OfficialMemory())
    live = app.invoke({"messages": ("user", "Hi")}, thread())
    assert [(message.type, message.content) for message in live["messages"]] == [("human", "Hi"), ("ai", "Hello")]
    assert app.get_state(thread()).values == live


def scratch_writer():
    scratch = {}

    def node(state):
        scratch.clear()
        scratch[str(len(state["x"]))] = 1
        return {"x": scratch}

    return node


def edit_and_write(state):
    state["x"][f"edit {len(state['x'])}"] = 1
    return {"x": {"written": 1}}


@pytest.mark.parametrize(
    ("reducer", "node", "durability"),
    [
        (merge, scratch_writer(), "exit"),
        (merge, edit_and_write, "sync"),
        (lambda a, b: {**a, uuid.uuid4().hex: b}, lambda _: {"x": 1}, "async"),
    ],
    ids=["a reused write", "an edited state", "a random reducer"],
)
def test_a_read_gives_what_the_run_gave(reducer, node, durability):
    graph = line(node, node, node, state=TypedDict("S", {"x": Annotated[dict, reducer]}), checkpointer=OfficialMemory())
    app = with_delta(graph, "x")
    live = app.invoke({}, thread(), durability=durability)
    assert len(live["x"]) >= 3
    assert app.get_state(thread()).values == live


def test_a_chunk_keeps_the_tool_calls_that_it_was_given():
    chunk = AIMessageChunk("", tool_call_chunks=[{"name": "f", "args": "{}", "id": "1"}])
    chunk.tool_calls[0]["args"] = {"checked": True}
    script = Script(Annotated[list, add_messages])
    app = script.delta(OfficialMemory())
    script.write(app, "node", chunk)
    assert app.get_state(thread()).values["x"][0].tool_calls[0]["args"] == {"checked": True}


def test_a_reducer_is_not_replayed_on_a_class_that_the_serializer_blocks():
    script = Script(Annotated[list, lambda a, b: [*a, b.item]])
    app = script.delta(OfficialMemory(serde=JsonPlusSerializer(allowed_msgpack_modules=None)))
    script.write(app, "two steps", Box(1), Model(item=2))
    assert app.get_state(thread()).values == {"x": [1, 2]}


def test_a_conditional_edge_sees_the_id_that_a_message_keeps():
    seen = []
    builder = StateGraph(TypedDict("S", {"messages": Annotated[list, add_messages]}))
    builder.add_node(echo).add_edge(START, "echo")
    builder.add_conditional_edges("echo", lambda state: seen.append(state["messages"][-1].id) or END)
    app = with_delta(builder.compile(checkpointer=OfficialMemory()))
    app.invoke({"messages": "Hi"}, thread())
    assert seen == [app.get_state(thread()).values["messages"][-1].id]


def test_shorthand_that_is_already_stored_keeps_its_ids():
    """A bare `DeltaChannel` stores shorthand as it is, as earlier releases did."""
    saver, bare = OfficialMemory(), DeltaChannel(delta_messages().reducer)
    old = line(lambda _: {}, state=TypedDict("Old", {"messages": Annotated[list, bare]}), checkpointer=saver)
    old.invoke({"messages": [("user", "Hi"), "again"]}, thread())
    app = with_delta(line(echo, checkpointer=saver))
    stored = ["7d9b78fe-66fa-557b-8b06-3b205b657f76", "67876d97-02b9-5127-9432-aa77380a2036"]
    assert [message.id for message in app.invoke({"messages": "more"}, thread())["messages"][:2]] == stored


def test_with_delta_switches_a_copy_and_adds_no_saver():
    graph = line(line(echo))
    app = with_delta(graph, snapshot_frequency=4)
    assert app.checkpointer is None and not isinstance(graph.channels["messages"], DeltaChannel)
    assert app.channels["messages"].snapshot_frequency == 4
    served = app.copy({"checkpointer": OfficialMemory()})
    assert talk(served, 3) == read(served)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((line(echo), ["mesages"]), "no channel 'mesages'"),
        ((line(echo), ["topic"]), "'topic'.*no reducer"),
        ((line(echo), ["messages"], 0), "snapshot_frequency"),
        ((line(echo).builder,), "compile"),
    ],
)
def test_with_delta_refuses_what_it_cannot_switch(arguments, reason):
    with pytest.raises(SettingError, match=reason):
        with_delta(*arguments)
