"""Prepares articulations for a step, by the forward pass of recursive Newton–Euler.

The geometry is that of the moment at which the substeps' forces act on average, and the speeds are those that the last
step's accelerations predict for its middle. With those of the start, a pendulum would gain energy.
"""

from types import SimpleNamespace
from typing import Any

from jax import lax

from jaxsleep._joints.active_set import AxisMode
from jaxsleep._joints.articulation.records import Base, JointGeometry, LinkLoads, LinkState
from jaxsleep._joints.compliant_axes import impact_law
from jaxsleep._joints.dense import or_identity
from jaxsleep._joints.drives import drive_along, limit_axes, stabilised, stabilising_armature
from jaxsleep._joints.kinematics import link_frames
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    compose,
    cross,
    dot,
    exponential,
    norm,
    reciprocal,
    rotate,
    select,
    symmetric,
    total,
    turned,
    unrotate,
    vec,
)
from jaxsleep._solver.spatial import LinkInertia, RigidInertia, SpatialMatrix, moved_twist, moved_wrench
from jaxsleep._state.compliance import AxisCompliance
from jaxsleep._state.flags import Kind
from jaxsleep._state.joints import TURN, Drive, JointKind
from jaxsleep._state.records import Snapshot


def zeros(like: Scalar, count: int) -> Vec:
    return Vec([lax.full_like(like, 0)] * count)


@kernel(
    reads={"axis": "drive compliance position velocity warm", "lane": "active axis"},
    writes={
        "dof": "drive compliance position initial travel mode direction rigid force load held child_inertia child_load"
    },
    adds={"node": "start"},
)
def gather_axis(later: bool, axis: Any, lane: Any) -> Groups:
    """Reads the axis of a DOF or a tendon, and adds it to the six axes of its node. Only some scenes damp `later`."""
    packed, position, speed, warm = select(lane.active, (axis.drive, axis.position, axis.velocity, axis.warm), 0.0)
    zero = lax.full_like(speed, 0)
    direction = Vec(select(lane.axis == i, 1 + zero, 0.0) for i in range(6))
    sizes = {
        "rigid": RigidInertia.size(),
        "child_inertia": SpatialMatrix.size(),
        "force": 6,
        "load": 6,
        "child_load": 6,
    }
    dof = {
        "drive": packed,
        "position": position,
        "initial": speed,
        "travel": zero,
        "held": zero,
        "direction": direction,
    }
    if hasattr(axis, "compliance"):
        own = AxisCompliance.unpack(lax.stop_gradient(select(lane.active, axis.compliance, 0.0)))
        dof["compliance"] = (own if later else own.replace(later=zeros(zero, 2))).pack()
    dof["mode"] = lax.stop_gradient(AxisMode.of_forces(Drive.unpack(packed), *warm[:3]).pack())
    return {
        "dof": dof | {name: zeros(zero, size) for name, size in sizes.items()},
        "node": {"start": Vec(direction * x for x in (position, speed, warm[3]))},
    }


@kernel(
    reads={"dof": "drive position initial direction", "node": "start", "axis": "drive", "world": "dt", "lane": "ball"},
    writes={"dof": "drive position initial direction"},
)
def align_ball(dof: Any, node: Any, axis: Any, world: Any, lane: Any) -> Groups:
    """Turns the DOFs of a ball joint near its limit, so that the first is the angle which that limit bounds."""
    *turns, whole = map(Drive.unpack, axis.drive)
    position, speed = node.start[0][TURN:], node.start[1][TURN:]
    (near, axes), own = limit_axes(whole, position, speed, world.dt), Drive.unpack(dof.drive)
    direction, upper = axes.T @ dof.direction[TURN:], select(dof.direction[TURN] > 0, whole.upper, own.upper)
    new = {"drive": drive_along(direction, own, turns, upper).pack()}
    new |= {"position": dot(direction, position), "initial": dot(direction, speed)}
    new["direction"] = vec(*dof.direction[:TURN], *direction)
    return {"dof": select(lane.ball & near, new, vars(dof))}


