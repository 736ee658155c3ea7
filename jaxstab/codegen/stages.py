"""The graph's operations fused into loops, and the memory that carries arrays between loops."""

import graphlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxstab.codegen.branches import ALWAYS, Guard, find_guards
from jaxstab.codegen.graph import Node, Shape

# Nodes that no loop computes.
_GIVEN = {"argument", "count", "literal", "state", "view"}


class Stage(NamedTuple):
    """One loop nest over `shape`, which computes `nodes`. Any reductions are over `axes`.

    It may be skipped unless its `guard` holds.
    """

    shape: Shape
    axes: Shape
    nodes: list[Node]
    guard: Guard

    def reads(self, *, at_other_indices: bool = False) -> list[Node]:
        """The nodes that the stage reads from memory.

        With `at_other_indices`, only those that it reads away from the loop's current index.
        """
        if at_other_indices:
            return [x for node in self.nodes for x in _reindexed_inputs(node)]
        computed = set(self.nodes)
        inputs = [x.base for node in self.nodes for x in node.inputs if x not in computed]
        return [*inputs, *(flag for flag, _ in self.guard)]

    def writes(self) -> list[Node]:
        """The nodes that the stage computes, and the states that it stores to."""
        targets = (node.detail if node.op == "store" else node for node in self.nodes)
        return [x for x in targets if isinstance(x, Node)]


class StageSchedule(NamedTuple):
    """The stages that run once, at each update, and at each record."""

    setup: list[Stage]
    update: list[Stage]
    record: list[Stage]

    @property
    def stages(self) -> list[Stage]:
        """The stages of the setup, the update and the record, in that order."""
        return [*self.setup, *self.update, *self.record]


def schedule(stores: Sequence[Sequence[Node]], fuses: Callable[[Node], bool]) -> StageSchedule:
    """Fuse into stages all that is needed by the `stores` of the setup, the update and the record.

    Nodes that no update changes are hoisted into the setup. `fuses` says whether a reduction's
    terms can be computed inside the reduction's loop.
    """
    setup, update, record = map(sort_nodes, stores)
    changing: set[Node] = set()
    for node in (*update, *record):
        if node.op in ("state", "count", "store") or not changing.isdisjoint(node.inputs):
            changing.add(node)
    fixed = [node for node in (*update, *record) if node not in changing]
    parts = ([node for node in part if node in changing] for part in (update, record))
    (updating, recording), guards = parts, find_guards(update)
    # A node comes after the flags of its guard too.
    inputs = {
        x: [*x.inputs, *sorted((y for y, _ in guards[x]), key=update.index)] for x in updating
    }
    updating = [x for x in graphlib.TopologicalSorter(inputs).static_order() if x in inputs]
    return StageSchedule(
        _fused([*dict.fromkeys(setup + fixed)], fuses, {}),
        _fused(updating, fuses, guards),
        _fused(recording, fuses, {}),
    )


def addresses(plan: StageSchedule, size: Callable[[Node], int]) -> tuple[dict[Node, int], int]:
    """The offset in memory of each node that outlives its loop, and the total size, in words.

    An array's memory is reused after its last use, so that a run stays in a small cache.
    """
    stages, setup = plan.stages, {x for stage in plan.setup for x in stage.writes()}
    kept = {x for stage in stages for x in stage.reads()} | {x for x in setup if x.op == "state"}
    last_use = {x: k for k, stage in enumerate(stages) for x in (*stage.reads(), *stage.writes())}
    lasting = {x for x in setup if x.op == "state" or last_use[x] >= len(plan.setup)}
    live, offsets = list[Node](), dict[Node, int]()
    for index, stage in enumerate(stages):
        live = [x for x in live if x in lasting or last_use[x] >= index]
        # An elementwise loop can overwrite an input that it reads only at the current index.
        needed = lasting | set(stage.reads() if stage.axes else stage.reads(at_other_indices=True))
        spent = [x for x in dict.fromkeys(stage.reads()) if x in live and x not in needed]
        spent = [x for x in spent if last_use[x] == index and size(x)]
        for node in (x for x in stage.writes() if x in kept and x not in offsets):
            in_place = spent and size(node)
            offsets[node] = offsets[spent.pop()] if in_place else 0
            for other in () if in_place else sorted(live, key=offsets.__getitem__):
                if offsets[node] + size(node) > offsets[other]:
                    offsets[node] = max(offsets[node], offsets[other] + size(other))
            live.append(node)
    return offsets, max(offset + size(node) for node, offset in offsets.items())


def sort_nodes(results: Iterable[Node]) -> list[Node]:
    """These nodes and all that they depend on, in topological order."""
    inputs, waiting = dict[Node, tuple[Node, ...]](), list(results)
    while waiting:
        if (node := waiting.pop()) not in inputs:
            inputs[node] = node.inputs
            waiting += node.inputs
    return list(graphlib.TopologicalSorter(inputs).static_order())


def _fused(
    nodes: Sequence[Node], fuses: Callable[[Node], bool], guards: dict[Node, Guard]
) -> list[Stage]:
    """Group nodes, given in topological order, into stages, in the order in which those run.

    A node joins the first stage that uses it. If it must be complete before that stage starts, as a
    reduction or a reindexed input must, it goes one level earlier. Levels count back from the
    stores at 0. Within a level the scalars come last, so that a scalar state is written after every
    loop has read it. Nodes with different guards share no stage.
    """
    Key = tuple[int, bool, int, Shape, Shape, int]
    numbers = {guard: k for k, guard in enumerate(dict.fromkeys([ALWAYS, *guards.values()]))}
    stored_under = {x.detail: guards.get(x, ALWAYS) for x in nodes if x.op == "store"}
    latest: dict[Node, Key] = {}
    stages: dict[Key, Stage] = {}

    def create_key(node: Node, level: int) -> Key:
        return level, not node.shape, numbers[guards.get(node, ALWAYS)], node.shape, (), 0

    def require(node: Node, key: Key) -> None:
        latest[node] = min(key, latest.get(node, key))

    for index, node in reversed(list(enumerate(nodes))):
        if node.op in _GIVEN:
            continue
        key, guard = latest.get(node, create_key(node, 0)), guards.get(node, ALWAYS)
        reindexed = _reindexed_inputs(node)
        if node.op == "reduce":
            alone = index if len(node.inputs) > 1 else 0
            key = key[0] - 1, False, key[2], node.inputs[0].shape, node.detail[1], alone
        elif not key[0] and any(
            x.op == "state" and x.shape and (x in reindexed or stored_under.get(x, guard) != guard)
            for x in (x.base for x in node.inputs)
        ):
            # A state that is read at other indices, or in another stage, must be read before the
            # stores overwrite it.
            key = -1, *key[1:]
        stages.setdefault(key, Stage(key[3], key[4], [], guard)).nodes.insert(0, node)
        for x in (x.base for x in node.inputs):
            apart = x in reindexed or (node.op == "reduce" and not fuses(node))
            apart |= guards.get(x, ALWAYS) != guard
            require(x, create_key(x, key[0] - 1) if apart else key)
        for flag, _ in guard:
            require(flag, create_key(flag, key[0] - 1))
    return [stages[key] for key in sorted(stages)]


def _reindexed_inputs(node: Node) -> list[Node]:
    """The inputs that a node reads at indices other than that of the element it computes."""
    everywhere = node.op == "gather" or (node.op == "reduce" and len(node.inputs) > 1)
    return [x.base for x in node.inputs if everywhere or x.op == "view"]
