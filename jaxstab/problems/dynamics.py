"""Finite dynamics, and their exact values by linear algebra."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxstab.numerics import memory
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.reachability import reaches
from jaxstab.numerics.record import Record
from jaxstab.numerics.solve import solve_unchecked

PolicyTable = Float[Array, "S A"]


class Dynamics(Record):
    """S states and A actions, each pair with a list of M outcomes.

    Attributes:
        probability: The probability of each outcome.
        next_state: The state that each leads to. A state may appear more than once in a list.
        reward: The expected reward of each outcome.
        discount: Gamma, or 0 where the outcome ends the episode.
        start: The distribution of first states.
    """

    probability: Float[Array, "S A M"]
    next_state: Int[Array, "S A M"]
    reward: Float[Array, "S A M"]
    discount: Float[Array, "S A M"]
    start: Float[Array, " S"]

    def uniform_policy(self) -> PolicyTable:
        """Every action with equal probability."""
        shape = self.probability.shape[:2]
        return jnp.full(shape, 1 / shape[1], self.probability.dtype)

    def mean_reward(self) -> Float[Array, "S A"]:
        """r(s, a)."""
        return jnp.sum(self.probability * self.reward, -1)

    def kernel(self) -> Float[Array, "S A S"]:
        """The discounted transition kernel gamma P(s' | s, a), without terminating outcomes."""
        states, actions, _ = self.probability.shape
        size = states**2 * actions * self.probability.dtype.itemsize
        memory.require(size, f"Exact answers for {states:,} states", "use fewer states")
        index = jnp.arange(states)[:, None, None], jnp.arange(actions)[None, :, None]
        empty = jnp.zeros((states, actions, states), self.probability.dtype)
        return empty.at[*index, self.next_state].add(self.probability * self.discount)

    def chain(self, policy: PolicyTable) -> Float[Array, "S S"]:
        """The policy's discounted state-to-state transition matrix, gamma P^pi."""
        return jnp.sum(policy[:, :, None] * self.kernel(), 1)

    @jax.jit
    def lookahead(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """The action values r + gamma P V, from the state values V."""
        onward = self.probability * self.discount
        future = jnp.where(onward > 0, onward * values[self.next_state], 0)
        return self.mean_reward() + jnp.sum(future, -1)

    @jax.jit
    def values(self, policy: PolicyTable) -> Float[Array, " S"]:
        """V^pi, with NaN at states from which undiscounted rewards can go on forever."""
        earned = jnp.sum(policy * self.mean_reward(), 1)
        chain = self.chain(policy)
        # With gamma = 1, I - P is singular on any closed set of states. Such a set is worth 0 if
        # it pays nothing, and has no value otherwise.
        ending = self._ending(policy)
        rewarding = reaches(chain, (earned != 0) | ending.all())
        endless = reaches(chain, ~reaches(chain, ending | ~rewarding))
        solved = rewarding & ~endless
        system = jnp.eye(len(chain), dtype=chain.dtype) - jnp.where(solved[:, None], chain, 0)
        return jnp.where(endless, jnp.nan, _solve(system, jnp.where(solved, earned, 0)))

    @functools.partial(jax.jit, static_argnums=2)
    def start_value(self, policy: PolicyTable, limit: int | None) -> Float[Array, ""]:
        """The policy's expected return from the start, in episodes of up to `limit` steps."""
        if limit is None:
            values = self.values(policy)
        else:
            earned, chain = jnp.sum(policy * self.mean_reward(), 1), self.chain(policy)
            values = jax.lax.fori_loop(1, limit, lambda _, x: earned + matmul(chain, x), earned)
        return jnp.sum(jnp.where(self.start > 0, self.start * values, 0))

    @jax.jit
    def visits(self, policy: PolicyTable) -> Float[Array, " S"]:
        """The discounted visit distribution from the start.

        With gamma = 1 it counts only the states from which the episode can still end.
        """
        chain = self.chain(policy)
        passing = reaches(chain, self._ending(policy))
        system = jnp.eye(len(chain), dtype=chain.dtype) - jnp.where(passing[:, None], chain, 0)
        counts = _solve(system.T, self.start)
        counts = jnp.where(passing & reaches(chain.T, self.start > 0), jnp.maximum(counts, 0), 0)
        return counts / counts.sum()

    @functools.partial(jax.jit, static_argnums=2)
    def long_run_visits(self, policy: PolicyTable, limit: int | None) -> Float[Array, " S"]:
        """Each state's share of a long trajectory, whose episodes last up to `limit` steps.

        Without a limit, the result is NaN if the trajectory can reach several closed sets of
        states, since chance then decides which one it stays in.
        """
        undiscounted = jnp.where(self.discount > 0, 1, jnp.zeros_like(self.discount))
        continuing = dataclasses.replace(self, discount=undiscounted).chain(policy)
        if limit is not None:
            visit = lambda _, counts: self.start + matmul(counts, continuing)  # noqa: E731
            counts = jax.lax.fori_loop(1, limit, visit, self.start)
            return counts / counts.sum()
        ending = jnp.sum(policy[:, :, None] * self.probability * (1 - undiscounted), (1, 2))
        chain = continuing + jnp.outer(ending, self.start)
        seen = reaches(chain.T, self.start > 0)
        # With one closed set of states, the stationary d solves d (I - P + 1 start^T) = start.
        chain = jnp.where(seen[:, None], chain, self.start[None])
        identity = jnp.eye(len(chain), dtype=chain.dtype)
        counts = _solve((identity - chain + self.start[None]).T, self.start)
        commonest = identity[counts.argmax()] > 0
        counts = jnp.where(reaches(chain.T, commonest), jnp.maximum(counts, 0), 0)
        return jnp.where(reaches(chain, commonest).all(), counts / counts.sum(), jnp.nan)

    @jax.jit
    def optimal_policy(self) -> PolicyTable:
        """An optimal policy, by policy iteration from the uniform one.

        A state changes its action only for a real gain, so that with gamma = 1 a tie never leads
        into an endless loop. A state whose actions all tie therefore stays uniform.
        """
        dynamics = jax.lax.stop_gradient(self)

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            policy, _, rounds = state
            q = dynamics.lookahead(dynamics.values(policy))
            rounding = 16 * jnp.finfo(q.dtype).eps * jnp.max(jnp.abs(q))
            gains = q.max(1) > jnp.sum(policy * q, 1) + rounding
            greedy = jax.nn.one_hot(q.argmax(1), q.shape[1], dtype=q.dtype)
            return jnp.where(gains[:, None], greedy, policy), gains.any(), rounds + 1

        # Exact policy iteration cannot cycle; the limit is for ties that rounding keeps flipping.
        limit = 100 + dynamics.probability.shape[0] * dynamics.probability.shape[1]
        start = dynamics.uniform_policy(), jnp.array(True), jnp.array(0)
        return jax.lax.while_loop(lambda state: state[1] & (state[2] < limit), improve, start)[0]

    def _ending(self, policy: PolicyTable) -> Bool[Array, " S"]:
        """The states where the policy can take a step that is discounted or terminates."""
        taken = policy[:, :, None] * self.probability > 0
        return jnp.any(taken & (self.discount < 1), (1, 2))


class Suboptimality(Record):
    """Measures how far a policy's values fall below the optimal values, `best`."""

    dynamics: Dynamics
    best: Float[Array, " S"]

    @staticmethod
    def within(dynamics: Dynamics) -> "Suboptimality":
        """Build the measure for these dynamics.

        If gamma < 1 and no episode ends, a constant in every reward shifts all values alike and
        only costs precision, so the mean reward is subtracted.
        """
        endless = jnp.all((dynamics.discount > 0) | (dynamics.probability == 0))
        offset = jnp.where(
            endless & (dynamics.discount.max() < 1), dynamics.mean_reward().mean(), 0
        )
        dynamics = dataclasses.replace(dynamics, reward=dynamics.reward - offset)
        return Suboptimality(dynamics, dynamics.values(dynamics.optimal_policy()))

    @jax.jit
    def of(self, policy: PolicyTable) -> Float[Array, ""]:
        """||V* - V^pi|| in the start distribution's norm.

        Differences within the rounding error of V* count as 0. The result is infinite if V^pi is
        undefined at a start state, because undiscounted rewards go on forever.
        """
        start, loss = self.dynamics.start, self.best - self.dynamics.values(policy)
        rounding = 16 * jnp.finfo(loss.dtype).eps * jnp.max(jnp.abs(self.best))
        loss = jnp.where((start == 0) | (jnp.abs(loss) <= rounding), 0, loss)
        return jnp.where(jnp.isnan(loss).any(), jnp.inf, jnp.sqrt(jnp.sum(start * loss**2)))


def _solve(matrix: Float[Array, "S S"], vector: Float[Array, " S"]) -> Float[Array, " S"]:
    return jax.lax.custom_linear_solve(
        lambda x: matmul(matrix, x),
        vector,
        solve=lambda _, b: solve_unchecked(matrix, b),
        transpose_solve=lambda _, b: solve_unchecked(matrix.T, b),
    )
