"""`FixedData`: the user's own rows as a problem, from arrays or from a log."""

import dataclasses
import textwrap
from typing import Any

import numpy as np

from jaxstab.data.action_spaces import is_continuous
from jaxstab.data.features import Features
from jaxstab.data.observation_transforms import ObservationTransform
from jaxstab.log_io.columns import listed
from jaxstab.log_io.options import reads_log
from jaxstab.log_io.source import is_whole
from jaxstab.numerics import checks
from jaxstab.numerics.description import ACTING, SEQUENCE, describe, digest
from jaxstab.numerics.record import DERIVED, STATIC, optional, static
from jaxstab.numerics.text import counted
from jaxstab.ope import simulation
from jaxstab.ope.estimators import observations
from jaxstab.ope.estimators.design import kept_transitions
from jaxstab.ope.inputs import (
    LogInputs,
    LogLike,
    limit_to_task_length,
    read_inputs,
    resolve_direction,
)
from jaxstab.ope.policies.masks import LegalLike, get_mask_columns, read_masks
from jaxstab.ope.policies.policy import PolicyLike
from jaxstab.problems.acting import SimulatedProblem, get_box
from jaxstab.problems.fixed import FixedRows, Names, episode_numbers, get_held_out_mask


class FixedData(FixedRows):
    """A problem whose datasets are drawn from your own rows, without replacement.

    The rows are split once. Those that are held out are only ever scored on: they enter no dataset
    and replace no row. Print the problem to see the split.

    Attributes:
        data: `Transitions`, a `DoubleSample` or `Experience`.
        held_out: The share of the episodes, or without episodes of the rows, to hold out.
        episodes: A label for each row; by default from the rows' `first`. An episode is held out
            whole, and a trajectory takes its rows in the order that they have here.
        seed: Seeds the split.
        simulator: Where the rows came from, and a policy's `return` is measured: a problem, an
            `Environment`, or a Gymnasium environment or its id. It must observe as the rows do.
        check_simulator: Whether to refuse a simulator that does not step as the rows do.

    >>> import jaxstab as js
    >>> rows = js.Transitions([[1.0]] * 10, range(10), [0.5] * 10, [[1.0]] * 10)
    >>> js.FixedData(rows, episodes=[0, 0, 1, 1, 2, 2, 3, 3, 4, 4])
    FixedData: 8 rows to draw from, and 2 held out in whole episodes.
    """

    simulator: SimulatedProblem | None = optional(default=None)
    check_simulator: bool = dataclasses.field(default=True, kw_only=True, metadata=DERIVED | STATIC)

    def __post_init__(self) -> None:
        checks.fields(self, simulator=simulation.check_simulator)
        rows: Any = self.data
        if is_continuous(rows) and rows.action_bounds is None:
            bounds, notes = simulation.resolve_bounds(rows.action, self.simulator)
            vars(self).update(data=dataclasses.replace(rows, action_bounds=bounds), _notes=notes)
        super().__post_init__()
        checks.fields(self, check_simulator=checks.flag)
        is_concrete = not (checks.is_traced(self) or checks.is_staging())
        if self.simulator is not None and self._get_transform() is None and is_concrete:
            simulation.check_rows(self)

    @staticmethod
    @reads_log
    def from_log(
        log: LogLike,
        *,
        discount: float,
        policy: PolicyLike | None = None,
        held_out: float = 0.2,
        features: Features | None = None,
        scale: bool = True,
        seed: int = 0,
        simulator: Any = None,
        legal: LegalLike = None,
        minimize: bool | None = None,
        check_simulator: bool = True,
        action_bounds: Any = None,
        **options: Any,
    ) -> "FixedData":
        """Read a log as a problem of `Experience`.

        A state that is an id is observed as a one-hot vector. Numeric states are standardized by
        the rows that are not held out, and for linear values get a constant too. A network
        sees an image in its own shape. Where the log has propensities, each row has the `ratio` of
        the policy's probability to its propensity.

        Args:
            policy: The policy to evaluate, as in `evaluate`. A rule that learns one needs none.
            features: A basis or a JAX function of one state, to use as the observation instead.
            scale: False leaves numeric states as they are, and arrays of uint8 in that type.
            simulator: Where returns are measured. Its raw observations must be the log's states, in
                the order of the log's columns. A rollout scales or encodes them as the rows were.
            legal: The columns that say which actions are legal in each row's state: one for each
                action, or one of lists. For ids, "logged" allows those that the log takes there.
            minimize: Whether the rewards are costs, which are then negated, so that a rule learns
                the cheapest policy. A reward column that is named as a cost requires it.
            action_bounds: (low, high) for continuous actions, as numbers or vectors. By default
                they are the simulator's, or else the range of the log's actions.

        The other arguments are those of `evaluate` and of the class.
        """
        simulator = simulation.check_simulator("simulator", simulator)
        if action_bounds is not None or get_box(simulator) is not None:
            options["action_type"] = options.get("action_type") or "continuous"
        inputs = read_inputs(
            log,
            ["uniform" if policy is None else policy],
            discount,
            also_read=get_mask_columns(legal),
            features=features,
            keep_bytes=features is None,
            uses_starts=False,
            takes_continuous=True,
            **options,
        )
        _, estimand, (decoded,) = limit_to_task_length(inputs, can_count_steps=False)
        continuous = estimand.log.has_continuous_actions
        if (legal if continuous else action_bounds) is not None:
            raise ValueError(
                "legal is for discrete actions, and action_bounds for continuous ones."
            )
        masks = read_masks(legal, inputs.reading.source, estimand.log)
        by_row = masks is not None and estimand.log.states.ndim > 1
        kept, notes = kept_transitions(estimand, decoded, inputs.reading.source, by_row)
        units = episode_numbers("episodes", estimand.unit[kept], len(kept))
        training = ~get_held_out_mask(units, held_out, checks.integer("seed", seed, 0))
        scale, action_names = checks.flag("scale", scale), tuple[Any, ...]()
        if continuous:
            bounds, remarks = simulation.resolve_log_bounds(
                inputs.reading, action_bounds, simulator
            )
            seen = observations.observe_continuous(
                estimand, kept, training, features, scale, bounds
            )
            notes += remarks + ["The policy is not used: a rule learns one."] * (policy is not None)
        else:
            seen = observations.observe(estimand, kept, decoded, training, features, scale, masks)
            action_names = tuple(int(x) if is_whole(x) else x for x in estimand.log.actions)
        if resolve_direction(inputs.reading, minimize):
            costs: Any = seen.experience.reward
            seen = seen._replace(experience=dataclasses.replace(seen.experience, reward=-costs))
            notes.append("The rewards are the negatives of the log's costs.")
        episodes = units if estimand.unit_name == "episode" else None
        before = np.full(len(estimand.unit) + 1, -1)
        before[estimand.log.successor[kept]] = np.arange(len(kept))
        cuts, rows = before[kept] < 0, seen.experience
        if episodes is not None and (cuts | (before[kept] == np.arange(len(kept)) - 1)).all():
            rows = dataclasses.replace(rows, first=cuts)  # type: ignore[arg-type]
        transform = dataclasses.replace(
            seen.transform,
            columns=tuple(inputs.reading.roles.get("state", ())),
            keys=inputs.reading.state_keys,
            image_shape=_image_shape(inputs) if seen.transform.intercept else (),
        )
        fields: dict[str, Any] = {
            "steps": (estimand.step[kept], cuts),
            "lacks_ratios": not continuous and decoded.table is not None and rows.ratio is None,
            "lacks_policy": policy is None and not continuous,
            "combines_actions": inputs.reading.combines_actions,
            "one_run": estimand.is_one_run,
        }
        if unused := inputs.reading.unused:
            notes.append(f"Columns that were not used: {listed(unused)}.")
        notes = [*seen.notes[: 1 if policy is None else None], *inputs.reading.notes, *notes]
        names = _names(inputs, kept[np.unique(units, return_index=True)[1]])
        sample = None if simulator is None else simulation.sample_log(estimand)
        del inputs, estimand, _  # The log takes more memory than the rows that were made of it.
        problem = FixedLog(
            rows,
            held_out,
            episodes=episodes,
            seed=seed,
            num_states=transform.num_states,
            intercept=transform.intercept,
            uncovered=seen.uncovered,
            simulator=simulator,
            check_simulator=check_simulator,
            transform=transform,
            action_names=action_names,
            **fields,
        )
        if sample is not None:
            simulation.check_log(problem, sample)
        # Not fields, so that the wording of a note cannot stop an output directory from resuming.
        vars(problem).update(_notes=notes, _names=names)
        return problem

    def __repr__(self) -> str:
        whole = " in whole episodes" * (self.episodes is not None and bool(np.any(self.episodes)))
        split = (
            f"{self.num_training:,} rows to draw from, and {self.num_held_out:,} held out{whole}."
        )
        lines = [f"FixedData: {split}", *vars(self).get("_notes", ())]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


