"""A log, read once, for every policy and estimator that follows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstab.log_io import frames
from jaxstab.log_io.columns import none_option, normalized
from jaxstab.log_io.conventions.resolve import resolve_conventions
from jaxstab.log_io.formats import open_log
from jaxstab.log_io.log import Log
from jaxstab.log_io.options import LogOptions
from jaxstab.log_io.parser import parse_log
from jaxstab.log_io.source import Source


@dataclasses.dataclass(frozen=True)
class Reading:
    """A log's transitions, with a record of how they were read.

    Attributes:
        source: The user's table.
        roles: The columns that were used, by their role.
        unused: The other columns.
        log: The transitions.
        notes: Routine remarks on the reading.
        options: The options that the user stated, and the conventions inferred from the log.
        state_keys: For a state that was a dict, the paths of its parts, in their order.
        combines_actions: Whether each discrete action is a vector, named by its numbers.
    """

    source: Source
    roles: dict[str, list[str]]
    unused: list[str]
    log: Log
    notes: list[str]
    options: LogOptions
    state_keys: tuple[str, ...] | None
    combines_actions: bool


def read_log(
    log: Any,
    *,
    policy_columns: Sequence[str] = (),
    tabular: bool | None = None,
    discount: float | None = None,
    has_horizon: bool = False,
    keep_bytes: bool = False,
    uses_starts: bool = True,
    **stated: Any,
) -> Reading:
    """Read a log. `tabular` says whether states are ids, and `stated` are the `LogOptions`.

    At a `discount` of 0 the log is a bandit's, which needs no state. A log that can be read in more
    than one way raises a ValueError, which names the option that decides. With `keep_bytes`, states
    of uint8 keep that type. Without `uses_starts`, rows with both end flags may be shuffled.
    """
    parser, grid = open_log(log, LogOptions(**stated), policy_columns, discount == 0)
    parser.uses_starts = uses_starts
    originals = {} if tabular else frames.replace_by_fingerprints(parser)
    resolved = resolve_conventions(parser, grid, tabular, discount, has_horizon)
    data, parser = parse_log(resolved), resolved.parser
    if originals:
        states = frames.restore_frames(parser, originals)
        data = dataclasses.replace(data, states=states if keep_bytes else states.astype(float))
    source, roles, action_rows = parser.source, parser.roles, resolved.steps.action_row[data.row]
    if "propensity" in roles:
        name = roles["propensity"][0]
        try:
            propensity = _read_propensities(source, name, action_rows)
            data = dataclasses.replace(data, propensity=propensity)
        except ValueError as error:
            if "propensity" in parser.given:
                raise
            values = source.matrix(name)[action_rows, 0]
            if normalized(name) == "propensity" or np.mean((values > 0) & (values <= 1)) > 0.9:
                raise ValueError(
                    f"{error} To leave it out, set {none_option('propensity')}."
                ) from error
            parser.unused += roles.pop("propensity")
            parser.notes.append(f"{error} So the column was not used.")
    return Reading(
        source,
        roles,
        parser.unused,
        data,
        parser.notes,
        parser.options,
        parser.state_keys,
        parser.combines_actions,
    )


def _read_propensities(source: Source, name: str, rows: np.ndarray) -> np.ndarray:
    needed = np.zeros(len(source), bool)
    needed[rows] = True
    probabilities = source.numbers(name, needed)
    if (bad := needed & ((probabilities <= 0) | (probabilities > 1 + 1e-6))).any():
        source.refuse(name, bad, "where a probability above 0 and at most 1 is needed")
    return np.minimum(probabilities[rows], 1)
