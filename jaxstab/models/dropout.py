"""Call a user's network with dropout on, from a given key, or with dropout off."""

import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from jaxstab.data.observations import as_arguments
from jaxstab.numerics.annotations import get_parameters
from jaxstab.numerics.parameters import is_a, nodes
from jaxstab.numerics.programs import draws_at_random
from jaxstab.numerics.trees import with_python_values

Apply = Callable[..., Any]

_STATISTICS = (
    "The network changes its own variables as it runs, as BatchNorm does in training mode. That "
    "cannot run here, since apply sees one observation and only parameters change: put the layer "
    "in inference mode, or use LayerNorm."
)
_KEY = (
    "Give apply a third parameter, `key`, for its random draws. It is the step's key in training, "
    "and None where values must be deterministic: make no draws then. An nnx model needs none if "
    "init returns the module itself, unsplit."
)


class NetworkError(ValueError):
    """A network does something that a fit cannot support, such as updating batch statistics."""


def call(apply: Apply, weights: Any, observation: Any, key: PRNGKeyArray | None = None) -> Array:
    """Call `apply` on one observation: with dropout if there is a `key`, else deterministically."""
    if not is_random(apply, weights, observation):
        return _call_without_key(apply, with_python_values(weights), observation)
    if key is not None:
        return _call_training(apply, weights, observation, key)
    return _call_inference(apply, weights, observation)


def is_random(apply: Apply, weights: Any, observation: Any) -> bool:
    """Whether the network makes draws from a key that it is given."""
    if not (_get_key_name(apply) or nodes(weights, "flax.RngKey", "equinox.Dropout")):
        return False
    key = jax.eval_shape(jax.random.key, 0)
    if isinstance(apply, types.FunctionType | types.MethodType):
        program = _cached_call_training.trace(apply, weights, observation, key).jaxpr
    else:
        function = functools.partial(_call_training, apply)
        program = jax.make_jaxpr(function)(weights, observation, key)
    reads_key = any(x is program.jaxpr.invars[-1] for eqn in program.eqns for x in eqn.invars)
    return reads_key and draws_at_random(program.jaxpr)


def check_call(apply: Apply, weights: Any, observation: Any) -> Any:
    """Trace `call` for its output's shape and dtype, or raise a `NetworkError` that says why not.

    Failures with no known cause, such as a shape mismatch, propagate unchanged.
    """
    with _explain_errors(), intercept_linen(_reject_batch_norm):
        if is_random(apply, weights, observation):
            function = functools.partial(_call_inference, apply)
            program = jax.make_jaxpr(function)(weights, observation)
            if draws_at_random(program.jaxpr):
                raise NetworkError(f"The network's random draws could not be switched off. {_KEY}")
        return jax.eval_shape(lambda w, x: call(apply, w, x), weights, observation)


def check_if_callable(apply: Apply, weights: Any, observation: Any) -> None:
    """Raise any `NetworkError` that `check_call` raises, and ignore every other failure."""
    try:
        check_call(apply, weights, observation)
    except NetworkError:
        raise
    except Exception:
        return


def _call_training(apply: Apply, weights: Any, observation: Any, key: PRNGKeyArray) -> Array:
    name, layers = _get_key_name(apply), itertools.count()

    def is_keyed(node: Any) -> bool:
        return is_a(node, "flax.RngKey") or (not name and is_a(node, "equinox.Dropout"))

    def keyed(node: Any) -> Any:
        if not is_keyed(node):
            return node
        fresh = jax.random.fold_in(key, next(layers))
        if is_a(node, "flax.RngKey"):
            return jax.tree.map(lambda old: jax.random.split(fresh, old.shape), node)
        return lambda x, key=None, **rest: node(x, key=fresh if key is None else key, **rest)

    model = jax.tree.map(keyed, with_python_values(weights), is_leaf=is_keyed)
    return _call_without_mutation(apply, model, observation, **({name: key} if name else {}))


