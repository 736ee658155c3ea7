"""The figure of a sweep."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxstab.metrics.registry import get_metric_names
from jaxstab.numerics import checks
from jaxstab.numerics.solution import RUN_VARIABLES
from jaxstab.report import style
from jaxstab.report.findings import GAPS, MODEL_FREE_GAPS, RATES
from jaxstab.report.panel import Band, draw_panel
from jaxstab.report.rows import Row, horizontal, list_categories, rows
from jaxstab.report.summary import (
    TIME,
    check_axis,
    check_runs,
    is_recorded,
    measures,
    over_the_steps,
)

_MAIN = {
    "Stability": GAPS[:3],
    "BellmanResidual": ("residual", "empirical_residual", "status", *RATES),
    "PolicyIteration": ("suboptimality", "residual", "status"),
}
_NETWORK_OR_FIXED_DATA = re.compile(
    '"class": "(MLP|Network|FixedData|FixedLog|CartPole|MountainCar|Pendulum|Environment)"'
)
_COLUMNS = 3
_TITLES: dict[Band, str] = {
    "standard_error": "Mean and standard error",
    "interval": "Mean and its 95% interval",
    "quantiles": "Median and 10% to 90% quantiles",
    "iqm": "Interquartile mean and its 95% interval",
    None: "Mean",
}
# Characters per legend line (with several variables, and with one), and inches per legend line.
_LEGEND_WIDTH, _ONE_PANEL_WIDTH, _LEGEND_INCHES = 50, 40, 0.16


def plot_sweeps(
    results: Any,
    variables: Sequence[str] | None,
    axes: Any,
    log: bool | None,
    band: Band,
    axis: str | None,
) -> matplotlib.figure.Figure:
    """Draw one sweep or a dict of them. The arguments are `plot`'s; `axis` is its `across`."""
    several = isinstance(results, Mapping) and not isinstance(results, xr.Dataset) and results
    named = {str(name): runs for name, runs in results.items()} if several else {"": results}
    sweeps = list(named.values())
    for runs in sweeps:
        check_runs(runs)
    checks.choice("band", band, list(_TITLES))
    checks.choice("log", log, (True, False, None))
    names, across = _select_variables(sweeps, variables), axis or horizontal(sweeps)
    # Twins that both always fail have gaps of 0, and only the return tells that from stability.
    needs_return = "return" not in names and not {"policy_gap", "return_gap"}.isdisjoint(names)
    if needs_return and axes is None and all("return" in runs for runs in sweeps):
        names.append("return")
    if axis is not None:
        named = {name: _average_over_steps(runs, names, axis) for name, runs in named.items()}
    layout, is_categorical = rows(named, across), bool(list_categories(sweeps, across))

    figure, grid = (
        _create_axes(len(layout), names) if axes is None else _check_axes(axes, layout, names)
    )
    legend_lines, width = 0, _LEGEND_WIDTH if len(names) > 1 else _ONE_PANEL_WIDTH
    for row, panels in zip(layout, grid, strict=True):
        for name, panel in zip(names, panels, strict=True):
            draw_panel(panel, row.curves, name, across, log, band)
        legend_lines += _draw_legend(panels[0], row, width, is_categorical)
    # Different problems need not have the same scale.
    has_problems = across != "problem" and any(x.sizes.get("problem", 1) > 1 for x in sweeps)
    for column in grid.reshape(-1, 1) if has_problems else grid.T:
        _share_scale(column)
    for panel in () if axis is None or is_categorical else grid.flat:
        _limit_y_axis(panel)
    if axes is None:
        figure.set_figheight(figure.get_figheight() + _LEGEND_INCHES * legend_lines)
        seeds = " or ".join(map(str, sorted({runs.sizes["seed"] for runs in sweeps})))
        averaged = "" if axis is None else ",\nof each run's mean over its steps"
        figure.suptitle(f"{_TITLES[band]} over {seeds} seeds{averaged}", fontsize=10)
    return figure


def _average_over_steps(runs: xr.Dataset, names: Sequence[str], axis: str) -> xr.Dataset:
    """Replace each variable by its mean over the steps, or by NaN at points where a run failed."""
    check_axis(runs, axis, "across")
    means = {name: over_the_steps(runs, name) for name in names if name != "status"}
    kept = {name: runs[name] for name in RUN_VARIABLES if name in runs}
    kept = {
        name: x.max(timed) if (timed := set(TIME) & set(x.dims)) else x for name, x in kept.items()
    }
    whole = {name: x.where(x.notnull().all("seed")) for name, x in means.items()}
    return xr.Dataset(whole | kept, attrs=runs.attrs)


