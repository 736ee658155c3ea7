"""Batching on a CPU: runs on one dataset go side by side, and datasets one after another."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from jaxstab.numerics.one_kernel import MAX_NUMBERS, as_one_kernel
from jaxstab.numerics.rows import take

# With no more lanes than this, the weights of all of them stay in the L1 cache.
MAX_LANES = 8
# The refusal for a step that closes over a traced value, which cannot be split among lanes.
CLOSURE = "its step reads a traced value that is no field of the rule"


def vectorize_lanes(loop: Callable[[Any, Any], Array], width: int) -> Callable[[Any, Any], Array]:
    """Map `loop(shared, lane)` over stacked lanes, as one XLA kernel if `width` is small enough.

    Apart from scans and `in_any_run`, the loop must have no `one_kernel.obstacle`.
    """
    batched = jax.vmap(loop, (None, 0))
    return as_one_kernel(batched) if width <= MAX_NUMBERS else batched


def batch_in_lanes(
    fast: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any], width: int
) -> Callable[[Any, Any], Any]:
    """Make `plain(shared, lane)` batch well on a CPU, under any nest of `vmap`s.

    Runs that differ only in `lane` go side by side, as lanes that read each row of `shared` once.
    Runs that differ in `shared` go one after another, so that one dataset stays in cache.

    Args:
        fast: Computes what `plain` does, for several lanes stacked along a leading axis.
        plain: One run. It serves only to take derivatives.
        width: The size of the largest array that an operation of one lane reads or writes.
    """
    group = min(MAX_LANES, max(1, MAX_NUMBERS // width))

    @custom_vmap
    def run(shared: Any, lanes: Any) -> Any:
        count = len(jax.tree.leaves(lanes)[0])
        if count <= group:
            return fast(shared, lanes)
        groups = -(-count // group)
        index = jnp.arange(groups * -(-count // groups)).clip(max=count - 1).reshape(groups, -1)
        grouped = jax.tree.map(lambda x: x[index], lanes)
        results = jax.lax.map(lambda some: fast(shared, some), grouped)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

    @run.def_vmap
    def batched(size: int, is_batched: Any, shared: Any, lanes: Any) -> tuple[Any, Any]:
        def one(index: Array) -> Any:
            pick = lambda x, mapped: take(x, index) if mapped else x  # noqa: E731
            return run(*jax.tree.map(pick, [shared, lanes], list(is_batched)))

        def merge(x: Array, mapped: bool) -> Array:
            x = x if mapped else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(-1, *x.shape[2:])

        if any(jax.tree.leaves(is_batched[0])):
            results = jax.lax.map(one, jnp.arange(size))
        else:
            results = run(shared, jax.tree.map(merge, lanes, is_batched[1]))
            results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    @jax.custom_jvp
    def loop(shared: Any, lane: Any) -> Any:
        return jax.tree.map(lambda x: x[0], run(shared, jax.tree.map(lambda x: x[None], lane)))

    # The primal output comes from `loop` and not from `plain`, since `vmap` needs a function and
    # its JVP rule to batch that output along the same axes.
    loop.defjvp(lambda primals, tangents: (loop(*primals), jax.jvp(plain, primals, tangents)[1]))
    return jax.jit(loop)
