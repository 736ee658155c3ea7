"""Solves with I - P, and the entries of its inverse that leave-one-out needs.

P is sparse and substochastic. A sparse LU factorization of a well-connected P is nearly dense,
while Krylov methods converge on it in a few steps; on chains and grids it is the other way round.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dgetrf, dgetri, sgetrf, sgetri
from scipy.sparse.linalg import splu

_DENSE_STATES = 200
MAX_CORE = 10_000
_MAX_FILL = 3_000_000
_FLOAT64_CORE = 6000


class Solver:
    """Solves (I - P) x = b. A large P gets BiCGSTAB, and sparse LU once that has failed."""

    direct = False

    def __call__(self, chain: Any, vector: np.ndarray) -> np.ndarray:
        size, scale = len(vector), np.abs(vector).max()
        if scale == 0:
            return np.zeros(size)
        if size <= _DENSE_STATES:
            return np.linalg.solve(np.eye(size) - chain.toarray(), vector)
        goal = vector / scale
        if not self.direct:
            # A start with no zeros keeps the method from breaking down on a sparse right side.
            x = np.cos(np.arange(size))
            for _ in range(3):
                with np.errstate(all="ignore"):
                    x = _bicgstab(chain, goal, x)
                if np.abs(x - chain @ x - goal).max() <= 1e-11 * max(1, np.abs(x).max() / 1e3):
                    return x * scale
            self.direct = True
        return splu((sparse.eye_array(size) - chain).tocsc()).solve(vector)


def _bicgstab(chain: Any, goal: np.ndarray, x: np.ndarray) -> np.ndarray:
    """BiCGSTAB for (I - P) x = `goal`, from `x`. SciPy's spends half its time wrapping P."""
    shadow = direction = residual = goal - x + chain @ x
    overlap, enough = residual @ residual, 1e-26 * (goal @ goal)
    for _ in range(150):
        pushed = direction - chain @ direction
        step = overlap / (shadow @ pushed)
        x, half = x + step * direction, residual - step * pushed
        if not half @ half > enough:
            break
        turned = half - chain @ half
        second = (turned @ half) / (turned @ turned)
        x, residual, before = x + second * half, half - second * turned, overlap
        overlap = shadow @ residual
        direction = residual + overlap / before * step / second * (direction - second * pushed)
    return x


def inverse_on_edges(
    chain: sparse.csr_array, origin: np.ndarray, end: np.ndarray
) -> np.ndarray | None:
    """G[end, origin] for edges origin -> end of P, where G = (I - P)^-1. Non-edges may get 0.

    States with few neighbors are eliminated, an independent set at a time, and the core that is
    left is inverted densely. Takahashi's recurrence then gives G on the eliminated edges from G on
    the remaining ones. The result is None if the core has more than MAX_CORE states.
    """
    total = chain.shape[0]
    chain, ids = chain.copy(), np.arange(total)
    levels: list[Any] = []
    chain.eliminate_zeros()
    while len(ids) > _DENSE_STATES and chain.nnz < min(_MAX_FILL, 0.05 * len(ids) ** 2):
        gone = _independent(chain)
        leaving, staying = chain[gone], chain[~gone]
        out: Any = leaving[:, ~gone]
        into, pivot = staying[:, gone], 1 - chain.diagonal()[gone]
        levels.append((ids[gone], ids[~gone], pivot, out.tocoo(), into.T.tocsr()))
        chain = (staying[:, ~gone] + into @ sparse.diags_array(1 / pivot) @ out).tocsr()
        ids = ids[~gone]
    if len(ids) > MAX_CORE:
        return None

    # An edge a -> b has the key a * total + b, and stores G[b, a].
    core = chain.tocoo()
    edges = [ids[core.row] * total + ids[core.col], np.arange(total) * (total + 1)]
    for gone_ids, rest, _, out, into in levels:
        edges.append(gone_ids[out.row] * total + rest[out.col])
        edges.append(rest[into.indices] * total + np.repeat(gone_ids, np.diff(into.indptr)))
    keys = np.sort(np.concatenate(edges))
    stored = np.zeros(len(keys) + 1)

    def slot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        at = np.searchsorted(keys, a * total + b)
        return np.where(keys[at] == a * total + b, at, len(keys))

    if len(ids):
        dense = _dense_inverse(chain)
        stored[slot(ids[core.row], ids[core.col])] = dense[core.col, core.row]
        stored[slot(ids, ids)] = dense.diagonal()
        del dense
    for gone_ids, rest, pivot, out, into in reversed(levels):
        # Every path k -> i -> j through an eliminated i, as a pair of an edge in and an edge out.
        owner = np.repeat(np.arange(len(gone_ids)), np.diff(into.indptr))
        fan = np.diff(into.indptr)[out.row]
        second = np.repeat(np.arange(out.nnz), fan)
        first = np.arange(fan.sum()) - np.repeat(np.cumsum(fan) - fan - into.indptr[out.row], fan)
        known = stored[slot(rest[into.indices[first]], rest[out.col[second]])]
        back = np.bincount(second, known * into.data[first], out.nnz) / pivot[out.row]
        forth = np.bincount(first, known * out.data[second], into.nnz) / pivot[owner]
        loops = np.bincount(out.row, out.data * back, len(gone_ids))
        stored[slot(gone_ids[out.row], rest[out.col])] = back
        stored[slot(rest[into.indices], gone_ids[owner])] = forth
        stored[slot(gone_ids, gone_ids)] = (1 + loops) / pivot
    return stored[slot(origin, end)]


def _dense_inverse(chain: sparse.csr_array) -> np.ndarray:
    """(I - P)^-1, with no second copy.

    A large core is inverted in float32, in half the time, if P's row sums bound the condition
    number. The entries only correct each influence by a factor, which then has about five digits.
    """
    size = chain.shape[0]
    matrix = sparse.eye_array(size, format="csr") - chain
    if size > _FLOAT64_CORE and chain.sum(1).max() < 0.9991:
        matrix.data[np.abs(matrix.data) < 1e-12] = 0  # Their products would be slow subnormals.
        matrix = matrix.astype(np.float32)
    dense: Any = matrix.toarray(order="F")
    factor, invert = (sgetrf, sgetri) if dense.dtype == np.float32 else (dgetrf, dgetri)
    dense, pivots, _ = factor(dense, overwrite_a=True)
    return invert(dense, pivots, lwork=256 * size, overwrite_lu=True)[0]


def _independent(chain: sparse.csr_array) -> np.ndarray:
    """A mask of states whose elimination adds little fill-in, no two of them neighbors."""
    size, edges = chain.shape[0], chain.tocoo()
    a, b = edges.row[edges.row != edges.col], edges.col[edges.row != edges.col]
    fill = np.bincount(a, minlength=size) * np.bincount(b, minlength=size)
    cost = fill + np.random.default_rng(size).random(size)
    chosen = fill <= np.quantile(fill, 0.3)
    chosen[np.where(cost[a] > cost[b], a, b)] = False
    return chosen
