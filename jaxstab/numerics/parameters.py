"""Which leaves of a model its library calls parameters.

| library | parameters |
|---|---|
| Flax linen | all but "batch_stats" and the other collections that `Variables` marks |
| Flax nnx | what a `Param` holds |
| Equinox | a module's arrays of floats, apart from the state of its stateful layers |

In any other pytree, every leaf is a parameter. Classes are recognized by name, so that none of
these libraries has to be imported.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

_NNX = "flax.Pytree", "flax.Object", "flax.State", "flax.Variable", "flax.VariableState"


@jax.tree_util.register_pytree_with_keys_class
class Variables(dict[str, Any]):
    """A dict of collections, of which those named in `frozen` hold no parameters."""

    def __init__(self, items: Any, frozen: frozenset[str] = frozenset()) -> None:
        super().__init__(items)
        self.frozen = frozen

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(x), self[x]) for x in names], (names, self.frozen)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        return cls(zip(static[0], children, strict=True), static[1])


def mark_collections(tree: Any, select: Callable[[Any], Any]) -> Any:
    """Mark the collections that `select` names as frozen, in each dict with the key "params".

    A dict stays plain if they are the default, or if `select` returns None.
    """

    def has_params(node: Any) -> bool:
        return isinstance(node, dict) and "params" in node

    def mark(node: Any) -> Any:
        if not has_params(node):
            return node
        plain = {name: mark_collections(x, select) for name, x in node.items()}
        if (names := select(node)) is None or names == get_frozen_collections(plain):
            return plain
        return Variables(plain, frozenset(names))

    return jax.tree.map(mark, tree, is_leaf=has_params)


def unmark_collections(tree: Any) -> Any:
    """`tree`, with plain dicts in place of `Variables`."""
    return mark_collections(tree, lambda _: None) if nodes(tree, "jaxstab.Variables") else tree


def get_frozen_collections(node: Any) -> frozenset[str]:
    """The keys of a dict of collections that hold no parameters. Any other node has none."""
    if isinstance(node, Variables):
        return node.frozen
    if not (isinstance(node, Mapping) and "params" in node):
        return frozenset()
    names = node.keys() - {"params"} if is_a(node, "flax.FrozenDict") else {"batch_stats"}
    return frozenset(x for x in names if isinstance(node.get(x), Mapping))


def is_a(node: Any, *names: str) -> bool:
    """Whether `node` is an instance of one of these classes, each written as "package.Class"."""
    return not _get_base_names(node.__class__).isdisjoint(names)


def find_base_class(node: Any, name: str) -> type | None:
    """The class of `node`, or its base, that `is_a` knows by `name`; None if there is none."""
    return next((x for x in type(node).__mro__ if _short_name(x) == name), None)


def nodes(tree: Any, *names: str) -> list[Any]:
    """The instances of these classes at any depth of a pytree."""
    result: list[Any] = []

    def visit(node: Any) -> bool:
        result.extend([node] * is_a(node, *names))
        return False

    jax.tree.leaves(tree, visit)
    return result


def trained(tree: Any) -> list[bool]:
    """For each leaf, whether it is a parameter."""
    return list(_trained(tree, "plain"))


def is_float(leaf: Any) -> bool:
    """Whether `leaf` is an array of floats. A Python float is not."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _trained(node: Any, within: str) -> Iterator[bool]:
    if is_a(node, "flax.Param"):
        yield from (True for _ in jax.tree.leaves(node))
    elif jax.tree_util.all_leaves([node]):
        yield within == "plain" or (within == "equinox" and is_float(node))
    else:
        if is_a(node, *_NNX, "equinox.State", "equinox.StateIndex"):
            within = "other"
        elif within == "plain" and is_a(node, "equinox.Module"):
            within = "equinox"
        frozen = get_frozen_collections(node)
        for (name,), child in jax.tree.leaves_with_path(node, lambda x: x is not node):
            yield from _trained(child, "other" if getattr(name, "key", None) in frozen else within)


@functools.lru_cache(256)
def _get_base_names(cls: type) -> frozenset[str]:
    return frozenset(map(_short_name, cls.__mro__))


def _short_name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
