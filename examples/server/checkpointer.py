"""The server imports this before the graphs, and off its event loop. One saver then serves all its workers."""

from delta_savers import from_config

saver = from_config("config.yaml")
