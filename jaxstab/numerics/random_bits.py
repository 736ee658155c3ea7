"""Faster versions of `jax.random.bits` and `jax.random.fold_in`, with identical results.

On a CPU JAX runs the rounds of Threefry-2x32 (Salmon et al., 2011) as a loop of passes over memory,
which is several times slower to run and to compile than one fused pass. For a GPU, XLA spends
a third of a sweep's compile time on copies of those rounds, so a sweep there calls the precompiled
kernel of JAX's CUDA plugin.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxstab.numerics.barrier import prevent_fusion
from jaxstab.numerics.context import current, get_cuda_architecture, trace_cache_key

_THREEFRY = "threefry2x32"
# The CUDA kernel takes six words of memory for each draw, and the fused rounds take one.
_MAX_CUDA_KERNEL_DRAWS = 2**13


def random_bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """The same uint32 draws as `jax.random.bits`."""
    _refuse_seed(key)
    with trace_cache_key(None):  # The rounds are long, and no edit of a user's can change them.
        return _draw_bits(key, shape)


@functools.partial(jax.jit, static_argnums=1)
def _draw_bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    if jax.random.key_impl(key) != _THREEFRY:
        return jax.random.bits(key, shape, jnp.uint32)

    def draw_words(key_data: Array) -> Array:
        return jnp.bitwise_xor(*_threefry(key_data, lax.iota(jnp.uint32, math.prod(shape))))

    draw = draw_words if _uses_cuda_kernel(math.prod(shape)) else prevent_fusion(draw_words)
    return draw(jax.random.key_data(key)).reshape(shape)


def fold_in(key: PRNGKeyArray, number: ArrayLike) -> PRNGKeyArray:
    """The same key as `jax.random.fold_in`."""
    _refuse_seed(key)
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed or key.shape or jax.random.key_impl(key) != _THREEFRY:
        return jax.random.fold_in(key, number)
    # Without the barrier XLA would compile a copy of the rounds for each constant number.
    word = lax.optimization_barrier(jnp.asarray(number, jnp.uint32))
    fold = _fold if _uses_cuda_kernel(1) else _fold_unfused
    with trace_cache_key(None):
        return jax.random.wrap_key_data(fold(jax.random.key_data(key), word), impl=_THREEFRY)


def _refuse_seed(key: PRNGKeyArray) -> None:
    if jnp.issubdtype(getattr(key, "dtype", type(key)), jnp.integer) and not jnp.ndim(key):
        raise TypeError("key must be a JAX key, and not a number: pass key=jax.random.key(0).")


def _uses_cuda_kernel(draw_count: int) -> bool:
    """Whether this is a small draw in a sweep for an NVIDIA GPU, and JAX ships the kernel."""
    return (
        draw_count <= _MAX_CUDA_KERNEL_DRAWS
        and get_cuda_architecture(current().device) is not None
        and "jax_threefry_gpu_kernel_lowering" in jax.config.values
    )


def _fold(key_data: Array, number: Array) -> Array:
    return jnp.where(lax.iota(jnp.uint32, 2) == 0, *_threefry(key_data, number))


_fold_unfused = prevent_fusion(_fold)


def _threefry(key_data: Array, counter: Array) -> tuple[Array, Array]:
    """The two output words of Threefry-2x32 for each counter.

    It is written in `lax`, since each `jax.numpy` operator would be traced anew for every shape.
    """
    first, second = key_data
    if _uses_cuda_kernel(counter.size):
        words = jax.ShapeDtypeStruct(counter.shape, jnp.uint32)
        call = jax.ffi.ffi_call("cu_threefry2x32_ffi", (words, words), vmap_method="broadcast_all")
        x, y = call(*jnp.broadcast_arrays(first, second, np.uint32(0), counter))
        return x, y
    schedule = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    x, y = jnp.full_like(counter, first), lax.add(counter, second)
    for block in range(1, 6):
        for turn in np.array((13, 15, 26, 6) if block % 2 else (17, 29, 16, 24), np.uint32):
            x = lax.add(x, y)
            turned = lax.bitwise_or(lax.shift_left(y, turn), lax.shift_right_logical(y, 32 - turn))
            y = lax.bitwise_xor(x, turned)
        x = lax.add(x, schedule[block % 3])
        y = lax.add(y, schedule[(block + 1) % 3] + np.uint32(block))
    return x, y
