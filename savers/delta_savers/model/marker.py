"""Telling a delta checkpoint from a full one."""

from collections.abc import Mapping
from typing import Any, Literal

from delta_savers.model.upstream import DeltaSnapshot

Mode = Literal["full", "delta"]

MARKER = "deerflow_checkpoint_channel_mode"
COUNTERS = "counters_since_delta_snapshot"
# Mark a hidden parent, and name the checkpoint that it copies. LangGraph never takes a `__` key from a caller's config.
HIDDEN = "__pruned_history"
TWIN_OF = "__twin_of"


def counted(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """The delta channels that this checkpoint has no snapshot of."""
    counters = metadata.get(COUNTERS)
    return counters if isinstance(counters, dict) else {}


def delta_channels(metadata: Mapping[str, Any], values: Mapping[str, Any]) -> list[str]:
    names = [*counted(metadata)]
    for name, value in values.items():
        if type(value) is DeltaSnapshot:
            names.append(name)
    return names


def is_delta(metadata: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Official savers write no marker, and a snapshot has no counters, so any one sign is enough."""
    return metadata.get(MARKER) == "delta" or bool(delta_channels(metadata, values))


def without(mapping: Mapping[str, Any], *keys: str) -> Any:
    return {key: value for key, value in mapping.items() if key not in keys}
