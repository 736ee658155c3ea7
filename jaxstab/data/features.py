"""Bases that turn states into features, scaled to the range of the states.

A problem calls a basis with states of shape [n, k] and the least and greatest value of each of
their k coordinates, and adds the per-action blocks itself. In place of a basis it also takes any
function from one state to a vector.

>>> import numpy as np
>>> Polynomial(degree=2)(np.array([[0.0], [5.0], [10.0]]), low=0, high=10).tolist()
[[1.0, -1.0, 1.0], [1.0, 0.0, -0.5], [1.0, 1.0, 1.0]]
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxstab.numerics import checks
from jaxstab.numerics.barrier import prevent_fusion_if_sequential
from jaxstab.numerics.cosine import cos_pi
from jaxstab.numerics.linear import matmul

MAX_FEATURES = 1_000_000


@dataclasses.dataclass(frozen=True)
class OneHot:
    """One feature for each whole-numbered state from `low` to `high`: a table."""

    def __call__(self, states: ArrayLike, low: Any, high: Any) -> Float[Array, "n p"]:
        index = jnp.round(jnp.asarray(states)[:, 0] - low).astype(jnp.int32)
        return jax.nn.one_hot(index, int(high - low) + 1, dtype=float)


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """All polynomials up to a total degree, as products of Legendre polynomials.

    They span what raw powers span, and stay well conditioned where raw powers do not.
    """

    degree: int = 4

    def __post_init__(self) -> None:
        checks.fields(self, degree=functools.partial(checks.integer, low=0, high=100))

    def __call__(self, states: ArrayLike, low: Any, high: Any) -> Float[Array, "n p"]:
        x = 2 * _unit(states, low, high) - 1
        powers = exponents(x.shape[1], self.degree)

        @prevent_fusion_if_sequential
        def legendre(x: Float[Array, "k n"]) -> Float[Array, "degree k n"]:
            table = [jnp.ones_like(x), x]
            for n in range(1, self.degree):
                table.append(((2 * n + 1) * x * table[n] - n * table[n - 1]) / (n + 1))
            return jnp.stack(table)

        @prevent_fusion_if_sequential
        def products(table: Array) -> Float[Array, "p n"]:
            return functools.reduce(jnp.multiply, (table[p, j] for j, p in enumerate(powers.T)))

        return products(legendre(x.T)).T


@dataclasses.dataclass(frozen=True)
class Radial:
    """A constant, and Gaussians on an even grid of `num_centers` centers along each coordinate.

    `width` is their standard deviation in the units of the states; by default, half the spacing.
    """

    num_centers: int = 10
    width: float | None = None

    def __post_init__(self) -> None:
        checks.fields(self, num_centers=functools.partial(checks.integer, low=2))
        if self.width is not None:
            checks.fields(self, width=checks.positive)

    def __call__(self, states: ArrayLike, low: Any, high: Any) -> Float[Array, "n p"]:
        x = _unit(states, low, high)
        _check_count(self.num_centers ** x.shape[1] + 1)
        axis = np.linspace(0, 1, self.num_centers)
        centers = jnp.array(list(itertools.product(axis, repeat=x.shape[1])), x.dtype)
        width = axis[1] / 2 if self.width is None else self.width / _span(low, high)
        distances = (x[:, None] - centers[None]) / jnp.asarray(width, x.dtype).reshape(1, 1, -1)
        return jnp.concatenate(
            [jnp.ones_like(x[:, :1]), jnp.exp(-jnp.sum(distances**2, -1) / 2)], 1
        )


@dataclasses.dataclass(frozen=True)
class Fourier:
    """The features cos(pi c . x), where x is the state scaled to [0, 1].

    There is one for each vector c of nonnegative integers that sum to at most `order`.
    """

    order: int = 4

    def __post_init__(self) -> None:
        checks.fields(self, order=functools.partial(checks.integer, low=0))

    def __call__(self, states: ArrayLike, low: Any, high: Any) -> Float[Array, "n p"]:
        x = _unit(states, low, high)
        return _cosines(x.T, exponents(x.shape[1], self.order).astype(x.dtype)).T


Basis = OneHot | Polynomial | Radial | Fourier
Features = Basis | Callable[[Array], ArrayLike]


def check_features(name: str, features: Any) -> Any:
    """`features`, which must be a basis or a function."""
    if isinstance(features, type) or not callable(features):
        raise ValueError(
            f"{name} must be a basis such as Polynomial(4), or a function of one state, "
            f"got {features!r}."
        )
    return features


def encode(features: Features, states: Array, low: Any, high: Any) -> Float[Array, "n p"]:
    """Apply a basis, or the user's function of one state, to a batch of states."""
    if isinstance(features, Basis):
        return features(states.reshape(len(states), -1), low, high)
    return jax.vmap(lambda state: jnp.ravel(jnp.asarray(features(state), float)))(states)


def monomials(x: Float[Array, "n k"], degree: int) -> Float[Array, "n p"]:
    """Every product of at most `degree` coordinates, unscaled, starting with the constant."""
    numbers = np.arange(x.shape[1] + 1)[:, None]
    return _products(x, (_factors(x.shape[1], degree).T[:, None] == numbers).astype(x.dtype))


@prevent_fusion_if_sequential
def _products(x: Float[Array, "n k"], choices: Float[Array, "degree k+1 p"]) -> Float[Array, "n p"]:
    """Multiply together the factors that the one-hot `choices` select from 1 and x's coordinates.

    Selecting by a one-hot weighted sum is exact, and faster than a gather.
    """
    result = jnp.ones((len(x), choices.shape[-1]), x.dtype)
    for choice in choices:
        terms = (x[:, j, None] * choice[None, j + 1] for j in range(x.shape[1]))
        result = result * sum(terms, choice[None, 0])
    return result


@prevent_fusion_if_sequential
def _cosines(x: Float[Array, "k n"], frequencies: Float[Array, "p k"]) -> Float[Array, "p n"]:
    return cos_pi(matmul(frequencies, x))


def exponents(size: int, degree: int) -> np.ndarray:
    """Every tuple of `size` whole numbers that sums to at most `degree`, lowest sum first."""
    _check_count(math.comb(size + degree, size))
    # Stars and bars: each way to place `size` bars among `degree` stars gives one tuple.
    dividers = np.array(list(itertools.combinations(range(size + degree), size)), int)[::-1]
    return np.diff(dividers, append=size + degree) - 1


def _check_count(count: int) -> None:
    if count > MAX_FEATURES:
        raise ValueError(
            f"This basis has {count:,} features, and the limit is {MAX_FEATURES:,}: lower its "
            "degree, order or number of centers."
        )


def _factors(size: int, degree: int) -> np.ndarray:
    """The `degree` factors of each monomial: 0 for the number 1, and j for the j-th coordinate."""
    return np.array(list(itertools.combinations_with_replacement(range(size + 1), degree)), int)


def _span(low: Any, high: Any) -> np.ndarray:
    span = np.asarray(high, float) - np.asarray(low, float)
    return np.where(span > 0, span, 1.0)


def _unit(states: ArrayLike, low: Any, high: Any) -> Float[Array, "n k"]:
    """States scaled to [0, 1]. A coordinate that never varies becomes 0."""
    start, span = (jnp.asarray(x, float).reshape(1, -1) for x in (low, _span(low, high)))
    return (jnp.asarray(states, float) - start) / span
