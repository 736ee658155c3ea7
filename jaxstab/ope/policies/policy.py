"""The policy to evaluate, decoded once from any of its forms.

Weight on an action that the log never takes is left out, so a row may sum to less than 1.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike
from scipy import sparse

from jaxstab.data.observation_transforms import parse_ids
from jaxstab.log_io import side_files
from jaxstab.log_io.columns import find, listed
from jaxstab.log_io.log import Log
from jaxstab.log_io.reading import Reading
from jaxstab.log_io.source import Source, is_whole, label
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.policies import answers, pairing, regions
from jaxstab.ope.policies.coordinates import coordinates, state_frame
from jaxstab.studies.fitted_policy import FittedPolicy, compute_policy

type PolicyLike = (
    str
    | os.PathLike[str]
    | pd.DataFrame
    | pd.Series
    | Mapping[Any, Any]
    | Sequence[Any]
    | ArrayLike
    | Callable[[Any], Any]
)
type Probabilities = np.ndarray | sparse.csr_array

_STATES_AT_ONCE = 8192


@dataclasses.dataclass(frozen=True)
class Policy:
    """A policy, as probabilities of the log's actions.

    Attributes:
        name: What the report calls it.
        table: A row for each state, or with `per_row` for each transition. None stands for the
            actions that were logged.
        per_row: Whether the policy is known only at each row's state, and not at any other.
        pairing: The action of each column, where columns hold the probabilities.
        at_starts: For a policy `per_row`, its probabilities at starts that the user gave.
    """

    name: str
    table: Probabilities | None
    per_row: bool = False
    pairing: dict[str, str] = dataclasses.field(default_factory=dict)
    at_starts: np.ndarray | None = None


def column_names(policy: PolicyLike) -> list[str]:
    """The columns of the log that hold the policy, if it is a list of them."""
    if isinstance(policy, list | tuple) and all(isinstance(name, str) for name in policy):
        return list(policy)
    return []


def decode(policy: PolicyLike, reading: Reading, estimand: Estimand) -> Policy:
    """Decode `evaluate`'s `policy`. A function is called once on each state that needs it."""
    log, source = estimand.log, reading.source
    numeric, count = log.states.ndim > 1, len(log.actions)
    if isinstance(policy, str):
        if policy == "logged":
            return Policy(policy, None, per_row=numeric)
        if policy == "uniform":
            return Policy(policy, np.broadcast_to(1 / count, (len(log.states), count)))
        if policy in source.columns and not Path(policy).is_file():
            policy = [policy]
    if names := column_names(policy):
        named = _from_columns(
            source, [find(x, list(source.columns), source.name) for x in names], log
        )
        return named if numeric else _by_state(named, source, log)
    if isinstance(policy, regions.Regions):
        return Policy("a table of regions", _from_regions(policy, reading, log))
    requested = np.unique(log.state)
    if callable(policy):
        if numeric:
            ahead = log.next_state[~log.terminated & (log.next_state >= 0)]
            for_ratios = log.state[: 0 if log.propensity is None else None]
            requested = np.unique(np.r_[estimand.starts.state, ahead, for_ratios])
        as_ints = not (numeric or log.cells) and all(map(is_whole, log.states[requested]))
        given = log.cells or log.states.__getitem__
        if isinstance(policy, FittedPolicy):
            return Policy(
                "a fitted policy", _from_fit(policy, requested, log, reading.roles.get("state", []))
            )
        result = {i: policy(int(log.states[i]) if as_ints else given(i)) for i in requested}
        return Policy("a function", _from_answers(result, log))
    if answers.is_long(policy, log.actions):
        words = "'uniform', 'logged', a list of the log's columns"
        encoding = side_files.encoding_of_policy(policy, reading.options.encoding)
        table = side_files.open_table("policy", policy, words, source.decimal, encoding)
        name = "a table" if isinstance(policy, pd.DataFrame) else table.name
        if regions.is_table(table):
            return Policy(name, _from_regions(regions.from_table(table, log.actions), reading, log))
        if not numeric:
            return Policy(name, _from_rows(table, log))
    if numeric:
        raise ValueError(
            "With numeric states the policy must be 'uniform', 'logged', columns of the log, a "
            "function or what improve saved; a table needs tabular features "
            "(features=OneHot(), --features one-hot)."
        )
    if "state" not in reading.roles and np.asarray(policy).ndim < 2:
        # With no state, the policy is what a function would answer.
        return Policy("a table", _from_answers({0: policy}, log))
    if not isinstance(policy, Mapping | pd.Series | pd.DataFrame):
        policy = _checked_array(np.asarray(policy))
    return Policy("a table", _from_lookup(policy, log))


