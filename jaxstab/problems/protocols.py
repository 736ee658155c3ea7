"""What jaxstab asks of a problem. Only `Problem` is required; `provides` tests for the others."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxstab.data.experience import Experience, check_experience
from jaxstab.data.transitions import DoubleSample, Transitions, check_transitions, outcome
from jaxstab.models import LinearModel, Model
from jaxstab.numerics.protocols import provides
from jaxstab.problems.fixed import FixedRows, count_usable_rows, draw_episodes, draw_rows
from jaxstab.problems.generative import GenerativeModel
from jaxstab.problems.modeled import known_model

NUM_HELD_OUT = 500
_LINEAR = LinearModel()


class Problem(Protocol):
    """A source of independent transitions."""

    def sample(self, key: PRNGKeyArray, num_samples: int) -> Transitions | Experience: ...


class SamplesPairs(Protocol):
    """A problem that can give each state two independent outcomes."""

    def sample_pairs(self, key: PRNGKeyArray, num_samples: int) -> DoubleSample: ...


class SamplesExperience(Protocol):
    """A problem whose `sample` gives `Transitions`, and that can also give `Experience`."""

    def sample_experience(self, key: PRNGKeyArray, num_samples: int) -> Experience: ...


class SamplesTarget(Protocol):
    """A problem whose held-out data follow the target policy, and not the data distribution."""

    def sample_target(self, key: PRNGKeyArray, num_samples: int, *, double: bool = ...) -> Any: ...


class SamplesTrajectory(Protocol):
    """A problem that can give consecutive rows, with `first` marking where episodes start."""

    def sample_trajectory(self, key: PRNGKeyArray, num_samples: int) -> Any: ...


class KnowsValues(Protocol):
    """A problem that can list feature vectors, and the target policy's true value at each."""

    def true_values(self) -> tuple[Float[Array, "m d"], Float[Array, " m"]]: ...


class HasStart(Protocol):
    """A problem that supplies initial weights for linear values, in place of zeros."""

    def initial_weights(self) -> ArrayLike: ...


def draw(
    problem: Problem,
    key: PRNGKeyArray,
    size: int,
    *,
    double: bool,
    target: bool = False,
    model: Model = _LINEAR,
) -> Any:
    """Draw independent rows, checked and in the form that `model` reads.

    `double` asks for double samples. `target` asks for the target policy's distribution in place of
    the data distribution, and is ignored if the problem has no `sample_target`.
    """
    if isinstance(problem, FixedRows):
        data = draw_rows(problem, key, size, held_out=False, linear=not model.has_network)
    elif target and provides(problem, SamplesTarget):
        if model.reads_experience and (known := known_model(problem)):
            data = known.sample_target(key, size, experience=True)
        else:
            data = problem.sample_target(key, size, **({"double": True} if double else {}))
    elif model.reads_experience and provides(problem, SamplesExperience):
        data = problem.sample_experience(key, size)
    elif not double:
        data = problem.sample(key, size)
    elif provides(problem, SamplesPairs):
        data = problem.sample_pairs(key, size)
    else:
        raise ValueError(
            f"Double sampling needs a problem with sample_pairs(), which {type(problem).__name__} "
            "lacks."
        )
    return _convert_rows(problem, data, size, double, model)


def draw_trajectory(problem: Problem, key: PRNGKeyArray, size: int, model: Model) -> Any:
    """Draw consecutive rows, checked and in the form that `model` reads."""
    if isinstance(problem, FixedRows):
        rows = draw_episodes(problem, key, size, linear=not model.has_network)[0]
    elif isinstance(problem, GenerativeModel) and model.reads_experience:
        rows = problem.sample_trajectory(key, size, experience=True)
    elif provides(problem, SamplesTrajectory):
        rows = problem.sample_trajectory(key, size)
    else:
        raise ValueError(
            "sampling='trajectory' needs a problem with sample_trajectory(), which "
            f"{type(problem).__name__} lacks."
        )
    if getattr(rows, "first", None) is None:
        raise ValueError(
            f"{type(problem).__name__}.sample_trajectory must give rows with first=, which marks "
            "where episodes start."
        )
    return _convert_rows(problem, rows, size, False, model)


