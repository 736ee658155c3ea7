"""Means, standard errors and intervals over seeds, with every failed run counted."""

import json
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
import scipy.special
import xarray as xr

from jaxstab.metrics.registry import get_metric
from jaxstab.numerics import checks
from jaxstab.numerics.solution import RUN_VARIABLES, Status, is_complete
from jaxstab.report.interquartile import estimate_interquartile_mean

# The axes along which a study records its progress.
TIME = ("step", "iteration")


def summarize(
    runs: xr.Dataset,
    *,
    confidence: float | None = None,
    quantiles: Iterable[float] = (),
    statistic: Literal["mean", "iqm"] = "mean",
) -> pd.DataFrame:
    """Summarize each variable over the seeds, at each grid point's last step or iteration.

    For an earlier one, select it first: `summarize(runs.sel(step=500))`.

    Args:
        runs: What `sweep` or `load` returns.
        confidence: Adds `low` and `high`, an interval for the mean at this level, such as 0.95.
        quantiles: Adds a column for each, named as in `q0.9`. Gaps are heavy-tailed, so the
            typical run and the worst ones can be far from the mean.
        statistic: "iqm" adds `iqm`, the mean without the lowest and the highest quarter of the
            runs. `low` and `high` are then its percentile bootstrap interval, by default at 0.95.

    Returns:
        A table with the `mean` over the `runs` that have a value, and its `standard_error`.
        `failed` counts the runs that have none. `flagged` counts those among `runs` whose status is
        not OK: out of range, a minimum-norm solution, or a policy kept after a failed fit. If a
        projection acted anywhere, `projected` is the share of epochs in which it did, and `radius`
        is its radius.
    """
    check_runs(runs)
    confidence = None if confidence is None else checks.open_fraction("confidence", confidence)
    levels = [checks.fraction("quantiles", q) for q in np.ravel(quantiles)]  # type: ignore[call-overload]
    is_mean = checks.choice("statistic", statistic, ("mean", "iqm")) == "mean"
    projection, tables = _projection(runs), []
    for name in measures(runs):
        final = at_the_end(runs, name)
        table = statistics(final, name, confidence if is_mean else None, levels).assign(projection)
        if not is_mean:
            values = values_and_failures(final, name)[0]
            table = table.assign(estimate_interquartile_mean(values, confidence or 0.95))
        frame = as_rows(table, name, grid_dims(runs))
        tables.append(frame[frame["runs"] + frame["failed"] > 0])
    return pd.concat(tables)


def statistics(
    runs: xr.Dataset, name: str, confidence: float | None = None, quantiles: Iterable[float] = ()
) -> xr.Dataset:
    """`summarize` for one variable, at every step."""
    values, failed, flagged = values_and_failures(runs, name)
    count = values.count("seed")
    mean = values.mean("seed")
    spread = ((values - mean) ** 2).sum("seed") / (count - 1).where(count > 1)
    table = {
        "mean": mean,
        "standard_error": (spread / count) ** 0.5,
        "runs": count,
        "failed": failed.sum("seed"),
        "flagged": flagged.sum("seed"),
    }
    if confidence is not None:
        table["low"], table["high"] = mean_interval(values, confidence, *get_range(values, name))
    for level in quantiles:
        found = values.where(count > 0, 0).quantile(level, "seed")
        table[f"q{level:g}"] = found.drop_vars("quantile").where(count > 0)
    return xr.Dataset(table)


def get_range(values: xr.DataArray, name: str) -> tuple[float, float]:
    """The range of a variable, which is unbounded if the user has transformed it to leave it."""
    metric = get_metric(name)
    outside = ((values < metric.low) | (values > metric.high)).any()
    return (-np.inf, np.inf) if outside else (metric.low, metric.high)


def mean_interval(
    values: xr.DataArray, confidence: float, low: float = -np.inf, high: float = np.inf
) -> tuple[xr.DataArray, xr.DataArray]:
    """Return an interval for the mean over seeds, ignoring NaN, within `low` and `high`.

    A few large gaps carry much of the mean, and a sample that lacks them has both a low mean and a
    low spread. So Student's interval is widened on the side of the long tail, to that of Hall's
    transformation (1992), which removes the first-order effect of skewness.
    """
    count = values.count("seed").where(lambda n: n > 1)
    mean = values.sum("seed") / count
    deviation = values - mean
    spread = ((deviation**2).sum("seed") / (count - 1)) ** 0.5
    skew = ((deviation / spread.where(spread > 0)) ** 3).sum("seed") / count
    a = skew / (3 * np.sqrt(count))
    quantile = scipy.special.stdtrit(count - 1, (1 + confidence) / 2)

    def pivot(q: xr.DataArray) -> xr.DataArray:
        """The t at which t + a t^2 + a^2 t^3 / 3 + a / 2 is q."""
        root = np.cbrt(1 + 3 * a * (q - a / 2))
        return 3 * (q - a / 2) / (root**2 + root + 1)

    error = spread / np.sqrt(count)
    above, below = np.maximum(quantile, -pivot(-quantile)), np.maximum(quantile, pivot(quantile))
    return (mean - below * error).clip(low, high), (mean + above * error).clip(low, high)


