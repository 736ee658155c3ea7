"""Turn a policy's answer for a state into probabilities, for both `collect` and `evaluate`.

An answer is an action, one probability for each action, or a dict from action to probability.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import pandas as pd

from jaxstab.log_io import side_files
from jaxstab.log_io.source import Source, is_whole, label
from jaxstab.ope.policies import pairing

# Probabilities that were rounded to two places still sum to within this of 1.
_ROUNDING = 0.0201


def probabilities(
    answers: Sequence[Any], actions: np.ndarray, where: Callable[[int], str]
) -> np.ndarray:
    """Return probabilities [answers, actions], without any weight on actions not in `actions`.

    `where(i)` names answer i's state in an error.

    >>> probabilities([{"b": 0.5, "c": 0.5}, "a"], np.array(["a", "b"]), str).tolist()
    [[0.0, 0.5], [1.0, 0.0]]
    """
    given = [dict(x) if _is_labeled(x) else x for x in answers]
    shapes = [() if isinstance(x, Mapping) else np.shape(x) for x in given]
    for i, shape in enumerate(shapes):
        if given[i] is None or len(shape) > 1 or shape != shapes[0]:
            raise ValueError(
                "The policy must give an action, one probability for each action, or a dict from "
                f"action to probability, always in one form, but it gave {given[i]!r} {where(i)}."
            )
    if shapes[0]:
        values = normalized(np.array(given, float), where)
        return values[:, pairing.by_position(values.shape[1], actions)]
    given = [x if isinstance(x, Mapping) else {np.asarray(x).item(): 1} for x in given]
    entries = [(i, key, chance) for i, x in enumerate(given) for key, chance in x.items()]
    row, keys, action_probabilities = zip(*entries, strict=True) if entries else ((), (), ())
    owner, chance = np.array(row, int), np.array(action_probabilities, float)
    signed = [np.bincount(owner, f(chance, 0), len(given)) for f in (np.maximum, np.minimum)]
    normalized(np.stack(signed, 1), where)
    position = {action: j for j, action in enumerate(actions)}
    # False and True, as from `state > 0`, stand for the actions 0 and 1.
    position = {str(x): position.get(str(int(x)), -1) for x in (False, True)} | position
    index = {key: position.get(label(key), -1) for key in set(keys)}
    action = np.array([index[key] for key in keys], int)
    table = np.zeros((len(given), len(actions)))
    np.add.at(table, (owner, action), chance / signed[0][owner] * (action >= 0))
    return table


def normalized(values: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    """Rescale each row to sum to 1. Raise unless it is a distribution up to rounding."""
    total = values.sum(1)
    if not (good := (values >= 0).all(1) & (np.abs(total - 1) <= _ROUNDING)).all():
        i = int(good.argmin())
        fault = "include a negative number" if values[i].min() < 0 else f"sum to {total[i]:.6g}"
        raise ValueError(f"The policy's probabilities {where(i)} {fault}; they must sum to 1.")
    return values / total[:, None]


def lookup(table: Any, actions: np.ndarray) -> Callable[[Any], Any]:
    """Wrap a table as a function from a state (an id or a tuple) to its answer, or to None.

    The table is a dict, a Series, an array, or a DataFrame with a column for each action.
    """
    if isinstance(table, pd.DataFrame):
        table = _by_row(table, actions)
    if isinstance(table, Mapping | pd.Series):
        rows = {_key(state): answer for state, answer in table.items()}
        return lambda state: rows.get(_key(state))
    array = np.asarray(table)

    def row(state: Any) -> Any:
        cells = state if isinstance(state, tuple) else (state,)
        ids = [label(int(x) if isinstance(x, bool | np.bool_) else x) for x in cells]
        inside = [is_whole(x) and 0 <= int(x) < n for x, n in zip(ids, array.shape, strict=False)]
        return array[*map(int, ids)] if sum(inside) == len(ids) else None

    return row


def is_long(
    policy: object, actions: np.ndarray
) -> TypeGuard[str | os.PathLike[str] | pd.DataFrame]:
    """Whether `policy` is a file, or a DataFrame in long format: a row for each pair."""
    if not isinstance(policy, pd.DataFrame):
        return isinstance(policy, str | os.PathLike)
    # A column "a" holds the actions, unless it holds the probabilities of an action of that name.
    of_actions = set(map(label, policy.select_dtypes("number").columns)) & set(actions)
    others = set(map(label, policy.columns)) - of_actions
    return any(side_files.has_column(others, role) for role in ("action", "probability"))


def listed(
    source: Source, states: np.ndarray | None, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a long table's states, actions and probabilities.

    Without a column of probabilities, each state must have one row, which gets probability 1.
    """
    state, action = side_files.columns_of(source, "state", "action")
    ids = side_files.ids(source, state, states), side_files.ids(source, action, actions)
    probability = np.ones(len(ids[0]))
    if side_files.has_column(source.columns, "probability") or pd.Index(ids[0]).has_duplicates:
        chance = side_files.columns_of(source, "state", "action", "probability")[2]
        probability = side_files.probabilities(source, chance)
    if (again := pd.MultiIndex.from_arrays(ids).duplicated()).any():
        source.refuse(action, again, "which its state lists twice")
    return *ids, probability


def _by_row(frame: pd.DataFrame, actions: np.ndarray) -> dict[Any, Any]:
    """Return {state: {action: probability}}. States are the column `state`, or else the index."""
    others = [name for name in frame.columns if label(name) not in set(actions)]
    if named := [name for name in others if side_files.has_column([str(name)], "state")]:
        frame = frame.set_index(named[0])
    names = [*map(label, frame.columns)]
    if frame.index.has_duplicates or len(frame.select_dtypes(["number", "bool"]).T) < len(names):
        raise ValueError(
            "A DataFrame of a policy must have the columns state and action, or else one row for "
            f"each state and a column of probabilities for each action; it has {', '.join(names)}."
        )
    column = pairing.by_name(names, actions)
    if column is None:
        if not all(map(is_whole, actions)) and not isinstance(frame.columns, pd.RangeIndex):
            raise ValueError(
                f"The policy's columns {', '.join(names)} do not name the actions "
                f"{', '.join(actions[:12])}: name each column after its action."
            )
        column = pairing.by_position(len(names), actions)
    taken = dict(zip(column, actions, strict=True))
    keys = [taken.get(j, f"the column {name}") for j, name in enumerate(names)]
    rows = zip(frame.index, frame.to_numpy(float), strict=True)
    return {state: dict(zip(keys, probabilities, strict=True)) for state, probabilities in rows}


def _key(state: Any) -> Any:
    return state if isinstance(state, tuple) else label(state)


def _is_labeled(answer: object) -> bool:
    return isinstance(answer, pd.Series) and not isinstance(answer.index, pd.RangeIndex)
