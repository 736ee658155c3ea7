"""The C++ that the CPU and CUDA targets share: expressions, addresses, and the loop over updates.

It is generated only from the graph's operations, shapes and numbers, so no user text enters it.
"""

import abc
import functools
import importlib.resources
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxstab.codegen import stages
from jaxstab.codegen.graph import Node, Shape
from jaxstab.codegen.stages import Stage

SCALARS = {name: name for name in ("float", "int", "unsigned")}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "left": "<<", "right": ">>"}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_COMPARED = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBRARY = "cos erf erfc exp expm1 floor log log1p log2 rint round sin sqrt tan tanh"
# The C++ for each elementwise operation. The .h files define the functions that C++ lacks.
FORMS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_INFIX | _BITWISE).items()},
    **{name: f"flag({{0}} {sign} {{1}})" for name, sign in _COMPARED.items()},
    **{name: f"{name}f({{0}})" for name in _LIBRARY.split()},
    **{name: f"{name}f({{0}}, {{1}})" for name in ("atan2", "fmod", "nextafter", "pow")},
    "abs": "fabsf({0})",
    "bitcast": "bitcast<{type}>({0})",
    "branch": "{0}",
    "convert": "convert<{type}>({0})",
    "erf_inv": "erfinvf({0})",
    "indicator": "convert<{type}>(-{0})",
    "max": "larger({0}, {1})",
    "min": "smaller({0}, {1})",
    "neg": "-{0}",
    "not": "~{0}",
    "select": "{0} ? {1} : {2}",
    "first_word": "threefry<1>({0}, {1}, {2})",
    "second_word": "threefry<2>({0}, {1}, {2})",
    "both_words": "threefry<3>({0}, {1}, {2})",
}
# The bits of each reduction's identity element, where they are not 0.
_NEUTRAL = {
    "mul": {"float": 0x3F800000, "int": 1, "unsigned": 1},
    "max": {"float": 0xFF800000, "int": 0x80000000},
    "min": {"float": 0x7F800000, "int": 0x7FFFFFFF, "unsigned": 0xFFFFFFFF},
    "and": {"int": 0xFFFFFFFF, "unsigned": 0xFFFFFFFF},
}


# Calls a kernel, given the type of its result, the number of runs, and its arguments.
Launch = Callable[[jax.ShapeDtypeStruct, int, Sequence[Any]], Any]


