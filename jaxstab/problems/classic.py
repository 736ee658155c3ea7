"""What the classic control problems share."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxstab.data.action_spaces import Discrete
from jaxstab.data.features import Features, OneHot, check_features, encode
from jaxstab.numerics import checks
from jaxstab.numerics.record import static
from jaxstab.problems import simulator
from jaxstab.problems.generative import GenerativeModel, Step
from jaxstab.problems.simulator import Behavior, Simulator


class ClassicControl(GenerativeModel):
    """Base of the problems with deterministic dynamics and a small continuous state."""

    discount: float = 0.99
    """Gamma."""
    features: Features | None = static(default=None)
    """A basis, or in Python a function of the state; by default the state as it is."""
    time_limit: int = static(default=500)
    """The most steps of an episode. A truncated episode still bootstraps."""
    behavior_policy: Behavior = None
    """The policy that the data follow, which is the target policy too: uniform, or in Python the
    actions' probabilities, or a JAX function from a state to those."""

    # The range of each coordinate, to which a basis is scaled.
    _low: ClassVar[tuple[float, ...]]
    _high: ClassVar[tuple[float, ...]]

    def __post_init__(self) -> None:
        checks.fields(self, discount=checks.fraction, time_limit=checks.integer)
        checks.fields(self, action_values=checks.flag)
        simulator.check_behavior(self, Discrete(self.action_count()))
        if self.features is not None and isinstance(
            check_features("features", self.features), OneHot
        ):
            raise ValueError(
                "features cannot be OneHot, since the state is continuous: try Radial."
            )

    def _move(self, states: Array, actions: Array) -> tuple[Array, Bool[Array, " n"], Array]:
        """The reward, whether the episode terminates, and the next state."""
        raise NotImplementedError

    def _limit(self) -> int:
        return self.time_limit

    def _has_behavior(self) -> bool:
        return self.behavior_policy is not None

    def step(self, key: PRNGKeyArray, states: Array, actions: Int[Array, " n"]) -> Step:
        reward, ends, following = self._move(jnp.asarray(states, float), jnp.asarray(actions))
        return reward, jnp.where(ends, 0, jnp.asarray(self.discount, float)), following

    def sample_states(self, key: PRNGKeyArray, num_samples: int) -> Array:
        policy = simulator.sample_from(self.behavior_probabilities)
        return simulator.draw_independent(
            create_simulator(self), policy, key, num_samples
        ).observation

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        if self.features is None:
            return jnp.asarray(states, float)
        return encode(self.features, states, self._low, self._high)

    def action_probabilities(self, states: Array) -> Float[Array, "n actions"]:
        return simulator.evaluate_behavior(self.behavior_policy, states, self.action_count())

    def behavior_probabilities(self, states: Array) -> Float[Array, "n actions"]:
        return self.action_probabilities(states)


def create_simulator(problem: ClassicControl) -> Simulator:
    """The problem as a `Simulator`.

    `wrap_generative_model` reads a discount of 0 as termination, so the discount is set to 1 in
    case the user chose 0.
    """
    undiscounted = dataclasses.replace(problem, discount=1.0)
    return simulator.wrap_generative_model(undiscounted, problem.time_limit)
