"""An actor for continuous actions, and any critics, which read the action."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.data.action_spaces import get_action_space, is_continuous
from jaxstab.data.experience import Experience
from jaxstab.data.observations import StateAction
from jaxstab.models.declarations import ACTOR, SCORED, SECOND_CRITIC, STATE_VALUE
from jaxstab.models.functions import FunctionModel
from jaxstab.models.networks import Network, outputs
from jaxstab.numerics.programs import find_last_operations, trace_inlined
from jaxstab.numerics.reductions import max_abs


class ContinuousModel(FunctionModel):
    """The model of a rule for continuous actions. Its rows' actions are scaled to [-1, 1].

    `actor` and `state_value` read an observation, and every other network an action too.
    """

    learns_policy: ClassVar[bool] = True

    def get_inputs(self, name: str, rows: Experience) -> Any:
        reads_action = name not in (ACTOR, STATE_VALUE)
        return StateAction(rows.observation, rows.action) if reads_action else rows.observation

    def _count_outputs(self, name: str, rows: Experience) -> int:
        return rows.action.shape[1] if name == ACTOR else 1

    def _is_checked(self, name: str) -> bool:
        return name in (ACTOR, SCORED, SECOND_CRITIC, STATE_VALUE)

    def _check_outputs(self, name: str, shape: Any, rows: Experience) -> None:
        count = self._count_outputs(name, rows)
        if shape != (count,) and (shape, count) != ((), 1):
            expected = "a number for each dimension of an action" if name == ACTOR else "one number"
            raise ValueError(
                f"The network {name!r} must give {expected}, an array of shape ({count},), but "
                f"gave {shape}."
            )

    def convert_rows(self, rows: Experience) -> Experience:
        if not is_continuous(rows):
            raise ValueError(
                "The algorithm is for continuous actions, and these are discrete: use IQL, BC, CQL "
                "or TD. If a log's actions are quantities, set action_type='continuous' "
                "(--action-type continuous)."
            )
        widths = [float(high > low) for low, high in zip(*rows.action_bounds, strict=True)]
        if rows.action_bounds != (unit := (tuple(0 - x for x in widths), tuple(widths))):
            action = jnp.clip(get_action_space(rows).scale(rows.action), -1, 1)
            rows = dataclasses.replace(rows, action=action, action_bounds=unit)
        return super().convert_rows(rows)

    def pair(self, observations: Any, actions: Array, rows: Experience) -> StateAction:
        """A critic's input for an actor's actions, which are 0 where the rows' are constant."""
        if not all(is_varied := rows.action_bounds[1]):
            actions = actions * jnp.asarray([is_varied], actions.dtype)
        return StateAction(observations, actions)

    def evaluate(self, name: str, weights: Any, inputs: Any, *, training: bool = False) -> Array:
        """The one output of the network `name` for each of a batch of inputs."""
        return outputs(self.functions[name], weights[name], inputs, training=training).reshape(-1)

    @property
    def critics(self) -> list[str]:
        """The names of the one or two critics."""
        return [name for name in (SCORED, SECOND_CRITIC) if name in self.functions]

    def evaluate_minimum(self, weights: Any, inputs: StateAction) -> Float[Array, " n"]:
        """The lower of the critics' values."""
        first, *others = (self.evaluate(name, weights, inputs) for name in self.critics)
        return jnp.minimum(first, *others) if others else first

    def q_values(self, weights: Any, rows: Any, *, training: bool = False) -> Float[Array, " n"]:
        return self.evaluate(SCORED, weights, self.get_inputs(SCORED, rows), training=training)

    def next_state_values(self, weights: Any, rows: Any, chooser: Any = None) -> Float[Array, " n"]:
        action = self.policy(weights, rows.next_observation)
        return self.evaluate_minimum(weights, self.pair(rows.next_observation, action, rows))

    def max_abs_value(self, weights: Any, rows: Experience) -> Float[Array, ""]:
        if not self.has_critic:
            return super().max_abs_value(weights, rows)
        following = jnp.where(rows.discount > 0, self.next_state_values(weights, rows), 0)
        return jnp.maximum(max_abs(self.q_values(weights, rows)), max_abs(following))

    def policy(
        self, weights: Any, observations: Any, legal: Array | None = None, *, training: bool = False
    ) -> Float[Array, "n k"]:
        """tanh(actor(s)). An actor that itself ends in a tanh does not get a second one."""
        actor = self.functions[ACTOR]
        result = outputs(actor, weights[ACTOR], observations, training=training)
        result = result.reshape(len(result), -1)
        if isinstance(actor, Network) and _ends_in_tanh(actor, weights[ACTOR], observations):
            return result
        return jnp.tanh(result)

    def select_actions(self, key: PRNGKeyArray, weights: Any, observations: Any) -> Array:
        return self.policy(weights, observations)


def _ends_in_tanh(actor: Network, weights: Any, observations: Any) -> bool:
    """Whether the actor's last step is a tanh. Raise if it then scales that to other units."""

    def call(weights: Any, observations: Any) -> Array:
        return outputs(actor, weights, observations)

    names = find_last_operations(trace_inlined(call, weights, observations).jaxpr)
    match [name for name in names if name not in ("clamp", "max", "min")]:
        case ["tanh", *_]:
            return True
        case ["mul", "tanh", *_] | ["add", "mul", "tanh", *_]:
            raise ValueError(
                "The actor ends in a scaled tanh, and networks see actions from -1 to 1, whatever "
                "their bounds: remove the scaling."
            )
    return False
