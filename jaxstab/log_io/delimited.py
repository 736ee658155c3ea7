"""CSV and TSV files."""

import contextlib
import csv
import functools
import gzip
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxstab.log_io.source import Source, check_size

_SEPARATORS = ",;\t| "
_MAX_TITLE_LINES, _HEAD_LINES = 50, 1000


def read_delimited(
    path: Path,
    count_known: Callable[[list[str]], int],
    text_columns: Callable[[list[str], list[list[str]]], Sequence[str]],
    decimal: str | None,
    encoding: str,
) -> Source:
    """Read a text table, whose header is the line in which `count_known` finds the most names.

    `text_columns` is given the names and the first rows. It picks the columns that hold ids,
    which must not be read as numbers.
    """
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    lines = functools.partial(opener, path, "rt", encoding=encoding)

    def long_row_error(line: int) -> ValueError:
        return ValueError(
            f"The row at line {line} of {path.name} has more cells than the header's "
            f"{len(names)}: quote any cell that holds {separator!r}."
        )

    try:
        with decoding(path.name, encoding), lines() as file:
            start, separator, header = _find_header(path.name, file, count_known)
            names = [name or f"column {i + 1}" for i, name in enumerate(header)]
            file.seek(0)
            head = _split_records(itertools.islice(file, start, start + _HEAD_LINES), separator)
            as_text = text_columns(names, list(head))
            count = 0
            file.seek(0)
            while block := file.read(1 << 24):
                count += block.count("\n")
                check_size(path.name, count - start)
        # Where a comma may be the decimal mark, pandas must not decide what 1.234 means.
        if separator == ";" or decimal == ",":
            as_text = names
        with lines() as file:
            for _ in range(start):
                file.readline()
            frame = _parse(file, separator, [name in as_text for name in names])
    except (pd.errors.ParserError, csv.Error, EOFError) as error:
        if long := re.search(r"fields in line (\d+)", str(error)):
            raise long_row_error(start + int(long[1])) from error
        raise ValueError(f"{path.name} is not a well-formed table: {str(error).strip()}") from error

    numbers = frame.index.to_numpy() + start
    if (extra := frame.iloc[:, -1].notna()).any():
        raise long_row_error(numbers[extra.argmax()] + 1)

    def verbatim(rows: Sequence[int]) -> list[dict[str, Any]]:
        requested = set((numbers[list(rows)] - start).tolist())
        with lines() as file:
            records = _split_records(itertools.islice(file, start, None), separator)
            records = itertools.islice(records, max(requested, default=-1) + 1)
            found = {i + start: cells for i, cells in enumerate(records) if i in requested}
        return [dict(zip(names, found[numbers[row]], strict=False)) for row in rows]

    return Source(
        path.name,
        {name: frame[i] for i, name in enumerate(names) if header[i] or frame[i].notna().any()},
        lambda row: f"line {numbers[row] + 1}",
        verbatim,
        decimal,
        usual_mark="," if separator == ";" else ".",
    )


@contextlib.contextmanager
def decoding(name: str, encoding: str) -> Iterator[None]:
    """Say what to do when a file's bytes are not text in this encoding."""
    try:
        "".encode(encoding)
    except LookupError as error:
        raise ValueError(f"encoding must name a text encoding, got {encoding!r}.") from error
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{name} is not {encoding} text: give its encoding (--encoding), such as cp1252 or "
            "utf-16, or save it as UTF-8."
        ) from error


def _split_records(lines: Any, separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(
    name: str, file: Any, count_known: Callable[[list[str]], int]
) -> tuple[int, str, list[str]]:
    """The header's line number from 1, its separator and its cells."""
    readings = []
    for number, line in enumerate(itertools.islice(file, _MAX_TITLE_LINES), 1):
        line = line.lstrip("\N{BYTE ORDER MARK}").strip("\n")
        for separator in _SEPARATORS:
            cells = [cell.strip() for cell in next(_split_records([line], separator), [])]
            if any(cells):
                readings.append((number, separator, cells))
    if not readings:
        raise ValueError(f"{name} is empty.")

    def score_header(reading: tuple[int, str, list[str]]) -> tuple[int, bool, int]:
        # A title may mention columns too, but between spaces. With no header in sight, the widest
        # line is the one to quote in the message about missing columns.
        _, separator, cells = reading
        known = count_known(cells)
        return (known if known > 1 else 0), separator != " ", len(cells) if known < 2 else 0

    return max(readings, key=score_header)


def _parse(file: Any, separator: str, as_text: list[bool]) -> pd.DataFrame:
    """The rows that are not blank, with one more column for cells past the header's last."""
    width = len(as_text) + 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # `Source` reports bad cells.
        warnings.simplefilter("ignore", pd.errors.ParserWarning)  # The caller reports long rows.
        frame = pd.read_csv(
            file,
            sep=separator,
            header=None,
            names=range(width),
            index_col=False,
            dtype={i: str for i, text in enumerate([*as_text, True]) if text},
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    filled = frame.notna().any(axis=1)
    return frame if filled.all() else frame[filled]
