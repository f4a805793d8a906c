"""Gathers what the sensors of one world read. Each part is computed when the first sensor asks for it.

Everything is expressed in the frame at which the model was added, and indexed by MuJoCo's ids.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._edits.joints.articulations import MOTION, gathered
from jaxsleep._joints.dense import or_identity, times
from jaxsleep._runtime.math import (
    Pose,
    Vec,
    columns,
    compose,
    conjugate,
    cross,
    rotate,
    select,
    stacked,
    symmetric,
    unit,
    unrotate,
)
from jaxsleep._scene.models.controls import ActuatorView, actuator_view, route_stretches
from jaxsleep._scene.models.coordinates import get_coordinates
from jaxsleep._scene.models.enums import member
from jaxsleep._scene.models.model import Model
from jaxsleep._scene.models.unsupported import fixed_tendons, wraps_of
from jaxsleep._sensors.probe import ProbeStep, probe
from jaxsleep._state.state import State


class Motion(NamedTuple):
    """Describes frames that are fixed to bodies."""

    body: np.ndarray
    pose: Pose
    lever: Vec  # from the body's centre of mass
    velocity: Vec
    spin: Vec


def pick(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


class SensorScope:
    """Holds one world and its model."""

    def __init__(self, state: State, model: Model) -> None:
        self.state, self.model, self.m, self.slots = state, model, model._file.model, np.asarray(model.bodies.index)
        frame = columns(model._layout.frame.astype(state.dt.dtype))
        self.frame = Pose(frame[:3], frame[3:])

    def floats(self, values: Any) -> Array:
        return jnp.asarray(np.asarray(values, self.state.dt.dtype))

    def inward(self, vectors: Vec) -> Vec:
        """Turns vectors from the scene's frame into the model's."""
        return unrotate(self.frame.orientation, vectors)

    def column(self, table: Array) -> Array:
        """Takes the rows of the model's bodies, with zeros for the world."""
        return gathered(table, jnp.asarray(self.slots))

    @functools.cached_property
    def bodies(self) -> Motion:
        own = {name: columns(self.column(x)) for name, x in self.state.bodies.pick(*MOTION, "center_of_mass").items()}
        turn = compose(conjugate(self.frame.orientation), unit(or_identity(own["orientation"])))
        position, turn = select(self.slots >= 0, (self.frame.inside(own["position"]), turn), 0.0)
        pose, spin = Pose(position, or_identity(turn)), self.inward(own["angular_velocity"])
        lever = -rotate(pose.orientation, own["center_of_mass"])
        return Motion(np.arange(self.m.nbody), pose, lever, self.inward(own["velocity"]) + cross(spin, lever), spin)

    def fixed_to(self, body: np.ndarray, position: Any, orientation: Any) -> Motion:
        """Returns frames with these poses in these bodies."""
        own = pick(self.bodies, body)
        pose = own.pose.then(Pose(columns(self.floats(position)), columns(self.floats(orientation))))
        arm = rotate(own.pose.orientation, columns(self.floats(position)))
        return Motion(body, pose, own.lever + arm, own.velocity + cross(own.spin, arm), own.spin)

    def objects(self, kinds: np.ndarray, ids: np.ndarray) -> Motion:
        """Returns the frames of bodies, inertial frames, geoms, sites or cameras. An id of -1 gives the world."""
        m = self.m

        def mount(kind: int, item: int) -> tuple[int, Any, Any]:
            if item < 0 or (name := member(kind, "mjtObj").lower()) == "xbody":
                return max(item, 0), np.zeros(3), (1, 0, 0, 0)
            if name == "body":
                return item, m.body_ipos[item], m.body_iquat[item]
            return tuple(getattr(m, f"{name.replace('camera', 'cam')}_{x}")[item] for x in ("bodyid", "pos", "quat"))

        return self.fixed_to(*map(np.array, zip(*map(mount, kinds, ids), strict=True)))

    def sites(self, ids: np.ndarray) -> Motion:
        return self.fixed_to(self.m.site_bodyid[ids], self.m.site_pos[ids], self.m.site_quat[ids])

    @functools.cached_property
    def masses(self) -> Array:
        return self.column(self.state.bodies.mass)

    @property
    def centers(self) -> tuple[Vec, Vec]:
        """Returns the position and the velocity of each centre of mass."""
        own = self.bodies
        return own.pose.position - own.lever, own.velocity - cross(own.spin, own.lever)

    def times_inertia(self, vectors: Vec) -> Vec:
        turn, tensor = self.bodies.pose.orientation, symmetric(columns(self.column(self.state.bodies.inertia)))
        return rotate(turn, tensor @ unrotate(turn, vectors)) * self.masses

    def subtrees(self, roots: np.ndarray) -> np.ndarray:
        """Returns a (root, body) mask."""
        below = np.arange(self.m.nbody) == roots[:, None]
        for body in range(1, self.m.nbody):
            below[:, body] |= below[:, self.m.body_parentid[body]]
        return below

    @functools.cached_property
    def gravity(self) -> Vec:
        return self.inward(columns(self.state.gravity))

    @functools.cached_property
    def coordinates(self) -> tuple[Array, Array]:
        return get_coordinates(self.state, self.model)

    @functools.cached_property
    def actuators(self) -> ActuatorView:
        return actuator_view(self.state, self.model)

    @functools.cached_property
    def tendons(self) -> tuple[Array, Array]:
        """Returns their lengths and speeds."""
        m, routes = self.m, self.model._layout.tendons[:, 1]
        weights = [np.zeros((m.ntendon, size)) for size in (m.nq, m.nv)]
        for tendon in np.flatnonzero(fixed_tendons(m)).tolist():
            for table, addresses in zip(weights, (m.jnt_qposadr, m.jnt_dofadr), strict=True):
                np.add.at(table[tendon], addresses[m.wrap_objid[wraps_of(m, tendon)]], m.wrap_prm[wraps_of(m, tendon)])
        both = stacked(Vec(times(self.floats(x), y) for x, y in zip(weights, self.coordinates, strict=True)))
        both += gathered(route_stretches(self.state), jnp.asarray(routes, "int32")) if (routes >= 0).any() else 0
        return both[:, 0], both[:, 1]

    @functools.cached_property
    def probe(self) -> ProbeStep:
        return probe(self.state)

    @functools.cached_property
    def accelerations(self) -> tuple[Vec, Vec]:
        """Returns the proper acceleration of each centre of mass, and the angular one."""
        own = columns(self.column(self.probe.acceleration))
        return self.inward(own[:3]) - self.gravity, self.inward(own[3:])

    def acceleration_of(self, frames: Motion) -> tuple[Vec, Vec]:
        linear, angular = pick(self.accelerations, frames.body)
        return linear + cross(angular, frames.lever) + cross(frames.spin, cross(frames.spin, frames.lever)), angular
