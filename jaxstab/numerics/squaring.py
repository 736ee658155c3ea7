"""The spectral norm from matrix products alone, by repeated squaring.

On a GPU, JAX's SVD and large `eigh` loop over a batch on the host, and products do not.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_SQUARINGS = 20


@jax.jit
def spectral_norm(matrix: Float[Array, "d d"]) -> Float[Array, ""]:
    """The greatest singular value: exact to rounding if well separated, and else to six digits.

    Its square is computed as the mean of the eigenvalues of M^T M, each weighted by its 2^20-th
    power.
    """

    def times(left: Array, right: Array) -> Array:
        return jnp.matmul(left.T, right, precision=jax.lax.Precision.HIGHEST)

    def squared(_: Array, power: Array) -> Array:
        power = times(power, power)
        return power / jnp.trace(power)

    largest = jnp.max(jnp.abs(matrix))
    gram = times(matrix / largest, matrix / largest)
    return largest * jnp.sqrt(jnp.sum(gram * jax.lax.fori_loop(0, _SQUARINGS, squared, gram)))
