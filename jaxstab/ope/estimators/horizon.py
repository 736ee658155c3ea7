"""The value of a fixed number of steps, by backward induction.

One regression serves every step: G theta_k = b + C theta_(k-1), where G, b and C are the sums of
phi phi^T, phi r and g phi psi^T. Its fixed point is LSTD.

Rows that a time limit ended say nothing of what would have followed, so those sums leave them out.
If the horizon equals the time limit, they give the last step's rewards, which often differ.
"""

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from jaxstab.certificates.dense import invert_scaled
from jaxstab.numerics.solution import Status
from jaxstab.ope.estimators.blocks import BlockDesign, pseudo_inverse
from jaxstab.ope.estimators.estimator import (
    Design,
    Fit,
    Influence,
    Reference,
    failed,
    largest_changes,
    q_and_targets,
)
from jaxstab.ope.estimators.lstd import LinearLSTD, TabularLSTD
from jaxstab.ope.estimators.resampled import weighted_sums
from jaxstab.ope.estimators.tabular import TabularDesign, ratio

type _Matrix = np.ndarray | sparse.dia_array | LinearOperator


class _Backup(NamedTuple):
    """The regression for `weight`: G^-1 (`inverse`), C (`carry`), b, and the last step's G^-1."""

    weight: np.ndarray
    inverse: _Matrix
    carry: _Matrix
    vector: np.ndarray
    last_inverse: _Matrix
    status: Status = Status.OK
    condition_number: float = 1.0


