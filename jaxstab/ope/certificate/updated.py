"""LSTD on a log that differs from a base log in a few transitions, by updating the base's sums.

A fit drops the directions in which its features are redundant, and scales a polynomial to the range
of its states. Both may differ for the changed log. Its weights are still found in the base log's
features: a dropped direction becomes a constraint, and a new range a change of coordinates.
"""

import contextlib
import functools

import numpy as np

from jaxstab.data.features import Polynomial
from jaxstab.ope.estimators.blocks import BlockDesign, Frame
from jaxstab.ope.estimators.encoding import feature_noise, legendre

# A system whose condition number is estimated above this is fitted from scratch instead.
_MAX_CONDITION = 1e10


def complete_frame(frame: Frame) -> Frame:
    """Extend the frame's rotation, if orthonormal, with the directions that it dropped."""
    if frame.rotation is None or not is_rotation(frame):
        return frame
    dropped = np.linalg.qr(frame.rotation, "complete")[0][:, frame.rotation.shape[1] :]
    return frame._replace(rotation=np.hstack([frame.rotation, dropped]))


def is_rotation(frame: Frame) -> bool:
    """Whether the frame's rotation is absent or has orthonormal columns, to within rounding."""
    rotation = frame.rotation
    return rotation is None or np.allclose(
        rotation.T @ rotation, np.eye(rotation.shape[1]), 0, 1e-6
    )


class UpdatedLSTD:
    """Holds the base log's LSTD sums, and solves changed logs from them.

    `design` has every transition that may be fitted, in a frame from `complete_frame`. `weight` and
    `starts` mark the base log's transitions and starts.
    """

    def __init__(
        self, design: BlockDesign, ridge: float, weight: np.ndarray, starts: np.ndarray
    ) -> None:
        self.design, self.ridge, self.weight = design, ridge, weight
        self.matrix, self.vector = design.partial_system(weight)
        self.used = design.states_of(weight > 0, starts)
        features = design.features[self.used]
        self.gram, self.total = features.T @ features, features.sum(0)
        rotation = design.frame.rotation
        self.rotation = np.eye(design.width) if rotation is None else rotation
        self.inverse_rotation = np.linalg.inv(self.rotation)

    def solve_weights(self, weight: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """LSTD's weights for these rows and starts. Raises `LinAlgError` if they need a refit."""
        design = self.design
        used = design.states_of(weight > 0, starts)
        # The changed log's features are the design's times `mixing`, and its weights are
        # `unmixing` times the design's.
        mixing, unmixing = self.inverse_rotation, self.rotation
        changed, (low, high, _) = np.flatnonzero(used != self.used), design.frame
        at_an_edge = (design.states[changed] <= low) | (design.states[changed] >= high)
        if at_an_edge.any() and (frame := design.other_range(used)) is not None:
            if type(design.basis) is not Polynomial:
                raise np.linalg.LinAlgError("Only a Polynomial basis can be rescaled.")
            mixing = mixing @ self._get_rescaling(frame)
            unmixing = np.linalg.inv(mixing)
        features = design.features[changed]
        signed = features.T * np.where(used[changed], 1, -1)
        gram, total = self.gram + signed @ features, self.total + signed.sum(1)
        squares = np.abs(np.sum(mixing * (gram @ mixing), 0))
        spread = np.sqrt(np.abs(squares - (total @ mixing) ** 2 / used.sum()))
        size = np.sqrt(np.where(squares > 0, squares, 1))
        noise = feature_noise(size, spread)[:, None] * unmixing
        noise_gram = noise.T @ noise
        unit = (self.gram.diagonal() + noise_gram.diagonal()) ** -0.5
        null = unit[:, None] * _find_null_directions(
            *(x * np.outer(unit, unit) for x in (gram, noise_gram))
        )

        matrix, vector = design.partial_system(weight - self.weight)
        matrix += self.matrix
        if self.ridge:
            metric = self.ridge * weight.sum() * unmixing.T @ unmixing
            matrix += np.kron(np.eye(design.num_actions), metric)
            unit = (unit**-2 + metric.diagonal()) ** -0.5
        # The changed log's weights are orthogonal to the directions that it drops.
        constraints = np.linalg.qr(unit[:, None] * (unmixing.T @ (unmixing @ null)))[0]
        unit = np.tile(unit, design.num_actions)
        return unit * _solve_constrained(
            matrix * np.outer(unit, unit),
            (vector + self.vector) * unit,
            np.kron(np.eye(design.num_actions), constraints),
        )

    def _get_rescaling(self, frame: Frame) -> np.ndarray:
        """The matrix that turns the design's polynomials into those that are scaled to `frame`."""
        points, inverse = self._points
        assert isinstance(self.design.basis, Polynomial)
        return inverse @ legendre(self.design.basis, points, 1, frame.low, frame.high)

    @functools.cached_property
    def _points(self) -> tuple[np.ndarray, np.ndarray]:
        """Sample states that determine a polynomial, and the map from its values to weights."""
        design, (low, high, _) = self.design, self.design.frame
        assert isinstance(design.basis, Polynomial)
        angles = np.random.default_rng(0).uniform(0, np.pi, (4 * design.width + 16, len(low)))
        points = low + np.where(high > low, high - low, 1) * (1 + np.cos(angles)) / 2
        return points, np.linalg.pinv(legendre(design.basis, points, 1, low, high))


# The functions below avoid SciPy, whose separate OpenBLAS would compete with NumPy's for threads.


def _find_null_directions(gram: np.ndarray, noise_gram: np.ndarray) -> np.ndarray:
    """The directions in which the features are smaller than their noise."""
    with contextlib.suppress(np.linalg.LinAlgError):
        np.linalg.cholesky(gram - noise_gram)
        return gram[:, :0]
    whiten = np.linalg.inv(np.linalg.cholesky(gram + noise_gram)).T
    shares, directions = np.linalg.eigh(whiten.T @ noise_gram @ whiten)
    return whiten @ directions[:, shares > 0.5]


def _solve_constrained(
    matrix: np.ndarray, vector: np.ndarray, constraints: np.ndarray
) -> np.ndarray:
    """The solution on the subspace orthogonal to the constraints, for a matrix at unit scale."""
    count = constraints.shape[1]
    if count:
        matrix = np.block([[matrix, constraints], [constraints.T, np.zeros((count, count))]])
    # The solutions for random right-hand sides estimate the norm of the inverse.
    sides = np.random.default_rng(0).normal(size=(len(matrix), 4))
    sides[:, 0] = np.r_[vector, np.zeros(count)]
    solved = np.linalg.solve(matrix, sides)
    if not np.linalg.norm(solved[:, 1:]) < _MAX_CONDITION:
        raise np.linalg.LinAlgError("The system is nearly singular.")
    return solved[: len(vector), 0]
