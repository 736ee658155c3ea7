"""Weights that give no values."""

from typing import Any, ClassVar

from jaxtyping import PRNGKeyArray

from jaxstab.models.protocol import Model
from jaxstab.numerics import trees
from jaxstab.numerics.record import Record


class NoCriticModel(Model, Record):
    """The model of a rule that fits a pytree of weights to `Experience` but declares no network.

    Its fits have only a parameter gap, and diverge only by overflow.
    """

    has_critic: ClassVar[bool] = False

    def initialize(self, key: PRNGKeyArray | None, rows: Any, initial_weights: Any = None) -> Any:
        return trees.check_weight_tree("initial_weights", initial_weights, rows.reward.dtype)
