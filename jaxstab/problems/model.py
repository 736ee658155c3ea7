"""A problem's exact expectations, from which true errors follow without sampling."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxstab.numerics.linear import matmul
from jaxstab.numerics.record import Record


class Errors(Record):
    """An `ExactModel`'s three errors in compressed form.

    Each error of the weights w is |M (w, -1)|^2, where M is a field with at most d + 1 rows.
    """

    value: Float[Array, "k d+1"]
    bellman: Float[Array, "k d+1"]
    projected: Float[Array, "k d+1"]

    def msve(self, weights: Array) -> Array:
        """The mean squared value error."""
        return _squared_residual(self.value, weights)

    def msbe(self, weights: Array) -> Array:
        """The mean squared Bellman error."""
        return _squared_residual(self.bellman, weights)

    def mspbe(self, weights: Array) -> Array:
        """The mean squared projected Bellman error."""
        return _squared_residual(self.projected, weights)


class ExactModel(Record):
    """The data distribution as m weighted points, each with its expected outcome.

    A point is a state or a pair, at one quadrature node of any observation noise. Below, f is the
    linear value function phi . w, and T is the target policy's Bellman operator.

    Attributes:
        probability: mu, the probability of each point.
        features: phi, the features of each point.
        reward: The expected reward.
        next_features: The expectation of the discount times the next features.
        values: The target policy's true value.
    """

    probability: Float[Array, " m"]
    features: Float[Array, "m d"]
    reward: Float[Array, " m"]
    next_features: Float[Array, "m d"]
    values: Float[Array, " m"]

    def msve(self, weights: Array) -> Array:
        """The mean squared value error, ||f - V||^2 in the mu-norm."""
        return _squared_residual(self._value_rows(), weights)

    def msbe(self, weights: Array) -> Array:
        """The true Bellman residual B = ||f - T f||^2 in the mu-norm."""
        return _squared_residual(self._bellman_rows(), weights)

    def mspbe(self, weights: Array) -> Array:
        """The squared mu-norm of f - T f, once projected onto the span of the features."""
        return _squared_residual(self._projected_rows(), weights)

    def compressed(self) -> Errors:
        """`msve`, `msbe` and `mspbe` in a form whose cost does not grow with the points."""
        value, bellman = (_compress_rows(x) for x in (self._value_rows(), self._bellman_rows()))
        return Errors(value, bellman, self._projected_rows())

    def residual_minimizer(self) -> Float[Array, " d"]:
        """The weights that minimize the Bellman residual B."""
        rows = self._bellman_rows()
        return jnp.linalg.lstsq(rows[:, :-1], rows[:, -1], rcond=_get_cutoff(rows))[0]

    def excess_residual(self, weights: Array, minimizer: Array) -> Array:
        """B - inf B, as a distance from the minimizer so that no digits cancel."""
        return jnp.sum(matmul(self._bellman_rows()[:, :-1], weights - minimizer) ** 2)

    def _value_rows(self) -> Float[Array, "m d+1"]:
        return self._weighted(jnp.column_stack([self.features, self.values]))

    def _bellman_rows(self) -> Float[Array, "m d+1"]:
        return self._weighted(jnp.column_stack([self.features - self.next_features, self.reward]))

    def _projected_rows(self) -> Float[Array, "k d+1"]:
        """`_bellman_rows`, projected onto an orthonormal basis of the features' span."""
        features = self._weighted(self.features)
        lengths = jnp.linalg.norm(jax.lax.stop_gradient(features), axis=0, keepdims=True)
        features = features / jnp.where(lengths > 0, lengths, 1)
        basis, values, right = jnp.linalg.svd(jax.lax.stop_gradient(features), full_matrices=False)
        kept = values > _get_cutoff(features) * values[0]
        basis = jnp.where(kept[None, :], basis, 0)
        # The SVD's derivative is NaN for repeated singular values, so that of the span is written
        # out. `change` is zero, and only carries the features' derivative.
        change = features - jax.lax.stop_gradient(features)
        turn = matmul(change, right.T * jnp.where(kept, 1 / values, 0)[None, :])
        return matmul((basis + turn - matmul(basis, matmul(basis.T, turn))).T, self._bellman_rows())

    def _weighted(self, rows: Float[Array, "m k"]) -> Float[Array, "m k"]:
        seen = self.probability[:, None] > 0
        return jnp.where(seen, rows, 0) * jnp.sqrt(jnp.where(seen, self.probability[:, None], 1))


def _squared_residual(rows: Float[Array, "m d+1"], weights: Float[Array, " d"]) -> Float[Array, ""]:
    return jnp.sum((matmul(rows[:, :-1], weights) - rows[:, -1]) ** 2)


def _compress_rows(rows: Float[Array, "m d+1"]) -> Float[Array, "k d+1"]:
    """Reduce `rows` to at most d + 1 rows by QR factorization, keeping |rows @ x| for every x.

    First derivatives of that norm stay exact although Q is held constant.
    """
    if len(rows) <= rows.shape[1]:
        return rows
    return matmul(jnp.linalg.qr(jax.lax.stop_gradient(rows))[0].T, rows)


def _get_cutoff(rows: Array) -> float:
    return 10 * float(jnp.finfo(rows.dtype).eps)