class FiniteHorizon(Reference):
    """Fitted values for `horizon` steps. With `at_time_limit`, the longest episode has as many.

    Attributes:
        inner: A mask of the rows in the regression. A pair seen only at the time limit stays in.
        last: A mask of the rows that give the last step's rewards.
    """

    def __init__(self, design: Design, ridge: float, horizon: int, at_time_limit: bool) -> None:
        self.design, self.ridge, self.horizon = design, ridge, horizon
        self.inner = ~design.ended_by_clock
        self.last = design.ended_by_clock & at_time_limit
        if isinstance(design, TabularDesign):
            self.inner |= design.counts(1.0 * self.inner)[design.pair] == 0
        else:
            self.null_penalty = 0.0 if ridge else design.null_penalty(design.gram(1.0 * self.inner))
        self.backup = self._backup(self.ones)
        self.whole = self._fit(self.backup)
        self.condition_number = self.backup.condition_number

    def fit(self, weight: np.ndarray) -> Fit:
        return self._fit(self._backup(weight))

    def _fit_resamples(self, unit: np.ndarray, weights: Iterable[np.ndarray]) -> Iterator[Fit]:
        blocks = self.design
        if not isinstance(blocks, BlockDesign):
            yield from super()._fit_resamples(unit, weights)
            return

        def right(rows: np.ndarray, block: slice) -> np.ndarray:
            parts = blocks.differences(rows, block), blocks.state_features(rows)
            return np.column_stack([*parts, blocks.reward[rows]]) * self.inner[rows, None]

        for weight, sums in weighted_sums(blocks, right, unit, weights):
            matrix, grams, vector = np.split(sums, [blocks.size, -1], axis=1)
            gram = block_diag(*np.split(grams, blocks.num_actions))
            yield self._fit(self._dense_backup(weight[unit], gram, matrix, vector[:, 0]))

    def stages(self, weight: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield (step, its weights, the next step's weights), from the last step back to 0."""
        return self._stages(self._backup(weight))

    def _fit(self, backup: _Backup) -> Fit:
        if backup.status is not Status.OK:
            return failed(self.design.size, backup.status)
        with np.errstate(over="ignore", invalid="ignore"):
            stages = self._stages(backup)
            last = next(stages)
            _, theta, second = collections.deque(itertools.chain([last], stages), 1).pop()
        if not np.isfinite(theta).all():
            return failed(self.design.size, Status.DIVERGED)
        return Fit(theta, later=(second, last[1]))

    def _stages(self, backup: _Backup) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        theta = backup.inverse @ backup.vector
        if self.last.any():
            error = self.design.reward - self._q(theta)
            theta += backup.last_inverse @ self.design.sums(backup.weight * self.last * error)
        yield self.horizon - 1, theta, 0 * theta
        for step in reversed(range(self.horizon - 1)):
            ahead, theta = theta, backup.inverse @ (backup.vector + backup.carry @ theta)
            yield step, theta, ahead

    def influence(self) -> Influence:
        """The influence of the transitions that look most influential, by refitting."""
        q, target = q_and_targets(self.design, self.whole)
        score = self.reward_slopes() * (q - target) / np.maximum(1 - self.design.leverage(), 0.5)
        return self._refit_rows(largest_changes(score))

    def reward_slopes(self) -> np.ndarray:
        earlier, final = self._duals()
        on_last = self.last * self._q(self.backup.last_inverse @ final)
        on_rest = self.backup.inverse @ (final - self.design.sums(on_last))
        return on_last + self.inner * self._q(earlier + on_rest)

    @functools.cached_property
    def feedback(self) -> np.ndarray:
        """LSTD's `feedback`, at the discount whose effective horizon matches this one."""
        design, gamma = self.design, self.design.discount.max()
        if gamma == 0:
            return design.leverage()
        steps = np.sum(gamma ** np.arange(self.horizon))
        discount = design.discount / gamma * (1 - 1 / steps)
        if isinstance(design, BlockDesign):
            return LinearLSTD(design.with_discount(discount), self.ridge).feedback
        design = copy.copy(design)
        design.discount = discount
        return TabularLSTD(design, self.ridge).feedback

    def visits(self, table: TabularDesign) -> np.ndarray:
        """The expected discounted visits to each state, from the starts."""
        taken = self.inner * self._q(self._duals()[0])
        return table.start_distribution() + table.arrivals().T @ taken

    def occupancies(self) -> Iterator[np.ndarray]:
        """From step 0 on, G^-1 times the discounted features that the policy meets at that step.

        Its product with a transition's features is that transition's share of the step's visits.
        """
        return (self.backup.inverse @ features for features in self._features_by_step())

    def _features_by_step(self) -> Iterator[np.ndarray]:
        features = self.design.start_features()
        for _ in range(self.horizon):
            yield features
            features = self.backup.carry.T @ (self.backup.inverse @ features)

    def _duals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return G^-1 (f_0 + ... + f_(H-2)) and f_(H-1), for step t's discounted features f_t."""
        steps = self._features_by_step()
        earlier = sum(itertools.islice(steps, self.horizon - 1), np.zeros(self.design.size))
        return self.backup.inverse @ earlier, next(steps)

    def _q(self, theta: np.ndarray) -> np.ndarray:
        return self.design.predictions(theta, self.ones)[0]

    def _backup(self, weight: np.ndarray) -> _Backup:
        design, inner, last = self.design, weight * self.inner, weight * self.last
        if isinstance(design, BlockDesign):
            return self._dense_backup(weight, design.gram(inner), *design.system(inner))
        shrink = self.ridge * inner.sum()
        entries = inner * design.discount, (design.pair, design.next_state)
        moves = sparse.csr_array(entries, shape=(design.size, design.num_states))
        policy, ones = design.policy_matrix(design.counts(weight)), np.ones(design.size)
        return _Backup(
            weight,
            sparse.diags_array(ratio(ones, design.counts(inner) + shrink)),
            aslinearoperator(moves) @ aslinearoperator(policy),
            design.counts(inner * design.reward),
            sparse.diags_array(ratio(ones, design.counts(last))),
        )

    def _dense_backup(
        self, weight: np.ndarray, gram: np.ndarray, matrix: np.ndarray, vector: np.ndarray
    ) -> _Backup:
        """Build the regression from the weighted sums G, G - C and b over the `inner` rows."""
        design, shrink = self.design, self.ridge * (weight @ self.inner)
        assert isinstance(design, BlockDesign)
        penalized = gram + self.null_penalty + shrink * np.eye(design.size)
        inverse, status, condition = invert_scaled(penalized, penalized.diagonal(), minimize=True)
        last = pseudo_inverse(design.gram(weight * self.last)) if self.last.any() else 0 * gram
        return _Backup(weight, inverse, gram - matrix, vector, last, status, condition)
