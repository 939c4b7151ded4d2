"""The machine's graph. A turn's `kind` picks the nodes that run, and its `shape` is how they write messages."""

import copy
import operator
import threading
from collections import Counter
from contextvars import ContextVar
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, HumanMessage, RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, Send, interrupt

from tests.support.graphs import long_text

SHAPES = {
    "list": lambda text, name: [HumanMessage(text, id=name)],
    "message": lambda text, name: AIMessage(text, id=name),
    "no id": lambda text, name: [AIMessage(text)],
    "string": lambda text, name: text,
    "tuple": lambda text, name: ("user", text),
    "dict": lambda text, name: {"role": "assistant", "content": text, "id": name},
    "typed dict": lambda text, name: [{"type": "human", "content": [{"type": "text", "text": text}]}],
    "chunk": lambda text, name: AIMessageChunk(text, id=name),
    "mixed": lambda text, name: [("ai", text), text, text, ["user", text], AIMessageChunk(text, id=name)],
}
ASKING = ["ask", "ask_beside", "ask_vary", "sub_ask", "nested_ask", "kept_ask"]
KINDS = [
    *["reply", "burst", "parallel", "send", "command", "remove", "edit", "clear", "overwrite"],
    *["reducers", "vary", "flaky", "sub", "nested", "kept", *ASKING],
]


saves_in_background = ContextVar("saves_in_background", default=False)


def extend_in_place(groups, more):
    # In either mode, an edit would race with the save of the step before.
    groups = copy.deepcopy(groups) if saves_in_background.get() else groups
    for name, members in more.items():
        if name in groups:
            groups[name] += members
        else:
            groups[name] = members
    return groups


