"""The chain walks of Lagoudakis and Parr (2003), Section 9.1."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstab.data.features import Features, Polynomial, Radial, check_features, encode
from jaxstab.numerics import checks, memory
from jaxstab.numerics.record import static
from jaxstab.problems.dynamics import Dynamics
from jaxstab.problems.modeled import ModeledProblem

# The rewarded states and the features of the published chains, by their length.
_PUBLISHED: dict[int, tuple[list[int], Features]] = {
    4: ([1, 2], Polynomial(2)),
    50: ([9, 40], Radial(10, width=4.0)),
}


class ChainWalk(ModeledProblem):
    """States 0, 1, ... in a row between two walls. Action 0 goes left and action 1 right.

    Leaving a marked state earns 1. These are 1 and 2 of four states, 9 and 40 of fifty, and
    otherwise the two ends. The data, the start and the target policy are uniform.

    >>> chain = ChainWalk(num_states=4)
    >>> chain.state_values(chain.optimal_policy()).round(6).tolist()
    [8.1, 9.1, 9.1, 8.1]
    """

    num_states: int = static(default=50)
    """The length of the chain; 4, 20 and 50 are the published ones."""
    discount: float = 0.9
    """Gamma."""
    success: float = 0.9
    """The probability that a move goes the chosen way, and not the other."""
    features: Features | None = static(default=None)
    """By default degree 2 on four states, ten Gaussians of width 4 on fifty, otherwise degree 4."""
    _: dataclasses.KW_ONLY
    action_values: bool = static(default=False)
    """Whether the weights describe V, as in the BRM paper, or Q, as in Lagoudakis and Parr's."""

    def __post_init__(self) -> None:
        checks.fields(
            self,
            num_states=functools.partial(checks.integer, low=2),
            discount=checks.endless_discount,
            success=checks.fraction,
        )
        memory.require(256 * self.num_states, f"{self.num_states:,} states", "lower num_states")
        if self.features is not None:
            checks.fields(self, features=check_features)
        self._check_inherited_fields()

    def _setting(self) -> tuple[list[int], Features]:
        return _PUBLISHED.get(self.num_states, ([0, self.num_states - 1], Polynomial(4)))

    def _dynamics(self) -> Dynamics:
        state, action, slips = np.indices((self.num_states, 2, 2))
        following = np.clip(state + np.where(action != slips, 1, -1), 0, self.num_states - 1)
        success = jnp.asarray(self.success, float)
        return Dynamics(
            probability=jnp.where(slips == 1, 1 - success, success),
            next_state=jnp.asarray(following, jnp.int32),
            reward=jnp.asarray(np.isin(state, self._setting()[0]), float),
            discount=jnp.full(state.shape, self.discount, float),
            start=jnp.full(self.num_states, 1 / self.num_states, float),
        )

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        features = self._setting()[1] if self.features is None else self.features
        return encode(features, self.grid(), 0, self.num_states - 1)[states]
