"""An ordinary Gymnasium environment as a simulator, which a traced rollout steps by callbacks.

The policy stays in the compiled program, and acts for a batch of episodes at each step.
"""

import copy
import dataclasses
import itertools
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxstab.data.action_spaces import Box, Discrete
from jaxstab.numerics import checks, progress
from jaxstab.numerics.description import digest
from jaxstab.numerics.parameters import is_a
from jaxstab.numerics.random_bits import random_bits
from jaxstab.numerics.record import DERIVED, STATIC, static
from jaxstab.problems import functional
from jaxstab.problems.episodic import Simulated, get_first_action
from jaxstab.problems.simulator import Simulator, StepResult, Steps

_NO_BATCH = np.int32(-1)
_PROBE_STEPS = 20


class EnvironmentPool:
    """Copies of an environment, lent out in batches. Several threads may each step a batch."""

    def __init__(self, env: Any, time_limit: int) -> None:
        self.template, self._time_limit = copy.deepcopy(env), time_limit
        self._idle: list[Any] = []
        self._batches: dict[int, list[Any]] = {}
        self._handles = itertools.count()

    def __deepcopy__(self, memo: Any) -> "EnvironmentPool":
        return self

    def reset(self, seeds: np.ndarray) -> Any:
        """The first observation for each seed."""
        env = self._take()
        observations = [_convert(env.reset(seed=int(seed))[0]) for seed in seeds]
        self._idle.append(env)
        return _stack(observations)

    def step(self, seeds: np.ndarray, handle: Any, age: Any, actions: np.ndarray) -> Any:
        """Step the batch's unfinished episodes. Return its handle, and the rest of a `StepResult`.

        A batch begins here and not in `reset`, since XLA may share one `reset` between rollouts.
        """
        if (handle := int(handle)) == _NO_BATCH:
            self._batches[handle := next(self._handles)] = [[self._take(), None] for _ in seeds]
            for (env, _), seed in zip(self._batches[handle], seeds, strict=True):
                env.reset(seed=int(seed))
        batch = self._batches[handle]
        for episode, action in zip(batch, np.asarray(actions), strict=True):
            if episode[1] is None or not any(episode[1][2:]):
                episode[1] = take_step(episode[0], action)
        results = _stack([result for _, result in batch])
        if (results[2] | results[3]).all() or int(age) + 1 == self._time_limit:
            self._idle += [env for env, _ in self._batches.pop(handle)]
            progress.report_episodes(len(batch))
        return np.int32(handle), *results

    def _take(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return copy.deepcopy(self.template)


class HostEnvironment(Simulated):
    """A Gymnasium environment in which returns are measured. `wrap_simulator` builds one.

    Attributes:
        name: The environment's id, or its class.
        fingerprint: A digest of a short rollout, by which an output directory knows it.
    """

    name: str = static()
    time_limit: int = static()
    fingerprint: str = static()
    pool: EnvironmentPool = dataclasses.field(repr=False, metadata=DERIVED | STATIC)

    def _get_action_space(self) -> Box | Discrete:
        return functional.get_action_space(self.pool.template, None)

    def _get_discrete_range(self, kind: str) -> Any:
        return functional.get_discrete_range(self.pool.template, None, kind)

    def _create_simulator(self) -> Simulator:
        """Its `step` changes the environments, so it must not run under `vmap`."""
        first, first_action = self.pool.reset(np.zeros(1)), get_first_action(self)

        def get_types(count: int) -> Any:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), first
            )

        def reset(key: PRNGKeyArray, count: int) -> tuple[Any, Any]:
            seeds = random_bits(key, (count,))
            states = seeds, jnp.asarray(_NO_BATCH), jnp.int32(0)
            return states, _widen(jax.pure_callback(self.pool.reset, get_types(count), seeds))

        def step(key: PRNGKeyArray, states: Any, actions: Array) -> StepResult:
            seeds, handle, age = states
            types = [jax.ShapeDtypeStruct(seeds.shape, x) for x in (np.float32, bool, bool)]
            actions = actions if first_action is None else actions + first_action.item()
            handle, observation, reward, *ends = jax.pure_callback(
                self.pool.step, (handle, get_types(len(seeds)), *types), *states, actions
            )
            return StepResult((seeds, handle, age + 1), *_widen((observation, reward)), *ends)

        return Simulator(reset, step, self.time_limit)


