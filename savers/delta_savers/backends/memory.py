"""The memory store. It has Postgres's layout, so a value that does not change is held once."""

import bisect
import json
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import islice, takewhile
from typing import Any, TypeVar

from ormsgpack import packb, unpackb

from delta_cache.process import PerProcess
from delta_savers.backends.commits import Change, Outcome
from delta_savers.backends.memory_transcripts import MemoryTranscripts
from delta_savers.backends.store import HIDDEN_IDS, Store, Total, Tx
from delta_savers.codec.compact import frames
from delta_savers.codec.compact.pieces import Piece, Ref, Span
from delta_savers.model.keys import Key, Query, matches
from delta_savers.model.marker import counted, is_delta
from delta_savers.model.plans import Plan
from delta_savers.model.rows import Blob, Entry, Row, Write

T = TypeVar("T")

_HIDDEN_ID = re.compile("|".join(HIDDEN_IDS).replace("_", "."))


@dataclass(slots=True)
class _Namespace:
    """Rows and writes are packed, since a Python object for each field would outweigh a delta."""

    ids: list[str] = field(default_factory=list)
    rows: dict[str, bytes] = field(default_factory=dict)
    writes: dict[str, list[bytes]] = field(default_factory=dict)
    """Sorted. Each begins with its task's id, so a task's writes can be found by bisection."""
    blobs: dict[tuple[str, str], Blob] = field(default_factory=dict)

    def copy(self) -> "_Namespace":
        writes = {id_: packed.copy() for id_, packed in self.writes.items()}
        return _Namespace(self.ids.copy(), self.rows.copy(), writes, self.blobs.copy())


@dataclass(slots=True)
class Thread:
    namespaces: dict[str, _Namespace] = field(default_factory=dict)
    chains: dict[int, dict[int, Blob]] = field(default_factory=dict)
    entries: dict[Key, dict[int, Entry]] = field(default_factory=dict)

    def copy(self) -> "Thread":
        namespaces = {name: namespace.copy() for name, namespace in self.namespaces.items()}
        entries = {key: held.copy() for key, held in self.entries.items()}
        return Thread(namespaces, {c: pieces.copy() for c, pieces in self.chains.items()}, entries)


class MemoryStore(Store):
    backend = "memory"
    location = "this process"
    blocks = False

    def __init__(self, read_only: bool, compact: bool, timeout: float) -> None:
        super().__init__(read_only, compact, timeout)
        self.identity = secrets.token_hex()
        self.threads: dict[str, Thread] = {}
        self.lock = PerProcess(threading.RLock)
        self.tx = MemoryTx(self.threads, compact)
        self.ready = True

    def setup(self) -> None:
        pass

    def commit(self, change: Change, deadline: float) -> Plan[Outcome]:
        return (yield from self.call(self._commit_and_count, [change], deadline))[0]

    def commit_all(self, changes: Sequence[Change], deadline: float) -> list[Outcome]:
        with self.lock():
            return [Outcome.STORED if self.tx.try_change(change) else Outcome.REFUSED for change in changes]

    def read(self, work: Callable[[Tx], T], deadline: float) -> T:
        with self.lock():
            return work(self.tx)

    def snapshot(self, work: Callable[[Tx], T], deadline: float) -> T:
        return self.read(work, deadline)

    def write(self, thread_ids: Sequence[str], work: Callable[[Tx], T], deadline: float) -> T:
        with self.lock():
            before = {t: self.threads[t].copy() for t in thread_ids if t in self.threads}
            try:
                return work(self.tx)
            except BaseException:
                for thread_id in thread_ids:
                    self.threads.pop(thread_id, None)
                self.threads.update(before)
                raise


def _pack_write(write: Write) -> bytes:
    # A copy, since ormsgpack's own result keeps its whole buffer.
    return bytes(memoryview(packb((write.task_id, write.idx, write.task_path, write.channel, *write.blob))))


def _unpack_write(packed: bytes) -> Write:
    task_id, idx, task_path, channel, kind, data = unpackb(packed)
    return Write(task_path, task_id, idx, channel, Blob(kind, data))


def _of_task(writes: list[bytes], task_id: str) -> dict[int, bytes]:
    """A task's packed writes, by `idx`."""
    prefix = b"\x96" + packb(task_id)
    later = (writes[place] for place in range(bisect.bisect_left(writes, prefix), len(writes)))
    return {_unpack_write(packed).idx: packed for packed in takewhile(lambda p: p.startswith(prefix), later)}


