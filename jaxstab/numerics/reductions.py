"""`all` and `max` reductions that a CPU compiles as one kernel.

XLA splits a long reduction into a tree, which keeps a sum accurate, and compiles a kernel for each
level and another for the operand. `all` and `max` are exact in any order, so they need no tree. XLA
does not split a reduction that has two results, so each function here computes two.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Real

from jaxstab.numerics.context import current


def every(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """`flags.all()`."""
    if not current().sequential:
        return flags.all()
    join = lambda x, y: (x[0] & y[0], x[1] | y[1])  # noqa: E731
    holds, fails = jax.lax.reduce((flags, ~flags), (True, False), join, range(flags.ndim))
    return holds & ~fails


def max_abs(numbers: Real[Array, "..."]) -> Real[Array, ""]:
    """`abs(numbers).max()`, without a derivative."""
    numbers = jax.lax.stop_gradient(numbers)
    if not current().sequential:
        return jnp.abs(numbers).max()
    zero = jnp.zeros((), numbers.dtype)
    join = lambda x, y: (jnp.maximum(x[0], y[0]), jnp.minimum(x[1], y[1]))  # noqa: E731
    high, low = jax.lax.reduce((numbers, numbers), (zero, zero), join, range(numbers.ndim))
    return jnp.maximum(high, -low)
