"""Logic that is written once for sync and async.

A plan is a generator that yields each call that may block. One driver makes the call, the other awaits it.
"""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from delta_cache.process import PerProcess

P = ParamSpec("P")
T = TypeVar("T")

# Not the loop's default executor: sync nodes run there, and may be waiting for a saver call.
_executor = PerProcess(functools.partial(ThreadPoolExecutor, 32, "delta-savers"))


Call = tuple[Callable[..., Any], Sequence[Any], Callable[[], Awaitable[Any]] | None]
"""A function and its arguments; and what to await in its place, or None to await it on the executor."""

Plan = Generator[Call, Any, T]


def called(target: Any, name: str, /, *args: Any, **kwargs: Any) -> Plan[Any]:
    """`target.name(...)`, or its async twin `target.aname(...)`."""
    return (
        yield lambda: getattr(target, name)(*args, **kwargs), (), lambda: getattr(target, f"a{name}")(*args, **kwargs)
    )


def work(blocking: bool, function: Callable[..., T], /, *args: Any) -> Plan[T]:
    """A plain function, kept off the event loop if it is `blocking`."""
    result: T = (yield function, args, None) if blocking else function(*args)
    return result


def shielded(plan: Plan[T]) -> Plan[T]:
    """A plan that goes on to its end though the task that awaits it is cancelled."""
    result: T = yield run, (plan,), lambda: asyncio.shield(arun(plan))
    return result


def off_loop(function: Callable[..., T], /, *args: Any) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(_executor(), function, *args)


def in_background(function: Callable[..., None], /, *args: Any) -> None:
    _executor().submit(function, *args)


def listing(saver: Any, keep: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Call:
    """What `keep` takes from each item of `saver.list(...)`, or of `saver.alist(...)`."""

    async def later() -> list[Any]:
        return [keep(item) async for item in saver.alist(*args, **kwargs)]

    return lambda: list(map(keep, saver.list(*args, **kwargs))), (), later


def run(plan: Plan[T]) -> T:
    resume, outcome = plan.send, None
    while True:
        try:
            function, args, _ = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, outcome = plan.send, function(*args)
        except Exception as error:
            resume, outcome = plan.throw, error


async def arun(plan: Plan[T]) -> T:
    resume, outcome = plan.send, None
    while True:
        try:
            function, args, later = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, outcome = plan.send, await (later() if later else off_loop(function, *args))
        except Exception as error:
            resume, outcome = plan.throw, error


def _signed(method: T) -> T:
    """LangGraph inspects `put_writes` at the start of every run, and a ready signature is quicker to find."""
    method.__signature__ = inspect.signature(method)  # type: ignore[attr-defined, arg-type]
    return method


def sync(plan: Callable[Concatenate[Any, P], Plan[T]]) -> Callable[Concatenate[Any, P], T]:
    """The blocking method for a plan. It keeps the plan's signature, where LangGraph looks for `task_path`."""

    @functools.wraps(plan)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(plan(self, *args, **kwargs))

    return _signed(blocking)


def awaitable(
    plan: Callable[Concatenate[Any, P], Plan[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async method for a plan."""

    @functools.wraps(plan)
    async def waiting(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(plan(self, *args, **kwargs))

    return _signed(waiting)
