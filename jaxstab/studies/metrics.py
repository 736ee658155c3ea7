"""The `metrics` argument of `Stability`: names from the registry, and a user's functions."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxstab.data.experience import Experience
from jaxstab.data.transitions import Transitions
from jaxstab.metrics.fits import TwinFits
from jaxstab.metrics.registry import METRICS, Metric, get_metric_names


class Snapshot(NamedTuple):
    """What a metric is given: both twins' weights at one record, and the run's data."""

    weights: Any
    twin_weights: Any
    training: Transitions | Experience
    held_out: Transitions | Experience


MetricLike = str | Callable[[Snapshot], ArrayLike]
NamedMetrics = tuple[tuple[str, MetricLike], ...]
Metrics = Mapping[str, MetricLike] | Iterable[MetricLike] | NamedMetrics


def normalize_metrics(metrics: Any, reserved_names: Iterable[str] = ()) -> NamedMetrics:
    """Return the metrics as (name, metric) pairs. The name of a function defaults to `__name__`.

    Raise if a name is repeated, is that of a default metric, or is among `reserved_names`.
    """
    items = metrics.items() if isinstance(metrics, Mapping) else metrics
    if isinstance(items, str) or not isinstance(items, Iterable):
        items = [items]
    pairs = [x if isinstance(x, tuple) else (getattr(x, "__name__", x), x) for x in items]
    used = {*get_metric_names("default"), *reserved_names}
    built_in = get_metric_names("optional", "policy")
    for name, metric in pairs:
        if not (callable(metric) or metric in built_in):
            raise ValueError(f"metrics must be {', '.join(built_in)} or functions, got {metric!r}.")
        if not (isinstance(name, str) and name.isidentifier()) or name in used:
            raise ValueError(
                f"A metric needs a name of its own, in letters, digits and underscores, got "
                f"{name!r}: give it one, as in metrics={{'size': function}}."
            )
        used.add(name)
    return tuple(pairs)


def resolve_metrics(metrics: Metrics) -> dict[str, Metric]:
    """Return an entry for each default metric and each of `metrics`, by its variable's name."""
    entries = {name: METRICS[name] for name in get_metric_names("default")}
    for name, metric in normalize_metrics(metrics):
        if isinstance(metric, str):
            entries[name] = METRICS[metric]
        else:
            function = functools.partial(_measure_snapshots, name, metric)
            entries[name] = Metric(name, function, "optional")
    return entries


def _measure_snapshots(name: str, function: Callable[[Snapshot], Any], twins: TwinFits) -> Array:
    """Call a user's `function` on the `Snapshot` of each record."""

    def measure(weights: Any, twin_weights: Any) -> Array:
        snapshot = Snapshot(weights, twin_weights, twins.training_rows, twins.held_out_rows)
        value = jnp.asarray(function(snapshot), snapshot.training.reward.dtype)
        if value.ndim:
            raise ValueError(f"The metric {name!r} must give one number, got shape {value.shape}.")
        return value

    return jax.vmap(measure)(*twins.weights)
