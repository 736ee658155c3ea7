"""Datasets from a simulator that can be started in any state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxstab.data.experience import Experience
from jaxstab.data.transitions import DoubleSample, Transitions, pair
from jaxstab.numerics import checks, keys, memory
from jaxstab.numerics.linear import action_blocks
from jaxstab.numerics.record import Record, static
from jaxstab.problems.walks import Walk, walk

PolicyFunction = Callable[[Array], Float[Array, "n actions"]]
UNCOVERED = (
    "the target policy can take an action that the behavior policy never does, which no ratio can "
    "correct for: give that action some probability in the behavior policy."
)
Step = tuple[Float[Array, " n"], Float[Array, " n"], Array]
# Up to this many rows are drawn without a check of the memory, which would take as long.
_FEW_ROWS = 10_000


class GenerativeModel(Record, kw_only=True):
    """A problem given by a simulator. A subclass is a frozen dataclass and a pytree.

    Write `action_count`, `sample_states`, `step` and `state_features`, all on batches of states,
    and every study can draw its data. For trajectories, also override `sample_starts` and
    `behavior_probabilities` where their defaults do not fit.
    """

    action_values: bool = static(default=True)
    """Whether the weights describe Q, with a block of features for each action, or V."""

    def action_count(self) -> int:
        """The number of actions."""
        raise NotImplementedError(f"{type(self).__name__} must define action_count().")

    def sample_states(self, key: PRNGKeyArray, num_samples: int) -> Array:
        """States from the data distribution mu."""
        raise NotImplementedError(f"{type(self).__name__} must define sample_states(key, n).")

    def step(self, key: PRNGKeyArray, states: Array, actions: Int[Array, " n"]) -> Step:
        """The reward, the discount (0 on termination) and the next state of each pair."""
        raise NotImplementedError(f"{type(self).__name__} must define step(key, states, actions).")

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        """The features of each state, without noise."""
        raise NotImplementedError(f"{type(self).__name__} must define state_features(states).")

    def grid(self) -> Array:
        """The states on which policy iteration reports its policies."""
        raise NotImplementedError(f"{type(self).__name__} must define grid() for policy iteration.")

    def action_probabilities(self, states: Array) -> Float[Array, "n actions"]:
        """The target policy; uniform unless overridden."""
        return jnp.full((len(states), self.action_count()), 1 / self.action_count(), float)

    def behavior_probabilities(self, states: Array) -> Float[Array, "n actions"]:
        """The behavior policy; by default uniform for action values, and else the target policy."""
        if self.action_values:
            return GenerativeModel.action_probabilities(self, states)
        return self.action_probabilities(states)

    def sample_starts(self, key: PRNGKeyArray, num_samples: int) -> Array:
        """States in which episodes start; by default those of `sample_states`."""
        return self.sample_states(key, num_samples)

    def sample(self, key: PRNGKeyArray, num_samples: int) -> Transitions:
        """Independent transitions from the data distribution. A behavior policy adds ratios."""
        return draw_within_memory(self._sample, key, num_samples, False)

    def sample_pairs(self, key: PRNGKeyArray, num_samples: int) -> DoubleSample:
        """The transitions that `sample` draws with this key, each with a second outcome.

        Pairs have no ratios, so for state values their outcomes always follow the target policy.
        """
        return draw_within_memory(self._sample, key, num_samples, True)

    def sample_experience(self, key: PRNGKeyArray, num_samples: int) -> Experience:
        """The transitions that `sample` draws with this key, with state features as observations.

        For state values every row has the action 0, and `next_policy` has one column.
        """
        return draw_within_memory(self._sample, key, num_samples, False, True)

    def sample_trajectory(
        self, key: PRNGKeyArray, num_samples: int, *, experience: bool = False
    ) -> Any:
        """Consecutive rows of the behavior policy, with `first` and `ratio`.

        They are `Transitions`, or `Experience` on request. A new episode starts after each row
        whose discount is 0, and at any time limit.
        """
        experience = checks.flag("experience", experience)
        rows = draw_within_memory(self._trajectory, key, num_samples, experience)
        if not checks.is_traced(rows.ratio) and jnp.isnan(rows.ratio).any():
            raise ValueError(f"At row {jnp.isnan(rows.ratio).argmax()}, {UNCOVERED}")
        return rows

    @functools.partial(jax.jit, static_argnums=(2, 3, 4))
    def _sample(self, key: PRNGKeyArray, size: int, double: bool, experience: bool = False) -> Any:
        states, ratios = draw_states(self, key, size), self._has_behavior() and not double
        return simulated(self, key, states, double=double, experience=experience, ratios=ratios)(
            self.action_probabilities
        )

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def _trajectory(self, key: PRNGKeyArray, size: int, experience: bool) -> Any:
        steps = self._walk(
            keys.stream(key, "walk"), self.sample_starts(keys.stream(key, "starts"), size)
        )
        # Observations may be noisy, so within an episode a row reuses the previous row's next one.
        next_seen = self._observe(keys.stream(key, "observation"), steps.following)
        fresh = self._observe(keys.stream(key, "first observation"), steps.states)
        seen = jnp.where(steps.first[:, None], fresh, jnp.roll(next_seen, 1, 0))
        policy = self.action_probabilities(steps.following) if self.action_values else None
        rows = _rows(
            seen, steps.actions, steps.reward, steps.discount, next_seen, policy, experience
        )
        return dataclasses.replace(
            _with_ratios(self, rows, steps.states, steps.actions), first=steps.first
        )

    def _walk(self, key: PRNGKeyArray, starts: Array) -> Walk:
        def move(state: Array, key: PRNGKeyArray) -> tuple[Array, Array, Any]:
            probabilities = self.behavior_probabilities(state[None])
            action = keys.from_each_row(keys.stream(key, "actions"), probabilities)
            outcome = self.step(keys.stream(key, "step"), state[None], action)
            reward, discount, following = (jnp.asarray(x)[0] for x in outcome)
            return discount == 0, following, (action[0], reward, discount, following)

        states, first, rest = walk(move, starts, jax.random.split(key, len(starts)), self._limit())
        return Walk(states, *rest, first)  # type: ignore[call-arg]

    def _limit(self) -> int | None:
        """The most steps of an episode."""
        return None

    def _has_behavior(self) -> bool:
        """Whether a behavior policy was given."""
        return type(self).behavior_probabilities is not GenerativeModel.behavior_probabilities

    def _observe(self, key: PRNGKeyArray, states: Array) -> Float[Array, "n p"]:
        """The states' features with any observation noise, as the learner sees them."""
        return self.state_features(states)


