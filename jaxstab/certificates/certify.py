"""`certify`: how stable one fit is, measured by fitting its twins."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxstab.algorithms.fit import prepare_fit
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.certificates.certificate import GAPS, Certificate
from jaxstab.certificates.certification_inputs import (
    CertificationInputs,
    Precision,
    concatenate_rows,
    select,
    splits_episode,
)
from jaxstab.certificates.confidence import Level
from jaxstab.certificates.inputs import (
    RowArguments,
    build_certification_inputs,
    check_same_bounds,
    check_test_and_pool,
    infer_episode_labels,
    unpack_fixed_data,
)
from jaxstab.certificates.precision import build_twins, describe_precision
from jaxstab.certificates.statements import (
    CUT_EPISODES,
    ONE_RUN,
    Scope,
    TwinPlan,
    build_certificate,
)
from jaxstab.certificates.twins import RowTwins, score_rows
from jaxstab.data.experience import Experience
from jaxstab.data.transitions import Batch, per_row
from jaxstab.engine.backends.choice import backend_name
from jaxstab.engine.rule import needs_trajectory
from jaxstab.engine.schedules import OrderName, Schedule
from jaxstab.models import get_model
from jaxstab.numerics import checks, keys
from jaxstab.numerics.linear import Factored
from jaxstab.numerics.progress import progress_bar
from jaxstab.problems.fixed import FixedRows, Names, episode_names, is_one_run, training_rows


def certify(
    algorithm: Algorithm,
    data: Batch | Experience | FixedRows,
    *,
    key: PRNGKeyArray | None = None,
    order: OrderName | ArrayLike | None = None,
    initial_weights: Any = None,
    spare: Batch | Experience | None = None,
    test: Batch | Experience | None = None,
    pool: Batch | Experience | None = None,
    episodes: ArrayLike | None = None,
    spare_episodes: ArrayLike | None = None,
    quantile: float = 0.95,
    confidence: float = 0.95,
    progress: bool | None = None,
    backend: str = "auto",
) -> Certificate:
    """Find how far a fit moves without each row, and bound how far a fresh row would move it.

    The twins run in float64, whatever the data's type, unless that could give a different result
    from `fit`, as it could for a network, or for a rule that draws random numbers in its step.

    Args:
        algorithm: Any algorithm that `fit` takes.
        data: The rows to fit. `FixedData` also supplies the episodes, spare rows and test rows.
        key: Draws a rule's order as `fit` does, the spare rows' places, and any sample of twins.
        order: How a rule takes the rows, or the rows of each update, as in `fit`.
        initial_weights: Where a rule starts, as in `fit`.
        spare: Fresh rows from the data's source, for the quantile bounds: at least 59 at the
            default quantile and confidence.
        test: Rows that are neither fitted nor spare, on which the prediction gap, the Bellman gap
            and a control rule's policy gap are measured.
        pool: Rows among which to find the worst replacement. Each costs 59 twins, at the default
            quantile and confidence.
        episodes: A label for each row; by default from the rows' `first`, if they have it.
            Episodes are then removed and replaced whole.
        spare_episodes: An episode label for each spare row, with the same default.
        quantile: The share of fresh replacements that the quantile bounds cover.
        confidence: The probability with which each such bound holds.
        progress: Whether to show a bar; by default only in a terminal or a notebook.
        backend: Name a back end, such as "scan", to fit every twin on it in full, with no shortcut.

    >>> import jaxstab as js
    >>> rows = js.Transitions([[1.0]] * 3, [1.0, 2.0, 6.0], [0.0] * 3, [[0.0]] * 3)
    >>> js.certify(js.LSTD(), rows).removal_gaps.round(6).tolist()
    [1.0, 0.5, 1.5]
    """
    level = Level.checked(quantile, confidence)
    given, notes = RowArguments(data, episodes, spare, spare_episodes, test), list[str]()
    if isinstance(data, FixedRows):
        with jax.enable_x64(True):
            given, notes = unpack_fixed_data(algorithm, given, level)
    given = infer_episode_labels(given)
    for name, rows in {"spare": given.spare, "test": given.test, "pool": pool}.items():
        check_same_bounds(name, rows, given.data)
    if initial_weights is None and get_model(algorithm).reads_experience:
        # A library's `init` may draw other numbers in float64 than `fit` would get.
        initial_weights = prepare_fit(algorithm, given.data, key, None)[3]
    unit = "row" if given.episodes is None else "episode"
    x64, backend = jax.enable_x64.value, backend_name(backend)
    with jax.enable_x64(True):
        inputs = build_certification_inputs(algorithm, given, key, order, initial_weights, backend)
        plan = _plan_twins(inputs, level, unit, pool is not None)
        test, pool = check_test_and_pool(inputs, given.test, pool)
        total = plan.num_twins + (0 if pool is None else level.min_draws * len(pool.reward))
        with progress_bar(total, "twin", progress) as bar:
            user = Precision(x64, _get_float_type(given.data) if x64 else np.dtype(np.float32))
            twins = build_twins(inputs, user, bar.update, test)
            scope = _get_scope(inputs, data, unit)
            result = build_certificate(twins, plan, scope, level, unit)
            failed = np.isnan(result.parameter_gap.expected)
            worst = None if pool is None or failed else _bound_over_pool(twins, pool, level)
    warnings = [*result.warnings, *notes, *describe_precision(twins.inputs)]
    result = dataclasses.replace(
        result, worst_over_pool=worst, warnings=warnings, _inputs=twins.inputs
    )
    if isinstance(data, FixedRows):
        return _reindex_to_all_rows(result, data, needs_trajectory(algorithm))
    names = {} if episodes is None else episode_names(episodes)
    return _label_entries(result, names, np.arange(inputs.num_units))


def _plan_twins(inputs: CertificationInputs, level: Level, unit: str, has_pool: bool) -> TwinPlan:
    """Plan a removal of every fitted unit, and a replacement by each spare at a random index."""
    count = inputs.num_units
    spare = np.arange(count, len(inputs.units.lengths))
    if 0 < len(spare) < level.min_draws:
        raise ValueError(
            f"{level.format_requirement(unit + 's')}, and there are {len(spare):,}: hold out "
            "more, or lower quantile or confidence."
        )
    if inputs.key is None and (len(spare) or has_pool):
        raise ValueError(
            "Spare and pool rows take places that are drawn at random: pass key=jax.random.key(0)."
        )
    replaced = _draw_indices(inputs, "spare", len(spare), count) if len(spare) else spare
    random = None
    if inputs.key is not None and inputs.order is not None and unit == "episode":
        random = np.random.default_rng(_draw_indices(inputs, "resized", 4, 2**31))
    return TwinPlan(np.full(count, 1 / count), spare, replaced, random)


def _get_scope(inputs: CertificationInputs, data: Any, unit: str) -> Scope:
    scope = Scope()
    if isinstance(data, FixedRows) and is_one_run(data):
        scope = Scope(no_bounds=ONE_RUN)
    elif any(splits_episode(*x) for x in _get_labeled_rows(inputs, data)):
        scope = Scope(no_bounds=ONE_RUN if unit == "row" else CUT_EPISODES)
    if inputs.is_sum_over_units:
        return scope
    given_order = inputs.order_name is None
    return scope.restrict_to_ordered_fit(inputs.units, inputs.units.lengths, given_order)


def _get_labeled_rows(inputs: CertificationInputs, data: Any) -> list[tuple[Any, np.ndarray]]:
    """Return a pair of rows and their unit labels for each set of rows that the user gave."""
    if isinstance(data, FixedRows):
        return [] if data.episodes is None else [(data.data, np.asarray(data.episodes))]
    parts = slice(inputs.size), slice(inputs.size, None)
    return [select((inputs.rows, inputs.unit), part) for part in parts]


def _get_float_type(data: Any) -> np.dtype:
    """The float type in which `fit` would take these data when float64 is enabled."""
    leaves = jax.tree.leaves(per_row(data), lambda x: isinstance(x, Factored))
    fields = (x for x in leaves if not isinstance(x, Factored))
    return np.dtype(checks.float_type(checks.real("data", x) for x in fields))


def _draw_indices(inputs: CertificationInputs, purpose: str, count: int, size: int) -> np.ndarray:
    assert inputs.key is not None
    return np.asarray(keys.indices(keys.stream(inputs.key, f"{purpose} places"), count, size))


def _bound_over_pool(certified: RowTwins, pool: Any, level: Level) -> float:
    """Compute `Certificate.worst_over_pool`, an upper bound on a quantile of independent draws.

    Each draw takes a random index and, for a rule with a named order, a fresh order. It fits a twin
    with each pool row at that index. The draw's value is the greatest range, over those twins, of
    the squared TD error at any one pool row.
    """
    size, rows = certified.inputs.size, concatenate_rows(certified.inputs.fitted, pool)
    inputs = dataclasses.replace(certified.inputs, rows=rows, unit=np.arange(len(rows.reward)))
    twins = RowTwins(inputs, certified.tick)
    versions, worst = np.arange(size, len(rows.reward)), []
    for draw, index in enumerate(_draw_indices(inputs, "pool", level.min_draws, size)):
        if inputs.order is not None and inputs.order_name is not None:
            assert inputs.key is not None
            key = keys.stream(inputs.key, f"pool order {draw}")
            order = Schedule(inputs.order_name, key).order(inputs.algorithm, size)  # type: ignore[arg-type]
            twins = RowTwins(dataclasses.replace(inputs, order=np.asarray(order)), certified.tick)
        least, most = np.full(len(versions), np.inf), np.zeros(len(versions))
        for _, change in twins.changes(np.full(len(versions), index), versions):
            if len(change):
                with np.errstate(over="ignore", invalid="ignore"):
                    loss = score_rows(inputs, twins.flat_weights + change, pool)[1] ** 2
                least, most = np.minimum(least, loss.min(0)), np.maximum(most, loss.max(0))
        worst.append(np.max(most - least) if np.isfinite(most).all() else np.inf)
    return level.upper_quantile(np.array(worst))


def _reindex_to_all_rows(result: Certificate, problem: FixedRows, in_sequence: bool) -> Certificate:
    """Renumber a certificate from the problem's training rows or episodes to all of them.

    The held-out ones get a removal gap of NaN.
    """
    rows, size = training_rows(problem, in_sequence), len(problem.data.reward)
    is_fitted = np.isin(np.arange(size), rows)
    if result.setup["unit"] == "episode":
        is_fitted = np.bincount(np.asarray(problem.episodes), is_fitted) > 0
    changes: dict[str, Any] = {"_fitted": (rows, size)}
    for name in GAPS:
        if (gap := getattr(result, name)) is not None:
            removals = np.full(len(is_fitted), np.nan)
            removals[is_fitted] = gap.removals
            changes[name] = dataclasses.replace(gap, removals=removals)
    names = vars(problem).get("_names", {})
    return _label_entries(dataclasses.replace(result, **changes), names, np.flatnonzero(is_fitted))


def _label_entries(result: Certificate, names: Names, indices: np.ndarray) -> Certificate:
    """Renumber each listed unit by `indices`, and add its label from each column of `names`."""

    def add_labels(entry: dict[str, Any]) -> dict[str, Any]:
        index = int(indices[entry["index"]])
        return {name: labels[index] for name, labels in names.items()} | entry | {"index": index}

    influential, decisive = ([*map(add_labels, x)] for x in (result.influential, result.decisive))
    return dataclasses.replace(result, influential=influential, decisive=decisive)
