"""Solves soft contacts and attachments, by Jacobi sweeps with mass splitting.

Each acts between a weighted sum of particles and a point of a rigid body or of another facet. All contacts of a sweep
act at once, so each gets only its share of every mass that it moves. As for manifolds, lengths are divided by the
substep h.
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
from jaxsleep._solver.rolling_friction import clamp_torque, mixed_resistances
from jaxsleep._solver.spatial import SpatialMatrix
from jaxsleep._state.flags import has
from jaxsleep._state.mixing import MIXES
from jaxsleep._state.records import Snapshot
from jaxsleep._state.soft import SoftContactFlag, SoftContactPoint


class SoftConstraint(Record):
    """Holds the terms of one soft contact or attachment that stay constant over a step."""

    normal: Vec = field(3)
    lever: Vec = field(3)  # m
    offset: Vec = field(3)  # m/s, the separation from the other surface to the facet's at the start of the step, over h
    surface_velocity: Vec = field(3)  # m/s, of a static or kinematic body
    normal_mass: Scalar  # kg, the effective mass along the normal
    tangent_mass: Scalar  # kg, a lower bound on the effective mass along any direction
    friction: Scalar  # negative for an attachment
    firm_depth: Scalar  # m/s, a depth over h; beyond it the spring stiffens, so that a heavy load cannot push through
    firmness: Scalar  # from 0 to 1, how much of that stiffening applies


def _relative(constraint: SoftConstraint, weights: Vec, particles: Vec, twist: Vec) -> Vec:
    """Returns J v = Σ wᵢ vᵢ − (v + ω × lever), for the particles' weights w and the rigid body's twist (v, ω)."""
    return dot(particles, weights) - twist[:3] - cross(twist[3:], constraint.lever)


def _wrench(constraint: SoftConstraint, impulse: Vec) -> Vec:
    """Returns the wrench on the rigid body, for this impulse on the facet."""
    return -vec(*impulse, *cross(constraint.lever, impulse))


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
    writes={"soft_row": "constraint weights response separation impulse"},
    adds={"solver_particle": "impulse attached_mass", "solver": "free impulse"},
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
    """Prepares a contact's separation and effective masses, and warm starts it with its last force."""
    spot, other, attached = (
        SoftContactPoint.unpack(contact.spot),
        Snapshot.unpack(body.snapshot),
        has(contact.flags, SoftContactFlag.ATTACHED),
    )
    weights = vec(*spot.weights, *select(lane.rigid, 0 * spot.anchor, -spot.anchor))[: len(particle.position)]
    lever, origin = select(lane.rigid, rotate(other.orientation, spot.anchor), 0.0), particle.position[0]
    turned = rotate(other.orientation, lax.stop_gradient(unrotate(other.orientation, spot.normal)))
    normal = select(lane.rigid, turned, spot.normal)  # equal in value, but its derivative turns with the body
    relative = (
        select(w != 0, (x - origin) + r, 0.0)
        for x, r, w in zip(particle.position, particle.residual, weights, strict=True)
    )
    offset = dot(relative, weights) - select(lane.rigid, (other.position - origin) + other.offset + lever, 0.0)
    offset = offset - normal * select(
        attached, 0 * world.dt, soft.radius[0] + select(lane.rigid, 0 * world.dt, soft.radius[1])
    )
    surface_velocity = select(lane.rigid & ~lane.moves, other.velocity + cross(other.spin, lever), 0.0)

    free, jointed = (
        SpatialMatrix.of_free_body(other.inverse_mass, solver.inverse_inertia),
        hasattr(solver, "response"),
    )
    response = select(lane.moves, SpatialMatrix.unpack(solver.response) if jointed else free, 0.0)

    def body_term(direction: Vec) -> Scalar:
        row = vec(*direction, *cross(lever, direction))
        return dot(row, response.times(row)) * lane.body_shares

    # With mass splitting, the inverse effective mass along a direction d is
    #   k(d) = Σ |wᵢ| sᵢ / mᵢ + s J(d) M⁻¹ J(d)ᵀ, where J(d) = (d, lever × d).
    # M⁻¹ is the rigid body's inverse spatial inertia. The factors sᵢ and s are the claims of all contacts on that
    # particle or body, over this contact's own. normal_mass = 1 / k(normal), and tangent_mass bounds the body's term by
    # its trace.
    particle_term = dot(abs(weights) * lane.shares, solver_particle.inverse_mass)
    body_trace = total(body_term(Vec(0 * particle_term + float(i == k) for k in range(3))) for i in range(3))
    friction = select(attached, -1.0, MIXES[mix](*abs(surfaces.friction)))
    rate = substeps * reciprocal(world.dt)
    # firmness = clamp(10 × net normal force on the particles / Σ |their contact forces| − 1, 0, 1). It vanishes where
    # those forces cancel, because a light particle that is caught between two bodies makes a firm spring ring.
    net = dot(lane.loads, weights)
    firmness = clip(10 * ratio(dot(normal, net[:3]), dot(abs(weights), lane.loads.T[3])) - 1, 0.0, 1.0)
    normal_mass, firm_depth = reciprocal(particle_term + body_term(normal)), SOFT_SINK * soft.radius[0] * rate
    constraint = SoftConstraint(
        normal,
        lever,
        offset * rate,
        surface_velocity,
        normal_mass,
        reciprocal(particle_term + body_trace),
        friction,
        firm_depth,
        firmness,
    )
    # Warm start: λ = h × the last force. The rigid solver applies `twist − free`, so M⁻¹ Jᵀ λ is taken from `free`.
    warm_starts = ~has(contact.flags, SoftContactFlag.NEW) & (attached | (dot(normal, contact.warm) > 0))
    impulse = select(warm_starts, contact.warm * (world.dt / substeps), 0.0)
    attached_mass, wrench = select(attached, reciprocal(body_trace + 1 / FAR), 0.0), _wrench(constraint, impulse)
    return {
        "soft_row": {
            "constraint": constraint.pack(),
            "weights": weights,
            "response": response.pack(),
            "separation": constraint.offset,
            "impulse": impulse,
        },
        "solver_particle": {"impulse": Vec(impulse * w for w in weights), "attached_mass": weights * attached_mass},
        "solver": {"free": -response.times(wrench)} | ({"impulse": wrench} if jointed else {}),
    }


