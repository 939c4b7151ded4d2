"""A `DeltaChannel` that gives the answers of the reducer channel that it replaces.

A read replays writes from their stored form, which need not be what the reducer saw in the run. So each update is
checked, and one that would replay differently has the whole value saved with its checkpoint.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from langgraph.channels.binop import BinaryOperatorAggregate
from langgraph.channels.delta import DeltaChannel

from delta_savers.model.upstream import MISSING, DeltaSnapshot, intercept_writes


class CheckedDeltaChannel(DeltaChannel[Any]):
    """LangGraph rebuilds a channel with `DeltaChannel`'s own arguments, so a subclass can take no others."""

    # Set by an update that would not replay. With `durability="exit"`, many updates share one checkpoint.
    needs_snapshot = False

    @abstractmethod
    def full_channel(self) -> BinaryOperatorAggregate[Any]:
        """An empty channel of the kind that full mode uses."""

    @abstractmethod
    def prepare(self, write: Any) -> Any:
        """The write to apply and to save. Saving comes later, by when the writer may have reused its own object."""

    def update_as_full(self, writes: Sequence[Any]) -> None:
        full = self.full_channel().from_checkpoint(self.value)
        full.update(writes)
        self.value = full.get()

    def checkpoint(self) -> Any:
        # The update moved the channel's version, so savers that store a value for each version store this one.
        due, self.needs_snapshot = self.needs_snapshot, False
        return DeltaSnapshot(self.value) if due else MISSING


intercept_writes(CheckedDeltaChannel)
