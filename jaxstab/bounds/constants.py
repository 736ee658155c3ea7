"""The constants that bounds are made of, and the assumptions that they must meet."""

import contextlib
import copy
import difflib
import functools
import math
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.bounds.exact import Exact
from jaxstab.models import require_linear
from jaxstab.numerics import checks
from jaxstab.numerics.projections import Projection
from jaxstab.numerics.protocols import check_part
from jaxstab.problems.modeled import known_model
from jaxstab.problems.protocols import Problem


def _number_or_infinity(name: str, value: Any, low: float = 0.0) -> float:
    """A number of at least `low`, or infinity."""
    if isinstance(value, float | np.floating) and value == math.inf:
        return math.inf
    return checks.number(name, value, low)


def _steps(name: str, value: Any) -> np.ndarray:
    steps = np.asarray(value)
    if steps.ndim != 1 or not steps.size or steps.dtype.kind not in "iuf":
        raise ValueError(f"{name} must list one number for each update, got shape {steps.shape}.")
    checks.every(name, steps, "finite and at least 0", lambda a: (a >= 0) & (a < math.inf))
    return steps.astype(np.float64)


class _Constant[Value]:
    """An attribute of `Constants` that is looked up, or computed, when it is first read."""

    def __init__(self, check: Callable[[str, Any], Value]) -> None:
        self.check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, constants: "Constants | None", owner: type | None = None) -> Value:
        if constants is None:
            return self  # type: ignore[return-value]
        value = constants._lookup(self.name)
        # NumPy's floats give infinity where Python's raise OverflowError or ZeroDivisionError.
        vars(constants)[self.name] = np.float64(value) if isinstance(value, float) else value
        return vars(constants)[self.name]


_OF_ALGORITHM = ("step_sizes", "target_period", "radius", "projection")
# Giving one of these changes the problem itself, so the other constants are computed with it.
_SETTINGS = ("discount", "action_values")
# A problem's stated value of one of these is ignored if another discount is given.
_DEPEND_ON_DISCOUNT = ("c_pi", "c_rho_mu", "min_residual", "min_msve")
_DEFAULTS = {"projection": "l2", "action_values": False}

# For each constant, a value at which the results that use it fail, and why.
_FAILURES = {
    "discount": (1, "The result needs a discount below 1."),
    "max_feature_norm": (math.inf, "The features are unbounded."),
    "max_reward": (math.inf, "The rewards are unbounded."),
    "radius": (math.inf, "The radius is infinite, so no projection bounds the weights."),
    "projection": ("none", "There is no projection, so nothing bounds the weights."),
    "rho_max": (math.inf, "Support is missing: the target policy goes where the data never do."),
    "nu": (0, "The Gram matrix is singular: the features are dependent under the data."),
    "c_pi": (math.inf, "Support is missing: the policy leads to states that the data never visit."),
    "c_rho_mu": (math.inf, "Support is missing: some policy leads where the data never go."),
    "xi": (0, "xi is 0, so the residual need not have a single minimizer."),
}


