"""The kernels for bodies. A *twist* is six numbers: a linear part, then an angular one."""

from typing import Any

from jax import lax

from jaxsleep._flags import Health, Kind
from jaxsleep._math import (
    TINY,
    Scalar,
    Vec,
    add_exactly,
    clip,
    cross,
    dot,
    finite,
    inverse,
    nonzero,
    ratio,
    root,
    rotate,
    rotation_matrix,
    select,
    symmetric,
    turned,
    unit,
    vec,
)
from jaxsleep._pool.kernel import Groups, kernel
from jaxsleep._records import Snapshot
from jaxsleep._solver.response import Response


def _gyroscopic(inertia: Vec, spin: Vec, dt: Scalar) -> tuple[Vec, Vec]:
    """What free rotation adds to the mean spin over `dt`, and the spin after it, in the body frame at its start.

    One Newton step of the implicit midpoint rule, which keeps the angular momentum; then the energy is restored, so
    that not even a thin rod that turns by a radian per step can gain any.
    """
    momentum = inertia @ spin
    jacobian = Vec(column + cross(spin, column) * (dt / 2) for column in inertia).T
    x, y, z = momentum * (dt / 2)
    jacobian = jacobian - vec(vec(0.0, -z, y), vec(z, 0.0, -x), vec(-y, x, 0.0))
    half = inverse(jacobian) @ cross(momentum, spin) * (dt / 2)
    after = spin + half * 2
    energy = dot(after, inertia @ after)
    slack = TINY**0.5 * (inertia[0][0] + inertia[1][1] + inertia[2][2])
    after = after * root(1 + ratio(dot(spin, momentum) - energy, energy + slack, 0.0))
    return half, rotate(turned(vec(1.0, 0.0, 0.0, 0.0), (spin + half) * dt), after)


@kernel(
    reads={"body": "snapshot kind torque push linear_damping angular_damping", "world": "dt"},
    writes={"solver": "twist free travel gain keep"},
)
def load_body(substeps: int, body: Any, world: Any) -> Groups:
    """Starts a body's rows: its twist, and what each substep adds to it and keeps of it."""
    now, substep = Snapshot.unpack(body.snapshot), world.dt / substeps
    dynamic = body.kind == Kind.DYNAMIC
    spin_up = symmetric(now.inverse_inertia) @ (body.torque + body.push[3:]) * substep
    linear, angular = (lax.exp(select(dynamic, -c * substep, 0.0)) for c in (body.linear_damping, body.angular_damping))
    twist = vec(*now.velocity, *now.spin)
    rows = {"twist": twist, "free": twist, "travel": twist}
    return {
        "solver": rows | {"gain": vec(*now.acceleration * substep, *spin_up), "keep": Vec([linear] * 3 + [angular] * 3)}
    }


@kernel(reads={"body": "snapshot"}, writes={"solver": "response"})
def load_response(body: Any) -> Groups:
    now = Snapshot.unpack(body.snapshot)
    return {"solver": {"response": Response.of_free_body(now.inverse_mass, now.inverse_inertia).pack()}}


@kernel(
    reads={"solver": "twist travel", "moment": "impact_time", "world": "dt", "lane": "struck"},
    writes={"solver": "travel"},
    adds={"solver": "free"},
)
def rewind_impacts(substeps: int, solver: Any, moment: Any, world: Any, lane: Any) -> Groups:
    """Impacts were applied at the start of the step. Take back the travel that they cause before their moment."""
    jump = solver.twist - solver.travel  # `travel` still holds the twist from before them
    early = select(lane.struck, moment.impact_time, 0.0) * substeps / world.dt
    return {"solver": {"free": jump, "travel": -jump * early}}


@kernel(reads={"solver": "twist free gain keep"}, writes={"solver": "twist free"}, elementwise=True)
def accelerate(solver: Any) -> Groups:
    """Applies forces, and warm starts: contacts do again what they did in the last substep, `twist - free`."""
    free = solver.twist * solver.keep + solver.gain
    return {"solver": {"free": free, "twist": free + (solver.twist - solver.free)}}


@kernel(reads={"solver": "twist"}, adds={"solver": "travel"}, elementwise=True)
def move(solver: Any) -> Groups:
    """`travel` is the displacement from the step's starting pose, divided by the length of a substep."""
    return {"solver": {"travel": solver.twist}}


@kernel(reads={"solver": "twist nudge"}, writes={"solver": "twist nudge"}, elementwise=True)
def take_nudges(solver: Any) -> Groups:
    """Paths and touches do not see each other within a sweep, so it does not matter how they fall into chunks."""
    return {"solver": {"twist": solver.twist + solver.nudge, "nudge": 0 * solver.nudge}}


_MOTION = "position residual orientation velocity angular_velocity health"


@kernel(
    reads={"body": _MOTION + " center_of_mass inertia kind", "solver": "twist travel", "world": "dt"},
    writes={"body": _MOTION + " push"},
)
def store_body(substeps: int, body: Any, solver: Any, world: Any) -> Groups:
    travel = solver.travel * (world.dt / substeps)
    start = unit(body.orientation)
    # Contacts saw a fixed inertia. Its turning acts now, for as long as the body has had its final spin.
    rotation, spin = rotation_matrix(start), solver.twist[3:]
    time = select(
        body.kind == Kind.DYNAMIC, clip(ratio(dot(travel[3:], spin), dot(spin, spin), 1e-8), 0.0, world.dt), 0.0
    )
    extra, final = _gyroscopic(symmetric(body.inertia), rotation.T @ spin, time)
    spin = spin + rotation @ (final - rotation.T @ spin)
    orientation = turned(start, travel[3:] + rotation @ extra * time)
    swing = rotation @ body.center_of_mass - rotate(orientation, body.center_of_mass)
    position, residual = add_exactly(body.position, body.residual, travel[:3] + swing)
    new = {"position": position, "residual": residual, "orientation": orientation}
    new |= {"velocity": solver.twist[:3], "angular_velocity": select(time > 0, spin, solver.twist[3:])}
    usable = finite((new, travel)) & nonzero(orientation)
    new = select(usable, new, {name: getattr(body, name) for name in new})
    return {"body": new | {"health": select(usable, body.health, Health.BROKEN), "push": Vec([0 * world.dt] * 6)}}
