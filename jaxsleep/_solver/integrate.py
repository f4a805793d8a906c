"""Defines the kernels that integrate bodies: semi-implicit Euler in the substeps, and then the gyroscopic motion."""

from typing import Any

from jax import lax

from jaxsleep._base.constants import ENERGY_LEAST, ENERGY_SLACK, WOBBLE_MOST
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.math import (
    TINY,
    Scalar,
    Vec,
    clip,
    compose,
    cross,
    dot,
    finite,
    inverse,
    kahan_add,
    maximum,
    nonzero,
    ratio,
    reciprocal,
    root,
    rotate,
    rotation_matrix,
    select,
    symmetric,
    total,
    turned,
    unit,
    unrotate,
    vec,
)
from jaxsleep._solver.spatial import SpatialMatrix
from jaxsleep._state.flags import Health, Kind
from jaxsleep._state.records import Snapshot


def _free_rotation(inertia: Vec, spin: Vec, dt: Scalar) -> tuple[Vec, Vec]:
    """Returns a body's torque-free rotation over `dt` and its spin after that, in the body frame at the start.

    It takes one Newton step of the implicit midpoint rule for Euler's equations. The rotation is then corrected so that
    the angular momentum keeps its direction, however large the angle. Otherwise a fast top would not precess.
    """
    # With L = I ω and τ = (dt / 2) / (1 + (|ω| dt / WOBBLE_MOST)⁴), half the change of spin is δ:
    #   (I + τ ([ω]× I − [L]×)) δ = τ L × ω,  rotation = exp((ω + δ) dt),  ω ← ω + 2 δ
    momentum, fast = inertia @ spin, dot(spin, spin) * (dt * dt / WOBBLE_MOST**2)
    time = 0.5 * dt * reciprocal(1 + fast * fast)
    jacobian = Vec(column + cross(spin, column) * time for column in inertia).T
    x, y, z = momentum * time
    jacobian = jacobian - vec(vec(0.0, -z, y), vec(z, 0.0, -x), vec(-y, x, 0.0))
    half = inverse(jacobian) @ cross(momentum, spin) * time
    turn, after = turned(vec(1.0, 0.0, 0.0, 0.0), (spin + half) * dt), spin + half * 2
    new_momentum, slack = rotate(turn, inertia @ after), TINY**0.5 * total(inertia[i][i] for i in range(3)) ** 2
    aligned = dot(momentum, momentum) + dot(new_momentum, momentum) + slack
    turn = unit(compose(vec(1.0, *cross(new_momentum, momentum) * reciprocal(aligned, 0.0)), turn))
    return turn, rotate(turn, after)


def _energy_ratio(inertia: Vec, before: Vec, after: Vec) -> Scalar:
    """Returns the factor that gives the spin `after` the energy of `before`, so that not even a thin rod gains any."""
    # √(ω₀ᵀ I ω₀ / ω₁ᵀ I ω₁), with ω₀ = before and ω₁ = after
    energy, slack = dot(after, inertia @ after), TINY**0.5 * total(inertia[i][i] for i in range(3))
    return root(1 + ratio(dot(before, inertia @ before) - energy, energy + slack, 0.0))


@kernel(
    reads={"body": "snapshot kind torque push linear_damping angular_damping", "world": "dt"},
    writes={"solver": "twist free gain decay inverse_inertia"},
)
def load_body(substeps: int, body: Any, world: Any) -> Groups:
    """Fills a body's solver rows from its snapshot."""
    # twist = free = (v, ω),  gain = h (acceleration, I⁻¹ torque),  decay = exp(−h damping)
    now, substep = Snapshot.unpack(body.snapshot), world.dt / substeps
    dynamic = body.kind == Kind.DYNAMIC
    spin_up = symmetric(now.inverse_inertia) @ (body.torque + body.push[3:]) * substep
    linear, angular = (lax.exp(select(dynamic, -c * substep, 0.0)) for c in (body.linear_damping, body.angular_damping))
    twist = vec(*now.velocity, *now.spin)
    rows = {"twist": twist, "free": twist, "inverse_inertia": now.inverse_inertia}
    return {
        "solver": rows
        | {"gain": vec(*now.acceleration * substep, *spin_up), "decay": Vec([linear] * 3 + [angular] * 3)}
    }


@kernel(reads={"body": "snapshot", "solver": "inverse_inertia"}, writes={"solver": "response"})
def load_response(body: Any, solver: Any) -> Groups:
    """Sets each body's `response` to that of a free body. Articulations then overwrite those of their links."""
    # M⁻¹ = diag(1 / m, 1 / m, 1 / m, I⁻¹)
    now = Snapshot.unpack(body.snapshot)
    return {"solver": {"response": SpatialMatrix.of_free_body(now.inverse_mass, solver.inverse_inertia).pack()}}


@kernel(reads={"solver": "twist free gain decay"}, writes={"solver": "twist free"}, elementwise=True)
def accelerate(solver: Any) -> Groups:
    """Applies forces and damping, and warm starts: constraints repeat the change of twist of the last substep."""
    # free′ = decay twist + gain,  twist′ = free′ + (twist − free)
    free = solver.twist * solver.decay + solver.gain
    return {"solver": {"free": free, "twist": free + (solver.twist - solver.free)}}


