"""Value functions, which map any pytree of weights and an observation to action values."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.data import observations
from jaxstab.models import dropout
from jaxstab.numerics import checks, keys, memory, trees
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.record import Record, static

# Copies of the weights that any fit holds: the initial, the current, the gradient and one record.
_COPIES = 4
# The hidden layers of a whole large log would take gigabytes, so it is scored in parts.
# Smaller parts would take more: XLA holds memory for each pass of a loop in a busy process.
_ROWS_AT_ONCE = 2**15


class Network(Record):
    """Any value function or actor, as two pure functions.

    As a critic of continuous actions, both also take the action, from -1 to 1, after the
    observation, and `apply` gives one number.

    Attributes:
        init: `init(key, observation)` gives the initial weights: any pytree of floats, or a Flax or
            Equinox model, of which only the parameters are trained.
        apply: `apply(weights, observation)` gives one value for each action, for one observation.
            If it has a last parameter `key`, that gets a dropout key in training, and else None.

    >>> import jaxstab as js
    >>> table = js.Network(lambda key, x: {"q": jnp.zeros((3, 2))}, lambda w, x: w["q"][x])
    >>> step = js.Experience([2], [1], [4.0], [0.0], [0], next_policy=[[0.5, 0.5]])
    >>> rule = js.TD(step_size=0.5, num_updates=1, value=table)
    >>> js.fit(rule, step, order=[0]).weights["q"][2].tolist()
    [0.0, 2.0]
    """

    init: Callable[..., Any]
    apply: Callable[..., Float[Array, " actions"]]

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not callable(function):
                raise TypeError(f"A Network's {name} must be a function, got {function!r}.")


class MLP(Record):
    """A multilayer perceptron on the observation's arrays, flattened and concatenated.

    It has `init` and `apply`, like a `Network`. A critic's action follows the observation. The
    weights are a list with a matrix [inputs, outputs] and a bias for each layer. A matrix starts
    uniform within 1 / sqrt(inputs) of 0, and a bias at 0.

    Attributes:
        hidden: The width of each hidden layer.
        activation: The nonlinearity after each hidden layer; by default the ReLU.
        num_actions: The number of outputs; by default what its role and the data need.

    >>> weights = MLP((8,), num_actions=2).init(jax.random.key(0), jnp.ones(4))
    >>> [(matrix.shape, bias.shape) for matrix, bias in weights]
    [((4, 8), (8,)), ((8, 2), (2,))]
    """

    hidden: tuple[int, ...] = static(default=(32, 32))
    activation: Callable[[Array], Array] | None = static(default=None)
    num_actions: int | None = static(default=None)

    def __post_init__(self) -> None:
        widths = [self.hidden] if np.ndim(self.hidden) == 0 else self.hidden
        checks.fields(self, hidden=lambda name, _: tuple(checks.integer(name, x) for x in widths))
        if self.activation is not None and not callable(self.activation):
            raise TypeError(
                f"activation must be a function such as jax.nn.tanh, got {self.activation!r}."
            )
        if self.num_actions is not None:
            checks.fields(self, num_actions=checks.integer)

    def init(self, key: PRNGKeyArray, observation: Any, action: Any = None) -> list[Any]:
        """The initial weights."""
        if self.num_actions is None:
            raise ValueError("To call init yourself, give the MLP its num_actions.")
        input_size = observations.size((observation, action))
        sizes = itertools.pairwise([input_size, *self.hidden, self.num_actions])
        draws = (
            keys.uniform(keys.stream(key, f"layer {k}"), shape) for k, shape in enumerate(sizes)
        )
        return [((2 * x - 1) / len(x) ** 0.5, jnp.zeros(x.shape[1])) for x in draws]

    def apply(self, weights: Any, observation: Any, action: Any = None) -> Float[Array, " outputs"]:
        """The outputs for one observation, such as the value of each action."""
        x = observations.flattened((observation, action), jax.tree.leaves(weights)[0].dtype)
        for matrix, bias in weights[:-1]:
            x = (self.activation or jax.nn.relu)(matmul(x, matrix) + bias)
        return matmul(x, weights[-1][0]) + weights[-1][1]


class Linear(Record):
    """Linear action values, with a block of weights for each action, as in `as_transitions`."""

    num_actions: int | None = static(default=None)

    def init(self, key: PRNGKeyArray, observation: Any) -> Float[Array, " d"]:
        return jnp.zeros(observations.size(observation) * (self.num_actions or 1))

    def apply(self, weights: Float[Array, " d"], observation: Any) -> Float[Array, " actions"]:
        x = observations.flattened(observation, weights.dtype)
        return matmul(weights.reshape(-1, len(x)), x)


ValueFunction = Network | MLP | Linear


def require_memory(
    function: ValueFunction, key: PRNGKeyArray, observation: Any, dtype: Any
) -> None:
    """Raise if training the network would not fit in memory, before `init` allocates it."""

    def arrays(key: PRNGKeyArray, observation: Any) -> list[Array]:
        weights = function.init(key, *observations.as_arguments(observation))
        return [x for x in jax.tree.leaves(weights) if hasattr(x, "shape")]

    count = 0
    if isinstance(function, MLP):
        sizes = observations.size(observation), *function.hidden, function.num_actions or 1
        count = sum((inputs + 1) * width for inputs, width in itertools.pairwise(sizes))
    elif isinstance(function, Network):
        # An `init` that cannot be traced has no size until it has run.
        with contextlib.suppress(Exception):
            count = sum(x.size for x in jax.eval_shape(arrays, key, observation))
    size = _COPIES * count * np.dtype(dtype).itemsize
    memory.require(size, f"Training a network of {count:,} weights", "use a smaller one")


@dataclasses.dataclass(frozen=True, eq=False)
class StepApply:
    """The wrapper that replaces a `Network`'s `apply` while the engine steps a rule.

    It puts back the leaves of the weights that the engine hides from the rule, and lets gradients
    reach only the parameters. Called without a key, it runs the network with dropout off.

    Attributes:
        apply: The user's function.
        structure: The pytree structure of the complete weights.
        hidden: For each leaf of those weights, its array if it is hidden from the rule, else None.
        key: This step's key for the network's dropout; None if it has none.
        reads_action: Whether the network is a critic of continuous actions.
    """

    apply: Callable[..., Any]
    structure: Any
    hidden: list[Array | None]
    key: PRNGKeyArray | None
    reads_action: bool

    def __call__(self, weights: Any, *args: Any, **kwargs: Any) -> Array:
        if any(x is not None for x in self.hidden):
            seen = iter(jax.tree.leaves(weights))
            weights = self.structure.unflatten(next(seen) if x is None else x for x in self.hidden)
        # Leaves that are not parameters get no gradient, so they add nothing to a gradient's norm.
        if len(trained := trees.parameters(weights)) < len(jax.tree.leaves(weights)):
            weights = trees.replace_parameters(jax.lax.stop_gradient(weights), trained)
        if self.reads_action and len(args) == 2:
            args = (observations.StateAction(*args),)
        # A user-defined rule may call its network with arguments other than one observation.
        if len(args) != 1 or kwargs.keys() - {"key"} or dropout.has_default_key(self.apply):
            args = observations.as_arguments(*args) if len(args) == 1 else args
            return self.apply(trees.with_python_values(weights), *args, **kwargs)
        return dropout.call(self.apply, weights, *args, **kwargs)


def has_dropout(function: ValueFunction) -> bool:
    """Whether the function's outputs in this step's training are random."""
    return isinstance(function.apply, StepApply) and function.apply.key is not None


def outputs(
    function: ValueFunction, weights: Any, batch: Any, *, training: bool = False
) -> Float[Array, "n ..."]:
    """The function's output at each observation. In `training` each row draws separate dropout."""
    apply: Any = function.apply
    if isinstance(function, Network) and not isinstance(apply, StepApply):
        apply = functools.partial(dropout.call, apply)
    if training and has_dropout(function):
        row_keys = jax.random.split(apply.key, len(jax.tree.leaves(batch)[0]))
        result = jax.vmap(lambda x, key: apply(weights, x, key=key))(batch, row_keys)
    elif not training and len(jax.tree.leaves(batch)[0]) > _ROWS_AT_ONCE:
        result = jax.lax.map(lambda x: apply(weights, x), batch, batch_size=_ROWS_AT_ONCE)
    else:
        result = jax.vmap(lambda x: apply(weights, x))(batch)
    # Half precision is too coarse for a gap, and NumPy and netCDF have no bfloat16.
    return result.astype(trees.float_type(weights)) if result.dtype.itemsize < 4 else result
