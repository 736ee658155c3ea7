"""What the columns with a role say about episodes: their ids, end flags and final rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxstab.log_io.columns import is_usual, option
from jaxstab.log_io.labels import find_sole_text
from jaxstab.log_io.parser_state import ParserState
from jaxstab.numerics.text import counted

END_ROLES = ("terminated", "truncated", "ended")
# Old Gym writes this flag only at a time limit, and sets `done` there too.
GYM_LIMIT = ["timelimittruncated"]


class Ends(NamedTuple):
    """Flags for each row. `ended` marks every end, and `final` a row that only holds a state."""

    terminated: np.ndarray
    truncated: np.ndarray
    ended: np.ndarray
    final: np.ndarray

    def with_terminations(self, rows: np.ndarray) -> "Ends":
        """The same flags, with these rows marked as terminations too."""
        terminated = self.terminated.copy()
        terminated[rows] = True
        return self._replace(terminated=terminated, ended=self.ended | terminated)


def get_episode_codes(parser: ParserState) -> np.ndarray:
    """Each row's group: a number for each combination of a run and an episode id."""
    run = np.zeros(len(parser.source), int) if parser.run is None else parser.run
    if "episode" not in parser.roles:
        return run
    codes, labels = parser.source.ids(name := parser.roles["episode"][0])
    parser.source.refuse(name, (labels == "")[codes], "where an episode is needed")
    if len(labels) > 3 and "episode" not in parser.given and (text := find_sole_text(labels)):
        parser.ambiguities.append(
            f"{text!r} is the only entry in column {name!r} that is not a number. If it is an "
            f"episode, name the column with {option('episode')}; if not, drop its rows."
        )
    codes = pd.factorize(labels)[0][codes]
    return codes if parser.run is None else pd.factorize(run * len(labels) + codes)[0]


def get_flagged_rows(parser: ParserState) -> np.ndarray:
    """The rows in which some end flag is set."""
    flags = [parser.source.flags(parser.roles[x][0], False) for x in END_ROLES if x in parser.roles]
    return np.logical_or.reduce([np.zeros(len(parser.source), bool), *flags])


def read_ends(parser: ParserState, no_action: np.ndarray) -> Ends:
    """The flags of the columns that have a role, and the rows that only hold a state."""
    source, roles = parser.source, parser.roles
    # A row with neither action nor reward may hold the last observation of its episode.
    final = no_action & ("next_state" not in roles)
    if final.any():
        final &= source.blank(roles["reward"][0])
    # If the log starts with such a row, or actions or rewards are late, they hold first states.
    final &= not (final[0] or parser.options.late)
    final |= _find_rlds_final_rows(parser)

    def flags(role: str) -> np.ndarray:
        if role not in roles:
            return np.zeros(len(final), bool)
        return source.flags(roles[role][0], ~final & (not is_usual(roles[role][0], GYM_LIMIT)))

    terminated, truncated, ended = map(flags, END_ROLES)
    if "ended" in roles and "terminated" in roles:
        truncated |= ended & ~terminated
    return Ends(terminated, truncated, ended | terminated | truncated, final)


def _find_rlds_final_rows(parser: ParserState) -> np.ndarray:
    """A mask of RLDS's `is_last` rows, which hold a state and a meaningless action and reward."""
    source, roles = parser.source, parser.roles
    last = [name for name in parser.unused if is_usual(name, ["islast"]) and name in source.columns]
    marked = any(is_usual(name, ["isfirst", "isterminal"]) for name in source.columns)
    if not (last and marked) or "next_state" in roles:
        return np.zeros(len(source), bool)
    final = source.flags(last[0], True)
    parser.assign_role(last[0], "ended")
    parser.notes.append(
        f"As in RLDS, the {counted(final.sum(), 'row')} that {last[0]!r} marks were read as final "
        f"states, and not as transitions. If they are transitions, name it with {option('ended')}."
    )
    return final
