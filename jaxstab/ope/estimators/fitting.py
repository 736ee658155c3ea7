"""Fit one policy to a log, with the estimator that suits the algorithm and the features."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import numpy as np

from jaxstab.algorithms.brm import BRM
from jaxstab.algorithms.lstd import LSTD
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.features import Features
from jaxstab.engine.rule import needs_trajectory
from jaxstab.log_io.columns import option
from jaxstab.log_io.log import Log
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.solution import Status
from jaxstab.ope import split
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.estimators import basis
from jaxstab.ope.estimators import design as designs
from jaxstab.ope.estimators.brm import LinearBRM, TabularBRM
from jaxstab.ope.estimators.convergence import td_stability
from jaxstab.ope.estimators.estimator import Design, Estimator, Influence, Reference
from jaxstab.ope.estimators.horizon import FiniteHorizon
from jaxstab.ope.estimators.lstd import LinearLSTD, TabularLSTD
from jaxstab.ope.estimators.runs import RuleEstimator, check_algorithm
from jaxstab.ope.estimators.tabular import TabularDesign
from jaxstab.ope.policies.policy import Policy


@dataclasses.dataclass(frozen=True)
class PolicyFit:
    """A policy's fit to a log.

    Attributes:
        reference: LSTD on the same rows and features.
        rival_values: The reference's value with other features, by their name.
        diagnostics: What is known before any resampling.
    """

    estimand: Estimand
    policy: Policy
    algorithm: Algorithm
    estimator: Estimator
    reference: Reference
    rival_values: dict[str, float]
    diagnostics: dict[str, Any]

    @property
    def value(self) -> float:
        """The value on the whole log."""
        return self.estimator.value

    @functools.cached_property
    def less_ridge(self) -> float | None:
        """A closed form's value with a hundredth of its ridge; None without a ridge."""
        algorithm, design = self.algorithm, self.reference.design
        if not has_closed_form(algorithm) or not algorithm.ridge:
            return None
        algorithm = dataclasses.replace(algorithm, ridge=algorithm.ridge / 100)
        return closed_form(design, algorithm, self.estimand).value

    @functools.cached_property
    def influence(self) -> Influence:
        """The influence of each transition that was fitted."""
        return self.estimator.influence()

    @functools.cached_property
    def changes(self) -> np.ndarray:
        """The influence of each of the log's transitions; 0 for those that were left out."""
        if self.estimator.whole.status is not Status.OK:
            return self.estimand.log.reward * np.nan
        change = np.zeros(len(self.estimand.unit))
        change[self.estimator.design.kept] = self.influence.change
        return change

    def resampled_values(self, weights: Iterable[np.ndarray]) -> Iterator[float]:
        """The value under each weighting of the episodes."""
        starts, unit = self.estimand.starts, self.estimand.unit
        rows, first = unit[self.estimator.design.kept], unit[starts.row] if starts.sampled else None
        share = np.bincount(rows, minlength=self.estimand.num_units) / len(rows)
        scaled, ahead = itertools.tee(weight / np.sum(weight * share) for weight in weights)
        if self.estimator.refits:
            fitted = self.estimator.resample_starts(rows, ahead)
        else:
            fitted = (self._linearized[0] - (weight - 1) @ self._linearized[1] for weight in ahead)
        for weight, values in zip(scaled, fitted, strict=True):
            yield float(
                np.average(values, weights=weight[first] if starts.sampled else starts.weight)
            )

    @functools.cached_property
    def _linearized(self) -> tuple[np.ndarray, np.ndarray]:
        """The value of each start, and the centered sum of each episode's influences.

        BRM's sums overstate the variance, so they are shrunk, though to no less than a third of it.
        docs/proofs.md derives both.
        """
        design, size = self.estimator.design, self.estimand.num_units
        unit = self.estimand.unit[design.kept]
        effect = np.bincount(unit, np.nan_to_num(self.influence.change), size)
        effect -= effect.sum() * np.bincount(unit, minlength=size) / len(unit)
        if self.influence.excess and effect.any():
            effect *= np.sqrt(max(1 - self.influence.excess / float(effect @ effect), 1 / 3))
        return design.start_values(self.estimator.whole.theta, self.estimator.ones), effect


def has_closed_form(algorithm: object) -> TypeGuard[LSTD | BRM]:
    """Whether this is plain LSTD or BRM, which are solved here in NumPy and SciPy."""
    return behaves_as(algorithm, LSTD) or behaves_as(algorithm, BRM)


def takes_horizon(algorithm: Algorithm) -> bool:
    """Whether the algorithm can value a fixed number of steps."""
    return behaves_as(algorithm, LSTD)


