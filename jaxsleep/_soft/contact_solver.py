"""The kernels for the contacts of soft bodies. Each acts between a weighted sum of particles and a point of a body.

Lengths are divided by the length of a substep, as for manifolds. All contacts of a sweep act at once, so each gets only
its share of every mass that it moves.
"""

from typing import Any

from jax import lax

from jaxsleep._base.constants import BIAS_RATE, BIAS_SPEED, FAR, IMPULSE_SCALE, JOINT_RATE, SOFT_FIRM_RATE, SOFT_SINK
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.math import (
    Record,
    Scalar,
    Vec,
    basis,
    clip,
    cross,
    dot,
    field,
    maximum,
    minimum,
    norm,
    ratio,
    reciprocal,
    rotate,
    select,
    total,
    unrotate,
    vec,
)
from jaxsleep._solver.rolling_friction import coefficients, within
from jaxsleep._solver.spatial_inverse_mass import SpatialInverseMass
from jaxsleep._state.flags import has
from jaxsleep._state.mixing import MIXES
from jaxsleep._state.records import Snapshot
from jaxsleep._state.soft import SoftContactFlag, SoftContactPoint


class Grip(Record):
    normal: Vec = field(3)
    lever: Vec = field(3)  # m
    offset: Vec = field(3)  # from the other surface to the facet's, at the start of the step
    drift: Vec = field(3)  # m/s, of a static or kinematic body
    pressing: Scalar  # kg, along the normal
    sliding: Scalar  # kg, at most that along any direction
    friction: Scalar  # negative for an attachment
    sink: Scalar  # beyond this depth its spring is firm, so that a heavy load does not squeeze through
    firmness: Scalar  # from 0 to 1


def _relative(grip: Grip, weights: Vec, particles: Vec, twist: Vec) -> Vec:
    return dot(particles, weights) - twist[:3] - cross(twist[3:], grip.lever)


def _wrench(grip: Grip, impulse: Vec) -> Vec:
    return -vec(*impulse, *cross(grip.lever, impulse))


@kernel(
    reads={
        "contact": "spot flags warm",
        "particle": "position residual",
        "solver_particle": "inverse_mass",
        "body": "snapshot",
        "solver": "inverse_inertia response",
        "soft": "radius",
        "surfaces": "friction",
        "world": "dt",
        "lane": "rigid moves shares body_shares loads",
    },
    writes={"grips": "grip weights response apart impulse"},
    adds={"solver_particle": "impulse ballast", "solver": "free impulse"},
)
def load_contact(
    substeps: int,
    mix: str,
    contact: Any,
    particle: Any,
    solver_particle: Any,
    body: Any,
    soft: Any,
    surfaces: Any,
    world: Any,
    lane: Any,
    solver: Any,
) -> Groups:
    spot, other, tied = (
        SoftContactPoint.unpack(contact.spot),
        Snapshot.unpack(body.snapshot),
        has(contact.flags, SoftContactFlag.TIED),
    )
    weights = vec(*spot.weights, *select(lane.rigid, 0 * spot.anchor, -spot.anchor))[: len(particle.position)]
    lever, origin = select(lane.rigid, rotate(other.orientation, spot.anchor), 0.0), particle.position[0]
    turned = rotate(other.orientation, lax.stop_gradient(unrotate(other.orientation, spot.normal)))
    normal = select(lane.rigid, turned, spot.normal)  # the same, but for its derivative
    places = (
        select(w != 0, (x - origin) + r, 0.0)
        for x, r, w in zip(particle.position, particle.residual, weights, strict=True)
    )
    offset = dot(places, weights) - select(lane.rigid, (other.position - origin) + other.offset + lever, 0.0)
    offset = offset - normal * select(
        tied, 0 * world.dt, soft.radius[0] + select(lane.rigid, 0 * world.dt, soft.radius[1])
    )
    drift = select(lane.rigid & ~lane.moves, other.velocity + cross(other.spin, lever), 0.0)

    free, jointed = (
        SpatialInverseMass.of_free_body(other.inverse_mass, solver.inverse_inertia),
        hasattr(solver, "response"),
    )
    response = select(lane.moves, SpatialInverseMass.unpack(solver.response) if jointed else free, 0.0)

    def yields(direction: Vec) -> Scalar:
        row = vec(*direction, *cross(lever, direction))
        return dot(row, response.to(row)) * lane.body_shares

    own = dot(abs(weights) * lane.shares, solver_particle.inverse_mass)
    most = total(yields(Vec(0 * own + float(i == k) for k in range(3))) for i in range(3))
    friction = select(tied, -1.0, MIXES[mix](*abs(surfaces.friction)))
    rate = substeps * reciprocal(world.dt)
    # Between two bodies, a light particle makes a firm spring ring. There the forces of its contacts cancel.
    net = dot(lane.loads, weights)
    firmness = clip(10 * ratio(dot(normal, net[:3]), dot(abs(weights), lane.loads.T[3])) - 1, 0.0, 1.0)
    pressing, sink = reciprocal(own + yields(normal)), SOFT_SINK * soft.radius[0] * rate
    grip = Grip(normal, lever, offset * rate, drift, pressing, reciprocal(own + most), friction, sink, firmness)
    keeps = ~has(contact.flags, SoftContactFlag.NEW) & (tied | (dot(normal, contact.warm) > 0))
    impulse = select(keeps, contact.warm * (world.dt / substeps), 0.0)
    ballast, wrench = select(tied, reciprocal(most + 1 / FAR), 0.0), _wrench(grip, impulse)
    return {
        "grips": {
            "grip": grip.pack(),
            "weights": weights,
            "response": response.pack(),
            "apart": grip.offset,
            "impulse": impulse,
        },
        "solver_particle": {"impulse": Vec(impulse * w for w in weights), "ballast": weights * ballast},
        "solver": {"free": -response.to(wrench)} | ({"impulse": wrench} if jointed else {}),
    }


