"""One panel of a sweep's figure: a variable's curves, or its points on a categorical axis."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from jaxstab.metrics.registry import get_metric
from jaxstab.numerics.solution import Status
from jaxstab.report import style
from jaxstab.report.findings import RATES, fit_rate
from jaxstab.report.interquartile import estimate_interquartile_mean
from jaxstab.report.rows import Curve, list_categories
from jaxstab.report.summary import TIME, statistics, values_and_failures

# The labels of what is not a metric.
_LABELS = {
    "status": "Fits that are not OK",
    "step": "Updates",
    "iteration": "Iteration",
    "num_samples": "Samples $n$",
    "step_size": r"Step size $\alpha$",
    "trace": r"Trace decay $\lambda$",
}
Band = Literal["standard_error", "interval", "quantiles", "iqm"] | None
# The most characters of category labels that fit side by side under a panel, and the fewest
# at which a label is wrapped.
_AXIS_WIDTH, _MIN_LABEL_WIDTH = 40, 12


def draw_panel(
    panel: Axes,
    curves: Sequence[Curve],
    name: str,
    across: str | None,
    log: bool | None,
    band: Band,
) -> None:
    """Draw the variable `name` of each of `curves` against the axis `across`."""
    rates, categories = across == "num_samples", list_categories([x.runs for x in curves], across)
    # Twins often act identically, and a logarithmic scale cannot show their gap of 0.
    log = False if log is None and get_metric(name).group == "policy" else log
    if name == "return":  # A control changes only the second twin, so it repeats the data's return.
        shown = [x.runs[name].variable for x in curves if not x.is_control]
        curves = [
            x
            for x in curves
            if not (x.is_control and any(map(x.runs[name].variable.equals, shown)))
        ]
    means, has_failures = [], False
    for index, (runs, _, look, is_control) in enumerate(curves):
        if name == "status":
            share = (runs["status"] > Status.OK).where(runs["status"] >= Status.OK)
            table = _compute_band(xr.Dataset({"share": share}), "share", band and "standard_error")
        else:
            table = _compute_band(runs, name, band)
        table = _squeeze_time(table, across)
        has_failures |= bool(table["failed"].any())
        if categories and across in table.dims:
            offset = (index - (len(curves) - 1) / 2) * min(0.15, 0.8 / len(curves))
            x = [categories.index(str(label)) + offset for label in table[across].values]
            panel.plot(x, table["line"].values, **style.convert_to_marker(look))
            panel.vlines(x, table["low"], table["high"], color=look["color"], linewidth=1.2)
        else:
            _draw_curve(panel, table, across, look, is_control)
        # A gap is 0 until an update reads the changed unit. Ignore those zeros in choosing a scale.
        line = table["line"].values.ravel()
        means.append(line[line != 0] if across in TIME and line.any() else line)
        if rates and name in RATES and np.isfinite(fitted := fit_rate(runs, name)[0]):
            position = 0.04, 0.04 + 0.08 * (len(curves) - 1 - index)
            text = f"slope {fitted:.2f}"
            panel.annotate(text, position, xycoords="axes fraction", color=look["color"])

    drawn = np.concatenate(means)
    drawn = drawn[np.isfinite(drawn)]
    if not len(drawn):
        text = "every run failed" if has_failures else "no results"
        panel.annotate(text, (0.5, 0.5), xycoords="axes fraction", ha="center")
    elif name == "status":
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.set_ylim(0, max(0.1, 1.1 * drawn.max()))
    elif log and drawn.min() < 0:
        panel.set_yscale("symlog", linthresh=np.abs(drawn[drawn != 0]).min())
    elif (log and drawn.max() > 0) or (
        log is None and drawn.min() > 0 and (rates or drawn.max() > 300 * drawn.min())
    ):
        panel.set_yscale("log")
    if across in TIME:
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    elif categories:
        _label_categories(panel, categories)
    elif across is None:
        panel.set_xticks([])
    elif _spans_decades(curves[0].runs[across].values):
        in_halves = not (np.log2(curves[0].runs[across].values) % 1).any()
        panel.set_xscale("log", base=2 if in_halves else 10)
        panel.xaxis.set_minor_formatter(NullFormatter())
    panel.set_xlabel(_LABELS.get(across or "", style.literal(across or "")))
    panel.set_ylabel(_LABELS.get(name, get_metric(name).label))


def _label_categories(panel: Axes, categories: Sequence[str]) -> None:
    """Put a tick at each category. Long labels are wrapped, or slanted if there are many."""
    width, slant = _AXIS_WIDTH // len(categories), dict[str, Any]()
    if width >= _MIN_LABEL_WIDTH:
        categories = [textwrap.fill(label, width) for label in categories]
    elif width < max(map(len, categories)):
        slant = {"rotation": 25, "ha": "right", "rotation_mode": "anchor", "fontsize": 8}
    panel.set_xticks(range(len(categories)), list(map(style.literal, categories)), **slant)
    panel.set_xlim(-0.5, len(categories) - 0.5)
    panel.xaxis.grid(False)


def _squeeze_time(table: xr.Dataset, across: str | None) -> xr.Dataset:
    """Squeeze out a time axis with one record, unless it is `across` and the record is past 0.

    A closed form has results only at step 0, so it counts as having one record.
    """
    for dim in [dim for dim in TIME if dim in table.dims]:
        recorded = table["runs"].any([other for other in table.dims if other != dim])
        if not table[dim][recorded].any():
            table = table.isel({dim: [0]})
        if table.sizes[dim] == 1 and (dim != across or not table[dim].any()):
            table = table.squeeze(dim)
    return table


def _compute_band(runs: xr.Dataset, name: str, band: Band) -> xr.Dataset:
    """A variable's statistics, with its `line` and the `low` and `high` edges of its band."""
    if band == "quantiles":
        table = statistics(runs, name, quantiles=(0.1, 0.5, 0.9))
        return table.rename({"q0.1": "low", "q0.5": "line", "q0.9": "high"})
    if band == "interval":
        return statistics(runs, name, 0.95).rename(mean="line")
    if band == "iqm":
        estimate = estimate_interquartile_mean(values_and_failures(runs, name)[0], 0.95)
        return statistics(runs, name).assign(estimate).rename(iqm="line")
    table = statistics(runs, name).rename(mean="line")
    error = table["standard_error"] if band else np.nan
    return table.assign(low=table["line"] - error, high=table["line"] + error)


