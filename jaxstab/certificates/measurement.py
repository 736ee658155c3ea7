"""The twins of a certified fit, and their gaps. Arrays and logs each subclass `Twins`."""

import abc
import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxstab.algorithms.protocol import Algorithm, describe_algorithm
from jaxstab.certificates.units import Units
from jaxstab.metrics.registry import METRICS
from jaxstab.models import TwinComparison
from jaxstab.numerics.solution import Status

# A number for each twin, by the name of what it measures; NaN where the twin has no answer.
type Measured = dict[str, np.ndarray]
# A progress callback, which takes the number of twins just finished. That may be a fraction.
type Tick = Callable[[float], Any]

# As a slot's length: the plain removal already has the neutral slot.
PLAIN = -1


class TwinDifferences(NamedTuple):
    """How some twins differ from the certified fit. The metrics read it as they do `TwinFits`.

    Attributes:
        value_change: The twin's value of the policy, minus the certified fit's.
        loss_growth: The growth in the sum of the removed unit's squared TD errors.
    """

    weight_distance: Any
    comparison: TwinComparison | None = None
    policy_distance: Any = None
    value_change: Any = None
    loss_growth: Any = None


def compare_scores(scores: Any, twin_scores: Any) -> TwinComparison:
    """Compare two pairs of values and TD errors on the test rows: the fit's, and its twins'."""
    return TwinComparison(scores[0] - twin_scores[0], scores[1], scores[1] - twin_scores[1])


class Twins(abc.ABC):
    """One fit, and the fits to the same data with one unit changed.

    Attributes:
        status, weights: The status and the weights of the fit to the unchanged data.
        is_finite: Whether those weights are finite.
        remark: What the report says of how that fit ended; empty if all went well.
        lengths: The number of rows that each unit contributes to a fit.
        uneven: Whether the fit takes steps, and the units differ in length.
        gaps: The names of the metrics that `measure` gives.
        diameter: The most that the weights of two fits can differ.
        method_counts: How many twins each method has given so far.
    """

    algorithm: Algorithm
    units: Units
    status: Status
    weights: Any
    is_finite: bool
    remark: str
    lengths: np.ndarray
    uneven: bool
    gaps: list[str]
    tick: Tick
    test_row_count: int
    method_counts: collections.Counter[str]
    backend: str
    precision = "float64"
    diameter = np.inf
    has_critic = True

    def describe_fit(self) -> dict[str, Any]:
        """Return the entries of `Certificate.setup` that describe the fit and its twins so far."""
        return {
            "algorithm": describe_algorithm(self.algorithm),
            "rows": int(self.lengths[self.units.members].sum()),
            "units": len(self.units.members),
            "uneven": self.uneven,
            "test_rows": self.test_row_count,
            "twins": dict(+self.method_counts),
            "backend": self.backend,
            "precision": self.precision,
        }

    def measure(
        self, removed: np.ndarray, added: np.ndarray | None = None, slots: np.ndarray | None = None
    ) -> Measured:
        """Fit one twin for each unit in `removed`, and return their gaps by name.

        `removed[k]` is replaced by the unit `added[k]`, or else by `slots[k]` absent rows: by
        default as many as were removed. For plain removals the result also has the `value_change`
        and the `loss_growth` of `TwinDifferences`, where they are defined.
        """
        functions: dict[str, Any] = {name: METRICS[name].function for name in self.gaps}
        plain = added is None and slots is None
        if plain and "value_gap" in self.gaps:
            functions["value_change"] = lambda x: x.value_change
        if plain and self.has_critic:
            functions["loss_growth"] = lambda x: x.loss_growth
        results = {name: np.full(len(removed), np.nan) for name in functions}
        with np.errstate(over="ignore", invalid="ignore"):
            for indices, differences in self._compare(
                removed, added, slots, "loss_growth" in results
            ):
                for name, function in functions.items():
                    results[name][indices] = function(differences)
            # Equal weights give a gap of exactly 0, except in the value: its starts may differ.
            for name in set(self.gaps) - {"value_gap"}:
                results[name] *= results["parameter_gap"] != 0
        return {name: np.where(np.isfinite(x), x, np.nan) for name, x in results.items()}

    @abc.abstractmethod
    def _compare(
        self, removed: np.ndarray, added: Any, slots: Any, with_loss_growth: bool
    ) -> Iterator[tuple[Any, TwinDifferences]]:
        """Yield indices into `removed`, and those twins' differences. It may skip a failed twin."""

    @abc.abstractmethod
    def get_neutral_slots(self, removed: np.ndarray) -> np.ndarray:
        """Return for each removed unit a slot length with which the twin does not depend on it.

        For a rule that is the commonest length of the other units. The entry is `PLAIN` where the
        plain removal is already such a twin, as it always is for a solver.
        """
