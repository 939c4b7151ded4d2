"""A stub is a hidden parent that holds what a delta checkpoint needs, where it has no real ancestor to hold it."""

import json
import uuid
from collections.abc import Iterable
from typing import Any

from delta_savers.mode.marker import MARKER, STUB
from delta_savers.stores.layout import Record
from delta_savers.stores.reader import Reader
from delta_savers.stores.rows import Key

# A stub's id sorts below every real one, so that it is never the latest.
_PREFIX = "00000000-"


def new_stub(child: Record, versions: dict[str, Any]) -> Record:
    stub_id = _PREFIX + str(uuid.uuid4())[len(_PREFIX) :]
    marker = {name: value for name, value in child.metadata.items() if name == MARKER}
    head = {**child.head, "id": stub_id, "channel_values": {}, "channel_versions": versions, "versions_seen": {}}
    return Record(child.key.at(stub_id), None, {STUB: True, "step": -2, "parents": {}, **marker}, head)


def stubs_among(reader: Reader, keys: Iterable[Key]) -> set[Key]:
    likely = [key for key in keys if key.id.startswith(_PREFIX)]
    return {row.key for row in reader.pages(likely, 1) if STUB in json.loads(row.metadata)}
