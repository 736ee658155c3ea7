"""Optimal replacement, a control problem with a continuous state."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxstab.data.features import Features, OneHot, Polynomial, check_features, encode
from jaxstab.numerics import checks, keys
from jaxstab.numerics.record import static
from jaxstab.problems.dynamics import Dynamics
from jaxstab.problems.generative import GenerativeModel, Step
from jaxstab.problems.modeled import ModeledProblem

_MAX_WEAR, _WEAR_RATE, _UPKEEP, _PRICE = 10.0, 0.5, 4.0, 30.0
_NUM_CELLS = 201
_SPACING = _MAX_WEAR / (_NUM_CELLS - 1)


class Replacement(ModeledProblem):
    """A machine with wear x from 0 to 10 (after Munos and Szepesvari, 2008, Section 9).

    Action 0 keeps it, at a cost of 4x. Action 1 replaces it, at a cost of 30, and sets x to 0. The
    wear then grows by an exponential draw of mean 2, up to 10. The data, the start and the target
    policy are uniform.

    Algorithms see only samples of the continuous problem. The "exact" answers are those of a grid
    of 201 states, whose values are within 0.01 of the continuous ones.

    >>> problem = Replacement()
    >>> problem.threshold(problem.optimal_policy().argmax(1)).round(2).item()
    4.88
    """

    discount: float = 0.6
    """Gamma."""
    features: Features = static(default=Polynomial(4))
    """A basis, or in Python a function of the wear."""

    _finite: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.fields(self, discount=checks.endless_discount, features=check_features)
        if isinstance(self.features, OneHot):
            raise ValueError("features cannot be OneHot, since the wear is continuous: try Radial.")
        self._check_inherited_fields()

    def threshold(self, actions: ArrayLike) -> np.ndarray:
        """The least wear at which a policy replaces, or infinity if it never does.

        `actions` has an action for each state of `grid()` along its last axis, as the `policy` of
        `PolicyIteration` has.
        """
        replaces = np.asarray(actions) == 1
        if replaces.shape[-1:] != (_NUM_CELLS,):
            raise ValueError(f"actions must end in an axis of {_NUM_CELLS}, got {replaces.shape}.")
        return np.where(replaces.any(-1), _edges()[replaces.argmax(-1)], np.inf)

    def grid(self) -> Array:
        return jnp.asarray(np.linspace(0, _MAX_WEAR, _NUM_CELLS), float)

    def action_probabilities(self, states: Array) -> Float[Array, "n actions"]:
        return GenerativeModel.action_probabilities(self, states)

    def sample_states(self, key: PRNGKeyArray, num_samples: int) -> Array:
        if self._has_behavior():
            return self._states_at(
                keys.stream(key, "within"), super().sample_states(key, num_samples)
            )
        return _MAX_WEAR * keys.uniform(key, (num_samples,))

    def step(self, key: PRNGKeyArray, states: Array, actions: Int[Array, " n"]) -> Step:
        growth = -jnp.log1p(-keys.uniform(key, states.shape)) / _WEAR_RATE
        following = jnp.minimum(jnp.where(actions == 0, states, 0) + growth, _MAX_WEAR)
        reward = jnp.where(actions == 0, -_UPKEEP * states, -_PRICE)
        return reward, jnp.full(states.shape, self.discount, float), following

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        return encode(self.features, states, 0, _MAX_WEAR)

    def _dynamics(self) -> Dynamics:
        wear, shape = np.linspace(0, _MAX_WEAR, _NUM_CELLS), (_NUM_CELLS, 2, _NUM_CELLS)
        origin = np.stack([wear, np.zeros_like(wear)], 1)[..., None]
        beyond = np.exp(-_WEAR_RATE * np.maximum(np.append(_edges()[:-1], np.inf) - origin, 0))
        reward = np.stack([-_UPKEEP * wear, np.full_like(wear, -_PRICE)], 1)[..., None]
        return Dynamics(
            probability=jnp.asarray(-np.diff(beyond), float),
            next_state=jnp.broadcast_to(jnp.arange(_NUM_CELLS, dtype=jnp.int32), shape),
            reward=jnp.broadcast_to(jnp.asarray(reward, float), shape),
            discount=jnp.full(shape, self.discount, float),
            start=jnp.asarray(np.diff(_edges()) / _MAX_WEAR, float),
        )

    def _data_distribution(self) -> Float[Array, " S"]:
        return self._behavior_visits() if self._has_behavior() else self._dynamics().start

    def _rows_of(self, states: Array) -> Int[Array, " n"]:
        return jnp.round(states / _SPACING).astype(jnp.int32)

    def _approximation(self) -> str | None:
        return f"The constants are estimates, from a grid of {_NUM_CELLS} states."

    def _states_at(self, key: PRNGKeyArray, index: Int[Array, " n"]) -> Array:
        edges = jnp.asarray(_edges(), float)
        return edges[index] + keys.uniform(key, index.shape) * jnp.diff(edges)[index]


def _edges() -> np.ndarray:
    """The borders of the cells around the grid's states."""
    return np.clip((np.arange(_NUM_CELLS + 1) - 0.5) * _SPACING, 0, _MAX_WEAR)
