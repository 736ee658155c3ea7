"""`evaluate`: one policy's value from a log."""

from typing import Any

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.features import Features
from jaxstab.log_io.options import reads_log
from jaxstab.ope.estimand import StartLike
from jaxstab.ope.estimators import fitting
from jaxstab.ope.inputs import LogLike, limit_to_task_length, read_inputs
from jaxstab.ope.policies.policy import PolicyLike
from jaxstab.ope.results.evaluation import Evaluation
from jaxstab.ope.verdict.assess import assess
from jaxstab.ope.verdict.intervals import Bootstrap


@reads_log
def evaluate(
    log: LogLike,
    *,
    discount: float,
    policy: PolicyLike,
    horizon: int | None = None,
    start: StartLike | None = None,
    algorithm: Algorithm | None = None,
    features: Features | None = None,
    num_resamples: int = 200,
    seed: int = 0,
    **options: Any,
) -> Evaluation:
    """Estimate a policy's value from logged transitions, with an interval and a verdict.

    Args:
        log: A file, a directory, a DataFrame, a dict of arrays or a list of records, with at most
            20 million rows.
        discount: Gamma, from 0 to 1.
        policy: "uniform"; "logged"; a CSV file or DataFrame with the columns state, action and,
            unless it is deterministic, probability; a list of the log's columns that hold each
            row's probabilities or its action; or a dict, an array or a function that gives each
            state an action or probabilities.
        horizon: Count only this many steps.
        start: What to average over, in place of the episodes' first states: "uniform"; for ids,
            weights as a dict, an array or a table of state and probability; or numeric states.
        algorithm: `LSTD()` by default, `BRM()`, or a rule such as `FittedSARSA(...)` or your own.
        features: `OneHot()` for a table, a basis such as `Polynomial(2)`, or a JAX function of one
            state. By default a table for ids, and a polynomial for numeric states.
        num_resamples: How many bootstrap resamples.
        seed: Seeds the resamples, the held-out split and a rule's draws.
        **options: How to read the log.

    >>> log = {"s": ["x", "y", "x"], "a": [0, 0, 0], "r": [1, 4, 1], "done": [0, 1, 1]}
    >>> result = evaluate(log, discount=0.5, policy="logged")
    >>> result.value, result.influence.tolist()
    (2.0, [-1.0, -1.0, 1.0])
    """
    algorithm = fitting.resolve_algorithm(algorithm, horizon)
    bootstrap = Bootstrap.checked(num_resamples, seed)
    inputs = read_inputs(
        log,
        [policy],
        discount,
        horizon=horizon,
        start=start,
        features=features,
        **options,
    )
    inputs = limit_to_task_length(inputs, fitting.takes_horizon(algorithm))
    (decoded,) = inputs.policies
    kept, notes = inputs.kept(decoded)
    fitted = fitting.fit(inputs.estimand, kept, decoded, algorithm, features, bootstrap.seed)
    return assess(fitted, inputs.reading, notes, bootstrap)