class FitGraph(NamedTuple):
    """One run as a graph.

    Attributes:
        arguments: The type and the size of each input array.
        stores: Three lists of "store" nodes: for the setup, for each update, and for each record.
        updates: The number of updates.
        every: The number of updates between records. The last update is recorded too.
        width: The number of floats in a record.
    """

    arguments: Sequence[tuple[str, int]]
    stores: Sequence[Sequence[Node]]
    updates: int
    every: int
    width: int

    @property
    def records(self) -> int:
        """How many records it makes."""
        return -(-self.updates // self.every)


class Writer(abc.ABC):
    """Writes the source of one run. Each target's subclass lays out arrays and writes loops.

    The source reads the arguments `a0`, `a1` and so on, keeps arrays in the 32-bit words of
    `memory` and scalars in variables, and writes to `records`. `ANY(x)` says whether `x` holds in
    any of the runs that must take a branch together.
    """

    def __init__(self, fit: FitGraph) -> None:
        self.fit, self.plan = fit, stages.schedule(fit.stores, self.fuses)
        self.addresses, self.words = stages.addresses(self.plan, self.room)
        self.names = {node: f"v{number}" for number, node in enumerate(self.addresses)}

    @abc.abstractmethod
    def fuses(self, reduction: Node) -> bool:
        """Whether a reduction's terms can be computed inside the reduction's loop."""

    @abc.abstractmethod
    def room(self, node: Node) -> int:
        """The words of `memory` that an array takes."""

    @abc.abstractmethod
    def strides(self, shape: Shape) -> Shape:
        """The strides, in words, of an array of this shape in `memory`."""

    @abc.abstractmethod
    def loops(self, stage: Stage) -> str:
        """The statements of a stage that is not scalar."""

    def declaration(self, node: Node) -> str:
        """Declare a scalar's variable, or the pointer to an array."""
        if not node.shape:
            return f"{node.type} {self.names[node]} = 0;"
        address = self.addresses[node]
        return f"{node.type}* const {self.names[node]} = ({node.type}*)memory + {address};"

    def body(self) -> str:
        """The statements of a whole run: find its arguments by `table`, set up, then loop."""
        setup, update, record = map(self._write_stages, self.plan)
        variables, fit = "\n".join(map(self.declaration, self.addresses)), self.fit
        sizes = {f"a{n}": size for n, (_, size) in enumerate(fit.arguments)}
        sizes["records"] = fit.records * fit.width
        moves = (f"{x} += i * axis[{k}] * {sizes[x]};" for k, x in enumerate(sizes, 1))
        return f"""for (int k = 0; k < table[1]; k++) {{
const int* axis = table + 2 + k * {1 + len(sizes)};
const long long i = run % axis[0];
run /= axis[0];
{" ".join(moves)}
}}
{variables}\n{setup}
for (int count = 0; count < {fit.updates}; records += {fit.width}) {{
for (const int end = smaller(count + {fit.every}, {fit.updates}); count < end; count++) {{
{update}\n}}\n{record}\n}}"""

    def _write_stages(self, part: Sequence[Stage]) -> str:
        texts = []
        for guard, group in itertools.groupby(part, lambda stage: stage.guard):
            text = "\n".join(map(self.stage, group))
            condition = " && ".join(
                sorted("!" * (not is_set) + self.names[x] for x, is_set in guard)
            )
            texts.append(f"if (ANY({condition})) {{\n{text}\n}}" if guard else text)
        return "\n".join(texts)

    def element(self, node: Node, index: Sequence[str]) -> str:
        """The expression for one element of a view, a gather or an iota."""
        if node.op == "iota":
            return index[0]
        terms = [*index, *(self.load(index, x) for x in node.inputs[1:]), "1"]
        return self.kept(node.inputs[0], [dot(row, terms) for row in node.detail])

    def kept(self, node: Node, index: Sequence[str]) -> str:
        """The expression for one element of a literal, an argument, the count or a stored node."""
        if node.op == "literal":
            return f"bitcast<{node.type}>({node.detail}u)"
        if node.op == "argument":
            return f"a{node.detail}[{dot(row_major(node.shape), index, 'll')}]"
        name = "count" if node.op == "count" else self.names[node]
        return f"{name}[{dot(self.strides(node.shape), index)}]" if node.shape else name

    def load(self, index: Sequence[str], node: Node, in_stage: bool = False) -> str:
        """The expression for one element of a stage's input.

        With `in_stage`, the node is instead a gather or an iota that the stage itself computes.
        """
        if in_stage or node.op == "view":
            return self.element(node, index)
        return self.kept(node, index)

    def computed(
        self, stage: Stage, load: Callable[[Node, bool], str], types: dict[str, str]
    ) -> tuple[str, dict[Node, str]]:
        """C++ that defines a constant for each of a stage's nodes and inputs, and their names.

        A store's constant is the value to store, and a reduction's is its term. `load(node,
        in_stage)` gives the expression for an input, a gather or an iota.
        """
        names, lines = dict[Node, str](), []

        def define(node: Node, expression: str) -> None:
            names[node] = f"x{len(names)}"
            lines.append(f"const {types[node.type]} {names[node]} = {expression};")

        for node in stage.nodes:
            if node.op in ("gather", "iota"):
                define(node, load(node, True))
                continue
            for x in node.inputs:
                if x not in names:
                    define(x, load(x, False))
            inputs = [names[x] for x in node.inputs]
            if node.op in ("copy", "reduce", "store") and len(inputs) == 1:
                define(node, inputs[0])
            else:
                define(
                    node, form("mul" if node.op == "reduce" else node.op, node.type, inputs, types)
                )
        return "\n".join(lines), names

    def results(self, stage: Stage) -> list[tuple[Node, Node | int]]:
        """The elementwise nodes that a stage writes, each with its array or its record offset."""
        pairs = ((x, x.detail if x.op == "store" else x) for x in stage.nodes if x.op != "reduce")
        return [(x, target) for x, target in pairs if x.op == "store" or x in self.addresses]

    def target(self, node: Node, target: Node | int, index: Sequence[str]) -> str:
        """The expression to which one element of a result is assigned."""
        if isinstance(target, Node):
            return self.kept(target, index)
        return f"records[{target} + {dot(row_major(node.shape), index)}]"

    def stage(self, stage: Stage) -> str:
        """The statements of any stage."""
        if stage.shape:
            return f"{{\n{self.loops(stage)}\n}}"
        text, names = self.computed(stage, functools.partial(self.load, []), SCALARS)
        writes = (
            f"{self.target(x, target, [])} = {names[x]};" for x, target in self.results(stage)
        )
        return f"{{\n{text}\n{' '.join(writes)}\n}}"


def form(op: str, type: str, inputs: Iterable[str], types: dict[str, str] = SCALARS) -> str:
    """The C++ of an elementwise operation. `int` is computed as unsigned, to wrap as in XLA."""
    if type == "int" and op in ("add", "sub", "mul", "neg"):
        words = (f"bitcast<{types['unsigned']}>({x})" for x in inputs)
        return f"bitcast<{types[type]}>({FORMS[op].format(*words)})"
    return FORMS[op].format(*inputs, type=types[type])


def neutral(reduction: Node) -> str:
    """The expression for a reduction's identity element, from which it starts."""
    bits = _NEUTRAL.get(reduction.detail[0], {}).get(reduction.type, 0)
    return f"bitcast<{reduction.type}>({bits}u)"


def dot(factors: Iterable[int], terms: Iterable[str], suffix: str = "") -> str:
    """The expression for the sum of `terms` times `factors`. `suffix` follows each factor."""
    pairs = zip(factors, terms, strict=True)
    return f"({' + '.join(f'{term} * {n}{suffix}' for n, term in pairs if n) or 0})"


def row_major(shape: Shape) -> Shape:
    """The row-major strides of this shape, which is how JAX lays out arrays."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def header(*names: str) -> str:
    """The text of these .h files of this directory, concatenated."""
    directory = importlib.resources.files(__package__)
    return "".join(directory.joinpath(name).read_text("utf-8") for name in names)
