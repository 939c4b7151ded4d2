"""Comparing one thread in two places: in outline, to see what has changed, and in full, once it has arrived."""

import json
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.types import TASKS

from delta_savers.codec import wire
from delta_savers.codec.layout import Record
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import Kind
from delta_savers.engine import rewrite
from delta_savers.engine.reader import Reader
from delta_savers.engine.rewrite import Item
from delta_savers.lifecycle.fitting import may_inherit
from delta_savers.model.errors import ThreadError
from delta_savers.model.keys import Key
from delta_savers.model.marker import without
from delta_savers.model.rows import Blob, Entry

# What fitting a record to a layout may change.
_FITTED = ("channel_values", "channel_versions", "versions_seen", "pending_sends")


class Outline(NamedTuple):
    """What any run or operation changes in a thread. It is the same in every store and format, and cheap to read."""

    parents: dict[Key, str | None]
    writes: dict[tuple[Key, str, int], Blob | None]
    """By key, task and `idx`. Only interrupts, resumes and errors can be replaced, so only they have their value."""
    newest_metadata: Any

    @classmethod
    def read(cls, reader: Reader) -> "Outline":
        parents = {key: parent_id or None for key, parent_id in reader.tx.parents(reader.thread_id).items()}
        writes: dict[tuple[Key, str, int], Blob | None] = dict.fromkeys(reader.tx.write_places(reader.thread_id))
        for key in {key for key, _, idx in writes if idx < 0}:
            replaceable = reader.plain_writes(key, [write for write in reader.tx.writes(key) if write.idx < 0])
            writes.update({(key, write.task_id, write.idx): write.blob for write in replaceable})
        metadata = reader.tx.metadata(_newest(parents)) if parents else None
        return cls(parents, writes, json.loads(metadata or "null"))

    @classmethod
    def of(cls, items: Iterable[Item]) -> "Outline":
        parents: dict[Key, str | None] = {}
        writes: dict[tuple[Key, str, int], Blob | None] = {}
        metadata = {}
        for item in (item for item in items if not isinstance(item, Entry)):
            writes.update({(item.key, w.task_id, w.idx): w.blob if w.idx < 0 else None for w in item.writes})
            if isinstance(item, Record):
                parents[item.key], metadata[item.key] = item.parent_id, item.metadata
        return cls(parents, writes, metadata[_newest(parents)] if parents else None)

    def led_to(self, later: "Outline") -> bool:
        """Whether `later` is this thread after more runs or a prune, so that nothing here was made elsewhere."""
        if not self.parents:
            return True
        if (newest := _newest(self.parents)) not in later.parents:
            return False
        went_on = newest != _newest(later.parents) or any(
            _has_more_answers(value, later.writes.get(place)) for place, value in self.writes.items()
        )
        return all(
            place in later.writes and (went_on or later.writes[place] == value)
            for place, value in self.writes.items()
            if place[0] in later.parents
        )


def _has_more_answers(earlier: Blob | None, later: Blob | None) -> bool:
    """A node with several interrupts makes no checkpoint between them, but adds each answer to one list."""
    if not (earlier and later and wire.header(earlier.data)[0] is wire.header(later.data)[0] is Kind.ARRAY):
        return False
    few, more = (blob.data[wire.header(blob.data)[1] :] for blob in (earlier, later))
    return more != few and more.startswith(few)


def _newest(keys: Iterable[Key]) -> Key:
    return max(keys, key=lambda key: (key.id, key.ns))


def check_arrival(reader: Reader, sent: Iterable[Item], keys: Sequence[Key]) -> None:
    """Read the thread back, and raise unless it holds what was sent. `keys` are its checkpoints, in that order."""
    for want, have in zip_longest(sent, rewrite.items(reader, keys)):
        if want is None or have is None or not _same(want, have, reader.codec):
            raise ThreadError(
                reader.thread_id,
                f"checkpoint {(want or have).key.id} did not read back from the target as it was sent, "
                "so the target was left as it was.",
            )


def _same(want: Item, have: Item, codec: Codec) -> bool:
    if isinstance(want, Entry) or isinstance(have, Entry):
        return want == have
    if want.key != have.key or want.writes != have.writes:
        return False
    if not (isinstance(want, Record) and isinstance(have, Record)):
        return type(want) is type(have)
    # A store with shared blobs gives a snapshot to each checkpoint that has its version.
    gained = (channel for channel in want.versions if have.holds(channel) and not want.holds(channel))
    return (
        (want.parent_id, want.metadata) == (have.parent_id, have.metadata)
        and without(want.head, *_FITTED) == without(have.head, *_FITTED)
        and want.versions.keys() <= have.versions.keys()
        and all(_same_value(want, have, channel, codec) for channel in (*want.values, *want.inline))
        and all(may_inherit(want, channel) or channel == TASKS for channel in gained)
    )


def _same_value(want: Record, have: Record, channel: str, codec: Codec) -> bool:
    def value(record: Record) -> Any:
        blob = record.values.get(channel)
        return codec.load(blob) if isinstance(blob, Blob) else record.inline[channel]

    if channel in want.values and want.values[channel] == have.values.get(channel):
        return True
    if not have.holds(channel):
        return False
    first, second = value(want), value(have)
    return codec.dump(first, channel) == codec.dump(second, channel) or bool(first == second)
