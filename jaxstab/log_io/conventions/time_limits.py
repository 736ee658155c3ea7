"""Time limits that a log flags as terminations."""

import math

import numpy as np
import pandas as pd
from scipy.special import stdtr

from jaxstab.log_io.columns import is_usual, option
from jaxstab.log_io.conventions.evidence import Evidence
from jaxstab.log_io.conventions.matching import SIGNIFICANCE
from jaxstab.log_io.options import setting
from jaxstab.log_io.parser import Episodes, Outcomes

# Gymnasium's terms exclude time limits, unlike "done" and "terminal".
_TERMINATION = ["terminated", "termination"]
_SURPRISE = -math.log(SIGNIFICANCE)


def resolve_clock(
    evidence: Evidence, episodes: Episodes, outcomes: Outcomes, finite: bool
) -> Outcomes:
    """Resolve terminations that the step count caused, and not the state.

    They are time limits, unless the task itself has a fixed length. It has if the flags or the user
    tell terminations from time limits, if the last step has rewards of its own, or if the value is
    `finite` only over the episodes.
    """
    parser, length = evidence.parser, episodes.lengths.max()
    stated = parser.is_specified("truncated") or bool(parser.given.get("terminated"))
    stated = stated or any(is_usual(x, _TERMINATION) for x in parser.roles.get("terminated", []))
    episode_end = parser.options.episode_end
    if not (stated or finite or episode_end):
        _report_shorter_limits(evidence, episodes, outcomes)
    rows = episodes.last[episodes.lengths == length]
    # The log may stop before its last row's flag is set.
    rows = rows[outcomes.ends.terminated[rows] | (rows != episodes.last[-1])]
    if length < 2 or len(rows) < 2 or not outcomes.ends.terminated[rows].all():
        return outcomes
    is_last = np.zeros(len(parser.source), bool)
    is_last[rows] = True
    earlier = episodes.order[~is_last[episodes.order]]
    if outcomes.discount is not None:  # A row at which a mask stops the backup does not go on.
        earlier = earlier[outcomes.discount[earlier] > 0]
    if _get_surprise(evidence, episodes, rows, earlier, length) < _SURPRISE:
        return outcomes
    is_rollout_buffer = episode_end is None and "advantages" in parser.unused
    if is_rollout_buffer and _have_other_rewards(evidence, rows, earlier):
        parser.ambiguities.append(
            f"The {len(rows):,} episodes of {length:,} steps end with other rewards than earlier "
            "steps have. At a time limit, a RolloutBuffer adds its critic's value to the reward: "
            "log the environment's rewards and end flags. To take these rewards as they are, set "
            f"{setting('episode_end', 'terminated')}."
        )
    if episode_end == "terminated" or (
        episode_end is None and (finite or stated or _have_other_rewards(evidence, rows, earlier))
    ):
        return outcomes._replace(ended_by_clock=is_last)
    parser.notes.append(
        f"All {len(rows):,} episodes that reach {length:,} steps end there, in states that go on "
        "at earlier steps, so those ends were read as time limits. For a task of that length, set "
        f"{setting('episode_end', 'terminated')}."
    )
    limited = truncate_rows(evidence, outcomes, rows)
    # Some of them may have terminated too, and only leaving all out of a fit is unbiased.
    limited.lost[rows] |= limited.ends.terminated.any()
    return limited


def _report_shorter_limits(evidence: Evidence, episodes: Episodes, outcomes: Outcomes) -> None:
    """Report a length at which many episodes end in ordinary states, though others are longer."""
    lengths = episodes.lengths
    ended, at_risk = (
        outcomes.ends.terminated[episodes.last],
        np.bincount(lengths)[::-1].cumsum()[::-1],
    )
    counts = np.bincount(lengths, ended)
    step = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    for length in np.flatnonzero(counts[:-1] >= np.maximum(10, at_risk[:-1] / 3)).tolist():
        rows, earlier = (
            episodes.last[ended & (lengths == length)],
            episodes.order[step < length - 1],
        )
        is_peak = length > 3 and len(rows) >= 10 * counts[length - 3 : length].sum()
        if is_peak and _get_surprise(evidence, episodes, rows, earlier, length) > _SURPRISE:
            evidence.parser.ambiguities.append(
                f"{len(rows):,} episodes end after {length:,} steps, in states that go on at "
                "earlier steps, and others are longer. If those ends are time limits, add a flag "
                f"for them and name it with {option('truncated')}; if not, set "
                f"{setting('episode_end', 'terminated')}."
            )