def _create_axes(count: int, names: Sequence[str]) -> tuple[matplotlib.figure.Figure, np.ndarray]:
    columns = len(names) if len(names) <= _COLUMNS + 1 else _COLUMNS
    figure, axes = style.panels(count * -(-len(names) // columns), columns)
    axes = axes.reshape(count, -1)
    for panel in axes[:, len(names) :].flat:
        panel.remove()
    return figure, axes[:, : len(names)]


def _check_axes(
    axes: Any, layout: Sequence[Row], names: Sequence[str]
) -> tuple[matplotlib.figure.Figure, np.ndarray]:
    """Check the user's Axes, and return their figure and the Axes as a [row, variable] array."""
    panels, needed = np.ravel(axes), len(layout) * len(names)
    if len(panels) != needed or not all(isinstance(panel, Axes) for panel in panels):
        raise ValueError(
            f"axes must be {needed} matplotlib Axes, for {len(layout)} row(s) of "
            f"{', '.join(names)}, got {len(panels)}. Choose fewer with variables= and runs.sel()."
        )
    return panels[0].figure.figure, panels.reshape(len(layout), -1)


def _draw_legend(panel: Axes, row: Row, width: int, has_markers: bool) -> int:
    """Put the legend above a panel, where it covers no curve, and return its number of lines.

    `width` is the number of characters that fit on a line.
    """
    height, blank = max(map(len, row.legend)), ("", {"linestyle": "none"})
    convert: Any = style.convert_to_marker if has_markers else dict
    groups = [[(label, convert(look)) for label, look in group] for group in row.legend]
    entries = [x for group in groups for x in (*group, *[blank] * (height - len(group)))]
    beside = max((len(label) for group in row.legend[1:] for label, _ in group), default=0)
    labels = [textwrap.fill(label, max(width - beside, width // 2)) for label, _ in entries]
    if not any(labels) and not row.fixed:
        return 0
    columns = max(1, min(len(labels), width // (max(map(len, labels)) + 4)))
    columns = columns if len(row.legend) == 1 else len(row.legend)
    panel.legend(
        [Line2D([], [], **look) for _, look in entries],
        list(map(style.literal, labels)),
        title=style.literal(textwrap.fill(row.fixed, width)) or None,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=columns,
        alignment="left",
        columnspacing=1,
        handlelength=2 if height <= 4 else 3.5,
        fontsize=8,
        title_fontsize=8,
        frameon=False,
    )
    return -(-sum(label.count("\n") + 1 for label in labels) // columns) + bool(row.fixed)


def _select_variables(sweeps: Sequence[xr.Dataset], requested: Sequence[str] | None) -> list[str]:
    known = [n for n in [*measures(sweeps[0]), "status"] if all(n in runs for runs in sweeps)]
    if requested is None:
        known = [name for name in known if any(is_recorded(x, name).any() for x in sweeps)]
        main = _MAIN.get(sweeps[0].attrs.get("study", ""), ())
        model_free = any(
            _NETWORK_OR_FIXED_DATA.search(runs.attrs.get("configuration", "")) for runs in sweeps
        )
        main = MODEL_FREE_GAPS[:3] if model_free and main == _MAIN["Stability"] else main
        policy_metrics = [n for n in get_metric_names("policy") if n in known]
        return policy_metrics or [n for n in main if n in known] or known
    names = [requested] if isinstance(requested, str) else list(requested)
    if not names or not set(names) <= set(known):
        raise ValueError(f"variables must be among {', '.join(known)}, got {requested!r}.")
    return names


def _share_scale(panels: np.ndarray) -> None:
    """Give a column of linear-scale panels the same y range, from 0 or just below the data."""
    low = min(panel.dataLim.ymin for panel in panels)
    if np.isfinite(low) and all(panel.get_yscale() == "linear" for panel in panels):
        high = max(panel.get_ylim()[1] for panel in panels)
        for panel in panels:
            panel.set_ylim(min(0, low - 0.03 * (high - low)), high)


def _limit_y_axis(panel: Axes) -> None:
    """Cap the y axis at 30 times the highest curve minimum, so that the minima stay legible."""
    curves = (np.asarray(line.get_ydata(), float) for line in panel.lines)
    least = [np.nanmin(y) for y in curves if np.isfinite(y).any()]
    if least and min(least) > 0 and (top := 30 * max(least)) < panel.get_ylim()[1]:
        panel.set_ylim(min(least) / 2 if panel.get_yscale() == "log" else 0, top)
