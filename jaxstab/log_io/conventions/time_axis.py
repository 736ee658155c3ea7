"""Which of the two leading axes of a log's arrays is time."""

import dataclasses

import numpy as np

from jaxstab.log_io.actions import resolve_action_type
from jaxstab.log_io.axes import AXIS_ORDERS, Grid
from jaxstab.log_io.conventions.empty_slots import find_zero_rows
from jaxstab.log_io.conventions.matching import StateMatcher
from jaxstab.log_io.conventions.row_order import get_chain_rate
from jaxstab.log_io.ends import get_flagged_rows
from jaxstab.log_io.options import setting
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.states import read_states


def order_by_environment(parser: ParserState, grid: Grid) -> None:
    """Reorder the parser's rows so that each environment is one run, in order of time."""
    rows = np.arange(len(parser.source)).reshape(grid.shape)
    choices = rows.T, rows
    axis: int | None = parser.options.time_axis
    if axis is None:
        axis = _infer_time_axis(parser, grid, choices)
    count, steps = choices[axis].shape
    parser.keep_rows(choices[axis].ravel())
    parser.source = dataclasses.replace(
        parser.source, locate_row=lambda row: f"step {row % steps} of environment {row // steps}"
    )
    if count > 1:
        parser.run = np.repeat(np.arange(count), steps)
        if "episode" not in {*parser.roles, *parser.source.columns}:
            parser.replace_column("episode", parser.run)
            parser.roles["episode"] = ["episode"]


def _infer_time_axis(
    parser: ParserState, grid: Grid, choices: tuple[np.ndarray, np.ndarray]
) -> int:
    """Infer which axis is time. `choices` has the rows as [environment, time] for each answer.

    Along time a row leads to the next, and episodes start in a narrow range of states.
    """
    if grid.shape[0] == 1:
        return 1
    used = ~find_zero_rows(parser)
    if "valid" in parser.roles:
        used = parser.source.flags(parser.roles["valid"][0], True)
    trial, position = parser.clone(), np.cumsum(used) - 1
    trial.keep_rows(np.flatnonzero(used) if used.any() else position)
    resolve_action_type(trial)
    # Continuous actions have a third axis in any library's buffer, so that identifies none.
    is_baselines = grid.from_baselines and (
        not trial.has_continuous_actions or {"timeouts", "episode_starts"} & set(grid.flat.columns)
    )
    states, ended = read_states(trial, None), get_flagged_rows(parser)
    matcher, chains, spreads = StateMatcher(states), [], []
    for runs in choices:
        before, after = runs[:, :-1].ravel(), runs[:, 1:].ravel()
        continuing = used[before] & used[after] & ~ended[before]
        rate = get_chain_rate(states, position[before[continuing]], position[after[continuing]])
        chains.append(rate > 0.9)
        restarts = ended[before] & ~ended[after]
        first = np.concatenate([runs[:, 0], after[restarts]])
        first = first[used[first]]
        spreads.append(matcher.spread(states.current[position[first]]))
    axis = int(np.argmin(spreads))
    if is_baselines and chains[0] >= chains[1]:
        return 0
    if chains[0] != chains[1]:
        axis, reason = int(chains[1]), "along which each row leads to the next"
    elif 2 * spreads[axis] < min(spreads[1 - axis], matcher.spread(states.current)):
        reason = "along which episodes start in like states"
    else:
        raise ValueError(
            f"The arrays have axes of {grid.shape[0]:,} and {grid.shape[1]:,}, and nothing shows "
            f"which is time. If they are {AXIS_ORDERS[0]}, set {setting('time_axis', 0)}; if "
            f"{AXIS_ORDERS[1]}, set {setting('time_axis', 1)}."
        )
    parser.notes.append(
        f"The arrays were read as {AXIS_ORDERS[axis]}, since time is the axis {reason}. If that is "
        f"wrong, set {setting('time_axis', 1 - axis)}."
    )
    return axis
