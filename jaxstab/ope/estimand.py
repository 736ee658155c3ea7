"""The settings that all policies on a log share: the discount, the horizon and the starts."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike

from jaxstab.log_io import side_files
from jaxstab.log_io.conventions.discounts import spans_several_steps
from jaxstab.log_io.log import Log
from jaxstab.log_io.reading import Reading
from jaxstab.log_io.source import label
from jaxstab.numerics import checks
from jaxstab.numerics.text import counted

type StartLike = str | os.PathLike[str] | pd.DataFrame | pd.Series | Mapping[Any, float] | ArrayLike

MAX_HORIZON = 10_000
# If more than this share of the rows have a successor, the rows are not independent draws.
_CHAINED = 0.9


class Starts(NamedTuple):
    """The states over which the value is averaged.

    Attributes:
        state: Indices into the log's states.
        weight: Sums to 1.
        row: A transition that leaves each of them, if they came from the log's rows.
        sampled: Whether they are a sample from the log, and so add to the sampling error.
        name: What the report calls them.
    """

    state: np.ndarray
    weight: np.ndarray
    row: np.ndarray | None
    sampled: bool
    name: str


@dataclasses.dataclass(frozen=True)
class Estimand:
    """A log, with the discount, horizon and starts that define a policy's value on it.

    Attributes:
        step: Each transition's index in its episode, from 0.
        unit: Each transition's resampling unit: its episode if there are several, else its index.
        unit_name: "episode" or "row".
        ended_by_clock: Marks the terminations that were caused by a time limit, not by the state.
    """

    log: Log
    discount: float
    horizon: int | None
    starts: Starts
    step: np.ndarray
    unit: np.ndarray
    unit_name: str
    ended_by_clock: np.ndarray

    @property
    def num_units(self) -> int:
        """The length of a vector of episode weights."""
        return int(self.unit.max()) + 1

    @functools.cached_property
    def row_discount(self) -> np.ndarray:
        """Each transition's discount, which is 0 at a termination."""
        log = self.log
        return np.where(
            log.terminated, 0.0, self.discount if log.discount is None else log.discount
        )

    @functools.cached_property
    def return_weight(self) -> np.ndarray:
        """The weight of each transition's reward in the return of its episode.

        It is NaN in a log of overlapping multi-step rows, whose rewards do not add up to returns.
        """
        log = self.log
        if log.discount is None or log.episode is None:
            return self.discount**self.step
        overlap = np.sum(log.successor < 0) > len(log.starts)
        if overlap and spans_several_steps(log.discount, self.discount):
            return np.full(len(self.step), np.nan)
        order, weight = np.lexsort((self.step, log.episode)), np.empty(len(self.step))
        before = np.where(self.step[order] > 0, np.roll(log.discount[order], 1), 1)
        weight[order] = pd.Series(before).groupby(log.episode[order]).cumprod()
        return weight

    @property
    def value_range(self) -> tuple[float, float]:
        """The least and the most that any policy could earn from rewards like the log's."""
        discount, steps = self.row_discount.max(), self.horizon or np.inf
        total = steps if discount == 1 else (1 - discount**steps) / (1 - discount)
        low, high = self.log.reward.min(), self.log.reward.max()
        return (low * total if low < 0 else 0.0), (high * total if high > 0 else 0.0)

    @property
    def is_one_run(self) -> bool:
        """Whether the rows follow each other, with no episodes to set them apart."""
        chained = self.log.episode is not None or np.mean(self.log.successor >= 0) > _CHAINED
        return self.unit_name == "row" and bool(chained)


def ask(
    reading: Reading, discount: float, horizon: int | None, start: StartLike | None
) -> Estimand:
    """Build the `Estimand` from `evaluate`'s arguments."""
    log, rows = reading.log, np.arange(len(reading.log.reward))
    if horizon is not None and spans_several_steps(log.discount, discount):
        raise ValueError(
            f"horizon counts steps, but by column {reading.roles['row_discount'][0]!r} the log's "
            "rows span several."
        )
    step, unit, unit_name = 0 * rows, rows, "row"
    if log.episode is not None:
        step = _steps(log, log.episode)
        if len(log.starts) > 1:
            unit, unit_name = log.episode, "episode"
    last = (step == step.max()) & (step > 0)
    fits_horizon = horizon == step.max() + 1 and 2 * last.sum() >= len(log.starts)
    if fits_horizon and (log.terminated | (log.next_state < 0))[last].all():
        log = dataclasses.replace(log, terminated=log.terminated | last)
    else:
        last = rows < 0 if log.ended_by_clock is None else log.ended_by_clock
    log, starts = _starts(start, log, reading.source.decimal, reading.options.encoding)
    return Estimand(log, discount, horizon, starts, step, unit, unit_name, last)


