"""Rows that are quick to read in a loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def take(tree: Any, index: Array) -> Any:
    """One row of every leaf, without the handling of negative indices that `x[index]` adds."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False),
        tree,
    )


def padded(vectors: Array) -> Array:
    """Zero-pad the last axis to a multiple of 8, so that no SIMD loop needs a scalar tail."""
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, -vectors.shape[-1] % 8)])
