"""What is compared. A target is the official saver's time, or bytes, over ours."""

from benchmarks.measure import Case

ALL = ("sqlite", "postgres", "memory")
# Of the official savers, only the one in memory stores a `TranscriptChannel`.
_TRANSCRIPT = {"workload": "transcript", "frequency": None, "against_memory": True, "stores": ALL}
_FIRST_TEN = {"turns": 0, "timed": 10, "threads": 100}


def _turns(label, target, **settings):
    return [Case(f"invoke, {label}", target, **settings), Case(f"ainvoke, {label}", target, use_async=True, **settings)]


SPEED = [
    *_turns("delta at 10", 3),
    *_turns("delta at 50", 3, frequency=50),
    *_turns("delta at 10, compact", 3, compact=True),
    *_turns("delta at 50, compact", 3, frequency=50, compact=True),
    Case("invoke, full", 2, frequency=None, timed=60),
    Case("invoke, full, compact", 6, frequency=None, compact=True, timed=60),
    Case("create_agent, delta at 10", 3, workload="create_agent"),
    Case("Deep Agents", 2, workload="deep_agent", frequency=50, timed=50),
    Case("Deep Agents, compact", 2, workload="deep_agent", frequency=50, timed=50, compact=True),
    Case("get_state, warm", 4, "get_state"),
    Case("get_state, new saver", 2.5, "cold_state"),
    Case("get_state_history(limit=20)", 5, "history"),
    Case("two processes, Redis", 2, "alternating", cache="redis"),
    Case("32 threads, ainvoke", 2, "concurrent", threads=32, timed=10, use_async=True),
    Case("32 threads, thread pool", 2, "concurrent", threads=32, timed=10),
    Case("first 10 turns", 1.3, **_FIRST_TEN),
    Case("in memory, invoke", 2.5, stores=("memory",)),
    Case("in memory, history", 2.5, "history", stores=("memory",)),
    Case("GatedSaver, no cache", 0.97, gated=True, timed=200),
    Case("floor: no saver work at all", 0, floor="shared"),
    Case("floor: only new message objects", 0, floor="copies"),
]

# 64 conversations at once, from their first turn to their twelfth.
_BUSY = {"measure": "conversations", "threads": 64, "turns": 12, "use_async": True}
BUSY = [
    Case(
        f"64 conversations, {mode}, {route}{away}",
        1,
        frequency=frequency,
        given=given,
        delay=bool(away),
        stores=stores,
        **_BUSY,
    )
    for away, stores in [("", ("sqlite", "postgres")), (", 1 ms away", ("postgres",))]
    for mode, frequency in [("full", None), ("delta", 10)]
    for route, given in [("by address", False), ("given", True)]
] + [Case("2,000 parallel Sends", 1, workload="sends", turns=0, timed=3, use_async=True)]

# The target for each of these is to be no slower than the official saver.
UNTUNED = [
    Case("2,000 turns, delta at 50", 1, frequency=50, turns=2000, seeded=1970, timed=40),
    Case("2,000 turns, delta at 50, compact", 1, frequency=50, turns=2000, seeded=1970, timed=40, compact=True),
    Case("transcript, 200 turns, against memory", 1, seeded=170, timed=40, **_TRANSCRIPT),
    Case("transcript, 2,000 turns, against memory", 1, turns=2000, seeded=1990, timed=10, **_TRANSCRIPT),
    Case("100 KB messages", 1, workload="big_messages", turns=60, timed=40),
    Case("100 KB messages, compact", 1, workload="big_messages", turns=60, timed=40, compact=True),
    Case("images", 1, workload="images", turns=100, timed=50),
    Case("last 200 messages", 1, workload="window", turns=120),
    Case("last 200 messages, full, compact", 1, workload="window", turns=120, frequency=None, compact=True),
    Case("pydantic state", 1, workload="pydantic"),
    Case("pydantic state, full, compact", 1, workload="pydantic", frequency=None, compact=True),
    Case("50 parallel nodes", 1, workload="fan_out", turns=30, timed=40),
    Case("1,000 threads", 1, threads=1000, seeded=196, timed=2),
    Case("1,000 short threads", 1, threads=1000, turns=4, timed=2),
    Case("a million checkpoints", 1, crowd=1_000_000),
    Case("1 ms away", 1, delay=True, stores=("postgres",)),
    Case("1 ms away, Redis", 1, delay=True, cache="redis", stores=("postgres",)),
    Case("1 ms away, no cache", 1, delay=True, cache=None, stores=("postgres",)),
    Case("two processes, no cache", 1, "alternating", cache=None),
    Case("durability=sync", 1, durability="sync"),
    Case("durability=exit", 1, durability="exit"),
    Case("first 10 turns, ainvoke", 1, use_async=True, **_FIRST_TEN),
    Case("first 10 turns, compact", 1, compact=True, **_FIRST_TEN),
    Case("first 10 turns, compact, ainvoke", 1, compact=True, use_async=True, **_FIRST_TEN),
    Case("first 10 turns, durability=sync", 1, durability="sync", **_FIRST_TEN),
    Case("first 10 turns, durability=sync, compact", 1, durability="sync", compact=True, **_FIRST_TEN),
    Case("given a connection", 1, given=True, stores=("sqlite",)),
    Case("given a connection, first 10 turns", 1, given=True, stores=("sqlite",), **_FIRST_TEN),
    Case("turns 20 to 30, compact", 1, turns=25, timed=10, threads=50, compact=True),
    Case("turns 50 to 60, compact", 1, turns=55, timed=10, threads=12, compact=True),
    Case("turns 50 to 60, compact, ainvoke", 1, turns=55, timed=10, threads=12, compact=True, use_async=True),
    Case("new saver, compact", 1, "cold_state", compact=True),
    Case("new saver, full, compact", 1, "cold_state", frequency=None, compact=True),
]


def _size(name, sqlite, postgres, **settings):
    return [
        Case(name, target, "sizes", compact=True, stores=(store,), **settings)
        for store, target in zip(ALL, (sqlite, postgres, sqlite), strict=True)
    ]


SIZE = [
    *_size("chat, 200 turns, full", 100, 30, frequency=None),
    *_size("chat, 200 turns, delta at 10", 12, 4),
    *_size("chat, 1,000 turns, delta at 50", 12, 6, frequency=50, turns=1000),
    *_size("Deep Agents, 200 turns", 10, 4, workload="deep_agent", frequency=50),
    Case("create_agent, 200 turns, delta at 10", 1, "sizes", workload="create_agent", compact=True, stores=ALL),
    Case("chat, 200 turns, delta at 10, not compact", 1, "sizes", stores=ALL),
]

# Ours alone: the bytes at 2,000 turns over those at 200 may not pass the target.
GROWTH = [
    Case("full", 11, "sizes", frequency=None, turns=2000, compact=True, stores=ALL),
    Case("delta at 10", 11, "sizes", turns=2000, compact=True, stores=ALL),
]
