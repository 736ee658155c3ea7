"""Which episodes a log's certificate removes, where removing all would take too long."""

import math

import numpy as np

from jaxstab.algorithms.lstd import LSTD
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.engine.rule import takes_steps
from jaxstab.engine.schedules import order_shape
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.solution import Status
from jaxstab.ope.estimators.estimator import q_and_targets
from jaxstab.ope.estimators.fitting import PolicyFit
from jaxstab.ope.estimators.tabular import TabularDesign

# The budget for the default number of removals, in units of the cost of one tabular row.
_WORK_BUDGET = 2e8
_MIN_REMOVALS = 100


def get_default_count(fitted: PolicyFit, algorithm: Algorithm) -> int:
    """The default number of removals. `fitted` is a closed form's fit to the log."""
    design = fitted.estimator.design
    tabular, rows = isinstance(design, TabularDesign), len(design.reward)
    row_cost = 1 if tabular else 1 + design.size / 5
    if takes_steps(algorithm):
        work = rows + math.prod(order_shape(algorithm)) * row_cost
    elif isinstance(design, TabularDesign) and behaves_as(algorithm, LSTD):
        work = rows + 100 * design.num_states
    else:
        work = rows * row_cost + design.size**3 / 100
    return max(_MIN_REMOVALS, int(_WORK_BUDGET / (20_000 + work)))


def sample_removals(
    fitted: PolicyFit, label: np.ndarray, budget: int, random: np.random.Generator
) -> np.ndarray:
    """Each episode's weight in the mean removal gap; 0 if it is not removed.

    Episodes that look most influential count once each, and a uniform sample of the rest is
    weighted up to represent them all. `label` is each transition's episode.
    """
    count = label.max() + 1
    if count <= budget:
        return np.full(count, 1 / count)
    share = np.zeros(count)
    if fitted.estimator.whole.status is Status.OK:
        share[_rank_episodes(fitted, label)[: budget // 10]] = 1 / count
    others = np.flatnonzero(share == 0)
    sample = random.permutation(others)[: budget - np.count_nonzero(share)]
    share[sample] = len(others) / len(sample) / count
    return share


def _rank_episodes(fitted: PolicyFit, label: np.ndarray) -> np.ndarray:
    """The episodes, sorted by their best rank on three signs of influence.

    The signs are how far removing each of an episode's rows moves that row's Q; how far its rows
    and its start move the policy's value; and its total leverage, which is at least 1 if the
    episode alone determines some weight.
    """
    design, fit, count = fitted.estimator.design, fitted.estimator.whole, label.max() + 1
    (q, target), leverage = q_and_targets(design, fit), design.leverage()
    alone = leverage > 1 - 1e-6
    moves = np.where(alone, q, (q - target) * leverage / np.where(alone, 1, 1 - leverage))
    pull = fitted.value - design.start_values(fit.theta, np.ones(len(q)))
    by_start = np.bincount(label[fitted.estimand.starts.row], pull / max(len(pull) - 1, 1), count)
    by_rows = np.bincount(label, np.nan_to_num(fitted.changes), count)
    scores = (
        np.bincount(label[design.kept], moves**2, count),
        np.abs(by_rows + by_start),
        np.bincount(label[design.kept], leverage, count),
    )
    ranks = np.min([np.argsort(np.argsort(-score)) for score in scores], 0)
    return np.argsort(ranks, kind="stable")
