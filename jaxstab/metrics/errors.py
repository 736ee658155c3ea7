"""The true values of a problem, and the exact errors of linear weights: MSVE, MSBE and MSPBE."""

from collections.abc import Callable

import jax
from jaxtyping import Array

from jaxstab.metrics.fits import MetricContext, TwinFits
from jaxstab.models import TrueValues, require_linear
from jaxstab.models.declarations import Backup
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.protocols import provides
from jaxstab.problems.modeled import known_model
from jaxstab.problems.protocols import KnowsValues, Problem, require_action_values


def get_true_values(problem: Problem, backup: Backup) -> TrueValues | None:
    """Features and their true values, or None if unknown. For a max backup the values are Q*."""
    if not provides(problem, KnowsValues):
        return None
    features, values = problem.true_values()
    if backup != "max":
        return features, values
    if (known := known_model(problem)) is None:
        return None
    dynamics = known.dynamics()
    optimal_values = dynamics.lookahead(dynamics.values(dynamics.optimal_policy()))
    return features, optimal_values.ravel()[: len(values)]


def measure_error(error_function: Callable[[Array], Array], twins: TwinFits) -> Array:
    """The first twin's error at each record."""
    return jax.vmap(error_function)(twins.weights[0])


def build_error_function(name: str, context: MetricContext) -> Callable[[Array], Array]:
    """Return the exact error called `name`, as a function of the weights.

    For a max backup, `msve` is measured against Q*. `msbe` and `mspbe` then use the Bellman
    optimality operator, which is the Bellman operator of the policy that is greedy in the weights.
    """
    problem = context.problem
    if context.model.has_network:
        require_linear(context.algorithm, f"The metric {name}")
    if (known := known_model(problem)) is None:
        raise ValueError(
            f"The metric {name} needs a problem that knows its model, such as a FiniteMDP, "
            f"and {type(problem).__name__} does not."
        )
    if context.model.backup != "max":
        return getattr(context.exact_errors, name)
    require_action_values(problem)
    if name == "msve":
        return known.model(known.dynamics().optimal_policy()).compressed().msve
    node_weights, observations = known.observations()
    if len(node_weights) > 1:
        raise ValueError(
            f"The metric {name} does not apply to a maximum on {type(known.problem).__name__}: its "
            "states are observed with noise, and the mean of a maximum over that noise has no "
            "exact form. Use msve."
        )

    def compute_error(weights: Array) -> Array:
        values = matmul(observations[0], weights.reshape(-1, observations.shape[-1]).T)
        greedy = jax.nn.one_hot(values.argmax(1), values.shape[1], dtype=values.dtype)
        return getattr(known.model(greedy), name)(weights)

    return compute_error
