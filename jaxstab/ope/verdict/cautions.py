"""The warnings of an evaluation, each a sentence that says what to do.

Each is a doubt unless it is a `Note`. A `margin` is half the width of the interval: a flaw that is
small beside it leaves the interval about right.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxstab.algorithms.sarsa import FittedSARSA
from jaxstab.engine.rule import takes_steps
from jaxstab.log_io.log import Log
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.solution import Status, percent, projection_note
from jaxstab.numerics.text import counted
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.estimator import Design, q_and_targets
from jaxstab.ope.estimators.fitting import PolicyFit
from jaxstab.ope.estimators.runs import RuleEstimator

FEW_EPISODES, _FEW_EFFECTIVE = 30, 10
_SHARE, _LARGE_SHARE = 0.01, 0.05
_ILL_CONDITIONED = 1e10
# The fraction of the margin by which a flaw may move the value.
TOLERATED = 0.5


class Note(str):
    """A warning that is no reason to doubt the value."""


def failure(status: Status, design: Design, log: Log) -> str:
    """Why there is no value."""
    if status is not Status.SINGULAR:
        return f"There is no estimate. {status.message}"
    cause = "the log does not determine every weight"
    if isinstance(design, BlockDesign):
        counts = np.bincount(design.action, minlength=design.num_actions)
        if counts.min() < design.width:
            cause = (
                f"the action {log.actions[counts.argmin()]!r} has "
                f"{counted(counts.min(), 'transition')} for {counted(design.width, 'feature')}"
            )
    return f"There is no estimate, since {cause}: use fewer features, or add a ridge."


def about_the_question(fitted: PolicyFit) -> Iterator[str]:
    """Warn of a task of a fixed length, or a log of one episode."""
    estimand, policy = fitted.estimand, fitted.policy
    length, log = estimand.step.max() + 1, estimand.log
    if estimand.ended_by_clock.any() and estimand.discount > 0:
        fact = f"All {estimand.ended_by_clock.sum():,} episodes that reach {length} steps end there"
        if estimand.horizon is not None:
            yield Note(f"{fact}, so nothing is known of what would follow them.")
        elif policy.table is not None or estimand.discount < 1 or not estimand.starts.sampled:
            yield (
                f"{fact}, in states that go on at earlier steps, and the fit takes that for an end "
                "by chance. Put the step in the state."
            )
    if log.episode is not None and estimand.unit_name == "row":
        yield Note("The log is one episode, so the interval and the split are over its rows.")


def about_the_support(fitted: PolicyFit, found: dict[str, Any], margin: float) -> Iterator[str]:
    """Warn if the value rests on few episodes, every reward is 0, or overlap is poor."""
    count, design = fitted.estimand.num_units, fitted.estimator.design
    if count < FEW_EPISODES:
        units = counted(count, fitted.estimand.unit_name)
        yield f"The interval rests on only {units}, and is likely to be too narrow."
    elif (effective := found.get("effective_episodes", np.inf)) < _FEW_EFFECTIVE:
        yield (
            f"The log says as much about this policy as {effective:.2g} on-policy episodes would: "
            "the value rests on a few rows. Log more of what the policy does."
        )
    if not design.reward.any():
        yield "Every reward is 0, so the log cannot show what a rare reward would be worth."
    yield from about_the_coverage(fitted, found, margin)


def about_the_coverage(fitted: PolicyFit, found: dict[str, Any], margin: float) -> Iterator[str]:
    """Warn if the policy takes actions, or reaches states, for which the log has no rows."""
    design = fitted.estimator.design
    share = found.get("renormalized_share", 0)
    matters = share > _LARGE_SHARE or found.get("renormalized_effect", 0) > TOLERATED * margin
    if share > _SHARE or (share and matters):
        yield (str if matters else Note)(
            f"{share:.1%} of the policy's weight is on actions that the log does not hold for that "
            "state, and was moved to those that it does: the value is that of the changed policy."
        )
    worth = np.abs(q_and_targets(design, fitted.estimator.whole)[1]).max()
    for key, where in (
        ("dead_end_share", "that the log never leaves by an action of the policy"),
        ("endless_share", "after which the log shows no end and no further reward"),
    ):
        if (share := found.get(key, 0)) > _SHARE or (share and share * worth > TOLERATED * margin):
            yield (
                f"With a discounted probability of {percent(share)} the policy reaches a state "
                f"{where}. Such states count as 0, which is right only if they are terminal."
            )
    if (share := found.get("unsupported_share", 0)) > _LARGE_SHARE:
        yield (
            f"About {share:.0%} of the policy's weight is on actions that the log never takes in "
            "or near that state. Their values are extrapolated, and the log cannot check them."
        )


def about_the_fit(fitted: PolicyFit, found: dict[str, Any], margin: float) -> Iterator[str]:
    """Warn if the fit contradicts the log, depends on the features or ridge, or is ill posed."""
    estimand, design = fitted.estimand, fitted.estimator.design
    reward = np.abs(design.reward).max()
    tolerated = TOLERATED * margin + 1e-9 * reward
    gap, error = found.get("return_gap", 0), found.get("return_gap_error", np.nan)
    if abs(gap) > max(tolerated, 2.5 * np.nan_to_num(error, nan=np.inf)):
        yield (
            f"The episodes themselves return {fitted.value + gap:.4g}, against the estimate of "
            f"{fitted.value:.4g} for the policy that wrote them. The state, the features or the "
            "episodes' ends do not describe this log."
        )
    lstd = fitted.reference.value
    for name, other in fitted.rival_values.items():
        if abs(other - lstd) > tolerated:
            yield (
                f"The value moves with the features: LSTD gives {lstd:.4g} with these and "
                f"{other:.4g} with {name}. The interval does not cover that."
            )
            break
    if isinstance(design, BlockDesign) and not fitted.rival_values and np.isnan(error):
        yield (
            "No richer features could be fitted to check these, so their bias is not known: use "
            "more rows or fewer state columns."
        )
    if fitted.less_ridge is not None and not abs(fitted.less_ridge - fitted.value) <= tolerated:
        lighter = "none" if np.isnan(fitted.less_ridge) else f"{fitted.less_ridge:.4g}"
        yield f"The value moves with the ridge: a hundredth of it gives {lighter}. Use less."
    if estimand.discount < 1 or estimand.horizon:
        largest = np.abs(q_and_targets(design, fitted.estimator.whole)[0]).max()
        steps, formula = estimand.horizon or np.inf, "r_max times the horizon"
        if estimand.discount < 1 and 1 / (1 - estimand.discount) < steps:
            steps, formula = 1 / (1 - estimand.discount), "r_max/(1 - gamma)"
        if largest > (bound := reward * steps) * (1 + 1e-6):
            matters = abs(fitted.value) > bound + tolerated or margin > bound
            yield (str if matters else Note)(
                f"Fitted values reach {largest:.6g} in size, which exceeds the {formula} = "
                f"{bound:.6g} that any policy could earn: try other features, or a ridge."
            )
    if found["condition_number"] > _ILL_CONDITIONED:
        yield (
            f"The system is ill conditioned ({found['condition_number']:.2g}), so small changes "
            "in the log can move the value a long way: use fewer features, or add a ridge."
        )
    training, held_out = found["training_error"], found["held_out_error"]
    if held_out > 2 * training and held_out**0.5 > 1e-6 * reward:
        yield Note(
            f"The held-out Bellman error, {held_out:.3g}, is more than twice the training error, "
            f"{training:.3g}: the fit follows noise in the log."
        )
    if (alone := found.get("single_sample_share", 0)) > _SHARE:
        yield (
            f"{alone:.1%} of the transitions have a pair that is logged once. Each is its own "
            "second sample, which biases BRM unless the outcome is deterministic."
        )


def about_the_interval(fitted: PolicyFit, resamples: np.ndarray, margin: float) -> Iterator[str]:
    """Warn if resamples fail or fall on one side of the value, or one row moves it too far."""
    influence, transitions = fitted.influence, fitted.estimator.design.kept
    rounding = 1e-9 * abs(fitted.value) + 1e-12
    if failures := np.isnan(resamples).sum():
        outcome = "there is no interval" if np.isnan(margin) else "the interval omits them"
        yield f"The fit failed on {failures} of {len(resamples)} resamples, so {outcome}."
    if (
        np.mean(resamples > fitted.value + rounding) > 0.9
        or np.mean(resamples < fitted.value - rounding) > 0.9
    ):
        yield "Over nine in ten resamples fall on one side of the value, so the fit is not steady."
    if (lost := influence.computed & np.isnan(influence.change)).any():
        yield Note(
            f"Without any one of {lost.sum():,} transitions, such as transition "
            f"{transitions[lost.argmax()]}, the fit has no answer. They have no influence to list."
        )
    change = np.abs(np.nan_to_num(influence.change))
    if change.max() > margin + rounding:
        yield (
            f"The value hangs on single rows: without transition {transitions[change.argmax()]} it "
            f"moves by {change.max():.3g}, more than half the width of the interval."
        )


def about_the_run(runs: RuleEstimator, diagnostics: dict[str, Any], margin: float) -> Iterator[str]:
    """Warn if a rule is unstable, is held back by its projection, or ends far from LSTD."""
    algorithm, radius = runs.algorithm, diagnostics["spectral_radius"]
    name = "SARSA" if behaves_as(algorithm, FittedSARSA) else type(algorithm).__name__
    if radius is not None and (radius > 1 or runs.whole.status is not Status.OK):
        advice = "no target period or step size that was tried is stable, so use LSTD"
        if stable := diagnostics["stable_settings"]:
            advice = (
                f"a target period of {stable['target_period']} with a step size of "
                f"{stable['step_size']:g} would be stable"
            )
        outcome = "is unstable" if radius > 1 else "diverged"
        yield f"{name} {outcome} here, with a spectral radius of {radius:.9g}: {advice}."
    if runs.whole.status is not Status.OK or not takes_steps(algorithm):
        return
    if isinstance(algorithm, FittedSARSA) and runs.solution.projected:
        size = np.linalg.norm(runs.whole.theta, np.inf if algorithm.projection == "box" else 2)
        if size >= 0.99 * algorithm.radius:
            yield (
                f"{name}'s weights ended at the edge of the radius {algorithm.radius:g}, which "
                "holds the value back: raise the radius."
            )
        else:
            yield Note(projection_note(runs.solution.projected, algorithm.radius))
    limit = runs.limit.value
    if abs(runs.value - limit) > margin + 1e-6 * abs(limit):
        goal = "LSTD's value" if radius is None and name != "SARSA" else "its fixed point"
        yield (
            f"{name} has not reached {goal}, {limit:.6g}, after {algorithm.num_updates:,} "
            "updates, and the interval does not cover that gap: run more updates, or use LSTD."
        )


def about_a_stable_run(lstd: PolicyFit, rule_value: float) -> Iterator[str]:
    """Warn, for a certificate, if a rule's value is over two standard errors from LSTD's."""
    effects = np.bincount(lstd.estimand.unit, np.nan_to_num(lstd.changes))
    if abs(rule_value - lstd.value) > 2 * np.linalg.norm(effects) + 1e-6 * abs(lstd.value):
        yield (
            f"The fit's value, {rule_value:.4g}, is far from LSTD's, {lstd.value:.4g}. A rule that "
            "learns little also moves little, so small gaps do not make it right: run more updates."
        )
