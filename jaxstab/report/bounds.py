"""Figures of bounds beside measurements, and of the stable region. This loads matplotlib."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jaxstab.metrics.registry import get_metric
from jaxstab.numerics.text import counted
from jaxstab.report import style

# The labels of the axes, and of a metric that the bounds take in absolute value.
_LABELS = {
    "generalization_gap": "|Generalization gap|",
    "step": "Updates $T$",
    "iteration": "Iterations $K$",
    "target_period": "Target period $K$",
    "num_samples": "Samples $n$",
}
_COLORS = {
    "measured": style.COLORS[0],
    "derived": style.COLORS[2],
    "printed": style.COLORS[3],
    "certificate": style.COLORS[4],
}
_TRIVIAL: dict[str, Any] = {"color": "0.6", "linewidth": 5, "alpha": 0.5}
# A formula this many times the trivial bound is left off the scale, so that the rest stays legible.
_OFF_SCALE = 1e6
# Of the axes that a panel does not plot, these are fixed at their greatest value and the rest at
# their first.
_GROWING = ("step", "iteration", "num_samples", "num_updates")
_STABLE, _UNSTABLE = "#cfe6f5", "#fbdcc4"


def plot_bounds(table: xr.Dataset) -> style.Figure:
    """Draw a panel for each quantity and axis. Its x label says where the other axes are fixed."""
    if not isinstance(table, xr.Dataset) or {"measured", "formula", "verdict"} - set(table):
        raise ValueError("To draw a comparison with bounds, keep all of its variables.")
    table = table.expand_dims([dim for dim in ("quantity",) if dim not in table.dims])
    if "form" not in table.dims:
        forms = [
            name for name in ("bound", "formula", "trivial", "ratio", "verdict") if name in table
        ]
        table = table.drop_vars("form").assign(
            {name: table[name].expand_dims("form") for name in forms}
        )
    dims = [str(dim) for dim in table["measured"].dims if dim != "quantity"]
    varied: list[str | None] = [dim for dim in reversed(dims) if table.sizes[dim] > 1] or [None]
    indices = {dim: table[dim].values.argmax() if _is_growing_axis(dim) else 0 for dim in dims}
    names = table["quantity"].values.tolist()
    if len(varied) == 1 and len(names) <= 3:
        figure, axes = style.panels(1, len(names))
        axes = axes.T
    else:
        figure, axes = style.panels(len(names), len(varied))
    figure.set_figwidth(max(figure.get_figwidth(), 6))
    for name, row in zip(names, axes, strict=True):
        for across, panel in zip(varied, row, strict=True):
            held = {dim: index for dim, index in indices.items() if dim != across}
            point = table.sel(quantity=name).isel(held)
            _draw_panel(panel, point, across)
            settings = ", ".join(f"{dim} = {point[dim].item()}" for dim in held)
            panel.set_xlabel(
                f"{_get_label(across or '')}\n{style.literal(settings)}".strip(), size=9
            )
            panel.set_ylabel(_get_label(name))
    legend = {
        "measured": Line2D([], [], color=_COLORS["measured"]),
        "certificate": Line2D([], [], color=_COLORS["certificate"]),
        "derived bound": Line2D([], [], color=_COLORS["derived"]),
        "as printed": Line2D([], [], color=_COLORS["printed"]),
        "formula does not apply": Line2D([], [], color="black", linestyle=":"),
        "trivial": Line2D([], [], **_TRIVIAL),
    }
    if "certificate" not in table or table["certificate"].isnull().all():
        del legend["certificate"]
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=6, fontsize=7.5)
    return figure


def _draw_panel(panel: Axes, table: xr.Dataset, across: str | None) -> None:
    if across is None:
        table, across = table.expand_dims(point=[""]), "point"
    numeric = table[across].dtype.kind in "iuf"
    table = table.sortby(across) if numeric else table
    table = table.isel({across: (table["measured"].notnull() | (table["failed"] > 0)).values})
    if not table.sizes[across]:
        panel.set_title("nothing is recorded here", fontsize=8)
        return
    x = table[across].values if numeric else [style.literal(v) for v in table[across].values]
    dots: dict[str, Any] = {"marker": "o" if len(x) <= 12 else "", "markersize": 3}
    derived = table.isel(form=0)
    panel.plot(x, _keep_positive(derived["trivial"]), marker="s" if len(x) == 1 else "", **_TRIVIAL)

    mean, error = _keep_positive(table["measured"]), table["standard_error"].values
    panel.plot(x, mean, color=_COLORS["measured"], **dots)
    low = np.maximum(mean - error, mean / 10)
    panel.fill_between(x, low, mean + error, color=_COLORS["measured"], alpha=0.2, linewidth=0)
    if "certificate" in table:
        panel.plot(x, _keep_positive(table["certificate"]), color=_COLORS["certificate"], **dots)

    remarks = [_format_ratio(derived.isel({across: -1}))]
    for form in table["form"].values:
        bound = table.sel(form=form)
        off_scale = bound["formula"] > _OFF_SCALE * derived["trivial"]
        shown = _keep_positive(bound["formula"].where(~off_scale))
        valid = np.where(np.isfinite(bound["bound"]), shown, np.nan)
        panel.plot(x, shown, color=_COLORS[form], linestyle=":")
        panel.plot(x, valid, color=_COLORS[form], **dots)
        hidden = bound["formula"].values[np.isnan(shown) & (bound["verdict"].values != "")]
        if len(hidden):
            remarks.append(f"{form}: off the scale, to {hidden[np.abs(hidden).argmax()]:.2g}")
    if failed := table["failed"].values.max():
        remarks.append(f"up to {counted(failed, 'run')} failed")
    panel.set_title("\n".join(remarks), fontsize=8)

    if any(np.isfinite(np.asarray(line.get_ydata())).any() for line in panel.lines):
        panel.set_yscale("log")
    if across in ("step", "iteration"):
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    elif numeric and 0 < 10 * table[across].min() <= table[across].max():
        panel.set_xscale("log")
        panel.tick_params("x", which="minor", labelbottom=False)


def _format_ratio(point: xr.Dataset) -> str:
    ratio, text = point["ratio"].item(), f"last point: {point['verdict'].item() or 'no bound'}"
    if np.isfinite(ratio):
        shown = f"{ratio:,.0f}" if 100 <= ratio < 1e7 else f"{ratio:.3g}"
        return f"{text}, {shown} times the measured"
    return text + (", measured 0" if point["measured"] == 0 else "")


def plot_stable_region(region: xr.Dataset) -> style.Figure:
    """A cell for each grid point, colored by prediction, with the share of runs that diverged."""
    soft = "target_rate" in region.dims
    regions = [region.sel(target_rate=rate) for rate in region["target_rate"]] if soft else [region]
    figure, axes = style.panels(len(regions), 1)
    rows, columns = region.sizes["step_size"], region.sizes["target_period"]
    figure.set_size_inches(max(6.5, 2.4 + 0.5 * columns), len(regions) * max(3, 1.6 + 0.35 * rows))
    for panel, at_rate in zip(axes.flat, regions, strict=True):
        _draw_region(panel, at_rate)
    legend = {
        "predicted stable: spectral radius below 1": Patch(color=_STABLE),
        "predicted unstable": Patch(color=_UNSTABLE),
    }
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, fontsize=8)
    return figure


def _draw_region(panel: Axes, region: xr.Dataset) -> None:
    region = region.sortby(["step_size", "target_period"]).transpose("step_size", "target_period")
    radius, rate = region["spectral_radius"].values, region["divergence_rate"].values
    rows, columns = radius.shape
    panel.grid(False)
    for (row, column), share in np.ndenumerate(rate):
        color = _STABLE if radius[row, column] < 1 else _UNSTABLE
        panel.bar(column, 0.96, 0.96, row - 0.48, color=color)
        weight = "bold" if share > 0 else "normal"
        panel.text(column, row, f"{share:.0%}", ha="center", va="center", fontsize=8, weight=weight)
    panel.set(xlim=(-0.5, columns - 0.5), ylim=(-0.5, rows - 0.5))
    panel.set_xticks(range(columns), [f"{k:g}" for k in region["target_period"].values])
    panel.set_yticks(range(rows), [f"{alpha:.3g}" for alpha in region["step_size"].values])
    panel.set(xlabel=_LABELS["target_period"], ylabel=r"Step size $\alpha$")
    soft = (
        rf", at $\tau$ = {region['target_rate'].item():g}" if "target_rate" in region.coords else ""
    )
    panel.set_title(f"Share of sampled runs that diverged{soft}", fontsize=10)
    first = ["none" if np.isnan(k) else f"{k:g}" for k in region["smallest_stable_period"].values]
    side = panel.secondary_yaxis("right")
    side.set_ticks(range(rows), first, fontsize=9)
    side.set_ylabel("Smallest stable $K$")


def _is_growing_axis(dim: str) -> bool:
    return dim.rpartition(".")[2] in _GROWING


def _keep_positive(values: xr.DataArray) -> np.ndarray:
    """Replace with NaN the values that a log scale cannot show."""
    return values.where((values > 0) & (values < np.inf)).values


def _get_label(name: str) -> str:
    return _LABELS.get(name, get_metric(name).label)