def truncate_rows(evidence: Evidence, outcomes: Outcomes, rows: np.ndarray) -> Outcomes:
    """Turn the terminations at these rows into time limits.

    After an end, many logs hold a reset or a placeholder as the next state. So the rows keep their
    next states only if those resemble the next states of other steps.
    """
    terminated, truncated, ended, lost = (x.copy() for x in (*outcomes.ends[:3], outcomes.lost))
    terminated[rows], truncated[rows], ended[rows] = False, True, True
    if len(rows) and evidence.parser.options.autoreset != "disabled":
        others, ahead = evidence.continuing(rows), evidence.ahead
        lost[rows] = (ahead[rows] < 0).any() or not evidence.matcher.resemble_matches(
            rows, others, evidence.action, ahead
        )
    ends = outcomes.ends._replace(terminated=terminated, truncated=truncated, ended=ended)
    return outcomes._replace(ends=ends, lost=lost)


def _get_surprise(
    evidence: Evidence, episodes: Episodes, rows: np.ndarray, earlier: np.ndarray, longest: int
) -> float:
    """The negative log probability that the states alone end the longest episodes at `rows`.

    One episode has to be the longest, so it does not count.
    """
    matcher, state = evidence.matcher, evidence.state
    if matcher.discrete:
        both = np.r_[rows, earlier]
        states = pd.factorize(matcher.key(state[both]))[0]
        pair = pd.factorize(evidence.action[both] * len(both) + states)[0]
        at_last, at_earlier = pair[: len(rows)], pair[len(rows) :]
        continued = np.bincount(at_earlier, episodes.inner[earlier], len(both))
        visits = np.bincount(at_earlier, minlength=len(both))
        surprises = -np.log1p(-continued[at_last] / (visits[at_last] + 1))
        return float(surprises.sum() - surprises.max())
    alike = matcher.are_interspersed(state[rows], state[earlier[episodes.inner[earlier]]])
    if alike.mean() < 0.25:
        return 0
    # The probability of ending at a step is estimated from the steps just before the last.
    lengths = episodes.lengths
    start = max(0, longest - 1 - max(5, longest // 10))
    at_risk = np.sum(np.clip(lengths, start, longest - 1) - start)
    hazard = (np.sum((lengths > start) & (lengths < longest)) + 1) / (at_risk + 1)
    return float((alike.sum() - 1) * -np.log(hazard))


def _have_other_rewards(evidence: Evidence, rows: np.ndarray, earlier: np.ndarray) -> bool:
    """Whether `rows` earn other rewards than earlier steps do, from such states and actions."""
    reward, action, matcher = evidence.reward, evidence.action, evidence.matcher
    if np.ptp(reward[earlier]) == 0:
        return bool((reward[rows] != reward[earlier[0]]).any())
    matches = matcher.matches(rows, action[rows], earlier, action)
    last_reward, matched = reward[rows[matches >= 0]], reward[matches[matches >= 0]]
    # Matches in continuous states are inexact, which a large sample would detect.
    tolerance = (1e-6 if matcher.discrete else 0.1) * reward[earlier].std()
    for difference in (
        (last_reward - matched, abs(last_reward) - abs(matched)) if len(last_reward) > 1 else ()
    ):
        mean, error = abs(difference.mean()), difference.std(ddof=1) / len(last_reward) ** 0.5
        if mean > tolerance and (
            not error or stdtr(len(last_reward) - 1, -mean / error) < SIGNIFICANCE
        ):
            return True
    return False
