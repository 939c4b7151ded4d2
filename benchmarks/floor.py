"""Not a saver to use: it stores nothing. It shows the least that a turn can cost with any saver."""

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint

from delta_savers.codec.values import Codec
from delta_savers.codec.wire import MSGPACK, array_header
from delta_savers.model.rows import Blob


class Floor(BaseCheckpointSaver):
    """Keeps the last checkpoint by reference. With `copies`, it hands out new messages, as any real saver must."""

    def __init__(self, copies):
        super().__init__()
        self.copies, self.last, self.encoded = copies, None, []
        self.codec = Codec(self.serde)

    def get_tuple(self, config):
        if self.last is None:
            return None
        checkpoint = copy_checkpoint(self.last.checkpoint)
        if self.copies:
            items = checkpoint["channel_values"]["messages"]
            self.encoded += [self.codec.dump(message, "a message").data for message in items[len(self.encoded) :]]
            blob = Blob(MSGPACK, b"".join([array_header(len(items)), *self.encoded]))
            checkpoint["channel_values"]["messages"] = self.codec.load(blob, ("", "", "messages"))
        return self.last._replace(checkpoint=checkpoint)

    def put(self, config, checkpoint, metadata, new_versions):
        saved = {"configurable": {"thread_id": config["configurable"]["thread_id"], "checkpoint_id": checkpoint["id"]}}
        self.last = CheckpointTuple(saved, checkpoint, metadata, None, [])
        return saved

    def put_writes(self, config, writes, task_id, task_path=""):
        pass
