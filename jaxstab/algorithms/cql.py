"""Conservative Q-learning (Kumar et al., 2020), for discrete actions."""

import dataclasses
from typing import Any, ClassVar

from jaxtyping import Array, Float

from jaxstab.algorithms.targeted import Targeted
from jaxstab.data.actions import gather_actions, log_sum_exp, mask_illegal
from jaxstab.data.experience import Experience
from jaxstab.engine.rule import SHIFTS_REWARD
from jaxstab.models import get_model
from jaxstab.numerics import checks


class CQL(Targeted):
    """Double DQN, with a penalty that lowers the values of actions which the data seldom take.

        delta = Q(w; s, a) - r - g Q(target; s', argmax Q(w; s', .))
        loss = delta^2 / 2 + penalty (logsumexp Q(w; s, .) - Q(w; s, a))

    Both the argmax and the logsumexp are over the legal actions. The policy is greedy in Q.

    >>> import jaxstab as js
    >>> row = js.Experience([[1.0]], [0], [0.0], [0.0], [[1.0]], next_policy=[[0.5, 0.5]])
    >>> js.fit(js.CQL(step_size=1.0, num_updates=1), row, order=[0]).weights.tolist()
    [0.5, -0.5]
    """

    penalty: float = dataclasses.field(default=1.0, metadata=SHIFTS_REWARD)
    """The weight of CQL's penalty; 0 gives Double DQN."""

    backup: ClassVar[str] = "double"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, penalty=checks.number)

    def _losses(self, weights: Any, target: Any, rows: Experience) -> Float[Array, " n"]:
        model: Any = get_model(self).policy_model()
        values = model.action_values(weights, rows.observation, training=True)
        taken = gather_actions(values, rows.action)
        errors = taken - model.td_targets(target, rows, chooser=weights)
        soft_maximum = log_sum_exp(mask_illegal(values, rows.legal))
        return errors**2 / 2 + self.penalty * (soft_maximum - taken)

    def _valid(self) -> Any:
        return super()._valid() & (self.penalty >= 0)
