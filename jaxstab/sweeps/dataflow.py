"""A digest of what a traced program computes.

Each value is named by a hash of its operation and of its operands' names. So the digest ignores
variables' names, the order of independent lines, unused results, and how the code is cut into
functions. It is comparable only between equal versions of JAX.
"""

import hashlib
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxstab.numerics.programs import CALLS, get_callee, inner_programs, operations

_FOREIGN = {"pure_callback", "io_callback", "buffer_callback", "ffi_call"}
_ADDRESS = " at 0x"
# Sweeps share the traces that hold no user-defined code, and so their hashes.
_hashes: weakref.WeakKeyDictionary[Any, dict[Any, list[str]]] = weakref.WeakKeyDictionary()


def is_opaque(program: Any) -> bool:
    """Whether a program takes values from code that tracing does not enter."""
    return any(map(_hides_code, operations(program)))


def _hides_code(eqn: Any) -> bool:
    """Whether an equation is a callback or, like the kernel, has an object in place of a jaxpr."""
    name, parameters = eqn.primitive.name, eqn.params.values()
    if name.startswith(("random_", "debug_")) or list(inner_programs(parameters)):
        return False
    return name in _FOREIGN or any(_ADDRESS in repr(value) for value in parameters)


def program_digest(program: Any, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    """Return the digest of a jaxpr whose inputs and outputs have these names.

    An opaque program gets a random digest, so that it never matches another.
    """
    if is_opaque(program):
        return uuid.uuid4().hex
    return _hash_items(outputs, _hash_outputs(program, inputs, 0))


def array_digest(value: Any) -> str:
    """Return a digest of an array's dtype, shape and contents."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _hash_items(str(value.dtype), array_digest(jax.random.key_data(value)))
    array = np.asarray(value)
    return _hash_items(array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest())


def _hash_items(*items: Any) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()[:32]


def _hash_outputs(jaxpr: Any, inputs: Sequence[str], depth: int) -> list[str]:
    """Return the hash of each output, and then of each effect, such as a write to a reference.

    `inputs` are the arguments' hashes. `depth` counts the enclosing loops and branches.
    """
    hashes, key = _hashes.setdefault(jaxpr, {}), (*inputs, depth)
    if key not in hashes:
        hashes[key] = _hash_equations(jaxpr, inputs, depth)
    return hashes[key]


def _hash_equations(jaxpr: Any, inputs: Sequence[str], depth: int) -> list[str]:
    names = dict(zip(jaxpr.constvars, map(array_digest, jaxpr.consts), strict=True))
    names |= zip(jaxpr.invars, inputs, strict=True)
    effects: list[str] = []

    def hash_variable(variable: Any) -> str:
        if isinstance(variable, Literal):
            return _hash_items(variable.aval.str_short(), array_digest(variable.val))
        return names[variable]

    for eqn in jaxpr.eqns:
        operands = [hash_variable(variable) for variable in eqn.invars]
        if eqn.primitive.name in CALLS and not eqn.effects:
            names |= zip(eqn.outvars, _hash_outputs(get_callee(eqn), operands, depth), strict=False)
            continue
        node = _hash_equation(eqn, operands, depth + 1)
        if eqn.effects:
            effects.append(node := _hash_items(node, effects[-1:]))
        names |= {x: _hash_items(node, k, x.aval.str_short()) for k, x in enumerate(eqn.outvars)}
    return [*map(hash_variable, jaxpr.outvars), *effects]


def _hash_equation(eqn: Any, operands: list[str], depth: int) -> str:
    """Hash one equation, including any jaxprs among its parameters.

    A value that a `scan` or `cond` closes over keeps its outer hash inside the body. Its position
    among the operands is not used, since reordering independent lines can change it.
    """
    kind, closed_over = eqn.primitive.name, list[str]()
    if kind == "cond":
        operands, closed_over = operands[:1], operands[1:]
    elif kind == "scan":
        count = _count_closed_over(eqn)
        closed_over, operands = operands[:count], operands[count:]

    def hash_parameter(value: Any) -> Any:
        if hasattr(value, "eqns"):
            positions = range(len(value.invars) - len(closed_over))
            return _hash_outputs(value, [*closed_over, *(f"{depth}.{k}" for k in positions)], depth)
        if isinstance(value, tuple | list):
            return [hash_parameter(item) for item in value]
        if isinstance(value, np.ndarray | jax.Array):
            return array_digest(value)
        # The repr of a function, such as a batching rule, holds an address that varies by process.
        return None if _ADDRESS in (text := repr(value)) else text

    return _hash_items(
        kind, operands, [(k, hash_parameter(x)) for k, x in sorted(eqn.params.items())]
    )


def _count_closed_over(scan: Any) -> int:
    """Count the operands that a scan closes over, which come before its carry.

    Scanned inputs and stacked outputs have one more axis outside the body than inside. So the
    inputs of unchanged rank are the constants and the carry, and such outputs are the carry.
    """
    body = scan.params["jaxpr"]

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    return count_unstacked(scan.invars, body.invars) - count_unstacked(scan.outvars, body.outvars)
