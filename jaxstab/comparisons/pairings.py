"""For each study, how its runs become measured quantities, and which bounds belong beside them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxstab import bounds
from jaxstab.algorithms.brm import BRM
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.bounds import Bound, Constants, printed_brm, printed_sarsa
from jaxstab.bounds.constants import parts
from jaxstab.bounds.result import create_bound
from jaxstab.numerics.overrides import behaves_as
from jaxstab.problems.modeled import known_model
from jaxstab.studies.stability import Stability
from jaxstab.studies.twins import record_steps


class Pairing(NamedTuple):
    """A measured quantity at one grid point, with its derived and printed bounds.

    `at` names the step or the iteration, and is empty if the study has neither.
    """

    quantity: str
    at: dict[str, int]
    measured: float
    standard_error: float
    failed: int
    derived: Bound
    printed: Bound | None
    certificate: float = np.nan


def of_stability(
    study: Stability, algorithm: Algorithm, c: Constants, runs: xr.Dataset, delta: float
) -> Iterator[Pairing]:
    """Pair the SARSA bounds at each step with means over seeds, since they bound expectations."""
    size, every_step = study.num_samples, c.step_sizes
    for step in record_steps(algorithm, study.record_every).tolist():
        index = runs.get_index("step").get_loc(step)
        now = Constants(c, step_sizes=every_step[:step])
        values = {name: x.values[:, index] for name, x in runs.items() if x.dims[-1] == "step"}
        stability = (
            bounds.uniform_stability(now, num_samples=size),
            printed_sarsa.theorem_1(now, num_samples=size, rho_max=1),
        )
        # After a failed run the training risk is unknown, and only the trivial bound is left.
        training = np.nan_to_num(values["training_risk"].mean(), nan=np.finfo(float).max)
        for name, (derived, printed) in {
            "worst_bellman_gap": stability,
            "bellman_gap": stability,
            "parameter_gap": (bounds.parameter_gap(now, num_samples=size), None),
            "generalization_gap": (
                bounds.generalization_gap(now, num_samples=size),
                printed_sarsa.theorem_1(now, num_samples=size),
            ),
            "target_risk": (
                bounds.target_risk(now, num_samples=size, training_risk=training),
                None,
            ),
        }.items():
            mean, error = _mean(values[name])
            failed = int(np.isnan(values[name]).sum())
            certificate = np.mean(values.get(f"certificate_{name}", np.nan), dtype=float)
            yield Pairing(
                name, {"step": step}, abs(mean), error, failed, derived, printed, float(certificate)
            )


def of_residual(
    study: Any, algorithm: Algorithm, c: Constants, runs: xr.Dataset, delta: float
) -> Iterator[Pairing]:
    """Pair the BRM bounds with the 1 - delta quantile over seeds. Failed fits count as infinite."""
    if "residual" not in runs:
        raise ValueError("The true residual is measured only on a problem with a known model.")
    plain = behaves_as(algorithm, BRM) and algorithm.ridge == 0
    reason = None if plain else "The proof is for BRM without a ridge."
    forms: dict[str, tuple[Callable[..., Bound], ...]] = {
        "residual_gap": (bounds.residual_gap, printed_brm.theorem_6),
        "excess_residual": (bounds.excess_residual, printed_brm.theorem_7),
        "value_error": (bounds.value_error, printed_brm.theorem_7_value_error),
    }
    for name, functions in forms.items():
        failed = np.isnan(runs[name].values)
        level = np.quantile(np.where(failed, np.inf, runs[name]), 1 - delta, method="inverted_cdf")
        derived, printed = (
            _inapplicable_if(reason, f(c, num_samples=study.num_samples, delta=delta))
            for f in functions
        )
        yield Pairing(name, {}, float(level), np.nan, int(failed.sum()), derived, printed)


def of_policy_iteration(
    study: Any, algorithm: Algorithm, c: Constants, runs: xr.Dataset, delta: float
) -> Iterator[Pairing]:
    """Pair the bounds on suboptimality with its mean over runs, at each iteration.

    A run counts only if its earlier fits all had an answer. The bound holds for each run and is
    concave in the residual, so by Jensen's inequality it holds for the means too.
    """
    if "residual" not in runs:
        raise ValueError("Suboptimality is measured only on a problem with a known model.")
    problem, _, _ = parts(c)
    known = known_model(problem)
    exact = c.action_values or (known and known.finite and study.lookahead_samples is None)
    reason = None if exact else "The proof needs an exact greedy step, and this one is sampled."
    for count in range(1, study.num_iterations + 1):
        worst = runs["residual"].values[:, : count - 1].max(1, initial=0)
        kept = np.isfinite(worst)
        derived, printed = (
            _inapplicable_if(
                reason if kept.any() else "No run has an answer for every earlier fit.",
                f(c, num_iterations=count, max_residual=worst[kept].mean() if kept.any() else 0),
            )
            for f in (bounds.suboptimality, printed_brm.theorem_8)
        )
        mean, error = _mean(runs["suboptimality"].values[kept, count - 1])
        at, failed = {"iteration": count}, int((~kept).sum())
        yield Pairing("suboptimality", at, mean, error, failed, derived, printed)


def _mean(values: np.ndarray) -> tuple[float, float]:
    """The mean and its standard error."""
    with np.errstate(invalid="ignore"):
        mean = values.mean(dtype=float) if len(values) else np.nan
        spread = values.std(ddof=1, dtype=float) if len(values) > 1 else np.nan
        return float(mean), float(spread / np.sqrt(len(values)))


def _inapplicable_if(reason: str | None, bound: Bound) -> Bound:
    if reason is None:
        return bound
    return create_bound(bound.name, bound.formula, bound.trivial, unmet=[reason])
