"""The random walk on which off-policy rules are usually compared."""

import dataclasses
import functools
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxstab.data.features import Features, check_features, encode
from jaxstab.numerics import checks
from jaxstab.numerics.record import static
from jaxstab.problems.dynamics import Dynamics, PolicyTable
from jaxstab.problems.modeled import ModeledProblem

FEATURES = "tabular", "inverted", "dependent"


class RandomWalk(ModeledProblem):
    """States in a row, as in Sutton et al. (2009) and Ghiassian et al. (2020).

    An episode starts in the middle. It ends off the left, by action 0, with a reward of -1, or off
    the right, by action 1, with +1. The data follow the behavior policy's visits.

    The three named sets of features have norm 1. Tabular features are one-hot, and inverted ones
    swap the zeros and ones. The dependent ones of five states are (1, 0, 0), (1, 1, 0), (1, 1, 1),
    (0, 1, 1) and (0, 0, 1), scaled, and cannot represent the true values.

    >>> RandomWalk().state_values().round(6).tolist()
    [-0.269173, 0.218045, 0.542857, 0.759398, 0.903759]
    """

    num_states: int = static(default=5)
    """An odd number; 5 and 19 are the published ones."""
    features: Literal["tabular", "inverted", "dependent"] | Features = static(default="tabular")
    """One of the named sets, a basis, or in Python a function of one state's index."""
    rightward: float = 0.6
    """The probability with which the target policy goes right."""
    discount: float = 1.0
    """Gamma."""
    _: dataclasses.KW_ONLY
    action_values: bool = static(default=False)
    """Whether the weights describe Q, with a block of features for each action, or V."""
    behavior_policy: ArrayLike | str | None = "uniform"

    def __post_init__(self) -> None:
        checks.fields(self, num_states=functools.partial(checks.integer, low=3, high=9999))
        checks.fields(self, rightward=checks.fraction, discount=checks.fraction)
        if self.num_states % 2 == 0:
            raise ValueError(f"num_states must be odd, to have a middle, got {self.num_states}.")
        if isinstance(self.features, str):
            checks.choice("features", self.features, FEATURES)
        else:
            checks.fields(self, features=check_features)
        self._check_inherited_fields()

    def _may_end(self) -> bool:
        return True

    def _dynamics(self) -> Dynamics:
        state, action, _ = np.indices((self.num_states, 2, 1))
        aimed = state + 2 * action - 1
        following = aimed.clip(0, self.num_states - 1)
        return Dynamics(
            probability=jnp.ones(state.shape),
            next_state=jnp.asarray(following, jnp.int32),
            reward=jnp.asarray(aimed - following, float),
            discount=jnp.where(aimed == following, jnp.asarray(self.discount, float), 0),
            start=jnp.asarray(np.arange(self.num_states) == self.num_states // 2, float),
        )

    def _policy(self) -> PolicyTable:
        probabilities = jnp.array([1 - self.rightward, self.rightward], float)
        return jnp.tile(probabilities, (self.num_states, 1))

    def _data_distribution(self) -> Float[Array, " S"]:
        return self._behavior_visits()

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        size, half = self.num_states, self.num_states // 2 + 1
        if not isinstance(self.features, str):
            return encode(self.features, self.grid(), 0, size - 1)[states]
        table = 1 - np.eye(size) if self.features == "inverted" else np.eye(size)
        if self.features == "dependent":
            table = np.tri(size, half) - np.tri(size, half, -half)
        return jnp.asarray(table / np.linalg.norm(table, axis=1, keepdims=True), float)[states]
