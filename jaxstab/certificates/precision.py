"""The precision in which the twins of arrays run."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxstab.certificates import spans
from jaxstab.certificates.certification_inputs import (
    FLOAT64,
    CertificationInputs,
    Precision,
)
from jaxstab.certificates.measurement import Tick
from jaxstab.certificates.rewards import is_linear
from jaxstab.certificates.twins import RowTwins
from jaxstab.engine.edits import Dataset
from jaxstab.engine.run import submit_jitted
from jaxstab.numerics.context import Tuning
from jaxstab.numerics.programs import draws_at_random
from jaxstab.numerics.solution import Status, is_complete

# Two fits whose weights are further apart than this share of their size are different fits.
_SAME_FIT = 0.01


def build_twins(inputs: CertificationInputs, user: Precision, tick: Tick, test: Any) -> RowTwins:
    """Return the twins in float64, or in the `user` precision if the fit depends on it.

    With 64-bit types, `jax.random` draws different numbers and integers wrap around later, so a
    rule that draws random numbers in its step would follow a different path. A network can amplify
    rounding without bound, so its twins always run as its fit does, which is also on the kernel.
    """
    as_fitted = dataclasses.replace(inputs, precision=user)
    # These built-in algorithms draw nothing, and precision changes only their rounding.
    if (
        user == FLOAT64
        or is_linear(inputs.algorithm)
        or spans.get_equivalent_sarsa(inputs.algorithm) is not None
    ):
        return RowTwins(inputs, tick, test)
    if (inputs.model.has_network and inputs.order is not None) or _draws_at_random(as_fitted):
        return RowTwins(as_fitted, tick, test)
    twins = RowTwins(inputs, tick, test)
    return RowTwins(as_fitted, tick, test) if _differs_from_float64(twins, as_fitted) else twins


def describe_precision(inputs: CertificationInputs) -> list[str]:
    """What the certificate says if its twins did not run in float64."""
    if inputs.precision == FLOAT64:
        return []
    name = np.dtype(inputs.precision.dtype).name
    return [
        f"The twins ran in {name}, as the fit does, since float64 could change its random draws or "
        f"its result. A gap as small as {name}'s rounding error is only noise."
    ]


def _draws_at_random(inputs: CertificationInputs) -> bool:
    with inputs.precision.activate():
        program = submit_jitted.trace(_build_unedited_run(inputs)).jaxpr
    return draws_at_random(program.jaxpr)


def _differs_from_float64(twins: RowTwins, as_fitted: CertificationInputs) -> bool:
    """Whether the fit in the user's precision ends far from that in float64, or only it diverges.

    A system that is singular only in the user's precision does not count: float64 is the remedy.
    """
    with as_fitted.precision.activate():
        fitted = jax.device_get(submit_jitted(_build_unedited_run(as_fitted)))
    status, weights = fitted.solution.status, fitted.path[-1].astype(float)
    if status == Status.DIVERGED:
        return bool(fitted.solution.finite_data and twins.status != Status.DIVERGED)
    near = np.linalg.norm(weights - twins.flat_weights) <= _SAME_FIT * np.linalg.norm(weights)
    return bool(is_complete(status) and not near)


def _build_unedited_run(inputs: CertificationInputs) -> Any:
    run = dataclasses.replace(inputs.run(Dataset(inputs.fitted)), tuning=Tuning())
    return inputs.precision.cast(run)
