"""TD with regularized corrections (Ghiassian et al., 2020), and TDC (Sutton et al., 2009)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxstab.algorithms import traces
from jaxstab.data.transitions import Transitions, importance, td_error, weighted
from jaxstab.engine.rule import Iterative
from jaxstab.numerics import checks
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.record import optional, static

# The weights; h, whose product with the features estimates the TD error; and any trace.
State = tuple[Any, ...]


class TDRC(Iterative):
    """Gradient TD, which converges off-policy without a target. At `beta=0` it is TDC.

    In the notation of `Transitions`, let e = r + g psi.w - phi.w. The correction's weights h start
    at 0, and z is the eligibility trace. At `trace=0`, z is phi, times the ratio for state values:

        w = w + alpha (e z - g (1 - lambda) (h.z) psi)
        h = h + eta alpha (e z - (h.phi) phi - beta h)

    >>> import jaxstab as js
    >>> loop = js.Transitions(features=[[1.0]], reward=[1.0], discount=[0.5], next_features=[[1.0]])
    >>> js.fit(js.TDRC(step_size=0.5, num_updates=2), loop, order=[0, 0])
    Solution(OK: The fit succeeded. weights=[0.75])
    """

    step_size: float = 0.05
    """The step size alpha."""
    beta: float = 1.0
    """The strength of the l2 penalty on the correction's weights; 0 gives TDC."""
    eta: float = 1.0
    """The correction's step size, as a multiple of alpha."""
    num_updates: int = static(default=5000)
    """T, the number of updates in all."""
    trace: float = optional(default=0.0)
    """Lambda, the decay of the eligibility trace. Above 0 it needs a trajectory, taken in order."""

    def __post_init__(self) -> None:
        checks.fields(self, step_size=checks.number, beta=checks.number, eta=checks.number)
        checks.fields(self, num_updates=checks.integer, trace=checks.fraction)

    @property
    def needs_trajectory(self) -> bool:
        """Whether there is a trace."""
        return traces.is_enabled(self.trace)

    def init(self, weights: Float[Array, " d"]) -> State:
        state = weights, jnp.zeros_like(weights)
        return (*state, traces.EligibilityTrace.empty(weights)) if self.needs_trajectory else state

    def step(self, state: State, row: Transitions, count: Int[Array, ""]) -> State:
        (w, h, *trace), alpha, phi = state, self.step_size, row.features
        trace = [x.after(row, phi, self.trace, traces.get_ratio(row)) for x in trace]
        z, error = (
            trace[0].vector if trace else weighted(phi, importance(row)),
            -td_error(w, w, row),
        )
        correction = row.discount * (1 - self.trace) * matmul(z, h)
        return (
            w + alpha * (error * z - correction * row.next_features),
            h + self.eta * alpha * (error * z - matmul(phi, h) * phi - self.beta * h),
            *trace,
        )

    def weights(self, state: State) -> Float[Array, " d"]:
        return state[0]
