"""A short way to submit a run to the engine."""

import jax.numpy as jnp

from jaxstab.engine.edits import Dataset
from jaxstab.engine.run import Run, submit
from jaxstab.engine.schedules import Schedule
from jaxstab.models import get_model_for_data


def submitted(rule, rows, order, start, every=None, edit=None, unit=None, key=None):
    schedule, model = Schedule(given=jnp.asarray(order, jnp.int32)), get_model_for_data(rule, rows)
    return submit(Run(rule, model, Dataset(rows, unit), start, schedule, key, edit, every))
