"""A run as C++ for one thread of a CPU.

Each array has one vectorized axis, which goes along the SIMD registers. That axis lies last in
memory, padded to whole vectors, and what the padding holds never reaches a result.
"""

import functools
import math
from collections.abc import Iterable, Sequence

from jaxstab.codegen import graph
from jaxstab.codegen.graph import Node, Shape, UnsupportedError
from jaxstab.codegen.source import FitGraph, Writer, form, header, neutral, row_major
from jaxstab.codegen.stages import Stage

# The limit on one run's arrays, of which each thread holds a set.
MAX_BYTES = 2**26
# A short loop is unrolled, up to this many operations, so that the bounds checks for its last
# vector are resolved at compile time.
_MAX_UNROLLED = 250
# Operations that are computed one element at a time, even on vectors.
_BY_LANE = {"atan2", "cos", "fmod", "log2", "nextafter", "pow", "rem", "round", "sin", "tan"}
_VECTORS = {"float": "Floats", "int": "Ints", "unsigned": "Words"}


class CPUWriter(Writer):
    """The writer for a processor with this many SIMD `registers`, of `width` numbers each.

    Attributes:
        text: The source of a shared library whose function `handler` XLA calls.
        work: The cost of an update, in elements and multiply-adds. An element that cannot be
            vectorized counts `width` times.
    """

    def __init__(self, fit: FitGraph, width: int, registers: int) -> None:
        self.width, self._scratch = width, 0
        super().__init__(fit)
        body = self.body()
        self.work = sum(
            math.prod(x.shape) * self._cost(y) for x in self.plan.update for y in x.nodes
        )
        # A view's last vector may reach past the last array.
        words = 16 * (2 + (self.words + self._scratch) // 16)
        if 4 * words > MAX_BYTES:
            raise UnsupportedError(f"a run's arrays take more than {MAX_BYTES >> 20} MB")
        interleaved = [k // 2 + k % 2 * self.width for k in range(2 * self.width)]
        macros = {
            "INLINE": "static inline __attribute__((always_inline))",
            "UNROLL": '_Pragma("GCC unroll 16")',
            "ANY(x)": "(x)",
            "WIDTH": self.width,
            "REGISTERS": registers,
            "EACH_LANE": ",".join(map(str, range(self.width))),
            "LOW_HALVES": ",".join(map(str, interleaved[:width])),
            "HIGH_HALVES": ",".join(map(str, interleaved[width:])),
            "WORDS": words,
            "ARGUMENTS": len(self.fit.arguments),
        }
        arguments = enumerate(fit.arguments)
        includes = "stdlib.h", "string.h", "unistd.h", "xla/ffi/api/c_api.h"
        self.text = "\n".join([
            *(f"#include <{name}>" for name in includes),
            *(f"#define {name} {text}" for name, text in macros.items()),
            "namespace kernel {",
            header("common.h", "vectors.h", "functions.h"),
            "static void fit(int run, void** given, float* records, float* memory) {",
            "const int* table = (const int*)given[0];",
            *(f"auto a{n} = (const {x}*)given[{n + 1}];" for n, (x, _) in arguments),
            body,
            "}\n}",
            header("handler.h"),
        ])  # fmt: skip

    def fuses(self, reduction: Node) -> bool:
        return True

    def room(self, node: Node) -> int:
        if not node.shape:
            return 0
        axis = self._along(node.shape)
        size = node.size // node.shape[axis] * self._row(node.shape[axis])
        # Arrays a multiple of 4 KB apart would compete for one cache set in a loop over them all.
        return size if size % 256 else size + 80

    def strides(self, shape: Shape) -> Shape:
        axis = self._along(shape)
        *outer, _ = row_major((*shape[:axis], *shape[axis + 1 :], self._row(shape[axis])))
        return (*outer[:axis], 1, *outer[axis:])

    def loops(self, stage: Stage) -> str:
        last = stage.nodes[-1]
        if last.op == "reduce" and len(last.inputs) > 1 and (call := self._product(last)):
            return call
        shape, along = stage.shape, self._along(stage.shape)
        index = [f"i{axis}" for axis in range(len(shape))]
        text, names = self.computed(stage, functools.partial(self._vector, index), _VECTORS)
        inner, before, after = [text], [], []
        for node, target in self.results(stage):
            if isinstance(target, Node):
                inner.append(f"put(&{self.kept(target, index)}, {names[node]});")
            else:
                lane = [f"({i} + l)" if axis == along else i for axis, i in enumerate(index)]
                lanes = f"for (int l = 0; l < smaller<long>(WIDTH, {shape[along]} - i{along}); l++)"
                inner.append(f"{lanes} {self.target(node, target, lane)} = {names[node]}[l];")
        kept = [i for axis, i in enumerate(index) if axis not in stage.axes]
        for node in (x for x in stage.nodes if x.op == "reduce"):
            op, vector, term = node.detail[0], _VECTORS[node.type], names[node]
            total, start = f"{term}_total", f"splat<{vector}>({neutral(node)})"
            if along in stage.axes and shape[along] % self.width:
                term = f"(LANES < int({shape[along]} - i{along}) ? {term} : {start})"
            before.append(f"{vector} {total} = {start};")
            inner.append(f"{total} = {form(op, node.type, [total, term], _VECTORS)};")
            if along in stage.axes:
                join = f"[](auto a, auto b) {{ return {form(op, 'float', ['a', 'b'])}; }}"
                folded = f"fold<{node.type}, WIDTH>({total}, {join})"
                after.append(f"{self.kept(node, kept)} = {folded};")
            else:
                after.append(f"put(&{self.kept(node, kept)}, {total});")
        order = sorted(range(len(shape)), key=lambda axis: axis == along)
        unroll = math.ceil(shape[along] / self.width) <= min(16, _MAX_UNROLLED // len(names))
        outer, reduced = (
            _nest(shape, (axis for axis in order if (axis in stage.axes) == inside), along, unroll)
            for inside in (False, True)
        )
        return "\n".join([f"{outer} {{", *before, f"{reduced} {{", *inner, "}", *after, "}"])

    def _along(self, shape: Shape) -> int:
        """The vectorized axis: the last that fills a register, or else the longest."""
        return max(range(len(shape)), key=lambda axis: (min(shape[axis], self.width), axis))

    def _row(self, size: int) -> int:
        """The padded length of a vectorized axis, which is a whole number of vectors.

        It avoids multiples of 128, since rows that far apart would compete for a few cache sets.
        """
        size = -(-size // self.width) * self.width
        return size if size % 128 else size + 16

    def _steps(self, node: Node) -> list[int]:
        """A node's stride along each axis; for a view or a gather, in the array that it reads."""
        if node.op not in ("view", "gather"):
            return list(self.strides(node.shape))
        base = node.inputs[0]
        padded = base.shape and base.op != "argument"
        strides = self.strides(base.shape) if padded else row_major(base.shape)
        rows = list(zip(strides, node.detail, strict=True))
        return [sum(n * row[axis] for n, row in rows) for axis in range(len(node.shape))]

    def _is_scattered(self, node: Node) -> bool:
        """Whether a vector of a view's or a gather's elements must be read one by one."""
        along = self._along(node.shape)
        looked_up = any(graph.depends(x, along) for x in node.inputs[1:])
        return looked_up or self._steps(node)[along] not in (0, 1)

    def _cost(self, node: Node) -> int:
        read = [x for x in node.inputs if x.op == "view"] if node.op != "gather" else [node]
        if node.op == "reduce" and len(node.inputs) > 1:
            read = [] if self._product(node) else read
        by_lane = node.op in _BY_LANE or any(x.shape and self._is_scattered(x) for x in read)
        return self.width if by_lane else 1

    def _vector(self, index: Sequence[str], node: Node, in_stage: bool) -> str:
        """The expression for a vector of a node's elements: a splat, a load, or one read a lane."""
        vector, along = _VECTORS[node.type], self._along(node.shape)
        if not in_stage and node.op != "view":
            return f"load<{vector}>(&{self.kept(node, index)})"
        if node.op == "iota":
            return "LANES + int(i0)"
        size, step, base = node.shape[along], self._steps(node)[along], node.inputs[0]
        if self._is_scattered(node):
            lane_index = f"(i{along} + l)"
            lane_index = (
                f"smaller<long>({lane_index}, {size - 1})" if size % self.width else lane_index
            )
            element = self.element(
                node, [lane_index if k == along else i for k, i in enumerate(index)]
            )
            lanes = f"UNROLL for (int l = 0; l < WIDTH; l++) x[l] = {element};"
            return f"({{ {vector} x; {lanes} x; }})"
        if step == 0:
            return f"splat<{vector}>({self.element(node, index)})"
        end = ""
        if base.op == "argument" and size % self.width:
            end = f", i{along} + WIDTH > {size} ? a{base.detail} + {base.size} : 0"
        return f"load<{vector}>(&{self.element(node, index)}{end})"

    def _product(self, node: Node) -> str | None:
        """Calls of the tiled matrix product; None if the operands' layouts suit a plain loop."""
        shape, along, last = node.shape, self._along(node.shape), len(node.shape)
        left, right = sorted(node.inputs, key=lambda x: graph.depends(x, along))
        if graph.depends(left, along) or not left.base.shape or node.type != "float":
            return None
        free = [axis for axis in range(last) if axis != along and not graph.depends(right, axis)]
        tall = max(free, key=shape.__getitem__, default=None)
        a, b, c = self._steps(left), self._steps(right), self.strides(shape)
        if b[along] != 1 and (b[last] != 1 or tall is None):
            return None
        outer = [axis for axis in range(last) if axis not in (along, tall)]
        index = [f"i{axis}" if axis in outer else "0" for axis in range(last + 1)]
        depth, columns, turn = left.shape[last], f"&{self.load(index, right)}", ""
        if b[along] != 1:
            row, scratch = self._row(shape[along]), f"memory + {self.words}"
            turn = f"transpose({scratch}, {row}, {columns}, {b[along]}, {shape[along]}, {depth});"
            self._scratch = max(self._scratch, row * self._row(depth))
            columns, b[last] = scratch, row
        rows, a_row, c_row = (1, 0, 0) if tall is None else (shape[tall], a[tall], c[tall])
        sizes = rows, math.ceil(shape[along] / self.width), depth, a_row, a[last], b[last], c_row
        arrays = f"&{self.kept(node, index[:last])}, &{self.load(index, left)}, {columns}"
        call = f"product<{', '.join(map(str, sizes))}>({arrays});"
        return f"{_nest(shape, outer, along)} {{ {turn} {call} }}"


def _nest(shape: Shape, axes: Iterable[int], along: int, unroll: bool = False) -> str:
    def loop(axis: int) -> str:
        pragma, step = ("UNROLL" * unroll, "WIDTH") if axis == along else ("", "1")
        return f"{pragma} for (long i{axis} = 0; i{axis} < {shape[axis]}; i{axis} += {step})"

    return " ".join(map(loop, axes))
