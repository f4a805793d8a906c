"""The collision stage."""

from jaxsleep._active import Active
from jaxsleep._collision.broad import update_pairs
from jaxsleep._collision.narrow import generate_manifolds, recycle_manifolds
from jaxsleep._collision.snapshots import take_snapshots
from jaxsleep._pool.pool import Pool
from jaxsleep._state import State


def collide(worlds: State, pool: Pool, active: Active) -> tuple[State, Active]:
    """Brings the pairs of the listed bodies up to date. It moves nothing."""
    worlds = take_snapshots(worlds, pool, active.bodies)
    worlds, active = update_pairs(worlds, pool, active)
    worlds, stale = recycle_manifolds(worlds, pool, active.pairs)
    return generate_manifolds(worlds, pool, stale), active