@kernel(reads={"solver": "twist"}, adds={"solver": "travel"}, elementwise=True)
def move(solver: Any) -> Groups:
    """Integrates positions over one substep."""
    # travel ← travel + twist, since `travel` is a displacement divided by h.
    return {"solver": {"travel": solver.twist}}


@kernel(reads={"solver": "twist deferred"}, writes={"solver": "twist deferred"}, elementwise=True)
def apply_deferred(solver: Any) -> Groups:
    """Ends a Jacobi sweep by adding the changes of twist that it collected.

    Chains and soft contacts do not see each other within a sweep, so it does not matter how they fall into chunks.
    """
    # twist ← twist + deferred,  deferred ← 0
    return {"solver": {"twist": solver.twist + solver.deferred, "deferred": 0 * solver.deferred}}


def _excess(substeps: int, body: Any, solver: Any, travel: Vec, dt: Scalar, gained: Scalar, spinning: Scalar) -> Scalar:
    """Returns the kinetic energy in joules that a body gained beyond the work of its forces, less a tolerance.

    `spinning` is its rotational energy and `gained` the increase of that, both per unit mass. See `energy`.
    """
    # excess = ΔE − work − slack. With the force F, the torque T, the displacement Δx and the rotation Δθ:
    #   work = max(F·Δx, F·(v₀ + v₁) dt / 2) + h |F·(v₁ − v₀)| / 2 + max(T·Δθ, T·(ω₀ + ω₁) dt / 2)
    before, after, gain = body.velocity, solver.twist[:3], solver.gain[:3]
    # Being pushed out of an overlap moves a body and gives it no speed, and a bounce mirrors half a substep's gain.
    work = maximum(dot(gain, solver.travel[:3]), dot(gain, before + after) * (substeps / 2))
    work = work + 0.5 * abs(dot(gain, after - before))
    slack = ENERGY_SLACK * (0.5 * dot(after, after) + spinning) + ENERGY_LEAST * dot(gain, gain)
    torque = body.torque + body.push[3:]
    turning = maximum(dot(torque, travel[3:]), dot(torque, body.angular_velocity + solver.twist[3:]) * (dt / 2))
    return body.mass * (0.5 * dot(after - before, after + before) + gained - work - slack) - turning


_MOTION = "position residual orientation velocity angular_velocity health"


@kernel(
    reads={
        "body": _MOTION + " center_of_mass inertia kind mass torque push",
        "solver": "twist travel turn gain",
        "world": "dt",
        "lane": "jointed",
    },
    writes={"body": _MOTION + " push excess"},
)
def store_body(substeps: int, body: Any, solver: Any, world: Any, lane: Any) -> Groups:
    """Writes a body's new pose and twist. If they are not finite, it keeps the old ones and is marked as broken."""
    # The centre of mass moves by h travel[:3]. The rotation after the first impact is θ = h travel[3:] − turn, of which
    # the final spin ω accounts for the time T = clip(θ·ω / |ω|², 0, dt):
    #   q ← exp(θ − ω T) exp(turn) q q_free(T), where q_free is the torque-free rotation in the body frame.
    travel, inertia = solver.travel * (world.dt / substeps), symmetric(body.inertia)
    start, turn = turned(body.orientation, solver.turn), travel[3:] - solver.turn
    # Contacts saw the inertia at `start`. Free rotation acts from there, for as long as the body had its final spin.
    rotation, spin = rotation_matrix(start), solver.twist[3:]
    time = select(body.kind == Kind.DYNAMIC, clip(ratio(dot(turn, spin), dot(spin, spin), 1e-8), 0.0, world.dt), 0.0)
    local_spin = rotation.T @ spin
    free, final = _free_rotation(inertia, local_spin, time)
    orientation, spin = turned(compose(start, free), turn - spin * time), spin + rotation @ (final - local_spin)
    spin = spin * _energy_ratio(inertia, local_spin, unrotate(orientation, spin))
    origin_shift = rotate(unit(body.orientation), body.center_of_mass) - rotate(orientation, body.center_of_mass)
    position, residual = kahan_add(body.position, body.residual, travel[:3] + origin_shift)
    new = {"position": position, "residual": residual, "orientation": orientation}
    new |= {"velocity": solver.twist[:3], "angular_velocity": select(body.kind == Kind.DYNAMIC, spin, solver.twist[3:])}
    before = rotation.T @ body.angular_velocity
    gained = 0.5 * (dot(local_spin, inertia @ local_spin) - dot(before, inertia @ before))
    excess = lax.stop_gradient(
        _excess(substeps, body, solver, travel, world.dt, gained, 0.5 * dot(local_spin, inertia @ local_spin))
    )
    excess = select(lane.jointed, 0.0, excess)  # its component is exempt
    usable = finite((new, travel)) & nonzero(body.orientation)
    new = select(usable, new, {name: getattr(body, name) for name in new})
    return {
        "body": new
        | {"excess": excess, "health": select(usable, body.health, Health.BROKEN), "push": Vec([0 * world.dt] * 6)}
    }
