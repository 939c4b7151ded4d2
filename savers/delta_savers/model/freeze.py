"""The mode and cadence that `from_config` fixes for the life of the process."""

import threading

from delta_savers.model.errors import CheckpointModeReconfigurationError
from delta_savers.model.marker import Mode
from delta_savers.model.options import DEFAULT_FREQUENCY, check_number

_frozen: tuple[Mode, int] | None = None
_lock = threading.Lock()


def frozen_checkpoint_channel_mode() -> Mode | None:
    return _frozen[0] if _frozen else None


def frozen_checkpoint_snapshot_frequency() -> int | None:
    return _frozen[1] if _frozen else None


def frequency_or_default(snapshot_frequency: int | None) -> int:
    if snapshot_frequency is None:
        return frozen_checkpoint_snapshot_frequency() or DEFAULT_FREQUENCY
    return check_number("snapshot_frequency", snapshot_frequency)


def check(mode: Mode, snapshot_frequency: int) -> None:
    if _frozen and _frozen != (mode, snapshot_frequency):
        key = "checkpoint_channel_mode" if _frozen[0] != mode else "checkpoint_delta.snapshot_frequency"
        raise CheckpointModeReconfigurationError(f"{key} is restart-required and cannot change in a running process")


def freeze(mode: Mode, snapshot_frequency: int) -> None:
    global _frozen
    with _lock:
        check(mode, snapshot_frequency)
        _frozen = mode, snapshot_frequency
