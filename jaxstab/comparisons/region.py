"""Which step sizes and target periods are stable: as predicted, and as sampled."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import PRNGKeyArray

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.algorithms.sarsa import FittedSARSA
from jaxstab.algorithms.td import TD
from jaxstab.bounds.spectrum import smallest_stable_period, spectral_radius
from jaxstab.data.transitions import DoubleSample, Transitions, check_transitions, outcome
from jaxstab.numerics.record import Record
from jaxstab.numerics.solution import Status
from jaxstab.studies.companions import Risks
from jaxstab.sweeps.sweep import sweep


def stable_region(
    data: Any,
    *,
    step_sizes: Iterable[float],
    target_periods: Iterable[int],
    target_rates: Iterable[float] | None = None,
    num_updates: int = 20_000,
    num_samples: int = 1000,
    seeds: int = 32,
    root_seed: int = 0,
    progress: bool | None = None,
) -> xr.Dataset:
    """The `spectral_radius` over a grid, beside how often sampled runs of TD diverge there.

    The runs have a constant step and no projection. The radius describes their mean. A run whose
    radius is just above 1 may need more than `num_updates` to be seen to diverge, and with a large
    step runs can diverge although their mean does not.

    Args:
        data: A problem with a known model, from which each seed draws `num_samples` transitions;
            or `Transitions`, on which every seed runs from weights of 0.
        step_sizes: The values of alpha.
        target_periods: The values of K.
        target_rates: The values of tau, for soft targets. They add a first axis, `target_rate`.
        num_updates: T.
        num_samples: n, for a problem.
        seeds: How many runs at each grid point.
        root_seed: Picks another family of seeds.
        progress: Whether to show a bar; by default only in a terminal or a notebook.

    Returns:
        `spectral_radius` and `divergence_rate` along `step_size` and `target_period`; and
        `smallest_stable_period` among all K up to the grid's largest, which is NaN if none is.

    >>> import jaxstab as js
    >>> region = js.stable_region(js.Baird(), step_sizes=[0.01], target_periods=[10, 200], seeds=4)
    >>> region["divergence_rate"].values.tolist(), region["smallest_stable_period"].item()
    ([[1.0, 0.0]], 77.0)
    """
    over: dict[str, Any] = {"step_size": step_sizes, "target_period": target_periods}
    algorithm: Algorithm = FittedSARSA(num_updates=num_updates, projection="none")
    if target_rates is not None:
        over, algorithm = {"target_rate": target_rates} | over, TD(num_updates=num_updates)
    spectral_radius(data, step_size=1, target_period=1)  # Refuses bad data before the runs start.
    problem = data
    if isinstance(data, Transitions | DoubleSample):
        problem = _Batch(outcome(check_transitions(data)))
        num_samples = len(problem.data.reward)
    study = Risks(num_samples, num_held_out=1, record_every=1000)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* fits ended DIVERGED", RuntimeWarning)
        runs = sweep(
            study,
            algorithm,
            problem,
            seeds=seeds,
            root_seed=root_seed,
            over=over,
            progress=progress,
        )

    diverged = (runs["status"] == Status.DIVERGED).mean("seed")
    rates, steps = diverged.coords.get("target_rate", 1.0), diverged["step_size"]
    periods = diverged["target_period"]

    def radii(rate: Any, step: Any, period: Any) -> Any:
        return spectral_radius(data, step_size=step, target_period=period, target_rate=rate)

    def first(rate: float, step: float) -> float:
        limit = periods.values.max()
        return (
            smallest_stable_period(data, step_size=step, max_period=limit, target_rate=rate)
            or np.nan
        )

    variables = {
        "spectral_radius": xr.apply_ufunc(radii, rates, steps, periods),
        "divergence_rate": diverged,
        "smallest_stable_period": xr.apply_ufunc(np.vectorize(first, otypes=[float]), rates, steps),
    }
    return xr.Dataset(variables, attrs=runs.attrs | {"study": "stable_region"})


class _Batch(Record):
    """A problem that always gives the same transitions."""

    data: Transitions

    def sample(self, key: PRNGKeyArray, num_samples: int) -> Transitions:
        return jax.tree.map(lambda x: x[:num_samples], self.data)
