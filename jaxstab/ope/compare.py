"""`compare_policies`: several policies on one log, each against the first."""

import dataclasses
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.features import Features
from jaxstab.log_io.options import reads_log
from jaxstab.log_io.reading import Reading
from jaxstab.log_io.source import Source
from jaxstab.numerics import memory
from jaxstab.numerics.progress import progress_bar
from jaxstab.numerics.solution import Status
from jaxstab.ope.estimand import StartLike
from jaxstab.ope.estimators import fitting
from jaxstab.ope.estimators.estimator import largest_changes
from jaxstab.ope.estimators.fitting import PolicyFit
from jaxstab.ope.estimators.lstd import TabularLSTD
from jaxstab.ope.inputs import (
    LogInputs,
    LogLike,
    limit_to_task_length,
    naming,
    read_inputs,
    resolve_direction,
)
from jaxstab.ope.policies.policy import PolicyLike
from jaxstab.ope.results.evaluation import Evaluation
from jaxstab.ope.verdict import cautions, intervals
from jaxstab.ope.verdict.assess import NUM_LISTED, assess, listed_rows
from jaxstab.ope.verdict.intervals import Bootstrap

_MAX_THREADS = 4


class Valued(NamedTuple):
    """A policy's fit, and its evaluation."""

    fitted: PolicyFit
    evaluation: Evaluation


class Difference(NamedTuple):
    """A policy's value less the baseline's.

    Attributes:
        doubts: The doubts about the difference itself. Each value may have others.
        influential: The transitions that move the difference most, as in `Evaluation`.
    """

    value: float
    interval: tuple[float, float]
    doubts: list[str]
    influential: list[dict[str, Any]]


