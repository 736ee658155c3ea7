"""Random keys and draws.

A key is derived from the root seed, then the seed's index, then the name of a stream. Every draw
starts from 32 random bits, so it is the same in float32 and in float64.
"""

import enum
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxstab.numerics.barrier import prevent_fusion_if_sequential
from jaxstab.numerics.random_bits import fold_in, random_bits

# Up to this many outcomes, comparing a draw with every step of the CDF beats a binary search.
_FEW_OUTCOMES = 16
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def seed_key(root_seed: ArrayLike, seed: ArrayLike) -> PRNGKeyArray:
    """The key of one seed. It depends on neither the grid nor the number of seeds."""
    root = jax.random.key(jnp.asarray(root_seed, jnp.uint32), impl="threefry2x32")
    return fold_in(root, seed)


def stream(key: PRNGKeyArray, name: str) -> PRNGKeyArray:
    """An independent key for the purpose `name`, so that adding a draw changes no other draw."""
    return fold_in(key, np.uint32(zlib.crc32(name.encode())))


def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Uniform draws on [0, 1)."""
    return (random_bits(key, shape) >> 8).astype(jnp.int32).astype(float) * 2.0**-24


def indices(key: PRNGKeyArray, count: int, size: int) -> Int[Array, " count"]:
    """Draws from range(size), each with probability 1 / size to within 2^-32."""
    return jax.lax.rem(random_bits(key, (count,)), np.uint32(size)).astype(jnp.int32)


def distinct(key: PRNGKeyArray, count: int, size: int) -> Int[Array, " count"]:
    """Draws from range(size) without replacement. A larger `count` extends the same sequence."""
    # The bits are reinterpreted as positive floats, because `top_k` on a CPU is fastest on floats.
    scores = jax.lax.bitcast_convert_type((random_bits(key, (size,)) >> 2) + 2**23, jnp.float32)
    return jax.lax.top_k(scores, count)[1]


def categorical(key: PRNGKeyArray, count: int, weights: Float[Array, " m"]) -> Int[Array, " count"]:
    """Draws from one distribution."""
    if len(weights) <= 4 * _FEW_OUTCOMES:  # With one distribution, each comparison is vectorized.
        return _by_counting(key, count, weights)
    return from_rows(key, weights[None], jnp.zeros(count, jnp.int32))


def from_each_row(key: PRNGKeyArray, weights: Float[Array, "n m"]) -> Int[Array, " n"]:
    """One draw from each row of weights."""
    if weights.shape[1] <= _FEW_OUTCOMES:
        return _by_counting(key, len(weights), weights)
    return from_rows(key, weights, jnp.arange(len(weights), dtype=jnp.int32))


def from_rows(
    key: PRNGKeyArray, weights: Float[Array, "k m"], rows: Int[Array, " n"]
) -> Int[Array, " n"]:
    """For each index in `rows`, one draw from the distribution in that row of `weights`.

    Sampling inverts the CDF by binary search, so that similar distributions give mostly the same
    draws.
    """
    return _search(uniform(key, rows.shape), jnp.cumsum(weights, 1), rows)


@prevent_fusion_if_sequential
def _search(draws: Float[Array, " n"], cumulative: Float[Array, "k m"], rows: Array) -> Array:
    size = cumulative.shape[1]

    def mass(count: ArrayLike) -> Array:
        return cumulative.ravel().at[rows * size + count - 1].get(**IN_BOUNDS)

    points, index = draws * mass(size), jnp.zeros(rows.shape, jnp.int32)
    for bit in reversed(range((size - 1).bit_length())):
        trial = jnp.minimum(index + 2**bit, size - 1)
        index = jnp.where(mass(trial) <= points, trial, index)
    return index


def _by_counting(key: PRNGKeyArray, count: int, weights: Float[Array, "*n m"]) -> Int[Array, " n"]:
    """The same draws as `from_rows`, found by counting the CDF's steps below a uniform draw."""
    return _count_steps(uniform(key, (count,)), jnp.cumsum(weights, -1))


@prevent_fusion_if_sequential
def _count_steps(draws: Float[Array, " n"], cumulative: Float[Array, "*n m"]) -> Int[Array, " n"]:
    *steps, total = jnp.unstack(cumulative, axis=-1)
    points, zeros = draws * total, jnp.zeros(len(draws), jnp.int32)
    return sum(((x <= points).astype(jnp.int32) for x in steps), zeros)


class HostStream(enum.IntEnum):
    """The purposes for which NumPy generators are seeded. Renumbering them would change results."""

    RULE_OR_ACTIONS = 1
    RESAMPLES = 2
    SPLIT = 3
    REMOVALS = 4
    REGIONS = 5
    SPARE = 6
    RESIZED = 7

    def generator(self, seed: int) -> np.random.Generator:
        """A generator independent of the other purposes' and of a user's `default_rng(seed)`."""
        return np.random.default_rng([seed, self.value])
