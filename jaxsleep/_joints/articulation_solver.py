"""Solves articulations in reduced coordinates, with one articulation in each lane.

To contacts and chains, a link is a body whose `SpatialInverseMass` is that of the whole articulation at that link, with
mass splitting among the links that they act on. They sum their impulses on each link. After each sweep the articulation
applies those sums, and updates the twists of all its links.

Below, h is the substep, q̇ the speeds of the DOFs, J the link Jacobians and I the links' spatial inertias. G maps q̇ to
the speeds of all coordinates. H is the joint-space inertia, with the linear drives added. The table `held` has the
bounded impulses λ.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import LINK_SLACK
from jaxsleep._joints import limits_motors
from jaxsleep._joints.dense import combined, contract, diagonal, inverted, or_identity, picked, times
from jaxsleep._joints.dynamics import Dynamics, Inertia, forces_of, twists_of
from jaxsleep._joints.kinematics import LAYOUT, Skeleton, as_motions, on_dofs, with_derived
from jaxsleep._joints.limits_motors import Bounded, SweepKind
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    columns,
    cross,
    kahan_add,
    nonzero,
    norm,
    reciprocal,
    rotate,
    select,
    stacked,
    total,
    turned,
    vec,
)
from jaxsleep._solver.impact_solver import Wave
from jaxsleep._solver.spatial_inverse_mass import ENTRIES
from jaxsleep._state.flags import Kind
from jaxsleep._state.joints import AXES, TURN, Articulations, Drive, JointKind
from jaxsleep._state.records import Snapshot

_ROUNDS = 2  # over the bounded axes in each sweep; they cost little beside the links


def scratch_shapes(articulations: Articulations) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each scratch table, for one lane."""
    nodes, coordinates, dofs = (
        articulations.above.shape[-1],
        articulations.axes.shape[-1],
        articulations.coupling.shape[-1],
    )
    shapes = {
        "jacobian": (6, nodes, dofs),
        "inverse": (dofs, dofs),
        "rates": articulations.coupling.shape[-2:],
    }
    shapes |= dict.fromkeys(("force", "first", "before", "start", "actuation", "velocity", "travel"), (dofs,))
    shapes |= dict.fromkeys(("position", "compliance", "saturates", "wanted"), (coordinates,))
    shapes |= dict.fromkeys(("carried", "lacking", "received", "inertia", "places"), (nodes, 6))
    return (
        shapes
        | {"drive": (coordinates, Drive.size()), "substep": (1,)}
        | dict.fromkeys(("held", "impact_impulses"), (coordinates, 3))
    )


class _Bases(NamedTuple):
    """Holds the bodies that the root nodes start from, relative to the articulation's origin."""

    origin: Array
    center: Vec  # m, of mass
    orientation: Vec
    own_center: Vec  # m, in the body's frame
    twist: Array  # zero for a floating root, whose speeds are coordinates

    @classmethod
    def of(cls, skeleton: Skeleton, base: Any) -> "_Bases":
        now = Snapshot.unpack(columns(base.snapshot))
        origin = skeleton.origin(stacked(now.position))
        twist = select((base.kind == Kind.KINEMATIC)[..., None], stacked(vec(*now.velocity, *now.spin)), 0.0)
        center = (now.position - columns(origin)) + now.offset
        return cls(origin, center, or_identity(now.orientation), columns(base.center_of_mass), twist)

    def after(self, skeleton: Skeleton, time: Array, travel: Array) -> tuple[Pose, Vec]:
        """Returns their poses and centres of mass after `time`, in which the DOFs have moved by `travel`."""
        floats = (skeleton.joint.kind == JointKind.FREE)[..., None]
        way = columns(select(floats, skeleton.by_node(travel), self.twist * time[..., None]))
        return fused(_advanced, self.center, self.orientation, self.own_center, way)


def _advanced(center: Vec, orientation: Vec, own_center: Vec, way: Vec) -> tuple[Pose, Vec]:
    center, orientation = center + way[:3], turned(orientation, way[3:])
    return Pose(center - rotate(orientation, own_center), orientation), center


def _external_wrench(inertia: Inertia, acceleration: Vec, torque: Vec, twist: Vec, damping: Vec, dt: Scalar) -> Vec:
    """Returns the external wrench on a link, with its damping."""
    linear, angular = ((jnp.exp(-c * dt) - 1) * reciprocal(dt) for c in damping)
    wrench = inertia.times(vec(*acceleration + twist[:3] * linear, *twist[3:] * angular))
    return vec(*wrench[:3], *wrench[3:] + torque)


