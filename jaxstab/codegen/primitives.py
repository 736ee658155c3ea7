"""Translate JAX's primitives to graph operations. The kernel refuses a run that has any other."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxstab.codegen import graph, indexing
from jaxstab.codegen.graph import Shape, UnsupportedError, Value, apply
from jaxstab.codegen.source import FORMS
from jaxstab.numerics.branch import BRANCH
from jaxstab.numerics.programs import CALLS, get_callee

# A JAX array in the graph: one `Value`, or for random keys two, one for each 32-bit word.
Words = Sequence[Value]

_TYPES = {"float32": "float", "int32": "int", "uint32": "unsigned", "bool": "int"}
_KEY = "key<fry>"
_UNCHANGED = "copy name optimization_barrier pvary random_clone reshard stop_gradient"
# The graph holds True as -1, so on booleans these primitives would disagree with JAX.
_ARITHMETIC = (
    "argmax argmin clamp dot_general ge gt le lt max min reduce_max reduce_min scatter-add"
)


def types_of(aval: Any) -> list[str]:
    """The graph type of each of an array's `Words`. Raises if the kernel cannot hold the array."""
    if (name := str(getattr(aval, "dtype", aval))) not in (*_TYPES, _KEY):
        raise UnsupportedError(f"it computes in {name}")
    if not aval.size:
        raise UnsupportedError("its step has an empty array")
    return ["unsigned"] * 2 if name == _KEY else [_TYPES[name]]


