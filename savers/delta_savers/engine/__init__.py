"""The rules for reading and writing checkpoints, once for every store, sync and async."""
