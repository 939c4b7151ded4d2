"""The two copies of the thread, and how each is read so that they can be compared."""

import copy
from functools import cache

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from tests.machine.graph import DELTA_CHANNELS, Nodes, build, saves_in_background
from tests.support.graphs import Awaited, thread
from tests.support.wrappers import Forwarding, plain_walk

NAMESPACES = ("", "kept", "kept_ask")
UUID_LENGTH = 36


def plain(values):
    """A state, less the ids that were made up for messages that came without one."""
    messages = [
        (type(m), len(m.id) < UUID_LENGTH and m.id, m.content, m.additional_kwargs, vars(m).get("tool_calls"))
        for m in values.get("messages", [])
    ]
    return {name: value for name, value in values.items() if name != "__interrupt__"} | {"messages": messages}


def id_of(config):
    return config and config["configurable"]["checkpoint_id"]


def described(snapshots):
    """Each checkpoint's state, next nodes and parent. The two sides' are paired by the order of their making."""
    places = {id_of(snapshot.config): place for place, snapshot in enumerate(snapshots)}
    return [(plain(s.values), s.next, places.get(id_of(s.parent_config))) for s in snapshots]


def with_subgraphs(snapshot):
    waiting = [task.state for task in snapshot.tasks if task.name in snapshot.next]
    return plain(snapshot.values), snapshot.next, [with_subgraphs(s) for s in waiting if s and s.metadata]


class Side:
    def __init__(self):
        self.nodes = Nodes()
        self.graph = build(self.nodes)
        self.thread_id = "t"
        self.history = {ns: [] for ns in NAMESPACES}
        """The snapshots as of the last check, oldest first."""

    def read(self, app):
        def snapshots(ns):
            # The stub under a first exit-durability run has no counterpart in full mode.
            found = app.get_state_history(thread(self.thread_id, checkpoint_ns=ns))
            return [snapshot for snapshot in found if snapshot.metadata["step"] != -2][::-1]

        return {ns: snapshots(ns) for ns in NAMESPACES}

    def at(self, place):
        return thread(self.thread_id) if place is None else self.history[""][place].config

    def run(self, given, config, durability, use_async=False):
        saves_in_background.set(durability == "async")
        return plain((Awaited(self.app) if use_async else self.app).invoke(given, config, durability=durability) or {})

    def head(self):
        """With what is pending applied, and with the subgraphs that are waiting."""
        return with_subgraphs(self.app.get_state(self.at(None), subgraphs=True))


class Ours(Side):
    def __init__(self, database, cache, frequency):
        super().__init__()
        self.database, self.cache, self.frequency = database, cache, frequency
        self.app, self.other_worker = self.worker(), self.worker()
        self.official = None if database.kind == "memory" or database.compact else database.official()
        self.repacked = False
        """Whether the thread was put in the compact format, which the official savers cannot read."""

    def other_readers(self):
        readers = {"a plain walk": plain_walk(self.saver), "a forwarding saver": Forwarding(self.saver)}
        if self.official and not self.repacked:
            readers["the official saver"] = self.official
        return {name: self.app.copy({"checkpointer": saver}) for name, saver in readers.items()}

    def worker(self, mode="delta"):
        saver = self.database.open(mode, cache=self.cache, snapshot_frequency=self.frequency)
        return saver.attach(self.graph, DELTA_CHANNELS)

    @property
    def saver(self):
        return self.app.checkpointer


class DecodesMessagesOnce(JsonPlusSerializer):
    """Most of the machine's time would otherwise go to decoding the oracle's old checkpoints again."""

    def __init__(self):
        super().__init__()
        self.decoded = cache(super().loads_typed)

    def loads_typed(self, data):
        value = self.decoded(data)
        is_messages = isinstance(value, list) and value and isinstance(value[0], BaseMessage)
        return value.copy() if is_messages else super().loads_typed(data)


class Oracle(Side):
    def __init__(self):
        super().__init__()
        self.saver = OfficialMemory()
        reader = copy.copy(self.saver)
        reader.serde = DecodesMessagesOnce()
        self.app, self.reader = (self.graph.copy({"checkpointer": saver}) for saver in (self.saver, reader))

    def prune(self, keep_last):
        for checkpoints in self.saver.storage[self.thread_id].values():
            for checkpoint_id in sorted(checkpoints)[:-keep_last]:
                del checkpoints[checkpoint_id]
