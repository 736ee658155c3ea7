"""A fitted policy's return: exact where the problem knows its model, and otherwise by rollouts."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.data.action_spaces import count_actions
from jaxstab.data.experience import Experience
from jaxstab.models import Model
from jaxstab.models.policies import match_observations
from jaxstab.numerics import trees
from jaxstab.numerics.branch import cond_if_any
from jaxstab.numerics.linear import matmul
from jaxstab.problems import acting, simulator
from jaxstab.problems.dynamics import Dynamics, PolicyTable
from jaxstab.problems.host import HostEnvironment
from jaxstab.problems.modeled import KnownModel, known_model
from jaxstab.problems.protocols import Problem


class Agent(NamedTuple):
    """A model's policy, acting in a problem.

    `template` gives the pytree of the weights, and `rows` the shapes of observations and actions.
    """

    model: Model
    template: Any
    problem: Problem
    rows: Experience

    def measure_returns(
        self, key: PRNGKeyArray, paths: Float[Array, "fits records d"], rollout_count: int
    ) -> Float[Array, "fits records"]:
        """The return under each vector of flattened weights. All rollouts share `key`."""
        if self.rows.legal is not None or self.rows.next_legal is not None:
            raise ValueError(
                "The rows have masks of legal actions, and a simulator gives none. For a return, "
                "put the mask in the observation, and let the network give -inf where it is false."
            )
        if (known := known_model(acting.get_environment(self.problem))) is not None:
            solve = functools.partial(self._solve_return, known)
            return jax.lax.map(functools.partial(self.model.map_records, solve), paths)
        leaves, structure = jax.tree.flatten(self)

        def sample(leaves: list[Any], key: PRNGKeyArray, vector: Array) -> Array:
            return jax.tree.unflatten(structure, leaves)._sample_return(key, rollout_count, vector)

        # A fit's records share one rollout loop, but on the host they would each need environments.
        # `sequential_vmap` allows no closure over a traced value.
        on_host = isinstance(acting.get_environment(self.problem), HostEnvironment)
        each = jax.vmap(
            functools.partial(sequential_vmap(sample) if on_host else sample, leaves, key)
        )
        return jax.lax.map(each, jax.lax.stop_gradient(paths))

    def _solve_return(self, known: KnownModel, vector: Array) -> Float[Array, ""]:
        """The exact discounted return. The policy is averaged over observation noise, if any."""
        node_weights, observations = known.observations()
        if known.problem is not self.problem:
            node_weights, observations = jnp.ones(1), self._observe(known.problem.grid())[None]
        weights = trees.shaped_like(self.template, vector)
        policies = jax.vmap(
            lambda x: self.model.policy(weights, match_observations(x, self.rows.observation))
        )(observations)
        table = jnp.sum(node_weights[:, None, None] * policies, 0)
        action_count = known.problem.action_count()
        indices = acting.get_action_indices(self.problem, count_actions(self.rows))
        action_map = jax.nn.one_hot(indices, action_count, dtype=table.dtype)
        policy = matmul(table, action_map)
        if (limit := known.problem.time_limit) is not None:
            return known.dynamics().start_value(policy, limit)
        return _solve_start_value(known.dynamics(), policy)

    def _sample_return(self, key: PRNGKeyArray, count: int, vector: Array) -> Float[Array, ""]:
        """The mean undiscounted return of `count` rollouts."""
        weights = trees.shaped_like(self.template, vector)

        def act(key: PRNGKeyArray, raw: Any) -> Array:
            observations = match_observations(self._observe(raw), self.rows.observation)
            actions = self.model.select_actions(key, weights, observations)
            return acting.convert_actions(self.problem, self.rows, actions)

        episodes = acting.create_simulator(acting.get_environment(self.problem))
        return simulator.mean_return(episodes, act, key, count)

    def _observe(self, raw: Any) -> Any:
        transform = acting.get_observation_transform(self.problem)
        return transform.apply(raw, linear=not self.model.has_network)


def _solve_start_value(dynamics: Dynamics, policy: PolicyTable) -> Float[Array, ""]:
    """The policy's value from the start distribution.

    If undiscounted rewards go on forever it is infinite, with the sign of the value under a slight
    discount.
    """

    def replace_nan() -> Array:
        discounted = dataclasses.replace(dynamics, discount=0.9999 * dynamics.discount)
        sign = jnp.where(discounted.start_value(policy, None) > 0, jnp.inf, -jnp.inf)
        return jnp.where(jnp.isnan(value), sign, value)

    value = dynamics.start_value(policy, None)
    return cond_if_any(jnp.isnan(value), replace_nan, value)
