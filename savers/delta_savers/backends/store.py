"""What the engine asks of a backend. It is synchronous, and never decodes a value."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from delta_savers.backends.commits import Change, CommitQueue, Outcome
from delta_savers.backends.transcripts import Transcripts
from delta_savers.codec.compact.pieces import Piece, PieceBatch, Ref, Span
from delta_savers.model.errors import StorageError, storage_error
from delta_savers.model.keys import Key, Query
from delta_savers.model.plans import Plan, Workers
from delta_savers.model.rows import Row, Write

T = TypeVar("T")


class ThreadLocked(Exception):
    """Another writer has the thread. The caller tries again later, holding no connection meanwhile."""


class Summary(NamedTuple):
    """What the index alone shows of a thread."""

    checkpoints: int
    newest: Key
    root: Key
    """The newest in the root namespace, or `newest` if that has none."""


class Total(NamedTuple):
    bytes: int
    flagged: bool
    """Whether the metadata of any checkpoint says that it is delta."""


# The ids that engine/hidden.py gives to stubs and twins, as patterns for LIKE. LangGraph makes none like them.
HIDDEN_IDS = ("00000000-____-4___-____-____________", "________-____-6___-0___-____________")


class Tx(ABC):
    """What can be done inside `Store.read`, `Store.snapshot` or `Store.write`."""

    sees_commits = True
    """False inside a caller's transaction whose snapshot hides what other workers have committed since it began."""

    @abstractmethod
    def get(self, key: Key) -> Row | None:
        """The row, or with an empty `key.id` the latest in the namespace."""

    @abstractmethod
    def rows(self, keys: Sequence[Key]) -> list[Row]:
        """Those of the rows that exist, in any order."""

    @abstractmethod
    def ancestors(self, key: Key, channels: Sequence[str]) -> list[Row]:
        """The row, its parent, and as a rule every further ancestor that `channels` need.

        A store may leave out other channels' blobs, and the data of their writes.
        """

    @abstractmethod
    def keys(self, query: Query, after: Key | None, limit: int) -> list[Key]:
        """Matching keys in descending order of id, thread and namespace, starting below `after`."""

    @abstractmethod
    def parents(self, thread_id: str) -> dict[Key, str | None]:
        """Every checkpoint of the thread, with its parent's id."""

    @abstractmethod
    def metadata(self, key: Key) -> str | None:
        """The row's metadata as JSON, or None if there is no such row."""

    def metadata_of(self, keys: Sequence[Key]) -> dict[Key, str]:
        """The metadata of those of the rows that exist."""
        return {key: found for key in keys if (found := self.metadata(key)) is not None}

    @abstractmethod
    def delta_children(self, key: Key, channels: Sequence[str]) -> list[str]:
        """The children whose counters name one of `channels`."""

    @abstractmethod
    def writes(self, key: Key, channels: Sequence[str] | None = None) -> list[Write]:
        """The writes at `key`, in the order they apply."""

    @abstractmethod
    def written(self, thread_id: str) -> list[Key]:
        """Every key that has writes, whether or not it has a row."""

    @abstractmethod
    def put_row(self, row: Row, overwrite: bool = False) -> None:
        """Store or replace the row, but not its writes. A blob that exists stays, unless `overwrite`."""

    @abstractmethod
    def put_writes(self, key: Key, writes: Sequence[Write], overwrite: bool = False) -> None:
        """A write whose task and `idx` are taken is dropped, unless `idx` is negative or `overwrite`."""

    def put_all(self, rows: Sequence[Row], writes: Sequence[tuple[Key, Sequence[Write]]]) -> None:
        """Store rows and writes, over any that exist. No row, blob or write may be given twice."""
        for row in rows:
            self.put_row(row, overwrite=True)
        for key, held in writes:
            self.put_writes(key, held, overwrite=True)

    def write_places(self, thread_id: str) -> set[tuple[Key, str, int]]:
        """The key, task and `idx` of each of the thread's writes."""
        return {(key, write.task_id, write.idx) for key in self.written(thread_id) for write in self.writes(key)}

    @abstractmethod
    def set_parent(self, key: Key, parent_id: str | None) -> None: ...

    @abstractmethod
    def delete(self, thread_id: str, keys: Sequence[Key]) -> None:
        """Delete rows, their writes, and the thread's blobs that no row names any more."""

    @abstractmethod
    def delete_tasks(self, key: Key, task_ids: Collection[str]) -> None: ...

    @abstractmethod
    def delete_thread(self, thread_id: str) -> None: ...

    @property
    @abstractmethod
    def transcripts(self) -> Transcripts: ...

    @abstractmethod
    def thread_ids(self, after: str | None, limit: int) -> list[str]:
        """Threads that have a checkpoint, in the store's order."""

    @abstractmethod
    def stray_thread_ids(self) -> list[str]:
        """Threads that have data but no checkpoint."""

    @abstractmethod
    def namespaces(self, thread_ids: Sequence[str]) -> list[tuple[Key, int]]:
        """The newest key of each namespace of consecutive threads, and how many of its ids are not `HIDDEN_IDS`."""

    def summaries(self, thread_ids: Sequence[str]) -> list[Summary]:
        """Of those of the threads that exist, which are consecutive in the store's order."""
        heads: dict[str, dict[Key, int]] = {thread_id: {} for thread_id in thread_ids}
        for key, count in self.namespaces(thread_ids) if thread_ids else ():
            heads.get(key.thread_id, {})[key] = count
        newest = ((held, max(held, key=lambda key: key.id)) for held in heads.values() if held)
        return [Summary(sum(held.values()), key, next((k for k in held if not k.ns), key)) for held, key in newest]

    @abstractmethod
    def totals(self, thread_ids: Sequence[str]) -> dict[str, Total]:
        """It reads every row of the threads."""

    @abstractmethod
    def disk_bytes(self) -> int:
        """All that the tables take, with their indexes and free space."""

    @abstractmethod
    def pieces(self, thread_id: str, spans: Sequence[Span]) -> list[Piece]: ...

    @abstractmethod
    def piece_refs(self, thread_id: str) -> set[Ref]: ...

    @abstractmethod
    def has_pieces(self, thread_id: str, refs: Collection[Ref]) -> bool: ...

    @abstractmethod
    def put_pieces(self, thread_id: str, pieces: Sequence[Piece]) -> None: ...

    @abstractmethod
    def delete_pieces(self, thread_id: str, refs: Iterable[Ref]) -> None: ...

    def can_take(self, thread_id: str, batch: PieceBatch) -> bool:
        """Whether the older pieces that a batch builds on still exist."""
        return not batch.needs or self.has_pieces(thread_id, batch.needs)


