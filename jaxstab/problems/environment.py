"""`Environment`: an environment that is written in JAX, as a problem."""

import dataclasses
from typing import Any

from jaxstab.data.action_spaces import Box, Discrete, check_bounds
from jaxstab.numerics import checks
from jaxstab.numerics.record import DERIVED, STATIC, static
from jaxstab.problems import functional, simulator
from jaxstab.problems.episodic import EpisodicProblem, get_first_action
from jaxstab.problems.simulator import Behavior, Simulator


class _DefaultLimit(int):
    """A time limit that came from `params`, and so follows them when they are replaced."""


class Environment(EpisodicProblem):
    """An environment in gymnax's or Gymnasium's functional interface, with either kind of action.

    A discrete observation, or a Box of one bounded integer, is seen as a one-hot vector, and any
    other as it is.

    Attributes:
        env: The environment, or the pair that `gymnax.make` returns.
        params: The environment's parameters, if not its default ones.
        discount: Gamma.
        time_limit: The most steps of an episode; by default gymnax's `max_steps_in_episode`.
            Gymnasium's functional environments have no limit, so they need one here.
        behavior_policy: The policy that the data follow, which is the target policy too. It is
            uniform, or the actions' probabilities, or a JAX function from an observation to those.
            For a Box the function gives an action, and may take a `key` to add noise.
    """

    env: Any = static()
    params: Any = None
    _: dataclasses.KW_ONLY
    discount: float = 0.99
    time_limit: int | None = static(default=None)
    behavior_policy: Behavior = None
    # The bounds of a Box may come from `params`, which are traced in a sweep.
    _bounds: Any = dataclasses.field(
        init=False, default=None, repr=False, metadata=DERIVED | STATIC
    )

    def __post_init__(self) -> None:
        if isinstance(self.env, tuple) and len(self.env) == 2 and self.params is None:
            vars(self).update(env=self.env[0], params=self.env[1])
        functional.check_interface(self.env)
        if is_default := isinstance(self.time_limit, _DefaultLimit | None):
            vars(self)["time_limit"] = functional.get_gymnax_time_limit(self.env, self.params)
        if self.time_limit is None:
            raise ValueError(
                f"{type(self.env).__name__} has no time limit of its own: give one, as in "
                "Environment(env, time_limit=500)."
            )
        checks.fields(self, discount=checks.fraction, time_limit=checks.integer)
        if is_default:
            vars(self)["time_limit"] = _DefaultLimit(self.time_limit)
        space = functional.get_action_space(self.env, self.params)
        if isinstance(space, Box):
            vars(self)["_bounds"] = check_bounds((space.low, space.high))
        simulator.check_behavior(self, space)

    def action_count(self) -> int:
        """The number of discrete actions."""
        if not isinstance(space := self._get_action_space(), Discrete):
            raise ValueError(f"{type(self.env).__name__}'s actions are continuous.")
        return space.count

    def _get_action_space(self) -> Box | Discrete:
        if self._bounds is None:
            return functional.get_action_space(self.env, self.params)
        return Box(*self._bounds)

    def _create_simulator(self) -> Simulator:
        assert self.time_limit is not None
        return functional.as_simulator(
            self.env, self.params, get_first_action(self), self.time_limit
        )

    def _get_discrete_range(self, kind: str) -> Any:
        return functional.get_discrete_range(self.env, self.params, kind)
