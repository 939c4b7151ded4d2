"""Long lists of messages, in blocks. A block that was in the last such list is not encoded or decoded again."""

from collections.abc import Callable, Iterator
from typing import Any

from delta_savers.codec import messages, turnover, wire
from delta_savers.codec.memo import Memo, Memos
from delta_savers.codec.templates import Template

BLOCK = 32


Slot = tuple[str, str, str]
"""The thread, namespace and channel where a value belongs. The next value there will be mostly the same."""


def _name(slot: Slot) -> str:
    return f"{slot[1].partition(':')[0]}|{slot[2]}"


def is_long(value: Any) -> bool:
    return type(value) is list and len(value) >= BLOCK and type(value[0]) in messages.SHAPES


def holds_long(data: bytes, start: int) -> bool:
    kind, first = wire.header(data, start)
    return kind is wire.Kind.ARRAY and wire.count(data, start) >= BLOCK and messages.may_be(data, first)


def dump(items: list[Any], slot: Slot, memos: Memos, encode: Callable[[Any], bytes]) -> bytes:
    memo, name = memos.of(slot[0]), _name(slot)
    known, blocks, parts = memo.blocks.get(name, {}), {}, [wire.array_header(len(items))]
    for start in range(0, len(items), BLOCK):
        block = items[start : start + BLOCK]
        mark = messages.fingerprint(block) if len(block) == BLOCK else None
        if mark is None or (encoded := known.get(mark)) is None:
            encoded = (packed := encode(block))[wire.header(packed)[1] :]
            # A node may have changed a message meanwhile.
            mark = mark if mark and mark == messages.fingerprint(block) else None
        parts.append(encoded)
        if mark:
            blocks[mark] = encoded
    memo.blocks[name] = blocks
    memos.weigh(memo, ("blocks", name), sum(map(len, blocks.values())))
    return b"".join(parts)


def load(data: bytes, start: int, slot: Slot, memos: Memos, decode: Callable[[bytes], Any]) -> list[Any]:
    items: list[Any] = []
    spent = turnover.spent(wire.count(data, start))
    for block in _blocks(data, start, _name(slot), memos, memos.of(slot[0])):
        del spent[-BLOCK:]
        items += block.copy(decode) if isinstance(block, Template) else decode(block)
    turnover.keep(slot[0], items, len(data))
    return items


def _blocks(data: bytes, start: int, name: str, memos: Memos, memo: Memo) -> Iterator[Template | bytes]:
    """Each block of the list as a template, or else as an array to decode."""
    # Templates pay off only for a thread that is read again.
    read_before = name in memo.templates
    known = memo.templates.setdefault(name, [])
    at, left = wire.header(data, start)[1], wire.count(data, start)
    templates = []
    for template in known[: left // BLOCK]:
        if not data.startswith(template.encoded, at):
            break
        templates.append(template)
        at, left = at + len(template.encoded), left - BLOCK
    yield from templates
    unchanged = len(templates)
    for count, encoded in wire.runs(data, at, left, BLOCK):
        array = wire.array_header(count) + encoded
        if count == BLOCK and read_before:
            place = len(templates)
            same = place < len(known) and known[place].encoded == encoded
            templates.append(known[place] if same else Template(wire.members(array)))
            yield templates[-1]
        else:
            yield array
    # History is read newest first, and the newest list is the one that the next turn needs.
    if len(templates) > unchanged:
        memo.templates[name] = templates
        memos.weigh(memo, ("templates", name), sum(template.size for template in templates))
