"""`certify`'s arguments, checked and in float64."""

import os
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxstab.algorithms.fit import check_schedule, convert_data, prepare_fit
from jaxstab.algorithms.lstd import LSTD
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.certificates.certification_inputs import (
    FLOAT64,
    CertificationInputs,
    concatenate_rows,
    select,
)
from jaxstab.certificates.confidence import Level
from jaxstab.certificates.units import Units
from jaxstab.data.action_spaces import check_bounds, format_bounds, is_continuous
from jaxstab.data.experience import Experience, check_experience
from jaxstab.data.transitions import DoubleSample, Transitions, per_row
from jaxstab.engine.rule import needs_trajectory, takes_steps
from jaxstab.engine.schedules import OrderName, check_trajectory
from jaxstab.models import Model, get_model
from jaxstab.numerics import checks, memory, trees
from jaxstab.numerics.keys import HostStream
from jaxstab.numerics.linear import Factored, dense
from jaxstab.problems.acting import get_box
from jaxstab.problems.fixed import (
    NO_RATIOS,
    FixedRows,
    episode_numbers,
    get_fitted_transform,
    require_policy,
    split_rows,
)

# Six float64 copies: the initial weights, the fit, a twin, and its state, gradient and record.
_BYTES_PER_WEIGHT = 6 * 8
_LOG_NOTE = (
    "The twins change the rows that from_log made, and not the log. They keep its scaling of the "
    "states and its policy's probabilities, which the bounds take as fixed beforehand."
)


class RowArguments(NamedTuple):
    """The rows as the user gave them; None for what was left out."""

    data: Any
    episodes: ArrayLike | None
    spare: Any
    spare_episodes: ArrayLike | None
    test: Any


