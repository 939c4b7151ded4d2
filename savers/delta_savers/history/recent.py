"""The writes that runs have just stored, so that a checkpoint need not read them back."""

from collections.abc import Sequence

from delta_cache.process import keep_swept
from delta_savers.history.runs import Superstep
from delta_savers.stores.rows import Write


class RecentWrites:
    """Those of a step that never ends in a checkpoint are dropped at the second sweep."""

    def __init__(self) -> None:
        self._young: dict[Superstep, list[Write]] = {}
        self._old: dict[Superstep, list[Write]] = {}
        keep_swept(self)

    def add(self, step: Superstep, writes: Sequence[Write]) -> None:
        self._young.setdefault(step, []).extend(writes)

    def take(self, step: Superstep) -> list[Write]:
        return self._old.pop(step, []) + self._young.pop(step, [])

    def sweep(self) -> None:
        self._old, self._young = self._young, {}
