"""What a metric reads: one seed's twins, and what all the seeds of a study share."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxstab.data.action_spaces import get_action_space
from jaxstab.data.experience import Experience
from jaxstab.data.transitions import has_action_values, importance, weighted
from jaxstab.metrics.returns import Agent
from jaxstab.models import Model, TrueValues, TwinComparison
from jaxstab.models.policies import policy_at_rows
from jaxstab.numerics import keys, trees
from jaxstab.numerics.projections import norm
from jaxstab.problems.modeled import known_model
from jaxstab.problems.protocols import NUM_HELD_OUT, Problem, draw_held_out


@dataclasses.dataclass(frozen=True)
class MetricContext:
    """The settings and constants that all the seeds of a study share."""

    algorithm: object
    model: Model
    problem: Problem
    true_values: TrueValues | None = None
    num_held_out: int = NUM_HELD_OUT
    num_rollouts: int = 10

    @functools.cached_property
    def exact_errors(self) -> Any:
        """The exact errors of the target policy's linear values. Read it in `Metric.prepare`."""
        known = known_model(self.problem)
        return known and known.model().compressed()


@dataclasses.dataclass(frozen=True)
class TwinFits:
    """One seed's two fits. Each property is traced once, when a metric first reads it.

    Attributes:
        key: The seed's key.
        template: The initial weights, which give the pytree of a vector in `paths`.
        paths: Both twins' flattened weights at every record.
        training_rows: The first twin's rows, with one outcome each.
        present: A mask of the `training_rows` that are not padding; None for all.
    """

    context: MetricContext
    key: PRNGKeyArray
    template: Any
    paths: Float[Array, "2 records d"]
    training_rows: Any
    held_out_rows: Any
    present: Bool[Array, " n"] | None = None

    @functools.cached_property
    def weights(self) -> list[Any]:
        """Each twin's weights, as a pytree whose leaves have a first axis of records."""
        unflatten = jax.vmap(functools.partial(trees.shaped_like, self.template))
        return [unflatten(path) for path in self.paths]

    @functools.cached_property
    def weight_distance(self) -> Float[Array, " records"]:
        """|w - w'|."""
        path, other_path = self.paths
        return norm(path - other_path)

    @functools.cached_property
    def comparison(self) -> TwinComparison:
        """The twins on the held-out rows. The squares of its TD errors are importance-weighted."""
        context, rows = self.context, self.held_out_rows
        result = context.model.compare_twins(self.template, self.paths, rows, context.true_values)
        errors = _weight_errors((result.td_error, result.td_error_difference), importance(rows))
        return result._replace(td_error=errors[0], td_error_difference=errors[1])

    @functools.cached_property
    def training_errors(self) -> Float[Array, "records n"]:
        """The first twin's TD errors. Their mean square is importance-weighted, without padding."""
        rows, weights = self.training_rows, importance(self.training_rows)
        if self.present is not None:
            mask = self.present / jnp.mean(self.present, dtype=rows.reward.dtype)
            weights = weighted(mask, weights)
        errors = self.context.model.td_errors_along(self.template, self.paths[0], rows)
        return _weight_errors(errors, weights)

    @functools.cached_property
    def policy_rows(self) -> Experience:
        """The held-out rows in the form that the model's policy reads."""
        context, rows = self.context, self.held_out_rows
        if (model := context.model.policy_model()) is not context.model:
            key = keys.stream(self.key, "held out")
            try:
                rows = draw_held_out(context.problem, key, context.num_held_out, model)
            except ValueError as error:
                raise ValueError(f"A policy needs observations and actions. {error}") from error
        if not has_action_values(rows):
            raise ValueError(
                "A policy chooses between the values of several actions, and these rows have only "
                "one action: give the problem action_values=True."
            )
        return rows

    @functools.cached_property
    def policy_distance(self) -> Float[Array, " records"]:
        """The action space's distance between the twins' policies, at the held-out states."""
        model, rows = self.context.model.policy_model(), self.policy_rows

        def evaluate_policy(vector: Array) -> Array:
            return policy_at_rows(model, trees.shaped_like(self.template, vector), rows)

        # `lax.map` runs the same code on both twins, so equal weights give a distance of exactly 0.
        policies = jax.lax.map(functools.partial(model.map_records, evaluate_policy), self.paths)
        return jax.vmap(get_action_space(rows).distance)(*policies)

    @functools.cached_property
    def returns(self) -> Float[Array, "2 records"]:
        """Each twin's return. Their rollouts share keys."""
        model, problem = self.context.model.policy_model(), self.context.problem
        agent = Agent(model, self.template, problem, self.policy_rows)
        key = keys.stream(self.key, "rollouts")
        return agent.measure_returns(key, self.paths, self.context.num_rollouts)


def _weight_errors(errors: Any, weights: Array | None) -> Any:
    """Scale a pytree of [records, rows] errors, so that their squares have the rows' `weights`."""
    if weights is None:
        return errors
    return jax.tree.map(lambda x: x * jnp.sqrt(weights)[None], errors)
