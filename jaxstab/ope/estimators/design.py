"""Join a log, a policy and features into a design: the data that an algorithm fits."""

import dataclasses

import numpy as np

from jaxstab.data.features import Features
from jaxstab.log_io.source import Source
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.estimators.blocks import BlockDesign, Frame
from jaxstab.ope.estimators.tabular import TabularDesign
from jaxstab.ope.policies.policy import Policy


def kept_transitions(
    estimand: Estimand, policy: Policy, source: Source, masked: bool = False
) -> tuple[np.ndarray, list[str]]:
    """The transitions to fit, and a note on the others. `masked` is as in `lacks_next_step`."""
    log, unknown = estimand.log, lacks_next_step(estimand, policy, masked)
    left_out, reason = dropped(estimand, unknown, np.arange(len(unknown))), "no next state"
    if policy.per_row or masked:
        lacking = "the policy" if policy.per_row else "the legal actions"
        reason = f"no next row to give {lacking} at their next state"
    if left_out.all() or (unknown & (log.next_state >= 0)).mean() > 0.5:
        raise ValueError(
            f"{unknown.sum():,} of the {len(unknown):,} transitions of {source.name} do not "
            f"terminate and have {reason}, which leaves too few to fit."
        )
    if not unknown.any():
        return np.arange(len(unknown)), []
    note = (
        f"Left out of the fit: {unknown.sum():,} of {len(unknown):,} transitions, the first at "
        f"{source.locate_row(log.row[unknown.argmax()])}, which do not terminate and have {reason}."
    )
    if more := left_out.sum() - unknown.sum():
        note += (
            f" So are {more:,} that terminate at the same steps, since keeping only those would "
            "make termination look too likely."
        )
    return np.flatnonzero(~left_out), [note]


def lacks_next_step(estimand: Estimand, policy: Policy, masked: bool = False) -> np.ndarray:
    """Which transitions do not terminate, and cannot be backed up from a next state.

    `masked` says that the legal actions at a next state are known only from the next row.
    """
    log = estimand.log
    unknown = log.successor < 0 if policy.per_row or masked else log.next_state < 0
    return unknown & ~log.terminated & (estimand.discount > 0) & (estimand.horizon != 1)


def dropped(estimand: Estimand, unknown: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A mask of the `rows` to leave out of a fit. `unknown` is from `lacks_next_step`.

    A row that continues needs a next state, and one that terminates does not. Leaving out only the
    first kind would make termination look likelier than it is. So each time step loses the same
    share of both kinds, which at a time limit is all of them.
    """
    log, result = estimand.log, unknown[rows]
    # A single unknown row is just where the recording stopped, whatever its time step.
    if np.count_nonzero(result) > 1:
        step, terminated = estimand.step[rows], log.terminated[rows]
        share = np.bincount(step, result) / np.maximum(np.bincount(step, ~terminated), 1)
        ends = np.flatnonzero(terminated)
        ends = ends[np.lexsort((log.state[rows[ends]], log.action[rows[ends]]))]
        due = np.floor(np.cumsum(share[step[ends]]) + 1e-9)
        result[ends] = np.diff(due, prepend=0) > 0
    return result


def restricted(
    estimand: Estimand, unknown: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For a log of only these `rows`, return the transitions to fit and a mask of the starts.

    `unknown` is from `lacks_next_step`. If the rows hold none of the starts, all are kept.
    """
    present = np.zeros(len(estimand.unit), bool)
    present[rows] = True
    starts = present[estimand.starts.row]
    return rows[~dropped(estimand, unknown, rows)], starts if starts.any() else ~starts


def with_starts(estimand: Estimand, chosen: np.ndarray) -> Estimand:
    """The question with only the `chosen` starts, equally weighted. They must come from rows."""
    starts = estimand.starts
    assert starts.row is not None
    weight = np.full(chosen.sum(), 1 / chosen.sum())
    starts = starts._replace(state=starts.state[chosen], weight=weight, row=starts.row[chosen])
    return dataclasses.replace(estimand, starts=starts)


def tabular(estimand: Estimand, kept: np.ndarray, policy: Policy) -> TabularDesign:
    """The design for states that are ids."""
    table = TabularDesign(estimand, kept, policy)
    if table.target is not None and not table.target.any():
        raise ValueError(
            "The policy never takes an action that the log holds for the same state; the log's "
            f"actions are {', '.join(map(repr, estimand.log.actions[:12]))}."
        )
    return table


def linear(
    estimand: Estimand,
    kept: np.ndarray,
    policy: Policy,
    basis: Features,
    frame: Frame | None = None,
) -> BlockDesign:
    """The design for numeric states."""
    return BlockDesign(estimand, kept, basis, *row_policies(estimand, kept, policy), frame)


def row_policies(
    estimand: Estimand, kept: np.ndarray, policy: Policy
) -> tuple[np.ndarray, np.ndarray]:
    """The policy at each numeric next state (zeros after a termination), and at each start."""
    log, starts = estimand.log, estimand.starts
    index, first = log.next_state[kept], starts.state
    if policy.per_row:
        if starts.row is None and policy.at_starts is None:
            raise ValueError(
                f"The policy ({policy.name}) is known only at the log's own rows, and not at the "
                "given starts: give it as a function, or use start='uniform'."
            )
        index, first = log.successor[kept], kept[:0] if starts.row is None else starts.row
    going = ~log.terminated[kept] & (index >= 0)
    table = policy.table
    if table is None:
        table, index, first = np.eye(len(log.actions)), log.action[index], log.action[first]
    next_policy, start_policy = table[index] * going[:, None], table[first]
    if policy.at_starts is not None:
        start_policy = policy.at_starts
    if (lost := 1 - np.r_[next_policy.sum(1)[going], start_policy.sum(1)].min()) > 1e-6:
        raise ValueError(
            f"The policy puts a weight of up to {lost:.3g} on actions that the log never takes, "
            "whose values cannot be estimated."
        )
    return next_policy, start_policy
