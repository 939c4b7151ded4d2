"""Leases: how a worker tells the others which checkpoints its runs are building on.

A lease is a write at a key that no checkpoint has, so it needs no table, is read under the thread's lock, and goes
with the thread. A run on its thread's newest checkpoint needs none, so most runs never cost one.
"""

import json
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from delta_savers.backends.store import Tx
from delta_savers.engine.database import Database
from delta_savers.engine.reader import Reader
from delta_savers.lifecycle.threads import made_at
from delta_savers.model.keys import Key, Query
from delta_savers.model.options import Retention
from delta_savers.model.plans import Plan
from delta_savers.model.rows import Blob, Write

# As a time it is far in the future, so `verify` and `vacuum` take these writes for a live run's.
_ID = "ffffffff-ffff-6fff-8fff-ffffffffffff"
# In multiples of the grace.
CHECK_EVERY, _RENEW_AFTER, _LASTS = 0.25, 10, 30


class Lease(NamedTuple):
    key: Key
    name: str
    taken: float


def in_use(database: Database, reader: Reader) -> set[Key]:
    """The thread's checkpoints that a run of any worker is building on. Drops the leases of workers that died."""
    place = Key(reader.thread_id, "", _ID)
    stored = {write.task_id: json.loads(write.channel) for write in reader.tx.writes(place)}
    if lapsed := {name for name, (until, *_) in stored.items() if until < time.time()}:
        reader.tx.delete_tasks(place, lapsed)
    leased = {Key(reader.thread_id, *at) for name, (_, *at) in stored.items() if name not in lapsed}
    return leased | {key for key in database.runs.positions() if key.thread_id == reader.thread_id}


class Leases:
    """One process's leases. Any thread may add to them; only one checks and releases them."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        self._grace = retention.grace.total_seconds()
        self._held: deque[Lease] = deque()
        self.positions: set[Key] = set()
        """Where this process's runs stood at the last check."""

    def is_idle(self, written: datetime | None) -> bool:
        idle = self._retention.idle
        return idle is not None and (written is None or datetime.now(UTC) - written > idle)

    def changes(self, database: Database) -> dict[str, tuple[list[Key], list[Lease]]]:
        """By thread, the keys that need a new lease, and the leases that are no longer needed."""
        before, self.positions = self.positions, database.runs.positions()
        changes: dict[str, tuple[list[Key], list[Lease]]] = defaultdict(lambda: ([], []))
        # A run that has moved since the last check is on a checkpoint too new to be deleted.
        staying = before & self.positions
        exposed = database.query(lambda tx: self._exposed(tx, staying)) if staying else set()
        for lease in self._held.copy():
            age = (time.monotonic() - lease.taken) / self._grace
            # One check late, since a step's writes may still be on their way when its checkpoint is stored.
            left = age > CHECK_EVERY and lease.key not in before and lease.key not in self.positions
            if left or age > _RENEW_AFTER:
                changes[lease.key.thread_id][1].append(lease)
            else:
                staying.discard(lease.key)
        for key in staying:
            if key.thread_id in exposed:
                changes[key.thread_id][0].append(key)
        return changes

    def releases(self) -> dict[str, tuple[list[Key], list[Lease]]]:
        held = self._held.copy()
        return {t: ([], [each for each in held if each.key.thread_id == t]) for t in {e.key.thread_id for e in held}}

    def _exposed(self, tx: Tx, keys: Iterable[Key]) -> set[str]:
        """The threads where a run has been overtaken, or has stood still until the thread looks idle."""
        return {
            key.thread_id
            for key in keys
            if ":" not in key.ns
            for newest in tx.keys(Query(key.thread_id, key.ns), None, 1)
            if newest != key or self.is_idle(made_at(key.id))
        }

    def replace(self, database: Database, thread_id: str, keys: Collection[Key], old: Collection[Lease]) -> Plan[None]:
        new = [Lease(key, str(uuid.uuid4()), time.monotonic()) for key in keys]
        place, until = Key(thread_id, "", _ID), time.time() + _LASTS * self._grace

        def store(reader: Reader) -> None:
            if old:
                reader.tx.delete_tasks(place, [lease.name for lease in old])
            if new and reader.tx.keys(Query(thread_id), None, 1):
                writes = [Write("", name, 0, json.dumps([until, *key[1:]]), Blob("null", b"")) for key, name, _ in new]
                reader.tx.put_writes(place, writes)

        # A thread that stays locked must not hold up the leases of others.
        yield from database.locked(thread_id, store, time.monotonic() + max(1, CHECK_EVERY * self._grace))
        self._held.extend(new)
        for lease in old:
            self._held.remove(lease)
