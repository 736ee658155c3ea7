"""An update as a graph of five kinds of operation: elementwise, view, gather, reduction, product.

Identical operations share one node. A node's shape has no axis of size 1, so that most of JAX's
reshapes cost nothing. Its type is `float`, `int` or `unsigned`. A boolean, called a flag, is the
`int` 0 or -1, and the operation "indicator" converts a flag to the number 0 or 1.
"""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
NUMPY_TYPES = {"float": np.float32, "int": np.int32, "unsigned": np.uint32}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class UnsupportedError(Exception):
    """Why a run cannot become a kernel, as the end of a sentence about the run."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation, with its result's shape and type.

    `op` names an elementwise operation, whose inputs have the node's shape, or is one of these:

    - "argument", "state": an input of the kernel, or a part of the state. `detail` numbers it.
    - "count": the number of updates so far.
    - "literal": a constant scalar, whose bits are `detail`.
    - "iota": the vector 0, 1, 2, ...
    - "view": its element at index i is that of `inputs[0]` at `detail @ (*i, 1)`.
    - "gather": a view whose index also depends on data, `detail @ (*i, *data, 1)`, where `data`
      are the elements of `inputs[1:]` at i.
    - "reduce": `detail` is the operation that combines elements, and the axes. With two inputs it
      is a matrix product, which sums their elementwise product over its last axis.
    - "branch": a flag, on whose unselected side the work may be skipped (see `branches.py`).
    - "store": writes `inputs[0]` to `detail`, which is a state or an offset in the record.
    """

    op: str
    shape: Shape
    type: str
    inputs: tuple["Node", ...] = ()
    detail: Any = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def base(self) -> "Node":
        """The node that holds the elements: a view's input, and otherwise the node itself."""
        return self.inputs[0] if self.op == "view" else self


_NODES: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


class Value(NamedTuple):
    """A node with its shape in JAX, which includes the axes of size 1."""

    node: Node
    shape: Shape


# An affine index into one axis of a source array, as (start, {axis: factor}). It stands for the
# start plus, for each listed axis of the result, the factor times the index along that axis.
Index = tuple[int | Value, dict[int, int]]


def value(
    op: str, shape: Shape, type: str, inputs: Sequence[Node] = (), detail: Any = None
) -> Value:
    """Make a node, or reuse the identical one that exists."""
    fields = op, tuple(shape[axis] for axis in _nonunit_axes(shape)), type, tuple(inputs), detail
    return Value(_NODES.setdefault(fields, Node(*fields)), shape)


def literal(number: Any, type: str) -> Value:
    """A constant scalar."""
    bits = np.asarray(number).astype(NUMPY_TYPES[type]).view(np.uint32)
    return value("literal", (), type, detail=int(bits))


def argument(number: int, shape: Shape, type: str) -> Value:
    """An input array of the kernel. It has JAX's layout, not the target's, so a gather reads it."""
    given = value("argument", shape, type, detail=number).node
    return value("gather", shape, type, [given], _identity(len(given.shape)))


def iota(shape: Shape, axis: int) -> Value:
    """Each element's index along an axis."""
    line = value("iota", (shape[axis],), "int") if shape[axis] > 1 else literal(0, "int")
    return broadcast(line, shape, [axis][: len(line.shape)])


def read(source: Value, shape: Shape, indices: Sequence[Index]) -> Value:
    """The array whose elements are those of `source` at these indices, which must be in range."""
    node, axes = source.node, _nonunit_axes(shape)
    indices = [indices[axis] for axis in _nonunit_axes(source.shape)]
    starts = [start for start, _ in indices if isinstance(start, Value)]
    matrix = np.zeros((len(indices), len(axes) + len(starts) + 1), int)
    for row, (start, factors) in zip(matrix, indices, strict=True):
        row[: len(axes)] = [factors.get(axis, 0) for axis in axes]
        if isinstance(start, Value):
            row[len(axes) + starts.index(start)] = 1
        else:
            row[-1] = start
    if node.op == "view":
        inner, node = np.reshape(node.detail, (-1, len(node.shape) + 1)).astype(int), node.base
        matrix = inner[:, :-1] @ matrix
        matrix[:, -1] += inner[:, -1]
    rows = tuple(map(tuple, matrix.tolist()))
    if starts:
        whole_argument = node.op == "gather" and len(node.inputs) == 1
        inputs = [node.inputs[0] if whole_argument else node]
        inputs += [_broadcast_to(x, shape) for x in starts]
        return value("gather", shape, node.type, inputs, rows)
    if rows == _identity(len(axes)) and node.shape == tuple(shape[axis] for axis in axes):
        return Value(node, shape)
    return value("view", shape, node.type, [node], rows)


