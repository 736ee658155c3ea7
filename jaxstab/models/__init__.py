"""Models, which say what an algorithm fits: the weights, their values, and their policy.

`protocol.py` defines `Model`. Each kind of model is one file, and `factory.py` selects among them.
"""

from jaxstab.models.factory import get_model, get_model_for_data, require_linear
from jaxstab.models.linear import LinearModel
from jaxstab.models.protocol import Model, TrueValues, TwinComparison

__all__ = [
    "LinearModel",
    "Model",
    "TrueValues",
    "TwinComparison",
    "get_model",
    "get_model_for_data",
    "require_linear",
]
