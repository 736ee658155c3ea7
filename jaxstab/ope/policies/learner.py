"""Policy iteration on a log, which departs from the logged policy only on clear evidence.

A region is one state, or for numeric states all those nearest to one center. As in SPIBB (Laroche,
Trichelair and Tachet des Combes, 2019), an action with too few rows in a region keeps its logged
share there. Among the others, one gives its share to the best if that is ahead by a standard error.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.features import Features
from jaxstab.numerics.solution import Status
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.estimators import design as designs
from jaxstab.ope.estimators import fitting
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.estimator import Design, Estimator, q_and_targets
from jaxstab.ope.estimators.horizon import FiniteHorizon
from jaxstab.ope.estimators.tabular import ratio
from jaxstab.ope.policies.policy import Policy

MAX_ITERATIONS = 10
# A pair's TD-error variance is shrunk toward the whole log's, which counts as this many rows.
_POOLED_ROWS = 2


class Learned(NamedTuple):
    """The last policy, as probabilities [regions, actions].

    Attributes:
        changed: The regions in which it differs from the logged one.
        iterations: How many policies were fitted successfully.
        status: How the last fit ended. After a failure the policy is the last whose fit succeeded.
    """

    table: sparse.csr_array
    changed: np.ndarray
    iterations: int
    status: Status


def frequencies(region: np.ndarray, action: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """The share of each action among a region's rows."""
    return sparse.csr_array((1 / np.bincount(region)[region], (region, action)), shape=shape)


def learn(
    estimand: Estimand,
    kept: np.ndarray,
    region: np.ndarray,
    logged: sparse.csr_array,
    algorithm: Algorithm,
    features: Features | None,
    min_rows: int,
    minimize: bool,
    tick: Callable[[int], Any],
) -> Learned:
    """Run policy iteration from `logged` [regions, actions]. `region` is each state's region."""
    log, pairs = estimand.log, logged.tocoo()
    width = len(log.actions)
    keys = pairs.row.astype(np.int64) * width + pairs.col
    pair = np.searchsorted(keys, (region[log.state].astype(np.int64) * width + log.action)[kept])
    counts, pair_region = np.bincount(pair, minlength=len(keys)), pairs.row

    def as_table(probabilities: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((probabilities, (pair_region, pairs.col)), shape=logged.shape)

    def as_policy(probabilities: np.ndarray) -> Policy:
        table = as_table(probabilities)
        return Policy("learned", table if log.states.ndim == 1 else table.toarray()[region])

    tried, probabilities = [], pairs.data
    initial_policy = as_policy(probabilities)
    estimator = fitting.fit(estimand, kept, initial_policy, algorithm, features, 0).estimator
    design = estimator.design
    maps = _maps(design, pair, pair_region, pairs.col, logged.shape[0])
    while estimator.whole.status is Status.OK:
        tried.append(probabilities)
        tick(1)
        q = _action_values(estimator, maps, pair_region) * (-1 if minimize else 1)
        error = _standard_errors(estimator, pair, counts)
        probabilities = _improved(pairs.data, pair_region, q, error, counts >= min_rows)
        if len(tried) == MAX_ITERATIONS or any(np.array_equal(probabilities, x) for x in tried):
            break
        if isinstance(design, BlockDesign):
            design = design.with_policy(
                *designs.row_policies(estimand, kept, as_policy(probabilities))
            )
        else:
            design = designs.tabular(estimand, kept, as_policy(probabilities))
        estimator = fitting.closed_form(design, algorithm, estimand)
    last = tried[-1] if tried else pairs.data
    changed = np.bincount(pair_region, last != pairs.data, logged.shape[0]) > 0
    return Learned(as_table(last), changed, len(tried), estimator.whole.status)


class _Maps(NamedTuple):
    """Linear maps from a fit's weights to each pair's Q, and to Q summed over a region's rows."""

    q: sparse.csr_array
    totals: sparse.csr_array


def _maps(
    design: Design, pair: np.ndarray, pair_region: np.ndarray, action: np.ndarray, regions: int
) -> _Maps:
    """`pair` has an entry for each transition, and `pair_region` and `action` for each pair."""
    ones, every = np.ones(len(pair)), np.arange(len(pair_region))
    by_region = sparse.csr_array(
        (np.ones(len(pair_region)), (pair_region, every)), shape=(regions, len(pair_region))
    )
    if not isinstance(design, BlockDesign):
        sums = sparse.csr_array((ones, (pair, design.pair)), shape=(len(pair_region), design.size))
        return _Maps(sums.sign(), by_region @ sums)
    shape = len(pair_region), len(design.states)
    sums = sparse.csr_array((ones, (pair, design.state)), shape=shape) @ design.features

    def in_blocks(rows: np.ndarray) -> sparse.csr_array:
        """Each pair's features, in the block of its action."""
        columns = action[:, None] * design.width + np.arange(design.width)
        entries = rows.ravel(), (every.repeat(design.width), columns.ravel())
        return sparse.csr_array(entries, shape=(len(pair_region), design.size))

    # Every action is valued at all of a region's states, and not only where it was taken.
    means = ratio(by_region @ sums, np.bincount(pair_region[pair], minlength=regions)[:, None])
    return _Maps(in_blocks(means[pair_region]), by_region @ in_blocks(sums))


def _action_values(estimator: Estimator, maps: _Maps, pair_region: np.ndarray) -> np.ndarray:
    """Return each pair's Q. Under a horizon, average it over the steps.

    One policy serves every step, so each step is weighted as in the policy gradient: by the
    discounted visits to the pair's region at that step.
    """
    if not isinstance(estimator, FiniteHorizon):
        return maps.q @ estimator.whole.theta
    # In a region that the policy never reaches, all steps count alike.
    visits = [np.maximum(maps.totals @ x, 1e-30).astype("f") for x in estimator.occupancies()]
    stages = estimator.stages(estimator.ones)
    total = sum(visits[step][pair_region] * (maps.q @ theta) for step, theta, _ in stages)
    return total / np.sum(visits, 0, float)[pair_region]


def _standard_errors(estimator: Estimator, pair: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Estimate the standard error of each pair's Q, as that of the mean of its TD targets."""
    q, target = q_and_targets(estimator.design, estimator.whole)
    squares = np.bincount(pair, (q - target) ** 2, len(counts))
    pooled = squares.sum() / max(np.sum(counts[counts > 0] - 1), 1)
    variance = (squares + _POOLED_ROWS * pooled) / (counts - 1 + _POOLED_ROWS)
    return np.sqrt(ratio(variance, counts))


def _improved(
    logged: np.ndarray, pair_region: np.ndarray, q: np.ndarray, error: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """Return each pair's new probability. Only the `known` pairs, with enough rows, can change.

    A region's best action is the one with the highest Q less its standard error.
    """
    order = np.lexsort((np.where(known, q - error, -np.inf), pair_region))
    best = order[np.searchsorted(pair_region, pair_region, "right") - 1]
    rounding = 1e-9 * np.abs(q).max()
    beaten = known & (q[best] - q > np.hypot(error[best], error) + rounding)
    return logged * ~beaten + np.bincount(best, logged * beaten, len(logged))
