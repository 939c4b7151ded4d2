"""What threads there are, found from the indexes and each thread's newest row."""

import json
import uuid
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

from delta_savers.backends.store import Summary
from delta_savers.codec import layout
from delta_savers.engine.reader import Reader
from delta_savers.lifecycle import interrupts
from delta_savers.model.errors import BrokenHistoryError, SettingError, StorageError
from delta_savers.model.limits import checked_json
from delta_savers.model.marker import Mode, is_delta
from delta_savers.model.rows import Row

_UUID_EPOCH = datetime(1582, 10, 15, tzinfo=UTC)
_ROWS_AT_ONCE = 16

Order = Literal["id", "size", "activity"]
Where = Mapping[str, Any]
"""The value that each metadata key must have. A set stands for any one of its members."""


class ThreadInfo(NamedTuple):
    """`bytes` is None unless sizes were asked for. `metadata` is that of the newest root checkpoint."""

    thread_id: str
    mode: Mode
    checkpoints: int
    bytes: int | None
    last_activity: datetime | None
    interrupted: bool
    metadata: dict[str, Any]


class Selection(NamedTuple):
    """Which threads a call is about. A field that is None matches all."""

    where: dict[str, list[Any]] | None = None
    interrupted: bool | None = None
    idle_since: datetime | None = None


def checked_where(where: Where | None) -> dict[str, list[Any]] | None:
    """Each key with the values that it may have, as they would be stored."""
    if where is None:
        return None
    if not isinstance(where, Mapping):
        raise SettingError(f"where must be a dict of metadata keys and values, not {type(where).__name__}")
    choices = {key: list(value) if isinstance(value, Set) else [value] for key, value in where.items()}
    return dict(json.loads(checked_json("where", choices)))


def made_at(checkpoint_id: str) -> datetime | None:
    """LangGraph's checkpoint ids are version 6 UUIDs, which begin with the time."""
    with suppress(ValueError, OverflowError):
        number = uuid.UUID(checkpoint_id).int
        if number >> 76 & 0xF == 6:
            return _UUID_EPOCH + timedelta(microseconds=(number >> 80 << 12 | number >> 64 & 0xFFF) // 10)
    return None


def stamped_at(record: layout.Record) -> datetime | None:
    with suppress(KeyError, TypeError, ValueError):
        stamped = datetime.fromisoformat(record.head["ts"])
        return stamped if stamped.tzinfo else stamped.replace(tzinfo=UTC)
    return None


def describe(reader: Reader, thread_ids: Sequence[str], selection: Selection, sizes: bool = False) -> list[ThreadInfo]:
    """Those of the threads that are selected. The ids are consecutive in the store's order."""
    summaries = {summary.root: summary for summary in reader.tx.summaries(thread_ids)}
    if where := selection.where:
        stored = reader.tx.metadata_of(list(summaries))
        summaries = {key: summary for key, summary in summaries.items() if _matches(_parsed(stored[key]), where)}
    found = [_info(reader, summaries[row.key], row, selection) for row in reader.pages(list(summaries), _ROWS_AT_ONCE)]
    found = [info for info in found if selection.interrupted in (None, info.interrupted)]
    if since := selection.idle_since:
        found = [info for info in found if info.last_activity and info.last_activity < since]
    if sizes:
        totals = reader.tx.totals([info.thread_id for info in found])
        found = [
            info._replace(bytes=total.bytes, mode="delta" if total.flagged else info.mode)
            for info, total in ((info, totals[info.thread_id]) for info in found)
        ]
    return found


def _parsed(metadata: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(metadata))
    return {}


def _matches(metadata: dict[str, Any], where: dict[str, list[Any]]) -> bool:
    def same(stored: Any, wanted: Any) -> bool:
        return stored == wanted and isinstance(stored, bool) == isinstance(wanted, bool)

    return all(key in metadata and any(same(metadata[key], v) for v in values) for key, values in where.items())


def _info(reader: Reader, summary: Summary, root: Row, selection: Selection) -> ThreadInfo:
    """An encrypted or damaged thread is still listed, with what its metadata, writes and ids show."""
    metadata, time = _parsed(root.metadata), made_at(summary.newest.id)
    delta, interrupted = is_delta(metadata, {}), bool(interrupts.unanswered(root.writes))
    try:
        record = layout.to_record(root, reader.codec)
        delta = delta or bool(record.snapshots()) or is_delta({}, record.inline)
        interrupted = interrupts.waits(reader.of(root.key.thread_id), record)
        if summary.newest == root.key or time is None:
            time = stamped_at(record) or time
    except (BrokenHistoryError, LookupError, TypeError, ValueError):
        pass
    except StorageError:
        if selection.interrupted is not None:
            raise  # without the key, a static interrupt cannot be seen
    mode: Mode = "delta" if delta else "full"
    return ThreadInfo(root.key.thread_id, mode, summary.checkpoints, None, time, interrupted, metadata)


def ranked(infos: Sequence[ThreadInfo], order: Order) -> list[ThreadInfo]:
    if order == "size":
        return sorted(infos, key=lambda info: info.bytes or 0, reverse=True)
    return sorted(infos, key=lambda info: info.last_activity or _UUID_EPOCH, reverse=True)


def delete_if_selected(reader: Reader, selection: Selection) -> bool:
    if selected := bool(describe(reader, [reader.thread_id], selection)):
        reader.tx.delete_thread(reader.thread_id)
    return selected
