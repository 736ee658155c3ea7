"""A search for the changed transition and the test point that show the most instability."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.transitions import (
    Transitions,
    check_transitions,
    importance,
    td_error,
    td_features,
)
from jaxstab.engine.edits import Dataset
from jaxstab.engine.rule import Rule, takes_steps
from jaxstab.engine.run import Outcome, Run, submit
from jaxstab.engine.schedules import Schedule
from jaxstab.models import LinearModel, require_linear
from jaxstab.numerics import checks, keys
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.projections import norm
from jaxstab.numerics.record import Record, static
from jaxstab.numerics.solution import is_complete
from jaxstab.problems.fixed import FixedRows
from jaxstab.problems.modeled import known_model
from jaxstab.problems.protocols import Problem, draw, initial_weights
from jaxstab.studies.study import Coordinates, Experiment, Results, mask_failed
from jaxstab.studies.twins import mask_diverged, record_steps


class WorstCase(Record):
    """Estimate the uniform stability of an `Iterative` rule from below.

    Each seed draws a dataset and a pool of points from the problem's support. It tries every pair
    of a few far-apart candidates as the two versions of one transition, and every point as the test
    point z, and keeps the triple with the largest gap in the final loss. That is scored on fresh
    orders of draws, so that the search does not bias the score. It records along `step`:

    - `worst_bellman_gap`: the mean over orders of |delta^2(w; z) - delta^2(w'; z)|.
    - `worst_parameter_gap`: the mean of |w - w'|, for the same two versions.

    Along `role` it records the triple: `worst_features`, `worst_reward`, `worst_discount` and
    `worst_next_features`.
    """

    num_samples: int = static(default=100)
    """n, the number of transitions in each dataset."""
    num_points: int = static(default=512)
    """The size of the pool of transitions that is searched."""
    num_candidates: int = static(default=12)
    """How many points of the pool are tried as the changed transition."""
    num_search_orders: int = static(default=8)
    """The number of orders of draws on which the candidates are tried."""
    num_orders: int = static(default=32)
    """The number of fresh orders on which the worst triple is scored."""
    record_every: int = static(default=100)
    """The number of updates between records. The last update is always recorded."""

    def __post_init__(self) -> None:
        checks.fields(self, **dict.fromkeys(vars(self), checks.integer))
        checks.fields(
            self, num_candidates=functools.partial(checks.integer, low=2, high=self.num_points)
        )

    def coordinates(self, algorithm: Algorithm, problem: Problem) -> Coordinates:
        """The axes of the results."""
        step = {"step": record_steps(algorithm, self.record_every)}
        role = {"role": np.array(["original", "replacement", "test"])}
        vectors = {**role, "feature": None}
        return (
            dict.fromkeys(("worst_bellman_gap", "worst_parameter_gap"), step)
            | dict.fromkeys(("worst_reward", "worst_discount"), role)
            | dict.fromkeys(("worst_features", "worst_next_features"), vectors)
        )

    def experiment(self, algorithm: Algorithm, problem: Problem) -> Experiment:
        """One seed, as a pure function of its key."""
        require_linear(algorithm, "WorstCase")
        if algorithm.double_sampling or not takes_steps(algorithm):
            raise ValueError(
                "Uniform stability is studied here for FittedSARSA and other rules that step "
                f"through single transitions, got {type(algorithm).__name__}."
            )
        rule, every = algorithm, self.record_every

        def run(key: PRNGKeyArray) -> Results:
            data = _without_ratios(
                draw(problem, keys.stream(key, "data"), self.num_samples, double=False)
            )
            pool = self._pool(keys.stream(key, "pool"), problem)
            start = initial_weights(problem, data)

            def fits(name: str, count: int, versions: Array) -> tuple[Outcome, Array]:
                one = functools.partial(_fits, rule, data, start, _rows(pool, versions), every)
                return jax.lax.map(one, jax.random.split(keys.stream(key, name), count))

            pilot = fits("pilot", 1, jnp.arange(2))[0].path[0, 0, -1]
            pushes = td_error(pilot, pilot, pool)[:, None] * pool.features
            candidates = _far_apart(pushes, self.num_candidates)
            tried, shares = fits("search", self.num_search_orders, candidates)
            final = tried.path[:, :, -1]
            scores = jnp.mean(
                shares[:, None, None, None] * _loss_gaps(final[:, :, None], final[:, None], pool), 0
            )
            first, second, test = jnp.unravel_index(jnp.argmax(scores), scores.shape)
            chosen = jnp.stack([candidates[first], candidates[second], test.astype(jnp.int32)])

            scored, shares = fits("score", self.num_orders, chosen[:2])
            one, other = scored.path[:, 0], scored.path[:, 1]
            gaps = {
                "worst_bellman_gap": _loss_gaps(one, other, _rows(pool, chosen[2:]))[..., 0],
                "worst_parameter_gap": norm(one - other),
            }
            results = {name: jnp.mean(shares[:, None] * gap, 0) for name, gap in gaps.items()}
            results = mask_diverged(results, scored, record_steps(algorithm, every), pool, {})
            points = {f"worst_{name}": x for name, x in vars(_rows(pool, chosen)).items()}
            return results | mask_failed(points, where=~is_complete(results["status"]))

        return run

    def _pool(self, key: PRNGKeyArray, problem: Problem) -> Transitions:
        if known := known_model(problem):
            return check_transitions(known.sample_support(key, self.num_points))
        most = problem.num_training if isinstance(problem, FixedRows) else self.num_points
        return _without_ratios(draw(problem, key, min(self.num_points, most), double=False))


def _without_ratios(rows: Transitions) -> Transitions:
    """Drop the ratios, which one-step updates of action values ignore. Raise if they matter."""
    if importance(rows) is not None:
        raise ValueError(
            "Uniform stability is studied here for rows without ratios, and these are of state "
            "values under a behavior policy: use behavior_policy=None."
        )
    return dataclasses.replace(rows, ratio=None, action_values=False)


def _fits(
    rule: Rule,
    data: Transitions,
    start: Array,
    versions: Transitions,
    every: int,
    key: PRNGKeyArray,
) -> tuple[Outcome, Float[Array, ""]]:
    """Return each version's fit on one order of draws, and that order's importance weight.

    An order that never draws the changed transition shows no gap, and most orders are like that
    when there are more rows, n, than draws, T. So the transition is swapped into the row that a
    random draw reads. That makes an order which reads it h times h n / T times as likely, and the
    weight undoes this.
    """
    order = Schedule(key=key).order(rule, len(data.reward))
    size, count = len(data.reward), order.size
    row = order.ravel()[keys.indices(keys.stream(key, "update"), 1, count)[0]]

    def fit(version: Transitions) -> Outcome:
        changed = jax.tree.map(lambda x, new: x.at[0].set(x[row]).at[row].set(new), data, version)
        schedule = Schedule(given=order)
        return submit(Run(rule, LinearModel(), Dataset(changed), start, schedule, key, None, every))

    return jax.vmap(fit)(versions), count / size / jnp.sum(order == row).astype(start.dtype)


def _loss_gaps(weights: Array, other: Array, points: Transitions) -> Float[Array, "*n points"]:
    """|delta^2(w) - delta^2(w')| at each point, from w - w' so that no digits cancel."""
    rows = td_features(points).T
    total = matmul(weights + other, rows)
    return jnp.abs(
        matmul(weights - other, rows) * (total - 2 * jnp.broadcast_to(points.reward, total.shape))
    )


def _far_apart(vectors: Float[Array, "m d"], count: int) -> Int[Array, " count"]:
    """Pick `count` indices by farthest-point sampling, starting from the longest vector."""

    def choose(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        index, nearest = carry
        nearest = jnp.minimum(nearest, jnp.linalg.norm(vectors - vectors[index][None], axis=1))
        return (jnp.argmax(nearest), nearest), index

    lengths = jnp.linalg.norm(vectors, axis=1)
    start = jnp.argmax(lengths), jnp.full_like(lengths, jnp.inf)
    return jax.lax.scan(choose, start, length=count)[1].astype(jnp.int32)


def _rows(data: Transitions, index: Array) -> Transitions:
    return jax.tree.map(lambda x: x[index], data)