def evaluate(jaxpr: Any, inputs: Sequence[Words], given: Callable[[Any], Words]) -> list[Words]:
    """Add a jaxpr's operations to the graph, and return its outputs.

    `given` turns a constant array into an argument of the kernel.
    """

    def constant(array: Any, aval: Any) -> Words:
        if len(types := types_of(aval)) > 1 or aval.shape:
            return given(array)
        return [graph.literal(-int(array) if aval.dtype == bool else array, types[0])]

    def read(variable: Any) -> Words:
        is_literal = isinstance(variable, Literal)
        return constant(variable.val, variable.aval) if is_literal else known[variable]

    constants = zip(jaxpr.constvars, jaxpr.consts, strict=True)
    known = {variable: constant(array, variable.aval) for variable, array in constants}
    known.update(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        results = _results(equation, [*map(read, equation.invars)], given)
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _results(equation: Any, inputs: list[Words], given: Callable[[Any], Words]) -> list[Words]:
    name, params, avals = equation.primitive.name, equation.params, equation.outvars
    types = [types_of(variable.aval) for variable in avals]
    if name == "name" and params["name"] == BRANCH:
        return [[apply("branch", inputs[0][0])]]
    if name in _UNCHANGED.split():
        return inputs
    if name in CALLS or name == "custom_vmap_call":
        return evaluate(get_callee(equation), inputs, given)
    if name == "cond" and not params.get("branches_platforms"):
        branches = (evaluate(branch, inputs[1:], given) for branch in params["branches"])
        cases = (zip(*results, strict=True) for results in zip(*branches, strict=True))
        return [[_chosen(inputs[0][0], word, branch=True) for word in words] for words in cases]
    if name in _RANDOM:
        return [_RANDOM[name](equation, *(word for words in inputs for word in words))]
    if name not in RULES:
        raise UnsupportedError(f"its step has the operation {name}")
    if name in _ARITHMETIC.split() and equation.invars[0].aval.dtype == bool:
        raise UnsupportedError(f"its step has the operation {name} on booleans")
    if inputs and len(inputs[0]) > len(types[0]):
        raise UnsupportedError(f"its step has the operation {name} on keys")
    # An operation that rearranges random keys is applied to each of their two words.
    words = [
        RULES[name](equation, *(x[word % len(x)] for x in inputs)) for word in range(len(types[0]))
    ]
    several = equation.primitive.multiple_results
    results: Any = list(zip(*words, strict=True)) if several else [words]
    if [[word.node.type for word in result] for result in results] != types:
        raise UnsupportedError(f"its step has the operation {name} with a change of type")
    return results


def _chosen(which: Value, cases: Sequence[Value], *, branch: bool = False) -> Value:
    """Select `cases[which]`. With two cases `which` may be a flag, and True selects the second."""
    if all(case == cases[0] for case in cases):
        return cases[0]
    if len(cases) == 2:
        flags, cases = [which], cases[::-1]
    else:
        flags = [apply("eq", which, number) for number in range(len(cases) - 1)]
    result = cases[-1]
    for flag, case in zip(flags, cases, strict=False):
        result = apply("select", apply("branch", flag) if branch else flag, case, result)
    return result


def _convert(equation: Any, x: Value) -> Value:
    """Convert a type. As in XLA, a float saturates to the range of an integer, and NaN gives 0."""
    old, new = equation.invars[0].aval.dtype.name, equation.outvars[0].aval.dtype.name
    if new in (old, "bool"):
        return x if old == new else apply("ne", x, 0)
    kind = _TYPES[new]
    if old != "float32":
        return apply("indicator" if old == "bool" else "convert", x, type=kind)
    least, most = np.iinfo(new).min, np.iinfo(new).max
    within = apply("select", apply("lt", x, most), apply("max", x, least), 0)
    return apply("select", apply("ge", x, most), most, apply("convert", within, type=kind))


def _divide(op: str, equation: Any, x: Value, y: Value) -> Value:
    """Division or remainder. As in XLA, integer x / 0 is -1, x % 0 is x, and INT_MIN / -1 wraps."""
    divisor = y.node.base
    if op == "div" and divisor.op == "sub" and not divisor.shape and divisor.inputs[1].op == "pow":
        # Adam's bias corrections, 1 - b^t, would take half of the time of its slow divisions.
        return apply("mul", x, apply("div", 1, y))
    if x.node.type == "float":
        return apply("div" if op == "div" else "fmod", x, y)
    zero = undefined = apply("eq", y, 0)
    if x.node.type == "int":
        undefined = apply("or", zero, apply("and", apply("eq", x, -(2**31)), apply("eq", y, -1)))
    result = apply(op, x, apply("select", undefined, 1, y))
    return apply("select", zero, -1 if op == "div" else x, result)


def _shift(op: str, type: str, equation: Any, x: Value, bit_count: Value) -> Value:
    """A bit shift. Shifts of 32 bits or more are defined in XLA but not in C, so are guarded."""
    word, bit_count = apply("bitcast", x, type=type), apply("bitcast", bit_count, type="unsigned")
    word = apply(op, word, apply("bitcast", apply("min", bit_count, 31), type=type))
    word = word if type == "int" else apply("select", apply("lt", bit_count, 32), word, 0)
    return apply("bitcast", word, type=x.node.type)


def _power(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return apply("div", 1, _power(x, -exponent)) if exponent < 0 else x
    even = apply("mul", *[_power(x, exponent // 2)] * 2)
    return apply("mul", even, x) if exponent % 2 else even


def _polynomial(equation: Any, x: Value, *coefficients: Value) -> Value:
    """Evaluate a polynomial by Horner's rule. The coefficients come lowest degree first."""
    total = apply("add", coefficients[-1], _filled(equation, 0))
    for coefficient in coefficients[-2::-1]:
        total = apply("add", apply("mul", total, x), coefficient)
    return total


def _sign(_: Any, x: Value) -> Value:
    return apply("select", apply("gt", x, 0), 1, apply("select", apply("lt", x, 0), -1, x))


def _dot(equation: Any, left: Value, right: Value) -> Value:
    """`dot_general`, with both sides broadcast to the result's axes, then the contracted ones."""
    (contracted, batch), shape = equation.params["dimension_numbers"], _shape(equation)
    precision = equation.params["precision"]
    if left.node.type != right.node.type or not isinstance(precision, tuple | None):
        raise UnsupportedError("its step has a product of mixed types, or a DotAlgorithm precision")
    whole = (*shape, *(left.shape[axis] for axis in contracted[0]))
    free, sides = iter(range(len(batch[0]), len(shape))), []
    for x, inner, outer in zip((left, right), contracted, batch, strict=True):
        positions = {
            axis: position for position, axis in (*enumerate(outer), *enumerate(inner, len(shape)))
        }
        axes = [
            positions[axis] if axis in positions else next(free) for axis in range(len(x.shape))
        ]
        sides.append(graph.broadcast(x, whole, axes))
    return graph.reduce("add", sides[0], range(len(shape), len(whole)), sides[1])


def _transpose(equation: Any, x: Value) -> Value:
    """Transpose `x`. An outer or matrix product is instead computed directly in the new order.

    That case is common, since JAX's gradients transpose the products that they compute.
    """
    order = np.argsort(equation.params["permutation"]).tolist()
    if x.node.op == "mul" and all(y.op == "view" for y in x.node.inputs):
        sides = (graph.broadcast(Value(y, x.shape), _shape(equation), order) for y in x.node.inputs)
        return apply("mul", *sides)
    if x.node.op != "reduce" or len(x.node.inputs) == 1:
        return graph.broadcast(x, _shape(equation), order)
    depth = x.node.inputs[0].shape[-1]
    whole, axes = (*_shape(equation), depth), [*order, len(order)]
    left, right = (graph.broadcast(Value(y, (*x.shape, depth)), whole, axes) for y in x.node.inputs)
    return graph.reduce("add", left, [len(order)], right)


def _first_extreme(op: str, equation: Any, x: Value) -> Value:
    """`argmax` or `argmin`: the index of the first extreme element, or of the first NaN if any."""
    (axis,) = equation.params["axes"]
    best = graph.broadcast(graph.reduce(op, x, [axis]), x.shape, _others(x.shape, axis))
    is_extreme = apply("or", apply("eq", x, best), apply("ne", x, x))
    indices = apply("select", is_extreme, graph.iota(x.shape, axis), x.shape[axis])
    first = graph.reduce("min", indices, [axis])
    return apply("bitcast", first, type=types_of(equation.outvars[0].aval)[0])


def _cumulative_sum(equation: Any, x: Value) -> Value:
    axis, last = equation.params["axis"], len(x.shape)
    whole = (*x.shape, x.shape[axis])
    terms = graph.broadcast(x, whole, [last if k == axis else k for k in range(last)])
    comparison = "ge" if equation.params["reverse"] else "le"
    counted = apply(comparison, graph.iota(whole, last), graph.iota(whole, axis))
    return graph.reduce("add", apply("select", counted, terms, 0), [last])


def _threefry(equation: Any, key: Words, shape: Shape, word: str) -> Value:
    """Threefry-2x32 of each key, with the counters 0, 1, 2, ... arranged in `shape`.

    `word` selects the output: "first_word", "second_word", or "both_words" for their exclusive or.
    """
    if not jax.threefry_partitionable.value or equation.params.get("bit_width", 32) != 32:
        raise UnsupportedError("its step's random bits are not JAX's default 32-bit ones")
    whole, rank = _shape(equation), len(key[0].shape)
    counters = indexing.reshape(graph.iota((math.prod(shape),), 0), shape)
    counters = graph.broadcast(counters, whole, range(rank, len(whole)))
    key = [graph.broadcast(x, whole, range(rank)) for x in key]
    return apply(word, *key, apply("bitcast", counters, type="unsigned"))


def _wrap(equation: Any, data: Value) -> Words:
    indices: list[graph.Index] = [(0, {axis: 1}) for axis in range(len(data.shape) - 1)]
    return [graph.read(data, data.shape[:-1], [*indices, (word, {})]) for word in (0, 1)]


def _shape(equation: Any) -> Shape:
    return equation.outvars[0].aval.shape


def _others(shape: Shape, axis: int) -> list[int]:
    return [other for other in range(len(shape)) if other != axis]


def _filled(equation: Any, number: int) -> Value:
    scalar = graph.literal(number, types_of(equation.outvars[0].aval)[0])
    return graph.broadcast(scalar, _shape(equation), [])


_WORDS = "first_word", "second_word"
_RANDOM: dict[str, Callable[..., Words]] = {
    "random_wrap": _wrap,
    "random_unwrap": lambda e, *key: [indexing.stack(key, len(key[0].shape))],
    "random_seed": lambda e, seed: [_filled(e, 0), apply("bitcast", seed, type="unsigned")],
    "random_fold_in": lambda e, *key_and_number: [apply(x, *key_and_number) for x in _WORDS],
    "random_split": lambda e, *key: [_threefry(e, key, e.params["shape"], x) for x in _WORDS],
    "random_bits": lambda e, *key: [_threefry(e, key, e.params["shape"], "both_words")],
}
_COMBINED = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
# For each primitive, a function of its equation and its inputs.
RULES: dict[str, Callable[..., Any]] = {
    **{name: lambda e, *inputs: apply(e.primitive.name, *inputs) for name in FORMS},
    **{
        f"reduce_{name}": lambda e, x, op=op: graph.reduce(op, x, e.params["axes"])
        for name, op in _COMBINED.items()
    },
    **indexing.RULES,
    "abs": lambda e, x: (
        apply("max", x, apply("neg", x)) if x.node.type == "int" else apply("abs", x)
    ),
    "add_any": lambda e, x, y: apply("add", x, y),
    "argmax": functools.partial(_first_extreme, "max"),
    "argmin": functools.partial(_first_extreme, "min"),
    "bitcast_convert_type": lambda e, x: apply("bitcast", x, type=types_of(e.outvars[0].aval)[0]),
    "ceil": lambda e, x: apply("neg", apply("floor", apply("neg", x))),
    "clamp": lambda e, low, x, high: apply("min", apply("max", x, low), high),
    "convert_element_type": _convert,
    "cumsum": _cumulative_sum,
    "div": functools.partial(_divide, "div"),
    "dot_general": _dot,
    "exp2": lambda e, x: apply("pow", 2, x),
    "fmuladd": lambda e, x, y, z: apply("add", apply("mul", x, y), z),
    "integer_pow": lambda e, x: _power(x, e.params["y"]) if e.params["y"] else _filled(e, 1),
    "iota": lambda e: apply(
        "convert", graph.iota(_shape(e), e.params["dimension"]), type=_filled(e, 0).node.type
    ),
    "is_finite": lambda e, x: apply("lt", apply("abs", x), math.inf),
    "logistic": lambda e, x: apply("div", 1, apply("add", 1, apply("exp", apply("neg", x)))),
    "one_minus_square": lambda e, x: apply("mul", apply("sub", 1, x), apply("add", 1, x)),
    "polynomial": _polynomial,
    "pow": lambda e, x, y: apply("pow", x, apply("convert", y, type="float")),
    "rem": functools.partial(_divide, "rem"),
    "round": lambda e, x: apply("rint" if e.params["rounding_method"] else "round", x),
    "rsqrt": lambda e, x: apply("div", 1, apply("sqrt", x)),
    "select_n": lambda e, which, *cases: _chosen(which, cases),
    "shift_left": functools.partial(_shift, "left", "unsigned"),
    "shift_right_arithmetic": functools.partial(_shift, "right", "int"),
    "shift_right_logical": functools.partial(_shift, "right", "unsigned"),
    "sign": _sign,
    "square": lambda e, x: _power(x, 2),
    "transpose": _transpose,
}
