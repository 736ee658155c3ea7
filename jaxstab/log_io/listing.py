"""The transitions as they were read, for the user to check."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxstab.log_io.log import Log
from jaxstab.log_io.source import Source
from jaxstab.numerics import text

# Of a longer episode, this many steps are shown from each end.
_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Listing:
    """A callable that returns the transitions as a DataFrame. `locate_row` locates a source row."""

    log: Log
    locate_row: Callable[[int], str]

    def __call__(self) -> pd.DataFrame:
        log = self.log
        columns = {
            "where": [*map(self.locate_row, log.row.tolist())],
            **({} if log.episode is None else {"episode": log.episode}),
            **_states(log, "state", log.state),
            **_split_columns("action", log.actions[log.action].reshape(len(log.action), -1)),
            "reward": log.reward,
            **_states(log, "next_state", np.where(log.terminated, -1, log.next_state)),
            "terminated": log.terminated,
            "truncated": log.truncated,
            **({} if log.propensity is None else {"propensity": log.propensity}),
        }
        return pd.DataFrame(columns).rename_axis("transition")

    def __reduce__(self) -> tuple[Any, ...]:
        """`locate_row` is a closure, which a pickle cannot hold."""
        locations = {x: self.locate_row(x) for x in self.log.row.tolist()}
        return Listing, (self.log, locations.__getitem__)


def _states(log: Log, name: str, index: np.ndarray) -> dict[str, np.ndarray]:
    """A column for each part of the state, which is empty where `index` is -1."""
    if log.states.ndim == 1:
        return {name: np.append(log.states, np.array([None]))[index]}
    cells = np.array([*map(log.cells, index)], object) if log.cells else log.states[index]
    return _split_columns(name, np.where(index[:, None] >= 0, cells, np.nan))


def _split_columns(name: str, cells: np.ndarray) -> dict[str, np.ndarray]:
    """The columns of a matrix, numbered if there are several."""
    return {f"{name}_{j}" if cells.shape[1] > 1 else name: x for j, x in enumerate(cells.T)}


def first_episode(log: Log, source: Source) -> list[dict[str, Any]]:
    """The first episode's first and last few steps, or the first rows of a log without episodes."""
    shown: dict[int, int | None] = dict.fromkeys(range(min(_SHOWN, len(log.row))))
    if log.episode is not None:
        # The rows need not be in order, so follow the successor links in from both ends.
        rows, head = np.flatnonzero(log.episode == log.episode[log.starts[0]]), [log.starts[0]]
        while len(head) < _SHOWN and log.successor[head[-1]] >= 0:
            head.append(log.successor[head[-1]])
        tail = [rows[log.successor[rows] < 0][-1]]
        while len(tail) < _SHOWN and len(before := rows[log.successor[rows] == tail[0]]):
            tail.insert(0, before[0])
        shown = {row: step for step, row in enumerate(head)}
        shown |= {row: step for step, row in enumerate(tail, len(rows) - len(tail))}

    def state(index: int) -> Any:
        if index < 0 or log.states.ndim == 1:
            return None if index < 0 else log.states[index]
        return list(log.cells(index) if log.cells else log.states[index].tolist())

    return [
        {
            "step": step,
            "where": source.locate_row(int(log.row[i])),
            "state": state(log.state[i]),
            "action": log.actions[log.action[i], ...].tolist(),
            "reward": float(log.reward[i]),
            "next_state": None if log.terminated[i] else state(log.next_state[i]),
            "end": "terminated" if log.terminated[i] else "truncated" if log.truncated[i] else None,
        }
        for i, step in shown.items()
    ]


def episode_lines(setup: dict[str, Any], which: str = "first") -> list[str]:
    """The table of `first_episode` in a result's `setup`, under a heading."""

    def brief(state: Any) -> Any:
        if not isinstance(state, list):
            return state if state is None or len(state) < 20 else state[:16] + "..."
        cells = [f"{x:.3g}" if isinstance(x, float) else str(x)[:8] for x in state[:2]]
        return " ".join(cells + ["..."] * (len(state) > 2))

    if "first_episode" not in setup:
        return []
    rows = [
        {"step": x["step"], "at": x["where"].replace("environment", "env")}
        | {"state": brief(x["state"]), "action": brief(x["action"]), "reward": x["reward"]}
        | {"next state": brief(x["next_state"]), "end": x["end"]}
        for x in setup["first_episode"]
    ]
    what = "rows as they were" if rows[0]["step"] is None else "episode as it was"
    return [f"The {which} {what} read", *text.table(rows)]