def _steps(log: Log, episode: np.ndarray) -> np.ndarray:
    """Each transition's index in its episode. Rows need not be in order, so successors decide."""
    root, linked = np.arange(len(episode)), np.flatnonzero(log.successor >= 0)
    root[log.successor[linked]] = linked
    depth = np.bincount(log.successor[linked], minlength=len(root))
    while (root[root] != root).any():
        depth, root = depth + depth[root], root[root]
    order = np.lexsort((depth, np.abs(root - log.starts[episode]), episode))
    step = np.empty(len(order), int)
    step[order] = np.arange(len(order)) - np.searchsorted(episode[order], episode[order])
    return step


def _starts(
    start: StartLike | None, log: Log, decimal: str | None, encoding: str
) -> tuple[Log, Starts]:
    """Return the log, with any numeric states in `start` appended to `states`, and the starts."""

    def even(row: np.ndarray, sampled: bool, name: str) -> Starts:
        return Starts(log.state[row], np.full(len(row), 1 / len(row)), row, sampled, name)

    if start is None:
        name = "all rows' states" if log.episode is None else "episodes' first states"
        return log, even(log.starts, True, name)
    if isinstance(start, str) and start == "uniform":
        first = np.unique(log.states[log.state] if log.states.ndim > 1 else log.state, True, axis=0)
        return log, even(first[1], False, "the log's distinct states")
    if log.states.ndim > 1 and log.cells:
        raise ValueError("With states that mix numbers with text or gaps, start must be 'uniform'.")
    if log.states.ndim > 1:
        given = np.asarray(start)
        if (
            given.dtype.kind not in "iuf"
            or given.shape[1:] != log.states.shape[1:]
            or not given.size
        ):
            raise ValueError(
                "With numeric states, start must be 'uniform' or an array of states of shape "
                f"[starts, {log.states.shape[1]}], got a {type(start).__name__} of shape "
                f"{given.shape}."
            )
        checks.finite("start", given)
        state = len(log.states) + np.arange(len(given))
        starts = Starts(state, np.full(len(given), 1 / len(given)), None, False, "the given starts")
        return dataclasses.replace(log, states=np.concatenate([log.states, given])), starts
    names, weight = _weights(start, decimal, encoding)
    checks.every("start", weight, "weights of at least 0", lambda x: (x >= 0) & (x < np.inf))
    if not weight.any():
        raise ValueError("start must give some state a weight above 0.")
    names, weight = names[weight > 0], weight[weight > 0]
    state = pd.Index(log.states).get_indexer(names)
    if (absent := ~np.isin(state, log.state)).any():
        raise ValueError(
            f"start has weight on {counted(absent.sum(), 'state')} that no row of the log leaves, "
            f"such as {names[absent.argmax()]!r}, whose values cannot be estimated."
        )
    return log, Starts(state, weight / weight.sum(), None, False, "the given starts")


def _weights(start: StartLike, decimal: str | None, encoding: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids that `start` names, and their weights."""
    if isinstance(start, str | os.PathLike | pd.DataFrame):
        source = side_files.open_table("start", start, "'uniform'", decimal, encoding)
        state, probability = side_files.columns_of(source, "state", "probability")
        return side_files.ids(source, state), source.numbers(probability)
    if not isinstance(start, Mapping | pd.Series):
        if np.ndim(start) != 1:
            raise ValueError(
                "start must be 'uniform', a table, a dict from state to weight or an array of "
                f"weights, got {start!r}."
            )
        start = pd.Series(np.asarray(start))
    weights = dict(start.items())
    return np.array([*map(label, weights)], object), checks.real("start", [*weights.values()])
