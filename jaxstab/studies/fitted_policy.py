"""`FittedPolicy`: the policy of a fit, as a function of raw observations."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxstab.algorithms.matching import match_actions
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.data.action_spaces import Box, count_actions, format_bounds
from jaxstab.data.experience import Experience, check_experience
from jaxstab.data.observation_transforms import parse_ids
from jaxstab.engine.statistics import adopt_statistics
from jaxstab.models import Model, get_model
from jaxstab.models.declarations import takes_continuous_actions, takes_either_action
from jaxstab.models.policies import match_observations
from jaxstab.numerics import checks, keys, trees
from jaxstab.numerics.description import SWEPT, describe
from jaxstab.numerics.keys import HostStream
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.parameters import is_float, trained
from jaxstab.numerics.protocols import check_part
from jaxstab.numerics.solution import Solution, Status
from jaxstab.problems import acting
from jaxstab.problems.protocols import Problem, draw


@jax.jit
def _policy(model: Model, box: Box | None, *arguments: Any) -> Array:
    result = model.policy(*arguments)
    return result if box is None else box.unscale(result)


class FittedPolicy:
    """The policy whose return `Stability` measures, to run in an environment or to `evaluate`.

    It is greedy in the fitted values, or for a rule with an `actor` that network's softmax, or
    for continuous actions its tanh. It takes observations and gives actions in the units of the
    simulator or the log.

    Args:
        algorithm: The algorithm that was fitted.
        weights: What `fit` returned, or its `weights`. Or one run of a sweep that kept its
            weights, as in `runs.sel(seed=0)`; its last record is used unless you select a step.
        problem: The problem that the rows came from, or else the `Experience` itself.
        seed: The seed for sampling actions from an actor's probabilities.

    Attributes:
        weights: The fitted weights, as the pytree that the network takes.
        actions: What the environment or the log calls each action; None if they are continuous.

    >>> import jaxstab as js
    >>> rows = js.Experience([[1.0]] * 2, [0, 1], [0, 1], [0, 0], [[1.0]] * 2, [[0.5, 0.5]] * 2)
    >>> policy = js.FittedPolicy(js.LSTD(), js.fit(js.LSTD(), rows), rows)
    >>> policy([1.0]), policy([1.0], legal=[True, False])
    (1, 0)
    """

    def __init__(
        self, algorithm: Algorithm, weights: Any, problem: Problem | Experience, *, seed: int = 0
    ) -> None:
        check_part("algorithm", algorithm)
        may_be_continuous = takes_either_action(algorithm) or takes_continuous_actions(algorithm)
        self._box = acting.get_box(problem) if may_be_continuous else None
        algorithm = match_actions(algorithm, self._box is not None)
        self._model, self._problem = get_model(algorithm).policy_model(), problem
        self._transform = acting.get_observation_transform(problem)
        self._linear = not self._model.has_network
        self._random = HostStream.RULE_OR_ACTIONS.generator(checks.integer("seed", seed, 0))
        key = None
        if isinstance(weights, Solution):
            if Status(int(weights.status)) is Status.DIVERGED:
                raise ValueError(f"The fit has no policy. {weights.message}")
            weights = weights.weights
        elif hasattr(weights, "data_vars"):
            weights, key = _read_run(weights, problem)
        is_array = isinstance(weights, np.ndarray | jax.Array) or hasattr(weights, "dims")
        rows = self._draw_example_rows(weights if is_array else None)
        if is_array:
            weights = self._rebuild_weights(algorithm, weights, key, rows)
        self._weights = self._model.initialize(None, rows, weights)
        self._trained_on = rows.observation
        self._masked = rows.legal is not None or rows.next_legal is not None
        self._masks = getattr(problem, "get_legal_actions_by_state", lambda: None)()
        self.weights = trees.with_python_values(self._weights)
        self.actions: Any = None if self._box else acting.action_names(problem, count_actions(rows))

    def __call__(self, observation: Any, legal: ArrayLike | None = None) -> Any:
        """An action for one raw observation, drawn from its `probabilities`.

        A continuous action is an array of k numbers, and then this is safe under `jit` and `vmap`.
        """
        if self._box:
            if legal is not None:
                raise ValueError("legal is for discrete actions.")
            action = compute_policy(self, self._as_batch(observation))[0]
            return action if checks.is_traced(action) else np.array(action)
        probabilities = np.asarray(self.probabilities(observation, legal), float)
        if not np.isfinite(probabilities).all():
            raise ValueError(f"The policy is NaN at the observation {observation!r}.")
        index = self._random.choice(len(probabilities), p=probabilities / probabilities.sum())
        if getattr(self._problem, "combines_actions", False):
            return parse_ids(np.array(self.actions))[index]
        return self.actions[index]

    def probabilities(
        self, observation: Any, legal: ArrayLike | None = None
    ) -> Float[Array, " actions"]:
        """The probability of each of `actions` at a raw observation. Safe under `jit` and `vmap`.

        Args:
            legal: Whether each action is allowed. A policy that was fitted with masks needs it,
                unless they came from a log whose states are ids.
        """
        if self._box:
            raise ValueError("These actions are continuous: call the policy itself for one.")
        mask = None if legal is None else self._check_mask(legal)
        return compute_policy(self, self._as_batch(observation), mask)[0]

    def _as_batch(self, observation: Any) -> Any:
        if hasattr(self._trained_on, "shape"):
            return _as_batch(observation)
        return jax.tree.map(lambda _, x: _as_batch(x), self._trained_on, observation)

    def _check_mask(self, legal: ArrayLike) -> Array:
        mask = checks.real("legal", legal)
        if mask.shape != (len(self.actions),):
            raise ValueError(f"legal must have shape ({len(self.actions)},), got {mask.shape}.")
        checks.every("legal", mask, "true or false", lambda x: np.isin(x, (0, 1)))
        if not checks.is_traced(mask) and not mask.any():
            raise ValueError("legal allows no action.")
        return jnp.asarray(mask == 1)[None]

    def _rebuild_weights(
        self, rule: Any, array: Any, key: PRNGKeyArray | None, rows: Experience
    ) -> Any:
        """Rebuild the network's pytree of weights from one record of its parameters.

        `key` is the run's key, from which any arrays that are not trained are drawn again.
        """

        def initialize(key: PRNGKeyArray | None) -> Any:
            return adopt_statistics(rule, self._model, self._model.initialize(key, rows), rows)

        like = initialize(key)
        if hasattr(like, "shape") and like.shape == array.shape:
            return _extract_weight_vector(np.ravel(array)).reshape(like.shape)
        vector: Any = _extract_weight_vector(array)
        if len(vector) != (size := len(trees.flat(like))):
            raise ValueError(
                f"weights has {len(vector):,} numbers, and the algorithm fits {size:,} here."
            )
        vector = jnp.asarray(vector, trees.float_type(like))
        result = trees.shaped_like(like, vector)
        if key is None and not all(trained(like)):
            other = trees.shaped_like(initialize(jax.random.key(1)), vector)
            pairs = zip(*map(jax.tree.leaves, (result, other)), strict=True)
            if not all(np.array_equal(x, y) for x, y in pairs if is_float(x)):
                raise ValueError(
                    "This network has random arrays that are not trained, which a vector of "
                    "weights lacks: pass the run itself, as in runs.sel(seed=0), or the fit."
                )
        return trees.with_python_values(result)

    def _draw_example_rows(self, vector: Any) -> Experience:
        """Rows in the form of the training data, as a template for observations and actions."""
        if isinstance(self._problem, Experience):
            return self._model.convert_rows(check_experience(self._problem))
        check_part("problem", self._problem)
        key = jax.random.key(0)
        rows = draw(self._problem, key, 1, double=False, model=self._model)
        # On a log, a sweep adds an intercept for linear values, and `problem.sample` does not. The
        # number of weights tells which of the two they were fitted to.
        if self._linear and vector is not None and self._transform.intercept:
            plain: Any = self._problem.sample(key, 1)
            if np.sum(~np.isnan(np.asarray(vector))) == plain.observation.size * count_actions(
                plain
            ):
                self._linear, rows = False, plain
        return rows


def compute_policy(
    policy: FittedPolicy, observations: Any, legal: Array | None = None, names: Sequence[str] = ()
) -> Array:
    """The probabilities, or continuous actions, at raw observations. `names` are their columns'."""
    columns = policy._transform.columns or ()
    if (
        len(columns) > 1
        and set(names) == set(columns)
        and np.shape(observations)[1:] == (len(columns),)
    ):
        observations = observations[:, [names.index(name) for name in columns]]
    seen = policy._transform.apply(observations, linear=policy._linear)
    if legal is None and policy._masks is not None:
        legal = matmul(seen, (~policy._masks).astype(seen.dtype)) == 0
    if legal is None and policy._masked:
        raise ValueError(
            "This policy was fitted with masks of legal actions, so it needs one for each "
            "observation: call it as policy(observation, legal), or wrap that in a function."
        )
    seen = match_observations(seen, policy._trained_on)
    return _policy(policy._model, policy._box, policy._weights, seen, legal)


