"""Which ends of episodes are terminations, by the flags and the unused columns."""

from collections.abc import Iterator

import numpy as np

from jaxstab.log_io.columns import is_usual, none_option, option
from jaxstab.log_io.ends import GYM_LIMIT, Ends
from jaxstab.log_io.parser_state import BACKUP_NAMES, ParserState, UnmappedColumn
from jaxstab.log_io.states import States
from jaxstab.numerics.text import counted


def find_terminations(parser: ParserState, ends: Ends, last: np.ndarray) -> Ends:
    """Read terminations from an unused discount or `absorbing` column that marks only last rows."""
    if parser.is_specified("terminated", "ended") or len(last) == len(parser.source):
        return ends
    for column in parser.unmapped:
        if (rows := column.get_terminations()) is not None and rows[last].sum() == rows.sum():
            parser.assign_role(column.name, "terminated")
            parser.notes.append(
                f"The {counted(rows.sum(), 'end')} that {column.name!r} marks were read as "
                "terminations."
            )
            return ends.with_terminations(rows)
    return ends


def resolve_limits(parser: ParserState, ends: Ends, last: np.ndarray, lengths: np.ndarray) -> Ends:
    """Look for time limits among the terminations. `last` has each episode's last row."""
    if "terminated" not in parser.roles or not len(stops := np.flatnonzero(ends.terminated[last])):
        return ends
    flag, limits = parser.roles["terminated"][0], ends.truncated[last]
    if "truncated" in parser.roles and limits.any() and ends.terminated[last][limits].all():
        name, count = parser.roles["truncated"][0], int(limits.sum())
        message = f"{flag!r} is set at all {counted(count, 'time limit')} that {name!r} marks"
        other = f"If those episodes did terminate, set {none_option('truncated')}."
        generic = is_usual(flag, ["done", "isdone"])
        if is_usual(name, GYM_LIMIT) or (generic and count > 1):
            parser.notes.append(f"{message}, so these were not read as terminations. {other}")
            return ends._replace(terminated=ends.terminated & ~ends.truncated)
        if generic or np.ptp(lengths[limits]) == 0:
            parser.ambiguities.append(
                f"{message}. If {flag!r} marks every end, name it with {option('ended')}. {other}"
            )
    elif not parser.is_specified("truncated"):
        longest = lengths[stops] == lengths.max()
        for column, zero, marked in _find_end_markers(parser, last):
            # A discount marks the other ends: it is 0 at all but the time limits.
            if _is_limit(marked[stops] ^ zero, longest) or (
                not longest.all() and _is_limit(marked[stops], longest)
            ):
                parser.ambiguities.append(
                    f"Column {column.name!r} sets apart the episodes that last the full "
                    f"{lengths.max():,} steps, whose ends are flagged as terminations. If they are "
                    f"time limits, name a flag for them with {option('truncated')} and {flag!r} "
                    f"with {option('ended')}; if not, set {none_option('truncated')}."
                )
                break
    return ends


def assume_ends(
    parser: ParserState,
    states: States,
    next_state: np.ndarray,
    ends: Ends,
    last: np.ndarray,
    lengths: np.ndarray,
) -> Ends:
    """In a log with no termination flag, terminate the unflagged last rows that have no next state.

    Those with a next state are taken as time limits. Evidence to the contrary is an ambiguity.
    """
    unmarked = ~ends.ended[last]
    no_next_state = unmarked & (next_state[last] < 0)
    continuing = unmarked & ~no_next_state
    if states.values.ndim == 1:
        continuing &= np.isin(next_state[last], states.current[~ends.final])
    longest = lengths == lengths.max()
    # A limit shows as more episodes of the longest length than of any other. The shorter
    # ones ended for another reason.
    counts = np.bincount(lengths)
    if states.values.ndim > 1 and counts[-1] > 2 * counts[:-1].max(initial=1):
        stopped = continuing & ~longest
        if stopped.sum() > 1 and not any(_find_end_markers(parser, last)):
            parser.notes.append(
                f"No column is named as marking termination. {counts[-1]:,} episodes reach a time "
                f"limit of {lengths.max():,} steps, so the ends of the {stopped.sum():,} shorter "
                "ones were read as terminations. If that is wrong, set episode_end (--episode-end)."
            )
            ends, continuing = ends.with_terminations(last[stopped]), continuing & longest
    markers = {column.name: marked for column, _, marked in _find_end_markers(parser, last)}
    for rows, reading, other in (
        (no_next_state, "terminations", "truncated"),
        (continuing, "time limits, after which rewards go on", "terminated"),
    ):
        if not rows.any():
            continue
        # Any column that marks ends is evidence against time limits. Against terminations, one such
        # as `died` counts only if it separates the longest episodes from the rest.
        names = [
            name
            for name, marked in markers.items()
            if marked[rows].any() and (rows is continuing or not marked[rows].all())
        ]
        decisive = [
            name
            for name in names
            if rows is continuing
            or (
                not longest.all()
                and any(_is_limit(markers[name] ^ x, longest) for x in (False, True))
            )
        ]
        against = [f"column {name!r} marks ends" for name in (decisive or names)[:1]]
        # A time limit gives one length, except to the episode in which the log stops.
        early = int((rows & ~longest).sum()) if rows is continuing else 0
        if early > 1:
            against.append(f"{early:,} of them stop short of the longest, {lengths.max():,} steps")
        though = f", though {' and '.join(against)}" if against else ""
        ambiguous = bool(decisive) or early > 1
        (parser.ambiguities if ambiguous else parser.notes).append(
            "No column is named as marking termination, so the ends of "
            f"{counted(rows.sum(), 'episode')} {'would be' if ambiguous else 'were'} taken as "
            f"{reading}{though}. If that is wrong, name the column with {option('terminated')} or "
            f"set episode_end (--episode-end) to {other!r}."
            + " Setting episode_end either way settles this."
            * ambiguous
        )
    return ends._replace(terminated=ends.with_terminations(last[no_next_state]).terminated)


def _find_end_markers(
    parser: ParserState, last: np.ndarray
) -> Iterator[tuple[UnmappedColumn, bool, np.ndarray]]:
    """Yield each column that marks only last rows, whether by a 0, and its mask over `last`."""
    if len(parser.source) - len(last) < 3:
        return
    for column in parser.unmapped:
        if column.is_step or is_usual(column.name, BACKUP_NAMES):  # `discounts` resolves those.
            continue
        for zero, rows in column.get_flag_masks():
            if (count := rows[last].sum()) > 1 and count == rows.sum():
                yield column, zero, rows[last]


def _is_limit(marked: np.ndarray, longest: np.ndarray) -> bool:
    """Whether a flag is set on the longest episodes, but for a few that terminate there."""
    return marked.sum() > 1 and not marked[~longest].any() and marked[longest].mean() >= 0.8