def draw_states(problem: GenerativeModel, key: PRNGKeyArray, size: int) -> Array:
    """The states from which `problem.sample(key, size)` starts."""
    return problem.sample_states(keys.stream(key, "states"), size)


def simulated(
    problem: GenerativeModel,
    key: PRNGKeyArray,
    states: Array,
    *,
    double: bool,
    every_action: bool = False,
    behavior: PolicyFunction | None = None,
    experience: bool = False,
    ratios: bool = False,
) -> Callable[[PolicyFunction], Any]:
    """Simulate from `states`, and return the dataset as a function of the policy to evaluate.

    For action values the actions follow `behavior`, or else the problem's, and the policy enters
    only the next features. For state values the policy picks the actions: `every_action` simulates
    them all in advance, so that one set of samples serves any policy. `experience` asks for
    `Experience` in place of `Transitions`. With `ratios` the problem's behavior policy picks the
    actions for state values too, and the rows have its ratios.
    """
    if behavior is None and problem._has_behavior():
        behavior = problem.behavior_probabilities
    seen = problem._observe(keys.stream(key, "observation"), states)
    count = problem.action_count()

    def simulate(key: PRNGKeyArray, actions: Array) -> tuple[Array, Array, Array, Array]:
        reward, discount, following = problem.step(keys.stream(key, "step"), states, actions)
        next_seen = problem._observe(keys.stream(key, "observation"), following)
        return reward, discount, following, next_seen

    @functools.cache  # Both outcomes follow one action.
    def draw_actions() -> Array:
        shared = keys.stream(key, "actions")
        if behavior is None:
            return (keys.uniform(shared, (len(states),)) * count).astype(jnp.int32)
        return keys.from_each_row(shared, behavior(states))

    def for_action_values(outcome_key: PRNGKeyArray) -> Callable[[PolicyFunction], Any]:
        actions = draw_actions()
        reward, discount, following, next_seen = simulate(outcome_key, actions)

        def under(policy: PolicyFunction) -> Any:
            rows = _rows(seen, actions, reward, discount, next_seen, policy(following), experience)
            return _with_ratios(problem, rows, states, actions) if ratios else rows

        return under

    def for_state_values(outcome_key: PRNGKeyArray) -> Callable[[PolicyFunction], Any]:
        if every_action:
            table = jax.vmap(lambda k, action: simulate(k, jnp.full(len(states), action)))(
                jax.random.split(keys.stream(outcome_key, "every action"), count), jnp.arange(count)
            )

        def under(policy: PolicyFunction) -> Any:
            acting = problem.behavior_probabilities if ratios else policy
            actions = keys.from_each_row(keys.stream(outcome_key, "actions"), acting(states))
            if every_action:
                drawn = tuple(x[actions, jnp.arange(len(states))] for x in table)
            else:
                drawn = simulate(outcome_key, actions)
            reward, discount, _, next_seen = drawn
            rows = _rows(seen, actions, reward, discount, next_seen, None, experience)
            return _with_ratios(problem, rows, states, actions) if ratios else rows

        return under

    build = for_action_values if problem.action_values else for_state_values
    first = build(keys.stream(key, "first"))
    if not double:
        return first
    second = build(keys.stream(key, "second"))
    return lambda policy: pair(first(policy), second(policy))