def _as_batch(observation: Any) -> Any:
    if isinstance(observation, Mapping):  # Unlike `jax.tree.map`, this keeps the order of the keys.
        return {key: _as_batch(part) for key, part in observation.items()}
    return (jnp if checks.is_traced(observation) else np).asarray(observation)[None]


def _read_run(run: Any, problem: object) -> tuple[Any, PRNGKeyArray | None]:
    """Return the last weights that one run of a sweep kept, and its key if the seed is known."""
    if "weights" not in run:
        raise ValueError("This sweep kept no weights: give it Stability(keep_weights=True).")
    weights = run["weights"]
    if weights.dims == ("step", "feature"):
        if run["status"] == Status.DIVERGED:
            raise ValueError("That run diverged: select a step before its diverged_at.")
        weights = weights.dropna("step", how="all").isel(step=-1)
    _extract_weight_vector(weights)
    config = json.loads(run.attrs["configuration"])
    if difference := _find_difference(run, config, problem):
        raise ValueError(f"problem must be the sweep's own, which encodes its data: {difference}.")
    if "seed" not in run.coords:
        return weights, None
    return weights, keys.seed_key(config["root_seed"], int(run["seed"]))


def _find_difference(run: Any, config: dict[str, Any], problem: object) -> str | None:
    """Say how `problem` would encode observations otherwise than the sweep of `run` did."""
    swept, name = config["problem"], type(problem).__name__
    stored = json.loads(run.attrs.get("observation_transform", "null"))
    if swept == SWEPT:
        if "problem" not in run.coords:
            return "this run has no label on the axis problem, so select it without drop=True"
        label = str(run["problem"].item())
        swept, stored = config["over"]["problem"][label], (stored or {}).get(label)
    is_log, bounds = swept["class"] == "FixedLog", swept.get("action_bounds")
    box = acting.get_box(problem) if bounds else None
    if box and not _are_close([box.low.tolist(), box.high.tolist()], bounds):
        return f"its action_bounds were {format_bounds(bounds)}"
    if isinstance(problem, Experience) and not is_log:
        return None
    if swept["class"] != name:
        return (
            f"that was a {swept['class'].replace('FixedLog', 'FixedData from a log')}, got {name}"
        )
    if is_log and stored:
        transform = json.dumps(acting.get_observation_transform(problem).to_dict())
        same = _are_close(json.loads(transform), stored)
        return None if same else "this one has another scaling or coding of the log's states"
    given = json.loads(json.dumps(describe(problem)))
    for field in ("data",) if is_log else ("features", "degree"):
        allowed = [swept.get(field)]
        if allowed == [SWEPT]:
            axis = field if field in config["over"] else f"problem.{field}"
            allowed = config["over"][axis]
            # A run keeps the label of its point on each axis, unless the user dropped it.
            if axis in run.coords and run[axis].dtype.kind in "iuf":
                allowed = [run[axis].item()]
        if field in swept and given.get(field) not in allowed:
            return f"this one differs in its {field}"
    return None


def _are_close(first: Any, second: Any) -> bool:
    """Whether two values from JSON are equal, up to the rounding of a log saved as text."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=False)
    return len({jax.tree.structure(first), jax.tree.structure(second)}) == 1 and all(
        x == y or (type(x) is type(y) is float and math.isclose(x, y, rel_tol=1e-5, abs_tol=1e-7))
        for x, y in pairs
    )


def _extract_weight_vector(weights: Any) -> np.ndarray:
    """One run's weight vector, without the NaN that pads it to a sweep's largest network."""
    vector = np.asarray(weights)
    if vector.ndim != 1:
        raise ValueError(
            f"weights must be those of one run, and they have the axes "
            f"{getattr(weights, 'dims', vector.shape)}: select them, as in "
            "runs.sel(seed=0)."
        )
    vector = vector[: len(vector) - np.argmax(~np.isnan(vector[::-1]))]
    if not np.isfinite(vector).all():
        raise ValueError(
            "weights are not finite: that run had diverged, or ended before that step."
        )
    return vector
