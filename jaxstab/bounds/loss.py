"""What the sampled loss measures ("Stability and Generalisation in Batch RL", Eq. 17)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from jaxstab.bounds.exact import Exact
from jaxstab.problems.modeled import ModeledProblem, in_float64, known_model


class LossSplit(NamedTuple):
    """The expected squared TD error, as the mean squared Bellman error plus the target variance."""

    msbe: float
    variance: float


def split_loss(problem: ModeledProblem, weights: ArrayLike) -> LossSplit:
    """Split the expected squared TD error under the data distribution into two exact parts.

        E delta^2 = MSBE + E Var(r + gamma V(s') given s, a)

    For state values the variance is given s alone, and so includes the policy's choice of action.

    >>> import jaxstab as js
    >>> coin = js.FiniteMDP([[[0.5, 0.5]]] * 2, rewards=[[0.0]] * 2, discount=0.5)
    >>> loss = js.bounds.split_loss(coin, [2.0, -2.0])
    >>> round(loss.msbe, 9), round(loss.variance, 9)
    (4.0, 1.0)
    """
    if (known := known_model(problem)) is None:
        raise ValueError(f"split_loss needs a problem with a known model, got {problem!r}.")
    msbe, exact = problem.msbe(weights), Exact(known)
    dynamics, policy = exact.dynamics, exact.policy
    nodes, observed = map(np.asarray, in_float64(known.observations))
    values = observed @ np.asarray(weights, float).reshape(-1, observed.shape[-1]).T
    values = np.sum(values * policy, -1) if problem.action_values else values[..., 0]
    mean = nodes @ values
    spread = nodes @ (values - mean) ** 2

    targets = dynamics.reward + dynamics.discount * mean[dynamics.next_state]
    actions = in_float64(known.behavior) if problem.action_values else policy
    expected = np.sum(dynamics.probability * targets, -1)
    if not problem.action_values:
        expected = np.sum(policy * expected, 1, keepdims=True)
    squares = (targets - expected[..., None]) ** 2 + dynamics.discount**2 * spread[
        dynamics.next_state
    ]
    variance = np.einsum("s,sa,sam,sam", exact.states, actions, dynamics.probability, squares)
    return LossSplit(msbe, float(variance + known.reward_noise()[1]))
