"""Have XLA compile a whole loop as one CPU kernel.

Each operation of a loop body is otherwise a separate call. From jax 0.12 on, XLA does this by
itself. Earlier versions need an undocumented attribute, whose code emitter aborts the process on
anything it does not support: a scatter, a sort, a custom call, or a product that XLA hands to a
library.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from jaxstab.numerics.programs import CALLS, operations

# XLA may hand an operation on more elements than this to a library, which the emitter cannot call.
MAX_NUMBERS = 2048

_LAYOUT = """broadcast_in_dim concatenate convert_element_type copy dynamic_slice iota name pad
    pvary reshape reshard slice split squeeze stack stop_gradient transpose unstack"""
_ARITHMETIC = """abs add add_any and ceil clamp cos div eq exp expm1 floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n sign
    sin sqrt square sub tanh xor"""
_REDUCTIONS = "dot_general reduce_and reduce_max reduce_min reduce_or reduce_sum"
# A differentiated `remat2` lowers to an optimization barrier.
PRIMITIVES = CALLS - {"remat2"} | {"cond", *f"{_LAYOUT} {_ARITHMETIC} {_REDUCTIONS}".split()}
_TYPES = frozenset(["bool", "int32", "int64", "float32", "float64"])


def obstacle(jaxpr: Any) -> str | None:
    """Describe something in one lane's program that the emitter may not support, or return None.

    The test allows for what the program becomes under `vmap`.
    """
    equations = list(operations(jaxpr))
    if unknown := {eqn.primitive.name for eqn in equations} - PRIMITIVES:
        return f"the operation {min(unknown)}"
    variables = [*jaxpr.invars, *(v for eqn in equations for v in (*eqn.invars, *eqn.outvars))]
    if unknown := {str(v.aval.dtype) for v in variables} - _TYPES:
        return f"an array of type {min(unknown)}"
    if not all(v.aval.size for v in variables):
        return "an empty array"
    products = (eqn for eqn in equations if eqn.primitive.name == "dot_general")
    if any(v.aval.ndim > 1 for eqn in products for v in (*eqn.invars, *eqn.outvars)):
        return "a matrix product"
    return None


def as_one_kernel(function: Callable[..., Array]) -> Callable[..., Array]:
    """Have XLA emit `function`, which must have no `obstacle`, as a single CPU kernel.

    The emitter also fails on an unread argument or a single large result. So the kernel returns a
    second result, which reads one element of every argument. It is passed copies of the arguments,
    since XLA would inline a constant and leave its argument unread.
    """
    if jax.__version_info__ >= (0, 12):
        return function

    @jax.jit
    def kernel(*arguments: Any) -> tuple[Array, Array]:
        result, leaves = function(*arguments), jax.tree.leaves(arguments)
        return result, jnp.stack([x.ravel()[0].astype(result.dtype) for x in leaves]).sum()

    def tagged(copies: Any) -> tuple[Array, Array]:
        result, read = kernel(*copies)
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false"), read

    def call(*arguments: Any) -> Array:
        never = jax.lax.optimization_barrier(jnp.array(False))
        copies = jax.tree.map(lambda x: jnp.where(never, jnp.zeros_like(x), x), arguments)
        result, read = jax.lax.platform_dependent(copies, cpu=tagged, default=lambda x: kernel(*x))
        return jnp.where(never, read, result)

    return call
