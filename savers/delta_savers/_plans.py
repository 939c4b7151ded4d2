"""Logic that is written once for sync and async.

A plan is a generator that yields each call that may block. One driver makes the call, the other awaits it.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from delta_cache.process import PerProcess

P = ParamSpec("P")
T = TypeVar("T")

# Not the loop's default executor: sync nodes run there, and may be waiting for a saver call.
_executor = PerProcess(functools.partial(ThreadPoolExecutor, 32, "delta-savers"))


class Call(NamedTuple):
    now: Callable[[], Any]
    later: Callable[[], Awaitable[Any]] | None


Plan = Generator[Call, Any, T]


def method(target: Any, name: str, /, *args: Any, **kwargs: Any) -> Call:
    """`target.name(...)`, or its async twin `target.aname(...)`."""
    return Call(lambda: getattr(target, name)(*args, **kwargs), lambda: getattr(target, f"a{name}")(*args, **kwargs))


def work(blocking: bool, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Call:
    """A plain function, kept off the event loop if it is `blocking`."""
    now = functools.partial(function, *args, **kwargs)
    return Call(now, (lambda: asyncio.get_running_loop().run_in_executor(_executor(), now)) if blocking else None)


def listing(saver: Any, keep: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Call:
    """What `keep` takes from each item of `saver.list(...)`, or of `saver.alist(...)`."""

    async def later() -> list[Any]:
        return [keep(item) async for item in saver.alist(*args, **kwargs)]

    return Call(lambda: list(map(keep, saver.list(*args, **kwargs))), later)


def run(plan: Plan[T]) -> T:
    resume, outcome = plan.send, None
    while True:
        try:
            call = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, outcome = plan.send, call.now()
        except Exception as error:
            resume, outcome = plan.throw, error


async def arun(plan: Plan[T]) -> T:
    resume, outcome = plan.send, None
    while True:
        try:
            call = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, outcome = plan.send, await call.later() if call.later else call.now()
        except Exception as error:
            resume, outcome = plan.throw, error


def sync(plan: Callable[Concatenate[Any, P], Plan[T]]) -> Callable[Concatenate[Any, P], T]:
    """The blocking method for a plan. It keeps the plan's signature, where LangGraph looks for `task_path`."""

    @functools.wraps(plan)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(plan(self, *args, **kwargs))

    return blocking


def awaitable(
    plan: Callable[Concatenate[Any, P], Plan[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async method for a plan."""

    @functools.wraps(plan)
    async def waiting(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(plan(self, *args, **kwargs))

    return waiting
