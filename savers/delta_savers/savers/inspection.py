"""The methods by which an operator looks into a thread. They need no graph, and work in either mode."""

from collections.abc import Sequence

from delta_savers.graph.attach import Graph
from delta_savers.lifecycle import inspection
from delta_savers.lifecycle.operations import Track
from delta_savers.lifecycle.sizes import ThreadSize
from delta_savers.lifecycle.states import Difference, ThreadState
from delta_savers.lifecycle.timeline import CheckpointInfo
from delta_savers.model.plans import arun, run
from delta_savers.savers.operations import Operations


class Inspection(Operations):
    def thread_history(
        self, thread_id: str, *, checkpoint_ns: str = "", limit: int | None = None
    ) -> list[CheckpointInfo]:
        """A namespace's checkpoints, newest first, each with its step, time, nodes, fork and interrupt."""
        return run(self._operate(inspection.thread_history, thread_id, checkpoint_ns=checkpoint_ns, limit=limit))

    async def athread_history(
        self, thread_id: str, *, checkpoint_ns: str = "", limit: int | None = None
    ) -> list[CheckpointInfo]:
        """The async twin of `thread_history`."""
        return await arun(self._operate(inspection.thread_history, thread_id, checkpoint_ns=checkpoint_ns, limit=limit))

    def thread_state(
        self,
        thread_id: str,
        checkpoint_id: str | None = None,
        *,
        checkpoint_ns: str | None = None,
        graph: Graph | None = None,
    ) -> ThreadState:
        """The channels and open interrupts at a checkpoint, by default the newest. Raises `NotFoundError`.

        `graph` supplies the reducers of delta channels. Without it, `messages` gets the standard one.
        """
        return run(
            self._operate(inspection.thread_state, thread_id, checkpoint_id, checkpoint_ns=checkpoint_ns, graph=graph)
        )

    async def athread_state(
        self,
        thread_id: str,
        checkpoint_id: str | None = None,
        *,
        checkpoint_ns: str | None = None,
        graph: Graph | None = None,
    ) -> ThreadState:
        """The async twin of `thread_state`."""
        return await arun(
            self._operate(inspection.thread_state, thread_id, checkpoint_id, checkpoint_ns=checkpoint_ns, graph=graph)
        )

    def thread_diff(self, thread_id: str, first: str, second: str, *, graph: Graph | None = None) -> list[Difference]:
        """What changed in each channel from one checkpoint to another. `graph` is as for `thread_state`."""
        return run(self._operate(inspection.thread_diff, thread_id, first, second, graph=graph))

    async def athread_diff(
        self, thread_id: str, first: str, second: str, *, graph: Graph | None = None
    ) -> list[Difference]:
        """The async twin of `thread_diff`."""
        return await arun(self._operate(inspection.thread_diff, thread_id, first, second, graph=graph))

    def thread_sizes(self, thread_ids: Sequence[str], *, track: Track = iter) -> list[ThreadSize]:
        """Each thread's bytes by channel, and what `repack` would leave. It reads every row of the threads."""
        return run(self._operate(inspection.thread_sizes, thread_ids, track=track))

    async def athread_sizes(self, thread_ids: Sequence[str], *, track: Track = iter) -> list[ThreadSize]:
        """The async twin of `thread_sizes`."""
        return await arun(self._operate(inspection.thread_sizes, thread_ids, track=track))

    def disk_bytes(self) -> int:
        """What the tables take on disk, with their indexes and free space. On SQLite, that is the whole file."""
        return run(self._operate(inspection.disk_bytes))

    async def adisk_bytes(self) -> int:
        """The async twin of `disk_bytes`."""
        return await arun(self._operate(inspection.disk_bytes))
