"""`add_messages` for a `DeltaChannel`, which hands its reducer a batch of writes."""

import contextlib
import itertools
import sys
import uuid
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    BaseMessageChunk,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
    message_chunk_to_message,
)
from langgraph.channels.binop import BinaryOperatorAggregate
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages

from delta_savers.graph import plain
from delta_savers.graph.channel import CheckedDeltaChannel
from delta_savers.model.freeze import frequency_or_default
from delta_savers.model.upstream import is_overwrite, keep_index_between_steps

# Stored threads hold messages that get their ids from this, on every read.
_ID_NAMESPACE = uuid.UUID("7c1f0f0e-5b0a-4a55-9d53-0d6f1a3e8b21")

# `isinstance` is slow on pydantic models.
_COMMON = frozenset([HumanMessage, AIMessage, ToolMessage, SystemMessage])

_FULL_CHANNEL: BinaryOperatorAggregate[Any] = BinaryOperatorAggregate(list, add_messages)

Places = dict[str | None, int]
Indexed = tuple[list[BaseMessage], Places]


def delta_messages(snapshot_frequency: int | None = None) -> DeltaChannel[Any]:
    """The delta form of `add_messages`: `Annotated[list[AnyMessage], delta_messages()]`."""
    return MessagesChannel(reduce_messages, snapshot_frequency=frequency_or_default(snapshot_frequency))


class MessagesChannel(CheckedDeltaChannel):
    """The reducer reads only a message's class and id, so the rest of a message may hold anything."""

    def full_channel(self) -> BinaryOperatorAggregate[Any]:
        return _FULL_CHANNEL

    def prepare(self, write: Any) -> Any:
        if is_overwrite(write):
            return write
        return list(map(_prepared, write)) if isinstance(write, list) else _prepared(write)

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            return False
        if any(map(is_overwrite, values)):
            self.update_as_full(values)
            # A replay cannot tell which writes shared a step with an `Overwrite`, and so were dropped.
            alone = len(values) == 1 and type(self.value) is list
            replays = alone and _COMMON.issuperset(map(type, self.value))
        else:
            items = [item for write in values for item in (write if isinstance(write, list) else [write])]
            replays = all(map(_replays, items))
            # A conditional edge reads a write before it is prepared, and must see the ids that will be kept.
            for item in items:
                _give_id(item)
            super().update(values)
            replays = replays and all(map(_is_importable, set(map(type, self.value)) - _COMMON))
        self.needs_snapshot |= not replays
        return True


def _prepared(item: Any) -> Any:
    """Recent releases of LangGraph have by now given every message an id. Older ones leave that to the reducer."""
    if isinstance(item, dict) and item.get("id") is not None:
        return plain.copy_if_plain(item)
    if not isinstance(item, BaseMessage):
        # What is no message fails in the reducer, as in full mode.
        with contextlib.suppress(Exception):
            [item] = convert_to_messages([item])
    _give_id(item)
    return item


def _give_id(item: Any) -> None:
    if isinstance(item, BaseMessage) and item.id is None:
        item.id = str(uuid.uuid4())


def _replays(item: Any) -> bool:
    """Whether the stored form of one item of a write stands for the same message."""
    if type(item) in _COMMON:
        return item.id is not None
    if not isinstance(item, BaseMessage):
        return plain.pack(item) is not None
    if item.id is None or not _is_importable(type(item)):
        return False
    if isinstance(item, AIMessageChunk):
        # Loading a chunk parses its tool calls again, which undoes any edit to them.
        loaded = AIMessageChunk(content="", tool_call_chunks=item.tool_call_chunks)
        same_calls = (loaded.tool_calls, loaded.invalid_tool_calls) == (item.tool_calls, item.invalid_tool_calls)
        return same_calls or not item.tool_call_chunks
    return True


def _is_importable(kind: type) -> bool:
    """The serializer finds a class by its module and name, and gives a dict if it cannot."""
    return getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind


def reduce_messages(state: Any, writes: Sequence[Any]) -> list[BaseMessage]:
    """What `add_messages` gives for each write in turn, in one pass."""
    return _reduce(state, writes, None)[0]


def _reduce(state: Any, writes: Sequence[Any], indexed: Indexed | None) -> tuple[list[BaseMessage], Places | None]:
    conversation = _Conversation(*indexed) if indexed else _Conversation(_messages([] if state is None else state))
    for write in writes:
        if write is None:
            raise ValueError("A write to a messages channel cannot be None")
        incoming = _messages(write)
        cuts = [i for i, m in enumerate(incoming) if m.id == REMOVE_ALL_MESSAGES and isinstance(m, RemoveMessage)]
        if cuts:
            conversation = _Conversation(incoming[cuts[-1] + 1 :])
        else:
            conversation.merge(incoming)
    return conversation.result()


keep_index_between_steps(reduce_messages, _reduce)


def _messages(value: Any) -> list[BaseMessage]:
    items = value if isinstance(value, list) else [value]
    if _COMMON.issuperset(map(type, items)) or all(map(_is_whole_message, set(map(type, items)))):
        return items
    return [message_chunk_to_message(message) for message in convert_to_messages(items)]


def _is_whole_message(kind: type) -> bool:
    return issubclass(kind, BaseMessage) and not issubclass(kind, BaseMessageChunk)


class _Conversation:
    """A list of messages in which a removal leaves a hole, so that no place has to be found again."""

    def __init__(self, messages: list[BaseMessage], places: Places | None = None) -> None:
        self._slots: list[Any] = list(messages)
        self._places = places or dict(zip(map(attrgetter("id"), messages), itertools.count()))
        self._shadowed: dict[str | None, list[int]] = {}
        self._holes = 0
        if None in self._places or len(self._places) < len(messages):
            self._slots, self._places = [], {}
            for message in messages:
                if message.id in self._places:
                    self._shadowed.setdefault(message.id, []).append(self._places[message.id])
                self._append(message)

    def result(self) -> tuple[list[BaseMessage], Places | None]:
        """The messages, and their places if those still hold."""
        if self._holes:
            return [message for message in self._slots if message is not None], None
        return self._slots, None if self._shadowed else self._places

    def merge(self, incoming: list[BaseMessage]) -> None:
        doomed: set[str | None] = set()
        for message in incoming:
            place = self._places.get(message.id)
            if type(message) not in _COMMON and isinstance(message, RemoveMessage):
                if place is None:
                    raise ValueError(f"Attempting to delete a message with an ID that doesn't exist ('{message.id}')")
                doomed.add(message.id)
            elif place is None:
                self._append(message)
            else:
                doomed.discard(message.id)
                self._slots[place] = message
        for message_id in doomed:
            for place in (self._places.pop(message_id), *self._shadowed.pop(message_id, ())):
                self._slots[place] = None
                self._holes += 1
        while self._slots and self._slots[-1] is None:
            self._slots.pop()
            self._holes -= 1

    def _append(self, message: BaseMessage) -> None:
        if message.id is None:
            message = message.model_copy(update={"id": self._derived_id(message)})
        self._places[message.id] = len(self._slots)
        self._slots.append(message)

    def _derived_id(self, message: BaseMessage) -> str:
        """Older threads hold tuples and strings, which have no id. A random one would differ on every read."""
        previous = self._slots[-1] if self._slots else None
        derived = ascii((previous and previous.id, len(self._slots) - self._holes, message.type, message.content))
        while (derived := str(uuid.uuid5(_ID_NAMESPACE, derived))) in self._places:
            pass
        return derived
