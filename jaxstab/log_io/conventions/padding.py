"""Rows that only fill episodes up to one length."""

from collections.abc import Iterator

import numpy as np

from jaxstab.log_io.actions import read_actions
from jaxstab.log_io.columns import none_option, option
from jaxstab.log_io.ends import END_ROLES, Ends, get_episode_codes, get_flagged_rows
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.states import States


def drop_padding(parser: ParserState) -> None:
    """Drop the rows that only fill episodes up to one length, after their ends."""
    source, roles, ended = parser.source, parser.roles, get_flagged_rows(parser)
    if not ended.any() or parser.is_disabled("episode"):
        return
    for name, group in _find_groupings(parser, ended):
        order = np.argsort(group, kind="stable")
        opens = np.r_[True, np.diff(group[order]) != 0]
        ends_before = np.cumsum(ended[order]) - ended[order]
        after = ends_before > np.maximum.accumulate(np.where(opens, ends_before, 0))
        tail = order[after]
        if not len(tail) or ended[order[~after]].all():
            continue
        action = read_actions(parser).code[tail]
        single = not (after[1:] & after[:-1]).any()
        if single and (parser.options.autoreset == "next_step" or (action < 0).all()):
            continue  # Each holds its episode's final observation.
        stays_on = ended[tail].all()
        filled = np.ptp(np.bincount(group)) == 0 and np.ptp(action) == 0
        if not stays_on and (ended[tail].any() or not filled):
            continue
        evidence = (
            f"{parser.describe_rows(tail)} come after the end of their episode in column {name!r}"
        )
        if not source.numbers(roles["reward"][0], False)[tail].any():
            parser.notes.append(f"{evidence} and have no reward. They were dropped as padding.")
            return parser.keep_rows(np.sort(order[~after]))
        if stays_on:
            return parser.ambiguities.append(
                f"{evidence}, with the end flag still on. Some have rewards. If they are padding, "
                f"mark the other rows in a column and name it with {option('valid')}. If each is "
                f"an episode of one step, set {none_option('episode')}."
            )


def _find_groupings(parser: ParserState, ended: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and row groups of the episode column, or else of each possible substitute."""
    if "episode" in parser.roles:
        yield parser.roles["episode"][0], get_episode_codes(parser)
    elif (ended[1:] & ended[:-1]).any() and not ended.all():
        for column in (column for column in parser.unmapped if column.kind in ("whole", "text")):
            change = np.diff(column.values)
            opens = np.r_[False, change != (1 if (change == 1).mean() > 0.6 else 0)]
            if opens.sum() > 1 and ended[np.flatnonzero(opens) - 1].all():
                yield column.name, np.cumsum(opens)


def check_repeated_flags(
    parser: ParserState, states: States, ends: Ends, reward: np.ndarray
) -> None:
    """Report an end flag that stays on, where no column says which rows are one episode."""
    again = np.flatnonzero(ends.ended[1:] & ends.ended[:-1] & ~ends.final[1:]) + 1
    opens = np.flatnonzero(~ends.ended & np.r_[True, ends.ended[:-1]])
    again = again[reward[again] == 0]
    if len(again) < 3 or not len(opens) or parser.is_disabled("episode"):
        return
    state, before = states.current[again], states.current[again - 1]
    still = states.same(state, state[:1]).all() or states.same(state, before).all()
    apart = not states.same(states.current[opens], state[:1]).any()
    if (still and apart) or (len(opens) > 4 and np.gcd.reduce(opens) > 2):
        name = next(parser.roles[role][0] for role in END_ROLES if role in parser.roles)
        parser.ambiguities.append(
            f"The end flag {name!r} stays on for {len(again):,} rows with no reward, the first at "
            f"{parser.locate_first(again)}. If they are padding, drop them or name the episode "
            f"with {option('episode')}. If each is an episode of one step, set "
            f"{none_option('episode')}."
        )
