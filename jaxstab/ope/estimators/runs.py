"""Fit a log with a rule or a user-defined solver: one run for each resample and each twin."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.transitions import Transitions
from jaxstab.engine.edits import Dataset, Edit
from jaxstab.engine.rule import takes_steps
from jaxstab.engine.run import Outcome, Run, submit
from jaxstab.engine.schedules import Schedule, order_shape
from jaxstab.models import LinearModel, require_linear
from jaxstab.numerics.keys import HostStream
from jaxstab.numerics.linear import dense
from jaxstab.numerics.protocols import check_part
from jaxstab.numerics.solution import Status, is_complete
from jaxstab.ope.estimators.estimator import (
    Design,
    Estimator,
    Fit,
    Influence,
    failed,
    largest_changes,
)
from jaxstab.ope.estimators.lstd import LinearLSTD, TabularLSTD

_BATCH_BYTES = 2**25
# A log is fitted some 230 times, each with its draws held in memory.
MAX_DRAWS = 20_000_000
# The most entries in the dense feature matrix that a solver gets.
MAX_FEATURE_NUMBERS = 50_000_000
# Absent rows are labeled as unit 1 and the others as unit 0, so one edit serves every twin.
_ABSENT = Edit.removal(np.int64(1))


class Inputs(NamedTuple):
    """What differs between the runs on one log."""

    dataset: Dataset
    order: np.ndarray
    edit: Edit | None


class Runner:
    """Runs an algorithm in float64 on transitions of a design, many runs to a call.

    `extra_rows` is the most rows that a dataset may have beyond the design's number.
    """

    def __init__(self, algorithm: Algorithm, seed: int, extra_rows: int = 0) -> None:
        self.algorithm, self.key, self.extra_rows = algorithm, jax.random.key(seed), extra_rows
        self.stepping = takes_steps(algorithm)

    def check_size(self, design: Design) -> None:
        """Raise if a solver's dense feature matrix would be too large."""
        if not self.stepping and len(design.reward) * design.size > MAX_FEATURE_NUMBERS:
            raise ValueError(
                f"{type(self.algorithm).__name__}.solve would get {len(design.reward):,} rows of "
                f"{design.size:,} features, and the limit is {MAX_FEATURE_NUMBERS:,} numbers: use "
                "LSTD, BRM or an Iterative rule."
            )

    def order(self, size: int) -> np.ndarray:
        """A rule's draws among this many rows. Any other algorithm reads each row once."""
        if not takes_steps(self.algorithm):
            return np.arange(size)
        return np.asarray(Schedule(key=self.key).order(self.algorithm, size))

    def inputs(
        self,
        design: Design,
        weight: np.ndarray,
        rows: np.ndarray,
        order: np.ndarray,
        absent: np.ndarray | None = None,
    ) -> Inputs:
        """The inputs of a run that reads `rows[order]`. `absent` is a mask over `rows`.

        `weight` determines the policy of a tabular design.
        """
        capacity = len(design.reward) + self.extra_rows
        if not self.stepping:
            stored, absent = order if absent is None else order[~absent[order]], None
            order = np.arange(len(stored))
        elif order.size < capacity:
            stored, order = order.ravel(), np.arange(order.size).reshape(order.shape)
        else:
            # Rows are repeated up to this size, so that datasets of any size share a program.
            stored = np.arange(capacity) % len(rows)
        phi, psi = design.factored(weight, rows[stored])
        parts: Any = phi, design.reward[rows[stored]], design.discount[rows[stored]], psi
        unit, edit = (None, None) if absent is None else (absent[stored] * 1, _ABSENT)
        return Inputs(Dataset(Transitions(*parts), unit), order.astype(np.int32), edit)

    def outcome(self, inputs: Inputs, copies: int = 1) -> Outcome:
        """Make one run, as a batch of `copies` so that it shares a compilation with `fits`."""
        batch = [inputs] * min(copies, self._get_max_batch_size(inputs))
        return jax.tree.map(lambda x: x[0], self._outcomes(batch))

    def fits(self, inputs: Iterable[Inputs], at_most: int, fill: bool = False) -> Iterator[Fit]:
        """Yield each run's fit, in batches of `at_most`, or as many as memory allows.

        A short last batch is padded, to compile only once. `fill` pads a short first one too.
        """
        inputs, size = iter(inputs), 0
        for first in inputs:
            most = min(at_most, self._get_max_batch_size(first))
            batch = [first, *itertools.islice(inputs, most - 1)]
            size = most if fill else max(size, len(batch))
            ends = self._outcomes(batch + batch[:1] * (size - len(batch))).solution
            yield from map(_fit, ends.status[: len(batch)], ends.weights)

    def _get_max_batch_size(self, inputs: Inputs) -> int:
        """How many such runs fit in one batch, counting a solver's dense features."""
        plain = 0 if self.stepping else 16 * math.prod(inputs.dataset.rows.features.shape)
        return max(1, _BATCH_BYTES // (sum(x.nbytes for x in jax.tree.leaves(inputs)) + plain))

    def _outcomes(self, inputs: list[Inputs]) -> Outcome:
        batch = jax.tree.map(lambda *x: np.stack(x), *inputs)
        with jax.enable_x64(True):
            return jax.device_get(_runs(self.algorithm, self.key, batch))


def _fit(code: Any, weights: Any) -> Fit:
    status = Status(int(code))
    # Accept a minimum-norm solution: a resample may well miss the only row that fixes a weight.
    # The verdict has its own test of the range.
    if is_complete(status) or (status is Status.SINGULAR and np.isfinite(weights).all()):
        return Fit(np.asarray(weights))
    return failed(len(weights), status)


class RuleEstimator(Estimator):
    """A run of an algorithm on the whole log, and one for each resample and each twin.

    Attributes:
        limit: LSTD on the same log, the point to which TD converges if it does.
        solution: The run on the whole log.
        backend: The back end that made that run.
    """

    def __init__(self, algorithm: Algorithm, limit: TabularLSTD | LinearLSTD, seed: int) -> None:
        self.design = limit.design if isinstance(limit, TabularLSTD) else limit.design.as_given()
        self.algorithm, self.limit = algorithm, limit
        self.condition_number, self.runner = limit.condition_number, Runner(algorithm, seed)
        self.runner.check_size(self.design)
        self.rows = np.arange(len(self.ones))
        self.random = HostStream.RULE_OR_ACTIONS.generator(seed)
        self.order = self.runner.order(len(self.rows))
        plain = self.runner.outcome(self._inputs(self.ones, self.order))
        self.solution, self.backend = plain.solution, plain.backend
        self.whole = _fit(self.solution.status, self.solution.weights)

    def fit(self, weight: np.ndarray) -> Fit:
        """A run that draws transitions in proportion to `weight`."""
        return next(self._fit_resamples(self.rows, [weight]))

    def _fit_resamples(self, unit: np.ndarray, weights: Iterable[np.ndarray]) -> Iterator[Fit]:
        """`fit` for each weighting, in as few calls as memory allows."""
        by_row = (weight[unit] for weight in weights)
        inputs = (self._inputs(weight, self._resample(weight)) for weight in by_row)
        # The caller holds each weighting until its fit is done.
        return self.runner.fits(inputs, at_most=max(1, _BATCH_BYTES // (2 * self.ones.nbytes)))

    def _resample(self, weight: np.ndarray) -> np.ndarray:
        if takes_steps(self.algorithm):
            return self.random.choice(len(weight), self.order.shape, p=weight / weight.sum())
        # Systematic resampling keeps each row's count within 1 of its expectation.
        rows = self.random.permutation(len(weight))
        points = (np.arange(len(rows)) + self.random.random()) / len(rows) * weight.sum()
        return rows[np.searchsorted(np.cumsum(weight[rows])[:-1], points, "right")]

    def influence(self) -> Influence:
        """The influence of the transitions that look most influential, by a twin run for each."""
        if len(self.rows) == 1:
            return Influence(self.ones * np.nan, self.ones < 0)
        if self.limit.whole.status is Status.OK:
            score = np.nan_to_num(self.limit.first_order(), nan=np.inf)
        else:
            q, following = self.design.predictions(self.whole.theta, self.ones)
            score = q - self.design.reward - self.design.discount * following
        draws = np.bincount(self.order.ravel(), minlength=len(self.rows))
        return self._refit_rows(largest_changes(np.nan_to_num(score * (draws + 0.01))))

    def _fit_twins(self, rows: np.ndarray) -> Iterator[Fit]:
        masks = (self.rows == i for i in rows)
        twins = (self._inputs(self.ones * ~absent, self.order, absent) for absent in masks)
        return self.runner.fits(twins, len(rows))

    def _inputs(
        self, weight: np.ndarray, order: np.ndarray, absent: np.ndarray | None = None
    ) -> Inputs:
        return self.runner.inputs(self.design, weight, self.rows, order, absent)


def check_algorithm(algorithm: Algorithm) -> None:
    """Raise unless `RuleEstimator` can fit a log with this algorithm."""
    check_part("algorithm", algorithm)
    require_linear(algorithm, "The evaluation of a log")
    if algorithm.double_sampling:
        raise ValueError(
            f"{type(algorithm).__name__} needs two independent outcomes of each state, which a log "
            "does not hold. BRM() itself pairs the rows that share a state and an action."
        )
    if takes_steps(algorithm) and (draws := math.prod(order_shape(algorithm))) > MAX_DRAWS:
        raise ValueError(
            f"On a log num_updates times batch_size must be at most {MAX_DRAWS:,}, got {draws:,}, "
            "since every resample is a run: LSTD gives the point to which TD converges."
        )


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, 0))
def _runs(algorithm: Algorithm, key: jax.Array, inputs: Inputs) -> Outcome:
    (dataset, order, edit), model = inputs, LinearModel()
    if not takes_steps(algorithm):
        plain = {side: dense(getattr(dataset.rows, side)) for side in ("features", "next_features")}
        dataset = Dataset(dataclasses.replace(dataset.rows, **plain))
    start, schedule = model.initialize(key, dataset.rows), Schedule(key=key, given=order)
    return submit(Run(algorithm, model, dataset, start, schedule, key, edit))
