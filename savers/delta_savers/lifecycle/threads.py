"""What threads there are, found without decoding their state."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from delta_savers.codec import layout
from delta_savers.codec.values import Codec
from delta_savers.engine.reader import Reader
from delta_savers.model.errors import DeltaSaverError
from delta_savers.model.marker import Mode, is_delta
from delta_savers.model.rows import Row, Summary

_UUID_EPOCH = datetime(1582, 10, 15, tzinfo=UTC)


class ThreadInfo(NamedTuple):
    thread_id: str
    mode: Mode
    checkpoints: int
    bytes: int
    last_activity: datetime | None


def made_at(checkpoint_id: str) -> datetime | None:
    """LangGraph's checkpoint ids are version 6 UUIDs, which begin with the time."""
    with suppress(ValueError, OverflowError):
        number = uuid.UUID(checkpoint_id).int
        if number >> 76 & 0xF == 6:
            return _UUID_EPOCH + timedelta(microseconds=(number >> 80 << 12 | number >> 64 & 0xFFF) // 10)
    return None


def describe(reader: Reader, thread_ids: Sequence[str]) -> list[ThreadInfo]:
    summaries = {summary.newest: summary for summary in reader.tx.summaries(thread_ids)}
    return [_info(reader.codec, summaries[row.key], row) for row in reader.pages(list(summaries), 16)]


def _info(codec: Codec, summary: Summary, newest: Row) -> ThreadInfo:
    delta, time = summary.flagged, made_at(newest.key.id)
    # An encrypted or damaged thread is still listed, with what its metadata and id show.
    with suppress(DeltaSaverError, KeyError, TypeError, ValueError):
        record = layout.to_record(newest, codec)
        delta = delta or bool(record.snapshots()) or is_delta({}, record.inline)
        stamped = datetime.fromisoformat(record.head["ts"])
        time = stamped if stamped.tzinfo else stamped.replace(tzinfo=UTC)
    return ThreadInfo(summary.thread_id, "delta" if delta else "full", summary.checkpoints, summary.bytes, time)


def is_idle(info: ThreadInfo, since: datetime) -> bool:
    return info.last_activity is not None and info.last_activity < since


def delete_if_idle(reader: Reader, since: datetime) -> bool:
    idle = any(is_idle(info, since) for info in describe(reader, [reader.thread_id]))
    if idle:
        reader.tx.delete_thread(reader.thread_id)
    return idle
