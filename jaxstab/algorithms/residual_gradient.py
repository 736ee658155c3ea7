"""The residual gradient (Baird, 1995), on double samples."""

from typing import ClassVar

from jaxtyping import Array, Float, Int

from jaxstab.data.transitions import DoubleSample
from jaxstab.engine.rule import Iterative
from jaxstab.numerics import checks
from jaxstab.numerics.linear import matmul
from jaxstab.numerics.record import static


class ResidualGradient(Iterative):
    """Stochastic gradient descent on `empirical_residual`, toward BRM's answer if there is one.

    With u and v the two outcomes' phi - g psi (see `Transitions`), and R and R' their rewards:

        w = w - alpha ((u.w - R) v + (v.w - R') u) / 2

    >>> import jaxstab as js
    >>> pairs = js.DoubleSample([[1.0]], [[1.0, 3.0]], [[0.5, 0.0]], [[[1.0], [1.0]]])
    >>> js.fit(js.ResidualGradient(step_size=1.0, num_updates=1), pairs, order=[0])
    Solution(OK: The fit succeeded. weights=[1.25])
    """

    step_size: float = 0.05
    """The step size alpha."""
    num_updates: int = static(default=5000)
    """T, the number of updates in all."""

    double_sampling: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.fields(self, step_size=checks.number, num_updates=checks.integer)

    def step(self, state: Array, row: DoubleSample, count: Int[Array, ""]) -> Float[Array, " d"]:
        u, v = (row.features - row.discount[i] * row.next_features[i] for i in (0, 1))
        first, second = matmul(u, state) - row.reward[0], matmul(v, state) - row.reward[1]
        return state - self.step_size * (first * v + second * u) / 2
