"""Removes ghost contacts at the seams between static shapes, as internal edge removal does within a mesh.

A shape that lies on one obstacle cannot hit another that stays behind the plane of that contact. Such a pair would only
catch on an edge, as deep as the first contact penetrates.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import SEAM_ALIKE, SEAM_PLANES, SEAM_TILT
from jaxsleep._collision.collider_poses import MountedShape, RankedPairs
from jaxsleep._geometry.kinds import bounding_radius, is_mesh, is_plane, reach
from jaxsleep._runtime.access import NOWHERE, combine, only, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import Rows, when
from jaxsleep._runtime.math import Scalar, Vec, best, dot, maximum, most, rotate, select, unrotate, unstacked
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import holds, pair_ends, part_ends, swapped
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.manifold import measure, touch_margin
from jaxsleep._state.records import Manifold
from jaxsleep._state.state import State, geometry_of, with_pairs

_UNLOADED = 2**30  # added to a row, so that contacts which bear a load come first


class _ObstacleContact(NamedTuple):
    """Holds a pair of an obstacle, which contacts cannot move, and a shape that they can."""

    obstacle: MountedShape
    own: MountedShape
    manifold: Manifold
    reverse: Scalar  # the obstacle is the incident body
    toi: Scalar

    def plane(self) -> tuple[Vec, Scalar]:
        """Returns the normal out of the obstacle, and the plane's offset from the other body's centre of mass."""
        a, b = select(self.reverse, (self.own.body, self.obstacle.body), (self.obstacle.body, self.own.body))
        measured = measure(self.manifold, a, b, self.toi)
        depth, lever = best(zip(-measured.gaps_at(self.toi), measured.levers, strict=True))
        height = dot(measured.normal, self.own.body.to(b.after(self.toi)) + lever)
        return select(self.reverse, (-measured.normal, -height), (measured.normal, height + depth))


def _compare(tested: _ObstacleContact, support: _ObstacleContact) -> tuple[Scalar, Scalar]:
    """Tells whether two contacts share a normal, and whether the first's obstacle is behind the second's plane."""
    (normal, height), obstacle = support.plane(), tested.obstacle
    solid, direction = obstacle.part.solid, unrotate(obstacle.orientation, normal)
    top, size = reach(solid.kind, solid.size, direction), bounding_radius(solid.kind, solid.size)
    if solid.corners is not None:
        top = select(is_mesh(solid.kind), most(dot(direction, corner) for corner in solid.corners[:3]), top)
    center = tested.own.body.to(obstacle.body) + rotate(obstacle.body.orientation, obstacle.origin)
    behind = dot(normal, center) + top - height < touch_margin(tested.own.body.width) + SEAM_TILT * size
    return dot(normal, tested.plane()[0]) > SEAM_ALIKE, behind & ~is_plane(solid.kind)


def _obstacle_first(worlds: State, pool: Pool, rows: Array) -> tuple[RankedPairs, Array]:
    """Orders each pair with its obstacle first, and tells whether it has exactly one and is solved."""
    bodies = pair_ends(pool, worlds.pairs.bodies, rows)
    first, second = take(worlds.bodies.mobile, bodies)
    ends = RankedPairs(swapped(bodies, first), swapped(part_ends(pool, worlds.pairs, rows), first), first)
    return ends, (first != second) & has(take(worlds.pairs.flags, rows), PairFlag.NEAR)


def _obstacle_contact(worlds: State, pool: Pool, rows: Array) -> _ObstacleContact:
    pairs, ends = worlds.pairs, _obstacle_first(worlds, pool, rows)[0]
    obstacle, own = ends.mounted(worlds.colliders, worlds.bodies.snapshot, worlds.bodies.center_of_mass)
    if pairs.triangle is not None:
        solid = geometry_of(worlds).triangle(obstacle.part.solid, take(pairs.triangle, rows))
        obstacle = obstacle._replace(part=obstacle.part._replace(solid=solid))
    toi = select(has(take(pairs.flags, rows), PairFlag.HIT), maximum(take(pairs.impact_time, rows), 0.0), 0.0)
    manifold = Manifold.unpack(unstacked(take(pairs.manifold, rows)))
    return _ObstacleContact(obstacle, own, manifold, ends.swapped ^ take(pairs.flipped, rows), toi)


def _at_seams(worlds: State, pool: Pool, listed: Rows, fresh: Rows) -> Rows:
    """Lists the pairs with obstacles of each collider that has a `fresh` pair and is near two different obstacles."""

    def note(rows: Array, tables: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        ends, wanted = _obstacle_first(worlds, pool, rows)
        obstacle, own = ends.parts
        wanted &= used(rows) & used(take(tables[0], own))
        return (tables[0], put(tables[1], only(wanted & (obstacle != take(tables[0], own)), own), True)), wanted

    def mark(rows: Array, first: Array) -> Array:
        obstacle, own = _obstacle_first(worlds, pool, rows)[0].parts
        return combine("min", first, own, obstacle)

    count = worlds.colliders.kind.shape[0]
    start = fresh.fold(mark, jnp.full(count, NOWHERE, "int32")), jnp.zeros(count, bool)
    (_, several), near = listed.sift(note, start)
    return near.filter(lambda rows: holds(several, _obstacle_first(worlds, pool, rows)[0].parts[1]))


def remove_ghost_contacts(original: State, pool: Pool, listed: Rows, stale: Rows) -> State:
    """Keeps ghost contacts from the solver, and marks them stale for the next step.

    Each round tests the contacts of a collider against the plane of one of them, preferably one that bears a load.
    """
    worlds = lax.stop_gradient(original)
    pairs, count = worlds.pairs, worlds.colliders.kind.shape[0]

    def is_fresh(rows: Array) -> Array:
        ends, wanted = _obstacle_first(worlds, pool, rows)
        return wanted & ~is_plane(take(worlds.colliders.kind, ends.parts[0]))

    def own_of(rows: Array) -> Array:
        return _obstacle_first(worlds, pool, rows)[0].parts[1]

    def choose_support(rows: Array, chosen: Array) -> Array:
        key = rows + jnp.where(take(pairs.warm, rows)[:, 0] > 0, 0, _UNLOADED)
        return combine("min", chosen, only(has(take(pairs.flags, rows), PairFlag.TOUCHING), own_of(rows)), key)

    def try_planes(state: tuple[Array, Rows, Array]) -> tuple[Array, Rows, Array]:
        rounds, untried, flags = state
        chosen = untried.fold(choose_support, jnp.full(count, NOWHERE, "int32"))

        def test(rows: Array, flags: Array) -> tuple[Array, Array]:
            key = take(chosen, own_of(rows))
            support = only(used(key), key & (_UNLOADED - 1))
            alike, behind = fused(
                _compare, _obstacle_contact(worlds, pool, rows), _obstacle_contact(worlds, pool, support)
            )
            ghost = used(support) & behind & ~alike
            return put(flags, only(ghost, rows), PairFlag.LIVE | PairFlag.STALE), used(support) & ~ghost & ~alike

        flags, untried = untried.sift(test, flags)
        return rounds + 1, untried, flags

    def remove(flags: Array) -> Array:
        start = jnp.int32(0), _at_seams(worlds, pool, listed, fresh), flags
        return lax.while_loop(lambda state: (state[0] < SEAM_PLANES) & (state[1].count > 0), try_planes, start)[2]

    fresh = stale.filter(is_fresh)
    return with_pairs(original, flags=when(fresh.count > 0, remove, pairs.flags))
