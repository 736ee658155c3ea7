"""Find out which entries of a dict of weights are Flax linen's collections of variables."""

import contextlib
from typing import Any

import jax

from jaxstab.data.observations import as_arguments
from jaxstab.models import dropout
from jaxstab.numerics import trees
from jaxstab.numerics.parameters import get_frozen_collections, mark_collections


def freeze_collections(network: Any, weights: Any, observation: Any) -> Any:
    """Mark each collection but "params" in which one of the network's modules declares a variable.

    Any other entry beside "params" is the user's own, and is trained.
    """

    def select(node: Any) -> Any:
        frozen = get_frozen_collections(node)
        if not (others := node.keys() - frozen - {"params"}):
            return frozen
        return frozen | (others & _find_collections(network, weights, observation))

    # Mapping over an nnx model would untie its shared layers.
    return weights if trees.shares_parameters(weights) else mark_collections(weights, select)


def _find_collections(network: Any, weights: Any, observation: Any) -> set[str]:
    scopes, model = [], trees.wrap_functions(weights)

    def record_scope(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        scopes.append(context.module.scope)
        return method(*args, **kwargs)

    # `apply` may take more than an observation, and `init` may return stored weights.
    for trace in (
        lambda: dropout.call(network.apply, model, observation),
        lambda: network.init(jax.random.key(0), *as_arguments(observation)),
    ):
        with contextlib.suppress(Exception), dropout.intercept_linen(record_scope):
            jax.eval_shape(trace)
    return {name for x in scopes if x for names in x.reservations.values() for name in names}
