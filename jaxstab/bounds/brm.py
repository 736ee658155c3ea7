"""Bounds for Bellman residual minimization that tighten or correct those of Maillard et al.

They are this project's own, and are proved in docs/proofs.md. Each holds with probability
1 - delta. Lemmas, theorems and equations with numbers are those of Maillard et al.

B(w) is the true mean squared Bellman residual of the weights w, and B_n(w) is its estimate from n
double samples. BRM minimizes B_n by solving A w = b. L is max_feature_norm, R is max_reward, and
h(delta) = 1 + sqrt(2 log(1/delta)). The trivial bound on the fit's residual is R^2, which weights
of 0 already attain.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxstab.bounds.constants import (
    Constants,
    ConstantsSource,
    broken,
    caveats,
    max_td_feature_norm,
    parts,
    sample_size,
    suppress_float_warnings,
)
from jaxstab.bounds.result import Bound, create_bound
from jaxstab.numerics import checks


@suppress_float_warnings()
def minimizer_threshold(
    problem: ConstantsSource = None, *, delta: float = 0.05, **constants: Any
) -> Bound:
    """The number of samples n0 from which BRM's empirical residual has exactly one minimizer.

        n0(delta) = (2 (1 + gamma)^2 L^2 h(delta) / xi)^2,   h(delta) = 1 + sqrt(2 log(1/delta))

    With that many samples, no eigenvalue of BRM's matrix A is below xi, with probability 1 - delta.
    This tightens Lemma 4.

    >>> round(minimizer_threshold(discount=0.5, max_feature_norm=1, nu=0.5, c_pi=1))
    15405
    """
    c = Constants(problem, **constants)
    size = (2 * max_td_feature_norm(c) ** 2 * _h(checks.open_fraction("delta", delta)) / c.xi) ** 2
    reasons = broken(c, "max_feature_norm", "xi")
    return create_bound("minimizer threshold", size, unmet=reasons, notes=caveats(c))


@suppress_float_warnings()
def residual_gap(
    problem: ConstantsSource = None,
    *,
    num_samples: float,
    weight_norm: float | None = None,
    delta: float = 0.05,
    **constants: Any,
) -> Bound:
    """Bound the gap between the true Bellman residual B and its estimate B_n from n samples.

        |B - B_n| <= (C (1 + gamma) L + R)^2 h(delta) / sqrt(n),   for all weights of norm up to C

    With C given as `weight_norm`, this tightens Lemma 1. Without it, this bounds the gap at BRM's
    fit and tightens Theorem 6: once n reaches n0(delta/2), the fit's norm is at most
    C = 2 (1 + gamma) L R / xi, and the bound has h(delta/2). `minimizer_threshold` gives n0 and h.
    """
    c, size = Constants(problem, **constants), sample_size(num_samples)
    delta = checks.open_fraction("delta", delta)
    if weight_norm is None:
        gap = largest_product(c, fitted_norm(c)) * _h(delta / 2) / np.sqrt(size)
        return bound_on_fit("residual gap", gap, c, size, minimizer_threshold(c, delta=delta / 2))
    largest = largest_product(c, checks.number("weight_norm", weight_norm))
    gap, reasons = largest * _h(delta) / np.sqrt(size), broken(c, "max_feature_norm", "max_reward")
    return create_bound("residual gap", gap, 2 * largest, unmet=reasons, notes=caveats(c))


@suppress_float_warnings()
def excess_residual(
    problem: ConstantsSource = None, *, num_samples: float, delta: float = 0.05, **constants: Any
) -> Bound:
    """Bound how far the true Bellman residual B of BRM's fit exceeds the least possible one.

        B(fit) - inf B <= (2 (1 + gamma) L G0 h(delta/2))^2 / (xi n),   once n reaches n0(delta/2)

    Here G0 = R (1 + (1 + gamma) L / sqrt(xi)), and `minimizer_threshold` gives n0 and h. This
    bound falls as 1/n, where that of Theorem 7 falls as 1/sqrt(n).

    >>> excess_residual(discount=0.5, max_feature_norm=1, max_reward=1, xi=0.125, num_samples=1000)
    excess residual: inf (inapplicable)
      It needs at least 17,898 samples, and has 1,000.
    """
    c, size = Constants(problem, **constants), sample_size(num_samples)
    half = checks.open_fraction("delta", delta) / 2
    error = c.max_reward * (1 + max_td_feature_norm(c) / np.sqrt(c.xi))
    excess = (2 * max_td_feature_norm(c) * error * _h(half)) ** 2 / (c.xi * size)
    return bound_on_fit("excess residual", excess, c, size, minimizer_threshold(c, delta=half))


@suppress_float_warnings()
def value_error(
    problem: ConstantsSource = None, *, num_samples: float, delta: float = 0.05, **constants: Any
) -> Bound:
    """Bound the distance between the true values V and those of BRM's fit, by Eq. 8.

        |V - fit|_mu <= c_pi / (1 - gamma) sqrt(inf B + `excess_residual`)

    Here mu is the data's distribution, and inf B the least residual that the features allow.
    """
    c = Constants(problem, **constants)
    excess = excess_residual(c, num_samples=num_samples, delta=delta)
    return through_residual("value error", c, c.min_residual, excess)


@suppress_float_warnings()
def suboptimality(
    problem: ConstantsSource = None,
    *,
    num_iterations: int,
    max_residual: float | None = None,
    num_samples: float | None = None,
    policies: Sequence[Any] | None = None,
    delta: float = 0.05,
    **constants: Any,
) -> Bound:
    """Theorem 8, corrected: how far policy iteration's K-th policy is from optimal.

        |V* - V^pi_K|_rho <= 2 gamma/(1 - gamma)^2 sqrt(c_rho_mu B) + 2 gamma^(K-1) R/(1 - gamma)

    B is the largest residual of the first K - 1 fits. For action values the first term loses its
    factor gamma. Give either `max_residual` or `num_samples`. `max_residual` is a measured B, with
    which the bound is certain for any algorithm. With `num_samples`, B is bounded through
    `excess_residual`, for BRM on fresh samples in each iteration.

    `num_samples` also needs `policies`, a list of [states, actions] arrays with every policy that
    the iteration may visit, or else the least `xi` and the greatest `min_residual` among them.

    >>> round(suboptimality(discount=0.9, max_reward=1, c_rho_mu=2, max_residual=0.01,
    ...                     num_iterations=20), 2)
    28.16
    """
    c, count = Constants(problem, **constants), checks.integer("num_iterations", num_iterations)
    residual, reasons = largest_residual(
        c, excess_residual, count, max_residual, num_samples, policies, delta
    )
    gamma, trivial = c.discount, 2 * c.max_reward / (1 - c.discount)
    gain = 2 * (1 if c.action_values else gamma) / (1 - gamma) ** 2
    propagated = gain * np.sqrt(c.c_rho_mu * residual) if count > 1 else 0
    value = propagated + gamma ** (count - 1) * trivial
    return create_bound("suboptimality", value, trivial, unmet=reasons, notes=caveats(c))


def largest_residual(
    c: Constants,
    excess: Callable[..., Bound],
    count: int,
    measured: float | None,
    num_samples: float | None,
    policies: Sequence[Any] | None,
    delta: float,
) -> tuple[float, list[str]]:
    """Return the greatest residual along policy iteration, and why Theorem 8 fails, if it does.

    The residual is `measured` if that is given. Otherwise it is the greatest inf B + `excess` over
    the policies, with delta divided among the `count` iterations by a union bound.
    """
    reasons = broken(c, "discount", "max_reward", "c_rho_mu")
    if (measured is None) == (num_samples is None):
        raise ValueError("Give either max_residual or num_samples, and not both.")
    if measured is not None:
        return checks.number("max_residual", measured), reasons
    settings = [Constants(c, policy=policy) for policy in (() if policies is None else policies)]
    problem, _, given = parts(c)
    if not settings and problem is not None and not {"xi", "min_residual"} <= given:
        raise ValueError(
            "The constants depend on the policy: give policies, or the least xi and the greatest "
            "min_residual among them."
        )
    residuals, delta = [], checks.open_fraction("delta", delta) / count
    for setting in settings or [c]:
        bound = excess(setting, num_samples=num_samples, delta=delta)
        residuals.append(setting.min_residual + bound.formula)
        reasons = reasons or _reasons(bound)
    return max(residuals), reasons


def largest_product(c: Constants, weight_norm: float) -> float:
    """The greatest product of two TD errors, for weights of norm up to `weight_norm`."""
    return (weight_norm * max_td_feature_norm(c) + c.max_reward) ** 2


def fitted_norm(c: Constants) -> float:
    """Corollary 5's bound on the norm of the fit."""
    return 2 * max_td_feature_norm(c) * c.max_reward / c.xi


