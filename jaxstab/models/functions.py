"""What the models of `Experience` share: named functions, and their initial weights."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxstab.data.experience import Experience, flatten_observations
from jaxstab.data.observations import as_arguments, get_first_observation, shapes
from jaxstab.models import dropout, linen
from jaxstab.models.declarations import ACTOR, SCORED, Backup
from jaxstab.models.networks import Linear, Network, ValueFunction, require_memory
from jaxstab.models.protocol import Model
from jaxstab.numerics import checks, keys, trees
from jaxstab.numerics.record import Record, static


class FunctionModel(Model, Record):
    """Base of the models that hold a rule's networks. It has a critic if one is called `value`."""

    _functions: dict[str, ValueFunction]
    by_name: bool = static(default=False)
    backup: Backup = static(default="expected")

    @property
    def functions(self) -> dict[str, ValueFunction]:
        return self._functions

    @property
    def has_critic(self) -> bool:
        return SCORED in self.functions

    @property
    def _main_name(self) -> str:
        return SCORED if self.has_critic else ACTOR

    def _count_outputs(self, name: str, rows: Experience) -> int:
        """The number of outputs that an `MLP` called `name` gets by default."""
        raise NotImplementedError

    def _is_checked(self, name: str) -> bool:
        """Whether the model itself calls the function `name`, so that a failed call is an error."""
        return name == self._main_name

    def _check_outputs(self, name: str, shape: Any, rows: Experience) -> None:
        """Raise unless the function `name` may give this `shape` for one row."""
        raise NotImplementedError

    def initialize(self, key: PRNGKeyArray | None, rows: Any, initial_weights: Any = None) -> Any:
        key = jax.random.key(0) if key is None else key
        if not self.by_name:
            return self._initialize_function(SCORED, key, rows, initial_weights)
        given = dict.fromkeys(self.functions) if initial_weights is None else initial_weights
        if not isinstance(given, dict) or given.keys() != self.functions.keys():
            actual = f"the keys {list(given)}" if isinstance(given, dict) else type(given).__name__
            raise ValueError(
                f"initial_weights must be a dict with the keys {list(self.functions)}, one for "
                f"each of the rule's networks, got {actual}."
            )
        distinct = list({id(x): x for x in given.values()}.values())
        if trees.shares_parameters(distinct) and not any(map(trees.shares_parameters, distinct)):
            raise ValueError(
                "The networks in initial_weights share a layer, and each is trained apart: make "
                "them one network, or give each a copy with nnx.clone."
            )
        return {x: self._initialize_function(x, key, rows, given[x]) for x in self.functions}

    def _initialize_function(
        self, network: str, key: PRNGKeyArray, rows: Experience, initial_weights: Any
    ) -> Any:
        function = self.functions[network]
        if not isinstance(function, Network) and function.num_actions is None:
            function = dataclasses.replace(function, num_actions=self._count_outputs(network, rows))
        name, weights = "initial_weights", initial_weights
        observation = get_first_observation(self.get_inputs(network, rows))
        if initial_weights is None:
            # The scored network gets the same key in every rule, so that comparisons are paired.
            stream = keys.stream(key, "init" if network == SCORED else f"init {network}")
            require_memory(function, stream, observation, rows.reward.dtype)
            with _explain_shapes("init", observation):
                weights = function.init(stream, *as_arguments(observation))
            name = "init(key, observation)"
        elif isinstance(function, Linear):
            weights = checks.real(name, initial_weights).astype(float)
        name = f"{network}'s {name}" if self.by_name else name
        if isinstance(function, Network):
            weights = linen.freeze_collections(function, weights, observation)
        weights = trees.check_weight_tree(name, weights, rows.reward.dtype)
        if self._is_checked(network):
            with _explain_shapes(f"apply, with {name},", observation):
                values = dropout.check_call(function.apply, weights, observation)
            self._check_outputs(network, getattr(values, "shape", None), rows)
        elif isinstance(function, Network):
            # Other networks may take more than an observation, so a failed call is not an error
            # unless it is a `NetworkError`.
            dropout.check_if_callable(function.apply, weights, observation)
        return weights

    def convert_rows(self, rows: Experience) -> Experience:
        """The rows, with images flattened if the main network runs only on flat ones."""
        name = self._main_name
        if (
            not isinstance(self.functions[name], Network)
            or getattr(rows.observation, "ndim", 0) < 3
        ):
            return rows

        def initialize(rows: Experience) -> Any:
            return self._initialize_function(name, jax.random.key(0), rows, None)

        # Each library raises a different exception for a wrong shape.
        for candidate in rows, flatten_observations(rows):
            with contextlib.suppress(Exception):
                jax.eval_shape(initialize, candidate)
                return candidate
        return rows


@contextlib.contextmanager
def _explain_shapes(call: str, observation: Any) -> Iterator[None]:
    try:
        yield
    except dropout.NetworkError:
        raise
    except (TypeError, IndexError, ValueError) as error:
        first, *action = map(shapes, as_arguments(observation))
        given = first + "".join(f", and then an action of shape {x}" for x in action)
        raise ValueError(
            f"{call} fails on one observation, of shape {given}: {error}\nA network gets one "
            "observation at a time, without a batch axis, so index its axes from the end."
        ) from error
