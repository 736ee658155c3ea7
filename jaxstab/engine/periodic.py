"""Extract what a step does on a period of `count`, such as copying a target, from its jaxpr.

An update whose row is absent must still do that. If it did not, a twin would keep a stale target
for a whole period, and its gap would measure the missed copy and not the missing row.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxstab.numerics.programs import find_sources, trace_inlined

_ROW, _COUNT, _PERIOD = "row", "count", "period"


def apply_periodic_changes(
    step: Callable[..., Any], get_weights: Any, state: Any, row: Any, count: Any, key: Any
) -> Any:
    """Return `state` with the leaves that `step` computes from `count % period` and the state.

    Such a leaf may read the new value of another leaf, for which it gets the old value.
    """
    program = trace_inlined(step, *(arguments := (state, row, count, key)))
    jaxpr, (leaves, structure) = program.jaxpr, jax.tree.flatten(state)
    weight_indices = set[int]().union(*find_sources(trace_inlined(get_weights, state).jaxpr))
    output_index = {id(x): k for k, x in enumerate(jaxpr.outvars)}
    count_index = len(jax.tree.leaves((state, row)))
    reads = {
        id(x): {_COUNT if k == count_index else _ROW}
        for k, x in enumerate(jaxpr.invars)
        if k >= len(leaves)
    }
    equations, old_value, changed = [], dict[int, Any](), set()
    for equation in jaxpr.eqns:
        inputs, name = [old_value.get(id(x), x) for x in equation.invars], equation.primitive.name
        dependencies = set[str]().union(*(reads.get(id(x), ()) for x in inputs))
        dependencies |= {_PERIOD} if name in ("rem", "eq") and _COUNT in dependencies else set()
        if _ROW not in dependencies:
            equations.append(equation.replace(invars=inputs))
        for output in equation.outvars:
            reads[id(output)] = dependencies
            if (k := output_index.get(id(output))) is None:
                continue
            # Momentum would move the weights without a row, so they change only by a selection.
            is_allowed = k not in weight_indices or name in ("select_n", "cond")
            if _PERIOD in dependencies and _ROW not in dependencies and is_allowed:
                changed.add(id(output))
            else:
                old_value[id(output)] = jaxpr.invars[k]
    if not changed:
        return state
    outputs = [x if id(x) in changed else jaxpr.invars[k] for k, x in enumerate(jaxpr.outvars)]
    reduced = program.replace(jaxpr=jaxpr.replace(eqns=equations, outvars=outputs))
    return jax.tree.unflatten(structure, jaxpr_as_fun(reduced)(*jax.tree.leaves(arguments)))
