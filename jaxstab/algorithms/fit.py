"""`fit`, the pure function that runs any algorithm on one dataset."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from jaxstab.algorithms.least_squares import is_closed_form
from jaxstab.algorithms.matching import match_actions
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.action_spaces import is_continuous
from jaxstab.data.experience import Experience, as_transitions, check_experience
from jaxstab.data.transitions import Batch, DoubleSample, check_order, check_transitions, outcome
from jaxstab.engine.backends.choice import backend_name
from jaxstab.engine.edits import Dataset
from jaxstab.engine.rule import takes_steps
from jaxstab.engine.run import Run, submit_jitted
from jaxstab.engine.schedules import OrderName, Schedule, check_trajectory, order_name, order_shape
from jaxstab.engine.statistics import adopt_statistics
from jaxstab.models import Model, get_model, get_model_for_data
from jaxstab.numerics import checks, trees
from jaxstab.numerics.context import current
from jaxstab.numerics.parameters import unmark_collections
from jaxstab.numerics.protocols import check_part
from jaxstab.numerics.solution import Solution, attach_backend


def fit(
    algorithm: Algorithm,
    data: Batch | Experience,
    *,
    key: PRNGKeyArray | None = None,
    initial_weights: Any = None,
    order: OrderName | ArrayLike | None = None,
    record_every: int | None = None,
    backend: str = "auto",
) -> Solution:
    """Fit a value function to a batch of data. Safe under `jit`, `vmap` and `grad`.

    Args:
        algorithm: A closed-form solver such as `LSTD`, or an `Iterative` rule such as `TD`.
        data: The batch, whose float type the result follows. An algorithm that needs one outcome
            takes the first of a `DoubleSample`.
        key: The random key for a rule's order, a network's initial weights, and each step's key.
        initial_weights: Where a rule starts; by default at zero, or at a network's `init`.
        order: How a rule takes the rows: "uniform", the default, draws them with replacement;
            "shuffled" passes over them again and again, each time in a new random order; and
            "sequential" passes over them in the order given. Or give the row of each update:
            [num_updates], or [num_updates, batch_size] for minibatches.
        record_every: Keep the weights in `path` at this interval of updates, and after the last.
        backend: The loop that makes a rule's updates; "scan" is the reference implementation.

    >>> import jaxstab as js
    >>> loop = js.Transitions(features=[[1.0]], reward=[1.0], discount=[0.5], next_features=[[1.0]])
    >>> js.fit(js.LSTD(), loop)
    Solution(OK: The fit succeeded. weights=[2.])
    >>> js.fit(js.TD(1.0, num_updates=3), loop, order="sequential", record_every=1).path.tolist()
    [[1.0], [1.5], [1.75]]
    """
    algorithm, model, data, start = prepare_fit(algorithm, data, key, initial_weights)
    schedule, valid = check_schedule(algorithm, order, key, len(data.reward))
    check_trajectory(algorithm, data, schedule if valid is None else Schedule(given=order))
    if valid is not None:
        blanked = [jnp.where(valid, x, jnp.nan) for x in trees.parameters(start)]
        start = trees.replace_parameters(start, blanked)
    every = None if record_every is None else checks.integer("record_every", record_every)
    tuning = current()
    if backend_name(backend) != "auto":
        tuning = dataclasses.replace(tuning, backend=backend)
    run = Run(algorithm, model, Dataset(data), start, schedule, key, None, every, tuning)
    result = submit_jitted(run)
    solution = dataclasses.replace(result.solution, path=None if every is None else result.path)
    restore = unmark_collections if checks.is_traced(solution.weights) else trees.with_python_values
    solution = dataclasses.replace(solution, weights=restore(solution.weights))
    return attach_backend(solution, result.backend, result.fallback)


def prepare_fit(
    algorithm: Algorithm, data: Any, key: PRNGKeyArray | None, initial_weights: Any
) -> tuple[Algorithm, Model, Any, Any]:
    """Check `fit`'s arguments, and return the algorithm, its model, data and initial weights."""
    check_part("algorithm", algorithm)
    algorithm = checks.wide_ints_as_floats(match_actions(algorithm, is_continuous(data)))
    linear = not get_model(algorithm).reads_experience and _is_array(initial_weights)
    data = convert_data(algorithm, data, linear=linear)
    model = get_model_for_data(algorithm, data)
    start = model.initialize(key, data, initial_weights)
    return algorithm, model, data, adopt_statistics(algorithm, model, start, data)


def convert_data(algorithm: Algorithm, data: Any, *, linear: bool) -> Any:
    """Check the data, and convert them to the form that the algorithm takes.

    If `linear`, `Experience` becomes `Transitions`.
    """
    name = type(algorithm).__name__
    if isinstance(data, Experience):
        data = check_experience(data)
        if is_continuous(data) and not (linear or get_model(algorithm).reads_experience):
            return data
        if not linear:
            return get_model(algorithm).policy_model().convert_rows(data)
        data = as_transitions(data)
    else:
        data = check_transitions(data)
    if get_model(algorithm).reads_experience:
        raise TypeError(
            f"With a network or a maximum, {name} needs Experience, which keeps the observations "
            f"and the actions, but got {type(data).__name__}."
        )
    if algorithm.double_sampling and not isinstance(data, DoubleSample):
        raise TypeError(
            f"{name} needs a DoubleSample, with two independent outcomes of each state, but got "
            "single transitions: use LSTD or TD, or BiasedBRM if its bias is acceptable."
        )
    return data if algorithm.double_sampling else outcome(data)


def check_schedule(
    algorithm: Algorithm, order: OrderName | ArrayLike | None, key: PRNGKeyArray | None, size: int
) -> tuple[Schedule, Bool[Array, ""] | None]:
    """Return the schedule that `order` asks for, and whether its row indices are in range.

    The second result is None unless `order` is an array of indices.
    """
    if order is None or isinstance(order, str):
        return create_named_schedule(algorithm, "uniform" if order is None else order, key), None
    if not takes_steps(algorithm):
        raise ValueError(
            f"order is for a rule that takes steps, and {type(algorithm).__name__} has a solve() "
            "of its own."
        )
    draws, valid = check_order(order, size)
    shape = order_shape(algorithm)
    if draws.shape not in (shape, (algorithm.num_updates, algorithm.batch_size)):
        raise ValueError(
            f"order must have shape {shape}, for num_updates={algorithm.num_updates} and "
            f"batch_size={algorithm.batch_size}, got {draws.shape}."
        )
    return Schedule(given=draws.reshape(shape)), valid


def create_named_schedule(algorithm: object, name: Any, key: PRNGKeyArray | None) -> Schedule:
    """The schedule called `name`. The built-in closed forms accept any order, and ignore it."""
    reached = takes_steps(algorithm) or is_closed_form(algorithm)
    if order_name("order", name) != "uniform" and not reached:
        raise ValueError(
            f"order={name!r} cannot reach the updates of {type(algorithm).__name__}, which has a "
            "solve() of its own."
        )
    return Schedule(name, key)


def _is_array(weights: Any) -> bool:
    """Whether these could be linear weights, as opposed to the pytree of a user's network."""
    numbers = isinstance(weights, list | tuple) and all(map(jnp.isscalar, weights))
    return weights is None or numbers or hasattr(weights, "shape")
