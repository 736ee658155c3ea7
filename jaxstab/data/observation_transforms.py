"""The map from raw observations to a learner's inputs, as one value."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstab.data.features import Features, encode
from jaxstab.numerics import checks
from jaxstab.numerics.record import Record, is_off, optional, static


class Encoder(Protocol):
    """A `Record` that maps a batch of raw observations to arrays."""

    def encode(self, observations: Any) -> Any: ...


class ObservationTransform(Record):
    """What training, rollouts and `FittedPolicy` all apply to a raw observation.

    A log's rows store their states compactly: encoded but flat, or as ids. `expand` completes those
    as they are drawn, and `apply` gives the same inputs from raw observations. Both take `linear`,
    which says that the learner has no network. The default transform is the identity.

    Attributes:
        encoder: The fitted part; None leaves observations as they are.
        columns: The names of a log's state columns; None if the observations are not a log's.
        num_states: If the rows store ids, how many there are.
        intercept: Whether a linear learner gets a constant before the encoded observation.
        image_shape: The shape in which a network sees one observation, if it has several axes.
        accepts_raw: False if the log's states mix numbers with text, so that `apply` raises.
        keys: The paths of the parts of a log's Dict states, in the order of their numbers.
        scaling: If the rows store bytes, what `expand` applies to them; None leaves them bytes.
    """

    encoder: Encoder | None = None
    columns: tuple[str, ...] | None = static(default=None)
    num_states: int | None = static(default=None)
    intercept: bool = static(default=False)
    image_shape: tuple[int, ...] = static(default=())
    accepts_raw: bool = static(default=True)
    keys: tuple[str, ...] | None = optional(default=None, static=True)
    scaling: "Standardizer | None" = optional(default=None)

    def apply(self, observations: Any, *, linear: bool) -> Any:
        """A learner's inputs for a batch of raw observations, which need not be in the data."""
        if not self.accepts_raw:
            raise ValueError(
                "This log's states have text or gaps beside their numbers, so a policy cannot take "
                "them raw: code those columns as numbers."
            )
        observations = self.join_parts(observations)
        encoded = observations if self.encoder is None else self.encoder.encode(observations)
        return encoded if self.num_states is not None else self.expand(encoded, linear=linear)

    def join_parts(self, observations: Any) -> Any:
        """Concatenate a dict of batches in the order of the log's numbers, matching keys by name.

        Anything else is returned as it is. If the log only numbers its columns, the keys must be in
        sorted order, which is both Gymnasium's and JAX's.
        """
        if self.columns is None or not isinstance(observations, Mapping):
            return observations
        parts = get_parts(observations)
        if set(names := self.keys or self.columns) <= parts.keys():
            ordered = [parts[name] for name in names]
        elif self.keys or not all(re.search(r"_\d+$", name) for name in names):
            raise ValueError(
                f"The observation has the keys {list(parts)}, and the log's has {list(names)}."
            )
        elif list(parts) != list(get_parts(observations, sort=True)):
            raise ValueError(
                f"The log does not say which of its columns hold the keys {list(parts)}: pass the "
                "observation flattened as in the log, or list the keys in the order of its columns "
                "in a column state_keys, as in 'goal|position'."
            )
        else:
            ordered = list(parts.values())
        return jnp.concatenate([x.reshape(len(x), -1) for x in ordered], 1)

    def expand(self, stored: Any, *, linear: bool) -> Any:
        """A learner's inputs for a batch of observations in the form that the rows store."""
        if self.num_states is not None:
            return jax.nn.one_hot(stored, self.num_states, dtype=float)
        if self.scaling is not None:
            stored = self.scaling.encode(stored)
        if self.image_shape and not linear:
            return stored.reshape(-1, *self.image_shape)
        return jnp.insert(stored.astype(float), 0, 1, 1) if linear and self.intercept else stored

    def to_dict(self) -> dict[str, Any]:
        """The transform as plain data for JSON. A user's function is given by its name alone."""
        return _to_plain_data(self)

    def __eq__(self, other: object) -> bool:
        """Whether the settings, the fitted numbers and any user's functions are all the same."""
        structure: Any = jax.tree.structure(self)
        leaves = map(jax.tree.leaves, (self, other))
        return structure == jax.tree.structure(other) and all(map(np.array_equal, *leaves))


