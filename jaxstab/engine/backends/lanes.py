"""Runs on one dataset side by side, in a loop that a CPU runs as one kernel."""

import functools
from typing import Any

import jax
from jaxtyping import Array

from jaxstab.engine.backends import scan
from jaxstab.engine.backends.batching import CLOSURE, batch_in_lanes, vectorize_lanes
from jaxstab.engine.backends.job import Backend, Job, Lane, Records
from jaxstab.engine.edits import Dataset, may_remove
from jaxstab.engine.state import next_state
from jaxstab.numerics import one_kernel
from jaxstab.numerics.branch import in_any_run
from jaxstab.numerics.programs import get_max_array_size
from jaxstab.numerics.sums import with_sliced_sums


def _get_refusal(job: Job) -> str | None:
    if job.factored:
        return "its features are factored"
    if job.order.ndim > 1 and may_remove(job.edit):
        return "it removes rows from minibatches"
    if job.closes_over_tracer:
        return CLOSURE
    obstacle = one_kernel.obstacle(job.step.jaxpr)
    return obstacle and f"its step has {obstacle}, which XLA cannot fuse into one loop"


def _run(job: Job) -> Records:
    width = get_max_array_size(job.step.jaxpr)
    fast = vectorize_lanes(functools.partial(scan.loop, job, update=_update), width)
    plain = functools.partial(scan.loop, job)
    return job.split(batch_in_lanes(fast, plain, width)(job.shared, job.lane))


def _update(dataset: Dataset, lane: Lane, state: Any, index: Array, count: Array) -> Any:
    """The scan's update. All lanes share one read of the row, unless some lane edits its unit."""

    def update(lane: Lane) -> Any:
        return scan.update(dataset, lane, state, index, count, with_sliced_sums(next_state))

    if lane.edit is None:
        return update(lane)
    edited = in_any_run(dataset.units(index) == lane.edit.unit)
    return jax.lax.cond(edited, lambda: update(lane), lambda: update(lane._replace(edit=None)))


BACKEND = Backend("lanes", _get_refusal, lambda job: job.tuning.sequential, _run)
