"""The primitives that only move elements, as views and gathers."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import lax

from jaxstab.codegen import graph
from jaxstab.codegen.graph import Index, Shape, UnsupportedError, Value, apply
from jaxstab.codegen.source import row_major


def reshape(x: Value, shape: Shape) -> Value:
    """Reshape `x`. Splitting axes is a view, and anything else a gather by flat position."""
    if x.node.shape == tuple(size for size in shape if size > 1):
        return Value(x.node, shape)
    strides = row_major(shape)
    indices: list[Index] = []
    position = functools.reduce(
        functools.partial(apply, "add"),
        (apply("mul", graph.iota(shape, axis), stride) for axis, stride in enumerate(strides)),
    )
    for axis, size in enumerate(x.shape):
        unit = math.prod(x.shape[axis + 1 :])
        if {unit, unit * size} <= {*strides, x.node.size}:
            parts = {k: n // unit for k, n in enumerate(strides) if unit <= n < unit * size}
            indices.append((0, parts))
        else:
            indices.append((apply("rem", apply("div", position, unit), size), {}))
    return graph.read(x, shape, indices)


def stack(pieces: Sequence[Value], axis: int) -> Value:
    """`jnp.stack`."""
    shape = (*pieces[0].shape[:axis], 1, *pieces[0].shape[axis:])
    return _concatenate([Value(x.node, shape) for x in pieces], axis)


def _concatenate(pieces: Sequence[Value], axis: int) -> Value:
    *starts, total = itertools.accumulate((x.shape[axis] for x in pieces), initial=0)
    shape = (*pieces[0].shape[:axis], total, *pieces[0].shape[axis + 1 :])
    (_, result), *rest = (_placed(x, shape, {axis: k}) for x, k in zip(pieces, starts, strict=True))
    for inside, piece in rest:
        result = apply("select", inside, piece, result)
    return result


def _placed(piece: Value, shape: Shape, starts: Mapping[int, int | Value]) -> tuple[Value, Value]:
    """Place `piece` in an array of `shape`, at the offsets `starts`.

    Returns the flags of the positions that it covers, and an array with its elements at those.
    """
    inside, indices = graph.literal(-1, "int"), list[Index]()
    for axis, size in enumerate(piece.shape):
        if axis in starts:
            offset = apply("sub", graph.iota(shape, axis), starts[axis])
            nearest = _clamped(offset, size - 1)
            inside = apply("and", inside, apply("eq", offset, nearest))
        indices.append((nearest, {}) if axis in starts else (0, {axis: 1}))
    return inside, graph.read(piece, shape, indices)


def _clamped(index: Value, last: int) -> Value:
    return apply("bitcast", apply("min", apply("max", index, 0), last), type="int")


def _slice(x: Value, shape: Shape, starts: Mapping[int, Any], steps: Any = None) -> Value:
    steps = steps or [1] * len(shape)
    return graph.read(x, shape, [(starts.get(k, 0), {k: step}) for k, step in enumerate(steps)])


def _starts(x: Value, window: Shape, given: Sequence[Value]) -> dict[int, int | Value]:
    """A window's start indices, clamped so that it lies within `x`."""
    room = enumerate(whole - part for whole, part in zip(x.shape, window, strict=True))
    return {axis: _clamped(given[axis], last) for axis, last in room if last}


def _split(equation: Any, x: Value) -> list[Value]:
    axis, shapes = equation.params["axis"], [variable.aval.shape for variable in equation.outvars]
    sizes, pieces = [int(size) for size in equation.params.get("sizes", [1] * len(shapes))], []
    for size, end, shape in zip(sizes, itertools.accumulate(sizes), shapes, strict=True):
        piece = _slice(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]), {axis: end - size})
        pieces.append(Value(piece.node, shape))
    return pieces


def _pad(equation: Any, x: Value, fill: Value) -> Value:
    shape, inside, indices = _shape(equation), graph.literal(-1, "int"), list[Index]()
    for axis, (low, high, gap) in enumerate(equation.params["padding_config"]):
        offset = apply("sub", graph.iota(shape, axis), low)
        nearest = _clamped(apply("div", offset, gap + 1), x.shape[axis] - 1)
        indices.append((nearest, {}) if low or high or gap else (0, {axis: 1}))
        inside = apply("and", inside, apply("eq", apply("mul", nearest, gap + 1), offset))
    return apply("select", inside, graph.read(x, shape, indices), fill)


def _components(indices: Value, shape: Shape, axes: Sequence[int]) -> list[Value]:
    """Split a gather's or scatter's indices along their last axis, one array for each component.

    Each is broadcast to `shape`, with its remaining axes at `axes`.
    """
    leading: list[Index] = [(0, {axis: 1}) for axis in axes]
    return [graph.read(indices, shape, [*leading, (k, {})]) for k in range(indices.shape[-1])]


