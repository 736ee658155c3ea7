"""A short run on a GPU, which must match the scan before the kernel gets a user's run there."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxstab.codegen.call import Kernel, Loop


@functools.cache
def check(device: Any, compiled: Callable[[Loop, Any], Kernel]) -> None:
    """Raise unless kernel and scan agree, for a run on less than a warp and one on several."""
    # A new thread is outside any trace in progress, so it gets concrete results.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        errors = thread.map(functools.partial(_error, device, compiled), (5, 40))
        if not (worst := np.max(list(errors))) < 1e-3:
            raise RuntimeError(
                f"On this {device.device_kind} a trial of the kernel differs from the scan by "
                f"{worst:.2g}, so its results cannot be trusted. Use backend='auto' or 'scan'."
            )


def _error(device: Any, compiled: Callable[[Loop, Any], Kernel], width: int) -> float:
    def update(rows: Array, weights: Array, count: Array) -> Array:
        x = jax.lax.dynamic_slice_in_dim(rows, count, 3)
        change = x.T @ jnp.tanh(x @ weights)
        return weights - change / jnp.linalg.norm(change)

    random = np.random.default_rng(0)
    rows, starts = (random.normal(size=x).astype("f") for x in ((8, width), (3, width, width)))
    with jax.default_device(device), jax.default_matmul_precision("highest"), jax.enable_x64(False):
        step = jax.make_jaxpr(update)(rows, starts[0], jnp.int32(0))
        loop = Loop(step, jax.make_jaxpr(lambda _, weights: weights)(rows, starts[0]), 5, 2)
        versions = compiled(loop, device), loop.scan
        actual, expected = (jax.jit(jax.vmap(run, (None, 0)))(rows, starts) for run in versions)
    return float(np.abs(np.subtract(actual, expected)).max())
