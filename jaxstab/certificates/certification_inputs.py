"""The fit that is certified, with the spare rows that its twins may take in."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxstab.algorithms.least_squares import is_closed_form
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.certificates.units import Units
from jaxstab.engine.edits import Dataset
from jaxstab.engine.rule import needs_trajectory
from jaxstab.engine.run import Run
from jaxstab.engine.schedules import OrderName, Schedule
from jaxstab.models import Model
from jaxstab.numerics.context import Tuning

# Batches of twins. Each is a pair: the twins' positions in the `removed` array that was passed, and
# w' - w for each, its weights less those of the certified fit.
type Changes = Iterator[tuple[np.ndarray, np.ndarray]]


class Precision(NamedTuple):
    """Whether JAX has 64-bit types enabled, and the float type of the data."""

    x64: bool
    dtype: Any

    def activate(self) -> Any:
        """A context that sets JAX's 64-bit mode. It is thread-local, so each thread enters it."""
        return jax.enable_x64(self.x64)

    def cast(self, tree: Any) -> Any:
        """`tree`, with its arrays of floats in this type."""

        def leaf(x: Any) -> Any:
            other = hasattr(x, "dtype") and x.dtype != self.dtype
            if not (other and jnp.issubdtype(x.dtype, jnp.floating)):
                return x
            with np.errstate(over="ignore"):
                return np.asarray(x).astype(self.dtype)

        return jax.tree.map(leaf, tree)


FLOAT64 = Precision(True, np.dtype(np.float64))


@dataclasses.dataclass(frozen=True)
class CertificationInputs:
    """The fit that is certified: its algorithm, rows, order and start, and the spare rows.

    A twin takes one unit out of this fit, and may put a spare one in its place.

    Attributes:
        rows: On the host, in float64: the `size` rows that are fitted, and then the spare ones.
        unit: Each row's unit: its episode, or else its index. Fitted units are numbered first.
        order: The rows that each of a rule's updates reads; None for a solver.
        start: The initial weights.
        order_name: The schedule that drew `order`; None if the user gave it.
        backend: The back end that the user asked for, or "auto".
        precision: The precision in which the fit and its twins run.
    """

    algorithm: Algorithm
    model: Model
    rows: Any
    unit: np.ndarray
    size: int
    order: np.ndarray | None
    key: PRNGKeyArray | None
    start: Any
    order_name: OrderName | None
    backend: str
    precision: Precision = FLOAT64

    @property
    def fitted(self) -> Any:
        """The rows without the spare ones."""
        return select(self.rows, slice(self.size))

    def run(self, dataset: Dataset) -> Run:
        """Build the engine's `Run` of this fit on `dataset`."""
        # On a CPU, `sequential` allows the back ends that run a rule's twins side by side in lanes.
        sequential = self.order is not None and jax.default_backend() == "cpu"
        tuning = Tuning(sequential, backend=self.backend)
        schedule = Schedule(key=self.key, given=self.order)
        return Run(
            self.algorithm, self.model, dataset, self.start, schedule, self.key, tuning=tuning
        )

    @functools.cached_property
    def units(self) -> Units:
        """The fitted and the spare units."""
        return Units(self.unit, np.arange(self.size))

    @property
    def num_units(self) -> int:
        """How many units are fitted."""
        return len(self.units.members)

    @functools.cached_property
    def is_sum_over_units(self) -> bool:
        """Whether the fit solves a system to which each unit adds separate terms.

        The built-in closed forms do, unless a trace runs from one unit into the next.
        """
        carried = needs_trajectory(self.algorithm) and splits_episode(self.rows, self.unit)
        return is_closed_form(self.algorithm) and not carried


def splits_episode(rows: Any, unit: np.ndarray) -> bool:
    """Whether, by the rows' `first`, some row continues a row of another unit."""
    first = getattr(rows, "first", None)
    return first is not None and bool(np.diff(unit)[~np.asarray(first)[1:]].any())


def select(rows: Any, index: Any) -> Any:
    """Index every array of the pytree `rows` along its first axis."""
    return jax.tree.map(lambda x: x[index], rows)


def concatenate_rows(*parts: Any) -> Any:
    """Concatenate several sets of rows."""
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)
