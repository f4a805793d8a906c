"""Moves articulations to the end of the step, and finds their joints' reactions.

Integrating the joints conserves momentum only to second order, so a robot that flails would swim through empty space.
A floating tree is therefore moved as a whole, so that its centre of mass and momenta follow from the outer impulses.
Bias forces are explicit, so links that whip would gain energy without bound. A tree's speeds are scaled to remove that.
"""

from typing import Any

from jax import lax

from jaxsleep._base.constants import ROUNDING_WORK
from jaxsleep._joints.active_set import AxisMode
from jaxsleep._joints.articulation.load import base_pose, placed_link, zeros
from jaxsleep._joints.articulation.records import (
    Balance,
    Base,
    Correction,
    JointGeometry,
    LinkEnd,
    LinkLoads,
    LinkState,
)
from jaxsleep._joints.compliant_axes import unpacked_law
from jaxsleep._joints.drives import is_driven
from jaxsleep._joints.kinematics import moved_axes
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.math import (
    Pose,
    Vec,
    clip,
    cross,
    dot,
    finite,
    inverse,
    kahan_add,
    maximum,
    minimum,
    nonzero,
    norm,
    ratio,
    reciprocal,
    root,
    select,
    symmetric,
    unit,
    vec,
)
from jaxsleep._solver.spatial import LinkInertia, moved_twist, moved_wrench
from jaxsleep._state.flags import Health
from jaxsleep._state.joints import TURN, Drive, JointKind


@kernel(
    reads={"dof": "drive law mode position initial speed undamped travel impulse direction", "lane": "substep active"},
    writes={"axis": "position velocity warm"},
    adds={"node": "final restless"},
)
def store_axis(substeps: int, dof: Any, lane: Any) -> Groups:
    """Notes the forces from which the next step recovers the mode, and the acceleration from which it predicts."""
    law, drive, travel = unpacked_law(dof.law), Drive.unpack(dof.drive), dof.travel * lane.substep
    change, mode = getattr(dof, "undamped", dof.speed) + law.stop, AxisMode.unpack(dof.mode)
    limit, friction, motor, acceleration = vec(*law.split(mode, change, dof.impulse), change) * reciprocal(lane.substep)
    # A lock that has just stopped the axis, or a turned DOF of a ball joint, predicts nothing.
    steady = ~law.piece(mode).locked & (dot(dof.direction, (1,) * 6) == 1)
    if substeps > 1:  # nor does a jump in one substep, which the minmod limiter removes
        earlier = (-law.stop - dof.initial) * reciprocal(lane.substep * (substeps - 1))
        acceleration = clip(acceleration, minimum(2 * earlier, 0.0), maximum(2 * earlier, 0.0))
    warm = vec(limit, friction, motor, select(steady, acceleration, 0.0))
    new = {"position": dof.position + travel, "velocity": dof.speed, "warm": warm}
    kept = {"position": dof.position, "velocity": lax.full_like(travel, 0), "warm": zeros(travel, 4)}
    final = Vec(dof.direction * x for x in (dof.speed, travel))
    return {
        "axis": select(finite(new), new, kept),
        "node": {"final": final, "restless": is_driven(drive, dof.speed).astype(travel.dtype)},
    }


@kernel(reads={"dof": "drive speed"}, writes={"joint": "restless"})
def store_tendon(dof: Any) -> Groups:
    return {"joint": {"restless": is_driven(Drive.unpack(dof.drive), dof.speed)}}


@kernel(reads={"node": "base final", "joint": "kind", "world": "dt"}, writes={"node": "end", "noted": "twist"})
def move_base(node: Any, joint: Any, world: Any) -> Groups:
    """Writes the end of a root's base into the root's own row, which stands for its parent."""
    base = Base.unpack(node.base)
    pose, center = base_pose(base, select(joint.kind == JointKind.FREE, node.final[1], base.twist * world.dt))
    end = LinkEnd(*pose, center, base.twist, base.twist, base.twist * world.dt)
    return {"node": {"end": end.pack()}, "noted": {"twist": base.twist}}


