"""Check the fitted value against importance sampling and the doubly robust estimate."""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxstab.log_io.conventions.discounts import spans_several_steps
from jaxstab.log_io.log import Log
from jaxstab.log_io.source import Source
from jaxstab.numerics.progress import no_progress
from jaxstab.numerics.text import counted
from jaxstab.ope.estimators.fitting import PolicyFit
from jaxstab.ope.estimators.importance import DoublyRobust, Importance
from jaxstab.ope.results.evaluation import Estimate
from jaxstab.ope.verdict import cautions, intervals
from jaxstab.ope.verdict.cautions import Note

# An `Importance.unseen` share above this gets a note.
_NOTED = 0.05
_TITLES = {"importance": "Importance sampling", "doubly_robust": "The doubly robust estimate"}


def cross_check(
    fitted: PolicyFit, estimate: Estimate, source: Source, bootstrap: intervals.Bootstrap
) -> tuple[dict[str, Estimate], list[str]]:
    """Compare the fitted `estimate` with those that use propensities, on the same resamples.

    Return those estimates by name, and the doubts and notes that they raise.
    """
    estimand, log = fitted.estimand, fitted.estimand.log
    if log.propensity is None:
        return {}, []
    warnings = [] if fitted.policy.table is None else [*_conflicts(log, log.propensity, source)]
    one_step = log.episode is None and (estimand.discount == 0 or estimand.horizon == 1)
    if not estimand.starts.sampled or (estimand.unit_name != "episode" and not one_step):
        note = "Importance sampling needs several episodes and their own starts, so was not run."
        return {}, [*warnings, Note(note)]
    if spans_several_steps(log.discount, estimand.discount):
        note = "Importance sampling needs the propensity of every step, so was not run."
        return {}, [*warnings, Note(note)]
    importance = Importance(estimand, fitted.policy, log.propensity)
    robust = DoublyRobust(estimand, fitted.reference, importance)

    # Wrong propensities inflate `importance.unseen`, and an interval widened by it would hide
    # them. So disagreement is judged on the `comparable` intervals, which leave it out.
    estimates, comparable = dict[str, Estimate](), dict[str, Estimate]()
    for name, estimator in (("importance", importance), ("doubly_robust", robust)):
        value, each = estimator(np.ones(estimand.num_units)), functools.partial(map, estimator)
        resamples = bootstrap._replace(tick=no_progress).resample(each, estimand.num_units)
        for found, unseen in ((estimates, importance.unseen), (comparable, 0.0)):
            allowance = intervals.for_importance(importance, value, unseen)
            interval = intervals.interval(value, resamples, allowance)
            interval = intervals.clip(interval, value, estimand.value_range)
            found[name] = Estimate(value, interval, importance.effective_sample_size)
    return estimates, [*warnings, *_generate_warnings(estimate, comparable, robust)]


def _generate_warnings(
    fitted: Estimate, others: dict[str, Estimate], robust: DoublyRobust
) -> Iterator[str]:
    """Yield notes on the `others`, and a doubt if one of them disagrees with the `fitted` value."""
    importance = robust.importance
    if np.isnan(others["importance"].value):
        yield Note(
            "The propensities give no estimate, since no episode follows the policy to its end."
        )
        return
    if not robust.answered:
        yield Note(
            "There is no doubly robust estimate, since four fifths of the log could not be fitted."
        )
    if importance.unseen > _NOTED:
        yield Note(
            f"By the propensities, the log lacks at least {importance.unseen:.0%} of the policy's "
            "episodes. The intervals of the estimates that use them allow for that."
        )
    if importance.cut:
        others = {"doubly_robust": others["doubly_robust"]}
        yield Note(
            "Importance sampling counts no reward past the time limit in "
            f"{counted(importance.cut, 'episode')}, so it answers another question than the other "
            "estimates."
        )
    if importance.effective_sample_size < cautions.FEW_EPISODES:
        return
    for name, other in others.items():
        if fitted.interval[0] > other.interval[1] or other.interval[0] > fitted.interval[1]:
            yield (
                f"{_TITLES[name]} gives {other.value:.4g}, which does not meet the fitted "
                "value within their sampling errors: the state, the features or the propensities "
                "are wrong."
            )
            return


def _conflicts(log: Log, propensity: np.ndarray, source: Source) -> Iterator[str]:
    """Doubt a log in which one state and action has propensities that differ beyond rounding."""
    state = log.state[:, None] if log.states.ndim == 1 else log.states[log.state]
    groups = pd.Series(propensity).groupby([log.action, *state.T])
    low, high = groups.idxmin().to_numpy(), groups.idxmax().to_numpy()
    gap = propensity[high] - 1.02 * propensity[low]
    if gap.max() > 0.01:
        rows = low[gap.argmax()], high[gap.argmax()]
        locations = (f"{propensity[i]:.3g} at {source.locate_row(log.row[i])}" for i in rows)
        yield (
            f"Propensities differ within a state and action: {' and '.join(locations)}. If the "
            "logging policy saw something that the state lacks, the fitted value is biased, and "
            "importance sampling is not."
        )
