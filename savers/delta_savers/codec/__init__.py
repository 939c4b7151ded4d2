"""Values to bytes and back: messages, row layouts and the compact format."""
