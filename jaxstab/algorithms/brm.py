"""Bellman residual minimization (Maillard, Munos, Lazaric and Ghavamzadeh, Section 3.1)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxstab.data.transitions import (
    DoubleSample,
    Transitions,
    check_linear_weights,
    check_transitions,
    importance,
    outcome,
    scale_rows,
    td_columns,
    weighted,
)
from jaxstab.numerics import checks
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.record import Record
from jaxstab.numerics.solution import Solution
from jaxstab.numerics.solve import solve_checked

System = tuple[Float[Array, "d d"], Float[Array, " d"], Float[Array, ""]]


def brm_system(pairs: DoubleSample) -> System:
    """A, b and c of the empirical residual B_n(w) = w.A w / 2 - b.w + c (Eq. 6).

    With u and v the two outcomes' phi - g psi (see `Transitions`), and R and R' their rewards,

        A = mean(u v^T + v u^T)     b = mean(u R' + v R)     c = mean(R R')

    In b, each outcome's features are multiplied by the other outcome's reward, which keeps B_n
    unbiased when rewards are noisy.

    >>> pairs = DoubleSample([[1.0]], [[1.0, 3.0]], [[0.5, 0.0]], [[[1.0], [1.0]]])
    >>> [x.tolist() for x in brm_system(pairs)]
    [[[1.0]], [2.5], 3.0]
    """
    return _system(*_outcomes(check_transitions(pairs)))


def empirical_residual(weights: ArrayLike, data: DoubleSample | Transitions) -> Float[Array, ""]:
    """B_n(w), the mean product of the two outcomes' TD errors (Eq. 4). It can be negative.

    For `Transitions` it is the mean squared TD error, which overestimates the true residual.

    >>> pairs = DoubleSample([[1.0]], [[1.0, 3.0]], [[0.5, 0.0]], [[[1.0], [1.0]]])
    >>> float(empirical_residual([2.5], pairs))
    -0.125
    """
    data = check_transitions(data)
    return mean_error_product(check_linear_weights("weights", weights, data), data)


@jax.jit
def mean_error_product(weights: Array, data: DoubleSample | Transitions) -> Float[Array, ""]:
    """`empirical_residual` without its checks."""
    outcomes = (outcome(data, which) for which in (0, 1))
    first, second = (matmul(weights, td_columns(x)) - x.reward for x in outcomes)
    return jnp.mean(weighted(first * second, importance(data)))


class BRM(Record):
    """Minimize the double-sampled residual B_n(w) + ridge |w|^2 / 2, where it has a minimum.

    B_n is `empirical_residual`, and `brm_system` gives its matrix A.
    """

    ridge: float = 0.0
    """The coefficient of the l2 penalty, which is added to the diagonal of the system's matrix."""

    double_sampling: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.fields(self, ridge=checks.number)

    def solve(
        self, data: DoubleSample, key: PRNGKeyArray | None, initial_weights: Array
    ) -> Solution:
        """Called by `fit`."""
        return _minimize(*_outcomes(data), self.ridge)


class BiasedBRM(Record):
    """Minimize the mean squared TD error of single samples.

    That error is the Bellman residual plus the variance of the outcomes, so the answer is biased
    at any sample size unless the problem is deterministic.
    """

    ridge: float = 0.0
    """The coefficient of the l2 penalty, which is added to the diagonal of the system's matrix."""

    double_sampling: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.fields(self, ridge=checks.number)

    def solve(
        self, data: Transitions, key: PRNGKeyArray | None, initial_weights: Array
    ) -> Solution:
        """Called by `fit`."""
        if (ratio := importance(data)) is not None:
            data = scale_rows(data, jnp.sqrt(ratio))
        return _minimize(data, data, self.ridge)


def _outcomes(pairs: DoubleSample) -> tuple[Transitions, Transitions]:
    if not isinstance(pairs, DoubleSample):
        raise TypeError(
            "BRM needs a DoubleSample, with two independent outcomes of each state, but got single "
            "transitions: use LSTD, or BiasedBRM if its bias is acceptable."
        )
    return outcome(pairs, 0), outcome(pairs, 1)


@jax.jit
def _system(first: Transitions, second: Transitions) -> System:
    u, v = td_columns(first), td_columns(second)
    cross = matmul(u, v.T) / len(first.reward)
    vector = jnp.mean(u * second.reward[None] + v * first.reward[None], 1)
    return cross + cross.T, vector, jnp.mean(first.reward * second.reward)


def _minimize(first: Transitions, second: Transitions, ridge: float) -> Solution:
    matrix, vector, _ = _system(first, second)
    u, v = td_columns(first), td_columns(second)
    scale = jnp.mean(u**2 + v**2, 1)
    return solve_checked(matrix, vector, scale, lambda: (u.T, v.T), ridge=ridge, minimize=True)
