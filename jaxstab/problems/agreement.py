"""Check that a simulator could have produced the transitions that are given with it.

Each transition's outcome is compared with two of the simulator's, from the same or the nearest
state. The distance between those two is what chance explains.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

from jaxstab.numerics import keys
from jaxstab.problems import acting, host, simulator
from jaxstab.problems.generative import GenerativeModel
from jaxstab.problems.modeled import known_model
from jaxstab.problems.pendulum import Pendulum

_MAX_TESTED, _MIN_TESTED = 1000, 10
_MAX_STEPS, _MAX_EPISODES, _MAX_NUMBERS = 200, 64, 4_000_000
_HOST_STEPS = 4000
# States may be rounded, so the simulator need explain only the rest of a step's length.
_TOLERANCE = 1 / 3
# For ids, the share of outcomes that may differ.
_ID_TOLERANCE = 0.05
_ADVICE = "If the difference is intended, set check_simulator=False (--no-check-simulator)."


class Moves(NamedTuple):
    """Transitions that do not terminate: flat states, and the simulator's actions."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray

    def select(self, index: np.ndarray) -> "Moves":
        """These transitions alone."""
        return Moves(*(x[index] for x in self))


def sample_rows(rows: np.ndarray, steps: np.ndarray | None = None) -> np.ndarray:
    """As many of these row indices as `check_moves` needs.

    Given each row's step in its episode, a quarter are the earliest rows: a skilled policy soon
    leaves the states that a random one reaches.
    """
    chosen = np.random.default_rng(0).choice(rows, min(len(rows), _MAX_TESTED), replace=False)
    if steps is None:
        return chosen
    return np.union1d(chosen, rows[np.argsort(steps[rows], kind="stable")[: _MAX_TESTED // 3]])


def check_discount(problem: acting.SimulatedProblem, discount: float) -> None:
    """Raise if the simulator's exact return is discounted otherwise than the data."""
    simulated = float(known.dynamics().discount.max()) if (known := known_model(problem)) else 0
    if simulated and not np.isclose(simulated, discount):
        raise ValueError(
            f"The return is discounted as {type(problem).__name__} is, by {simulated:.6g}, and the "
            f"log by {discount:.6g}: give both the same discount. {_ADVICE}"
        )


def check_moves(
    problem: acting.SimulatedProblem,
    moves: Moves,
    *,
    are_ids: bool,
    observe: Callable[[Any], Any],
    are_raw: bool,
) -> None:
    """Raise if the simulator does not step as the data do.

    `observe` maps a batch of the simulator's observations to the form of `moves`. `are_raw` says
    that this only flattens them, so that a generative model can start from the data's states.
    """
    name = acting.get_name(problem)
    if are_raw and (known := known_model(problem)) and known.finite:
        states = np.r_[moves.state, moves.next_state]
        if (unknown := ~np.isin(states, np.asarray(known.problem.grid()))).any():
            raise ValueError(
                f"The data have the state {states[unknown][0]:g}, and {name} does not. {_ADVICE}"
            )
    if len(moves.action) < _MIN_TESTED:
        return
    if are_raw and isinstance(problem, GenerativeModel | Pendulum):
        first, second = (_step_from(problem, moves, seed) for seed in (0, 1))
    else:
        moves, first, second = _match_rollouts(problem, moves, observe, are_ids)
    cause = "Check the order of the state's columns and of the actions, and that none is scaled."
    if len(moves.action) < _MIN_TESTED:
        raise ValueError(f"{name} does not reach the states of these data. {cause} {_ADVICE}")
    differ = _differ_in_ids if are_ids else _differ_in_steps
    if differ(moves, first, second) or (moves.action.ndim > 1 and _differ_in_gain(moves, first)):
        raise ValueError(
            f"{name} does not step as these data do, so its returns would say nothing about them. "
            f"{cause} {_ADVICE}"
        )


def _exceeds(excess: np.ndarray, allowed: Any) -> bool:
    """Whether the mean of any column is above `allowed` by over three standard errors."""
    return bool(np.any(excess.mean(0) > allowed + 3 * excess.std(0) / len(excess) ** 0.5))


def _differ_in_ids(moves: Moves, first: Moves, second: Moves) -> bool:
    """Whether the data's outcomes match the simulator's less often than either match their own."""
    mismatch = 1.0 * (moves.next_state != first.next_state)
    order = np.lexsort((moves.action, *moves.state.T))
    pairs = np.c_[moves.state, moves.action][order]
    repeated = (pairs[1:] == pairs[:-1]).all(1)
    one, other = order[1:][repeated], order[:-1][repeated]
    within = mismatch[one] - (moves.next_state[one] != moves.next_state[other])
    excesses = mismatch - (first.next_state != second.next_state), within
    return any(len(x) >= _MIN_TESTED and _exceeds(x, _ID_TOLERANCE) for x in excesses)


def _differ_in_steps(moves: Moves, first: Moves, second: Moves) -> bool:
    """Whether `moves` are farther from the simulator's `first` than its `second` outcomes are."""
    scale = np.r_[moves.state, first.next_state].std(0)
    scale = np.where(scale > 0, scale, 1)

    def measure(one: Moves, other: Moves) -> np.ndarray:
        return np.abs((one.next_state - one.state) - (other.next_state - other.state)) / scale

    excess = measure(moves, first) - measure(first, second)
    length = measure(moves, moves._replace(next_state=moves.state)).mean(0)
    if moves.action.ndim > 1:  # A controller that holds still is compared with inexact actions.
        length = np.maximum(length, measure(first, first._replace(next_state=first.state)).mean(0))
    if _exceeds(excess.sum(1), _TOLERANCE * length.sum()):
        return True
    # A coordinate that moves little hides in that sum. It may be off by the log's resolution.
    gaps = np.diff(np.sort(np.r_[moves.state, moves.next_state], axis=0), axis=0)
    resolution = gaps.min(0, where=gaps > 0, initial=np.inf) / scale
    return _exceeds(excess, _TOLERANCE * length + resolution)


def _differ_in_gain(moves: Moves, simulated: Moves) -> bool:
    """Whether continuous actions have another effect in the data, as they do if they are rescaled.

    Their effect may be a small part of a step, so it is estimated by regression, with controls for
    the state and for how far each simulated transition is from its counterpart.
    """
    scale = np.where((spread := simulated.next_state.std(0)) > 0, spread, 1)
    steps, simulated_steps = ((x.next_state - x.state) / scale for x in (moves, simulated))

    def regress(outcome: np.ndarray, action: np.ndarray, *controls: np.ndarray) -> np.ndarray:
        """For each coordinate, the norms of the action's coefficients and of their errors."""
        inputs = np.column_stack([action, *controls, np.ones(len(action))])
        sizes = np.maximum(abs(inputs).max(0), 1e-30)
        solver = np.linalg.pinv(inputs / sizes, rtol=1e-5) / sizes[:, None]
        residual, rows = outcome - inputs @ (solver @ outcome), solver[: action.shape[1]]
        return np.sqrt([np.sum((rows @ outcome) ** 2, 0), np.sum(rows**2 @ residual**2, 0)])

    offsets = moves.state - simulated.state, moves.action - simulated.action
    inputs = np.c_[moves.state, np.ones(len(steps))]
    noise = moves.action - inputs @ np.linalg.lstsq(inputs, moves.action)[0]
    # Unless the states match exactly, an action that follows the state is confounded with it.
    is_confounded = offsets[0].any() and 2 * noise.var(0).sum() <= moves.action.var(0).sum()
    if is_confounded or len(steps) < _MIN_TESTED * (inputs.shape[1] + noise.shape[1]):
        return False
    gain, gain_error = regress(simulated_steps, simulated.action, simulated.state)
    change, error = regress(steps - simulated_steps, moves.action, moves.state, *offsets)
    allowed = _TOLERANCE * gain + 4 * (error + gain_error) + 1e-4
    return bool(np.any((gain > 4 * gain_error) & (change > allowed)))


def _step_from(problem: GenerativeModel | Pendulum, moves: Moves, seed: int) -> Moves:
    """The simulator's outcomes of these states and actions."""
    key = jax.random.key(seed)
    like = jax.eval_shape(lambda: problem.sample_starts(key, len(moves.action)))
    states = moves.state.reshape(like.shape).astype(like.dtype)
    reached = _step(problem, key, states, moves.action)[2]
    return moves._replace(next_state=np.asarray(reached, float).reshape(moves.state.shape))


@jax.jit
def _step(problem: GenerativeModel | Pendulum, *arguments: Any) -> Any:
    return problem.step(*arguments)


def _match_rollouts(
    problem: acting.SimulatedProblem, moves: Moves, observe: Callable[[Any], Any], are_ids: bool
) -> tuple[Moves, Moves, Moves]:
    """Return the `moves` that lie among those of random rollouts, and the two nearest to each."""
    episode_count = np.clip(_MAX_NUMBERS // _MAX_STEPS // moves.state.shape[1], 2, _MAX_EPISODES)
    logged = moves.action if moves.action.ndim > 1 else None
    steps: Any
    if isinstance(problem, host.HostEnvironment):
        actions = _draw_actions(problem, logged, jax.random.key(0), _HOST_STEPS)
        env = copy.deepcopy(problem.pool.template)
        steps = host.record_steps(env, np.asarray(actions), _MAX_STEPS)
    else:
        steps = jax.device_get(_roll_out(problem, int(episode_count), logged))
    state, next_state = (
        np.asarray(observe(x), float).reshape(len(steps.action), -1)
        for x in (steps.observation, steps.next_observation)
    )
    simulated = Moves(state, steps.action, next_state).select(~steps.terminated)
    if len(simulated.action) < 2:
        return moves, moves, moves
    scale, random = np.where(state.std(0) > 0, state.std(0), 1), np.random.default_rng(0)

    def measure_distances(queries: Moves) -> np.ndarray:
        distance = cdist(queries.state / scale, simulated.state / scale)
        if logged is None:
            return np.where(queries.action[:, None] != simulated.action, np.inf, distance)
        spread = np.where(np.ptp(logged, axis=0) > 0, logged.std(0), 1)
        return np.hypot(distance, cdist(queries.action / spread, simulated.action / spread))

    def find_nearest(queries: Moves) -> tuple[np.ndarray, np.ndarray]:
        distance = measure_distances(queries)
        # Equal states are drawn at random, so that they give many different outcomes.
        nearest = np.argpartition(distance + 1e-9 * random.random(distance.shape), 1)[:, :2]
        distance = np.take_along_axis(distance, nearest, 1)
        if logged is not None:
            # A logged action that follows the state is far from any random one. For a fair
            # comparison, the second outcome is at least as far from the first as the query is.
            apart = measure_distances(simulated.select(nearest[:, 0]))
            nearest[:, 1] = np.where(apart > distance[:, :1], apart, np.inf).argmin(1)
        return nearest.T, distance.max(1)

    batch_count = math.ceil(len(moves.action) * len(simulated.action) / _MAX_NUMBERS)
    batches = np.array_split(np.arange(len(moves.action)), batch_count)
    nearest, distance = map(
        np.hstack, zip(*(find_nearest(moves.select(x)) for x in batches), strict=True)
    )
    spacing = find_nearest(simulated.select(random.integers(len(simulated.action), size=200)))[1]
    inside = distance <= (0 if are_ids else 2 * np.quantile(spacing, 0.9, method="lower"))
    return (
        moves.select(inside),
        simulated.select(nearest[0, inside]),
        simulated.select(nearest[1, inside]),
    )


@functools.partial(jax.jit, static_argnums=1)
def _roll_out(problem: acting.SimulatedProblem, count: int, logged: Any) -> simulator.Steps:
    """The steps of `count` trajectories of random actions."""
    episodes = acting.create_simulator(problem)

    def policy(key: Any, observations: Any) -> Any:
        return _draw_actions(problem, logged, key, len(jax.tree.leaves(observations)[0]))

    draw = functools.partial(simulator.draw_consecutive, episodes, policy, count=_MAX_STEPS)
    steps = jax.vmap(draw)(jax.random.split(jax.random.key(0), count))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)


def _draw_actions(problem: acting.SimulatedProblem, logged: Any, key: Any, count: int) -> Any:
    """Uniform draws from the `logged` continuous actions, or with None from all the actions."""
    space: Any = acting.get_action_space(problem)
    if logged is None:
        return keys.from_each_row(key, jnp.full((count, space.count), 1 / space.count))
    return space.clip(jnp.asarray(logged, float)[keys.indices(key, count, len(logged))])
