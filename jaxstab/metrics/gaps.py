"""How far apart two fits are, and how far the first is from the truth.

Each function reduces the last axis, that of the rows. The prediction and Bellman gaps use only
operators and array methods, so they also take a certificate's differences, which are NumPy arrays.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxstab.metrics.fits import TwinFits


def measure_prediction_gap(twins: TwinFits) -> Any:
    """The held-out mean of |v(w) - v(w')|."""
    return abs(twins.comparison.value_difference).mean(-1)


def measure_bellman_gap(twins: TwinFits) -> Any:
    """The held-out mean of |delta^2(w) - delta^2(w')|, where delta is the TD error."""
    comparison = twins.comparison
    return abs(_subtract_squares(comparison.td_error, comparison.td_error_difference)).mean(-1)


def measure_generalization_gap(twins: TwinFits) -> Array:
    """The held-out mean of delta^2(w), minus its training mean."""
    return jnp.mean(twins.comparison.td_error**2, -1) - jnp.mean(twins.training_errors**2, -1)


def measure_true_error(twins: TwinFits) -> Array | None:
    """TE(w), the l2 distance from the true values; None if they are unknown."""
    error = twins.comparison.true_error
    return None if error is None else jnp.sqrt(jnp.sum(error**2, -1))


def measure_true_error_gap(twins: TwinFits) -> Array | None:
    """|TE(w) - TE(w')|, as |TE(w)^2 - TE(w')^2| / (TE(w) + TE(w')) so that no digits cancel."""
    if (error := twins.comparison.true_error) is None:
        return None
    square = jnp.sum(error**2, -1)
    excess = jnp.sum(_subtract_squares(error, twins.comparison.true_error_difference), -1)
    total = jnp.sqrt(square) + jnp.sqrt(jnp.maximum(square - excess, 0))
    return jnp.abs(excess) / jnp.where(total > 0, total, 1)


def measure_return_gap(twins: TwinFits) -> Array:
    """The absolute difference between the returns; 0 if both are the same infinity."""
    first, second = twins.returns
    return jnp.where(first == second, 0, jnp.abs(first - second))


def _subtract_squares(error: Any, difference: Any) -> Any:
    """Return e^2 - e'^2, from `error` = e and `difference` = e - e'."""
    return difference * (2 * error - difference)
