"""Decides which bodies move. Under differentiation that includes sleepers, whose gradient would otherwise be zero."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import SUPPORT_SLOPE
from jaxsleep._runtime.access import only, put, take
from jaxsleep._runtime.math import any_of, columns, dot, nonzero, norm, rotate
from jaxsleep._runtime.pool import Pool
from jaxsleep._sleep.islands import whole_islands
from jaxsleep._state.active import Active, pair_ends, swapped
from jaxsleep._state.feature import Feature
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.records import Manifold, Snapshot
from jaxsleep._state.state import State


def _parked(worlds: State, pool: Pool, active: Active) -> Array:
    """Marks the islands that could not have fallen asleep by themselves, because they lack support or are not slow."""
    bodies, pairs = worlds.bodies, worlds.pairs

    def find_support(rows: Array, supported: Array) -> Array:
        ends = swapped(pair_ends(pool, pairs.bodies, rows), take(pairs.flipped, rows))
        a, b = (Snapshot.unpack(columns(side)) for side in take(bodies.snapshot, ends))
        normal = rotate(a.orientation, Manifold.unpack(columns(take(pairs.manifold, rows))).normal)
        pull = b.acceleration - a.acceleration
        bears = has(take(pairs.flags, rows), PairFlag.TOUCHING) & (dot(normal, pull) < -SUPPORT_SLOPE * norm(pull))
        for proxies in active.features.proxies(worlds):  # the pair of a proxy has no normal
            bears |= has(take(pairs.flags, rows), PairFlag.TOUCHING) & take(proxies, ends).any(0)
        return put(supported, only((bears & ~take(bodies.mobile, ends).all(0))[None], ends), True)

    def find_hanging(feature: Feature, rows: Array, supported: Array) -> Array:
        return put(supported, feature.supported_ends(worlds, pool, rows), True)

    supported = any_of([active.pairs.fold(find_support, jnp.zeros(pool.size, bool)), *active.features.pinned(worlds)])
    for edges in active.edges:
        supported = edges.rows.fold(functools.partial(find_hanging, edges.feature), supported)
    supported = whole_islands(pool, bodies.island, supported)
    now = Snapshot.unpack(columns(bodies.snapshot))
    fast = norm(now.velocity) + norm(now.spin) * now.radius > 2 * pool.spread(worlds.sleep.linear)
    return whole_islands(pool, bodies.island, (nonzero(now.acceleration) & ~supported) | fast)


def moving_bodies(worlds: State, pool: Pool, active: Active) -> Array:
    """Marks the active bodies that the solver moves: the awake ones, and in a dense step the sleepers at rest too."""
    moving = worlds.bodies.awake
    if pool.mode.dense:
        moving |= worlds.bodies.mobile & ~_parked(lax.stop_gradient(worlds), pool, active)
    return moving & active.mask
