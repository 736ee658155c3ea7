"""`improve`: learn a policy from part of a log, and value it on the rest."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxstab.algorithms.lstd import LSTD
from jaxstab.algorithms.protocol import Algorithm, describe_algorithm
from jaxstab.data.features import Features
from jaxstab.log_io.options import reads_log
from jaxstab.log_io.reading import Reading
from jaxstab.numerics import checks
from jaxstab.numerics.keys import HostStream
from jaxstab.numerics.progress import progress_bar
from jaxstab.numerics.solution import Status
from jaxstab.ope import compare, split
from jaxstab.ope.estimand import Estimand, StartLike, ask
from jaxstab.ope.estimators import fitting
from jaxstab.ope.estimators.design import kept_transitions
from jaxstab.ope.inputs import (
    LogInputs,
    LogLike,
    limit_to_task_length,
    read_inputs,
    resolve_direction,
)
from jaxstab.ope.policies import learner, regions
from jaxstab.ope.policies.coordinates import coordinates, names_of, state_frame
from jaxstab.ope.policies.policy import Policy, decode
from jaxstab.ope.results.improvement import Improvement
from jaxstab.ope.verdict.intervals import Bootstrap

# A region of numeric states holds about this many times `min_rows` for each action.
_REGION_ROWS = 4
_MAX_REGIONS = 500


@reads_log
def improve(
    log: LogLike,
    *,
    discount: float,
    algorithm: Algorithm | None = None,
    features: Features | None = None,
    held_out: float = 0.5,
    min_rows: int = 10,
    num_resamples: int = 200,
    seed: int = 0,
    progress: bool | None = None,
    minimize: bool | None = None,
    start: StartLike | None = None,
    horizon: int | None = None,
    **options: Any,
) -> Improvement:
    """Learn a policy by policy iteration, and compare it with the logged one on unseen episodes.

    Where the log has too few rows to tell, the learned policy keeps to the logged one.

    Args:
        algorithm: What the learner fits with: `LSTD()` by default, or `BRM()`. The held-out
            episodes are always valued by LSTD, with the algorithm's ridge.
        held_out: The share of the episodes that the learner never sees.
        min_rows: An action with fewer rows in a state keeps its logged share there.
        seed: Seeds the split and the resamples.
        progress: Whether to show a bar; by default only in a terminal or a notebook.
        minimize: Whether lower values are better, as in `compare_policies`.
        horizon: Count only this many steps. The learned policy is the same at every step.

    The other arguments are those of `evaluate`.

    >>> log = {"s": [0] * 200, "a": ["x", "y"] * 100, "r": [1.0, 3.0] * 100, "done": [1] * 200}
    >>> learned = improve(log, discount=1)
    >>> learned.verdict, learned.policy.values.tolist()
    ('better', [['0', 'y', 1.0]])
    """
    algorithm = LSTD() if algorithm is None else algorithm
    if not fitting.has_closed_form(algorithm):
        raise ValueError(f"algorithm must be LSTD() or BRM(), got {type(algorithm).__name__}.")
    bootstrap = Bootstrap.checked(num_resamples, seed)
    min_rows = checks.integer("min_rows", min_rows)
    fitting.resolve_algorithm(algorithm, horizon)
    inputs = read_inputs(
        log, [], discount, horizon=horizon, start=start, features=features, **options
    )
    reading, whole, _ = limit_to_task_length(inputs, fitting.takes_horizon(algorithm))
    minimize = resolve_direction(reading, minimize)
    # Numeric starts that the user gave are states too, and need a region.
    states = whole.log.states
    reading = dataclasses.replace(reading, log=dataclasses.replace(reading.log, states=states))
    held = split.held_out_rows(whole, held_out, bootstrap.seed)
    parts = [dataclasses.replace(reading, log=split.part(reading.log, x)) for x in (~held, held)]
    training, testing = (_asked_of(x, whole) for x in parts)
    grouping, region, logged = _logged(reading, held, min_rows, bootstrap.seed)

    with progress_bar(learner.MAX_ITERATIONS + 2 * bootstrap.num_resamples, "fit", progress) as bar:
        kept = kept_transitions(training, Policy("logged", logged), reading.source)[0]
        learned = learner.learn(
            training,
            kept,
            region,
            logged,
            algorithm,
            features,
            min_rows,
            minimize,
            bar.update,
        )
        bar.update(learner.MAX_ITERATIONS - learned.iterations)
        policy = _for_users(reading, grouping, learned.table)
        old, new = (decode(x, parts[1], testing) for x in ("logged", policy))
        if old.per_row and testing.starts.row is None:
            old = dataclasses.replace(old, at_starts=logged[region[testing.starts.state]].toarray())
        inputs = LogInputs(
            parts[1], testing, [old, dataclasses.replace(new, name="the learned policy")]
        )
        bootstrap = bootstrap._replace(tick=bar.update)
        comparison, (_, evaluation) = compare.compared(
            inputs, ["logged", "learned"], LSTD(algorithm.ridge), features, bootstrap, minimize
        )

    changed = learned.changed[region[reading.log.state]]
    distinct = np.unique(reading.log.state, return_index=True)[1]
    warnings = []
    if learned.status is not Status.OK:
        outcome = "the last that had an answer" if learned.iterations else "the logged one"
        warnings.append(
            f"Fit {learned.iterations + 1} of the learner failed, so the policy is {outcome}. "
            f"{learned.status.message}"
        )
    if not changed.any() and comparison.loc["learned", "verdict"] == "better":
        comparison.loc["learned", "verdict"] = "cannot tell"
    return Improvement(
        policy=policy,
        evaluation=evaluation,
        comparison=comparison,
        kept_share=float(1 - changed[distinct].mean()),
        status=learned.status,
        warnings=warnings,
        held_out=held,
        setup={
            "algorithm": describe_algorithm(algorithm),
            "unit": whole.unit_name,
            "learned_from": len(np.unique(whole.unit[~held])),
            "held_out": len(np.unique(whole.unit[held])),
            "split": "in time" if whole.is_one_run else "at random",
            "iterations": learned.iterations,
            "min_rows": min_rows,
            "regions": None if grouping is None else len(grouping.centers),
            "kept_share_of_rows": float(1 - changed.mean()),
            "minimize": minimize,
        },
        _inputs=tuple(
            (name, Path(x).expanduser().absolute())
            for name, x in (("log", log), ("start", start))
            if isinstance(x, str | os.PathLike)
        ),
    )


def _asked_of(part: Reading, whole: Estimand) -> Estimand:
    """Return the `Estimand` for one part of a log, with the settings of the `whole` log's."""
    uniform = whole.starts.row is not None and not whole.starts.sampled
    start = "uniform" if uniform else None
    estimand = ask(part, whole.discount, whole.horizon, start)
    given = whole.starts.row is None
    return dataclasses.replace(estimand, starts=whole.starts) if given else estimand