class Constants:
    """The constants in the bounds: given as keywords, or read from a problem and an algorithm.

    Every bound takes the same keywords, and takes a `Constants` in place of a problem, which saves
    computing them again. `policy`, of shape [states, actions], replaces the problem's target policy
    in the constants from `nu` to `min_msve`. A given `discount` or `action_values` replaces the
    problem's in every constant that depends on it. Below, mu is the data's distribution.

    Attributes:
        discount: Gamma.
        num_features: d, the number of weights.
        max_feature_norm: The greatest l2 norm of a feature vector: phi_max or L_max in the papers,
            and f or L in the bounds' formulas.
        max_reward: The greatest absolute reward: r_max in the papers, and r or R in the formulas.
        rho_max: The greatest ratio of a transition's target probability to its data probability.
        rho_min: The least such ratio.
        nu: The least eigenvalue of the Gram matrix under mu.
        c_pi: (1 - gamma) times the mu-norm of the inverse of I - gamma P.
        xi: nu (1 - gamma)^2 / c_pi^2.
        kernel_norm: The mu-norm of P, the transition matrix under the target policy.
        c_rho_mu: The concentrability of the start distribution, under any policies, against mu.
        min_residual: inf B, the least Bellman residual that the features allow.
        min_msve: The least mean squared value error that the features allow.
        action_values: Whether the weights describe Q; without a problem, False.
        step_sizes: The step size alpha of each of SARSA's T updates.
        target_period: K, the number of updates for which the target stays frozen.
        radius: W, the radius of the ball or box onto which the weights are projected.
        projection: "l2", "box" or "none"; without an algorithm, "l2".

    >>> import jaxstab as js
    >>> boyan = js.bounds.Constants(js.BoyanChain(undersampling=0.1))
    >>> print(f"{boyan.max_feature_norm**2:.4f} {boyan.max_reward} {boyan.rho_max:.3f}")
    8.7426 7.0 6.853
    """

    discount = _Constant[float](checks.fraction)
    num_features = _Constant[int](checks.integer)
    max_feature_norm = _Constant[float](_number_or_infinity)
    max_reward = _Constant[float](_number_or_infinity)
    rho_max = _Constant[float](functools.partial(_number_or_infinity, low=1))
    rho_min = _Constant[float](checks.fraction)
    nu = _Constant[float](checks.number)
    c_pi = _Constant[float](functools.partial(checks.positive, infinite=True))
    xi = _Constant[float](checks.number)
    kernel_norm = _Constant[float](_number_or_infinity)
    c_rho_mu = _Constant[float](_number_or_infinity)
    min_residual = _Constant[float](checks.number)
    min_msve = _Constant[float](checks.number)
    action_values = _Constant[bool](checks.flag)
    step_sizes = _Constant[np.ndarray](_steps)
    target_period = _Constant[int](functools.partial(checks.integer, high=2**62))
    radius = _Constant[float](functools.partial(checks.positive, infinite=True))
    projection = _Constant[Projection](
        functools.partial(checks.choice, options=typing.get_args(Projection))
    )

    def __init__(
        self,
        problem: "ConstantsSource" = None,
        algorithm: Algorithm | None = None,
        *,
        policy: Any = None,
        **given: Any,
    ) -> None:
        for name in given.keys() - _CHECKS.keys():
            close = difflib.get_close_matches(name, _CHECKS, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"they are {', '.join(_CHECKS)}."
            raise TypeError(f"{name!r} is not a constant of the bounds: {hint}")
        self._given = {name: _CHECKS[name](name, value) for name, value in given.items()}
        self._problem: Problem | None
        self._algorithm, self._policy = algorithm, policy
        self._exact: Exact | None = None
        if isinstance(problem, Constants):
            self._given = problem._given | self._given
            self._problem, self._exact = problem._problem, problem._exact
            self._algorithm = problem._algorithm if algorithm is None else algorithm
            self._policy = problem._policy if policy is None else policy
        else:
            self._problem = problem
        for role, part in (("problem", self._problem), ("algorithm", self._algorithm)):
            if part is not None:
                check_part(role, part)
        require_linear(self._algorithm, "A bound")
        changes = {name: self._given[name] for name in _SETTINGS if name in self._given}
        known = known_model(_changed(self._problem, changes))
        if known and (self._exact is None or policy is not None or given.keys() & _SETTINGS):
            self._exact = Exact(known, self._policy)

    def _lookup(self, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        if name == "xi":
            return float(self.nu * ((1 - self.discount) / self.c_pi) ** 2)
        of_algorithm = name in _OF_ALGORITHM
        source = self._algorithm if of_algorithm else self._problem
        if self._exact is not None and name in vars(Exact):
            return getattr(self._exact, name)
        if name in _DEPEND_ON_DISCOUNT and "discount" in self._given:
            stated = getattr(source, "discount", self.discount)
            source = source if self.discount == (stated() if callable(stated) else stated) else None
        # A user-defined problem may state any constant, as a field or a method.
        if (value := getattr(source, name, None)) is not None:
            with jax.enable_x64(True):
                return _CHECKS[name](name, value() if callable(value) else value)
        if name in _DEFAULTS:
            return _DEFAULTS[name]
        part = "a FittedSARSA" if of_algorithm else "a problem with a known model"
        raise ValueError(f"This bound needs {name}: give it as a keyword, or pass {part}.")

    def __repr__(self) -> str:
        lines = []
        for name in _CHECKS:
            with contextlib.suppress(ValueError):
                value = getattr(self, name)
                if name == "step_sizes":
                    value = f"{len(value):,} from {value[0]:.6g} to {value[-1]:.6g}"
                shown = f"{value:.6g}" if isinstance(value, float) else value
                if name != "projection" or self._algorithm is not None or name in self._given:
                    lines.append(f"{name:<17} {shown}")
        return "\n".join(lines + caveats(self))


_CHECKS = {name: x.check for name, x in vars(Constants).items() if isinstance(x, _Constant)}
# Where a bound finds the constants that it is not given.
ConstantsSource = Problem | Constants | None


def _changed(problem: Problem | None, settings: dict[str, Any]) -> Problem | None:
    """Return a copy of the problem with these settings, if its model is known.

    The copy skips the problem's checks, which might refuse a discount of 1.
    """
    if not settings or known_model(problem) is None:
        return problem
    problem = copy.copy(problem)
    vars(problem).update(settings)
    return problem


def parts(c: Constants) -> tuple[Problem | None, Algorithm | None, set[str]]:
    """Return the problem, the algorithm and the keyword names from which `c` was built."""
    return c._problem, c._algorithm, set(c._given)


def broken(c: Constants, *names: str) -> list[str]:
    """Return a sentence for each named constant whose value breaks a bound's assumptions.

    Only root causes are reported. Unless xi was given, the constants that it is computed from are
    checked in its place. A discount of 1 hides the infinite c_pi and c_rho_mu that it causes.
    """
    if "xi" in names and "xi" not in c._given:
        names = (*(name for name in names if name != "xi"), "discount", "nu", "c_pi")
    failed = [name for name in names if getattr(c, name) == _FAILURES[name][0]]
    hidden = ("c_pi", "c_rho_mu") if "discount" in failed else ()
    return [_FAILURES[name][1] for name in failed if name not in hidden]


def caveats(c: Constants) -> list[str]:
    """Why the constants are not exact, if they are not."""
    note = None if c._exact is None else c._exact.known.approximation()
    return [] if note is None else [note]


def max_td_feature_norm(c: Constants) -> float:
    """(1 + gamma) L, which bounds the norm of phi - gamma psi."""
    return (1 + c.discount) * c.max_feature_norm


def sample_size(value: Any) -> float:
    """Check `num_samples` and return it as a float, since it may exceed any integer type."""
    whole = isinstance(value, int) and not isinstance(value, bool) and 2**62 < value < 10**308
    return checks.number("num_samples", float(value) if whole else value, 1)


def suppress_float_warnings() -> np.errstate:
    """Silence NumPy's floating-point warnings, since the bounds rely on inf and on log 0 = -inf."""
    return np.errstate(all="ignore")
