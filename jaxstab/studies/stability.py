"""The twin-dataset experiment ("Stability and Generalisation in Batch RL", Section 5)."""

import typing
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.transitions import outcome
from jaxstab.engine.rule import needs_trajectory, takes_steps
from jaxstab.engine.run import Outcome, Run
from jaxstab.engine.schedules import OrderName, order_name
from jaxstab.metrics.errors import get_true_values
from jaxstab.metrics.fits import MetricContext, TwinFits
from jaxstab.models import Model, get_model
from jaxstab.numerics import checks, keys
from jaxstab.numerics.record import Record, optional, static
from jaxstab.numerics.solution import RUN_VARIABLES
from jaxstab.problems.fixed import NO_RATIOS
from jaxstab.problems.modeled import known_model
from jaxstab.problems.protocols import NUM_HELD_OUT, Problem, draw_held_out
from jaxstab.studies import episodes
from jaxstab.studies.metrics import Metrics, normalize_metrics, resolve_metrics
from jaxstab.studies.study import Coordinates, Experiment, Results, match_problem
from jaxstab.studies.twins import (
    Change,
    Sampling,
    create_run,
    draw_twins,
    in_two_orders,
    mask_diverged,
    on_each_version,
    record_steps,
)

_WEIGHTS = "weights", "twin_weights"
_RESERVED_NAMES = (*_WEIGHTS, *RUN_VARIABLES, "seed", "step", "feature", "algorithm")