def _logged(
    reading: Reading, held: np.ndarray, min_rows: int, seed: int
) -> tuple[regions.Regions | None, np.ndarray, sparse.csr_array]:
    """Return the `Regions`, each state's region, and the action frequencies [regions, actions].

    The `Regions` have no probabilities yet. For ids they are None, and each state is a region.
    Held-out rows count only in a region with no other rows, where the learner changes nothing.
    """
    log, grouping = reading.log, None
    region, count = np.arange(len(log.states)), len(log.states)
    if log.states.ndim > 1:
        frame, seen = state_frame(reading), log.state[~held]
        names = names_of(frame.iloc[seen])
        points = coordinates(frame, names)
        requested = len(seen) // (_REGION_ROWS * min_rows * len(log.actions))
        centers = regions.clustered(
            points[seen],
            int(np.clip(requested, 1, _MAX_REGIONS)),
            HostStream.REGIONS.generator(seed),
        )
        columns = list(frame.columns) if log.cells else []
        grouping = regions.Regions(names, centers, log.actions, np.empty(0), columns)
        region, count = regions.nearest(centers, points), len(centers)
    row_region = region[log.state]
    counted = ~held | ~np.isin(row_region, row_region[~held])
    return (
        grouping,
        region,
        learner.frequencies(row_region[counted], log.action[counted], (count, len(log.actions))),
    )


def _for_users(
    reading: Reading, grouping: regions.Regions | None, table: sparse.csr_array
) -> pd.DataFrame | regions.Regions:
    if grouping is not None:
        return dataclasses.replace(grouping, probabilities=table.toarray() / table.sum(1)[:, None])
    log, entries = reading.log, table.tocoo()
    probabilities = np.minimum(entries.data / table.sum(1)[entries.row], 1)
    columns = {"state": log.states[entries.row], "action": log.actions[entries.col]}
    return pd.DataFrame(columns | {"probability": probabilities})[probabilities > 0].reset_index(
        drop=True
    )
