"""Keeps the pair table and its backlog equal to the pairs whose fat AABBs overlap and whose filters allow them.

Only a collider that leaves its fat AABB searches the BVH. A pair is new exactly if the old AABBs did not overlap, so
nothing has to be looked up.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR, FAT_MARGIN, FAT_STEPS
from jaxsleep._base.status import Status
from jaxsleep._collision.backlog import filter_backlog, review_backlog
from jaxsleep._collision.dynamic_bvh import leaf_boxes, leaf_rows, overlap, refit, search
from jaxsleep._collision.filters import filters, may_collide, may_pair, senses
from jaxsleep._collision.pair_table import PairTable
from jaxsleep._geometry.bvh import EMPTY
from jaxsleep._geometry.kinds import bounding_radius, is_scenery, is_sphere, reach
from jaxsleep._runtime.access import combine, only, put, take, used
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.lists import Rows, when
from jaxsleep._runtime.math import Vec, any_of, compose, maximum, minimum, norm, rotation_matrix, select
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import Active, listed_parts, owners, part_ends, world_of
from jaxsleep._state.flags import Health, Pending, has
from jaxsleep._state.geoms import GeomFinder
from jaxsleep._state.manifold import near_margin
from jaxsleep._state.records import Snapshot
from jaxsleep._state.state import DynamicBVH, State, with_fault, with_ledger


def _fat_aabb(body: Any, collider: Any, world: Any, leaf: Any) -> Groups:
    """Tells whether the step may take a collider out of its fat AABB, and computes a new one."""
    now = Snapshot.unpack(body.snapshot)
    rotation, kind = rotation_matrix(now.orientation), collider.kind
    center = now.position + (now.offset - rotation @ body.center_of_mass)
    present = body.alive & (body.health != Health.BROKEN)
    # Rotation does not move the surface of a centred sphere, and moves no surface beyond the bounding sphere.
    turning_radius = select(is_sphere(kind), now.radius - collider.size[0], now.radius)
    if hasattr(collider, "position"):
        arm = norm(collider.position - body.center_of_mass)
        turning_radius = arm + select(is_sphere(kind), 0 * arm, bounding_radius(kind, collider.size))
        center, present = center + rotation @ collider.position, present & collider.used
        rotation = rotation_matrix(compose(now.orientation, collider.orientation))
    turn = minimum(norm(now.spin) * world.dt, 1.0) * turning_radius
    margin = near_margin(now.width, world.gravity, world.dt) + turn
    margin = margin + collider.reach if hasattr(collider, "reach") else margin
    slack = select(is_scenery(kind), 0 * turn, FAT_MARGIN * now.width + minimum(turn, 0.1 * turning_radius))
    needed, fat = [], []
    for side in (1, -1):
        for axis in range(3):
            outward = rotation[axis] * -side
            travel = maximum(-side * (now.velocity[axis] + now.acceleration[axis] * world.dt) * world.dt, 0.0)
            bound = maximum(side * center[axis] - reach(kind, collider.size, outward) - margin - travel, -FAR)
            needed.append(bound)
            fat.append(maximum(bound - slack - minimum(travel * (FAT_STEPS - 1), 2 * now.width), -FAR))
    escaped = select(present, any_of(a < b for a, b in zip(needed, leaf.box, strict=True)), leaf.box[0] != EMPTY)
    return {"lane": {"moves": escaped | has(body.pending, Pending.REFRESH), "box": select(present, Vec(fat), EMPTY)}}


def _move_leaves(worlds: State, pool: Pool, colliders: Rows) -> tuple[Array, Rows]:
    """Replaces the fat AABBs that colliders may leave, and lists those colliders."""

    def reach_of(rows: Array) -> dict[str, Array]:
        if (finder := GeomFinder.of(worlds)) is None or worlds.geoms.margins is None:
            return {}
        return {"reach": take(worlds.geoms.margins, finder.own(pool, rows))[:, 2]}

    def move(rows: Array, nodes: Array) -> tuple[Array, Array]:
        leaves, bodies = leaf_rows(pool, worlds.bvh, rows), owners(pool, worlds.colliders, rows)
        new = pool.lanes(
            _fat_aabb,
            body=worlds.bodies.rows(bodies, "snapshot", "center_of_mass", "alive", "health", "pending"),
            collider=worlds.colliders.rows(rows, "kind", "size", "used", "position", "orientation") | reach_of(rows),
            world=worlds.rows(world_of(rows, pool.parts), "gravity", "dt"),
            leaf={"box": take(nodes, leaves)},
        )
        moves = used(rows) & new["moves"]
        return put(nodes, only(moves, leaves), new["box"]), moves

    return colliders.sift(move, worlds.bvh.nodes, grain=pool.grain(16))


def _overlapped(worlds: State, ends: Array, now: Array) -> Array:
    """Tells whether two colliders were a pair before they moved, and were a sensor pair exactly if they are `now`."""
    bvh = worlds.bvh
    before = take(bvh.paired_filter, ends)
    return overlap(*take(bvh.paired_box, ends)) & may_pair(worlds, before) & (senses(before) == senses(now))


def _drop_separated(worlds: State, pool: Pool, table: PairTable, movers: Rows, now: Array) -> PairTable:
    """Frees the pairs whose fat AABBs no longer overlap, or whose filters no longer allow them."""
    bvh = worlds.bvh

    def stays(ends: Array) -> Array:
        both = take(now, ends)
        return _overlapped(worlds, ends, both) & overlap(*leaf_boxes(pool, bvh, ends)) & may_pair(worlds, both)

    def drop(rows: Array, table: PairTable) -> PairTable:
        ends = part_ends(pool, worlds.pairs.replace(**table.columns), rows)
        kept, owned = stays(ends), overlap(*take(bvh.paired_box, ends))  # `remove` empties that AABB
        table = table.release(pool, rows, used(rows) & ~kept, ~owned)
        return table._replace(listed=table.listed.append(rows, used(rows) & kept))

    def sift(table: PairTable) -> PairTable:
        moved = movers.fold(lambda rows, x: put(x, world_of(rows, pool.parts), True), jnp.zeros(pool.worlds, bool))
        return filter_backlog(pool, table, moved, stays)

    table = table.listed.fold(drop, table._replace(listed=table.listed.cleared()))
    return pool.if_needed((table.ledger.backlog > 0).any(), sift, table)


def _add_new(worlds: State, pool: Pool, table: PairTable, movers: Rows, now: Array) -> PairTable:
    """Searches the BVH around each collider that moved, and adds its new pairs to the table or to the backlog."""
    bvh, colliders = worlds.bvh, worlds.colliders
    moved = movers.fold(lambda rows, moved: put(moved, rows, True), jnp.zeros(now.shape[0], bool))
    crowded = table.ledger.backlog > 0

    def admit(mover: Array, other: Array, table: PairTable) -> PairTable:
        ends, world = jnp.stack([mover, other]), world_of(mover, pool.parts)
        both, bodies = take(now, ends), owners(pool, colliders, ends)
        reports = (mover < other) | ~take(moved, other)  # when both moved, each finds the other
        wanted = (
            used(mover) & reports & ~_overlapped(worlds, ends, both) & may_pair(worlds, both) & (bodies[0] != bodies[1])
        )
        table, admitted = table.admit(pool, colliders, ends, wanted & ~take(crowded, world), senses(both))
        table, shelved = table.add_to_backlog(pool, ends, wanted & ~admitted)
        lost = combine("add", table.ledger.pairs_lost, only(wanted & ~admitted & ~shelved, world), 1)
        return table._replace(ledger=table.ledger.replace(pairs_lost=lost))

    def query(rows: Array, table: PairTable) -> PairTable:
        return search(pool, bvh, rows, leaf_boxes(pool, bvh, rows), admit, table)

    def collides(rows: Array) -> Array:
        return may_collide(worlds, take(now, rows))

    # Many links of a robot have shapes only to be drawn.
    return (movers if worlds.multibody is None else movers.filter(collides)).fold(query, table)


def update_pairs(worlds: State, pool: Pool, active: Active) -> tuple[State, Active]:
    """Runs the broad phase for the listed bodies, and reports a fault in each world that runs out of rows."""
    fixed = lax.stop_gradient(worlds)
    nodes, movers = _move_leaves(fixed, pool, listed_parts(fixed, pool, active))

    def follow_movers(carry: tuple[DynamicBVH, PairTable]) -> tuple[DynamicBVH, PairTable]:
        bvh, table = carry
        bvh, moves = refit(pool, bvh, table.ledger.bvh_moves, movers)
        now = movers.fold(lambda rows, now: put(now, rows, filters(fixed, pool, rows)), bvh.paired_filter)
        moved, table = fixed.replace(bvh=bvh), table._replace(ledger=table.ledger.replace(bvh_moves=moves))
        table = _add_new(moved, pool, _drop_separated(moved, pool, table, movers, now), movers, now)

        def record_boxes(rows: Array, boxes: Array) -> Array:
            return put(boxes, rows, leaf_boxes(pool, bvh, rows))

        return bvh.replace(paired_box=movers.fold(record_boxes, bvh.paired_box), paired_filter=now), table

    def update(carry: tuple[DynamicBVH, PairTable, Array]) -> tuple[DynamicBVH, PairTable, Array]:
        bvh, table = pool.if_needed(movers.count > 0, follow_movers, carry[:2])

        def review(carry: tuple[PairTable, Array]) -> tuple[PairTable, Array]:
            return review_backlog(fixed.replace(bvh=bvh), pool, carry[0], active.mask)

        return bvh, *when((table.ledger.backlog > 0).any(), review, (table, carry[2]))

    start = fixed.bvh.replace(nodes=nodes), PairTable.of(fixed, active.pairs), jnp.zeros_like(fixed.ledger.pairs)
    bvh, table, lacking = when((movers.count > 0) | (fixed.ledger.backlog > 0).any(), update, start)
    lost = (table.ledger.pairs_lost > worlds.ledger.pairs_lost) | (lacking > 0)
    worlds = table.written_into(worlds.replace(bvh=bvh))
    worlds = with_ledger(worlds, pairs_lost=jnp.maximum(table.ledger.pairs_lost, lacking))
    return with_fault(worlds, Status.CONTACT_OVERFLOW, lost), active._replace(pairs=table.listed)
