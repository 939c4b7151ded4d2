"""Not a saver to use: it stores nothing. It shows the least that a turn can cost with any saver."""

import ormsgpack
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint

from delta_savers.codec import messages


class Floor(BaseCheckpointSaver):
    """Keeps the last checkpoint by reference. With `copies`, it hands out new messages, as any real saver must."""

    def __init__(self, copies):
        super().__init__()
        self.copies, self.last, self.templates = copies, None, []

    def get_tuple(self, config):
        if self.last is None:
            return None
        checkpoint = copy_checkpoint(self.last.checkpoint)
        if self.copies:
            added = checkpoint["channel_values"]["messages"][len(self.templates) :]
            self.templates += [messages.template(ormsgpack.packb(messages.encode(message))) for message in added]
            checkpoint["channel_values"]["messages"] = messages.copies(self.templates)
        return self.last._replace(checkpoint=checkpoint)

    def put(self, config, checkpoint, metadata, new_versions):
        saved = {"configurable": {"thread_id": config["configurable"]["thread_id"], "checkpoint_id": checkpoint["id"]}}
        self.last = CheckpointTuple(saved, checkpoint, metadata, None, [])
        return saved

    def put_writes(self, config, writes, task_id, task_path=""):
        pass
