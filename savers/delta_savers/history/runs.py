"""What each graph run in this process has seen and written on the checkpoint that it is building on.

A delta checkpoint's state is whatever writes its parent holds. They are the right ones only if they
are exactly those that the run loaded with the parent, and those that it made itself.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from langchain_core.runnables import RunnableConfig

from delta_savers._upstream import NULL_TASK_ID
from delta_savers.stores.rows import Key, Write

MAX_RUNS = 8192

Digests = dict[tuple[str, str], list[int]]
"""By channel and task, a digest of each write."""


def digests(writes: Iterable[Write]) -> Digests:
    found: Digests = {}
    for write in writes:
        if write.idx >= 0:
            found.setdefault((write.channel, write.task_id), []).append(hash(write.blob.data))
    return found


def is_graph_run(config: RunnableConfig) -> bool:
    """Whether LangGraph built this config for a run or an update, as against a direct call to the saver."""
    return "recursion_limit" in config and config.get("metadata") is not None


@dataclass(slots=True, eq=False)
class Superstep:
    loaded: Digests = field(default_factory=dict)
    written: Digests = field(default_factory=dict)
    unstored: dict[str, Sequence[Write]] = field(default_factory=dict)
    """By task, writes of which the store may have kept some or none, because their places were taken."""
    claimed: tuple[str, ...] = ()

    def tasks(self) -> list[str]:
        return [task_id for _, task_id in self.loaded | self.written]

    def wrote(self, writes: Sequence[Write]) -> None:
        made = digests(writes)
        if writes[0].task_id == NULL_TASK_ID:
            # LangGraph sends the null task's loaded writes again, and they need not encode the same twice.
            for name in made.keys() & self.loaded.keys():
                made[name][: len(self.loaded[name])] = self.loaded[name]
        self.written.update(made)

    def expected(self, channels: Sequence[str]) -> Digests:
        return {name: made for name, made in (self.loaded | self.written).items() if name[0] in channels}

    def whole(self, stored: list[Write], channels: Sequence[str]) -> list[Write] | None:
        """Those of the writes that the run `stored` which went to `channels`, unless it expects others there."""
        if self.unstored:
            return None
        ours, expected = [], 0
        for write in stored:
            if write.channel in channels:
                ours.append(write)
        for (channel, _), made in (self.loaded | self.written).items():
            expected += len(made) if channel in channels else 0
        return sorted(ours) if not channels or 0 < len(ours) == expected else None


@dataclass(slots=True)
class Run:
    token: object
    steps: dict[Key, Superstep] = field(default_factory=dict)
    delta_channels: set[str] | None = None
    """None until the run has read or saved a checkpoint."""
    newest: str = ""
    """The last checkpoint that it read, or sent to the store."""

    def awaits(self, key: Key) -> bool:
        """LangGraph saves a run's checkpoints one by one, so a task's writes often come before theirs."""
        return key.id > self.newest

    def saw(self, channels: Iterable[str]) -> None:
        self.delta_channels = {*(self.delta_channels or ()), *channels}

    def at(self, key: Key) -> Superstep:
        return self.steps.get(key) or self.steps.setdefault(key, Superstep())

    def command_before(self, first: Key) -> Key | None:
        """Where a run that began a thread with a `Command` put its update: on a checkpoint that is never saved."""
        earlier = (key for key in list(self.steps) if key[:2] == first[:2] and key.id < first.id)
        return next((key for key in earlier if NULL_TASK_ID in self.at(key).tasks()), None)


class Runs:
    """Every call of one run carries the same `metadata` object in its config, and no other run's does."""

    def __init__(self) -> None:
        self._places: Callable[[int], list[Run]] = lru_cache(MAX_RUNS)(lambda _: [])

    def find(self, config: RunnableConfig) -> Run | None:
        place = self._places(id(config.get("metadata")))
        return place[0] if place else None

    def start(self, config: RunnableConfig) -> Run | None:
        """Call this for a run's read, which comes before all its writes."""
        if not is_graph_run(config):
            return None
        if not (place := self._places(id(config["metadata"]))):
            # Holding the object keeps its id from going to another.
            place.append(Run(config["metadata"]))
        return place[0]
