"""The plain `lax.scan` over a rule's steps. It defines what every other back end must compute.

Two modes of it have names of their own in `backend=` and in results:

- "serial" executes the runs of a `vmap` one after another. That suits a network on a CPU, where
  batched matrix products are no faster, and XLA's memory for them keeps growing.
- "factored" runs plain SARSA on factored features, such as a table's, without expanding them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxstab.data.experience import Experience
from jaxstab.engine.backends.batching import CLOSURE, batch_in_lanes
from jaxstab.engine.backends.job import (
    Backend,
    Job,
    Lane,
    Records,
    take_dense_rows,
    take_stored_rows,
)
from jaxstab.engine.edits import Dataset, apply_replacement, may_remove, replace_masked_indices
from jaxstab.engine.sarsa import NOT_PLAIN
from jaxstab.engine.schedules import Order
from jaxstab.engine.state import next_state, skip_update
from jaxstab.numerics.loops import scan_recording
from jaxstab.numerics.one_kernel import MAX_NUMBERS
from jaxstab.numerics.rows import take


def update(
    dataset: Dataset,
    lane: Lane,
    state: Any,
    index: Array,
    count: Array,
    step: Callable[..., Any] = next_state,
) -> Any:
    """The state after the update that draws the row, or the minibatch, at `index`."""
    rule, _, key, edit = lane

    def take_rows(index: Array) -> Any:
        return apply_replacement(take_dense_rows(dataset.rows, index), dataset.units(index), edit)

    if edit is None or not may_remove(edit):
        return step(rule, state, take_rows(index), count, key)
    absent = edit.removes(dataset.units(index))
    rows = take_rows(replace_masked_indices(index, absent))
    after, skipped = (x(rule, state, rows, count, key) for x in (step, skip_update))
    return jax.tree.map(functools.partial(jax.lax.select, absent.all()), skipped, after)


def loop(
    job: Job, shared: tuple[Dataset, Order], lane: Lane, update: Callable[..., Any] = update
) -> Float[Array, "records m"]:
    """Make all updates, and stack `job.record` after each `job.every` of them and the last."""
    dataset, order = shared
    draws = order, jnp.arange(len(order), dtype=jnp.int32)
    advance = functools.partial(update, dataset, lane)
    record = functools.partial(job.record, lane.rule)
    return scan_recording(advance, record, lane.state, draws, job.every, job.tuning.unroll)


def _run(job: Job) -> Records:
    return job.split(loop(job, job.shared, job.lane))


def _run_serial(job: Job) -> Records:
    def run_one_lane(shared: Any, lanes: Lane) -> Array:
        return loop(job, shared, take(lanes, jnp.int32(0)), _update_with_branch)[None]

    # A width of `MAX_NUMBERS` makes `batch_in_lanes` pass one lane at a time.
    run = batch_in_lanes(run_one_lane, functools.partial(loop, job), MAX_NUMBERS)
    return job.split(run(job.shared, job.lane))


def _update_with_branch(
    dataset: Dataset, lane: Lane, state: Any, index: Array, count: Array
) -> Any:
    """`update` for a single run, which can branch on absent rows and save a pass over the state."""
    if lane.edit is None or not may_remove(lane.edit):
        return update(dataset, lane, state, index, count)
    absent, replacement = lane.edit.removes(dataset.units(index)), lane.edit.without_removal()
    given = dataset, lane._replace(edit=replacement), state, replace_masked_indices(index, absent)
    return jax.lax.cond(
        absent.all(), lambda: update(*given, count, skip_update), lambda: update(*given, count)
    )


def _run_factored(job: Job) -> Records:
    def step(dataset: Dataset, lane: Lane, state: Any, index: Array, count: Array) -> Any:
        return lane.rule.step(state, take_stored_rows(dataset.rows, index), count)

    return job.split(loop(job, job.shared, job.create_sarsa_lane(), step))


def _get_factored_refusal(job: Job) -> str | None:
    if job.sarsa is None:
        return NOT_PLAIN
    if not job.factored:
        return "its features are not factored"
    return None if job.edit is None or job.edit.row is None else "it replaces a row"


BACKEND = Backend("scan", lambda job: None, lambda job: True, _run)
FACTORED = Backend("factored", _get_factored_refusal, lambda job: job.factored, _run_factored)
SERIAL = Backend(
    "serial",
    lambda job: CLOSURE if job.closes_over_tracer else None,
    lambda job: job.tuning.sequential and isinstance(job.dataset.rows, Experience),
    _run_serial,
)
