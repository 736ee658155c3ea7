"""A log's transitions as `Experience`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxstab.data.action_spaces import Bounds
from jaxstab.data.experience import Experience
from jaxstab.data.features import Basis, Features
from jaxstab.data.observation_transforms import (
    ByteEncoder,
    FeatureEncoder,
    ObservationTransform,
    Standardizer,
    create_id_encoder,
)
from jaxstab.log_io.log import Log
from jaxstab.numerics import memory
from jaxstab.numerics.text import counted
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.estimators import design
from jaxstab.ope.estimators.encoding import encoded
from jaxstab.ope.policies.masks import Masks
from jaxstab.ope.policies.policy import Policy

_ROWS_AT_ONCE = 2**14


class Observed(NamedTuple):
    """The rows, and how their states were turned into observations.

    Attributes:
        uncovered: At how many rows the logged action was certain, and the policy can take another.
    """

    experience: Experience
    transform: ObservationTransform
    notes: list[str]
    uncovered: int


def observe(
    estimand: Estimand,
    kept: np.ndarray,
    policy: Policy,
    training: np.ndarray,
    features: Features | None,
    scale: bool,
    masks: Masks | None,
) -> Observed:
    """Turn the `kept` transitions into `Experience`. Only the `training` ones set the scaling."""
    log = estimand.log
    state, count = log.state[kept], len(log.actions)
    memory.require(16 * len(kept) * count, "The policy at every next state", "use fewer rows")
    following = _get_next_states(log, kept)
    (now, later), transform, notes = _encode_states(
        log, state, following, training, features, scale
    )
    if transform.num_states is None:
        next_policy, probabilities = design.row_policies(estimand, kept, policy)[0], policy.table
    else:
        probabilities, remarks = _renormalized(estimand, kept, policy, following)
        next_policy, notes = probabilities[following], notes + remarks
    continuing = ~log.terminated[kept] & next_policy.any(1)
    ratio: Any = None
    uncovered = 0
    if log.propensity is not None and probabilities is not None and policy.table is not None:
        pairs = kept if policy.per_row else state, log.action[kept]
        ratio = np.asarray(probabilities[pairs]) / log.propensity[kept]
        asked, fraction = policy.table[pairs], np.ones(len(kept))
        if masks is not None:
            # The policy is renormalized over the legal actions.
            ratio = ratio / _legal_share(probabilities[pairs[0]], masks.legal[kept])
            fraction = _legal_share(policy.table[pairs[0]], masks.legal[kept])
        uncovered = int(np.sum((log.propensity[kept] == 1) & (asked < fraction - 1e-6)))
    discount = estimand.row_discount[kept] * continuing
    taken: Any = now, log.action[kept], log.reward[kept], discount
    outcome: Any = {
        "next_observation": later,
        "next_policy": next_policy,
        "ratio": ratio,
    }
    if masks is not None:
        outcome |= {name: mask[kept] for name, mask in masks._asdict().items()}
    experience = Experience(*taken, **outcome)
    return Observed(experience, transform, notes, uncovered)


def observe_continuous(
    estimand: Estimand,
    kept: np.ndarray,
    training: np.ndarray,
    features: Features | None,
    scale: bool,
    bounds: Bounds,
) -> Observed:
    """`observe` for continuous actions. States of float32 keep that type, to save memory."""
    log = estimand.log
    state, following = log.state[kept], _get_next_states(log, kept)
    (now, later), transform, notes = _encode_states(
        log, state, following, training, features, scale
    )
    numbers = log.actions[log.action[kept]], log.reward[kept], estimand.row_discount[kept]
    dtype = np.float32 if now.dtype == np.float32 else np.float64
    fields: Any = now, *(x.astype(dtype, copy=False) for x in numbers), later
    box: Any = {"action_bounds": bounds}
    return Observed(Experience(*fields, **box), transform, notes, 0)


def _get_next_states(log: Log, kept: np.ndarray) -> np.ndarray:
    """Each transition's next state, or its own state where no value is backed up."""
    return np.where(log.terminated | (log.next_state < 0), log.state, log.next_state)[kept]


def _encode_states(
    log: Log,
    state: np.ndarray,
    following: np.ndarray,
    training: np.ndarray,
    features: Features | None,
    scale: bool,
) -> tuple[list[np.ndarray], ObservationTransform, list[str]]:
    """Return both sides' states in the form that the rows store, their transform, and a note."""
    if log.states.ndim == 1:
        count = len(log.states)
        transform = ObservationTransform(create_id_encoder(log.states), num_states=count)
        note = f"A state is observed as a one-hot vector of length {count:,}."
        return [state, following], transform, [note]
    sides, transform, note = _fit_transform(
        log.states, state[training], [state, following], features, scale
    )
    return sides, dataclasses.replace(transform, accepts_raw=not log.cells), [note]


def _legal_share(probabilities: Any, legal: np.ndarray) -> np.ndarray:
    """Each row's probability of a legal action, or 1 where that is 0."""
    fraction = np.asarray((probabilities * legal).sum(1)).ravel()
    return np.where(fraction > 0, fraction, 1)


def _fit_transform(
    states: np.ndarray,
    training: np.ndarray,
    indices: list[np.ndarray],
    features: Features | None,
    scale: bool,
) -> tuple[list[np.ndarray], ObservationTransform, str]:
    """`_encode_states` for numeric states, at each array of `indices`."""
    size = states.shape[1]
    if features is not None:
        trained_on = states[training]
        low, high = trained_on.min(0), trained_on.max(0)
        table = encoded(features, states, np.union1d(*indices), 1, low, high)
        name = repr(features) if isinstance(features, Basis) else "a function"
        note = f"A state is observed as its {table.shape[1]:,} features, from {name}."
        encoder = FeatureEncoder(features, tuple(low), tuple(high))
        return [table[x] for x in indices], ObservationTransform(encoder), note
    how = "is observed as it is"
    standardizer = Standardizer(np.zeros((1, size)), np.ones((1, size)))
    if scale:
        how = "is scaled to mean 0 and standard deviation 1, over the rows that are not held out"
        standardizer = Standardizer.fit(states[training])
    note = f"Each number of the state ({size:,} in all) {how}. Linear values get a constant too."
    sides = [states[x] for x in indices]
    if states.dtype == np.uint8:
        scaling = standardizer if scale else None
        return sides, ObservationTransform(ByteEncoder(size), intercept=True, scaling=scaling), note
    for side in sides if scale else ():
        for rows in np.array_split(side, 1 + len(side) // _ROWS_AT_ONCE):
            rows[:] = standardizer.standardize(rows)
    return sides, ObservationTransform(standardizer, intercept=True), note


def _renormalized(
    estimand: Estimand, kept: np.ndarray, policy: Policy, following: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return the policy renormalized over each state's logged actions, and notes on that."""
    table = design.tabular(estimand, kept, policy)
    counts, continuing = np.bincount(table.pair), table.discount > 0
    probabilities = np.zeros((table.num_states, len(estimand.log.actions)))
    probabilities[table.pair_state, table.pair_action] = table.policy(counts)
    mass, notes = table.by_state(table.mass(counts))[following[continuing]], []
    if dead := np.count_nonzero(mass == 0):
        notes.append(
            f"In {counted(dead, 'row')} the next state has no logged action of the policy, so it "
            "counts as 0."
        )
    if moved := np.count_nonzero((mass > 0) & (mass < 1 - 1e-6)):
        notes.append(
            f"At the next states of {counted(moved, 'row')}, the policy's weight on actions that "
            "the log does not hold there was moved to those that it does."
        )
    return probabilities, notes
