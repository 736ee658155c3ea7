"""Bellman residual minimization on a log, with exact leave-one-out.

A transition's second sample is the next transition with the same state and action, and the last
one's is the first. A pair that is logged once is its own second sample. With U = Phi - g Psi and
C the symmetric matrix of these links, A = U^T C U and b = U^T C r.

Removing a transition j between i and k drops the links (i, j) and (j, k) and adds (i, k). That is
a change of low rank, so Woodbury's identity gives the fit without it. See docs/proofs.md.
"""

import abc

import numpy as np
from scipy import sparse

from jaxstab.certificates.dense import invert_scaled, solve_capacitance
from jaxstab.numerics.solution import Status
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.estimator import VANISHED, Design, Estimator, Fit, Influence
from jaxstab.ope.estimators.tabular import TabularDesign, ratio

# The dense matrices of tabular BRM have a row for each pair and two for each state.
MAX_ORDER = 8000
_CHUNK_ROWS = 50_000
# What removing j does to C, in the rows and columns of (i, j, k).
_RELINK = np.array([[0.0, -1, 1], [-1, 0, -1], [1, -1, 0]])


def links(pair: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each transition's second sample among `rows`. Those not in `rows` link to themselves."""
    order = rows[np.argsort(pair[rows], kind="stable")]
    first = np.r_[True, np.diff(pair[order]) != 0]
    second = np.arange(len(pair))
    second[order] = np.roll(order, -1)
    second[order[np.roll(first, -1)]] = order[first]
    return second


class _BRM(Estimator):
    """The part of BRM that is common to tabular and linear features.

    Attributes:
        second: Each transition's second sample.
        trios: For each transition j, the indices (i, j, k) of its links.
        alone: The share of transitions that are their own second sample.
    """

    # A resample repeats transitions, which would then be their own second samples.
    refits = False

    def __init__(self, design: Design, pair: np.ndarray, ridge: float) -> None:
        self.design, self.pair, self.ridge = design, pair, ridge
        rows = np.arange(len(pair))
        self.second = links(pair, rows)
        self.trios = np.stack([np.argsort(self.second), rows, self.second], 1)
        self.alone = float(np.mean(self.second == rows))
        if self.alone > 0.5:
            raise ValueError(
                f"BRM needs a second outcome of each state and action, but {self.alone:.0%} of "
                "the transitions have a pair that is logged only once: use LSTD."
            )
        self.system = self._system(self.ones)
        inverse, status, self.condition_number = self._invert(self.system, len(pair))
        self.whole = Fit(inverse @ self.system[1], status)

    def fit(self, weight: np.ndarray) -> Fit:
        """Fit the transitions whose weight is not 0."""
        system = self._system(weight)
        inverse, status, _ = self._invert(system, weight.sum())
        return Fit(inverse @ system[1], status)

    def influence(self) -> Influence:
        """The exact change without each transition."""
        inverse, status, _ = self._invert(self.system, len(self.pair) - 1)
        if status is not Status.OK:
            return Influence(self.ones * np.nan, self.ones > 0)
        theta = inverse @ self.system[1]
        shift = self.compute_value(Fit(theta), self.ones) - self.value
        change = self._changes(inverse, theta) + shift
        return Influence(change, self.ones > 0, self._excess(inverse, theta))

    def _excess(self, inverse: np.ndarray, theta: np.ndarray) -> float:
        """By how much the sum of the squared influences overstates the value's variance.

        The value's error is a sum over links of uncorrelated terms h_i + h_k + d_ik. A removal
        touches three links, so the influences count each h once but the variance of d three times.
        Neighboring links share only an h, which tells the two variances apart.
        """
        design, second = self.design, self.second

        def differences(weights: np.ndarray) -> np.ndarray:
            q, following = design.predictions(weights, self.ones)
            return q - design.discount * following

        value_slope = differences(inverse @ design.start_features())
        error = differences(theta) - design.reward
        terms = value_slope * error[second] + value_slope[second] * error
        # Telling the variances apart takes a pair with at least three rows.
        terms[second[second] == np.arange(len(second))] = 0
        return 2 * max(0.0, float(terms @ terms - 2 * terms @ terms[second]))

    def _invert(
        self, system: tuple[np.ndarray, ...], count: float
    ) -> tuple[np.ndarray, Status, float]:
        matrix, _, scale = system
        shrink = self.ridge * count
        return invert_scaled(matrix + shrink * np.eye(len(matrix)), scale + shrink, minimize=True)

    @abc.abstractmethod
    def _system(self, weight: np.ndarray) -> tuple[np.ndarray, ...]:
        """A, b and the scale of each feature."""

    @abc.abstractmethod
    def _changes(self, inverse: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """The change in the value of `theta` without each transition."""


def _solve_update(
    gram: np.ndarray, update: np.ndarray, push: np.ndarray, fitted: np.ndarray
) -> np.ndarray:
    """y such that w + A^-1 B y solves (A + B M B^T) w' = b + B m; NaN if that has no minimum.

    The arguments are batches of B^T A^-1 B, M, m and B^T w.
    """
    residual = push - (update @ fitted[..., None])[..., 0]
    return solve_capacitance(-update @ gram, residual, VANISHED, minimize=True)


class LinearBRM(_BRM):
    """BRM with a block of features for each action."""

    def __init__(self, blocks: BlockDesign, ridge: float) -> None:
        self.blocks = blocks
        keys = np.column_stack([blocks.states[blocks.state], blocks.action])
        super().__init__(blocks, np.unique(keys, axis=0, return_inverse=True)[1].ravel(), ridge)

    def _system(self, weight: np.ndarray) -> tuple[np.ndarray, ...]:
        blocks, kept = self.blocks, np.flatnonzero(weight)
        second = links(self.pair, kept)
        cross, (vector, scale) = np.zeros((blocks.size,) * 2), np.zeros((2, blocks.size))
        for rows, block in blocks.chunks(kept):
            u, v = blocks.differences(rows, block), blocks.differences(second[rows], block)
            cross += u.T @ v
            vector += blocks.reward[second[rows]] @ u + blocks.reward[rows] @ v
            scale += 2 * np.sum(u**2, 0)
        return cross + cross.T, vector, scale

    def _changes(self, inverse: np.ndarray, theta: np.ndarray) -> np.ndarray:
        blocks, change = self.blocks, np.empty(len(self.pair))
        value_slope = inverse @ blocks.start_features()
        for rows, block in blocks.chunks(np.arange(len(change))):
            trios = self.trios[rows]
            basis = blocks.differences(trios.ravel(), block)
            solved = (basis @ inverse).reshape(len(rows), 3, -1)
            basis = basis.reshape(solved.shape)
            push = blocks.reward[trios] @ _RELINK
            steps = _solve_update(solved @ basis.mT, _RELINK, push, basis @ theta)
            change[rows] = np.sum(steps * (basis @ value_slope), 1)
        return change


class TabularBRM(_BRM):
    """BRM with one-hot features."""

    def __init__(self, table: TabularDesign, ridge: float) -> None:
        self.table = table
        if table.size + 2 * table.num_states > MAX_ORDER:
            raise ValueError(
                f"Tabular BRM needs pairs + 2 * states to be at most {MAX_ORDER:,}, but the log "
                f"has {table.size:,} pairs and {table.num_states:,} states: use LSTD."
            )
        super().__init__(table, table.pair, ridge)

    def _factors(self, weight: np.ndarray) -> tuple[sparse.csr_array, ...]:
        """Return C, Phi, the discounted arrivals G and the policy Pi, where U = Phi - G Pi."""
        table, size, kept = self.table, len(weight), np.flatnonzero(weight)
        entries = weight[kept], (kept, links(self.pair, kept)[kept])
        linked = sparse.csr_array(entries, shape=(size, size))
        phi = sparse.csr_array((self.ones, (np.arange(size), self.pair)), shape=(size, table.size))
        return linked + linked.T, phi, table.arrivals(), table.policy_matrix(table.counts(weight))

    def _system(self, weight: np.ndarray) -> tuple[np.ndarray, ...]:
        linked, phi, arrivals, policy = self._factors(weight)
        # U = left @ right is never formed, since it has many more entries than either.
        left = sparse.hstack([phi, -arrivals], format="csr")
        right = sparse.vstack([sparse.eye_array(self.table.size), policy], format="csr")
        matrix = right.T @ ((left.T @ linked @ left).toarray() @ right)
        counts = self.table.counts(weight)
        vector = right.T @ (left.T @ (linked @ self.table.reward))
        return matrix + np.diag(counts == 0), vector, 2 * counts

    def _changes(self, inverse: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """The change in the value of `theta` without each transition.

        The policy at the row's state s moves too, by some D, which moves U by -h D^T. Here h holds
        the discounts of the transitions into s. Everything that changes lies in the span of six
        vectors: the pair's unit vector, the policy at s, the policies at the next states of i, j
        and k, and U^T C h.
        """
        table, size = self.table, self.table.size
        linked, phi, arrivals, policy = self._factors(self.ones)
        inflow = arrivals.T @ linked
        pull = inflow @ phi - (inflow @ arrivals) @ policy
        vectors = sparse.vstack([sparse.eye_array(size), policy, pull], format="csr")
        gram = vectors @ (vectors @ inverse).T
        start = table.start_distribution()
        fitted, value_slope = vectors @ theta, vectors @ (inverse @ table.start_features())
        curvature, earned = (inflow @ arrivals).diagonal(), inflow @ table.reward

        counts = table.counts(self.ones)
        mass, remaining = table.mass(counts), table.mass(counts - 1)
        total = table.over_other_actions(mass, np.ones(size)) + remaining
        moved = ratio(mass - remaining, total)
        change = np.empty(len(self.pair))
        for begin in range(0, len(change), _CHUNK_ROWS):
            trios = self.trios[begin : begin + _CHUNK_ROWS]
            rows = trios[:, 1]
            pair, state = self.pair[rows], table.state[rows]
            following, discount = table.next_state[trios], table.discount[trios]
            index = np.column_stack(
                [pair, size + state, size + following, size + table.num_states + state]
            )
            unit = np.eye(6)
            move = np.where(
                total[pair, None] > 0, moved[pair, None] * (unit[1] - unit[0]), -unit[1]
            )
            trio = unit[0] - discount[..., None] * unit[2:5]
            trio -= (discount * (following == state[:, None]))[..., None] * move[:, None]
            half = move[:, :, None] * (curvature[state, None] * move / 2 - unit[5])[:, None]
            update = half + half.mT + trio.mT @ _RELINK @ trio
            # Removing a pair's only row frees its weight, so a 1 keeps the system nonsingular.
            update[:, 0, 0] += counts[pair] == 1
            push = np.einsum("nt,ntb->nb", table.reward[trios] @ _RELINK, trio)
            push -= earned[state, None] * move
            small = gram[index[:, :, None], index[:, None]]
            steps = _solve_update(small, update, push, fitted[index])
            after = fitted[index] + (small @ steps[..., None])[..., 0]
            change[rows] = np.sum(steps * value_slope[index] + start[state, None] * move * after, 1)
        return change