def _sweep_contact(
    biased: bool, articulated: bool, soft_row: Any, solver_particle: Any, solver: Any, lane: Any
) -> Groups:
    constraint = SoftConstraint.unpack(soft_row.constraint)
    velocity = (
        _relative(constraint, soft_row.weights, solver_particle.velocity, solver.twist) - constraint.surface_velocity
    )
    separation = soft_row.separation
    if not biased:  # positions have advanced since the biased sweep
        separation = (
            constraint.offset
            + _relative(constraint, soft_row.weights, solver_particle.travel, solver.travel)
            - constraint.surface_velocity * lane.elapsed
        )
    # With the relative velocity u, the normal n, the gap g and the firmness φ:
    #   b = g if g > 0, which makes the contact speculative. Otherwise b = 0 when relaxing, and when biased
    #   b = max(BIAS_RATE g, −BIAS_SPEED) + φ SOFT_FIRM_RATE min(g + firm_depth, 0).
    #   λₙ = max(n·λ − normal_mass (n·u + b), 0)
    gap = dot(constraint.normal, separation)
    spring = maximum(BIAS_RATE * gap, -BIAS_SPEED) + constraint.firmness * SOFT_FIRM_RATE * minimum(
        gap + constraint.firm_depth, 0.0
    )
    bias = select(gap > 0, gap, spring if biased else 0.0)
    normal_impulse = maximum(
        dot(constraint.normal, soft_row.impulse) - constraint.normal_mass * (dot(constraint.normal, velocity) + bias),
        0.0,
    )
    if biased:
        # Soft constraint: λₙ ← (1 − s) λₙ + φ max(s λₙ − BIAS_RATE firm_depth normal_mass, 0), with impulse scale s.
        # The second term caps what is lost, so that a load does not sink beyond `firm_depth`.
        normal_impulse = normal_impulse * (1 - IMPULSE_SCALE) + constraint.firmness * maximum(
            IMPULSE_SCALE * normal_impulse - BIAS_RATE * constraint.firm_depth * constraint.normal_mass, 0.0
        )
    # Coulomb friction: λₜ = (I − n nᵀ) (λ − tangent_mass u), clamped to |λₜ| ≤ μ λₙ. Then λ ← λₙ n + λₜ.
    # Attachment: λ ← λ − tangent_mass (u + JOINT_RATE separation), without the last term when relaxing.
    unclamped = soft_row.impulse - velocity * constraint.tangent_mass
    tangent_impulse = unclamped - constraint.normal * dot(constraint.normal, unclamped)
    tangent_impulse = tangent_impulse * minimum(ratio(constraint.friction * normal_impulse, norm(tangent_impulse)), 1.0)
    unclamped = unclamped - separation * (JOINT_RATE * constraint.tangent_mass) if biased else unclamped
    impulse = select(constraint.friction < 0, unclamped, constraint.normal * normal_impulse + tangent_impulse)
    change = impulse - soft_row.impulse
    wrench = _wrench(constraint, change)
    return {
        "soft_row": {"impulse": impulse} | ({} if biased else {"separation": separation, "total": impulse}),
        "solver_particle": {"deferred_impulse": Vec(change * w for w in soft_row.weights)},
        "solver": {"deferred": SpatialMatrix.unpack(soft_row.response).times(wrench)}
        | ({"impulse": wrench} if articulated else {}),
    }


