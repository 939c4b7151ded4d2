"""The delta form of a channel with any two-argument reducer."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

from langgraph.channels.binop import BinaryOperatorAggregate
from langgraph.checkpoint.base import PendingWrite

from delta_savers.graph import plain
from delta_savers.graph.channel import CheckedDeltaChannel
from delta_savers.model.upstream import is_overwrite

Reducer = Callable[[Any, Any], Any]


def delta_fold(channel: BinaryOperatorAggregate[Any], snapshot_frequency: int) -> CheckedDeltaChannel:
    typ = type(channel.get())
    kind = JoinChannel if (typ, channel.operator) in [(list, operator.add), (dict, operator.or_)] else FoldChannel
    return kind(functools.partial(_fold, channel.operator), typ, snapshot_frequency=snapshot_frequency)


def _fold(reducer: Reducer, state: Any, writes: Sequence[Any]) -> Any:
    return functools.reduce(reducer, writes, state)


class _ReducerChannel(CheckedDeltaChannel):
    def full_channel(self) -> BinaryOperatorAggregate[Any]:
        return BinaryOperatorAggregate(self.typ, cast("functools.partial[Any]", self.reducer).args[0])


class JoinChannel(_ReducerChannel):
    """`+` on lists and `|` on dicts never look at an item, so the items may be anything."""

    def prepare(self, write: Any) -> Any:
        return write.copy() if type(write) is self.typ else write

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            return False
        replays = all(map(self._keeps_its_shape, (self.value, *values)))
        self.update_as_full(values)
        self.needs_snapshot |= not replays
        return True

    def _keeps_its_shape(self, value: Any) -> bool:
        if type(value) is not self.typ or is_overwrite(value):
            return False
        return type(value) is list or {str, int}.issuperset(map(type, value))


class FoldChannel(_ReducerChannel):
    """Nothing is known of the reducer, so each update is tried a second time, on what a reader would have."""

    # The value as the last load or update left it, if that is plain data. A node may have edited `value` since.
    _packed: bytes | None = None

    def prepare(self, write: Any) -> Any:
        return plain.copy_if_plain(write)

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        channel._packed = plain.pack(channel.value)
        return channel

    def replay_writes(self, writes: Sequence[PendingWrite]) -> None:
        super().replay_writes(writes)
        self._packed = plain.pack(self.value)
        if self._packed is not None:
            # A reducer can put one object in two places. Full mode loads two objects.
            self.value = plain.unpack(self._packed)

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            return False
        before, writes = self._packed, plain.pack(list(values))
        # The reducer may edit its arguments, while the writes and the last snapshot still wait to be serialized.
        if before is not None:
            self.value = copy.copy(self.value)
        self.update_as_full(values if writes is None else copy.deepcopy(values))
        self._packed = after = plain.pack(self.value)
        if before is None or writes is None or after is None or any(map(is_overwrite, values)):
            self.needs_snapshot = True
        else:
            self.needs_snapshot = self.needs_snapshot or not self._replays(before, writes, after)
        return True

    def _replays(self, before: bytes, writes: bytes, after: bytes) -> bool:
        state = plain.unpack(before)
        try:
            result = self.reducer(copy.copy(state), plain.unpack(writes))
            # What an edit below the top level reaches depends on which objects are shared, and that is not stored.
            return plain.matches(result, after) and plain.matches(state, before)
        except Exception:
            return False
