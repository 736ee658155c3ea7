"""Twins that differ in some rows: their data, their fits, and their curves up to any divergence."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxstab.algorithms.fit import create_named_schedule
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.transitions import all_finite, per_row
from jaxstab.engine.edits import Dataset, Edit
from jaxstab.engine.rule import is_rule, takes_steps
from jaxstab.engine.run import Outcome, Run, submit
from jaxstab.engine.schedules import OrderName, get_recorded_steps
from jaxstab.engine.statistics import adopt_statistics
from jaxstab.models import Model
from jaxstab.numerics import keys
from jaxstab.numerics.branch import in_any_run
from jaxstab.numerics.reductions import max_abs
from jaxstab.numerics.solution import Status, is_complete
from jaxstab.problems.fixed import FixedRows
from jaxstab.problems.protocols import Problem, draw, draw_trajectory, initial_weights
from jaxstab.studies.study import Results, get_status_results, get_worst_status, mask_failed

Change = Literal["data", "target", "none", "order", "rounding", "episode"]
Sampling = Literal["independent", "trajectory"]


class TwinData(NamedTuple):
    """A dataset, the changed row's index, and that row's version in each twin, stacked.

    If several rows change, `row` is a vector, and `versions` has the twins' axis and then its.
    """

    data: Any
    row: Int[Array, "*count"]
    versions: Any


def draw_twins(
    problem: Problem,
    key: PRNGKeyArray,
    size: int,
    changed: Change,
    model: Model,
    *,
    double: bool,
    sampling: Sampling = "independent",
    count: int | None = None,
) -> TwinData:
    """One seed's twin datasets, which are the same for every algorithm. `count` rows change."""
    total, choice = size + (count or 1), keys.stream(key, "changed row")
    if isinstance(problem, FixedRows) and count and total > problem.num_training:
        raise ValueError(
            f"{size:,} rows and {count:,} to replace some were asked for, and the data have "
            f"{problem.num_training:,} to draw from: lower num_samples or changed_fraction."
        )
    if sampling == "trajectory":
        drawn = draw_trajectory(problem, keys.stream(key, "data"), total, model)
    else:
        drawn = draw(problem, keys.stream(key, "data"), total, double=double, model=model)
    data = jax.tree.map(lambda x: x[:size], drawn)
    row = keys.distinct(choice, count, size) if count else keys.indices(choice, 1, size)[0]
    # Fixed data have no target distribution, and a separate draw could repeat a row of `data`.
    changed = "data" if changed == "target" and isinstance(problem, FixedRows) else changed
    if changed == "target":
        stream = keys.stream(key, "changed")
        versions = draw(problem, stream, 2 * row.size, double=double, target=True, model=model)
        if getattr(data, "ratio", None) is not None:
            # The target policy picked these rows' actions, so their ratios are 1.
            given = per_row(versions) | {"ratio": jnp.ones_like(versions.reward)}
            versions = dataclasses.replace(data, **given)
        versions = jax.tree.map(lambda x: x.reshape(2, *row.shape, *x.shape[1:]), versions)
        data = jax.tree.map(lambda x, both: x.at[row].set(both[0]), data, versions)
        return TwinData(data, row, versions)
    fresh = np.arange(size, total, dtype=np.int32).reshape(row.shape)
    rows = jnp.stack([row, fresh if changed == "data" else row])
    versions = jax.tree.map(lambda x: x[rows], drawn)
    if sampling == "trajectory":
        versions = dataclasses.replace(versions, first=jnp.stack([data.first[row]] * 2))
    if changed == "rounding":
        versions = _nudge_second_version(versions)
    return TwinData(data, row, versions)


def create_run(
    algorithm: Algorithm,
    model: Model,
    problem: Problem,
    data: Any,
    key: PRNGKeyArray,
    every: int,
    order: OrderName = "uniform",
) -> Run:
    """Build one seed's `Run` on `data`, which records the weights at each of `record_steps`."""
    start, draws = initial_weights(problem, data, model, key), keys.stream(key, "order")
    start = adopt_statistics(algorithm, model, start, data)
    schedule = create_named_schedule(algorithm, order, draws)
    return Run(algorithm, model, Dataset(data), start, schedule, draws, record_every=every)


