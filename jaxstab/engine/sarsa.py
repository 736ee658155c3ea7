"""Recognize `FittedSARSA`, for its tuned loops and for the report on its projections.

The class is found by name, since the engine imports no algorithm. Only its public members are read.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.parameters import find_base_class
from jaxstab.numerics.projections import size

NOT_PLAIN = "it is not FittedSARSA without an optimizer or overridden methods"


def as_plain_sarsa(rule: Any, dtype: Any) -> Any:
    """A copy of the rule whose field `sizes` holds each update's step size, in `dtype`.

    The result is None unless the rule behaves as `FittedSARSA` and has no optimizer.
    """
    base = find_base_class(rule, "jaxstab.FittedSARSA")
    if base is None or rule.optimizer is not None or not behaves_as(rule, base):
        return None
    names = "target_period", "num_updates", "radius", "projection"
    settings = {name: getattr(rule, name) for name in names}
    return _create_tabulated_class(base)(**settings, sizes=rule.step_sizes().astype(dtype))


def describe_projections(rule: Any, weights: Array, count: Array) -> dict[str, Array]:
    """The fields of a `Solution` that follow from the final weights and `count_projections`."""
    if rule.projection == "none":
        return {}
    epochs, remainder = jnp.divmod(rule.num_updates, jnp.asarray(rule.target_period, jnp.int32))
    # A last epoch that is cut short is projected too.
    last = (remainder > 0) & (size(weights, rule.projection) >= rule.radius * (1 - 1e-6))
    total = jnp.where(remainder > 0, epochs + 1, epochs).astype(count.dtype)
    fraction = jnp.where(last, count + 1, count) / total
    return {"projected": fraction, "radius": jnp.asarray(rule.radius)}


@functools.cache
def _create_tabulated_class(base: Any) -> Any:
    class TabulatedSARSA(base, kw_only=True):  # type: ignore[call-arg]
        sizes: Float[Array, " updates"]

        def __post_init__(self) -> None:
            """Skip the checks, which the original rule has passed."""

        def step_sizes(self) -> Float[Array, " updates"]:
            return self.sizes

    return TabulatedSARSA
