"""Checks of arguments and data.

Values are checked on the host. A traced value is not known yet, so it passes unchecked.
"""

import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_INT = 2**31 - 1


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_staging() -> bool:
    """Whether `jit` is tracing this call, so that even operations on constants give tracers."""
    return is_traced(jax.lax.neg(np.float32(0)))


def _scalar(name: str, value: Any, allowed: str, accept: Callable[[Any], bool]) -> Any:
    array = np.asarray(value)
    if array.ndim or array.dtype.kind not in "iuf" or not accept(array.item()):
        shown = (
            array.item() if isinstance(value, np.generic | jax.Array) and not array.ndim else value
        )
        raise ValueError(f"{name} must be {allowed}, got {shown!r}.")
    return array.item()


def integer(name: str, value: Any, low: int = 1, high: int = MAX_INT) -> Any:
    """`value` as an int from `low` to `high`."""
    if is_traced(value):
        return value
    allowed = f"a whole number from {low} to {high:,}"
    return int(_scalar(name, value, allowed, lambda x: low <= x <= high and x == int(x)))


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> Any:
    """`value` as a finite float from `low` to `high`."""
    if is_traced(value):
        return value
    allowed = f"a number from {low:g} to {high:g}"
    if math.isinf(high):
        allowed = f"a finite number of at least {low:g}"
    return float(_scalar(name, value, allowed, lambda x: low <= x <= high and math.isfinite(x)))


def positive(name: str, value: Any, *, infinite: bool = False) -> Any:
    """`value` as a float above 0."""
    if is_traced(value):
        return value
    allowed = "a number above 0" if infinite else "a finite number above 0"
    return float(_scalar(name, value, allowed, lambda x: x > 0 and (infinite or x < math.inf)))


def fraction(name: str, value: Any) -> Any:
    """`value` as a float from 0 to 1."""
    return number(name, value, 0.0, 1.0)


def open_fraction(name: str, value: Any) -> Any:
    """`value` as a float strictly between 0 and 1."""
    if is_traced(value):
        return value
    return float(_scalar(name, value, "above 0 and below 1", lambda x: 0 < x < 1))


def endless_discount(name: str, value: Any) -> Any:
    """`value` as a float in [0, 1), the discount of a problem whose episodes never end."""
    if is_traced(value):
        return value
    allowed = "from 0 to below 1, since this problem's episodes never end"
    return float(_scalar(name, value, allowed, lambda x: 0 <= x < 1))


def choice(name: str, value: Any, options: Sequence[Any]) -> Any:
    """`value`, which must be one of `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.")
    return value


def flag(name: str, value: Any) -> bool:
    """`value` as a bool."""
    return bool(choice(name, value, (True, False)))


def fields(record: Any, **checks: Callable[[str, Any], Any]) -> None:
    """Check fields of a frozen dataclass, and store each in the form that its check returns."""
    for name, check in checks.items():
        object.__setattr__(record, name, check(name, getattr(record, name)))


def every(name: str, array: Any, allowed: str, accept: Callable[[np.ndarray], Any]) -> None:
    """Raise for the first entry of `array` that `accept` refuses."""
    if is_traced(array):
        return
    values = np.asarray(array)
    accepted = np.asarray(accept(values))
    if not accepted.all():
        where = np.unravel_index(accepted.argmin(), accepted.shape)
        entry = f"{name}[{', '.join(map(str, where))}]" if where else name
        raise ValueError(f"{name} must be {allowed}, but {entry} is {values[where]}.")


def finite(name: str, array: Any) -> None:
    """Raise for the first NaN or infinity in `array`."""
    every(name, array, "finite", np.isfinite)


def real(name: str, value: Any) -> Any:
    """`value` as an array of real numbers: a JAX array if it is one or is traced, else NumPy's.

    JAX would truncate NumPy's integers to 32 bits, so cast the result to a float type before
    passing it to JAX.
    """
    try:
        array: Any = value
        if not isinstance(value, jax.Array):
            array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        array = array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must be an array of real numbers, got {array.dtype}.")
    return array


def wide_ints_as_floats(tree: Any) -> Any:
    """`tree`, with Python and NumPy integers cast to float if they overflow JAX's integer type."""

    def leaf(value: Any) -> Any:
        if not isinstance(value, int | np.integer | np.ndarray):
            return value
        array = np.asarray(value)
        narrow = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iu" else None
        wraps = narrow is not None and (array.astype(narrow) != array).any()
        return array.astype(float) if wraps else value

    return jax.tree.map(leaf, tree)


def float_type(arrays: Iterable[Any]) -> Any:
    """float32 if that is the widest float among these arrays, and otherwise JAX's default."""
    types = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    return float if not types or any(dtype == jnp.float64 for dtype in types) else jnp.float32


def floats(name: str, value: Any, dtype: Any) -> jax.Array:
    """`value` as a JAX array of finite numbers, in this float type."""
    array, dtype = real(name, value), jax.dtypes.canonicalize_dtype(dtype)
    finite(name, array)
    if array.dtype == dtype:
        return array if getattr(array, "weak_type", None) is False else jnp.asarray(array, dtype)
    largest = np.finfo(dtype).max
    every(name, array, f"within {dtype}'s range", lambda x: abs(x.astype(float)) <= largest)
    return jnp.asarray(array.astype(dtype))


def distribution(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    """Check that `array` has probabilities along its last axis, and renormalize it in float64."""
    if np.shape(array) != shape:
        raise ValueError(f"{name} must have shape {shape}, got {np.shape(array)}.")
    if is_traced(array):
        return array
    values = np.asarray(array, np.float64)
    every(name, values, "a probability", lambda p: (p >= 0) & (p <= 1 + 1e-5))
    totals = values.sum(-1)
    every(f"the sum of {name}", totals, "1", lambda total: abs(total - 1) < 1e-5)
    return values / totals[..., None]


def optional_module(name: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {name}: install jaxstab's '{extra}' extra, "
            f"or run `pip install {name}`."
        ) from error
