"""The row interface that the three stores implement. It is synchronous, and never decodes a value."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from langchain_core.runnables import RunnableConfig

from delta_savers._plans import Plan, work
from delta_savers.codec.pieces import Batch, Piece, Ref, Span
from delta_savers.codec.wire import Blob

T = TypeVar("T")


class Key(NamedTuple):
    thread_id: str
    ns: str
    id: str

    def at(self, checkpoint_id: str) -> "Key":
        return Key(self.thread_id, self.ns, checkpoint_id)

    def config(self) -> RunnableConfig:
        return {"configurable": {"thread_id": self.thread_id, "checkpoint_ns": self.ns, "checkpoint_id": self.id}}


class Write(NamedTuple):
    """The first three fields give the order in which LangGraph applies writes."""

    task_path: str
    task_id: str
    idx: int
    channel: str
    blob: Blob


def to_write(task_path: str, task_id: str, idx: int, channel: str, kind: str, data: bytes | None) -> Write:
    return Write(task_path, task_id, idx, channel, Blob(kind, data or b""))


class Row(NamedTuple):
    """A stored checkpoint.

    `body` is the whole checkpoint as one blob (SQLite), or its JSON with most values moved to `blobs`,
    by channel and version (Postgres and memory).
    """

    key: Key
    parent_id: str | None
    metadata: str
    body: Blob | str
    blobs: dict[tuple[str, str], Blob]
    writes: list[Write]
    parent_counters: str | None = None


class Query(NamedTuple):
    thread_id: str | None = None
    ns: str | None = None
    id: str | None = None
    before: str | None = None
    filter: Mapping[str, Any] | None = None


class Summary(NamedTuple):
    thread_id: str
    checkpoints: int
    bytes: int
    flagged: bool
    """Whether the metadata of any checkpoint says that it is delta."""
    newest: Key


class Rivals(NamedTuple):
    """A write is in a race if a task that is not `ours` has written one of `channels`."""

    channels: Sequence[str] = ()
    ours: Sequence[str] = ()
    saved: bool = False
    """Whether the checkpoint was saved. If it is missing, the write is in a race with a delete."""


NO_RIVALS = Rivals()

Early = Callable[[], bool] | None
"""Whether a write's own checkpoint is still on its way to the store. The two may then share a commit."""


class Tx(ABC):
    """What can be done inside `Store.read` or `Store.write`."""

    @abstractmethod
    def get(self, key: Key) -> Row | None:
        """The row, or with an empty `key.id` the latest in the namespace."""

    @abstractmethod
    def rows(self, keys: Sequence[Key]) -> list[Row]:
        """Those of the rows that exist, in any order."""

    @abstractmethod
    def chain(self, key: Key, channels: Sequence[str]) -> list[Row]:
        """The row, its parent, and as a rule every further ancestor that `channels` need.

        A store may leave out other channels' blobs, and the data of their writes.
        """

    @abstractmethod
    def keys(self, query: Query, after: Key | None, limit: int) -> list[Key]:
        """Matching keys in descending order of id, thread and namespace, starting below `after`."""

    @abstractmethod
    def parents(self, thread_id: str) -> dict[Key, str | None]: ...

    @abstractmethod
    def exists(self, key: Key) -> bool: ...

    @abstractmethod
    def delta_children(self, key: Key, channels: Sequence[str]) -> list[str]:
        """The children whose counters name one of `channels`."""

    @abstractmethod
    def writes(self, key: Key, channels: Sequence[str] | None = None) -> list[Write]: ...

    @abstractmethod
    def written(self, thread_id: str) -> list[Key]:
        """Every key that has writes, whether or not it has a row."""

    @abstractmethod
    def put_row(self, row: Row, overwrite: bool = False) -> None:
        """Store the row but not its writes. A blob that exists stays, unless `overwrite`."""

    @abstractmethod
    def put_writes(self, key: Key, writes: Sequence[Write], overwrite: bool) -> int:
        """Returns how many were stored."""

    @abstractmethod
    def set_parent(self, key: Key, parent_id: str | None) -> None: ...

    @abstractmethod
    def delete(self, thread_id: str, keys: Sequence[Key]) -> None:
        """Delete rows, their writes, and the thread's blobs that no row names any more."""

    @abstractmethod
    def delete_tasks(self, key: Key, task_ids: Collection[str]) -> None: ...

    @abstractmethod
    def delete_thread(self, thread_id: str) -> None: ...

    @abstractmethod
    def copy_thread(self, source: str, target: str) -> None: ...

    @abstractmethod
    def thread_ids(self, after: str | None, limit: int) -> list[str]:
        """Threads that have a checkpoint, in the store's order."""

    @abstractmethod
    def stray_thread_ids(self) -> list[str]:
        """Threads that have data but no checkpoint."""

    @abstractmethod
    def summaries(self, thread_ids: Sequence[str]) -> list[Summary]: ...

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

    def require_current(self) -> None:  # noqa: B027
        """Raise if other workers may have committed rows that this transaction cannot see."""

    def put_batch(self, thread_id: str, batch: Batch) -> bool:
        """Store the new pieces, unless one that they need is gone."""
        if batch.needs and not self.has_pieces(thread_id, batch.needs):
            return False
        if batch.new:
            self.put_pieces(thread_id, batch.new)
        return True

    def try_writes(self, key: Key, writes: Sequence[Write], overwrite: bool, rivals: Rivals, batch: Batch) -> int:
        """`put_writes`, if nothing needs a closer look; else 0."""
        if (rivals.saved and not self.exists(key)) or self.delta_children(key, [write.channel for write in writes]):
            return 0
        if rivals.channels and any(w.task_id not in rivals.ours for w in self.writes(key, rivals.channels)):
            return 0
        return self.put_writes(key, writes, overwrite) if self.put_batch(key.thread_id, batch) else 0

    def try_row(self, row: Row, channels: Sequence[str], expected: int, batch: Batch) -> bool:
        """`put_row`, if the parent exists and has `expected` writes to `channels`."""
        parent = row.key.at(row.parent_id or "")
        if row.parent_id and not self.exists(parent):
            return False
        if (channels and len(self.writes(parent, channels)) != expected) or not self.put_batch(parent.thread_id, batch):
            return False
        self.put_row(row)
        return True


