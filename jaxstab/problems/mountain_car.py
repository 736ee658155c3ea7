"""The mountain car of Moore (1990), with Gymnasium's constants."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxstab.numerics import keys
from jaxstab.numerics.record import static
from jaxstab.problems.classic import ClassicControl

_ENGINE, _GRAVITY, _TOP_SPEED = 0.001, 0.0025, 0.07
_WALL, _GOAL, _END = -1.2, 0.5, 0.6


class MountainCar(ClassicControl):
    """Gymnasium's MountainCar-v0: rock a weak car out of a valley.

    The state is its position and velocity, and the actions drive left (0), coast (1) and drive
    right (2). Each step pays -1, until the car reaches the position 0.5. Random actions almost
    never get there, so without a `behavior_policy` independent rows come from states that are
    uniform over all velocities, and all positions before the goal.
    """

    time_limit: int = static(default=200)
    """The most steps of an episode. A truncated episode still bootstraps."""

    _low: ClassVar[tuple[float, ...]] = _WALL, -_TOP_SPEED
    _high: ClassVar[tuple[float, ...]] = _END, _TOP_SPEED

    def action_count(self) -> int:
        return 3

    def sample_starts(self, key: PRNGKeyArray, num_samples: int) -> Array:
        position = 0.2 * keys.uniform(key, (num_samples,)) - 0.6
        return jnp.stack([position, jnp.zeros_like(position)], 1)

    def sample_states(self, key: PRNGKeyArray, num_samples: int) -> Array:
        if self._has_behavior():
            return super().sample_states(key, num_samples)
        along, speed = keys.uniform(key, (2, num_samples))
        return jnp.stack([_WALL + (_GOAL - _WALL) * along, _TOP_SPEED * (2 * speed - 1)], 1)

    def _move(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        position, velocity = jnp.unstack(states, axis=1)
        force = _ENGINE * (actions.astype(states.dtype) - 1) - _GRAVITY * jnp.cos(3 * position)
        velocity = jnp.clip(velocity + force, -_TOP_SPEED, _TOP_SPEED)
        position = jnp.clip(position + velocity, _WALL, _END)
        velocity = jnp.where(position <= _WALL, jnp.maximum(velocity, 0), velocity)
        ends = (position >= _GOAL) & (velocity >= 0)
        return -jnp.ones_like(position), ends, jnp.stack([position, velocity], 1)
