"""The statements of "Stability and Generalisation in Batch RL" as printed, for comparison only.

Theorem 1 is false as printed, and its lemmas are false in the supremum norm in which it uses them.
Each result's `notes` say how. Use `jaxstab.bounds.uniform_stability` for a guarantee.

Below, f = max_feature_norm, W = radius, r = max_reward and d = num_features. The constants are used
as given, with no conversion between norms. A problem gives its l2 `max_feature_norm`, which also
bounds the supremum norm. A lemma's step size alpha is the largest of `step_sizes`.
"""

from typing import Any

import numpy as np

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.bounds.constants import (
    Constants,
    ConstantsSource,
    broken,
    max_td_feature_norm,
    sample_size,
    suppress_float_warnings,
)
from jaxstab.bounds.result import Bound, create_bound
from jaxstab.bounds.sarsa import unmet
from jaxstab.numerics import checks

__all__ = ["lemma_1", "lemma_2", "lemma_3", "lemma_4", "theorem_1"]

_NORM = "It holds in the l2 norm. In the supremum norm of Theorem 1 it lacks a factor d."


def lemma_1(problem: ConstantsSource = None, *, epsilon: float, **constants: Any) -> Bound:
    """The off-distribution generalization gap is at most Definition 1's `epsilon`."""
    c, value = Constants(problem, **constants), checks.number("epsilon", epsilon)
    return create_bound("Lemma 1 as printed", value, unmet=broken(c, "rho_max"))


@suppress_float_warnings()
def lemma_2(
    problem: ConstantsSource = None, algorithm: Algorithm | None = None, **constants: Any
) -> Bound:
    """eta = 1 + alpha (1 + gamma) f^2: how far a shared update can expand a gap (Eq. 13)."""
    c = Constants(problem, algorithm, **constants)
    eta = 1 + c.step_sizes.max() * (1 + c.discount) * c.max_feature_norm**2
    return create_bound(
        "Lemma 2 as printed", eta, unmet=broken(c, "max_feature_norm"), flaws=[_NORM]
    )


@suppress_float_warnings()
def lemma_3(
    problem: ConstantsSource = None, algorithm: Algorithm | None = None, **constants: Any
) -> Bound:
    """sigma = alpha L, the longest step (Eq. 14): L = f ((1 + gamma) f W + r) (alpha f^2 + 1)^K."""
    c = Constants(problem, algorithm, **constants)
    step = c.step_sizes.max()
    sigma = np.exp(np.log(step) + _log_l(c, step))
    growth = "Steps grow exponentially in K only when alpha f^2 is above 2."
    return create_bound("Lemma 3 as printed", sigma, unmet=unmet(c), flaws=[_NORM], notes=[growth])


@suppress_float_warnings()
def lemma_4(
    problem: ConstantsSource = None,
    algorithm: Algorithm | None = None,
    *,
    num_samples: float,
    burn_in: int,
    parameter_gap: float,
    **constants: Any,
) -> Bound:
    """Bound the twins' expected gap in loss by 2 t0 B^2 / n + M sqrt(d) zeta (Eq. 16).

    Here B = (1 + gamma) d f W + r, and M is the constant of Theorem 1. `burn_in` is t0.
    `parameter_gap` is zeta, the expected final gap in the supremum norm given that the twins agree
    until t0.
    """
    c = Constants(problem, algorithm, **constants)
    fraction = checks.integer("burn_in", burn_in, 0) / sample_size(num_samples)
    early = 2 * fraction * _max_td_error(c) ** 2
    late = _m(c) * np.sqrt(c.num_features) * checks.number("parameter_gap", parameter_gap)
    flaw = "The first term of its M lacks a factor 2."
    name = "Lemma 4 as printed"
    return create_bound(name, early + late, _max_td_error(c) ** 2, unmet=unmet(c), flaws=[flaw])


@suppress_float_warnings()
def theorem_1(
    problem: ConstantsSource = None,
    algorithm: Algorithm | None = None,
    *,
    num_samples: float,
    **constants: Any,
) -> Bound:
    """The printed bound on off-distribution stability: (1 - rho_max) B^2 + rho_max E (Eq. 15).

    Here B = (1 + gamma) d f W + r, and E is the paper's bound on uniform stability, which
    `rho_max=1` gives alone. The constant c in E is the least for which every step size alpha_t is
    at most c/t.
    """
    c, size = Constants(problem, algorithm, **constants), sample_size(num_samples)
    count = len(c.step_sizes)
    scale = np.max(c.step_sizes * np.arange(1, count + 1))
    power = (1 + c.discount) * c.max_feature_norm**2 * scale
    log_lead = np.log(2 * _m(c) * np.sqrt(c.num_features) * scale) + _log_l(c, scale)
    log_product = (power * (2 * np.log(_max_td_error(c)) + np.log(count)) + log_lead) / (power + 1)
    e = np.exp(log_product + np.log1p(1 / power) - np.log(size - 1))
    value = (1 - c.rho_max) * _max_td_error(c) ** 2 + c.rho_max * e

    reasons = unmet(c, "rho_max")
    if np.any(np.diff(c.step_sizes) > 0):
        reasons.append("The theorem needs step sizes that never increase.")
    flaws = ["It is not a valid bound: there are problems on which the true gap exceeds it."]
    if value < 0:
        flaws.append("It is negative, as Eq. 15 is for every rho_max above 1 once n is large.")
    trivial = c.rho_max * _max_td_error(c) ** 2
    return create_bound("Theorem 1 as printed", value, trivial, unmet=reasons, flaws=flaws)


def _max_td_error(c: Constants) -> float:
    """B, the paper's bound on a TD error."""
    return (1 + c.discount) * c.num_features * c.max_feature_norm * c.radius + c.max_reward


def _m(c: Constants) -> float:
    """The constant M of Theorem 1 and Lemma 4."""
    d, norm = c.num_features, max_td_feature_norm(c)
    return d**1.5 * norm**2 * c.radius + 2 * np.sqrt(d) * norm * c.max_reward


def _log_l(c: Constants, step: float) -> float:
    """The logarithm of the constant L of Lemma 3 and Theorem 1, with `step` as alpha."""
    f = c.max_feature_norm
    first = f * ((1 + c.discount) * f * c.radius + c.max_reward)
    return np.log(first) + c.target_period * np.log1p(step * f**2)
