"""Reading checkpoints and histories, and turning stored bytes into LangGraph's objects."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple, DeltaChannelHistory

from delta_savers.codec.layout import Record, reading
from delta_savers.codec.values import Codec
from delta_savers.engine import hidden, history
from delta_savers.engine.database import Database
from delta_savers.engine.history import Trace
from delta_savers.engine.reader import PAGE, Reader
from delta_savers.model.keys import Key, Query, key_to_read, key_to_write, stored_metadata, to_query
from delta_savers.model.limits import checked_json
from delta_savers.model.marker import HIDDEN, counted
from delta_savers.model.plans import Plan
from delta_savers.model.rows import Blob

# Keys are cheap to hold and, across threads, cost a scan of the table to find.
_KEY_PAGE = 20_000


def get_tuple(database: Database, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
    key = key_to_read(config)
    if run := database.runs.start(config, key):
        # A refusal in `put` would come after the run's nodes have run.
        key_to_write(config)
        checked_json("metadata", stored_metadata(config, {}))
    record = yield from get_record(database, key)
    if record is None:
        return None
    is_full = not (record.replayed() or record.snapshots())
    if run:
        run.read(record.key.id, record.writes, is_full)
        run.just_read = (record.key, partial(to_tuple, database.codec, record)) if record.replayed() else None
    else:
        record.key = database.runs.start_update(config, record.key, is_full)
    return to_tuple(database.codec, record)


def get_record(database: Database, key: Key) -> Plan[Record | None]:
    def fetch(reader: Reader) -> Record | None:
        record = reader.get(key)
        if record is None or (HIDDEN in record.metadata and not key.id):
            return None
        reader.make_plain([record])
        if reader.compact and not counted(record.metadata):
            reader.memo().pieces.tips[key.ns] = record.key.id
        return record

    return database.read(key.thread_id, fetch)


def to_tuple(codec: Codec, record: Record) -> CheckpointTuple:
    key = record.key
    with reading(key):
        values = {ch: codec.load(cast(Blob, v), (key.thread_id, key.ns, ch)) for ch, v in record.values.items()}
        writes = [(write.task_id, write.channel, codec.load(write.blob)) for write in record.writes]
    return CheckpointTuple(
        key.config(),
        cast(Checkpoint, {**record.head, "channel_values": record.inline | values}),
        cast(CheckpointMetadata, record.metadata),
        key.at(record.parent_id).config() if record.parent_id else None,
        writes,
    )


def pages(
    database: Database,
    config: RunnableConfig | None,
    filter: Mapping[str, Any] | None,
    before: RunnableConfig | None,
    limit: int | None,
) -> Iterator[Plan[list[Record]]]:
    """A plan for each page of a listing. No lock, cursor or connection is held between them."""
    query, limit = to_query(config, filter, before), None if limit is None else int(limit)
    if limit is not None and limit < 0 and database.store.backend == "sqlite":
        limit = None  # as in SQLite's own LIMIT, which its official saver passes on
    keys: list[Key] = []
    after: Key | None = None
    more = True

    def page() -> Plan[list[Record]]:
        nonlocal after, limit, more
        if not keys:
            size = min(limit or _KEY_PAGE, _KEY_PAGE if after or query.ns is None else 8 * PAGE)
            keys.extend((yield from database.store.call(database.query, lambda tx: tx.keys(query, after, size))))
            more, after = len(keys) == size, keys[-1] if keys else None
        wanted, keys[:PAGE] = keys[:PAGE], []
        found: dict[Key, Record] = {}
        for thread_id in {key.thread_id for key in wanted}:
            found |= yield from database.read(thread_id, partial(_visible, wanted))
        records = [found[key] for key in wanted if key in found][:limit]
        limit = None if limit is None else limit - len(records)
        return records

    while (keys or more) and (limit is None or limit > 0):
        yield page()


def _visible(keys: Sequence[Key], reader: Reader) -> dict[Key, Record]:
    """The thread's records among `keys`, less hidden parents. A twin's child names the twin's original."""
    rows = reader.tx.rows([key for key in keys if key.thread_id == reader.thread_id])
    records = [record for record in map(reader.open, rows) if HIDDEN not in record.metadata]
    reader.make_plain(records)
    originals = hidden.among(reader.tx, {record.key.at(record.parent_id) for record in records if record.parent_id})
    for record in records if originals else ():
        record.parent_id = originals.get(record.key.at(record.parent_id or ""), record.parent_id)
    return {record.key: record for record in records}


def get_history(
    database: Database, config: RunnableConfig, channels: Sequence[str], use_cache: bool
) -> Plan[Mapping[str, DeltaChannelHistory]]:
    key, codec = key_to_read(config), database.codec
    if not channels:
        return {}
    if database.cache and use_cache and key.id and database.store.ready:
        steps = yield from database.cache.steps(codec, key, channels, lambda missed, _: traces(database, key, missed))
    else:
        steps = {ch: trace.steps for ch, trace in (yield from traces(database, key, channels)).items()}
    return {channel: history.load(codec, key, channel, steps[channel]) for channel in channels}


def traces(database: Database, key: Key, channels: Sequence[str]) -> Plan[dict[str, Trace]]:
    def fetch(reader: Reader) -> dict[str, Trace]:
        latest = [key] if key.id else reader.tx.keys(Query(key.thread_id, key.ns), None, 1)
        if not latest:
            return dict.fromkeys(channels, Trace([], False))
        found = reader.traces(latest[0], list(channels))
        if reader.compact:
            reader.memo().pieces.tips[key.ns] = latest[0].id
        return found

    return database.read(key.thread_id, fetch)
