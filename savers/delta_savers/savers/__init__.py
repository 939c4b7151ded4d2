"""The public saver classes."""
