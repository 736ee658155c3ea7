"""Environments in gymnax's and in Gymnasium's functional interface, as simulators.

Neither library is imported: an environment is known by its methods.
"""

import copy
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxstab.data.action_spaces import Box, Discrete
from jaxstab.problems.simulator import Simulator, StepResult

_GYMNASIUM = "initial", "transition", "observation", "reward", "terminal"
_GYMNAX = "reset", "step", "action_space"
_LIMIT = "max_steps_in_episode"
# A Box of one integer with more values than this is a quantity, and not the id of a state.
_MAX_STATES = 10_000


def check_interface(env: Any) -> None:
    """Raise unless `env` has one of the two interfaces."""
    if isinstance(env, type) or not (_has_methods(env, _GYMNASIUM) or _has_methods(env, _GYMNAX)):
        inner = hasattr(getattr(env, "unwrapped", None), "func_env")
        advice = (
            "pass its env.unwrapped.func_env"
            if inner
            else "one that is not written in JAX can be the simulator of a log from js.collect"
        )
        raise TypeError(
            "env must be a gymnax environment or one of Gymnasium's functional ones, with "
            f"{', '.join(_GYMNASIUM)}, got {env!r}: {advice}."
        )


def get_gymnax_time_limit(env: Any, params: Any) -> Any:
    """The most steps that a gymnax environment allows, or None.

    gymnax's base class of parameters has a limit of 1, which means nothing unless it is redeclared.
    """
    params = _resolve_params(env, params)
    limit = getattr(params, _LIMIT, None)
    owner = next((x for x in type(params).__mro__ if _LIMIT in vars(x)), object)
    is_inherited = owner is not type(params) and owner.__module__.endswith(".environment")
    return None if is_inherited and limit == getattr(owner, _LIMIT) == 1 else limit


def get_discrete_range(env: Any, params: Any, kind: str) -> tuple[Any, int] | None:
    """Return the first value and the size of a discrete space, or None for any other space.

    `kind` is "action" or "observation". The first value has the shape of the space.
    """
    space = _get_space(env, params, kind)
    if hasattr(space, "n") and not space.shape:
        return np.int32(getattr(space, "start", 0)), int(space.n)
    whole = hasattr(space, "low") and jnp.issubdtype(space.dtype, jnp.integer)
    if whole and math.prod(space.shape) == 1:
        count = float(np.max(space.high)) - float(np.min(space.low)) + 1
        if kind == "action" or count <= _MAX_STATES:
            return np.full(space.shape, space.low, np.int32), int(count)
    return None


def get_action_space(env: Any, params: Any) -> Box | Discrete:
    """The environment's actions, which must be discrete or a bounded Box. A Box is flattened."""
    if (discrete := get_discrete_range(env, params, "action")) is not None:
        return Discrete(discrete[1])
    space = _get_space(env, params, "action")
    if hasattr(space, "low") and jnp.issubdtype(space.dtype, jnp.floating):
        bounds = np.array(
            [np.broadcast_to(x, space.shape).ravel() for x in (space.low, space.high)]
        )
        if np.isfinite(bounds).all():
            return Box(*bounds)
    raise ValueError(
        f"Actions must be discrete or a Box of floats with finite bounds, and those of "
        f"{type(getattr(env, 'unwrapped', env)).__name__} are {space}."
    )


def _get_space(env: Any, params: Any, kind: str) -> Any:
    space: Any = getattr(env, f"{kind}_space", None)
    return space(_resolve_params(env, params)) if callable(space) else space


