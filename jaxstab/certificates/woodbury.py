"""The twins of LSTD and BRM, by Woodbury's identity.

Each solves A w = b, where A is a ridge plus a sum of terms l r^T, and b is the sum of l y. A row
has one term, or two for BRM. With a twin's terms stacked as L, R and y, and L negated for the rows
that it adds,

    w' - w = A^-1 L^T (I - R A^-1 L^T)^-1 (R w - y)

The ridge is added to a mean, so in the sums it grows with the number of rows. In that formula A
and w are therefore the whole dataset's with the ridge of the twin's number of rows.
"""

import functools
from typing import Any

import numpy as np

from jaxstab.algorithms.brm import BRM
from jaxstab.algorithms.lstd import LSTD, eligible
from jaxstab.certificates.certification_inputs import CertificationInputs, Changes
from jaxstab.certificates.dense import get_unit_scale, invert_scaled, solve_capacitance
from jaxstab.data.transitions import importance, outcome, td_features, weighted
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.solution import Status
from jaxstab.numerics.solve import stands_clear

# If A^-1 A' has an eigenvalue this small, where A' is a twin's matrix, the identity would lose too
# many digits, so that twin is refitted.
_MIN_EIGENVALUE = 1e-5
# Twins are solved in chunks of about this many array elements, to limit memory.
_CHUNK_ELEMENTS = 4_000_000


def solve_twins(
    inputs: CertificationInputs, weights: np.ndarray, removed: np.ndarray, added: np.ndarray | None
) -> Changes:
    """Yield w' - w for the twins whose system is safely nonsingular. The caller refits the rest.

    It also skips a twin whose BRM system has no minimum, or whose terms have a component along a
    direction in which the fitted features are redundant.
    """
    left, right, goal = _get_terms(inputs)
    units, width, ridge = inputs.units, len(weights), vars(inputs.algorithm)["ridge"]
    fitted_left, fitted_right = (x[: inputs.size].reshape(-1, width) for x in (left, right))
    vector = goal[: inputs.size].ravel() @ fitted_left
    gram = fitted_left.T @ fitted_left + fitted_right.T @ fitted_right
    invert = functools.lru_cache(2)(functools.partial(_invert, fitted_left.T @ fitted_right, gram))
    if (whole := invert(ridge * inputs.size)) is None:
        return
    base_weights, minimize = whole[0] @ vector, behaves_as(inputs.algorithm, BRM)
    solve = functools.partial(solve_capacitance, tolerance=_MIN_EIGENVALUE, minimize=minimize)
    sides = [removed] if added is None else [removed, added]
    # Twins that remove and add equally many rows share a ridge and array shapes, and are batched.
    shapes, shape = np.unique([units.lengths[x] for x in sides], axis=1, return_inverse=True)
    for shape_index, lengths in enumerate(shapes.T):
        if (inverted := invert(ridge * (inputs.size - lengths[0] + lengths[1:].sum()))) is None:
            continue
        (inverse, null), same = inverted, np.flatnonzero(shape.ravel() == shape_index)
        shift = inverse @ vector - base_weights
        sign = np.repeat([1, -1][: len(sides)], lengths * left.shape[1])[:, None]
        chunk_count = min(len(same), 1 + len(same) * len(sign) * width // _CHUNK_ELEMENTS)
        for twins in np.array_split(same, chunk_count):
            index = np.hstack([units.get_rows(x[twins]).reshape(len(twins), -1) for x in sides])
            lefts, rights = (x[index].reshape(len(twins), -1, width) for x in (left, right))
            columns = (sign * (lefts.reshape(-1, width) @ inverse.T).reshape(lefts.shape)).mT
            errors = rights @ (weights + shift) - goal[index].reshape(len(twins), -1)
            # R A^-1 L^T and A^-1 L^T R have the same nonzero eigenvalues, so use the smaller one.
            if len(sign) <= width:
                change = np.vecdot(columns, solve(rights @ columns, errors)[:, None])
            else:
                change = solve(columns @ rights, np.vecdot(columns, errors[:, None]))
            in_null = sum(np.abs(x @ null).sum((1, 2)) for x in (lefts, rights))
            valid = np.isfinite(change).all(1) & (in_null <= 1e-10 * np.abs(rights).sum((1, 2)))
            yield twins[valid], change[valid] + shift


def _get_terms(inputs: CertificationInputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the terms of A and b: l and r as [rows, terms, d], and y as [rows, terms]."""
    first, second = outcome(inputs.rows, 0), outcome(inputs.rows, 1)
    u: Any = td_features(first)
    if behaves_as(inputs.algorithm, BRM):
        pair = np.stack([u, td_features(second)], 1)
        return pair, pair[:, ::-1], inputs.rows.reward[:, ::-1]
    left: Any
    if behaves_as(inputs.algorithm, LSTD):
        left = np.asarray(eligible(inputs.algorithm, first))
    else:
        left = weighted(2 * u, importance(first))
    return left[:, None], u[:, None], inputs.rows.reward[:, None]


def _invert(
    matrix: np.ndarray, gram: np.ndarray, summed_ridge: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return A^-1 and an orthonormal basis of the redundant directions; None if A is singular.

    A is `matrix` plus the ridge. The inverse is valid only for vectors orthogonal to that basis.
    """
    ridge = summed_ridge * np.eye(len(matrix))
    gram = gram + ridge
    scale = get_unit_scale(gram.diagonal())
    values, vectors = np.linalg.eigh(gram * np.outer(scale, scale))
    null = np.linalg.qr(scale[:, None] * vectors[:, ~stands_clear(values)])[0]
    matrix = matrix + ridge + null @ null.T * gram.diagonal().mean()
    inverse, status, _ = invert_scaled(matrix, gram.diagonal(), minimize=False)
    return (inverse, null) if status is Status.OK else None
