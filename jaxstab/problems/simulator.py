"""Batched episodes, for sampling a behavior policy's steps and estimating a policy's return."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxstab.data.action_spaces import ActionSpace, Discrete
from jaxstab.numerics import checks, keys
from jaxstab.numerics.annotations import get_parameters
from jaxstab.numerics.random_bits import fold_in
from jaxstab.problems.generative import PolicyFunction

# A policy: maps a key and a batch of raw observations to an action for each.
Act = Callable[[PRNGKeyArray, Any], Array]
Behavior = ArrayLike | str | Callable[[Any], ArrayLike] | None


class StepResult(NamedTuple):
    """The result of one step in each of n episodes. The states may be any pytree."""

    states: Any
    observation: Any
    reward: Float[Array, " n"]
    terminated: Bool[Array, " n"]
    truncated: Bool[Array, " n"]


class Simulator(NamedTuple):
    """A batch of episodes that are stepped together.

    Attributes:
        reset: Maps a key and a number of episodes to their first states and raw observations.
        step: Maps a key, the states and the actions to the result of one step.
        time_limit: The most steps of an episode.
    """

    reset: Callable[[PRNGKeyArray, int], tuple[Any, Any]]
    step: Callable[[PRNGKeyArray, Any, Array], StepResult]
    time_limit: int


class Steps(NamedTuple):
    """Transitions from a `Simulator`, with `first` marking where episodes start.

    They hold raw observations, and neither the simulator's states nor a discount.
    """

    observation: Any
    action: Array
    reward: Float[Array, " n"]
    terminated: Bool[Array, " n"]
    next_observation: Any
    first: Bool[Array, " n"]


def wrap_generative_model(problem: Any, time_limit: int) -> Simulator:
    """A problem with `sample_starts` and `step` as a `Simulator` that observes its states."""

    def reset(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
        states = problem.sample_starts(key, count)
        return states, states

    def step(key: PRNGKeyArray, states: Array, actions: Array) -> StepResult:
        reward, discount, following = map(jnp.asarray, problem.step(key, states, actions))
        following, ends = following.astype(states.dtype), discount == 0
        return StepResult(following, following, reward.astype(float), ends, jnp.zeros_like(ends))

    return Simulator(reset, step, time_limit)


def mean_return(simulator: Simulator, act: Act, key: PRNGKeyArray, count: int) -> Float[Array, ""]:
    """The mean undiscounted return of `count` episodes. The loop stops once all have ended."""
    actions, outcomes = keys.stream(key, "actions"), keys.stream(key, "step")

    def step(carry: Any) -> Any:
        time, states, observation, continuing, total = carry
        chosen = act(fold_in(actions, time), observation)
        moved = simulator.step(fold_in(outcomes, time), states, chosen)
        total += jnp.where(continuing, moved.reward, 0)
        continuing &= ~(moved.terminated | moved.truncated)
        return time + 1, moved.states, moved.observation, continuing, total

    starts = simulator.reset(keys.stream(key, "starts"), count)
    first = jnp.int32(0), *starts, jnp.ones(count, bool), jnp.zeros(count)
    running = lambda carry: (carry[0] < simulator.time_limit) & carry[3].any()  # noqa: E731
    return jax.lax.while_loop(running, step, first)[-1].mean()


def draw_consecutive(simulator: Simulator, act: Act, key: PRNGKeyArray, count: int) -> Steps:
    """One trajectory of `count` steps, in which a new episode starts when the last has ended."""
    first, step = _create_scan(simulator, act, key, 1)
    steps = jax.lax.scan(step, first, jnp.arange(count, dtype=jnp.int32))[1]
    return jax.tree.map(lambda x: x[:, 0], steps)


def draw_independent(simulator: Simulator, act: Act, key: PRNGKeyArray, count: int) -> Steps:
    """One step from each of `count` trajectories, at a random time below `time_limit`."""
    first, step = _create_scan(simulator, act, key, count)
    times = keys.indices(keys.stream(key, "times"), count, simulator.time_limit)

    def keep(time: Array, carry: Any) -> Any:
        streams, steps = step(carry[0], time)
        return streams, _where(times == time, steps, carry[1])

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, first, jnp.int32(0))[1])
    return jax.lax.fori_loop(jnp.int32(0), simulator.time_limit, keep, (first, blank))[1]


def sample_from(policy: PolicyFunction) -> Act:
    """Act by drawing from the probabilities that `policy` gives."""
    return lambda key, observations: keys.from_each_row(key, policy(observations))


def create_behavior(behavior: Behavior, space: ActionSpace) -> Act:
    """Act by a `behavior_policy`. In a box that is uniform, or a function that gives an action."""
    if isinstance(space, Discrete):
        return sample_from(functools.partial(evaluate_behavior, behavior, count=space.count))

    def act(key: PRNGKeyArray, observations: Any) -> Array:
        uniform = space.sample(key, count := len(jax.tree.leaves(observations)[0]))
        if not callable(behavior):
            return uniform
        takes_key = any(x.name == "key" for x in get_parameters(behavior))
        choose: Any = behavior if takes_key else lambda x, key: behavior(x)
        actions = jax.vmap(lambda x, key: jnp.ravel(jnp.asarray(choose(x, key=key), float)))(
            observations, jax.random.split(key, count)
        )
        if actions.shape != uniform.shape:
            raise ValueError(
                f"behavior_policy must give an action, an array of shape {uniform.shape[1:]}, but "
                f"gave {actions.shape[1:]}."
            )
        return space.clip(actions)

    return act


def check_behavior(problem: Any, space: ActionSpace) -> None:
    """Validate and store the problem's `behavior_policy`. A function is checked when called."""
    if isinstance(given := problem.behavior_policy, str):
        checks.choice("behavior_policy", given, ["uniform"])
    elif given is not None and not callable(given):
        if not isinstance(space, Discrete):
            raise ValueError(
                "For continuous actions, behavior_policy must be 'uniform' or a function from an "
                f"observation to an action, got {given!r}."
            )
        shape = (space.count,)
        vars(problem)["behavior_policy"] = checks.distribution("behavior_policy", given, shape)


