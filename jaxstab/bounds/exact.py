"""The constants of a problem whose model is known, by linear algebra in float64."""

import functools
import math
from typing import Any

import numpy as np
import scipy.sparse

from jaxstab.numerics.reachability import reached
from jaxstab.problems.modeled import KnownModel, in_float64

# The series for C_rho_mu stops once a bound on its remainder is this share of the partial sum.
# That bound is added to the sum, so stopping early never makes the constant too small.
_REMAINDER = 1e-10
_MAX_TERMS = 20_000


class Exact:
    """The constants of a known model under one policy, each computed when it is first read.

    `Constants` defines them, and looks them up here by name.
    """

    def __init__(self, known: KnownModel, policy: Any = None) -> None:
        self.known, self.problem = known, known.problem
        self.policy = np.asarray(in_float64(lambda: known.policy(policy)))

    @functools.cached_property
    def dynamics(self) -> Any:
        """The problem's `Dynamics`, holding NumPy arrays."""
        return in_float64(self.known.dynamics)

    @functools.cached_property
    def model(self) -> Any:
        """The problem's `Model` under the policy, holding NumPy arrays."""
        return in_float64(lambda: self.known.model(self.known.policy(self.policy)))

    @functools.cached_property
    def states(self) -> np.ndarray:
        """The data's distribution of states."""
        return np.asarray(in_float64(self.known.data_distribution))

    @functools.cached_property
    def pairs(self) -> np.ndarray:
        """The data's distribution of states and actions."""
        return self.states[:, None] * np.asarray(in_float64(self.known.behavior))

    @functools.cached_property
    def kernel(self) -> np.ndarray:
        """P(s' | s, a), without the outcomes that end the episode."""
        dynamics = self.dynamics
        states, actions, _ = np.indices(dynamics.probability.shape, sparse=True)
        kernel = np.zeros((states.size, actions.size, states.size))
        onward = dynamics.probability * (dynamics.discount > 0)
        np.add.at(kernel, (states, actions, dynamics.next_state), onward)
        return kernel

    @functools.cached_property
    def _extreme_features(self) -> np.ndarray:
        return np.asarray(in_float64(self.known.extreme_features))

    @functools.cached_property
    def _ratios(self) -> np.ndarray:
        return self.known.density_ratios()

    @functools.cached_property
    def discount(self) -> float:
        return float(getattr(self.problem, "discount", self.dynamics.discount.max()))

    @property
    def num_features(self) -> int:
        blocks = self.policy.shape[1] if self.problem.action_values else 1
        return self._extreme_features.shape[1] * blocks

    @property
    def max_feature_norm(self) -> float:
        return float(np.linalg.norm(self._extreme_features, axis=1).max())

    @property
    def max_reward(self) -> float:
        largest = np.abs(self.dynamics.reward)[self.dynamics.probability > 0].max()
        return float(largest + self.known.reward_noise()[0])

    @property
    def rho_max(self) -> float:
        if np.isnan(self._ratios).any() or not self._ratios.any():
            return math.inf
        return max(1.0, float(self._ratios.max()))

    @property
    def rho_min(self) -> float:
        return min(1.0, float(np.nan_to_num(self._ratios).min()))

    @functools.cached_property
    def nu(self) -> float:
        # The features' singular values keep twice the digits of the Gram matrix's eigenvalues.
        rows = self._weighted(self.model.features)
        values = np.linalg.svd(rows, compute_uv=False)
        rank = np.count_nonzero(values > values[0] * max(rows.shape) * np.finfo(float).eps)
        return float(values[-1] ** 2) if rank == rows.shape[1] else 0.0

    @functools.cached_property
    def _chain(self) -> np.ndarray | None:
        """D^(1/2) P D^(-1/2) on the support of mu; None if the chain leaves that support.

        D is diag(mu), so the l2 norm of this matrix is the mu-norm of the transition matrix P.
        """
        if self.problem.action_values:
            chain = (self.kernel[..., None] * self.policy).reshape(self.policy.size, -1)
            weight = self.pairs.ravel()
        else:
            chain, weight = np.einsum("sa,sat->st", self.policy, self.kernel), self.states
        seen = weight > 0
        if chain[np.ix_(seen, ~seen)].any():
            return None
        root = np.sqrt(weight[seen])
        return chain[np.ix_(seen, seen)] * root[:, None] / root

    @functools.cached_property
    def kernel_norm(self) -> float:
        return math.inf if self._chain is None else float(np.linalg.norm(self._chain, 2))

    @functools.cached_property
    def c_pi(self) -> float:
        if self._chain is None or self.discount == 1:
            return math.inf
        operator = np.eye(len(self._chain)) - self.discount * self._chain
        return float((1 - self.discount) / np.linalg.norm(operator, -2))

    @functools.cached_property
    def c_rho_mu(self) -> float:
        """The concentrability (1 - gamma)^2 sum_m m gamma^(m-1) c(m) of docs/proofs.md.

        c(m) is the greatest ratio, over states x and sequences of policies, of the probability of
        being in x after m transitions to mu(x). Dynamic programming finds it for all x at once.
        """
        gamma, (size, count) = self.discount, self.policy.shape
        if gamma == 1:
            return math.inf
        flat, start = scipy.sparse.csr_array(self.kernel.reshape(-1, size)), self.dynamics.start

        def advanced(arrivals: np.ndarray) -> np.ndarray:
            return (flat @ arrivals).reshape(size, count, size).max(1)

        weight = self.pairs.min(1) if self.problem.action_values else self.states
        origin, end = np.nonzero(self.kernel.sum(1))
        visited = reached(origin, end, start > 0)
        # For action values, c(m) is over state-action pairs, after m - 1 transitions.
        first = np.eye(size) if self.problem.action_values else advanced(np.eye(size))
        if first[np.ix_(visited, weight == 0)].any():
            return math.inf
        ratio, total = first / np.where(weight > 0, weight, np.inf), 0.0
        for m in range(1, _MAX_TERMS):
            coefficient, following = (start @ ratio).max(), advanced(ratio)
            total += (1 - gamma) ** 2 * m * gamma ** (m - 1) * coefficient
            # No later c(m) exceeds the greatest ratio from a reachable state. Once the ratios have
            # stopped growing, none exceeds the current c(m).
            settled = np.all(following <= ratio * (1 + 1e-14))
            later = coefficient if settled else ratio[visited].max()
            remainder = gamma**m * (1 + m * (1 - gamma)) * later
            if remainder <= _REMAINDER * total or np.allclose(following, ratio, 1e-14, 0):
                break
            ratio = following
        return float(total + remainder)

    @functools.cached_property
    def min_residual(self) -> float:
        model = self.model
        return self._distance(model.features - model.next_features, model.reward)

    @functools.cached_property
    def min_msve(self) -> float:
        values = self.model.values
        return math.inf if np.isnan(values).any() else self._distance(self.model.features, values)

    def _weighted(self, rows: Any) -> np.ndarray:
        return np.sqrt(self.model.probability)[:, None] * rows

    def _distance(self, rows: Any, goal: Any) -> float:
        """The squared mu-distance from `goal` to the span of the columns of `rows`."""
        rows, goal = self._weighted(rows), self._weighted(goal[:, None])
        return float(np.sum((rows @ np.linalg.lstsq(rows, goal)[0] - goal) ** 2))