def base_pose(base: Base, way: Vec) -> tuple[Pose, Vec]:
    """Returns the pose and the centre of mass of a base that has gone so far."""
    center, orientation = base.center + way[:3], turned(base.orientation, way[3:])
    return Pose(center - rotate(orientation, base.own_center), orientation), center


def lead_time(substeps: int, dt: Scalar) -> Scalar:
    return dt * (0.5 - 0.5 / substeps)


@kernel(
    reads={
        "joint": "kind frames",
        "sides": "snapshot center_of_mass kind",
        "noted": "twist",
        "world": "dt",
        "lane": "has_base",
    },
    writes={"node": "base state"},
)
def load_base(substeps: int, joint: Any, sides: Any, noted: Any, world: Any, lane: Any) -> Groups:
    """Writes the state of a root's base into the root's own row, which stands for its parent."""
    now, own_center = select(lane.has_base, (Snapshot.unpack(sides.snapshot), sides.center_of_mass), 0.0)
    origin, moving = select(lane.has_base, now.position, joint.frames[0][:3]), vec(*now.velocity, *now.spin)
    twist, floats = select(sides.kind == Kind.KINEMATIC, moving, 0.0), joint.kind == JointKind.FREE
    base = Base(origin, (now.position - origin) + now.offset, or_identity(now.orientation), own_center, twist)
    pose, center = base_pose(base, select(floats, moving, twist) * lead_time(substeps, world.dt))
    state = LinkState(origin, *pose, center, center, twist, twist - noted.twist, twist, zeros(world.dt, 6))
    return {"node": {"base": base.pack(), "state": state.pack()}}


def placed_link(
    joint: Any, parent: Pose, parent_center: Vec, own_center: Vec, position: Vec, travel: Vec
) -> tuple[Pose, Vec, JointGeometry]:
    """Returns the pose and the centre of mass of a link whose joint has gone so far from a position."""
    travel = select(joint.kind == JointKind.FREE, 0 * travel, travel)  # that has moved its base
    across = Pose(position[:3] + travel[:3], compose(exponential(position[3:]), exponential(travel[3:])))
    before, after = (Pose(frame[:3], frame[3:]) for frame in joint.frames)
    frames = link_frames(joint.kind, parent.then(before).then(across).then(after.inverted()), after, own_center)
    geometry = JointGeometry(frames.anchor - parent_center, frames.center - frames.anchor, frames.frame)
    return frames.pose, frames.center, geometry


def _bias_acceleration(parent: LinkState, geometry: JointGeometry, speeds: Vec) -> Vec:
    """Adds the centripetal and Coriolis terms of one joint to the acceleration of its parent."""
    spin, relative = parent.mean_twist[3:], geometry.relative(speeds)
    at_anchor = moved_twist(parent.acceleration, geometry.reach)
    linear = at_anchor[:3] + cross(spin, cross(spin, geometry.reach) + relative[:3] * 2)
    angular, spin = at_anchor[3:] + cross(spin, relative[3:]), spin + relative[3:]
    return vec(*linear + cross(angular, geometry.arm) + cross(spin, cross(spin, geometry.arm)), *angular)


