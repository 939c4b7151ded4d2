"""SQLite, on the official tables."""
