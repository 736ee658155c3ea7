"""A fixed set of rows as a problem: drawn without replacement, with a part that is held out."""

import dataclasses
import functools
import typing
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxstab.data.experience import Experience, check_experience
from jaxstab.data.observation_transforms import ObservationTransform
from jaxstab.data.transitions import DoubleSample, Transitions, check_row_counts, check_transitions
from jaxstab.models import get_model
from jaxstab.numerics import checks, keys
from jaxstab.numerics.record import DERIVED, DIGEST_ONLY, STATIC, Record, static

# The user's labels for the rows, or for the episodes in order of first appearance, as a table
# that maps each column's title to its values.
Names = dict[str, list[Any]]

NO_RATIOS = (
    "A trace needs each row's importance ratio, and the log has no propensities: name their column "
    "with columns={'propensity': ...} (--propensity), or evaluate policy='logged'."
)


class _Sequence(NamedTuple):
    """A subset of the rows, sorted by episode and then by time.

    Attributes:
        rows: The rows' indices in the data.
        first: Whether each row starts an episode, or follows a break in one.
        bounds: The offset in `rows` at which each episode begins, and finally `len(rows)`.
    """

    rows: Any
    first: Any
    bounds: Any


class FixedRows(Record):
    """The base of `FixedData`: the split and the sampling, without the reading of logs."""

    data: Transitions | DoubleSample | Experience = dataclasses.field(metadata=DIGEST_ONLY)
    held_out: float = static(default=0.2)
    _: dataclasses.KW_ONLY
    episodes: ArrayLike | None = dataclasses.field(default=None, metadata=DIGEST_ONLY)
    seed: int = static(default=0)
    # The indices of the training rows and of the held-out rows.
    _training: Any = dataclasses.field(init=False, default=None, metadata=DIGEST_ONLY)
    _testing: Any = dataclasses.field(init=False, default=None, metadata=DIGEST_ONLY)
    _sequence: Any = dataclasses.field(init=False, default=None, metadata=DERIVED)
    # The length of the second longest training episode.
    _runner_up: int = dataclasses.field(init=False, default=0, metadata=DERIVED | STATIC)

    def __post_init__(self) -> None:
        checks.fields(self, seed=functools.partial(checks.integer, low=0))
        if not isinstance(self.data, Transitions | DoubleSample | Experience):
            raise TypeError(
                f"data must be Transitions or Experience, got {type(self.data).__name__}. For a "
                "log, use FixedData.from_log."
            )
        check: Any = check_experience if isinstance(self.data, Experience) else check_transitions
        if checks.is_traced(self.data):
            data = check(self.data)
        else:
            # A log's states are valid already, so one number of each stands in, which saves a copy.
            names = ("observation", "next_observation") if self._get_transform() else ()
            sides = {name: getattr(self.data, name) for name in names}
            types = np.uint8, getattr(self.data.reward, "dtype", None)
            frames: Any = {k: x for k, x in sides.items() if x.ndim == 2 and x.dtype in types}
            data = dataclasses.replace(self.data, **{name: x[:, :1] for name, x in frames.items()})
            with jax.enable_x64(True), jax.ensure_compile_time_eval():
                data = dataclasses.replace(jax.device_get(check(data)), **frames)
        check_row_counts(data)
        size, episodes = len(data.reward), typing.cast(Any, self.episodes)
        if episodes is None and (first := getattr(data, "first", None)) is not None:
            episodes = np.cumsum(first) - 1
        if (labels := episodes) is not None:
            episodes = episode_numbers("episodes", labels, size)
            vars(self)["_names"] = episode_names(labels) if episodes.any() else {}
        held = get_held_out_mask(
            np.arange(size) if episodes is None else episodes, self.held_out, self.seed
        )
        parts = {"_training": np.flatnonzero(~held), "_testing": np.flatnonzero(held)}
        vars(self).update(parts, data=data, episodes=episodes)
        if episodes is not None and episodes.any():
            vars(self)["_sequence"] = sequence = self._in_sequence(self._training)
            vars(self)["_runner_up"] = int(np.sort(np.diff(sequence.bounds))[-2:][0])

    def _in_sequence(self, index: np.ndarray) -> _Sequence:
        (steps, first), episodes = self._steps(), np.asarray(self.episodes)
        rows = index[np.lexsort((steps[index], episodes[index]))]
        begins = np.diff(episodes[rows], prepend=-1) != 0
        return _Sequence(rows, begins | first[rows], np.append(np.flatnonzero(begins), len(rows)))

    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        """A key that sorts each episode by time, and whether each row continues no other."""
        size, first = len(self.data.reward), getattr(self.data, "first", None)
        return np.arange(size), np.zeros(size, bool) if first is None else first

    @property
    def num_training(self) -> int:
        """How many rows a dataset and its twin can be drawn from."""
        return len(self._training)

    @property
    def num_held_out(self) -> int:
        """How many rows are only ever scored on."""
        return len(self._testing)

    def sample(self, key: PRNGKeyArray, num_samples: int) -> Any:
        """Distinct training rows, in the form of `data`."""
        return draw_rows(self, key, num_samples, held_out=False, linear=False)

    def sample_held_out(self, key: PRNGKeyArray, num_samples: int) -> Any:
        """Distinct held-out rows, in the form of `data`."""
        return draw_rows(self, key, num_samples, held_out=True, linear=False)

    def sample_trajectory(self, key: PRNGKeyArray, num_samples: int) -> Any:
        """Distinct training episodes, each whole and in time order. The last may be cut short."""
        return draw_episodes(self, key, num_samples, linear=False)[0]

    def _described_apart(self) -> dict[str, Any]:
        bounds = getattr(self.data, "action_bounds", None)
        return {} if bounds is None else {"action_bounds": bounds}

    def _check_coverage(self) -> None:
        """Raise if the target policy is known to take an action that the behavior never does."""

    def _get_transform(self) -> ObservationTransform | None:
        return None


