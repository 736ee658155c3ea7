"""Which algorithms solve one linear system that is a sum over the rows."""

from jaxstab.algorithms.brm import BRM, BiasedBRM
from jaxstab.algorithms.lstd import LSTD
from jaxstab.engine.rule import needs_trajectory
from jaxstab.numerics.overrides import behaves_as


def is_closed_form(algorithm: object) -> bool:
    """Whether this is a built-in solver, whose linear system gets nothing from a row of zeros."""
    return any(behaves_as(algorithm, kind) for kind in (LSTD, BRM, BiasedBRM))


def is_least_squares(algorithm: object) -> bool:
    """Whether this is a built-in solver without a trace, so that each row adds an independent term.

    Such a solver can work from counts of the distinct rows, and removing a row has a closed form.
    """
    return is_closed_form(algorithm) and not needs_trajectory(algorithm)
