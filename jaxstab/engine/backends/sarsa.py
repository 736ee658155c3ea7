"""Tuned CPU loops for plain SARSA, which run in lanes and skip most of an update's work.

They restate the stability paper's Algorithm 1, which `algorithms/sarsa.py` defines.
tests/engine/test_backends.py checks them against the scan over that definition.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxstab.data.transitions import Transitions, importance, td_error
from jaxstab.engine.backends import coefficients, scan
from jaxstab.engine.backends.batching import batch_in_lanes, vectorize_lanes
from jaxstab.engine.backends.job import Backend, Job, Lane, Records
from jaxstab.engine.sarsa import NOT_PLAIN
from jaxstab.numerics.branch import in_any_run
from jaxstab.numerics.loops import scan_recording
from jaxstab.numerics.projections import Projection, project, size
from jaxstab.numerics.rows import padded, take
from jaxstab.numerics.sums import with_sliced_sums


class _Settings(NamedTuple):
    """A lane as plain arrays. `swap` is a row's index, and the row that is read in its place."""

    start: Float[Array, " d"]
    step_sizes: Float[Array, " updates"]
    period: Int[Array, ""]
    radius: Float[Array, ""]
    swap: tuple[Int[Array, ""], Transitions] | None


def get_refusal(job: Job) -> str | None:
    """Why a job is not plain SARSA on dense features without ratios; None if it is."""
    if job.sarsa is None:
        return NOT_PLAIN
    if importance(job.dataset.rows) is not None:
        return "its rows have ratios"
    return "its features are factored" if job.factored else None


def _run(job: Job) -> Records:
    lane = job.create_sarsa_lane()
    (rows, width), projection = job.dataset.rows.features.shape, lane.rule.projection
    use_dual_form = coefficients.is_cost_effective(rows, width, len(job.order), job.every)
    if use_dual_form and projection != "box":
        loop, width = _run_on_coefficients, coefficients.get_lane_width(rows)
    else:
        loop, width = _run_on_weights, jax.eval_shape(padded, job.start).size

    def fast(shared: Any, lanes: Lane) -> Any:
        (dataset, order, start), (rule, state, _, edit) = shared, lanes
        period, swap = rule.target_period.astype(jnp.int32), edit and (edit.unit, edit.row)
        settings = _Settings(state.weights, rule.sizes, period, rule.radius, swap)
        return loop(job, projection, (dataset.rows, order, start), settings)

    def plain(shared: Any, lane: Lane) -> Records:
        return job.split(scan.loop(job, shared[:2], lane))

    return batch_in_lanes(fast, plain, width)((*job.shared, job.start), lane)


def _run_on_coefficients(job: Job, projection: Projection, shared: Any, lanes: _Settings) -> Any:
    def rows(some: Any) -> coefficients.Rows:
        discounted = some.discount[:, None] * some.next_features
        return coefficients.Rows(some.features, discounted, some.reward)

    (data, order, start), no_row = shared, jnp.full_like(lanes.period, -1)
    swapped, replacement = lanes.swap or (no_row, jax.tree.map(lambda x: x[no_row], data))
    # A lane with invalid settings starts from NaN. Here all lanes share one start, so the step
    # sizes carry that NaN.
    step_sizes = jnp.where(jnp.isnan(lanes.start[:, :1]), jnp.nan, lanes.step_sizes)
    radius = jnp.full_like(lanes.radius, jnp.inf) if projection == "none" else lanes.radius
    return coefficients.run(
        rows(data),
        order,
        start,
        coefficients.Settings(step_sizes, lanes.period, radius, swapped, rows(replacement)),
        job.every,
    )


def _run_on_weights(job: Job, projection: Projection, shared: Any, lanes: _Settings) -> Any:
    def pad_rows(rows: Any) -> Transitions:
        features, following = padded(rows.features), padded(rows.next_features)
        return Transitions(features, rows.reward, rows.discount, following)

    data, order, start = shared
    swap = lanes.swap and (lanes.swap[0], pad_rows(lanes.swap[1]))
    lanes = lanes._replace(start=padded(lanes.start), swap=swap)
    loop = vectorize_lanes(functools.partial(_lazy_loop, job, projection), lanes.start.shape[1])
    recorded = loop((pad_rows(data), order, jnp.linalg.norm(data.features, axis=1)), lanes)
    return recorded[..., : len(start)], recorded[:, -1, -1]


def _lazy_loop(
    job: Job,
    projection: Projection,
    shared: tuple[Transitions, Int[Array, " updates"], Float[Array, " n"]],
    lane: _Settings,
) -> Float[Array, "records d+1"]:
    """The projected weights at each record, followed by how many projections have moved them.

    Two rare events share one branch that is seldom taken. One is to draw a swapped row, which lanes
    do not share. The other is that the weights may have left the ball. A projection costs as much
    as an update, so it is skipped while a cheap bound on the norm is within the radius: the last
    computed norm plus the lengths of the steps since.
    """
    data, order, lengths = shared

    def update(carry: Any, index: Array, step_size: Array) -> Any:
        weights, target, size_bound, projections, position = carry
        ends_epoch = position == lane.period
        row, length = take((data, lengths), index)
        swapped = lane.swap is not None and index == lane.swap[0]
        shared_step = jnp.where(swapped, 0, step_size)
        scale = shared_step * with_sliced_sums(td_error)(weights, target, row)
        size_bound = size_bound + jnp.abs(scale) * length
        weights = weights - scale * row.features

        def replace_and_project() -> tuple[Array, Array, Array]:
            moved = weights
            if lane.swap is not None:
                error = td_error(weights, target, lane.swap[1])
                moved = weights - (step_size - shared_step) * error * lane.swap[1].features
            before = size(moved, projection)
            acts = ends_epoch & (before > lane.radius)
            moved = jnp.where(ends_epoch, project(moved, lane.radius, projection), moved)
            return (
                moved,
                jnp.where(acts, lane.radius, before),
                jnp.where(acts, projections + 1, projections),
            )

        outside = ends_epoch & (size_bound > lane.radius) & (projection != "none")
        weights, size_bound, projections = jax.lax.cond(
            in_any_run(swapped | outside),
            replace_and_project,
            lambda: (weights, size_bound, projections),
        )
        target = jnp.where(ends_epoch, weights, target)
        return weights, target, size_bound, projections, jnp.where(ends_epoch, 1, position + 1)

    def record(carry: Any) -> Array:
        weights, _, size_bound, projections, _ = carry
        outside = in_any_run(size_bound > lane.radius)
        weights = jax.lax.cond(
            outside, lambda w: project(w, lane.radius, projection), lambda w: w, weights
        )
        return jnp.append(weights, projections)

    start, projections = lane.start, jnp.zeros_like(lane.radius)
    carry = start, start, size(start, projection), projections, jnp.ones_like(lane.period)
    draws = order, lane.step_sizes
    return scan_recording(update, record, carry, draws, job.every, job.tuning.unroll)


BACKEND = Backend("sarsa", get_refusal, lambda job: job.tuning.sequential, _run)
