"""Which of a policy's columns, or of its entries, belongs to which action."""

import re
from collections.abc import Sequence

import numpy as np

from jaxstab.log_io.source import is_whole


def by_position(width: int, actions: np.ndarray) -> np.ndarray:
    """Return each action's index in a vector of `width` probabilities.

    Actions that are all whole numbers from 0 to `width - 1` are the indices. Otherwise entry j is
    the j-th action in sorted order.
    """
    if all(is_whole(action) and 0 <= int(action) < width for action in actions):
        return actions.astype(int)
    if width != len(actions):
        raise ValueError(
            f"The policy gives {width} probabilities for each state, but there are the "
            f"{len(actions)} actions {', '.join(map(repr, actions[:12]))}."
        )
    return np.arange(width)


def by_name(names: Sequence[str], actions: np.ndarray) -> np.ndarray | None:
    """Each action's column, or -1 if it has none; None if the names do not settle it.

    >>> by_name(["p_no_treat", "p_treat"], np.array(["treat", "no treat"])).tolist()
    [1, 0]
    """
    words, expected = [_words(name) for name in names], [_words(action) for action in actions]
    for side in (0, -1):
        # What all the names share, such as "prob", names no action.
        while min(map(len, words)) > 1 and len({x[side] for x in words}) == 1:
            if any([words[0][side]] == action[side:][:1] for action in expected):
                break
            words = [x[1:] if side == 0 else x[:-1] for x in words]
    column = np.full(len(actions), -1)
    for j, name in enumerate(names):
        score = np.array([_match(words[j], action) for action in expected])
        score[actions == name] = np.inf
        if score.max() > 0 and np.sum(score == score.max()) == 1:
            if column[score.argmax()] >= 0:
                return None
            column[score.argmax()] = j
    spare, unpaired = np.setdiff1d(np.arange(len(names)), column), column < 0
    # One leftover column goes to the one leftover action. That is unsafe for numbered actions,
    # since the columns may count from 1 and the actions from 0.
    if len(spare) == unpaired.sum() == 1 < len(actions) and not all(map(is_whole, actions)):
        column[unpaired] = spare
    elif len(spare) and unpaired.any():
        return None
    return column


def _words(name: str) -> list[str]:
    return re.findall(r"(?:(?<![^\W_])-)?\d+(?:\.\d+)?|[^\W\d_]+", name.casefold())


def _match(name: list[str], action: list[str]) -> float:
    """Return the number of words in `action` if they occur consecutively in `name`, else 0."""
    return float(len(action) * any(name[i : i + len(action)] == action for i in range(len(name))))