class FixedLog(FixedData, kw_only=True):
    """The result of `from_log`. Rows get one-hot vectors or a constant only once they are drawn.

    `num_states` and `intercept` repeat those of `transform`, as part of the log's identity in an
    output directory. `observations.Observed` describes `uncovered`.
    """

    num_states: int | None = static()
    intercept: bool = static()
    # Each row's step in its episode, and whether it continues no other row.
    steps: Any = dataclasses.field(default=None, metadata=DERIVED)
    # Whether the policy is not the logged one, and the log has no propensities.
    lacks_ratios: bool = dataclasses.field(default=False, metadata=DERIVED | STATIC)
    lacks_policy: bool = dataclasses.field(default=False, metadata=DERIVED | STATIC)
    combines_actions: bool = dataclasses.field(default=False, metadata=DERIVED | STATIC)
    one_run: bool = dataclasses.field(default=False, metadata=DERIVED | STATIC)
    uncovered: int = dataclasses.field(default=0, metadata=DERIVED | STATIC)
    transform: ObservationTransform = dataclasses.field(metadata=DERIVED)
    action_names: tuple[Any, ...] = dataclasses.field(default=(), metadata=DERIVED | STATIC)

    __repr__ = FixedData.__repr__

    def get_legal_actions_by_state(self) -> np.ndarray | None:
        """Return each id's mask of legal actions; None unless all its rows have the same mask."""
        rows: Any = self.data
        if self.num_states is None or rows.legal is None:
            return None
        table = np.ones((self.num_states, rows.legal.shape[1]), bool)
        table[rows.observation] = rows.legal
        return table if (table[rows.observation] == rows.legal).all() else None

    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        return self.steps

    def _check_coverage(self) -> None:
        if self.uncovered:
            raise ValueError(
                f"At {counted(self.uncovered, 'row')} the propensity is 1, so the logging policy "
                "takes no other action there, and the target policy does. No ratio can correct for "
                "that: give a policy that takes the logged action in those states."
            )

    def _described_apart(self) -> dict[str, Any]:
        """Return the entries that identify this log in an output directory, beside its fields.

        `first` and `ratio` are described apart from the rows, as format 2 has it. The transform and
        the actions' names matter only to a simulator.
        """
        rows: Any = self.data
        entries = {
            "data": dataclasses.replace(rows, first=None, ratio=None),
            SEQUENCE: digest(describe((rows.ratio, self.steps))),
        }
        if self.simulator is not None:
            entries[ACTING] = digest([self.transform.to_dict(), describe(self.action_names)])
        return entries | super()._described_apart()

    def _get_transform(self) -> ObservationTransform:
        return self.transform


def _image_shape(inputs: LogInputs) -> tuple[int, ...]:
    """Return a state's shape if the state is one column of arrays with several axes, else ()."""
    names, log = inputs.reading.roles.get("state", []), inputs.estimand.log
    shape = np.shape(inputs.reading.source.cell(names[0], log.row[0])) if len(names) == 1 else ()
    return shape if len(shape) > 1 else ()


def _names(inputs: LogInputs, first: np.ndarray) -> Names:
    """Where each row or episode stands in the log, given its `first` transition."""
    source, rows = inputs.reading.source, inputs.estimand.log.row[first]
    locations = [*map(source.locate_row, rows.tolist())]
    if inputs.estimand.unit_name == "row":
        return {"where": locations}
    if not (columns := inputs.reading.roles.get("episode")):
        return {"episode": [*range(len(rows))], "from": locations}
    codes, labels = source.ids(columns[0])
    return {"episode": labels[codes[rows]].tolist(), "from": locations}
