"""What operators do to whole threads."""
