"""Implements the public functions that read a model's sensors."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._runtime.math import clip
from jaxsleep._scene.models.coordinates import layout_of
from jaxsleep._scene.models.enums import among, member
from jaxsleep._scene.models.model import Model
from jaxsleep._scene.models.unsupported import simulated_sensors
from jaxsleep._sensors.readers import SensorReader
from jaxsleep._state.arguments import suggestion
from jaxsleep._state.batch import per_world
from jaxsleep._state.state import State


def _read(sensors: tuple[int, ...], state: State, model: Model) -> Array:
    reader, m, ids = SensorReader(state, model), model._file.model, np.array(sensors, int)
    owners = np.repeat(ids, m.sensor_dim[ids])  # the sensor of each number
    values = jnp.zeros(len(owners), state.dt.dtype)
    known = ids[simulated_sensors(m)[ids] & model._file.has("sensor")]
    for kind in np.unique(m.sensor_type[known]):
        own = known[m.sensor_type[known] == kind]
        values = values.at[np.flatnonzero(np.isin(owners, own))].set(reader.read(member(kind, "mjtSensor"), own))
    cut = (
        (m.sensor_cutoff > 0)
        & ~among(m.sensor_type, "mjtSensor", "CONTACT")
        & among(m.sensor_datatype, "mjtDataType", "REAL", "POSITIVE")
    )
    limits = reader.floats(np.where(cut, m.sensor_cutoff, np.inf)[owners])
    return clip(values, -limits, limits)


@functools.cache
def _compiled(sensors: tuple[int, ...]) -> Callable[..., Array]:
    def read(state: State, model: Model) -> Array:
        return _read(sensors, state, model)

    return per_world(read)


def _checked(state: State, model: Model, sensors: tuple[int, ...]) -> Array:
    if model._file.unread_sensors and not simulated_sensors(model._file.model)[list(sensors)].all():
        raise ValueError(
            f"jaxsleep does not simulate {model._file.unread_sensors}. Read the others with get_sensor, or load the "
            "model with ignore=('sensor_types',) to get zeros for these."
        )
    return _compiled(sensors)(state, model)


def get_sensors(state: State, model: Model) -> Array:
    """Returns MuJoCo's `sensordata` in its layout, as `mj_forward` gives it for this state.

    Sensors of accelerations, forces and contacts cost about four steps together, and the others much less.
    """
    layout_of(state, model)
    return _checked(state, model, tuple(range(len(model.sensors))))


def get_sensor(state: State, model: Model, name: str | int) -> Array:
    """Returns one sensor's part of `get_sensors`, given its name or its id. It computes no other."""
    layout_of(state, model)
    if isinstance(name, int | np.integer) and 0 <= name < len(model.sensors):
        return _checked(state, model, (int(name),))
    if not isinstance(name, str) or name not in model.sensors:
        raise ValueError(f"the model has no sensor {name!r}.{suggestion(str(name), filter(None, model.sensors))}")
    return _checked(state, model, (model.sensors.index(name),))
