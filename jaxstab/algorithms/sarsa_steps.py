"""The SARSA update, and the paper's Algorithm 1 epoch by epoch, as plain functions."""

import dataclasses
import functools
import math
import typing
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxstab.algorithms.descent import DEFAULT_STEP
from jaxstab.data.transitions import (
    Transitions,
    check_linear_weights,
    check_order,
    check_transitions,
    importance,
    outcome,
    per_row,
    td_error,
    weighted,
)
from jaxstab.numerics import checks
from jaxstab.numerics.linear import add_scaled
from jaxstab.numerics.projections import Projection, project
from jaxstab.numerics.rows import take


def sarsa_step(weights: Array, target: Array, row: Transitions, step_size: Array) -> Array:
    """`sarsa_update` without its checks.

    By default a sweep of `FittedSARSA` does not run this, but tuned loops that restate it:
    `sarsa.py`, `coefficients.py` and `blocks.py` in engine/backends. `backend="scan"` runs this,
    and tests/engine/test_backends.py fails unless they all agree.
    """
    error = weighted(td_error(weights, target, row), importance(row))
    return add_scaled(weights, -step_size * error, row.features)


def sarsa_update(
    weights: ArrayLike, target: ArrayLike, transition: Transitions, *, step_size: ArrayLike
) -> Float[Array, " d"]:
    """w - alpha phi (phi.w - r - g psi.target), for one transition with no batch axis (Eq. 5).

    The notation is that of `Transitions`. For state values, the row's ratio multiplies the step.

    >>> step = Transitions(features=[1.0, 0.0], reward=1.0, discount=0.5, next_features=[0.0, 1.0])
    >>> sarsa_update([0.0, 0.0], [0.0, 4.0], step, step_size=0.5).tolist()
    [1.5, 0.0]
    """
    fields = {name: checks.real(name, x)[None] for name, x in per_row(transition).items()}
    batch: Any = dataclasses.replace(transition, **fields)
    if not isinstance(transition, Transitions) or batch.features.ndim != 2:
        shape = next(iter(fields.values())).shape[1:]
        raise ValueError(
            "transition must be one row of Transitions, with features of shape (d,), got "
            f"{type(transition).__name__} with features of shape {shape}."
        )
    data = check_transitions(batch)
    return sarsa_step(
        check_linear_weights("weights", weights, data),
        check_linear_weights("target", target, data),
        jax.tree.map(lambda x: x[0], data),
        jnp.asarray(checks.number("step_size", step_size), data.reward.dtype),
    )


def sarsa_epochs(
    initial_weights: ArrayLike,
    data: Transitions,
    order: ArrayLike,
    *,
    step_size: ArrayLike = DEFAULT_STEP,
    radius: ArrayLike = 100.0,
    projection: Projection = "l2",
) -> Float[Array, " d"]:
    """Run fitted SARSA (Algorithm 1) on a given order of rows, and return the final weights.

    A run that overflows returns NaN or infinity.

    Args:
        initial_weights: w0.
        data: The batch.
        order: Which transition each update takes, of shape [epochs, K].
        step_size: A number, or an array that broadcasts to the shape of `order`.
        radius: The radius of the ball or box onto which the weights are projected after each epoch.
        projection: "l2", "box" or "none".

    >>> loop = Transitions(features=[[1.0]], reward=[1.0], discount=[0.5], next_features=[[1.0]])
    >>> sarsa_epochs([0.0], loop, [[0, 0], [0, 0]], step_size=0.5).tolist()
    [1.21875]
    """
    data = outcome(check_transitions(data))
    draws, valid = check_order(order, len(data.reward))
    if draws.ndim != 2:
        raise ValueError(f"order must be integers of shape (epochs, K), got {draws.shape}.")
    checks.integer("K, the length of each row of order,", draws.shape[1])
    checks.every(
        "step_size", step_size, "finite and at least 0", lambda a: (a >= 0) & (a < math.inf)
    )
    checks.choice("projection", projection, typing.get_args(Projection))
    weights = check_linear_weights("initial_weights", initial_weights, data)
    steps = jnp.broadcast_to(jnp.asarray(step_size, weights.dtype), draws.shape)
    radius = jnp.asarray(checks.positive("radius", radius, infinite=True), weights.dtype)
    return jnp.where(valid, _epochs(weights, data, draws, steps, radius, projection), jnp.nan)


@functools.partial(jax.jit, static_argnames="projection")
def _epochs(
    weights: Array,
    data: Transitions,
    order: Array,
    steps: Array,
    radius: Array,
    projection: Projection,
) -> Array:
    def epoch(target: Array, draws: tuple[Array, Array]) -> tuple[Array, None]:
        def update(weights: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
            index, step_size = draw
            return sarsa_step(weights, target, take(data, index), step_size), None

        weights, _ = jax.lax.scan(update, target, draws)
        return project(weights, radius, projection), None

    return jax.lax.scan(epoch, weights, (order, steps))[0]
