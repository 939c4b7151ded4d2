"""Worker processes that take turns on long threads, with each cache; and one worker's memory among many threads.

Run it with `python -m benchmarks.workers [caches] [memory]`. It reads /proc and TCP_INFO, so it needs Linux.
"""

import argparse
import asyncio
import gc
import multiprocessing
import re
import socket
import sqlite3
import statistics
import struct
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from benchmarks import savers
from benchmarks.delay import delayed
from benchmarks.workloads import chat, question, transcript
from delta_savers import PostgresSaver, SqliteSaver
from tests.support import servers

FORK = multiprocessing.get_context("fork")
TURNS = 200
THREADS = 200
_BYTES_RECEIVED = struct.Struct("128xQ")  # of Linux's `struct tcp_info`


def config(thread):
    return {"configurable": {"thread_id": str(thread)}}


def bytes_from(port):
    """What this process has received on its open connections to a port."""
    total = 0
    for descriptor in filter(Path.is_socket, Path("/proc/self/fd").iterdir()):
        with suppress(OSError), socket.fromfd(int(descriptor.name), socket.AF_INET, socket.SOCK_STREAM) as each:
            if each.getpeername()[1:2] == (port,):
                info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                total += _BYTES_RECEIVED.unpack(info)[0]
    return total


def serve(pipe, address, options):
    """Takes each turn that it is sent, and answers with its seconds and the bytes that it read from Postgres."""
    port = int(conninfo_to_dict(address)["port"])
    with PostgresSaver(address, mode="delta", pool_size=2, **options) as saver:
        app = saver.attach(chat(None))
        app.get_state(config("another thread, to open the connection"))
        gc.collect()
        pipe.send(None)
        for turn in iter(pipe.recv, None):
            before, start = bytes_from(port), time.perf_counter()
            state = app.invoke({"messages": [question(turn)]}, config(0))
            seconds = time.perf_counter() - start
            assert len(state["messages"]) == 4 * (turn + 1)
            del state
            pipe.send((seconds, bytes_from(port) - before))


def start_workers(stack, count, address, options):
    with PostgresSaver(address, mode="delta", **{**options, "cache": None}) as saver:
        saver.attach(chat(None)).update_state(config(0), {"messages": transcript(TURNS)}, "model")
    pipes = []
    for _ in range(count):
        here, there = FORK.Pipe()
        (process := FORK.Process(target=serve, args=(there, address, options), daemon=True)).start()
        there.close()
        stack.callback(process.join)
        stack.callback(here.send, None)
        pipes.append(here)
    for pipe in pipes:
        pipe.recv()
    return pipes


def compare_caches(postgres_url, redis_url, workers, away, timed, **options):
    """The caches take ten turns each in rotation, so that all meet the same drift in the machine."""
    with ExitStack() as stack:
        route = {}
        if away:
            postgres, redis = conninfo_to_dict(postgres_url), urlsplit(redis_url)
            route = {"host": "127.0.0.1", "port": stack.enter_context(delayed(postgres["host"], postgres["port"]))}
            redis_url = f"redis://127.0.0.1:{stack.enter_context(delayed(redis.hostname, redis.port))}"
        pools = {}
        for name, cache in {"none": None, "memory": "memory", "redis": redis_url}.items():
            address = make_conninfo(stack.enter_context(servers.scratch_schema(postgres_url))[0], **route)
            pools[name] = start_workers(stack, workers, address, {"cache": cache, **options})
        samples = {name: [] for name in pools}
        # Each worker has five turns to warm up.
        for first in range(0, 5 * workers + timed, 10):
            for name, pipes in pools.items():
                for turn in range(first, first + 10):
                    pipes[turn % workers].send(TURNS + turn)
                    samples[name].append(pipes[turn % workers].recv())
    return {name: [statistics.mean(column) for column in zip(*samples[name][-timed:], strict=True)] for name in pools}


