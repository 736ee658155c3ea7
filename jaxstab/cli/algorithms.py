"""The algorithms that the command line offers."""

from typing import Any, Literal

import jaxstab as js

ALGORITHMS: dict[str, Any] = {
    "sarsa": js.FittedSARSA,
    "td": js.TD,
    "tdrc": js.TDRC,
    "gtd2": js.GTD2,
    "emphatic-td": js.EmphaticTD,
    "residual-gradient": js.ResidualGradient,
    "lstd": js.LSTD,
    "brm": js.BRM,
    "biased-brm": js.BiasedBRM,
}
AlgorithmName: Any = Literal[*ALGORITHMS]
# The rules that learn a policy, which only a sweep runs.
CONTROL: dict[str, Any] = {"dqn": js.TD, "double-dqn": js.TD, "cql": js.CQL, "iql": js.IQL}
CONTROL |= {"td3bc": js.TD3BC, "bc": js.BC}
RuleName: Any = Literal[*ALGORITHMS, *CONTROL]
# The settings that an algorithm's name implies. No flag may override them.
PRESETS = {"dqn": {"backup": "max"}, "double-dqn": {"backup": "double"}}
