"""What a step does for soft bodies after the solver."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._active import holds
from jaxsleep._constants import FLEX_ROUNDS
from jaxsleep._matter import LATTICES
from jaxsleep._pool.access import take
from jaxsleep._pool.lists import arange
from jaxsleep._pool.pool import Pool
from jaxsleep._soft.pieces import fit_pieces
from jaxsleep._soft.rows import Atlas
from jaxsleep._soft.tearing import follow_tears, tear
from jaxsleep._soft.weights import rounds_needed
from jaxsleep._state import State, with_fault
from jaxsleep._status import Status


def _report_too_stiff(original: State, pool: Pool, moving: Array) -> State:
    worlds = lax.stop_gradient(original)
    atlas, matter, particles = Atlas(worlds, pool), worlds.soft.matter, worlds.soft.particles
    moved = atlas.having(moving)
    for name, lattice in worlds.soft.lattices.items():
        rows = atlas.follow(lattice.soft, arange(lattice.soft.shape[0]), moved)
        substep = jnp.repeat(worlds.dt, atlas.per_world(rows)) / worlds.static.substeps
        rounds, _ = rounds_needed(
            jnp, LATTICES[name], matter.rows(rows, "mass", "stiffness", "bending", "poisson", "rates"), substep
        )
        slots = take(particles.piece, atlas.follow(lattice.members[:, 0], arange(rows.size), particles.piece))
        slot = pool.by_world(jnp.where(holds(moved, rows) & (rounds > FLEX_ROUNDS), slots, -1)).max(1)
        original = with_fault(original, Status.INVALID_VALUE, slot >= 0, slot)
    return original


def finish_soft(worlds: State, pool: Pool, moving: Array, torn: Array | None = None) -> State:
    """Tears what is overstrained, unless it is known what was `torn`, and fits the pieces to their particles."""
    if worlds.soft is None:
        return worlds
    before, worlds = worlds.bodies.alive, _report_too_stiff(worlds, pool, moving)
    if worlds.static.soft.tears:
        worlds = tear(worlds, pool, moving) if torn is None else follow_tears(worlds, pool, torn)
    return fit_pieces(Atlas(worlds, pool), moving | (worlds.bodies.alive & ~before), listed=not pool.mode.derivative)
