"""Columns that hold a time or a step count, and how they change from one row to another."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxstab.log_io.parser_state import ParserState, UnmappedColumn, holds_dates

_CLOCK = r"\w*time\w*|\w*date|ts?|clock|elapsed|at"
# Row indices, and the index of the row after each.
Pairs = tuple[np.ndarray, np.ndarray]


def list_clocks(parser: ParserState) -> list[UnmappedColumn]:
    """The columns without a role that hold timestamps or steps."""
    return [column for column in parser.unmapped if is_timestamp(column) or column.is_step]


def is_timestamp(column: UnmappedColumn) -> bool:
    """Whether the column holds dates, or seconds since 1970."""
    if column.kind in ("date", "text"):
        return column.kind == "date"
    is_unix_time = column.name_matches(_CLOCK) and column.values[0] > 1e8
    return is_unix_time or column.name_matches("timestamp")


def is_clock(parser: ParserState, column: UnmappedColumn, change: np.ndarray) -> bool:
    """Whether a column that falls within episodes is one that should only rise."""
    if is_timestamp(column) or (column.is_step and column.kind == "whole" and falls(change, 0.4)):
        return True
    if column.name_matches("left|remaining|to|until"):
        return False
    if falls(change) and len(change) > 2:
        return column.kind == "whole" or column.name_matches(_CLOCK)
    if column.kind != "whole" or "episode" not in parser.roles or np.isnan(column.values).any():
        return False
    # A shuffled counter: each episode holds 0, 1, 2 and so on, once each.
    group = pd.factorize(pd.Series(parser.source.columns[parser.roles["episode"][0]]))[0]
    sizes = np.bincount(group)
    totals = np.bincount(group, column.values - column.values.min())
    return bool(sizes.max() > 2 and np.array_equal(totals, sizes * (sizes - 1) / 2))


def falls(change: np.ndarray, share: float = 1) -> bool:
    """Whether at least `share` of the changes are not rises, and half that share are falls."""
    return bool(
        len(change) > 0 and (change < 0).mean() >= share / 2 and (change <= 0).mean() >= share
    )


def get_changes(parser: ParserState, column: UnmappedColumn, pairs: Pairs) -> list[np.ndarray]:
    """The change of a column over each pair of rows: an array for each way to parse it."""
    if column.kind != "date":
        return [] if column.kind == "text" else [column.values[pairs[1]] - column.values[pairs[0]]]
    readings = parse_times(parser, column.name, np.r_[pairs], False)
    return [np.diff(times.reshape(2, -1), axis=0)[0] for times in readings]


def parse_times(
    parser: ParserState, name: str, rows: np.ndarray, needed: bool
) -> Iterator[np.ndarray]:
    """Yield the rows' times as numbers: twice if day-first and month-first parse equally many.

    If `needed`, a date that cannot be parsed is an error.
    """
    cells = pd.Series(parser.source.columns[name])
    if cells.dtype.kind not in "mM" and not holds_dates(cells):
        yield parser.source.numbers(name)[rows]
        return
    cells = cells.iloc[rows]
    if cells.dtype.kind in "mM":
        readings = [cells]
    else:
        formats: list[dict] = [{"format": "ISO8601"}]
        if not cells.dropna().head(1).astype(str).str.match(r"\d{4}-").all():
            formats = [{"dayfirst": False}, {"dayfirst": True}]
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            readings = [pd.to_datetime(cells, errors="coerce", utc=True, **x) for x in formats]
    most = max(reading.count() for reading in readings)
    for reading in (x for x in readings if x.count() == most):
        if needed and most < len(rows):
            parser.source.refuse(name, reading.isna().to_numpy(), "where a date is needed")
        if most:
            yield (reading - reading.min()).dt.total_seconds().to_numpy(float, na_value=np.nan)
