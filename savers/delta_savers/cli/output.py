"""Printing. Stored text goes through `literal`, so that it is never taken for markup or a terminal escape."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import UTC, datetime
from typing import Any

from langchain_core.messages import BaseMessage
from pydantic import BaseModel
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import track as rich_track

_WIDTH = 80
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def literal(value: object, lines: bool = False) -> str:
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(value))
    return text if lines else text.replace("\n", "\\n").replace("\t", "\\t")


def note(text: object) -> None:
    print(literal(text), file=sys.stderr)


def track(items: Sequence[str]) -> Iterable[str]:
    console = Console(stderr=True)
    return rich_track(items, "Threads", console=console, transient=True, disable=not console.is_terminal)


def _plain(item: Any) -> Any:
    """Any stored value as one that JSON can hold."""
    if isinstance(item, BaseModel):
        item = dict(item)
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        return {key if isinstance(key, str) else str(key): _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple | Set):
        return list(map(_plain, item))
    if item is None or isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item)):
        return item
    return item.isoformat() if isinstance(item, datetime) else str(item)


def as_json(value: Any) -> None:
    print(json.dumps(_plain(value)))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
    return "-" if value is None else f"{value:,}" if type(value) is int else literal(value)


def table_lines(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A heading, and one line for each row with no id cut short, so that it can be piped and copied from."""
    columns = []
    for name in rows[0] if rows else ():
        cells = [literal(name), *(cell(row[name]) for row in rows)]
        width = max(map(cell_len, cells))
        numbers = {type(row[name]) for row in rows} - {type(None)} == {int}
        columns.append([text.rjust(width) if numbers else set_cell_size(text, width) for text in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def table(rows: Sequence[Mapping[str, Any]]) -> None:
    for line in table_lines(rows):
        print(line)


def value(item: Any, prefix: str = "") -> None:
    """Print a message, a list of them, text as it is, or anything else as JSON. Each line begins with `prefix`."""
    if isinstance(item, list) and item and all(isinstance(member, BaseMessage) for member in item):
        for message in item:
            value(message, prefix)
    elif isinstance(item, BaseMessage):
        print(prefix + literal(f"[{item.type}] {item.id or ''}"))
        calls = [f"calls {call['name']}({call['args']})" for call in getattr(item, "tool_calls", ())]
        for part in filter(None, [item.content, *calls]):
            value(part, f"{prefix}  ")
    else:
        text = item if isinstance(item, str) and item else json.dumps(_plain(item), ensure_ascii=False)
        if not isinstance(item, str) and len(prefix + text) > _WIDTH:
            text = json.dumps(_plain(item), ensure_ascii=False, indent=2)
        for line in literal(text, lines=True).split("\n"):
            print(prefix + line)
