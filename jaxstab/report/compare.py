"""Paired differences along one axis of a sweep."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxstab.numerics import checks
from jaxstab.report import summary


def compare(
    runs: xr.Dataset, axis: str, *, baseline: Any = None, confidence: float = 0.95
) -> pd.DataFrame:
    """Compare each value of an axis with a baseline, seed by seed, at each one's last step.

    A seed has the same draws at every grid point, so most of its noise cancels in the difference.
    For an earlier step, select it first: `compare(runs.sel(step=500), "algorithm")`.

    Args:
        runs: What `sweep` or `load` returns.
        axis: "algorithm", "problem", a key of `over`, "step" or "iteration".
        baseline: The value that the others are set against; by default the first that has
            results.
        confidence: The level of each interval, with no correction for multiple comparisons.

    Returns:
        For each variable and grid point: the mean `difference` from the baseline, its interval
        from `low` to `high`, the number of `pairs` behind it, and the number that `failed` because
        a run on either side has no value. With failures, it describes only the surviving pairs.

    >>> import jaxstab as js
    >>> rules = {"slow": js.TD(0.01, num_updates=200), "fast": js.TD(0.1, num_updates=200)}
    >>> runs = js.sweep(js.Stability(), rules, js.BoyanChain(degree=1), seeds=32)
    >>> row = js.compare(runs, "algorithm", baseline="slow").loc["parameter_gap", "fast"]
    >>> bool(row["low"] > 0), int(row["failed"])
    (True, 0)
    """
    summary.check_runs(runs)
    confidence, grid = checks.open_fraction("confidence", confidence), summary.grid_dims(runs)
    axes = grid + [dim for dim in summary.TIME if dim in runs.dims]
    if axis not in axes:
        raise ValueError(f"axis must be one of this sweep's axes, {axes}, got {axis!r}.")
    labels = runs[axis].values.tolist()
    if len(labels) < 2:
        raise ValueError(f"There is nothing to compare: {axis} has the one value {labels[0]!r}.")
    matches = [k for k, label in enumerate(labels) if label in (baseline, str(baseline))]
    if baseline is not None and not matches:
        raise ValueError(f"baseline must be a value of {axis}, {labels}, got {baseline!r}.")
    for first in matches[:1] or range(len(labels) - 1):
        if len(table := _compare_with(runs, axis, first, confidence)):
            return table
    given = f"at {axis}={baseline!r} and at another" if matches else f"at two values of {axis}"
    raise ValueError(f"There is nothing to compare: no run has results {given}.")


def _compare_with(runs: xr.Dataset, axis: str, first: int, confidence: float) -> pd.DataFrame:
    tables, grid = [], summary.grid_dims(runs)
    for name in (name for name in summary.measures(runs) if axis in runs[name].dims):
        selected = runs if axis in summary.TIME else summary.at_the_end(runs, name)
        values, failed, _ = summary.values_and_failures(selected, name)
        others = {axis: np.delete(np.arange(runs.sizes[axis]), first)}
        paired = values.isel(others) - values.isel({axis: first}, drop=True)
        width = np.ptp(summary.get_range(values, name))
        low, high = summary.mean_interval(paired, confidence, -width, width)
        failed = failed.isel(others) | failed.isel({axis: first}, drop=True)
        recorded = summary.is_recorded(selected, name)
        failed &= recorded.isel(others) & recorded.isel({axis: first}, drop=True)
        columns = {"difference": paired.mean("seed"), "low": low, "high": high}
        table = xr.Dataset(columns | {"pairs": paired.count("seed"), "failed": failed.sum("seed")})
        frame = summary.as_rows(table, name, list(dict.fromkeys([*grid, axis])))
        tables.append(frame[frame["pairs"] + frame["failed"] > 0])
    return pd.concat(tables) if tables else pd.DataFrame()
