"""95% intervals: a Bayesian bootstrap, widened for outcomes that the log happens to lack."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxstab.numerics import checks
from jaxstab.numerics.keys import HostStream
from jaxstab.numerics.progress import no_progress
from jaxstab.numerics.solution import Status
from jaxstab.ope.estimators.estimator import Reference, q_and_targets
from jaxstab.ope.estimators.importance import Importance

# The rule of three: an outcome that n rows have not shown may still have a probability of 3/n.
_UNSEEN = 3
_Z = 1.96

# Maps weightings of the episodes to a value for each. It may read ahead, to fit several at once.
Valuer = Callable[[Iterable[np.ndarray]], Iterable[float]]


class Allowance(NamedTuple):
    """How far the value could be off, down and up, for reasons that no resample shows.

    The interval is not stretched past `least` or `most`, the extreme outcomes that were seen.
    """

    down: float = 0.0
    up: float = 0.0
    least: float = -np.inf
    most: float = np.inf


class Bootstrap(NamedTuple):
    """How to resample. Each resample calls `tick(1)`."""

    num_resamples: int
    seed: int
    tick: Callable[[int], Any] = no_progress

    @staticmethod
    def checked(num_resamples: int, seed: int) -> "Bootstrap":
        """Make a `Bootstrap` from the user's arguments."""
        count = checks.integer("num_resamples", num_resamples, 40, 1_000_000)
        return Bootstrap(count, checks.integer("seed", seed, 0))

    def resample(self, estimator: Valuer, units: int) -> np.ndarray:
        """The value on each resample; NaN where it fails.

        This is Rubin's Bayesian bootstrap: each episode gets an exponential weight. Drawing
        episodes with replacement would drop a third of them, and with those some pairs and whole
        states, so its resamples would be biased by a loss of coverage that the log does not have.

        The weights depend on `units` and `seed` alone, so any two results on one log are paired.
        """
        random, values = HostStream.RESAMPLES.generator(self.seed), np.empty(self.num_resamples)
        for k, value in enumerate(estimator(random.exponential(size=units) for _ in values)):
            values[k] = value
            self.tick(1)
        return values


def interval(value: float, resamples: np.ndarray, allowance: Allowance) -> tuple[float, float]:
    """The central 95% of the resamples, with the allowance added to each side in quadrature.

    It contains `value`, and is NaN if more than one resample in forty failed.
    """
    good = resamples[np.isfinite(resamples)]
    if len(good) < max(1, 0.975 * len(resamples)):
        return np.nan, np.nan
    low, high = np.quantile(good, [0.025, 0.975], method="weibull")
    low, high = min(low, value), max(high, value)
    return (
        float(max(value - np.hypot(value - low, allowance.down), min(low, allowance.least))),
        float(min(value + np.hypot(high - value, allowance.up), max(high, allowance.most))),
    )


def clip(
    interval: tuple[float, float], value: float, feasible: tuple[float, float]
) -> tuple[float, float]:
    """The part of the interval that is `feasible`. It always contains `value`."""
    low, high = np.clip(interval, min(feasible[0], value), max(feasible[1], value)).tolist()
    return low, high


def consistent(
    difference: tuple[float, float], first: tuple[float, float], second: tuple[float, float]
) -> tuple[float, float]:
    """Clip the interval of the second value less the first to agree with the values' intervals.

    The standard error of a difference lies between the difference and the sum of the two standard
    errors, however they are correlated. The same is asked here of each side of the interval.

    >>> consistent((-78, 317), (5.5, 7.5), (25, 324))
    (17.5, 317.0)
    """
    if np.isnan([*first, *second]).any():
        return difference
    shifts = second[0] - first[0], second[1] - first[1]
    return (
        float(np.clip(difference[0], second[0] - first[1], min(shifts))),
        float(np.clip(difference[1], max(shifts), second[1] - first[0])),
    )


def for_fit(reference: Reference, logged: bool) -> Allowance:
    """Return the allowance for a fitted value, which has two terms.

    One is the value's move if the pair that matters most had three more rows, with the log's best
    or worst TD target. The other is for all pairs with few rows: resampling n rows shows only
    (n - 1)/(n + 1) of their mean's variance, so the rest is taken from the whole log's noise. It
    is 0 for the `logged` policy, whose action frequencies are resampled too.
    """
    if reference.whole.status is not Status.OK:
        return Allowance()
    return _allowance(*_compute_terms(reference, logged))


def for_difference(first: Reference, second: Reference, size: int) -> Allowance:
    """`for_fit` for the second value less the first, on a log of `size` transitions.

    The terms are subtracted row by row, so they cancel where the policies agree. For that to work,
    the logged policy too gets the term for pairs with few rows.
    """
    moves, hidden = np.zeros((2, size)), np.zeros(size)
    for sign, reference in ((-1, first), (1, second)):
        if reference.whole.status is not Status.OK:
            return Allowance()
        row_moves, row_hidden, *_ = _compute_terms(reference, False)
        moves[:, reference.design.kept] += sign * row_moves
        hidden[reference.design.kept] += sign * row_hidden
    return _allowance(moves, hidden)


def _allowance(moves: np.ndarray, hidden: np.ndarray, *limits: float) -> Allowance:
    few_rows = _Z * np.linalg.norm(hidden)
    return Allowance(np.hypot(moves.min(), few_rows), np.hypot(moves.max(), few_rows), *limits)


def _compute_terms(reference: Reference, logged: bool) -> tuple[Any, Any, float, float]:
    """Return each transition's terms in the allowance, and the least and greatest TD target.

    `moves` [2, transitions] is the value's move with three more such rows, with either of those
    targets. `hidden` is the transition's part of the standard error that resampling misses.
    """
    q, target = q_and_targets(reference.design, reference.whole)
    slopes, leverage = reference.reward_slopes(), reference.design.leverage()
    # If episodes can terminate, any row might have, and its target would be its reward alone.
    ends = not reference.design.discount.all()
    least, most = _range(np.r_[target, q, reference.design.reward if ends else []])
    # A few rows that happen to form a loop are visited again and again, which makes their slopes
    # large. Any further row with another outcome would break the loop, as `feedback` allows for.
    feedback = np.fmax(reference.feedback, leverage)
    moves = _UNSEEN * slopes / (1 + _UNSEEN * feedback) * np.stack([least - q, most - q])
    missed = 0 if logged else 2 * leverage / (1 + leverage)
    hidden = slopes * np.sqrt(noise(q - target, leverage) * np.abs(missed))
    return moves, hidden * (1 + leverage) / (1 + feedback), least, most


def for_importance(estimator: Importance, value: float, unseen: float) -> Allowance:
    """Return the allowance for unlogged episodes with the log's best or worst return.

    They get three times the largest importance weight, or the `unseen` share if that is more.
    """
    least, most = _range(estimator.returns)
    share = max(unseen, 1 - 1 / (1 + _UNSEEN * estimator.share.max()))
    return Allowance(share * (value - least), share * (most - value), least, most)


def _range(outcomes: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest outcome. If all are equal, extend the range to 0."""
    least, most = outcomes.min(), outcomes.max()
    return (least, most) if most - least > 1e-9 * abs(most) else (min(least, 0), max(most, 0))


def noise(errors: np.ndarray, leverage: np.ndarray) -> float:
    """Estimate the variance of a TD target about its Q, pooled over all rows' TD `errors`."""
    return float(errors @ errors / max(np.sum(1 - leverage), 1))
