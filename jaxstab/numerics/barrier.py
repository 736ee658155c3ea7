"""Keep XLA from fusing a computation into its consumers, so that it is done only once.

XLA otherwise copies it into each operation that reads the result. A CPU then recomputes it, often
without SIMD, and for a GPU it is compiled again. On a CPU XLA can fuse across an optimization
barrier, but not across a call.
"""

import functools
from collections.abc import Callable

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from jaxstab.numerics.context import current


def prevent_fusion(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a function of arrays so that XLA fuses it with nothing else."""
    inner = jax.jit(function)

    def tagged(*arrays: Array) -> Array:
        return set_xla_metadata(inner(*arrays), inlineable="false")

    def fenced(*arrays: Array) -> Array:
        return jax.lax.optimization_barrier(inner(*jax.lax.optimization_barrier(arrays)))

    @jax.jit
    @functools.wraps(function)
    def call(*arrays: Array) -> Array:
        return jax.lax.platform_dependent(*arrays, cpu=tagged, default=fenced)

    return call


def prevent_fusion_if_sequential(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap `function` so that it is `prevent_fusion` only when seeds run sequentially."""
    apart = prevent_fusion(function)
    return lambda *arrays: (apart if current().sequential else function)(*arrays)
