"""NumPy and LAPACK loops over seeds, as baselines for BRM and its policy iteration.

They draw their data, form and classify each system, solve it and score the answer, in float32.
jaxstab counts the distinct rows of a small finite problem, so `Chain` has that shortcut too.
"""

import functools

import numpy as np

import jaxstab as js

SAMPLES, ITERATIONS = 10_000, 10
BASES = {"Polynomial(4)": js.Polynomial(4), "Fourier(15)": js.Fourier(15)}
_STATES, _GAMMA, _WEAR_GAMMA = 50, 0.9, 0.6


class Chain:
    """The 50-state chain with action values, so d = 22."""

    def __init__(self, counted: bool) -> None:
        self.counted = counted
        states = np.arange(_STATES)
        bumps = np.exp(-((states[:, None] - np.linspace(0, _STATES - 1, 10)) ** 2) / 32)
        features = np.column_stack([np.ones(_STATES), bumps])
        self.features = np.kron(np.eye(2)[None], features[:, None]).astype("f")
        self.reward = np.isin(states, (9, 40)).astype("f")
        self.moves = np.clip(states[:, None] + [-1, 1], 0, _STATES - 1)
        self.kernel = np.array([[0.9, 0.1], [0.1, 0.9]]) @ np.eye(_STATES)[self.moves]
        self.best = np.zeros(_STATES)
        for _ in range(300):
            self.best = self.reward + _GAMMA * (self.kernel @ self.best).max(1)

    def fit(self, random: np.random.Generator, policy: np.ndarray) -> tuple[np.ndarray, float]:
        """The minimizer, or NaN, and its true residual."""
        discounted = np.einsum("sa,sad->sd", _GAMMA * policy, self.features).astype("f")
        state, action = random.integers(_STATES, size=SAMPLES), random.integers(2, size=SAMPLES)
        slips = random.random((2, SAMPLES), "f") < 0.1
        if self.counted:
            counts = np.bincount(
                8 * state + 4 * action + 2 * slips[0] + slips[1], minlength=8 * _STATES
            )
            state, action, *slips = np.indices((_STATES, 2, 2, 2)).reshape(4, -1)
        phi = self.features.reshape(2 * _STATES, -1).take(2 * state + action, 0)
        reward = self.reward[state]
        u, v = (phi - discounted.take(self.moves[state, action ^ slip], 0) for slip in slips)
        if self.counted:
            root = np.sqrt(counts, dtype="f")
            u, v, reward = root[:, None] * u, root[:, None] * v, root * reward
        cross, vector = u.T @ v / SAMPLES, (reward @ u + reward @ v) / SAMPLES
        values, vectors = np.linalg.eigh(cross + cross.T)
        weights = vectors @ (vector @ vectors / values) if values[0] > 0 else vector * np.nan
        self.empirical = (u @ weights - reward) @ (v @ weights - reward) / SAMPLES
        errors = (
            self.features @ weights - self.reward[:, None] - self.kernel @ (discounted @ weights)
        )
        return weights, np.mean(errors**2)

    def iterate(self, random: np.random.Generator) -> float:
        """The suboptimality of the last policy."""
        weights = np.zeros(self.features.shape[-1], "f")
        for _ in range(ITERATIONS):
            actions = (self.features @ weights).argmax(1)
            system = np.eye(_STATES) - _GAMMA * self.kernel[np.arange(_STATES), actions]
            loss = np.sqrt(np.mean((self.best - np.linalg.solve(system, self.reward)) ** 2))
            fitted, _ = self.fit(random, np.eye(2)[actions])
            weights = fitted if np.isfinite(fitted).all() else weights
        return loss


def numpy_residual(seeds: int, counted: bool) -> np.ndarray:
    """B of each seed's fit on the chain."""
    chain, uniform = Chain(counted), np.full((_STATES, 2), 0.5)
    return np.array([chain.fit(np.random.default_rng(seed), uniform)[1] for seed in range(seeds)])


def numpy_iteration(seeds: int, counted: bool) -> np.ndarray:
    """The suboptimality of each seed's last policy."""
    chain = Chain(counted)
    return np.array([chain.iterate(np.random.default_rng(seed)) for seed in range(seeds)])


def _features(basis: str, wear: np.ndarray) -> np.ndarray:
    """With the samples along the last axis, which suits NumPy."""
    if basis == "Fourier(15)":
        return np.cos(np.arange(16, dtype="f")[:, None] * (np.float32(np.pi / 10) * wear))
    return np.polynomial.legendre.legvander(wear / 5 - 1, 4).T


@functools.cache
def _model(basis: str) -> tuple[np.ndarray, ...]:
    from jaxstab.problems.modeled import known_model  # Not in every revision.

    model = known_model(js.Replacement(features=BASES[basis])).model()
    parts = model.probability, model.features - model.next_features, model.reward
    return tuple(map(np.asarray, parts))


def _one_seed(seed: int, basis: str) -> tuple[float, float]:
    random = np.random.default_rng(seed)
    wear, keeps = 10 * random.random(SAMPLES, "f"), random.random(SAMPLES, "f") < 0.5
    reward, origin = np.where(keeps, -4 * wear, np.float32(-30)), wear * keeps
    phi = np.stack([keeps, ~keeps])[:, None] * _features(basis, wear)
    following = np.minimum(origin + 2 * random.standard_exponential((2, SAMPLES), "f"), 10)
    u, v = ((phi - _WEAR_GAMMA / 2 * _features(basis, x)).reshape(-1, SAMPLES) for x in following)
    cross, vector = u @ v.T / SAMPLES, (u @ reward + v @ reward) / SAMPLES
    values, vectors = np.linalg.eigh(cross + cross.T)
    weights = vectors @ (vector @ vectors / values) if values[0] > 0 else vector * np.nan
    probability, rows, expected = _model(basis)
    empirical = (weights @ u - reward) @ (weights @ v - reward) / SAMPLES
    return probability @ (rows @ weights - expected) ** 2, empirical


def numpy_replacement(seeds: int, basis: str) -> np.ndarray:
    """B of each seed's fit on `Replacement`, where no row repeats."""
    return np.array([_one_seed(seed, basis)[0] for seed in range(seeds)])
