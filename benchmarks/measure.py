"""One comparison. Each side has a process of its own, so neither collects the other's garbage."""

import asyncio
import gc
import multiprocessing
import re
import sqlite3
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import psycopg

from benchmarks import savers
from benchmarks.workloads import WORKLOADS, fingerprint, transcript
from delta_savers import GatedSaver

SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Case:
    name: str
    measure: str = "turns"
    workload: str = "chat"
    frequency: int | None = 10
    turns: int = 200
    timed: int = 100
    threads: int = 1
    use_async: bool = False
    compact: bool = False
    cache: str | None = "memory"
    durability: str = "async"
    gated: bool = False
    attached: bool = True
    """Whether our side's messages go through `attach`, or keep LangGraph's own delta reducer."""
    given: bool = False
    delay: bool = False
    crowd: int = 0
    seeded: int = 0
    floor: str = ""
    against_memory: bool = False
    """Whether the official side is the memory saver, whatever our store."""
    stores: tuple = ("sqlite", "postgres")


@dataclass
class Result:
    seconds: list = field(default_factory=list)
    state: str = ""
    sizes: dict = field(default_factory=dict)
    peak_memory: int = 0
    stall: float = 0.0
    commits: float = 0.0
    server_seconds: float = 0.0
    wal_bytes: float = 0.0
    disk_bytes: float = 0.0


class Baton:
    """Has the two sides measure in turn, a few samples each, so that both meet the same drift in the machine."""

    def __init__(self, pipe, starts):
        self.pipe, self.starts = pipe, starts
        self.waited = 0.0

    def before_sample(self, taken):
        if self.pipe and taken % 5 == 0:
            start = time.perf_counter()
            if taken or not self.starts:
                self.pipe.send(None)
            self.pipe.recv()
            self.waited += time.perf_counter() - start

    def finish(self):
        if self.pipe:
            self.pipe.send(None)
            if self.starts:
                self.pipe.recv()