class Store(ABC):
    """A database. Each `deadline` is the `time.monotonic()` at which a call stops waiting or retrying."""

    backend: str
    location: str
    """Where the data is, with no secret in it."""
    identity: str
    """The same for every worker on this database, and different for another. PieceIndex once the store is `ready`."""
    blocks = True
    single_blob = False
    """Whether a row holds the checkpoint's values itself."""
    driver_error: type[Exception] = OSError
    """The driver's class for the errors that the store raises by itself."""

    def __init__(self, read_only: bool, compact: bool, timeout: float) -> None:
        self.read_only = read_only
        self.compact = compact
        self.timeout = timeout
        self.ready = False
        self.commits = self.written_bytes = self.retries = 0
        self.workers = Workers()
        self._queue = CommitQueue(self._commit_and_count, self.workers)

    def deadline(self) -> float:
        return time.monotonic() + self.timeout

    def timed_out(self, waiting_for: str) -> StorageError:
        message = f"{self.backend} database {self.location}: gave up after {self.timeout:g} s waiting for {waiting_for}"
        return storage_error(f"{message}. The limit is the saver's timeout=.", self.driver_error)

    def call(self, function: Callable[..., T], *args: object) -> Plan[T]:
        """Call something that uses this store, off the event loop if the store blocks."""
        return self.workers.call_if(self.blocks, function, *args)

    def commit(self, change: Change, deadline: float) -> Plan[Outcome]:
        """Store `change` if its conditions hold, in one commit with whatever else is waiting."""
        return self._queue.commit(change, deadline)

    def _commit_and_count(self, changes: Sequence[Change], deadline: float) -> list[Outcome]:
        outcomes = self.commit_all(changes, deadline)
        self.commits += Outcome.STORED in outcomes
        return outcomes

    @abstractmethod
    def commit_all(self, changes: Sequence[Change], deadline: float) -> list[Outcome]:
        """Store, in one transaction, each change whose conditions hold."""

    @abstractmethod
    def setup(self) -> None:
        """Create the missing tables, unless `read_only`. Until the store is `ready`, any call does this first."""

    @abstractmethod
    def read(self, work: Callable[[Tx], T], deadline: float) -> T:
        """Run `work`, perhaps more than once. Each of its calls sees a state that was committed."""

    @abstractmethod
    def snapshot(self, work: Callable[[Tx], T], deadline: float) -> T:
        """As `read`, but all the calls of `work` see one state."""

    @abstractmethod
    def write(self, thread_ids: Sequence[str], work: Callable[[Tx], T], deadline: float) -> T:
        """Run `work`, perhaps more than once, as one transaction that no writer to these threads overlaps.

        May raise `ThreadLocked`.
        """

    def for_background(self) -> "Store":
        """This store, or if it has only the caller's connection, another whose transactions stay out of theirs."""
        return self

    def pool_stats(self) -> dict[str, int] | None:
        """The counters of the connection pool, by psycopg's names, or None if the store uses no pool."""
        return None

    def enable_pieces(self) -> None:  # noqa: B027
        """Create the table of pieces."""

    def erase_log(self) -> None:  # noqa: B027
        """Remove the copies of deleted rows that the database's log holds, where that is up to the client."""

    def shrink(self) -> None:  # noqa: B027
        """Give free space back to the file system."""

    def close(self) -> None:  # noqa: B027
        """Release what the store opened itself."""
