"""Least-squares temporal differences: the point to which fitted SARSA converges."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.algorithms.traces import EligibilityTrace, get_ratio, is_enabled
from jaxstab.data.transitions import Transitions, importance, td_columns, weighted
from jaxstab.numerics import checks
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.record import Record, optional
from jaxstab.numerics.solution import Solution
from jaxstab.numerics.solve import solve_checked


class LSTD(Record):
    """Solve (A + ridge I) w = b, with A = mean(z (phi - g psi)^T) and b = mean(z r).

    The notation is that of `Transitions`, and z is each row's eligibility trace. At `trace=0`, z is
    phi, times the row's ratio for state values.
    """

    ridge: float = 0.0
    """The coefficient of the l2 penalty, which is added to the diagonal of the system's matrix."""
    trace: float = optional(default=0.0)
    """Lambda, the decay of the eligibility trace. Above 0 it needs a trajectory."""

    double_sampling: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.fields(self, ridge=checks.number, trace=checks.fraction)

    @property
    def needs_trajectory(self) -> bool:
        """Whether there is a trace."""
        return is_enabled(self.trace)

    def solve(
        self, data: Transitions, key: PRNGKeyArray | None, initial_weights: Array
    ) -> Solution:
        """Called by `fit`."""
        features, differences = eligible(self, data).T, td_columns(data)
        return solve_checked(
            matmul(features, differences.T) / len(data.reward),
            jnp.mean(features * data.reward[None], 1),
            jnp.mean(jnp.maximum(features**2, differences**2), 1),
            lambda: (features.T, differences.T),
            ridge=self.ridge,
            minimize=False,
        )


def eligible(lstd: LSTD, data: Transitions) -> Float[Array, "n d"]:
    """The trace z at each row."""
    if not lstd.needs_trajectory:
        return weighted(data.features, importance(data))

    def extend(trace: EligibilityTrace, row: Transitions) -> tuple[EligibilityTrace, Array]:
        decay = jnp.asarray(lstd.trace, row.features.dtype)
        trace = trace.after(row, row.features, decay, get_ratio(row))
        return trace, trace.vector

    return jax.lax.scan(extend, EligibilityTrace.empty(data.features[0]), data)[1]
