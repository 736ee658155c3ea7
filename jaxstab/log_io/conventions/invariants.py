"""What holds in any log of transitions, and which convention explains a violation.

- Nothing leaves a terminal state.
- A time limit does not lead to the next episode's start.
- Given its state, a step's action, reward and end are independent of the step before.

A convention that the user stated is not tested.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxstab.log_io.columns import is_usual
from jaxstab.log_io.conventions.evidence import Evidence
from jaxstab.log_io.conventions.matching import CRITICAL_Z
from jaxstab.log_io.options import setting

_DEFAULTS = {"autoreset": "disabled", "reward_row": "same", "action_row": "same"}


class InvariantViolation(NamedTuple):
    """A violated invariant, described in `found`, and the conventions that may explain it.

    If it is `conclusive`, nothing else explains it, and the reader assumes them.
    """

    found: str
    conventions: dict[str, Any]
    conclusive: bool = False

    def format_message(self) -> str:
        """The note if it is conclusive, and otherwise the ambiguity."""
        settings = " or ".join(setting(*x) for x in self.conventions.items())
        defaults = " and ".join(f"{x}={_DEFAULTS[x]!r}" for x in self.conventions)
        if self.conclusive:
            return f"{self.found}, so {settings} was assumed. If that is wrong, set {defaults}."
        return f"{self.found}. The log may need {settings}; if it does not, set {defaults}."


def find_violation(log: Evidence) -> InvariantViolation | None:
    """The first violation in a reading."""
    tests = _check_resets, _check_flags, _check_rewards, _check_actions, _check_limits
    return next(filter(None, (test(log) for test in tests if len(log.later))), None)


def _suggest_late_rewards(log: Evidence, found: str, autoreset: str) -> InvariantViolation:
    """A violation that suggests late rewards, and this `autoreset` unless one is already set."""
    unset = {} if log.options.autoreset else {"autoreset": autoreset}
    return InvariantViolation(found, {"reward_row": "next"} | unset)


def _check_resets(log: Evidence) -> InvariantViolation | None:
    """Resets that were read as steps: they leave the state in which an episode ended."""
    rows, state, ends = log.restarts, log.state, log.steps.ends
    if log.options.autoreset or log.options.late or len(rows) < 2:
        return None
    chained = log.lead_to_next_episode(log.ended)
    if (ends.ended | ends.final)[rows].any() or (log.states.following is not None and not chained):
        return None
    # If the rows are resets, the first states are those that they reach, and else those they leave.
    moving = rows[log.ahead[rows] >= 0]
    reached = log.ahead[moving]
    narrow = 2 * log.matcher.spread(state[rows]) < log.matcher.spread(state)
    if narrow and log.most_open_among(state[rows], reached):
        return None
    if log.matcher.dependence(moving, log.action, 0 * state, log.ahead) > CRITICAL_Z:
        return None  # A reset ignores its action.
    jumps, opens = log.jump(moving), log.most_open_among(reached, state[rows])
    counted = log.parser.describe_rows(rows)
    found = f"{counted} follow an end and seem to lead from its last state to a first one"
    if log.reward[rows].any():
        # With late rewards a reset holds its episode's last reward, and the next row has none.
        firsts = np.r_[log.steps.follower[rows], log.openers]
        late = not (log.options.reward_row or log.reward[firsts[firsts >= 0]].any())
        return _suggest_late_rewards(log, found, "next_step") if late and (jumps or opens) else None
    unrewarded = log.lack_reward(rows)
    only_unrewarded = len(rows) > 9 and np.count_nonzero(log.reward) == len(state) - len(rows)
    terminal = _are_terminal(log, rows) if log.matcher.discrete else opens
    if not (jumps or terminal or only_unrewarded or (opens and unrewarded)):
        return None
    # A log may open inside an episode, so no one sign settles it.
    conclusive = opens and (chained or jumps or unrewarded)
    conclusive |= chained and jumps and (unrewarded or only_unrewarded or terminal)
    found += ", with no reward"
    return InvariantViolation(found, {"autoreset": "next_step"}, bool(conclusive))


def _are_terminal(log: Evidence, rows: np.ndarray) -> bool:
    """Whether most of these first rows are in states that no later step or opener leaves."""
    key, state = log.matcher.key, log.state
    states, counts = np.unique(key(state[rows]), return_counts=True)
    left = np.isin(states, key(state[np.r_[log.later, log.openers]]))
    # A state that comes up once may just be a rare start.
    return bool(counts[~left & (counts > 1)].sum() > max(4, len(rows) / 2))


def _check_flags(log: Evidence) -> InvariantViolation | None:
    """End flags that arrive with the next episode's first state."""
    matcher, state, ends = log.matcher, log.state, log.steps.ends
    flagged = log.ended[log.previous[log.ended] >= 0]
    if log.options.reward_row or not min(len(flagged), len(log.restarts), len(log.openers)):
        return None
    if matcher.among(state[log.openers], state[flagged], state[log.restarts]).mean() < 0.5:
        return None
    before = log.previous[flagged]
    if not matcher.are_outliers(before, log.continuing(before), log.action, log.ahead):
        return None
    # Either the flag depends on the previous row's state, or some opener goes on from a state that
    # has flags elsewhere and that no later step goes on from.
    rows = log.later[~ends.truncated[log.later]]
    score = matcher.dependence(rows, 1 * ends.terminated, 0 * state, state[log.previous])
    alone = log.find_openers_among(state[flagged], state[log.continuing(log.first)])
    if not (score > CRITICAL_Z or (alone & ~ends.ended[log.openers]).any()):
        return None
    found = (
        f"{log.parser.describe_rows(flagged)} have an end flag beside what seems to be a first "
        "state. If only the flag is a row late, call its column is_first"
    )
    return _suggest_late_rewards(log, found, "same_step")


