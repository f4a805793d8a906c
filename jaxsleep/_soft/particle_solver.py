"""Integrates particles, with one soft body in each lane.

A *solver particle* is the solver's row for one member of an FEM mesh. Below, h is the substep and m a particle's mass.
As for rigid bodies, `travel` is the displacement since the start of the step, divided by h.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import CHEBYSHEV_LEAD, VISCOUS_FRACTION
from jaxsleep._runtime.access import take
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.math import Vec, columns, kahan_add, reciprocal, stacked, unstacked
from jaxsleep._soft.chebyshev import corners_of, join_lanes, mean_forces
from jaxsleep._soft.fem import deformation_gradient, strain_tensor
from jaxsleep._state.flags import Health
from jaxsleep._state.records import Snapshot

PARTICLE_VECTORS = "position", "velocity", "travel", "weight", "impulse", "deferred_impulse", "total"
PARTICLE_SCALARS = "inverse_mass", "drag", "attached_mass"


def _spread(per_body: Array, like: Array) -> Array:
    """Repeats each soft body's value for all its members."""
    return jnp.repeat(per_body, len(like) // len(per_body))


@kernel(
    reads={
        "particle": "position residual velocity share pinned",
        "body": "snapshot linear_damping",
        "soft": "mass",
        "world": "dt",
        "lane": "moves",
    },
    writes={"solver_particle": "position velocity weight inverse_mass drag"},
    whole=True,
)
def load_particles(substeps: int, particle: Any, body: Any, soft: Any, world: Any, lane: Any) -> Groups:
    """Fills in the solver particles at the start of a step.

    Positions are relative to each soft body's first member, so that its cells keep their precision far from the origin.
    """
    # m = share × the soft body's mass, and weight = m g. The inverse mass is zero if the particle is pinned or asleep.
    # Linear damping at the rate c is the force −drag v, with drag = m (1 − exp(−c h)) / h.
    mass, substep = particle.share * _spread(soft.mass, particle.share), _spread(world.dt / substeps, particle.share)
    position = particle.position.reshape(len(soft.mass), -1, 3)
    position = (position - lax.stop_gradient(position[:, :1])).reshape(-1, 3) + particle.residual
    solver_particle = {"position": position, "velocity": jnp.where(lane.moves[:, None], particle.velocity, 0)}
    solver_particle["weight"] = stacked(Snapshot.unpack(columns(body.snapshot)).acceleration) * mass[:, None]
    solver_particle["inverse_mass"] = jnp.where(lane.moves & ~particle.pinned, reciprocal(mass), 0)
    solver_particle["drag"] = -jnp.expm1(-body.linear_damping * substep) * reciprocal(substep) * mass
    return {"solver_particle": solver_particle}


@kernel(
    reads={
        "solver_particle": "position velocity travel weight impulse inverse_mass drag attached_mass",
        "fem_mesh": "cells gradients measure memory hinges hinge_weights",
        "soft": "mass stiffness bending poisson internal_damping rates",
        "world": "dt",
    },
    writes={"solver_particle": "velocity"},
    adds={"solver_particle": "total"},
    whole=True,
    loops=True,
)
def accelerate_particles(
    substeps: int, reverse: bool, solver_particle: Any, fem_mesh: Any, soft: Any, world: Any
) -> Groups:
    """Applies elastic and external forces for one substep, by Chebyshev-stabilised integration.

    It also warm starts: `impulse` is the sum of the contact impulses of the last substep.
    """
    # Forces are evaluated a little ahead, at x = x₀ + h (travel + CHEBYSHEV_LEAD v):
    #   f = m g + impulse / h − drag v
    #   v ← v + h P(f + f_elastic(x)) / m, where P is the Chebyshev filter of `mean_forces`.
    substep = _spread(world.dt / substeps, solver_particle.drag)[:, None]
    position = solver_particle.position + (solver_particle.travel + CHEBYSHEV_LEAD * solver_particle.velocity) * substep
    force = (
        solver_particle.weight
        + solver_particle.impulse * reciprocal(substep)
        - solver_particle.drag[:, None] * solver_particle.velocity
    )
    # Within P, an attached particle has the mass m + attached_mass. It will be dragged along by its holder, and unless
    # it weighs as much here, the force of its cells lags.
    inverse_mass = solver_particle.inverse_mass / (1 + solver_particle.inverse_mass * solver_particle.attached_mass)
    impulse = (
        mean_forces(reverse, vars(fem_mesh), vars(soft), world.dt / substeps, position, force, inverse_mass) * substep
    )
    return {
        "solver_particle": {
            "velocity": solver_particle.velocity + impulse * solver_particle.inverse_mass[:, None],
            "total": impulse,
        }
    }


def _apply_impulses(moves: bool, solver_particle: Any) -> Groups:
    # v ← v + Δp / m, for the sweep's summed impulse Δp. After the biased sweep, travel ← travel + v.
    velocity = solver_particle.velocity + solver_particle.deferred_impulse * solver_particle.inverse_mass[:, None]
    new = {
        "velocity": velocity,
        "deferred_impulse": 0 * solver_particle.deferred_impulse,
        "impulse": solver_particle.deferred_impulse,
        "total": solver_particle.deferred_impulse,
    }
    return {"solver_particle": new | ({"travel": velocity} if moves else {})}


def apply_impulses(moves: bool) -> Kernel:
    """Returns the kernel that applies a sweep's impulses to the particles, and then moves them if `moves` is set.

    Deferring the impulses makes the sweep a Jacobi iteration, so soft contacts need no graph colouring.
    """
    reads, adds = (
        {"solver_particle": "velocity deferred_impulse inverse_mass"},
        {"solver_particle": "impulse total" + " travel" * moves},
    )
    return kernel(reads=reads, writes={"solver_particle": "velocity deferred_impulse"}, adds=adds, whole=True)(
        _apply_impulses
    ).given(moves)


@kernel(
    reads={
        "solver_particle": "position velocity travel total",
        "particle": "position residual velocity reaction pinned",
        "body": "health",
        "fem_mesh": "cells gradients memory",
        "soft": "internal_damping",
        "world": "dt",
        "lane": "moves",
    },
    writes={"particle": "position residual velocity reaction", "fem_mesh": "memory", "body": "health"},
    whole=True,
)
def store_particles(
    substeps: int, solver_particle: Any, particle: Any, body: Any, fem_mesh: Any, soft: Any, world: Any, lane: Any
) -> Groups:
    """Writes back the particles, the reactions of pins and the strain memory at the end of a step.

    A soft body whose result is not finite keeps its old values, and is marked as broken.
    """
    # x ← x + h travel, by compensated summation. A pin's reaction is −Σ impulses / dt.
    dt, count = _spread(world.dt, lane.moves)[:, None], len(world.dt)
    travel = solver_particle.travel * (dt / substeps)
    position, residual = kahan_add(particle.position, particle.residual, travel)
    new = {"position": position, "residual": residual, "velocity": solver_particle.velocity}
    new["reaction"] = jnp.where(particle.pinned[:, None], -solver_particle.total * reciprocal(dt), 0)

    # The memory relaxes towards the strain S = FᵀF − I: memory ← S + (memory − S) exp(−dt FLEETING / internal_damping).
    corners = take(solver_particle.position + travel, corners_of(fem_mesh.cells, len(travel) // count))
    gradients = unstacked(jnp.moveaxis(join_lanes(fem_mesh.gradients), -1, 0))
    rows = strain_tensor(deformation_gradient(Vec(map(columns, corners)), gradients))
    strain = jnp.moveaxis(jnp.array([list(row) for row in rows]).reshape(len(rows), len(rows), count, -1), 2, 0)
    decay = jnp.exp(-world.dt * VISCOUS_FRACTION / jnp.maximum(soft.internal_damping, 1e-9))[:, None, None, None]

    usable = jnp.isfinite(position + solver_particle.velocity).reshape(count, -1).all(1)
    written, broken = lane.moves & _spread(usable, travel), lane.moves & ~_spread(usable, travel)
    return {
        "particle": {name: jnp.where(written[:, None], x, getattr(particle, name)) for name, x in new.items()},
        "fem_mesh": {
            "memory": jnp.where(
                usable[:, None, None, None], strain + (fem_mesh.memory - strain) * decay, fem_mesh.memory
            )
        },
        "body": {"health": jnp.where(broken, Health.BROKEN, body.health)},
    }
