"""What is compared."""

from benchmarks.measure import Case

ALL = ("sqlite", "postgres", "memory")
# Of the official savers, only the one in memory stores a `TranscriptChannel`.
_TRANSCRIPT = {"workload": "transcript", "frequency": None, "against_memory": True, "stores": ALL}
_FIRST_TEN = {"turns": 0, "timed": 10, "threads": 50}


def _turns(label, **settings):
    return [Case(f"invoke, {label}", **settings), Case(f"ainvoke, {label}", use_async=True, **settings)]


SPEED = [
    *_turns("delta at 10"),
    *_turns("delta at 50", frequency=50),
    *_turns("delta at 10, compact", compact=True),
    *_turns("delta at 10, LangGraph's reducer", attached=False),
    Case("invoke, full", frequency=None, timed=40, seeded=170),
    Case("invoke, full, compact", frequency=None, compact=True, timed=40, seeded=170),
    Case("create_agent, delta at 10", workload="create_agent"),
    Case("Deep Agents, compact", workload="deep_agent", frequency=50, timed=50, compact=True),
    Case("get_state, warm", "get_state"),
    Case("get_state, new saver", "cold_state"),
    Case("get_state_history(limit=20)", "history"),
    *_turns("first 10 turns", **_FIRST_TEN),
    *_turns("first 10 turns, compact", compact=True, **_FIRST_TEN),
    Case("in memory, invoke", stores=("memory",)),
]

# Each of a turn's two calls of the model takes 50 ms.
FELT = [
    Case("delta at 10", "added", workload="slow_chat", use_async=True, seeded=145),
    Case("full, compact", "added", workload="slow_chat", use_async=True, seeded=145, frequency=None, compact=True),
]

# 64 conversations at once, from their first turn to their twelfth.
_BUSY = {"measure": "conversations", "threads": 64, "turns": 12, "use_async": True}
BUSY = [
    Case(
        f"64 conversations, {mode}, {route}{away}",
        frequency=frequency,
        given=given,
        delay=bool(away),
        stores=stores,
        **_BUSY,
    )
    for away, stores in [("", ("sqlite", "postgres")), (", 1 ms away", ("postgres",))]
    for mode, frequency in [("full", None), ("delta", 10)]
    for route, given in [("by address", False), ("given", True)]
] + [
    Case("64 conversations, delta, compact", compact=True, stores=("postgres",), **_BUSY),
    Case("2,000 parallel Sends", workload="sends", turns=0, timed=3, use_async=True),
]

UNTUNED = [
    Case("2,000 turns, delta at 50", frequency=50, turns=2000, seeded=1970, timed=40),
    Case("2,000 turns, delta at 50, compact", frequency=50, turns=2000, seeded=1970, timed=40, compact=True),
    Case("transcript, 200 turns, against memory", seeded=170, timed=40, **_TRANSCRIPT),
    Case("transcript, 2,000 turns, against memory", turns=2000, seeded=1990, timed=10, **_TRANSCRIPT),
    Case("100 KB messages", workload="big_messages", turns=60, timed=40),
    Case("100 KB messages, compact", workload="big_messages", turns=60, timed=40, compact=True),
    Case("images", workload="images", turns=100, timed=50),
    Case("last 200 messages", workload="window", turns=120),
    Case("last 200 messages, full, compact", workload="window", turns=120, frequency=None, compact=True),
    Case("pydantic state", workload="pydantic"),
    Case("pydantic state, full, compact", workload="pydantic", frequency=None, compact=True),
    Case("50 parallel nodes", workload="fan_out", turns=30, timed=40),
    Case("32 threads, ainvoke", "concurrent", threads=32, timed=10, use_async=True),
    Case("32 threads, thread pool", "concurrent", threads=32, timed=10),
    Case("1,000 threads", threads=1000, seeded=196, timed=2),
    Case("1,000 short threads", threads=1000, turns=4, timed=2),
    Case("a million checkpoints", crowd=1_000_000),
    Case("1 ms away", delay=True, stores=("postgres",)),
    Case("1 ms away, first 10 turns", delay=True, stores=("postgres",), **_FIRST_TEN),
    Case("two processes, Redis", "alternating", cache="redis"),
    Case("durability=sync", durability="sync"),
    Case("durability=exit", durability="exit"),
    Case("first 10 turns, durability=sync", durability="sync", **_FIRST_TEN),
    Case("given a connection", given=True),
    Case("given a connection, first 10 turns", given=True, **_FIRST_TEN),
    Case("GatedSaver, no cache", gated=True),
    Case("turns 20 to 30, compact", turns=25, timed=10, threads=12, compact=True),
    Case("turns 50 to 60, compact", turns=55, timed=10, threads=12, compact=True),
    Case("new saver, compact", "cold_state", compact=True),
    Case("new saver, full, compact", "cold_state", frequency=None, compact=True),
    Case("floor: no saver work at all", floor="shared"),
    Case("floor: only new message objects", floor="copies"),
]

_SIZES = {"measure": "sizes", "compact": True, "stores": ALL}
SIZE = [
    Case("chat, 200 turns, full", frequency=None, **_SIZES),
    Case("chat, 200 turns, delta at 10", **_SIZES),
    Case("chat, 1,000 turns, delta at 50", frequency=50, turns=1000, **_SIZES),
    Case("Deep Agents, 200 turns", workload="deep_agent", frequency=50, **_SIZES),
    Case("chat, 200 turns, delta at 10, not compact", "sizes", stores=ALL),
]

# Ours alone, at 200 turns and at 2,000.
GROWTH = [Case("full", frequency=None, turns=2000, **_SIZES), Case("delta at 10", turns=2000, **_SIZES)]