# Only traced, never run. It is jitted because `jit` caches the trace for each function and shape.
_cached_call_training = jax.jit(_call_training, static_argnums=0)


def _call_inference(apply: Apply, weights: Any, observation: Any) -> Array:
    model = with_python_values(weights)
    for kind, switch in ("equinox.Module", "inference"), ("flax.Module", "deterministic"):
        for layer in nodes(model, kind):
            if hasattr(layer, switch):
                object.__setattr__(layer, switch, True)
    with intercept_linen(_disable_dropout):
        return _call_without_key(apply, model, observation)


def intercept_linen(interceptor: Apply) -> Any:
    """A context in which `interceptor` wraps the method calls of Flax linen modules.

    A linen model's layers are not in its weights, so they can be reached only as they are called.
    """
    linen = sys.modules.get("flax.linen")
    return linen.intercept_methods(interceptor) if linen else contextlib.nullcontext()


def _reject_batch_norm(method: Apply, args: Any, kwargs: Any, context: Any) -> Any:
    layer, name = context.module, "use_running_average"
    if context.method_name == "__call__" and is_a(layer, "flax.BatchNorm"):
        frozen = getattr(layer, name), kwargs.get(name), *args[1:2]
        if not any(frozen):
            raise NetworkError(_STATISTICS)
    return method(*args, **kwargs)


def _disable_dropout(method: Apply, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name == "__call__" and is_a(layer, "flax.Dropout"):
        return args[0] if args else kwargs["inputs"]
    if context.method_name == "__call__" and is_a(layer, "flax.MultiHeadDotProductAttention"):
        object.__setattr__(layer, "dropout_rate", 0.0)
    return method(*args, **kwargs)


def _call_without_key(apply: Apply, model: Any, observation: Any) -> Array:
    if (name := _get_key_name(apply)) is None:
        return _call_without_mutation(apply, model, observation)
    try:
        return _call_without_mutation(apply, model, observation, **{name: None})
    except (TypeError, ValueError, AttributeError):
        # This `apply` rejects None: it splits or passes on its key, even if it draws nothing.
        return _call_without_mutation(apply, model, observation, **{name: jax.random.key(0)})


def _call_without_mutation(apply: Apply, model: Any, observation: Any, **key: Any) -> Array:
    """Call `apply`, and raise if it changes any Flax nnx variable other than random state."""
    variables = [x for x in nodes(model, "flax.Variable") if not is_a(x, "flax.RngState")]
    before = jax.tree.leaves(variables)
    values = apply(model, *as_arguments(observation), **key)
    if any(new is not old for new, old in zip(jax.tree.leaves(variables), before, strict=False)):
        raise NetworkError(_STATISTICS)
    return values


def has_default_key(apply: Apply) -> bool:
    """Whether `apply` has a key parameter whose default is a key, so that it is not given one."""
    return bool(_get_key_parameters(apply)) and _get_key_name(apply) is None


def _get_key_name(apply: Apply) -> str | None:
    """The name of `apply`'s key parameter, if it has one that is required or defaults to None."""
    parameters = _get_key_parameters(apply)
    return next((x.name for x in parameters if x.default is x.empty or x.default is None), None)


def _get_key_parameters(apply: Apply) -> list[inspect.Parameter]:
    """The parameters after the first two that are named like a key. Linen's name is `rngs`."""
    try:
        later = get_parameters(apply)[2:]
    except (TypeError, ValueError):
        return []
    return [x for x in later if x.name in ("key", "rng", "rngs")]


@contextlib.contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        across_batch = isinstance(error, NameError) and "unbound axis" in str(error)
        if across_batch or is_a(error, "flax.ModifyScopeVariableError"):
            raise NetworkError(_STATISTICS) from error
        nnx_lacks_key = "no `rngs` argument" in str(error) or "mutate RngCount" in str(error)
        if nnx_lacks_key or is_a(error, "flax.InvalidRngError"):
            raise NetworkError(f"The network's dropout has no key. {_KEY}") from error
        raise