@reads_log
def compare_policies(
    log: LogLike,
    policies: Mapping[str, PolicyLike],
    *,
    discount: float,
    horizon: int | None = None,
    start: StartLike | None = None,
    algorithm: Algorithm | None = None,
    features: Features | None = None,
    num_resamples: int = 200,
    seed: int = 0,
    progress: bool | None = None,
    minimize: bool | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Evaluate policies on one log, and say whether each is better than the first.

    The policies share their resamples, so a difference is known far more closely than either value.

    Args:
        policies: A dict from names to policies, in any form that `evaluate` takes.
        progress: Whether to show a bar; by default only in a terminal or a notebook.
        minimize: Whether lower values are better, as for a cost. By default higher ones are, and
            a reward that is named as a cost or a loss is refused.

    The other arguments are those of `evaluate`.

    Returns:
        A row for each name. `value` is what `evaluate` gives, from `value_low` to `value_high`.
        `difference` is that less the first policy's, with a 95% interval from `low` to `high`. It
        is `reliable` if neither it nor either value has any `doubts`. The `verdict` is "better" or
        "worse" if it is reliable and its interval excludes 0, and otherwise "cannot tell".
        `attrs["policies"][name]` has the `doubts` as a list, the `influential` rows of the
        difference, and the policy's `evaluation` as a dict.

    >>> log = {"a": ["x", "y"] * 50, "r": [1.0, 3.0] * 50}
    >>> table = compare_policies(log, {"old": "logged", "new": lambda state: "y"}, discount=0)
    >>> table["difference"].round(6).tolist(), table["verdict"].tolist()
    ([0.0, 1.0], ['baseline', 'better'])
    """
    if not isinstance(policies, Mapping) or len(policies) < 2:
        raise ValueError(
            "policies must be a dict of at least two policies by name, such as "
            "{'old': 'logged', 'new': 'policy.csv'}. The first is the baseline."
        )
    algorithm = fitting.resolve_algorithm(algorithm, horizon)
    bootstrap = Bootstrap.checked(num_resamples, seed)
    inputs = read_inputs(
        log,
        list(policies.values()),
        discount,
        names=list(policies),
        horizon=horizon,
        start=start,
        features=features,
        **options,
    )
    inputs = limit_to_task_length(inputs, fitting.takes_horizon(algorithm))
    minimize = resolve_direction(inputs.reading, minimize)
    with progress_bar(len(policies) * bootstrap.num_resamples, "resample", progress) as bar:
        bootstrap = bootstrap._replace(tick=bar.update)
        return compared(inputs, list(policies), algorithm, features, bootstrap, minimize)[0]


def compared(
    inputs: LogInputs,
    names: list[str],
    algorithm: Algorithm,
    features: Features | None,
    bootstrap: Bootstrap,
    minimize: bool,
) -> tuple[pd.DataFrame, list[Evaluation]]:
    """Return the comparison table and each policy's evaluation."""
    fits, notes, seed = [], [], bootstrap.seed
    for name, policy in zip(names, inputs.policies, strict=True):
        with naming(name):
            kept, fit_notes = inputs.kept(policy)
            fits.append(fitting.fit(inputs.estimand, kept, policy, algorithm, features, seed))
        notes.append(fit_notes)
    changes = [x.changes for x in fits] + [x.changes - fits[0].changes for x in fits[1:]]
    listed = inputs.estimand.log.row[
        np.concatenate([largest_changes(x, NUM_LISTED) for x in changes])
    ]
    reading = dataclasses.replace(
        inputs.reading, source=inputs.reading.source.holding(listed.tolist())
    )

    def valued(fitted: PolicyFit, fit_notes: list[str]) -> Valued:
        return Valued(fitted, assess(fitted, reading, fit_notes, bootstrap))

    if isinstance(fits[0].estimator, TabularLSTD):
        # Tabular LSTD needs one core, little memory and no JAX, so policies can run in threads.
        with ThreadPoolExecutor(min(memory.num_cores(), _MAX_THREADS)) as pool:
            found = dict(zip(names, pool.map(valued, fits, notes), strict=True))
    else:
        found = dict(zip(names, map(valued, fits, notes), strict=True))
    return _tabulated(found, reading, minimize), [x.evaluation for x in found.values()]


def _tabulated(found: dict[str, Valued], reading: Reading, minimize: bool) -> pd.DataFrame:
    (first, baseline), rows, details = next(iter(found.items())), [], {}
    for name, policy in found.items():
        evaluation = policy.evaluation
        gain = Difference(0 * abs(evaluation.value), (0.0, 0.0), [], [])
        doubts, outcome = list(evaluation.doubts), "baseline"
        if policy is not baseline:
            gain = _compute_difference(baseline, policy, reading.source)
            doubts += [f"Of {first}: {x}" for x in baseline.evaluation.doubts if x not in doubts]
            doubts += gain.doubts
            outcome = _get_verdict(gain, not doubts, minimize)
        rows.append(
            {
                "value": evaluation.value,
                "difference": gain.value,
                "low": gain.interval[0],
                "high": gain.interval[1],
                "reliable": not doubts,
                "verdict": outcome,
                "value_low": evaluation.interval[0],
                "value_high": evaluation.interval[1],
                "doubts": " ".join(doubts),
            }
        )
        details[name] = {
            "doubts": doubts,
            "influential": gain.influential,
            "evaluation": evaluation.to_dict(),
        }
    table = pd.DataFrame(rows, pd.Index(list(found), name="policy", tupleize_cols=False))
    table.attrs.update(policies=details, minimize=minimize)
    return table


def _compute_difference(baseline: Valued, other: Valued, source: Source) -> Difference:
    """Return `other` less `baseline`. Their resamples are paired, so shared noise cancels."""
    first, second = baseline.evaluation, other.evaluation
    if first.status is not Status.OK or second.status is not Status.OK:
        return Difference(np.nan, (np.nan, np.nan), [], [])
    gain, log = second.value - first.value, other.fitted.estimand.log
    allowance = intervals.for_difference(
        baseline.fitted.reference, other.fitted.reference, len(log.reward)
    )
    paired = intervals.interval(gain, second.resamples - first.resamples, allowance)
    interval = intervals.consistent(paired, first.interval, second.interval)
    influential = listed_rows(second.influence - first.influence, log, source)
    margin = (interval[1] - interval[0]) / 2 + 1e-9 * abs(first.value) + 1e-12
    doubts = [*_flaws(baseline, other, cautions.TOLERATED * margin)]
    if np.isnan(margin):
        doubts.append("Too many resamples failed for the difference to have an interval.")
    if influential and abs((top := influential[0])["change"]) > margin:
        doubts.append(
            f"The difference hangs on single rows: without that at {top['where']} it moves by "
            f"{top['change']:+.3g}, more than half the width of its interval."
        )
    return Difference(gain, interval, doubts, influential)


def _get_verdict(found: Difference, reliable: bool, minimize: bool) -> str:
    """Return "better" or "worse" if a reliable interval excludes 0, and else "cannot tell"."""
    low, high = found.interval
    rounding = 1e-12
    if not reliable or not (low > rounding or high < -rounding):
        return "cannot tell"
    return "better" if (low > rounding) != minimize else "worse"


def _flaws(baseline: Valued, other: Valued, tolerated: float) -> Iterator[str]:
    """Warn if unlogged actions or other features could move the difference by over `tolerated`.

    Such a bias can be small beside each value's interval, yet large beside the difference's.
    """
    first, second = (
        x.evaluation.diagnostics.get("renormalized_effect", 0) for x in (baseline, other)
    )
    if abs(second - first) > tolerated:
        yield (
            "One policy has more weight than the other on actions that the log does not hold, "
            f"which could move the difference by about {abs(second - first):.2g}."
        )
    old, new = (
        {name: x - fit.reference.value for name, x in fit.rival_values.items()}
        for fit in (baseline.fitted, other.fitted)
    )
    for name in (name for name in old if name in new and abs(new[name] - old[name]) > tolerated):
        yield (
            f"The difference moves with the features: by {new[name] - old[name]:+.3g} with {name}. "
            "Its interval does not cover that."
        )
        break
