"""A finite MDP from the user's tables, or from a Gymnasium toy-text environment."""

import dataclasses
import typing
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxstab.data.features import Features, OneHot, check_features, encode
from jaxstab.numerics import checks
from jaxstab.problems import toy_text
from jaxstab.problems.dynamics import Dynamics, PolicyTable
from jaxstab.problems.modeled import ModeledProblem


class FiniteMDP(ModeledProblem):
    """S states and A actions, with exact answers.

    Attributes:
        transitions: P[s, a, s'].
        rewards: r[s, a] or r[s, a, s'].
        discount: Gamma. It may be 1 when episodes end.
        terminal: Booleans of shape [S], for terminal states, which end the episode and are worth
            0; or of the shape of `transitions`, for single transitions that end it.
        start: The distribution of first states; uniform by default.
        target_policy: [S, A], the policy that studies evaluate; uniform by default.
        sampling: mu, the distribution of states in independent rows; by default the behavior
            policy's visits, or uniform if there is no behavior policy.
        features: A basis, a function of one state's index, or an array [S, p].
        next_states: If given, the last axis of the tables lists M outcomes, and this integer array
            [S, A, M] says where each leads. That keeps sparse problems small.
        behavior_policy: [S, A], [A] or "uniform": the policy that picks the data's actions.
        time_limit: The most steps of an episode, in a trajectory and in a policy's return.

    >>> mdp = FiniteMDP([[[0.0, 1.0]], [[0.0, 1.0]]], rewards=[[0.0], [1.0]], discount=0.5)
    >>> mdp.state_values().tolist(), mdp.policy_value()
    ([1.0, 2.0], 1.5)
    """

    transitions: ArrayLike
    rewards: ArrayLike
    discount: float
    _: dataclasses.KW_ONLY
    terminal: ArrayLike | None = None
    start: ArrayLike | None = None
    target_policy: ArrayLike | None = None
    sampling: ArrayLike | None = None
    features: Features | ArrayLike = dataclasses.field(default_factory=OneHot)
    next_states: ArrayLike | None = None

    def __post_init__(self) -> None:
        checks.fields(self, discount=checks.fraction)
        shape = np.shape(self.transitions)
        if len(shape) != 3 or 0 in shape or (self.next_states is None and shape[0] != shape[2]):
            raise ValueError(f"transitions must have shape (states, actions, states), got {shape}.")
        size = shape[0]
        self._store("rewards", float, [shape[:2], shape], "finite", np.isfinite)
        self._store(
            "terminal", bool, [(size,), shape], "true or false", lambda x: np.isin(x, (0, 1))
        )
        in_range = f"a state from 0 to {size - 1}"
        self._store("next_states", np.int32, [shape], in_range, lambda x: np.isin(x, range(size)))
        if callable(self.features) or np.ndim(self.features) == 0:
            checks.fields(self, features=check_features)
        else:
            table = [(size, np.shape(self.features)[-1])]
            self._store("features", float, table, "finite", np.isfinite)
        checks.fields(
            self,
            transitions=lambda name, p: checks.distribution(name, self._filled(p), shape),
            start=lambda name, p: p if p is None else checks.distribution(name, p, (size,)),
            sampling=lambda name, p: p if p is None else checks.distribution(name, p, (size,)),
        )
        if self.target_policy is not None and not checks.is_traced(self):
            object.__setattr__(self, "target_policy", self._valid_policy(self.target_policy))
        self._check_inherited_fields()

    def _may_end(self) -> bool:
        return self.terminal is not None

    def _store(self, name: str, dtype: Any, shapes: list[Any], allowed: str, accept: Any) -> None:
        """Check a field's shape and values, and keep it as a NumPy array unless it is traced."""
        value = getattr(self, name)
        if value is None and name != "rewards":
            return
        if np.shape(value) not in shapes:
            expected = " or ".join(map(str, shapes))
            raise ValueError(f"{name} must have shape {expected}, got {np.shape(value)}.")
        checks.every(name, value, allowed, accept)
        if not checks.is_traced(value):
            object.__setattr__(self, name, np.array(value, dtype))

    def _filled(self, transitions: Any) -> Any:
        """Make the terminal states' transitions uniform. Unused, they may be given as zeros."""
        by_state = self.terminal is not None and np.ndim(self.terminal) == 1
        if not by_state or checks.is_traced(transitions, self.terminal):
            return transitions
        ended = np.asarray(self.terminal)[:, None, None]
        return np.where(ended, 1 / np.shape(transitions)[2], transitions)

    @classmethod
    def from_gymnasium(cls, env: Any, discount: float, **fields: Any) -> typing.Self:
        """The MDP of a toy-text environment, such as FrozenLake, with its time limit.

        `fields` are passed on: `features`, `target_policy`, `sampling` and so on. A wrapper that
        changes rewards, actions or observations is refused, since the table does not show it.
        """
        probability, following, reward, ended = toy_text.outcomes(env)
        if "start" not in fields:
            fields["start"] = toy_text.start(env)
        fields.setdefault("time_limit", toy_text.get_time_limit(env))
        return cls(probability, reward, discount, terminal=ended, next_states=following, **fields)

    def __repr__(self) -> str:
        states, actions, _ = np.shape(self.transitions)
        return f"FiniteMDP({states} states, {actions} actions, discount={self.discount})"

    def _dynamics(self) -> Dynamics:
        probability = jnp.asarray(self.transitions, float)
        shape, size = probability.shape, len(probability)
        following = np.arange(size) if self.next_states is None else self.next_states
        following = jnp.broadcast_to(jnp.asarray(following, jnp.int32), shape)
        reward = jnp.broadcast_to(jnp.atleast_3d(jnp.asarray(self.rewards, float)), shape)
        ends = jnp.asarray(False if self.terminal is None else self.terminal)
        if ends.ndim == 1:
            reward = jnp.where(ends[:, None, None], 0, reward)
            ends = ends[:, None, None] | ends[following]
        start = jnp.full(size, 1 / size) if self.start is None else self.start
        discount = jnp.where(ends, 0, jnp.full(shape, self.discount, float))
        return Dynamics(probability, following, reward, discount, jnp.asarray(start, float))

    def _policy(self) -> PolicyTable:
        given = self.target_policy
        return super()._policy() if given is None else jnp.asarray(given, float)

    def _data_distribution(self) -> Float[Array, " S"]:
        given = self.sampling
        return super()._data_distribution() if given is None else jnp.asarray(given, float)

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        if not callable(self.features):
            return jnp.asarray(self.features, float)[states]
        grid = self.grid()
        return encode(self.features, grid, 0, len(grid) - 1)[states]