def _stable_armature(dynamics: Dynamics, drive: Drive, dt: Array) -> Array:
    """Returns each coordinate's armature, with turning ones raised to be stable under the joint's last reaction."""
    skeleton, placed = dynamics.skeleton, dynamics.placed
    above = skeleton.articulation.above
    behind = select(above >= 0, norm(columns(picked(stacked(placed.center), above)) - placed.anchor), 0.0)
    force, own = norm(columns(skeleton.joint.reaction[..., :3])), total(dynamics.inertia.tensor[:3]) / 3
    lacking = limits_motors.stabilising_armature(force, behind + norm(placed.center - placed.anchor), dt, own)
    places = skeleton.articulation.coordinates
    turns = (places % AXES >= TURN) & (places % AXES < TURN + 3)
    return jnp.maximum(select(turns, picked(lacking, places // AXES), 0.0), drive.armature)


def _link_inverse_masses(jacobian: Array, inverse: Array, mass: Array, radius: Array, shares: Array) -> Array:
    """Returns each link's inverse spatial inertia J H⁻¹ Jᵀ, regularised and multiplied by the mass-splitting factor."""
    answers = contract("tckn,tnm->tckm", jacobian, inverse)
    entries = [(answers[:, i] * jacobian[:, j]).sum(-1) for i, j in ENTRIES]
    # A contact along a direction in which a link cannot move would otherwise push without bound.
    square = radius * radius
    slack = LINK_SLACK * (total(entries[:3]) + square * total(entries[6:9]) + reciprocal(mass.sum(1, keepdims=True)))
    entries[:3] = [x + slack for x in entries[:3]]
    entries[6:9] = [x + slack * reciprocal(square) for x in entries[6:9]]
    return jnp.stack(entries, -1) * shares[:, None, None]


_SKELETON = {"articulation": LAYOUT + " twists", "base": "snapshot center_of_mass kind", "world": "dt"}


@kernel(
    reads=_SKELETON
    | {
        "joint": "kind bodies frames reaction",
        "axis": "drive position velocity warm",
        "sides": "snapshot mass inertia center_of_mass linear_damping angular_damping",
        "body": "torque push",
        "lane": "shares struck",
    },
    writes={
        "system": "jacobian inverse rates force first before velocity position compliance saturates carried "
        "lacking inertia places drive substep held",
        "solver": "twist response",
    },
    whole=True,
)
def load_articulation(
    substeps: int, articulation: Any, joint: Any, axis: Any, sides: Any, body: Any, base: Any, world: Any, lane: Any
) -> Groups:
    """Computes each articulation's Jacobians, inverse joint-space inertia and generalised forces for one step."""
    skeleton, dt = Skeleton(articulation, joint), world.dt[:, None]
    dofs, bases, substep = skeleton.dofs, _Bases.of(skeleton, base), dt / substeps
    position, velocity = axis.position[:, :dofs], axis.velocity[:, :dofs]
    # The geometry is taken when the substeps' forces act on average. That of the start would add energy.
    lead = (dt - substep) / 2
    poses, pivots = bases.after(skeleton, lead, velocity * lead)
    placed = skeleton.placed(skeleton.moved(position, velocity * lead), poses, sides.center_of_mass)
    dynamics = Dynamics.of(skeleton, placed, sides.mass, sides.inertia)
    jacobian, inertia, carrying = dynamics.jacobian, dynamics.inertia, as_motions(bases.twist, pivots)

    # Any change ΔV of a link's twist since the last step, beyond what its base's change explains, counts as an impulse.
    # So the step starts from first = q̇ + H⁻¹ Jᵀ I ΔV.
    now = Snapshot.unpack(columns(sides.snapshot))
    twist = vec(*now.velocity, *now.spin)
    jolt = skeleton.twists(placed, as_motions(bases.twist - articulation.twists[:, :, 1], pivots))
    kick = inertia.times(twist - columns(articulation.twists[:, :, 0] + jolt))
    pushed = ((body.push != 0) | (stacked(kick) != 0) & (jolt == 0)).any((1, 2))

    position, rates = skeleton.derived(position)
    drive, speed = Drive.unpack(columns(axis.drive)), with_derived(rates, velocity)
    drive = drive.replace(armature=_stable_armature(dynamics, drive, dt))
    saturates = limits_motors.may_saturate(drive, position, speed, substep, (lane.struck | pushed)[:, None])
    motor = limits_motors.motor(drive, position, substep)
    # H = Σ Jᵀ I J + Gᵀ diag(armature + h damping + h² stiffness / 2) G, over springs and unsaturated motors.
    added = limits_motors.spring(drive, position, substep).mass + select(saturates, 0.0, motor.mass)
    matrix = dynamics.mass_matrix() + contract("txn,txm->tnm", rates * added[:, dofs:, None], rates)
    own = jnp.diagonal(matrix, axis1=1, axis2=2)
    rounding = 4 * jnp.finfo(own.dtype).eps * own
    inverse = inverted(matrix + diagonal(select(skeleton.nodes < 0, 1.0, added[:, :dofs] + rounding)))

    first = velocity + times(inverse, forces_of(jacobian, stacked(kick)))
    torque, damping = columns(body.torque + body.push[..., 3:]), vec(sides.linear_damping, sides.angular_damping)
    applied = stacked(fused(_external_wrench, inertia, now.acceleration, torque, twist, damping, dt))
    # force = Jᵀ (applied − bias(q̇ₘ)), with q̇ₘ = first + H⁻¹ (Jᵀ (applied − bias(first)) + last other forces) dt / 2.
    # That is one iteration of the midpoint rule, without which a whirling articulation would gain or lose energy.
    guess = forces_of(jacobian, applied - dynamics.bias(first, carrying, pivots)) + axis.warm[:, :dofs, 3]
    applied -= dynamics.bias(first + times(inverse, guess) * (dt / 2), carrying, pivots)

    # The Delassus matrix of the coordinates is G H⁻¹ Gᵀ.
    across = contract("txn,tnm->txm", rates, inverse)
    sideways = jnp.concatenate([inverse, across], 1)
    compliance = jnp.concatenate([sideways, contract("trn,txn->trx", sideways, rates)], 2)
    busy = limits_motors.is_busy(drive, position, speed, dt, saturates)
    actuation = select(saturates, limits_motors.within_force(drive, motor.explicit(speed), substep), 0.0)
    carried = skeleton.twists(placed, carrying)
    system = {
        "jacobian": jacobian,
        "inverse": inverse,
        "rates": rates,
        "force": forces_of(jacobian, applied),
        "first": first,
        "before": first,
        "velocity": first,
        "position": position,
        "compliance": limits_motors.shared_compliance(compliance, busy),
        "saturates": saturates.astype(dt.dtype),
        "carried": carried,
        "lacking": -applied,
        "inertia": stacked(inertia.tensor),
        "places": stacked(vec(*placed.center, *placed.anchor)),
        "drive": stacked(drive.pack()),
        "substep": substep,
        "held": stacked(vec(axis.warm[..., 0] * substep, axis.warm[..., 1] * substep, actuation)),
    }
    twists = twists_of(jacobian, first) + carried
    response = _link_inverse_masses(jacobian, inverse, sides.mass, now.radius, lane.shares)
    return {"system": system, "solver": {"twist": twists, "response": response}}


_SYSTEM = "jacobian inverse rates position carried drive substep saturates"


def _positions(system: Any) -> Array:
    """Returns the present coordinates, q₀ + h G travel."""
    return system.position + with_derived(system.rates, system.travel) * system.substep


def _velocity(system: Any, start: Array, actuation: Scalar, wrenches: Array, held: Array) -> Array:
    """Returns q̇ = start + H⁻¹ (actuation + Jᵀ wrenches + Gᵀ λ).

    The impulses are summed first, so that those that balance leave no rounding error for a light link to magnify.
    """
    forces = actuation + forces_of(system.jacobian, wrenches) + on_dofs(system.rates, total(columns(held)))
    return start + combined(forces, system.inverse)


def _sweep_bounded(
    sweep: SweepKind, system: Any, wanted: Array, position: Array, velocity: Array, held: Array
) -> tuple[Array, Array]:
    """Runs projected Jacobi rounds over the bounded axes, and returns the new speeds and bounded impulses."""
    drive = Drive.unpack(columns(system.drive))
    bounded = Bounded(drive, system.compliance, system.saturates > 0, wanted, system.substep)
    old = columns(held)
    for _ in range(_ROUNDS):
        # λ is updated by `Bounded.swept` at the speeds G q̇, and then q̇ ← q̇ + H⁻¹ Gᵀ Δλ.
        new = fused(limits_motors.SWEEPS[sweep], bounded, position, with_derived(system.rates, velocity), old)
        velocity, old = velocity + combined(on_dofs(system.rates, total(new - old)), system.inverse), new
    return velocity, stacked(old)


def _twists(system: Any, velocity: Array) -> Array:
    """Returns the twists of the links: J q̇, plus what a kinematic base adds."""
    return twists_of(system.jacobian, velocity) + system.carried


@kernel(
    reads={
        "system": _SYSTEM + " compliance first velocity impact_impulses",
        "solver": "impact_impulse twist",
        "island": "wave",
    },
    writes={"system": "velocity impact_impulses", "solver": "twist"},
    whole=True,
)
def solve_articulation_impact(system: Any, solver: Any, island: Any) -> Groups:
    """Applies the impact impulses on the links, and enforces the limits, in the islands that have an impact wave."""
    # q̇ = first + H⁻¹ (Jᵀ Λ + Gᵀ λ), for the step's summed impact impulses Λ on the links and λ at the limits.
    velocity = _velocity(system, system.first, 0.0, solver.impact_impulse, system.impact_impulses)
    velocity, impact_impulses = _sweep_bounded(
        SweepKind.IMPACT, system, system.position, system.position, velocity, system.impact_impulses
    )
    struck = Wave.unpack(columns(island.wave)).weight[:, None] > 0
    return {
        "system": {
            "velocity": select(struck, velocity, system.velocity),
            "impact_impulses": select(struck[..., None], impact_impulses, system.impact_impulses),
        },
        "solver": {"twist": select(struck[..., None], _twists(system, velocity), solver.twist)},
    }


@kernel(
    reads={"system": "before velocity", "island": "wave"},
    writes={"system": "before"},
    adds={"system": "travel"},
    whole=True,
)
def rewind_articulation(system: Any, island: Any) -> Groups:
    """Takes back the travel that an impact wave would cause before its time of impact, as for rigid bodies."""
    # travel ← travel − (q̇ − q̇_before) t, for the time of impact t in substeps.
    time = Wave.unpack(columns(island.wave)).time[:, None]
    return {"system": {"before": system.velocity, "travel": (system.before - system.velocity) * time}}


@kernel(
    reads={"system": _SYSTEM + " force velocity travel held", "solver": "impulse"},
    writes={"system": "start actuation wanted", "solver": "twist"},
    whole=True,
)
def accelerate_articulation(system: Any, solver: Any) -> Groups:
    """Applies forces and drives at the start of a substep, and warm starts with the impulses of the last one."""
    # actuation = h force + Gᵀ (pull − drag G q̇), over springs and over unsaturated motors, within their force limits.
    # q̇ = start + H⁻¹ (actuation + Jᵀ Λ + Gᵀ λ), with the last substep's speeds `start` and impulses Λ on the links.
    drive, substep, position = Drive.unpack(columns(system.drive)), system.substep, _positions(system)
    speed, motor = with_derived(system.rates, system.velocity), limits_motors.motor(drive, position, substep)
    impulses = limits_motors.spring(drive, position, substep).explicit(speed)
    impulses += select(system.saturates > 0, 0.0, limits_motors.within_force(drive, motor.explicit(speed), substep))
    actuation = system.force * substep + on_dofs(system.rates, impulses)
    velocity = _velocity(system, system.velocity, actuation, solver.impulse, system.held)
    return {
        "system": {"start": system.velocity, "actuation": actuation, "wanted": motor.wanted(speed)},
        "solver": {"twist": _twists(system, velocity)},
    }


@kernel(
    reads={"system": _SYSTEM + " compliance start actuation wanted travel held received", "solver": "impulse"},
    writes={"system": "velocity travel held received", "solver": "twist"},
    whole=True,
)
def sweep_articulation(sweep: SweepKind, system: Any, solver: Any) -> Groups:
    """Applies the impulses on the links, and sweeps the bounded axes. After the biased sweep it advances the DOFs."""
    # q̇ = start + H⁻¹ (actuation + Jᵀ Λ + Gᵀ λ), for the present sums Λ of the impulses on the links. The biased sweep
    # then adds q̇ to `travel`, and the relaxation sweep adds Λ to `received`.
    velocity = _velocity(system, system.start, system.actuation, solver.impulse, system.held)
    velocity, held = _sweep_bounded(sweep, system, system.wanted, _positions(system), velocity, system.held)
    sums = (
        {"travel": system.travel + velocity}
        if sweep is SweepKind.BIASED
        else {"received": system.received + solver.impulse}
    )
    new = {"travel": system.travel, "received": system.received, "velocity": velocity, "held": held} | sums
    return {"system": new, "solver": {"twist": _twists(system, velocity)}}


def _reactions(skeleton: Skeleton, system: Any, mass: Array, impact_impulses: Array, dt: Array) -> Array:
    """Computes the joint reactions by the backward pass of recursive Newton–Euler."""
    # Each link needs the wrench w = bias − applied + (I J (q̇ − first) − impulses on it) / dt from its joints. A
    # joint's reaction is the sum of w over its subtree, taken about its anchor.
    change = Inertia(mass, columns(system.inertia)).times(
        columns(twists_of(system.jacobian, system.velocity - system.first))
    )
    wrench = columns(system.lacking) + (change - columns(system.received + impact_impulses)) * reciprocal(dt)
    center, anchor = columns(system.places[..., :3]), columns(system.places[..., 3:])
    beyond = columns(skeleton.upwards(stacked(vec(*wrench[:3], *wrench[3:] + cross(center, wrench[:3])))))
    return stacked(vec(*beyond[:3], *beyond[3:] - cross(anchor, beyond[:3])))


_MOTION = "position residual orientation velocity angular_velocity"


@kernel(
    reads=_SKELETON
    | {
        "joint": "kind bodies frames reaction",
        "axis": "position velocity warm",
        "sides": "mass center_of_mass",
        "body": _MOTION,
        "solver": "impact_impulse impulse",
        "system": "jacobian rates drive substep position first velocity travel held lacking received "
        "inertia places wanted saturates actuation force",
    },
    writes={"body": _MOTION, "axis": "position velocity warm", "joint": "reaction restless", "articulation": "twists"},
    whole=True,
)
def store_articulation(
    articulation: Any, joint: Any, axis: Any, sides: Any, body: Any, base: Any, solver: Any, system: Any, world: Any
) -> Groups:
    """Integrates the coordinates, places the links by forward kinematics, and writes back forces and reactions."""
    # q ← q + h travel, where a ball joint composes rotations. Poses follow from q, and twists from q̇ at those poses.
    skeleton, dt, substep = Skeleton(articulation, joint), world.dt[:, None], system.substep
    bases, travel = _Bases.of(skeleton, base), system.travel * substep
    position = skeleton.moved(system.position[:, : skeleton.dofs], travel)
    poses, pivots = bases.after(skeleton, dt, travel)
    placed = skeleton.placed(position, poses, sides.center_of_mass)
    own = skeleton.own_motions(skeleton.motions(placed), system.velocity)
    twists = skeleton.twists(placed, own + as_motions(bases.twist, pivots))

    drive, speed = Drive.unpack(columns(system.drive)), with_derived(system.rates, system.velocity)
    actuation = limits_motors.within_force(
        drive, system.wanted - limits_motors.motor(drive, system.position, substep).mass * speed, substep
    )
    limit, friction, bounded = columns(system.held)
    others = system.actuation - system.force * substep + forces_of(system.jacobian, solver.impulse)
    others = with_derived(0 * system.rates, others + on_dofs(system.rates, limit + friction + bounded))
    warm = vec(limit, friction, select(system.saturates > 0, bounded, actuation), others) * reciprocal(substep)
    links = kahan_add(bases.origin, 0.0, stacked(placed.pose.position)), stacked(placed.pose.orientation)
    new: Groups = {
        "body": dict(zip(_MOTION.split(), (*links[0], links[1], twists[..., :3], twists[..., 3:]), strict=True)),
        "axis": {"position": skeleton.derived(position)[0], "velocity": speed, "warm": stacked(warm)},
        "joint": {"reaction": _reactions(skeleton, system, sides.mass, solver.impact_impulse, dt)},
        "articulation": {"twists": jnp.stack([twists, bases.twist], 2)},
    }
    # `store_body` has marked the links of an articulation that is not finite.
    usable, old = (
        jnp.isfinite(twists).all((1, 2)),
        {"body": body, "axis": axis, "joint": joint, "articulation": articulation},
    )
    for key, group in new.items():
        for name, x in group.items():
            group[name] = select(usable.reshape(-1, *[1] * (x.ndim - 1)), x, getattr(old[key], name))
    driven = limits_motors.is_driven(drive, speed).any(1) | nonzero(columns(bases.twist)).any(1)
    new["joint"]["restless"] = jnp.broadcast_to(driven[:, None], joint.kind.shape)
    return new
