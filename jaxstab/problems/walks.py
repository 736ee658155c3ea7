"""Trajectories of a behavior policy in a `GenerativeModel`, whose episodes restart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxstab.numerics import keys
from jaxstab.numerics.rows import take
from jaxstab.problems.dynamics import Dynamics, PolicyTable


class Walk(NamedTuple):
    """A trajectory in a model's states, before they are turned into features.

    `following` holds the next states, and `first` marks where episodes start.
    """

    states: Array
    actions: Int[Array, " n"]
    reward: Float[Array, " n"]
    discount: Float[Array, " n"]
    following: Array
    first: Bool[Array, " n"]


def walk(
    move: Callable[[Array, Any], tuple[Array, Array, Any]],
    starts: Array,
    draws: Any,
    limit: int | None,
) -> tuple[Array, Bool[Array, " n"], Any]:
    """Scan over `move`. Return each step's state, `first` flag, and extra output of `move`.

    Args:
        move: Maps a state and one of `draws` to (whether the episode ends, next state, extra).
        starts: For each step, the state to start from if an episode begins at that step.
        draws: Each step's randomness.
        limit: The most steps of an episode.
    """

    def step(carry: tuple[Array, Array], given: Any) -> tuple[tuple[Array, Array], Any]:
        (state, age), (start, draw) = carry, given
        state = jnp.where(age == 0, start, state)
        ends, following, rest = move(state, draw)
        ends = ends if limit is None else ends | (age + 1 == limit)
        return (following.astype(state.dtype), jnp.where(ends, 0, age + 1)), (state, age == 0, rest)

    return jax.lax.scan(step, (starts[0], jnp.int32(0)), (starts, draws))[1]


def walk_tables(
    dynamics: Dynamics, behavior: PolicyTable, starts: Array, key: PRNGKeyArray, limit: int | None
) -> Walk:
    """Sample a trajectory from tabulated dynamics.

    The sequential loop only finds each step's flat index in the tables. Actions, rewards and
    discounts are then read for all steps at once.
    """
    _, count, outcomes = dynamics.probability.shape
    choices = jnp.cumsum(behavior, 1), jnp.cumsum(dynamics.probability, 2).reshape(-1, outcomes)
    leads = jnp.where(dynamics.discount == 0, -1, dynamics.next_state).ravel()

    def move(state: Array, uniforms: Array) -> tuple[Array, Array, Array]:
        index = state
        for cumulative, uniform in zip(choices, uniforms, strict=True):
            mass = take(cumulative, index)
            index = index * len(mass) + jnp.sum(mass[:-1] <= uniform * mass[-1], dtype=jnp.int32)
        following = take(leads, index)
        return following < 0, following, index

    states, first, indices = walk(move, starts, keys.uniform(key, (len(starts), 2)), limit)
    outcome = (
        x.ravel()[indices] for x in (dynamics.reward, dynamics.discount, dynamics.next_state)
    )
    return Walk(states, indices // outcomes % count, *outcome, first)  # type: ignore[call-arg]
