"""The units of a certificate: the rows, or whole episodes, that a twin removes or replaces."""

import dataclasses
import functools

import numpy as np


@dataclasses.dataclass(frozen=True)
class Units:
    """Which unit each row belongs to, and which rows are in the fit.

    Attributes:
        label: The unit of every row, fitted or not, numbered from 0.
        fitted: The indices of the fitted rows, ascending.
    """

    label: np.ndarray
    fitted: np.ndarray

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of rows in each unit."""
        return np.bincount(self.label)

    @functools.cached_property
    def members(self) -> np.ndarray:
        """The units that are fitted."""
        return np.unique(self._fitted_labels)

    @property
    def interleaved(self) -> bool:
        """Whether the rows of some fitted unit have another's between them."""
        return bool(np.count_nonzero(np.diff(self._fitted_labels)) >= len(self.members))

    def get_rows(self, units: np.ndarray) -> np.ndarray:
        """The indices of these units' rows, unit after unit."""
        grouped, ends = self._grouped
        lengths = self.lengths[units]
        offsets = np.repeat(ends[units] - lengths.cumsum(), lengths)
        return grouped[np.arange(lengths.sum()) + offsets]

    def changed(
        self, removed: int, added: int | None = None, slot: int | None = None
    ) -> np.ndarray:
        """A twin's rows: the fitted ones, with `added`, or else `slot` times -1, for `removed`."""
        new = np.full(slot or 0, -1) if added is None else self.get_rows(np.array([added]))
        return splice_rows(self.fitted, self._fitted_labels == removed, new)

    @functools.cached_property
    def _fitted_labels(self) -> np.ndarray:
        return self.label[self.fitted]

    @functools.cached_property
    def _grouped(self) -> tuple[np.ndarray, np.ndarray]:
        return np.argsort(self.label, kind="stable"), self.lengths.cumsum()


def splice_rows(rows: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """`rows`, with `new` in place of those that `old` marks.

    If there are as many new rows as old ones, they take their places one for one. Otherwise they go
    in together, where the first old one stood.

    >>> splice_rows(np.arange(4), np.array([0, 1, 0, 1], bool), np.array([7, 8, 9])).tolist()
    [0, 7, 8, 9, 2]
    """
    if len(new) != np.count_nonzero(old):
        return np.insert(rows[~old], old.argmax(), new)
    result = rows.copy()
    result[old] = new
    return result


def get_other_modes(lengths: np.ndarray) -> np.ndarray:
    """For each unit, the commonest length among the other units; on a tie, the shortest.

    >>> get_other_modes(np.array([2, 2, 5, 5, 9])).tolist()
    [5, 5, 2, 2, 2]
    """
    counts = np.bincount(lengths)
    commonest = counts.argmax()
    counts[commonest] -= 1
    return np.where(lengths == commonest, counts.argmax(), commonest)
