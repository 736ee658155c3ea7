"""The studies that `compare_bounds` runs beside `Stability`: the risks, and the removal gaps."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxstab.algorithms.brm import mean_error_product
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.transitions import outcome
from jaxstab.engine.edits import Edit
from jaxstab.engine.run import submit
from jaxstab.metrics.fits import MetricContext, TwinFits
from jaxstab.metrics.registry import METRICS
from jaxstab.models import LinearModel
from jaxstab.numerics import checks, keys
from jaxstab.numerics.record import Record, static
from jaxstab.problems.protocols import Problem, draw, draw_held_out
from jaxstab.studies.study import Coordinates, Experiment, Results
from jaxstab.studies.twins import (
    Change,
    create_run,
    draw_twins,
    mask_diverged,
    record_steps,
    with_edits,
)

CERTIFIED = "parameter_gap", "bellman_gap"


class Risks(Record):
    """Records `training_risk` and `target_risk`, the mean squared TD errors, along `step`."""

    num_samples: int = static()
    num_held_out: int = static()
    record_every: int = static()

    def __post_init__(self) -> None:
        checks.fields(self, **dict.fromkeys(vars(self), checks.integer))

    def coordinates(self, algorithm: Algorithm, problem: Problem) -> Coordinates:
        """The axes of the results."""
        step = {"step": record_steps(algorithm, self.record_every)}
        return {"training_risk": step, "target_risk": step}

    def experiment(self, algorithm: Algorithm, problem: Problem) -> Experiment:
        """One seed, as a pure function of its key."""

        def run(key: PRNGKeyArray) -> Results:
            double, every = algorithm.double_sampling, self.record_every
            data = draw(problem, keys.stream(key, "data"), self.num_samples, double=double)
            held_out = draw_held_out(problem, keys.stream(key, "held out"), self.num_held_out)
            fitted = submit(create_run(algorithm, LinearModel(), problem, data, key, every))
            risk = functools.partial(jax.vmap(mean_error_product, (0, None)), fitted.path)
            risks = {"training_risk": risk(outcome(data)), "target_risk": risk(held_out)}
            return mask_diverged(risks, fitted, record_steps(algorithm, every), held_out, {})

        return run


class Removal(Record):
    """Records, along `step`, the sum of both twins' gaps from the fit without the changed row.

    Each term is the removal gap of a random row of a random dataset. So the sum has the same
    expectation as `certify`'s bound, and costs only one fit beyond the twins. It is NaN unless
    `changed` is "data".
    """

    num_samples: int = static()
    num_held_out: int = static()
    record_every: int = static()
    changed: Change = static()

    def coordinates(self, algorithm: Algorithm, problem: Problem) -> Coordinates:
        """The axes of the results."""
        return dict.fromkeys(CERTIFIED, {"step": record_steps(algorithm, self.record_every)})  # noqa: RUF024

    def experiment(self, algorithm: Algorithm, problem: Problem) -> Experiment:
        """One seed, as a pure function of its key."""
        model, every = LinearModel(), self.record_every
        context = MetricContext(algorithm, model, problem)
        functions = {name: METRICS[name].bind(context) for name in CERTIFIED}

        def run(key: PRNGKeyArray) -> Results:
            twins = draw_twins(problem, key, self.num_samples, "data", model, double=False)
            versions = jax.tree.map(lambda x: x[jnp.array([0, 1, 0])], twins.versions)
            edits = Edit(twins.row, versions, absent=jnp.array([False, False, True]))
            first_run = create_run(algorithm, model, problem, twins.data, key, every)
            fits = with_edits(first_run, edits)
            held_out = draw_held_out(problem, keys.stream(key, "held out"), self.num_held_out)
            first, second = (
                TwinFits(context, key, first_run.start, paths, twins.data, held_out)
                for paths in (fits.path[::2], fits.path[1:])
            )
            sums = {name: measure(first) + measure(second) for name, measure in functions.items()}
            results = mask_diverged(sums, fits, record_steps(algorithm, every), held_out, {})
            if self.changed != "data":
                results |= {name: jnp.nan * x for name, x in sums.items()}
            return results

        return run
