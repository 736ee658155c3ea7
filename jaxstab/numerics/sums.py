"""Sums, maxima and inner products, rewritten so that a CPU can vectorize them.

Inside one kernel XLA may add up a vector strictly in order, at a tenth of the speed. Adding slices
of the vector elementwise forces it to use SIMD.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array, Float

from jaxstab.numerics.programs import CALLS, get_callee

# How many float32 numbers the widest SIMD register holds.
REGISTER = 16
_MAX_SLICES = 16


def with_sliced_sums(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rewrite `function` so that each sum, maximum or inner product of vectors is taken in slices.

    The rewritten function must not be differentiated.
    """

    def rewritten(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _evaluate(program, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _evaluate(jaxpr: Any, arguments: list[Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        values.update(
            zip(equation.outvars, _apply(equation, [*map(read, equation.invars)]), strict=True)
        )
    return [*map(read, jaxpr.outvars)]


def _apply(equation: Any, inputs: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if name in CALLS:
        return _evaluate(get_callee(equation), inputs)
    if name in ("dot_general", "reduce_sum", "reduce_max"):
        operand, result = equation.invars[0].aval, equation.outvars[0].aval
        if operand.ndim == 1 and result.ndim == 0 and jnp.issubdtype(result.dtype, jnp.floating):
            terms = functools.reduce(jnp.multiply, (jnp.asarray(x, result.dtype) for x in inputs))
            return [_in_slices(terms, greatest=name == "reduce_max")]
    results = equation.primitive.bind(*inputs, **equation.params)
    return results if equation.primitive.multiple_results else [results]


def _in_slices(terms: Float[Array, " d"], *, greatest: bool) -> Float[Array, ""]:
    """The sum of `terms`, or their maximum if `greatest`, by combining slices elementwise.

    The last slice overlaps its neighbor instead of being padded, since padding is not vectorized.
    """
    if len(terms) <= REGISTER:
        return terms.max() if greatest else terms.sum()
    width = REGISTER * -(-len(terms) // (REGISTER * _MAX_SLICES))
    slices = [terms[start : start + width] for start in range(0, len(terms) - width, width)]
    last = terms[-width:]
    if (overlap := -len(terms) % width) and not greatest:
        last = jnp.where(jax.lax.iota(jnp.int32, width) < overlap, 0, last)
    joined = functools.reduce(jnp.maximum if greatest else jnp.add, slices, last)
    return _in_slices(joined, greatest=greatest)
