"""Small graphs, and ways to read them."""

import asyncio
import operator
import threading
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import interrupt

from benchmarks.workloads import text
from delta_savers import delta_messages


class State(TypedDict, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    notes: Annotated[list[str], operator.add]
    topic: object


def delta_state(frequency):
    return TypedDict("DeltaState", {"messages": Annotated[list[AnyMessage], delta_messages(frequency)]})


def transcript_state(**more):
    """It needs langgraph 1.3."""
    from langgraph.channels.transcript import TranscriptChannel

    return TypedDict("TranscriptState", {"messages": Annotated[list, TranscriptChannel], **more}, total=False)


def echo(state):
    return {"messages": [AIMessage(f"re:{state['messages'][-1].content}")]}


def ask(state):
    """Interrupts when the last message is "ask"."""
    if state["messages"][-1].content == "ask":
        return {"messages": [AIMessage(interrupt("well?"))]}
    return echo(state)


def line(*nodes, state=State, **options):
    builder = StateGraph(state)
    names = [START, *(f"n{place}" for place in range(len(nodes)))]
    for before, name, node in zip(names, names[1:], nodes, strict=False):
        builder.add_node(name, node).add_edge(before, name)
    return builder.compile(**options)


def thread(thread_id="t", **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def say(content):
    return {"messages": [HumanMessage(content)]}


def long_text(number):
    return f"{number} {text('code', number * 1500, 1500)}"


def talk(app, turns, thread_id="t", start=0, words=str, **options):
    """Returns what the conversation holds if it began at turn 0."""
    for turn in range(start, start + turns):
        app.invoke(say(words(turn)), thread(thread_id), **options)
    return [said for turn in range(start + turns) for said in (words(turn), f"re:{words(turn)}")]


def contents(values):
    return [message.content for message in values.get("messages", [])]


def read(app, config="t"):
    return contents(app.get_state(thread(config) if isinstance(config, str) else config).values)


def history(app, thread_id="t"):
    """Each checkpoint's state by id, newest first."""
    return {s.config["configurable"]["checkpoint_id"]: s.values for s in app.get_state_history(thread(thread_id))}


class Paused:
    """A node that waits, when the last message is "slow", until the test lets it go."""

    def __init__(self):
        self.entered, self.release = threading.Semaphore(0), threading.Event()

    def __call__(self, state):
        if state["messages"][-1].content.startswith("slow"):
            release = self.release  # the test may now give the next run another
            self.entered.release()
            assert release.wait(60)
        return echo(state)

    def wait(self):
        assert self.entered.acquire(timeout=60)


class Awaited:
    """Calls an object's async twins from sync test code, each on a new event loop."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            result = getattr(self._target, f"a{name}")(*args, **kwargs)
            return [item async for item in result] if hasattr(result, "__aiter__") else await result

        return lambda *args, **kwargs: asyncio.run(call(*args, **kwargs))
