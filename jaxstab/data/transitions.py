"""Batches of transitions with linear features, which problems supply and algorithms fit."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxstab.data.action_spaces import count_actions, is_continuous
from jaxstab.numerics import checks
from jaxstab.numerics.linear import Factored, predict
from jaxstab.numerics.record import Record, optional
from jaxstab.numerics.reductions import every


class Transitions(Record):
    """A batch of n transitions with d features.

    The algorithms' equations write the first four fields as phi, r, g and psi.

    Attributes:
        features: phi(s, a), or phi(s) for state values.
        reward: The reward of each transition.
        discount: Gamma, or 0 where the episode terminated.
        next_features: The next state's features, averaged over the target policy's actions.
        first: Whether the row starts an episode. Giving it says that each other row continues the
            one before it, as a rule with a trace needs.
        ratio: The target policy's probability of the row's action, over the behavior policy's.
        action_values: Whether the features are of state-action pairs. If so, a row's ratio weights
            only the trace carried from earlier rows. If not, it also weights the row's TD error.
    """

    features: Float[Array, "n d"]
    reward: Float[Array, " n"]
    discount: Float[Array, " n"]
    next_features: Float[Array, "n d"]
    first: Bool[Array, " n"] | None = optional(default=None)
    ratio: Float[Array, " n"] | None = optional(default=None)
    action_values: bool = optional(default=False, static=True)

    def __post_init__(self) -> None:
        checks.fields(self, action_values=checks.flag)


class DoubleSample(Record):
    """n states, or state-action pairs, each with two independent outcomes.

    The fields are those of `Transitions`, with an axis of length 2 for the outcomes.
    """

    features: Float[Array, "n d"]
    reward: Float[Array, "n 2"]
    discount: Float[Array, "n 2"]
    next_features: Float[Array, "n 2 d"]


Batch = Transitions | DoubleSample


def outcome(data: Any, which: int = 0) -> Any:
    """Outcome `which` of each double sample. Rows with one outcome are returned unchanged."""
    if not isinstance(data, DoubleSample):
        return data
    return Transitions(
        data.features, data.reward[:, which], data.discount[:, which], data.next_features[:, which]
    )


def pair(first: Transitions, second: Transitions) -> DoubleSample:
    """Two outcomes of the same states as one `DoubleSample`."""
    return DoubleSample(
        first.features,
        jnp.stack([first.reward, second.reward], 1),
        jnp.stack([first.discount, second.discount], 1),
        jnp.stack([first.next_features, second.next_features], 1),
    )


def td_error(weights: Float[Array, " d"], target: Float[Array, " d"], data: Transitions) -> Array:
    """delta = phi . w - r - g psi . target, for one transition or a batch."""
    bootstrap = data.discount * predict(data.next_features, target)
    return predict(data.features, weights) - data.reward - bootstrap


def has_action_values(rows: Any) -> bool:
    """Whether the rows are for action values rather than state values.

    `Transitions` have a flag for this. `Experience` is for action values if it has several actions.
    """
    if not hasattr(rows, "next_policy"):
        return getattr(rows, "action_values", False)
    return is_continuous(rows) or count_actions(rows) > 1


def importance(rows: Any) -> Array | None:
    """The weight of each row's TD error: its ratio for state values, and otherwise None, for 1."""
    return None if has_action_values(rows) else getattr(rows, "ratio", None)


def weighted(values: Array, weights: Array | None) -> Array:
    """Multiply each row of `values` by its weight. A scalar weights a single row; None means 1."""
    return (
        values
        if weights is None
        else (values.T * weights[(None,) * (values.ndim - weights.ndim)]).T
    )


def scale_rows(data: Transitions, factors: Float[Array, " n"]) -> Transitions:
    """Multiply each row's features, next features and reward (so its TD error) by its factor."""
    names = "features", "reward", "next_features"
    changes: dict[str, Any] = {name: weighted(getattr(data, name), factors) for name in names}
    return dataclasses.replace(data, **changes)


def td_features(data: Transitions) -> Float[Array, "n d"]:
    """phi - g psi, whose product with w, less the reward, is the TD error."""
    return data.features - data.discount[:, None] * data.next_features


def td_columns(data: Transitions) -> Float[Array, "d n"]:
    """`td_features`, transposed: a CPU sums over the rows fastest when they are the last axis."""
    return data.features.T - data.discount[None] * data.next_features.T