def _check_rewards(log: Evidence) -> InvariantViolation | None:
    """Rewards logged a row late: first rows have none, and others depend on the previous action."""
    parser, matcher, reward, rows, first = log.parser, log.matcher, log.reward, log.later, log.first
    if log.options.reward_row or len(first) < 2:
        return None
    conventions = {"reward_row": "next"}
    if reward[log.openers].any():  # A log may open inside an episode.
        first = first[~np.isin(first, log.openers)]
        if len(first) < 2 or reward[first].any():
            return None
    elif not reward[first].any():
        blank = np.isnan(parser.source.matrix(parser.roles["reward"][0])[:, 0])
        if blank[first].all() and not blank[rows].any():
            found = "The log lacks a reward in each episode's first row alone"
            return InvariantViolation(found, conventions, True)
    action, before = log.action, log.action[log.previous]
    score = matcher.dependence(rows, before, action, reward)
    follows = log.outweighs(score, (rows, action, before, reward))
    found = "The log's rewards depend on the action of the row before, and not on their own row's"
    if reward[first].any():
        return _suggest_late_rewards(log, found, "same_step") if follows else None
    last = log.ended[log.steps.follower[log.ended] < 0]
    # Under these names it is the row's state that is terminal, so no step is taken from it.
    named = all(
        any(is_usual(x, [y]) for x in parser.source.columns) for y in ("isfirst", "isterminal")
    )
    on_final = reward[log.steps.ends.final].any() or (named and reward[last].any())
    idle, unrewarded = reward[last].any() and log.have_filler_action(last), log.lack_reward(first)
    if not (follows or on_final or idle or unrewarded):
        return None
    if not follows:
        found = f"The log's {len(first):,} episodes all start with a reward of 0"
        found += ", in states and with actions that earn more later" * unrewarded
        found += ", and rows that seem to hold final states have rewards" * bool(on_final or idle)
    if not (follows or on_final or idle):
        return _suggest_late_rewards(log, found, "next_step")
    # A termination flag beside a first state may be on the next episode's first row.
    stops = log.state[log.steps.ends.terminated]
    resets = len(stops) and matcher.among(log.state[log.openers], stops, log.state[rows]).any()
    conclusive = follows and (on_final or idle or unrewarded) and not resets
    conclusive |= on_final and (unrewarded or not reward[log.continuing(last)].any())
    return InvariantViolation(found, conventions, bool(conclusive and log.states.following is None))


def _check_actions(log: Evidence) -> InvariantViolation | None:
    """Actions logged a row late: they tell where a row came from, and not where it leads."""
    rows, action, before = log.later, log.action, log.action[log.previous]
    if log.options.action_row:
        return None
    conventions, late = {"action_row": "next"}, log.options.reward_row == "next"
    if not action[log.first].any() and action[rows].all():
        found = "The log lacks an action in each episode's first row alone"
        return InvariantViolation(found, conventions, True)
    # The action before is held fixed, since a policy may well repeat itself.
    back = log.matcher.dependence(rows, action, before, log.state[log.previous])
    if log.outweighs(back, (log.continuing(log.first), action, before, log.ahead)):
        found = "The log's actions tell which state a row came from, and not which it leads to"
        return InvariantViolation(found, conventions, late)
    finals = action[log.steps.ends.final & (log.previous >= 0)]
    finals_vary = len(finals) and finals.all() and np.ptp(finals)
    if late and finals_vary and log.have_filler_action(log.first):
        found = "Every first row has the same action, and every final row has one too"
        return InvariantViolation(found, conventions)
    # A continuous action is rarely exactly 0, unlike the first of a few ids.
    unrewarded = not log.reward[log.first].any() and 2 * np.count_nonzero(log.reward) > len(rows)
    if log.parser.has_continuous_actions and unrewarded and log.have_filler_action(log.first):
        evidence = "Each episode's first row has an action and a reward of 0, unlike other rows"
        unset = {} if log.options.reward_row else {"reward_row": "next"}
        return InvariantViolation(evidence, conventions | unset)
    return None


def _check_limits(log: Evidence) -> InvariantViolation | None:
    """Time limits whose next state is the first of the next episode."""
    ends, matcher = log.steps.ends, log.matcher
    if log.options.autoreset or not log.steps.episodic:
        return None
    last = ~ends.final & (log.steps.follower < 0) & (log.ahead >= 0)
    unmarked = ~ends.ended & (log.options.episode_end != "terminated")
    for rows in (column.get_terminations() for column in log.parser.unmapped):
        unmarked &= True if rows is None else ~rows
    limits = np.flatnonzero(last & (ends.truncated | unmarked))
    if not log.lead_to_next_episode(limits) or len(others := log.continuing(limits)) < len(limits):
        return None
    # They may lead there by chance, or one run may have been cut into episodes.
    if not (jumps := log.jump(limits)) and (
        log.may_lead_by_chance(limits)
        or matcher.resemble_matches(limits, others, log.action, log.ahead)
    ):
        return None
    found = (
        f"{log.parser.describe_rows(limits)} end at a time limit in the next episode's first state"
    )
    conclusive = jumps or log.lead_to_next_episode(np.flatnonzero(last & ends.terminated))
    return InvariantViolation(found, {"autoreset": "same_step"}, conclusive)
