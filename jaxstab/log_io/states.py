"""States, from their columns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxstab.log_io.columns import listed, option
from jaxstab.log_io.labels import PLACEHOLDERS, check_spellings, is_fractional
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.source import label

_FEW_VALUES = 20
_MAX_CATEGORIES = 100


@dataclasses.dataclass(frozen=True)
class States:
    """The states of a table's rows.

    Attributes:
        values: The text of each distinct id, or a matrix of numeric states.
        current, following: Each row's state and next state, as indices into `values`. `following`
            is None without a next-state column, and -1 where that has no state.
        cells: Maps a state's index to its original cells, if `values` holds them encoded.
    """

    values: np.ndarray
    current: np.ndarray
    following: np.ndarray | None = None
    cells: "Cells | None" = None

    def same(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether two arrays of indices name the same states."""
        if self.values.ndim == 1:
            return first == second
        close = (np.isclose(x[first], x[second], rtol=1e-5) for x in self.values.T)
        return np.logical_and.reduce(list(close))


def read_states(parser: ParserState, tabular: bool | None) -> States:
    """Read the states, as ids if `tabular`. With None, whole numbers and text are ids."""
    source, roles = parser.source, parser.roles
    size, sides = len(source), [roles[role] for role in ("state", "next_state") if role in roles]
    if not sides:
        return States(np.array(["0"], object), np.zeros(size, int))
    scalar = all(source.is_scalar(name) for names in sides for name in names)
    if scalar and parser.has_continuous_actions:  # Beside discrete actions, "[1, 2]" is an id.
        scalar = not source.holds_vectors(sides[0][0])
    if scalar and all(len(names) == 1 for names in sides) and tabular is not False:
        coded = [source.ids(names[0]) for names in sides]
        if tabular or not is_fractional(coded[0][1]):
            ids, index = _merge_ids(coded)
            source.refuse(sides[0][0], index[:size] < 0, "where a state is needed")
            parser.ambiguities += check_spellings("state", ids, parser.options)
            return _split_states(ids, index, size)
    parts = [source.join_columns(names) for names in sides]
    if parts[0].shape != parts[-1].shape:
        raise ValueError(
            f"States in {source.name} have {parts[0].shape[1]} numbers but next states have "
            f"{parts[-1].shape[1]}: name their columns with {option('next_state')}."
        )
    values = np.concatenate(parts, dtype=None if parser.has_continuous_actions else float)
    known = np.isfinite(values).all(1)
    if not known[:size].all():
        if scalar and len(sides[0]) == len(sides[-1]) == values.shape[1] > 1:
            return _read_mixed_states(parser, sides, values, tabular)
        source.vectors(sides[0])  # Raises, and names the cell at fault.
    if not known.all():
        values[~np.isfinite(values)] = 0
    elif parser.has_continuous_actions:  # Views of `values` free the arrays that it duplicates.
        for (name, *others), part in zip(sides, np.split(values, len(sides)), strict=True):
            if not others and (column := source.columns[name]).ndim > 1:
                source.columns[name] = part.reshape(column.shape)
    _merge_rounding_errors(parser, values, known)
    codes = np.arange(len(values))
    if tabular:
        distinct, codes = np.unique(values, axis=0, return_inverse=True)
        values = np.array([" ".join(map(label, x)) for x in distinct.tolist()], object)
    return _split_states(values, np.where(known, codes.ravel(), -1), size)


def _merge_rounding_errors(parser: ParserState, values: np.ndarray, known: np.ndarray) -> None:
    """Make each coordinate constant that varies only by rounding, since scaling would amplify that.

    In float64 that is relative to the other coordinates too, for one that should be 0.
    """
    low = values.min(0, where=known[:, None], initial=np.inf).astype(float)
    high = values.max(0, where=known[:, None], initial=-np.inf).astype(float)
    size, spread = np.maximum(abs(low), abs(high)), high - low
    in_float64 = spread <= 16 * np.finfo(np.float64).eps * np.maximum(size, min(1, size.max()))
    in_float32 = (spread <= 4 * np.finfo(np.float32).eps * size) & (spread < 1)
    # What float32 leaves of a cancellation is a small multiple of its precision.
    residues = np.abs(np.stack([low, high])) * 2.0**26
    in_float32 |= ((residues <= 32) & (residues % 1 == 0)).all(0) & (size.max() > 0.1)
    for j in np.flatnonzero((spread > 0) & (in_float64 | in_float32)):
        if in_float64[j] or len(pd.unique(values[known, j])) <= 9:
            values[:, j] = low[j]
            note = f"Number {j} of the state varies only by rounding, and was read as {low[j]:.6g}."
            parser.notes += [note] * (note not in parser.notes)


def _split_states(
    values: np.ndarray, index: np.ndarray, size: int, cells: "Cells | None" = None
) -> States:
    """Split `index` into the `size` rows' states and, if it is longer, their next states."""
    return States(values, index[:size], index[size:] if len(index) > size else None, cells)