def _draw_curve(
    panel: Axes, table: xr.Dataset, across: str | None, look: Mapping[str, Any], is_control: bool
) -> None:
    """Draw a line and its band. A control is fainter, so that the data's gap stays legible."""
    band_look = {"color": look["color"], "alpha": 0.08 if is_control else 0.2, "linewidth": 0}
    if across is None or across not in table.dims:
        # A closed-form answer is the same at any number of updates.
        line, low, high = (table[part].item() for part in ("line", "low", "high"))
        if np.isfinite(line):
            panel.axhline(line, **look)
        if np.isfinite(low):
            panel.axhspan(low, high, **band_look)
        return
    if across in TIME:  # Other grid points may have records at steps that this one lacks.
        table = table.isel({across: table["runs"] + table["failed"] > 0})
    table = table.sortby(across)
    x, line, low, high = (table[part].values for part in (across, "line", "low", "high"))
    marker = "o" if len(x) <= (1 if is_control else 20) else None
    panel.plot(x, line, marker=marker, markersize=3, linewidth=1.1 if is_control else None, **look)
    if np.isfinite(low).any():
        panel.fill_between(x, low, high, **band_look)


def _spans_decades(values: np.ndarray) -> bool:
    return values.min() > 0 and values.max() >= 10 * values.min()