def _gather(equation: Any, x: Value, indices: Value) -> Value:
    shape, params, numbers = _shape(equation), equation.params, equation.params["dimension_numbers"]
    batch = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    given = dict(zip(numbers.start_index_map, _components(indices, shape, batch), strict=True))
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    offsets, inside, source_indices = (
        iter(numbers.offset_dims),
        graph.literal(-1, "int"),
        list[Index](),
    )
    for axis, size in enumerate(params["slice_sizes"]):
        start: int | Value = 0
        if axis in given:
            start = _clamped(given[axis], x.shape[axis] - size)
            inside = apply(
                "and", inside, apply("eq", apply("bitcast", given[axis], type="int"), start)
            )
        if axis in paired:
            source_indices.append((0, {batch[paired[axis]]: 1}))
        else:
            source_indices.append(
                (start, {} if axis in numbers.collapsed_slice_dims else {next(offsets): 1})
            )
    gathered = graph.read(x, shape, source_indices)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return gathered
    if (dtype := equation.outvars[0].aval.dtype.name).startswith("key"):
        raise UnsupportedError("its step has the operation gather on keys")
    fill = params["fill_value"]
    return apply("select", inside, gathered, -int(bool(fill)) if dtype == "bool" else fill)


def _scatter(equation: Any, x: Value, indices: Value, updates: Value) -> Value:
    """A scatter as a gather: each element of `x` selects the updates that are aimed at it.

    The updates lie along extra axes after those of `x`, over which a scatter-add sums.
    """
    numbers, rank = equation.params["dimension_numbers"], len(x.shape)
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    further = [axis for axis in range(len(indices.shape) - 1) if axis not in paired]
    whole = (*x.shape, *(indices.shape[axis] for axis in further))
    batch = [
        paired[k] if k in paired else rank + further.index(k) for k in range(len(indices.shape) - 1)
    ]
    windows = (k for k in range(rank) if k not in (*numbers.inserted_window_dims, *paired.values()))
    others = iter(batch)
    axes = [
        next(windows if k in numbers.update_window_dims else others)
        for k in range(len(updates.shape))
    ]
    sizes = dict(zip(axes, updates.shape, strict=True))
    piece = graph.broadcast(updates, tuple(sizes.get(k, 1) for k in range(len(whole))), axes)
    starts: dict[int, int | Value] = {k: 0 for k in range(rank) if piece.shape[k] < whole[k]}
    kept = graph.literal(-1, "int")
    for axis, given in zip(
        numbers.scatter_dims_to_operand_dims, _components(indices, whole, batch), strict=True
    ):
        starts[axis] = _clamped(given, whole[axis] - piece.shape[axis])
        if equation.params["mode"] != lax.GatherScatterMode.CLIP:
            kept = apply(
                "and", kept, apply("eq", apply("bitcast", given, type="int"), starts[axis])
            )
    inside, piece = _placed(piece, whole, starts)
    inside = apply("and", inside, kept)
    if equation.primitive.name == "scatter-add":
        return apply(
            "add",
            x,
            graph.reduce("add", apply("select", inside, piece, 0), range(rank, len(whole))),
        )
    if math.prod(whole[rank:]) > 1 or equation.params["update_jaxpr"] is not None:
        raise UnsupportedError("its step has a scatter with several indices, or with a function")
    return Value(apply("select", inside, piece, Value(x.node, whole)).node, x.shape)


def _reshape(equation: Any, x: Value) -> Value:
    if order := equation.params["dimensions"]:
        shape = tuple(x.shape[axis] for axis in order)
        x = graph.broadcast(x, shape, [order.index(axis) for axis in range(len(order))])
    return reshape(x, _shape(equation))


def _reverse(equation: Any, x: Value) -> Value:
    lasts = {axis: x.shape[axis] - 1 for axis in equation.params["dimensions"]}
    return _slice(x, x.shape, lasts, [-1 if axis in lasts else 1 for axis in range(len(x.shape))])


def _tile(equation: Any, x: Value) -> Value:
    shape = _shape(equation)
    wrapped_indices = (
        apply("rem", graph.iota(shape, axis), size) for axis, size in enumerate(x.shape)
    )
    return graph.read(x, shape, [(index, {}) for index in wrapped_indices])


def _shape(equation: Any) -> Shape:
    return equation.outvars[0].aval.shape


# For each primitive, a function of its equation and its inputs.
RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda e, x: graph.broadcast(
        x, _shape(e), e.params["broadcast_dimensions"]
    ),
    "concatenate": lambda e, *pieces: _concatenate(pieces, e.params["dimension"]),
    "dynamic_slice": lambda e, x, *given: _slice(x, _shape(e), _starts(x, _shape(e), given)),
    "dynamic_update_slice": lambda e, x, piece, *given: apply(
        "select", *_placed(piece, x.shape, _starts(x, piece.shape, given)), x
    ),
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": lambda e, x: _slice(
        x, _shape(e), dict(enumerate(e.params["start_indices"])), e.params["strides"]
    ),
    "split": _split,
    "squeeze": lambda e, x: Value(x.node, _shape(e)),
    "stack": lambda e, *pieces: stack(pieces, e.params["axis"]),
    "tile": _tile,
    "unstack": _split,
}
