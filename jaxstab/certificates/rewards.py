"""How a fit depends on its rewards."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxstab.algorithms.emphatic import EmphaticTD
from jaxstab.algorithms.fit import fit
from jaxstab.algorithms.gtd2 import GTD2
from jaxstab.algorithms.least_squares import is_closed_form
from jaxstab.algorithms.residual_gradient import ResidualGradient
from jaxstab.algorithms.td import TD
from jaxstab.algorithms.tdrc import TDRC
from jaxstab.bounds.result import Bound, create_bound
from jaxstab.certificates import spans
from jaxstab.certificates.certification_inputs import CertificationInputs
from jaxstab.data.transitions import importance
from jaxstab.models import get_model
from jaxstab.numerics import checks, trees
from jaxstab.numerics.overrides import behaves_as


def compute_sensitivity(inputs: CertificationInputs, readout: ArrayLike) -> np.ndarray:
    """The derivative of readout . w with respect to each reward, from one backward pass."""
    rows, start = inputs.precision.cast((inputs.fitted, inputs.start))
    with inputs.precision.activate():
        vector, shape = checks.floats("readout", readout, float), trees.flat(start).shape
        if vector.shape != shape:
            raise ValueError(
                f"readout must have shape {shape}, as the weights do, got {vector.shape}."
            )

        def read(reward: Array) -> Array:
            given: dict[str, Any] = {"key": inputs.key, "order": inputs.order}
            data = dataclasses.replace(rows, reward=reward)
            solution = fit(inputs.algorithm, data, initial_weights=start, **given)
            return vector @ trees.flat(solution.weights)

        value, slopes = jax.value_and_grad(read)(jnp.asarray(rows.reward))
        return np.where(np.isfinite(value), slopes, np.nan)


def bound_change(
    inputs: CertificationInputs, readout: ArrayLike, num_rewards: int, size: float
) -> Bound:
    """Bound the change in readout . w by `size` times the `num_rewards` largest sensitivities' sum.

    The bound applies only where the fit is known to be linear in the rewards.
    """
    count, size = checks.integer("num_rewards", num_rewards), checks.number("size", size)

    def worst(moves: np.ndarray) -> float:
        return size * np.sort(np.abs(moves), None)[-count:].sum()

    formula, unmet = worst(compute_sensitivity(inputs, readout)), []
    if np.isnan(formula):
        unmet.append("The fit has no answer.")
    elif (rule := spans.get_equivalent_sarsa(inputs.algorithm)) is None:
        if not is_linear(inputs.algorithm):
            unmet.append(
                "This algorithm is not known to be linear in the rewards, so the formula holds "
                "only for small changes."
            )
    elif rule.projection != "none" and importance(inputs.rows) is not None:
        unmet.append("With ratios the projection may act unnoticed: use projection='none'.")
    elif rule.projection != "none":
        with jax.enable_x64(True):
            solution = spans.solve_twins(inputs, rule, rewards=True)
        if not worst(solution.max_distance) <= solution.margin:
            unmet.append(
                "With such rewards the projection may act, and then the fit is not linear in "
                "them: raise the radius, or lower the size."
            )
    return create_bound("change with the rewards", formula, unmet=unmet)


def is_linear(algorithm: object) -> bool:
    """Whether this is a built-in algorithm whose fit is linear in the rewards."""
    if behaves_as(algorithm, TD):
        return algorithm.optimizer is None and not get_model(algorithm).reads_experience
    return is_closed_form(algorithm) or any(
        behaves_as(algorithm, kind) for kind in (TDRC, GTD2, EmphaticTD, ResidualGradient)
    )
