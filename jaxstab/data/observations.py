"""Observations, which are arrays or any pytree of arrays."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstab.numerics import checks


class StateAction(NamedTuple):
    """The input of a critic of continuous actions, which takes the two as separate arguments."""

    observation: Any
    action: Any


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    """The arguments that a network's `init` and `apply` take after their first."""
    return tuple(inputs) if isinstance(inputs, StateAction) else (inputs,)


def size(observation: Any) -> int:
    """How many numbers one observation has."""
    return sum(int(np.size(x)) for x in jax.tree.leaves(observation))


def flattened(observation: Any, dtype: Any) -> Float[Array, " size"]:
    """One observation's arrays, raveled and concatenated. A dict's go in sorted key order."""
    parts = [jnp.ravel(jnp.asarray(x, dtype)) for x in jax.tree.leaves(observation)]
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts)


def unflattened(rows: Float[Array, "m size"], like: Any) -> Any:
    """The inverse of `flattened` for each row, with the structure and types of the batch `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts = jnp.split(rows, np.cumsum([size(x) // len(x) for x in leaves])[:-1], 1)
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [x.reshape(-1, *old.shape[1:]).astype(old.dtype) for x, old in pairs]
    )


def get_first_observation(observations: Any) -> Any:
    """The first of a batch."""
    return jax.tree.map(lambda x: x[0], observations)


def shapes(tree: Any, skip: int = 0) -> str:
    """The shape of each leaf after its first `skip` axes, for a message or a comparison."""
    return str(jax.tree.map(lambda x: str(jnp.shape(x)[skip:]), tree)).replace("'", "")


def check_row_shapes(name: str, rows: Any, training_rows: Any, *fields: str) -> None:
    """Raise unless each of the `fields` has the same shape in one row of both batches."""
    for field in fields:
        actual, expected = (shapes(getattr(x, field), skip=1) for x in (rows, training_rows))
        if actual != expected:
            raise ValueError(
                f"Each row of {name} must have {field} of shape {expected}, as the data do, got "
                f"{actual}."
            )


def as_arrays(name: str, batch: Any, rows: int) -> Any:
    """Convert a batch of `rows` observations to a pytree whose leaves are arrays of real numbers.

    A list or a tuple becomes one array, unless it holds arrays or dicts that each cover all the
    rows.
    """
    if type(batch) in (list, tuple):
        if len(batch) == rows and all(isinstance(x, Mapping) for x in batch):
            raise ValueError(
                f"{name} has a dict for each row: give one dict, of arrays with a row for each."
            )
        if not all(isinstance(x, Mapping) or getattr(x, "shape", ())[:1] == (rows,) for x in batch):
            return checks.real(name, batch)
        with contextlib.suppress(ValueError):
            if len(batch) == rows:
                return checks.real(name, batch)
    elif batch is None or jax.tree_util.all_leaves([batch]):
        return checks.real(name, batch)

    def part(path: Any, x: Any) -> Any:
        return x if x is None else as_arrays(name + jax.tree_util.keystr(path), x, rows)

    return jax.tree.map_with_path(part, batch, is_leaf=lambda x: x is not batch)


def check_observations(now: Any, following: Any, dtype: Any) -> tuple[Any, Any]:
    """The observations and the next observations, checked and converted to JAX arrays.

    A leaf that holds integers in both stays integer, if they fit JAX's type. Others take `dtype`.
    """

    def side(name: str, batch: Any, other: Any) -> Any:
        def leaf(path: Any, *pair: Any) -> Array:
            narrowed = checks.wide_ints_as_floats(pair)
            if all(jnp.issubdtype(x.dtype, jnp.integer) for x in narrowed):
                return jnp.asarray(pair[0])
            return checks.floats(name + jax.tree_util.keystr(path), pair[0], dtype)

        return jax.tree.map_with_path(leaf, batch, other)

    return side("observation", now, following), side("next_observation", following, now)
