"""Which curves of a sweep share a row of panels, and what their legend says."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxstab.numerics.solution import Status, percent
from jaxstab.report import style
from jaxstab.report.summary import TIME, grid_dims

# With more curves than this, a legend lists the sweeps and the values, not their combinations.
_MOST_ENTRIES = 8
_SYMBOLS = {"target_period": "K", "num_samples": "n"}
# The values of `changed` at which the twins have the same data, at least up to rounding.
_CONTROLS = "order", "rounding", "none"
_CONTROL_PREFIX = "control: "
# The preference for the horizontal axis, lowest first. Any other axis has 0.
_RANKS = {"num_samples": -1, "problem": 1, "algorithm": 2, "changed": 3}


# A label in a legend, and the color and dashes of its line.
Entry = tuple[str, dict[str, Any]]


class Curve(NamedTuple):
    """The runs behind a line, its label, its color and dashes, and whether it is a control."""

    runs: xr.Dataset
    label: str
    look: dict[str, Any]
    is_control: bool


class Row(NamedTuple):
    """A row of panels: its fixed settings as text, its curves, and its groups of legend entries."""

    fixed: str
    curves: list[Curve]
    legend: list[list[Entry]]


def horizontal(sweeps: Sequence[xr.Dataset]) -> str | None:
    """Choose the horizontal axis: a time axis with several records, or else one of the grid."""
    times = [dim for dim in TIME if any(runs.sizes.get(dim, 0) > 1 for runs in sweeps)]
    shared = [dim for dim in grid_dims(sweeps[0]) if all(dim in runs.dims for runs in sweeps)]
    shared.sort(key=lambda dim: _RANKS.get(dim, 0))
    return next(iter(times + shared), None)


def list_categories(sweeps: Sequence[xr.Dataset], across: str | None) -> list[str]:
    """Return the labels of the horizontal axis if it is categorical, and otherwise none."""
    labels = [runs[across].values for runs in sweeps if across in runs.dims]
    if across in ("algorithm", "problem") or any(x.dtype.kind not in "iuf" for x in labels):
        return list(dict.fromkeys(str(label) for each in labels for label in each))
    return []


def rows(sweeps: Mapping[str, xr.Dataset], across: str | None) -> list[Row]:
    """A row for each axis that varies, with a curve for each of its values in each sweep.

    Problems share a row only if nothing else varies. Otherwise the rows are repeated for each.
    """
    if across != "algorithm":
        sweeps = {label: runs for item in sweeps.items() for label, runs in _by_algorithm(*item)}
    sizes = [(dim, runs.sizes[dim]) for runs in sweeps.values() for dim in grid_dims(runs)]
    varied = dict.fromkeys(dim for dim, size in sizes if size > 1 and dim != across)
    if "problem" in varied and len(sweeps) + len(varied) > 2:
        labels = list_categories(list(sweeps.values()), "problem")
        return [row for label in labels for row in rows(_select_problem(sweeps, label), across)]
    return [_row(sweeps, dim, across) for dim in varied] or [_row(sweeps, None, across)]


def _select_problem(sweeps: Mapping[str, xr.Dataset], label: str) -> dict[str, xr.Dataset]:
    """Restrict each sweep to one problem, and drop those whose axis lacks it."""
    selected = {
        name: x.isel(problem=x["problem"].astype(str) == label) if "problem" in x.dims else x
        for name, x in sweeps.items()
    }
    return {name: runs for name, runs in selected.items() if runs.sizes.get("problem", 1)}


def _by_algorithm(name: str, runs: xr.Dataset) -> list[tuple[str, xr.Dataset]]:
    if "algorithm" not in runs.dims:
        return [(name, runs)]
    each = (runs.isel(algorithm=k) for k in range(runs.sizes["algorithm"]))
    return [(_joined(name, one["algorithm"].item()), one) for one in each]


def _row(sweeps: Mapping[str, xr.Dataset], dim: str | None, across: str | None) -> Row:
    held = {}
    for name, runs in sweeps.items():
        others = [other for other in grid_dims(runs) if other not in (dim, across)]
        first = runs.isel(dict.fromkeys(others, 0))
        held[name] = first, _joined(*(_setting(first, other) for other in others))
    settings = {fixed for _, fixed in held.values()}
    shared = settings.pop() if len(settings) == 1 else ""

    points = {name: _points(runs, dim, named=bool(name)) for name, (runs, _) in held.items()}
    values = list(dict.fromkeys(setting for each in points.values() for setting, _ in each))
    # Normally a sweep has a dash pattern and a value has a color. Along `changed` it is the
    # reverse, so that each algorithm's controls have the color of its gap for the data.
    is_dashed = dim == "changed" and len(held) > 1
    values.sort(key=lambda setting: setting.startswith(_CONTROL_PREFIX))
    value_looks = {
        setting: {"linestyle": style.line_style(k)["linestyle"]}
        if is_dashed
        else {"color": style.value_color(k, len(values))}
        for k, setting in enumerate(filter(None, values) if is_dashed else values)
    }
    curves, sweep_entries = list[Curve](), []
    for position, (name, (runs, fixed)) in enumerate(held.items()):
        fixed = "" if shared else fixed
        for setting, point in points[name]:
            look = style.line_style(position if len(held) > 1 else len(curves))
            look |= {} if dim is None else value_looks.get(setting, {"linestyle": "-"})
            label = _joined(name, setting, fixed, *_remarks(point))
            curves.append(Curve(point, label, look, setting.startswith(_CONTROL_PREFIX)))
        if len(points[name]) > 1:
            look = look | ({"linestyle": "-"} if is_dashed else {"color": "gray"})
        sweep_entries.append((_joined(name, fixed, *_remarks(runs)), look))
    if len(held) == 1 or dim is None or (len(curves) <= _MOST_ENTRIES and not is_dashed):
        return Row(shared, curves, [[(curve.label, curve.look) for curve in curves]])
    value_entries = [(label, {"color": "black"} | x) for label, x in value_looks.items() if label]
    return Row(shared, curves, [sweep_entries, value_entries])


def _points(runs: xr.Dataset, dim: str | None, *, named: bool) -> list[tuple[str, xr.Dataset]]:
    """Return a label and the runs for each value of `dim`.

    If a `named` sweep has the same results at every value, one unlabeled entry stands for all.
    """
    if dim is None or dim not in runs.dims:
        return [("", runs)]
    each = [runs.isel({dim: k}) for k in range(runs.sizes[dim])]
    if named and all(_same(point, each[0]) for point in each):
        return [("", each[0])]
    return [(_setting(point, dim), point) for point in each]


def _same(one: xr.Dataset, other: xr.Dataset) -> bool:
    """Whether two points have the same results, as where an algorithm lacks the axis's field."""
    return one.reset_coords(drop=True).equals(other.reset_coords(drop=True))


