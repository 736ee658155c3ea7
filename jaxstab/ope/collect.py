"""`collect`: roll out a Gymnasium environment into a log."""

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxstab.data.observation_transforms import get_parts
from jaxstab.log_io import side_files
from jaxstab.log_io.columns import STATE_KEYS
from jaxstab.log_io.source import MAX_ROWS
from jaxstab.numerics import checks, memory
from jaxstab.numerics.keys import HostStream
from jaxstab.ope.policies import answers, regions
from jaxstab.ope.policies.policy import PolicyLike
from jaxstab.problems import host

# From an observation to an action, and its probability if that is known.
Actor = Callable[[Any], tuple[Any, float | None]]


def collect(
    env: Any,
    *,
    policy: PolicyLike = "uniform",
    num_steps: int = 10_000,
    seed: int = 0,
) -> pd.DataFrame:
    """Roll out a Gymnasium environment, whose actions are Discrete or a Box, into a log.

    Args:
        env: An environment, or the id of one.
        policy: "uniform"; a function from an observation to an action, or to the probability of
            each; for discrete observations, a table in any form that `evaluate` takes; or what
            `improve` returned or saved. An action is clipped to its Box.
        num_steps: How many rows. An episode that they cut short is marked as truncated.
        seed: Seeds the environment and the actions.

    Returns:
        The columns episode, step, state, action, reward, next_state, terminated and truncated, and
        propensity if the policy gives probabilities. An observation of several numbers is
        flattened into state_0, state_1 and so on, and an action likewise. For a Dict space,
        state_keys lists its keys in that order.
    """
    gym = checks.optional_module("gymnasium", "gymnasium", "collect")
    num_steps = checks.integer("num_steps", num_steps, 1, MAX_ROWS)
    seed = checks.integer("seed", seed, 0)
    if isinstance(env, str):
        with host.make_environment(env, "collect") as made:
            return collect(made, policy=policy, num_steps=num_steps, seed=seed)
    if not isinstance(env, gym.Env):
        raise TypeError(f"env must be one Gymnasium environment, or its id, got {env!r}.")
    # The environment is seeded with `seed` itself, so the actions need an independent stream.
    random = HostStream.RULE_OR_ACTIONS.generator(seed)
    if isinstance(space := env.action_space, gym.spaces.Discrete):
        act = _create_actor(policy, int(space.n), int(space.start), random)
    elif isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
        act = _create_continuous_actor(policy, space, random)
    else:
        raise ValueError(f"Actions must be Discrete or a Box of floats, but these are {space}.")

    observation, episode, step, rows, states = env.reset(seed=seed)[0], 0, 0, [], []
    state = _flatten(observation)
    memory.require(32 * num_steps * len(state), "These observations", "lower num_steps")
    for _ in range(num_steps):
        action, probability = act(observation)
        observation, reward, terminated, truncated, _ = env.step(copy.copy(action))
        rows.append(
            (episode, step, action, float(reward), bool(terminated), bool(truncated), probability)
        )
        states.append((state, state := _flatten(observation)))
        step += 1
        if terminated or truncated:
            observation, episode, step = env.reset()[0], episode + 1, 0
            state = _flatten(observation)
    log = _build_frame(rows, states)
    if isinstance(observation, Mapping):
        log[STATE_KEYS] = "|".join(get_parts(observation, sort=True))
    return log


def _build_frame(
    rows: list[tuple[Any, ...]], states: list[tuple[np.ndarray, np.ndarray]]
) -> pd.DataFrame:
    names = ["episode", "step", "action", "reward", "terminated", "truncated", "propensity"]
    log = pd.DataFrame(rows, columns=names)
    log.loc[len(log) - 1, "truncated"] |= not log["terminated"].iloc[-1]
    if len({len(x) for pair in states for x in pair}) > 1:
        raise ValueError(
            "This environment's observations vary in size: wrap it so that they do not."
        )
    sides = np.reshape([*log["action"]], (len(log), -1)), *np.swapaxes(states, 0, 1)
    action, state, next_state = (
        pd.DataFrame(side).rename(columns=f"{name}_{{}}".format if side.shape[1] > 1 else {0: name})
        for name, side in zip(("action", "state", "next_state"), sides, strict=True)
    )
    ends = names[4:] if log["propensity"].notna().all() else names[4:-1]
    return pd.concat([log[names[:2]], state, action, log["reward"], next_state, log[ends]], axis=1)


