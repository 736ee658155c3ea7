"""Comparing a stored run with the same run as the current code computes it."""

import numpy as np

from jaxstab.numerics.solution import is_complete
from jaxstab.studies.study import Arrays

RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-5


def find_mismatch(stored: Arrays, current: Arrays, *, exact: bool) -> str | None:
    """Describe the first result of one run that differs from its stored value, or return None.

    Unless `exact`, floats may differ by their tolerance, and all non-finite values are equal.
    """
    for name, old in stored.items():
        new = np.asarray(current[name])
        if name == "status":  # Up to release 0.3, a run that was out of range had the status OK.
            new = np.where(is_complete(old) & is_complete(new), old, new)
        if exact or new.dtype.kind != "f":
            equal = (old == new) | ((old != old) & (new != new))
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                equal = np.abs(old - new) <= _compute_tolerance(name, stored)
            equal |= ~np.isfinite(old) & ~np.isfinite(new)
        if not equal.all():
            return f"{name} is {old[~equal][0]!s} there and {new[~equal][0]!s} here"
    return None


def _compute_tolerance(name: str, run: Arrays) -> np.ndarray:
    """Return the difference that rounding may cause in each number of the result `name`.

    A gap is a difference of larger numbers, and has their rounding error. So `X_gap` gets at least
    the tolerance of `X`, if the run has that result. The absolute tolerance covers the other gaps,
    and shrinks with the run if all of its results are below 1.
    """
    magnitude, operand = _compute_magnitude(run[name]), run.get(name.removesuffix("_gap"))
    if operand is not None and operand.shape == run[name].shape:
        magnitude = np.maximum(magnitude, _compute_magnitude(operand))
    scale = min(1, max(_compute_magnitude(x).max(initial=0) for x in run.values()))
    return RELATIVE_TOLERANCE * magnitude + ABSOLUTE_TOLERANCE * scale


def _compute_magnitude(values: np.ndarray) -> np.ndarray:
    """Return the largest finite absolute value up to each index of axis 0.

    That axis is usually the records, so a run that diverges is still checked on its early ones.
    """
    magnitude = np.where(np.isfinite(values), np.abs(values), 0)
    if magnitude.ndim == 0:
        return magnitude
    per_record = magnitude.max(tuple(range(1, magnitude.ndim)), keepdims=True, initial=0)
    return np.maximum.accumulate(per_record)
