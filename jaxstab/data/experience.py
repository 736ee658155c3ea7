"""Transitions that keep their observations and actions, as networks need them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Real

from jaxstab.data import actions, observations
from jaxstab.data.action_spaces import (
    check_bounds,
    count_actions,
    format_bounds,
    is_continuous,
    is_within_bounds,
)
from jaxstab.data.transitions import (
    Transitions,
    check_trajectory_fields,
    has_action_values,
    per_row,
)
from jaxstab.numerics import checks
from jaxstab.numerics.linear import action_blocks
from jaxstab.numerics.record import Record, optional


class Experience(Record):
    """A batch of n transitions, with their observations and their discrete or continuous actions.

    A linear algorithm takes the observations as its features, with a block for each action.

    Attributes:
        observation: An array of any shape for each transition, or a dict or other pytree of such
            arrays. Integers stay integers.
        action: The action taken: an index from 0, or for continuous actions a vector of k floats.
        reward: The reward of each transition.
        discount: Gamma, or 0 where the episode terminated.
        next_observation: The observation after the action.
        next_policy: The target policy's probability of each action at the next observation. Leave
            it out for continuous actions.
        first, ratio: As in `Transitions`. If `next_policy` has one column, the ratio is applied as
            for state values, and otherwise as for action values.
        legal, next_legal: Which actions are allowed at the observation, and at the next; by default
            all. The others enter no maximum or softmax, and `next_policy` is renormalized without
            them.
        action_bounds: For continuous actions, (low, high): two numbers, or two vectors of k.

    >>> import jaxstab as js
    >>> loop = js.Experience([[1.0]], [0], [1.0], [0.5], [[1.0]], next_policy=[[1.0]])
    >>> js.fit(js.LSTD(), loop)
    Solution(OK: The fit succeeded. weights=[2.])
    """

    observation: PyTree[Real[Array, "n ..."]]
    action: Int[Array, " n"] | Float[Array, "n k"]
    reward: Float[Array, " n"]
    discount: Float[Array, " n"]
    next_observation: PyTree[Real[Array, "n ..."]]
    next_policy: Float[Array, "n actions"]
    first: Bool[Array, " n"] | None = optional(default=None)
    ratio: Float[Array, " n"] | None = optional(default=None)
    legal: Bool[Array, "n actions"] | None = optional(default=None)
    next_legal: Bool[Array, "n actions"] | None = optional(default=None)
    action_bounds: Any = optional(default=None, static=True)

    def __post_init__(self) -> None:
        if self.action_bounds is not None:
            vars(self)["action_bounds"] = check_bounds(self.action_bounds)
        if self.next_policy is None and isinstance(self.action, list | tuple):
            for row, action in enumerate(self.action):
                if (size := np.size(action)) != (expected := np.size(self.action[0])):
                    raise ValueError(f"Row {row}'s action has size {size}, and row 0's {expected}.")


# A default on the field itself would forbid required fields in a user's subclass.
Experience.__init__.__defaults__ = (None,)


def require_discrete(rows: Experience) -> None:
    """Raise if the rows have continuous actions."""
    if is_continuous(rows):
        raise ValueError(
            "These actions are continuous, and the algorithm is for discrete ones: use TD3BC, IQL "
            "or BC (--algorithm td3bc iql bc), or in a rule of your own set continuous_actions = "
            "True. If a log's actions are labels, set action_type='discrete' (--action-type "
            "discrete)."
        )


def as_transitions(data: Experience) -> Transitions:
    """Convert to `Transitions`, with the flattened observation as features in each action's block.

    Fields that a user's subclass adds are kept.
    """
    require_discrete(data)
    known = Experience.__dataclass_fields__ | Transitions.__dataclass_fields__
    extra = {name: x for name, x in per_row(data).items() if name not in known}
    dtype = data.reward.dtype
    taken = jax.nn.one_hot(data.action, count_actions(data), dtype=dtype)
    features = jax.vmap(functools.partial(observations.flattened, dtype=dtype))
    now, following = features(data.observation), features(data.next_observation)
    return _create_transitions_class(*extra)(
        action_blocks(now, taken),
        data.reward,
        data.discount,
        action_blocks(following, data.next_policy),
        first=data.first,
        ratio=data.ratio,
        action_values=has_action_values(data) and not (data.first is None and data.ratio is None),
        **extra,
    )


@functools.cache
def _create_transitions_class(*names: str) -> type[Transitions]:
    members = {"__annotations__": dict.fromkeys(names, Array), "__module__": __name__}
    return type("Transitions", (Transitions,), members) if names else Transitions


def flatten_observations(rows: Experience) -> Experience:
    """The rows, with each array of their observations reshaped to [n, size]."""
    sides = {"observation": rows.observation, "next_observation": rows.next_observation}
    return dataclasses.replace(rows, **jax.tree.map(lambda x: x.reshape(len(x), -1), sides))


def match_experience(name: str, rows: Any, training_rows: Experience) -> Experience:
    """Return checked `rows` in the shapes of `training_rows`, or raise naming them `name`."""
    if not isinstance(rows, Experience):
        raise TypeError(f"{name} must be Experience, as the data are, got {type(rows).__name__}.")
    if getattr(training_rows.observation, "ndim", 0) == 2:
        # The training images may have been flattened for their network.
        rows = flatten_observations(rows)
    observations.check_row_shapes(name, rows, training_rows, "observation", "next_policy")
    observations.check_row_shapes(name, rows, training_rows, "action")
    return rows


def check_experience(data: Experience) -> Experience:
    """`data` as JAX arrays of one float type, after a check of its shapes and values."""
    sides = "observation", "next_observation"
    arrays = {name: checks.real(name, x) for name, x in per_row(data).items() if name not in sides}
    now, following = (
        observations.as_arrays(name, getattr(data, name), arrays["reward"].size) for name in sides
    )
    shape = observations.shapes(now)
    lengths = {len(x) if x.ndim and x.size else 0 for x in jax.tree.leaves(now)}
    if len(lengths) != 1 or not (size := lengths.pop()):
        each = "" if hasattr(now, "shape") else ", and the same n in each of its arrays"
        raise ValueError(f"observation must have shape (n, ...) with n above 0{each}, got {shape}.")
    rows = {name: (arrays[name], str((size,))) for name in ("reward", "discount")}
    for name, (given, expected) in (rows | {"next_observation": (following, shape)}).items():
        if observations.shapes(given) != expected:
            raise ValueError(
                f"{name} must have shape {expected} to match observation of shape {shape}, "
                f"got {observations.shapes(given)}."
            )
    starts = check_trajectory_fields(arrays, size)
    checks.every("discount", arrays["discount"], "from 0 to 1", lambda g: (g >= 0) & (g <= 1))
    if is_continuous(data):
        fields, valid = _check_continuous_actions(arrays, size, data.action_bounds)
    else:
        fields, valid = _check_discrete_actions(arrays, size, data.action_bounds)

    dtype = checks.float_type(jax.tree.leaves((arrays, now, following)))
    converted: dict[str, Any] = dict(
        zip(sides, observations.check_observations(now, following, dtype), strict=True)
    )
    converted |= {name: checks.floats(name, x, dtype) for name, x in arrays.items()}
    # A traced action cannot be checked, so one that is out of range gets a NaN reward instead.
    converted["reward"] = jnp.where(valid, converted["reward"], jnp.nan)
    data = dataclasses.replace(data, **converted, **starts, **fields)
    return data if data.legal is None and data.next_legal is None else _apply_masks(data)


def _check_discrete_actions(arrays: dict[str, Any], size: int, bounds: Any) -> tuple[Any, Any]:
    """Pop the actions and masks from `arrays`. Return them, and which actions are in range."""
    action, policy = arrays.pop("action"), arrays["next_policy"]
    if bounds is not None or action.shape != (size,):
        raise ValueError(
            f"With next_policy, actions are discrete: action must have shape ({size},), got "
            f"{action.shape}, and there are no action_bounds. For continuous ones, leave it out."
        )
    if policy.ndim != 2 or policy.shape[0] != size or not policy.shape[1]:
        raise ValueError(f"next_policy must have shape ({size}, actions), got {policy.shape}.")
    count = policy.shape[1]
    allowed = f"a whole number from 0 to {count - 1}, for the {count} columns of next_policy"
    checks.every("action", action, allowed, lambda a: np.isin(a, range(count)))
    checks.every("next_policy", policy, "a probability", lambda p: (p >= 0) & (p <= 1 + 1e-5))
    if not checks.is_traced(policy, arrays["discount"]):
        total = np.where(np.asarray(arrays["discount"]) > 0, np.asarray(policy, float).sum(1), 1)
        checks.every("the sum of next_policy", total, "1", lambda x: abs(x - 1) < 1e-4)
    masks = {name: arrays.pop(name) for name in ("legal", "next_legal") if name in arrays}
    masks = {name: _check_mask(name, mask, policy.shape) for name, mask in masks.items()}
    action = jnp.asarray(action.astype(np.int32))
    return masks | {"action": action}, (action >= 0) & (action < count)


def _check_continuous_actions(arrays: dict[str, Any], size: int, bounds: Any) -> tuple[Any, Any]:
    """Make the actions in `arrays` [n, k]. Return their bounds, and which are within those."""
    if bounds is None or arrays.keys() & {"legal", "next_legal"}:
        raise ValueError(
            "Experience needs next_policy for discrete actions, or action_bounds=(low, high) and "
            "no masks for continuous ones."
        )
    action = arrays["action"]
    if action.ndim > 2 or action.shape[:1] != (size,) or not action.size:
        raise ValueError(f"action must have shape ({size}, k), got {action.shape}.")
    arrays["action"] = action = action.reshape(size, -1)
    bounds = check_bounds(bounds, action.shape[1])
    valid = is_within_bounds(action if checks.is_traced(action) else np.asarray(action), bounds)
    if not checks.is_traced(valid) and not valid.all():
        raise ValueError(
            f"Row {valid.argmin()} has the action {np.asarray(action)[valid.argmin()]}, and "
            f"action_bounds are {format_bounds(bounds)}."
        )
    return {"action_bounds": bounds}, valid


def _check_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Any:
    if mask.shape != shape:
        raise ValueError(f"{name} must have next_policy's shape {shape}, got {mask.shape}.")
    allowed = "true or false (for a mask of 0 and -inf, pass mask == 0)"
    checks.every(name, mask, allowed, lambda x: np.isin(x, (0, 1)))
    # A traced mask of 0 and -inf escapes that check. It allows no action, and so fails visibly.
    return jnp.asarray(mask == 1)


def _apply_masks(data: Experience) -> Experience:
    """Restrict `next_policy` to the legal actions, and check each row against its masks.

    A row that contradicts its masks raises an error, or gets a NaN reward if it is traced.
    """
    faults, policy = {}, data.next_policy
    if data.legal is not None:
        faults["its action is not legal"] = actions.gather_actions(data.legal, data.action) == 0
    if data.next_legal is not None:
        policy, continuing = actions.restrict_to_legal(policy, data.next_legal), data.discount > 0
        faults["next_legal allows no action, and its discount is not 0"] = (
            continuing & ~data.next_legal.any(1)
        )
        faults["next_policy takes none of the actions that next_legal allows"] = continuing & (
            policy.sum(1) == 0
        )
    reward = data.reward
    for fault, rows in faults.items():
        if not checks.is_traced(rows) and rows.any():
            raise ValueError(f"Row {rows.argmax()} contradicts its masks: {fault}.")
        reward = jnp.where(rows, jnp.nan, reward)
    return dataclasses.replace(data, reward=reward, next_policy=policy)
