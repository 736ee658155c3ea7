"""A fit's diagnostics: held-out TD error, overlap, and agreement with the logged returns."""

from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from jaxstab.numerics.solution import Status
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.estimator import Reference, q_and_targets
from jaxstab.ope.estimators.fitting import PolicyFit
from jaxstab.ope.estimators.horizon import FiniteHorizon
from jaxstab.ope.estimators.lstd import TabularLSTD
from jaxstab.ope.estimators.tabular import TabularDesign, ratio
from jaxstab.ope.verdict.intervals import noise

_HELD_OUT = 0.2
_NUM_PROBES, _NUM_NEIGHBORS = 400, 5000
# An action is unsupported at a state if the nearest rows never take it, out of enough rows to take
# it this many times at its overall rate.
_EXPECTED = 7


def observed(estimand: Estimand) -> dict[str, Any]:
    """Summarize the logged episodes' lengths and returns; without episodes, the mean reward."""
    log, found = estimand.log, {"mean_reward": estimand.log.reward.mean()}
    if log.episode is None:
        return {"episodes": None, **found}
    lengths, returns = np.bincount(log.episode), _returns(estimand, log.episode)
    return {
        "episodes": len(lengths),
        "cut": len(lengths) - log.terminated.sum(),
        "shortest": lengths.min(),
        "mean_length": lengths.mean(),
        "longest": lengths.max(),
        "return": returns.mean(),
        "standard_error": _standard_error(returns),
        **found,
    }


def compare_observed_returns(fitted: PolicyFit) -> dict[str, Any]:
    """For the logged policy, by how much the returns exceed the fitted values of their starts.

    A truncated episode is completed with the fitted value of its last state.
    """
    estimand, design, fit = fitted.estimand, fitted.estimator.design, fitted.estimator.whole
    log, ones = estimand.log, np.ones(len(design.kept))
    if fitted.policy.table is not None or log.episode is None or not estimand.starts.sampled:
        return {}
    if estimand.horizon is None:
        predicted, target = q_and_targets(design, fit)
        if isinstance(design, TabularDesign):
            v = design.by_state(design.policy(design.counts(ones)) * fit.theta)
            predicted = v[design.state]
        terms = estimand.return_weight[design.kept] * (target - predicted)
        gaps = np.bincount(log.episode[design.kept], terms, len(log.starts))
    else:
        ended = np.bincount(log.episode, log.terminated & ~estimand.ended_by_clock) > 0
        if not np.all(ended | (np.bincount(log.episode) >= estimand.horizon)):
            return {}
        gaps = _returns(estimand, log.episode)[log.episode[log.starts]]
        gaps = gaps - design.start_values(fit.theta, ones)
    return {"return_gap": gaps.mean(), "return_gap_error": _standard_error(gaps)}


def bellman_errors(fitted: PolicyFit, random: np.random.Generator) -> dict[str, Any]:
    """Mean squared TD errors of a fit to four fifths of the episodes, on them and on the rest.

    A held-out pair that the fit never saw has no tabular value, so it is counted apart.
    """
    design = fitted.estimator.design
    result = dict.fromkeys(["training_error", "held_out_error", "held_out_unseen"], np.nan)
    units = fitted.estimand.unit[design.kept]
    distinct = np.unique(units)
    if len(distinct) < 2:
        return result
    held = np.isin(units, random.permutation(distinct)[: max(1, round(_HELD_OUT * len(distinct)))])
    weight = np.where(held, 0.0, 1.0)
    fit = fitted.estimator.fit(weight)
    if fit.status is not Status.OK:
        return result
    q, target = q_and_targets(design, fit, weight)
    with np.errstate(over="ignore"):
        squares = (q - target) ** 2
    known = np.isfinite(q)
    return {
        "training_error": squares[~held].mean(),
        "held_out_error": squares[held & known].mean() if (held & known).any() else np.nan,
        "held_out_unseen": 1 - known[held].mean(),
    }


