"""LangGraph's configs, checked and turned into keys, queries and metadata."""

import json
from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import EXCLUDED_METADATA_KEYS, CheckpointMetadata

from delta_savers.limits import MAX_ID_BYTES, MAX_NAMESPACE_BYTES, checked_json, checked_text
from delta_savers.stores.rows import Key, Query

MAX_SHORT_ID_BYTES = 256
SCALARS = (str, int, float)


def _key(limits: tuple[int | None, ...], config: RunnableConfig) -> Key:
    get = (config.get("configurable") or {}).get
    thread_id, ns, id_ = get("thread_id"), get("checkpoint_ns") or "", get("checkpoint_id") or ""
    if type(thread_id) is type(ns) is type(id_) is str:
        names = thread_id + ns + id_
        if len(names) <= MAX_SHORT_ID_BYTES and names.isascii() and "\0" not in names:
            return Key(thread_id, ns, id_)
    return Key(*map(checked_text, ("thread_id", "checkpoint_ns", "checkpoint_id"), (thread_id, ns, id_), limits))


to_write = partial(_key, (MAX_ID_BYTES, MAX_NAMESPACE_BYTES, MAX_SHORT_ID_BYTES))
to_read = partial(_key, (None, None, None))
"""Length is not checked, so that whatever an official saver wrote can be read and deleted."""


def to_list(config: RunnableConfig | None, filter: Mapping[str, Any] | None, before: RunnableConfig | None) -> Query:
    key = to_read(config) if config else None
    has_ns = config and config["configurable"].get("checkpoint_ns") is not None
    before_id = before and before["configurable"].get("checkpoint_id")
    return Query(
        key and key.thread_id,
        key.ns if key and has_ns else None,
        (key and key.id) or None,
        checked_text("before", before_id) if before_id else None,
        json.loads(checked_json("filter", filter)) if filter else None,
    )


def metadata(config: RunnableConfig, given: CheckpointMetadata) -> dict[str, Any]:
    """What the official savers store. Like them, it drops each NUL from a value that is text."""
    merged: dict[str, Any] = dict(given)
    for section in ("metadata", "configurable"):
        source: Any = config.get(section)
        if type(source) is ChainMap:  # as a run's metadata is. Its own `items` is slow.
            source = {key: value for layer in reversed(source.maps) for key, value in layer.items()}
        for key, value in source.items() if source else ():
            if key not in EXCLUDED_METADATA_KEYS and isinstance(value, SCALARS) and key[:2] != "__":
                merged.setdefault(key, value)
    return {key: v.replace("\0", "") if isinstance(v, str) and "\0" in v else v for key, v in merged.items()}


def check_run(config: RunnableConfig) -> None:
    """Refuse a run at its first read, since a refusal in `put` comes after its nodes have run."""
    to_write(config)
    checked_json("metadata", metadata(config, {}))
