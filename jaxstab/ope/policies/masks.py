"""Which actions are legal in the states of a log."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxstab.log_io.columns import find
from jaxstab.log_io.log import Log
from jaxstab.log_io.source import Source
from jaxstab.ope.policies import pairing

LegalLike = str | Sequence[str] | None


class Masks(NamedTuple):
    """The legal actions at each transition's state, and at its next state."""

    legal: np.ndarray
    next_legal: np.ndarray


def get_mask_columns(legal: LegalLike) -> list[str]:
    """The columns of the log that `from_log`'s `legal` names."""
    names = [] if legal is None else [legal] if isinstance(legal, str) else list(legal)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"legal must be 'logged' or the names of columns, got {legal!r}.")
    return [] if names == ["logged"] else names


def read_masks(legal: LegalLike, source: Source, log: Log) -> Masks | None:
    """Read the masks that `legal` describes. A next state takes the mask of the successor row.

    Without a successor, an id gets the union of its rows' masks. A numeric state, or an id with no
    rows, allows every action.
    """
    if legal is None:
        return None
    names, ids = get_mask_columns(legal), log.states.ndim == 1
    if not names and not ids:
        raise ValueError(
            "legal='logged' needs states that are ids, and these are numbers: name the columns "
            "that hold each row's mask."
        )
    by_row = (
        _from_columns(names, source, log)
        if names
        else np.eye(len(log.actions), dtype=bool)[log.action]
    )
    if not ids:
        return Masks(by_row, by_row[log.successor] | (log.successor < 0)[:, None])
    by_state = np.zeros((len(log.states), len(log.actions)), bool)
    np.logical_or.at(by_state, log.state, by_row)
    by_state |= ~by_state.any(1, keepdims=True)
    if not names:
        return Masks(by_state[log.state], by_state[log.next_state])
    follows = (log.successor >= 0)[:, None]
    return Masks(by_row, np.where(follows, by_row[log.successor], by_state[log.next_state]))


def _from_columns(names: list[str], source: Source, log: Log) -> np.ndarray:
    """Read each row's mask from a column of lists, or from a column for each action."""
    names = [find(name, list(source.columns), source.name) for name in names]
    needed = np.isin(np.arange(len(source)), log.row)
    flags = [source.flags(x, needed) for x in names] if all(map(source.is_scalar, names)) else None
    values = (source.vectors(names, needed) if flags is None else np.stack(flags, 1))[log.row]
    named = pairing.by_name(names, log.actions) if len(names) == values.shape[1] > 1 else None
    if named is None and values.shape[1] < len(log.actions):
        raise ValueError(
            f"legal gives {values.shape[1]} flags in each row, and the log has "
            f"{len(log.actions)} actions."
        )
    column = pairing.by_position(values.shape[1], log.actions) if named is None else named
    legal = (values[:, column] == 1) & (column >= 0)
    faults = {
        "is not made of 0 and 1": ~np.isin(values, (0, 1)).all(1),
        "does not allow the logged action": ~legal[np.arange(len(legal)), log.action],
    }
    for fault, rows in faults.items():
        if rows.any():
            raise ValueError(
                f"At {source.locate_row(log.row[rows.argmax()])} of {source.name}, the mask of "
                f"legal actions {fault}."
            )
    return legal
