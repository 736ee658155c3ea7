"""From a fit to an `Evaluation`: the interval, the cross-checks and the verdict."""

import functools
from typing import Any

import numpy as np

from jaxstab.algorithms.protocol import describe_algorithm
from jaxstab.engine.divergence import RANGE_FACTOR
from jaxstab.log_io import listing
from jaxstab.log_io.log import Log
from jaxstab.log_io.reading import Reading
from jaxstab.log_io.source import Source
from jaxstab.numerics.solution import Status
from jaxstab.numerics.text import counted
from jaxstab.numerics.version import __version__
from jaxstab.ope.estimators.estimator import largest_changes
from jaxstab.ope.estimators.fitting import PolicyFit
from jaxstab.ope.estimators.runs import RuleEstimator
from jaxstab.ope.estimators.tabular import TabularDesign
from jaxstab.ope.results.evaluation import Estimate, Evaluation
from jaxstab.ope.results.values import tabulate
from jaxstab.ope.verdict import cautions, intervals, trust
from jaxstab.ope.verdict.cautions import Note
from jaxstab.ope.verdict.cross_checks import cross_check

NUM_LISTED = 10


def assess(
    fitted: PolicyFit, reading: Reading, notes: list[str], bootstrap: intervals.Bootstrap
) -> Evaluation:
    """Resample a fit for its interval, run every check, and return the `Evaluation`.

    `notes` are added to its warnings.
    """
    estimand, estimator, log = fitted.estimand, fitted.estimator, fitted.estimand.log
    status, random = estimator.whole.status, np.random.default_rng(bootstrap.seed)
    found, setup, resamples = dict(fitted.diagnostics), _setup(fitted, reading), np.empty(0)
    if status is Status.OK:
        found |= trust.bellman_errors(fitted, random) | trust.compare_observed_returns(fitted)
        setup |= _methods(fitted)
        resamples = bootstrap.resample(fitted.resampled_values, estimand.num_units)
    found |= trust.support(fitted, random)

    estimate = Estimate(np.nan, (np.nan, np.nan), np.nan)
    warnings = [*cautions.about_the_question(fitted)]
    if status is Status.OK:
        allowance = intervals.for_fit(fitted.reference, fitted.policy.table is None)
        interval = intervals.interval(fitted.value, resamples, allowance)
        margin = (interval[1] - interval[0]) / 2
        interval = intervals.clip(interval, fitted.value, estimand.value_range)
        estimate = Estimate(fitted.value, interval, found.get("effective_episodes", np.nan))
        warnings += cautions.about_the_support(fitted, found, margin)
        warnings += cautions.about_the_fit(fitted, found, margin)
        warnings += cautions.about_the_interval(fitted, resamples, margin)
    else:
        warnings.insert(0, cautions.failure(status, estimator.design, log))
    if isinstance(estimator, RuleEstimator):
        width = np.nan_to_num(estimate.interval[1] - estimate.interval[0])
        warnings += cautions.about_the_run(estimator, found, width / 2)
    others, other_warnings = cross_check(fitted, estimate, reading.source, bootstrap)
    warnings += other_warnings

    if abs(estimate.value) > RANGE_FACTOR * max(map(abs, estimand.value_range)) > 0:
        status = Status.OUT_OF_RANGE
        warnings.insert(0, status.message)

    doubts = [text for text in warnings if not isinstance(text, Note)]
    routine = [str(text) for text in warnings if isinstance(text, Note)]
    return Evaluation(
        value=estimate.value,
        interval=estimate.interval,
        status=status,
        warnings=doubts + reading.notes + notes + routine,
        influential=listed_rows(fitted.changes, log, reading.source),
        influence=fitted.changes,
        resamples=resamples,
        diagnostics=_plain(found),
        setup=setup,
        doubts=doubts,
        observed=_plain(trust.observed(estimand)),
        estimates={"fitted": estimate} | others,
        seed=bootstrap.seed,
        version=__version__,
        values=functools.partial(
            tabulate, estimator.design, estimator.whole.theta, log.states, log.actions
        ),
        transitions=listing.Listing(reading.log, reading.source.locate_row),
    )


def listed_rows(change: np.ndarray, log: Log, source: Source) -> list[dict[str, Any]]:
    """Return the entries of `Evaluation.influential`, given each transition's influence."""
    top = largest_changes(change, NUM_LISTED)
    rows = zip(top, log.row[top], source.rows(log.row[top]) if len(top) else [], strict=True)
    return [
        {"transition": int(i), "change": float(change[i]), "where": source.locate_row(at), "row": x}
        for i, at, x in rows
    ]


def _setup(fitted: PolicyFit, reading: Reading) -> dict[str, Any]:
    estimand, design, log = fitted.estimand, fitted.estimator.design, fitted.estimand.log
    if isinstance(design, TabularDesign):
        features = (
            f"a table of {counted(design.size, 'state-action pair')} in "
            f"{counted(design.num_states, 'state')}"
        )
    else:
        features = f"{design.name}, {design.width} features for each of {len(log.actions)} actions"
    return {
        "log": reading.source.name,
        "transitions": len(log.reward),
        "episodes": None if log.episode is None else len(log.starts),
        "columns": reading.roles,
        "unused_columns": reading.unused,
        "policy": fitted.policy.name,
        "pairing": fitted.policy.pairing,
        "discount": estimand.discount,
        "horizon": estimand.horizon,
        "algorithm": describe_algorithm(fitted.algorithm),
        "features": features,
        "averaged_over": estimand.starts.name,
        "first_episode": listing.first_episode(reading.log, reading.source),
    }


def _methods(fitted: PolicyFit) -> dict[str, str]:
    unit, computed = fitted.estimand.unit_name, fitted.influence.computed
    scope = "every transition" if computed.all() else f"the {computed.sum()} leading candidates"
    method = "twin runs" if isinstance(fitted.estimator, RuleEstimator) else "exact leave-one-out"
    return {
        "unit": unit,
        "bootstrap": f"{'' if fitted.estimator.refits else 'linearized '}bootstrap over {unit}s",
        "influence": f"{method} for {scope}",
    }


def _plain(numbers: dict[str, Any]) -> dict[str, Any]:
    return {key: x.item() if isinstance(x, np.generic) else x for key, x in numbers.items()}
