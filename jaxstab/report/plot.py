"""`plot`: the figure that suits a result. matplotlib is loaded on the first call."""

import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pandas as pd
import xarray as xr

if typing.TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    results: Any,
    *,
    variables: Sequence[str] | None = None,
    axes: Any = None,
    log: bool | None = None,
    band: Literal["standard_error", "interval", "quantiles", "iqm"] | None = "standard_error",
    across: str | None = None,
) -> "Figure":
    """Draw a result, and return the matplotlib Figure.

    A sweep is drawn with a column for each variable, and a row for each axis of the grid with the
    other axes at their first values. Every row has each algorithm, and each problem has its own
    rows. A categorical horizontal axis has points with error bars. The legend counts the runs that
    failed, and says where a projection acted. A diverged run counts in a curve up to the step
    at which it diverged. For the default sweep this is Figure 1 of the stability paper.

    Args:
        results: What `sweep`, `evaluate`, `compare_policies`, `improve`, `certify` or a comparison
            with bounds returns; or a dict from names to sweeps of one study, to draw together.
        variables: Which variables of a sweep to draw; by default the study's main ones. Unless
            `axes` is given, "policy_gap" or "return_gap" also adds "return" if the sweep has it.
        axes: Your own matplotlib Axes to draw a sweep in, one for each panel, row by row.
        log: Whether a sweep's vertical scale is logarithmic; by default chosen from its values.
        band: Around a sweep's mean, its "standard_error", its 95% "interval" or None. "quantiles"
            draws the median, within the 10% and 90% quantiles of the runs. "iqm" draws the
            interquartile mean, within its 95% bootstrap interval.
        across: An axis of a sweep, such as "step_size", for a sensitivity curve: the mean over the
            steps at each of its values. A value at which a run failed has no point.
    """
    kind = results.attrs.get("study") if isinstance(results, xr.Dataset) else None
    is_sweep = isinstance(results, Mapping) and kind not in ("bounds", "stable_region")
    if not is_sweep and (axes is not None or (log, band, across) != (None, "standard_error", None)):
        raise ValueError("across, axes, log and band are for the figure of a sweep.")
    if kind in ("bounds", "stable_region"):
        from jaxstab.report import bounds

        return (
            bounds.plot_bounds(results) if kind == "bounds" else bounds.plot_stable_region(results)
        )
    if not is_sweep:
        from jaxstab.report import certificate, evaluation

        table = getattr(results, "comparison", results)
        if isinstance(table, pd.DataFrame) and {"value_low", "verdict"} <= set(table):
            return evaluation.plot_policies(table)
        if hasattr(results, "removal_gaps"):
            return certificate.plot_certificate(results)
        if hasattr(results, "influential"):
            return evaluation.plot_evaluation(results)
    from jaxstab.report.curves import plot_sweeps

    return plot_sweeps(results, variables, axes, log, band, across)
