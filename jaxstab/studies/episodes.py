"""Twins that differ in an episode, or in the order of their episodes.

If the two versions of an episode differed in length, all later rows would shift, and the gap would
measure that change of order as well as the change of data. So the changed episode gets a slot as
long as its longer version, and the shorter version is padded with absent rows.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxstab.algorithms.least_squares import is_closed_form
from jaxstab.data.transitions import scale_rows
from jaxstab.engine.edits import Dataset, Edit
from jaxstab.engine.rule import takes_steps
from jaxstab.engine.run import Outcome, Run, submit
from jaxstab.engine.schedules import Schedule, order_shape
from jaxstab.models import Model
from jaxstab.numerics import keys
from jaxstab.numerics.random_bits import random_bits
from jaxstab.problems.protocols import Problem, draw_disjoint_trajectories, draw_trajectories


def draw_episode_twins(
    problem: Problem, key: PRNGKeyArray, size: int, model: Model, fraction: float | None = None
) -> tuple[Any, Bool[Array, "2 n"]]:
    """Return both twins' rows, stacked, and a mask of the rows that are not absent.

    A random row of the shared episodes is picked, and the slot is inserted before its episode. That
    position does not depend on either version, so the twins are exchangeable.
    """
    if fraction is not None:
        return _draw_with_many_slots(problem, key, size, model, fraction)
    rows, others = draw_trajectories(problem, keys.stream(key, "data"), size, model)
    position = jnp.arange(size, dtype=jnp.int32)
    lengths = jnp.min(jnp.where(rows.first[:2] & (position > 0)[None], position[None], size), 1)
    chosen = jnp.minimum(keys.indices(keys.stream(key, "changed row"), 1, size)[0], others - 1)
    slot_start = jnp.max(jnp.where(rows.first[2] & (position <= chosen), position, 0))
    slot_end = slot_start + lengths.max()
    inside = (position >= slot_start) & (position < slot_end)
    other = jnp.where(position < slot_start, position, position - lengths.max())

    def twin(version: Array, length: Array) -> tuple[Any, Array]:
        # The padding repeats the episode's last row.
        in_version = version * size + jnp.minimum(position - slot_start, length - 1)
        index = jnp.where(inside, in_version, 2 * size + other)
        result = jax.tree.map(lambda x: x.reshape(3 * size, *x.shape[2:])[index], rows)
        return result, ~inside | (position < slot_start + length)

    return jax.vmap(twin)(jnp.arange(2, dtype=jnp.int32), lengths)


def _draw_with_many_slots(
    problem: Problem, key: PRNGKeyArray, size: int, model: Model, fraction: float
) -> tuple[Any, Bool[Array, "2 n"]]:
    """`draw_episode_twins` where `fraction` of the episodes change: the first, and evenly after.

    The first trajectory gives the first twin's episodes, and the second their replacements.
    """
    rows, counts = draw_disjoint_trajectories(
        problem, keys.stream(key, "data"), size, model, fraction
    )
    position = jnp.arange(size, dtype=jnp.int32)

    def measure_episodes(first: Array, count: Array) -> Array:
        return jnp.zeros_like(position).at[jnp.cumsum(first) - 1].add(position < count)

    lengths = jax.vmap(measure_episodes)(rows.first, counts)
    offsets = jnp.cumsum(lengths, 1) - lengths
    # Before slot j, `earlier[j]` slots change. The slack absorbs the rounding of the product.
    earlier = np.ceil(np.arange(size + 1) * fraction - 1e-9).astype(np.int32)
    is_changed, earlier = np.diff(earlier) > 0, earlier[:-1]
    slot_lengths = jnp.stack([lengths[0], jnp.where(is_changed, lengths[1, earlier], lengths[0])])
    sources = jnp.stack([offsets[0], jnp.where(is_changed, size + offsets[1, earlier], offsets[0])])
    # If fixed data run out of either version, neither twin has the episode.
    slot_lengths *= slot_lengths.min(0, keepdims=True) > 0
    ends = jnp.cumsum(slot_lengths.max(0))
    slot = jnp.searchsorted(ends, jnp.minimum(position, ends[-1] - 1), "right")
    step = (position - ends[slot] + slot_lengths.max(0)[slot])[None]
    index = sources[:, slot] + jnp.minimum(step, slot_lengths[:, slot] - 1)
    twins = jax.tree.map(lambda x: x.reshape(2 * size, *x.shape[2:])[index], rows)
    return twins, step < slot_lengths[:, slot]


def on_each_dataset(run: Run, rows: Any, present: Bool[Array, "2 n"]) -> Outcome:
    """Fit `run` to each twin's rows, skipping the absent ones, and stack the outcomes."""
    algorithm = run.algorithm
    if not (takes_steps(algorithm) or is_closed_form(algorithm)):
        raise ValueError(
            f"changed='episode' pads a dataset with absent rows, which {type(algorithm).__name__} "
            "cannot skip, since it has a solve() of its own: use changed='data'."
        )

    def stepped(rows: Any, present: Array) -> Outcome:
        # The absent rows form unit 0, which the edit removes.
        dataset = Dataset(rows, present.astype(jnp.int32))
        return submit(dataclasses.replace(run, dataset=dataset, edit=Edit.removal(0)))

    def solved(rows: Any, present: Array) -> Outcome:
        """Zero the absent rows. That shrinks the means, so the ridge is scaled down to match."""
        kept = present.astype(rows.reward.dtype)
        lighter = dataclasses.replace(algorithm, ridge=algorithm.ridge * kept.mean())
        return submit(
            dataclasses.replace(run, algorithm=lighter, dataset=Dataset(scale_rows(rows, kept)))
        )

    return jax.vmap(stepped if takes_steps(algorithm) else solved)(rows, present)


def in_two_episode_orders(run: Run, key: PRNGKeyArray) -> Outcome:
    """Fit with the episodes in their given order and in a shuffled one, and stack the outcomes."""
    first, shape = run.dataset.rows.first, order_shape(run.algorithm)
    ranks = random_bits(key, first.shape)[jnp.cumsum(first) - 1]
    rows = jnp.stack([jnp.arange(len(first)), jnp.argsort(ranks, stable=True)]).astype(jnp.int32)
    orders = rows[:, jnp.arange(math.prod(shape)) % len(first)].reshape(2, *shape)
    return jax.vmap(lambda x: submit(dataclasses.replace(run, schedule=Schedule(given=x))))(orders)