@kernel(
    reads={
        "node": "start final state geometry inertia loads received",
        "above": "end",
        "joint": "kind frames",
        "sides": "center_of_mass inertia",
        "world": "dt",
        "lane": "has_link",
    },
    writes={"node": "end balance"},
)
def move_link(substeps: int, node: Any, above: Any, joint: Any, sides: Any, world: Any, lane: Any) -> Groups:
    """Places a link at the end of the step, and computes its terms of the `Balance`."""
    dt, parent, (speeds, travel) = world.dt, LinkEnd.unpack(above.end), node.final
    own_center, per_mass = select(lane.has_link, (sides.center_of_mass, sides.inertia), 0.0)
    before = Pose(parent.position, parent.orientation)
    pose, center, geometry = placed_link(joint, before, parent.center, own_center, node.start[0], travel)
    solved, state, loads = (
        JointGeometry.unpack(node.geometry),
        LinkState.unpack(node.state),
        LinkLoads.unpack(node.loads),
    )
    end = LinkEnd(
        *pose,
        center,
        geometry.link_twist(parent.twist, speeds),
        solved.link_twist(parent.solved_twist, speeds),
        solved.link_twist(parent.solved_travel, travel),
    )

    # The true momentum gains what the solver's did, and what the bias wrench took from that for the turning geometry.
    inertia = LinkInertia.unpack(node.inertia)
    mass, final = inertia.mass, LinkInertia.of(pose.orientation, inertia.mass, per_mass)
    gained = inertia.times(end.solved_twist - state.twist) - loads.kick + loads.bias * dt
    centers = vec(loads.center, state.center, center)
    momenta = Vec(map(moved_wrench, (loads.momentum, gained, final.times(end.twist)), centers))
    offset = loads.momentum[:3] - state.twist[:3] * mass - loads.kick[:3]
    energy, work = 0.5 * dot(end.twist, final.times(end.twist)), 0.5 * dot(gained, end.solved_twist + state.twist)
    balance = Balance(
        reaction=moved_wrench((gained - node.received) * reciprocal(dt) - loads.applied, state.center),
        mass=mass,
        centers=centers * mass,
        momenta=Vec(x[:3] for x in momenta),
        lacking_spin=(momenta[0] + momenta[1] - momenta[2])[3:],
        spin=momenta[2][3:],
        tensor=final.tensor_about(center),
        travel=end.solved_travel[:3] * mass + (loads.bias[:3] * (dt * (0.5 + 0.5 / substeps)) + offset) * dt,
        way=(norm(end.solved_travel[:3]) + norm(end.solved_travel[3:]) * (norm(center) + norm(solved.arm))) * mass,
        energy=energy,
        excess=energy - loads.energy - work,
        turning=dot(end.solved_travel[3:], end.solved_travel[3:]),
    )
    return {"node": {"end": end.pack(), "balance": balance.pack()}}


@kernel(reads={"node": "balance"}, adds={"above": "balance"}, elementwise=True)
def sum_subtree(node: Any) -> Groups:
    """Runs the backward pass of recursive Newton–Euler, along with the other sums."""
    return {"above": {"balance": node.balance}}


