"""Products with feature vectors, which may be dense arrays or `Factored`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxstab.numerics.barrier import prevent_fusion_if_sequential
from jaxstab.numerics.record import Record, static

# From this many rows for each feature on, an array of features is built column by column.
_TALL = 64


def matmul(left: ArrayLike, right: ArrayLike) -> Array:
    """`left @ right` in full precision. GPUs and TPUs otherwise round away a twin gap."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


class Factored(Record):
    """Block-sparse feature vectors: `num_blocks` blocks of p numbers, of which m may be nonzero.

    Block `index[j]` holds `weight[j] * values`. Per-action features have the state's features as
    `values` and actions as `index`; one-hot features have p = 1.
    """

    values: Float[Array, "*n p"]
    index: Int[Array, "*n m"]
    weight: Float[Array, "*n m"]
    num_blocks: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the plain array that this stands for."""
        return (*self.values.shape[:-1], self.num_blocks * self.values.shape[-1])


def predict(features: Any, weights: Float[Array, " d"]) -> Float[Array, "*n"]:
    """phi . w for one feature vector or an array of them."""
    if not isinstance(features, Factored):
        return matmul(features, weights)
    blocks = weights.reshape(features.num_blocks, -1)[features.index]
    return jnp.sum(jnp.sum(blocks * features.values[..., None, :], -1) * features.weight, -1)


def add_scaled(weights: Float[Array, " d"], scale: Array, features: Any) -> Float[Array, " d"]:
    """w + scale * phi for one feature vector."""
    if not isinstance(features, Factored):
        return weights + scale * features
    change = scale * jnp.outer(features.weight, features.values)
    return weights.reshape(features.num_blocks, -1).at[features.index].add(change).ravel()


def dense(features: Any) -> Array:
    """Feature vectors as a plain array."""
    if not isinstance(features, Factored):
        return features
    if features.values.ndim > 1:
        return jax.vmap(dense)(features)
    dtype = features.values.dtype
    return add_scaled(jnp.zeros(features.shape, dtype), jnp.ones((), dtype), features)


def action_blocks(
    features: Float[Array, "*n p"], policy: Float[Array, "*n actions"]
) -> Float[Array, "*n d"]:
    """One block of `features` for each action, weighted by that action's probability."""
    if features.ndim == policy.ndim == 2 and len(features) >= _TALL * features.shape[1]:
        # With the rows along the last axis, XLA vectorizes over them, however few the features are.
        return (policy.T[:, None] * features.T[None]).reshape(-1, len(features)).T
    blocks = _outer(policy, features)
    return blocks.reshape(*blocks.shape[:-2], -1)


@prevent_fusion_if_sequential
def _outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]
