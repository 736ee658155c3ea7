"""The twins of a fit to a log, and their gaps from it."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxstab.certificates.certification_inputs import select
from jaxstab.certificates.measurement import PLAIN, Tick, TwinDifferences, Twins, compare_scores
from jaxstab.certificates.units import Units
from jaxstab.engine.rule import takes_steps
from jaxstab.numerics.solution import Status
from jaxstab.ope.certificate.refits import Refit, Refitter, Selection
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.estimator import q_and_targets
from jaxstab.ope.estimators.tabular import TabularDesign


class LogTwins(Twins):
    """The certificate's `Twins` for the fitted `units` of a log. `test` are held-out episodes."""

    def __init__(self, refitter: Refitter, units: Units, test: np.ndarray, tick: Tick) -> None:
        self.refitter, self.units, self.tick, self.base = refitter, units, tick, refitter.base
        design, (theta, self.status, _) = self.base.design, self.base.fit
        self.is_finite, self.remark = bool(np.isfinite(theta).all()), refitter.remark
        self.weights = theta
        if isinstance(design, TabularDesign):
            self.weights = theta[design.counts(self.base.weight) > 0]
        elif design.frame.rotation is not None:
            self.weights = (theta.reshape(design.num_actions, -1) @ design.frame.rotation.T).ravel()
        self.kept = refitter.known[self.base.weight > 0]
        self.lengths = np.bincount(units.label[self.kept], minlength=len(units.lengths))
        self.test = refitter.row_index[refitter.select(np.sort(units.get_rows(test))).kept]
        self.gaps = ["parameter_gap", "value_gap"]
        self.gaps += ["prediction_gap", "bellman_gap"] * bool(len(self.test))
        self.algorithm, self.backend = refitter.algorithm, refitter.backend
        self.uneven = bool(takes_steps(self.algorithm) and np.ptp(self.lengths[units.members]))
        self.test_row_count, self.method_counts = len(self.test), collections.Counter()

    def get_neutral_slots(self, removed: np.ndarray) -> np.ndarray:
        if not takes_steps(self.algorithm):
            return np.full(len(removed), PLAIN)

        def slot(unit: int) -> int:
            kept = self.refitter.select(self.units.changed(unit)).kept
            lengths = np.bincount(self.units.label[kept])
            mode = int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
            same_rows = np.array_equal(kept, self.kept[self.units.label[self.kept] != unit])
            return PLAIN if same_rows and mode == self.lengths[unit] else mode

        return np.array([*map(slot, removed)])

    def _compare(
        self, removed: np.ndarray, added: Any, slots: Any, with_loss_growth: bool
    ) -> Iterator[tuple[int, TwinDifferences]]:
        changes = (select((removed, added, slots), k) for k in range(len(removed)))
        selections = (self._select_twin_rows(*change) for change in changes)
        scores = self._score_test_rows(self.base) if len(self.test) else None
        value, growth = self.base.value, None
        errors = _score_rows(self.base, np.arange(len(self.base.weight)))[1]
        for k, twin in enumerate(self.refitter.fits(selections)):
            self.method_counts["direct twins"] += 1
            self.tick(1)
            if twin.fit.status is not Status.OK:
                continue
            distance = np.linalg.norm(self._to_base_features(twin) - self.base.fit.theta)
            comparison = scores and compare_scores(scores, self._score_test_rows(twin))
            if with_loss_growth:
                rows = self.refitter.row_index[self._get_kept_rows(removed[k])]
                growth = np.sum(_score_rows(twin, rows)[1] ** 2 - errors[rows] ** 2)
            yield k, TwinDifferences(distance, comparison, None, twin.value - value, growth)

    def _score_test_rows(self, refit: Refit) -> tuple[np.ndarray, np.ndarray]:
        if refit.design is not self.base.design or isinstance(refit.design, TabularDesign):
            return _score_rows(refit, self.test)
        q, target = q_and_targets(self._test_design, refit.fit)
        return q, q - target

    @functools.cached_property
    def _test_design(self) -> BlockDesign:
        """The test rows alone, so that their features are gathered once."""
        assert isinstance(self.base.design, BlockDesign)
        return self.refitter.in_frame(self.base.design.frame, self.refitter.known[self.test])

    def _select_twin_rows(self, removed: int, added: int | None, slot: int | None) -> Selection:
        selection = self.refitter.select(self.units.changed(removed, added))
        if added is not None or not takes_steps(self.algorithm):
            return selection
        if slot is not None:
            rows = self._get_kept_rows(removed)
            first = self.units.get_rows(np.array([removed]))[0]
            return selection._replace(slot=rows if len(rows) == slot else np.full(slot, first))
        # A plain removal keeps the base fit's order of updates, so it must keep its other rows too.
        absent = self.units.label[self.kept] == removed
        return selection._replace(kept=self.kept[~absent], slot=self.kept[absent])

    def _get_kept_rows(self, unit: int) -> np.ndarray:
        rows = self.units.get_rows(np.array([unit]))
        rows = rows[~self.refitter.unknown[rows]]
        return rows[self.base.weight[self.refitter.row_index[rows]] > 0]

    def _to_base_features(self, twin: Refit) -> np.ndarray:
        """The twin's weights in the base fit's features, by least squares at the twin's states."""
        design, base = twin.design, self.base.design
        if design is base:
            return twin.fit.theta
        assert isinstance(design, BlockDesign) and isinstance(base, BlockDesign)
        states = design.states_of(np.flatnonzero(twin.weight), twin.starts)
        values = design.features[states] @ twin.fit.theta.reshape(design.num_actions, -1).T
        return np.linalg.lstsq(base.features[states], values)[0].T.ravel()


def _score_rows(refit: Refit, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q and the TD error at these transitions of the design. An unfitted pair has Q = 0."""
    design, theta = refit.design, refit.fit.theta
    if isinstance(design, TabularDesign):
        q, following = theta[design.pair[rows]], design.predictions(theta, refit.weight)[1][rows]
    else:
        q, following = design.predictions(theta, refit.weight, rows)
    return q, q - design.reward[rows] - design.discount[rows] * following
