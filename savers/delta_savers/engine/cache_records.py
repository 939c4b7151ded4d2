"""One channel's steps as cache records, which are encrypted like the database's rows and checked against their place.

A long snapshot is cut into chunks, each a record of its own. The next snapshot mostly repeats it, and shares those
chunks, so they are neither copied nor sent again.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import xxhash
from ormsgpack import packb, unpackb

from delta_cache.process import unique
from delta_savers.codec.values import Codec
from delta_savers.engine.history import Step
from delta_savers.model.rows import Blob

CHUNK_BYTES = 2**16
# A chunk is named "#<offset>#<random>". That sorts below checkpoint ids, which backends compare.
_CHUNK = "#"
_PLAIN = "plain"


class RecordCodec:
    def __init__(self, codec: Codec, place: str) -> None:
        """`place` names the thread and the channel."""
        self._codec, self._place = codec, place

    def encode(self, steps: Iterable[Step], held: Mapping[str, bytes]) -> dict[str, bytes]:
        """The records by name. They include those chunks among `held` that the steps can share."""
        records: dict[str, bytes] = {}
        for step in steps:
            seed = step.seed
            if seed and len(seed.data) > CHUNK_BYTES:
                records |= (chunks := self._chunks(seed.data, held))
                seed = seed.type, list(chunks)
            # A Blob is a named tuple, which msgpack takes only through `default`.
            fields = packb((step.parent_id, seed, step.writes, step.stored), default=tuple)
            records[step.id] = self._wrap(step.id, fields)
        return records

    def decode(self, records: Mapping[str, bytes], damaged: Callable[[], None]) -> dict[str, Step]:
        """The steps by checkpoint id, less any that is damaged or lacks a chunk."""
        steps = {}
        for name, record in records.items():
            try:
                if not name.startswith(_CHUNK):
                    parent_id, seed, writes, stored = unpackb(self._unwrap(name, record))
                    if seed and type(seed[1]) is list:
                        seed[1] = b"".join([self._unwrap(chunk, records[chunk]) for chunk in seed[1]])
                    writes = [(task_id, Blob(*blob)) for task_id, blob in writes]
                    steps[name] = Step(name, parent_id, seed and Blob(*seed), writes, stored)
            except Exception:
                damaged()
        return steps

    def _chunks(self, data: bytes, held: Mapping[str, bytes]) -> dict[str, bytes]:
        shared = {}
        for name in held:
            with suppress(Exception):  # a damaged chunk is made anew
                if name.startswith(_CHUNK):
                    start, chunk = int(name.split(_CHUNK)[1]), self._unwrap(name, held[name])
                    if len(chunk) == CHUNK_BYTES and data.startswith(chunk, start):
                        shared[start] = name
        chunks = {}
        for start in range(0, len(data), CHUNK_BYTES):
            name = shared.get(start) or f"{_CHUNK}{start}{_CHUNK}{unique().getrandbits(64):x}"
            chunks[name] = held.get(name) or self._wrap(name, data[start : start + CHUNK_BYTES])
        return chunks

    def _wrap(self, name: str, payload: bytes) -> bytes:
        kind, data = self._codec.encrypt(Blob(_PLAIN, packb((self._place, name)) + payload))
        return b"".join((xxhash.xxh3_64_digest(data), kind.encode(), b"\0", data))

    def _unwrap(self, name: str, record: bytes) -> Any:
        end = record.index(b"\0", 8)
        data = memoryview(record)[end + 1 :]
        if xxhash.xxh3_64_digest(data) != record[:8]:
            raise ValueError("damaged record")
        if (kind := record[8:end].decode()) != _PLAIN:
            data = memoryview(self._codec.decrypt(Blob(kind, bytes(data))).data)
        label = packb((self._place, name))
        if data[: len(label)] != label:
            raise ValueError("a record from another place")
        return data[len(label) :]
