"""Logic that is written once for sync and async callers.

A *plan* is a generator that yields whenever it has to wait. `run` drives it by blocking, and `arun` by awaiting.
"""

import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from delta_cache.process import PerProcess

T = TypeVar("T")

Wait = tuple[Callable[..., Any], Callable[..., Awaitable[Any]], Sequence[Any]]
"""A blocking function, its async twin, and the arguments for whichever is used."""

Plan = Generator[Wait, Any, T]

_WORKER_THREADS = 32
_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.1

_abandoned: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("abandoned", default=None)


def run(plan: Plan[T]) -> T:
    resume, outcome = plan.send, None
    while True:
        try:
            blocking, _, args = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, outcome = plan.send, blocking(*args)
        except Exception as error:
            resume, outcome = plan.throw, error


async def arun(plan: Plan[T]) -> T:
    resume, outcome = plan.send, None
    while True:
        try:
            _, awaiting, args = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, outcome = plan.send, await awaiting(*args)
        except Exception as error:
            resume, outcome = plan.throw, error


def call_method(target: Any, name: str, /, *args: Any, **kwargs: Any) -> Plan[Any]:
    """`target.name(...)`, or its async twin `target.aname(...)`."""
    return (
        yield lambda: getattr(target, name)(*args, **kwargs), lambda: getattr(target, f"a{name}")(*args, **kwargs), ()
    )


def shielded(plan: Plan[T]) -> Plan[T]:
    """A plan that goes on to its end though the task that awaits it is cancelled."""
    result: T = yield run, lambda plan: asyncio.shield(arun(plan)), (plan,)
    return result


def raise_if_abandoned() -> None:
    """Stop a `Workers.call_long` whose caller was cancelled."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise asyncio.CancelledError


def sleep(seconds: float) -> Plan[None]:
    yield time.sleep, asyncio.sleep, (seconds,)


def pauses(deadline: float) -> Iterator[float]:
    """One item for each attempt that there is time for: how long to pause if it fails."""
    pause = _FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


class Workers:
    """The threads on which one saver blocks for its async callers.

    They are not the loop's default executor, where sync nodes may be waiting for a saver call, and they are not
    shared between savers, so a database that stalls holds up no other.
    """

    def __init__(self) -> None:
        self._executor = PerProcess(partial(ThreadPoolExecutor, _WORKER_THREADS, "delta-savers"))
        # Long calls have threads of their own, so that reads and commits never queue behind them.
        self._long_executor = PerProcess(partial(ThreadPoolExecutor, _WORKER_THREADS, "delta-savers"))
        self.loop: asyncio.AbstractEventLoop | None = None
        """The first event loop to call that is still running. A caller's async connection belongs to it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()

    def running_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.get_running_loop()
        if self.loop is None or not self.loop.is_running():
            self.loop = loop
        return loop

    def call(self, function: Callable[..., T], /, *args: Any) -> Plan[T]:
        """Call a blocking function: directly for a sync caller, and on a worker for an async one."""
        result: T = yield function, partial(self.offload, function), args
        return result

    def call_if(self, blocks: bool, function: Callable[..., T], /, *args: Any) -> Plan[T]:
        return (yield from self.call(function, *args)) if blocks else function(*args)

    def call_long(self, function: Callable[[], T]) -> Plan[T]:
        """As `call`, for a function that works in steps and calls `raise_if_abandoned` between them."""

        async def awaiting() -> T:
            token = _abandoned.set(abandoned := threading.Event())
            try:
                done = self._on(self._long_executor(), function)
            finally:
                _abandoned.reset(token)
            try:
                return await done
            finally:
                abandoned.set()

        result: T = yield function, awaiting, ()
        return result

    def offload(self, function: Callable[..., T], /, *args: Any) -> Awaitable[T]:
        return self._on(self._executor(), function, *args)

    def _on(self, executor: ThreadPoolExecutor, function: Callable[..., T], /, *args: Any) -> Awaitable[T]:
        return self.running_loop().run_in_executor(executor, contextvars.copy_context().run, function, *args)

    def start(self, function: Callable[[], None]) -> None:
        self._executor().submit(function)
