"""Approximate policy iteration (Maillard, Munos, Lazaric and Ghavamzadeh, Figure 1)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxstab.algorithms.brm import mean_error_product
from jaxstab.algorithms.fit import fit
from jaxstab.algorithms.least_squares import is_least_squares
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.models import require_linear
from jaxstab.numerics import checks, keys
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.overrides import inherits
from jaxstab.numerics.record import Record, static
from jaxstab.numerics.solution import RUN_VARIABLES, Status
from jaxstab.problems.counted import draw_counted, is_counting_cost_effective
from jaxstab.problems.dynamics import Suboptimality
from jaxstab.problems.generative import GenerativeModel, draw_states, simulated
from jaxstab.problems.modeled import exactly, known_model
from jaxstab.problems.protocols import Problem
from jaxstab.studies.study import (
    Arrays,
    Coordinates,
    Experiment,
    Results,
    get_eigenvalue_results,
    get_status_results,
    mask_failed,
    refine_results,
)

# Action values within this many machine epsilons of the best, in relative terms, are tied.
_TIE = 16
_DEFAULT_LOOKAHEAD = 32


class PolicyIteration(Record):
    """Evaluate the greedy policy of the last fit, again and again, from weights of 0.

    With `BRM` this is BRM-PI, and with `LSTD` it is LSPI. Along `iteration` k = 1..K it records:

    - `policy`: the action of pi_k in each state of the problem's grid. The result is the last one.
      A tie goes to the lowest action.
    - `weights`, `status` and `empirical_residual` of the fit f_k to that policy.
    - `kept_policy`: whether that fit failed, so that the policy stayed as it was.
    - `residual`, B(f_k), and `suboptimality`, ||V* - V^pi_k|| in the start distribution's norm,
      where the problem's model is known.

    For each run, `cycle_length` says how many iterations ago the next policy, pi_(K+1), was last
    seen. It is 0 if that policy is new or the last fit failed. `converged` is `cycle_length == 1`.
    """

    num_samples: int = static(default=2000)
    """n, the number of states in a dataset."""
    num_iterations: int = static(default=10)
    """K, the number of policies."""
    reuse_samples: bool = static(default=False)
    """Draw one dataset for all actions and iterations, and not a fresh one each iteration."""
    lookahead_samples: int | None = static(default=None)
    """How many next states the greedy step samples for each action, with state values. By default
    it uses a finite problem's exact model, and otherwise 32 samples."""

    def __post_init__(self) -> None:
        whole = checks.integer
        checks.fields(self, num_samples=whole, num_iterations=whole, reuse_samples=checks.flag)
        if self.lookahead_samples is not None:
            checks.fields(self, lookahead_samples=whole)

    def coordinates(self, algorithm: Algorithm, problem: Problem) -> Coordinates:
        """The axes of the results."""
        iteration = {"iteration": np.arange(1, self.num_iterations + 1)}
        names = [*RUN_VARIABLES, "kept_policy", "empirical_residual", "residual", "suboptimality"]
        names += ["min_eigenvalue", "max_eigenvalue", "condition_number"]
        return dict.fromkeys(names, iteration) | {
            "policy": {**iteration, "state": None},
            "weights": {**iteration, "feature": None},
        }

    def experiment(self, algorithm: Algorithm, problem: Problem) -> Experiment:
        """One seed, as a pure function of its key."""
        require_linear(algorithm, "PolicyIteration")
        if not isinstance(problem, GenerativeModel):
            raise ValueError(
                "Policy iteration needs a GenerativeModel, with step(), which "
                f"{type(problem).__name__} is not."
            )
        if problem.action_values and self.lookahead_samples is not None:
            raise ValueError(
                "lookahead_samples is for state values: give the problem action_values=False."
            )
        grid, count = problem.grid(), problem.action_count()
        start = jnp.zeros(
            problem.state_features(grid).shape[1] * (count if problem.action_values else 1)
        )
        known = known_model(problem)
        suboptimality = None if known is None else Suboptimality.within(known.dynamics())

        def draw(key: PRNGKeyArray) -> Callable[[Any], Any]:
            states = draw_states(problem, key, self.num_samples)
            double, reuse = algorithm.double_sampling, self.reuse_samples
            counts = known and is_counting_cost_effective(known, self.num_samples, double=double)
            if known and counts and is_least_squares(algorithm):
                return draw_counted(known, key, states, double=double, every_action=reuse)
            return simulated(problem, key, states, double=double, every_action=reuse)

        def run(key: PRNGKeyArray) -> Results:
            reused = draw(keys.stream(key, "data")) if self.reuse_samples else None

            def greedy(weights: Array) -> Callable[[Array], Array]:
                return self._greedy(problem, weights, keys.stream(key, "lookahead"))

            def iterate(weights: Array, iteration: Array) -> tuple[Array, Results]:
                iteration_key = jax.random.fold_in(keys.stream(key, "iteration"), iteration)
                policy = greedy(weights)
                data = (reused or draw(keys.stream(iteration_key, "data")))(policy)
                solution = fit(
                    algorithm,
                    data,
                    key=keys.stream(iteration_key, "order"),
                    initial_weights=weights,
                )
                failed = (solution.status == Status.DIVERGED) | ~jnp.isfinite(
                    solution.weights
                ).all()

                table, fitted = policy(grid), solution.weights
                results = {
                    "weights": fitted,
                    "empirical_residual": mean_error_product(fitted, data),
                }
                if known is not None:
                    results["residual"] = known.model(table).msbe(fitted)
                results = mask_failed(results, where=failed)
                results |= get_eigenvalue_results(solution) | get_status_results(solution)
                if suboptimality is not None:
                    results["suboptimality"] = suboptimality.of(table)
                return jnp.where(failed, weights, fitted), results | {
                    "policy": table.argmax(1).astype(jnp.int16),
                    "kept_policy": failed,
                }

            weights, results = jax.lax.scan(iterate, start, jnp.arange(self.num_iterations))
            following = greedy(weights)(grid).argmax(1).astype(jnp.int16)
            cycle = _cycle_length(results["policy"], following, results["kept_policy"])
            return results | {"cycle_length": cycle, "converged": cycle == 1}

        return run

    def _greedy(
        self, problem: GenerativeModel, weights: Array, key: PRNGKeyArray
    ) -> Callable[[Array], Array]:
        """The greedy policy (Eq. 13), as a function from states to one-hot actions."""
        count, known = problem.action_count(), known_model(problem)
        dynamics = known.dynamics() if known and known.finite else None

        def scores(states: Array) -> Float[Array, "n actions"]:
            if problem.action_values:
                return matmul(problem.state_features(states), weights.reshape(count, -1).T)
            if dynamics is not None and self.lookahead_samples is None:
                return dynamics.lookahead(matmul(problem.state_features(states), weights))
            draws = jax.random.split(key, self.lookahead_samples or _DEFAULT_LOOKAHEAD)
            return _sampled_lookahead(problem, weights, draws, states)

        def policy(states: Array) -> Float[Array, "n actions"]:
            score = scores(states)
            rounding = _TIE * jnp.finfo(score.dtype).eps * jnp.max(jnp.abs(score), 1, keepdims=True)
            first_best = jnp.argmax(score >= score.max(1, keepdims=True) - rounding, 1)
            return jax.nn.one_hot(first_best, count, dtype=score.dtype)

        if dynamics is None:
            return policy
        table = policy(problem.grid())
        return lambda states: table[states]


