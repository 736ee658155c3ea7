"""A large sample of a small finite problem, held as counts of its distinct rows.

A least-squares fit and its residual depend on the data only through means of terms that are
quadratic in a row. So one row, scaled by the square root of its count, stands for all its copies,
and only the cost of sampling grows with n.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.data.transitions import Transitions, pair
from jaxstab.numerics import keys
from jaxstab.numerics.linear import action_blocks
from jaxstab.problems.dynamics import Dynamics
from jaxstab.problems.generative import PolicyFunction, Step, simulated
from jaxstab.problems.modeled import KnownModel, ModeledProblem


class _OutcomeIndexProblem(ModeledProblem):
    """A problem whose reward is the outcome's flat index in the tables of `dynamics`.

    Sampling it shows which outcome each draw took, without building the real features.
    """

    dynamics: Dynamics

    def _dynamics(self) -> Dynamics:
        return self.dynamics

    def step(self, key: PRNGKeyArray, states: Array, actions: Array) -> Step:
        return self._draw_outcomes(key, states, actions), *super().step(key, states, actions)[1:]

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        return jnp.ones((len(states), 1))


def is_counting_cost_effective(known: KnownModel, size: int, *, double: bool) -> bool:
    """Whether `draw_counted` applies, and would at least halve a sample of `size` rows.

    It applies to a problem that has no behavior policy and samples from its tables alone.
    """
    inherited = "step", "sample", "sample_pairs"
    if known.has_behavior or any(
        getattr(type(known.problem), name) is not getattr(ModeledProblem, name)
        for name in inherited
    ):
        return False
    return 2 * _shape(known, double)[0] <= size


def draw_counted(
    known: KnownModel, key: PRNGKeyArray, states: Array, *, double: bool, every_action: bool
) -> Callable[[PolicyFunction], Any]:
    """Like `simulated`, with the same draws, but with one scaled row for each possible row."""
    problem = known.problem
    dynamics, grid = known.dynamics(), problem.grid()
    numbered = _OutcomeIndexProblem(dynamics, action_values=problem.action_values)
    drawn = simulated(numbered, key, states, double=double, every_action=every_action)
    cells, choices = _shape(known, double)
    seen, cell = problem.state_features(grid), jnp.arange(cells, dtype=jnp.int32)

    def under(policy: PolicyFunction) -> Any:
        indices = drawn(policy).reward
        if double:
            indices = indices[:, 0] * choices + lax.rem(indices[:, 1], np.int32(choices))
        counts = jnp.zeros(cells, jnp.int32).at[indices].add(1, **keys.IN_BOUNDS)
        scale = jnp.sqrt(counts.astype(float) * (cells / len(states)))
        following = action_blocks(seen, policy(grid)) if problem.action_values else seen

        def outcome(index: Array) -> Transitions:
            return Transitions(
                scale[:, None] * known.per_action(seen)[index // choices],
                scale * dynamics.reward.ravel()[index],
                dynamics.discount.ravel()[index],
                scale[:, None] * following[dynamics.next_state.ravel()[index]],
            )

        if not double:
            return outcome(cell)
        first = cell // choices
        return pair(outcome(first), outcome(first - first % choices + cell % choices))

    return under


def _shape(known: KnownModel, double: bool) -> tuple[int, int]:
    """The number of possible rows, and the number of outcomes that share one feature vector."""
    states, actions, outcomes = known.dynamics().probability.shape
    choices = outcomes if known.problem.action_values else actions * outcomes
    return states * actions * outcomes * (choices if double else 1), choices
