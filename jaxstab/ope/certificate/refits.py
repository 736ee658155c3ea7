"""The fit that `evaluate` would make to a log in which some episodes are removed or replaced.

The changed log determines the start states, the frequencies of actions, the number of rows for the
ridge, and the range of states for a basis. How the file was read, the choice of basis and the set
of actions stay fixed.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxstab.algorithms.lstd import LSTD
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.certificates.statements import describe_outcome
from jaxstab.data.features import Features
from jaxstab.engine.backends.choice import SOLVE
from jaxstab.engine.run import Outcome
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.solution import Status, is_complete
from jaxstab.ope.certificate.updated import UpdatedLSTD, complete_frame, is_rotation
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.estimators import design as designs
from jaxstab.ope.estimators import fitting
from jaxstab.ope.estimators.blocks import BlockDesign, Frame
from jaxstab.ope.estimators.estimator import Design, Estimator, Fit, failed
from jaxstab.ope.estimators.lstd import TabularLSTD
from jaxstab.ope.estimators.runs import Inputs, Runner
from jaxstab.ope.estimators.tabular import TabularDesign
from jaxstab.ope.policies.policy import Policy
from jaxstab.ope.verdict import cautions

_BATCH_SIZE = 16


class Selection(NamedTuple):
    """A log that is made of some of the episodes.

    Attributes:
        kept: The transitions that `evaluate` would fit, in that log's order.
        starts: A mask of the question's starts that it holds.
        slot: For a rule, the transitions that stand in the removed episode's place as absent rows.
    """

    kept: np.ndarray
    starts: np.ndarray
    slot: np.ndarray = np.empty(0, int)


class Refit(NamedTuple):
    """A fit to a selection.

    Attributes:
        design: Every transition that any selection may fit, in this fit's features.
        weight: 1 for the transitions of `design` that were fitted, and otherwise 0.
    """

    fit: Fit
    design: Design
    weight: np.ndarray
    starts: np.ndarray

    @property
    def value(self) -> float:
        """The mean value of the selection's starts."""
        return float(self.design.start_values(self.fit.theta, self.weight)[self.starts].mean())


