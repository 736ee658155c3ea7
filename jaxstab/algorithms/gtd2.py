"""GTD2 (Sutton et al., 2009)."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxstab.data.transitions import Transitions, importance, td_error, weighted
from jaxstab.engine.rule import Iterative
from jaxstab.numerics import checks
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.record import static

# The weights, and h, whose product with the features estimates the TD error.
State = tuple[Float[Array, " d"], Float[Array, " d"]]


class GTD2(Iterative):
    """Gradient descent on the projected Bellman error, which converges off-policy. It has no trace.

    In the notation of `Transitions`, let e = r + g psi.w - phi.w. The correction's weights h start
    at 0, and rho is the row's ratio for state values, and otherwise 1:

        w = w + alpha rho (h.phi) (phi - g psi)
        h = h + eta alpha (rho e - h.phi) phi

    >>> import jaxstab as js
    >>> loop = js.Transitions(features=[[1.0]], reward=[1.0], discount=[0.5], next_features=[[1.0]])
    >>> js.fit(js.GTD2(step_size=0.5, num_updates=2), loop, order=[0, 0])
    Solution(OK: The fit succeeded. weights=[0.125])
    """

    step_size: float = 0.05
    """The step size alpha."""
    eta: float = 1.0
    """The correction's step size, as a multiple of alpha."""
    num_updates: int = static(default=5000)
    """T, the number of updates in all."""

    def __post_init__(self) -> None:
        checks.fields(self, step_size=checks.number, eta=checks.number, num_updates=checks.integer)

    def init(self, weights: Float[Array, " d"]) -> State:
        return weights, jnp.zeros_like(weights)

    def step(self, state: State, row: Transitions, count: Int[Array, ""]) -> State:
        (w, h), alpha, phi, ratio = state, self.step_size, row.features, importance(row)
        error, estimate = -td_error(w, w, row), matmul(phi, h)
        return (
            w + alpha * weighted(estimate, ratio) * (phi - row.discount * row.next_features),
            h + self.eta * alpha * (weighted(error, ratio) - estimate) * phi,
        )

    def weights(self, state: State) -> Float[Array, " d"]:
        return state[0]