def _from_columns(source: Source, names: list[str], log: Log) -> Policy:
    """Read a per-row policy from a column of actions, one of lists, or one for each action."""
    title = f"column{'s' * (len(names) > 1)} {', '.join(names)}"
    if len(names) == 1 < len(log.actions) and source.is_scalar(names[0]):
        codes, labels = source.ids(names[0])
        action = pd.Index(log.actions).get_indexer(labels)[codes[log.row]]
        first_code = codes[int(log.row[0])]
        if (action >= 0).any() or not labels[first_code].startswith(("[", "(")):
            blank = np.isin(np.arange(len(codes)), log.row) & source.blank(names[0])
            if blank.any():
                source.refuse(names[0], blank, "where an action is needed")
            return Policy(title, np.eye(len(log.actions) + 1)[action, :-1], per_row=True)
    needed = np.zeros(len(source.columns[names[0]]), bool)
    needed[log.row] = True
    values = source.vectors(names, needed)[log.row]
    values = answers.normalized(values, lambda i: f"at {source.locate_row(log.row[i])}")
    several = len(names) == values.shape[1] > 1
    named = pairing.by_name(names, log.actions) if several else None
    column = pairing.by_position(values.shape[1], log.actions) if named is None else named
    paired = {names[j]: a for j, a in zip(column, log.actions, strict=True) if several and j >= 0}
    if several and named is None and np.isnan(pd.to_numeric(log.actions, errors="coerce")).any():
        raise ValueError(
            f"The policy's {title} do not say which of the actions {listed(list(log.actions))} "
            "each is for: put its action in the name of each column."
        )
    table = np.where(column >= 0, values[:, column], 0)
    return Policy(title, table, True, paired)


def _by_state(policy: Policy, source: Source, log: Log) -> Policy:
    """Turn a per-row policy into one with a row for each state. A state's rows must agree."""
    assert isinstance(policy.table, np.ndarray)
    states, first = np.unique(log.state, return_index=True)
    table = np.zeros((len(log.states), len(log.actions)))
    table[states] = policy.table[first]
    if (differs := np.abs(table[log.state] - policy.table).max(1) > 1e-5).any():
        i = int(differs.argmax())
        earlier = source.locate_row(log.row[np.argmax(log.state == log.state[i])])
        raise ValueError(
            f"The policy's columns differ between {earlier} and {source.locate_row(log.row[i])}, "
            f"which share the state {log.states[log.state[i]]!r}: give one policy, as a table."
        )
    return dataclasses.replace(policy, table=table, per_row=False)


def _from_answers(given: dict[int, Any], log: Log) -> Probabilities:
    """Build the table from the policy's answers by state index. Other states get zeros."""
    states = list(given)
    table = np.zeros((len(log.states), len(log.actions)))
    table[states] = answers.probabilities(
        list(given.values()), log.actions, lambda i: f"for the state {log.states[states[i]]!r}"
    )
    return table


