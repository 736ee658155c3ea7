"""Boundaries between rows, and breaks: where a row's next state is not the next row's state."""

import dataclasses

import numpy as np

from jaxstab.log_io.columns import listed, none_option, option
from jaxstab.log_io.conventions.matching import StateMatcher
from jaxstab.log_io.ends import Ends
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.states import States

BOUNDARY_SIGNIFICANCE = 1e-3
_SAMPLE = 20_000


@dataclasses.dataclass(frozen=True)
class RowBoundaries:
    """The gaps between consecutive rows: gap i lies between `order[i]` and `order[i + 1]`.

    `known` marks the gaps at which an episode is known to end. `broken` marks other gaps at which
    a row's next state is not the next row's state: none in a log without next states.
    """

    states: States
    order: np.ndarray
    known: np.ndarray
    broken: np.ndarray

    def restarts(self, gaps: np.ndarray, outermost: bool = False) -> bool:
        """Whether the states after these gaps look like first states.

        Half of them define a region, which must hold the other half and the log's first state, and
        be too small for that to be chance. `outermost` (see `Proposal`) counts as four more gaps.
        """
        states, order = self.states, self.order
        after = states.current[order[gaps[:_SAMPLE] + 1]]
        if len(after) < 4:
            return False
        seen, held_out = after[::2], after[1::2]

        def inside(index: np.ndarray) -> float:
            if states.values.ndim == 1:
                return np.isin(index, seen).mean()
            low, high = states.values[seen].min(0), states.values[seen].max(0)
            distance = np.abs(states.values[index] - (low + high) / 2)
            return (distance <= 0.75 * (high - low) + 1e-9).all(1).mean()

        rate = inside(states.current[order[:_SAMPLE]])
        rare = rate < 0.75 and rate ** (len(after) + 4 * outermost) < BOUNDARY_SIGNIFICANCE
        return rare and inside(held_out) >= 0.9 and inside(states.current[order[:1]]) == 1


def end_at_sink_states(parser: ParserState, states: States, ends: Ends, order: np.ndarray) -> Ends:
    """In a log with no ends, end an episode at each row that leads to a state that no row leaves.

    If there are breaks elsewhere too, the ends are not added, and there may be an ambiguity.
    """
    if states.following is None or parser.is_specified("terminated", "ended"):
        return ends
    broken = ~states.same(states.following[order[:-1]], states.current[order[1:]])
    if broken.sum() < 2 or broken.all() or not (matcher := StateMatcher(states)).discrete:
        return ends
    sink = ~np.isin(matcher.key(states.following), matcher.key(states.current))
    sink &= states.following >= 0
    stray = np.sum(broken & ~sink[order[:-1]])
    if sink.sum() < 2 or stray > np.sum(~broken):
        return ends
    found = f"{parser.describe_rows(np.flatnonzero(sink))} lead to a state that no row leaves"
    if stray:
        parser.ambiguities.append(
            f"{found}, but the log has no ends, and other rows break off too. Mark its "
            f"episodes with {option('episode')} or {option('terminated')}; if it has none, set "
            f"{none_option('terminated')}."
        )
        return ends
    parser.notes.append(
        f"{found}, and all the others to the next row, so episodes were ended there. If that is "
        f"wrong, set {none_option('terminated')}."
    )
    # Episodes of one length may have met a time limit, with the step in their state.
    lengths = np.diff(np.flatnonzero(sink[order]), prepend=-1)
    if np.ptp(lengths) or parser.options.episode_end == "terminated":
        return ends.with_terminations(sink)
    return ends._replace(truncated=sink, ended=sink)


def _are_unmarked_ends(boundaries: RowBoundaries) -> bool:
    """Whether episodes seem to start again at the breaks, and not at a time limit."""
    states, broken = boundaries.states, boundaries.broken
    if states.following is None or 2 * broken.sum() > len(broken):
        return False
    gaps, ends = np.flatnonzero(broken), np.flatnonzero(broken | boundaries.known)
    # A time limit reached in a first state leaves no break, so lengths may be multiples of it.
    lengths = np.diff(ends)[broken[ends[1:]]]
    if np.gcd.reduce(lengths) != 1:
        return False
    # A state that no row leaves is worth 0, as after a termination.
    last_rows = boundaries.order[gaps]
    continuing = np.isin(states.following[last_rows], states.current) | (states.values.ndim > 1)
    return bool(continuing.sum() > 1) and boundaries.restarts(gaps)


def report_breaks(
    parser: ParserState, boundaries: RowBoundaries, episodic: bool, bandit: bool, multi_step: bool
) -> None:
    """Report breaks between consecutive rows, or that the log was assumed to be one run.

    A few breaks within episodes get a note, as lost rows or unmarked time limits. Many make the
    first states ambiguous, unless the rows are `multi_step`, and so overlap.
    """
    breaks = boundaries.order[:-1][boundaries.broken]
    stated = parser.is_specified("terminated", "ended") or parser.options.episode_end == "truncated"
    search = not bandit and not parser.is_disabled("episode")
    if search and not stated and _are_unmarked_ends(boundaries):
        parser.ambiguities.append(
            f"After {parser.describe_rows(breaks)} the log jumps from their next state to what "
            "looks like a first state. If episodes terminate there, add a flag and name it with "
            f"{option('terminated')}; if not, set {none_option('terminated')}."
        )
    elif episodic and len(breaks) and not multi_step:
        link_count = np.sum(~boundaries.known)
        many = len(breaks) > max(2, link_count / 4) and not parser.is_disabled("time")
        # Out of order, only a flag tells a time limit from a termination.
        many &= parser.uses_starts or "truncated" not in parser.roles
        (parser.ambiguities if many else parser.notes).append(
            f"{parser.describe_rows(breaks)} end in a state other than the next row's, with no end "
            "of episode between. If the rows are shuffled or a time limit is unmarked, the "
            f"episodes' first states are wrong: see {option('episode')} and {option('time')}."
            + (f" If they are right, or do not matter, set {none_option('time')}." if many else "")
        )
    elif search and not episodic and boundaries.states.following is None:
        names = listed([column.name for column in parser.unmapped if column.kind != "date"])
        parser.notes.append(
            "No column is named as marking episodes, so the rows were read as one unbroken run. If "
            f"{f'one of {names} marks them' if names else 'a column does'}, name it with "
            f"{option('episode')} or {option('terminated')}."
        )


def check_self_loops(
    parser: ParserState, states: States, before: np.ndarray, after: np.ndarray
) -> None:
    """Raise if next states only repeat the states. `before` and `after` are consecutive rows."""
    if states.following is None or "next_state" in parser.given:
        return
    state, next_state = states.current[before], states.following[before]
    # The first rows rule out nearly every log, at little cost.
    if not all(states.same(state[:size], next_state[:size]).all() for size in (100, None)):
        return
    if np.sum(~states.same(state, states.current[after])) > 2:
        raise ValueError(
            f"In {parser.source.name} each next state equals the state of its row, though the "
            "state changes from row to row: one array may have been saved as both. To take next "
            f"states from the following rows, set {none_option('next_state')}. If they are right, "
            f"name their column with {option('next_state')}."
        )
