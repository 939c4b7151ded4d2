"""What the backends store and return. Nothing here is decoded."""

from typing import NamedTuple

from delta_savers.model.keys import Key


class Blob(NamedTuple):
    """A serialized value, as `dumps_typed` returns it."""

    type: str
    data: bytes


class Write(NamedTuple):
    """One value that a task wrote to a channel. The first three fields give the order in which writes apply.

    Interrupts, resumes and errors have a negative `idx`. Storing one again replaces it, where any other write stays.
    """

    task_path: str
    task_id: str
    idx: int
    channel: str
    blob: Blob


def to_write(task_path: str, task_id: str, idx: int, channel: str, kind: str, data: bytes | None) -> Write:
    return Write(task_path, task_id, idx, channel, Blob(kind, data or b""))


class Row(NamedTuple):
    """A stored checkpoint.

    `body` is the checkpoint and its values as a single blob (SQLite), or its JSON with most values moved to `blobs`,
    by channel and version (Postgres and memory).
    """

    key: Key
    parent_id: str | None
    metadata: str
    body: Blob | str
    blobs: dict[tuple[str, str], Blob]
    writes: list[Write]
    parent_counters: str | None = None


class Entry(NamedTuple):
    """One message of a transcript, whose id is `key.id`. Entry 0 is the header, which says what the transcript shares.

    Entries 1 to `fork_seq` are those of the transcript `parent_id`. `stamp` is random, and new for each stored entry.
    """

    key: Key
    seq: int
    blob: Blob
    stamp: int = 0
    parent_id: str | None = None
    fork_seq: int = 0
