"""Identify a user's networks by tracing them alone, which is far quicker than tracing a study.

Built-in parts reach a network only through the calls that are traced here. So if no other part
holds user-defined code, equal digests mean equal programs.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstab.data.observations import StateAction
from jaxstab.models import Model, dropout, get_model
from jaxstab.models.networks import outputs
from jaxstab.numerics import trees
from jaxstab.numerics.context import trace_cache_key
from jaxstab.problems.protocols import draw
from jaxstab.sweeps.dataflow import program_digest
from jaxstab.sweeps.grid import Parts


def digest_networks(parts: Parts, code_paths: Sequence[str]) -> str | None:
    """A digest of what the rule's networks compute, or None if other settings hold code too.

    It is also None if the trace fails, so that the sweep's own trace reports the cause.
    """
    _, rule, problem = parts
    model = get_model(rule)
    prefixes = tuple(f"algorithm.{name}." for name in model.functions)
    if not all(path.startswith(prefixes) for path in code_paths):
        return None
    try:
        key = jax.eval_shape(jax.random.key, 0)
        rows = jax.eval_shape(lambda key: draw(problem, key, 2, double=False, model=model), key)
        # A unique key bypasses JAX's trace caches, which may hold code from before an edit.
        with trace_cache_key(object()):
            traced = jax.jit(lambda key, rows: _call_networks(model, key, rows)).trace(key, rows)
    except Exception:
        return None
    program = traced.lojax.jaxpr
    inputs = [str(x) for x in program.in_avals]
    return program_digest(
        program, [f"{k} {x}" for k, x in enumerate(inputs)], [str(traced.out_tree)]
    )


def _call_networks(model: Model, key: Any, rows: Any) -> Any:
    """The initial weights, and each network's outputs and gradient, with dropout and without."""
    start = model.initialize(key, rows)
    results = [start]
    for name, function in model.functions.items():
        weights = start[name] if model.by_name else start
        inputs = model.get_inputs(name, rows)

        def evaluate(
            parameters: Any, inputs: Any, function: Any = function, weights: Any = weights
        ) -> Any:
            changed = trees.replace_parameters(weights, parameters)
            observation = jax.tree.map(lambda x: x[0], inputs)
            values = [outputs(function, changed, inputs)]
            if dropout.is_random(function.apply, changed, observation):
                values.append(dropout.call(function.apply, changed, observation, key))
            return sum(map(jnp.sum, values)), values

        # An actor's loss also differentiates a critic with respect to the action.
        arguments = (0, 1) if isinstance(inputs, StateAction) else 0
        differentiate = jax.grad(evaluate, arguments, has_aux=True, allow_int=True)
        results.append(differentiate(trees.parameters(weights), inputs))
    return results
