"""Printing. Stored text goes through `literal`, so that it is never taken for markup or a terminal escape."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import track as rich_track

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def literal(value: object, lines: bool = False) -> str:
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(value))
    return text if lines else text.replace("\n", "\\n").replace("\t", "\\t")


def note(text: object) -> None:
    print(literal(text), file=sys.stderr)


def track(items: Sequence[str]) -> Iterable[str]:
    console = Console(stderr=True)
    return rich_track(items, "Threads", console=console, transient=True, disable=not console.is_terminal)


def as_json(value: Any) -> None:
    print(json.dumps(value, default=lambda item: item.isoformat() if isinstance(item, datetime) else str(item)))


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return "-" if value is None else f"{value:,}" if type(value) is int else literal(value)


def table(rows: Sequence[Mapping[str, Any]]) -> None:
    """One line for each row and no id cut short, so that it can be piped and copied from."""
    if rows:
        lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        print("\n".join("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines))
