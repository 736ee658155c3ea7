"""What all figures share. Importing this loads matplotlib."""

import io
from typing import Any

import matplotlib.figure
import numpy as np

# The Okabe-Ito colors, which readers with color blindness can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_DASHES = "-", "--", "-.", ":", (0, (9, 2)), (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (9, 1, 3, 1))
_MARKERS = "o", "s", "^", "D", "v", "P", "X", "*"
_PANEL_INCHES = 3.9, 3.0


class Figure(matplotlib.figure.Figure):
    """A figure that shows itself in a notebook, without pyplot and its global state."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=100)
        return picture.getvalue()


def panels(rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    """Return a new figure and its two-dimensional array of Axes."""
    size = _PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows
    figure = Figure(figsize=size, dpi=200, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.5)
        panel.tick_params(labelsize=9)
    return figure, axes


def line_style(index: int) -> dict[str, Any]:
    """A color and a dash pattern, so that lines which coincide both stay visible."""
    return {"color": COLORS[index % len(COLORS)], "linestyle": _DASHES[index % len(_DASHES)]}


def convert_to_marker(look: dict[str, Any]) -> dict[str, Any]:
    """Replace a line's dash pattern by the corresponding marker, for points that are not joined."""
    marker = _MARKERS[_DASHES.index(look.get("linestyle", "-"))]
    return look | {"linestyle": "none", "marker": marker, "markersize": 4.5}


def value_color(index: int, count: int) -> Any:
    """Return a distinct color for value number `index` of an axis with `count` values."""
    return (
        COLORS[index]
        if count <= len(COLORS)
        else matplotlib.colormaps["turbo"](index / (count - 1))
    )


def literal(text: Any) -> str:
    """Escape the user's text, so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")
