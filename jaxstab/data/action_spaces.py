"""Action spaces: a finite set of actions, or a box of real vectors."""

from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.numerics import checks, keys
from jaxstab.numerics.record import Record, static

# The lowest and the highest action, each with a number for every dimension.
type Bounds = tuple[tuple[float, ...], tuple[float, ...]]
# By this share of a bound's size an action may exceed it, as one that was rounded does.
_ROUNDING = 1e-5


class ActionSpace(Protocol):
    """The actions that a policy can take. Every method is pure, and takes a batch."""

    def sample(self, key: PRNGKeyArray, count: int) -> Array:
        """Draw `count` actions uniformly."""

    def clip(self, actions: Array) -> Array:
        """The nearest action of the space to each of `actions`."""

    def scale(self, actions: Array) -> Array:
        """Convert actions from the log's units to those in which a network takes and gives them."""

    def unscale(self, actions: Array) -> Array:
        """Convert actions from a network's units to the log's."""

    def distance(self, first: Array, second: Array) -> Float[Array, ""]:
        """The mean distance between two results of `Model.policy`, from 0 to 1."""


class Discrete(Record):
    """The integers from 0 to `count - 1`. A policy is a probability for each of them."""

    count: int = static()

    def __post_init__(self) -> None:
        checks.fields(self, count=checks.integer)

    def sample(self, key: PRNGKeyArray, count: int) -> Array:
        return keys.indices(key, count, self.count)

    def clip(self, actions: Array) -> Array:
        return jnp.clip(actions, 0, self.count - 1)

    def scale(self, actions: Array) -> Array:
        return actions

    def unscale(self, actions: Array) -> Array:
        return actions

    def distance(self, first: Array, second: Array) -> Float[Array, ""]:
        """The mean total variation, over the rows whose probabilities are not all 0.

        For greedy policies this is the fraction of decisions on which they disagree.
        """
        decision_count = jnp.sum(jnp.any(first != 0, 1), dtype=first.dtype)
        return jnp.sum(jnp.abs(first - second)) / (2 * jnp.maximum(decision_count, 1))


class Box(Record):
    """The vectors from `low` to `high`. Networks see each dimension scaled to [-1, 1].

    A policy is one scaled action for each observation. A dimension whose bounds are equal scales
    to 0.
    """

    low: Float[Array, " k"]
    high: Float[Array, " k"]

    def __post_init__(self) -> None:
        low, high = checks.real("low", self.low), checks.real("high", self.high)
        if low.ndim != 1 or not low.size or low.shape != high.shape:
            raise ValueError(
                "low and high must both have shape (k,), one bound for each dimension of an "
                f"action, got {low.shape} and {high.shape}."
            )
        checks.finite("low", low)
        checks.finite("high", high)
        low, high = low.astype(float), high.astype(float)
        checks.every("high - low", high - low, "at least 0", lambda width: width >= 0)
        vars(self).update(low=low, high=high)

    def sample(self, key: PRNGKeyArray, count: int) -> Array:
        return self.unscale(2 * keys.uniform(key, (count, len(self.low))) - 1)

    def clip(self, actions: Array) -> Array:
        return jnp.clip(actions, *self._broadcast_bounds(actions))

    def scale(self, actions: Array) -> Array:
        low, high = self._broadcast_bounds(actions)
        width = jnp.where(high > low, high - low, jnp.inf)
        return ((actions - low) - (high - actions)) / width

    def unscale(self, actions: Array) -> Array:
        """The inverse of `scale`, clipped so that rounding never leaves the box."""
        low, high = self._broadcast_bounds(actions)
        return self.clip(low * ((1 - actions) / 2) + high * ((1 + actions) / 2))

    def distance(self, first: Array, second: Array) -> Float[Array, ""]:
        """The mean absolute difference over rows and dimensions, as a fraction of the range."""
        low, high = self._broadcast_bounds(first)
        return jnp.mean(jnp.abs(first - second) * (high > low).astype(first.dtype)) / 2

    def _broadcast_bounds(self, actions: Array) -> tuple[Array, Array]:
        """`low` and `high`, in the shape and the float type of `actions`."""
        if (shape := jnp.shape(actions))[-1:] != self.low.shape:
            raise ValueError(f"actions must have shape (..., {len(self.low)}), got {shape}.")
        dtype = checks.float_type([actions])
        low, high = (jnp.broadcast_to(jnp.asarray(x, dtype), shape) for x in (self.low, self.high))
        return low, high


def is_continuous(rows: Any) -> bool:
    """Whether these rows are `Experience` with continuous actions."""
    return getattr(rows, "next_policy", False) is None


def get_action_space(rows: Any) -> ActionSpace:
    """The action space of a batch of checked `Experience`, or of one of its rows."""
    if is_continuous(rows):
        return Box(*rows.action_bounds)
    return Discrete(count_actions(rows))


def count_actions(rows: Any) -> int:
    """The number of discrete actions in `Experience`. Rows of state values have one."""
    return rows.next_policy.shape[-1]


def check_bounds(bounds: Any, size: int | None = None) -> Bounds:
    """`action_bounds` as tuples. A single number is repeated for each of `size` dimensions."""
    if checks.is_traced(bounds) or not np.iterable(bounds) or len(bounds := list(bounds)) != 2:
        raise ValueError(f"action_bounds must be (low, high), not traced, got {bounds!r}.")
    sides = [np.ravel(checks.real("action_bounds", x)).astype(float) for x in bounds]
    size = size or max(map(len, sides))
    if {*map(len, sides)} - {1, size}:
        raise ValueError(
            f"action_bounds must have one low and one high for each of an action's {size} "
            f"dimensions, got {len(sides[0])} and {len(sides[1])}."
        )
    low, high = (np.resize(x, size) for x in sides)
    checks.finite("action_bounds", np.stack([low, high]))
    checks.every("high - low in action_bounds", high - low, "at least 0", lambda x: x >= 0)
    return tuple(low.tolist()), tuple(high.tolist())


def is_within_bounds(actions: Any, bounds: Bounds) -> Any:
    """Whether each of [n, k] actions is within the bounds, up to rounding. NaN is not."""
    low, high = np.array(bounds)[:, None]
    slack = _ROUNDING * np.maximum(abs(low), abs(high))
    return ((actions >= low - slack) & (actions <= high + slack)).all(1)


def format_bounds(bounds: Bounds) -> str:
    """The bounds for a message, as in "-2 to 2" or "[0, -1] to [1, 1]"."""
    sides = ([f"{x:.5g}" for x in side] for side in bounds)
    return " to ".join(x[0] if len(set(x)) == 1 else f"[{', '.join(x)}]" for x in sides)
