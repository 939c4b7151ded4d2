"""Turning a delta thread into a full one."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from langgraph.channels.base import BaseChannel
from langgraph.channels.binop import BinaryOperatorAggregate
from langgraph.channels.delta import DeltaChannel
from langgraph.pregel import Pregel

from delta_savers._upstream import DeltaSnapshot, recast_checkpoint_ns, replay
from delta_savers.codec import wire
from delta_savers.codec.values import Slot
from delta_savers.codec.wire import MSGPACK, Blob
from delta_savers.errors import SettingError
from delta_savers.lifecycle import prune, rewrite
from delta_savers.lifecycle.rewrite import Rewriter
from delta_savers.mode import attach
from delta_savers.mode.attach import Graph
from delta_savers.mode.marker import COUNTERS, MARKER, counted, without
from delta_savers.mode.messages import delta_messages
from delta_savers.stores.layout import Record, is_snapshot
from delta_savers.stores.reader import Reader
from delta_savers.stores.rows import Key
from delta_savers.stores.saver import load_history

Reducers = dict[str, BaseChannel[Any, Any, Any]]


def reducers(graph: Graph, ns: str) -> Reducers:
    """The reducer channels that LangGraph reads this namespace with: its subgraph's, if it can find one."""
    found = next(graph.get_subgraphs(namespace=recast_checkpoint_ns(ns), recurse=True), None) if ns else None
    owner = found[1] if found and isinstance(found[1], Pregel) else graph
    return {
        # The same ids as the thread showed in delta mode, for messages that were stored without one.
        name: delta_messages() if attach.is_plain_add_messages(channel) else channel
        for name, channel in owner.channels.items()
        if isinstance(channel, DeltaChannel | BinaryOperatorAggregate)
    }


def _replayed(reader: Reader, record: Record, specs: Reducers) -> dict[str, Blob]:
    key = record.key
    named = [ch for ch in counted(record.metadata) if ch in record.versions] + record.snapshots()
    if lacking := [channel for channel in named if channel not in specs]:
        raise SettingError(
            f"Thread {key.thread_id}: the graph has no reducer for channel {lacking[0]!r}"
            f"{f' in namespace {key.ns!r}' if key.ns else ''}. Pass the graph that wrote the thread."
        )
    channels = [channel for channel in specs if channel in record.versions and not record.holds(channel)]
    return {
        ch: reader.codec.dump(
            replay(specs[ch], load_history(reader.codec, key, ch, trace.steps)).get(),
            f"channel {ch!r}",
            Slot(*key[:2], ch),
        )
        for ch, trace in (reader.traces(key, channels) if channels else {}).items()
    }


def _unwrap_snapshots(reader: Reader, record: Record) -> bool:
    """Replace each snapshot with its plain value. Returns whether there was one."""
    codec, found = reader.codec, False
    for channel, blob in record.values.items():
        assert isinstance(blob, Blob)
        if is_snapshot(blob):
            record.values[channel], found = Blob(MSGPACK, blob.data[wire.header(blob.data)[1] :]), True
        elif codec.opaque and type(value := codec.load(blob)) is DeltaSnapshot:
            record.values[channel], found = codec.dump(value.value, f"channel {channel!r}"), True
    for channel, value in record.inline.items():
        if type(value) is DeltaSnapshot:
            record.inline[channel], found = value.value, True
    return found


def _check(reader: Reader, key: Key, expected: dict[str, Blob]) -> None:
    record = reader.get(key)
    assert record is not None
    stored = reader.expand(key, [record.values[channel] for channel in expected])
    for (channel, want), have in zip(expected.items(), stored, strict=True):
        if have != want and reader.codec.load(have) != reader.codec.load(want):
            raise SettingError(
                f"Thread {key.thread_id}: the reducer of channel {channel!r} gives different results for the same "
                f"writes at checkpoint {key.id}, so nothing was converted."
            )


def _convert_namespace(reader: Reader, keys: Sequence[Key], specs: Reducers, rewriter: Rewriter | None) -> int:
    """Oldest first, so that each checkpoint is one step from a whole value."""
    head = reader.get(keys[-1])
    head_before = _replayed(reader, head, specs) if head else {}
    converted = 0
    for record in map(reader.open, reader.pages(keys, 1)):
        replayed = _replayed(reader, record, specs)
        reader.make_plain([record])
        metadata = without(record.metadata, MARKER, COUNTERS)
        if _unwrap_snapshots(reader, record) or replayed or metadata != record.metadata:
            converted += 1
            if rewriter:
                record.values |= replayed
                record.metadata = metadata
                rewriter.row(record)
                _check(reader, record.key, replayed)
    if rewriter:
        _check(reader, keys[-1], head_before)
    return converted


def convert(reader: Reader, graph: Graph, whole: bool, compact: bool, head_only: bool, dry_run: bool) -> int:
    """Returns how many checkpoints were rewritten."""
    if head_only and not dry_run:
        prune.prune(reader, whole, 1)
    compact = compact or bool(reader.tx.piece_refs(reader.thread_id))
    rewriter = None if dry_run else Rewriter(reader, whole, compact)
    keys = rewrite.oldest_first(reader)
    stubs = prune.stubs_among(reader, keys)
    skipped = stubs | (prune.doomed_by_prune(reader, 1) if head_only and dry_run else set())
    real = sorted((key for key in keys if key not in skipped), key=lambda key: key.ns)
    converted = sum(
        _convert_namespace(reader, list(held), reducers(graph, ns), rewriter)
        for ns, held in groupby(real, lambda key: key.ns)
    )
    if converted and not dry_run:
        for key, parent_id in reader.tx.parents(reader.thread_id).items() if stubs else ():
            if key.at(parent_id or "") in stubs:
                reader.tx.set_parent(key, None)
        rewrite.delete(reader, list(stubs))
    return converted
