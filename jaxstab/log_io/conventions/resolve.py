"""Resolve a log's conventions in turn: its rows, their links, and how each episode ends."""

import dataclasses

import numpy as np
import pandas as pd

from jaxstab.log_io import labels
from jaxstab.log_io.actions import (
    Actions,
    read_actions,
    refuse_missing_actions,
    resolve_action_type,
)
from jaxstab.log_io.axes import Grid
from jaxstab.log_io.columns import listed, none_option, option
from jaxstab.log_io.conventions import (
    breaks,
    discounts,
    empty_slots,
    implied_ends,
    invariants,
    padding,
    row_order,
    terminations,
    time_axis,
    time_limits,
)
from jaxstab.log_io.conventions.evidence import Evidence
from jaxstab.log_io.ends import get_episode_codes, read_ends
from jaxstab.log_io.parser import (
    Episodes,
    Links,
    Outcomes,
    ResolvedLog,
    Steps,
    align_steps,
    link_rows,
    split_episodes,
)
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.states import States, read_states


def resolve_conventions(
    parser: ParserState,
    grid: Grid | None,
    tabular: bool | None,
    discount: float | None,
    has_horizon: bool,
) -> ResolvedLog:
    """Resolve every convention, or raise a ValueError that names the options that would.

    `tabular` says whether states are ids; with None, whole numbers and text are. At a `discount`
    of 0 the log is a bandit's, in which no row leads to another, so no ends are looked for.
    """
    bandit = discount == 0
    if not len(parser.source):
        raise ValueError(f"{parser.source.name} has no rows.")
    if grid is not None:
        time_axis.order_by_environment(parser, grid)
    empty_slots.drop_invalid(parser)
    resolve_action_type(parser)
    discounts.merge_overlapping_ends(parser, discount)
    padding.drop_padding(parser)
    if empty_slots.drop_zeros(parser, states := read_states(parser, tabular), bandit):
        states = read_states(parser, tabular)
    actions = read_actions(parser)
    reward = parser.source.numbers(parser.roles["reward"][0], False)

    evidence = _resolve_steps(parser, states, actions, reward, bandit)
    parser, steps = evidence.parser, evidence.steps
    _check_cells(parser, steps, actions.code, reward)
    action, reward = actions.indices[steps.action_row], reward[steps.reward_row]
    is_discrete, (name, *others) = not parser.has_continuous_actions, parser.roles["action"]
    is_decoded = parser.options.action_row == "next" or not parser.source.is_scalar(name)
    if is_discrete and is_decoded and not others:  # The logged actions may be the policy too.
        parser.replace_column(name, actions.values[action])
    episodes = split_episodes(parser, steps)
    outcomes = _resolve_outcomes(evidence, episodes, discount, has_horizon)

    if "episode" not in parser.roles:
        padding.check_repeated_flags(parser, states, outcomes.ends, reward)
    chained = states.same(evidence.ahead, states.current[steps.follower])
    before, broken = episodes.order[:-1], episodes.inner & ~chained
    boundaries = breaks.RowBoundaries(
        states, episodes.order, ~episodes.inner[before], broken[before]
    )
    multi_step = discounts.spans_several_steps(outcomes.discount, discount)
    breaks.report_breaks(parser, boundaries, steps.episodic, bandit, multi_step)
    if states.values.ndim == 1:
        parser.notes += labels.check_placeholders("state", states.values[np.unique(states.current)])
    taken = actions.values[np.unique(action[episodes.order])] if is_discrete else np.empty(0)
    for message in labels.check_placeholders("action", taken):
        if "action" not in parser.given:
            parser.ambiguities.append(
                f"{message} If it is one, name the column with {option('action')}; if it marks a "
                "missing action, drop its rows."
            )
    parser.ambiguities += labels.check_spellings("action", taken, parser.options)
    if not parser.is_specified("state"):
        _report_missing_state(parser)
    if parser.ambiguities:
        causes = " ".join(dict.fromkeys(parser.ambiguities))
        raise ValueError(f"There is more than one way to read {parser.source.name}. {causes}")
    return ResolvedLog(parser, states, actions.values, action, reward, steps, episodes, outcomes)


