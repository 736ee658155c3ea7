"""The figure of a certificate."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from jaxstab.metrics.registry import METRICS
from jaxstab.numerics.text import counted
from jaxstab.report.style import COLORS, Figure, literal, panels

_PLOTTED_GAPS = "parameter_gap", "value_gap", "bellman_gap", "policy_gap"


def plot_certificate(certificate: Any) -> Figure:
    """The rows that matter most, and for each gap the twins' spread under its bounds."""
    setup, unit = certificate.setup, certificate.setup["unit"]
    gaps = {name: gap for name in _PLOTTED_GAPS if (gap := getattr(certificate, name)) is not None}
    figure, grid = panels(1, 1 + len(gaps))
    figure.set_figheight(figure.get_figheight() + 0.6)
    title = f"Stability of {setup['algorithm']} on {setup['units']:,} {unit}s"
    if certificate.doubts:
        title += f". The report has {counted(len(certificate.doubts), 'doubt')} about this fit."
    figure.suptitle(literal(title), fontsize=10)
    if certificate.decisive:
        _draw_influential(grid[0, 0], certificate.decisive, unit, "policy_gap")
    else:
        _draw_influential(grid[0, 0], certificate.influential, unit, "gap")
    share, level = (f"{100 * setup[name]:g}%" for name in ("quantile", "confidence"))
    second = ", for the second fit" * ("second_fit" in setup)
    styles: dict[str, tuple[str, dict[str, Any]]] = {
        "removals": (f"one {unit} removed", {"color": COLORS[0]}),
        "replacements": ("replaced by a spare one", {"color": COLORS[1]}),
        "expected": (
            "bound in expectation (no confidence level)",
            {"color": COLORS[2], "linestyle": "--"},
        ),
        "quantile": (
            f"bound on the {share} quantile ({level} confidence){second}",
            {"color": COLORS[3], "linestyle": ":"},
        ),
    }
    for panel, (name, gap) in zip(grid[0, 1:], gaps.items(), strict=True):
        for field in ("removals", "replacements"):
            sizes = getattr(gap, field)
            if len(sizes := sizes[np.isfinite(sizes)]):
                panel.ecdf(sizes, complementary=True, **styles[field][1])
        for field in ("expected", "quantile"):
            if (bound := getattr(gap, field)) is not None and np.isfinite(bound):
                panel.axvline(bound, **styles[field][1])
        if not panel.lines:
            panel.annotate("the fit failed", (0.5, 0.5), xycoords="axes fraction", ha="center")
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.locator_params(axis="x", nbins=5)
        panel.set(xlabel=METRICS[name].label, ylabel="Twins with a larger gap", xlim=(0, None))
    shown = [
        line_style
        for field, line_style in styles.items()
        if field == "removals"
        or any(np.isfinite(np.array(getattr(gap, field), float)).any() for gap in gaps.values())
    ]
    lines = [Line2D([], [], **line_style) for _, line_style in shown]
    figure.legend(
        lines,
        [label for label, _ in shown],
        loc="outside lower center",
        ncols=2,
        fontsize=8,
        frameon=False,
    )
    return figure


def _draw_influential(panel: Any, entries: list[dict[str, Any]], unit: str, size: str) -> None:
    names = [
        x.get("where")
        if unit == "row" and "where" in x
        else f"{unit} {x.get('episode', x.get('index'))}"
        for x in entries
    ]
    panel.set_axisbelow(True)
    sizes = np.array([x[size] for x in entries])
    panel.barh(range(len(entries)), np.where(np.isinf(sizes), 0, sizes), color=COLORS[0])
    for index in np.flatnonzero(np.isinf(sizes)):
        panel.annotate(" no answer without it", (0, index), va="center", fontsize=8)
    panel.set_yticks(range(len(entries)), [str(name)[:24] for name in names], parse_math=False)
    panel.invert_yaxis()
    panel.locator_params(axis="x", nbins=5)
    panel.set_xlabel(f"{'Parameter' if size == 'gap' else 'Policy'} gap without the {unit}")
