"""Prometheus metrics for a saver: `REGISTRY.register(SaverCollector(saver))`."""

from collections.abc import Iterator

from delta_savers.savers.base import DeltaSaver

try:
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


class SaverCollector(Collector):
    """Reads the saver's counters at each scrape. Give each saver in one registry its own `prefix`."""

    def __init__(self, saver: DeltaSaver, prefix: str = "delta_savers") -> None:
        self._saver = saver
        self._prefix = prefix

    def collect(self) -> Iterator[Metric]:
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
