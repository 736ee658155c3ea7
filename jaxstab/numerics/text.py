"""Reports as plain text of at most 100 columns, and as JSON."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

WIDTH = 100
_CELL = 44


def wrapped(sentences: str, label: str = "") -> str:
    """Wrap `sentences` into a paragraph that starts with `label` and has a hanging indent."""
    return textwrap.fill(
        sentences,
        WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_on_hyphens=False,
        break_long_words=False,
    )


def bullets(sentences: Iterable[str]) -> list[str]:
    """A wrapped bullet point for each sentence."""
    return [wrapped(x, "- ") for x in sentences]


def counted(count: int | np.integer, noun: str) -> str:
    """A count with its noun, as in "1 row" and "1,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The lines of a table with the first row's columns, or as many of them as fit.

    Column names are printed stripped, so a caller can add a space to a key to keep a user's column
    from colliding with a built-in one.
    """
    cells = [
        [_cell(name.strip()) for name in rows[0]],
        *([_cell(row.get(name)) for name in rows[0]] for row in rows),
    ]
    cells = [[x if len(x) <= _CELL else x[: _CELL - 3] + "..." for x in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    fitting = len(widths)
    if sum(widths) + 2 * fitting > WIDTH + 2:
        fitting = int(np.searchsorted(np.cumsum(np.add(widths, 2)), WIDTH - 2))
    more = "  ..." if fitting < len(widths) else ""
    return [("  ".join(map(str.rjust, row[:fitting], widths)) + more).rstrip() for row in cells]


def for_json(item: Any) -> Any:
    """Convert `item` to types that JSON can hold. NaN and infinity become None."""
    if isinstance(item, dict):
        return {key: for_json(entry) for key, entry in item.items()}
    if isinstance(item, list | tuple | np.ndarray):
        return [for_json(entry) for entry in item]
    item = item.item() if isinstance(item, np.generic) else item
    if isinstance(item, float):
        return item if math.isfinite(item) else None
    return item if item is None or isinstance(item, str | int) else str(item)


def _cell(cell: Any) -> str:
    if isinstance(cell, list):
        return "[" + ", ".join(map(_cell, cell[:4])) + (", ...]" if len(cell) > 4 else "]")
    text = "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell)
    return text if text.isprintable() else repr(text)
