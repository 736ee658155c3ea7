"""The cosine as a polynomial, since XLA may not vectorize `jnp.cos` on a CPU."""

import math

import jax.numpy as jnp
from jaxtyping import Array

# The Taylor series of cos(pi t) in t^2, highest power first. For |t| <= 1/2 it errs by under 1e-8.
_COEFFICIENTS = [(-(math.pi**2)) ** k / math.factorial(2 * k) for k in reversed(range(7))]


def cos_pi(t: Array) -> Array:
    """cos(pi t)."""
    if t.dtype != jnp.float32:
        return jnp.cos(jnp.pi * t)
    whole = jnp.round(t)
    square, value = (t - whole) ** 2, jnp.zeros_like(t)
    for coefficient in _COEFFICIENTS:
        value = value * square + coefficient
    return jnp.where(whole == 2 * jnp.round(whole / 2), value, -value)
