"""States as named numbers, so that a policy's regions mean the same in another log.

A column of numbers is one coordinate, NaN where a cell is missing. The coordinate `ward=east` is 1
where the column `ward` holds `east` and otherwise 0, and `ward=` likewise marks its missing cells.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from jaxstab.log_io.columns import normalized
from jaxstab.log_io.reading import Reading
from jaxstab.log_io.source import label


def state_frame(reading: Reading) -> pd.DataFrame:
    """The log's numeric states, under their columns' names or their positions in a vector."""
    log, names = reading.log, reading.roles["state"]
    if log.cells:
        return log.cells.frame()
    width = log.states.shape[1]
    return pd.DataFrame(
        log.states, columns=names if len(names) == width else [*map(str, range(width))], copy=False
    )


def names_of(states: pd.DataFrame) -> list[str]:
    """Return the names of the coordinates that these states need."""
    names = []
    for name, cells in states.items():
        known = cells.dropna()
        if cells.dtype.kind != "f":
            names += [f"{name}={text}" for text in sorted(known.unique())]
        elif len(known):
            names.append(str(name))
        names += [f"{name}="] * (len(known) < len(cells))
    return names


def coordinates(states: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """Return the coordinates [states, names]. The names must cover exactly the states' columns."""
    key = _loosest(normalized, states.columns)
    columns = {key(name): name for name in states.columns}

    def parsed(name: str) -> tuple[str | None, str | None]:
        splits = [(name[:i], name[i + 1 :]) for i, x in enumerate(name) if x == "="]
        options = [*splits * (name not in states.columns), (name, None)]
        return next(((columns[key(x)], y) for x, y in options if key(x) in columns), (None, None))

    result = list(map(parsed, names))
    worded = [name for name in states.columns if states[name].dtype.kind != "f"]
    if {name for name, _ in result} != set(states.columns) or any(
        (name, None) in result for name in worded
    ):
        raise ValueError(
            f"The policy is for the numeric states {', '.join(names)}, and this state has "
            f"{', '.join(states.columns)}{f', with text in {worded[0]}' if worded else ''}."
        )
    parts = []
    for name, text in result:
        if text is None:
            parts.append(states[name].to_numpy())
            continue
        codes, distinct = pd.factorize(states[name])
        texts = [*map(label, distinct), ""]
        fold = _loosest(str.casefold, texts, [y or "" for x, y in result if x == name and y])
        parts.append(np.array([fold(x) == fold(text) for x in texts], float)[codes])
    return np.column_stack(parts)


def _loosest(key: Callable[[str], str], *groups: Collection[str]) -> Callable[[str], str]:
    """Return `key`, or `str` for exact matching if `key` would merge two names of one group."""
    return key if all(len(set(map(key, x))) == len(set(x)) for x in groups) else str
