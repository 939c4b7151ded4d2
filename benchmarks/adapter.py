"""A late delta turn behind the adapter that LangGraph's server puts around a saver: `python -m benchmarks.adapter`."""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from itertools import product

from benchmarks import savers
from benchmarks.workloads import chat, fingerprint, question
from tests.support import servers

SPAWN = multiprocessing.get_context("spawn")
# The timed turns lie around turn 200, and span whole cycles between snapshots. The sides take a batch each in turn.
TURNS, TIMED, BATCH = 225, 50, 5


def adapted(saver):
    # The server's settings are read at import. The adapter uses neither of these.
    os.environ.setdefault("DATABASE_URI", ":memory:")
    os.environ.setdefault("REDIS_URI", "fake")
    from langgraph_api._checkpointer._adapter import CheckpointerCapabilities, _CustomCheckpointerAdapter

    return _CustomCheckpointerAdapter(saver, CheckpointerCapabilities.from_type(type(saver)))


async def converse(database, is_ours, frequency, pipe):
    opened = nullcontext(savers.ours(database, mode="delta")) if is_ours else savers.official(database, True)
    async with opened as saver:
        app, seconds = chat(frequency).copy({"checkpointer": saver}), []
        for turn in range(TURNS):
            if turn == TURNS - TIMED:
                app = app.copy({"checkpointer": adapted(saver)})
            if turn >= TURNS - TIMED and turn % BATCH == 0:
                pipe.send(None)
                pipe.recv()
            start = time.perf_counter()
            state = await app.ainvoke({"messages": [question(turn)]}, {"configurable": {"thread_id": "t"}})
            seconds.append(time.perf_counter() - start)
        pipe.send((seconds[-TIMED:], fingerprint(state)))


def run_side(*arguments):
    asyncio.run(converse(*arguments))


def compare(store, frequency, postgres_url):
    """The seconds of each timed turn, for the official saver and for ours."""
    with ExitStack() as stack:
        pipes = []
        for is_ours in (False, True):
            address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/bench.db"
            if store == "postgres":
                address, _ = stack.enter_context(servers.scratch_schema(postgres_url))
            here, there = SPAWN.Pipe()
            process = SPAWN.Process(
                target=run_side, args=(savers.Database(store, address, ""), is_ours, frequency, there)
            )
            process.start()
            there.close()
            stack.callback(process.join)
            pipes.append(stack.enter_context(here))
        for pipe in pipes:
            pipe.recv()
        for _ in range(TIMED // BATCH):
            replies = [pipe.send(None) or pipe.recv() for pipe in pipes]
    (official, expected), (ours, found) = replies
    if found != expected:
        raise SystemExit(f"On {store} the two savers returned different states")
    return official, ours


def main():
    print("| store | cadence | mean ms, official / ours | median ms, official / ours |\n| --- | --- | --- | --- |")
    with servers.postgres_url() as url:
        for store, frequency in product(("sqlite", "postgres"), (10, 50)):
            sides = compare(store, frequency, url)
            averages = [[average(side) * 1e3 for side in sides] for average in (statistics.mean, statistics.median)]
            cells = [f"{official:.1f} / {ours:.1f} ({official / ours:.2f}x)" for official, ours in averages]
            print(f"| {store} | {frequency} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