def all_finite(data: Any) -> Bool[Array, ""]:
    """Whether every number in a pytree is finite."""
    by_shape: dict[tuple[int, ...], Array] = {}
    for x in jax.tree.leaves(data):
        by_shape[x.shape] = jnp.isfinite(x) & by_shape.get(x.shape, True)
    return functools.reduce(jnp.logical_and, map(every, by_shape.values()))


def check_transitions[Data: Batch](data: Data) -> Data:
    """`data` as JAX arrays of one float type, after a check of its shapes and values."""
    if not isinstance(data, Transitions | DoubleSample):
        raise TypeError(f"data must be Transitions or a DoubleSample, got {type(data).__name__}.")
    arrays: dict[str, Any] = {
        name: value if isinstance(value, Factored) else checks.real(name, value)
        for name, value in per_row(data).items()
    }
    shape = arrays["features"].shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"features must have shape (n, d) with n and d above 0, got {shape}.")
    rows = (shape[0], 2) if isinstance(data, DoubleSample) else shape[:1]
    for name, expected in {
        "reward": rows,
        "discount": rows,
        "next_features": rows + shape[1:],
    }.items():
        if arrays[name].shape != expected:
            raise ValueError(
                f"{name} must have shape {expected} to match features of shape {shape}, "
                f"got {arrays[name].shape}."
            )
    starts = check_trajectory_fields(arrays, shape[0])
    plain = {name: value for name, value in arrays.items() if not isinstance(value, Factored)}
    dtype = checks.float_type(plain.values())
    for name in arrays.keys() - plain.keys():
        checks.finite(name, arrays[name].values)
    converted: dict[str, Any] = {name: checks.floats(name, x, dtype) for name, x in plain.items()}
    checks.every("discount", plain["discount"], "from 0 to 1", lambda g: (g >= 0) & (g <= 1))
    return dataclasses.replace(data, **converted, **starts)


def per_row(rows: Any) -> dict[str, Any]:
    """The fields that hold something for each row, those of a user's subclass included."""
    settings = "action_values", "action_bounds"
    return {k: x for k, x in vars(rows).items() if x is not None and k not in settings}


def check_row_counts(rows: Any) -> None:
    """Raise unless each field has an entry for every row, since JAX would clamp an index."""
    size = len(rows.reward)
    for name, field in per_row(rows).items():
        for x in jax.tree.leaves(field, lambda x: isinstance(x, Factored)):
            if x.shape[:1] != (size,):
                raise ValueError(
                    f"{name} must have an entry for each of the {size} rows, got shape {x.shape}."
                )


def check_trajectory_fields(arrays: dict[str, Any], size: int) -> dict[str, Any]:
    """Check `first` and `ratio`, if they are among a batch's `arrays`.

    `first` is popped from `arrays`, so that it is not cast to float, and returned as booleans in a
    dict. The dict is empty if there is no `first`.
    """
    for name in arrays.keys() & {"first", "ratio"}:
        if (shape := arrays[name].shape) != (size,):
            raise ValueError(f"{name} must have shape ({size},), one for each row, got {shape}.")
    checks.every("ratio", arrays.get("ratio", 0), "at least 0", lambda ratio: ratio >= 0)
    if (first := arrays.pop("first", None)) is None:
        return {}
    checks.every("first", first, "true or false", lambda x: np.isin(x, (0, 1)))
    arange = jnp.arange if checks.is_traced(first) else np.arange
    # A second pass over the rows must not carry the last row's trace into the first.
    return {"first": jnp.asarray((first != 0) | (arange(size) == 0))}


def check_linear_weights(name: str, weights: ArrayLike | None, data: Batch) -> Float[Array, " d"]:
    """One weight for each feature of `data`, in its float type; zeros for None."""
    shape = data.features.shape[1:]
    if weights is None:
        return jnp.zeros(shape, data.reward.dtype)
    array = checks.floats(name, weights, data.reward.dtype)
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, one for each feature, got {array.shape}."
        )
    return array


def check_order(order: ArrayLike, size: int) -> tuple[Int[Array, "..."], Bool[Array, ""]]:
    """Return the row indices in `order` as int32, and whether they are all in range.

    An index out of range raises an error, unless the order is traced. The flag is for that case, in
    which JAX would silently clamp the index.
    """
    array = checks.real("order", order)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"order must be integers, got {array.dtype}.")
    checks.every("order", array, f"from 0 to {size - 1}", lambda i: (i >= 0) & (i < size))
    last = min(size - 1, np.iinfo(array.dtype).max)
    return jnp.asarray(array.astype(np.int32)), jnp.all((array >= 0) & (array <= last))
