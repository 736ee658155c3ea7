"""What a back end is given, and what it returns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxstab.engine.edits import Dataset, Edit, may_remove
from jaxstab.engine.rule import Rule, count_projections
from jaxstab.engine.sarsa import as_plain_sarsa
from jaxstab.engine.schedules import Order
from jaxstab.engine.state import check_state, create_initial_state, next_state, skip_update
from jaxstab.numerics import checks, trees
from jaxstab.numerics.context import Tuning
from jaxstab.numerics.linear import Factored, dense
from jaxstab.numerics.rows import take

# The weights at each record, and the total number of projections that moved them. The second is
# None for a rule that does not project.
Records = tuple[Float[Array, "records d"], Float[Array, ""] | None]


class Lane(NamedTuple):
    """The parts of a run that may differ between runs that share a dataset and an order."""

    rule: Any
    state: Any
    key: PRNGKeyArray | None
    edit: Edit | None


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A rule's `Run` as a back end gets it, with its order drawn.

    `key` is None unless the step or its dropout takes one. `every` is the number of updates between
    records.
    """

    rule: Rule
    dataset: Dataset
    order: Order
    start: Any
    key: PRNGKeyArray | None
    edit: Edit | None
    every: int
    tuning: Tuning

    @property
    def shared(self) -> tuple[Dataset, Order]:
        """The dataset and the order, which all lanes have in common."""
        return self.dataset, self.order

    @property
    def factored(self) -> bool:
        """Whether the features are `Factored`, which stores only their nonzero blocks."""
        return isinstance(getattr(self.dataset.rows, "features", None), Factored)

    @functools.cached_property
    def lane(self) -> Lane:
        """The job's `Lane`, with an initial state whose shapes the steps are checked to keep."""
        state = create_initial_state(self.rule, self.start)
        state = check_state(self.rule, state, self._row, self.key, may_remove(self.edit))
        return Lane(self.rule, state, self.key, self.edit)

    @functools.cached_property
    def sarsa(self) -> Any:
        """The result of `as_plain_sarsa`: None if SARSA's tuned loops cannot run it."""
        return as_plain_sarsa(self.rule, trees.float_type(self.start))

    def create_sarsa_lane(self) -> Lane:
        """The job's lane as plain SARSA, where a step size of 0 stands for each skipped update."""
        rule, edit = self.sarsa, self.edit
        state = create_initial_state(rule, self.start)
        if edit is not None and may_remove(edit):
            sizes = jnp.where(edit.removes(self.dataset.units(self.order)), 0, rule.sizes)
            rule, edit = dataclasses.replace(rule, sizes=sizes), edit.without_removal()
        return Lane(rule, state, None, edit)

    @functools.cached_property
    def step(self) -> Any:
        """The jaxpr of one update and one record, from which a back end learns what they use."""

        def step(rule: Rule, state: Any, row: Any, count: Array, key: Any) -> Array:
            state = next_state(rule, state, row, count, key)
            state = skip_update(rule, state, row, count, key) if may_remove(self.edit) else state
            return self.record(rule, state)

        return jax.make_jaxpr(step)(self.rule, self.lane.state, self._row, jnp.int32(0), self.key)

    @property
    def closes_over_tracer(self) -> bool:
        """Whether the step reads a traced value that is not a field of the rule."""
        return checks.is_traced(self.step.consts)

    def record(self, rule: Rule, state: Any) -> Float[Array, " m"]:
        """The weights as one vector, followed by the count of projections if the rule has one."""
        weights = trees.flat(rule.weights(state)).astype(trees.float_type(self.start))
        projections = count_projections(rule, state)
        return weights if projections is None else jnp.append(weights, projections)

    def split(self, recorded: Float[Array, "records m"]) -> Records:
        """Split the stacked results of `record` into the weights and the final projection count."""
        size = sum(x.size for x in trees.parameters(self.start))
        return recorded[:, :size], recorded[-1, -1] if recorded.shape[1] > size else None

    @functools.cached_property
    def _row(self) -> Any:
        index = jax.ShapeDtypeStruct(self.order.shape[1:], jnp.int32)
        return jax.eval_shape(take_dense_rows, self.dataset.rows, index)


class Backend(NamedTuple):
    """One way to make a rule's updates.

    Attributes:
        name: What `backend=` and the results call it.
        refusal: Why it cannot take a job; None if it can.
        suits: Whether `backend="auto"` should offer it the job.
        records: Runs the job, and returns its `Records`.
    """

    name: str
    refusal: Callable[[Job], str | None]
    suits: Callable[[Job], bool]
    records: Callable[[Job], Records]


def take_stored_rows(rows: Any, index: Array) -> Any:
    """One row, or a minibatch, as the dataset holds it."""
    return jax.vmap(take, (None, 0))(rows, index) if index.ndim else take(rows, index)


def take_dense_rows(rows: Any, index: Array) -> Any:
    """One row, or a minibatch, with any factored features expanded to dense arrays."""
    stored = take_stored_rows(rows, index)
    return jax.tree.map(dense, stored, is_leaf=lambda x: isinstance(x, Factored))