def bound_on_fit(
    name: str,
    value: float,
    c: Constants,
    size: float,
    threshold: float,
    trivial: float | None = None,
) -> Bound:
    """A bound on BRM's fit, which holds once `size` reaches `threshold`."""
    reasons = broken(c, "max_feature_norm", "max_reward", "xi")
    if not reasons and size < threshold:
        reasons = [f"It needs at least {_count(threshold)} samples, and has {_count(size)}."]
    trivial = c.max_reward**2 if trivial is None else trivial
    return create_bound(name, value, trivial, unmet=reasons, notes=caveats(c))


def through_residual(name: str, c: Constants, floor: float, excess: Bound) -> Bound:
    """Bound the value error of a fit whose residual is at most `floor + excess`, by Eq. 8."""
    value = c.c_pi / (1 - c.discount) * np.sqrt(floor + excess.formula)
    reasons = _reasons(excess) + broken(c, "discount", "c_pi")
    return create_bound(
        name, value, c.max_reward / (1 - c.discount), unmet=reasons, notes=caveats(c)
    )


def _reasons(bound: Bound) -> list[str]:
    """The notes that say why `bound` is inapplicable; empty if it applies."""
    return list(bound.notes) if bound.verdict == "inapplicable" else []


def _h(delta: float) -> float:
    return 1 + np.sqrt(-2 * np.log(delta))


def _count(size: float) -> str:
    return f"{np.ceil(size):,.0f}" if size < 1e9 else f"{size:.3g}"
