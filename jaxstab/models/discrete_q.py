"""A function from an observation to the value of each discrete action, with the greedy policy."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.data import actions
from jaxstab.data.action_spaces import count_actions
from jaxstab.data.experience import Experience, require_discrete
from jaxstab.data.observations import unflattened
from jaxstab.models.declarations import SCORED
from jaxstab.models.functions import FunctionModel
from jaxstab.models.networks import Linear, Network, outputs
from jaxstab.numerics.reductions import every, max_abs


class DiscreteQModel(FunctionModel):
    """Functions of the observations in `Experience`, of which `value` gives the action values.

    A `Network` may mask an illegal action by giving it the value -inf.
    """

    @property
    def has_network(self) -> bool:
        return not isinstance(self.functions.get(SCORED), Linear)

    @property
    def _may_mask(self) -> bool:
        return isinstance(self.functions.get(SCORED), Network)

    def _count_outputs(self, name: str, rows: Experience) -> int:
        return count_actions(rows)

    def _check_outputs(self, name: str, shape: Any, rows: Experience) -> None:
        if shape != (count := count_actions(rows),):
            hint = " A problem of state values has one action." if count == 1 else ""
            raise ValueError(
                f"apply must give a value for each of the data's actions, an array of shape "
                f"({count},), but gave {shape}.{hint}"
            )

    def convert_rows(self, rows: Experience) -> Experience:
        require_discrete(rows)
        return super().convert_rows(rows)

    def accepts_rows(self, weights: Any, rows: Experience) -> Any:
        """False if the network masks a row's action, or every next action of a continuing row."""
        if not self._may_mask:
            return True
        values = self.q_values(weights, rows)
        best = self.action_values(weights, rows.next_observation).max(1)
        return every((values != -jnp.inf) & ((best != -jnp.inf) | (rows.discount == 0)))

    def action_values(
        self, weights: Any, observations: Any, legal: Array | None = None, *, training: bool = False
    ) -> Float[Array, "n actions"]:
        """Every action's value at each observation, and -inf where `legal` is false."""
        weights = weights[SCORED] if self.by_name else weights
        values = outputs(self.functions[SCORED], weights, observations, training=training)
        return actions.mask_illegal(values, legal)

    def q_values(self, weights: Any, rows: Any, *, training: bool = False) -> Float[Array, " n"]:
        values = self.action_values(weights, rows.observation, training=training)
        return actions.gather_actions(values, rows.action)

    def next_state_values(self, weights: Any, rows: Any, chooser: Any = None) -> Float[Array, " n"]:
        next_states = rows.next_observation, rows.next_legal
        values = self.action_values(weights, *next_states)
        if chooser is not None:
            best = self.action_values(jax.lax.stop_gradient(chooser), *next_states).argmax(1)
            return actions.gather_actions(values, best)
        if self.backup == "max":
            return values.max(1)
        return actions.average_under_policy(rows.next_policy, values)

    def max_abs_value(self, weights: Any, rows: Experience) -> Float[Array, ""]:
        if not self.has_critic:
            return super().max_abs_value(weights, rows)

        def maximum(observations: Any, legal: Array | None, unused: Any = False) -> Array:
            values = self.action_values(weights, observations, legal)
            return max_abs(jnp.where((values == -jnp.inf) | unused, 0, values))

        following = maximum(rows.next_observation, rows.next_legal, rows.discount[:, None] == 0)
        return jnp.maximum(maximum(rows.observation, rows.legal), following)

    def decode_points(self, features: Float[Array, "m d"], rows: Experience) -> Experience:
        """A point's action is its nonzero block. Points that are all zeros cycle the actions."""
        action_count = count_actions(rows)
        blocks = jnp.asarray(features).reshape(len(features), action_count, -1)
        cycled = jax.nn.one_hot(jnp.arange(len(features)) % action_count, action_count)
        action = jnp.argmax(jnp.where(blocks.any(-1), 2, cycled), 1)
        observation = unflattened(blocks.sum(1), rows.observation)
        return dataclasses.replace(rows, observation=observation, action=action)

    def policy(self, weights: Any, observations: Any, legal: Array | None = None) -> Array:
        """The greedy policy, as one-hot rows."""
        return actions.greedy(self.action_values(weights, observations, legal))

    def select_actions(self, key: PRNGKeyArray, weights: Any, observations: Any) -> Array:
        return self.policy(weights, observations).argmax(1)
