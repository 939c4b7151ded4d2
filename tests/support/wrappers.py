"""Savers of the kinds that users, and LangGraph's server, put around ours."""

from langgraph.checkpoint.base import BaseCheckpointSaver

FORWARDED = ("get_tuple", "list", "put", "put_writes", "delete_thread")


class Forwarding(BaseCheckpointSaver):
    """As LangGraph's server wraps a saver: history is left to LangGraph's own walk over parents."""

    def __init__(self, saver):
        super().__init__(serde=saver.serde)
        for name in FORWARDED:
            setattr(self, name, getattr(saver, name))
            setattr(self, f"a{name}", getattr(saver, f"a{name}"))
        self.get_next_version = saver.get_next_version


class Rewriting(Forwarding):
    """Passes each call's config through `change`."""

    def __init__(self, saver, change):
        super().__init__(saver)
        self.get_tuple = lambda config: saver.get_tuple(change(config))
        self.put = lambda config, *args: saver.put(change(config), *args)
        self.put_writes = lambda config, writes, task, task_path="": saver.put_writes(
            change(config), writes, task, task_path
        )


def plain_walk(saver):
    """A forwarding saver whose walk our saver cannot recognise, and so cannot shorten: it visits every ancestor."""

    def get_delta_channel_history(config):
        return saver.get_tuple(config)

    async def aget_delta_channel_history(config):
        return await saver.aget_tuple(config)

    # The saver looks for the nearest caller with one of those names, and finds that it is not LangGraph's.
    wrapper = Forwarding(saver)
    wrapper.get_tuple, wrapper.aget_tuple = get_delta_channel_history, aget_delta_channel_history
    return wrapper
