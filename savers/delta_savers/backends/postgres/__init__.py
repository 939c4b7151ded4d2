"""Postgres, on the official tables."""