class Stability(Record):
    """Fit two datasets that differ in one transition or episode, in the same order, and compare.

    With w and w' the two fits and delta the TD error, it records along `step`:

    - `parameter_gap`: |w - w'|.
    - `prediction_gap`: the held-out mean of |v(w) - v(w')|, at the action that was taken.
    - `bellman_gap`: the held-out mean of |delta^2(w) - delta^2(w')|.
    - `generalization_gap`: the held-out mean of delta^2(w), less its training mean.
    - `true_error`: TE(w), the l2 distance from the true values, where the problem knows them.
      Those are the target policy's, or the optimal ones for a rule whose `backup` is "max".
    - `true_error_gap`: |TE(w) - TE(w')|.

    Among the `metrics` are three for the twins' policies:

    - `policy_gap`: the held-out mean of the total variation between them, or of the distance
      between their continuous actions, as a share of the range.
    - `return`: the first twin's mean sum of rewards. It is exact and discounted where the problem
      knows its model. Otherwise it is undiscounted, from rollouts on keys that the twins share.
    - `return_gap`: the absolute difference between their returns.

    A rule without a critic, such as `BC`, has none of the gaps that read values.

    A closed-form algorithm makes no updates, so its only step is 0. A run's `status` is the worse
    of its twins'. A run that diverged keeps its records before the step `diverged_at`.
    """

    num_samples: int = static(default=100)
    """n, the number of transitions in each dataset."""
    num_held_out: int = static(default=NUM_HELD_OUT)
    """The number of held-out transitions, from the target distribution. The default of 500 is
    lowered if fixed data hold out fewer."""
    record_every: int = static(default=100)
    """The number of updates between records. The last update is always recorded."""
    changed: Change = static(default="data")
    """What differs between the twins: one transition, with both versions from the data or the
    target distribution; one episode of a trajectory; or as a control nothing, the order of draws,
    or one transition's last bits."""
    metrics: Metrics = static(default=())
    """Further curves: msve, msbe, mspbe, policy_gap, return or return_gap; in Python also
    functions, in a list or a dict."""
    keep_weights: bool = static(default=False)
    """Also record both twins' weights."""
    order: OrderName = optional(default="uniform", static=True)
    """How a rule takes the rows: by uniform draws with replacement, in passes that are each
    shuffled anew, or in passes in the order of the data."""
    sampling: Sampling = optional(default="independent", static=True)
    """Whether a dataset's rows are independent, or a trajectory of the behavior policy."""
    num_rollouts: int = optional(default=10, static=True)
    """The number of episodes whose mean is a policy's return, where the model is not known."""
    changed_fraction: float | None = optional(default=None, static=True)
    """The share of the rows, or of the episodes, that differs between the twins; by default one."""

    def __post_init__(self) -> None:
        integer = checks.integer
        checks.fields(self, num_samples=integer, num_held_out=integer, record_every=integer)
        checks.fields(self, num_rollouts=integer)
        if self.changed_fraction is not None:
            checks.fields(self, changed_fraction=checks.positive)
            checks.fields(self, changed_fraction=checks.fraction)
        checks.choice("changed", self.changed, typing.get_args(Change))
        order_name("order", self.order)
        checks.choice("sampling", self.sampling, typing.get_args(Sampling))
        checks.fields(
            self,
            metrics=lambda _, metrics: normalize_metrics(metrics, _RESERVED_NAMES),
            keep_weights=checks.flag,
        )

    def coordinates(self, algorithm: Algorithm, problem: Problem) -> Coordinates:
        """The axes of the results."""
        algorithm = match_problem(algorithm, problem)
        step: Any = {"step": record_steps(algorithm, self.record_every)}
        curves = dict.fromkeys(resolve_metrics(self.metrics), step)
        return curves | dict.fromkeys(_WEIGHTS, step | {"feature": None})

    def experiment(self, algorithm: Algorithm, problem: Problem) -> Experiment:
        """One seed, as a pure function of its key."""
        algorithm = match_problem(algorithm, problem)
        self._check_settings(algorithm, problem)
        model, metrics = get_model(algorithm), resolve_metrics(self.metrics)
        true_values = get_true_values(problem, model.backup)
        context = MetricContext(
            algorithm, model, problem, true_values, self.num_held_out, self.num_rollouts
        )
        functions = {name: metric.bind(context) for name, metric in metrics.items()}
        steps = record_steps(algorithm, self.record_every)

        def run(key: PRNGKeyArray) -> Results:
            first_run, fits, present = self._fit_twins(algorithm, model, problem, key)
            start, training = first_run.start, outcome(first_run.dataset.rows)
            held_out = draw_held_out(
                problem, keys.stream(key, "held out"), self.num_held_out, model
            )
            twins = TwinFits(context, key, start, fits.path, training, held_out, present)
            # A run fails if one of the `checked` curves is not finite.
            checked: Results = {}
            unchecked: Results = {}
            for name, function in functions.items():
                if (curve := function(twins)) is not None:
                    curve, group = curve.astype(fits.path.dtype), metrics[name].group
                    (checked if group == "default" else unchecked)[name] = curve
                    if group == "policy":
                        # An infinity is the valid return of an endless episode.
                        checked[name] = jnp.where(jnp.isinf(curve), 0, curve)
            if self.keep_weights:
                unchecked.update(zip(_WEIGHTS, fits.path, strict=True))
            accepted = jnp.where(model.accepts_rows(start, held_out), 0, jnp.nan)
            return mask_diverged(checked, fits, steps, (held_out, true_values, accepted), unchecked)

        return run

    def _fit_twins(
        self, algorithm: Algorithm, model: Model, problem: Problem, key: PRNGKeyArray
    ) -> tuple[Run, Outcome, Array | None]:
        """Return the first twin's `Run`, both fits, and `TwinFits.present`."""
        size, double, fraction = self.num_samples, algorithm.double_sampling, self.changed_fraction

        def run_on(rows: Any) -> Run:
            return create_run(algorithm, model, problem, rows, key, self.record_every, self.order)

        if self.changed == "episode":
            rows, present = episodes.draw_episode_twins(problem, key, size, model, fraction)
            first_run = run_on(jax.tree.map(lambda x: x[0], rows))
            return first_run, episodes.on_each_dataset(first_run, rows, present), present[0]
        count = None if fraction is None else max(1, round(fraction * size))
        twins = draw_twins(
            problem,
            key,
            size,
            self.changed,
            model,
            double=double,
            sampling=self.sampling,
            count=count,
        )
        first_run = run_on(twins.data)
        if self.changed != "order":
            return first_run, on_each_version(first_run, twins), None
        by_episode = self.order == "sequential" and takes_steps(algorithm)
        reordered = episodes.in_two_episode_orders if by_episode else in_two_orders
        return first_run, reordered(first_run, keys.stream(key, "other order")), None

    def _check_settings(self, algorithm: Algorithm, problem: Problem) -> None:
        """Raise if the settings conflict with each other, the algorithm or the problem."""
        reorders = self.changed == "order" and self.order == "sequential"
        if self.sampling == "independent":
            if reorders:
                raise ValueError(
                    "changed='order' gives each twin a random order of its own, and "
                    "order='sequential' has only one: use order='shuffled' or 'uniform'."
                )
            if self.changed == "episode":
                raise ValueError("changed='episode' needs episodes: use sampling='trajectory'.")
            return
        if self.changed == "episode":  # Three trajectories are indexed in 32 bits.
            checks.integer("With changed='episode', num_samples", self.num_samples, high=2**31 // 3)
        if algorithm.double_sampling:
            raise ValueError(
                f"{type(algorithm).__name__} needs two outcomes of each state, and a trajectory "
                "has one: use sampling='independent'."
            )
        if self.changed == "target":
            raise ValueError(
                "changed='target' draws a row from another distribution, which has no place in a "
                "trajectory: use changed='episode' or 'data'."
            )
        known = known_model(problem)
        if (reorders or self.changed == "episode") and known and not known.has_episodes:
            raise ValueError(
                f"changed={self.changed!r} needs episodes, and a trajectory of this "
                f"{type(problem).__name__} never ends: give it a time_limit."
            )
        if needs_trajectory(algorithm) and getattr(problem, "lacks_ratios", False):
            raise ValueError(NO_RATIOS)
