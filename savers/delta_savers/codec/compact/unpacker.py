"""Reading the compact format. Raises ValueError for a missing or damaged piece."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import xxhash

from delta_savers.codec.compact import frames
from delta_savers.codec.compact.pieces import Listing, Packed, Piece, PieceIndex, Ref, Span, refs_in
from delta_savers.model.limits import MAX_VALUE_BYTES
from delta_savers.model.rows import Blob

_MAX_NESTING = 16
_MAX_ATOMS = MAX_VALUE_BYTES // 16


_Built = tuple[list[Any], int, Ref | None]
"""A list's atoms, some still parts; its weight; and the known piece that it grew from."""


class Unpacker:
    """Expands the values of one read, with one or two fetches for each level of nesting."""

    def __init__(
        self, index: PieceIndex, decrypt: Callable[[Blob], Blob], fetch: Callable[[list[Span]], Iterable[Piece]]
    ) -> None:
        self._index = index
        self._decrypt = decrypt
        self._fetch = fetch
        self._stored: dict[Ref, tuple[str, bytes]] = {}
        self._atoms: dict[Ref, Sequence[bytes]] = {}
        with index.lock:
            self._listings = index.lists.copy()

    def expand(self, values: Sequence[Packed]) -> list[Blob]:
        self._load({ref for value in values if value.digest is not None for ref in refs_in(value.parts)}, 0)
        blobs = [Blob(value.type, self._join(value.parts)) for value in values]
        for value, blob in zip(values, blobs, strict=True):
            if value.digest is not None and value.digest != xxhash.xxh3_64_intdigest(blob.data):
                raise ValueError("its pieces do not add up to the value that was stored")
        return blobs

    def _join(self, parts: Sequence[Any]) -> bytes:
        chunks: list[bytes] = []
        size = 0
        for part in parts:
            atoms = (part,) if type(part) is bytes else self._atoms[part[0], part[1]]
            if (size := size + sum(map(len, atoms))) > MAX_VALUE_BYTES:
                raise ValueError(f"its pieces add up to more than {MAX_VALUE_BYTES:,} bytes")
            chunks += atoms
        return b"".join(chunks)

    def _load(self, refs: set[Ref], depth: int) -> None:
        for ref in refs:
            if (text := self._index.texts.get(ref)) is not None:
                self._atoms[ref] = (text,)
            elif ref in self._listings:
                self._atoms[ref] = self._listings[ref].atoms
        if not (wanted := sorted(refs - self._atoms.keys())):
            return
        if depth > _MAX_NESTING:
            raise ValueError("its pieces refer to each other in a loop")
        texts, built = self._replay_all(wanted)
        self._atoms.update(zip(texts, zip(texts.values()), strict=True))
        nested = {id(atom): atom for atoms, *_ in built.values() for atom in atoms if type(atom) is tuple}
        self._load({ref for parts in nested.values() for ref in refs_in(parts)}, depth + 1)
        joined = {key: self._join(parts) for key, parts in nested.items()}
        newest = {ref[0]: ref for ref in built}
        with self._index.lock:
            self._index.add_texts(texts)
            for ref, (atoms, weight, start) in built.items():
                self._atoms[ref] = atoms = [joined.get(id(a), a) for a in atoms] if joined else atoms
                if newest[ref[0]] == ref:
                    self._index.add_list(Listing(ref, atoms, sum(map(len, atoms)), weight), start)

    def _replay_all(self, wanted: list[Ref]) -> tuple[dict[Ref, bytes], dict[Ref, _Built]]:
        """The texts among `wanted`, and the lists."""
        # Sorted, so the first of a chain says where to start and the last where to stop.
        after = {chain: self._known_before(chain, seq) if seq > 1 else 0 for chain, seq in reversed(wanted)}
        self._store([(chain, after[chain], last) for chain, last in dict(wanted).items()])
        texts: dict[Ref, bytes] = {}
        built: dict[Ref, _Built] = {}
        for ref in wanted:
            base, weight, edits = self._piece(ref, after)
            if not weight:
                (texts[ref],) = edits
                continue
            path, below = [edits], (ref[0], base)
            while below[1] and below not in built and below not in self._listings:
                base, _, edits = self._piece(below, after)
                path.append(edits)
                below = ref[0], base
            if below in built:
                atoms, start = built[below][0].copy(), built[below][2]
            else:
                atoms, start = (self._listings[below].atoms.copy(), below) if below[1] else ([], None)
            while path:
                _apply(atoms, path.pop())
            built[ref] = atoms, weight, start
        return texts, built

    def _known_before(self, chain: int, seq: int) -> int:
        return max((known for other, known in self._listings if other == chain and known < seq), default=0)

    def _piece(self, ref: Ref, after: dict[int, int]) -> Any:
        """Its base, weight and edits. `after` says how much of each chain was not fetched."""
        chain, seq = ref
        if ref not in self._stored and seq <= after[chain]:
            # The known piece is on another branch of the chain.
            self._store([(chain, 0, after[chain])])
            after[chain] = 0
        if ref not in self._stored:
            raise ValueError(f"piece {chain}.{seq} is missing")
        base, weight, edits = frames.unframe(self._decrypt(Blob._make(self._stored[ref])))
        if not 0 <= base < seq:
            raise ValueError(f"piece {chain}.{seq} is out of place")
        return base, weight, _frozen(edits) if weight else edits

    def _store(self, spans: list[Span]) -> None:
        self._stored.update({piece[:2]: piece[2:] for piece in self._fetch(spans)})


def _frozen(items: list[Any]) -> tuple[Any, ...]:
    """Tuples, unlike hundreds of new lists, do not set off the garbage collector."""
    return tuple([_frozen(item) if type(item) is list else item for item in items])


def _is_range(edit: Any) -> bool:
    return type(edit) is not bytes and type(edit[0]) is int


def _apply(atoms: list[Any], edits: Sequence[Any]) -> None:
    """Edit `atoms` in place, leaving a kept prefix where it is, so that a chain of appends is linear."""
    keeps_prefix = _is_range(edits[0]) and edits[0][0] == 0
    tail: list[Any] = []
    for edit in edits[keeps_prefix:]:
        if not _is_range(edit):
            tail.append(edit)
        elif len(atoms) + len(tail) > _MAX_ATOMS:
            raise ValueError(f"a piece has more than {_MAX_ATOMS:,} atoms")
        else:
            tail += atoms[edit[0] : edit[1]]
    atoms[edits[0][1] if keeps_prefix else 0 :] = tail


def refs_of_piece(chain: int, blob: Blob) -> set[Ref]:
    """Every piece that this one names."""
    base, _, edits = frames.unframe(blob)
    named = {ref for edit in edits if type(edit) is list and not _is_range(edit) for ref in refs_in(edit)}
    return named | ({(chain, base)} if base else set())