def _resolve_steps(
    parser: ParserState, states: States, actions: Actions, reward: np.ndarray, bandit: bool
) -> Evidence:
    """Link the rows into steps, on a copy of the parser.

    If only one convention explains a violation of the `invariants`, assume it and start again.
    """
    trial = parser.clone()
    steps = align_steps(trial, _resolve_links(trial, states, actions.code, reward, bandit))
    evidence = Evidence(trial, states, steps, actions, reward)
    if (
        bandit
        or "state" not in parser.roles
        or not (violation := invariants.find_violation(evidence))
    ):
        return evidence
    if violation.conclusive:
        parser.notes.append(violation.format_message())
        parser.options = dataclasses.replace(parser.options, **violation.conventions)
        return _resolve_steps(parser, states, actions, reward, bandit)
    trial.ambiguities.append(violation.format_message())
    return evidence


def _resolve_links(
    parser: ParserState, states: States, action: np.ndarray, reward: np.ndarray, bandit: bool
) -> Links:
    """Find the rows' order, and the ends of episodes that no column with a role marks."""
    ends = read_ends(parser, action < 0)
    if not {"episode", "state"} & set(parser.roles) and not ends.ended.any():
        ends = ends.with_terminations(np.arange(len(reward)))
    group, mixed_by = get_episode_codes(parser), None
    search = not bandit and not parser.is_disabled("episode", "step")
    if search and "episode" not in parser.roles:
        mixed_by, conclusive = row_order.find_interleaving(parser, states, ends.ended)
        if mixed_by is not None and conclusive:
            parser.assign_role(mixed_by.name, "episode")
            parser.notes.append(
                f"The rows follow on from each other within each value of {mixed_by.name!r}, so it "
                f"was read as the episode. If that is wrong, set {none_option('episode')}."
            )
            group, mixed_by = pd.factorize(mixed_by.values)[0], None
    order = row_order.sort_rows(parser, states, ends.ended, group)
    links = link_rows(parser, ends, reward, group, order)
    ends, cut, before, after = links.ends, links.cut, order[:-1], order[1:]
    if not bandit:
        breaks.check_self_loops(parser, states, before[~cut], after[~cut])
    has_implied_ends = False
    if search and parser.unmapped and not cut.all():
        broken = np.zeros_like(cut)
        if states.following is not None:
            broken = ~cut & ~states.same(states.following[before], states.current[after])
        boundaries = breaks.RowBoundaries(states, order, cut, broken)
        implied = implied_ends.find_implied_ends(parser, boundaries, mixed_by)
        cut[implied], has_implied_ends = ~ends.final[after[implied]], len(implied) > 0
    if search and not cut.any() and not ends.ended.any():
        ends = breaks.end_at_sink_states(parser, states, ends, order)
        links = links._replace(ends=ends, cut=ends.ended[before])

    follower, episodic = links.get_followers(), links.is_episodic(parser)
    if episodic or (states.following is None and not bandit):
        row_order.check_order(parser, states, ends.ended, group, follower)
    if search and "episode" not in parser.roles and (states.following is None or not episodic):
        row_order.check_step_order(parser, states, follower)
        if "step" not in parser.roles:
            row_order.check_lockstep(parser, ends.ended & ~ends.final)
    if search and not has_implied_ends and not parser.ambiguities:
        row_order.check_unproved_order(parser, states, ends.ended, action, follower)
    return links


