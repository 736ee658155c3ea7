"""Plain SARSA in its dual form, where an update's cost is independent of the number of features.

Each update adds a multiple of one row's features phi, and the l2 projection only scales. So
w = sum_j a_j phi_j, where j runs over the data, the lanes' replacement rows and the initial
weights. The loop keeps the coefficients a_j in place of w. An update reads its row's precomputed
inner products with every phi_j, and changes one coefficient.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxstab.engine.backends.batching import MAX_LANES
from jaxstab.numerics.barrier import prevent_fusion
from jaxstab.numerics.one_kernel import as_one_kernel
from jaxstab.numerics.reductions import every as all_true
from jaxstab.numerics.rows import take
from jaxstab.numerics.sums import REGISTER

# The most updates per row. If no weights make every TD error 0, the coefficients grow with each
# visit to a row, and so does their rounding error.
_MAX_VISITS = 1000
_MAX_ROWS = 512
# Norms are measured in units of `_UNIT * radius`, so that their squares overflow no sooner than the
# weights. The boundary of the ball is then at a squared norm of `_UNIT**-2`.
_UNIT = 2.0**50


class Rows(NamedTuple):
    """Transitions, in which `discounted` is the discount times the next features."""

    features: Float[Array, "n d"]
    discounted: Float[Array, "n d"]
    reward: Float[Array, " n"]


class Settings(NamedTuple):
    """Runs on one dataset and order. Each reads its `replacement` in place of row `swapped`."""

    step_sizes: Float[Array, "lanes updates"]
    period: Int[Array, " lanes"]
    radius: Float[Array, " lanes"]
    swapped: Int[Array, " lanes"]
    replacement: Rows


class _Table(NamedTuple):
    """What an update needs to know of each row.

    Attributes:
        products: The inner products of its features, and of its discounted next features, with
            every phi_j.
        reward: Its reward.
        square: The squared norm of its features.
    """

    products: Float[Array, "2 n m"]
    reward: Float[Array, " n"]
    square: Float[Array, " n"]


class _Draws(NamedTuple):
    """The row and the step sizes of each update.

    Attributes:
        row: The index of the row that is drawn.
        shared_step: Each lane's step size on that row; 0 in a lane that replaces it.
        replacement_step: Each lane's step size on its replacement row; 0 in a lane that reads the
            shared row.
        all_share: Whether no lane replaces the row.
    """

    row: Int[Array, " updates"]
    shared_step: Float[Array, "updates lanes"]
    replacement_step: Float[Array, "updates lanes"]
    all_share: Bool[Array, " updates"]


class _State(NamedTuple):
    """The state of all lanes.

    Attributes:
        coefficients: The a_j of the weights, and then those of the target.
        square: The squared norm of the weights, with norms in units of `_UNIT * radius`.
        projections: How many projections have moved the weights.
        epoch_end: The value of `time` at which the epoch ends. A lane of period 1 has the run's
            last update here, since its target needs no separate refresh.
        time: The number of updates so far.
    """

    coefficients: Float[Array, "2 lanes m"]
    square: Float[Array, " lanes"]
    projections: Float[Array, " lanes"]
    epoch_end: Int[Array, " lanes"]
    time: Int[Array, ""]


def is_cost_effective(rows: int, width: int, updates: int, every: int) -> bool:
    """Whether the dual form is faster than a loop on the weights, and keeps its accuracy.

    It must save more than it spends on the inner products, and on the weights of each record.
    """
    few = rows < width and rows <= min(_MAX_ROWS, 2 * every)
    return few and rows**2 <= 8 * updates and updates <= _MAX_VISITS * rows


def get_lane_width(rows: int) -> int:
    """The size of a lane's largest array, for `batch_in_lanes`."""
    return 2 * (rows + 1 + MAX_LANES + -(rows + 1 + MAX_LANES) % REGISTER)


def run(
    data: Rows,
    order: Int[Array, " updates"],
    start: Float[Array, " d"],
    lanes: Settings,
    every: int,
) -> tuple[Float[Array, "lanes records d"], Float[Array, " lanes"]]:
    """Each lane's projected weights at each record, and how many projections have moved them."""
    # Rows of zeros pad the phi_j to whole SIMD registers, and the initial weights come last.
    used = len(data.reward) + len(lanes.period) + 1
    size = used + -used % REGISTER
    blank = jnp.zeros((size - used + 1, len(start)), start.dtype)
    features = _concatenate(data.features, lanes.replacement.features, blank[1:], start[None])
    sides = _concatenate(features, data.discounted, lanes.replacement.discounted, blank)
    product = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
    products = product(sides, features.T).reshape(2, size, size)
    reward = _concatenate(data.reward, lanes.replacement.reward, blank[:, 0])
    table = _Table(products, reward, jnp.sum(features**2, 1))
    per_unit = 1 / lanes.radius / _UNIT
    square = jnp.sum((per_unit[:, None] * start[None]) ** 2, 1)
    loop = as_one_kernel(functools.partial(_loop, every=every))
    is_swapped, steps = order[:, None] == lanes.swapped[None], lanes.step_sizes.T
    parts = jnp.where(is_swapped, 0, steps), jnp.where(is_swapped, steps, 0)
    draws = _Draws(order, *parts, ~is_swapped.any(1))
    # Equal rows share a coefficient, so that equal twins round alike and have a gap of exactly 0.
    slot = len(data.reward) + _find_first_equal(lanes.replacement)
    replacement = _Table(table.products[:, slot], table.reward[slot], table.square[slot])
    recorded = loop(table, replacement, slot, draws, square, lanes.period, per_unit)
    return product(recorded[..., :size].swapaxes(0, 1), features), recorded[-1, :, -1]


