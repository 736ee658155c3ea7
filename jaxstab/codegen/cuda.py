"""A run as CUDA C++ for a group of threads, which are called its lanes here.

Lane e % LANES computes element e of an array, in its slot e / LANES. A small array of which each
lane reads only the elements that it computed stays in registers, and any other is in shared memory.
Every lane holds every scalar.
"""

import functools
import math
from collections.abc import Sequence

from jaxstab.codegen.graph import Node, Shape, UnsupportedError
from jaxstab.codegen.source import (
    SCALARS,
    FitGraph,
    Writer,
    form,
    header,
    neutral,
    row_major,
)
from jaxstab.codegen.stages import Stage

_WARP = 32
# Small runs share a block of about this many threads.
_BLOCK = 128
# The most elements of one array that a lane keeps in registers.
_MAX_SLOTS = 32


class CUDAWriter(Writer):
    """The writer for a GPU whose blocks can have `limit` bytes of shared memory.

    Attributes:
        text: The source of the kernel `fit`.
        together: The number of runs in a block.
        shared_bytes: The shared memory that a block needs.
    """

    def __init__(self, fit: FitGraph, limit: int) -> None:
        super().__init__(fit)
        # After the arrays comes one scratch word per warp, for `_across_lanes`. An odd total starts
        # the runs of a block in different shared-memory banks.
        body, words = self.body(), (self.words + self.lanes // _WARP) | 1
        self.together = max(1, _BLOCK // self.lanes)
        while 4 * words * self.together > limit and self.together > max(1, _WARP // self.lanes):
            self.together //= 2
        if (needed := 4 * words * self.together) > limit:
            raise UnsupportedError(
                f"it needs {needed:,} bytes of shared memory, and the card has {limit:,}"
            )
        self.shared_bytes = needed
        given = "".join(f"const {x}* __restrict__ a{n}, " for n, (x, _) in enumerate(fit.arguments))
        self.text = f"""#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define LANES {self.lanes}u
#define SYNC() {"__syncthreads()" if self.lanes > _WARP else "__syncwarp()"}
#define ANY(x) {"__syncthreads_or(x)" if self.lanes > _WARP else "__any_sync(~0u, x)"}
template <class To, class T> INLINE To convert(T x) {{ return (To)x; }}
{header("common.h")}
extern __shared__ float block_memory[];
extern "C" __global__ void __launch_bounds__({self.lanes * self.together})
fit(const int* __restrict__ table, {given}float* __restrict__ records) {{
const unsigned lane = threadIdx.x % LANES, run_in_block = threadIdx.x / LANES;
float* const memory = block_memory + run_in_block * {words};
// The spare lanes of the last block repeat the last run, since they must reach every barrier.
int run = smaller<int>(blockIdx.x * {self.together} + run_in_block, table[0] - 1);
{body}
}}
"""

    @functools.cached_property
    def lanes(self) -> int:
        """The threads of a run: a power of two, with about 8 elements each of the largest array."""
        max_size = max(
            x.size for stage in (*self.plan.update, *self.plan.record) for x in stage.nodes
        )
        return min(max(4, 1 << ((max_size - 1) // 8).bit_length()), 256)

    def fuses(self, reduction: Node) -> bool:
        """Only a full reduction fuses, since any other reads terms that other lanes compute."""
        return not reduction.shape

    def room(self, node: Node) -> int:
        return node.shape[0] * self.strides(node.shape)[0] if self._is_shared(node) else 0

    def strides(self, shape: Shape) -> Shape:
        """Rows are padded to odd length, which puts a column's elements in different banks."""
        return row_major((*shape[:-1], shape[-1] | 1))

    def declaration(self, node: Node) -> str:
        if node.shape and not self._is_shared(node):
            return f"{node.type} {self.names[node]}[{self._slots(node.size)}];"
        return super().declaration(node)

    def kept(self, node: Node, index: Sequence[str]) -> str:
        if node.shape and node in self.names and not self._is_shared(node):
            return f"{self.names[node]}[j]"
        return super().kept(node, index)

    def stage(self, stage: Stage) -> str:
        """A stage that touches shared memory ends with a barrier."""
        touched = (x for x in (*stage.reads(), *stage.writes()) if x in self.names)
        return super().stage(stage) + "SYNC();" * any(map(self._is_shared, touched))

    def loops(self, stage: Stage) -> str:
        index = [f"i{axis}" for axis in range(len(stage.shape))]
        text, names = self.computed(stage, functools.partial(self.load, index), SCALARS)
        lines = [
            text,
            *(f"{self.target(x, to, index)} = {names[x]};" for x, to in self.results(stage)),
        ]
        reductions = [node for node in stage.nodes if node.op == "reduce"]
        kept = [axis for axis in range(len(index)) if axis not in stage.axes]
        if stage.axes and kept:
            return self._along_axes(stage, text, {x: names[x] for x in reductions}, kept)
        lines += [self._joined(node, names[node]) for node in reductions]
        before = [f"{self.names[node]} = {neutral(node)};" for node in reductions]
        after = map(self._across_lanes, reductions)
        return "\n".join(
            [*before, self._each(stage.shape, range(len(index)), "\n".join(lines)), *after]
        )

    def _across_lanes(self, node: Node) -> str:
        """Combine the lanes' partial results of a full reduction, so that each has the total."""
        total, warps = self.names[node], self.lanes // _WARP
        distances = (1 << bit for bit in range(min(self.lanes, _WARP).bit_length() - 1))
        lines = [self._joined(node, f"__shfl_xor_sync(~0u, {total}, {x})") for x in distances]
        if warps > 1:
            parts = f"(({node.type}*)memory + {self.words})"
            lines.append(f"if (lane % 32 == 0) {parts}[lane / 32] = {total}; SYNC();")
            lines.append(f"{total} = {parts}[0];")
            lines += [*(self._joined(node, f"{parts}[{k}]") for k in range(1, warps)), "SYNC();"]
        return "\n".join(lines)

    def _joined(self, node: Node, term: str) -> str:
        return f"{self.names[node]} = {form(node.detail[0], node.type, [self.names[node], term])};"

    def _along_axes(self, stage: Stage, text: str, terms: dict[Node, str], kept: list[int]) -> str:
        """The loops of reductions that leave the axes `kept`.

        The reduced axes are the outer loops, so that in a matrix product a lane's results share the
        operands that they read.
        """
        each = functools.partial(self._each, stage.shape, kept)
        start, step, end = [], [text], []
        for node, term in terms.items():
            total = f"{term}_total[j]"
            start.append(f"{node.type} {term}_total[{self._slots(node.size)}];")
            start.append(each(f"{total} = {neutral(node)};"))
            step.append(f"{total} = {form(node.detail[0], node.type, [total, term])};")
            end.append(each(f"{self.kept(node, [f'i{axis}' for axis in kept])} = {total};"))
        nest = [f"for (int i{k} = 0; i{k} < {stage.shape[k]}; i{k}++)" for k in stage.axes]
        return "\n".join(
            [*start, *nest[:-1], '_Pragma("unroll 4")', nest[-1], each("\n".join(step)), *end]
        )

    def _each(self, shape: Shape, axes: Sequence[int], body: str) -> str:
        """A loop that runs `body` for each of this lane's elements over `axes`, in slot `j`."""
        sizes = tuple(shape[axis] for axis in axes)
        dimensions = zip(axes, row_major(sizes), sizes, strict=True)
        index = ", ".join(f"i{axis} = e / {stride} % {size}" for axis, stride, size in dimensions)
        slots = self._slots(math.prod(sizes))
        return f"""{"UNROLL" * (slots <= _MAX_SLOTS)} for (unsigned j = 0; j < {slots}; j++) {{
const unsigned e = lane + LANES * j;
if (e < {math.prod(sizes)}) {{ const int {index};\n{body}\n}}}}"""

    def _slots(self, size: int) -> int:
        return -(-size // self.lanes)

    def _is_shared(self, node: Node) -> bool:
        return node in self._read_across or self._slots(node.size) > _MAX_SLOTS

    @functools.cached_property
    def _read_across(self) -> set[Node]:
        stages = self.plan.stages
        across = (x.reads(at_other_indices=len(x.axes) in (0, len(x.shape))) for x in stages)
        return {node for nodes in across for node in nodes if node.shape}
