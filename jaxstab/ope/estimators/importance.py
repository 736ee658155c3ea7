"""Self-normalized per-decision importance sampling, and its doubly robust form.

With c_it the product of episode i's ratios up to step t, the value is the sum over t of
gamma^t sum_i c_it r_it / sum_i c_it. An episode that has ended keeps its last c and earns 0.
Products are held as logarithms, and each step's are scaled by the greatest.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse

from jaxstab.numerics.solution import Status
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.estimators.estimator import Reference
from jaxstab.ope.estimators.horizon import FiniteHorizon
from jaxstab.ope.estimators.tabular import TabularDesign
from jaxstab.ope.policies.policy import Policy

# A step whose gamma^t is below this is lost in rounding, so it is skipped.
_NEGLIGIBLE = 1e-15
NUM_FOLDS = 5


class Importance:
    """Maps episode weights to a value; NaN if at some step no episode has followed the policy.

    Attributes:
        share: Each episode's final product of ratios, normalized to sum to 1.
        returns: Each episode's discounted return.
        cut: How many episodes reach a time limit with rewards still to count.
    """

    def __init__(self, estimand: Estimand, policy: Policy, propensity: np.ndarray) -> None:
        log, every = estimand.log, np.arange(len(propensity))
        ratio, self.num_units = np.ones(len(every)), estimand.num_units
        if policy.table is not None:
            probability = policy.table[every if policy.per_row else log.state, log.action]
            ratio = np.asarray(probability) / propensity

        def counted(step: np.ndarray) -> np.ndarray:
            return (estimand.discount**step > _NEGLIGIBLE) & (step < (estimand.horizon or np.inf))

        rows = np.flatnonzero(counted(estimand.step))
        rows = rows[np.argsort(estimand.step[rows], kind="stable")]
        self.unit, self.step, ratio = estimand.unit[rows], estimand.step[rows], ratio[rows]
        terms = pd.DataFrame({"log": np.log(np.where(ratio > 0, ratio, 1)), "zero": ratio == 0})
        sums = terms.groupby(self.unit).cumsum()
        logs = np.where(sums["zero"] > 0, -np.inf, sums["log"])
        self.top = np.full(self.step.max() + 1, -np.finfo(float).max / 2)
        np.maximum.at(self.top, self.step, logs)
        self.scaled = np.exp(logs - self.top[self.step])
        self.rows, self.discounts = rows, estimand.return_weight[rows]
        self.last = self.step == np.bincount(self.unit)[self.unit] - 1
        self.earned = self.discounted(log.reward)
        self.running, self.ending = self._by_step(1), self._by_step(self.last)
        self.cut = int(np.sum(self.last & ~log.terminated[rows] & counted(self.step + 1)))
        self.final_logs = logs[self.last]
        final = np.exp(self.final_logs - max(self.final_logs.max(), self.top.min()))
        self.share = final / (final.sum() or 1)
        self.returns = np.bincount(self.unit, self.discounts * log.reward[rows])

    @property
    def unseen(self) -> float:
        """The share of the policy's episodes that the log is shown to lack.

        An episode's product of ratios has mean 1. Where overlap is poor, most of that mean is in
        episodes too rare to have been logged, and the products that were logged fall short of it.
        """
        products = np.exp(np.minimum(self.final_logs, 50))
        error = products.std() / len(products) ** 0.5
        return float(max(0, 1 - products.mean() - 2 * error))

    def discounted(self, rewards: np.ndarray) -> sparse.csr_array:
        """Turn a reward for each transition into the `earned` matrix that `__call__` takes."""
        return self._by_step(self.discounts * rewards[self.rows])

    def _by_step(self, per_row: np.ndarray | float) -> sparse.csr_array:
        """The matrix [steps, episodes] of `per_row` times the scaled product of ratios."""
        entries = self.scaled * per_row, (self.step, self.unit)
        matrix = sparse.csr_array(entries, shape=(len(self.top), self.num_units))
        matrix.eliminate_zeros()
        return matrix

    def __call__(self, weight: np.ndarray, earned: sparse.csr_array | None = None) -> float:
        earned = self.earned if earned is None else earned
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            ended = np.log(self.ending @ weight) + self.top
            before = np.r_[-np.inf, np.logaddexp.accumulate(ended)[:-1]]
            total = self.running @ weight + np.exp(before - self.top)
            return float(np.sum(earned @ weight / total))

    @property
    def effective_sample_size(self) -> float:
        """How many episodes of the policy itself would say as much."""
        return float(1 / (self.share @ self.share)) if self.share.any() else 0.0


class DoublyRobust:
    """The weighted doubly robust estimate (Thomas and Brunskill, 2016), with a cross-fitted Q.

    Summed by parts, it is the mean of V over the first states, plus importance sampling of the TD
    errors r + g V(s') - Q(s, a) in place of the rewards. So an episode that is cut short gets the
    fitted value of the state in which it was cut. Each episode is corrected by a fit that lacks its
    fold.

    Attributes:
        answered: Whether every fold's fit has an answer. If not, the value is NaN.
    """

    def __init__(self, estimand: Estimand, reference: Reference, importance: Importance) -> None:
        self.importance, design = importance, reference.design
        self.start_unit = estimand.unit[estimand.starts.row]
        fold, step = estimand.unit[design.kept] % NUM_FOLDS, estimand.step[design.kept]
        errors, self.first = np.zeros(len(estimand.unit)), np.full(len(self.start_unit), np.nan)
        last = step.max()
        for which in np.unique(self.start_unit % NUM_FOLDS):
            weight, rows = 1.0 * (fold != which), np.flatnonzero(fold == which)
            if not weight.any() or (fit := reference.fit(weight)).status is not Status.OK:
                break
            # Each stage is (rows, weights for Q, weights for the next V). They vary by step only
            # under a horizon.
            stages: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]] = [
                (rows, fit.theta, fit.theta)
            ]
            if isinstance(reference, FiniteHorizon):
                stages = (
                    (rows[step[rows] == t], now, ahead)
                    for t, now, ahead in reference.stages(weight)
                    if t <= last
                )
            for stage_rows, theta, ahead in stages:
                q, following = _values(reference, weight, stage_rows, theta, ahead)
                target = design.reward[stage_rows] + design.discount[stage_rows] * following
                errors[design.kept[stage_rows]] = target - q
            starts = self.start_unit % NUM_FOLDS == which
            self.first[starts] = design.start_values(fit.theta, weight)[starts]
        self.answered = bool(np.isfinite(self.first).all())
        self.errors = importance.discounted(errors)

    def __call__(self, weight: np.ndarray) -> float:
        first = np.average(self.first, weights=weight[self.start_unit])
        return float(first + self.importance(weight, self.errors))


def _values(
    reference: Reference, weight: np.ndarray, rows: np.ndarray, theta: np.ndarray, ahead: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Q at these transitions, and V at their next states.

    V must be the policy's mean of Q. So in a table a pair that the fit never saw gets its state's
    V, and so does every pair under the logged policy, whose true frequencies are not known.
    """
    design = reference.design
    if not isinstance(design, TabularDesign):
        q = design.predictions(theta, weight, rows)[0]
        return q, design.predictions(ahead, weight, rows)[1]
    counts, pair = design.counts(weight), design.pair[rows]
    policy = design.policy(counts)
    now, later = design.by_state(policy * theta), design.by_state(policy * ahead)
    seen = (counts[pair] > 0) & (design.target is not None)
    return np.where(seen, theta[pair], now[design.state[rows]]), later[design.next_state[rows]]