class MemoryTx(Tx):
    def __init__(self, threads: dict[str, Thread], compact: bool) -> None:
        self.threads = threads
        self._compact = compact

    def try_change(self, change: Change) -> bool:
        key, row, channels = change.key, change.row, change.channels
        held = self._at(key)
        if (change.needs and change.needs not in held.rows) or not self.can_take(key.thread_id, change.pieces):
            return False
        if row:
            found = len(self.writes(key.at(row.parent_id or ""), channels)) if channels else 0
            if key.id in held.rows or found != change.expected:
                return False
            if change.entries:
                if not self.transcripts.can_take(change.entries):
                    return False
                self.transcripts.put(change.entries)
            self.put_row(row)
        else:
            taken = _of_task(held.writes.get(key.id, []), change.writes[0].task_id)
            if channels and (max(taken, default=-1) >= 0 or self.delta_children(key, channels)):
                return False
            self.put_writes(key, change.writes)
        self.put_pieces(key.thread_id, change.pieces.new)
        return True

    def thread(self, thread_id: str) -> Thread:
        return self.threads.get(thread_id) or self.threads.setdefault(thread_id, Thread())

    def _namespaces(self, thread_id: str) -> dict[str, _Namespace]:
        return thread.namespaces if (thread := self.threads.get(thread_id)) else {}

    def _at(self, key: Key) -> _Namespace:
        return self._namespaces(key.thread_id).get(key.ns) or _Namespace()

    def _made(self, key: Key) -> _Namespace:
        return self._namespaces(key.thread_id).get(key.ns) or self.thread(key.thread_id).namespaces.setdefault(
            key.ns, _Namespace()
        )

    def _chains(self, thread_id: str) -> dict[int, dict[int, Blob]]:
        return thread.chains if (thread := self.threads.get(thread_id)) else {}

    def _pack(self, *columns: Any) -> bytes:
        return frames.frame(columns).data if self._compact else bytes(memoryview(packb(columns)))

    def _columns(self, key: Key) -> Any:
        """The parent's id, the metadata and the body."""
        packed = self._at(key).rows[key.id]
        return frames.unframe(Blob(frames.TYPE, packed)) if self._compact else unpackb(packed)

    def _metadata(self, key: Key) -> Any:
        return json.loads(self._columns(key)[1])

    def _keys(self, thread_id: str) -> Iterator[Key]:
        return (Key(thread_id, ns, id_) for ns, held in self._namespaces(thread_id).items() for id_ in held.ids)

    def get(self, key: Key) -> Row | None:
        held = self._at(key)
        if not key.id and held.ids:
            key = key.at(held.ids[-1])
        if key.id not in held.rows:
            return None
        parent_id, metadata, body = self._columns(key)
        blobs = {name: held.blobs[name] for name in _blob_names(body) if name in held.blobs}
        return Row(key, parent_id, metadata, body, blobs, self.writes(key))

    def rows(self, keys: Sequence[Key]) -> list[Row]:
        return list(filter(None, map(self.get, keys)))

    def ancestors(self, key: Key, channels: Sequence[str]) -> list[Row]:
        return self.rows([key, key.at(self._columns(key)[0] or key.id)]) if key.id in self._at(key).rows else []

    def keys(self, query: Query, after: Key | None, limit: int) -> list[Key]:
        def newest(thread_id: str, ns: str, ids: list[str]) -> Iterator[Key]:
            stop = bisect.bisect_left(ids, query.before) if query.before else len(ids)
            for bound in filter(None, (query.id, after and after.id)):
                stop = min(stop, bisect.bisect_right(ids, bound))
            for place in reversed(range(bisect.bisect_left(ids, query.id or ""), stop)):
                key = Key(thread_id, ns, ids[place])
                if (not after or _order(key) < _order(after)) and (
                    not query.filter or matches(self._metadata(key), query.filter)
                ):
                    yield key

        found = (
            key
            for thread_id in (self.threads if query.thread_id is None else [query.thread_id])
            for ns, held in self._namespaces(thread_id).items()
            if query.ns in (None, ns)
            for key in islice(newest(thread_id, ns, held.ids), limit)
        )
        return nlargest(limit, found, key=_order)

    def parents(self, thread_id: str) -> dict[Key, str | None]:
        return {key: self._columns(key)[0] for key in self._keys(thread_id)}

    def metadata(self, key: Key) -> str | None:
        return self._columns(key)[1] if key.id in self._at(key).rows else None

    def delta_children(self, key: Key, channels: Sequence[str]) -> list[str]:
        ids = self._at(key).ids
        later = ((id_, *self._columns(key.at(id_))) for id_ in ids[bisect.bisect_right(ids, key.id) :])
        return [
            id_
            for id_, parent_id, metadata, _ in later
            if parent_id == key.id and not counted(json.loads(metadata)).keys().isdisjoint(channels)
        ]

    def writes(self, key: Key, channels: Sequence[str] | None = None) -> list[Write]:
        found = map(_unpack_write, self._at(key).writes.get(key.id, ()))
        return sorted(write for write in found if channels is None or write.channel in channels)

    def written(self, thread_id: str) -> list[Key]:
        return [Key(thread_id, ns, id_) for ns, held in self._namespaces(thread_id).items() for id_ in held.writes]

    def put_row(self, row: Row, overwrite: bool = False) -> None:
        held = self._made(row.key)
        for name, blob in row.blobs.items():
            if overwrite or name not in held.blobs:
                held.blobs[name] = blob
        if row.key.id not in held.rows:
            bisect.insort(held.ids, row.key.id)
        held.rows[row.key.id] = self._pack(row.parent_id, row.metadata, row.body)

    def put_writes(self, key: Key, writes: Sequence[Write], overwrite: bool = False) -> None:
        if not writes:
            return
        held = self._made(key).writes.setdefault(key.id, [])
        taken = {task_id: _of_task(held, task_id) for task_id in {write.task_id for write in writes}}
        for write in writes:
            if (old := taken[write.task_id].get(write.idx)) is not None:
                if write.idx >= 0 and not overwrite:
                    continue
                del held[bisect.bisect_left(held, old)]
            bisect.insort(held, _pack_write(write))

    def set_parent(self, key: Key, parent_id: str | None) -> None:
        self._at(key).rows[key.id] = self._pack(parent_id, *self._columns(key)[1:])

    def delete(self, thread_id: str, keys: Sequence[Key]) -> None:
        for key in keys:
            self._at(key).rows.pop(key.id, None)
            self._at(key).writes.pop(key.id, None)
        for ns, held in list(self._namespaces(thread_id).items()):
            held.ids = sorted(held.rows)
            named = {name for id_ in held.ids for name in _blob_names(self._columns(Key(thread_id, ns, id_))[2])}
            held.blobs = {name: blob for name, blob in held.blobs.items() if name in named}
            if not held.rows and not held.writes:
                del self._namespaces(thread_id)[ns]
        if not self._namespaces(thread_id):
            self.delete_thread(thread_id)

    def delete_tasks(self, key: Key, task_ids: Collection[str]) -> None:
        writes = self._at(key).writes
        writes[key.id] = [packed for packed in writes.get(key.id, ()) if _unpack_write(packed).task_id not in task_ids]
        if not writes[key.id]:
            del writes[key.id]

    def delete_thread(self, thread_id: str) -> None:
        self.threads.pop(thread_id, None)

    @property
    def transcripts(self) -> MemoryTranscripts:
        return MemoryTranscripts(self)

    def thread_ids(self, after: str | None, limit: int) -> list[str]:
        later = sorted(thread_id for thread_id in self.threads if after is None or thread_id > after)
        return list(islice((thread_id for thread_id in later if any(self._keys(thread_id))), limit))

    def stray_thread_ids(self) -> list[str]:
        return sorted(thread_id for thread_id in self.threads if not any(self._keys(thread_id)))

    def namespaces(self, thread_ids: Sequence[str]) -> list[tuple[Key, int]]:
        return [
            (Key(thread_id, ns, held.ids[-1]), sum(not _HIDDEN_ID.fullmatch(id_) for id_ in held.ids))
            for thread_id in thread_ids
            for ns, held in self._namespaces(thread_id).items()
            if held.ids
        ]

    def totals(self, thread_ids: Sequence[str]) -> dict[str, Total]:
        return {thread_id: self._total(thread_id) for thread_id in thread_ids if any(self._keys(thread_id))}

    def _total(self, thread_id: str) -> Total:
        size = sum(len(blob.data) for pieces in self._chains(thread_id).values() for blob in pieces.values())
        size += sum(extent.bytes for extent in self.transcripts.extents(thread_id).values())
        for held in self._namespaces(thread_id).values():
            size += sum(map(len, held.rows.values())) + sum(len(blob.data) for blob in held.blobs.values())
            size += sum(len(packed) for writes in held.writes.values() for packed in writes)
        return Total(size, any(is_delta(self._metadata(key), {}) for key in self._keys(thread_id)))

    def disk_bytes(self) -> int:
        return sum(self._total(thread_id).bytes for thread_id in self.threads)

    def pieces(self, thread_id: str, spans: Sequence[Span]) -> list[Piece]:
        chains = self._chains(thread_id)
        return [
            (chain, seq, *blob)
            for chain, after, last in spans
            for seq, blob in chains.get(chain, {}).items()
            if after < seq <= last
        ]

    def piece_refs(self, thread_id: str) -> set[Ref]:
        return {(chain, seq) for chain, pieces in self._chains(thread_id).items() for seq in pieces}

    def has_pieces(self, thread_id: str, refs: Collection[Ref]) -> bool:
        return all(seq in self._chains(thread_id).get(chain, ()) for chain, seq in refs)

    def put_pieces(self, thread_id: str, pieces: Sequence[Piece]) -> None:
        for chain, seq, kind, data in pieces:
            self.thread(thread_id).chains.setdefault(chain, {})[seq] = Blob(kind, data)

    def delete_pieces(self, thread_id: str, refs: Iterable[Ref]) -> None:
        chains = self._chains(thread_id)
        for chain, seq in refs:
            del chains[chain][seq]
            if not chains[chain]:
                del chains[chain]


def _order(key: Key) -> tuple[str, str, str]:
    return key.id, key.thread_id, key.ns


def _blob_names(body: str) -> list[tuple[str, str]]:
    return [(channel, str(version)) for channel, version in json.loads(body)["channel_versions"].items()]