def _joined(*parts: Any) -> str:
    return ", ".join(filter(None, map(str, parts)))


def _setting(point: xr.Dataset, dim: str) -> str:
    value = str(point[dim].item()).removesuffix(".0")
    is_control = dim == "changed" and value in _CONTROLS
    return _CONTROL_PREFIX + value if is_control else f"{_SYMBOLS.get(dim, dim)} = {value}"


def _remarks(runs: xr.Dataset) -> list[str]:
    """Return the legend's notes on these runs: counts of failures, and any projection."""
    codes = runs["status"].values if "status" in runs else np.zeros(1)
    counts = {
        status.name.lower().replace("_", " "): np.count_nonzero(codes == status)
        for status in list(Status)[1:]
    }
    if "bad_data" in runs:
        counts["with NaN in the data"] = np.count_nonzero(runs["bad_data"])
        counts["diverged"] -= counts["with NaN in the data"]
    if "suboptimality" in runs:
        counts["never ending"] = np.count_nonzero(np.isinf(runs["suboptimality"]))
    remarks = [f"{n} of {np.count_nonzero(codes >= 0)} {kind}" for kind, n in counts.items() if n]
    if "projected" in runs and (acted := runs["projected"].values > 0).any():
        radii = " or ".join(f"{r:g}" for r in np.unique(runs["projection_radius"].values[acted]))
        share = percent(float(np.nanmean(runs["projected"].values)))
        remarks.append(f"projected onto radius {radii} in {share} of epochs")
    return remarks