@kernel(
    reads={
        "joint": "kind frames reaction",
        "sides": "snapshot mass inertia center_of_mass linear_damping angular_damping torque push",
        "noted": "twist",
        "node": "start",
        "above": "state",
        "world": "dt",
        "lane": "has_link is_root held",
    },
    writes={"node": "state geometry inertia loads lever shift armature taken twist"},
    adds={"dof": "rigid force load held"},
)
def load_link(
    substeps: int, predicts: bool, joint: Any, sides: Any, noted: Any, node: Any, above: Any, world: Any, lane: Any
) -> Groups:
    """Places a link, and adds its inertia and its forces to the last DOF that moves it.

    Unless it `predicts`, the bias forces are those of the start and no armature is added, as in MuJoCo's integrators.
    """
    dt, parent, (position, speeds, accelerations) = world.dt, LinkState.unpack(above.state), node.start
    body = SimpleNamespace(**select(lane.has_link, vars(sides), 0.0))
    now = Snapshot.unpack(body.snapshot)
    pose, center, geometry = placed_link(
        joint, parent.pose, parent.center, body.center_of_mass, position, speeds * lead_time(substeps, dt)
    )
    pivot = select(joint.kind == JointKind.FIXED, parent.pivot, center - geometry.arm)
    mean_speeds = speeds + accelerations * (0.5 * dt) if predicts else speeds
    twist, mean_twist = geometry.link_twist(parent.twist, speeds), geometry.link_twist(parent.mean_twist, mean_speeds)
    jolt = moved_twist(parent.jolt, center - parent.center)
    acceleration = _bias_acceleration(parent, geometry, mean_speeds)
    state = LinkState(parent.origin, *pose, center, pivot, twist, jolt, mean_twist, acceleration)

    # The bias wrench is (m a, I α + ω × I ω).
    inertia, moving = LinkInertia.of(pose.orientation, body.mass, body.inertia), vec(*now.velocity, *now.spin)
    bias, spin = inertia.times(acceleration), mean_twist[3:]
    bias = vec(*bias[:3], *bias[3:] + cross(spin, symmetric(inertia.tensor) @ spin))
    linear, angular = ((lax.exp(-c * dt) - 1) * reciprocal(dt) for c in (body.linear_damping, body.angular_damping))
    applied = inertia.times(vec(*now.acceleration + now.velocity * linear, *now.spin * angular))
    applied = vec(*applied[:3], *applied[3:] + body.torque + body.push[3:])
    own_spin = rotate(now.orientation, symmetric(body.inertia) @ unrotate(now.orientation, now.spin))
    kick, start = inertia.times(moving - noted.twist - jolt), (now.position - parent.origin) + now.offset
    momentum = vec(*now.velocity, *own_spin) * body.mass
    loads = LinkLoads(applied, bias, kick, start, momentum, 0.5 * dot(momentum, moving))

    lever, length = center - pivot, select(lane.is_root, 0 * dt, norm(geometry.reach)) + norm(geometry.arm)
    own = {"state": state.pack(), "geometry": geometry.pack(), "inertia": inertia.pack(), "loads": loads.pack()}
    own |= {"lever": lever, "shift": pivot - parent.pivot, "taken": zeros(dt, 6), "twist": twist}
    tension = norm(joint.reaction[:3]) if predicts else 0 * dt
    own["armature"] = stabilising_armature(tension, length, dt, total(inertia.tensor[:3]) / 3)
    return {
        "node": own,
        "dof": {
            "rigid": RigidInertia(body.mass, lever * body.mass, inertia.tensor_about(lever)).pack(),
            "force": moved_wrench(applied - bias, lever),
            "load": moved_wrench(kick, lever),
            "held": lane.held.astype(dt.dtype),
        },
    }


@kernel(
    reads={"dof": "direction drive", "node": "geometry shift armature", "world": "dt", "lane": "first turns"},
    writes={"dof": "motion shift drive"},
)
def orient_dof(dof: Any, node: Any, world: Any, lane: Any) -> Groups:
    """Computes a DOF's unit twist. All DOFs of a joint share a pivot, so only the first is apart from its parent."""
    drive = Drive.unpack(dof.drive)
    return {
        "dof": {
            "motion": JointGeometry.unpack(node.geometry).relative(dof.direction),
            "shift": select(lane.first, node.shift, 0.0),
            "drive": stabilised(drive, select(lane.turns, node.armature, 0.0), world.dt).pack(),
        }
    }


@kernel(reads={"dof": "drive compliance position initial mode", "lane": "substep"}, writes={"dof": "law mode"})
def prepare_impacts(dof: Any, lane: Any) -> Groups:
    law = impact_law(getattr(dof, "compliance", None), Drive.unpack(dof.drive), dof.position, dof.initial, lane.substep)
    return {"dof": {"law": law.pack(), "mode": law.plausible(AxisMode.unpack(dof.mode)).pack()}}
