"""Computes MuJoCo's `cinert`, `cvel` and `cfrc_ext` for a robot, which are all about its centre of mass."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._queries.contacts import contact_wrenches
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    columns,
    cross,
    dot,
    rotate,
    rotated_tensor,
    rotation_matrix,
    stacked,
    symmetric,
    vec,
)
from jaxsleep._state.state import State


def _center(position: Vec, orientation: Vec, center_of_mass: Vec) -> Vec:
    return position + rotate(orientation, center_of_mass)


def _centers(data: State, slots: np.ndarray) -> Array:
    rows = (columns(vars(data.bodies)[name][slots]) for name in ("position", "orientation", "center_of_mass"))
    return stacked(fused(_center, *rows))


def center_of_mass(data: State, slots: np.ndarray) -> Array:
    """Returns the common centre of mass of these bodies."""
    masses = data.bodies.mass[slots]
    return (_centers(data, slots) * masses[:, None]).sum(0) / masses.sum()


def _arms(data: State, slots: np.ndarray) -> Vec:
    return columns(_centers(data, slots) - center_of_mass(data, slots)[None])


def _inertia(arm: Vec, mass: Scalar, orientation: Vec, inertia: Vec) -> Vec:
    (x, y, z), square = arm, dot(arm, arm)
    shift = vec(square - x * x, square - y * y, square - z * z, -x * y, -x * z, -y * z)
    return vec(*(rotated_tensor(rotation_matrix(orientation), symmetric(inertia)) + shift) * mass, *arm * mass, mass)


def inertias(data: State, slots: np.ndarray) -> Array:
    """Returns each body's inertia tensor as six numbers, its first moment of mass, and its mass."""
    own = (columns(x[slots]) for x in (data.bodies.orientation, data.bodies.inertia))
    return stacked(fused(_inertia, _arms(data, slots), data.bodies.mass[slots], *own))


def twists(data: State, slots: np.ndarray) -> Array:
    """Returns each body's angular and then its linear velocity."""
    spin, velocity = columns(data.bodies.angular_velocity[slots]), columns(data.bodies.velocity[slots])
    return stacked(vec(*spin, *velocity - cross(spin, _arms(data, slots))))


def wrenches(data: State, slots: np.ndarray) -> Array:
    """Returns the torque and then the force of each body's contacts, at the end of the last step."""
    force, torque = (columns(x) for x in jnp.split(contact_wrenches(data)[slots], 2, 1))
    return stacked(vec(*torque + cross(_arms(data, slots), force), *force))
