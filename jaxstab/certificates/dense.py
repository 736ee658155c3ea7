"""Dense linear algebra in NumPy, which every exact leave-one-out of LSTD and BRM shares."""

import numpy as np

from jaxstab.numerics.solution import Status
from jaxstab.numerics.solve import stands_clear


def get_unit_scale(squares: np.ndarray) -> np.ndarray:
    """Return the factor that gives each feature unit norm, from its sum of `squares`; 1 for 0."""
    return 1 / np.sqrt(np.where(squares > 0, squares, 1))


def invert_scaled(
    matrix: np.ndarray, squares: np.ndarray, *, minimize: bool
) -> tuple[np.ndarray, Status, float]:
    """Return the inverse, a status and the condition number, once each feature has unit scale.

    `squares` is the sum of squares of each feature. With `minimize` the matrix is symmetric and
    must be positive definite. The inverse is NaN unless the status is OK.
    """
    undefined = np.broadcast_to(np.nan, matrix.shape)
    if not np.isfinite(matrix).all():
        return undefined, Status.DIVERGED, np.nan
    scale = get_unit_scale(squares)
    scaled = matrix * scale[:, None] * scale
    values = np.linalg.eigvalsh(scaled) if minimize else np.linalg.svd(scaled, compute_uv=False)
    least, greatest = np.abs(values).min(), np.abs(values).max()
    condition = float(greatest / least) if least > 0 else np.inf
    nonzero = stands_clear(values)
    if values[nonzero].min(initial=0) < 0:
        return undefined, Status.INDEFINITE, condition
    if not nonzero.all():
        return undefined, Status.SINGULAR, condition
    return np.linalg.inv(scaled) * scale[:, None] * scale, Status.OK, condition


def solve_capacitance(
    product: np.ndarray, vector: np.ndarray, tolerance: float, *, minimize: bool
) -> np.ndarray:
    """Solve (I - `product`) y = `vector` for a batch: the small system of Woodbury's identity.

    `product` is R A^-1 L^T, of shape [batch, k, k], for the changed matrix A' = A - L^T R. The
    eigenvalues of I - `product` are those of A^-1 A' that differ from 1. So y is NaN where one of
    them is below `tolerance` in magnitude, or with `minimize` in its real part.
    """
    identity = np.eye(product.shape[-1])
    capacitance = identity - product
    if len(identity) == 1:
        pivot = capacitance[:, 0]
        return vector / np.where((pivot if minimize else np.abs(pivot)) < tolerance, np.nan, pivot)
    # An eigenvalue can be near 0 only where the norm of `product` is near 1 or above.
    singular = np.abs(product).sum(-1).max(-1) > 0.99
    values = np.linalg.eigvals(capacitance[singular])
    singular[singular] = (values.real if minimize else np.abs(values)).min(-1) < tolerance
    capacitance[singular] = identity
    solution = np.linalg.solve(capacitance, vector[..., None])[..., 0]
    return np.where(singular[:, None], np.nan, solution)
