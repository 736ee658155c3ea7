"""The deterministic parser: from a table and its resolved conventions to transitions."""

from typing import NamedTuple

import numpy as np

from jaxstab.log_io.columns import option
from jaxstab.log_io.ends import Ends
from jaxstab.log_io.log import Log
from jaxstab.log_io.options import setting
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.states import States


class Links(NamedTuple):
    """Which rows are consecutive in an episode.

    Attributes:
        ends: Each row's flags, after `autoreset`.
        group: A number for each row's combination of a run and an episode id.
        order: The rows, group by group.
        cut: Whether an episode ends between `order[i]` and `order[i + 1]`.
        late_row: The row with each row's late action or reward, if that may be across an end.
    """

    ends: Ends
    group: np.ndarray
    order: np.ndarray
    cut: np.ndarray
    late_row: np.ndarray | None

    def get_followers(self) -> np.ndarray:
        """The next row of each row's episode, or -1."""
        follower = np.full(len(self.order), -1)
        follower[self.order[:-1][~self.cut]] = self.order[1:][~self.cut]
        return follower

    def is_episodic(self, parser: ParserState) -> bool:
        """False if the rows are one unbroken run, or unrelated."""
        return bool("episode" in parser.roles or self.ends.ended.any() or self.cut.any())


class Steps(NamedTuple):
    """The source's rows as steps. The first fields are as in `Links`.

    Attributes:
        ends: The flags of each row's step, and whether the row is final.
        action_row, reward_row: The row that holds each row's action, and its reward.
    """

    ends: Ends
    group: np.ndarray
    order: np.ndarray
    follower: np.ndarray
    episodic: bool
    action_row: np.ndarray
    reward_row: np.ndarray


class Episodes(NamedTuple):
    """How the source's rows make up episodes, leaving out the final rows.

    Attributes:
        order: The rows, episode by episode.
        inner: For each row, whether another transition of its episode comes after it.
        lengths: Each episode's number of transitions.
        first, last: Each episode's first row, and its last.
    """

    order: np.ndarray
    inner: np.ndarray
    lengths: np.ndarray
    first: np.ndarray
    last: np.ndarray


class Outcomes(NamedTuple):
    """How each row's step ends.

    Attributes:
        ends: The flags, with terminations and time limits told apart.
        lost: Marks the rows whose logged next state is not the one that their step reached.
        discount, ended_by_clock: As in `Log`.
    """

    ends: Ends
    lost: np.ndarray
    discount: np.ndarray | None = None
    ended_by_clock: np.ndarray | None = None


def get_next_rows(
    parser: ParserState, group: np.ndarray, order: np.ndarray, across: bool
) -> np.ndarray:
    """The next row of each row's group, or -1.

    With `across`, a group also leads to the next one, if they adjoin in the file and share a run.
    """
    before, after = order[:-1], order[1:]
    together = group[before] == group[after]
    if across:
        same_run = True if parser.run is None else parser.run[before] == parser.run[after]
        together |= (np.abs(after - before) == 1) & same_run
    later = np.full(len(order), -1)
    later[before[together]] = after[together]
    return later


