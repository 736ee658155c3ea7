"""Whether the mean weights of TD converge, on a dataset or on a problem's model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxstab.bounds.epoch import Epoch
from jaxstab.bounds.exact import Exact
from jaxstab.data.experience import Experience
from jaxstab.data.transitions import (
    DoubleSample,
    Transitions,
    check_transitions,
    importance,
    outcome,
)
from jaxstab.models import require_linear
from jaxstab.models.networks import ValueFunction
from jaxstab.numerics import checks
from jaxstab.problems.fixed import FixedRows
from jaxstab.problems.modeled import known_model


def spectral_radius(
    data: Any, *, step_size: ArrayLike, target_period: ArrayLike, target_rate: ArrayLike = 1.0
) -> Any:
    """The spectral radius of an epoch of `FittedSARSA` or `TD`. Below 1, the mean converges.

    It is computed in float64 on the host. Under `jit` and `vmap` it is a callback, without a
    derivative. A radius beyond float64 is infinite.

    Args:
        data: `Transitions`, or a problem with a known model.
        step_size: alpha. The three settings broadcast, so arrays give a grid.
        target_period: K, the number of updates in an epoch.
        target_rate: tau, the share of its way to the weights that the target moves in each epoch.

    >>> import jaxstab as js
    >>> baird = js.spectral_radius(js.Baird(), step_size=0.01, target_period=[1, 10, 100, 500])
    >>> baird.round(6).tolist()
    [1.002393, 1.018918, 0.979797, 0.988704]
    """
    settings = step_size, target_period, target_rate
    if checks.is_traced(data, settings):
        arrays = jnp.broadcast_arrays(*map(jnp.asarray, settings))
        result = jax.ShapeDtypeStruct(arrays[0].shape, jnp.result_type(float))
        traced = data if checks.is_traced(data) else None

        def on_host(concrete: Any, *arrays: Any) -> np.ndarray:
            radii = _radii(_epoch(data if concrete is None else concrete), *arrays)
            below_one = 1 - np.finfo(result.dtype).epsneg
            return np.where(radii < 1, np.minimum(radii, below_one), radii).astype(result.dtype)

        return jax.pure_callback(on_host, result, traced, *arrays, vmap_method="sequential")
    radii = _radii(_epoch(data), *settings)
    return radii if radii.ndim else float(radii)


def smallest_stable_period(
    data: Any, *, step_size: float, max_period: int = 1000, target_rate: float = 1.0
) -> int | None:
    """The least K whose `spectral_radius` is below 1, or None if none up to `max_period` is.

    >>> import jaxstab as js
    >>> js.smallest_stable_period(js.Baird(), step_size=0.01)
    77
    """
    step, epoch = checks.positive("step_size", step_size), _epoch(data)
    rate = checks.fraction("target_rate", target_rate)
    periods = range(1, checks.integer("max_period", max_period) + 1)
    return next((period for period in periods if epoch.radius(step, period, rate) < 1), None)


def _epoch(data: Any) -> Epoch:
    """Build the `Epoch` of a dataset or a problem.

    It comes from the features' singular values, which keep twice the digits of H's eigenvalues.
    """
    weight, features, following, rounding = _expectations(data)
    root = np.sqrt(weight)[:, None]
    left, values, right = np.linalg.svd(root * features, full_matrices=False)
    kept = values > values[0] * rounding
    bootstrap = left[:, kept].T @ (root * following) @ right[kept].T / values[kept]
    return Epoch(values[kept] ** 2, np.eye(kept.sum()) - bootstrap)


def _radii(epoch: Epoch, step_size: Any, target_period: Any, target_rate: Any) -> np.ndarray:
    steps, periods = _numbers("step_size", step_size), _numbers("target_period", target_period)
    rates = _numbers("target_rate", target_rate)
    checks.every("step_size", steps, "finite and above 0", lambda a: (a > 0) & (a < np.inf))
    checks.every("target_period", periods, "a whole number of at least 1", _is_whole)
    checks.every("target_rate", rates, "from 0 to 1", lambda rate: (rate >= 0) & (rate <= 1))
    return np.vectorize(epoch.radius, otypes=[float])(steps, periods, rates)


def _expectations(data: Any) -> tuple[Any, Any, Any, float]:
    """Return the terms of the expectations H and A, for a dataset's rows or a model's points.

    They are each point's weight, its features phi, and its expected discounted next features
    E[g psi]. The fourth result is the relative size below which a singular value counts as 0.
    """
    require_linear(data, "The spectrum")
    data = data.data if isinstance(data, FixedRows) else data
    if isinstance(data, Experience | ValueFunction):
        raise ValueError(
            "The spectrum does not apply to a network or to Experience: it is that of linear "
            "features, so pass Transitions."
        )
    if isinstance(data, Transitions | DoubleSample):
        dtype = np.result_type(np.asarray(data.features).dtype, np.float32)
        with jax.enable_x64(True):
            rows = jax.tree.map(
                functools.partial(np.asarray, dtype=float), outcome(check_transitions(data))
            )
        ratio = importance(rows)
        weight = (np.ones(len(rows.reward)) if ratio is None else ratio) / len(rows.reward)
        rounding = max(4 * float(np.finfo(dtype).eps), 1e-12)
        return weight, rows.features, rows.discount[:, None] * rows.next_features, rounding
    if (known := known_model(data)) is None:
        raise TypeError(f"data must be Transitions or a problem with a known model, got {data!r}.")
    model = Exact(known).model
    return model.probability, model.features, model.next_features, 1e-12


def _numbers(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a number or an array of numbers, got {value!r}.")
    return array


def _is_whole(x: np.ndarray) -> np.ndarray:
    return (x >= 1) & (x < np.inf) & (x == np.floor(x))
