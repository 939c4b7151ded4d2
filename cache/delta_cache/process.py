"""What has to happen once per process: state that a fork must not inherit, and periodic upkeep."""

import os
import random
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")

SWEEP_SECONDS = 5.0

# `os.getpid` is a system call, and this is asked for many times in each write.
_pid = [os.getpid()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pid.append(os.getpid()))


class PerProcess(Generic[T]):
    """A value that each process builds for itself on first use: a lock, a pool, an executor."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        # A parent's value stays referenced: finalising it would close sockets that the parent still uses.
        self._values: dict[int, T] = {}
        self._building: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy builds a value of its own."""
        return PerProcess, (self._build,)

    def __call__(self) -> T:
        pid = _pid[-1]
        if pid not in self._values:
            with self._building.setdefault(pid, threading.Lock()):
                if pid not in self._values:
                    self._values[pid] = self._build()
        return self._values[pid]

    def peek(self) -> T | None:
        """This process's value, if it was built."""
        return self._values.get(os.getpid())

    def take(self) -> T | None:
        """Hand over this process's value, if it was built, and forget it."""
        return self._values.pop(_pid[-1], None)


class Swept(Protocol):
    def sweep(self) -> None: ...


class _Janitor:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.charges: weakref.WeakSet[Swept] = weakref.WeakSet()
        threading.Thread(target=self._run, name="delta-cache-janitor", daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(SWEEP_SECONDS)
            self._sweep()

    def _sweep(self) -> None:
        with self.lock:
            charges = list(self.charges)
        for charge in charges:
            charge.sweep()


_janitor = PerProcess(_Janitor)


def keep_swept(charge: Swept) -> None:
    """Call `charge.sweep()` every few seconds for as long as it lives, even in an idle process."""
    janitor = _janitor()
    with janitor.lock:
        janitor.charges.add(charge)


unique = PerProcess(random.Random)
"""Random numbers that neither `random.seed` nor a fork repeats, without a system call for each."""
