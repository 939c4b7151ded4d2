"""Write-behind for a cache on another machine. The writes that wait for one entry are sent as one."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from delta_cache.base import Groups
from delta_cache.process import keep_swept

KEEP = b""
"""In place of a record that the entry already has, and is to keep though its group is replaced."""

# Beyond this a write is dropped, which costs some reader a miss.
MAX_WAITING_BYTES = 16 * 2**20


@dataclass(slots=True)
class Batch:
    lease: str
    refused: Callable[[], None] | None
    groups: dict[str, dict[str, bytes]] = field(default_factory=dict)
    replace: set[str] = field(default_factory=set)
    size: int = 0


class WriteQueue:
    def __init__(self, send: Callable[[str, Batch], None]) -> None:
        self._send = send
        self._lock = threading.RLock()
        self._waiting: dict[str, Batch] = {}
        self._waiting_bytes = 0
        self._sending = threading.Lock()
        self._in_flight: str | None = None
        self._sender = ThreadPoolExecutor(1, "delta-cache-writer")
        keep_swept(self)

    def add(
        self, key: str, lease: str, groups: Groups, replace: Collection[str], refused: Callable[[], None] | None
    ) -> None:
        size = sum(len(record) for records in groups.values() for record in records.values())
        with self._lock:
            if self._waiting_bytes > MAX_WAITING_BYTES:
                return
            if (batch := self._waiting.get(key)) is None or batch.lease != lease:
                self.discard(key)
                batch = self._waiting[key] = Batch(lease, refused)
            for group, records in groups.items():
                earlier = batch.groups.get(group, {})
                merged = {name: record or earlier.get(name, KEEP) for name, record in records.items()}
                batch.groups[group] = merged if group in replace else earlier | merged
            batch.replace.update(replace)
            batch.size += size
            self._waiting_bytes += size

    def send_soon(self, key: str) -> None:
        with suppress(RuntimeError):  # the interpreter is exiting
            self._sender.submit(self.flush, key)

    def sweep(self) -> None:
        for key in list(self._waiting):
            self.send_soon(key)

    def discard(self, key: str) -> Batch | None:
        with self._lock:
            if batch := self._waiting.pop(key, None):
                self._waiting_bytes -= batch.size
            return batch

    def flush(self, key: str) -> None:
        """Returns once the entry's writes have been sent."""
        if key in self._waiting or key == self._in_flight:
            with self._sending:
                self._in_flight = key
                if batch := self.discard(key):
                    self._send(key, batch)
                self._in_flight = None

    def flush_all(self) -> None:
        for key in filter(None, [*list(self._waiting), self._in_flight]):
            self.flush(key)
