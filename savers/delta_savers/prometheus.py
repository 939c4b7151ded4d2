"""Prometheus metrics for a saver: `REGISTRY.register(SaverCollector(saver))`."""

from collections.abc import Iterator

from delta_savers.savers.base import DeltaSaver

try:
    from prometheus_client import Counter, Histogram
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError('Metrics need: pip install "langgraph-checkpoint-delta[prometheus]"') from error

_CACHE = {
    "hits": (CounterMetricFamily, "History reads that the cache answered."),
    "misses": (CounterMetricFamily, "History reads that the cache could not answer."),
    "evictions": (CounterMetricFamily, "Threads dropped from the memory cache to make room."),
    "compose_hits": (CounterMetricFamily, "Histories built from a cached ancestor."),
    "full_walks": (CounterMetricFamily, "Histories read from the store."),
    "errors": (CounterMetricFamily, "Failed cache calls and damaged cache records."),
    "entries": (GaugeMetricFamily, "Threads in the memory cache."),
    "bytes": (GaugeMetricFamily, "Size of the memory cache."),
}
_STORE = {
    "commits": "Transactions that stored or changed something. One may serve many calls.",
    "written_bytes": "Bytes of checkpoints and writes, as they were sent to the database.",
    "retries": "Attempts made again, after a lock was taken or a connection was lost.",
}
# By psycopg's name for each.
_POOL = {
    "pool_size": (GaugeMetricFamily, "connections", 1, "Connections that are open or being opened."),
    "pool_available": (GaugeMetricFamily, "idle_connections", 1, "Connections that are free."),
    "pool_max": (GaugeMetricFamily, "max_connections", 1, "The most connections that the pool opens."),
    "requests_waiting": (GaugeMetricFamily, "waiting", 1, "Calls that are waiting for a connection."),
    "requests_wait_ms": (CounterMetricFamily, "wait_seconds", 0.001, "Time spent waiting for a connection."),
}
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class SaverCollector(Collector):
    """Times the saver's calls, and reads its counters at each scrape. Savers in one registry each need a `prefix`."""

    def __init__(self, saver: DeltaSaver, prefix: str = "delta_savers") -> None:
        self._saver = saver
        self._prefix = prefix
        self._seconds = Histogram(f"{prefix}_call_seconds", "Saver calls.", ["call"], registry=None, buckets=_BUCKETS)
        self._errors = Counter(f"{prefix}_errors", "Saver calls that raised.", ["call", "kind"], registry=None)
        saver._monitor.observers.append(self._observe)

    def _observe(self, call: str, seconds: float, error: str | None) -> None:
        self._seconds.labels(call).observe(seconds)
        if error:
            self._errors.labels(call, error).inc()

    def collect(self) -> Iterator[Metric]:
        yield from self._seconds.collect()
        yield from self._errors.collect()
        if database := self._saver._find_database():
            for name, meaning in _STORE.items():
                yield CounterMetricFamily(f"{self._prefix}_{name}", meaning, getattr(database.store, name))
            if (pool := database.store.pool_stats()) is not None:
                for key, (family, name, unit, meaning) in _POOL.items():
                    yield family(f"{self._prefix}_pool_{name}", meaning, unit * pool.get(key, 0))
        stats, status = self._saver.stats(), self._saver.status()
        for name, (family, meaning) in _CACHE.items():
            yield family(f"{self._prefix}_cache_{name}", meaning, stats[name])
        yield CounterMetricFamily(
            f"{self._prefix}_gate_refusals",
            "Delta checkpoints refused in full mode.",
            status["gate_refusals"],
        )
        settings = {name: str(status[name]).lower() for name in ("backend", "mode", "snapshot_frequency", "cache")}
        yield InfoMetricFamily(self._prefix, "The saver's settings.", settings)