class Side:
    def __init__(self, case, database, is_ours, pipe=None):
        self.baton = Baton(pipe, starts=not is_ours)
        if case.against_memory and not is_ours:
            database = replace(database, store="memory")
        self.case, self.database, self.is_ours = case, database, is_ours
        self.workload = WORKLOADS[case.workload]
        self.result = Result()

    @asynccontextmanager
    async def opened(self):
        case, is_ours = self.case, self.is_ours or self.database.checkout
        options = {"mode": "delta" if case.frequency else "full", "snapshot_frequency": case.frequency}
        if self.is_ours and case.floor:
            from benchmarks.floor import Floor

            self.app = self.workload.build(None)
            self.app.checkpointer = Floor(copies=case.floor == "copies")
            yield
        elif is_ours and not case.gated:
            cache = self.database.redis_url if case.cache == "redis" else case.cache
            options |= {"compact": case.compact, "cache": cache}
            opening = partial(savers.ours_given, use_async=case.use_async) if case.given else savers.ours
            async with opening(self.database, **options) as self.saver:
                declared = not (self.workload.has_messages and case.attached)
                self.app = self.saver.attach(self.workload.build(declared and case.frequency))
                yield
        else:
            async with savers.official(self.database, case.use_async) as saver:
                self.saver = GatedSaver(saver, cache=None, **options) if is_ours else saver
                self.app = self.workload.build(case.frequency)
                self.app.checkpointer = self.saver
                yield

    async def call(self, name, *args, **kwargs):
        if self.case.use_async:
            return await getattr(self.app, f"a{name}")(*args, **kwargs)
        return getattr(self.app, name)(*args, **kwargs)

    def arguments(self, turn, thread=0):
        return self.workload.input(turn), config(thread)

    async def turn(self, turn, thread=0):
        await self.call("invoke", *self.arguments(turn, thread), durability=self.case.durability)

    async def timed(self, call):
        self.baton.before_sample(len(self.result.seconds))
        start = time.perf_counter()
        await call
        self.result.seconds.append(time.perf_counter() - start)

    async def grow(self, turns, threads=1):
        """The first `seeded` turns go in as one update, since playing thousands takes too long."""
        messages = transcript(self.case.seeded)
        for thread in range(threads if messages else 0):
            await self.call("update_state", config(thread), {"messages": messages}, "model")
        del messages
        for turn in range(self.case.seeded, turns):
            for thread in range(threads):
                await self.turn(turn, thread)
        gc.collect()
        self.result.stall = 0.0

    async def turns(self):
        """The `timed` turns around turn number `turns`, taking the threads in rotation."""
        first = max(self.case.turns - self.case.timed // 2, 0)
        await self.grow(first, self.case.threads)
        for turn in range(first, first + self.case.timed):
            for thread in range(self.case.threads):
                await self.timed(self.turn(turn, thread))

    async def added(self):
        """Each sample is a turn, less the same turn with no saver and the conversation given as its input."""
        first, bare = self.case.turns - self.case.timed // 2, self.workload.build(None)
        await self.grow(first)
        messages, without = transcript(first), []
        for turn in range(first, first + self.case.timed):
            await self.timed(self.turn(turn))
            if turn % 10 == 0:
                start = time.perf_counter()
                await bare.ainvoke({"messages": messages + self.workload.input(turn)["messages"]})
                without.append(time.perf_counter() - start)
        self.result.seconds = [seconds - statistics.median(without) for seconds in self.result.seconds]

    async def sizes(self):
        gc.set_threshold(200_000)  # nothing here is timed
        for turn in range(1, self.case.turns + 1):
            await self.turn(turn - 1)
            if turn % 20 == 0 and (turn <= 200 or turn == self.case.turns):
                self.result.sizes[turn] = savers.stored_bytes(self.database, self.saver)

    async def reads(self, read, times):
        """Reads after each of the last five turns, which meet a snapshot at each distance that there is."""
        await self.grow(self.case.turns - 5)
        for turn in range(self.case.turns - 5, self.case.turns):
            await self.turn(turn)
            for _ in range(times):
                await read()

    async def get_state(self):
        await self.reads(lambda: self.timed(self.call("get_state", config(0))), 60)

    async def cold_state(self):
        async def read():
            fresh = Side(self.case, self.database, self.is_ours)
            async with fresh.opened():
                await fresh.call("get_state", config("another thread, to open the connection"))
                await self.timed(fresh.call("get_state", config(0)))

        await self.reads(read, 20)

    async def history(self):
        async def twenty():
            assert len(list(self.app.get_state_history(config(0), limit=20))) == 20

        await self.reads(lambda: self.timed(twenty()), 6)

    async def concurrent(self):
        """Each sample is a round in which every thread takes a turn at once, divided by the threads."""
        case = self.case
        with ThreadPoolExecutor(case.threads) as pool:

            async def together(turn):
                arguments = [self.arguments(turn, thread) for thread in range(case.threads)]
                if case.use_async:
                    await asyncio.gather(*(self.app.ainvoke(*each) for each in arguments))
                else:
                    list(pool.map(lambda each: self.app.invoke(*each), arguments))

            await self.grow(first := case.turns - case.timed // 2 - 2)
            with savers.ours(self.database) as copier:
                for thread in range(1, case.threads):
                    copier.copy_thread(*(config(n)["configurable"]["thread_id"] for n in (0, thread)))
            for turn in (first, first + 1):
                await together(turn)
            self.result.stall = 0.0
            for turn in range(case.turns - case.timed // 2, case.turns + case.timed // 2):
                await self.timed(together(turn))
        self.result.seconds = [seconds / case.threads for seconds in self.result.seconds]

    async def conversations(self):
        """Each sample is that many conversations at once, each at its own pace, divided by their turns."""
        case, result = self.case, self.result
        turns, rounds = case.threads * case.turns, 3

        async def converse(thread):
            for turn in range(case.turns):
                await self.turn(turn, thread)

        await asyncio.gather(*(self.turn(0, -thread) for thread in range(1, case.threads)))
        for first in range(0, rounds * case.threads, case.threads):
            self.baton.before_sample(0 if not first else 5)
            before, start = savers.server_work(self.database), time.perf_counter()
            await asyncio.gather(*map(converse, range(first, first + case.threads)))
            result.seconds.append((time.perf_counter() - start) / turns)
            after = savers.server_work(self.database)
            result.commits += (after[0] - before[0]) / turns / rounds
            result.server_seconds += (after[1] - before[1]) / turns / rounds
            result.wal_bytes += (after[2] - before[2]) / turns / rounds
        result.disk_bytes = savers.stored_bytes(self.database, self.saver) / (turns * rounds + case.threads - 1)

    async def alternating(self):
        first = self.case.turns - self.case.timed // 2
        here, there = SPAWN.Pipe()
        other = SPAWN.Process(target=_other_worker, args=(self.case, self.database, self.is_ours, there))
        other.start()
        for turn in range(first + self.case.timed):
            if turn >= first and turn % 2:
                self.baton.before_sample(len(self.result.seconds))
                here.send(turn)
                self.result.seconds.append(here.recv())
            elif turn % 2:
                here.send(turn)
                here.recv()
            else:
                await (self.timed(self.turn(turn)) if turn >= first else self.turn(turn))
        here.send(None)
        other.join()

    async def run(self):
        async def watch_loop():
            while True:
                start = time.perf_counter() - self.baton.waited
                await asyncio.sleep(0.005)
                self.result.stall = max(self.result.stall, time.perf_counter() - self.baton.waited - start - 0.005)

        async with self.opened():
            if self.case.crowd:
                _crowd(self.database, self.case.crowd)
            watcher = asyncio.create_task(watch_loop()) if self.case.use_async else None
            await getattr(self, self.case.measure)()
            self.baton.finish()
            if watcher:
                watcher.cancel()
            self.result.state = fingerprint((await self.call("get_state", config(0))).values)
        self.result.peak_memory = _peak_memory()
        return self.result


def _peak_memory():
    """Linux only. `getrusage` would report the peak of whatever process started this one."""
    status = Path("/proc/self/status")
    return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 if status.exists() else 0


def config(thread):
    return {"configurable": {"thread_id": f"00000000-0000-4000-8000-{thread:0>12}"}}


def _other_worker(case, database, is_ours, pipe):
    async def serve():
        side = Side(case, database, is_ours)
        async with side.opened():
            while (turn := pipe.recv()) is not None:
                await side.timed(side.turn(turn))
                pipe.send(side.result.seconds[-1])

    asyncio.run(serve())


def _crowd(database, checkpoints):
    """Fill the table with other threads of a hundred checkpoints each."""
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {checkpoints})"
    insert = f"""{numbers} INSERT INTO checkpoints (thread_id, checkpoint_id, checkpoint, metadata)
        SELECT '0' || (i / 100), '1f' || i, '{{"v": 4}}', '{{"source": "loop"}}' FROM n"""
    connect = sqlite3.connect if database.store == "sqlite" else psycopg.connect
    with closing(connect(database.address)) as connection:
        connection.execute(insert)
        connection.commit()


def _measure(case, database, is_ours, baton, out):
    out.send(asyncio.run(Side(case, database, is_ours, baton).run()))


def measure(case, databases):
    """The result on each of `databases`, which maps "is this our side?" to an empty one."""
    batons = SPAWN.Pipe() if case.measure != "sizes" else (None, None)
    running = []
    for is_ours, database in databases.items():
        here, there = SPAWN.Pipe(duplex=False)
        process = SPAWN.Process(target=_measure, args=(case, database, is_ours, batons[is_ours], there))
        # A spawned process takes its module path from this one.
        first = [f"{database.checkout}/{folder}" for folder in ("savers", "cache") if database.checkout]
        sys.path[:0] = first
        process.start()
        del sys.path[: len(first)]
        there.close()
        running.append((process, here))
    for baton in filter(None, batons):
        baton.close()
    results = [here.recv() for _, here in running]
    for process, _ in running:
        process.join()
    return results
