"""Computes MuJoCo's types of sensors. Each reader takes the ids of all sensors of its type, and returns their rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._joints.dense import product
from jaxsleep._queries.casts import cast_ray
from jaxsleep._runtime.math import (
    Vec,
    clip,
    columns,
    compose,
    conjugate,
    cross,
    dot,
    reciprocal,
    rotate,
    rotation_matrix,
    select,
    stacked,
    unrotate,
    vec,
)
from jaxsleep._scene.models.bodies import VISIBLE
from jaxsleep._scene.models.controls import actuator_view
from jaxsleep._scene.models.coordinates import set_coordinates
from jaxsleep._scene.models.enums import among
from jaxsleep._scene.models.joints import KINDS
from jaxsleep._scene.models.unsupported import on_scalar_joint
from jaxsleep._sensors.contact_points import ContactPoints, contact_points, contact_sensor, contact_wrenches, touches
from jaxsleep._sensors.scope import Motion, SensorScope, pick
from jaxsleep._sensors.volumes import contains
from jaxsleep._sensors.wrenches import equality_wrenches, tendon_wrenches
from jaxsleep._state.joints import AXES, DERIVED, Drive, JointKind

_RAY_FIELDS = "dist", "dir", "origin", "point", "normal", "depth"


class SensorReader(SensorScope):
    """Has a method for each type of sensor, or for each family of them."""

    def read(self, kind: str, sensors: np.ndarray) -> Array:
        """Returns the numbers of these sensors, one after the other."""
        m, ids = self.m, self.m.sensor_objid[sensors]
        families: dict[str, Callable[..., Any]] = {
            "FRAME": lambda: self._frame(kind.removeprefix("FRAME"), sensors),
            "SUBTREE": lambda: self._subtree(kind, ids),
            "JOINTLIMIT": lambda: self._limit(kind[-3:], ids, True),
            "TENDONLIMIT": lambda: self._limit(kind[-3:], ids, False),
        }
        readers: dict[str, Callable[..., Any]] = {
            "JOINTPOS": lambda: self.coordinates[0][m.jnt_qposadr[ids]],
            "JOINTVEL": lambda: self.coordinates[1][m.jnt_dofadr[ids]],
            "BALLQUAT": lambda: self.coordinates[0][m.jnt_qposadr[ids, None] + np.arange(4)],
            "BALLANGVEL": lambda: self.coordinates[1][m.jnt_dofadr[ids, None] + np.arange(3)],
            "TENDONPOS": lambda: self.tendons[0][ids],
            "TENDONVEL": lambda: self.tendons[1][ids],
            "ACTUATORPOS": lambda: self.actuators.length[ids],
            "ACTUATORVEL": lambda: self.actuators.velocity[ids],
            "ACTUATORFRC": lambda: self.actuators.force[ids],
            "JOINTACTFRC": lambda: self._on_joints(ids),
            "TENDONACTFRC": lambda: self._on_tendons(ids),
            "GYRO": lambda: self._at_sites(ids, lambda site: site.spin),
            "VELOCIMETER": lambda: self._at_sites(ids, lambda site: site.velocity),
            "ACCELEROMETER": lambda: self._at_sites(ids, lambda site: self.acceleration_of(site)[0]),
            "MAGNETOMETER": lambda: self._at_sites(ids, lambda _: columns(self.floats(m.opt.magnetic))),
            "FORCE": lambda: self._at_sites(ids, lambda site: self._transmitted(site)[:3]),
            "TORQUE": lambda: self._at_sites(ids, lambda site: self._transmitted(site)[3:]),
            "TOUCH": lambda: touches(self, self._points, ids),
            "CONTACT": lambda: jnp.concatenate([contact_sensor(self, self._points, x) for x in sensors]),
            "RANGEFINDER": lambda: self._ranges(sensors),
            "INSIDESITE": lambda: jnp.concatenate(list(map(self._inside, sensors))),
            "E_KINETIC": lambda: jnp.full(len(ids), self._kinetic_energy()),
            "E_POTENTIAL": lambda: jnp.full(len(ids), self._potential_energy()),
            "CLOCK": lambda: jnp.full(len(ids), self.state.time),
        }
        values = (readers.get(kind) or next(x for start, x in families.items() if kind.startswith(start)))()
        return (stacked(values) if isinstance(values, Vec) else values).ravel()

    @functools.cached_property
    def _points(self) -> ContactPoints:
        return contact_points(self)

    def _at_sites(self, ids: np.ndarray, quantity: Callable[[Motion], Vec]) -> Vec:
        sites = self.sites(ids)
        return unrotate(sites.pose.orientation, quantity(sites))

    def _frame(self, kind: str, sensors: np.ndarray) -> Vec:
        m = self.m
        own = self.objects(m.sensor_objtype[sensors], m.sensor_objid[sensors])
        if kind.endswith("ACC"):
            return self.acceleration_of(own)[kind == "ANGACC"]
        base = self.objects(m.sensor_reftype[sensors], m.sensor_refid[sensors])
        turn, arm = (
            compose(conjugate(base.pose.orientation), own.pose.orientation),
            own.pose.position - base.pose.position,
        )
        if kind == "QUAT" or kind.endswith("AXIS"):
            return turn if kind == "QUAT" else rotation_matrix(turn).T["XYZ".index(kind[0])]
        vectors = {
            "POS": arm,
            "LINVEL": own.velocity - base.velocity - cross(base.spin, arm),
            "ANGVEL": own.spin - base.spin,
        }
        return unrotate(base.pose.orientation, vectors[kind])

    def _summed(self, roots: np.ndarray, values: Vec) -> Vec:
        return columns(product(self.floats(self.subtrees(roots)), stacked(values)))

    def _subtree(self, kind: str, roots: np.ndarray) -> Vec:
        (position, velocity), mass = self.centers, self._summed(roots, vec(self.masses))[0]
        center, mean = (self._summed(roots, x * self.masses) * reciprocal(mass) for x in (position, velocity))
        if kind != "SUBTREEANGMOM":
            return center if kind == "SUBTREECOM" else mean
        arms, speeds = (pick(x, None) - pick(y, np.s_[:, None]) for x, y in ((position, center), (velocity, mean)))
        each = cross(arms, speeds) * self.masses[None] + pick(self.times_inertia(self.bodies.spin), None)
        return Vec(jnp.where(self.subtrees(roots), x, 0).sum(1) for x in each)

    @functools.cached_property
    def _needed(self) -> Vec:
        """Returns the wrench about the model's origin that each body needs, beyond what acts on it from outside."""
        (linear, angular), spin, bodies = self.accelerations, self.bodies.spin, self.state.bodies
        applied = columns(self.column(jnp.concatenate([bodies.force, bodies.torque], 1) + bodies.push))
        force = linear * self.masses - self.inward(applied[:3])
        torque = self.times_inertia(angular) + cross(spin, self.times_inertia(spin)) - self.inward(applied[3:])
        outside = columns(contact_wrenches(self, self._points) + equality_wrenches(self) + tendon_wrenches(self))
        return vec(*force, *torque + cross(self.centers[0], force)) - outside

    def _transmitted(self, sites: Motion) -> Vec:
        """Returns the wrench about each site that its body gets from its parent."""
        wrench = self._summed(sites.body, self._needed)
        return vec(*wrench[:3], *wrench[3:] - cross(sites.pose.position, wrench[:3]))

    def _on_tendons(self, ids: np.ndarray) -> Array:
        m = self.m
        own = among(m.actuator_trntype, "mjtTrn", "TENDON") & (m.actuator_trnid[:, 0] == ids[:, None])
        return jnp.where(own, self.actuators.force[None], 0).sum(1)

    def _on_joints(self, ids: np.ndarray) -> Array:
        """Sums the actuators' forces on these joints. Their moment arms are the derivatives of their speeds."""
        m, (qpos, qvel), force = self.m, self.coordinates, self.actuators.force

        def speeds(qvel: Array) -> Array:
            return actuator_view(set_coordinates(self.state, self.model, qpos, qvel), self.model).velocity

        if on_scalar_joint(m).all():
            arms = (m.actuator_trnid[:, 0] == ids[:, None]) * m.actuator_gear[m.actuator_outadr, 0]
            forces = (self.floats(arms) * force[None]).sum(1)
        else:
            forces = jax.vjp(speeds, qvel)[1](force)[0][m.jnt_dofadr[ids]]
        bounds = np.where(m.jnt_actfrclimited[ids, None], m.jnt_actfrcrange[ids], [-np.inf, np.inf])
        return clip(forces, *self.floats(bounds).T)

    def _limit(self, kind: str, ids: np.ndarray, of_joints: bool) -> Array:
        """Reads the distance beyond the margin of a violated limit, the speed away from it, or its force."""
        m = self.m
        joints = np.asarray(self.model.joints.index)[ids] if of_joints else self.model._layout.tendons[ids, 0]
        if (joints < 0).all():
            return self.floats(np.zeros(len(ids)))
        main = np.array(JointKind.MAIN)[KINDS[m.jnt_type[ids]]] if of_joints else DERIVED
        rows, axes = np.maximum(joints, 0) * AXES + main, self.state.multibody.axes
        position, speed = (axes.position[rows], axes.velocity[rows]) if of_joints else pick(self.tendons, ids)
        drive = Drive.unpack(columns(axes.drive[rows]))
        margin = self.floats((m.jnt_margin if of_joints else m.tendon_margin)[ids])
        side = jnp.where(position - drive.lower < drive.upper - position, 1, -1).astype(speed.dtype)
        violation = jnp.minimum(position - drive.lower, drive.upper - position) - margin
        if kind == "FRC":  # the limit of a ball joint acts on its first turning axis
            rows = np.where((main == DERIVED) & of_joints, rows - 3, rows)
            return jnp.where(joints >= 0, abs(self.probe.after.multibody.axes.warm[rows, 0]), 0)
        return jnp.where((joints >= 0) & (violation < 0), violation if kind == "POS" else side * speed, 0)

    def _ranges(self, sensors: np.ndarray) -> Array:
        m, sites = self.m, self.sites(self.m.sensor_objid[sensors])
        direction = rotation_matrix(sites.pose.orientation).T[2]
        rays = (
            self.frame.position + rotate(self.frame.orientation, sites.pose.position),
            rotate(self.frame.orientation, direction),
        )
        # A ray does not see its own body, and the world's geoms are bodies of their own here.
        unseen = np.zeros((len(sensors), len(self.state.bodies.alive)), bool)
        slots = np.array([part.body.index for part in self.model.geoms], int)
        for row, body in enumerate(sites.body):
            unseen[row, slots[(m.geom_bodyid == body) & (slots >= 0)]] = True

        def cast(origin: Array, direction: Array, exclude: Array) -> Any:
            return cast_ray(self.state, origin, direction, collision_mask=VISIBLE | 1, exclude=exclude)

        hit = jax.vmap(cast)(stacked(rays[0]), stacked(rays[1]), jnp.asarray(unseen))
        distance = jnp.where(hit.hit, hit.distance, -1)[:, None]
        vectors = {
            "dir": direction,
            "point": self.frame.inside(columns(hit.point)),
            "normal": self.inward(columns(hit.normal)),
        }
        values = {name: stacked(select(hit.hit, x, 0.0)) for name, x in vectors.items()}
        values |= {"dist": distance, "depth": distance, "origin": stacked(sites.pose.position)}
        wanted = [
            m.sensor_intprm[sensor, 0] >> i & 1
            for sensor in sensors
            for i, x in enumerate(_RAY_FIELDS)
            for _ in range(values[x].shape[1])
        ]
        return jnp.concatenate([values[name] for name in _RAY_FIELDS], 1).ravel()[np.flatnonzero(wanted)]

    def _inside(self, sensor: int) -> Array:
        m, site = self.m, self.m.sensor_refid[[sensor]]
        point = self.objects(m.sensor_objtype[[sensor]], m.sensor_objid[[sensor]]).pose.position
        return contains(m.site_type[site[0]], self.floats(m.site_size[site]), self.sites(site).pose, point).astype(
            point[0].dtype
        )

    def _kinetic_energy(self) -> Array:
        velocity, spin, armature = self.centers[1], self.bodies.spin, self.floats(self.m.dof_armature)
        energy = (dot(velocity, velocity) * self.masses + dot(spin, self.times_inertia(spin))).sum()
        energy += (armature * self.coordinates[1] ** 2).sum() + (
            self.floats(self.m.tendon_armature) * self.tendons[1] ** 2
        ).sum()
        return 0.5 * energy

    def _potential_energy(self) -> Array:
        """Sums that of gravity, and of the springs of joints and tendons."""
        m, energy, length = self.m, -(dot(self.gravity, self.centers[0]) * self.masses).sum(), self.tendons[0]
        stretch = length - clip(length, *self.floats(m.tendon_lengthspring).T)
        springs = (self.floats(m.tendon_stiffness) * stretch**2).sum()
        if len(joints := np.asarray(self.model.joints.index)[KINDS[m.jnt_type] != JointKind.FREE]):
            axes = self.state.multibody.axes.rows(
                jnp.asarray((joints[:, None] * AXES + np.arange(DERIVED)).ravel(), "int32"), "drive", "position"
            )
            drive = Drive.unpack(columns(axes["drive"]))
            springs += (drive.stiffness * (axes["position"] - drive.rest) ** 2).sum()
        return energy + 0.5 * springs * float(self.model._file.has("spring"))
