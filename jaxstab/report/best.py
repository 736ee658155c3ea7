"""The best value of a setting, by the area under a curve."""

import numpy as np
import pandas as pd
import xarray as xr

from jaxstab.metrics.registry import get_metric
from jaxstab.numerics import checks
from jaxstab.report import summary


def best(
    runs: xr.Dataset,
    axis: str,
    *,
    variable: str,
    confidence: float = 0.95,
    split: bool = False,
    maximize: bool | None = None,
) -> pd.DataFrame:
    """For each point of the other axes, the value of `axis` with the best mean over the steps.

    Choosing and reporting on the same seeds makes the best mean look too good, especially where
    several values are nearly as good. `split=True` removes that selection bias. A value at which
    runs failed wins only if no other has fewer failures, since its mean describes only the
    surviving runs. Where the axis changes nothing, as for a rule without that field, the value is
    NaN.

    Args:
        runs: What `sweep` or `load` returns.
        axis: A key of `over`, "algorithm" or "problem".
        variable: The curve, such as "mspbe" or "return".
        confidence: The level of the interval.
        split: Choose on every other seed, and report on the rest.
        maximize: Whether more is better. By default it is so for a return, and for nothing else.

    Returns:
        The value, in a column with the axis's name; the `mean` there and its interval from `low` to
        `high`; and how many `runs` are behind those, and how many `failed`. A point that does not
        record the variable has no row.
    """
    others = summary.check_axis(runs, axis)
    checks.choice("variable", variable, summary.measures(runs))
    confidence = checks.open_fraction("confidence", confidence)
    choosing = reporting = summary.over_the_steps(runs, variable).reset_coords(drop=True)
    if checks.flag("split", split):
        checks.integer("With split=True, the number of seeds", runs.sizes["seed"], 2)
        choosing, reporting = (choosing.isel(seed=slice(half, None, 2)) for half in (0, 1))
    count = choosing.count("seed")
    maximize = get_metric(variable).maximize if maximize is None else maximize
    costs = choosing.mean("seed") * (-1 if checks.flag("maximize", maximize) else 1)
    costs = costs.where((count == count.max(axis)) & (count > 0), np.inf)
    values = reporting.isel({axis: costs.argmin(axis)})
    answered = count.any(axis) & ~summary.is_flat(choosing, axis)
    statistics = summary.statistics(xr.Dataset({variable: values}), variable, confidence)
    recorded = summary.is_recorded(runs, variable)
    recorded = recorded.any([dim for dim in recorded.dims if dim not in others])
    table = {
        axis: values[axis] if answered.all() else values[axis].where(answered),
        **{name: statistics[name] for name in ("mean", "low", "high", "runs")},
        "failed": (values.sizes["seed"] - statistics["runs"]) * recorded,
    }
    result = xr.Dataset({name: x.reset_coords(drop=True) for name, x in table.items()})
    frame = result.to_dataframe(others) if others else summary.as_rows(result, variable, [])
    return frame[frame["runs"] + frame["failed"] > 0]