def support(fitted: PolicyFit, random: np.random.Generator) -> dict[str, Any]:
    """Return the diagnostics of overlap between the policy and the log.

    `effective_episodes` is an effective sample size: the number of on-policy episodes that would
    spread the value as evenly over their rewards.
    """
    reference, design = fitted.reference, fitted.reference.design
    if reference.whole.status is not Status.OK:
        return {}
    slopes = reference.reward_slopes()
    effective = np.abs(slopes).sum() / (slopes @ slopes) if slopes.any() else 0.0
    found = {"effective_episodes": effective}
    if isinstance(design, TabularDesign):
        return found | _coverage(reference, design)
    logged = fitted.policy.table is None
    return found | {"unsupported_share": 0.0 if logged else _unsupported(design, random)}


def _coverage(reference: Reference, table: TabularDesign) -> dict[str, Any]:
    """Measure how often the policy, run from the starts, meets pairs that the log lacks.

    `renormalized_share` is the policy's weight on unlogged actions, over its discounted visits to
    states with logged ones. `renormalized_effect` is the move in the value if each of those
    actions were as far from its state's mean as logged actions tend to be. `dead_end_share` and
    `endless_share` are the policy's discounted probabilities of reaching a state that counts as 0:
    one with no logged action that it would take, and one from which it never terminates.
    """
    if isinstance(reference, FiniteHorizon):
        visits, endless = reference.visits(table), np.zeros(table.num_states, bool)
    else:
        assert isinstance(reference, TabularLSTD)
        visits, endless = np.maximum(reference.visits, 0), reference.never_ending
    counts = np.bincount(table.pair)
    totals, mass = table.by_state(counts), table.by_state(table.mass(counts))
    has_rows = totals > 0
    moved = np.zeros(len(mass)) if table.target is None else np.maximum(1 - mass, 0) * has_rows
    # The variance between a state's actions, by the one-way analysis of variance.
    (q, target), theta = q_and_targets(table, reference.whole), reference.whole.theta
    means = ratio(table.by_state(counts * theta), totals)[table.pair_state]
    between = counts @ (theta - means) ** 2
    between -= (table.size - has_rows.sum()) * noise(q - target, table.leverage())
    freedom = np.sum(totals - ratio(table.by_state(counts**2), totals))
    spread = np.sqrt(max(between, 0) / freedom) if freedom > 0 else np.ptp(target)
    return {
        "renormalized_share": round(visits @ moved / (visits[has_rows].sum() or 1), 10),
        "renormalized_effect": visits @ (moved * (mass > 0)) * spread,
        "dead_end_share": round(visits[mass == 0].sum(), 10),
        "endless_share": round(visits[endless].sum(), 10),
    }


def _unsupported(blocks: BlockDesign, random: np.random.Generator) -> float:
    """Estimate the policy's weight on actions that no nearby row takes, from random probes.

    The result is the larger of that weight at the starts and at the next states.
    """
    rows = random.permutation(len(blocks.action))[:_NUM_NEIGHBORS]
    known, action = blocks.states[blocks.state[rows]], blocks.action[rows]
    center, scale = known.mean(0), np.where(np.ptp(known, axis=0) > 0, known.std(0), 1)
    rate = np.bincount(blocks.action, minlength=blocks.num_actions) / len(blocks.action)
    size = np.clip(ratio(_EXPECTED + 0 * rate, rate), len(rows) ** 0.5, len(rows) / 4)
    shares = [0.0]
    for state, weights in (
        (blocks.start, blocks.start_policy * blocks.start_weight[:, None]),
        (blocks.next_state, blocks.next_policy * blocks.discount[:, None]),
    ):
        if weights.any():
            probes = random.choice(weights.size, _NUM_PROBES, p=weights.ravel() / weights.sum())
            row, taken = np.divmod(probes, blocks.num_actions)
            apart = cdist((blocks.states[state[row]] - center) / scale, (known - center) / scale)
            nearest = np.where(action == taken[:, None], apart, np.inf).min(1)
            shares.append(np.mean(np.sum(apart < nearest[:, None], 1) > size[taken]))
    return max(shares)


def _returns(estimand: Estimand, episode: np.ndarray) -> np.ndarray:
    counted = estimand.step < (estimand.horizon or np.inf)
    return np.bincount(episode, counted * estimand.return_weight * estimand.log.reward)


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else np.nan