def _rows(
    seen: Array,
    actions: Array,
    reward: Array,
    discount: Array,
    next_seen: Array,
    next_policy: Array | None,
    experience: bool,
) -> Any:
    """Build `Experience` if `experience`, and otherwise `Transitions`.

    A `next_policy` of None means that the rows are of state values.
    """
    if next_policy is None and not experience:
        return Transitions(seen, reward, discount, next_seen)
    if next_policy is None:
        actions, next_policy = jnp.zeros_like(actions), jnp.ones_like(seen[:, :1])
    if experience:
        return Experience(seen, actions, reward, discount, next_seen, next_policy)
    features = action_blocks(seen, jax.nn.one_hot(actions, next_policy.shape[1], dtype=seen.dtype))
    return Transitions(features, reward, discount, action_blocks(next_seen, next_policy))


def _with_ratios(problem: GenerativeModel, rows: Any, states: Array, actions: Array) -> Any:
    """Add importance ratios to the rows.

    A ratio is NaN at a state where the target policy can take an action that the behavior policy
    never does.
    """
    target, behavior = problem.action_probabilities(states), problem.behavior_probabilities(states)
    taken = jnp.arange(len(actions)), actions
    ratio = jnp.where(
        jnp.any((target > 0) & (behavior == 0), 1), jnp.nan, target[taken] / behavior[taken]
    )
    kind = {} if isinstance(rows, Experience) else {"action_values": problem.action_values}
    return dataclasses.replace(rows, ratio=ratio, **kind)


def draw_within_memory(draw: Callable[..., Any], key: PRNGKeyArray, count: Any, *rest: Any) -> Any:
    """Return `draw(key, count, *rest)`, or raise if its rows and one copy would not fit in memory.

    Inside a traced program, such as a sweep's, the caller plans the memory.
    """
    count = checks.integer("num_samples", count)
    if count > _FEW_ROWS and not checks.is_staging():
        rows = jax.eval_shape(lambda key: draw(key, count, *rest), key)
        size = 2 * sum(map(memory.nbytes, jax.tree.leaves(rows)))
        memory.require(size, f"Drawing {count:,} rows", "lower num_samples")
    return draw(key, count, *rest)