def get_fitted_transform(problem: FixedRows) -> ObservationTransform | None:
    """The transform that was fitted to a log's states; None for rows that were given as arrays."""
    return problem._get_transform()


def require_policy(problem: object, algorithm: object) -> None:
    """Raise if the algorithm evaluates a policy, and the problem is a log read without one."""
    if getattr(problem, "lacks_policy", False) and not get_model(algorithm).learns_policy:
        raise ValueError(
            f"{type(algorithm).__name__} evaluates a policy, and the log was read without one: "
            "give from_log a policy, such as policy='logged'."
        )


def draw_rows(
    problem: FixedRows, key: PRNGKeyArray, size: int, *, held_out: bool, linear: bool
) -> Any:
    """Draw distinct training or held-out rows, in JAX's precision.

    `linear` says that the learner has no network, which decides how a log is observed.
    """
    pool = problem._testing if held_out else problem._training
    size = checks.integer("num_samples", size)
    if size > len(pool) and held_out:
        raise ValueError(
            f"{size:,} held-out rows were asked for, and the data have {len(pool):,}: lower "
            "num_held_out, or raise held_out."
        )
    if size > len(pool):
        raise ValueError(
            f"{size:,} distinct rows were asked for, and the data have {len(pool):,} that are not "
            f"held out. A twin needs one row more than its dataset, so num_samples can be at most "
            f"{len(pool) - 1:,}."
        )
    return _take_rows(problem, jnp.asarray(pool)[keys.distinct(key, size, len(pool))], linear)


def draw_episodes(
    problem: FixedRows, key: PRNGKeyArray, size: int, *, linear: bool, skip: Any = 0, spare: int = 2
) -> tuple[Any, jax.Array, jax.Array]:
    """Shuffle the training episodes, skip `skip` <= `spare` of them, and take `size` rows.

    Returns the rows, a count, and the number of episodes that were skipped or taken. The count is
    at least `size` unless the episodes ran out. It is then the number of real rows, and the last of
    them is repeated as padding.
    """
    _check_trajectories(problem)
    rows, first, bounds = map(jnp.asarray, problem._sequence)
    size = checks.integer("num_samples", size)
    if size > len(rows):
        raise ValueError(
            f"{size:,} rows were asked for, and the episodes that are not held out have "
            f"{len(rows):,}: lower num_samples."
        )
    drawn = keys.distinct(key, min(size + spare, len(bounds) - 1), len(bounds) - 1)
    lengths = jnp.where(jnp.arange(len(drawn)) < skip, 0, bounds[drawn + 1] - bounds[drawn])
    ends = jnp.cumsum(lengths)
    position = jnp.minimum(jnp.arange(size), ends[-1] - 1)
    which = jnp.minimum(jnp.searchsorted(ends, position, "right"), len(drawn) - 1)
    index = bounds[drawn[which] + 1] - (ends[which] - position)
    result = dataclasses.replace(_take_rows(problem, rows[index], linear), first=first[index])
    return result, ends[-1], which[-1] + 1


