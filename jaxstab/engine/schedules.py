"""Which rows each update reads."""

import math
import typing
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxstab.engine.rule import Rule, is_rule, needs_trajectory
from jaxstab.numerics import checks, keys
from jaxstab.numerics.random_bits import random_bits
from jaxstab.numerics.record import Record, static

# A run's draws are held in memory: four bytes each, and several times that while they are made.
# The limit allows the million minibatches of 256 that papers on offline control take.
MAX_DRAWS = 300_000_000

OrderName = Literal["uniform", "shuffled", "sequential"]
# The row or rows of each update.
Order = Int[Array, "updates *batch"]


class Schedule(Record):
    """A sequence of rows, cut into consecutive minibatches. It is the same for every rule.

    Attributes:
        name: "uniform" draws with replacement. "shuffled" makes repeated passes over the rows, each
            in a new random order, and "sequential" makes them in the data's order.
        key: The key for the random orders. A solver gets it as the key of its `solve`.
        given: The row or rows of each update, which override `name` and `key`.
    """

    name: OrderName = static(default="uniform")
    key: PRNGKeyArray | None = None
    given: Any = None

    def order(self, rule: Rule, size: int) -> Order:
        """The row or rows of each of the rule's updates, among `size` rows."""
        if self.given is not None:
            return self.given
        shape = order_shape(rule)
        count = math.prod(shape)
        if self.name == "sequential":
            return (jnp.arange(count, dtype=jnp.int32) % size).reshape(shape)
        if self.key is None:
            raise ValueError(
                f"{type(rule).__name__} draws its updates at random: pass key=jax.random.key(0)."
            )
        draw = keys.indices if self.name == "uniform" else _draw_shuffled
        return draw(self.key, count, size).reshape(shape)


def check_trajectory(algorithm: object, rows: Any, schedule: Schedule) -> None:
    """Raise if an algorithm with a trace would get rows that do not follow each other."""
    if not needs_trajectory(algorithm):
        return
    subject = f"{type(algorithm).__name__} carries a trace from each row to the next"
    if (first := getattr(rows, "first", None)) is None:
        raise ValueError(
            f"{subject}, and these rows do not say that they follow each other. Use "
            "Stability(sampling='trajectory', order='sequential'), or the flags of those names; or "
            "a problem's sample_trajectory; or give your own rows first=, which marks where "
            "episodes start."
        )
    if is_rule(algorithm) and schedule.given is None and schedule.name != "sequential":
        raise ValueError(
            f"{subject}, and order={schedule.name!r} draws them at random: use order='sequential'."
        )
    if schedule.given is not None and not checks.is_traced(schedule.given, first):
        order = np.ravel(schedule.given)
        follows = np.r_[True, np.diff(order) == 1] | np.asarray(first)[order]
        allowed = "consecutive within each episode for a trace, as order='sequential' is"
        checks.every("order", order, allowed, lambda _: follows)


def order_name(name: str, value: Any) -> OrderName:
    """`value`, which must name a schedule."""
    return checks.choice(name, value, typing.get_args(OrderName))


def order_shape(rule: Rule) -> tuple[int, ...]:
    """The shape of an order: [num_updates], or [num_updates, batch_size] for minibatches."""
    updates = checks.integer("num_updates", rule.num_updates)
    batch = checks.integer("batch_size", rule.batch_size)
    checks.integer("num_updates times batch_size", updates * batch, high=MAX_DRAWS)
    return (updates,) if batch == 1 else (updates, batch)


def get_recorded_steps(rule: Rule, every: int) -> np.ndarray:
    """The updates after which a run records the weights: each `every`-th, and the last."""
    updates = order_shape(rule)[0]
    return np.append(np.arange(every, updates, every), updates)


def _draw_shuffled(key: PRNGKeyArray, count: int, size: int) -> Int[Array, " count"]:
    """Random permutations, concatenated. Sort keys have 64 bits, so that ties do not bias them."""
    shape = -(-count // size), size
    words = [random_bits(keys.stream(key, half), shape) for half in ("high", "low")]
    rows = jax.lax.broadcasted_iota(jnp.int32, shape, 1)
    return jax.lax.sort((*words, rows), num_keys=2)[2].ravel()[:count]
