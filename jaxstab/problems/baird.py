"""Baird's counterexample, on which off-policy TD diverges."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstab.numerics import checks
from jaxstab.numerics.record import static
from jaxstab.problems.dynamics import Dynamics, PolicyTable
from jaxstab.problems.modeled import ModeledProblem


class Baird(ModeledProblem, kw_only=True):
    """Seven equally weighted states, eight weights and no reward (Sutton and Barto, Section 11.2).

    Action 0 leads to one of the first six states at random. Action 1, which the target policy
    always takes, leads to the seventh. Every true value is 0. `behavior_policy="textbook"` is the
    book's, which takes action 1 one time in seven.
    """

    discount: float = 0.99
    """Gamma."""
    action_values: bool = static(default=False)
    """Whether the weights describe Q, with a block of features for each action, or V."""

    def __post_init__(self) -> None:
        checks.fields(self, discount=checks.endless_discount)
        self._check_inherited_fields()

    def _named_policies(self) -> dict[str, Any]:
        return super()._named_policies() | {"textbook": np.array([6, 1]) / 7}

    def _dynamics(self) -> Dynamics:
        shape = (7, 2, 6)
        following = np.broadcast_to([np.arange(6), np.full(6, 6)], shape)
        return Dynamics(
            probability=jnp.full(shape, 1 / 6, float),
            next_state=jnp.asarray(following, jnp.int32),
            reward=jnp.zeros(shape),
            discount=jnp.full(shape, self.discount, float),
            start=jnp.full(7, 1 / 7, float),
        )

    def _policy(self) -> PolicyTable:
        return jnp.tile(jnp.array([0.0, 1.0]), (7, 1))

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        table = np.column_stack([np.diag([2] * 6 + [1]), [1] * 6 + [2]])
        return jnp.asarray(table, float)[states]

    def initial_weights(self) -> Float[Array, " d"]:
        """The initial weights in Sutton and Barto's example, from which studies start a rule."""
        return jnp.tile(jnp.array([1.0, 1, 1, 1, 1, 1, 10, 1]), 2 if self.action_values else 1)