def _resolve_outcomes(
    evidence: Evidence, episodes: Episodes, discount: float | None, has_horizon: bool
) -> Outcomes:
    """Decide which ends are terminations, and which rows have a discount of their own."""
    parser, steps, last, lengths = evidence.parser, evidence.steps, episodes.last, episodes.lengths
    episode_end, row_count = parser.options.episode_end, len(parser.source)
    ends = terminations.find_terminations(parser, steps.ends, last)
    ends = terminations.resolve_limits(parser, ends, last, lengths)
    outcomes = discounts.resolve_discounts(
        evidence, episodes, Outcomes(ends, np.zeros(row_count, bool)), discount
    )
    ends = outcomes.ends
    # Where a run stops with no flag, its buffer was full, and no reset follows.
    run = np.zeros(len(last)) if parser.run is None else parser.run[last]
    stops = np.zeros(row_count, bool)
    stops[last] = (np.diff(run, append=-1) != 0) & ~ends.ended[last]
    if parser.run is not None and len(last) > len(np.unique(run)):
        ends = ends._replace(truncated=ends.truncated | stops, ended=ends.ended | stops)
    if episode_end == "terminated" and steps.episodic:
        unmarked = last[~ends.ended[last]]
        ends = ends._replace(terminated=ends.with_terminations(unmarked).terminated)
    if episode_end is None and steps.episodic and not {"terminated", "ended"} & set(parser.roles):
        ends = terminations.assume_ends(
            parser, evidence.states, evidence.ahead, ends, last, lengths
        )
    if parser.options.autoreset == "same_step":
        outcomes.lost[last[~stops[last]]] = True
    outcomes = outcomes._replace(ends=ends)
    if not steps.episodic or discount == 0:
        return outcomes
    return time_limits.resolve_clock(evidence, episodes, outcomes, has_horizon or discount == 1)


def _check_cells(parser: ParserState, steps: Steps, action: np.ndarray, reward: np.ndarray) -> None:
    """Refuse a step with no action or reward. Report a reward with no step, or a row of totals."""
    source, roles, options, ends = parser.source, parser.roles, parser.options, steps.ends
    has_action, has_reward = (
        np.bincount(rows[~ends.final], minlength=len(rows)) > 0
        for rows in (steps.action_row, steps.reward_row)
    )
    source.numbers(roles["reward"][0], has_reward)
    if not options.late and options.autoreset != "next_step" and "episode" not in roles:
        # With nothing to show that an episode ends there, an empty row is a mistake.
        has_action[steps.follower[(steps.follower >= 0) & ~ends.ended]] = True
    refuse_missing_actions(parser, (action < 0) & has_action)
    # With late rewards or actions, a run's first or last row may hold the reward of a partial step.
    group = steps.group[steps.order]
    if np.sum(steps.follower < 0) <= len(np.unique(group)):  # The groups are episodes, not runs.
        group = 0 * group
    if options.reward_row == "next":
        has_reward[steps.order[np.diff(group, prepend=-1) != 0]] = True
    elif options.late:
        has_reward[steps.order[np.diff(group, append=-1) != 0]] = True
    if len(lost := np.flatnonzero((reward != 0) & ~has_reward)):
        message = f"{parser.describe_rows(lost)} have rewards that belong to no step"
        if options.reward_row and options.autoreset:
            parser.notes.append(f"{message}, and were left out.")
        else:
            parser.ambiguities.append(
                f"{message}. Set both reward_row (--reward-row) and autoreset (--autoreset)."
            )
    lone = len(action) > 3 and (action == action[-1]).sum() == 1
    lone &= not parser.is_specified("valid")
    if lone and np.count_nonzero(reward) > 2 and np.isclose(reward[-1], reward[:-1].sum()):
        parser.ambiguities.append(
            f"The last row, at {source.locate_row(len(action) - 1)}, has an action of its own "
            "and the sum of the other rewards. If it is a total, drop it; if it is a step, set "
            f"{none_option('valid')}."
        )


def _report_missing_state(parser: ParserState) -> None:
    """Report that no column is named as the state, which is ambiguous if one could be it.

    Dates and columns that always rise, such as row numbers, are not candidates.
    """
    message = "No column is named as the state"
    names = [x.name for x in parser.unmapped if not (np.diff(x.values) > 0).all()]
    names += [
        x for x in parser.unused if x not in parser.source.columns or not parser.source.is_scalar(x)
    ]
    if not names:
        return parser.notes.append(f"{message}, so all rows were read as sharing one.")
    parser.ambiguities.append(
        f"{message}. If the actions were chosen by {listed(names)}, name the state with "
        f"{option('state')}; if not, set {none_option('state')}."
    )
