"""LangGraph's configs, checked and turned into keys, queries and metadata."""

import json
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import EXCLUDED_METADATA_KEYS, CheckpointMetadata

from delta_savers.model.limits import MAX_ID_BYTES, MAX_NAMESPACE_BYTES, MAX_SHORT_ID_BYTES, checked_json, checked_text

SCALARS = (str, int, float)

_FIELDS = ("thread_id", "checkpoint_ns", "checkpoint_id")


class Key(NamedTuple):
    """Names a checkpoint. An empty `id` stands for the latest in the namespace."""

    thread_id: str
    ns: str
    id: str

    def at(self, checkpoint_id: str) -> "Key":
        return Key(self.thread_id, self.ns, checkpoint_id)

    def config(self) -> RunnableConfig:
        return {"configurable": {"thread_id": self.thread_id, "checkpoint_ns": self.ns, "checkpoint_id": self.id}}


class Query(NamedTuple):
    """Which checkpoints to list. A field that is None matches all."""

    thread_id: str | None = None
    ns: str | None = None
    id: str | None = None
    before: str | None = None
    filter: Mapping[str, Any] | None = None


def key_to_write(config: RunnableConfig) -> Key:
    return _key(config, (MAX_ID_BYTES, MAX_NAMESPACE_BYTES, MAX_SHORT_ID_BYTES))


def key_to_read(config: RunnableConfig) -> Key:
    """Length is not checked, so that whatever an official saver wrote can be read and deleted."""
    return _key(config, (None, None, None))


def _key(config: RunnableConfig, limits: tuple[int | None, ...]) -> Key:
    get = (config.get("configurable") or {}).get
    thread_id, ns, id_ = get("thread_id"), get("checkpoint_ns") or "", get("checkpoint_id") or ""
    if type(thread_id) is type(ns) is type(id_) is str:
        names = thread_id + ns + id_
        if len(names) <= MAX_SHORT_ID_BYTES and names.isascii() and "\0" not in names:
            return Key(thread_id, ns, id_)
    return Key(*map(checked_text, _FIELDS, (thread_id, ns, id_), limits))


def to_query(config: RunnableConfig | None, filter: Mapping[str, Any] | None, before: RunnableConfig | None) -> Query:
    key = key_to_read(config) if config else None
    has_ns = config and config["configurable"].get("checkpoint_ns") is not None
    before_id = before and before["configurable"].get("checkpoint_id")
    return Query(
        key and key.thread_id,
        key.ns if key and has_ns else None,
        (key and key.id) or None,
        checked_text("before", before_id) if before_id else None,
        json.loads(checked_json("filter", filter)) if filter else None,
    )


def stored_metadata(config: RunnableConfig, given: CheckpointMetadata) -> dict[str, Any]:
    """What the official savers store: `given` and the config's scalars, with NUL dropped from their text."""
    merged: dict[str, Any] = dict(given)
    for section in ("metadata", "configurable"):
        source: Any = config.get(section)
        if type(source) is ChainMap:  # as a run's metadata is. Its own `items` is slow.
            source = {key: value for layer in reversed(source.maps) for key, value in layer.items()}
        for key, value in source.items() if source else ():
            if key not in EXCLUDED_METADATA_KEYS and isinstance(value, SCALARS) and key[:2] != "__":
                merged.setdefault(key, value)
    for key, value in merged.items():
        if isinstance(value, str) and "\0" in value:
            merged[key] = value.replace("\0", "")
    return merged


def matches(metadata: Mapping[str, Any], filter: Mapping[str, Any]) -> bool:
    """Whether each filter key, or the path that its dots spell, has an equal value. Missing equals None."""
    return all(_lookup(metadata, key) == value for key, value in filter.items())


def _lookup(metadata: Any, key: str) -> Any:
    if not isinstance(metadata, dict):
        return None
    first, dot, rest = key.partition(".")
    return metadata.get(key) if key in metadata or not dot else _lookup(metadata.get(first), rest)
