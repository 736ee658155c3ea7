"""Which nodes of an update are needed only on one side of a branch.

A "select" whose flag is a scalar "branch" node stays in the graph, so skipping the work on its
other side changes no result.
"""

from collections.abc import Sequence

from jaxstab.codegen.graph import Node

# Conditions that must all hold for a node to be needed: a "branch" node, and whether it is set.
Guard = frozenset[tuple[Node, bool]]
ALWAYS: Guard = frozenset()


def find_guards(nodes: Sequence[Node]) -> dict[Node, Guard]:
    """The guard of each node, given in topological order: what all of its uses have in common."""
    guards: dict[Node, Guard] = {}
    for node in reversed(nodes):
        guard = guards.setdefault(node, _get_store_guard(node))
        needs = [guard] * len(node.inputs)
        if flag := _get_flag(node):
            needs[1:] = guard | {(flag, True)}, guard | {(flag, False)}
        for x, need in zip(node.inputs, needs, strict=True):
            guards[x] = guards.get(x, need) & need
        if node.op == "store":  # The flag is read before the store is known to be needed.
            guards |= {flag: ALWAYS for flag, _ in guard}
    return guards


def _get_flag(node: Node) -> Node | None:
    flag = node.inputs[0].base if node.op == "select" else node
    return flag if flag is not node and flag.op == "branch" and not flag.shape else None


def _get_store_guard(node: Node) -> Guard:
    """An array that one side of a branch leaves as it was is stored only on the other."""
    if node.op == "store" and node.shape and (flag := _get_flag(source := node.inputs[0])):
        for is_set, kept in zip((False, True), source.inputs[1:], strict=True):
            if kept is node.detail:
                return frozenset([(flag, is_set)])
    return ALWAYS
