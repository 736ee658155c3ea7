"""What the theory of both papers guarantees, for a problem or for constants of your own.

Every bound takes a problem, and where it matters an algorithm, and reads its constants from them.
Any constant can be given as a keyword instead: see `Constants`. The result is a `Bound`, a float
with a verdict on whether it applies and beats the trivial bound. Each function is named after the
measured variable that it bounds.

The functions here are this project's own results, and are not peer reviewed. `printed_sarsa` and
`printed_brm` hold the papers' statements. Everything runs on the host, in float64.
"""

from jaxstab.bounds import printed_brm, printed_sarsa
from jaxstab.bounds.brm import (
    excess_residual,
    minimizer_threshold,
    residual_gap,
    suboptimality,
    value_error,
)
from jaxstab.bounds.constants import Constants
from jaxstab.bounds.empirical import empirical_excess_residual
from jaxstab.bounds.loss import split_loss
from jaxstab.bounds.result import Bound
from jaxstab.bounds.samples import samples_needed
from jaxstab.bounds.sarsa import (
    generalization_gap,
    off_distribution_stability,
    parameter_gap,
    target_risk,
    uniform_stability,
)

__all__ = [
    "Bound",
    "Constants",
    "empirical_excess_residual",
    "excess_residual",
    "generalization_gap",
    "minimizer_threshold",
    "off_distribution_stability",
    "parameter_gap",
    "printed_brm",
    "printed_sarsa",
    "residual_gap",
    "samples_needed",
    "split_loss",
    "suboptimality",
    "target_risk",
    "uniform_stability",
    "value_error",
]
