"""Timing a saver's calls, as OpenTelemetry spans and for whoever observes them.

Only a call's name, its duration and the class of its error are recorded. An error's text may quote a value.
"""

import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager, nullcontext
from typing import Any, TypeVar

from delta_savers.model.errors import ThreadConflictError
from delta_savers.model.plans import Plan, arun, run

try:
    from opentelemetry import trace
except ImportError:
    trace = None  # type: ignore[assignment]

T = TypeVar("T")

Observer = Callable[[str, float, str | None], None]
"""Takes a call's name, its seconds, and the kind of its error if it failed."""

_tracer = trace and trace.get_tracer("delta_savers")


def _tracing() -> bool:
    """Whether the application has set a tracer provider."""
    return trace is not None and type(trace.get_tracer_provider()) is not trace.ProxyTracerProvider


class Monitor:
    """With no tracer provider and no observer, each method returns what it was given."""

    def __init__(self, attributes: dict[str, str]) -> None:
        self.attributes = attributes
        self.observers: list[Observer] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Monitor, (self.attributes,)

    def call(self, name: str, plan: Plan[T]) -> Plan[T]:
        return self._call(name, plan) if self.observers or _tracing() else plan

    def listing(self, name: str, items: Generator[T]) -> Generator[T]:
        return self._listing(name, items) if self.observers or _tracing() else items

    def alisting(self, name: str, items: AsyncGenerator[T]) -> AsyncGenerator[T]:
        return self._alisting(name, items) if self.observers or _tracing() else items

    def _call(self, name: str, plan: Plan[T]) -> Plan[T]:
        # Not a `with` in the plan: that of a cancelled caller is closed later, in some other context.
        def blocking() -> T:
            with closing(_Call(self, name)) as call, call.step():
                return run(plan)

        async def awaiting() -> T:
            with closing(_Call(self, name)) as call, call.step():
                return await arun(plan)

        result: T = yield blocking, awaiting, ()
        return result

    def _listing(self, name: str, items: Generator[T]) -> Generator[T]:
        with closing(_Call(self, name)) as call, closing(items):
            while True:
                with call.step():
                    if (item := next(items, None)) is None:
                        return
                yield item

    async def _alisting(self, name: str, items: AsyncGenerator[T]) -> AsyncGenerator[T]:
        with closing(_Call(self, name)) as call:
            async with aclosing(items):
                while True:
                    with call.step():
                        if (item := await anext(items, None)) is None:
                            return
                    yield item


class _Call:
    """Between the steps of a listing the caller's code runs, which is neither timed nor inside the span."""

    def __init__(self, monitor: Monitor, name: str) -> None:
        self._monitor, self._name = monitor, name
        self._seconds = 0.0
        self._error: str | None = None
        self._span = None
        if _tracing():
            self._span = _tracer.start_span(f"checkpoint.{name}", None, trace.SpanKind.CLIENT, monitor.attributes)

    @contextmanager
    def step(self) -> Iterator[None]:
        span, start = self._span, time.perf_counter()
        with trace.use_span(span, record_exception=False, set_status_on_exception=False) if span else nullcontext():
            try:
                yield
            except Exception as error:
                self._error = (ThreadConflictError if isinstance(error, ThreadConflictError) else type(error)).__name__
                raise
            finally:
                self._seconds += time.perf_counter() - start

    def close(self) -> None:
        if self._span:
            if self._error:
                self._span.set_attribute("error.type", self._error)
                self._span.set_status(trace.StatusCode.ERROR)
            self._span.end()
        for observer in self._monitor.observers:
            observer(self._name, self._seconds, self._error)
