"""Every error that the savers raise on purpose."""

from typing import Any


class DeltaSaverError(Exception):
    """The base class."""


class SettingError(DeltaSaverError, ValueError):
    """An option, URL, config file or graph that cannot be used as given."""


class InputError(DeltaSaverError, ValueError):
    """An id, value or filter that cannot be stored or matched exactly. Nothing was written."""


class StorageError(DeltaSaverError):
    """The database is unreachable, full, read-only, or in a format that this release does not know."""


class UnsupportedError(DeltaSaverError, NotImplementedError):
    """The wrapped saver cannot do this, or cannot do it safely."""


class CheckpointModeReconfigurationError(DeltaSaverError):
    """The mode or cadence differs from the one that `from_config` froze."""


class ThreadError(DeltaSaverError):
    """An error about one thread. `thread_id` is None only where `attach` refuses a graph for every thread."""

    def __init__(self, thread_id: str | None, reason: str) -> None:
        super().__init__(reason if thread_id is None else f"Thread {thread_id}: {reason}")
        self.thread_id = thread_id
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.thread_id, self.reason), self.__dict__


class CheckpointModeMismatchError(ThreadError):
    """A full-mode saver met a delta checkpoint."""


class ThreadConflictError(ThreadError):
    """A write would change a saved state or be lost. No saved state changed."""


class BrokenHistoryError(ThreadError):
    """Data that a checkpoint needs is missing or damaged."""

    checkpoint_id: str | None = None


def broken(thread_id: str, checkpoint_id: str, found: str) -> BrokenHistoryError:
    error = BrokenHistoryError(
        thread_id,
        f"checkpoint {checkpoint_id} cannot be rebuilt: {found}. "
        "Restore the thread from a backup, or continue from an earlier checkpoint.",
    )
    error.checkpoint_id = checkpoint_id
    return error
