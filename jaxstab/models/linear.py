"""Linear values of the features in `Transitions`."""

from collections.abc import Callable
from typing import Any, ClassVar

import chex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.data.experience import Experience, as_transitions
from jaxstab.data.observations import check_row_shapes
from jaxstab.data.transitions import (
    Transitions,
    check_linear_weights,
    importance,
    outcome,
    td_error,
    td_features,
    weighted,
)
from jaxstab.models.declarations import SCORED
from jaxstab.models.discrete_q import DiscreteQModel
from jaxstab.models.networks import Linear
from jaxstab.models.protocol import Model, Path, TrueValues, TwinComparison
from jaxstab.numerics.barrier import prevent_fusion_if_sequential
from jaxstab.numerics.linear import matmul, predict
from jaxstab.numerics.record import Record
from jaxstab.numerics.records import map_in_batches
from jaxstab.numerics.reductions import max_abs


class LinearModel(Model, Record):
    """A weight for each feature, with the values phi . w.

    Each difference between twins is computed from w - w', so that it loses no digits.
    """

    reads_experience: ClassVar[bool] = False
    has_network: ClassVar[bool] = False

    def initialize(self, key: PRNGKeyArray | None, rows: Any, initial_weights: Any = None) -> Any:
        return check_linear_weights("initial_weights", initial_weights, rows)

    def convert_rows(self, rows: Experience) -> Transitions:
        return as_transitions(rows)

    def match_rows(self, name: str, rows: Any, training_rows: Any) -> Any:
        check_row_shapes(name, rows, training_rows, "features")
        return rows

    def q_values(self, weights: Any, rows: Any, *, training: bool = False) -> Float[Array, " n"]:
        return predict(rows.features, weights)

    def next_state_values(self, weights: Any, rows: Any, chooser: Any = None) -> Float[Array, " n"]:
        return predict(rows.next_features, weights)

    def td_errors(
        self, weights: Any, target: Any, rows: Any, *, chooser: Any = None, training: bool = False
    ) -> Float[Array, " n"]:
        return td_error(weights, target, rows)

    def max_abs_value(self, weights: Any, rows: Any) -> Float[Array, ""]:
        values, next_values = self.q_values(weights, rows), self.next_state_values(weights, rows)
        return jnp.maximum(max_abs(values), max_abs(jnp.where(rows.discount, next_values, 0)))

    def policy_model(self) -> Model:
        """The same weights, read as a block for each action."""
        return DiscreteQModel({SCORED: Linear()})

    def map_records(self, function: Callable[[Array], Any], path: Path) -> Any:
        # A batch of records is one matrix product, so large batches are faster on a CPU too.
        return map_in_batches(function, path, 2**24)

    def td_errors_along(self, template: Any, path: Path, rows: Any) -> Float[Array, "records n"]:
        return _residuals(path, td_features(rows), rows.reward)

    def compare_twins(
        self,
        template: Any,
        paths: Float[Array, "2 records d"],
        rows: Any,
        true_values: TrueValues | None = None,
    ) -> TwinComparison:
        path, other_path = paths
        change, differences = path - other_path, td_features(rows)
        comparison = TwinComparison(
            _predictions(change, rows.features),
            _residuals(path, differences, rows.reward),
            _predictions(change, differences),
        )
        if true_values is None:
            return comparison
        shapes = [(len(true_values[1]), path.shape[1]), (None,)]
        message = "true_values() must be [m, d] and [m]."
        chex.assert_shape(true_values, shapes, custom_message=message)
        features, values = (jnp.asarray(x, path.dtype) for x in true_values)
        return comparison._replace(
            true_error=_residuals(path, features, values),
            true_error_difference=_predictions(change, features),
        )

    def evaluate_on_host(
        self, template: Any, vectors: np.ndarray, rows: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = outcome(rows)
        return vectors @ rows.features.T, vectors @ td_features(rows).T - rows.reward

    def loss_growth_on_host(
        self, template: Any, vector: np.ndarray, changes: np.ndarray, rows: Any, lengths: np.ndarray
    ) -> np.ndarray:
        rows, twin = outcome(rows), np.repeat(np.arange(len(changes)), lengths)
        differences = np.asarray(td_features(rows))
        shift = np.vecdot(differences, changes if len(twin) == len(changes) else changes[twin])
        growth = shift * (2 * (differences @ vector - rows.reward) + shift)
        return np.bincount(twin, weighted(growth, importance(rows)))


def _residuals(path: Path, features: Array, targets: Array) -> Float[Array, "records n"]:
    return _predictions(path, features) + _negated(targets)[None]


# Left to itself, XLA would fuse the matrix product into the mean that reads it, at half the speed,
# and would fuse the sampling of the rewards into the errors, repeating it for every record.
_predictions = prevent_fusion_if_sequential(lambda weights, rows: matmul(weights, rows.T))
_negated = prevent_fusion_if_sequential(jnp.negative)
