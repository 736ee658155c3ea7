"""Weights as arbitrary pytrees, and conversion of their parameters to and from one vector."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxstab.numerics import checks
from jaxstab.numerics.parameters import is_a, is_float, nodes, trained, unmark_collections


# Wrappers that make a model's Python values part of its pytree structure, so that `jit` does not
# trace them and no rule can train them.
@jax.tree_util.register_static
class _Float(float):
    pass


@jax.tree_util.register_static
class _Int(int):
    pass


@jax.tree_util.register_static
class _Bool(int):
    pass


@jax.tree_util.register_static
class _Text(str):
    pass


@jax.tree_util.register_static
class _Other(tuple[Any]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self[0](*args, **kwargs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Graph:
    """An nnx model that shares parameters, which as a pytree would have a copy for each use."""

    state: Any
    definition: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return with_python_values(self)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dtype", "shape", "ndim"):
            raise AttributeError(name)
        return getattr(with_python_values(self), name)


_STATIC: dict[type, Any] = {float: _Float, int: _Int, bool: _Bool, str: _Text}
_PYTHON: dict[type, Any] = {new: old for old, new in _STATIC.items()} | {_Other: lambda x: x[0]}


def is_vector(weights: Any) -> bool:
    """Whether these weights are one array with one axis, as linear weights are."""
    return getattr(weights, "ndim", None) == 1


def parameters(weights: Any) -> list[Any]:
    """The leaves that are trained."""
    return list(itertools.compress(jax.tree.leaves(weights), trained(weights)))


def replace_parameters(weights: Any, new: Iterable[Any]) -> Any:
    """`weights`, with these leaves in place of its parameters."""
    (leaves, structure), new = jax.tree.flatten(weights), iter(new)
    pairs = zip(leaves, trained(weights), strict=True)
    return jax.tree.unflatten(structure, [next(new) if taken else x for x, taken in pairs])


def flat(weights: Any) -> Float[Array, " d"]:
    """All the parameters, concatenated into one vector."""
    return weights if is_vector(weights) else ravel_pytree(parameters(weights))[0]


def shaped_like(like: Any, vector: Float[Array, " d"]) -> Any:
    """The inverse of `flat`. Leaves that are not parameters come from `like`."""
    if is_vector(like):
        return vector
    return replace_parameters(like, ravel_pytree(parameters(like))[1](vector))


def float_type(weights: Any) -> Any:
    """The dtype that all the parameters share."""
    return parameters(weights)[0].dtype


def wrap_functions(tree: Any) -> Any:
    """`tree`, with each function among its leaves made static, so that it can pass through `jit`.

    An Equinox model holds its activation as a leaf.
    """
    return jax.tree.map(lambda x: jax.tree_util.Partial(x) if callable(x) else x, tree)


def with_python_values(weights: Any) -> Any:
    """The weights as the user gave them, without the wrappers that `check_weight_tree` added."""

    def leaf(x: Any) -> Any:
        if isinstance(x, _Graph):
            return sys.modules["flax.nnx"].merge(x.definition, with_python_values(x.state))
        return _PYTHON[type(x)](x) if type(x) in _PYTHON else x

    wrappers = *_PYTHON, _Graph
    return jax.tree.map(leaf, unmark_collections(weights), is_leaf=lambda x: type(x) in wrappers)


def keep_arrays(weights: Any) -> Any:
    """The weights with None for each function and Python value, as `equinox.filter` gives them."""

    def is_static(node: Any) -> bool:
        return type(node) in _PYTHON or isinstance(node, jax.tree_util.Partial)

    def replace(node: Any) -> Any:
        if type(node) in _PYTHON:
            return jax.tree.map(lambda _: None, with_python_values(node))
        return node if jax.tree.leaves(node) else None

    return jax.tree.map(replace, weights, is_leaf=is_static)


def shares_parameters(tree: Any) -> bool:
    """Whether the tree holds one nnx parameter more than once."""
    uses = nodes(tree, "flax.Param")
    return len(set(map(id, uses))) < len(uses)


def check_weight_tree(name: str, weights: Any, dtype: Any) -> Any:
    """Check a network's weights, cast the parameters to `dtype`, and make Python values static."""

    def leaf(path: Any, value: Any, is_trained: bool) -> Any:
        if not is_trained:
            if hasattr(value, "dtype"):
                return jnp.asarray(value)
            return _STATIC[type(value)](value) if type(value) in _STATIC else _Other([value])
        where = name + jax.tree_util.keystr(path)
        plain = isinstance(value, int | float) and not isinstance(value, bool)
        if not (plain or is_float(value)):
            raise ValueError(
                f"{where} is of type {getattr(value, 'dtype', type(value).__name__)}, and only "
                "floats can be trained: keep it out of the weights, and let apply close over it."
            )
        return checks.floats(where, value, dtype)

    def is_pool(node: Any) -> bool:
        return is_a(node, "equinox.Pool")

    if shares_parameters(weights):
        weights = _Graph(*reversed(sys.modules["flax.nnx"].split(weights)))
    # A pooling layer is made static as a whole, because JAX can differentiate it only if its
    # reduction function and initial value are left unwrapped.
    tree = jax.tree.map(lambda x: _Other([x]) if is_pool(x) else x, weights, is_leaf=is_pool)
    tree = wrap_functions(tree)
    (leaves, structure), mask = jax.tree.flatten_with_path(tree), trained(tree)
    if not any(mask):
        raise ValueError(f"{name} must hold at least one array to train, got {weights!r}.")
    return jax.tree.unflatten(structure, [leaf(*x, t) for x, t in zip(leaves, mask, strict=True)])
