"""What can be done to a thread, and what must hold afterwards."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage
from langgraph.errors import EmptyInputError, InvalidUpdateError
from langgraph.graph import END, START
from langgraph.types import Command, Overwrite

from tests.machine.graph import SHAPES, NodeError, for_reducers, many
from tests.machine.sides import NAMESPACES, Oracle, Ours, described, id_of, plain

UPDATES = ["add", "aside", "as_ask", "reducers", "overwrite", "copy", "end"]


class SecondCallOvertakes(BaseCallbackHandler):
    """Of two parallel calls of a subgraph, the second starts once the first is in its node, and ends before it."""

    raise_error = True

    def __init__(self, nodes, first, second):
        self.nodes, self.second, self.run_id = nodes, second, None
        self.gate = nodes.gates[first] = threading.Event()

    def on_chain_start(self, serialized, inputs, *, run_id, name=None, **_):
        if name == "kept" and inputs["turn"] == self.second:
            assert self.nodes.entered.acquire(timeout=60)
            self.run_id = run_id

    def on_chain_end(self, outcome, *, run_id, **_):
        if run_id == self.run_id:
            self.gate.set()

    on_chain_error = on_chain_end


class Machine:
    """Each public method but `step` and `close` is a rule. `at` is a checkpoint's place, or None for the head."""

    def __init__(self, database, cache, frequency, flush_redis=None):
        self.ours, self.oracle = Ours(database, cache, frequency), Oracle()
        self.flush_redis = flush_redis
        self.turns, self.longest = 0, 0
        self.tally = Counter()
        self.first_read = {}

    def step(self, rule, *arguments):
        self.turns += 11
        getattr(self, rule)(*arguments)
        self._check()

    def close(self):
        self.ours.saver.delete_thread(self.ours.thread_id)
        self.ours.database.close()

    def _check(self):
        ours, oracle = self.ours, self.oracle
        assert ours.nodes.runs == oracle.nodes.runs
        assert ours.head() == oracle.head()
        oracle.history = oracle.read(oracle.reader)
        ours.history = self._agrees(ours.app)
        self._other_readers_agree()
        for snapshot in ours.history[""]:
            state, ids = plain(snapshot.values), [message.id for message in snapshot.values.get("messages", [])]
            first_state, first_ids = self.first_read.setdefault(id_of(snapshot.config), (state, ids))
            # In either mode, a `Command`'s update shows in the checkpoint that it was sent to.
            assert ids == first_ids or state != first_state
            self.longest = max(self.longest, len(ids))

    def _agrees(self, app):
        history = self.ours.read(app)
        for ns in NAMESPACES:
            found, expected = described(history[ns]), described(self.oracle.history[ns])
            for place, (have, want) in enumerate(zip(found, expected, strict=True)):
                assert have == want, f"checkpoint {place} of namespace {ns!r}"
        return history

    def _other_readers_agree(self):
        """By id, since the official savers list hidden parents too."""
        for name, app in self.ours.other_readers().items():
            for ns in NAMESPACES:
                for place, ours in enumerate(self.ours.history[ns]):
                    # `get_state` applies pending writes only to a head that is not asked for by id.
                    found, expected = app.get_state(ours.config), self.oracle.history[ns][place]
                    have, want = ((plain(snapshot.values), snapshot.next) for snapshot in (found, expected))
                    assert have == want, f"checkpoint {place} of namespace {ns!r}, through {name}"

    def _both(self, action):
        """Only an action that returns and saves a checkpoint counts as progress."""
        outcomes, head = [], self.oracle.saver.get_tuple(self.oracle.at(None))
        for side in (self.ours, self.oracle):
            try:
                outcomes.append(action(side))
            except (NodeError, EmptyInputError, InvalidUpdateError, KeyError, ValueError) as error:
                outcomes.append(type(error))
        assert outcomes[0] == outcomes[1]
        if isinstance(outcomes[0], type):
            self.tally["raised"] += 1
        else:
            moved = self.oracle.saver.get_tuple(self.oracle.at(None)).config != (head and head.config)
            self.tally["progress" if moved else "idle"] += 1

    def _message(self, shape, offset=0):
        name = f"u{self.turns + offset}"
        return {"messages": SHAPES[shape](name, name)}

    def _input(self, kind, shape, offset=0):
        return self._message(shape, offset) | {"kind": kind, "shape": shape, "turn": self.turns + offset}

    def turn(self, kind, shape, durability, use_async=False, at=None):
        self._both(lambda side: side.run(self._input(kind, shape), side.at(at), durability, use_async))

    def paste(self, count, durability):
        """A turn whose input is a long conversation."""

        def action(side):
            given = self._input("reply", "list") | {"messages": many(f"u{self.turns}", count)}
            return side.run(given, side.at(None), durability)

        self._both(action)

    def resume(self, shape, durability, use_async=False, at=None):
        """With a `shape`, the command also writes a message."""

        def action(side):
            command = Command(resume=f"answer {self.turns}", update=shape and self._message(shape))
            return side.run(command, side.at(at), durability, use_async)

        self._both(action)

    def replay(self, durability, at=None):
        start = self.oracle.history[""][-1 if at is None else at]
        if start.parent_config is None and start.next == ("kept_ask",) and start.metadata["source"] == "loop":
            at = None  # by id, LangGraph's two modes differ on any saver: see docs/guarantees.md
        self._both(lambda side: side.run(None, side.at(at), durability))

    def _update(self, side, how, shape, at=None):
        given = self._input("reply", shape, 9)
        values, as_node = {
            "add": (given, "reply"),
            "aside": (self._message(shape), START),
            "as_ask": (given, "ask"),
            "reducers": (given | for_reducers(self.turns), "done"),
            "overwrite": ({"messages": Overwrite([HumanMessage("over", id=f"u{self.turns}")])}, "done"),
            "copy": (None, "__copy__"),
            "end": (None, END),
        }[how]
        side.app.update_state(side.at(at), values, as_node)

    def update_state(self, how, shape, at=None):
        self._both(lambda side: self._update(side, how, shape, at))

    def overlap(self, durabilities, meanwhile, shape):
        """Runs wait in a node, one for each durability, while another run or an update goes by."""

        def action(side):
            gates, waiting = [threading.Event() for _ in durabilities], []
            with ThreadPoolExecutor(len(gates)) as pool:
                try:
                    for offset, (gate, durability) in enumerate(zip(gates, durabilities, strict=True), 1):
                        side.nodes.gates[self.turns + offset] = gate
                        given = self._input("slow", shape, offset)
                        waiting.append(pool.submit(side.run, given, side.at(None), durability))
                        assert side.nodes.entered.acquire(timeout=60), waiting[-1].exception(0)
                    if meanwhile == "update":
                        self._update(side, "add", shape)
                    else:
                        side.run(self._input("parallel", shape), side.at(None), meanwhile)
                    return [gate.set() or run.result() for gate, run in zip(gates, waiting, strict=True)]
                finally:
                    for gate in gates:
                        gate.set()

        self._both(action)

    def send_to_one_subgraph(self, shape, durability):
        """Both calls build on the same checkpoints. A replay would race, so the turn's history is then pruned."""

        def action(side):
            order = SecondCallOvertakes(side.nodes, self.turns + 1, self.turns + 2)
            return side.run(self._input("send_kept", shape), side.at(None) | {"callbacks": [order]}, durability)

        self._both(action)
        self._check()
        self.prune(1)

    def _operated(self):
        assert self.ours.saver.verify([self.ours.thread_id]) == []
        self.tally["operations"] += 1

    def prune(self, keep_last):
        self.ours.saver.prune([self.ours.thread_id], keep_last=keep_last)
        self.oracle.prune(keep_last)
        self._operated()

    def convert(self, head_only):
        """A worker in full mode can then read the thread. The next turn makes it delta again."""
        self.ours.saver.convert(self.ours.thread_id, self.ours.graph, head_only=head_only)
        if head_only:
            self.oracle.prune(1)
            self.oracle.history = self.oracle.read(self.oracle.reader)
        self._agrees(self.ours.worker("full"))
        self._operated()

    def repack(self, compact):
        self.ours.saver.repack(self.ours.thread_id, compact)
        self.ours.repacked = compact
        self._operated()

    def copy_thread(self):
        """Go on with the copy, which must need nothing of the original."""
        source, target = self.ours.thread_id, f"t{self.turns}"
        self.ours.saver.copy_thread(source, target)
        self.ours.saver.delete_thread(source)
        self.ours.thread_id = target
        self._operated()

    def edit_what_was_read(self):
        for snapshot in [self.ours.app.get_state(self.ours.at(None)), *self.ours.read(self.ours.app)[""][-4:]]:
            for message in snapshot.values.get("messages", []):
                message.content = "scribbled"
                message.additional_kwargs["scribbled"] = True
                for call in getattr(message, "tool_calls", ()):
                    call["args"]["rows"].clear()
            for value in [*snapshot.values.get("groups", {}).values(), *snapshot.values.values()]:
                if isinstance(value, list | dict | set):
                    value.clear()

    def restart(self):
        """A new worker, whose cache is empty."""
        if self.flush_redis:
            self.flush_redis()
        self.ours.app = self.ours.worker()

    def change_worker(self):
        self.ours.app, self.ours.other_worker = self.ours.other_worker, self.ours.app
