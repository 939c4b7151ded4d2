"""Compare our savers with the official ones: `python -m benchmarks [SUITE...] [--only TEXT]`."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, contextmanager
from itertools import product
from urllib.parse import urlsplit

from psycopg.conninfo import conninfo_to_dict, make_conninfo
from rich.console import Console
from rich.progress import track

from benchmarks import cases, commands
from benchmarks.delay import delayed
from benchmarks.measure import measure
from benchmarks.savers import Database
from tests.support import servers

SUITES = ("speed", "felt", "busy", "size", "growth", "untuned", "commands")


class Bench:
    def __init__(self, postgres_url, redis_url, only, stores, against):
        self.against = against
        self.postgres_url, self.redis_url, self.only, self.stores = postgres_url, redis_url, only, stores

    @contextmanager
    def empty(self, store, delay, checkout=""):
        with ExitStack() as stack:
            address, redis_url = f"{stack.enter_context(tempfile.TemporaryDirectory())}/bench.db", self.redis_url
            if store == "postgres":
                address, _ = stack.enter_context(servers.scratch_schema(self.postgres_url))
            if delay:
                postgres, redis = conninfo_to_dict(address), urlsplit(redis_url)
                port = stack.enter_context(delayed(postgres["host"], postgres["port"]))
                address = make_conninfo(address, host="127.0.0.1", port=port)
                redis_url = f"redis://127.0.0.1:{stack.enter_context(delayed(redis.hostname, redis.port))}"
            yield Database(store, address, redis_url, checkout)

    def run(self, case, store, sides=(False, True)):
        with ExitStack() as stack:
            empty = {is_ours: self.empty(store, case.delay, "" if is_ours else self.against) for is_ours in sides}
            return measure(case, {is_ours: stack.enter_context(database) for is_ours, database in empty.items()})

    def each(self, title, suite):
        wanted = [case for case in suite if not self.only or any(text in case.name for text in self.only)]
        rows = [(case, store) for case in wanted for store in case.stores if store in self.stores]
        return track(rows, title, console=Console(stderr=True), transient=True, refresh_per_second=0.5)

    def compare(self, title, suite):
        for case, store in self.each(title, suite):
            official, ours = self.run(case, store)
            if official.state != ours.state:
                raise SystemExit(f"{case.name} on {store}: the two savers returned different states")
            yield case, store, official, ours

    def speed(self, title, suite):
        _heading(title, "case", "store", "official ms (p95)", "ours ms (p95)", "ratio", "peak MB", "stall ms")
        for case, store, *sides in self.compare(title, suite):
            ratio = statistics.mean(sides[0].seconds) / statistics.mean(sides[1].seconds)
            _row(
                case.name,
                store,
                *(_milliseconds(side.seconds) for side in sides),
                f"{ratio:.2f}x",
                " / ".join(f"{side.peak_memory / 1e6:.0f}" for side in sides),
                " / ".join(f"{side.stall * 1e3:.0f}" for side in sides) if case.use_async else "",
            )

    def felt(self):
        _heading("Added to a turn", "case", "store", "official ms, p50 / p99", "ours ms, p50 / p99")
        for case, store, *sides in self.compare("Added to a turn", cases.FELT):
            cuts = [statistics.quantiles(side.seconds, n=100, method="inclusive") for side in sides]
            _row(case.name, store, *(f"{cut[49] * 1e3:.0f} / {cut[98] * 1e3:.0f}" for cut in cuts))

    def busy(self):
        per_turn = "commits", "server CPU ms", "WAL KB", "disk KB"
        _heading("Many at once", "case", "store", "turns a second", "ratio", *per_turn)
        for case, store, *sides in self.compare("Many at once", cases.BUSY):
            rates = [1 / statistics.mean(side.seconds) for side in sides]
            _row(
                case.name,
                store,
                " / ".join(f"{rate:.3g}" for rate in rates),
                f"{rates[1] / rates[0]:.2f}x",
                " / ".join(f"{side.commits:.2f}" for side in sides if side.commits),
                " / ".join(f"{side.server_seconds * 1e3:.2f}" for side in sides if side.server_seconds),
                " / ".join(f"{side.wal_bytes / 1e3:.0f}" for side in sides if side.wal_bytes),
                " / ".join(f"{side.disk_bytes / 1e3:.0f}" for side in sides if side.disk_bytes),
            )

    def size(self, plot_path):
        _heading("Size", "case", "store", "official MB", "ours MB", "ratio")
        curves = {}
        for case, store, official, ours in self.compare("Size", cases.SIZE):
            sizes = official.sizes[case.turns], ours.sizes[case.turns]
            ratio = sizes[0] / sizes[1]
            _row(case.name, store, *(f"{size / 1e6:.2f}" for size in sizes), f"{ratio:.1f}x")
            if (store, case.workload, case.turns, case.compact) == ("sqlite", "chat", 200, True):
                mode = "delta" if case.frequency else "full"
                curves |= {f"official, {mode}": official.sizes, f"compact=True, {mode}": ours.sizes}
        if plot_path:
            from benchmarks import plot

            plot.draw(curves, plot_path)

    def growth(self):
        _heading("Growth, compact", "mode", "store", "MB at 200 turns", "MB at 2,000", "growth")
        for case, store in self.each("Growth", cases.GROWTH):
            sizes = self.run(case, store, [True])[0].sizes
            growth = sizes[2000] / sizes[200]
            megabytes = (f"{sizes[turns] / 1e6:.2f}" for turns in (200, 2000))
            _row(case.name, store, *megabytes, f"{growth:.1f}x")

    def commands(self):
        columns = {}
        for store, shape in product([store for store in self.stores if store != "memory"], commands.SHAPES):
            with self.empty(store, delay=False) as database:
                columns[f"{store}, {shape}"] = list(commands.seconds(database, shape))
        _heading("The command", "seconds", *columns)
        for command, *times in zip(commands.COMMANDS, *columns.values(), strict=True):
            _row(f"`{command.split()[0]}`", *(f"{seconds:.1f}" for seconds in times))


def _milliseconds(seconds):
    p95 = statistics.quantiles(seconds, n=20, method="inclusive")[-1]
    return f"{statistics.mean(seconds) * 1e3:.1f} ({p95 * 1e3:.1f})"


def _row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def _heading(title, *columns):
    print(f"\n### {title}\n")
    _row(*columns)
    _row(*["---"] * len(columns))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["speed", "size"], help=", ".join(SUITES))
    parser.add_argument("--only", action="append", help="only the cases whose name has this text")
    parser.add_argument("--store", action="append", choices=cases.ALL)
    parser.add_argument(
        "--against", default="", help="another checkout, to compare with in place of the official savers"
    )
    parser.add_argument("--plot", help="where to save the plot of bytes against turns")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(unknown)}")
    with servers.postgres_url() as postgres_url, servers.redis_url() as redis_url:
        bench = Bench(postgres_url, redis_url, arguments.only, arguments.store or cases.ALL, arguments.against)
        if "speed" in arguments.suites:
            bench.speed("Speed", cases.SPEED)
        if "felt" in arguments.suites:
            bench.felt()
        if "busy" in arguments.suites:
            bench.busy()
        if "size" in arguments.suites:
            bench.size(arguments.plot)
        if "growth" in arguments.suites:
            bench.growth()
        if "untuned" in arguments.suites:
            bench.speed("Other cases", cases.UNTUNED)
        if "commands" in arguments.suites:
            bench.commands()


if __name__ == "__main__":
    main()
