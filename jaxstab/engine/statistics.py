"""Keep what a user's `step` does to statistics, which are otherwise not trained.

A step that maps over all the weights, as an optimizer does, does not mean to change them. One that
sets them by name does. The two differ in whether the same call also acted on the parameters.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxstab.engine.backends.job import take_dense_rows
from jaxstab.engine.networks import NetworkRule, guard_networks
from jaxstab.engine.rule import get_key_parameter, get_rule_name, takes_steps
from jaxstab.engine.schedules import order_shape
from jaxstab.engine.state import call_step
from jaxstab.models import Model
from jaxstab.numerics import parameters, trees
from jaxstab.numerics.programs import find_sources, trace_inlined


def adopt_statistics(rule: Any, model: Model, start: Any, rows: Any) -> Any:
    """Return `start`, with each collection that the rule's step sets counted as parameters."""
    if not takes_steps(rule) or isinstance(rule, NetworkRule) or all(_flag_floats(start).values()):
        return start
    try:
        assigned = _find_assigned_paths(rule, model, start, rows)
    except Exception:  # The run raises the same error, with an explanation.
        return start
    names = {getattr(key, "key", None) for path in assigned for key in path}
    adopted = parameters.mark_collections(
        start, lambda node: parameters.get_frozen_collections(node) - names
    )
    flags, are_floats = _flag_floats(adopted), map(parameters.is_float, trees.parameters(adopted))
    if assigned and not (all(map(flags.get, assigned)) and all(are_floats)):
        raise ValueError(
            f"{get_rule_name(rule)}.step changes weights{jax.tree_util.keystr(assigned[0])}, "
            "which its library does not count as a parameter, so the fit would not keep it. Make "
            "it a parameter, or an entry of a plain dict of floats."
        )
    return adopted


def _flag_floats(weights: Any) -> dict[Any, bool]:
    """For the path of each array of floats, whether that is a parameter."""
    pairs = zip(jax.tree.leaves_with_path(weights), parameters.trained(weights), strict=True)
    return {path: flag for (path, leaf), flag in pairs if parameters.is_float(leaf)}


def _find_assigned_paths(rule: Any, model: Model, start: Any, rows: Any) -> list[Any]:
    guard, seen = guard_networks(rule, model, start, rows)
    guard, flags = dataclasses.replace(guard, pinned=()), _flag_floats(seen)
    index = jax.ShapeDtypeStruct(order_shape(rule)[1:], jnp.int32)
    state, row = jax.eval_shape(guard.init, seen), jax.eval_shape(take_dense_rows, rows, index)
    key = jax.random.key(0) if get_key_parameter(rule) else None
    step = trace_inlined(lambda *x: call_step(guard, *x), state, row, jnp.int32(0), key).jaxpr
    sources = find_sources(trace_inlined(guard.weights, state).jaxpr)
    paths = (path for path, _ in jax.tree.leaves_with_path(seen))
    # The variables of the new state from which each weight is read.
    outputs = {x: {id(step.outvars[k]) for k in ks} for x, ks in zip(paths, sources, strict=True)}
    needed = set[int]().union(*(outputs[path] for path, flag in flags.items() if flag))
    statistics = set[int]().union(*outputs.values()) - needed
    # The call stack that made each variable, and the stacks that took part in the parameters.
    stacks: dict[int, Any] = dict.fromkeys(map(id, step.invars[: len(step.outvars)]))
    mapped: set[Any] = {None}
    for equation in reversed(step.eqns):
        stack = tuple(map(tuple, equation.source_info.traceback.raw_frames()))
        stacks |= dict.fromkeys(results := set(map(id, equation.outvars)), stack)
        if results & needed:
            needed.update(map(id, equation.invars))
            mapped.update([] if results & statistics else [stack])
    assigned = {x for x in statistics if stacks.get(x, x) not in mapped}
    return [path for path, flag in flags.items() if not flag and outputs[path] & assigned]
