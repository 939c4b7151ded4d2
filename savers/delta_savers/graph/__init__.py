"""Putting a compiled graph in delta mode."""
