"""A run as explicit data, and `submit`, through which every fit goes."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxstab.data.transitions import check_row_counts
from jaxstab.engine.backends import choice
from jaxstab.engine.backends.job import Job
from jaxstab.engine.divergence import check_solution, detect_divergence
from jaxstab.engine.edits import Dataset, Edit, apply_replacement, may_remove
from jaxstab.engine.networks import guard_networks
from jaxstab.engine.rule import Rule, get_key_parameter, is_rule, takes_steps
from jaxstab.engine.sarsa import describe_projections
from jaxstab.engine.schedules import Schedule, check_trajectory
from jaxstab.engine.state import check_weights
from jaxstab.models import Model, get_model_for_data
from jaxstab.numerics import keys, trees
from jaxstab.numerics.context import Tuning, current, tuned
from jaxstab.numerics.record import Record, static
from jaxstab.numerics.solution import Solution, Status


class Run(Record):
    """One fit. It is a pytree, so `vmap` can make twins of it that differ in any part.

    Attributes:
        algorithm: A rule, which takes steps, or a solver.
        model: How the weights map to values.
        dataset: Checked rows, in the form that the model reads.
        start: The initial weights.
        schedule: Which rows each update reads.
        key: For dropout, or a step that takes a key. Twins share it even if their schedules differ.
        edit: How this twin differs from the dataset.
        record_every: The updates between records of the weights; None records only the last.
        tuning: The back end that was asked for, and how runs are batched. A sweep cannot pass it
            through a user's study, so by default it is that of the sweep that is being traced.
    """

    algorithm: Any
    model: Model
    dataset: Dataset
    start: Any
    schedule: Schedule
    key: PRNGKeyArray | None = None
    edit: Edit | None = None
    record_every: int | None = static(default=None)
    tuning: Tuning = dataclasses.field(default_factory=current, metadata={"static": True})


class Outcome(Record):
    """The result of a run: its fit, and the weights recorded along the way.

    Attributes:
        solution: The final weights and the status.
        path: At each record, the weights that the run would have returned, flattened to one vector.
        diverged: For each record, whether the values are beyond their limit from then on.
        backend: The name of the back end that ran.
        fallback: Why the kernel refused the run; None if it ran or was not offered the run.
    """

    solution: Solution
    path: Float[Array, "records d"]
    diverged: Bool[Array, " records"]
    backend: str = static()
    fallback: str | None = static(default=None)


def submit(run: Run) -> Outcome:
    """Execute the run. This is a pure function, safe under `jit`, `vmap` and `grad`."""
    check_trajectory(run.algorithm, run.dataset.rows, run.schedule)
    return run_steps(run) if takes_steps(run.algorithm) else _run_solver(run)


submit_jitted = jax.jit(submit)


def run_steps(run: Run) -> Outcome:
    """Execute the run by the rule's `step`, even if the rule overrides `solve`."""
    cast = functools.partial(_cast_setting, trees.float_type(run.start))
    (rule, model), rows = jax.tree.map(cast, (run.algorithm, run.model)), run.dataset.rows
    check_row_counts(rows)
    order = run.schedule.order(rule, len(rows.reward))
    stepping, start = guard_networks(rule, model, run.start, rows)
    key = _derive_step_key(rule, run.key, stepping is not rule and bool(stepping.random))
    every = run.record_every or len(order)
    job = Job(stepping, run.dataset, order, start, key, run.edit, every, run.tuning)
    with jax.default_matmul_precision("highest"):
        backend = choice.choose(job)
        path, projections = backend.records(job)
    fallback = choice.fallback(job, backend)

    added = None if run.edit is None else run.edit.row
    status, finite, diverged = detect_divergence(path, rule, model, rows, added, run.start)
    solution = Solution(
        trees.shaped_like(run.start, path[-1]),
        choice.attach_labels(status, backend.name, fallback),
        finite_data=finite,
        **({} if projections is None else describe_projections(rule, path[-1], projections)),
    )
    return Outcome(solution, path, diverged, backend.name, fallback)


def solve_by_steps(rule: Rule, rows: Any, key: PRNGKeyArray | None, start: Any) -> Solution:
    """`Iterative.solve`: step the rule on uniform draws from checked rows."""
    model, schedule = get_model_for_data(rule, rows), Schedule(key=key)
    check_trajectory(rule, rows, schedule)
    return run_steps(Run(rule, model, Dataset(rows), start, schedule, key)).solution


def _run_solver(run: Run) -> Outcome:
    """Call the algorithm's `solve`, check the shape of its answer, and test for divergence."""
    algorithm, name, start = run.algorithm, type(run.algorithm).__name__, run.start
    choice.check_solver_backend(name, run.tuning)
    # Dropping rows changes a shape, so the caller does that on the host.
    assert not may_remove(run.edit)
    index = jnp.arange(len(run.dataset.rows.reward), dtype=jnp.int32)
    rows = apply_replacement(run.dataset.rows, run.dataset.units(index), run.edit)
    with tuned(run.tuning):
        solution = algorithm.solve(rows, run.schedule.key, start)
    if not isinstance(solution, Solution):
        raise TypeError(f"{name}.solve must return a Solution, got {type(solution).__name__}.")
    if trees.is_vector(start):
        solution = dataclasses.replace(solution, weights=jnp.asarray(solution.weights))
    check_weights(f"{name}.solve", solution.weights, start)
    updates = algorithm.num_updates if is_rule(algorithm) else math.inf
    solution = check_solution(solution, run.model, rows, start, updates)
    status = choice.attach_labels(solution.status, choice.SOLVE)
    solution, diverged = dataclasses.replace(solution, status=status), status == Status.DIVERGED
    return Outcome(solution, trees.flat(solution.weights)[None], diverged[None], choice.SOLVE)


def _derive_step_key(rule: Rule, key: PRNGKeyArray | None, dropout: bool) -> PRNGKeyArray | None:
    """The key that the steps' keys derive from; None if neither the step nor dropout takes one."""
    if (parameter := get_key_parameter(rule)) is None and not dropout:
        return None
    if key is None and dropout:
        raise ValueError("The network's dropout draws at random: pass key=jax.random.key(0).")
    if key is None and parameter and parameter.default is parameter.empty:
        raise ValueError(f"{type(rule).__name__}.step takes a key: pass key=jax.random.key(0).")
    return None if key is None else keys.stream(key, "steps")


def _cast_setting(dtype: Any, setting: Any) -> Array:
    """Cast a float setting to `dtype`, so that a rule computes in the float type of its weights."""
    setting = jnp.asarray(setting)
    return setting.astype(dtype) if jnp.issubdtype(setting.dtype, jnp.floating) else setting
