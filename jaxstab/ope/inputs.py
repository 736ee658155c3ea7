"""The first step of everything that is done with a log: read it once, and decode the policies."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstab.data.features import Features, OneHot, check_features
from jaxstab.log_io.columns import names_a_cost
from jaxstab.log_io.options import setting
from jaxstab.log_io.reading import Reading, read_log
from jaxstab.numerics import checks
from jaxstab.ope.estimand import MAX_HORIZON, Estimand, StartLike, ask
from jaxstab.ope.estimators.design import kept_transitions
from jaxstab.ope.policies.policy import Policy, PolicyLike, column_names, decode

type LogLike = (
    str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]
)


class LogInputs(NamedTuple):
    """A log as it was read, its discount, horizon and starts, and the decoded policies."""

    reading: Reading
    estimand: Estimand
    policies: list[Policy]

    def kept(self, policy: Policy) -> tuple[np.ndarray, list[str]]:
        """The transitions to fit for this policy, and a note on the others."""
        return kept_transitions(self.estimand, policy, self.reading.source)


def resolve_direction(reading: Reading, minimize: bool | None) -> bool:
    """Return whether lower values are better. For a reward named as a cost, the user must say."""
    if minimize is not None:
        return checks.flag("minimize", minimize)
    if names_a_cost(name := reading.roles["reward"][0]):
        raise ValueError(
            f"The reward {name!r} is named as a cost. If lower is better, pass minimize=True "
            "(--minimize); if higher is, minimize=False (--maximize)."
        )
    return False


def limit_to_task_length(inputs: LogInputs, can_count_steps: bool) -> LogInputs:
    """Give a task of a fixed length that horizon, if its states do not show the step.

    Without one, a fit would take the last step for a chance of terminating at every step. That is
    harmless only to the logged policy's undiscounted value. `can_count_steps` says whether the
    caller's algorithm takes a horizon.
    """
    reading, estimand, policies = inputs
    is_logged = bool(policies) and all(policy.table is None for policy in policies)
    harmless = is_logged and estimand.discount == 1 and estimand.starts.sampled
    if estimand.horizon is not None or not estimand.ended_by_clock.any() or harmless:
        return inputs
    length = int(estimand.step.max() + 1)
    if can_count_steps and length <= MAX_HORIZON:
        note = f"The horizon is {length:,} steps, after which the task ends in any state."
        reading = dataclasses.replace(reading, notes=[*reading.notes, note])
        return LogInputs(reading, dataclasses.replace(estimand, horizon=length), policies)
    if reading.options.episode_end == "terminated":
        return inputs
    raise ValueError(
        f"All episodes that reach {length:,} steps end there, in states that go on at earlier "
        f"steps. For a time limit, set {setting('episode_end', 'truncated')}. For a task of that "
        "length, put the step in the state, or use evaluate with LSTD, which takes a horizon. To "
        "fit the rows as they are, set episode_end='terminated'."
    )


def read_inputs(
    log: LogLike,
    policies: Sequence[PolicyLike],
    discount: float,
    *,
    horizon: int | None = None,
    start: StartLike | None = None,
    also_read: Sequence[str] = (),
    features: Features | None,
    names: Sequence[str] = (),
    takes_continuous: bool = False,
    **options: Any,
) -> LogInputs:
    """Check `evaluate`'s arguments, read the log and decode each policy.

    `names` label the policies in errors. `also_read` are further columns that the caller will use.
    If it `takes_continuous` actions and the log has them, no policy is decoded.
    """
    discount = checks.fraction("discount", discount)
    horizon = None if horizon is None else checks.integer("horizon", horizon, 1, MAX_HORIZON)
    if features is not None:
        check_features("features", features)
    used = [*(x for each in policies for x in column_names(each)), *also_read]
    reading = read_log(
        log,
        policy_columns=list(dict.fromkeys(used)),
        tabular=None if features is None else isinstance(features, OneHot),
        discount=discount,
        has_horizon=horizon is not None,
        **options,
    )
    estimand = ask(reading, discount, horizon, start)
    if reading.log.has_continuous_actions and takes_continuous:
        return LogInputs(reading, estimand, [Policy("learned", np.empty((0, 0)))])
    if reading.log.has_continuous_actions:
        raise ValueError(
            f"The actions of {reading.source.name} are continuous, and this is for discrete ones. "
            "To learn a policy, use TD3BC, IQL or BC on FixedData.from_log (jaxstab sweep --log). "
            f"If they are labels, set {setting('action_type', 'discrete')}."
        )
    decoded = []
    for k, policy in enumerate(policies):
        with naming(names[k]) if names else contextlib.nullcontext():
            decoded.append(decode(policy, reading, estimand))
    return LogInputs(reading, estimand, decoded)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which policy a ValueError is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"For the policy {name!r}: {error}") from error
