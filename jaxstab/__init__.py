"""Measure how stable batch reinforcement learning is, and how well it generalizes."""

import importlib as _importlib
import typing as _typing

from jaxstab.algorithms.bc import BC
from jaxstab.algorithms.brm import BRM, BiasedBRM, brm_system, empirical_residual
from jaxstab.algorithms.cql import CQL
from jaxstab.algorithms.emphatic import EmphaticTD
from jaxstab.algorithms.fit import fit
from jaxstab.algorithms.gtd2 import GTD2
from jaxstab.algorithms.iql import IQL
from jaxstab.algorithms.lstd import LSTD
from jaxstab.algorithms.residual_gradient import ResidualGradient
from jaxstab.algorithms.sarsa import FittedSARSA
from jaxstab.algorithms.sarsa_steps import sarsa_epochs, sarsa_update
from jaxstab.algorithms.td import TD
from jaxstab.algorithms.td3bc import TD3BC
from jaxstab.algorithms.tdrc import TDRC
from jaxstab.data.experience import Experience
from jaxstab.data.features import Fourier, OneHot, Polynomial, Radial
from jaxstab.data.transitions import DoubleSample, Transitions
from jaxstab.engine.rule import Iterative
from jaxstab.models.networks import MLP, Network
from jaxstab.numerics.record import static
from jaxstab.numerics.solution import Solution, Status
from jaxstab.numerics.version import __version__ as __version__
from jaxstab.problems.baird import Baird
from jaxstab.problems.boyan import BoyanChain
from jaxstab.problems.cart_pole import CartPole
from jaxstab.problems.chain_walk import ChainWalk
from jaxstab.problems.environment import Environment
from jaxstab.problems.finite import FiniteMDP
from jaxstab.problems.garnet import Garnet
from jaxstab.problems.generative import GenerativeModel
from jaxstab.problems.mountain_car import MountainCar
from jaxstab.problems.pendulum import Pendulum
from jaxstab.problems.random_walk import RandomWalk
from jaxstab.problems.replacement import Replacement
from jaxstab.studies.fitted_policy import FittedPolicy
from jaxstab.studies.policy_iteration import PolicyIteration
from jaxstab.studies.residual import BellmanResidual
from jaxstab.studies.stability import Stability
from jaxstab.studies.worst_case import WorstCase
from jaxstab.sweeps.program import sweep_arrays

# These need pandas, xarray or SciPy, which take longer to import than JAX, so each is imported
# when it is first used.
_DEFERRED = {
    "Certificate": "certificates.certificate",
    "Evaluation": "ope.results.evaluation",
    "FixedData": "ope.fixed_data",
    "Improvement": "ope.results.improvement",
    "best": "report.best",
    "bounds": "bounds",
    "certify": "certificates.certify",
    "certify_log": "ope.certify",
    "collect": "ope.collect",
    "compare": "report.compare",
    "compare_bounds": "comparisons.bounds",
    "compare_policies": "ope.compare",
    "evaluate": "ope.evaluate",
    "findings": "report.findings",
    "improve": "ope.improve",
    "load": "sweeps.results",
    "plot": "report.plot",
    "slope": "report.slope",
    "smallest_stable_period": "bounds.spectrum",
    "spectral_radius": "bounds.spectrum",
    "stable_region": "comparisons.region",
    "summarize": "report.summary",
    "sweep": "sweeps.sweep",
}
if _typing.TYPE_CHECKING:
    from jaxstab import bounds
    from jaxstab.bounds.spectrum import smallest_stable_period, spectral_radius
    from jaxstab.certificates.certificate import Certificate
    from jaxstab.certificates.certify import certify
    from jaxstab.comparisons.bounds import compare_bounds
    from jaxstab.comparisons.region import stable_region
    from jaxstab.ope.certify import certify_log
    from jaxstab.ope.collect import collect
    from jaxstab.ope.compare import compare_policies
    from jaxstab.ope.evaluate import evaluate
    from jaxstab.ope.fixed_data import FixedData
    from jaxstab.ope.improve import improve
    from jaxstab.ope.results.evaluation import Evaluation
    from jaxstab.ope.results.improvement import Improvement
    from jaxstab.report.best import best
    from jaxstab.report.compare import compare
    from jaxstab.report.findings import findings
    from jaxstab.report.plot import plot
    from jaxstab.report.slope import slope
    from jaxstab.report.summary import summarize
    from jaxstab.sweeps.results import load
    from jaxstab.sweeps.sweep import sweep
else:

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module 'jaxstab' has no attribute {name!r}")
        module = _importlib.import_module(f"jaxstab.{_DEFERRED[name]}")
        return globals().setdefault(name, module if name == "bounds" else getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_DEFERRED})


__all__ = [
    "BC",
    "BRM",
    "CQL",
    "GTD2",
    "IQL",
    "LSTD",
    "MLP",
    "TD",
    "TD3BC",
    "TDRC",
    "Baird",
    "BellmanResidual",
    "BiasedBRM",
    "BoyanChain",
    "CartPole",
    "Certificate",
    "ChainWalk",
    "DoubleSample",
    "EmphaticTD",
    "Environment",
    "Evaluation",
    "Experience",
    "FiniteMDP",
    "FittedPolicy",
    "FittedSARSA",
    "FixedData",
    "Fourier",
    "Garnet",
    "GenerativeModel",
    "Improvement",
    "Iterative",
    "MountainCar",
    "Network",
    "OneHot",
    "Pendulum",
    "PolicyIteration",
    "Polynomial",
    "Radial",
    "RandomWalk",
    "Replacement",
    "ResidualGradient",
    "Solution",
    "Stability",
    "Status",
    "Transitions",
    "WorstCase",
    "best",
    "bounds",
    "brm_system",
    "certify",
    "certify_log",
    "collect",
    "compare",
    "compare_bounds",
    "compare_policies",
    "empirical_residual",
    "evaluate",
    "findings",
    "fit",
    "improve",
    "load",
    "plot",
    "sarsa_epochs",
    "sarsa_update",
    "slope",
    "smallest_stable_period",
    "spectral_radius",
    "stable_region",
    "static",
    "summarize",
    "sweep",
    "sweep_arrays",
]