class Standardizer(Record):
    """Subtracts `mean` from each coordinate, and divides by `spread`."""

    mean: Float[Any, "1 size"]
    spread: Float[Any, "1 size"]

    @classmethod
    def fit(cls, states: np.ndarray) -> Self:
        """The mean and standard deviation of `states`. A constant coordinate has a spread of 1."""
        # Narrower types are converted to float64 a few columns at a time.
        count = min(states.shape[1], 1 + states.size // 2**19) if states.itemsize < 8 else 1
        spread = np.hstack([x.std(0, float) for x in np.array_split(states, count, axis=1)])
        return cls(
            states.mean(0, float)[None], np.where(np.ptp(states, axis=0) > 0, spread, 1)[None]
        )

    def standardize(self, states: Any) -> Any:
        """Standardize [n, size] states, in float64 if they and the fields are NumPy's."""
        return (states - self.mean) / self.spread

    def encode(self, observations: Any) -> Array:
        return jnp.asarray(self.standardize(_flatten(observations, self.mean.shape[1])), float)


class ByteEncoder(Record):
    """Flattens observations of `size` bytes, which stay uint8."""

    size: int = static()

    def encode(self, observations: Any) -> Array:
        states = _flatten(observations, self.size)
        allowed = "whole numbers from 0 to 255, as the log's states are"
        if checks.is_traced(states) and jnp.issubdtype(states.dtype, jnp.floating):
            raise ValueError(f"The observation must be {allowed}, got {states.dtype}.")
        checks.every("The observation", states, allowed, lambda x: np.isin(x, range(256)))
        return jnp.asarray(states, jnp.uint8)


class FeatureEncoder(Record):
    """Applies `features`: a basis scaled to the range `low` to `high`, or a function of a state."""

    features: Features = static()
    low: tuple[float, ...] = static()
    high: tuple[float, ...] = static()

    def encode(self, observations: Any) -> Array:
        states = jnp.asarray(_flatten(observations, len(self.low)), float)
        return encode(self.features, states, self.low, self.high)


class RangeEncoder(Record):
    """A one-hot vector over `count` consecutive integers, of which the lowest is `first`."""

    first: int = static()
    count: int = static()

    def encode(self, observations: Any) -> Array:
        indices = observations.reshape(-1) - np.int32(self.first)
        return jax.nn.one_hot(indices, self.count, dtype=float)


class TableEncoder(Record):
    """A one-hot vector over the states that are listed, and zeros for any other."""

    states: Float[Array, "states size"]

    def encode(self, observations: Any) -> Array:
        states = _flatten(observations, self.states.shape[1])
        return jnp.asarray((states[:, None] == self.states[None]).all(-1), float)


class TextEncoder(Record):
    """A one-hot vector over states that are text. Text cannot be traced, so this fails in `jit`."""

    names: tuple[str, ...] = static()

    def encode(self, observations: Any) -> Array:
        if checks.is_traced(observations):
            raise ValueError(
                f"The log's states are text, such as {self.names[0]!r}, which JAX cannot trace."
            )
        cells = np.asarray(observations, object).reshape(len(observations), -1)
        names = [" ".join(map(str, row)) for row in cells]
        return jnp.asarray(np.equal.outer(np.array(names, object), self.names), float)


def parse_ids(ids: np.ndarray) -> np.ndarray:
    """Parse a log's state ids as numbers, one or several to an id, separated by spaces.

    The ids are returned unchanged if one does not parse, or if two parse to the same numbers.
    """
    for kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            numbers = np.array([[*map(kind, name.split())] for name in ids], kind)
            if len(np.unique(numbers, axis=0)) == len(ids):
                return numbers[:, 0] if numbers.shape[1] == 1 else numbers
    return ids


def create_id_encoder(ids: np.ndarray) -> Encoder:
    """The one-hot encoder of states that are ids."""
    known: Any = parse_ids(ids).reshape(len(ids), -1)
    # A larger number would lose digits in float32.
    if known.dtype == object or np.abs(known).max() > 2**24:
        return TextEncoder(tuple(ids))
    return TableEncoder(known)


def get_parts(observation: Any, *, sort: bool = False, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts and tuples, by paths such as "arm/0"; in key order if `sort`."""
    if isinstance(observation, Mapping):
        keys = sorted(observation, key=str) if sort else list(observation)
    elif isinstance(observation, tuple):
        keys = list(range(len(observation)))
    else:
        return {prefix.removeprefix("/"): observation}
    parts = (get_parts(observation[key], sort=sort, prefix=f"{prefix}/{key}") for key in keys)
    return {path: leaf for part in parts for path, leaf in part.items()}


def _flatten(observations: Any, expected_size: int) -> Any:
    """Reshape a batch of raw states to [n, expected_size], or raise if their size differs."""
    states = checks.real("The observation", observations)
    if (size := math.prod(states.shape[1:])) != expected_size:
        raise ValueError(
            f"The observation has {size} numbers, and the log's states have {expected_size}."
        )
    return states.reshape(len(states), size)


def _to_plain_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = (x.name for x in dataclasses.fields(value) if not is_off(x, getattr(value, x.name)))
        fields = {name: _to_plain_data(getattr(value, name)) for name in names}
        return {"class": type(value).__name__} | fields
    if isinstance(value, tuple | list):
        return [_to_plain_data(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, int | float | str):
        return value
    return {"function": getattr(value, "__qualname__", type(value).__name__)}
