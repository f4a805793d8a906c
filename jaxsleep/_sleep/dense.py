"""Who moves. Under differentiation that includes the sleepers, since a frozen body would have a gradient of zero."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._active import Active, holds, joint_ends, pair_ends, swapped, tie_ends
from jaxsleep._constants import SUPPORT_SLOPE
from jaxsleep._flags import Contact, has
from jaxsleep._math import columns, dot, nonzero, norm, rotate
from jaxsleep._pool.access import only, put, take
from jaxsleep._pool.pool import Pool
from jaxsleep._records import Manifold, Snapshot
from jaxsleep._rig import JointKind
from jaxsleep._sleep.islands import whole_islands
from jaxsleep._state import State


def _parked(worlds: State, pool: Pool, active: Active) -> Array:
    """The islands that could not have fallen asleep by themselves: they hang without support, or are not slow."""
    bodies, pairs = worlds.bodies, worlds.pairs

    def find_support(rows: Array, supported: Array) -> Array:
        ends = swapped(pair_ends(pool, pairs.bodies, rows), take(pairs.flipped, rows))
        a, b = (Snapshot.unpack(columns(side)) for side in take(bodies.snapshot, ends))
        normal = rotate(a.orientation, Manifold.unpack(columns(take(pairs.manifold, rows))).normal)
        pull = b.acceleration - a.acceleration
        bears = has(take(pairs.flags, rows), Contact.TOUCHING) & (dot(normal, pull) < -SUPPORT_SLOPE * norm(pull))
        if worlds.soft is not None:  # the pair of a piece has no normal
            bears |= has(take(pairs.flags, rows), Contact.TOUCHING) & (take(worlds.soft.pieces.soft, ends) >= 0).any(0)
        return put(supported, only((bears & ~take(bodies.mobile, ends).all(0))[None], ends), True)

    def find_hold(rows: Array, supported: Array) -> Array:
        ends = joint_ends(worlds, pool, rows)
        fixed = ~holds(bodies.mobile, ends).all(0) & (take(worlds.rig.joints.kind, rows) < JointKind.FREE)
        return put(supported, only(fixed[None], ends), True)

    def find_tie(rows: Array, supported: Array) -> Array:
        piece, holder = tie_ends(worlds, pool, rows)
        return put(supported, only(~take(bodies.mobile, holder), piece), True)

    supported = active.pairs.fold(find_support, jnp.zeros(pool.size, bool))
    supported = supported if active.joints is None else active.joints.fold(find_hold, supported)
    supported = supported if active.ties is None else active.ties.fold(find_tie, supported | worlds.soft.pieces.pinned)
    supported = whole_islands(pool, bodies.island, supported)
    now = Snapshot.unpack(columns(bodies.snapshot))
    fast = norm(now.velocity) + norm(now.spin) * now.radius > 2 * pool.spread(worlds.sleep.linear)
    return whole_islands(pool, bodies.island, (nonzero(now.acceleration) & ~supported) | fast)


def moving_bodies(worlds: State, pool: Pool, active: Active) -> Array:
    moving = worlds.bodies.awake
    if pool.mode.dense:
        moving |= worlds.bodies.mobile & ~_parked(lax.stop_gradient(worlds), pool, active)
    return moving & active.mask
