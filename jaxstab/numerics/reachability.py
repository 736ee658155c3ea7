"""Which states can be reached from which."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxstab.numerics.linear import matmul


def reached(origin: np.ndarray, end: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """A mask of the states reachable from the mask `sources`, by breadth-first search.

    Edge i leads from state `origin[i]` to state `end[i]`.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import breadth_first_order

    size, roots = len(sources), np.flatnonzero(sources)
    edges = np.r_[origin, np.full(len(roots), size)], np.r_[end, roots]
    graph = sparse.csr_matrix((np.ones(len(edges[0])), edges), shape=(size + 1, size + 1))
    return np.isin(np.arange(size), breadth_first_order(graph, size, return_predecessors=False))


@jax.jit
def reaches(chain: Float[Array, "S S"], goal: Bool[Array, " S"]) -> Bool[Array, " S"]:
    """A mask of the states from which the chain can reach `goal`. It works under `jit`."""
    edges = (chain > 0).astype(chain.dtype)

    def grow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        wider = state[0] | (matmul(edges, state[0].astype(edges.dtype)) > 0)
        return wider, jnp.any(wider != state[0])

    return jax.lax.while_loop(lambda state: state[1], grow, (goal, goal.any() & ~goal.all()))[0]