def resolve_algorithm(algorithm: Algorithm | None, horizon: int | None) -> Algorithm:
    """Return the user's algorithm, by default `LSTD()`, or raise if it cannot fit a log."""
    if algorithm is None:
        return LSTD()
    if needs_trajectory(algorithm):
        raise ValueError(
            f"A log is evaluated row by row, so {type(algorithm).__name__} cannot keep a trace. To "
            "study it on the log's episodes, use FixedData.from_log with sampling='trajectory'."
        )
    if not has_closed_form(algorithm):
        check_algorithm(algorithm)
    if horizon is not None and not takes_horizon(algorithm):
        raise ValueError(
            f"A horizon needs LSTD, since {type(algorithm).__name__} fits one value for all steps."
        )
    return algorithm


def fit(
    estimand: Estimand,
    kept: np.ndarray,
    policy: Policy,
    algorithm: Algorithm,
    features: Features | None,
    seed: int,
    rivals: bool = True,
    sample: Log | None = None,
) -> PolicyFit:
    """Fit the `kept` transitions. The other arguments are `evaluate`'s.

    Without `rivals`, features that the user gave are not compared with the default ones. The
    default degree is limited by the size of `sample`, or else of the whole log.
    """
    log, tabular = estimand.log, estimand.log.states.ndim == 1
    # In a tabular log that flags no ends, the states that are never left may be terminal.
    may_end = (estimand.row_discount < 1).any() or (tabular and not log.truncated.any())
    if estimand.discount == 1 and estimand.horizon is None and not may_end:
        raise ValueError(
            "A discount of 1 needs episodes that end, but no transition of this log terminates: "
            f"use a discount below 1 or a horizon, or name the flag with {option('terminated')}."
        )
    ridge = algorithm.ridge if behaves_as(algorithm, LSTD) else 0.0

    def fit_basis(candidate: Features) -> Reference:
        return _create_reference(designs.linear(estimand, kept, policy, candidate), ridge, estimand)

    rival_values: dict[str, float] = {}
    if tabular:
        reference = _create_reference(designs.tabular(estimand, kept, policy), ridge, estimand)
        if isinstance(reference, TabularLSTD) and len(reference.endless):
            raise ValueError(
                "A discount of 1 needs episodes that end, but in this log the policy never ends "
                f"once it reaches the state {log.states[reference.endless[0]]!r}, and its rewards "
                "go on: use a discount below 1, or a horizon."
            )
    elif features is not None and not rivals:
        reference = fit_basis(features)
    else:
        reference, rival_values = basis.choose(sample or log, features, fit_basis)
    estimator: Estimator = reference
    found: dict[str, Any] = {}
    if behaves_as(algorithm, BRM):
        estimator = brm = _create_brm(reference.design, algorithm.ridge)
        found = {"single_sample_share": brm.alone}
    elif not behaves_as(algorithm, LSTD):
        assert isinstance(reference, TabularLSTD | LinearLSTD)
        estimator = runs = RuleEstimator(algorithm, reference, seed)
        found = td_stability(algorithm, reference) | {"backend": runs.backend}
    found = {"condition_number": estimator.condition_number} | found
    return PolicyFit(estimand, policy, algorithm, estimator, reference, rival_values, found)


def fit_default_basis(fitted: PolicyFit, chosen: np.ndarray) -> Estimator:
    """A closed form, with the polynomial that `fit` would choose for only the `chosen` rows."""
    estimand, policy = fitted.estimand, fitted.policy
    unknown = designs.lacks_next_step(estimand, policy)
    kept, starts = designs.restricted(estimand, unknown, np.flatnonzero(chosen))
    part, sample = designs.with_starts(estimand, starts), split.part(estimand.log, chosen)
    return fit(part, kept, policy, fitted.algorithm, None, 0, sample=sample).estimator


def closed_form(design: Design, algorithm: Any, estimand: Estimand) -> Estimator:
    """The estimator for LSTD or BRM alone, without the extra fits that `fit` makes to check it."""
    if behaves_as(algorithm, BRM):
        return _create_brm(design, algorithm.ridge)
    return _create_reference(design, algorithm.ridge, estimand)


def _create_brm(design: Design, ridge: float) -> TabularBRM | LinearBRM:
    if isinstance(design, TabularDesign):
        return TabularBRM(design, ridge)
    return LinearBRM(design, ridge)


def _create_reference(design: Design, ridge: float, estimand: Estimand) -> Reference:
    if (horizon := estimand.horizon) is not None:
        return FiniteHorizon(design, ridge, horizon, horizon == estimand.step.max() + 1)
    if isinstance(design, TabularDesign):
        return TabularLSTD(design, ridge)
    return LinearLSTD(design, ridge)
