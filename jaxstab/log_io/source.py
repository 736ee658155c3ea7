"""Named columns from anywhere, and their cells as numbers, flags or ids."""

import dataclasses
import re
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

MAX_ROWS = 20_000_000

_HEAD, _SAMPLE = 20, 1000
_FLAGS = dict.fromkeys(["1", "true", "t", "yes", "y"], True)
_FLAGS |= dict.fromkeys(["0", "false", "f", "no", "n"], False)
_OTHER_MARK = {".": ",", ",": "."}
# For each decimal mark, the pattern of a number that has the other mark between its thousands.
_GROUPED = {
    mark: rf"[+-]?[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+(?:[{mark}]\d*)?"
    for mark, other in _OTHER_MARK.items()
}
_SPACE = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_SPACED = rf"[+-]?\d{{1,3}}(?:{_SPACE}\d{{3}})+(?:[.,]\d+)?"


def check_size(name: str, rows: int) -> None:
    """Refuse a log that is past the size limit."""
    if rows > MAX_ROWS:
        raise ValueError(
            f"{name} has more than {MAX_ROWS:,} rows, which is the limit: evaluate a sample of "
            "its episodes."
        )


@dataclasses.dataclass(frozen=True)
class Source:
    """A table as the user holds it.

    Attributes:
        name: What messages call it.
        columns: A Series or an array for each name, with one entry a row.
        locate_row: Says where a row is, such as "line 7".
        verbatim: Gives rows as they were written, if `columns` no longer does.
        decimal: The decimal mark of numbers held as text; None to tell it from the numbers.
        usual_mark: What the table's layout suggests that mark to be.
    """

    name: str
    columns: dict[str, Any]
    locate_row: Callable[[int], str] = "index {}".format
    verbatim: Callable[[Sequence[int]], list[dict[str, Any]]] | None = None
    decimal: str | None = None
    usual_mark: str = "."

    def rows(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """These rows, as plain Python values."""
        if self.verbatim is not None:
            return self.verbatim(rows)
        return [{name: self.cell(name, row) for name in self.columns} for row in rows]

    def holding(self, rows: Sequence[int]) -> "Source":
        """A copy that caches these rows, since each call of `rows` may read the file again."""
        held = dict(zip(rows, self.rows(rows), strict=True))

        def verbatim(asked: Sequence[int]) -> list[dict[str, Any]]:
            return [held[row] for row in asked] if held.keys() >= set(asked) else self.rows(asked)

        return dataclasses.replace(self, verbatim=verbatim)

    def take(self, rows: np.ndarray) -> "Source":
        """The table of these rows alone. `locate_row` still gives their original locations."""
        return dataclasses.replace(
            self,
            columns={name: column.take(rows, axis=0) for name, column in self.columns.items()},
            locate_row=lambda row: self.locate_row(int(rows[row])),
            verbatim=lambda chosen: self.rows(rows[list(chosen)].tolist()),
        )

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def refuse(self, name: str, bad: np.ndarray, reason: str) -> None:
        """Raise for the first row where `bad` is set, if there is one."""
        if not bad.any():
            return
        row = int(np.argmax(bad))
        cell = self.cell(name, row)
        shown = "nothing" if cell is None or cell == "" else repr(cell)
        raise ValueError(
            f"The row at {self.locate_row(row)} of {self.name} has {shown} in column {name!r}, "
            f"{reason}."
        )

    def blank(self, name: str) -> np.ndarray:
        """Which cells are empty."""
        codes, labels = self.ids(name)
        return labels[codes] == ""

    def is_scalar(self, name: str) -> bool:
        """Whether the column holds one value a row, rather than a vector."""
        column = self.columns[name]
        if column.ndim > 1:
            return False
        first = pd.Series(column).dropna().head(1).tolist() if column.dtype == object else []
        return not any(isinstance(cell, list | np.ndarray | dict) for cell in first)

    def holds_vectors(self, name: str) -> bool:
        """Whether the column holds vectors, perhaps as tuples or as text such as "[1, 2]"."""
        if not self.is_scalar(name):
            return True
        head = pd.Series(self.columns[name]).dropna().head(_HEAD)
        # The brackets of an interval, such as "(1, 2]", do not match.
        lists = [x for x in head if str(x)[:1] + str(x)[-1:] in ("[]", "()")]
        return 2 * sum(len(_parse_vector(x)) > 0 for x in lists) > len(head)

    def sample_ids(self, name: str) -> np.ndarray:
        """The text of a column's first distinct values, at a cost that a large log can afford."""
        distinct = pd.Series(self._factorize(name)[1][:_SAMPLE])
        return dataclasses.replace(self, columns={name: distinct}).ids(name)[1]

    def ids(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A code for each row, and the text that each code stands for; "" for an empty cell."""
        if not self.is_scalar(name):
            raise ValueError(f"Column {name!r} of {self.name} must hold one value a row.")
        codes, distinct = self._factorize(name)
        labels = [*map(label, distinct.tolist())]
        # Read 7.000 as 7, and not 7000, if "." is the decimal mark or every id ends in ".000".
        marks = self.decimal or self.usual_mark
        if not self.decimal and all(re.fullmatch(r"-?\d+\.000", str(x)) for x in distinct):
            marks += "."
        whole = re.compile(rf"-?\d+[{marks}]000").fullmatch
        return codes, np.array([*(x[:-4] if whole(x) else x for x in labels), ""], object)

    def flags(self, name: str, needed: Any) -> np.ndarray:
        """A column of true and false, which may be empty where it is not `needed`."""
        codes, labels = self.ids(name)
        known = np.array([text.lower() in _FLAGS for text in labels])[codes]
        bad = ~known & (needed | (labels != "")[codes])
        self.refuse(name, bad, "where true, false, 1 or 0 is needed")
        return np.array([_FLAGS.get(text.lower(), False) for text in labels])[codes]

    def numbers(self, name: str, needed: Any = True) -> np.ndarray:
        """A column of numbers, finite in the `needed` rows."""
        if not self.is_scalar(name):
            raise ValueError(f"Column {name!r} of {self.name} must hold one number a row.")
        return self._require_finite(name, self._parse_scalars(name), needed)

    def vectors(self, names: Sequence[str], needed: Any = True) -> np.ndarray:
        """Columns of numbers, or of lists of numbers, side by side.

        A cell that is not finite is an error in the `needed` rows, and becomes 0 in the others.
        """
        parts = [self._require_finite(name, self.matrix(name), needed) for name in names]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def join_columns(self, names: Sequence[str]) -> np.ndarray:
        """Each column's `matrix`, side by side. float32 keeps its type, and may not be a copy."""
        parts = [
            np.ascontiguousarray(column).reshape(len(column), -1)
            if (column := self.columns[name]).dtype == np.float32
            else self.matrix(name)
            for name in names
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def _factorize(self, name: str) -> tuple[np.ndarray, Any]:
        try:
            return pd.factorize(pd.Series(self.columns[name]))
        except TypeError:
            is_list = np.array([not isinstance(x, Hashable) for x in self.columns[name]])
            rarer = is_list ^ (is_list.mean() > 0.5)
            self.refuse(name, rarer, "which mixes values and lists")
            raise

    def _require_finite(self, name: str, values: np.ndarray, needed: Any) -> np.ndarray:
        finite = np.isfinite(values)
        width = values.shape[1] if values.ndim > 1 else 1
        expected = f"{width} finite numbers are" if width > 1 else "a finite number is"
        bad = ~finite.reshape(len(values), -1).all(1) & needed
        self.refuse(name, bad, f"where {expected} needed")
        return values if finite.all() else np.where(finite, values, 0.0)

    def matrix(self, name: str) -> np.ndarray:
        """A column of numbers or of vectors, with NaN for every cell that is neither."""
        column = self.columns[name]
        if column.ndim > 1:
            flat = pd.to_numeric(column.ravel(), errors="coerce")
            return np.asarray(flat, float).reshape(len(column), -1)
        cells = pd.Series(column)
        first = next(iter(head := cells.dropna().head(_HEAD)), None)
        is_list = isinstance(first, tuple) or str(first)[:1] in ("[", "(")
        if not (is_list or self.holds_vectors(name)):
            return self._parse_scalars(name)[:, None]
        width = statistics.mode([*filter(None, (len(_parse_vector(x)) for x in head)), 1])
        missing = np.full(width, np.nan)
        return np.array([x if len(x) == width else missing for x in map(_parse_vector, cells)])

    def _parse_scalars(self, name: str) -> np.ndarray:
        cells = pd.Series(self.columns[name])
        if cells.dtype.kind in "biuf":
            return cells.to_numpy(float, na_value=np.nan)
        codes, distinct = self._factorize(name)
        text = pd.Series([*map(str, distinct), ""]).str.strip().str.replace("\N{MINUS SIGN}", "-")
        text = text.mask(text.str.fullmatch(_SPACED), text.str.replace(_SPACE, "", regex=True))
        mark = self.decimal or self._infer_decimal_mark(name, text, codes)
        other = _OTHER_MARK[mark]
        text = text.mask(text.str.fullmatch(_GROUPED[mark]), text.str.replace(other, ""))
        text = text.mask(text.str.contains(other, regex=False), "").str.replace(",", ".")
        return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)[codes]

    def _infer_decimal_mark(self, name: str, text: pd.Series, codes: np.ndarray) -> str:
        """Infer a column's decimal mark from its numbers, or raise if they are ambiguous."""
        numeric = text.str.fullmatch(r"[+-]?[\d.,]+(?:[eE][+-]?\d+)?")
        has = {mark: numeric & text.str.contains(mark, regex=False) for mark in ".,"}
        proof = {m: (has[m] & ~text.str.fullmatch(_GROUPED[_OTHER_MARK[m]])).sum() for m in ".,"}
        if any(proof.values()):
            return max(proof, key=proof.__getitem__)
        doubtful = has[","] | (has["."] & (self.usual_mark == ","))
        if doubtful.any():
            self.refuse(
                name,
                doubtful.to_numpy(bool)[codes],
                "whose mark may separate decimals or thousands: set decimal (--decimal) to "
                "',' or '.'",
            )
        return "."

    def cell(self, name: str, row: int) -> Any:
        """One cell as a plain Python value; None if it is empty."""
        column = self.columns[name]
        cell = column.iloc[row] if isinstance(column, pd.Series) else column[row]
        if np.ndim(cell) == 0 and pd.isna(cell):
            return None
        cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
        return cell if isinstance(cell, str | int | float | list) else label(cell)


def label(cell: Any) -> str:
    """An id as text. 7, 7.0 and "7.0" are one id, as programs confuse them; "007" is not."""
    text = (
        cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    ).strip()
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}|(-?\d+)[.,]0{4,}|(0)[.,]000", text)
    if whole:
        return whole[whole.lastindex or 0]
    if re.fullmatch(r"-?\d\.\d{15,}e\+\d\d", text) and float(text).is_integer():
        return str(int(float(text)))  # As numpy.savetxt writes whole numbers.
    return text


def _parse_vector(cell: Any) -> np.ndarray:
    """Parse a list of numbers, or its text such as "[1, 2]"; empty if the cell is neither."""
    if isinstance(cell, str):
        cell = cell.strip("[]() ").replace(",", " ").split()
    try:
        return np.asarray(cell, float).ravel()
    except (TypeError, ValueError):
        return np.empty(0)


def is_whole(text: str) -> bool:
    """Whether an id is a whole number, written as Python would write it."""
    return re.fullmatch(r"0|-?[1-9][0-9]*", text) is not None