class Store(ABC):
    backend: str
    location: str
    """Where the data is, with no secret in it."""
    identity: str
    """The same for every worker on this database, and different for another database."""
    blocking = True
    whole_rows = False

    @abstractmethod
    def read(self, work: Callable[[Tx], T]) -> T:
        """Run `work`, perhaps more than once. Each of its calls sees a state that was committed."""

    @abstractmethod
    def snapshot(self, work: Callable[[Tx], T]) -> T:
        """As `read`, but all the calls of `work` see one state."""

    @abstractmethod
    def write(self, thread_ids: Sequence[str], work: Callable[[Tx], T]) -> T:
        """Run `work`, perhaps more than once, as one transaction that no writer to these threads overlaps."""

    def try_writes(
        self, key: Key, writes: Sequence[Write], overwrite: bool, rivals: Rivals, batch: Batch, early: Early
    ) -> Plan[int]:
        return work(
            self.blocking, self._quickly, key, lambda tx: tx.try_writes(key, writes, overwrite, rivals, batch), early
        )

    def try_row(self, row: Row, channels: Sequence[str], expected: int, batch: Batch) -> Plan[int]:
        return work(self.blocking, self._quickly, row.key, lambda tx: tx.try_row(row, channels, expected, batch))

    def _quickly(self, key: Key, work: Callable[[Tx], T], early: Early = None) -> T:
        return self.write([key.thread_id], work)

    def enable_pieces(self) -> None:  # noqa: B027
        """Create the table of pieces."""

    def scrub(self) -> None:  # noqa: B027
        """Remove the copies of deleted rows that the store's files still hold."""

    def shrink(self) -> None:  # noqa: B027
        """Give free space back to the file system."""

    def close(self) -> None:  # noqa: B027
        """Release what the store opened itself."""


def matches(metadata: Mapping[str, Any], filter: Mapping[str, Any]) -> bool:
    """Whether each filter key, or the path that its dots spell, has an equal value. Missing equals None."""
    return all(_lookup(metadata, key) == value for key, value in filter.items())


def _lookup(metadata: Any, key: str) -> Any:
    if not isinstance(metadata, dict):
        return None
    first, dot, rest = key.partition(".")
    return metadata.get(key) if key in metadata or not dot else _lookup(metadata.get(first), rest)
