"""The figures of an evaluation on a log, and of a comparison of policies."""

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd

from jaxstab.numerics.text import counted
from jaxstab.report.style import COLORS, Figure, panels

_BLUE, _GREEN, _ORANGE, _GRAY = COLORS[0], COLORS[2], COLORS[3], "#555555"
_VERDICT_COLORS = {"better": _GREEN, "worse": _ORANGE, "cannot tell": "0.45", "baseline": "black"}
_NUM_DOUBTS, _LINE, _LINE_INCHES = 4, 150, 0.18


def plot_evaluation(evaluation: Any) -> Figure:
    """Draw an `Evaluation`: its verdict, resamples, influential rows and Bellman errors."""
    figure, grid = panels(1, 3)
    setup = evaluation.setup
    title = f"Log: {setup['log']}   Policy: {setup['policy']}   Discount: {setup['discount']:g}"
    title += f"   Horizon: {setup['horizon']}" if setup.get("horizon") else ""
    if (seen := evaluation.observed).get("episodes"):
        episodes = counted(seen["episodes"], "episode")
        title += f"   Observed return: {seen['return']:.4g} in {episodes}"
    lines = textwrap.wrap(title, _LINE, max_lines=2)
    for doubt in evaluation.doubts[:_NUM_DOUBTS]:
        lines += textwrap.wrap(
            doubt, _LINE, initial_indent="- ", subsequent_indent="  ", max_lines=3
        )
    if more := evaluation.doubts[_NUM_DOUBTS:]:
        lines.append(f"- And {len(more)} more, in the report.")
    # Make room above the panels for the verdict and its doubts.
    band = 0.45 + _LINE_INCHES * len(lines)
    figure.set_figheight(height := figure.get_figheight() + band)
    figure.set_layout_engine("constrained", rect=(0, 0, 1, 1 - band / height))
    verdict, color = ("Reliable", _GREEN) if evaluation.reliable else ("Not reliable", _ORANGE)
    figure.text(
        0.01, 1 - 0.1 / height, verdict, va="top", size="x-large", weight="bold", color=color
    )
    figure.text(0.01, 1 - 0.4 / height, "\n".join(lines), va="top", size=9.5, parse_math=False)
    if math.isnan(evaluation.value):
        for axes in grid[0]:
            axes.set_visible(False)
        return figure
    for axes, draw in zip(grid[0], (_draw_resamples, _draw_influential, _draw_errors), strict=True):
        axes.set_axisbelow(True)
        draw(axes, evaluation)
    return figure


def _draw_resamples(axes: Any, evaluation: Any) -> None:
    values = evaluation.resamples[np.isfinite(evaluation.resamples)]
    value, (low, high) = evaluation.value, evaluation.interval
    title = f"Value {value:.4g}, no interval"
    if not math.isnan(low):
        title = f"{value:.4g}, 95% interval {low:.4g} to {high:.4g}"
        axes.axvspan(low, high, color=_BLUE, alpha=0.12, linewidth=0)
    if len(values) and np.ptp(values) > 1e-9 * np.abs(values).max():
        axes.hist(values, bins=25, color=_BLUE)
    axes.axvline(value, color="black")
    axes.locator_params(axis="x", nbins=5)
    axes.locator_params(axis="y", integer=True)
    axes.set(xlabel="Value on a resample (sampling error only)", ylabel="Resamples")
    axes.set_title(title, fontsize="medium")


def _draw_influential(axes: Any, evaluation: Any) -> None:
    changes = [row["change"] for row in evaluation.influential]
    indices = range(len(changes))
    axes.barh(indices, changes, color=[_BLUE if change > 0 else _ORANGE for change in changes])
    axes.set_yticks(indices, [row["where"] for row in evaluation.influential], parse_math=False)
    axes.invert_yaxis()
    axes.axvline(0, color=_GRAY, linewidth=0.8)
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.set(xlabel="Change in the value without the row")
    axes.set_title("Most influential transitions", fontsize="medium")


def _draw_errors(axes: Any, evaluation: Any) -> None:
    errors = [evaluation.diagnostics[name] for name in ("training_error", "held_out_error")]
    bars = axes.bar(["Training", "Held out"], np.nan_to_num(errors), color=[_GRAY, _BLUE])
    axes.bar_label(bars, ["not known" if math.isnan(x) else f"{x:.3g}" for x in errors])
    axes.margins(y=0.12)
    axes.set(ylabel="Mean squared TD error", ylim=(0, None))
    axes.set_title("Bellman error", fontsize="medium")


def plot_policies(table: pd.DataFrame) -> Figure:
    """Each policy's value, and its paired difference from the baseline with the verdict."""
    figure, ((values, differences),) = panels(1, 2)
    figure.set_size_inches(9, 1.4 + 0.5 * len(table))
    names = [textwrap.fill(str(name), 24, max_lines=2) for name in table.index]
    for index, (_, row) in enumerate(table.iterrows()):
        color = _VERDICT_COLORS[row["verdict"]]
        dot = {
            "marker": "o",
            "color": color,
            "markerfacecolor": color if row["reliable"] else "white",
        }
        values.plot([row["value_low"], row["value_high"]], [index] * 2, color=color)
        values.plot(row["value"], index, **dot)
        if row["verdict"] != "baseline":
            differences.plot([row["low"], row["high"]], [index] * 2, color=color)
            differences.plot(row["difference"], index, **dot)
    verdicts = table["verdict"] + np.where(table["reliable"], "", "\n(not reliable)")
    values.set_yticks(range(len(table)), names, parse_math=False)
    differences.set_yticks(range(len(table)), verdicts)
    differences.yaxis.tick_right()
    differences.tick_params("y", length=0)
    differences.axvline(0, color="black", linewidth=0.8)
    for panel, label in ((values, "Value"), (differences, "Paired difference")):
        panel.set(xlabel=f"{label}, with its 95% interval", ylim=(len(table) - 0.5, -0.5))
        panel.locator_params(axis="x", nbins=5)
    return figure