def _sweep_contact(pushes: bool, tallies: bool, grips: Any, solver_particle: Any, solver: Any, lane: Any) -> Groups:
    grip = Grip.unpack(grips.grip)
    velocity = _relative(grip, grips.weights, solver_particle.velocity, solver.twist) - grip.drift
    apart = grips.apart
    if not pushes:  # everything has moved since
        apart = (
            grip.offset
            + _relative(grip, grips.weights, solver_particle.travel, solver.travel)
            - grip.drift * lane.elapsed
        )
    gap = dot(grip.normal, apart)
    spring = maximum(BIAS_RATE * gap, -BIAS_SPEED) + grip.firmness * SOFT_FIRM_RATE * minimum(gap + grip.sink, 0.0)
    bias = select(gap > 0, gap, spring if pushes else 0.0)
    pressed = maximum(dot(grip.normal, grips.impulse) - grip.pressing * (dot(grip.normal, velocity) + bias), 0.0)
    if pushes:
        pressed = pressed * (1 - IMPULSE_SCALE) + grip.firmness * maximum(
            IMPULSE_SCALE * pressed - BIAS_RATE * grip.sink * grip.pressing, 0.0
        )
    held = grips.impulse - velocity * grip.sliding
    rubbed = held - grip.normal * dot(grip.normal, held)
    rubbed = rubbed * minimum(ratio(grip.friction * pressed, norm(rubbed)), 1.0)
    held = held - apart * (JOINT_RATE * grip.sliding) if pushes else held
    impulse = select(grip.friction < 0, held, grip.normal * pressed + rubbed)
    change = impulse - grips.impulse
    wrench = _wrench(grip, change)
    return {
        "grips": {"impulse": impulse} | ({} if pushes else {"apart": apart, "total": impulse}),
        "solver_particle": {"kick": Vec(change * w for w in grips.weights)},
        "solver": {"deferred": SpatialInverseMass.unpack(grips.response).to(wrench)}
        | ({"impulse": wrench} if tallies else {}),
    }


def sweep_contact(pushes: bool, tallies: bool) -> Kernel:
    """With the springs if it `pushes`. Both sweeps have friction, or stiff cells would buzz where it holds them."""
    moved, relaxes = "" if pushes else " travel", not pushes
    reads = {
        "grips": "grip weights response apart impulse",
        "solver_particle": "velocity" + moved,
        "solver": "twist" + moved,
        "lane": "elapsed",
    }
    adds = {"grips": "total" * relaxes, "solver_particle": "kick", "solver": "deferred impulse"}
    return kernel(reads=reads, writes={"grips": "impulse" + " apart" * relaxes}, adds=adds)(_sweep_contact).given(
        pushes, tallies
    )


@kernel(
    reads={
        "grips": "grip response impulse torque",
        "surfaces": "rolling_friction torsional_friction",
        "solver": "twist response",
        "lane": "body_shares",
    },
    writes={"grips": "torque"},
    adds={"solver": "deferred impulse"},
)
def resist_contact(grips: Any, surfaces: Any, solver: Any, lane: Any) -> Groups:
    """Rolling and torsional friction on a rigid body. The soft one is taken not to turn."""
    grip, response = Grip.unpack(grips.grip), SpatialInverseMass.unpack(grips.response)
    axes, pressed = basis(grip.normal), select(grip.friction < 0, 0 * grip.friction, dot(grip.normal, grips.impulse))
    wanted = grips.torque - axes @ solver.twist[3:] * reciprocal(total(response.angular[:3]) * lane.body_shares)
    torque = within(wanted, coefficients(surfaces) * maximum(pressed, 0.0))
    wrench = vec(*0 * torque, *axes.T @ (torque - grips.torque))
    tally = {"impulse": wrench} if hasattr(solver, "response") else {}
    return {"grips": {"torque": torque}, "solver": {"deferred": response.to(wrench)} | tally}


@kernel(reads={"grips": "impulse total", "contact": "flags", "world": "dt"}, writes={"contact": "flags warm load"})
def store_contact(substeps: int, grips: Any, contact: Any, world: Any) -> Groups:
    rate = reciprocal(world.dt)
    return {
        "contact": {
            "flags": contact.flags & (255 - SoftContactFlag.NEW),
            "warm": grips.impulse * (rate * substeps),
            "load": grips.total * rate,
        }
    }