def unpack_fixed_data(
    algorithm: Algorithm, given: RowArguments, level: Level
) -> tuple[RowArguments, list[str]]:
    """Turn a `FixedData` into `certify`'s arguments, and return them with notes for the report.

    Its training rows are the data, and its held-out rows are split into spare and test rows.
    """
    problem: FixedRows = given.data
    if any(x is not None for x in given[1:]):
        raise ValueError("FixedData holds out its own spare and test rows, and knows its episodes.")
    require_policy(problem, algorithm)
    linear, traced = not get_model(algorithm).has_network, needs_trajectory(algorithm)
    (data, episodes), (held, labels) = split_rows(problem, linear=linear, in_sequence=traced)
    notes = [_LOG_NOTE] * (get_fitted_transform(problem) is not None)
    if traced and getattr(problem, "lacks_ratios", False):
        raise ValueError(NO_RATIOS)
    unit = _label_units("episodes", labels, len(held.reward))
    if (count := unit.max() + 1) <= level.min_draws:
        note = (
            f"{level.format_requirement('rows' if labels is None else 'episodes')} and one to "
            f"test on, and {count:,} are held out: raise held_out."
        )
        return RowArguments(data, episodes, None, None, held), [*notes, note]
    # Whether a unit is spare must not depend on its index in the log.
    shuffled = HostStream.SPARE.generator(problem.seed).permutation(count)
    spare = np.isin(unit, shuffled[: max(level.min_draws, min(count // 2, 1000))])
    spare_episodes = None if labels is None else unit[spare]
    return RowArguments(
        data, episodes, select(held, spare), spare_episodes, select(held, ~spare)
    ), notes


def infer_episode_labels(given: RowArguments) -> RowArguments:
    """Fill in the episode labels that the user left out, from the rows' `first` flags."""

    def declared(rows: Any) -> np.ndarray | None:
        first: Any = getattr(rows, "first", None)
        known = np.ndim(first) == 1 and not checks.is_traced(first)
        return np.cumsum(np.asarray(first, bool)) if known else None

    if given.episodes is None and (labels := declared(given.data)) is not None and np.ptp(labels):
        given = given._replace(episodes=labels)
    if given.episodes is not None and given.spare_episodes is None:
        given = given._replace(spare_episodes=declared(given.spare))
    return given


def build_certification_inputs(
    algorithm: Algorithm,
    given: RowArguments,
    key: PRNGKeyArray | None,
    order: OrderName | ArrayLike | None,
    start: Any,
    backend: str = "auto",
) -> CertificationInputs:
    """Check the arguments, and join the fitted and spare rows. Call with float64 enabled."""
    if not isinstance(given.data, Transitions | DoubleSample | Experience):
        log = isinstance(given.data, str | os.PathLike) or hasattr(given.data, "keys")
        raise TypeError(
            f"data must be Transitions, a DoubleSample, Experience or FixedData, got "
            f"{type(given.data).__name__}." + " For a log, use certify_log." * log
        )
    if checks.is_traced(algorithm, given, key, order, start):
        raise ValueError(
            "certify works on the host, so it cannot be called under jit, vmap or grad."
        )
    if start is not None:
        count = sum(np.size(x) for x in trees.parameters(start))
        memory.require(_BYTES_PER_WEIGHT * count, f"The twins of {count:,} weights", "use fewer")
    data = convert_to_numpy(prepare_fit(algorithm, given.data, key, start)[2])
    algorithm, model, _, start = prepare_fit(algorithm, data, key, start)
    size = len(data.reward)
    schedule = check_schedule(algorithm, order, key, size)[0]
    check_trajectory(algorithm, data, schedule)
    draws = np.asarray(schedule.order(algorithm, size)) if takes_steps(algorithm) else None
    unit = _label_units("episodes", given.episodes, size)
    if not unit.any():
        raise ValueError(
            f"The data must have at least two {'rows' if size == 1 else 'episodes'}, since one is "
            "removed."
        )
    if given.spare is not None:
        if (given.episodes is None) != (given.spare_episodes is None):
            raise ValueError(
                "An episode is replaced by a whole one: give both episodes and spare_episodes."
            )
        spare = check_rows("spare", given.spare, algorithm, model, data)
        spare_unit = _label_units("spare_episodes", given.spare_episodes, len(spare.reward))
        unit = np.r_[unit, unit.max() + 1 + spare_unit]
        data = concatenate_rows(data, spare)
    if needs_trajectory(algorithm) and Units(unit, np.arange(len(unit))).interleaved:
        raise ValueError(
            f"{type(algorithm).__name__} carries a trace from each row to the next, so the rows "
            "with one label in episodes or spare_episodes must stand together."
        )
    name = schedule.name if schedule.given is None else None
    return CertificationInputs(algorithm, model, data, unit, size, draws, key, start, name, backend)


def check_test_and_pool(inputs: CertificationInputs, test: Any, pool: Any) -> tuple[Any, Any]:
    """Return `test` and `pool`, checked and in the form of the inputs' rows. None stays None."""
    model = inputs.model
    if not model.has_critic and (pool is not None or not (test is None or model.learns_policy)):
        raise ValueError(
            f"Test and pool rows need values: give {type(inputs.algorithm).__name__} a field "
            "called value that holds its Network."
        )
    if test is not None:
        test = check_rows("test", test, None, inputs.model, inputs.rows)
    if pool is not None:
        pool = check_rows("pool", pool, inputs.algorithm, inputs.model, inputs.rows)
        # With one row the worst case would be 0, whatever the fit.
        if all((x == x[:1]).all() for x in jax.tree.leaves(pool)):
            raise ValueError(
                "pool needs at least two different rows, to put one in the other's place."
            )
    return test, pool


def check_same_bounds(name: str, rows: Any, data: Any) -> None:
    """Raise if continuous actions would be scaled otherwise than the data's."""
    if is_continuous(rows) and (box := get_box(data)) and rows.action_bounds:
        expected = check_bounds((box.low, box.high))
        if (actual := check_bounds(rows.action_bounds, len(box.low))) != expected:
            raise ValueError(
                f"{name} must have the data's action_bounds, {format_bounds(expected)}, got "
                f"{format_bounds(actual)}."
            )


def check_rows(name: str, rows: Any, algorithm: Algorithm | None, model: Model, data: Any) -> Any:
    """Check the spare, test or pool rows, and return them in the form of `data`.

    Pass no algorithm for rows that are only scored. They need not be double samples, nor have all
    of the data's fields.
    """
    try:
        if isinstance(rows, Experience) and (is_continuous(rows) or is_continuous(data)):
            rows = model.convert_rows(check_experience(rows))
        else:
            rows = convert_data(algorithm or LSTD(), rows, linear=not model.reads_experience)
        rows = convert_to_numpy(rows)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In {name}: {error}") from error
    rows = model.match_rows(name, rows, data)
    if algorithm is not None and per_row(rows).keys() != per_row(data).keys():
        fields = [", ".join(per_row(x)) for x in (data, rows)]
        raise ValueError(f"{name} must have the data's fields, {fields[0]}, got {fields[1]}.")
    return rows


def _label_units(name: str, labels: ArrayLike | None, size: int) -> np.ndarray:
    return np.arange(size) if labels is None else episode_numbers(name, labels, size)


def convert_to_numpy(rows: Any) -> Any:
    """Convert rows to NumPy arrays, with floats in float64 and factored features made dense."""
    dense_rows = jax.tree.map(dense, rows, is_leaf=lambda x: isinstance(x, Factored))
    return FLOAT64.cast(jax.tree.map(np.asarray, dense_rows))
