"""Whatever an official saver accepts, ours accepts, with the same result.

The exceptions are those that docs/switching.md lists. Each is made only on the store that it concerns.
"""

import itertools

from hypothesis import given, note, settings
from hypothesis import strategies as st
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple

from tests.conftest import EFFORT
from tests.support import calls
from tests.support.calls import of
from tests.support.graphs import Awaited


def address(config):
    """An id that is not a string is passed through `str`."""
    names = config and config["configurable"]
    return names and (str(names["thread_id"]), names.get("checkpoint_ns", ""), names["checkpoint_id"])


def exactly(value):
    """A form in which 1, 1.0 and True differ, and the order of a dict does not count."""
    if isinstance(value, CheckpointTuple):
        config, checkpoint, metadata, parent, writes = value
        return address(config), exactly(checkpoint), exactly(metadata), address(parent), exactly(writes)
    if isinstance(value, dict):
        return {repr(key): exactly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(exactly, value))
    return repr(value)


def by_namespace(found):
    return sorted(map(exactly, found), key=lambda each: each[0][:2])


RESULTS = {
    "put": address,
    "list": lambda found: [exactly(each) for each in found],
    "prune": lambda _: None,
    "get_next_version": lambda version: int(version.partition(".")[0]),
}

# What an official saver, or a checkpoint's JSON, gives back as something else.
CHANGED_VALUES = {"memory": [], "sqlite": [bytearray(b"x")], "postgres": [-0.0, 1e20]}
CHANGED_JSON = {"memory": [{1: 2}], "sqlite": [], "postgres": []}


