"""What `evaluate` asks of an algorithm."""

import abc
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxstab.numerics.solution import Status
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.tabular import TabularDesign

Design = TabularDesign | BlockDesign

# Where removing a row scales a pivot by less than this, the log without it has no answer.
VANISHED = 1e-9
NUM_CANDIDATES = 32


class Fit(NamedTuple):
    """The weights of the features, NaN unless the status is OK.

    Under a horizon, `theta` is for the first step, and `later` for the second and the last.
    """

    theta: np.ndarray
    status: Status = Status.OK
    later: tuple[np.ndarray, np.ndarray] | None = None


class Influence(NamedTuple):
    """The change in the value without each transition.

    Attributes:
        change: NaN where it was not computed, or where the log without the row has no answer.
        computed: A mask of the transitions whose change was computed.
        excess: By how much the sum of the squared changes overstates the value's variance.
    """

    change: np.ndarray
    computed: np.ndarray
    excess: float = 0.0


class Estimator(abc.ABC):
    """An algorithm bound to a log.

    Attributes:
        whole: The fit to the whole log.
        condition_number: That of the linear system which defines `whole`.
        refits: Whether the bootstrap should fit each resample, rather than add up influences.
    """

    design: Design
    whole: Fit
    condition_number: float
    refits = True

    @functools.cached_property
    def ones(self) -> np.ndarray:
        """The weights of the whole log."""
        return np.ones(len(self.design.reward))

    @functools.cached_property
    def value(self) -> float:
        """The value on the whole log."""
        return self.compute_value(self.whole, self.ones)

    def compute_value(self, fit: Fit, weight: np.ndarray) -> float:
        """The mean value of the starts."""
        values = self.design.start_values(fit.theta, weight)
        return float(np.average(values, weights=self.design.start_weight))

    @abc.abstractmethod
    def fit(self, weight: np.ndarray) -> Fit:
        """Fit the log with these weights on its transitions."""

    @abc.abstractmethod
    def influence(self) -> Influence:
        """The change in the value without each transition."""

    def resample_starts(
        self, unit: np.ndarray, weights: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """The starts' values under each weighting of the episodes. `unit` is each row's episode."""
        weights, ahead = itertools.tee(weights)
        for fit, weight in zip(self._fit_resamples(unit, ahead), weights, strict=True):
            yield self.design.start_values(fit.theta, weight[unit])

    def _fit_resamples(self, unit: np.ndarray, weights: Iterable[np.ndarray]) -> Iterator[Fit]:
        return (self.fit(weight[unit]) for weight in weights)

    def _refit_rows(self, rows: np.ndarray) -> Influence:
        """The influence of these transitions, from a fit without each."""
        change, every = self.ones * np.nan, np.arange(len(self.ones))
        for i, fit in zip(rows, self._fit_twins(rows), strict=True):
            change[i] = self.compute_value(fit, self.ones * (every != i)) - self.value
        return Influence(change, np.isin(every, rows))

    def _fit_twins(self, rows: np.ndarray) -> Iterator[Fit]:
        every = np.arange(len(self.ones))
        return (self.fit(self.ones * (every != i)) for i in rows)


class Reference(Estimator):
    """LSTD or its finite-horizon form, which judges the log's coverage for any estimator."""

    @abc.abstractmethod
    def reward_slopes(self) -> np.ndarray:
        """The derivative of the value with respect to each transition's reward."""

    @property
    @abc.abstractmethod
    def feedback(self) -> np.ndarray:
        """The derivative of each transition's Q by its reward, counting later revisits.

        This is phi^T A^-1 phi. With k more rows of the same features and the target y, the value
        moves by exactly k (y - Q) slope / (1 + k feedback), where slope is from `reward_slopes`.
        """


def failed(size: int, status: Status) -> Fit:
    """A fit with no answer."""
    return Fit(np.full(size, np.nan), status)


def q_and_targets(
    design: Design, fit: Fit, weight: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each transition's Q, and its reward plus the discounted value of its next state."""
    weight = np.ones(len(design.reward)) if weight is None else weight
    q, following = design.predictions(fit.theta, weight)
    if fit.later is not None:
        following = design.predictions(fit.later[0], weight)[1]
        q = np.where(design.ended_by_clock, design.predictions(fit.later[1], weight)[0], q)
    return q, design.reward + design.discount * following


def largest_changes(change: np.ndarray, count: int = NUM_CANDIDATES) -> np.ndarray:
    """The transitions with the largest changes, largest first; NaN is left out."""
    order = np.argsort(-np.abs(change), kind="stable")[:count]
    return order[np.isfinite(change[order])]
