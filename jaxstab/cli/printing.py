"""The tables that the commands print."""

from typing import Any

import pandas as pd
import xarray as xr

import jaxstab as js
from jaxstab.numerics import text
from jaxstab.numerics.solution import percent

# pandas adds two characters to a line when it wraps a wide table.
_TABLE_WIDTH = text.WIDTH - 2


def print_table(title: str, table: pd.DataFrame) -> None:
    """Print a whole table under a title."""
    cells = table.to_string(float_format="{:.4g}".format, na_rep="-", line_width=_TABLE_WIDTH)
    print(text.wrapped(title), *(line.rstrip() for line in cells.splitlines()), "", sep="\n")


def print_means(title: str, runs: xr.Dataset, names: tuple[str, ...]) -> None:
    """Print a row for each grid point, with each variable's mean and standard error.

    Variables that the runs lack are left out.
    """
    if not (present := [name for name in names if name in runs]):
        return
    summary = js.summarize(runs)
    table = _means(summary, present, 2)
    if len(table.to_string().partition("\n")[0]) > _TABLE_WIDTH:
        table = _means(summary, present, 1)
    seeds = text.counted(runs.sizes["seed"], "seed")
    print_table(f"{title}: mean (standard error) over {seeds}", table)


def _means(summary: pd.DataFrame, names: list[str], error_digits: int) -> pd.DataFrame:
    table: dict[str, Any] = {}
    for name in names:
        rows = summary.loc[[name]]
        rows = rows.droplevel(0) if rows.index.nlevels > 1 else rows.set_axis([""])
        cells = zip(rows["mean"], rows["standard_error"], strict=True)
        table[name] = pd.Series(
            [f"{_format(x, 3)} ({_format(y, error_digits)})" for x, y in cells], rows.index
        )
        table["failed"] = rows["failed"].combine(table.pop("failed", 0), max)
    if not table["failed"].any():
        del table["failed"]
    if "projected" in summary and (rows["projected"] > 0).any():
        table["projected"] = rows["projected"].map(lambda x: percent(x) if x > 0 else "")
    index = summary.loc[names].index
    frame = pd.DataFrame(table)
    return frame.reindex(index.droplevel(0).unique()) if index.nlevels > 1 else frame


def _format(number: float, digits: int) -> str:
    """The number to this many digits, but in whole units where that is shorter than an exponent."""
    return f"{number:.0f}" if 10**digits <= abs(number) + 0.5 < 1e6 else f"{number:.{digits}g}"


def print_paragraph(sentences: str) -> None:
    """Print wrapped text, and an empty line."""
    print(text.wrapped(sentences), end="\n\n")
