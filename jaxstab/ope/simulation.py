"""Check a `FixedData` against its simulator, and find the bounds of its actions."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstab.data.action_spaces import (
    Bounds,
    check_bounds,
    format_bounds,
    is_continuous,
    is_within_bounds,
)
from jaxstab.data.experience import Experience
from jaxstab.data.observation_transforms import parse_ids
from jaxstab.data.observations import flattened
from jaxstab.log_io.conventions.discounts import spans_several_steps
from jaxstab.log_io.reading import Reading
from jaxstab.numerics import checks
from jaxstab.numerics.text import counted
from jaxstab.ope.estimand import Estimand
from jaxstab.problems import acting, agreement, host
from jaxstab.problems.generative import GenerativeModel
from jaxstab.problems.modeled import known_model
from jaxstab.problems.pendulum import Pendulum


def check_simulator(name: str, simulator: Any) -> acting.SimulatedProblem | None:
    """`simulator` as a problem. A Gymnasium environment, or its id, is wrapped."""
    if isinstance(simulator := host.wrap_simulator(simulator), acting.SimulatedProblem | None):
        return simulator
    raise TypeError(
        f"{name} must be a problem such as CartPole(), one Gymnasium environment, or "
        f"Environment(env) around one that is written in JAX, got {simulator!r}."
    )


def resolve_bounds(actions: Any, simulator: Any) -> tuple[Bounds, list[str]]:
    """Bounds that the user left out: the simulator's, or else the actions' range, with a note."""
    if (box := acting.get_box(simulator)) is not None:
        return check_bounds((box.low, box.high)), []
    checks.finite("action", actions := checks.real("action", actions))
    bounds = check_bounds((actions.min(0), actions.max(0)))
    return bounds, [
        f"Actions are bounded by their range in the data, {format_bounds(bounds)}. To state the "
        "bounds, set action_bounds (--action-bounds)."
    ]


def resolve_log_bounds(reading: Reading, stated: Any, simulator: Any) -> tuple[Bounds, list[str]]:
    """The bounds of a log's actions, and a note. An action outside them raises, naming its row."""
    log = reading.log
    actions = log.actions[log.action]
    _check_action_size(actions.shape[1], simulator)
    bounds, notes = resolve_bounds(actions, simulator) if stated is None else (stated, [])
    bounds = check_bounds(bounds, actions.shape[1])
    if not (valid := is_within_bounds(actions, bounds)).all():
        row, source = int(valid.argmin()), reading.source
        owner = f"the bounds of {acting.get_name(simulator)}" if stated is None else "action_bounds"
        raise ValueError(
            f"The row at {source.locate_row(int(log.row[row]))} of {source.name} has the action "
            f"{actions[row]}, and {owner} are {format_bounds(bounds)}. If the environment clips "
            "its actions, clip the log's too, or set wider action_bounds (--action-bounds)."
        )
    return bounds, notes


def _check_action_size(size: int, simulator: Any) -> None:
    if simulator is None:
        return
    if (box := acting.get_box(simulator)) is None or len(box.low) != size:
        kind = "are discrete" if box is None else f"have {len(box.low)}"
        raise ValueError(
            f"The data's actions are continuous, with {counted(size, 'dimension')}, and those of "
            f"{acting.get_name(simulator)} {kind}."
        )


class LogSample(NamedTuple):
    """What `check_log` needs of a log. The discrete actions of `moves` are the log's indices."""

    moves: agreement.Moves
    are_ids: bool
    discount: float
    spans_several_steps: bool


def sample_log(estimand: Estimand) -> LogSample:
    """Some of the log's transitions."""
    log, are_ids = estimand.log, estimand.log.states.ndim == 1
    states = parse_ids(log.states).reshape(len(log.states), -1) if are_ids else log.states
    steps = estimand.step if log.has_continuous_actions and log.episode is not None else None
    rows = agreement.sample_rows(np.flatnonzero(~log.terminated & (log.next_state >= 0)), steps)
    action = log.actions[log.action[rows]] if log.has_continuous_actions else log.action[rows]
    moves = agreement.Moves(states[log.state[rows]], action, states[log.next_state[rows]])
    spans = spans_several_steps(log.discount, estimand.discount)
    return LogSample(moves, are_ids, estimand.discount, spans)


def check_log(problem: Any, sample: LogSample) -> None:
    """Raise if the simulator's observations, actions, discount or dynamics are not the log's."""
    simulator, transform, key = problem.simulator, problem.transform, jax.random.key(0)
    state, action, next_state = sample.moves
    if problem.action_names:
        action = acting.get_action_indices(problem, len(problem.action_names))[action]

    def observe_start() -> Any:
        if isinstance(simulator, GenerativeModel):
            return transform.apply(simulator.sample_starts(key, 1), linear=False)
        return transform.apply(acting.create_simulator(simulator).reset(key, 1)[1], linear=False)

    try:
        jax.eval_shape(observe_start)
    except ValueError as error:
        raise ValueError(
            f"{acting.get_name(simulator)} cannot simulate this log. {error}"
        ) from error
    if not problem.check_simulator:
        return
    agreement.check_discount(simulator, sample.discount)
    if sample.spans_several_steps:
        raise ValueError(
            "The log's rows span several steps, so they cannot be checked against the simulator's. "
            "If it made them, set check_simulator=False (--no-check-simulator)."
        )
    moves = agreement.Moves(state.astype(float), action, next_state.astype(float))
    agreement.check_moves(
        simulator, moves, are_ids=sample.are_ids, observe=transform.join_parts, are_raw=True
    )


def check_rows(problem: Any) -> None:
    """Raise if the simulator's dynamics are not those of rows that were given as arrays."""
    data, simulator = problem.data, problem.simulator
    if is_continuous(data):
        _check_action_size(data.action.shape[1], simulator)
    elif acting.get_box(simulator) is not None:
        acting.get_action_indices(problem, 0)  # Raises.
    can_roll_out = getattr(simulator, "time_limit", None) and not known_model(simulator)
    if not (problem.check_simulator and isinstance(data, Experience) and can_roll_out):
        return
    transform, flatten = (
        acting.get_observation_transform(problem),
        jax.vmap(functools.partial(flattened, dtype=float)),
    )
    rows = agreement.sample_rows(np.flatnonzero(np.asarray(data.discount) > 0))
    state, next_state = (
        np.asarray(flatten(jax.tree.map(lambda x: x[rows], x)), float)
        for x in (data.observation, data.next_observation)
    )

    def observe(raw: Any) -> Any:
        observed = flatten(transform.apply(raw, linear=False))
        if observed.shape[1] != state.shape[1]:
            raise ValueError(
                f"An observation of {acting.get_name(simulator)} has {observed.shape[1]} numbers, "
                f"and one of the data has {state.shape[1]}."
            )
        return observed

    moves = agreement.Moves(state, np.asarray(data.action)[rows], next_state)
    are_raw = isinstance(simulator, Pendulum) and state.shape[1] == 3
    agreement.check_moves(simulator, moves, are_ids=False, observe=observe, are_raw=are_raw)
