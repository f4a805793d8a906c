"""Runs the mid phase of a crowded world, which reserves the pair table for the pairs that may really touch.

In a heap of long, thin or fast bodies most AABBs overlap, and few shapes are near each other. Once the table is full,
further pairs wait in the *backlog*, at 8 bytes each. One that SAT finds near takes the row of one that is not.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import FAR
from jaxsleep._collision.collider_poses import MountedShape, RankedPairs, shape_pair
from jaxsleep._collision.filters import senses
from jaxsleep._collision.pair_table import PairTable, rows_wanted
from jaxsleep._geometry.kinds import is_plane, is_round, rank
from jaxsleep._geometry.support import least_gap
from jaxsleep._runtime.access import combine, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.math import Scalar, Vec, dot, minimum, norm, select, unrotate, unstacked, vec
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import holds, owners, pairs_of, part_ends, pooled_rows, rows_below, swapped, world_of
from jaxsleep._state.flags import PairFlag, Past, has
from jaxsleep._state.manifold import near_margin
from jaxsleep._state.state import State, pair_capacity


def _rotation_bound(side: MountedShape, dt: Scalar) -> Scalar:
    """Bounds how far rotation can move a surface within a step. A rod's spin about its own axis hardly moves it."""
    solid, (x, y, z) = side.part.solid, unrotate(side.orientation, side.body.spin) * dt
    half = select(is_round(solid.kind), vec(0 * x, 0 * x, solid.size[1]), solid.size)
    arcs = dot(half, map(norm, (vec(y, z), vec(z, x), vec(x, y)))) + norm(vec(x, y, z)) * norm(side.origin)
    return select(is_plane(solid.kind), FAR * norm(vec(x, y, z)), minimum(arcs, 2 * side.body.radius))


def _comes_near(first: MountedShape, second: MountedShape, gravity: Vec, dt: Scalar) -> Scalar:
    a, b = first.body, second.body
    motion = unrotate(first.orientation, b.velocity - a.velocity + (b.acceleration - a.acceleration) * dt) * dt
    margin = (
        near_margin(minimum(a.width, b.width), gravity, dt) + _rotation_bound(first, dt) + _rotation_bound(second, dt)
    )
    return least_gap(shape_pair(first, second), motion) < margin


def _may_meet(worlds: State, pool: Pool, parts: Array) -> Array:
    swap = jnp.greater(*rank(take(worlds.colliders.kind, parts)))
    ends = RankedPairs(owners(pool, worlds.colliders, swapped(parts, swap)), swapped(parts, swap), swap)
    world = worlds.rows(world_of(parts[0], pool.parts), "gravity", "dt").values()
    both = ends.mounted(worlds.colliders, worlds.bodies.snapshot, worlds.bodies.center_of_mass)
    return fused(_comes_near, *both, *map(unstacked, world))


def _ends(pool: Pool, table: PairTable, entries: Array) -> Array:
    return pooled_rows(table.backlog, entries, pool.worlds, pool.parts).T


def _entries(pool: Pool, table: PairTable, chosen: Array) -> Rows:
    """Lists all backlog entries of the chosen worlds."""
    return rows_below(pool, jnp.where(chosen, table.ledger.backlog, 0), pool.per_world(table.backlog), lambda *_: True)


def filter_backlog(pool: Pool, table: PairTable, chosen: Array, stays: Callable[[Array], Array]) -> PairTable:
    """Keeps the backlog entries of the chosen worlds whose colliders pass a test, and compacts them."""

    def compact(entries: Array, table: PairTable) -> PairTable:
        ends = _ends(pool, table, entries)
        return table.add_to_backlog(pool, ends, used(entries) & stays(ends))[0]

    emptied = table._replace(ledger=table.ledger.replace(backlog=jnp.where(chosen, 0, table.ledger.backlog)))
    return _entries(pool, table, chosen).fold(compact, emptied)


def _evict(worlds: State, pool: Pool, table: PairTable, chosen: Array) -> PairTable:
    """Moves the pairs of the chosen worlds that cannot meet in this step to the backlog, those of sleepers too."""

    def evict(rows: Array, table: PairTable) -> PairTable:
        pairs = worlds.pairs.replace(**table.columns)
        ends, idle = part_ends(pool, pairs, rows), ~has(take(pairs.flags, rows), PairFlag.TOUCHING | PairFlag.INSIDE)
        idle &= used(rows) & ~has(take(pairs.past, rows), Past.FREED)  # events can tell of one release in a step
        if pairs.siblings is not None:
            idle &= take(pairs.siblings, rows)[:, 0] < 0
        table, gone = table.add_to_backlog(pool, ends, idle & ~_may_meet(worlds, pool, ends))
        return table.release(pool, rows, gone, jnp.zeros_like(gone))

    table = pairs_of(table.written_into(worlds), pool, pool.spread(chosen)).fold(evict, table)
    return table._replace(
        listed=table.listed.filter(lambda rows: has(take(table.columns["flags"], rows), PairFlag.LIVE))
    )


def review_backlog(worlds: State, pool: Pool, table: PairTable, mask: Array) -> tuple[PairTable, Array]:
    """Admits the waiting pairs with a body in the mask that may meet. Also returns how many rows each world lacks."""
    colliders, capacity, ledger = worlds.colliders, pair_capacity(worlds), table.ledger
    has_room = ledger.pairs + ledger.backlog * pool.crowding <= capacity

    def is_listed(entries: Array) -> Array:
        return holds(mask, owners(pool, colliders, _ends(pool, table, entries))).any(0)

    def count(entries: Array, needs: Array) -> tuple[Array, Array]:
        ends = _ends(pool, table, entries)
        world = world_of(ends[0], pool.parts)
        near = used(entries) & (take(has_room, world) | _may_meet(worlds, pool, ends))
        return combine("add", needs, world, rows_wanted(pool, colliders, ends, near).sum(1, dtype="int32")), near

    def admit(entries: Array, table: PairTable) -> PairTable:
        ends = _ends(pool, table, entries)
        sensor = senses(take(worlds.bvh.paired_filter, ends))
        table, admitted = table.admit(pool, colliders, ends, used(entries), sensor)
        second = jnp.where(admitted, -1, take(table.backlog, entries)[:, 1])  # the first still gives the world
        return table._replace(backlog=put(table.backlog, entries, take(table.backlog, entries).at[:, 1].set(second)))

    listed = _entries(pool, table, pool.by_world(mask).any(1)).filter(is_listed)
    needs, near = listed.sift(count, jnp.zeros_like(ledger.pairs))
    evicted = _evict(worlds, pool, table, ledger.pairs + needs > capacity)
    lacking = jnp.maximum(evicted.ledger.pairs + needs - capacity, 0)
    return filter_backlog(pool, near.fold(admit, evicted), needs > 0, lambda ends: used(ends[1])), lacking
