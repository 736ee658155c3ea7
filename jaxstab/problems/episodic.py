"""The base of the problems that are known only by running their episodes."""

import functools
import typing
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxstab.data.action_spaces import Box, Discrete
from jaxstab.data.experience import Experience
from jaxstab.data.observation_transforms import ObservationTransform, RangeEncoder
from jaxstab.numerics.record import Record
from jaxstab.problems import simulator
from jaxstab.problems.generative import draw_within_memory
from jaxstab.problems.simulator import Behavior, Simulator


class Simulated(Record):
    """Base of an environment in which a policy can act, with either kind of action."""

    def _get_action_space(self) -> Box | Discrete:
        raise NotImplementedError

    def _create_simulator(self) -> Simulator:
        """The environment as a `Simulator`, whose discrete actions count from 0."""
        raise NotImplementedError

    def _get_discrete_range(self, kind: str) -> tuple[Any, int] | None:
        """The first value and the size of the "action" or "observation" space, if discrete."""
        return None


class EpisodicProblem(Simulated):
    """Base of a problem whose rows come from rollouts. A subclass declares the two fields."""

    if typing.TYPE_CHECKING:

        @property
        def discount(self) -> float: ...

        @property
        def behavior_policy(self) -> Behavior: ...

    def sample(self, key: PRNGKeyArray, num_samples: int) -> Experience:
        """Independent transitions from the states that the behavior policy visits."""
        return draw_within_memory(self._sample, key, num_samples, False)

    def sample_trajectory(self, key: PRNGKeyArray, num_samples: int) -> Experience:
        """Consecutive transitions of the behavior policy, with `first`."""
        return draw_within_memory(self._sample, key, num_samples, True)

    def _described_apart(self) -> dict[str, Any]:
        space = self._get_action_space()
        return {"action_bounds": (space.low, space.high)} if isinstance(space, Box) else {}

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def _sample(self, key: PRNGKeyArray, size: int, consecutive: bool) -> Experience:
        space, behavior = self._get_action_space(), self.behavior_policy
        draw = simulator.draw_consecutive if consecutive else simulator.draw_independent
        steps = draw(
            self._create_simulator(), simulator.create_behavior(behavior, space), key, size
        )
        actions: dict[str, Any]
        if isinstance(space, Box):
            actions = {"action_bounds": (space.low, space.high)}
        else:
            policy = simulator.evaluate_behavior(behavior, steps.next_observation, space.count)
            actions = {"next_policy": policy}
        transform = get_transform(self)
        return Experience(
            transform.apply(steps.observation, linear=False),
            steps.action,
            steps.reward,
            jnp.where(steps.terminated, 0, jnp.asarray(self.discount, float)),
            transform.apply(steps.next_observation, linear=False),
            first=steps.first if consecutive else None,
            **actions,
        )


def get_action_space(problem: Simulated) -> Box | Discrete:
    """The environment's actions."""
    return problem._get_action_space()


def create_simulator(problem: Simulated) -> Simulator:
    """The environment as a `Simulator`, whose discrete actions count from 0."""
    return problem._create_simulator()


def get_first_action(problem: Simulated) -> Any:
    """The environment's lowest discrete action, which a learner knows as action 0."""
    return (problem._get_discrete_range("action") or [None])[0]


def get_transform(problem: Simulated) -> ObservationTransform:
    """The transform that makes discrete observations one-hot, and leaves others unchanged."""
    if (discrete := problem._get_discrete_range("observation")) is None:
        return ObservationTransform()
    return ObservationTransform(RangeEncoder(discrete[0].item(), discrete[1]))