class Calls:
    """Draws calls, and makes each on both savers."""

    def __init__(self, kind, official, ours, ungated, draw):
        self.kind, self.official, self.ours, self.ungated, self.draw = kind, official, ours, ungated, draw
        self.values = of(calls.without(calls.VALUES, CHANGED_VALUES[kind]))
        self.json_values = of(calls.without(calls.JSON_VALUES, CHANGED_JSON[kind]))
        self.keys = of([key for key in calls.KEYS if (kind, key) != ("postgres", "writes")])
        self.thread_ids = draw(st.lists(of(calls.THREAD_IDS), min_size=1, max_size=2, unique=True))
        self.namespaces = draw(st.lists(of(calls.NAMESPACES), min_size=1, max_size=2))
        # The official Postgres saver loses a value whose version is a whole float.
        forms = [form for form in calls.VERSION_FORMS if (kind, form) != ("postgres", float)]
        self.version, self.numbers = draw(of(forms)), itertools.count(1)
        self.saved, self.put_under, self.accepted = [], {}, []

    def both(self, method, *args, result=None, on=None, **kwargs):
        note(f"{method}(*{args}, **{kwargs})")
        result = result or RESULTS.get(method, exactly)
        try:
            expected = result(getattr(self.official, method)(*args, **kwargs))
        except Exception:
            return False
        ours = on or self.ours
        ours = Awaited(ours) if method != "get_next_version" and self.draw(st.booleans()) else ours
        assert result(getattr(ours, method)(*args, **kwargs)) == expected
        self.accepted.append(method)
        return True

    def place(self):
        return {"thread_id": self.draw(of(self.thread_ids)), "checkpoint_ns": self.draw(of(self.namespaces))}

    def existing(self):
        return self.draw(of(self.saved))[0] if self.saved else self.anywhere()

    def anywhere(self):
        return self.place() | {"checkpoint_id": self.draw(of(calls.CHECKPOINT_IDS))}

    def to_read(self):
        names = self.anywhere() if self.draw(st.integers(0, 3)) == 3 else self.existing()
        left_out = self.draw(st.sets(of(["checkpoint_ns", "checkpoint_id"])))
        return {"configurable": {name: value for name, value in names.items() if name not in left_out}}

    def put(self):
        """A parent is one that exists, and a checkpoint that is saved again keeps the parent that it had."""
        draw = self.draw
        names, parent = draw(of([*self.saved[::-1], None])) or (self.place(), {})
        at = names | {"checkpoint_id": draw(of(calls.CHECKPOINT_IDS))}
        if self.put_under.setdefault(repr(at), names) != names:
            return
        changed = draw(st.dictionaries(of(calls.CHANNELS), self.values, max_size=3))
        new_versions = dict.fromkeys(changed, self.version(next(self.numbers)))
        checkpoint = {
            "v": draw(of([4, 4, 4, 2])),
            "id": at["checkpoint_id"],
            "ts": "2025-01-02T03:04:05+00:00",
            "channel_values": parent.get("channel_values", {}) | changed,
            "channel_versions": parent.get("channel_versions", {}) | new_versions,
            "versions_seen": {"node": new_versions},
            "updated_channels": draw(of([None, list(changed)])),
        }
        entries = st.dictionaries(self.keys.filter(lambda key: key != "thread_id"), calls.config_values, max_size=2)
        config = {"configurable": draw(entries) | names, "metadata": draw(entries)}
        metadata = draw(st.dictionaries(self.keys, self.json_values | of(["a\0b", "\0"]), max_size=4))
        if self.both("put", config, checkpoint, metadata, new_versions):
            self.saved = [*(each for each in self.saved if each[0] != at), (at, checkpoint)]

    def put_writes(self):
        """A task may write before its checkpoint is saved, and again when it is retried."""
        config = {"configurable": self.anywhere() if self.draw(st.integers(0, 3)) == 3 else self.existing()}
        task, channels = self.draw(of(calls.TASKS)), self.draw(calls.written_channels)
        for _ in range(self.draw(of([1, 2]))):
            writes = [(channel, self.draw(self.values)) for channel in channels]
            if self.both("put_writes", config, writes, *task):
                # The official SQL savers replace an error or the like only if it comes alone. We follow the memory one.
                self.official.put_writes(config, [write for write in writes if write[0] in WRITES_IDX_MAP], *task)

    def get_tuple(self):
        self.both(self.draw(of(["get_tuple", "get"])), self.to_read())

    def list(self):
        draw = self.draw
        stored = [{key: value} for found in self.official.list(None) for key, value in found.metadata.items()]
        stored.sort(key=repr)
        filter = draw(of([*stored, None]) | st.dictionaries(self.keys, self.json_values, max_size=2))
        before = self.to_read() if draw(st.integers(0, 3)) == 3 else None
        if before and "checkpoint_id" not in before["configurable"] and self.kind != "memory":
            before = None  # the official SQL savers compare with NULL, and so list nothing
        if filter and self.kind != "postgres":
            # For one official saver a dotted key is only a path, and for the other only a key. SQLite's finds no "é".
            filter = {k: v for k, v in filter.items() if "." not in k and (self.kind, v) != ("sqlite", ["é"])}
        config = self.to_read() if draw(st.booleans()) else None
        self.listed(config, filter=filter, before=before, limit=draw(calls.limits))

    def listed(self, config, **options):
        """Nothing settles the order of equal ids. The official memory saver goes through one namespace at a time."""
        ids = [names["checkpoint_id"] for names, _ in self.saved]
        in_one_namespace = config and "checkpoint_ns" in config["configurable"]
        if in_one_namespace or (len(set(ids)) == len(ids) and self.kind != "memory"):
            self.both("list", config, **options)
        else:
            self.both("list", config, result=by_namespace, **options | {"limit": None})

    def get_delta_channel_history(self):
        """Of a checkpoint that exists, and of channels whose writes it took, as far as versions can tell."""
        if not self.saved:
            return
        names, checkpoint = self.draw(of(self.saved))
        parent = next((held for at, held in self.saved if at == self.put_under[repr(names)]), None)
        versions, before = checkpoint["channel_versions"], parent["channel_versions"] if parent else {}
        taken = [
            name
            for name in calls.CHANNELS
            if name not in versions or before.get(name, versions[name]) != versions[name]
        ]
        config = {"configurable": names}
        self.both("get_delta_channel_history", config=config, channels=self.draw(st.lists(of(taken))), on=self.ungated)

    def get_next_version(self):
        self.both("get_next_version", self.draw(of([None, self.version(9)])), None)

    def remove(self):
        thread_id = self.draw(of(self.thread_ids))
        if strategy := self.draw(of([None, "keep_latest", "delete"])):
            self.both("prune", [thread_id], strategy=strategy)
        else:
            self.both("delete_thread", thread_id)
        left = {address(found.config) for found in self.official.list(None)}
        self.saved = [each for each in self.saved if address({"configurable": each[0]}) in left]


METHODS = [
    *["put", "put_writes", "list"] * 3,
    *["get_tuple", "get_tuple", "get_delta_channel_history", "get_next_version", "remove"],
]


def test_generated_calls_give_the_official_results(db, new_database):
    official, ours, accepted = new_database(db.kind).official(), db.open("full"), []
    ungated = db.open("delta", cache=None)

    @settings(max_examples=40 * EFFORT)
    @given(st.data())
    def check(data):
        both = Calls(db.kind, official, ours, ungated, data.draw)
        try:
            for method in ["put", *data.draw(st.lists(of(METHODS), min_size=8, max_size=16))]:
                getattr(both, method)()
            for thread_id in both.thread_ids:
                both.listed({"configurable": {"thread_id": thread_id}})
        finally:
            for saver in (official, ours):
                for thread_id in both.thread_ids:
                    saver.delete_thread(thread_id)
        accepted.extend(both.accepted)

    check()
    assert min(map(accepted.count, ["put", "put_writes", "list"])) >= 30
