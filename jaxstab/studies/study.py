"""What a sweep asks of a study, and what the studies share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxstab.algorithms.matching import match_actions
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.models.declarations import takes_either_action
from jaxstab.numerics.solution import Solution, is_complete
from jaxstab.problems.acting import get_box
from jaxstab.problems.fixed import require_policy
from jaxstab.problems.protocols import Problem

Results = dict[str, Array]
Arrays = dict[str, np.ndarray]
Experiment = Callable[[PRNGKeyArray], Results]
Coordinates = Mapping[str, Mapping[str, np.ndarray | None]]


class Study(Protocol):
    """One seed of an experiment."""

    def experiment(self, algorithm: Algorithm, problem: Problem) -> Experiment:
        """Do the work that all seeds share, and return a pure function of one seed's key."""
        ...

    def coordinates(self, algorithm: Algorithm, problem: Problem) -> Coordinates:
        """Map each result that is not a scalar to its axes' labels; None numbers them from 0."""
        ...


def match_problem(algorithm: Any, problem: Any) -> Any:
    """`match_actions` for a problem's actions. Raise if the problem lacks a policy to evaluate."""
    if takes_either_action(algorithm):
        return match_actions(algorithm, get_box(problem) is not None)
    require_policy(problem, algorithm)
    return algorithm


@functools.singledispatch
def refine_results(study: Study, problem: Problem, results: Arrays) -> Arrays:
    """Recompute some of one grid point's results more precisely on the host, and return those.

    A study opts in by registering an implementation for its class.
    """
    return {}


def get_eigenvalue_results(solution: Solution) -> Results:
    """The extreme eigenvalues and condition number of a closed form's matrix, where reported."""
    names = "min_eigenvalue", "max_eigenvalue", "condition_number"
    return {name: value for name in names if (value := getattr(solution, name)) is not None}


def get_worst_status(status: Array) -> Array:
    """The highest of these codes, where a failure outranks `OUT_OF_RANGE`."""
    failure = jnp.max(jnp.where(is_complete(status), 0, status))
    return jnp.where(failure > 0, failure, jnp.max(status)).astype(jnp.int8)


def get_status_results(solution: Solution, status: Array | None = None) -> Results:
    """The results that say how a fit ended: its status, bad data, and any projection.

    Several stacked fits are reduced to the worst. `status` overrides that of `solution`.
    """
    results = {"status": get_worst_status(solution.status if status is None else status)}
    if solution.finite_data is not None:
        results["bad_data"] = ~jnp.all(solution.finite_data)
    if solution.projected is not None and solution.radius is not None:
        results["projected"] = jnp.max(solution.projected)
        results["projection_radius"] = jnp.max(solution.radius)
    return results


def mask_failed(results: Results, *, where: Array) -> Results:
    """The results, with NaN where a run has failed."""
    return {name: jnp.where(where, jnp.nan, value) for name, value in results.items()}
