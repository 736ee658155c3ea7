"""Evaluate a model at every record of a fit, in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxstab.numerics.context import current
from jaxstab.numerics.programs import get_max_array_size
from jaxstab.numerics.rows import take

# The limit on the elements of one intermediate array of a run, summed over a batch of records.
_MAX_ELEMENTS = 2**18


def each_record(function: Callable[[Array], Any], path: Float[Array, "records d"]) -> Any:
    """Map `function` over the records of `path`, like `vmap` but in bounded memory.

    A CPU takes one record at a time, which stays in its cache. An accelerator takes as many as fit,
    since each iteration of a loop launches its kernels anew.
    """
    if not current().together:
        return jax.lax.map(function, path)
    return map_in_batches(function, path, _MAX_ELEMENTS)


def map_in_batches(
    function: Callable[[Array], Any], path: Float[Array, "records d"], max_elements: int
) -> Any:
    """`vmap` over as many records at a time as keep each array within `max_elements`."""
    once = jax.jit(function)
    record = jax.ShapeDtypeStruct(path.shape[1:], path.dtype)
    max_batch_size = max(1, max_elements // get_max_array_size(once.trace(record).jaxpr))
    if len(path) <= max_batch_size:
        return jax.vmap(once)(path)
    batch_count = -(-len(path) // max_batch_size)
    # The batches are padded to one size, since a remainder would be compiled separately. Each reads
    # its records by index, which saves a padded copy of `path`.
    batch_size = -(-len(path) // batch_count)
    indices = jnp.arange(batch_count * batch_size, dtype=jnp.int32)
    results = jax.lax.map(lambda index: once(take(path, index)), indices, batch_size=batch_size)
    return jax.tree.map(lambda x: x[: len(path)], results)
