"""Turning a delta thread into a full one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, TypeVar, cast

from langgraph.channels.base import BaseChannel
from langgraph.channels.binop import BinaryOperatorAggregate
from langgraph.channels.delta import DeltaChannel
from langgraph.pregel import Pregel

from delta_savers.codec import wire
from delta_savers.codec.layout import Record, is_snapshot
from delta_savers.codec.wire import MSGPACK
from delta_savers.engine import hidden, history, rewrite, transcripts
from delta_savers.engine.history import Trace
from delta_savers.engine.reader import PAGE, Reader
from delta_savers.engine.rewrite import Rewriter
from delta_savers.graph import attach
from delta_savers.graph.attach import Graph
from delta_savers.graph.messages import delta_messages
from delta_savers.lifecycle import prune
from delta_savers.model.errors import SettingError
from delta_savers.model.keys import Key
from delta_savers.model.marker import COUNTERS, MARKER, counted, without
from delta_savers.model.rows import Blob
from delta_savers.model.upstream import DeltaSnapshot, is_transcript, recast_checkpoint_ns, replay

T = TypeVar("T")

Reducers = dict[str, BaseChannel[Any, Any, Any]]

_NEWEST_CHECKED = 8
_BYTES_AT_ONCE = 2**19


def reducers(graph: Graph, subgraphs: Mapping[str, Graph], ns: str) -> Reducers:
    """The reducer channels of the graph that wrote this namespace."""
    name = recast_checkpoint_ns(ns)
    owner = subgraphs.get(name) or dict(graph.get_subgraphs(recurse=True)).get(name) if ns else graph
    specs: Reducers = {
        # The same ids as the thread showed in delta mode, for messages that were stored without one.
        channel: delta_messages() if attach.is_plain_add_messages(spec) or is_transcript(spec) else spec
        for channel, spec in (owner if isinstance(owner, Pregel) else graph).channels.items()
        if isinstance(spec, DeltaChannel | BinaryOperatorAggregate) or is_transcript(spec)
    }
    # LangGraph cannot find a graph that a tool calls. It can be trusted to share only an agent's stock reducers.
    return specs if isinstance(owner, Pregel) else {ch: spec for ch, spec in specs.items() if _is_stock(spec)}


def _is_stock(spec: object) -> bool:
    module = getattr(getattr(spec, "reducer", None), "__module__", "")
    return module.partition(".")[0] in ("delta_savers", "deepagents", "langgraph")


def _replayed(reader: Reader, record: Record, specs: Reducers, previous: Record | None = None) -> dict[str, Blob]:
    """`previous` is a converted checkpoint in plain bytes, which saves a read if it is the parent."""
    key = record.key
    named = [ch for ch in counted(record.metadata) if ch in record.versions] + record.snapshots()
    if lacking := [channel for channel in named if channel not in specs]:
        name = recast_checkpoint_ns(key.ns)
        where = f" in subgraph {name!r}. If a tool calls it, pass subgraphs={{{name!r}: ...}}" if key.ns else ""
        raise SettingError(f"Thread {key.thread_id}: the graph has no reducer for channel {lacking[0]!r}{where}.")
    channels = [channel for channel in specs if channel in record.versions and not record.holds(channel)]

    def value(channel: str, trace: Trace) -> Blob:
        found = replay(specs[channel], transcripts.load_history(reader, key, channel, trace.steps)).get()
        return reader.codec.dump(found, f"channel {channel!r}", (key.thread_id, key.ns, channel))

    def from_parent(parent: Record, channel: str) -> Blob:
        seed = cast(Blob, parent.values.get(channel))
        trace = history.trace(record, channel, lambda _: parent, lambda _: seed)
        return value(channel, trace) if trace.steps[0].writes or not seed else seed

    if (
        previous
        and previous.key.id == record.parent_id
        and all(channel in previous.values or channel not in previous.versions for channel in channels)
    ):
        return {channel: from_parent(previous, channel) for channel in channels}
    return {channel: value(channel, trace) for channel, trace in reader.traces(key, channels).items()}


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


def _check(reader: Reader, expected: dict[Key, dict[str, Blob]]) -> None:
    stored = {row.key: reader.open(row) for row in reader.tx.rows(list(expected))} if expected else {}
    for key, values in expected.items():
        for channel, want in values.items():
            record = stored[key]
            same_bytes = channel in record.values and reader.expand(key, [record.values[channel]]) == [want]
            if not same_bytes and transcripts.value(reader, record, channel) != reader.codec.load(want):
                raise SettingError(
                    f"Thread {key.thread_id}: the reducer of channel {channel!r} gives different results for the same "
                    f"writes at checkpoint {key.id}, so nothing was converted."
                )


def _converted(reader: Reader, keys: Sequence[Key], specs: Reducers) -> Iterator[tuple[Record, dict[str, Blob]]]:
    """Each checkpoint that changes, with its replayed values. Oldest first, so each is one step from a whole value."""
    previous = None
    for record in islice(rewrite.items(reader, keys), len(keys)):
        assert isinstance(record, Record)
        replayed = _replayed(reader, record, specs, previous)
        metadata = without(record.metadata, MARKER, COUNTERS)
        if _unwrap_snapshots(reader, record) or replayed or metadata != record.metadata:
            record.values |= replayed
            yield replace(record, metadata=metadata, writes=[]), replayed
        previous = record


def _convert_namespace(reader: Reader, keys: Sequence[Key], specs: Reducers, rewriter: Rewriter | None) -> int:
    if rewriter is None:
        return sum(1 for _ in _converted(reader, keys, specs))
    # The newest value of each channel that has to be replayed, as the thread gives it before any change.
    before: dict[Key, dict[str, Blob]] = {}
    for record in map(reader.open, reader.pages(keys[::-1][:_NEWEST_CHECKED], rewrite.ROWS_AT_ONCE)):
        if not counted(record.metadata).keys() <= (known := set[str]().union(*before.values())):
            before[record.key] = without(_replayed(reader, record, specs), *known)
    count, changes = 0, _converted(reader, keys, specs)
    while page := _next_page(changes):
        rewriter.store(record for record, _ in page)
        _check(reader, {record.key: replayed for record, replayed in page if replayed})
        count += len(page)
    _check(reader, before)
    return count


def _next_page(changes: Iterator[tuple[Record, T]]) -> list[tuple[Record, T]]:
    page, size = [], 0
    for change in islice(changes, PAGE):
        page.append(change)
        if (size := size + sum(len(blob.data) for blob in change[0].plain_values())) > _BYTES_AT_ONCE:
            break
    return page


def convert(
    reader: Reader,
    graph: Graph,
    subgraphs: Mapping[str, Graph],
    head_only: bool,
    dry_run: bool,
) -> int:
    """Returns how many checkpoints were rewritten."""
    if head_only and not dry_run:
        prune.prune(reader, 1)
    compact = reader.compact or bool(reader.tx.piece_refs(reader.thread_id))
    rewriter = None if dry_run else Rewriter(reader, compact)
    keys = rewrite.oldest_first(reader)
    originals = hidden.among(reader.tx, keys)
    skipped = originals.keys() | (prune.doomed_by_prune(reader, 1) if head_only and dry_run else set())
    real = sorted((key for key in keys if key not in skipped), key=lambda key: key.ns)
    converted = sum(
        _convert_namespace(reader, list(held), reducers(graph, subgraphs, ns), rewriter)
        for ns, held in groupby(real, lambda key: key.ns)
    )
    if converted and not dry_run:
        for key, parent_id in reader.tx.parents(reader.thread_id).items() if originals else ():
            if (parent := key.at(parent_id or "")) in originals:
                reader.tx.set_parent(key, originals[parent])
        rewrite.delete(reader, list(originals))
    return converted