@prevent_fusion
def _concatenate(*parts: Array) -> Array:
    """`jnp.concatenate`, which XLA would fuse with its neighbors and run without SIMD."""
    return jnp.concatenate(parts)


def _find_first_equal(rows: Rows) -> Int[Array, " n"]:
    """For each row, the index of the first that equals it."""
    features, discounted, reward = (x[:, None] == x[None] for x in rows)
    equal = jax.vmap(jax.vmap(all_true))(features & discounted) & reward
    return jnp.argmax(equal, 1).astype(jnp.int32)


def _loop(
    table: _Table,
    replacement: _Table,
    slot: Int[Array, " lanes"],
    draws: _Draws,
    square: Array,
    period: Array,
    per_unit: Array,
    every: int,
) -> Float[Array, "records lanes m+1"]:
    """At each record, each lane's projected coefficients, followed by its projection count.

    A fast inner loop makes the updates on shared rows. It exits at a record, at the end of an
    epoch, and when some lane draws a replaced row or needs a projection. `run_segment` runs it once
    and handles what stopped it. `slot` is the index j of each lane's replacement row, `square` is
    the initial squared norm, and `per_unit` is `1 / (_UNIT * radius)`.
    """
    (_, size, width), (updates, lanes) = table.products.shape, draws.replacement_step.shape
    limit, period_is_one = _UNIT**-2, period == 1
    column = jnp.arange(width, dtype=jnp.int32)[None]
    is_target = jnp.array([False, True])[:, None]
    # With period 1 the target always equals the weights, so it gets each change directly. The end
    # of such an epoch then stops the inner loop only if the weights have left the ball.
    gets_change = (~is_target | period_is_one[None]).astype(square.dtype)
    exit_limit = jnp.where(period_is_one, limit, jnp.inf)

    def move(state: _State, rows: _Table, step_size: Array) -> tuple[Array, Array]:
        """The change in the row's coefficient, and the squared norm of the weights after it."""
        slices = jnp.split(state.coefficients * rows.products, width // REGISTER, -1)
        now, following = functools.reduce(jnp.add, slices).sum(-1)
        change = step_size * (rows.reward + following - now)
        scaled = change * per_unit
        return change, state.square + scaled * (2 * per_unit * now + scaled * rows.square)

    def on_shared_row(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        state, stop, _ = carry
        index, step_size, _, all_share_row = take(draws, state.time)
        at: Any = {"start_index": index, "allow_negative_indices": False}
        products = jax.lax.dynamic_slice_in_dim(table.products, slice_size=1, axis=1, **at)
        change, square = move(state, _Table(products, *take(table[1:], index)), step_size)
        old = jax.lax.dynamic_slice_in_dim(state.coefficients, slice_size=1, axis=2, **at)
        new = old + (gets_change * change[None])[..., None]
        after = jax.lax.dynamic_update_slice_in_dim(state.coefficients, new, axis=2, **at)
        state = state._replace(coefficients=after, square=square, time=state.time + 1)
        return state, stop, (state.time < stop) & all_share_row & ~jnp.any(square > exit_limit)

    def run_segment(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state, end = carry
        first = state, jnp.minimum(end, state.epoch_end.min()), jnp.array(True)
        state = jax.lax.while_loop(lambda x: x[2], on_shared_row, first)[0]
        due = state.epoch_end == state.time
        ends, all_share_row = period_is_one | due, take(draws.all_share, state.time - 1)
        state = jax.lax.cond(
            all_share_row & ~jnp.any(ends & (state.square > limit)),
            lambda: state,
            functools.partial(replace_and_project, state, ends),
        )
        weights = state.coefficients[:1]
        renewed = jnp.where(ends[None, :, None], weights, state.coefficients)
        epoch_end = jnp.where(due, state.time + period, state.epoch_end)
        return state._replace(coefficients=renewed, epoch_end=epoch_end), end

    def replace_and_project(state: _State, ends: Array) -> _State:
        """Finish the last update: step on replacement rows, then project where an epoch `ends`."""
        change, square = move(state, replacement, take(draws.replacement_step, state.time - 1))
        acts = ends & (square > limit)
        weights = state.coefficients[0] + jnp.where(column == slot[:, None], change[:, None], 0)
        scale = jnp.where(acts, shrinkage(square), 1)
        weights = weights * scale[:, None]
        return state._replace(
            coefficients=jnp.where(is_target[..., None], state.coefficients, weights[None]),
            square=square * scale * scale,
            projections=state.projections + acts.astype(square.dtype),
        )

    def shrinkage(square: Array) -> Array:
        scale = jnp.where(square > limit, jax.lax.rsqrt(square) / _UNIT, 1)
        return jnp.where(jnp.isfinite(square), scale, jnp.nan)

    def record(state: _State, end: Array) -> tuple[_State, Array]:
        state, _ = jax.lax.while_loop(lambda x: x[0].time < x[1], run_segment, (state, end))
        weights = state.coefficients[0] * shrinkage(state.square)[:, None]
        return state, jnp.column_stack([weights, state.projections])

    start = jnp.broadcast_to(column == size - 1, (2, lanes, width)).astype(square.dtype)
    period = jnp.where(period_is_one, updates, period.clip(1, updates + 1))
    first = _State(start, square, jnp.zeros_like(square), period, jnp.int32(0))
    ends = jnp.arange(every, updates + every, every, jnp.int32).clip(max=updates)
    return jax.lax.scan(record, first, ends)[1]
