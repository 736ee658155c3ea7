"""Upper bounds, with confidence, from independent draws. See docs/proofs.md."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from jaxstab.numerics import checks

# The shares of wealth that are bet in `upper_mean`. Its proof needs them fixed before any draw.
_FRACTIONS = np.r_[0.5 ** np.arange(1, 7), 1 - 0.5 ** np.arange(2, 6)]


class Level(NamedTuple):
    """The level of a bound: it is at least the `quantile` quantile, with this `confidence`."""

    quantile: float
    confidence: float

    @staticmethod
    def checked(quantile: float, confidence: float) -> "Level":
        """Make a `Level` from the user's arguments, which must be strictly between 0 and 1."""
        return Level(
            checks.open_fraction("quantile", quantile),
            checks.open_fraction("confidence", confidence),
        )

    @property
    def min_draws(self) -> int:
        """The fewest independent draws whose maximum is a bound at this level.

        >>> Level(0.95, 0.95).min_draws
        59
        """
        return max(1, math.ceil(math.log1p(-self.confidence) / math.log(self.quantile)))

    def format_requirement(self, units: str) -> str:
        """How a message about too few spare rows or episodes begins."""
        return (
            f"A bound on the {100 * self.quantile:g}% quantile with {100 * self.confidence:g}% "
            f"confidence needs at least {self.min_draws:,} spare {units}"
        )

    def upper_quantile(self, draws: np.ndarray) -> float:
        """Bound the quantile from above by an order statistic of the draws. NaN counts as infinite.

        Of h draws it is the k-th smallest, for the least k with
        P(Binomial(h, quantile) < k) >= confidence.
        """
        below = special.bdtr(np.arange(len(draws) - 1), len(draws), self.quantile)
        ranked = np.sort(np.where(np.isnan(draws), np.inf, draws))
        return float(ranked[np.sum(below < self.confidence)])

    def upper_mean(self, draws: np.ndarray, limit: float) -> float:
        """Bound from above the mean of a variable between 0 and `limit`. NaN counts as `limit`.

        This is a confidence bound by betting. A candidate mean is rejected if betting that the
        draws fall below it multiplies the mean wealth over `_FRACTIONS` by 1 / (1 - confidence).
        """
        shares = np.nan_to_num(draws / limit, nan=1).clip(0, 1)

        def log_wealth_ratio(mean: float) -> float:
            wealth = np.log1p(np.outer(_FRACTIONS, (mean - shares) / (1 - mean))).sum(1)
            return special.logsumexp(wealth, b=(1 - self.confidence) / len(_FRACTIONS))

        top = 1 - 1e-12
        crosses = log_wealth_ratio(top) > 0
        return limit * (optimize.brentq(log_wealth_ratio, 0, top, xtol=1e-300) if crosses else 1)
