"""Reading one thread inside a transaction."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from langgraph.checkpoint.serde.types import TASKS

from delta_savers.backends.store import Store, Tx
from delta_savers.codec import layout
from delta_savers.codec.compact.pieces import Packed
from delta_savers.codec.compact.unpacker import Unpacker
from delta_savers.codec.layout import Record, Value, reading
from delta_savers.codec.memo import Memo
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import MSGPACK
from delta_savers.engine import history
from delta_savers.engine.history import Trace
from delta_savers.model.errors import broken, storage_error
from delta_savers.model.keys import Key
from delta_savers.model.rows import Blob, Row, Write

PAGE = 32


class Reader:
    def __init__(self, tx: Tx, codec: Codec, thread_id: str, store: Store, remembers: bool = False) -> None:
        """One that `remembers` uses the pieces that this worker knows, and adds to them."""
        self.tx = tx
        self.codec = codec
        self.thread_id = thread_id
        self.single_blob = store.single_blob
        self.compact = store.compact
        self._driver_error = store.driver_error
        self._sends_in_writes = store.backend == "postgres"
        self._memo = None if remembers else Memo(thread_id)

    def of(self, thread_id: str) -> "Reader":
        """A reader of another thread, in the same transaction."""
        other = copy.copy(self)
        other.thread_id, other._memo = thread_id, Memo(thread_id)
        return other

    def require_current(self) -> None:
        if not self.tx.sees_commits:
            raise storage_error(
                "This call must see what other workers have written, and a REPEATABLE READ or SERIALIZABLE "
                "transaction hides that. Make it in READ COMMITTED, or outside your transaction.",
                self._driver_error,
            )

    def memo(self) -> Memo:
        if self._memo is None:
            self._memo = self.codec.memos.of(self.thread_id)
        return self._memo

    def open(self, row: Row, channels: Iterable[str] | None = None) -> Record:
        record = layout.to_record(row, self.codec)
        for channel in layout.lost_snapshots(row, record):
            if channels is None or channel in channels:
                raise broken(self.thread_id, row.key.id, f"its snapshot of {channel!r} is missing")
        if self._sends_in_writes and record.parent_id and record.head.get("v", 4) < 4:
            self._adopt_sends(record, record.parent_id)
        return record

    def _adopt_sends(self, record: Record, parent_id: str) -> None:
        """Before version 4, the Postgres saver left a checkpoint's pending sends in its parent's writes."""
        if sends := self.plain_writes(record.key, self.tx.writes(record.key.at(parent_id), [TASKS])):
            record.values[TASKS] = self.codec.dump([self.codec.load(w.blob) for w in sends], "the pending sends")
            record.versions[TASKS] = max(record.versions.values(), default=f"{1:032}.0")

    def get(self, key: Key) -> Record | None:
        row = self.tx.get(key)
        return row and self.open(row)

    def pages(self, keys: Sequence[Key], size: int = PAGE) -> Iterator[Row]:
        """The rows, in the order of `keys`, with one page in memory."""
        for start in range(0, len(keys), size):
            page = {row.key: row for row in self.tx.rows(keys[start : start + size])}
            yield from (page.pop(key) for key in keys[start : start + size] if key in page)

    def expand(self, key: Key, values: Sequence[Value]) -> list[Blob]:
        """The plain bytes of values that belong to the checkpoint at `key`."""
        packed = [value for value in values if isinstance(value, Packed)]
        expanded: Iterator[Blob] = iter(())
        if packed:
            memo = self.memo()
            unpacker = Unpacker(memo.pieces, self.codec.decrypt, lambda spans: self.tx.pieces(self.thread_id, spans))
            try:
                with reading(key):
                    expanded = iter(unpacker.expand(packed))
            finally:
                self.codec.memos.weigh(memo, "pieces", memo.pieces.size)
        return [next(expanded) if isinstance(value, Packed) else value for value in values]

    def value(self, record: Record, channel: str) -> Any:
        """The object that the record holds for a channel."""
        if channel not in record.values:
            return record.inline[channel]
        with reading(record.key):
            return self.codec.load(self.expand(record.key, [record.values[channel]])[0])

    def opened(self, key: Key, stored: Iterable[Blob]) -> list[Value]:
        with reading(key):
            return [layout.open_value(blob, self.codec) for blob in stored]

    def plain_writes(self, key: Key, writes: Sequence[Write]) -> list[Write]:
        blobs = self.expand(key, self.opened(key, (write.blob for write in writes))) if writes else []
        return [write._replace(blob=blob) for write, blob in zip(writes, blobs, strict=True)]

    def make_plain(self, records: Sequence[Record]) -> None:
        """Replace the records' values and writes with plain bytes, fetching their pieces together."""
        if not (records := [record for record in records if record.values or record.writes]):
            return
        stored = [
            value
            for record in records
            for value in (*record.values.values(), *self.opened(record.key, (w.blob for w in record.writes)))
        ]
        plain = iter(self.expand(records[0].key, stored))
        for record in records:
            record.values = {channel: next(plain) for channel in record.values}
            record.writes = [write._replace(blob=next(plain)) for write in record.writes]

    def traces(self, key: Key, channels: Sequence[str]) -> dict[str, Trace]:
        """Each channel's history at `key`, in plain bytes."""
        rows: dict[str, Row] = {}
        records: dict[str, Record] = {}

        def ancestor(checkpoint_id: str) -> Record | None:
            if checkpoint_id not in rows:
                for row in self.tx.ancestors(key.at(checkpoint_id), channels):
                    rows[row.key.id] = row
                    records.pop(row.key.id, None)
            if checkpoint_id in rows and checkpoint_id not in records:
                records[checkpoint_id] = self.open(rows[checkpoint_id], ())
            return records.get(checkpoint_id)

        def seed(record: Record, channel: str) -> Any:
            if channel in layout.lost_snapshots(rows[record.key.id], record):
                raise broken(self.thread_id, key.id, f"the snapshot of {channel!r} at {record.key.id} is missing")
            return record.values.get(channel) or self.codec.dump(record.inline[channel], f"channel {channel!r}")

        def trace(channel: str) -> Trace:
            if (target := ancestor(key.id)) is None:
                raise broken(self.thread_id, key.id, "it is not in the database")
            return history.trace(target, channel, ancestor, lambda r: seed(r, channel))

        traces = {channel: trace(channel) for channel in channels}
        steps = [step for found in traces.values() for step in found.steps]
        as_stored = [blob for step in steps for _, blob in step.writes]
        if {blob.type for blob in as_stored} <= {MSGPACK} and not any(type(step.seed) is Packed for step in steps):
            return traces
        opened = iter(self.opened(key, as_stored))
        stored: list[Value] = []
        for step in steps:
            stored += [step.seed] if step.seed else []
            stored += islice(opened, len(step.writes))
        plain = iter(self.expand(key, stored))
        return {
            channel: found._replace(steps=[step.map(lambda _: next(plain)) for step in found.steps])
            for channel, found in traces.items()
        }
