"""The twins of a fit to arrays, each by the quickest method that is exact for it."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxstab.algorithms.sarsa import FittedSARSA
from jaxstab.certificates import spans, woodbury
from jaxstab.certificates.certification_inputs import (
    FLOAT64,
    CertificationInputs,
    Changes,
    select,
)
from jaxstab.certificates.direct import Refits, Reruns
from jaxstab.certificates.measurement import PLAIN, Tick, TwinDifferences, Twins, compare_scores
from jaxstab.certificates.statements import describe_outcome
from jaxstab.certificates.units import get_other_modes
from jaxstab.data.action_spaces import ActionSpace, get_action_space
from jaxstab.data.experience import Experience
from jaxstab.data.transitions import importance
from jaxstab.models import Model
from jaxstab.models.policies import policy_at_rows
from jaxstab.numerics import trees
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.solution import Status

# Twins are scored in chunks of about this many array elements, to limit memory.
_CHUNK_ELEMENTS = 4_000_000


class RowTwins(Twins):
    """The `Twins` of a fit to arrays. Use it with float64 enabled.

    Attributes:
        test: The rows for the prediction, Bellman and policy gaps.
        solution: The certified fit.
        flat_weights: That fit's weights w, as one vector.
        backend: The back end that made that fit, and that runs the twins with no shortcut.
    """

    def __init__(self, inputs: CertificationInputs, tick: Tick, test: Any = None) -> None:
        self.inputs, self.tick, self.test = inputs, tick, test
        self._direct = Refits(inputs) if inputs.order is None else Reruns(inputs)
        plain = self._direct.outcome()
        self.solution, self.backend = plain.solution, plain.backend
        self.status = Status(int(plain.solution.status))
        self.remark = describe_outcome(plain.solution)
        self.weights = trees.with_python_values(self.solution.weights)
        self.flat_weights = np.asarray(plain.path[-1], float)
        self.is_finite = bool(np.isfinite(self.flat_weights).all())
        self.algorithm, self.has_critic = inputs.algorithm, inputs.model.has_critic
        self.units, self.lengths = inputs.units, inputs.units.lengths
        self.uneven = bool(inputs.order is not None and np.ptp(self.lengths))
        self.precision, self.diameter = inputs.precision.dtype.name, _get_diameter(inputs)
        self.method_counts = collections.Counter()
        self.gaps, self.test_row_count = ["parameter_gap"], 0
        if test is not None:
            self.test_row_count = len(test.reward)
            self.gaps += ["prediction_gap", "bellman_gap"] * self.has_critic
            self.gaps += ["policy_gap"] * inputs.model.learns_policy

    def changes(
        self, removed: np.ndarray, added: np.ndarray | None = None, slots: np.ndarray | None = None
    ) -> Changes:
        """Yield w' - w for batches of twins, in any order. The arguments are `Twins.measure`'s."""
        pending = np.ones(len(removed), bool)
        for indices, change in self._apply_shortcuts(removed, added) if slots is None else ():
            pending[indices] = False
            yield indices, change
        if len(rest := np.flatnonzero(pending)):
            for indices, change in self._direct.changes(*select((removed, added, slots), rest)):
                yield self._count_twins("direct twins", rest[indices]), change

    def _count_twins(self, method: str, indices: np.ndarray) -> np.ndarray:
        """Record that `method` gave the twins at `indices`, and return those."""
        self.method_counts[method] += len(indices)
        self.tick(len(indices))
        return indices

    def _apply_shortcuts(self, removed: np.ndarray, added: np.ndarray | None) -> Changes:
        """Yield w' - w for the twins that need no refit.

        They are those that Woodbury's identity or `spans` gives, and those whose unit is never
        drawn, which equal the certified fit.
        """
        inputs, rule = self.inputs, spans.get_equivalent_sarsa(self.inputs.algorithm)
        if inputs.backend != "auto":
            return
        if inputs.is_sum_over_units:
            for indices, change in woodbury.solve_twins(inputs, self.flat_weights, removed, added):
                yield self._count_twins("closed form", indices), change
        if inputs.order is None:
            return
        drawn = np.isin(removed, inputs.unit[inputs.order])
        if added is not None:
            # A unit of another length changes the order of draws itself.
            drawn |= inputs.units.lengths[removed] != inputs.units.lengths[added]
        undrawn = self._count_twins("never drawn", np.flatnonzero(~drawn))
        yield undrawn, np.broadcast_to(0.0, (len(undrawn), len(self.flat_weights)))
        has_ratios = importance(inputs.rows) is not None
        if rule is None or has_ratios or added is not None or self.solution.projected:
            return
        count = int(drawn.sum())
        if inputs.precision == FLOAT64 and spans.is_cost_effective(count, len(self.flat_weights)):
            solution = spans.solve_twins(inputs, rule, tick=lambda share: self.tick(share * count))
            proved = np.flatnonzero(drawn & (solution.max_distance[removed] <= solution.margin))
            self.method_counts["fast method"] += len(proved)
            self.tick(len(proved) - count)  # The others are counted again when they are rerun.
            yield proved, solution.final[removed[proved]]

    def get_neutral_slots(self, removed: np.ndarray) -> np.ndarray:
        fitted = self.lengths[: self.inputs.num_units]
        slots = fitted if self.inputs.order is None else get_other_modes(fitted)
        return np.where(slots == fitted, PLAIN, slots)[removed]

    def _compare(
        self, removed: np.ndarray, added: Any, slots: Any, with_loss_growth: bool
    ) -> Iterator[tuple[np.ndarray, TwinDifferences]]:
        inputs, weights, test = self.inputs, self.flat_weights, self.test
        model, start, has_policy = inputs.model, inputs.start, "policy_gap" in self.gaps
        scores = score_rows(inputs, weights[None], test) if "bellman_gap" in self.gaps else None
        policy = _evaluate_policy(model, start, weights, test) if has_policy else None

        def compare(changes: np.ndarray, units: np.ndarray) -> TwinDifferences:
            comparison = distances = growth = None
            if scores is not None:
                comparison = compare_scores(scores, score_rows(inputs, weights + changes, test))
            if policy is not None:
                policies = (_evaluate_policy(model, start, weights + x, test) for x in changes)
                space = get_action_space(test)
                distances = np.array([_measure_distance(space, policy, x) for x in policies])
            if with_loss_growth:
                rows, lengths = select(inputs.rows, self.units.get_rows(units)), self.lengths[units]
                growth = model.loss_growth_on_host(start, weights, changes, rows, lengths)
            norms = np.linalg.norm(changes, axis=1)
            return TwinDifferences(norms, comparison, distances, loss_growth=growth)

        step = max(1, _CHUNK_ELEMENTS // (len(weights) * self.lengths.max() + self.test_row_count))
        for indices, changes in self.changes(removed, added, slots):
            for chunk in (slice(begin, begin + step) for begin in range(0, len(indices), step)):
                yield indices[chunk], compare(changes[chunk], removed[indices[chunk]])


def _get_diameter(inputs: CertificationInputs) -> float:
    """The greatest distance between two fits' weights; infinite without a projection."""
    rule = inputs.algorithm
    if not behaves_as(rule, FittedSARSA) or rule.projection == "none":
        return np.inf
    return 2 * rule.radius * (len(inputs.start) ** 0.5 if rule.projection == "box" else 1)


def score_rows(
    inputs: CertificationInputs, weights: np.ndarray, rows: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' values and their TD errors under each weight vector, both as [twins, rows].

    For state values, an error is multiplied by the square root of its row's ratio, so that the
    squared error is importance-weighted.
    """
    values, errors = inputs.model.evaluate_on_host(inputs.start, weights, rows)
    return values, errors if (ratio := importance(rows)) is None else errors * np.sqrt(ratio)


@jax.jit
def _evaluate_policy(model: Model, template: Any, vector: Any, rows: Experience) -> Array:
    return policy_at_rows(model, trees.shaped_like(template, vector), rows)


@jax.jit
def _measure_distance(space: ActionSpace, first: Array, second: Array) -> Array:
    return space.distance(first, second)