@kernel(reads={"node": "balance base", "joint": "kind", "world": "dt"}, writes={"node": "correction"})
def find_correction(whip_turn: float, node: Any, joint: Any, world: Any) -> Groups:
    """Gives a floating tree its true centre of mass and momenta, and takes any gain of energy out of its joints."""
    sums, base, floats = Balance.unpack(node.balance), Base.unpack(node.base), joint.kind == JointKind.FREE
    centers, (start, gained, end) = sums.centers * reciprocal(sums.mass), sums.momenta
    inertia = LinkInertia(sums.mass, LinkInertia(-sums.mass, sums.tensor).tensor_about(centers[2]))

    def twist_of(momentum: Vec) -> Vec:
        return vec(*momentum[:3] * reciprocal(sums.mass), *inverse(symmetric(inertia.tensor)) @ momentum[3:])

    # All twists and momenta below are taken at the centre of mass.
    shift = sums.centers[0] - sums.centers[2] + sums.travel
    spin = sums.lacking_spin - cross(centers[0], start) - cross(centers[1], gained) + cross(centers[2], end)
    # The shift is of second order in the travel. A larger one is rounding at rest, or links that were out of place.
    shift, lacking = select(floats & (norm(shift) < sums.way), (shift, vec(*start + gained - end, *spin)), 0.0)
    momentum, change = vec(*end, *sums.spin - cross(centers[2], end)), twist_of(lacking)

    # Only the motion relative to the twist T of the base, or to the mean twist, is scaled. Its energy is
    # E − T · P + T · I T / 2.
    rigid = select(
        floats, twist_of(momentum), moved_twist(base.twist, centers[2] - base.center - base.twist[:3] * world.dt)
    )
    relative = sums.energy - dot(rigid, momentum - inertia.times(rigid) * 0.5)
    excess = sums.excess + dot(change, momentum + lacking * 0.5) - ROUNDING_WORK * sums.energy
    weight = clip(sums.turning / whip_turn**2 - 1, 0.0, 1.0)
    scale = root(1 - clip(ratio(weight * excess, maximum(relative, 0.0)), 0.0, 1.0))
    twist = moved_twist(change + rigid * (1 - scale), -centers[2])
    return {"node": {"correction": Correction(shift * reciprocal(sums.mass), scale, twist).pack()}}


_MOTION = "position residual orientation velocity angular_velocity"


@kernel(
    reads={"node": "state geometry end balance restless", "above": "correction", "body": _MOTION + " health"},
    writes={"node": "correction", "body": _MOTION + " health", "joint": "reaction restless", "noted": "twist"},
)
def store_link(node: Any, above: Any, body: Any) -> Groups:
    state, end = LinkState.unpack(node.state), LinkEnd.unpack(node.end)
    correction = Correction.unpack(above.correction)
    twist = end.twist * correction.scale + moved_twist(correction.twist, end.center)
    position, residual = kahan_add(state.origin, 0.0, end.position + correction.shift)
    new = dict(zip(_MOTION.split(), (position, residual, end.orientation, twist[:3], twist[3:]), strict=True))
    anchor = state.center - JointGeometry.unpack(node.geometry).arm
    reaction = moved_wrench(Balance.unpack(node.balance).reaction, -anchor)
    usable = finite((new, reaction))
    new = select(usable, new, {name: getattr(body, name) for name in new})
    return {
        "node": {"correction": above.correction},
        "body": new | {"health": select(usable, body.health, Health.BROKEN)},
        "joint": {"reaction": select(usable, reaction, 0.0), "restless": node.restless > 0},
        "noted": {"twist": vec(*new["velocity"], *new["angular_velocity"])},
    }


@kernel(reads={"axis": "velocity", "node": "correction"}, writes={"axis": "velocity"})
def scale_axis(axis: Any, node: Any) -> Groups:
    """Applies the correction of its tree to the speed of a DOF."""
    scale = Correction.unpack(node.correction).scale
    return {"axis": {"velocity": axis.velocity * select(finite(scale), scale, 1.0)}}


@kernel(reads={"node": "base restless"}, adds={"node": "restless"})
def note_moving_base(node: Any) -> Groups:
    return {"node": {"restless": nonzero(Base.unpack(node.base).twist).astype(node.restless.dtype)}}


@kernel(reads={"node": "start final end correction", "joint": "kind"}, writes={"axis": "position velocity"})
def store_wide_joint(node: Any, joint: Any) -> Groups:
    """Overwrites the axes of a ball joint or a floating root, which do not move one by one."""
    correction = Correction.unpack(node.correction)
    speeds, position = node.final[0] * correction.scale, moved_axes(joint.kind, node.start[0], node.final[1])
    corrected = speeds + moved_twist(correction.twist, LinkEnd.unpack(node.end).center)
    speeds, angle = select(joint.kind == JointKind.FREE, corrected, speeds), position[TURN:]
    new = {"position": vec(*position, norm(angle)), "velocity": vec(*speeds, dot(unit(angle), speeds[TURN:]))}
    kept = {"position": vec(*node.start[0], norm(node.start[0][TURN:])), "velocity": zeros(speeds[0], 7)}
    return {"axis": select(finite(new), new, kept)}
