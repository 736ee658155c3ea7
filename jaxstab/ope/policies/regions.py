"""A policy for numeric states that is constant on the region around each of some centers."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike
from scipy.cluster.vq import kmeans2, vq

from jaxstab.log_io import side_files
from jaxstab.log_io.source import Source
from jaxstab.numerics import checks
from jaxstab.ope.policies.coordinates import coordinates

_PREFIX = re.compile("^center[_ ]", re.IGNORECASE)
_MAX_CLUSTERED = 20_000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Regions:
    """A policy that, called on a state, gives the action probabilities of the nearest center.

    Distances are Euclidean, with each coordinate in units of its standard deviation among the
    centers, and a missing number at their mean. So `table` defines the policy completely.

    Attributes:
        names: The state's coordinates.
        centers: [regions, coordinates].
        actions: The actions' labels.
        probabilities: [regions, actions].
        columns: For states with text or missing cells, the columns that make up a state.
    """

    names: Sequence[str]
    centers: np.ndarray
    actions: np.ndarray
    probabilities: np.ndarray
    columns: Sequence[str] = ()

    def __call__(self, state: ArrayLike | Sequence[Any]) -> np.ndarray:
        """Return the action probabilities at one state, or at an array [n, columns] of them."""
        if self.columns:
            return self._of_cells(np.asarray(state, object))
        states = np.asarray(checks.real("state", state), float)
        if (states.shape[-1] if states.ndim else 1) != len(self.names) or states.ndim > 2:
            raise ValueError(
                f"A state must have the {len(self.names)} numbers {', '.join(self.names)}, got "
                f"shape {states.shape}."
            )
        checks.finite("state", states)
        probabilities = self.probabilities[nearest(self.centers, np.atleast_2d(states))]
        return probabilities if states.ndim == 2 else probabilities[0]

    def _of_cells(self, cells: np.ndarray) -> np.ndarray:
        if cells.shape[-1:] != (len(self.columns),) or cells.ndim > 2:
            raise ValueError(
                f"A state must have the cells {', '.join(self.columns)}, got shape {cells.shape}."
            )
        frame = pd.DataFrame(np.atleast_2d(cells), columns=self.columns)
        for name in set(self.columns) & set(self.names):
            with contextlib.suppress(ValueError):  # Text is left for `coordinates` to refuse.
                frame[name] = pd.to_numeric(frame[name]).astype(float)
        probabilities = self.probabilities[nearest(self.centers, coordinates(frame, self.names))]
        return probabilities if cells.ndim == 2 else probabilities[0]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each center and each action that is taken there."""
        region, action = np.nonzero(self.probabilities)
        centers = pd.DataFrame(
            self.centers[region], columns=[f"center_{name}" for name in self.names]
        )
        return centers.assign(
            action=self.actions[action], probability=self.probabilities[region, action]
        )

    def __repr__(self) -> str:
        return f"A policy with {len(self.centers):,} regions of ({', '.join(self.names)})"


def nearest(centers: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The region of each state."""
    middle, scale = centers.mean(0), _spread(centers)
    scaled = (states - middle) / scale
    return vq(np.where(np.isnan(scaled), 0, scaled), (centers - middle) / scale)[0]


def clustered(states: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """At most `count` centers, by k-means, each of them the nearest to some state."""
    filled = np.where(np.isnan(states), np.nanmean(states, 0), states)
    some = filled[random.permutation(len(states))[:_MAX_CLUSTERED]]
    middle, scale = some.mean(0), _spread(some)
    some = (some - middle) / scale
    distinct = np.sort(np.unique(some, axis=0, return_index=True)[1])
    with warnings.catch_warnings(action="ignore"):  # It warns of empty clusters, dropped below.
        centers = kmeans2(some, some[distinct[:count]], minit="matrix")[0] * scale + middle
    # Scaling there and back leaves an indicator's 0 or 1 off by rounding.
    centers = np.where(np.isin(filled, (0, 1)).all(0), np.abs(centers.round(12)), centers)
    centers = np.unique(np.where(np.ptp(filled, axis=0) > 0, centers, filled[0]), axis=0)
    while len(used := np.unique(nearest(centers, states))) < len(centers):
        centers = centers[used]
    return centers


def is_table(source: Source) -> bool:
    """Whether `source` has the center columns of a saved `Regions.table`."""
    return any(_PREFIX.match(name) for name in source.columns)


def from_table(source: Source, known_actions: np.ndarray) -> Regions:
    """The inverse of `Regions.table`. Probabilities are not yet checked to sum to 1."""
    columns = [name for name in source.columns if _PREFIX.match(name)]
    action, chance = side_files.columns_of(source, "action", "probability")
    points = np.column_stack([side_files.numbers(source, name) for name in columns])
    centers, region = np.unique(points, axis=0, return_inverse=True)
    codes, actions = pd.factorize(side_files.ids(source, action, known_actions))
    probabilities = np.zeros((len(centers), len(actions)))
    np.add.at(probabilities, (region.ravel(), codes), side_files.probabilities(source, chance))
    return Regions([_PREFIX.sub("", name) for name in columns], centers, actions, probabilities)


def _spread(points: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(points, axis=0) > 0, points.std(0), 1)
