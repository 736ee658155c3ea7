"""What a fitted policy needs to act in a problem: a simulator, observations and action names."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxstab.data import action_spaces
from jaxstab.data.action_spaces import Box, Discrete
from jaxstab.data.observation_transforms import ObservationTransform
from jaxstab.numerics.record import Record
from jaxstab.problems import classic, episodic, simulator
from jaxstab.problems.classic import ClassicControl
from jaxstab.problems.episodic import Simulated
from jaxstab.problems.fixed import FixedRows, get_fitted_transform
from jaxstab.problems.generative import GenerativeModel
from jaxstab.problems.simulator import Simulator

SimulatedProblem = GenerativeModel | Simulated


def get_environment(problem: object) -> SimulatedProblem:
    """The problem in which a policy acts: `problem` itself, or the `simulator` of fixed data."""
    if isinstance(problem, SimulatedProblem):
        return problem
    if not isinstance(problem, FixedRows):
        raise ValueError(
            f"A return needs a simulator, and {type(problem).__name__} can only be sampled: write "
            "it as a GenerativeModel or an Environment."
        )
    if (named := getattr(problem, "simulator", None)) is None:
        raise ValueError(
            "A return needs a simulator, and these data name none: give one, as in "
            "simulator=js.CartPole() or --simulator cart-pole. policy_gap needs none."
        )
    return named


def create_simulator(problem: SimulatedProblem) -> Simulator:
    """The `Simulator` in which a policy's return is measured."""
    if isinstance(problem, Simulated):
        return episodic.create_simulator(problem)
    if isinstance(problem, ClassicControl):
        return classic.create_simulator(problem)
    if (limit := getattr(problem, "time_limit", None)) is None:
        raise ValueError(
            f"A rollout needs a time limit: give {type(problem).__name__} the field "
            "time_limit: int = js.static(default=200)."
        )
    return simulator.wrap_generative_model(problem, limit)


class StateFeatures(Record):
    """The encoder of a generative model's states."""

    problem: GenerativeModel

    def encode(self, observations: Any) -> Array:
        return self.problem.state_features(jnp.asarray(observations))


def get_observation_transform(problem: object) -> ObservationTransform:
    """The map from the problem's raw observations to the inputs on which a learner is trained."""
    if isinstance(problem, Simulated):
        return episodic.get_transform(problem)
    if isinstance(problem, GenerativeModel):
        return ObservationTransform(StateFeatures(problem))
    if not isinstance(problem, FixedRows):
        return ObservationTransform()
    fitted = get_fitted_transform(problem)
    return fitted or get_observation_transform(getattr(problem, "simulator", None))


def get_box(problem: Any) -> Box | None:
    """The bounds of the actions of a problem or of rows, in their units; None if discrete."""
    if isinstance(problem, Simulated):
        space = episodic.get_action_space(problem)
        return space if isinstance(space, Box) else None
    if isinstance(problem, GenerativeModel):
        return None
    rows: Any = problem.data if isinstance(problem, FixedRows) else problem
    if hasattr(rows, "sample"):
        rows = jax.eval_shape(lambda: problem.sample(jax.random.key(0), 2))
    if not action_spaces.is_continuous(rows) or rows.action_bounds is None:
        return None
    size = math.prod(np.shape(rows.action)[1:])
    bounds: Any = action_spaces.check_bounds(rows.action_bounds, size)
    return Box(*bounds)


def get_action_space(problem: SimulatedProblem) -> Box | Discrete:
    """The actions that a simulator takes."""
    if isinstance(problem, Simulated):
        return episodic.get_action_space(problem)
    return Discrete(problem.action_count())


def get_name(problem: SimulatedProblem) -> str:
    """What messages call a simulator."""
    return getattr(problem, "name", None) or type(problem).__name__


def action_names(problem: object, count: int) -> list[Any]:
    """What the environment, or the log, calls each of a learner's `count` actions."""
    if (names := getattr(problem, "action_names", None)) and isinstance(problem, FixedRows):
        return list(names)
    source = getattr(problem, "simulator", None) if isinstance(problem, FixedRows) else problem
    first = episodic.get_first_action(source).item() if isinstance(source, Simulated) else 0
    return [*range(first, first + count)]


def get_action_indices(problem: object, count: int) -> np.ndarray:
    """The simulator's index for each of a learner's actions. A log may lack some actions."""
    source = get_environment(problem)
    if not isinstance(space := get_action_space(source), Discrete):
        raise ValueError(
            f"The data's actions are discrete, and those of {get_name(source)} are continuous."
        )
    known, names = action_names(source, space.count), action_names(problem, count)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"The data have the action {unknown[0]!r}, and those of {get_name(source)} are "
            f"{known[0]} to {known[-1]}."
        )
    return np.array([known.index(name) for name in names], np.int32)


def convert_actions(problem: object, rows: Any, actions: Array) -> Array:
    """A learner's actions as the simulator takes them. `rows` are in the learner's form."""
    if not action_spaces.is_continuous(rows):
        return jnp.asarray(get_action_indices(problem, action_spaces.count_actions(rows)))[actions]
    box = get_box(problem)
    assert box is not None
    return get_action_space(get_environment(problem)).clip(box.unscale(actions))