def caches(timed):
    print(f"\n## Workers that take turns on a thread of {TURNS} turns, on Postgres\n")
    print("| workers | servers | cadence | ms a turn: none / memory / Redis | none over Redis | KB read a turn |")
    print("|---|---|---|---|---|---|")
    with servers.postgres_url() as postgres_url, servers.redis_url() as redis_url:
        for workers, away, frequency in [(2, 0, 10), (8, 0, 10), (2, 1, 10), (8, 1, 10), (2, 1, 50)]:
            found = compare_caches(postgres_url, redis_url, workers, away, timed, snapshot_frequency=frequency)
            times = " / ".join(f"{seconds * 1000:.1f}" for seconds, _ in found.values())
            sizes = " / ".join(f"{size / 1000:.0f}" for _, size in found.values())
            ratio, where = found["none"][0] / found["redis"][0], "1 ms away" if away else "loopback"
            print(f"| {workers} | {where} | {frequency} | {times} | {ratio:.2f}x | {sizes} |", flush=True)


def seed(path, mode, compact):
    with SqliteSaver(path, mode=mode, compact=compact, snapshot_frequency=1, memory_limit=0) as saver:
        saver.attach(chat(None)).update_state(config(0), {"messages": transcript(TURNS)}, "model")
    with closing(sqlite3.connect(path)) as connection, connection:
        for table in ("checkpoints", "writes", *["delta_pieces"] * compact):
            names = [column[1] for column in connection.execute(f"PRAGMA table_info({table})")]
            columns = ", ".join("?" if name == "thread_id" else name for name in names)
            copying = f"INSERT INTO {table} SELECT {columns} FROM {table} WHERE thread_id = '0'"
            connection.executemany(copying, [(str(thread),) for thread in range(1, THREADS)])


async def visit_threads(path, mode, compact, is_ours):
    """Peak bytes, and the longest stall of the event loop. Each thread gets a turn and a few reads."""
    stalls = []

    async def watch_loop():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.005)
            stalls.append(time.perf_counter() - start - 0.005)

    database, frequency = savers.Database("sqlite", path, ""), 10 if mode == "delta" else None
    ours = partial(savers.ours, database, mode=mode, compact=compact)
    async with ours() if is_ours else savers.official(database, use_async=True) as saver:
        app = saver.attach(chat(None)) if is_ours else chat(frequency).copy({"checkpointer": saver})
        gc.collect()
        watcher = asyncio.create_task(watch_loop())
        # The official saver keeps nothing of a thread, so a fifth of them show its peak.
        # Stalls are those of the last fifth, so that both sides have as many chances of a long one.
        for thread in range(THREADS if is_ours else THREADS // 5):
            if thread == THREADS - THREADS // 5:
                stalls.clear()
            await app.ainvoke({"messages": [question(TURNS)]}, config(thread))
            for _ in range(4):
                assert len((await app.aget_state(config(thread))).values["messages"]) == 4 * (TURNS + 1)
        watcher.cancel()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024, max(stalls)


def one_worker(*arguments):
    return asyncio.run(visit_threads(*arguments))


def memory():
    print(f"\n## One worker on {THREADS} threads of {TURNS} turns, on SQLite\n")
    print("| mode | saver | peak MB | longest stall, ms |\n|---|---|---|---|")
    for mode in ("full", "delta"):
        for name in ("official", "ours", "ours, compact"):
            with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
                seed(path := f"{folder}/bench.db", mode, compact := "compact" in name)
                peak, stall = pool.apply(one_worker, (path, mode, compact, name != "official"))
            print(f"| {mode} | {name} | {peak / 1e6:.0f} | {stall * 1000:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="caches or memory; both by default")
    parser.add_argument("--turns", type=int, default=60, help="timed turns for each cache; a multiple of ten")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {"caches", "memory"}:
        parser.error(f"unknown part: {', '.join(unknown)}")
    if "caches" in (parts := arguments.parts or ["caches", "memory"]):
        caches(arguments.turns)
    if "memory" in parts:
        memory()
