"""Reading the compact format. Raises ValueError for a missing or damaged piece."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import xxhash

from delta_savers.codec import frames
from delta_savers.codec.pieces import Known, Listing, Packed, Parts, Piece, Ref, Span, refs_in
from delta_savers.codec.wire import Blob
from delta_savers.limits import MAX_VALUE_BYTES

_MAX_NESTING = 16
_MAX_ATOMS = MAX_VALUE_BYTES // 16


class Unpacker:
    """Expands the values of one read, with one or two fetches for each level of nesting."""

    def __init__(
        self, known: Known, unseal: Callable[[Blob], Blob], fetch: Callable[[list[Span]], Iterable[Piece]]
    ) -> None:
        self._known = known
        self._unseal = unseal
        self._fetch = fetch
        self._stored: dict[Ref, Blob] = {}
        self._atoms: dict[Ref, Sequence[bytes]] = {}
        with known.lock:
            self._listings = known.lists.copy()

    def expand(self, values: Sequence[Packed]) -> list[Blob]:
        self._load({ref for value in values if value.digest is not None for ref in refs_in(value.parts)}, 0)
        blobs = [Blob(value.type, self._join(value.parts)) for value in values]
        for value, blob in zip(values, blobs, strict=True):
            if value.digest is not None and value.digest != xxhash.xxh3_64_intdigest(blob.data):
                raise ValueError("its pieces do not add up to the value that was stored")
        return blobs

    def _join(self, parts: Parts) -> bytes:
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
            if (text := self._known.texts.get(ref)) is not None:
                self._atoms[ref] = (text,)
            elif ref in self._listings:
                self._atoms[ref] = self._listings[ref].atoms
        if not (wanted := sorted(refs - self._atoms.keys())):
            return
        if depth > _MAX_NESTING:
            raise ValueError("its pieces refer to each other in a loop")
        built = self._replay_all(wanted)
        nested = {id(atom): atom for atoms, *_ in built.values() for atom in atoms if type(atom) is list}
        self._load({ref for parts in nested.values() for ref in refs_in(parts)}, depth + 1)
        joined = {key: self._join(parts) for key, parts in nested.items()}
        newest = {ref[0]: ref for ref in wanted}
        with self._known.lock:
            for ref, (atoms, weight, start) in built.items():
                self._atoms[ref] = atoms = [joined.get(id(a), a) for a in atoms] if joined else atoms
                if not weight:
                    self._known.add_text(ref, atoms[0])
                elif newest[ref[0]] == ref:
                    self._known.add_list(Listing(ref, atoms, sum(map(len, atoms)), weight), start)

    def _replay_all(self, wanted: list[Ref]) -> dict[Ref, tuple[list[Any], int, Ref | None]]:
        """For each piece: its atoms, some still parts; its weight; and the known piece that it grew from."""
        spans: dict[int, Span] = {}
        for chain, seq in wanted:
            if chain not in spans:
                earlier = [s for c, s in self._listings if c == chain and s < seq] if seq > 1 else []
                spans[chain] = Span(chain, max(earlier, default=0), seq)
            spans[chain] = spans[chain]._replace(last=seq)
        self._store(list(spans.values()))
        built: dict[Ref, tuple[list[Any], int, Ref | None]] = {}
        for ref in wanted:
            path, base = [], ref
            while base[1] and base not in built and base not in self._listings:
                if base not in self._stored and base[1] <= spans[ref[0]].after:
                    # The known piece is on another branch of the chain.
                    self._store([Span(ref[0], 0, spans[ref[0]].after)])
                    spans[ref[0]] = spans[ref[0]]._replace(after=0)
                if base not in self._stored:
                    raise ValueError(f"piece {base[0]}.{base[1]} is missing")
                path.append(frames.unframe(self._unseal(self._stored[base])))
                if not 0 <= path[-1][0] < base[1]:
                    raise ValueError(f"piece {base[0]}.{base[1]} is out of place")
                base = (ref[0], path[-1][0])
            if base in built:
                atoms, start = built[base][0].copy(), built[base][2]
            else:
                atoms, start = (self._listings[base].atoms.copy(), base) if base[1] else ([], None)
            for _, _, edits in reversed(path):
                _apply(atoms, edits)
            built[ref] = atoms, path[0][1], start
        return built

    def _store(self, spans: list[Span]) -> None:
        self._stored.update(((piece.chain, piece.seq), piece.blob) for piece in self._fetch(spans))


def _is_range(edit: Any) -> bool:
    return type(edit) is list and type(edit[0]) is int


def _apply(atoms: list[Any], edits: list[Any]) -> None:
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
