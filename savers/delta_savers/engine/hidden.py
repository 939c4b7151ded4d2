"""Hidden parents: rows that hold exactly what one delta checkpoint needs, where no visible checkpoint can.

A *twin* is a copy of a checkpoint with other writes, for a child whose run overlapped another. A *stub* stands in for
ancestors that were pruned or never saved. `list` shows neither. `get_tuple` names and returns both, so that any reader
who walks from parent to parent rebuilds the right state.
"""

import json
import secrets
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from delta_savers.backends.store import Tx
from delta_savers.codec import layout
from delta_savers.codec.compact import packer
from delta_savers.codec.layout import Record
from delta_savers.engine.reader import Reader
from delta_savers.model.keys import Key
from delta_savers.model.marker import HIDDEN, MARKER, TWIN_OF
from delta_savers.model.rows import Write

# Sorts below every real id, so that a stub is never the latest checkpoint.
_STUB_PREFIX = "00000000-"
# LangGraph's ids are version 6 UUIDs: the time, and then a variant digit of 8 or more.
_VERSION, _VARIANT = 14, 19


def new_stub(child: Record, versions: dict[str, Any]) -> Record:
    marker = {name: value for name, value in child.metadata.items() if name == MARKER}
    stub_id = _stub_id()
    head = {**child.head, "id": stub_id, "channel_values": {}, "channel_versions": versions, "versions_seen": {}}
    return Record(child.key.at(stub_id), None, {HIDDEN: True, "step": -2, "parents": {}, **marker}, head)


def new_twin(original: Record) -> Record:
    twin_id = _twin_id(original.key.id)
    of = {} if HIDDEN in original.metadata else {TWIN_OF: original.key.id}
    metadata = {**original.metadata, HIDDEN: True, **of}
    return replace(original, key=original.key.at(twin_id), metadata=metadata, head={**original.head, "id": twin_id})


def store(reader: Reader, hidden: Record, writes: Sequence[Write]) -> str:
    """Store a hidden parent with plain `writes`, and return its id. Its values are as they were read."""
    pack = packer.unshared if reader.compact else None
    row = layout.to_row(hidden, reader.codec, reader.single_blob, pack, stored=hidden.values)
    reader.tx.put_row(row)
    # A gap in a task's numbers would look like a lost write.
    counts: Counter[str] = Counter()
    numbered = []
    for write in writes:
        numbered.append(write._replace(idx=counts[write.task_id]))
        counts[write.task_id] += 1
    reader.tx.put_writes(hidden.key, layout.store_writes(numbered, reader.codec, pack))
    return hidden.key.id


def among(tx: Tx, keys: Iterable[Key]) -> dict[Key, str | None]:
    """Those of the keys that are hidden, each with the id of the checkpoint that it is a twin of, if any."""
    likely = {key: json.loads(tx.metadata(key) or "{}") for key in keys if _may_be_hidden(key.id)}
    return {key: metadata.get(TWIN_OF) for key, metadata in likely.items() if HIDDEN in metadata}


def _stub_id() -> str:
    return _STUB_PREFIX + str(uuid.uuid4())[len(_STUB_PREFIX) :]


def _twin_id(original: str) -> str:
    """It sorts just below the original. LangGraph finds a subgraph's state by comparing ids with a parent's."""
    if not _is_time_ordered(original):
        return _stub_id()
    digits = secrets.token_hex(8)
    return f"{original[:_VARIANT]}0{digits[:3]}-{digits[4:]}"


def _is_time_ordered(checkpoint_id: str) -> bool:
    return len(checkpoint_id) == 36 and checkpoint_id[_VERSION - 1 : _VERSION + 1] == "-6"


def _may_be_hidden(checkpoint_id: str) -> bool:
    return checkpoint_id.startswith(_STUB_PREFIX) or (
        _is_time_ordered(checkpoint_id) and checkpoint_id[_VARIANT] == "0"
    )
