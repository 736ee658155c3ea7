"""How fast a mean falls or grows along an axis, as a power law."""

import numpy as np
import pandas as pd
import xarray as xr

from jaxstab.numerics import checks
from jaxstab.report import summary


def slope(runs: xr.Dataset, axis: str, *, confidence: float = 0.95) -> pd.DataFrame:
    """The least-squares slope of each variable's log mean against the log of an axis.

    Means are taken at the last step. A value of the axis is left out if its mean is not above 0,
    or if a run failed there, since the mean then describes only the surviving runs. The interval
    covers sampling error over seeds, and does not say whether the points lie on a line.

    Args:
        runs: What `sweep` or `load` returns.
        axis: A key of `over` whose values are above 0, such as "num_samples".
        confidence: The level of the interval.

    Returns:
        For each variable and point of the other axes: the `slope`, its interval from `low` to
        `high`, and the least and the greatest value of the axis that it rests on, `from` and `to`.
    """
    others = summary.check_axis(runs, axis)
    confidence, sizes = checks.open_fraction("confidence", confidence), runs[axis].values
    if (
        sizes.dtype.kind not in "iuf"
        or len(sizes) < 2
        or not np.all((sizes > 0) & (sizes < np.inf))
    ):
        raise ValueError(
            f"A log-log slope needs two or more finite values of {axis} above 0, got "
            f"{sizes.tolist()}."
        )
    tables = (
        summary.as_rows(
            log_log(summary.at_the_end(runs, name), name, axis, confidence), name, others
        )
        for name in summary.measures(runs)
    )
    return pd.concat(tables)


def log_log(runs: xr.Dataset, name: str, axis: str, confidence: float = 0.95) -> xr.Dataset:
    """Compute `slope` for one variable.

    The slope is a weighted sum of log means. The interval uses the delta method: each seed
    contributes the same weighted sum of its values divided by the means. That accounts for the
    correlation between one seed's runs.
    """
    values, failed, _ = summary.values_and_failures(runs, name)
    mean = values.mean("seed")
    used = ~failed.any("seed") & (mean > 0)
    used = used & (used.sum(axis) > 1)
    mean, size = mean.where(used), values[axis].where(used)
    logs, log_mean = (x.copy(data=np.log(x.values)) for x in (size, mean))
    centered = logs - logs.sum(axis) / used.sum(axis).where(used.any(axis))
    weight = centered / (centered**2).sum(axis) * ~summary.is_flat(values, axis)
    fitted = (weight * log_mean).sum(axis, min_count=1)
    low, high = summary.mean_interval(fitted + (weight * values / mean).sum(axis), confidence)
    ends = {"from": size.fillna(np.inf).min(axis), "to": size.fillna(0).max(axis)}
    return xr.Dataset({"slope": fitted, "low": low, "high": high} | ends).where(used.any(axis))
