"""Reading the table of a Gymnasium toy-text environment."""

from typing import Any

import numpy as np

# Gymnasium's wrappers that leave rewards, actions and observations as they are.
_NEUTRAL = {
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "Wrapper",
}


def outcomes(env: Any) -> np.ndarray:
    """Probabilities, next states, rewards and terminations, each [states, actions, outcomes]."""
    base = getattr(env, "unwrapped", env)
    if not hasattr(base, "P"):
        raise ValueError(
            f"env must be a toy-text environment with a table P, such as "
            f"gymnasium.make('FrozenLake-v1'), got {env!r}."
        )
    while env is not base:
        _check_wrapper(type(env))
        env = getattr(env, "env", base)
    if getattr(base, "fickle_passenger", False):
        raise ValueError(
            "With fickle_passenger, Taxi's step() departs from its table P and depends on the "
            "past, so it is no finite MDP in these states: make it with fickle_passenger=False."
        )
    lists = [[base.P[s][a] for a in range(len(base.P[s]))] for s in range(len(base.P))]
    longest = max(len(listed) for state in lists for listed in state)
    padded = [[[*o, *[(0, 0, 0, 0)] * (longest - len(o))] for o in state] for state in lists]
    return np.moveaxis(np.array(padded, float), -1, 0)


def start(env: Any) -> Any:
    """The distribution of first states."""
    if (result := getattr(getattr(env, "unwrapped", env), "initial_state_distrib", None)) is None:
        raise ValueError(
            "env has no initial_state_distrib: pass start=, the distribution of first states, or "
            "start=None for a uniform one."
        )
    return result


def get_time_limit(env: Any) -> int | None:
    """The lowest limit of the `TimeLimit` wrappers around an environment, or None."""
    limits = []
    while hasattr(env, "env"):
        limits += [x] if (x := vars(env).get("_max_episode_steps")) else []
        env = env.env
    return min(limits, default=None)


def _check_wrapper(kind: type) -> None:
    """Raise if a wrapper may change what the table P describes."""
    nearest = next((c for c in kind.__mro__ if c.__module__.startswith("gym")), object)
    advice = "the table P is the bare environment's. Pass env.unwrapped if that is what you mean"
    if nearest is not object and nearest.__name__ not in _NEUTRAL:
        raise ValueError(
            f"The wrapper {kind.__name__} changes rewards, actions or observations, and {advice}, "
            "or give FiniteMDP the changed tables."
        )
    user_classes = kind.__mro__[: kind.__mro__.index(nearest)]
    if any({"step", "reset"} & vars(cls).keys() for cls in user_classes):
        raise ValueError(
            f"The wrapper {kind.__name__} has its own step() or reset(), and {advice}."
        )
