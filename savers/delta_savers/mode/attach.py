"""Switching a compiled graph's reducer channels to delta."""

import copy
import functools
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage
from langgraph.channels.binop import BinaryOperatorAggregate
from langgraph.channels.delta import DeltaChannel
from langgraph.pregel import Pregel
from typing_extensions import is_typeddict

from delta_savers._upstream import is_add_messages
from delta_savers.errors import SettingError
from delta_savers.mode.messages import reduce_messages

Graph = Pregel[Any, Any, Any, Any]
G = TypeVar("G", bound=Graph)


def graphs(graph: Graph) -> Iterator[Graph]:
    """The graph, and every subgraph that LangGraph can find in it."""
    if not isinstance(graph, Pregel):
        raise SettingError(f"Expected a compiled graph, not {type(graph).__name__}: call .compile() first")
    yield graph
    yield from (subgraph for _, subgraph in graph.get_subgraphs(recurse=True) if isinstance(subgraph, Pregel))


def declared_deltas(graph: Graph) -> list[str]:
    """The graph's delta channels. Refuses the one that tutorials show and LangGraph crashes on."""
    deltas = [(name, ch) for g in graphs(graph) for name, ch in g.channels.items() if isinstance(ch, DeltaChannel)]
    for name, channel in deltas:
        if is_add_messages(channel.reducer):
            raise SettingError(
                f"Channel {name!r} is DeltaChannel(add_messages), which fails because a DeltaChannel hands its "
                "reducer a batch of writes. Use Annotated[list[AnyMessage], delta_messages()], "
                "or plain add_messages with saver.attach(graph)."
            )
    return sorted({name for name, _ in deltas})


def switched(graph: G, names: Collection[str], frequency: int) -> G:
    """A copy of `graph` with those channels in delta mode. `Pregel.copy` would drop the msgpack allowlist."""
    clone = copy.copy(graph)
    clone.channels = {
        name: _as_delta(name, channel, frequency) if name in names else channel
        for name, channel in graph.channels.items()
    }
    clone.nodes = dict(graph.nodes)
    for name, node in graph.nodes.items():
        # A subgraph that a node calls from its own code is out of reach, and stays as it is.
        if names and isinstance(node.bound, Pregel) and node.bound.checkpointer is not False:
            subgraph = switched(node.bound, names, frequency)
            clone.nodes[name] = node.copy({"bound": subgraph, "subgraphs": [subgraph]})
    return clone


def is_plain_add_messages(channel: Any) -> bool:
    operator = getattr(channel, "operator", None)
    return is_add_messages(operator) and not getattr(operator, "keywords", {}).get("format")


def _as_delta(name: str, channel: Any, frequency: int) -> DeltaChannel[Any]:
    if isinstance(channel, DeltaChannel):
        return channel
    if reason := _obstacle(name, channel):
        raise SettingError(
            f"Channel {name!r} cannot be switched to delta mode: {reason}. Leave it out of attach(channels=...)."
        )
    reducer = reduce_messages if is_plain_add_messages(channel) else functools.partial(_fold, channel.operator)
    delta: DeltaChannel[Any] = DeltaChannel(reducer, type(channel.get()), snapshot_frequency=frequency)
    delta.key = channel.key
    return delta


def _fold(operator: Callable[[Any, Any], Any], state: Any, writes: Sequence[Any]) -> Any:
    return functools.reduce(operator, writes, state)


def _obstacle(name: str, channel: Any) -> str | None:
    if type(channel) is not BinaryOperatorAggregate:
        return f"it is a {type(channel).__name__}, which has no reducer to replay"
    if not channel.is_available():
        return "its type has no empty value to start from"
    if is_plain_add_messages(channel):
        return None
    if is_add_messages(channel.operator):
        return "add_messages(format=...) rewrites the whole list on every update"
    kinds = list(_item_types(channel.ValueType)) if isinstance(channel.get(), list) else [str]
    if any(_message_like(kind) for kind in kinds) or (name == "messages" and set(kinds) <= {Any}):
        return (
            "its reducer is not add_messages, and LangGraph turns any dict with a role that is written "
            "to a delta channel into a message, so its answers could change"
        )
    return None


def _item_types(annotation: Any) -> Iterator[Any]:
    """The types that a list's annotation names for its items."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if _message_like(origin) or origin is None:
        yield from [origin or annotation] if annotation not in (list, Sequence) else []
    else:
        for argument in arguments[:1] if origin is typing.Annotated else arguments:
            yield from _item_types(argument)


def _message_like(kind: Any) -> bool:
    return is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, BaseMessage | Mapping))
