"""What a sweep says about the papers' claims."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.special
import xarray as xr

from jaxstab.numerics.solution import Status
from jaxstab.report.slope import log_log
from jaxstab.report.summary import check_runs, grid_dims

GAPS = ("parameter_gap", "bellman_gap", "true_error_gap", "generalization_gap")
# The gaps to show for a network, whose weights mean little, or where true values are not known.
MODEL_FREE_GAPS = ("prediction_gap", "bellman_gap", "parameter_gap", "generalization_gap")
RATES = ("residual_gap", "excess_residual", "value_error")
# A difference is significant if its two-sided interval at this level excludes 0.
_LEVEL = 0.99


def findings(runs: xr.Dataset) -> pd.DataFrame:
    """Test the claims of a study's paper against a sweep.

    For `Stability`, whether each gap grows with the updates, with the target period and with
    undersampling. Each verdict rests on a 99% interval for the difference within a seed, at the
    smallest period, the least undersampling and the first value of any other axis. A gap that
    peaks and falls does not grow with the updates. A run that diverged counts as failed throughout.

    For `BellmanResidual` over `num_samples`, the log-log slopes of the mean errors.
    """
    check_runs(runs)
    if "parameter_gap" in runs:
        columns = [
            "finding",
            "variable",
            "verdict",
            "difference",
            "standard_error",
            "between",
            "failed",
        ]
        return pd.DataFrame(_stability(runs), columns=columns).set_index(columns[:2])
    if "residual_gap" in runs and runs.sizes.get("num_samples", 0) > 1:
        first = runs.isel({dim: 0 for dim in grid_dims(runs) if dim != "num_samples"})
        rows = [(name, *fit_rate(first, name)) for name in RATES]
        return pd.DataFrame(rows, columns=["variable", "slope", "from", "to"]).set_index("variable")
    raise ValueError(
        "findings needs a Stability sweep, or a BellmanResidual sweep over num_samples."
    )


def fit_rate(runs: xr.Dataset, name: str) -> tuple[Any, ...]:
    """Return the slope of log mean against log n, and the least and greatest n in that fit."""
    table = log_log(runs, name, "num_samples")
    ends = (table[end].item() for end in ("from", "to"))
    return table["slope"].item(), *(x if np.isnan(x) else int(x) for x in ends)


def _stability(runs: xr.Dataset) -> Iterator[tuple[Any, ...]]:
    """Yield a row of the `findings` table for each claim and gap."""
    qualified = {
        "algorithm.target_period": "target_period",
        "problem.undersampling": "undersampling",
    }
    runs = runs.rename({dim: short for dim, short in qualified.items() if dim in runs.dims})
    base = {dim: runs[dim].values[0] for dim in grid_dims(runs)}
    claims = {}
    if "target_period" in base:
        periods = runs["target_period"].values
        base["target_period"] = periods.min()
        claims["larger K, larger gaps"] = "target_period", periods.max()
    if "undersampling" in base:
        weights = runs["undersampling"].values
        base["undersampling"] = weights[np.abs(weights - 1).argmin()]
        claims["more off-policy, larger gaps"] = (
            "undersampling",
            weights[np.abs(weights - 1).argmax()],
        )
    gaps = [name for name in GAPS if name in runs]
    runs = runs if "step" in runs.dims else runs.expand_dims("step", -1)

    def curves(name: str, **moved: Any) -> xr.DataArray:
        point = runs.sel(base | moved)
        values = point[name].astype(float)
        if "status" in point:
            values = values.where(point["status"] != Status.DIVERGED)
        return values.dropna("step", how="all") if values.notnull().any() else values

    for name in gaps:
        values = curves(name)
        if values.sizes["step"] > 1:
            steps, peak = values["step"].values, int(values.fillna(0).sum("seed").values.argmax())
            row = _compare(values[:, peak], values[:, -1], f"step {steps[peak]} and {steps[-1]}")
            if row[0] != "does not hold":
                row = _compare(values[:, 0], values[:, -1], f"step {steps[0]} and {steps[-1]}")
            yield "gaps grow with T", name, *row
    for claim, (dim, far) in claims.items():
        for name in gaps if far != base[dim] else ():
            between = f"{dim} {base[dim]:g} and {far:g}"
            yield (
                claim,
                name,
                *_compare(curves(name)[:, -1], curves(name, **{dim: far})[:, -1], between),
            )


def _compare(before: xr.DataArray, after: xr.DataArray, between: str) -> tuple[Any, ...]:
    """Return the verdict, mean difference, its standard error, `between` and the failed count.

    The verdict "holds" means that `after` is significantly larger than `before`, paired by seed.
    """
    paired = after.values - before.values
    kept = paired[np.isfinite(paired)]
    failed = len(paired) - len(kept)
    if len(kept) < 2:
        return "unclear", np.nan, np.nan, between, failed
    mean, error = kept.mean(), kept.std(ddof=1) / np.sqrt(len(kept))
    margin = scipy.special.stdtrit(len(kept) - 1, (1 + _LEVEL) / 2) * error
    verdict = "holds" if mean > margin else "does not hold" if mean < -margin else "unclear"
    return verdict, mean, error, between, failed
