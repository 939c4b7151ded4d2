"""Switching a compiled graph's reducer channels to delta."""

import copy
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from langgraph.channels.binop import BinaryOperatorAggregate
from langgraph.channels.delta import DeltaChannel
from langgraph.pregel import Pregel

from delta_savers.graph.fold import delta_fold
from delta_savers.graph.messages import delta_messages
from delta_savers.model.errors import SettingError
from delta_savers.model.freeze import frequency_or_default
from delta_savers.model.upstream import is_add_messages, is_transcript

Graph = Pregel[Any, Any, Any, Any]
G = TypeVar("G", bound=Graph)


def with_delta(graph: G, channels: Collection[str] = ("messages",), snapshot_frequency: int | None = None) -> G:
    """A copy of a compiled graph with `channels` in delta mode, in its subgraph nodes too. It adds no saver.

    Use it where something else supplies the saver, as LangGraph's server does. `snapshot_frequency` defaults to the
    cadence that `from_config` froze, else 10. Raises `SettingError` for a channel that cannot be switched.
    """
    declared_deltas(graph)
    return switched(graph, channel_names(graph, channels), frequency_or_default(snapshot_frequency))


def channel_names(graph: Graph, channels: Collection[str]) -> set[str]:
    """Refuses a name that the graph lacks, other than the default."""
    names = {channels} if isinstance(channels, str) else set(channels)
    if unknown := names - {"messages"} - {name for g in graphs(graph) for name in g.channels}:
        raise SettingError(f"The graph has no channel {', '.join(map(repr, sorted(unknown)))}")
    return names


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


def _as_delta(name: str, channel: Any, frequency: int) -> Any:
    if isinstance(channel, DeltaChannel) or is_transcript(channel):
        return channel
    if reason := _obstacle(channel):
        raise SettingError(f"Channel {name!r} cannot be switched to delta mode: {reason}. Leave it out of `channels`.")
    delta = delta_messages(frequency) if is_plain_add_messages(channel) else delta_fold(channel, frequency)
    delta.key = channel.key
    return delta


def _obstacle(channel: Any) -> str | None:
    if type(channel) is not BinaryOperatorAggregate:
        return f"it is a {type(channel).__name__}, which has no reducer to replay"
    if not channel.is_available():
        return "its type has no empty value to start from"
    if is_add_messages(channel.operator) and not is_plain_add_messages(channel):
        return "add_messages(format=...) rewrites the whole list on every update"
    return None