class Conversation(TypedDict, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    kind: str
    shape: str
    turn: int


class Noted(Conversation, total=False):
    notes: Annotated[list[str], operator.add]


class Remembering(Conversation, total=False):
    visits: Annotated[list[int], operator.add]


class State(Noted, total=False):
    facts: Annotated[dict, lambda facts, more: {**facts, **more}]
    groups: Annotated[dict, extend_in_place]
    events: Annotated[list, lambda events, more: events + (more if isinstance(more, list) else [more])]
    tags: Annotated[set, operator.or_]


DELTA_CHANNELS = ("messages", "notes", "visits", "facts", "groups", "events", "tags")


class NodeError(Exception):
    pass


def many(name, count):
    def message(number):
        if number % 2:
            call = {"name": "f", "args": {"rows": [number]}, "id": str(number)}
            return AIMessage("", id=f"{name}.{number}", tool_calls=[call])
        return HumanMessage(f"{name} {number}", id=f"{name}.{number}")

    return list(map(message, range(count)))


def for_reducers(turn):
    """A write to each channel with a custom reducer. Some look like messages, and some change type when stored."""
    return {
        "facts": [{"type": "system", "level": turn}, {"role": "user", "content": "x"}, {str(turn): [turn]}][turn % 3],
        "groups": {"all": [turn], str(turn % 2): [turn]},
        "events": [("step", turn), [turn, "listed"], "plain"][turn % 3],
        "tags": {turn, "tag"},
    }


class Nodes:
    """Counts each node's runs, and holds back the slow ones until they are let go."""

    def __init__(self):
        self.runs = Counter()
        self.gates = {}
        self.entered = threading.Semaphore(0)

    def ran(self, state, node):
        self.runs[node, state["turn"]] += 1
        return self.runs[node, state["turn"]]

    def says(self, state, node, content=""):
        self.ran(state, node)
        name = f"{node}-{state['turn']}"
        return {"messages": SHAPES[state["shape"]](f"{name} {content} after {len(state['messages'])}", name)}

    def saying(self, node):
        return lambda state: self.says(state, node)

    def ask(self, state):
        return self.says(state, "ask", interrupt("well?"))

    def vary(self, state):
        """Each run writes to other channels than the last, or in another order. Only the note stays the same."""
        attempt = self.ran(state, "attempt")
        said, noted = self.says(state, "vary", attempt), {"notes": ["varied"]}
        moved = {"shape": "list", "kind": state["kind"]} | noted
        return [noted, moved, said | noted, noted | said, said][(attempt - 1) % 5]

    def flaky(self, state):
        if self.ran(state, "try") == 1:
            raise NodeError
        return self.says(state, "flaky")

    def slow(self, state):
        if gate := self.gates.pop(state["turn"], None):
            self.entered.release()
            assert gate.wait(60)
        return self.says(state, "slow")

    def visit(self, state):
        return self.says(state, "visit", state["visits"]) | {"visits": [state["turn"]]}


def sequence(state, *nodes, output=None, **options):
    builder = StateGraph(state, output_schema=output)
    builder.add_sequence([(f"s{place}", node) for place, node in enumerate(nodes)])
    return builder.add_edge(START, "s0").compile(**options)


def route(state):
    if state["kind"] == "send":
        return [Send("worker", {**state, "kind": str(number)}) for number in range(3)]
    if state["kind"] == "send_kept":
        return [Send("kept", {**state, "turn": state["turn"] + offset}) for offset in (1, 2)]
    together = {"parallel": ["left", "right"], "ask_beside": ["ask", "beside"]}
    return together.get(state["kind"], state["kind"])


def build(nodes):
    def summarize(state):
        summary = AIMessage("summary", id=f"summary-{state['turn']}")
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), summary, *state["messages"][-40:][2:]]}

    asking = sequence(Conversation, nodes.saying("inner"), nodes.ask)
    middle = {
        "reply": lambda s: nodes.says(s, "reply", long_text(s["turn"])),
        "burst": lambda s: {"messages": many(f"burst-{s['turn']}", 35)},
        "left": lambda s: nodes.says(s, "left") | {"notes": [long_text(s["turn"])]} | for_reducers(s["turn"] + 1),
        # At an interrupt LangGraph applies these while it saves, so they go to no reducer that edits in place.
        "beside": lambda s: nodes.says(s, "beside") | {"notes": ["beside"], "events": ("beside", s["turn"])},
        "right": lambda s: nodes.says(s, "right") | for_reducers(s["turn"] + 2),
        "worker": lambda s: nodes.says(s, f"worker{s['kind']}") | {"notes": [s["kind"]]},
        "command": lambda s: Command(update=nodes.says(s, "command"), goto="right"),
        "remove": lambda s: {"messages": [RemoveMessage(m.id) for m in s["messages"][s["turn"] % 3 :: 4]]},
        "edit": lambda s: {"messages": [AIMessage(f"edit {s['turn']}", id=m.id) for m in s["messages"][1::33]]},
        "clear": summarize,
        "overwrite": lambda s: {"messages": Overwrite(s["messages"][1:]), "notes": Overwrite([])},
        "reducers": lambda s: for_reducers(s["turn"]),
        "vary": nodes.vary,
        "flaky": nodes.flaky,
        "slow": nodes.slow,
        "ask": nodes.ask,
        "ask_vary": lambda s: interrupt("well?") and nodes.vary(s),
        "sub": sequence(Noted, lambda s: nodes.says(s, "sub") | {"notes": ["sub"]}),
        "sub_ask": asking,
        "nested": sequence(Conversation, sequence(Conversation, nodes.saying("deep")), nodes.saying("outer")),
        "nested_ask": sequence(Conversation, nodes.saying("outer"), asking),
        "kept": sequence(Remembering, nodes.slow, nodes.visit, output=MessagesState, checkpointer=True),
        "kept_ask": sequence(Remembering, nodes.visit, asking, checkpointer=True),
    }
    builder = StateGraph(State)
    builder.add_node("done", lambda s: nodes.says(s, "done") | {"groups": {"all": [-s["turn"]]}})
    for name, node in middle.items():
        builder.add_node(name, node).add_edge(name, "done")
    return builder.add_conditional_edges(START, route).compile()
