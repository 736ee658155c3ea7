"""The statements of "Finite-Sample Analysis of Bellman Residual Minimization" as printed.

The paper is by Maillard, Munos, Lazaric and Ghavamzadeh. All but Theorem 8 are valid as they stand,
each with probability 1 - delta. Below, L = max_feature_norm and R = max_reward. B is the true mean
squared Bellman residual, and B_n is its estimate from n double samples.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstab.bounds import brm
from jaxstab.bounds.constants import (
    Constants,
    ConstantsSource,
    broken,
    caveats,
    max_td_feature_norm,
    sample_size,
    suppress_float_warnings,
)
from jaxstab.bounds.result import Bound, create_bound
from jaxstab.numerics import checks

__all__ = [
    "corollary_5",
    "lemma_1",
    "lemma_2",
    "lemma_3",
    "lemma_4",
    "theorem_6",
    "theorem_7",
    "theorem_7_value_error",
    "theorem_8",
]

# The constant that the paper's chaining argument gives, in Lemmas 1 and 3.
_CHAINING = 96 * 2**0.5


@suppress_float_warnings()
def lemma_1(
    problem: ConstantsSource = None,
    *,
    num_samples: float,
    weight_norm: float,
    delta: float = 0.05,
    **constants: Any,
) -> Bound:
    """Bound |B - B_n|, the residual's estimation error, for weights of norm up to `weight_norm`."""
    c = Constants(problem, **constants)
    largest = brm.largest_product(c, checks.number("weight_norm", weight_norm))
    gap = _CHAINING * largest * np.sqrt(_capacity(c, 6, 8, delta) / sample_size(num_samples))
    reasons = broken(c, "max_feature_norm", "max_reward")
    return create_bound("Lemma 1 as printed", gap, 2 * largest, unmet=reasons, notes=caveats(c))


@suppress_float_warnings()
def lemma_2(problem: ConstantsSource = None, **constants: Any) -> Bound:
    """1 / xi, which bounds |w|^2 / |(I - gamma P) f_w|_mu^2, where f_w is w's value function."""
    c = Constants(problem, **constants)
    return create_bound("Lemma 2 as printed", 1 / c.xi, unmet=broken(c, "xi"), notes=caveats(c))


@suppress_float_warnings()
def lemma_3(
    problem: ConstantsSource = None,
    *,
    num_samples: float,
    weight_norm: float,
    delta: float = 0.05,
    **constants: Any,
) -> Bound:
    """Bound the gap between the quadratic parts of B and B_n, at weights of norm `weight_norm`."""
    c = Constants(problem, **constants)
    largest = (max_td_feature_norm(c) * checks.number("weight_norm", weight_norm)) ** 2
    gap = _CHAINING * largest * np.sqrt(_capacity(c, 1, 4, delta) / sample_size(num_samples))
    reasons = broken(c, "max_feature_norm")
    return create_bound("Lemma 3 as printed", gap, 2 * largest, unmet=reasons, notes=caveats(c))


@suppress_float_warnings()
def lemma_4(problem: ConstantsSource = None, *, delta: float = 0.05, **constants: Any) -> Bound:
    """n_pi(delta), the number of samples from which the empirical minimizer exists."""
    c = Constants(problem, **constants)
    size = (2 * _CHAINING * max_td_feature_norm(c) ** 2 / c.xi) ** 2 * _capacity(c, 1, 4, delta)
    reasons = broken(c, "max_feature_norm", "xi")
    return create_bound("Lemma 4 as printed", size, unmet=reasons, notes=caveats(c))


@suppress_float_warnings()
def corollary_5(
    problem: ConstantsSource = None, *, num_samples: float, delta: float = 0.05, **constants: Any
) -> Bound:
    """2 (1 + gamma) L R / xi, which bounds the norm of the fit once n reaches `lemma_4`."""
    c, size = Constants(problem, **constants), sample_size(num_samples)
    threshold = lemma_4(c, delta=delta)
    return brm.bound_on_fit(
        "Corollary 5 as printed", brm.fitted_norm(c), c, size, threshold, np.inf
    )


def theorem_6(
    problem: ConstantsSource = None, *, num_samples: float, delta: float = 0.05, **constants: Any
) -> Bound:
    """Bound B(fit) - B_n(fit), true less empirical residual, once n reaches n_pi(delta/2)."""
    c = Constants(problem, **constants)
    return _estimation("Theorem 6 as printed", c, _CHAINING, 8, num_samples, delta)


def theorem_7(
    problem: ConstantsSource = None, *, num_samples: float, delta: float = 0.05, **constants: Any
) -> Bound:
    """Bound the excess residual B(fit) - inf B, once n reaches n_pi(delta/2)."""
    c = Constants(problem, **constants)
    return _estimation("Theorem 7 as printed", c, _CHAINING + 1, 16, num_samples, delta)


@suppress_float_warnings()
def theorem_7_value_error(
    problem: ConstantsSource = None, *, num_samples: float, delta: float = 0.05, **constants: Any
) -> Bound:
    """Bound the value error |V - fit|_mu, given the distance from V to the span of the features.

    This is the square root of the last inequality of Theorem 7.
    """
    c = Constants(problem, **constants)
    floor = (1 + c.discount * c.kernel_norm) ** 2 * c.min_msve
    excess = theorem_7(c, num_samples=num_samples, delta=delta)
    return brm.through_residual("Theorem 7's value error as printed", c, floor, excess)


@suppress_float_warnings()
def theorem_8(
    problem: ConstantsSource = None,
    *,
    num_iterations: int,
    max_residual: float | None = None,
    num_samples: float | None = None,
    policies: Sequence[Any] | None = None,
    delta: float = 0.05,
    **constants: Any,
) -> Bound:
    """Bound |V* - V^pi_K|_rho, the distance of policy iteration's K-th policy from optimal.

    This is the square root of the printed bound, or with `max_residual` that of Eq. 14. The
    arguments are those of `jaxstab.bounds.suboptimality`, which corrects the theorem. This function
    asks for n_pi(delta / 2K) samples, as Theorem 7 does, where the paper asks for n_pi(delta / K).
    """
    c, count = Constants(problem, **constants), checks.integer("num_iterations", num_iterations)
    residual, reasons = brm.largest_residual(
        c, theorem_7, count, max_residual, num_samples, policies, delta
    )
    gamma = c.discount
    inside = c.c_rho_mu * residual + gamma**count * c.max_reward**2
    return create_bound(
        "Theorem 8 as printed",
        2 * gamma / (1 - gamma) ** 2 * np.sqrt(inside),
        2 * c.max_reward / (1 - gamma),
        unmet=reasons,
        flaws=["Its last term is too small when the iterations are few and the discount is low."],
        notes=caveats(c),
    )


def _capacity(c: Constants, factor: int, numerator: int, delta: float) -> float:
    """2 d log 2 + factor log(numerator / delta), the term under the paper's square roots."""
    confidence = np.log(numerator) - np.log(checks.open_fraction("delta", delta))
    return 2 * c.num_features * np.log(2) + factor * confidence


@suppress_float_warnings()
def _estimation(
    name: str, c: Constants, factor: float, numerator: int, num_samples: float, delta: float
) -> Bound:
    """The bound of Theorems 6 and 7, which differ only in `factor` and in log(numerator/delta)."""
    size, largest = sample_size(num_samples), brm.largest_product(c, brm.fitted_norm(c))
    value = factor * largest * np.sqrt(_capacity(c, 6, numerator, delta) / size)
    return brm.bound_on_fit(name, value, c, size, lemma_4(c, delta=delta / 2))