def values_and_failures(
    runs: xr.Dataset, name: str
) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    """Return a variable's values (NaN unless finite), and the masks `failed` and `flagged`.

    `failed` marks the values that are missing because a run failed. `flagged` marks finite values
    from runs whose status is not OK.
    """
    values = runs[name].astype(float)
    troubled = padded = xr.zeros_like(values, bool)
    if _has_status(runs, name):
        troubled = troubled | (runs["status"] > Status.OK)
        padded = is_complete(runs["status"])
        values = values.where(runs["status"] >= Status.OK)
    else:
        troubled = troubled | values.isnull().all([dim for dim in TIME if dim in values.dims])
    valid = abs(values) < np.inf
    # A NaN with a good status only pads a run that is shorter than its neighbors.
    failed = ~valid & ((troubled & ~padded) | np.isinf(values))
    # If runs completed and none has a value, the point does not record this variable at this step.
    is_absent = values.isnull().all("seed") & padded.any("seed")
    return values.where(valid), failed & ~is_absent, valid & troubled


def is_recorded(runs: xr.Dataset, name: str) -> xr.DataArray:
    """Return a mask of the points and steps at which some run has a value, or failed to give it."""
    values, failed, _ = values_and_failures(runs, name)
    return (values.notnull() | failed).any("seed")


def at_the_end(runs: xr.Dataset, name: str) -> xr.Dataset:
    """Select a variable and its status at each grid point's last step.

    That is the last step that any seed was meant to reach, so divergence does not move it earlier.
    """
    values, with_status = runs[name], _has_status(runs, name)
    selected = runs[[name, "status"] if with_status else [name]]
    for time in (dim for dim in TIME if dim in values.dims):
        reached = values.notnull()
        if with_status and time in runs["status"].dims:
            reached = runs["status"] >= Status.OK
        elif with_status:
            reached = reached & (runs["status"] != Status.DIVERGED)
        backwards = reached.any("seed").isel({time: slice(None, None, -1)})
        selected = selected.isel({time: runs.sizes[time] - 1 - backwards.argmax(time)}, drop=True)
    return selected.reset_coords(drop=True)


def over_the_steps(runs: xr.Dataset, name: str) -> xr.DataArray:
    """Each run's mean of a variable over its steps, or NaN if the run failed at any of them."""
    values, failed, _ = values_and_failures(runs, name)
    time = [dim for dim in TIME if dim in values.dims]
    if _has_status(runs, name) and time and set(time).isdisjoint(runs["status"].dims):
        # A run that is shorter than its neighbors is padded with NaN, whatever its status.
        failed = failed & ((runs["status"] == Status.DIVERGED) | np.isinf(runs[name]))
    return values.mean(time).where(~failed.any(time))


def check_axis(runs: xr.Dataset, axis: str, argument: str = "axis") -> list[str]:
    """Raise unless `axis` is one of the grid's, and return the others."""
    check_runs(runs)
    if axis not in (grid := grid_dims(runs)):
        raise ValueError(f"{argument} must be one of this sweep's axes, {grid}, got {axis!r}.")
    return [dim for dim in grid if dim != axis]


def is_flat(values: xr.DataArray, axis: str) -> xr.DataArray:
    """Return a mask of where `axis` changes no seed's result, as for a rule without that field."""
    first = values.isel({axis: 0}, drop=True)
    same = (values == first) | (values.isnull() & first.isnull())
    return same.all([axis, "seed"]) & (values.sizes[axis] > 1)


def as_rows(table: xr.Dataset, name: str, dims: list[str]) -> pd.DataFrame:
    """A variable's table, indexed by its name and the grid."""
    table = table.reset_coords(drop=True).expand_dims(variable=[name])
    return table.to_dataframe(["variable", *dims])


def _has_status(runs: xr.Dataset, name: str) -> bool:
    return "status" in runs and set(runs["status"].dims) <= set(runs[name].dims)


def _projection(runs: xr.Dataset) -> dict[str, xr.DataArray]:
    if "projected" not in runs or not (runs["projected"] > 0).any():
        return {}
    within = [dim for dim in runs["projected"].dims if dim not in grid_dims(runs)]
    shares, radii = runs["projected"].astype(float), runs["projection_radius"].astype(float)
    return {"projected": shares.mean(within), "radius": radii.mean(within)}


def check_runs(runs: xr.Dataset) -> None:
    """Raise unless `runs` is what `sweep` returns."""
    if not isinstance(runs, xr.Dataset) or "seed" not in runs.dims:
        raise TypeError("runs must be a Dataset with a seed dimension, as sweep and load return.")


def grid_dims(runs: xr.Dataset) -> list[str]:
    """The dimensions that came from `over`, and any others before `seed`."""
    dims = [str(dim) for dim in next(iter(runs.data_vars.values())).dims]
    named = json.loads(runs.attrs.get("configuration", "{}")).get("axes", ())
    return [dim for index, dim in enumerate(dims) if index < dims.index("seed") or dim in named]


def measures(runs: xr.Dataset) -> list[str]:
    """Return the names of the variables to average: those with one number per run or per step.

    `RUN_VARIABLES`, which only say how a fit ended, are left out.
    """
    known = {*grid_dims(runs), "seed", *TIME}
    return [str(n) for n, x in runs.items() if n not in RUN_VARIABLES and set(x.dims) <= known]