def broadcast(source: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """Broadcast `source` to `shape`, with its k-th axis at `axes[k]`. This can also transpose."""
    return read(source, shape, [(0, {axis: 1}) for axis in axes])


def apply(op: str, *operands: Value | float, type: str | None = None) -> Value:
    """An elementwise operation. Along an axis where no operand varies, it is computed only once.

    A Python number takes the type of the last operand that is a `Value`, and by default so does the
    result.
    """
    last = [x for x in operands if isinstance(x, Value)][-1].node.type
    values = [x if isinstance(x, Value) else literal(x, last) for x in operands]
    shape = np.broadcast_shapes(*(x.shape for x in values))
    nodes, axes = [_broadcast_to(x, shape) for x in values], _nonunit_axes(shape)
    varies = {
        axis for position, axis in enumerate(axes) if any(depends(x, position) for x in nodes)
    }
    least = tuple(size if axis in varies else 1 for axis, size in enumerate(shape))
    inputs = [broadcast(Value(x, shape), least, range(len(shape))).node for x in nodes]
    if op == "mul" and (one := literal(1, last).node) in (inputs[0].base, inputs[1].base):
        # Drop a factor of 1, as XLA does, so that `1.0 * flag` is still an indicator below.
        return Value(_broadcast_to(Value(inputs[inputs[0].base is one], least), shape), shape)
    if op == "mul" and "indicator" in (inputs[0].op, inputs[1].op):
        # As in XLA, a product with a flag that is not set is 0, even for NaN or infinity.
        other, indicator = sorted(inputs, key=lambda x: x.op == "indicator")
        op, inputs = "select", [indicator.inputs[0], other, _broadcast_to(literal(0, last), least)]
    result = value(op, least, "int" if op in _COMPARISONS else type or last, inputs)
    return Value(_broadcast_to(result, shape), shape)


def reduce(op: str, source: Value, axes: Sequence[int], factor: Value | None = None) -> Value:
    """Combine the elements along these axes, after multiplying them by those of `factor`."""
    shape = tuple(size for axis, size in enumerate(source.shape) if axis not in axes)
    reduced_axes = tuple(
        position for position, axis in enumerate(_nonunit_axes(source.shape)) if axis in axes
    )
    inputs = [source.node] if factor is None else [source.node, factor.node]
    if factor is not None and (
        reduced_axes != (len(source.node.shape) - 1,) or reduced_axes == (0,)
    ):
        inputs = [apply("mul", source, factor).node]
    if not reduced_axes:
        return Value(inputs[0], shape)
    return value("reduce", shape, source.node.type, inputs, (op, reduced_axes))


def store(source: Node, target: Node | int) -> Node:
    """Write to a state or to the record. A state, or a view that may alias one, is copied first."""
    if source.op in ("state", "view"):
        source = value("copy", source.shape, source.type, [source]).node
    return value("store", source.shape, source.type, [source], target).node


def depends(node: Node, axis: int) -> bool:
    """Whether a node's elements may differ along an axis."""
    return node.op != "view" or any(row[axis] for row in node.detail)


def _broadcast_to(source: Value, shape: Shape) -> Node:
    return broadcast(source, shape, range(len(source.shape))).node


def _nonunit_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _identity(rank: int) -> tuple[Shape, ...]:
    return tuple(map(tuple, np.eye(rank, rank + 1, dtype=int).tolist()))
