"""How close a fit on n samples comes to the least true Bellman residual."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxstab.algorithms.brm import mean_error_product
from jaxstab.algorithms.fit import fit
from jaxstab.algorithms.least_squares import is_least_squares
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.models import require_linear
from jaxstab.numerics import checks, keys
from jaxstab.numerics.record import Record, static
from jaxstab.numerics.solution import Status
from jaxstab.problems.counted import draw_counted, is_counting_cost_effective
from jaxstab.problems.generative import draw_states
from jaxstab.problems.modeled import known_model
from jaxstab.problems.protocols import Problem, draw, initial_weights
from jaxstab.studies.study import (
    Coordinates,
    Experiment,
    Results,
    get_eigenvalue_results,
    get_status_results,
    mask_failed,
)


class BellmanResidual(Record):
    """Fit one double-sampled dataset and score the fit f. Sweep `num_samples` to see the rates.

    It records `empirical_residual`, which is B_n(f), the `status`, and a closed-form solve's
    eigenvalues and condition number. Where the problem's model is known it adds:

    - `residual`: B(f).
    - `residual_gap`: |B(f) - B_n(f)|.
    - `excess_residual`: B(f) - inf B.
    - `value_error`: ||f - V^pi||, in the data distribution's norm.
    """

    num_samples: int = static(default=1000)
    """n, the number of states, each with two outcomes."""

    def __post_init__(self) -> None:
        checks.fields(self, num_samples=checks.integer)

    def coordinates(self, algorithm: Algorithm, problem: Problem) -> Coordinates:
        """Every result is a scalar."""
        return {}

    def experiment(self, algorithm: Algorithm, problem: Problem) -> Experiment:
        """One seed, as a pure function of its key."""
        require_linear(algorithm, "BellmanResidual")
        known = known_model(problem)
        model = None if known is None else known.model()
        best = None if model is None else model.residual_minimizer()

        def run(key: PRNGKeyArray) -> Results:
            data_key, size = keys.stream(key, "data"), self.num_samples
            worth_counting = known and is_counting_cost_effective(known, size, double=True)
            if known and worth_counting and is_least_squares(algorithm):
                states = draw_states(known.problem, data_key, size)
                counted = draw_counted(known, data_key, states, double=True, every_action=False)
                pairs = counted(known.problem.action_probabilities)
            else:
                pairs = draw(problem, data_key, size, double=True)
            start = initial_weights(problem, pairs)
            solution = fit(algorithm, pairs, key=keys.stream(key, "order"), initial_weights=start)
            weights = solution.weights
            results = {"empirical_residual": mean_error_product(weights, pairs)}
            if model is not None and best is not None:
                results["residual"] = model.msbe(weights)
                results["residual_gap"] = jnp.abs(
                    results["residual"] - results["empirical_residual"]
                )
                results["excess_residual"] = model.excess_residual(weights, best)
                results["value_error"] = jnp.sqrt(model.msve(weights))
            results = mask_failed(results, where=solution.status == Status.DIVERGED)
            return results | get_eigenvalue_results(solution) | get_status_results(solution)

        return run