def _flatten(observation: Any) -> np.ndarray:
    """Return a flat copy, since an environment may change its observation in place."""
    numbers = np.concatenate(
        [np.ravel(part) for part in get_parts(observation, sort=True).values()]
    )
    if numbers.dtype.kind not in "biuf" and len(numbers) > 1:
        raise ValueError(f"Observations must be numbers, or one text, got {observation!r}.")
    return numbers.astype(int) if numbers.dtype == bool else numbers


def _create_actor(policy: Any, count: int, first: int, random: np.random.Generator) -> Actor:
    if isinstance(policy, str) and policy == "uniform":
        return lambda _: (first + int(random.integers(count)), 1 / count)
    actions = np.array([str(first + i) for i in range(count)], object)
    answer_at = _as_function(policy, actions)

    def act(observation: Any) -> tuple[int, float | None]:
        if (answer := answer_at(observation)) is None:
            raise ValueError(f"The policy has no row for the observation {observation!r}.")
        certain = not isinstance(answer, Mapping) and np.size(answer) == 1
        if certain and not (count == 1 and np.shape(answer) and np.asarray(answer).item() == 1.0):
            answer = np.asarray(answer).item()
            if answer in range(first, first + count):
                return int(answer), None
        (probabilities,) = answers.probabilities(
            [answer], actions, lambda _: f"for the observation {observation!r}"
        )
        if probabilities.sum() < 1 - 1e-9:
            raise ValueError(
                f"The policy must give an action from {first} to {first + count - 1}, or {count} "
                f"probabilities, but gave {answer!r} for the observation {observation!r}."
            )
        index = int(random.choice(count, p=probabilities))
        return first + index, probabilities[index]

    return act


def _create_continuous_actor(policy: Any, space: Any, random: np.random.Generator) -> Actor:
    if isinstance(policy, str) and policy == "uniform" and space.is_bounded():
        return lambda _: (random.uniform(space.low, space.high).astype(space.dtype), None)
    if not callable(policy):
        raise ValueError(
            f"For actions in {space}, policy must be a function from an observation to an action, "
            f"or with finite bounds 'uniform', got {policy!r}."
        )

    def act(observation: Any) -> tuple[np.ndarray, None]:
        action = np.asarray(checks.real("The policy's action", policy(observation)))
        if action.size != space.low.size or not np.isfinite(action).all():
            raise ValueError(
                f"The policy must give finite numbers of shape {space.shape}, but gave {action!r} "
                f"for the observation {observation!r}."
            )
        return action.reshape(space.shape).clip(space.low, space.high).astype(space.dtype), None

    return act


def _as_function(policy: Any, actions: np.ndarray) -> Callable[[Any], Any]:
    """Return the policy as a function of an observation. It gives None where a table has no row."""
    if answers.is_long(policy, actions):
        source = side_files.open_table("policy", policy, "'uniform', a function", None, "utf-8")
        if regions.is_table(source):
            return _as_function(regions.from_table(source, actions), actions)
        rows = collections.defaultdict[str, dict[str, float]](dict)
        for state, action, probability in zip(*answers.listed(source, None, actions), strict=True):
            rows[state][action] = probability
        return answers.lookup(rows, actions)
    if isinstance(policy, regions.Regions):
        return lambda x: dict(zip(policy.actions, policy(_flatten(x)), strict=True))
    if hasattr(policy, "__missing__"):  # A defaultdict answers for every observation.
        return policy.__getitem__
    return policy if callable(policy) else answers.lookup(policy, actions)