def wrap_simulator(simulator: Any) -> Any:
    """A Gymnasium environment, or its id, as a `HostEnvironment`. Anything else is unchanged."""
    if isinstance(simulator, str):
        with make_environment(simulator, "A simulator's id") as made:
            return wrap_simulator(made)
    if not is_a(env := simulator, "gymnasium.Env"):
        return simulator
    space = functional.get_action_space(env, None)
    try:
        limit = env.get_wrapper_attr("_max_episode_steps")
    except AttributeError:
        raise ValueError(
            f"{env} has no time limit: wrap it in gymnasium.wrappers.TimeLimit."
        ) from None
    pool = EnvironmentPool(env, limit)
    with jax.ensure_compile_time_eval():
        actions = np.asarray(space.sample(jax.random.key(0), _PROBE_STEPS))
    duplicate = copy.deepcopy(pool.template)
    first, second, original = (record_steps(x, actions) for x in (duplicate, duplicate, env))
    for other, fault in (second, "depend on more than their seed"), (original, "differ in a copy"):
        if not all(jax.tree.leaves(jax.tree.map(np.array_equal, first, other))):
            raise ValueError(
                f"The episodes of {env} {fault}, and twins need equal ones. Set its parameters in "
                "gymnasium.make and not afterward, draw from its np_random, and leave out wrappers "
                "that keep statistics."
            )
    summary = [f"{np.abs(x).sum(dtype=float):.4g}" for x in jax.tree.leaves(first)]
    settings = repr(env.spec and sorted(env.spec.kwargs.items()))
    fingerprint = digest([summary, re.sub(r" at 0x\w+", "", settings)])
    return HostEnvironment(re.sub(r"^.*<(.+?)>+$", r"\1", str(env)), limit, fingerprint, pool)


def make_environment(name: str, purpose: str, **settings: Any) -> Any:
    """`gymnasium.make`, with an error of ours. `purpose` says what needs the library."""
    gym = checks.optional_module("gymnasium", "gymnasium", purpose)
    try:
        return gym.make(name, **settings)
    except gym.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from error


def record_steps(env: Any, actions: np.ndarray, episode_length: int = sys.maxsize) -> Steps:
    """Take the actions in turn, from seed 0, in episodes of at most `episode_length` steps."""
    discrete = functional.get_discrete_range(env, None, "action")
    observation, age, rows = _convert(env.reset(seed=0)[0]), 0, []
    for action in actions:
        following, reward, *ends = take_step(env, action + (discrete[0].item() if discrete else 0))
        rows.append((observation, action, reward, ends[0], following, age == 0))
        observation, age = following, age + 1
        if any(ends) or age == episode_length:
            observation, age = _convert(env.reset()[0]), 0
    return Steps(*_stack(rows))


def take_step(env: Any, action: np.ndarray) -> tuple[Any, ...]:
    """The observation, the reward, and whether the episode terminated and was truncated.

    A diverged policy's NaN never reaches the environment: it ends the episode with a NaN reward.
    """
    space, is_valid = env.action_space, np.isfinite(action).all()
    action = np.array(action if is_valid else space.low, space.dtype).reshape(space.shape)
    observation, reward, terminated, truncated, _ = env.step(
        action if space.shape else action.item()
    )
    reward = np.float32(np.asarray(reward).item() if is_valid else np.nan)
    return _convert(observation), reward, bool(terminated or not is_valid), bool(truncated)


def _convert(observation: Any) -> Any:
    """A copy in 32 bits at most, as a callback must give: JAX's precision is set for one thread."""

    def narrow(x: Any) -> np.ndarray:
        x = checks.real("An observation", x)
        return np.array(x, x.dtype if x.itemsize < 8 else f"{x.dtype.kind}4")

    return jax.tree.map(narrow, observation)


def _widen(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(float) if x.dtype == jnp.float32 else x, tree)


def _stack(rows: list[Any]) -> Any:
    return jax.tree.map(lambda *x: np.array(x), *rows)