def draw_trajectories(
    problem: Problem, key: PRNGKeyArray, size: int, model: Model
) -> tuple[Any, Int[Array, ""]]:
    """Draw the three trajectories from which twins that differ in an episode are built.

    The first episode of each of the first two is one version of the changed episode, and the third
    trajectory supplies the shared episodes. All of these are independent, or for fixed data
    distinct.

    Returns the stacked trajectories, and the index at which padding begins in the third one.
    That is below `size` only if fixed data run out of episodes.
    """
    if not isinstance(problem, FixedRows):
        each = jax.vmap(lambda key: draw_trajectory(problem, key, size, model))
        return each(jax.random.split(key, 3)), jnp.int32(size)
    if size > (most := count_usable_rows(problem, True)):
        raise ValueError(
            f"{size:,} rows were asked for, but the training episodes may supply only {most:,} "
            "once one is set aside for the twin: lower num_samples."
        )

    def draw_skipping(count: Array) -> tuple[Any, Array]:
        rows, left, _ = draw_episodes(problem, key, size, linear=not model.has_network, skip=count)
        return _convert_rows(problem, rows, size, False, model), left

    rows, left = jax.vmap(draw_skipping)(jnp.arange(3, dtype=jnp.int32))
    return rows, left[2]


def draw_disjoint_trajectories(
    problem: Problem, key: PRNGKeyArray, size: int, model: Model, fraction: float
) -> tuple[Any, Int[Array, " 2"]]:
    """Draw a trajectory, and another whose episodes are to replace `fraction` of the first's.

    Returns the two, stacked, and the index in each at which padding begins.
    """
    if not isinstance(problem, FixedRows):
        each = jax.vmap(lambda key: draw_trajectory(problem, key, size, model))
        return each(jax.random.split(key)), jnp.full(2, size, jnp.int32)
    if size > (most := count_usable_rows(problem, True, fraction)):
        raise ValueError(
            f"{size:,} rows were asked for, but the training episodes may supply only {most:,} "
            "once some are set aside for the twin: lower num_samples or changed_fraction."
        )
    draw_skipping = functools.partial(
        draw_episodes, problem, key, size, linear=not model.has_network
    )
    first, _, used = draw_skipping(spare=size)
    second, left, _ = draw_skipping(skip=used, spare=size)
    pair = (_convert_rows(problem, rows, size, False, model) for rows in (first, second))
    return jax.tree.map(lambda *x: jnp.stack(x), *pair), jnp.stack([size, left])


def draw_held_out(problem: Problem, key: PRNGKeyArray, size: int, model: Model = _LINEAR) -> Any:
    """Draw checked held-out rows, each with a single outcome, to score a fit on."""
    if not isinstance(problem, FixedRows):
        return draw(problem, key, size, double=False, target=True, model=model)
    # Only the default is capped at the number of rows that fixed data hold out.
    size = min(size, problem.num_held_out) if size == NUM_HELD_OUT else size
    rows = draw_rows(problem, key, size, held_out=True, linear=not model.has_network)
    return _convert_rows(problem, rows, size, False, model)


def initial_weights(
    problem: Problem, data: Any, model: Model = _LINEAR, key: PRNGKeyArray | None = None
) -> Any:
    """A network's weights, initialized from `key`. Linear values take the problem's, or zeros."""
    if not model.has_network and provides(problem, HasStart):
        return model.initialize(key, data, problem.initial_weights())
    return model.initialize(key, data)


def require_action_values(problem: object) -> None:
    """Raise if the problem has state values, since a max backup needs action values."""
    if isinstance(problem, GenerativeModel) and not problem.action_values:
        raise ValueError(
            f"A maximum over actions needs their values: give {type(problem).__name__} "
            "action_values=True."
        )


def _convert_rows(problem: object, data: Any, size: int, double: bool, model: Model) -> Any:
    """Check a problem's rows, and convert them to the type of data that `model` reads."""
    name, kind = type(problem).__name__, DoubleSample if double else Transitions
    if model.backup == "max":
        require_action_values(problem)
    if isinstance(data, Experience) and len(data.reward) == size and not double:
        return model.convert_rows(check_experience(data))
    if model.reads_experience:
        raise ValueError(
            f"A network or a maximum needs Experience, so {name} must give {size} rows of "
            f"Experience, but it gave {type(data).__name__}."
        )
    if isinstance(problem, FixedRows) and double and not isinstance(data, DoubleSample):
        raise ValueError(
            "Double sampling needs two outcomes of each state, and these rows have one."
        )
    if isinstance(problem, FixedRows) and not double:
        data = outcome(data)
    if not isinstance(data, kind) or len(data.reward) != size:
        raise ValueError(f"{name} must return {kind.__name__} of the {size} rows asked for.")
    return check_transitions(data)