class Refitter:
    """Fits a solver to a base selection, and to selections that differ a little from it.

    Attributes:
        features: The basis of numeric states; None for a table.
        unknown: A mask of the log's transitions that lack a next step, and so are never fitted.
        known, row_index: The indices of the other transitions, and each one's index in `known`.
        design: The `known` transitions, in the base fit's features.
        base: The fit to the base selection.
        remark: What the report says of how that fit ended; empty if all went well.
        backend: The back end that made that fit.
    """

    def __init__(
        self,
        estimand: Estimand,
        policy: Policy,
        algorithm: Algorithm,
        features: Features | None,
        rows: np.ndarray,
        seed: int,
        solved: Estimator | None = None,
    ) -> None:
        """`rows` are all the transitions of the base selection's episodes.

        `solved` is a closed form's estimator on that selection, if there already is one. Its design
        is reused, and its fit too if `algorithm` is a closed form, which it must then have solved.
        """
        self.estimand, self.policy, self.algorithm = estimand, policy, algorithm
        self.features, self.unknown = features, designs.lacks_next_step(estimand, policy)
        self.known, self.row_index = np.flatnonzero(~self.unknown), np.cumsum(~self.unknown) - 1
        self.closed = fitting.has_closed_form(algorithm)
        self.runner = Runner(algorithm, seed, extra_rows=int(np.bincount(estimand.unit).max()))
        self.remark, self.backend, base = "", SOLVE, self.select(rows)
        if (reason := self._find_error(base)) is not None:
            raise ValueError(reason)
        design = self._build_design(base) if solved is None else solved.design
        self.design = self._widen_design(design)
        self.base = self._make_refit(base, self._fit_base(base, design, solved))

    def select(self, rows: np.ndarray) -> Selection:
        """The selection for a log that has only these transitions."""
        return Selection(*designs.restricted(self.estimand, self.unknown, rows))

    def fits(self, selections: Iterable[Selection]) -> Iterator[Refit]:
        """Yield each selection's fit. One that `evaluate` would refuse has no answer."""
        return map(self._fit_selection, selections)

    def in_frame(self, frame: Frame, rows: np.ndarray | None = None) -> BlockDesign:
        """The numeric design in this frame, for `rows` or by default all the `known` ones."""
        assert self.features is not None
        rows = self.known if rows is None else rows
        return designs.linear(self.estimand, rows, self.policy, self.features, frame)

    def _fit_base(self, selection: Selection, design: Design, solved: Estimator | None) -> Fit:
        if self.closed:
            fit = (solved or fitting.closed_form(design, self.algorithm, self.estimand)).whole
            if fit.status is not Status.OK:
                self.remark = cautions.failure(fit.status, design, self.estimand.log)
        else:
            self.runner.check_size(design)
            fit = self._record_outcome(self.runner.outcome(self._build_solver_inputs(design)))
        return self._widen_fit(fit, design, self.design)

    def _record_outcome(self, outcome: Outcome) -> Fit:
        """Store the base run's remark and back end, and return its fit."""
        solution, self.backend = outcome.solution, outcome.backend
        self.remark = describe_outcome(solution)
        status = Status.OK if is_complete(solution.status) else Status(int(solution.status))
        return Fit(np.asarray(solution.weights), status)

    def _fit_selection(self, selection: Selection) -> Refit:
        if self._find_error(selection):
            return self._make_refit(selection)
        weight = self._get_weights(selection)
        if (theta := self._apply_shortcut(weight, selection.starts)) is not None:
            return Refit(Fit(theta), self.design, weight, selection.starts)
        try:
            design = self._build_design(selection)
            if self.closed:
                fit = fitting.closed_form(design, self.algorithm, self.estimand).whole
            else:
                fit = next(self.runner.fits([self._build_solver_inputs(design)], 1))
        except ValueError:
            return self._make_refit(selection)
        wide = self.design if isinstance(design, TabularDesign) else self._widen_design(design)
        return self._make_refit(selection, self._widen_fit(fit, design, wide), wide)

    def _find_error(self, selection: Selection) -> str | None:
        """Why no algorithm could value the policy on this selection; None if one could."""
        log, table = self.estimand.log, self.policy.table
        if not len(selection.kept):
            return "No transition is left to fit."
        if self.features is not None and table is not None:
            counts = np.bincount(log.action[selection.kept], minlength=len(log.actions))
            for action in np.flatnonzero(counts == 0):
                if action in log.action[self.known] and table[:, [action]].sum() > 0:
                    return f"The policy takes the action {log.actions[action]!r}, and no row does."
        return None

    def _build_solver_inputs(self, design: Design) -> Inputs:
        """The inputs with which a solver reads each row of this design once."""
        design = design.as_given() if isinstance(design, BlockDesign) else design
        rows = np.arange(len(design.reward))
        return self.runner.inputs(design, np.ones(len(rows)), rows, rows)

    def _apply_shortcut(self, weight: np.ndarray, starts: np.ndarray) -> np.ndarray | None:
        """LSTD's weights without building a new design; None if the selection needs one."""
        if isinstance(lstd := self._base_lstd, TabularLSTD):
            fit = lstd.fit(weight)
            return fit.theta if fit.status is Status.OK else None
        if lstd is not None:
            with contextlib.suppress(np.linalg.LinAlgError):
                return lstd.solve_weights(weight, starts)
        return None

    @functools.cached_property
    def _base_lstd(self) -> TabularLSTD | UpdatedLSTD | None:
        algorithm, design, base = self.algorithm, self.design, self.base
        if not behaves_as(algorithm, LSTD):
            return None
        if isinstance(design, TabularDesign):
            return TabularLSTD(design, algorithm.ridge)
        if not is_rotation(design.frame):
            return None
        return UpdatedLSTD(design, algorithm.ridge, base.weight, base.starts)

    def _build_design(self, selection: Selection) -> Design:
        """The design that `evaluate` would build for this selection."""
        estimand = designs.with_starts(self.estimand, selection.starts)
        if self.features is None:
            return designs.tabular(estimand, selection.kept, self.policy)
        return designs.linear(estimand, selection.kept, self.policy, self.features)

    def _widen_design(self, design: Design) -> Design:
        """Extend a selection's design to all the `known` transitions, with the same scaling."""
        if isinstance(design, TabularDesign):
            return TabularDesign(self.estimand, self.known, self.policy)
        if not self.closed:
            return self.in_frame(design.frame._replace(rotation=None))
        return self.in_frame(complete_frame(design.frame))

    def _widen_fit(self, fit: Fit, design: Design, wide: Design) -> Fit:
        """A fit to `design`, with a weight of 0 for each pair or direction that only `wide` has."""
        if isinstance(design, TabularDesign):
            assert isinstance(wide, TabularDesign)
            theta = np.zeros(wide.size)
            theta[wide.pair[self.row_index[design.kept]]] = fit.theta[design.pair]
        else:
            blocks = fit.theta.reshape(design.num_actions, -1)
            more = wide.size // design.num_actions - blocks.shape[1]
            theta = np.pad(blocks, [(0, 0), (0, more)]).ravel()
        return Fit(theta, fit.status)

    def _get_weights(self, selection: Selection) -> np.ndarray:
        weight = np.zeros(len(self.known))
        weight[self.row_index[selection.kept]] = 1
        return weight

    def _make_refit(
        self, selection: Selection, fit: Fit | None = None, design: Design | None = None
    ) -> Refit:
        """A `Refit`, by default in the base fit's features. Without `fit` it has no answer."""
        fit = fit or failed(self.design.size, Status.SINGULAR)
        return Refit(fit, design or self.design, self._get_weights(selection), selection.starts)


class RuleRefitter(Refitter):
    """A `Refitter` for a rule. Its runs all have one shape, so they are batched."""

    def fits(self, selections: Iterable[Selection]) -> Iterator[Refit]:
        """Yield each selection's fit. One that `evaluate` would refuse has no answer."""
        for batch in itertools.batched(selections, _BATCH_SIZE):
            scaled = [None if self._find_error(x) else self._rescale_design(x) for x in batch]
            pairs = list(zip(batch, scaled, strict=True))
            inputs = (self._build_inputs(x, design) for x, design in pairs if design is not None)
            fits = self.runner.fits(inputs, _BATCH_SIZE, fill=True)
            for x, design in pairs:
                yield self._make_refit(x, None if design is None else next(fits), design)

    def _fit_base(self, selection: Selection, design: Design, solved: Estimator | None) -> Fit:
        inputs = self._build_inputs(selection, self.design)
        return self._record_outcome(self.runner.outcome(inputs, _BATCH_SIZE))

    def _rescale_design(self, selection: Selection) -> Design:
        """The design, with its basis scaled to the selection's range of states."""
        if not isinstance(design := self.design, BlockDesign):
            return design
        used = design.states_of(self.row_index[selection.kept], selection.starts)
        frame = design.other_range(used)
        return design if frame is None else self.in_frame(frame)

    def _build_inputs(self, selection: Selection, design: Design) -> Inputs:
        rows = selection.kept
        rows = np.sort(np.r_[rows, selection.slot]) if len(selection.slot) else rows
        order, absent = self.runner.order(len(rows)), np.isin(rows, selection.slot)
        return self.runner.inputs(
            design, self._get_weights(selection), self.row_index[rows], order, absent
        )
