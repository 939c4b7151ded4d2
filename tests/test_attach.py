"""`attach`, and the messages reducer."""

import copy
import operator
from functools import reduce
from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from pydantic import BaseModel

from delta_savers import InMemorySaver, SettingError, delta_messages
from delta_savers.model.marker import COUNTERS
from tests.support.graphs import State, delta_state, echo, history, line, read, say, talk, thread
from tests.support.strategies import builds


def test_the_graph_and_its_subgraphs_are_switched_in_a_copy():
    graph, saver = line(line(echo)), InMemorySaver(mode="delta", snapshot_frequency=7)
    app = saver.attach(graph, ("messages", "notes"))
    assert talk(app, 5) == read(app)
    for switched, original in [(app, graph), (app.nodes["n0"].bound, graph.nodes["n0"].bound)]:
        assert [switched.channels[name].snapshot_frequency for name in ("messages", "notes")] == [7, 7]
        assert not isinstance(original.channels["messages"], DeltaChannel)
    assert graph.checkpointer is None
    assert all(COUNTERS in found.metadata for found in saver.list(None))


def test_a_declared_channel_keeps_its_cadence():
    app = InMemorySaver(mode="delta").attach(line(echo, state=delta_state(3)))
    assert app.channels["messages"].snapshot_frequency == 3


def test_pydantic_state_is_switched_and_still_streams_as_a_model():
    class Model(BaseModel):
        messages: Annotated[list[AnyMessage], add_messages] = []

    graph = line(lambda state: echo(dict(state)), state=Model)
    app = InMemorySaver(mode="delta").attach(graph)
    assert talk(app, 3) == read(app)
    assert isinstance(app.invoke(say("x"), thread(), version="v2").value, Model)


@pytest.mark.parametrize(
    ("annotation", "reason"),
    [
        (list[AnyMessage], "no reducer"),
        (Annotated[list, add_messages(format="langchain-openai")], "format"),
        (Annotated[list | None, operator.add], "no empty value"),
        (Annotated[list, DeltaChannel(reducer=add_messages)], r"delta_messages\(\)"),
    ],
)
def test_a_channel_that_cannot_be_switched_is_refused_by_name(annotation, reason):
    graph = line(echo, state=TypedDict("Odd", {"messages": annotation}))
    with pytest.raises(SettingError, match=f"'messages'.*{reason}"):
        InMemorySaver(mode="delta").attach(line(graph))


def test_a_mistyped_channel_and_an_uncompiled_graph_are_refused():
    with pytest.raises(SettingError, match="no channel 'mesages'"):
        InMemorySaver().attach(line(echo), ["mesages"])
    with pytest.raises(SettingError, match="compile"):
        InMemorySaver().attach(StateGraph(State))


def test_shorthand_messages_have_the_same_ids_on_every_read(db):
    app = db.open(snapshot_frequency=5).attach(line(lambda _: {"messages": [("ai", "ok"), "ok", ("ai", "ok")]}))
    live = [app.invoke({"messages": "hi"}, thread())["messages"] for _ in range(6)][-1]
    assert len({message.id for message in live}) == 24
    for values in history(db.open(cache=None).attach(line(echo))).values():
        assert [m.id for m in values["messages"]] == [m.id for m in live[: len(values["messages"])]]


ids = st.sampled_from("abcde")
words = st.sampled_from("xyz")
items = st.one_of(
    builds(HumanMessage, words, id=ids),
    builds(AIMessage, words, id=ids | st.none()),
    builds(AIMessageChunk, words, id=ids),
    builds(RemoveMessage, ids | st.just(REMOVE_ALL_MESSAGES)),
    st.fixed_dictionaries({"role": st.just("user"), "content": words}, optional={"id": ids}),
    st.tuples(st.just("ai"), words),
    words,
)


def outcome(function, *args):
    try:
        return function(*copy.deepcopy(args))
    except ValueError as error:
        return str(error)


def less_made_up_ids(messages):
    return messages if isinstance(messages, str) else [(type(m), m.content, len(m.id) == 1 and m.id) for m in messages]


def step_by_step(writes):
    channel = delta_messages().from_checkpoint([])
    for write in writes:
        channel = channel.copy()
        DeltaChannel.update(channel, [write])
    return channel.get()


@settings(max_examples=1000)
@given(st.lists(items | st.lists(items, max_size=5), max_size=8))
def test_the_reducer_gives_what_add_messages_gives_however_writes_are_batched(writes):
    at_once = outcome(delta_messages().reducer, [], writes)
    assert less_made_up_ids(at_once) == less_made_up_ids(outcome(reduce, add_messages, writes, []))
    assert repr(at_once) == repr(outcome(step_by_step, writes))
