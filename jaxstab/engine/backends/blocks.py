"""Plain SARSA a block of updates at a time, for devices on which sequential steps are slow.

Write phi for a row's features, psi for its next features, g for its discount and e for its TD
error. Update s adds c_s phi_s to the weights, with c_s = -alpha_s e_s. While no projection acts,
e_t is therefore the TD error under the block's initial weights and target, plus

    c_s (phi_t . phi_s - [s precedes t's epoch] g_t psi_t . phi_s)

for each earlier s. So a block's errors solve one unit triangular system.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxstab.data.transitions import Transitions
from jaxstab.engine.backends import sarsa
from jaxstab.engine.backends.job import Backend, Job, Records, take_dense_rows
from jaxstab.engine.edits import apply_replacement
from jaxstab.numerics.branch import cond_if_any
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.loops import scan_chunks
from jaxstab.numerics.projections import Projection

# For `backend="blocks"` without a `block_size`.
_DEFAULT_SIZE = 100


class Block(NamedTuple):
    """Consecutive updates: the row, the step size and the count of each, in JAX or in NumPy."""

    rows: Transitions
    step_sizes: Float[Array, " B"]
    counts: Int[Array, " B"]
    period: Int[Array, ""]

    def epoch_start(self, count: Array) -> Array:
        """The number of updates at the last refresh of the target, once `count` have been made."""
        return count // self.period * self.period

    def coupling(self) -> Float[Array, "B B"]:
        """The strictly lower triangular L in (I + L) e = U (weights, target) - r.

        Here e holds the block's TD errors, r its rewards, and `readers` gives U.
        """
        features, xp = self.rows.features, self.rows.features.__array_namespace__()
        held = self.counts[None, :] < self.epoch_start(self.counts)[:, None]
        products = features @ features.T - xp.where(held, self._discounted() @ features.T, 0)
        return xp.tril(products, k=-1) * self.step_sizes[None, :]

    def readers(self) -> tuple[Float[Array, "B d"], Float[Array, "B d"]]:
        """The two halves of `coupling`'s U, which act on the initial weights and on the target."""
        renewed = (self.epoch_start(self.counts) > self.counts[0])[:, None]
        discounted = self._discounted()
        return self.rows.features - renewed * discounted, ~renewed * -discounted

    def _discounted(self) -> Array:
        return self.rows.discount[:, None] * self.rows.next_features


def _advance(
    block: Block, weights: Array, target: Array, radius: Array, projection: Projection
) -> tuple[Array, Array, Bool[Array, ""]]:
    """The weights and the target after a block, and whether the block must be run again.

    The solve ignores projections, so its result is wrong if an epoch ends outside the ball or box.
    """
    features, counts = block.rows.features, block.counts
    on_weights, on_target = block.readers()
    first = matmul(on_weights, weights) + matmul(on_target, target) - block.rows.reward
    with jax.default_matmul_precision("highest"):
        coupling = block.coupling()
    errors = jax.scipy.linalg.solve_triangular(coupling, first, lower=True, unit_diagonal=True)
    moves, held = -block.step_sizes * errors, block.epoch_start(counts[-1] + 1)
    renewed = weights + matmul(jnp.where(counts < held, moves, 0), features)
    after = weights + matmul(moves, features), jnp.where(held > counts[0], renewed, target)
    if projection == "none":
        return *after, jnp.array(False)
    if projection == "box":
        path = weights[None] + jnp.cumsum(moves[:, None] * features, 0)
        inside = jnp.abs(path).max(1) <= radius
    else:
        gram = matmul(features, features.T)
        overlap = matmul(features, weights) + matmul(jnp.tril(gram, -1), moves)
        growth = moves * (2 * overlap + moves * jnp.diag(gram))
        inside = matmul(weights, weights) + jnp.cumsum(growth) <= radius**2
    ends_epoch = (counts + 1) % block.period == 0
    # A run that has overflowed has nothing to gain from the exact steps.
    return *after, jnp.any(ends_epoch & ~inside) & jnp.isfinite(weights).all()


def _run(job: Job) -> Records:
    """Run the job in blocks. A block in which a projection acts is run again, update by update."""
    rule, state, _, edit = job.create_sarsa_lane()
    period, size = jnp.asarray(rule.target_period, jnp.int32), job.tuning.block_size

    def update(state: Any, order: Array, counts: Array, step_sizes: Array) -> Any:
        rows = take_dense_rows(job.dataset.rows, order)
        rows = apply_replacement(rows, job.dataset.units(order), edit)
        block, radius = Block(rows, step_sizes, counts, period), jnp.asarray(rule.radius)
        weights, target, needs_rerun = _advance(
            block, state.weights, state.target, radius, rule.projection
        )

        def rerun() -> Any:
            return jax.lax.scan(lambda s, x: (rule.step(s, *x), None), state, (rows, counts))[0]

        return cond_if_any(needs_rerun, rerun, state._replace(weights=weights, target=target))

    def run_segment(state: Any, draws: Any) -> tuple[Any, Array]:
        step = lambda state, block: (update(state, *block), None)  # noqa: E731
        state, _ = scan_chunks(step, state, draws, size or _DEFAULT_SIZE)
        return state, job.record(rule, state)

    draws = job.order, jnp.arange(len(job.order), dtype=jnp.int32), rule.sizes
    return job.split(scan_chunks(run_segment, state, draws, job.every)[1])


BACKEND = Backend("blocks", sarsa.get_refusal, lambda job: bool(job.tuning.block_size), _run)
