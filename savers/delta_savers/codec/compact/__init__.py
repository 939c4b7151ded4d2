"""The compact format, which docs/compact.md describes."""
