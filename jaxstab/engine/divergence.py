"""The tests that say when any fit has diverged, or has left the feasible range."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxstab.data.transitions import all_finite, outcome, td_columns
from jaxstab.engine.rule import Rule, get_reward_shift
from jaxstab.models import Model
from jaxstab.numerics import trees
from jaxstab.numerics.branch import cond_if_any, in_any_run
from jaxstab.numerics.reductions import max_abs
from jaxstab.numerics.solution import Solution, Status

# Values this many times larger than the rewards and the initial weights can explain have diverged.
DIVERGENCE_FACTOR = 100
# Values this many times larger are out of range: no approximation error explains them.
RANGE_FACTOR = 3


def detect_divergence(
    path: Float[Array, "records d"], rule: Rule, model: Model, rows: Any, added: Any, start: Any
) -> tuple[Array, Bool[Array, ""], Bool[Array, " records"]]:
    """Test a rule's recorded weights, `path`, for divergence.

    Returns the status, whether the data are finite, and for each record whether the run has
    diverged: its values are beyond the limit at that record and at every later one. Data that are
    not finite, or that a network's action mask rules out, fail at every record. `added` is a twin's
    replacement row, or None.
    """
    shift = get_reward_shift(rule)
    limit = _compute_value_limit(model, rows, added, start, rule.num_updates, shift)

    def exceeds_limit(record: Array) -> Array:
        return _exceeds_limit(model, rows, trees.shaped_like(start, record), limit)

    finite = all_finite((rows, added))
    if (accepted := model.accepts_rows(start, rows)) is not True:
        finite &= accepted
    failed = ~finite | exceeds_limit(path[-1])
    status = _test_range(model, rows, trees.shaped_like(start, path[-1]), limit)
    status = jnp.where(failed, jnp.int32(Status.DIVERGED), status)
    if len(path) == 1:
        return status, finite, failed[None]
    counts = jnp.arange(1, len(path) + 1, dtype=jnp.int32)

    def count_valid_records() -> Array:
        beyond = model.map_records(exceeds_limit, path)
        return max_abs(jnp.where(beyond | (counts == len(path)) | ~finite, 0, counts))

    valid_count = jax.lax.cond(in_any_run(failed), count_valid_records, lambda: jnp.int32(0))
    return status, finite, failed & (counts > valid_count)


def check_solution(
    solution: Solution, model: Model, rows: Any, start: Any, updates: float
) -> Solution:
    """A solver's `solution`, with a status that says if it diverged or is out of range.

    The answer of a checked linear solve is exact however large it is, so it diverges only by
    overflow.
    """
    status = jnp.asarray(solution.status, jnp.int32)
    if solution.condition_number is None or model.reads_experience:
        limit = _compute_value_limit(model, rows, None, start, updates)
        finite, beyond = all_finite(rows), _exceeds_limit(model, rows, solution.weights, limit)
    else:
        limit = _compute_value_limit(model, rows, None, None, updates)
        # The solver has checked its matrix, which is finite only if the data are. So the data need
        # a look only if it reported divergence, and then at the arrays that it has already built.
        sides = outcome(rows, 0), outcome(rows, 1)
        outcomes = [(td_columns(x), x.reward, x.ratio) for x in sides]
        finite = cond_if_any(
            status == Status.DIVERGED, lambda: all_finite(outcomes), jnp.array(True)
        )
        beyond = ~jnp.isfinite(solution.weights).all()
    diverged = ~finite | ((status == Status.OK) & beyond)
    status = jnp.where(status, status, _test_range(model, rows, solution.weights, limit))
    status = jnp.where(diverged, jnp.int32(Status.DIVERGED), status)
    return dataclasses.replace(solution, status=status, finite_data=finite)


def _test_range(model: Model, rows: Any, weights: Any, limit: Array) -> Array:
    """`OK` or `OUT_OF_RANGE`, by the values of the rows' own actions and the divergence `limit`."""
    if not model.has_critic:
        return jnp.int32(Status.OK)
    values = model.q_values(jax.lax.stop_gradient(weights), rows)
    # Rewards that all have one sign allow no value of the other, so that side is narrower.
    opposed = jnp.where(values > 0, rows.reward.max() <= 0, rows.reward.min() >= 0)
    factor = RANGE_FACTOR - (opposed & (max_abs(rows.reward) > 0)).astype(values.dtype)
    outside = max_abs(values / factor) > limit / DIVERGENCE_FACTOR
    return jnp.where(outside, jnp.int32(Status.OUT_OF_RANGE), jnp.int32(Status.OK))


def _compute_value_limit(
    model: Model, rows: Any, added: Any, start: Any, updates: float, shift: Any = 0
) -> Array:
    """The magnitude beyond which a value has diverged.

    `start` is None if the initial weights have no effect. If both the rewards and the initial
    values are 0, nothing sets a scale, so the limit is infinite.
    """
    reward = max_abs(rows.reward) + shift
    reward = reward if added is None else jnp.maximum(reward, max_abs(added.reward))
    horizon = jnp.minimum(1 / jnp.maximum(1 - max_abs(rows.discount), 0), updates)
    explained = jnp.where(reward == 0, 0, horizon * reward)
    explained += 0 if start is None else model.max_abs_value(start, rows)
    return jax.lax.stop_gradient(jnp.where(explained == 0, jnp.inf, DIVERGENCE_FACTOR * explained))


def _exceeds_limit(model: Model, rows: Any, weights: Any, limit: Array) -> Bool[Array, ""]:
    """Whether the weights have overflowed, or their values are beyond the limit."""
    weights = jax.lax.stop_gradient(weights)
    finite = all_finite(trees.parameters(weights))
    return ~(finite & (model.max_abs_value(weights, rows) <= limit))