def _sampled_lookahead(
    problem: GenerativeModel, weights: Array, draws: PRNGKeyArray, states: Array
) -> Float[Array, "n actions"]:
    """The mean of r + gamma f(y) over sampled next states.

    Every state and action is given the same keys, so that the policy is a fixed function of the
    state, and actions are compared on common random numbers.
    """

    def backup(key: PRNGKeyArray, state: Array, action: Array) -> Array:
        reward, discount, following = problem.step(key, state[None], action[None])
        return (reward + discount * matmul(problem.state_features(following), weights))[0]

    def add(total: Array, key: PRNGKeyArray) -> tuple[Array, None]:
        every_pair = jax.vmap(jax.vmap(backup, (None, None, 0)), (None, 0, None))
        return total + every_pair(key, states, actions), None

    actions = jnp.arange(problem.action_count(), dtype=jnp.int32)
    return jax.lax.scan(add, jnp.zeros((len(states), len(actions))), draws)[0] / len(draws)


@refine_results.register(PolicyIteration)
def _refined(study: PolicyIteration, problem: Problem, results: Arrays) -> Arrays:
    """Recompute the suboptimality in float64, and replace the values that were inaccurate.

    It is a small difference of large values, which float32 may not resolve.
    """
    known, result = known_model(problem), results.get("suboptimality")
    overridden = not inherits(study, PolicyIteration, "experiment")
    if overridden or known is None or result is None or result.dtype == np.float64:
        return {}
    actions = results["policy"]
    policies, indices = np.unique(actions.reshape(result.size, -1), axis=0, return_inverse=True)
    with exactly():
        loss, choices = Suboptimality.within(known.dynamics()), np.eye(known.problem.action_count())
        exact = np.array([loss.of(choices[p]) for p in policies])[indices].reshape(result.shape)
    right = np.isclose(result, exact, rtol=1e-4, atol=0)
    return {"suboptimality": np.where(right, result, exact).astype(result.dtype)}


def _cycle_length(policies: Int[Array, "K S"], following: Int[Array, " S"], kept: Array) -> Array:
    seen = jnp.all(policies == following[None, :], 1)[::-1]
    return jnp.where(seen.any() & ~kept[-1], seen.argmax() + 1, 0).astype(jnp.int32)
