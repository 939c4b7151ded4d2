"""Whatever is done to a thread, each of its checkpoints reads as it does on the official saver in full mode."""

import operator
import os
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.checkpoint.sqlite import SqliteSaver as OfficialSqlite
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, Send, interrupt

from delta_savers import ThreadConflictError
from delta_savers._plans import run
from tests.conftest import LONG
from tests.support.graphs import Awaited, long_text, thread

KINDS = ["reply", "parallel", "send", "ask", "ask_beside", "remove", "edit", "clear", "overwrite", "sub", "sub_ask"]
durabilities = st.sampled_from(["async", "sync", "exit"])
picks = st.integers(0, 40)


class State(TypedDict, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    notes: Annotated[list[str], operator.add]
    kind: str
    turn: int


def reply(state, tag, content=""):
    name = f"{tag}-{state['turn']}"
    return AIMessage(f"{name} {content} after {len(state['messages'])}", id=name)


def build(pause):
    def ask(state):
        return {"messages": [reply(state, "ask", interrupt("well?"))], "notes": ["asked"]}

    def slow(state):
        pause()
        return {"messages": [reply(state, "slow")]}

    def route(state):
        if state["kind"] == "send":
            return [Send("worker", {**state, "kind": str(n)}) for n in range(3)]
        return {"parallel": ["left", "right"], "ask_beside": ["ask", "left"]}.get(state["kind"], state["kind"])

    def sub(*nodes):
        builder = StateGraph(State).add_sequence([(f"s{n}", node) for n, node in enumerate(nodes)])
        return builder.add_edge(START, "s0").compile()

    def inner(state):
        return {"messages": [reply(state, "inner")]}

    nodes = {
        "reply": lambda s: {"messages": [reply(s, "long", long_text(s["turn"])), reply(s, "short")]},
        "left": lambda s: {"messages": reply(s, "left"), "notes": [long_text(s["turn"])]},
        "right": lambda s: {"messages": [{"role": "ai", "content": "right", "id": f"right-{s['turn']}"}]},
        "worker": lambda s: {"messages": [reply(s, f"worker{s['kind']}")], "notes": [s["kind"]]},
        "remove": lambda s: {"messages": [RemoveMessage(m.id) for m in s["messages"][s["turn"] % 3 :: 4]]},
        "edit": lambda s: {"messages": [AIMessage("edited", id=m.id) for m in s["messages"][1:3]]},
        "clear": lambda s: {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), reply(s, "summary"), *s["messages"][-2:]]},
        "overwrite": lambda s: {"messages": Overwrite([*s["messages"][1:], reply(s, "over")]), "notes": Overwrite([])},
        "ask": ask,
        "slow": slow,
        "sub": sub(inner),
        "sub_ask": sub(inner, ask),
    }
    builder = StateGraph(State).add_node("done", lambda s: {"messages": [reply(s, "done")]}).add_edge("done", END)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(name, "done")
    return builder.add_conditional_edges(START, route).compile()


def plain(values):
    messages = [(type(m).__name__, m.id, m.content, m.additional_kwargs) for m in values.get("messages", [])]
    return {**values, "messages": messages}


class Side:
    """One saver's copy of the thread. Checkpoints are paired by the order in which they were made."""

    def __init__(self):
        self.entered, self.release = threading.Event(), threading.Event()
        self.release.set()
        self.graph = build(self.pause)

    def pause(self):
        if not self.entered.is_set():
            self.entered.set()
            assert self.release.wait(60)

    def snapshots(self):
        # The stub under a first exit-durability run has no counterpart in full mode.
        return [s for s in self.app.get_state_history(thread()) if s.metadata["step"] != -2][::-1]

    def at(self, pick):
        snapshots = self.snapshots()
        return thread() if pick is None or not snapshots else snapshots[pick % len(snapshots)].config

    def states(self):
        return [(plain(snapshot.values), snapshot.next) for snapshot in self.snapshots()]

    def head(self):
        """With what is pending applied, and with the subgraphs that are waiting."""
        snapshot = self.app.get_state(thread(), subgraphs=True)
        waiting = [task for task in snapshot.tasks if task.name in snapshot.next]
        inner = [plain(task.state.values) for task in waiting if task.state and task.state.metadata]
        return plain(snapshot.values), snapshot.next, inner