def with_edits(run: Run, edits: Edit) -> Outcome:
    """A fit for each of these edits of one unit, stacked. They share the order of draws."""
    each = jax.vmap(lambda edit: submit(dataclasses.replace(run, edit=edit)), (Edit(None, 0, 0),))
    return each(edits)


def on_each_version(run: Run, twins: TwinData) -> Outcome:
    """A fit with each version of the changed rows, stacked. They share the order of draws."""
    if not twins.row.ndim:
        return with_edits(run, Edit(twins.row, twins.versions))

    def fit(version: Any) -> Outcome:
        rows = jax.tree.map(lambda x, new: x.at[twins.row].set(new), twins.data, version)
        return submit(dataclasses.replace(run, dataset=Dataset(rows)))

    return jax.vmap(fit)(twins.versions)


def in_two_orders(run: Run, other: PRNGKeyArray) -> Outcome:
    """Fit in the run's order and in one drawn from the `other` key, and stack the outcomes."""

    def fit(key: PRNGKeyArray) -> Outcome:
        return submit(dataclasses.replace(run, schedule=dataclasses.replace(run.schedule, key=key)))

    assert run.schedule.key is not None
    return jax.vmap(fit)(jnp.stack([run.schedule.key, other]))


def record_steps(algorithm: object, every: int) -> np.ndarray:
    """The number of updates at each record. A solver has a single record."""
    if takes_steps(algorithm):
        return get_recorded_steps(algorithm, every)
    return np.array([algorithm.num_updates if is_rule(algorithm) else 0])


def mask_diverged(
    curves: Results, fits: Outcome, steps: np.ndarray, scored_on: Any, extras: Results
) -> Results:
    """Fill the curves with NaN from the first step at which any fit diverged, and add a status.

    A curve that is not finite also fails the run. That counts as overflow, unless `scored_on`, the
    data behind the curves, are not finite either: then the result has `bad_data`. The `extras` get
    NaN at the same steps, but never fail a run.
    """
    broken = fits.diverged.reshape(-1, len(steps)).any(0)
    for curve in curves.values():
        broken |= ~jnp.isfinite(curve)
    # The first broken step is the one farthest from `end`. If none is broken, `first` is `end`.
    end, counts = int(steps[-1]) + 1, jnp.asarray(steps, jnp.int32)
    first = end - max_abs(jnp.where(broken, end - counts, 0))
    lost, status = counts >= first, get_worst_status(fits.solution.status)
    status = jnp.where(lost[-1] & is_complete(status), Status.DIVERGED, status)

    finite = jax.lax.cond(in_any_run(lost[-1]), all_finite, lambda _: jnp.array(True), scored_on)
    finite &= fits.solution.finite_data is None or jnp.all(fits.solution.finite_data)
    results = mask_failed(curves, where=lost)
    for name, values in extras.items():
        results |= mask_failed({name: values}, where=jnp.expand_dims(lost, range(1, values.ndim)))
    diverged = (status == Status.DIVERGED) & finite
    results["diverged_at"] = jnp.where(diverged, first.astype(float), jnp.nan)
    return results | get_status_results(
        dataclasses.replace(fits.solution, finite_data=finite), status
    )


def _nudge_second_version(versions: Any) -> Any:
    """Move the second version's reward and features, or observation, one ulp toward 0."""

    def nudged(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        fixed = jax.lax.stop_gradient(x[1])
        return x.at[1].add(jnp.nextafter(fixed, jnp.zeros_like(fixed)) - fixed)

    names = vars(versions).keys() & {"reward", "features", "observation"}
    return dataclasses.replace(
        versions, **{name: jax.tree.map(nudged, getattr(versions, name)) for name in names}
    )
