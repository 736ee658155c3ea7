"""Stability bounds for partially fitted Expected SARSA, in l2 norms and for any step sizes.

They replace Theorem 1 of "Stability and Generalisation in Batch RL", and are this project's own.
With f = max_feature_norm, W = radius (times sqrt(d) for a box) and r = max_reward, the loss is the
squared TD error, which lies between 0 and B^2 for B = (1 + gamma) f W + r.
"""

from typing import Any

import numpy as np

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.algorithms.sarsa import FittedSARSA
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
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.protocols import provides
from jaxstab.problems.modeled import known_model
from jaxstab.problems.protocols import HasStart


def uniform_stability(
    problem: ConstantsSource = None,
    algorithm: Algorithm | None = None,
    *,
    num_samples: float,
    **constants: Any,
) -> Bound:
    """Bound eps, the most that changing one transition can move the expected loss at any point.

        eps = min(B^2, sum_t min(B^2, 2 (1 + gamma) f B g_t) / n)

    The loss is the squared TD error, which is at most B^2 for B = (1 + gamma) f W + r, and the
    expectation is over orders of updates. g_t is the most that a different update at time t can
    move the final weights. The bound uses `discount`, `max_feature_norm` (f), `max_reward` (r),
    `radius` (W), `step_sizes` and `target_period`.

    >>> uniform_stability(discount=0.5, max_feature_norm=1, radius=1, max_reward=1,
    ...                   step_sizes=[0.1, 0.1], target_period=2, num_samples=100)
    uniform stability: 0.079125 (informative, 1.3% of the trivial 6.25)
    """
    c = Constants(problem, algorithm, **constants)
    return _bound("uniform stability", *_stability(c, num_samples), c)


@suppress_float_warnings()
def parameter_gap(
    problem: ConstantsSource = None,
    algorithm: Algorithm | None = None,
    *,
    num_samples: float,
    **constants: Any,
) -> Bound:
    """Bound the expected distance between fits to two datasets that differ in one transition.

        E |w - w'| <= min(2W, sum_t min(2W, g_t) / n)

    W and g_t are as in `uniform_stability`.
    """
    c = Constants(problem, algorithm, **constants)
    diameter = 2 * _l2_radius(c)
    return _bound("parameter gap", _mean_effect(c, 1, diameter, num_samples), diameter, c)


@suppress_float_warnings()
def generalization_gap(
    problem: ConstantsSource = None,
    algorithm: Algorithm | None = None,
    *,
    num_samples: float,
    **constants: Any,
) -> Bound:
    """Bound the gap between the risk under the target policy's distribution and the training risk.

        |E[target risk - training risk]| <= eps + (1 - 1/rho_max) B^2

    A risk is a mean squared TD error. eps and B are as in `uniform_stability`.
    """
    c = Constants(problem, algorithm, **constants)
    eps, worst = _stability(c, num_samples)
    gap = min(worst, eps + (1 - 1 / c.rho_max) * worst)
    return _bound("generalization gap", gap, worst, c, "rho_max")


@suppress_float_warnings()
def target_risk(
    problem: ConstantsSource = None,
    algorithm: Algorithm | None = None,
    *,
    num_samples: float,
    training_risk: float,
    **constants: Any,
) -> Bound:
    """Bound the expected squared TD error under the target policy's distribution.

        E[target risk] <= rho_max (`training_risk` + eps)

    `training_risk` is the expected mean squared TD error on the training rows, and eps is
    `uniform_stability`.
    """
    c = Constants(problem, algorithm, **constants)
    eps, worst = _stability(c, num_samples)
    risk = c.rho_max * (checks.number("training_risk", training_risk) + eps)
    return _bound("target risk", min(worst, risk), worst, c, "rho_max")


@suppress_float_warnings()
def off_distribution_stability(
    problem: ConstantsSource = None,
    algorithm: Algorithm | None = None,
    *,
    num_samples: float,
    **constants: Any,
) -> Bound:
    """Bound the epsilon of Definition 1, in which one twin's loss is weighted by the density ratio.

        epsilon <= max((rho_max - 1) B^2 + eps, (1 - rho_min) B^2 + rho_min eps)

    eps and B are as in `uniform_stability`.
    """
    c = Constants(problem, algorithm, **constants)
    eps, worst = _stability(c, num_samples)
    epsilon = max((c.rho_max - 1) * worst + eps, (1 - c.rho_min) * worst + c.rho_min * eps)
    return _bound("off-distribution stability", epsilon, c.rho_max * worst, c, "rho_max")