def as_simulator(env: Any, params: Any, first_action: Any, time_limit: int) -> Simulator:
    """Vectorize the environment. `first_action` is None for continuous actions."""
    shape = _get_space(env, params, "action").shape
    example = jnp.zeros(math.prod(shape)) if first_action is None else jnp.int32(0)
    if _has_methods(env, _GYMNASIUM):
        begin, move = _adapt_gymnasium(env, params)
    else:
        begin, move = _adapt_gymnax(env, _resolve_params(env, params), time_limit)

    def step_one(key: PRNGKeyArray, state: Any, action: Array) -> StepResult:
        action = (
            action.reshape(shape) if first_action is None else action + jnp.asarray(first_action)
        )
        state, observation, *numbers = move(key, state, action)
        reward, terminated, truncated = (jnp.reshape(x, ()) for x in numbers)
        ends = terminated.astype(bool), truncated.astype(bool)
        return StepResult(state, observation, reward.astype(float), *ends)

    def reset_one(key: PRNGKeyArray) -> tuple[Any, Any]:
        first = jax.tree.map(jnp.asarray, begin(key))
        # An initial state may hold Python numbers where later ones hold arrays, and a loop's carry
        # must keep its shapes and dtypes.
        later = jax.eval_shape(step_one, key, first[0], example)[:2]
        return jax.tree.map(_cast_like, first, later)

    def reset(key: PRNGKeyArray, count: int) -> tuple[Any, Any]:
        return jax.vmap(reset_one)(jax.random.split(key, count))

    def step(key: PRNGKeyArray, states: Any, actions: Array) -> StepResult:
        moved = jax.vmap(step_one)(jax.random.split(key, len(actions)), states, actions)
        return moved._replace(states=jax.tree.map(_cast_like, moved.states, states))

    return Simulator(reset, step, time_limit)


def _adapt_gymnasium(env: Any, params: Any) -> tuple[Any, Any]:
    """Return the functions that reset and step one episode of a Gymnasium environment.

    `begin` gives (state, observation), and `move` gives (state, observation, reward, terminated,
    truncated).
    """
    given = {} if params is None else {"params": params}

    def begin(key: PRNGKeyArray) -> tuple[Any, Any]:
        first, second = jax.random.split(key)
        state = env.initial(first, **given)
        return state, env.observation(state, second, **given)

    def move(key: PRNGKeyArray, state: Any, action: Array) -> tuple[Any, ...]:
        moving, observing, rewarding, ending = jax.random.split(key, 4)
        following = env.transition(state, action, moving, **given)
        observation = env.observation(following, observing, **given)
        reward = env.reward(state, action, following, rewarding, **given)
        return following, observation, reward, env.terminal(following, ending, **given), False

    return begin, move


def _adapt_gymnax(env: Any, params: Any, time_limit: int) -> tuple[Any, Any]:
    """Return `begin` and `move`, as `_adapt_gymnasium` does, for a gymnax environment.

    gymnax's `step` resets an episode that ends, so the final observation must come from `info` or
    from `step_env`.
    """
    params = _extend_limit(params, time_limit)

    def begin(key: PRNGKeyArray) -> tuple[Any, Any]:
        observation, state = env.reset(key, params)
        return state, observation

    def move(key: PRNGKeyArray, state: Any, action: Array) -> tuple[Any, ...]:
        observation, following, reward, *ends, info = env.step(key, state, action, params)
        if len(ends) == 2 and "final_observation" in info:
            last = jax.tree.map(_cast_like, info["final_observation"], observation)
            pick = functools.partial(jnp.where, jnp.logical_or(*ends))
            return following, jax.tree.map(pick, last, observation), reward, *ends
        if not hasattr(type(env), "step_env"):
            # A wrapper hides the final observation, so it must not reach its own time limit.
            extended = _extend_limit(params, time_limit + 1)
            observation, following, reward, *ends, _ = env.step(key, state, action, extended)
            return following, observation, reward, jnp.any(jnp.stack(ends)), False
        # In older gymnax one flag marks both a termination and the time limit.
        observation, following, reward, done, _ = env.step_env(key, state, action, params)
        if hasattr(params, _LIMIT):
            done = env.step_env(key, state, action, _extend_limit(params, time_limit + 1))[3]
        return following, observation, reward, done, False

    return begin, move


def _extend_limit(params: Any, limit: int) -> Any:
    """gymnax's `params`, with a time limit of at least `limit`."""
    if not hasattr(params, _LIMIT):
        return params
    current = getattr(params, _LIMIT)
    extended = max(current, limit) if isinstance(current, int) else jnp.maximum(current, limit)
    if hasattr(params, "_replace"):
        return params._replace(**{_LIMIT: extended})
    object.__setattr__(params := copy.copy(params), _LIMIT, extended)
    return params


def _has_methods(env: Any, names: tuple[str, ...]) -> bool:
    return all(callable(getattr(env, name, None)) for name in names)


def _resolve_params(env: Any, params: Any) -> Any:
    return getattr(env, "default_params", None) if params is None else params


def _cast_like(array: Any, other: Any) -> Array:
    """`array` with the shape and the dtype of `other`."""
    array = jnp.reshape(array, other.shape)
    return array if array.dtype == other.dtype else array.astype(other.dtype)
