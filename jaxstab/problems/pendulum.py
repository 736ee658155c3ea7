"""The inverted pendulum, with Gymnasium's constants."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxstab.data.action_spaces import Box
from jaxstab.numerics import checks, keys
from jaxstab.numerics.record import static
from jaxstab.problems import simulator
from jaxstab.problems.episodic import EpisodicProblem
from jaxstab.problems.generative import Step
from jaxstab.problems.simulator import Behavior, Simulator

_GRAVITY, _SECONDS, _MAX_SPEED, _MAX_TORQUE = 10.0, 0.05, 8.0, 2.0


class Pendulum(EpisodicProblem):
    """Gymnasium's Pendulum-v1: swing a rod up and hold it there, with a torque from -2 to 2.

    The state is the cosine and sine of the angle from upright, and the angular velocity. Each step
    costs angle^2 + 0.1 velocity^2 + 0.001 torque^2, and only the time limit ends an episode.

    >>> import jax
    >>> reward, discount, states = Pendulum().step(jax.random.key(0), [[1, 0, 0]], [[2.0]])
    >>> [round(x, 3) for x in states[0].tolist()]
    [1.0, 0.015, 0.3]
    """

    discount: float = 0.99
    """Gamma."""
    time_limit: int = static(default=200)
    """The most steps of an episode. A truncated episode still bootstraps."""
    behavior_policy: Behavior = None
    """The policy that the data follow: uniform, or in Python a JAX function from a state to an
    action, which may take a `key` to add noise."""

    def __post_init__(self) -> None:
        checks.fields(self, discount=checks.fraction, time_limit=checks.integer)
        simulator.check_behavior(self, self._get_action_space())

    def sample_starts(self, key: PRNGKeyArray, num_samples: int) -> Float[Array, "n 3"]:
        """First states, at any angle and with a speed of up to 1."""
        turn, velocity = 2 * keys.uniform(key, (2, num_samples)) - 1
        return _build_states(jnp.pi * turn, velocity)

    def step(self, key: PRNGKeyArray, states: ArrayLike, actions: ArrayLike) -> Step:
        """The reward, the discount and the next state for each of [n, 3] states."""
        cos, sin, velocity = jnp.unstack(jnp.asarray(states, float), axis=1)
        torque = jnp.clip(jnp.asarray(actions, float).reshape(-1), -_MAX_TORQUE, _MAX_TORQUE)
        angle = jnp.arctan2(sin, cos)
        cost = angle**2 + 0.1 * velocity**2 + 0.001 * torque**2
        # The rod has a mass and a length of 1, and so a moment of inertia of 1/3.
        velocity += _SECONDS * 3 * (_GRAVITY / 2 * sin + torque)
        velocity = jnp.clip(velocity, -_MAX_SPEED, _MAX_SPEED)
        following = _build_states(angle + _SECONDS * velocity, velocity)
        return -cost, jnp.full_like(cost, self.discount), following

    def _get_action_space(self) -> Box:
        return Box(*np.array([[-_MAX_TORQUE], [_MAX_TORQUE]]))

    def _create_simulator(self) -> Simulator:
        undiscounted = dataclasses.replace(self, discount=1.0)  # A discount of 0 would terminate.
        return simulator.wrap_generative_model(undiscounted, self.time_limit)


def _build_states(angle: Array, velocity: Array) -> Float[Array, "n 3"]:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), velocity], 1)
