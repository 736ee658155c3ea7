"""The cart and pole of Barto, Sutton and Anderson (1983), with Gymnasium's constants."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxstab.numerics import keys
from jaxstab.problems.classic import ClassicControl

_GRAVITY, _PUSH, _SECONDS = 9.8, 10.0, 0.02
_POLE_MASS, _MASS, _HALF_LENGTH = 0.1, 1.1, 0.5
_TRACK, _MOST_TILT = 2.4, math.radians(12)


class CartPole(ClassicControl):
    """Gymnasium's CartPole-v1: keep a pole upright by pushing its cart left (0) or right (1).

    The state is the cart's position and velocity, and the pole's angle and angular velocity. Each
    step pays 1, until the cart is 2.4 from the center or the pole tilts by 12 degrees. Independent
    rows come from the states that the behavior policy visits.

    >>> import jax
    >>> reward, discount, states = CartPole().step(jax.random.key(0), [[0, 0, 0, 0]], [1])
    >>> [round(x, 3) for x in states[0].tolist()]
    [0.0, 0.195, 0.0, -0.293]
    """

    _low: ClassVar[tuple[float, ...]] = -_TRACK, -3.0, -_MOST_TILT, -3.5
    _high: ClassVar[tuple[float, ...]] = _TRACK, 3.0, _MOST_TILT, 3.5

    def action_count(self) -> int:
        return 2

    def sample_starts(self, key: PRNGKeyArray, num_samples: int) -> Array:
        return 0.1 * keys.uniform(key, (num_samples, 4)) - 0.05

    def _move(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        _, velocity, angle, spin = jnp.unstack(states, axis=1)
        sin, cos, moment = jnp.sin(angle), jnp.cos(angle), _POLE_MASS * _HALF_LENGTH
        drive = (jnp.where(actions == 1, _PUSH, -_PUSH) + moment * spin**2 * sin) / _MASS
        inertia = _HALF_LENGTH * (4 / 3 - _POLE_MASS / _MASS * cos**2)
        turning = (_GRAVITY * sin - drive * cos) / inertia
        rates = velocity, drive - moment / _MASS * turning * cos, spin, turning
        following = states + _SECONDS * jnp.stack(rates, 1)
        ends = (jnp.abs(following[:, 0]) > _TRACK) | (jnp.abs(following[:, 2]) > _MOST_TILT)
        return jnp.ones_like(angle), ends, following
