"""Evaluate a basis at a log's states, and rotate it so that its systems are well conditioned."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg.lapack import dtpqrt

from jaxstab.data.features import Features, Fourier, Polynomial, Radial, encode, exponents

MAX_WEIGHTS = 5000
_ENCODED_NUMBERS, _CHUNK_NUMBERS = 8_000_000, 200_000


def encoded(
    basis: Features,
    states: np.ndarray,
    seen: np.ndarray,
    actions: int,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """The float64 basis, scaled to [low, high], at the states indexed by `seen`; 0 elsewhere."""
    size = states.shape[1]
    with jax.enable_x64(True):
        if isinstance(basis, Radial):
            width = basis.num_centers**size + 1
        elif isinstance(basis, Polynomial | Fourier):
            degree = basis.degree if isinstance(basis, Polynomial) else basis.order
            width = math.comb(size + degree, degree)
        else:
            width = encode(basis, jnp.asarray(states[:1]), low, high).shape[1]
        _check_size(width, actions)
        result = np.zeros((len(states), width))
        apply: Callable[..., jax.Array] = functools.partial(encode, basis, low=low, high=high)
        # Few shapes, so that little is compiled: a small log is padded to a power of two.
        step, limit = 1 << len(seen).bit_length(), max(1, _ENCODED_NUMBERS // (width * size))
        if step > limit:
            step, apply = limit, jax.jit(apply)
        for begin in range(0, len(seen), step):
            rows = np.resize(seen[begin : begin + step], step)
            result[rows] = apply(jnp.asarray(states[rows]))
    if not (finite := np.isfinite(result).all(1)).all():
        raise ValueError(f"The features of the state {states[finite.argmin()]} are not finite.")
    if not result.any():
        raise ValueError("The features are zero at every state of the log.")
    return result


def legendre(
    basis: Polynomial, states: np.ndarray, actions: int, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """`encoded` for a polynomial at all the states, in NumPy.

    Each log tries several degrees, and JAX takes longer to compile one than this takes to run.
    """
    _check_size(math.comb(states.shape[1] + basis.degree, basis.degree), actions)
    powers, span = exponents(states.shape[1], basis.degree), high - low
    result = np.empty((len(states), len(powers)))
    step = 1 + _CHUNK_NUMBERS // len(powers)
    for begin in range(0, len(states), step):
        unit = (states[begin : begin + step] - low) / np.where(span > 0, span, 1)
        tables = np.polynomial.legendre.legvander(2 * unit - 1, basis.degree).transpose(1, 2, 0)
        factors = (table[power] for table, power in zip(tables, powers.T, strict=True))
        result[begin : begin + step] = functools.reduce(np.multiply, factors).T
    return result


def _check_size(width: int, actions: int) -> None:
    if width * actions > MAX_WEIGHTS:
        raise ValueError(
            f"{width:,} features for each of {actions:,} actions are more than the limit of "
            f"{MAX_WEIGHTS:,} weights: choose smaller features, or fewer state columns."
        )


def conditioning(features: np.ndarray) -> np.ndarray | None:
    """A rotation that makes ill-conditioned features orthogonal; None if they need none.

    Redundant directions are dropped. A rotation changes neither the span nor the effect of a ridge.
    """
    gram = features.T @ features
    size = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    values = np.linalg.eigvalsh(gram / np.outer(size, size))
    if values[0] > 1e-6 * values[-1]:
        return None
    chunks = np.array_split(features, 1 + len(features) // max(len(gram), 2000))
    mean = features.mean(0)
    noise = feature_noise(size, np.sqrt(sum(np.sum((x - mean) ** 2, 0) for x in chunks)))
    # QR of the rows keeps digits that the Gram matrix loses, which matters beside a large offset.
    triangle = np.zeros((len(gram),) * 2)
    for chunk in chunks:
        triangle = dtpqrt(0, min(16, len(gram)), triangle, chunk / noise)[0]
    _, values, vectors = np.linalg.svd(triangle)
    real, vectors = values > 1, vectors.T / noise[:, None]
    whiten, null = vectors[:, real] / values[real], np.linalg.qr(vectors[:, ~real])[0]
    # Projecting out the null space gives minimum-norm weights. Beside a large offset that part is
    # mostly rounding, and is left in if subtracting it would cancel the features' last digits.
    redundant = null @ (null.T @ whiten)
    if np.finfo(float).eps * (size @ np.abs(redundant)).max(initial=0) < 1e-4:
        whiten -= redundant
    rotation = whiten @ np.linalg.svd(whiten, full_matrices=False)[2].T
    return rotation / np.linalg.norm(rotation, axis=0)


def feature_noise(size: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The norm of each feature's rounding error, from its norm (`size`) and its centered norm.

    States logged in float32 satisfy an identity such as sin^2 + cos^2 = 1 to about a millionth of
    each feature's spread. An offset adds only float64's rounding.
    """
    return 2e-6 * spread + 1e-13 * size


def rotated(features: np.ndarray, rotation: np.ndarray | None, overwrite: bool) -> np.ndarray:
    """The features times the rotation, if there is one. `overwrite` saves a copy's memory."""
    if rotation is None:
        return features
    if not overwrite or not features.flags.c_contiguous:
        return features @ rotation
    # The result has no more columns, so a chunk is written only over rows that have been read.
    result = features.ravel()[: len(features) * rotation.shape[1]].reshape(len(features), -1)
    for start in range(0, len(features), 2000):
        result[start : start + 2000] = features[start : start + 2000] @ rotation
    return result