def sweep_contact(biased: bool, articulated: bool) -> Kernel:
    """Returns the kernel of the biased sweep, which corrects overlaps, or of the relaxation sweep, which does not.

    Both sweeps have friction, or stiff cells would vibrate where it holds them. If `articulated`, the wrench on each
    rigid body is also summed, for its articulation.
    """
    moved, relaxes = "" if biased else " travel", not biased
    reads = {
        "soft_row": "constraint weights response separation impulse",
        "solver_particle": "velocity" + moved,
        "solver": "twist" + moved,
        "lane": "elapsed",
    }
    adds = {"soft_row": "total" * relaxes, "solver_particle": "deferred_impulse", "solver": "deferred impulse"}
    return kernel(reads=reads, writes={"soft_row": "impulse" + " separation" * relaxes}, adds=adds)(
        _sweep_contact
    ).given(biased, articulated)


@kernel(
    reads={
        "soft_row": "constraint response impulse torque",
        "surfaces": "rolling_friction torsional_friction",
        "solver": "twist response",
        "lane": "body_shares",
    },
    writes={"soft_row": "torque"},
    adds={"solver": "deferred impulse"},
)
def resist_rolling(soft_row: Any, surfaces: Any, solver: Any, lane: Any) -> Groups:
    """Applies rolling and torsional friction to the rigid body. The soft body is taken not to turn."""
    constraint, response = SoftConstraint.unpack(soft_row.constraint), SpatialMatrix.unpack(soft_row.response)
    axes, normal_impulse = (
        basis(constraint.normal),
        select(constraint.friction < 0, 0 * constraint.friction, dot(constraint.normal, soft_row.impulse)),
    )
    # τ ← τ − ω / (s tr I⁻¹), along the normal and two tangents, with the splitting factor s and the angular block I⁻¹
    # of M⁻¹. It is clamped to |τₙ| ≤ μ_torsional λₙ and |τₜ| ≤ μ_rolling λₙ.
    unclamped = soft_row.torque - axes @ solver.twist[3:] * reciprocal(total(response.angular[:3]) * lane.body_shares)
    torque = clamp_torque(unclamped, mixed_resistances(surfaces) * maximum(normal_impulse, 0.0))
    wrench = vec(*0 * torque, *axes.T @ (torque - soft_row.torque))
    summed = {"impulse": wrench} if hasattr(solver, "response") else {}
    return {"soft_row": {"torque": torque}, "solver": {"deferred": response.times(wrench)} | summed}


@kernel(reads={"soft_row": "impulse total", "contact": "flags", "world": "dt"}, writes={"contact": "flags warm load"})
def store_contact(substeps: int, soft_row: Any, contact: Any, world: Any) -> Groups:
    """Writes back the force of the last substep, for the next warm start, and the mean force over the step."""
    # warm = λ / h, and load = Σ λ / dt over the substeps.
    rate = reciprocal(world.dt)
    return {
        "contact": {
            "flags": contact.flags & (255 - SoftContactFlag.NEW),
            "warm": soft_row.impulse * (rate * substeps),
            "load": soft_row.total * rate,
        }
    }
