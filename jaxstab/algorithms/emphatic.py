"""Emphatic TD(lambda) (Sutton, Mahmood and White, 2016)."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxstab.algorithms.traces import EligibilityTrace, get_ratio
from jaxstab.data.transitions import td_error
from jaxstab.engine.rule import Iterative
from jaxstab.numerics import checks
from jaxstab.numerics.record import static

# The weights, the trace, and the previous row's rho g F, which carries over into the next F.
State = tuple[Float[Array, " d"], EligibilityTrace, Float[Array, ""]]


class EmphaticTD(Iterative):
    """Emphatic TD(lambda) for state values, which weights each update by the follow-on trace F.

    It is stable off-policy with one set of weights, and always needs a trajectory, taken in order.
    In the notation of `Transitions`, let e = r + g psi.w - phi.w, rho be the ratio and z the trace.
    A prime marks the previous row, and g' is 0 on an episode's first row:

        F = rho' g' F + 1
        z = rho (g' lambda z + (lambda + (1 - lambda) F) phi)
        w = w + alpha e z

    >>> import jaxstab as js
    >>> rows = js.Transitions([[1.0]] * 2, [1.0] * 2, [0.5] * 2, [[1.0]] * 2, first=[True, False])
    >>> js.fit(js.EmphaticTD(step_size=0.5, num_updates=2), rows, order="sequential")
    Solution(OK: The fit succeeded. weights=[1.0625])
    """

    step_size: float = 0.05
    """The step size alpha."""
    trace: float = 0.0
    """Lambda, the decay of the eligibility trace."""
    num_updates: int = static(default=5000)
    """T, the number of updates in all."""

    needs_trajectory: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.fields(self, step_size=checks.number, trace=checks.fraction)
        checks.fields(self, num_updates=checks.integer)

    def init(self, weights: Float[Array, " d"]) -> State:
        return weights, EligibilityTrace.empty(weights), jnp.zeros((), weights.dtype)

    def step(self, state: State, row: Any, count: Int[Array, ""]) -> State:
        if row.action_values:
            raise ValueError(
                "EmphaticTD is for state values, and these rows are of action values: give the "
                "problem action_values=False. A log always has action values: use TD(trace=)."
            )
        (w, trace, carried), ratio = state, get_ratio(row)
        follow_on = jnp.where(row.first, 0, carried) + 1
        emphasis = self.trace + (1 - self.trace) * follow_on
        trace = trace.after(row, emphasis * row.features, self.trace, ratio)
        w = w - self.step_size * td_error(w, w, row) * trace.vector
        return w, trace, ratio * row.discount * follow_on

    def weights(self, state: State) -> Float[Array, " d"]:
        return state[0]
