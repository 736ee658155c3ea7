"""Refuse a step in which an infinite constant can be multiplied by a flag that is not set.

XLA makes that product 0 where it can rewrite it as a selection, and NaN elsewhere. The graph
follows it only for a plain elementwise product, so any other case is left to the scan.
"""

from collections.abc import Collection, Iterable

import numpy as np

from jaxstab.codegen.graph import Node, UnsupportedError


def check_products(order: Iterable[Node], infinite_arguments: Collection[Node]) -> None:
    """Raise for such a product among the nodes, which come after their inputs in `order`."""
    infinite = set(infinite_arguments)
    for node in order:
        if node.type != "float":
            continue
        if node.op == "literal" and np.isinf(np.uint32(node.detail).view(np.float32)):
            infinite.add(node)
        if node.op == "log" and _is_indicator(node.inputs[0]):
            infinite.add(node)
        if infinite.isdisjoint(node.inputs):
            continue
        infinite.add(node)
        if node.op in ("mul", "reduce") and len(node.inputs) == 2:
            sides = node.inputs, node.inputs[::-1]
            if any(x in infinite and _is_indicator(y) for x, y in sides):
                raise UnsupportedError("its step may multiply an infinite constant by a flag")


def _is_indicator(node: Node) -> bool:
    while node.op in ("view", "gather", "copy"):
        node = node.inputs[0]
    return node.op == "indicator"