class Machine(RuleBasedStateMachine):
    def __init__(self, database, cache, tally):
        super().__init__()
        self.database, self.cache, self.tally = database, cache, tally
        self.ours, self.oracle, self.turns = Side(), Side(), 0
        self.connection = sqlite3.connect(":memory:", check_same_thread=False)
        official = OfficialMemory() if database.kind == "memory" else OfficialSqlite(self.connection)
        self.oracle.app = self.oracle.graph.copy({"checkpointer": official})

    def teardown(self):
        self.saver.delete_thread("t")
        self.database.close()
        self.connection.close()

    def worker(self):
        self.saver = self.database.open(cache=self.cache, snapshot_frequency=self.frequency)
        return self.saver.attach(self.ours.graph, ("messages", "notes"))

    @initialize(frequency=st.sampled_from([7, 1, 2, 3, 1000]), kind=st.sampled_from(KINDS), durability=durabilities)
    def start(self, frequency, kind, durability):
        self.frequency = frequency
        self.ours.app, self.other_worker = self.worker(), self.worker()
        self.turn(kind, durability, False)

    def input(self, kind):
        return {"messages": [HumanMessage(f"u{self.turns}", id=f"u{self.turns}")], "kind": kind, "turn": self.turns}

    def both(self, action, may_conflict=False):
        """Do `action` on both sides. After a conflict they differ, so both start on a new thread."""
        self.turns += 1
        before = self.ours.states()
        outcomes = []
        for side in (self.ours, self.oracle):
            try:
                outcomes.append(action(side))
            except ThreadConflictError:
                assert may_conflict
                assert [state for state, _ in self.ours.states()[: len(before)]] == [state for state, _ in before]
                self.tally["conflicts"] += 1
                self.saver.delete_thread("t")
                self.oracle.app.checkpointer.delete_thread("t")
                return
            except (ValueError, KeyError, RuntimeError) as error:
                outcomes.append(type(error))
        assert outcomes[0] == outcomes[1]
        self.tally["steps"] += 1

    def run(self, side, given, at=None, use_async=False, **options):
        app = Awaited(side.app) if use_async and side is self.ours else side.app
        values = app.invoke(given, side.at(at), **options) or {}
        values.pop("__interrupt__", None)
        return plain(values)

    @rule(kind=st.sampled_from(KINDS), durability=durabilities, use_async=st.booleans())
    def turn(self, kind, durability, use_async):
        self.both(lambda side: self.run(side, self.input(kind), None, use_async, durability=durability))

    @rule(kinds=st.lists(st.sampled_from(KINDS), min_size=2, max_size=4), durability=durabilities)
    def several_turns(self, kinds, durability):
        for kind in kinds:
            self.turn(kind, durability, False)

    @precondition(lambda self: self.oracle.app.get_state(thread()).interrupts)
    @rule(durability=durabilities, update=st.booleans(), use_async=st.booleans())
    def resume(self, durability, update, use_async):
        def command():
            return Command(resume="yes", update={"messages": self.input("")["messages"]} if update else None)

        self.both(lambda side: self.run(side, command(), None, use_async, durability=durability))

    @rule(pick=picks, update=st.booleans(), durability=durabilities)
    def resume_an_old_interrupt(self, pick, update, durability):
        if asked := [place for place, snapshot in enumerate(self.oracle.snapshots()) if snapshot.interrupts]:

            def command():
                return Command(resume="late", update={"messages": self.input("")["messages"]} if update else None)

            at = asked[pick % len(asked)]
            self.both(lambda side: self.run(side, command(), at, durability=durability), may_conflict=update)

    @rule(pick=picks, kind=st.sampled_from(KINDS), durability=durabilities)
    def fork(self, pick, kind, durability):
        self.both(lambda side: self.run(side, self.input(kind), pick, durability=durability))

    @precondition(lambda self: self.oracle.snapshots())
    @rule(pick=st.none() | picks, durability=durabilities)
    def replay(self, pick, durability):
        self.both(lambda side: self.run(side, None, pick, durability=durability))

    def update(self, side, how, at=None):
        values = {
            "add": ({"messages": self.input("")["messages"], "turn": self.turns}, "reply"),
            "as_ask": ({"messages": self.input("")["messages"], "turn": self.turns}, "ask"),
            "notes": ({"notes": ["note"], "turn": self.turns}, "done"),
            "overwrite": ({"messages": Overwrite(self.input("")["messages"])}, "done"),
            "copy": (None, "__copy__"),
            "end": (None, END),
        }
        side.app.update_state(side.at(at), *values[how])

    @precondition(lambda self: self.oracle.snapshots())
    @rule(pick=st.none() | picks, how=st.sampled_from(["add", "as_ask", "notes", "overwrite", "copy", "end"]))
    def update_state(self, pick, how):
        self.both(lambda side: self.update(side, how, pick))

    @rule(first=st.sampled_from(["sync", "exit"]), second=st.sampled_from(["async", "sync", "exit", "update"]))
    def overlap(self, first, second):
        def action(side):
            side.entered.clear()
            side.release.clear()
            with ThreadPoolExecutor(1) as pool:
                slow = pool.submit(self.run, side, self.input("slow"), durability=first)
                try:
                    assert side.entered.wait(60)
                    if second == "update":
                        self.update(side, "add")
                    else:
                        self.run(side, self.input("parallel"), durability=second)
                finally:
                    side.release.set()
                slow.result()

        self.both(action, may_conflict=first == "exit" or second in ("exit", "update"))

    @rule()
    def edit_what_was_read(self):
        for snapshot in [self.ours.app.get_state(thread()), *self.ours.snapshots()[-4:]]:
            for message in snapshot.values.get("messages", []):
                message.content = "scribbled"
                message.additional_kwargs["scribbled"] = True
            snapshot.values.get("notes", []).clear()

    @rule()
    def restart(self):
        self.ours.app = self.worker()

    @rule()
    def change_worker(self):
        self.ours.app, self.other_worker = self.other_worker, self.ours.app

    @rule()
    def lose_cache(self):
        run(self.ours.app.checkpointer.forget("t"))

    @invariant()
    def every_checkpoint_agrees(self):
        assert self.ours.head() == self.oracle.head()
        assert self.ours.states() == self.oracle.states()


@pytest.mark.timeout(0 if LONG else 300)
def test_delta_answers_equal_full_answers(db, cache, request):
    tally = Counter()
    examples = int(os.environ.get("EXAMPLES", 60 if LONG else 5))
    seeded = seed(f"{request.node.name}{os.environ.get('SEED', '')}")(lambda: Machine(db, cache, tally))
    run_state_machine_as_test(
        seeded, settings=settings(max_examples=examples, phases=[Phase.generate], stateful_step_count=12)
    )
    print(dict(tally))
    assert tally["steps"]
