"""Linear solves that say when there is no answer.

LU and Cholesky return finite numbers for most singular matrices, and a saddle for an indefinite
one. So the matrix is classified by its spectrum, after each feature is brought to unit scale.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxstab.numerics.branch import cond_if_any
from jaxstab.numerics.context import current
from jaxstab.numerics.lapack import call_unbatched
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.solution import Solution, Status
from jaxstab.numerics.squaring import spectral_norm

# Thresholds on the spectrum of A, in multiples of the rounding error that forming A leaves in it.
# A value above _CLEAR is surely nonzero. The direction of a smaller one is tested against the data
# matrices: it is dropped if it is redundant there, and otherwise used if its value is above
# _USABLE. If neither holds, the system has no answer.
_CLEAR = 100
_USABLE = 20

Factors = tuple[Float[Array, "n d"], Float[Array, "n d"]]


class _Factorization(NamedTuple):
    """A matrix's inverse on its usable directions, with its rank and extreme spectral values.

    `least` and `greatest` are of the matrix as given, and `condition_number` is at unit scale.
    """

    inverse: Array
    rank: Array
    solvable: Array
    indefinite: Array
    least: Array
    greatest: Array
    condition_number: Array


def stands_clear(values: Any) -> Any:
    """Which eigenvalues or singular values, of a matrix at unit scale, are surely not zero."""
    return abs(values) > _CLEAR * _estimate_rounding(values)


def _estimate_rounding(values: Any) -> Any:
    return np.finfo(values.dtype).eps * values.max().clip(1)


def solve_checked(
    matrix: Float[Array, "d d"],
    vector: Float[Array, " d"],
    scale: Float[Array, " d"],
    factors: Callable[[], Factors],
    *,
    ridge: ArrayLike,
    minimize: bool,
) -> Solution:
    """Solve (A + ridge I) w = b, differentiably.

    Args:
        matrix: A.
        vector: b.
        scale: The mean square of each feature, which sets the size of A's rounding errors.
        factors: Returns the two [n, d] data matrices from whose product A was formed. The product
            loses half their digits, so only they can tell a redundant feature from an
            ill-conditioned one.
        ridge: Added to the diagonal.
        minimize: Whether A is symmetric and w must minimize w.A w / 2 - b.w.
    """
    size, ridge = len(vector), jnp.asarray(ridge, matrix.dtype)
    matrix = matrix + ridge * jnp.eye(size, dtype=matrix.dtype)
    finite = jnp.isfinite(matrix).all() & jnp.isfinite(vector).all()
    fixed, goal, scale = jax.lax.stop_gradient(
        (jnp.where(finite, matrix, 0), vector, scale + ridge)
    )
    unit = jnp.where(finite & (scale > 0), jax.lax.rsqrt(scale), 1)
    result = _factorize(fixed, unit, goal, factors, minimize)
    weights = jax.lax.custom_linear_solve(
        lambda w: matmul(matrix, w),
        vector,
        solve=lambda _, b: matmul(result.inverse, b),
        transpose_solve=lambda _, b: matmul(b, result.inverse),
    )
    status = jnp.select(
        [~finite, result.indefinite, result.rank < size],
        [Status.DIVERGED, Status.INDEFINITE, Status.SINGULAR],
        Status.OK,
    )
    return Solution(
        weights=jnp.where(finite & result.solvable & ~result.indefinite, weights, jnp.nan),
        status=status.astype(jnp.int32),
        min_eigenvalue=jnp.where(finite, result.least, jnp.nan),
        max_eigenvalue=jnp.where(finite, result.greatest, jnp.nan),
        condition_number=result.condition_number,
        rank=result.rank,
    )


def _factorize(
    matrix: Array, unit: Array, goal: Array, factors: Any, minimize: bool
) -> _Factorization:
    """Invert and classify the matrix, by the method that suits the device.

    The CPU's code path is `_invert_by_spectrum`. An accelerator's tries `_invert_by_factoring`
    first, and takes the spectrum only if that fails for some matrix of its batch.
    """
    by_spectrum = functools.partial(_invert_by_spectrum, matrix, unit, goal, factors, minimize)
    if current().sequential:
        return by_spectrum()
    attempt = functools.partial(_invert_by_factoring, matrix, unit, minimize)
    if current().together:
        result = attempt()
    else:
        skip = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(attempt))
        result = jax.lax.platform_dependent(cpu=skip, default=attempt)
    return cond_if_any(~result.solvable, by_spectrum, result)


def _invert_by_factoring(matrix: Array, unit: Array, minimize: bool) -> _Factorization:
    """Invert by Cholesky or LU factorization, using only operations that a GPU can batch.

    The result is `solvable` only if `_invert_by_spectrum` would give the status OK.
    """
    units, identity = jnp.outer(unit, unit), jnp.eye(len(unit), dtype=unit.dtype)
    scaled = matrix * units
    if minimize:
        inverse = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(scaled), True), identity)
    else:
        inverse = solve_unchecked(scaled, identity)
    ends = jnp.stack([1 / spectral_norm(inverse), spectral_norm(scaled)])
    return _Factorization(
        inverse * units,
        rank=jnp.int32(len(unit)),
        solvable=stands_clear(ends).all(),
        indefinite=jnp.array(False),
        least=1 / spectral_norm(inverse * units),
        greatest=spectral_norm(matrix),
        condition_number=ends[1] / ends[0],
    )


def _invert_by_spectrum(
    matrix: Array, unit: Array, goal: Array, factors: Callable[[], Factors], minimize: bool
) -> _Factorization:
    """Invert by eigendecomposition if `minimize`, and else by SVD, dropping null directions.

    `unit` scales each feature to unit size, and `goal` is the right-hand side b.
    """
    scaled = matrix * jnp.outer(unit, unit)
    # Both spectra are in rising order.
    if minimize:
        values, left = call_unbatched(jnp.linalg.eigh, scaled)
        right, spectrum = left, call_unbatched(jnp.linalg.eigvalsh, matrix)
    else:
        left, values, right = call_unbatched(jnp.linalg.svd, scaled)
        left, values, right = left[:, ::-1], values[::-1], right.T[:, ::-1]
        spectrum = call_unbatched(jnp.linalg.svd, matrix, compute_uv=False)[::-1]
    left, right = left * unit[:, None], right * unit[:, None]
    rounding, clear = _estimate_rounding(values), stands_clear(values)

    def inverted(used: Array) -> Array:
        return matmul(right * jnp.where(used, 1 / values, 0)[None, :], left.T)

    def with_weak_directions() -> tuple[Array, Array, Array]:
        sides = zip(jax.lax.stop_gradient(factors()), (left, right), strict=True)
        first, second = (_find_null_directions(matmul(*side), rounding) for side in sides)
        null = ~clear & ((first & second) if minimize else (first | second))
        used = ~null & (jnp.abs(values) > _USABLE * rounding)

        parts = matmul(goal, left)
        size = jnp.linalg.norm(jnp.where(used, parts / values, 0)) + jnp.linalg.norm(parts)
        in_range = jnp.abs(parts) <= _CLEAR * rounding * size

        def project_out_null() -> Array:
            order = jnp.argsort(~null, stable=True)
            basis = call_unbatched(jnp.linalg.qr, right[:, order])[0]
            basis = jnp.where(null[order][None, :], basis, 0)
            return inverse - matmul(basis, matmul(basis.T, inverse))

        inverse = inverted(used)
        minimum_norm = cond_if_any(null.any(), project_out_null, inverse)
        return minimum_norm, used, jnp.all(used | (null & in_range))

    settled = clear.all() | (clear[0] & (values[0] < 0))
    inverse, used, solvable = cond_if_any(
        ~settled, with_weak_directions, (inverted(clear), clear, clear.all())
    )
    return _Factorization(
        inverse,
        rank=jnp.sum(used, dtype=jnp.int32),
        solvable=solvable,
        indefinite=jnp.any(used & (values < 0)),
        least=spectrum[0],
        greatest=spectrum[-1],
        condition_number=jnp.max(jnp.abs(values)) / jnp.min(jnp.abs(values)),
    )


def solve_unchecked(matrix: Float[Array, "d d"], right_side: Array) -> Array:
    """An unchecked solve, without a derivative. In float64 a TPU has no LU, so it uses QR."""

    def by_qr(matrix: Array, right_side: Array) -> Array:
        q, r = jnp.linalg.qr(matrix)
        return jax.scipy.linalg.solve_triangular(r, matmul(q.T, right_side))

    def solve(*system: Array) -> Array:
        return jax.lax.platform_dependent(*system, tpu=by_qr, default=jnp.linalg.solve)

    return call_unbatched(
        solve if matrix.dtype == jnp.float64 else jnp.linalg.solve, matrix, right_side
    )


def _find_null_directions(parts: Float[Array, "n d"], rounding: Array) -> Array:
    """A mask of the directions along which the data are zero, up to rounding.

    Column j of `parts` is a data matrix projected on direction j. Rounding tilts a computed null
    direction toward the nonzero ones, so each column is first regressed on the nonzero columns. The
    residual of a merely ill-conditioned direction is far larger than that of a null one.
    """
    gram = matmul(parts.T, parts) / len(parts)
    real = jnp.diag(gram) > rounding
    unit = jnp.where(real, jax.lax.rsqrt(jnp.diag(gram)), 0)
    cross = unit[:, None] * gram
    among_real = cross * unit[None, :] + jnp.diag(jnp.where(real, 0, jnp.ones_like(unit)))
    explained = jnp.sum(cross * solve_unchecked(among_real, cross), 0)
    return ~real & (jnp.diag(gram) - explained <= _CLEAR**2 * jnp.finfo(gram.dtype).eps * rounding)
