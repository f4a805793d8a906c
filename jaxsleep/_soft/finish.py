"""Finishes a step for soft bodies, after the solver: checks their stiffness, tears them, and refits their proxies."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import CHEBYSHEV_ROUNDS
from jaxsleep._base.status import Status
from jaxsleep._runtime.access import take
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.pool import Pool
from jaxsleep._soft.indexing import IndexMap
from jaxsleep._soft.masses import rounds_needed
from jaxsleep._soft.proxies import fit_pieces
from jaxsleep._soft.tearing import replay_tears, tear
from jaxsleep._state.active import holds
from jaxsleep._state.soft import FEM_DIMENSIONS
from jaxsleep._state.state import State, with_fault


def _report_too_stiff(original: State, pool: Pool, moving: Array) -> State:
    """Sets `Status.INVALID_VALUE` where a moving soft body needs more than `CHEBYSHEV_ROUNDS` rounds."""
    worlds = lax.stop_gradient(original)
    index_map, materials, particles = IndexMap(worlds, pool), worlds.soft.materials, worlds.soft.particles
    moved = index_map.having(moving)
    for name, fem_mesh in worlds.soft.fem_meshes.items():
        rows = index_map.follow(fem_mesh.soft, arange(fem_mesh.soft.shape[0]), moved)
        substep = jnp.repeat(worlds.dt, index_map.per_world(rows)) / worlds.static.substeps
        rounds, _ = rounds_needed(
            jnp, FEM_DIMENSIONS[name], materials.rows(rows, "mass", "stiffness", "bending", "poisson", "rates"), substep
        )
        slots = take(particles.piece, index_map.follow(fem_mesh.members[:, 0], arange(rows.size), particles.piece))
        slot = pool.by_world(jnp.where(holds(moved, rows) & (rounds > CHEBYSHEV_ROUNDS), slots, -1)).max(1)
        original = with_fault(original, Status.INVALID_VALUE, slot >= 0, slot)
    return original


def finish_soft(worlds: State, pool: Pool, moving: Array, torn: Array | None = None) -> State:
    """Tears what is overstrained, or replays the given `torn` particles, and fits the proxies to their pieces."""
    before, worlds = worlds.bodies.alive, _report_too_stiff(worlds, pool, moving)
    if worlds.static.soft.tears:
        worlds = tear(worlds, pool, moving) if torn is None else replay_tears(worlds, pool, torn)
    return fit_pieces(IndexMap(worlds, pool), moving | (worlds.bodies.alive & ~before), listed=not pool.mode.derivative)
