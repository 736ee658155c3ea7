"""Looking inside a traced program."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

# The primitives that only call one inner jaxpr, and so can be inlined. Inlining drops a custom
# derivative rule, so it must come after any differentiation.
CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"})
_DRAWS = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform", "threefry2x32"}
_LAYOUTS = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
# The primitives that a CPU hands to LAPACK.
LAPACK = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd", "triangular_solve"}


def inner_programs(parameters: Any) -> Iterator[Any]:
    """The jaxprs nested in an equation's parameters."""
    for value in parameters:
        if isinstance(value, tuple):
            yield from inner_programs(value)
        elif hasattr(value, "eqns"):
            yield value


def get_callee(equation: Any) -> Any:
    """The jaxpr that a call equation runs."""
    return next(inner_programs(equation.params.values()))


def operations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a jaxpr, and of the programs that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_programs(equation.params.values()):
            yield from operations(inner)


def trace_inlined(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's jaxpr, with every `jit` in it inlined."""
    with jax.disable_jit():
        return jax.make_jaxpr(lambda *x: function(*x))(*arguments)


def find_sources(jaxpr: Any) -> list[frozenset[int]]:
    """For each output of a jaxpr, the indices of the inputs that it may depend on."""
    sources = {id(x): frozenset([index]) for index, x in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        inherited = frozenset[int]().union(*(sources.get(id(x), ()) for x in equation.invars))
        sources |= dict.fromkeys(map(id, equation.outvars), inherited)
    return [sources.get(id(x), frozenset()) for x in jaxpr.outvars]


def find_last_operations(jaxpr: Any) -> list[str]:
    """The chain of primitives that gives the first output from the last input, the last first.

    It skips changes of shape or type, and factors of 1. It ends where two such paths join.
    """
    variable, names, varying = jaxpr.outvars[0], [], {id(jaxpr.invars[-1])}
    for equation in jaxpr.eqns:
        if not varying.isdisjoint(map(id, equation.invars)):
            varying.update(map(id, equation.outvars))
    for equation in reversed(jaxpr.eqns):
        if any(x is variable for x in equation.outvars):
            name, inputs = equation.primitive.name, equation.invars
            has_one = any(np.all(getattr(x, "val", 0) == 1) for x in inputs)
            names += [name] * (name not in _LAYOUTS and not (name == "mul" and has_one))
            sources = [x for x in inputs if id(x) in varying]
            variable = sources[0] if len(sources) == 1 else None
    return names


def calls_host(jaxpr: Any) -> bool:
    """Whether a program calls back into Python as it runs."""
    return any(equation.primitive.name == "pure_callback" for equation in operations(jaxpr))


def draws_at_random(jaxpr: Any) -> bool:
    """Whether a program draws random numbers."""
    return any(equation.primitive.name in _DRAWS for equation in operations(jaxpr))


def get_max_array_size(jaxpr: Any) -> int:
    """The size of the largest array that any operation of a program reads or writes."""
    variables = (v for eqn in operations(jaxpr) for v in (*eqn.invars, *eqn.outvars))
    return max((v.aval.size for v in variables), default=1)