def _from_fit(
    policy: FittedPolicy, requested: np.ndarray, log: Log, names: list[str]
) -> Probabilities:
    """Tabulate a `FittedPolicy` at the `requested` states. `names` are the state's columns."""
    states = log.states[requested]
    if states.ndim == 1:
        states = parse_ids(states)
    table = np.zeros((len(log.states), len(policy.actions)))
    for begin in range(0, len(requested), _STATES_AT_ONCE):
        some = slice(begin, begin + _STATES_AT_ONCE)
        table[requested[some]] = compute_policy(policy, states[some], names=names)
    probabilities = table[requested]
    table[requested] = answers.normalized(probabilities, lambda i: f"for the state {states[i]!r}")
    column = pd.Index([*map(label, policy.actions)]).get_indexer(log.actions)
    return np.where(column >= 0, table[:, column], 0)


def _from_lookup(policy: Any, log: Log) -> Probabilities:
    """Tabulate a policy that is indexed by id, or by a tuple for states of several columns."""
    answer, left = answers.lookup(policy, log.actions), np.unique(log.state)
    given = {i: answer(log.states[i]) for i in left}
    if log.cells and not isinstance(policy, np.ndarray):
        given = {i: answer(log.cells(i)) if x is None else x for i, x in given.items()}
    missing = [log.states[i] for i in left if given[i] is None]
    if missing and isinstance(policy, np.ndarray):
        raise ValueError(
            f"The policy has rows for the states 0 to {len(policy) - 1}, but the log has the "
            f"state {missing[0]!r}: give a table with the columns state, action and probability."
        )
    _require(np.array([x is not None for x in given.values()]), "The policy", log)
    return _from_answers(given, log)


def _checked_array(array: np.ndarray) -> np.ndarray:
    """Raise unless the array can be probabilities [states, actions] or actions [states]."""
    if array.ndim != 1 and (array.ndim != 2 or array.dtype.kind not in "biuf"):
        raise ValueError(
            "policy must be 'uniform', 'logged', a table, a dict, an array, a list of column names "
            f"or a function, got an array of {array.dtype} with shape {array.shape}."
        )
    return array


def _from_rows(source: Source, log: Log) -> Probabilities:
    """Read rows of state, action and probability into a sparse table [states, actions]."""
    states, actions, probability = answers.listed(source, log.states, log.actions)
    state = pd.Index(log.states).get_indexer(states)
    action = pd.Index(log.actions).get_indexer(actions)
    left, listed = np.unique(log.state), state >= 0
    _require(np.isin(left, state), source.name, log)
    total = np.bincount(state[listed], probability[listed], len(log.states))
    answers.normalized(total[left, None], lambda i: f"for the state {log.states[left[i]]!r}")
    keep = listed & (action >= 0) & (probability > 0)
    return sparse.csr_array(
        (probability[keep] / total[state[keep]], (state[keep], action[keep])),
        shape=(len(log.states), len(log.actions)),
    )


def _from_regions(policy: regions.Regions, reading: Reading, log: Log) -> Probabilities:
    """Each state gets the probabilities of its nearest center."""
    if log.states.ndim == 1:
        raise ValueError(
            f"The policy is for the numeric states {', '.join(policy.names)}, and this log's state "
            "was not read as numbers (see features)."
        )
    states = coordinates(state_frame(dataclasses.replace(reading, log=log)), policy.names)
    probabilities = answers.normalized(
        policy.probabilities, lambda i: f"at the center {policy.centers[i]}"
    )
    column = pd.Index(policy.actions).get_indexer(log.actions)
    table = np.where(column >= 0, probabilities[:, column], 0)
    return table[regions.nearest(policy.centers, states)]


def _require(present: np.ndarray, name: str, log: Log) -> None:
    """Raise if the policy lacks a state. `present` has a flag for each of `unique(log.state)`."""
    if not present.all():
        raise ValueError(
            f"{name} has no row for {np.sum(~present):,} of the log's states, such as "
            f"{log.states[np.unique(log.state)[present.argmin()]]!r}."
        )
