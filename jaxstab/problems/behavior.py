"""The behavior policy of a problem whose dynamics are known as tables, and its trajectories."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxstab.numerics import checks, keys
from jaxstab.numerics.record import optional
from jaxstab.problems import walks
from jaxstab.problems.dynamics import Dynamics, PolicyTable
from jaxstab.problems.generative import UNCOVERED, GenerativeModel, Step


class TabulatedModel(GenerativeModel, kw_only=True):
    """A `GenerativeModel` that samples from the tables of its `Dynamics`."""

    behavior_policy: ArrayLike | str | None = optional(default=None)
    """The policy that picks the data's actions and decides which states they visit: uniform, or in
    Python probabilities of shape [actions] or [states, actions]."""
    time_limit: int | None = optional(default=None, static=True)
    """The most steps of an episode, in a trajectory or a return. A truncated row bootstraps."""

    def _dynamics(self) -> Dynamics:
        raise NotImplementedError

    def _states_at(self, key: PRNGKeyArray, index: Int[Array, " n"]) -> Array:
        """Map table indices to states. A continuous problem draws a state within each cell."""
        return index

    def _rows_of(self, states: Array) -> Int[Array, " n"]:
        """Map states to their indices in the tables."""
        return states

    def _named_policies(self) -> dict[str, Any]:
        """The probability of each action under the behavior policies that have a name."""
        return {"uniform": np.full(self.action_count(), 1 / self.action_count())}

    def _may_end(self) -> bool:
        """Whether a transition can end an episode."""
        return False

    def _behavior(self) -> PolicyTable:
        return self.behavior_probabilities(self.grid())

    def _behavior_visits(self) -> Float[Array, " S"]:
        return self._dynamics().long_run_visits(self._behavior(), self.time_limit)

    def _has_behavior(self) -> bool:
        overridden = type(self).behavior_probabilities is not TabulatedModel.behavior_probabilities
        return overridden or self.behavior_policy is not None

    def _limit(self) -> int | None:
        return self.time_limit

    def _walk(self, key: PRNGKeyArray, starts: Array) -> walks.Walk:
        if type(self).step is not TabulatedModel.step:
            return super()._walk(key, starts)
        return walks.walk_tables(self._dynamics(), self._behavior(), starts, key, self.time_limit)

    def action_count(self) -> int:
        return self._dynamics().probability.shape[1]

    def grid(self) -> Array:
        return jnp.arange(len(self._dynamics().start), dtype=jnp.int32)

    def behavior_probabilities(self, states: Array) -> Float[Array, "n actions"]:
        if (given := self.behavior_policy) is None:
            return super().behavior_probabilities(states)
        table = jnp.asarray(
            self._named_policies()[given] if isinstance(given, str) else given, float
        )
        return table[self._rows_of(states)] if table.ndim > 1 else jnp.tile(table, (len(states), 1))

    def sample_starts(self, key: PRNGKeyArray, num_samples: int) -> Array:
        index = keys.categorical(key, num_samples, self._dynamics().start)
        return self._states_at(keys.stream(key, "within"), index)

    def step(self, key: PRNGKeyArray, states: Array, actions: Int[Array, " n"]) -> Step:
        dynamics, index = self._dynamics(), self._draw_outcomes(key, states, actions)
        reward, discount, following = dynamics.reward, dynamics.discount, dynamics.next_state
        return reward.ravel()[index], discount.ravel()[index], following.ravel()[index]

    def _draw_outcomes(self, key: PRNGKeyArray, states: Array, actions: Array) -> Int[Array, " n"]:
        """Each step's outcome, as a flat index into the tables."""
        probability = self._dynamics().probability
        _, count, outcomes = probability.shape
        row = states * count + actions
        return row * outcomes + keys.from_rows(key, probability.reshape(-1, outcomes), row)

    def _checked_behavior(self) -> Any:
        """Validate `behavior_policy`, and return its name or its table [states, actions].

        The policy must take every action that the target policy does. At a terminal state no action
        matters, so there it is made uniform.
        """
        given, dynamics = self.behavior_policy, self._dynamics()
        if isinstance(given, str):
            checks.choice("behavior_policy", given, list(self._named_policies()))
        table = checks.real(
            "behavior_policy", self._named_policies()[given] if isinstance(given, str) else given
        )
        shape = dynamics.probability.shape[:2]
        if table.shape not in (shape, shape[1:]):
            raise ValueError(
                f"behavior_policy must have shape {shape} or {shape[1:]}, got {table.shape}."
            )
        terminal = ~np.any(
            (dynamics.probability > 0) & ((dynamics.discount > 0) | (dynamics.reward != 0)), (1, 2)
        )
        table = np.where(np.asarray(terminal)[:, None], 1 / shape[1], table)
        table = checks.distribution("behavior_policy", table, shape)
        if (
            missing := (np.asarray(self.action_probabilities(self.grid())) > 0) & (table == 0)
        ).any():
            state, action = np.argwhere(missing)[0]
            raise ValueError(f"With action {action} in state {state}, {UNCOVERED}")
        return given if isinstance(given, str) else table
