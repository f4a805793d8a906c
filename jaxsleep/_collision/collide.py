"""The collision stage."""

from jax import Array

from jaxsleep._active import Active
from jaxsleep._collision.broad import update_pairs
from jaxsleep._collision.narrow import generate_manifolds, recycle_manifolds
from jaxsleep._collision.snapshots import take_snapshots
from jaxsleep._pool.access import take
from jaxsleep._pool.pool import Pool
from jaxsleep._state import Contact, State, has


def collide(worlds: State, pool: Pool, active: Active) -> tuple[State, Active, Array]:
    """Brings the pairs of the listed bodies up to date, and moves nothing. Also returns what `collide_again` needs."""
    worlds = take_snapshots(worlds, pool, active.bodies)
    worlds, active = update_pairs(worlds, pool, active)
    worlds, stale = recycle_manifolds(worlds, pool, active.pairs)
    return generate_manifolds(worlds, pool, stale), active, worlds.pairs.flags


def collide_again(worlds: State, pool: Pool, active: Active) -> State:
    """The part of `collide` that has derivatives. The pairs, and their flags before any manifold is made, are given."""
    stale = active.pairs.filter(lambda rows: has(take(worlds.pairs.flags, rows), Contact.STALE))
    return generate_manifolds(take_snapshots(worlds, pool, active.bodies), pool, stale)
