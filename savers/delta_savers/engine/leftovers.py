"""Removing what a run stored between the deletion of its checkpoint and finding that out."""

import json
from collections.abc import Collection

from delta_savers.engine import rewrite
from delta_savers.engine.reader import Reader
from delta_savers.model.keys import Key


def remove(keys: Collection[Key], reader: Reader) -> None:
    """Delete the writes at those of `keys` that have no checkpoint, and the subgraph calls that were made from them."""
    stored = reader.tx.parents(reader.thread_id)
    gone = [key for key in keys if key.thread_id == reader.thread_id and key not in stored]
    # If the thread was begun again, a later run may have built on a subgraph that keeps its own state.
    begun_again = any(not key.ns for key in stored)
    nested = [key for key in stored if ":" in key.ns or not begun_again]
    callers = {(key.ns, key.id) for key in gone}
    calls = [
        row.key
        for row in reader.pages(nested, rewrite.ROWS_AT_ONCE)
        if not callers.isdisjoint((json.loads(row.metadata).get("parents") or {}).items())
    ]
    rewrite.delete(reader, gone + calls)
