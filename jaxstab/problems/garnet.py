"""Random finite MDPs."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstab.data.features import Features, OneHot, check_features, encode
from jaxstab.numerics import checks, memory
from jaxstab.numerics.record import static
from jaxstab.problems.dynamics import Dynamics
from jaxstab.problems.modeled import ModeledProblem


class Garnet(ModeledProblem):
    """A random MDP in which each state and action leads to a few states.

    Their probabilities are uniform on the simplex, and each pair's reward is uniform on [0, 1).
    The data, the start and the target policy are uniform.
    """

    num_states: int = static(default=20)
    """The number of states."""
    num_actions: int = static(default=2)
    """The number of actions."""
    branching: int = static(default=3)
    """How many states each state and action can lead to."""
    instance: int = static(default=0)
    """Which random MDP this is. Every seed of a sweep sees the same one."""
    discount: float = 0.9
    """Gamma."""
    features: Features = static(default=OneHot())
    """A basis, or in Python a function of one state's index."""

    def __post_init__(self) -> None:
        checks.fields(self, num_states=checks.integer, num_actions=checks.integer)
        checks.fields(
            self,
            branching=functools.partial(checks.integer, high=self.num_states),
            instance=functools.partial(checks.integer, low=0),
            discount=checks.endless_discount,
            features=check_features,
        )
        # Successors are drawn by sorting a table of every pair and every state.
        size = 16 * self.num_states**2 * self.num_actions
        memory.require(size, f"A Garnet of {self.num_states:,} states", "lower num_states")
        self._check_inherited_fields()

    def _dynamics(self) -> Dynamics:
        # NumPy promises that the legacy generator's draws never change.
        random = np.random.RandomState(self.instance)
        pairs = self.num_states, self.num_actions
        shape = (*pairs, self.branching)
        following = random.rand(*pairs, self.num_states).argsort(-1)[..., : self.branching]
        return Dynamics(
            probability=jnp.asarray(random.dirichlet(np.ones(self.branching), pairs), float),
            next_state=jnp.asarray(following, jnp.int32),
            reward=jnp.asarray(np.broadcast_to(random.rand(*pairs, 1), shape), float),
            discount=jnp.full(shape, self.discount, float),
            start=jnp.full(self.num_states, 1 / self.num_states, float),
        )

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        return encode(self.features, self.grid(), 0, self.num_states - 1)[states]
