"""Factorizations that do not deadlock when chunks run on several threads."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from jaxstab.numerics.context import current


def call_unbatched(function: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
    """Call a LAPACK function, unbatched when seeds run sequentially. The call has no gradient.

    A batched call spreads its matrices over XLA's thread pool and waits for them, which deadlocks
    when every thread of the pool is running a chunk.
    """
    call = functools.partial(function, **options)
    return (sequential_vmap(call) if current().sequential else call)(*jax.lax.stop_gradient(arrays))