def _merge_ids(coded: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The ids of several columns, and their concatenated indices; -1 for an empty cell."""
    ids = np.array(sorted({text for _, labels in coded for text in labels} - {""}), object)
    return ids, np.concatenate([pd.Index(ids).get_indexer(x)[codes] for codes, x in coded])


@dataclasses.dataclass(frozen=True)
class _Part:
    """One state column, then its next-state column: numbers or indices into `texts`, or NaN."""

    name: str
    values: np.ndarray
    texts: np.ndarray | None = None

    def cell(self, row: int) -> Any:
        if np.isnan(x := float(self.values[row])):
            return None
        return self.texts[int(x)] if self.texts is not None else int(x) if x.is_integer() else x

    def column(self) -> np.ndarray | pd.Categorical:
        if self.texts is None:
            return self.values
        return pd.Categorical.from_codes(np.nan_to_num(self.values, nan=-1).astype(int), self.texts)

    def is_category(self) -> bool:
        distinct = pd.Series(self.values).dropna().unique()
        return self.texts is not None or (len(distinct) <= _FEW_VALUES and not (distinct % 1).any())

    def coded(self) -> list[np.ndarray]:
        """The numbers with the mean imputed, or an indicator for each text but the first."""
        if self.texts is not None:
            return [self.values == j for j in range(1, len(self.texts))]
        missing = np.isnan(self.values)
        mean = 0 if missing.all() else self.values[~missing].mean()
        return [np.where(missing, mean, self.values)]


@dataclasses.dataclass(frozen=True)
class Cells:
    """The original cells of states with text or missing cells. `rows` indexes `parts` by state."""

    parts: Sequence[_Part]
    rows: np.ndarray

    def __call__(self, state: int) -> tuple[Any, ...]:
        """One state's cells, with None for a missing one."""
        return tuple(part.cell(self.rows[state]) for part in self.parts)

    def frame(self) -> pd.DataFrame:
        """A row for each state."""
        return pd.DataFrame({part.name: part.column()[self.rows] for part in self.parts})


def _read_mixed_states(
    parser: ParserState, sides: list[list[str]], values: np.ndarray, tabular: bool | None
) -> States:
    """Read states of several columns with text or missing cells, which are NaN in `values`.

    `sides` has the state's columns, and then the next state's if there are any.
    """
    size = len(parser.source)
    parts = [_read_part(parser, names, x) for *names, x in zip(*sides, values.T, strict=True)]
    missing = np.stack([np.isnan(part.values) for part in parts], 1)
    known = ~missing.all(1) | (np.arange(len(missing)) < size)
    if names := [part.name for part, gap in zip(parts, missing.T, strict=True) if gap[:size].any()]:
        parser.notes.append(
            f"States have missing cells in {listed(names)}, the first at "
            f"{parser.locate_first(np.flatnonzero(missing.any(1)))}. That was read as part of the "
            "state."
        )
    text_parts = [part for part in parts if part.texts is not None]
    if tabular or (tabular is None and text_parts and all(part.is_category() for part in parts)):
        frame = pd.DataFrame(dict(enumerate(part.values for part in parts)))
        index = frame.groupby(list(frame), dropna=False).ngroup().to_numpy()
        rows = np.unique(index, return_index=True)[1]
        labels = [" ".join(_quote_cell(x.cell(row)) for x in parts) for row in rows.tolist()]
        values = np.array(labels, "object")
    else:
        for part in text_parts:
            if (count := int(np.nanmax(part.values)) + 1) > _MAX_CATEGORIES:
                raise ValueError(
                    f"Column {part.name!r} of {parser.source.name} has {count:,} different texts, "
                    f"and the limit beside numbers is {_MAX_CATEGORIES}: group them."
                )
        index = rows = np.arange(len(missing))
        coded = [x for part in parts for x in part.coded()]
        values = np.column_stack([*coded, missing[:, missing[known].any(0)]]).astype(float)
    return _split_states(values, np.where(known, index, -1), size, Cells(parts, rows))


def _read_part(parser: ParserState, names: Sequence[str], numbers: np.ndarray) -> _Part:
    source, finite = parser.source, np.isfinite(numbers)
    bad = np.isinf(numbers)
    if not finite.all() and any(source.columns[name].dtype.kind not in "biuf" for name in names):
        texts, codes = _merge_ids([source.ids(name) for name in names])
        bad = ~finite & np.array([*(x.lower() not in PLACEHOLDERS for x in texts), False])[codes]
        # A few words among many numbers are mistakes, and not categories.
        if bad.any() and len(pd.unique(codes[bad])) >= len(pd.unique(codes[finite])):
            parser.ambiguities += check_spellings("state", texts, parser.options)
            return _Part(names[0], np.where(codes < 0, np.nan, codes), texts)
    for name, rows in zip(names, np.split(bad, len(names)), strict=True):
        source.refuse(name, rows, "where a finite number is needed")
    return _Part(names[0], numbers)


def _quote_cell(cell: Any) -> str:
    """A cell as one word of its state's name."""
    text = "" if cell is None else str(cell)
    return (
        text if len(text.split()) == 1 and '"' not in text else '"' + text.replace('"', '""') + '"'
    )
