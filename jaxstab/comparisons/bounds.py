"""`compare_bounds`: run a study, and put each bound beside the quantity that it bounds."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.bounds.constants import Constants
from jaxstab.bounds.sarsa import generalization_gap
from jaxstab.comparisons import pairings
from jaxstab.comparisons.pairings import Pairing
from jaxstab.numerics import checks
from jaxstab.numerics.protocols import check_part
from jaxstab.problems.protocols import Problem
from jaxstab.studies.companions import CERTIFIED, Removal, Risks
from jaxstab.studies.policy_iteration import PolicyIteration
from jaxstab.studies.residual import BellmanResidual
from jaxstab.studies.stability import Stability
from jaxstab.studies.worst_case import WorstCase
from jaxstab.sweeps.grid import Axis, Parts, assign, make_axes
from jaxstab.sweeps.sweep import sweep

_PAIRINGS: dict[type, Callable[..., Iterator[Pairing]]] = {
    Stability: pairings.of_stability,
    BellmanResidual: pairings.of_residual,
    PolicyIteration: pairings.of_policy_iteration,
}
_FORMS = ("derived", "printed")


def compare_bounds(
    study: Stability | BellmanResidual | PolicyIteration,
    algorithm: Algorithm,
    problem: Problem,
    *,
    over: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = 200,
    search_seeds: int = 8,
    root_seed: int = 0,
    delta: float = 0.05,
    progress: bool | None = None,
    **constants: Any,
) -> xr.Dataset:
    """Sweep a study in float64, and compute its bounds at every point of the grid.

    Args:
        study: `Stability` for the SARSA bounds, whose `step` is T; `BellmanResidual` for those on
            BRM's fit; `PolicyIteration` for Theorem 8, given each run's own residuals.
        algorithm: What to fit with.
        problem: Where the data and the constants come from.
        over: As in `sweep`; for example lists of `target_period` and `num_samples`.
        seeds: How many runs at each grid point.
        search_seeds: How many `WorstCase` searches at each grid point, for `Stability`.
        root_seed: Picks another family of seeds.
        delta: The probability with which a bound on BRM's fit may fail.
        progress: Whether to show a bar; by default only in a terminal or a notebook.
        constants: Any of `bounds.Constants` that the problem cannot supply.

    Returns:
        A Dataset along `quantity`, the axes of `over`, and `step` or `iteration` if the study has
        one. It holds `measured` (a mean, or for `BellmanResidual` the 1 - delta quantile), its
        `standard_error`, and how many runs `failed`.
        For the parameter and Bellman gaps, `certificate` is the mean of `certify`'s bound in
        expectation, estimated from the same seeds.
        The other variables also lie along `form`, "derived" or "printed": the `bound`, its `ratio`
        to the measurement, and its `formula`, `trivial` and `verdict` as in `bounds.Bound`. `note`
        has the notes of the last step. Where a paper prints no bound these are NaN or empty.

    >>> import jaxstab as js
    >>> parts = js.BellmanResidual(), js.BRM(), js.ChainWalk(num_states=4)
    >>> table = js.compare_bounds(*parts, seeds=4).sel(quantity="excess_residual", form="derived")
    >>> table["verdict"].item()
    'inapplicable'
    """
    if type(study) not in _PAIRINGS:
        raise ValueError(
            f"study must be Stability(), BellmanResidual() or PolicyIteration(), got {study!r}."
        )
    parts, delta = (study, algorithm, problem), checks.open_fraction("delta", delta)
    check_part("algorithm", algorithm)
    axes, search_seeds = make_axes(parts, over), checks.integer("search_seeds", search_seeds)
    known = Constants(problem, algorithm, **constants)
    measure = functools.partial(sweep, root_seed=root_seed, dtype="float64", progress=progress)
    if isinstance(study, Stability):
        for name, proved in {"order": "uniform", "sampling": "independent"}.items():
            swept = [axis.values for axis in axes if axis.field == (0, name)]
            if other := set(swept[0] if swept else [getattr(study, name)]) - {proved}:
                raise ValueError(
                    "The bounds are proved for uniform draws from independent rows, so "
                    f"{name} must be {proved!r}, got {min(other)!r}."
                )
        # A missing constant or the wrong algorithm is better found before the runs than after.
        WorstCase().experiment(algorithm, problem)
        generalization_gap(known, num_samples=1)
    runs = measure(*parts, seeds=seeds, over={axis.name: axis.values for axis in axes})
    if isinstance(study, Stability):
        risks = _companion(Risks, parts, axes, functools.partial(measure, seeds=seeds))
        search = _companion(WorstCase, parts, axes, functools.partial(measure, seeds=search_seeds))
        removal = _companion(Removal, parts, axes, functools.partial(measure, seeds=seeds))
        runs = runs.assign({f"certificate_{name}": removal[name] for name in CERTIFIED})
        runs = runs.assign(
            training_risk=risks["training_risk"],
            target_risk=risks["target_risk"],
            worst_bellman_gap=search["worst_bellman_gap"].rename(seed="search"),
        )

    found: dict[tuple[int, ...], list[Pairing]] = {}
    for index in itertools.product(*(range(len(axis.values)) for axis in axes)):
        values = [axis.values[i] for axis, i in zip(axes, index, strict=True)]
        point_study, point_algorithm, point_problem = assign(parts, [a.field for a in axes], values)
        c = Constants(
            known if point_problem is problem else point_problem, point_algorithm, **constants
        )
        point = runs.isel({axis.name: i for axis, i in zip(axes, index, strict=True)})
        found[index] = list(_PAIRINGS[type(study)](point_study, point_algorithm, c, point, delta))
    attributes = runs.attrs | {"study": "bounds", "delta": delta, "search_seeds": search_seeds}
    return _tabulated(found, axes).assign_attrs(attributes)


def _companion(
    kind: Any, parts: Parts, axes: Sequence[Axis], measure: Callable[..., xr.Dataset]
) -> xr.Dataset:
    """Sweep a study of class `kind`, with the settings and axes that it shares with `parts`."""
    study, *others = parts
    names = {field.name for field in dataclasses.fields(kind)} & vars(study).keys()
    over = {a.name: a.values for a in axes if a.field[0] > 0 or a.field[1] in names}
    return measure(kind(**{name: getattr(study, name) for name in names}), *others, over=over)


def _tabulated(found: Mapping[tuple[int, ...], list[Pairing]], axes: Sequence[Axis]) -> xr.Dataset:
    """Arrange each grid point's pairings, keyed by its indices on `axes`, as one Dataset."""
    every = [pairing for point in found.values() for pairing in point]
    quantities = list(dict.fromkeys(pairing.quantity for pairing in every))
    grid = {axis.name: axis.labels() for axis in axes}
    times = {name: sorted({pairing.at[name] for pairing in every}) for name in every[0].at}
    coordinates: dict[str, Any] = {"quantity": quantities, "form": list(_FORMS)} | grid | times

    layout = {
        **dict.fromkeys(
            ("measured", "standard_error", "certificate"), (("quantity", *grid, *times), np.nan)
        ),
        "failed": (("quantity", *grid, *times), 0),
        **dict.fromkeys(("bound", "formula", "trivial"), (tuple(coordinates), np.nan)),
        "verdict": (tuple(coordinates), ""),
        "note": (("quantity", "form", *grid), ""),
    }
    arrays = {
        name: np.full([len(coordinates[d]) for d in dims], blank, object if blank == "" else None)
        for name, (dims, blank) in layout.items()
    }
    for index, point in found.items():
        for pairing in point:
            row = quantities.index(pairing.quantity)
            time = [times[name].index(value) for name, value in pairing.at.items()]
            for name in ("measured", "standard_error", "certificate", "failed"):
                arrays[name][row, *index, *time] = getattr(pairing, name)
            for form, bound in enumerate((pairing.derived, pairing.printed)):
                if bound is not None:
                    arrays["note"][row, form, *index] = " ".join(bound.notes)
                    arrays["bound"][row, form, *index, *time] = bound
                    for name in ("formula", "trivial", "verdict"):
                        arrays[name][row, form, *index, *time] = getattr(bound, name)
    table = xr.Dataset({name: (layout[name][0], x) for name, x in arrays.items()}, coordinates)
    with np.errstate(divide="ignore", invalid="ignore"):
        return table.assign(ratio=table["bound"] / table["measured"])
