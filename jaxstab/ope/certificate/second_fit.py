"""The second fit of a log's certificate, which holds out spare episodes and some to test on."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxstab.certificates.certificate import GAPS, Certificate, Gap
from jaxstab.certificates.confidence import Level
from jaxstab.certificates.statements import TwinPlan
from jaxstab.numerics.keys import HostStream
from jaxstab.ope.inputs import LogInputs

# The largest share of a log's episodes that may be spare, and the share that is tested on.
_SPARE, _TEST = 0.4, 0.2
# The most episodes that are removed from the second fit.
_MAX_REMOVALS = 200


class Split(NamedTuple):
    """The episodes that the second fit holds out, and those that it fits, in a random order."""

    spare: np.ndarray
    test: np.ndarray
    fitted: np.ndarray

    @staticmethod
    def drawn(count: int, num_spare: int, seed: int) -> "Split":
        """Split `count` episodes at random. They are numbered in order of first appearance."""
        shuffled = HostStream.SPLIT.generator(seed).permutation(count)
        return Split(*np.split(shuffled, [num_spare, num_spare + int(_TEST * count)]))


def split_episodes(
    inputs: LogInputs, label: np.ndarray, level: Level, required: bool, seed: int
) -> tuple[Split, list[str]]:
    """Return the split, and a note if there are too few episodes to spare any.

    With `required`, the user asked for a quantile, so too few is an error.
    """
    name, count = inputs.estimand.unit_name, label.max() + 1
    if count < 2:
        raise ValueError(
            f"{inputs.reading.source.name} must have at least two {name}s, since one is removed."
        )
    spare, notes = level.min_draws, []
    if spare > _SPARE * count:
        shortage = (
            f"{level.format_requirement(name + 's')}, and so a log of "
            f"{int(np.ceil(level.min_draws / _SPARE)):,}. This one has {count:,}: lower the "
            "quantile or the confidence."
        )
        if required:
            raise ValueError(shortage)
        spare, notes = 0, [shortage]
    return Split.drawn(count, spare, seed), notes


def plan_twins(
    parts: Split, budget: int, random: np.random.Generator, resized: np.random.Generator
) -> TwinPlan:
    """A uniform sample of at most `budget` removals, and a random index for each spare episode."""
    few, share = parts.fitted[: min(budget, _MAX_REMOVALS)], np.zeros(sum(map(len, parts)))
    share[few] = 1 / len(few)
    return TwinPlan(share, parts.spare, random.choice(parts.fitted, len(parts.spare)), resized)


def build_failed_certificate(whole: Certificate, parts: Split, reason: str) -> Certificate:
    """The certificate of a second fit that `evaluate` would refuse to make."""
    removed = np.full(sum(map(len, parts)), np.nan)
    gap = Gap(np.nan, np.nan if len(parts.spare) else None, None, removed, removed[:0])
    gaps: dict[str, Any] = {name: gap for name in GAPS if name != "policy_gap"}
    return dataclasses.replace(
        whole,
        warnings=[f"The fit failed, so there are no bounds. {reason}"],
        setup=whole.setup | {"spare": len(parts.spare), "units": len(parts.fitted)},
        **gaps,
    )


def merge_certificates(whole: Certificate, second: Certificate) -> Certificate:
    """The whole log's removals, with the second fit's quantiles and test gaps."""
    gaps = {name: getattr(second, name) for name in ("prediction_gap", "bellman_gap")}
    for name in ("parameter_gap", "value_gap"):
        first, other = getattr(whole, name), getattr(second, name)
        gaps[name] = dataclasses.replace(other, expected=first.expected, removals=first.removals)
    setup = {name: second.setup[name] for name in ("spare", "test_rows")}
    new = [f"In the second fit: {x}" for x in second.warnings if x not in whole.warnings]
    return dataclasses.replace(
        whole,
        warnings=whole.warnings + new,
        setup=whole.setup | setup | {"second_fit": second.setup["units"]},
        **gaps,
    )
