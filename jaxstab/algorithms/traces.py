"""Eligibility traces with importance ratios, as every rule with a trace keeps them.

With rho the row's ratio, lambda the trace's decay, and g' the discount of the row before, which is
0 on an episode's first row:

    state values:    z = rho (g' lambda z + phi)
    action values:   z = rho g' lambda z + phi

For action values the current row's phi needs no ratio, since the next features are already averaged
over the target policy.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxstab.data.transitions import has_action_values
from jaxstab.numerics.trees import float_type


class EligibilityTrace(NamedTuple):
    """The trace z, a pytree shaped like the weights, and the discount of its latest row."""

    vector: Any
    discount: Float[Array, ""]

    @classmethod
    def empty(cls, weights: Any) -> Self:
        """The trace before the first row."""
        return cls(jax.tree.map(jnp.zeros_like, weights), jnp.zeros((), float_type(weights)))

    def after(self, row: Any, gradient: Any, decay: Any, ratio: Any) -> "EligibilityTrace":
        """The trace after `row`. `gradient` is that of the row's value: phi, for linear values."""
        carried = ratio * decay * jnp.where(row.first, 0, self.discount)
        weight = 1 if has_action_values(row) else ratio
        vector = jax.tree.map(lambda z, phi: carried * z + weight * phi, self.vector, gradient)
        return EligibilityTrace(vector, row.discount)


def get_ratio(row: Any) -> Any:
    """The row's importance ratio rho, or 1 if it has none."""
    return 1 if row.ratio is None else row.ratio


def is_enabled(decay: Any) -> bool:
    """Whether a rule with this lambda keeps a trace. A swept lambda is traced, so even 0 does."""
    return not (isinstance(decay, float) and decay == 0)