def count_usable_rows(problem: FixedRows, by_episode: bool, fraction: float = 0) -> int:
    """The largest dataset that leaves enough for its twin, in which `fraction` or one unit changes.

    The two versions of an episode share a slot as long as the longer one, so the shorter one's rows
    are lost. At worst, it is the second longest episode.
    """
    return int((problem.num_training - (problem._runner_up if by_episode else 1)) / (1 + fraction))


def is_one_run(problem: FixedRows) -> bool:
    """Whether the rows are known to be one unbroken trajectory, with no separate episodes."""
    labeled_alike = problem.episodes is not None and not np.any(problem.episodes)
    return labeled_alike or getattr(problem, "one_run", False)


def training_rows(problem: FixedRows, in_sequence: bool) -> np.ndarray:
    """The indices of the rows that are not held out, in the order that `split_rows` gives them."""
    return problem._sequence.rows if in_sequence else problem._training


def split_rows(problem: FixedRows, *, linear: bool, in_sequence: bool) -> list[tuple[Any, Any]]:
    """Return (rows, episode numbers) for the training part and for the held-out part.

    The numbers are None unless the data have several episodes. `in_sequence` sorts each part by
    episode and time and sets `first`, as an eligibility trace needs.
    """
    episodes = None if not np.any(problem.episodes) else np.asarray(problem.episodes)
    if in_sequence:
        _check_trajectories(problem)
    parts = []
    for index in problem._training, problem._testing:
        if in_sequence:
            index, first, _ = problem._in_sequence(index)
        rows = _take_rows(problem, index, linear)
        rows = dataclasses.replace(rows, first=first) if in_sequence else rows
        parts.append((rows, None if episodes is None else episodes[index]))
    return parts


def _check_trajectories(problem: FixedRows) -> None:
    if problem._sequence is None or isinstance(problem.data, DoubleSample):
        raise ValueError(
            "A trajectory is drawn from fixed data as whole episodes, and these rows have fewer "
            "than two: give FixedData episodes=, or the log a column of episodes."
        )
    problem._check_coverage()


def _take_rows(problem: FixedRows, index: Any, linear: bool) -> Any:
    """The rows at `index`, as a learner sees them, without `first`: they need not be adjacent."""
    rows: Any = jax.tree.map(lambda x: _to_default_float(jnp.asarray(x)[index]), problem.data)
    rows = rows if isinstance(rows, DoubleSample) else dataclasses.replace(rows, first=None)
    if (transform := problem._get_transform()) is None:
        return rows
    return dataclasses.replace(
        rows,
        observation=transform.expand(rows.observation, linear=linear),
        next_observation=transform.expand(rows.next_observation, linear=linear),
    )


def episode_numbers(name: str, episodes: ArrayLike, size: int) -> np.ndarray:
    """Turn each row's episode label into a number from 0, in order of first appearance."""
    labels = np.asarray(episodes)
    if labels.shape != (size,):
        raise ValueError(
            f"{name} must have shape ({size},), a label for each row, got {labels.shape}."
        )
    checks.every(name, labels, "a label", lambda x: x == x)
    _, first, numbers = np.unique(
        labels.astype(str) if labels.dtype == object else labels, True, True
    )
    return np.argsort(np.argsort(first))[numbers]


def episode_names(episodes: Any) -> Names:
    """The distinct episode labels, in order of first appearance."""
    return {"episode": list(dict.fromkeys(np.asarray(episodes).tolist()))}


def get_held_out_mask(unit: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of the held-out rows: `share` of the units, or of the rows if all are one unit."""
    share = checks.open_fraction("held_out", share)
    if len(unit) < 2:
        raise ValueError("The data must have at least two rows, since some are held out.")
    unit = unit if unit.any() else np.arange(len(unit))
    count = unit.max() + 1
    # Sorting raw random bits gives the same permutation in every version of NumPy, which `shuffle`
    # does not promise. The seed is salted, since the user may have simulated the data with it.
    shuffled = np.argsort(
        np.random.PCG64([seed, zlib.crc32(b"held out")]).random_raw(count), kind="stable"
    )
    return np.isin(unit, shuffled[: np.clip(round(share * count), 1, count - 1)])


def _to_default_float(x: jax.Array) -> jax.Array:
    return x.astype(float) if jnp.issubdtype(x.dtype, jnp.floating) else x
