"""`Model`: the interface through which the engine, the studies and the certificates read a fit.

`weights` is the pytree that a rule trains, and a vector is its parameters, flattened. A `template`
is any weights of the same structure, from which a vector gets that structure and the leaves that
are not trained. `rows` are checked, in the form that the model reads, and have a single outcome.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.data.experience import Experience, match_experience
from jaxstab.data.transitions import importance, weighted
from jaxstab.models.declarations import Backup
from jaxstab.models.networks import ValueFunction
from jaxstab.numerics import trees
from jaxstab.numerics.records import each_record

# Linear features, with a block for each action, and the true value at each.
TrueValues = tuple[Float[Array, "m d"], Float[Array, " m"]]
Path = Float[Array, "records d"]


class TwinComparison(NamedTuple):
    """Two fits at every record. A difference is the first twin's quantity minus the second's.

    No entry is importance-weighted. Equal weights give differences of exactly 0.

    Attributes:
        value_difference: The difference in Q(s, a) at each row.
        td_error, td_error_difference: The first twin's TD error at each row, and the difference.
        true_error, true_error_difference: The first twin's value minus the true value at each
            point, and the difference. Both are None if the true values are unknown.
    """

    value_difference: Float[Array, "records n"]
    td_error: Float[Array, "records n"]
    td_error_difference: Float[Array, "records n"]
    true_error: Float[Array, "records m"] | None = None
    true_error_difference: Float[Array, "records m"] | None = None


class Model(Protocol):
    """What an algorithm fits. A kind of model subclasses this protocol and `Record`.

    It writes `initialize`. With a critic it also writes `q_values`, `next_state_values`,
    `max_abs_value` and `decode_points`, and with a policy `policy` and `select_actions`. The other
    methods follow from those. A caller tests the properties, and never the class.
    """

    @property
    def backup(self) -> Backup:
        """How the next state's action values become its state value."""
        return "expected"

    @property
    def functions(self) -> Mapping[str, ValueFunction]:
        """The function approximators that the rule declares, by name."""
        return {}

    @property
    def by_name(self) -> bool:
        """Whether the weights are a dict with the keys of `functions`."""
        return False

    @property
    def reads_experience(self) -> bool:
        """Whether the rows are `Experience`, or else `Transitions`."""
        return True

    @property
    def has_network(self) -> bool:
        """Whether the weights are a network's, or else one for each linear feature."""
        return True

    @property
    def has_critic(self) -> bool:
        """Whether the weights give values. If not, the methods for values and TD errors raise."""
        return True

    @property
    def learns_policy(self) -> bool:
        """Whether training aims at a policy, as opposed to the values of a fixed one."""
        return self.backup == "max"

    def initialize(self, key: PRNGKeyArray | None, rows: Any, initial_weights: Any = None) -> Any:
        """Return `initial_weights`, checked against the rows, or by default new weights."""
        raise NotImplementedError

    def get_inputs(self, name: str, rows: Experience) -> Any:
        """What the function called `name` reads of each row."""
        return rows.observation

    def convert_rows(self, rows: Experience) -> Any:
        """Convert checked `Experience` to the form that the model reads."""
        return rows

    def match_rows(self, name: str, rows: Any, training_rows: Any) -> Any:
        """Return converted rows in the shapes of `training_rows`, or raise naming them `name`."""
        return match_experience(name, rows, training_rows)

    def accepts_rows(self, weights: Any, rows: Any) -> Any:
        """Whether the rows take only actions that the model allows. The result may be traced."""
        return True

    def q_values(self, weights: Any, rows: Any, *, training: bool = False) -> Float[Array, " n"]:
        """Q(s, a) at each row's state and action. Dropout acts only in a step, if `training`."""
        raise _missing("critic")

    def next_state_values(self, weights: Any, rows: Any, chooser: Any = None) -> Float[Array, " n"]:
        """V(s') at each row's next state, by the model's `backup`.

        `chooser` is a second set of weights, as in Double DQN. If it is given, V(s') is the value
        under `weights` of the action that is greedy under `chooser`.
        """
        raise _missing("critic")

    def td_targets(self, weights: Any, rows: Any, chooser: Any = None) -> Float[Array, " n"]:
        """r + g V(s') for each row."""
        values = self.next_state_values(weights, rows, chooser)
        # A terminal state may have no legal action, and so the value -inf.
        return rows.reward + rows.discount * jnp.where(rows.discount > 0, values, 0)

    def td_errors(
        self, weights: Any, target: Any, rows: Any, *, chooser: Any = None, training: bool = False
    ) -> Float[Array, " n"]:
        """Q(weights; s, a) - r - g V(target; s') for each row."""
        targets = self.td_targets(target, rows, chooser)
        return self.q_values(weights, rows, training=training) - targets

    def max_abs_value(self, weights: Any, rows: Any) -> Float[Array, ""]:
        """The largest absolute value at a state or a continuing row's next; 0 without a critic."""
        return jnp.zeros((), rows.reward.dtype)

    def decode_points(self, features: Float[Array, "m d"], rows: Any) -> Any:
        """Convert the features of `TrueValues` to rows like `rows`, valid only for `q_values`.

        Only the default `compare_twins` calls this.
        """
        raise _missing("critic")

    def policy_model(self) -> "Model":
        """The model that acts with these weights: this one, unless it reads `Transitions`.

        The result reads `Experience`. Draw rows for it to call `policy` or `select_actions`.
        """
        return self

    def policy(self, weights: Any, observations: Any, legal: Array | None = None) -> Array:
        """The policy at each observation, as the `distance` of the action space takes it."""
        raise _missing("policy")

    def select_actions(self, key: PRNGKeyArray, weights: Any, observations: Any) -> Array:
        """An action of the policy at each observation. A deterministic policy ignores `key`."""
        raise _missing("policy")

    def map_records(self, function: Callable[[Array], Any], path: Path) -> Any:
        """Apply `function` to each vector of `path`, like `vmap` but in bounded memory."""
        return each_record(function, path)

    def td_errors_along(self, template: Any, path: Path, rows: Any) -> Float[Array, "records n"]:
        """The TD error of each row at each record, with the weights as their own target."""

        def td_errors(vector: Array) -> Array:
            weights = trees.shaped_like(template, vector)
            return self.td_errors(weights, weights, rows)

        return self.map_records(td_errors, path)

    def compare_twins(
        self,
        template: Any,
        paths: Float[Array, "2 records d"],
        rows: Any,
        true_values: TrueValues | None = None,
    ) -> TwinComparison:
        """Compare two fits at every record, on `rows` and at the points of `true_values`."""
        points = None if true_values is None else self.decode_points(true_values[0], rows)

        def evaluate(vector: Array) -> tuple[Array, Array, Any]:
            weights = trees.shaped_like(template, vector)
            values = self.q_values(weights, rows)
            at_points = None if points is None else self.q_values(weights, points)
            return values, values - self.td_targets(weights, rows), at_points

        # `lax.map` runs the same code on both twins, so equal weights give differences of 0.
        values, errors, at_points = jax.lax.map(
            functools.partial(self.map_records, evaluate), paths
        )
        comparison = TwinComparison(values[0] - values[1], errors[0], errors[0] - errors[1])
        if true_values is None:
            return comparison
        return comparison._replace(
            true_error=at_points[0] - true_values[1][None],
            true_error_difference=at_points[0] - at_points[1],
        )

    def evaluate_on_host(
        self, template: Any, vectors: np.ndarray, rows: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return Q(s, a) and the unweighted TD errors under each vector, both [vectors, rows].

        This takes and returns NumPy arrays, and the rows may be a `DoubleSample`.
        """
        results = [_evaluate_vector(self, template, vector, rows) for vector in vectors]
        return np.array([x[0] for x in results]), np.array([x[1] for x in results])

    def loss_growth_on_host(
        self, template: Any, vector: np.ndarray, changes: np.ndarray, rows: Any, lengths: np.ndarray
    ) -> np.ndarray:
        """How much each twin's importance-weighted sum of squared TD errors exceeds `vector`'s.

        Twin k has the weights `vector + changes[k]`, and is scored on the next `lengths[k]` rows.
        """
        growth, offsets = np.empty(len(changes)), np.cumsum(lengths) - lengths
        for twin, (change, offset, length) in enumerate(
            zip(changes, offsets, lengths, strict=True)
        ):
            # Padded to a power of four, so that a network is seldom compiled.
            index = offset + np.arange(4 ** math.ceil(math.log2(length) / 2)) % length
            padded = jax.tree.map(lambda x, index=index: x[index], rows)
            errors = self.evaluate_on_host(template, np.stack([vector, vector + change]), padded)[1]
            before, after = errors**2
            growth[twin] = np.sum(weighted(after - before, importance(padded))[:length])
        return growth


@jax.jit
def _evaluate_vector(model: Model, template: Any, vector: Array, rows: Any) -> tuple[Array, Array]:
    weights = trees.shaped_like(template, vector)
    values = model.q_values(weights, rows)
    return values, values - model.td_targets(weights, rows)


def _missing(part: str) -> ValueError:
    return ValueError(f"The model has no {part}: give the rule a field that holds its Network.")
