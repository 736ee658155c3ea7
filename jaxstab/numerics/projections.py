"""Projections of the weights. They turn an overflowed weight into NaN, so as not to hide it."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Projection = Literal["l2", "box", "none"]


def norm(vectors: Float[Array, "*n d"]) -> Float[Array, "*n"]:
    """The l2 norm, without overflow in the squares and with a zero gradient at zero."""
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(vectors), -1))
    zero = largest == 0
    squares = jnp.sum((vectors / jnp.where(zero, 1, largest)[..., None]) ** 2, -1)
    return largest * jnp.sqrt(jnp.where(zero, 1, squares))


def size(weights: Float[Array, " d"], kind: Projection) -> Float[Array, ""]:
    """The least radius at which this projection leaves the weights as they are."""
    if kind == "none":
        return jnp.zeros((), weights.dtype)
    return jnp.max(jnp.abs(weights)) if kind == "box" else norm(weights)


def project(weights: Float[Array, " d"], radius: ArrayLike, kind: Projection) -> Float[Array, " d"]:
    """The nearest point of the l2 ball or the box of this radius, which may be infinite."""
    if kind == "none":
        return weights
    if kind == "box":
        return jnp.where(
            jnp.isfinite(weights), jnp.clip(weights, jnp.negative(radius), radius), jnp.nan
        )
    length = norm(weights)
    inside = length <= radius
    scale = jnp.where(inside, 1, radius) / jnp.where(inside, 1, length)
    return weights * jnp.where(jnp.isfinite(length), scale, jnp.nan)
