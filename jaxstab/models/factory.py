"""Select the model that an algorithm declares. Only this module knows every kind of model."""

from jaxstab.data.experience import Experience
from jaxstab.models.actor_critic import ActorCriticModel
from jaxstab.models.continuous import ContinuousModel
from jaxstab.models.declarations import (
    ACTOR,
    SCORED,
    get_declared_backup,
    get_declared_networks,
    get_single_network,
    takes_continuous_actions,
)
from jaxstab.models.discrete_q import DiscreteQModel
from jaxstab.models.linear import LinearModel
from jaxstab.models.networks import Linear
from jaxstab.models.no_critic import NoCriticModel
from jaxstab.models.protocol import Model


def get_model(algorithm: object) -> Model:
    """The model that an algorithm declares, by its `networks`, its `value` and its `backup`."""
    backup, networks = get_declared_backup(algorithm), get_declared_networks(algorithm)
    if takes_continuous_actions(algorithm):
        if ACTOR not in networks:
            raise ValueError(
                f"{type(algorithm).__name__} is for continuous actions, so it needs an actor: list "
                f"its networks in the class, as in networks = {SCORED!r}, {ACTOR!r}."
            )
        return ContinuousModel(networks, True, "max")
    if networks:
        return (ActorCriticModel if ACTOR in networks else DiscreteQModel)(networks, True, backup)
    if (network := get_single_network(algorithm)) is not None:
        return DiscreteQModel({SCORED: network}, False, backup)
    return DiscreteQModel({SCORED: Linear()}, False, backup) if backup == "max" else LinearModel()


def get_model_for_data(algorithm: object, data: object) -> Model:
    """The model for fitting `data`, which must already be in the form that the algorithm takes."""
    model = get_model(algorithm)
    return NoCriticModel() if isinstance(data, Experience) and not model.reads_experience else model


def require_linear(algorithm: object, subject: str) -> None:
    """Raise if the algorithm has a network or a max backup, to which `subject` does not apply."""
    if (model := get_model(algorithm)).reads_experience:
        reason = "fits a network" if model.has_network else "backs up a maximum"
        raise ValueError(
            f"{subject} does not apply: it is for a fixed policy's linear values, and this "
            f"{type(algorithm).__name__} {reason}. Use the Stability study or certify, which take "
            "a log as FixedData.from_log."
        )