def unmet(c: Constants, *names: str) -> list[str]:
    """List the assumptions of the SARSA bounds that fail. `names` are more constants to check."""
    reasons = broken(c, "max_feature_norm", "max_reward", "projection", *names)
    if c.projection != "none":
        reasons += broken(c, "radius")
    problem, algorithm, _ = parts(c)
    if behaves_as(algorithm, FittedSARSA):
        if algorithm.optimizer is not None:
            reasons.append("The proof is for plain steps, and this algorithm has an optimizer.")
    elif algorithm is not None:
        name = type(algorithm).__name__
        reasons.append(f"The proof is for FittedSARSA's own steps, which {name} does not take.")
    if (known := known_model(problem)) and known.has_behavior and not known.problem.action_values:
        reasons.append("The proof is for rows without ratios, and a behavior policy adds them.")
    if provides(problem, HasStart):
        length = np.linalg.norm(np.asarray(problem.initial_weights(), float))
        if length > _l2_radius(c):
            reasons.append(f"The initial weights, of norm {length:.4g}, lie outside the ball.")
    return reasons


def _bound(name: str, value: float, trivial: float, c: Constants, *needs: str) -> Bound:
    return create_bound(name, value, trivial, unmet=unmet(c, *needs), notes=caveats(c))


def _l2_radius(c: Constants) -> float:
    if c.projection == "none":
        return np.inf
    return c.radius * np.sqrt(c.num_features) if c.projection == "box" else c.radius


@suppress_float_warnings()
def _stability(c: Constants, num_samples: float) -> tuple[float, float]:
    """Return eps, the bound on uniform stability, and B^2, the greatest loss."""
    error = max_td_feature_norm(c) * _l2_radius(c) + c.max_reward
    return _mean_effect(c, 2 * max_td_feature_norm(c) * error, error**2, num_samples), error**2


def _mean_effect(c: Constants, lipschitz: float, cap: float, num_samples: float) -> float:
    """Bound the expected change in a Lipschitz function of the weights whose range is `cap`.

    Update t draws the changed transition with probability 1/n, and then moves the function by at
    most `lipschitz` times g_t.
    """
    effects = np.fmin(cap, np.exp(np.log(lipschitz) + _log_influence(c)))
    return min(cap, np.sum(effects / sample_size(num_samples)))


def _log_influence(c: Constants) -> np.ndarray:
    """Return log g_t for each update t, where g_t = 2 sigma_t prod_{s>t} eta_s.

    sigma_t bounds the length of step t, and eta_s the factor by which update s can expand the
    twins' distance. The notation here and below is that of docs/proofs.md.
    """
    f, radius, count = c.max_feature_norm, _l2_radius(c), len(c.step_sizes)
    period = min(c.target_period, count)
    steps = np.pad(c.step_sizes, (0, -count % period)).reshape(-1, period)
    stretch = np.maximum(1, steps * f**2 - 1)
    log_target = np.log(c.max_reward + c.discount * f * radius)

    # The bound R on the weights' norm starts each epoch at W, and obeys R <- m R + alpha f Y. This
    # linear recurrence is solved by cumulative sums, in logarithms so that it cannot overflow.
    log_growth = np.cumsum(np.log(stretch), 1)
    pushes = np.logaddexp.accumulate(np.log(steps * f) + log_target - log_growth, 1)
    after = log_growth + np.logaddexp(np.log(radius), pushes)
    log_norm = np.pad(after[:, :-1], ((0, 0), (1, 0)), constant_values=np.log(radius))

    log_sigma = np.log(steps * f) + np.logaddexp(np.log(f) + log_norm, log_target)
    log_eta = np.log(stretch + steps * c.discount * f**2).ravel()
    later = np.append(np.cumsum(log_eta[:0:-1])[::-1], 0)
    return (np.log(2) + log_sigma.ravel() + later)[:count]
