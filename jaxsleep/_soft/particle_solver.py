"""The kernels for chunks of soft bodies. The solver's rows for their members are called *solver_particles*."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import CHEBYSHEV_LEAD, FLEETING
from jaxsleep._runtime.access import take
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.math import Vec, add_exactly, columns, reciprocal, stacked, unstacked
from jaxsleep._soft.chebyshev import corners_of, mean_forces, side_by_side
from jaxsleep._soft.fem import deformation, strain_of
from jaxsleep._state.flags import Health
from jaxsleep._state.records import Snapshot

PARTICLE_VECTORS = "place", "velocity", "travel", "weight", "impulse", "kick", "total"
PARTICLE_SCALARS = "inverse_mass", "drag", "ballast"


def _spread(per_body: Array, like: Array) -> Array:
    return jnp.repeat(per_body, len(like) // len(per_body))


@kernel(
    reads={
        "particle": "position residual velocity share pinned",
        "body": "snapshot linear_damping",
        "soft": "mass",
        "world": "dt",
        "lane": "moves",
    },
    writes={"solver_particle": "place velocity weight inverse_mass drag"},
    whole=True,
)
def load_particles(substeps: int, particle: Any, body: Any, soft: Any, world: Any, lane: Any) -> Groups:
    """Places are taken from each soft body's first member, so that its cells keep their digits far from the origin."""
    mass, substep = particle.share * _spread(soft.mass, particle.share), _spread(world.dt / substeps, particle.share)
    position = particle.position.reshape(len(soft.mass), -1, 3)
    place = (position - lax.stop_gradient(position[:, :1])).reshape(-1, 3) + particle.residual
    solver_particle = {"place": place, "velocity": jnp.where(lane.moves[:, None], particle.velocity, 0)}
    solver_particle["weight"] = stacked(Snapshot.unpack(columns(body.snapshot)).acceleration) * mass[:, None]
    solver_particle["inverse_mass"] = jnp.where(lane.moves & ~particle.pinned, reciprocal(mass), 0)
    solver_particle["drag"] = -jnp.expm1(-body.linear_damping * substep) * reciprocal(substep) * mass
    return {"solver_particle": solver_particle}


@kernel(
    reads={
        "solver_particle": "place velocity travel weight impulse inverse_mass drag ballast",
        "fem_mesh": "cells gradients measure memory hinges hinge_weights",
        "soft": "mass stiffness bending poisson internal_damping rates",
        "world": "dt",
    },
    writes={"solver_particle": "velocity"},
    adds={"solver_particle": "total"},
    whole=True,
    loops=True,
)
def flex(substeps: int, reverse: bool, solver_particle: Any, fem_mesh: Any, soft: Any, world: Any) -> Groups:
    """Applies forces, and warm starts: `impulse` is what contacts did in the last substep."""
    substep = _spread(world.dt / substeps, solver_particle.drag)[:, None]
    position = solver_particle.place + (solver_particle.travel + CHEBYSHEV_LEAD * solver_particle.velocity) * substep
    force = (
        solver_particle.weight
        + solver_particle.impulse * reciprocal(substep)
        - solver_particle.drag[:, None] * solver_particle.velocity
    )
    # An attached particle will be dragged along by its holder. Unless it weighs as much here, its cells' force lags.
    give = solver_particle.inverse_mass / (1 + solver_particle.inverse_mass * solver_particle.ballast)
    impulse = mean_forces(reverse, vars(fem_mesh), vars(soft), world.dt / substeps, position, force, give) * substep
    return {
        "solver_particle": {
            "velocity": solver_particle.velocity + impulse * solver_particle.inverse_mass[:, None],
            "total": impulse,
        }
    }


def _take_kicks(moves: bool, solver_particle: Any) -> Groups:
    velocity = solver_particle.velocity + solver_particle.kick * solver_particle.inverse_mass[:, None]
    new = {
        "velocity": velocity,
        "kick": 0 * solver_particle.kick,
        "impulse": solver_particle.kick,
        "total": solver_particle.kick,
    }
    return {"solver_particle": new | ({"travel": velocity} if moves else {})}


def take_kicks(moves: bool) -> Kernel:
    """Touches do not see each other within a sweep, so they need no colours."""
    reads, adds = (
        {"solver_particle": "velocity kick inverse_mass"},
        {"solver_particle": "impulse total" + " travel" * moves},
    )
    return kernel(reads=reads, writes={"solver_particle": "velocity kick"}, adds=adds, whole=True)(_take_kicks).given(
        moves
    )


@kernel(
    reads={
        "solver_particle": "place velocity travel total",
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
    dt, count = _spread(world.dt, lane.moves)[:, None], len(world.dt)
    travel = solver_particle.travel * (dt / substeps)
    position, residual = add_exactly(particle.position, particle.residual, travel)
    new = {"position": position, "residual": residual, "velocity": solver_particle.velocity}
    new["reaction"] = jnp.where(particle.pinned[:, None], -solver_particle.total * reciprocal(dt), 0)

    corners = take(solver_particle.place + travel, corners_of(fem_mesh.cells, len(travel) // count))
    gradients = unstacked(jnp.moveaxis(side_by_side(fem_mesh.gradients), -1, 0))
    rows = strain_of(deformation(Vec(map(columns, corners)), gradients))
    strain = jnp.moveaxis(jnp.array([list(row) for row in rows]).reshape(len(rows), len(rows), count, -1), 2, 0)
    kept = jnp.exp(-world.dt * FLEETING / jnp.maximum(soft.internal_damping, 1e-9))[:, None, None, None]

    usable = jnp.isfinite(position + solver_particle.velocity).reshape(count, -1).all(1)
    written, broken = lane.moves & _spread(usable, travel), lane.moves & ~_spread(usable, travel)
    return {
        "particle": {name: jnp.where(written[:, None], x, getattr(particle, name)) for name, x in new.items()},
        "fem_mesh": {
            "memory": jnp.where(
                usable[:, None, None, None], strain + (fem_mesh.memory - strain) * kept, fem_mesh.memory
            )
        },
        "body": {"health": jnp.where(broken, Health.BROKEN, body.health)},
    }
