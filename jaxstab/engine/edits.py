"""A dataset, and the edit that makes its twin: one unit is replaced or removed.

A removed row keeps its index and is marked absent. An update that draws only absent rows is
skipped, but still counted: the rule's `on_absent`, which by default changes nothing, runs in place
of its `step`. If a minibatch also has present rows, copies of those fill in for the absent ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxstab.numerics.branch import cond_if_any
from jaxstab.numerics.rows import take


class Dataset(NamedTuple):
    """Rows, and the episode that each belongs to. If `unit` is None, each row is a unit."""

    rows: Any
    unit: Int[ArrayLike, " n"] | None = None

    def units(self, index: Array) -> Array:
        """The unit of each row at `index`."""
        if self.unit is None:
            return index
        return jnp.asarray(self.unit)[index] if index.ndim else take(self.unit, index)


class Edit(NamedTuple):
    """How a twin differs from the dataset: one unit is replaced or removed.

    Attributes:
        unit: The unit that differs; -1 for none.
        row: The replacement, for a unit that is a single row; None if the edit only removes.
        absent: Whether the unit is removed; None if the edit only replaces. With both `row` and
            `absent`, one compiled program serves both kinds of twin.
    """

    unit: Any
    row: Any = None
    absent: Any = None

    @staticmethod
    def removal(unit: Any) -> "Edit":
        """The edit that makes a unit absent."""
        return Edit(unit, None, np.True_)

    def without_removal(self) -> "Edit | None":
        """The edit with only its replacement, if any, for a loop that handles removal itself."""
        return None if self.row is None else self._replace(absent=None)

    def replaces(self, units: Array) -> Bool[Array, "..."]:
        """Which draws of these units read `row`."""
        return units == self.unit if self.absent is None else (units == self.unit) & ~self.absent

    def removes(self, units: Array) -> Bool[Array, "..."]:
        """Which draws of these units are absent. `absent` must not be None."""
        return (units == self.unit) & self.absent


def may_remove(edit: Edit | None) -> bool:
    """Whether some draws of a run with this edit may be absent."""
    return edit is not None and edit.absent is not None


def apply_replacement(rows: Any, units: Array, edit: Edit | None) -> Any:
    """`rows`, with the edit's replacement applied. `units` gives the unit of each row."""
    if edit is None or edit.row is None:
        return rows
    replaced = edit.replaces(units)

    def choose(new: Array, old: Array) -> Array:
        chosen = replaced.reshape(units.shape + (1,) * new.ndim)
        return jnp.where(chosen, jnp.broadcast_to(new, old.shape), old)

    return jax.tree.map(choose, edit.row, rows)


def replace_masked_indices(index: Int[Array, "*B"], absent: Bool[Array, "*B"]) -> Int[Array, "*B"]:
    """Replace a minibatch's k-th absent row with the k-th present one, cyclically."""

    def filled() -> Array:
        present = jnp.cumsum(~absent, dtype=jnp.int32)
        turn = (jnp.arange(len(index), dtype=jnp.int32) - present) % jnp.maximum(present[-1], 1)
        if len(index) <= 64:
            position = jnp.sum(present[None] <= turn[:, None], 1, dtype=jnp.int32)
        else:
            position = jnp.searchsorted(present, turn, "right")
        return jnp.where(absent, index.at[position].get(mode="clip"), index)

    return cond_if_any(absent.any(), filled, index) if index.ndim else index