def evaluate_behavior(
    behavior: Behavior, observations: Any, count: int
) -> Float[Array, "n actions"]:
    """A `behavior_policy`'s probability of each action, at each raw observation."""
    size = len(jax.tree.leaves(observations)[0])
    if not callable(behavior):
        uniform = behavior is None or isinstance(behavior, str)
        row = np.full(count, 1 / count) if uniform else behavior
        return jnp.tile(jnp.asarray(row, float), (size, 1))
    function = getattr(behavior, "probabilities", behavior)  # For a FittedPolicy.
    result = jax.vmap(lambda x: jnp.asarray(function(x), float))(observations)
    if result.shape != (size, count):
        raise ValueError(
            f"behavior_policy must give a probability for each action, an array of shape "
            f"({count},), but gave {result.shape[1:]}."
        )
    return result


def _create_scan(simulator: Simulator, act: Act, key: PRNGKeyArray, count: int) -> tuple[Any, Any]:
    """The initial carry and the body of a scan over `count` trajectories of many episodes."""
    starts, actions, outcomes = (keys.stream(key, x) for x in ("starts", "actions", "step"))

    def step(carry: Any, time: Array) -> tuple[Any, Steps]:
        (states, observation), age = carry
        chosen = act(fold_in(actions, time), observation)
        moved = simulator.step(fold_in(outcomes, time), states, chosen)
        ends = moved.terminated | moved.truncated | (age + 1 == simulator.time_limit)
        fresh = simulator.reset(fold_in(starts, time + 1), count)
        following = _where(ends, fresh, (moved.states, moved.observation))
        outcome = moved.reward, moved.terminated, moved.observation
        steps = Steps(observation, chosen, *outcome, first=age == 0)
        return (following, jnp.where(ends, 0, age + 1)), steps

    return (simulator.reset(fold_in(starts, 0), count), jnp.zeros(count, jnp.int32)), step


def _where(flags: Bool[Array, " n"], chosen: Any, others: Any) -> Any:
    def leaf(x: Array, y: Array) -> Array:
        return jnp.where(jnp.expand_dims(flags, range(1, x.ndim)), x, y)

    return jax.tree.map(leaf, chosen, others)
