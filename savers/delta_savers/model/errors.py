"""Every error that the savers raise on purpose."""

from functools import cache
from typing import Any


class DeltaSaverError(Exception):
    """The base class."""


class SettingError(DeltaSaverError, ValueError):
    """An option, URL, config file or graph that cannot be used as given."""


class InputError(DeltaSaverError, ValueError):
    """An id, value or filter that cannot be stored or matched exactly. Nothing was written."""


class StorageError(DeltaSaverError):
    """The database is unreachable, full, read-only, or in a format that this release does not know.

    One that comes from SQLite or Postgres is also an instance of the error that their driver raised.
    """


def storage_error(message: str, driver_error: type) -> StorageError:
    return _also_a(driver_error)(message)


@cache
def _also_a(driver_error: type) -> type[StorageError]:
    members = {"__module__": __name__, "__reduce__": lambda error: (storage_error, (str(error), driver_error))}
    return type("StorageError", (StorageError, driver_error), members)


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
    """The thread was deleted or pruned under a write, or the write would break it. No saved state changed."""


def conflict(key: tuple[str, str, str], found: str) -> ThreadConflictError:
    advice = "Nothing that was saved has changed: read the thread's state again and retry."
    return ThreadConflictError(key[0], f"{found} {advice}")


class CheckpointDeleted(ThreadConflictError):
    """The checkpoint that a write builds on is gone."""

    checkpoint_id = ""


def deleted(key: tuple[str, str, str]) -> CheckpointDeleted:
    error = CheckpointDeleted(
        key[0],
        f"checkpoint {key[2]} was deleted, or was never saved, so nothing can be built on it. "
        "Read the thread's state again and retry. To import a thread, put its oldest checkpoint first.",
    )
    error.checkpoint_id = key[2]
    return error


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