def logged_next(
    parser: ParserState, last: np.ndarray, group: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """The row that each row's environment logged next, or -1. `last` marks episodes' last rows."""
    within = get_next_rows(parser, group, order, across=False)
    # A group is an environment if it goes on after an end, and otherwise an episode.
    return within if (within[last] >= 0).any() else get_next_rows(parser, group, order, across=True)


def find_rows_after_ends(
    parser: ParserState, ended: np.ndarray, group: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """The rows that their environment logged straight after an end."""
    later = logged_next(parser, ended, group, order)[ended]
    opens = np.diff(group[order], prepend=-1) != 0
    first = order[opens]
    if 2 * np.sum(later >= 0) >= min(len(later), len(first)):
        return later[later >= 0]
    # Episodes are interleaved, so take each that starts after the log's first end to follow an end.
    return first[first > ended.argmax()] if parser.run is None else first[:0]


def _apply_autoreset(
    parser: ParserState, ends: Ends, reward: np.ndarray, group: np.ndarray, order: np.ndarray
) -> tuple[Ends, np.ndarray | None]:
    """Apply `autoreset`. Return the new flags, and the row with each row's late action or reward.

    That row may be in the next episode. The second result is None if nothing is read across an end.
    """
    options, later, resets = parser.options, None, order[:0]
    late_flags = options.reward_row == "next"
    if options.autoreset == "next_step":
        if not (options.late or {"terminated", "truncated", "ended"} & set(parser.roles)):
            raise ValueError(
                f"With {setting('autoreset', 'next_step')} the row after each end is a reset, but "
                f"{parser.source.name} has no end flag: name one with {option('terminated')}."
            )
        resets = find_rows_after_ends(parser, ends.ended, group, order)
        # Flags that are late like the rewards already mark the final rows.
        if not len(resets) or (late_flags and not reward[resets].any()):
            return ends, None
        late_flags = False
    elif options.autoreset != "same_step":
        return ends, None
    if options.late:
        later = _find_late_rows(parser, ends.ended, group, order, late_flags)
        rows = later if late_flags else np.arange(len(later))
        terminated, truncated, ended = (x[rows] & (later >= 0) for x in ends[:3])
        ends = Ends(terminated, truncated, ended, later < 0)
    final = ends.final.copy()
    final[resets] = True
    return ends._replace(final=final), later


def _find_late_rows(
    parser: ParserState, ended: np.ndarray, group: np.ndarray, order: np.ndarray, late_flags: bool
) -> np.ndarray:
    """The row that each row's environment logged next, which holds its late parts, or -1."""
    within = get_next_rows(parser, group, order, across=False)
    # The groups are environments if a step that ends an episode is followed by a row of its group.
    if (ended[within] if late_flags else ended)[within >= 0].any():
        return within
    later = get_next_rows(parser, group, order, across=True)
    if ended.any() and parser.run is None and np.sum(later < 0) > 1:
        raise ValueError(
            f"With {setting('autoreset', parser.options.autoreset)} an episode's last step is "
            f"completed by the next episode's row, but those of {parser.source.name} are "
            f"interleaved: name the column of the environment with {option('episode')}."
        )
    return later


def link_rows(
    parser: ParserState, ends: Ends, reward: np.ndarray, group: np.ndarray, order: np.ndarray
) -> Links:
    """Apply `autoreset`, and cut the ordered rows wherever a group changes or a flag is set."""
    ends, late_row = _apply_autoreset(parser, ends, reward, group, order)
    before, after = order[:-1], order[1:]
    cut = (group[before] != group[after]) | ends.final[before]
    cut |= ends.ended[before] & ~ends.final[after]
    return Links(ends, group, order, cut, late_row)


def align_steps(parser: ParserState, links: Links) -> Steps:
    """Apply the late conventions, and copy a final row's flags to the step that leads to it."""
    options, same_row = parser.options, np.arange(len(links.order))
    ends, later, follower = links.ends, links.late_row, links.get_followers()
    if options.late and later is None:
        ends, later = ends._replace(final=follower < 0), follower
    closing = (follower >= 0) & ends.final[follower] & ~ends.final
    terminated, truncated, ended = (x | (closing & x[follower]) for x in ends[:3])
    if "ended" in parser.roles and "terminated" not in parser.roles:
        terminated = ended & ~truncated
    action_row, reward_row = (
        later if later is not None and stated == "next" else same_row
        for stated in (options.action_row, options.reward_row)
    )
    ends = Ends(terminated, truncated, ended, ends.final)
    return Steps(
        ends, links.group, links.order, follower, links.is_episodic(parser), action_row, reward_row
    )


def split_episodes(parser: ParserState, steps: Steps) -> Episodes:
    """Group the steps into episodes."""
    final, follower = steps.ends.final, steps.follower
    if final.all():
        raise ValueError(f"{parser.source.name} has final observations, but no transitions.")
    order = steps.order[~final[steps.order]]
    inner = ~final & (follower >= 0) & ~final[follower]
    closes = np.flatnonzero(~inner[order])
    lengths = np.diff(closes, prepend=-1)
    return Episodes(order, inner, lengths, first=order[closes - lengths + 1], last=order[closes])


def get_next_states(states: States, steps: Steps) -> np.ndarray:
    """Each row's logged next state or -1, from the next-state column or else from the next row."""
    if states.following is None:
        return np.where(steps.follower >= 0, states.current[steps.follower], -1)
    return states.following


class ResolvedLog(NamedTuple):
    """A table, and all that the parser needs to know about it.

    `action` and `reward` are those of each row's step, and `action` indexes `actions`.
    """

    parser: ParserState
    states: States
    actions: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    steps: Steps
    episodes: Episodes
    outcomes: Outcomes


def parse_log(resolved: ResolvedLog) -> Log:
    """The transitions of a log whose conventions are resolved."""
    parser, states, actions, action, reward, steps, episodes, outcomes = resolved
    ends, next_state = outcomes.ends, get_next_states(states, steps)
    if states.following is not None:
        next_state = np.where(ends.terminated | ends.final, -1, next_state)
        missing = (next_state < 0) & ~(ends.terminated | ends.final | outcomes.lost)
        if missing.any() and states.values.ndim > 1 and states.cells is None:
            parser.source.vectors(parser.roles["next_state"], missing)  # Names the column at fault.
        parser.source.refuse(parser.roles["next_state"][0], missing, "where a state is needed")
    next_state = np.where(outcomes.lost, -1, next_state)
    chained = episodes.inner & states.same(next_state, states.current[steps.follower])

    row, position = np.flatnonzero(~ends.final), np.cumsum(~ends.final) - 1
    # The action beside a final observation means nothing.
    taken, action = np.unique(action[row], return_inverse=True)
    episode = np.empty(len(row), int)
    episode[position[episodes.order]] = np.repeat(np.arange(len(episodes.first)), episodes.lengths)
    return Log(
        states=states.values,
        state=states.current[row],
        next_state=next_state[row],
        actions=actions[taken],
        action=action,
        reward=reward[row],
        terminated=ends.terminated[row],
        truncated=(ends.truncated & ~ends.terminated)[row],
        successor=np.where(chained, position[steps.follower], -1)[row],
        episode=episode if steps.episodic else None,
        starts=position[episodes.first] if steps.episodic else np.arange(len(row)),
        row=row,
        cells=states.cells,
        discount=None if outcomes.discount is None else outcomes.discount[row],
        ended_by_clock=None if outcomes.ended_by_clock is None else outcomes.ended_by_clock[row],
    )
