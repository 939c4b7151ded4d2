"""Odd but legal arguments for a saver's methods. The pools are small, so that calls meet each other's rows.

Nothing here is past the limits in docs/guarantees.md, or looks like a delta checkpoint to the gate.
"""

import datetime
import decimal
import uuid

from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage

of = st.sampled_from

THREAD_IDS = ["t", "T", "", " ", "a'; --", "%s?", "é", "🙂" * 256, 7, uuid.UUID(int=1)]
NAMESPACES = ["", "", "sub", "sub:1|deep:2", "%", "é"]
CHECKPOINT_IDS = ["1", "10", "2", "a", "B", "é", "'", "00000000-1", "1f0a6c2e-0000-6000-8000-000000000000", "z" * 256]
CHANNELS = ["a", "messages", "", "a.b", "'\"", "é", "branch:to:x", "__start__", "__pregel_tasks"]
SPECIAL_CHANNELS = ["__error__", "__interrupt__", "__resume__", "__scheduled__"]
KEYS = ["k", "step", "source", "run_id", "a", "a.b", "a-b", "", "'", "é", "__hidden", "thread_id", "writes"]
VERSION_FORMS = [lambda number: f"{number:032}.0.5", int, str, lambda number: number + 0.5, float]
SCALARS = [None, True, False, 0, 1, -1, 1.0, 0.5, 1e20, 2**63 - 1, "", "1", "x", "%", "é", "\\u0000", "null", "[1]"]

JSON_VALUES = [*SCALARS, [], {}, [1], [1, 2], (1, 2), ["é"], {1: 2}, {"b": 1}, {"b": 1, "c": None}, {"c": None, "b": 1}]
config_values = of([*SCALARS, "a\0b", "\0", [1], b"x", object()])
limits = of([None, None, None, 0, 1, 2, 100, 2**62, -1, True, 2.0, "2"])

VALUES = [
    *SCALARS,
    *["a\0b", "\n", "long " * 400, -0.0, float("inf"), bytearray(b"x"), 2**64 - 1, b"", b"\0" * 2000],
    *[[], {}, (1, (2,)), {1, 2}, frozenset("a"), {1: "a", None: "b"}, {"\0": [None]}, list(range(50))],
    *[uuid.UUID(int=2), decimal.Decimal("1.10"), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)],
    *[ValueError("failed"), HumanMessage("hi"), [AIMessage(str(n), id=str(n)) for n in range(40)]],
]
written_channels = st.lists(of(CHANNELS) | of(SPECIAL_CHANNELS), max_size=3)
TASKS = [("task",), ("Task", ""), ("", "~__pregel_pull, a"), ("é'", "~__pregel_pull, B"), (str(uuid.UUID(int=0)), "é")]


def without(pool, left_out):
    """By `repr`, since -0.0 equals 0."""
    return [value for value in pool if repr(value) not in map(repr, left_out)]
