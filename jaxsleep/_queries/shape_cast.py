"""Sweeps convex shapes to their first hit by conservative advancement, and tests them for overlaps with GJK."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.bvh import DistanceProbe, Items, SweptAABB, keep_lowest, rows_of
from jaxsleep._geometry.curvature import change
from jaxsleep._geometry.gjk import Separation, gjk, sweep
from jaxsleep._geometry.kinds import Kinds
from jaxsleep._geometry.nearest import nearest_convex
from jaxsleep._geometry.support import ShapePair, Solid, aabb_half_extents
from jaxsleep._queries.closest_points import (
    ClosestPoints,
    blank_closest,
    bounding_probe,
    closest_of,
    differentiable_contact,
    shape_pair,
    with_first_shape,
)
from jaxsleep._queries.query_world import QueryChunk, QueryFilter, QueryView, WorldShape
from jaxsleep._queries.ray_cast import RayHit
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lanes import with_derivative
from jaxsleep._runtime.math import Vec, dot, ratio, rotate, rotation_matrix, select, unrotate


class SweepQuery(NamedTuple):
    """Describes a convex shape that moves along a direction without turning."""

    world_shape: WorldShape
    direction: Vec
    skin: Array  # m; the gap at which it stops
    # (2,), m, against other and against dynamic bodies; with a smaller gap at the start, it is stuck in any direction
    stuck: Vec


class _NearestSweepHit(NamedTuple):
    """Holds the best hit of each sweep so far, during the traversal."""

    score: Array  # m, the distance; negative if it is stuck, and the lower the deeper
    collider: Array
    triangle: Array
    at: Separation


def _relative(kinds: Kinds, other: WorldShape, cast: SweepQuery) -> tuple[ShapePair, Vec]:
    return shape_pair(kinds, other, cast.world_shape), unrotate(other.pose.orientation, cast.direction)


def _glancing_penalty(at: Separation, direction: Vec, skin: Array) -> Array:
    """Returns a penalty on the score of a glancing hit.

    Of hits within a fraction of the skin of each other, the most direct one then wins: a floor, and not its wall.
    """
    return 0.2 * skin * jnp.maximum(1 + dot(at.normal, direction), 0)


def _search(chunk: QueryChunk, query: tuple[SweepQuery, Array, QueryFilter], _: Any) -> tuple[Array, ClosestPoints]:
    (cast, limit, query_filter), geometry = query, chunk.geometry

    def score_shape(convex: Solid, query: Any, live: Array, bound: Array) -> tuple[Array, Separation]:
        shapes, direction, skin, stuck = query
        path = sweep(geometry, with_first_shape(shapes, convex), live, direction, jnp.maximum(bound, 0), skin)
        return select(
            path.start.gap < stuck,
            (path.start.gap - stuck, path.start),
            (path.time + _glancing_penalty(path.at, direction, skin), path.at),
        )

    def visit(items: Items, rows: Array, kept: _NearestSweepHit) -> _NearestSweepHit:
        own, bound = rows_of((cast, kept.score), items.lane)
        shapes, direction = geometry.run(_relative, rows_of(chunk.query_world.shapes, rows), own)
        query = (
            shapes,
            direction,
            own.skin,
            jnp.where(take(chunk.query_world.dynamic, rows), own.stuck[1], own.stuck[0]),
        )

        def beam() -> SweptAABB:
            return SweptAABB.of(shapes.center, aabb_half_extents(shapes.second, shapes.rotation) + own.skin, direction)

        found = nearest_convex(geometry, shapes.first, used(items.lane), beam, bound, query, score_shape)
        return keep_lowest(items, _NearestSweepHit(found.score, rows, *found[1:]), kept)

    (solid, pose), zero, nothing = cast.world_shape, jnp.zeros_like(limit), jnp.full(limit.shape, -1, "int32")
    probe = SweptAABB.of(
        pose.position, aabb_half_extents(solid, rotation_matrix(pose.orientation)) + cast.skin, cast.direction
    )
    blank = _NearestSweepHit(
        jnp.minimum(limit, FAR) + 1e-30, nothing, nothing, Separation(zero, Vec([zero] * 3), Vec([zero] * 3))
    )
    found = chunk._replace(world=only(limit >= 0, chunk.world)).traverse(
        query_filter, probe, lambda k: k.score, visit, blank
    )
    shapes, direction = geometry.run(_relative, rows_of(chunk.query_world.shapes, jnp.maximum(found.collider, 0)), cast)
    distance = jnp.maximum(found.score - _glancing_penalty(found.at, direction, cast.skin), 0)
    score = jnp.where(found.collider >= 0, jnp.minimum(found.score, distance), 0)
    shapes = shapes._replace(center=shapes.center + direction * jnp.maximum(score, 0))
    return score, closest_of(chunk, shapes, found.collider, found.triangle, found.at)


def _results(
    kinds: Kinds, exact: bool, other: WorldShape, cast: SweepQuery, distance: Array, closest: ClosestPoints
) -> Any:
    """Returns the distance, point, normal and gap of a known hit, in the world frame.

    If `exact`, they have derivatives. That of the distance follows from the implicit function theorem.
    """
    shapes, direction = _relative(kinds, other, cast)
    gap, normal, point = closest.gap, closest.normal, closest.point
    if exact:
        wider = change(
            differentiable_contact(kinds, shapes._replace(center=shapes.center + direction * distance), closest)[0]
            - cast.skin
        )
        distance += select(distance > 0, ratio(wider, -dot(normal, lax.stop_gradient(direction)), 1e-4), 0.0)
        gap, normal, point = differentiable_contact(
            kinds, shapes._replace(center=shapes.center + direction * distance), closest
        )
    point = (
        cast.world_shape.pose.position
        + cast.direction * distance
        + rotate(other.pose.orientation, point - normal * gap)
    )
    return distance, point, rotate(other.pose.orientation, normal), gap


class SweepHit(NamedTuple):
    """Describes the first hit of a sweep. The point of its `RayHit` is on the collider."""

    ray_hit: RayHit
    gap: Array  # m, at the hit
    stuck: Array
    flat: Array  # they meet on a flat face


def sweep_shapes(view: QueryView, cast: SweepQuery, limit: Array, query_filter: QueryFilter) -> SweepHit:
    """Returns the first hit of each swept shape within `limit`. Nothing is hit within a negative limit."""
    score, closest = view.run(_search, (cast, limit, query_filter), (limit, blank_closest(limit)))
    arguments = view.convex_shape(closest.collider, closest.triangle), cast, jnp.maximum(score, 0), closest
    values = _results(view.kinds, False, *lax.stop_gradient(arguments))
    values = with_derivative(_results, (view.kinds, True), values, *arguments)
    *ray_hit, gap = select(closest.collider >= 0, values, 0.0)
    return SweepHit(RayHit(closest.collider, *ray_hit), gap, score < 0, closest.locked)


def _search_overlaps(chunk: QueryChunk, query: tuple[WorldShape, QueryFilter], blank: Array) -> Array:
    (world_shape, query_filter), geometry = query, chunk.geometry
    touching = jnp.full_like(world_shape.pose.position[0], 1e-30)

    def score_shape(convex: Solid, shapes: ShapePair, live: Array, _: Array) -> tuple[Array, None]:
        return gjk(geometry, with_first_shape(shapes, convex), live, 0).gap, None

    def visit(items: Items, rows: Array, found: Array) -> Array:
        shapes = geometry.run(shape_pair, rows_of(chunk.query_world.shapes, rows), rows_of(world_shape, items.lane))
        probe = functools.partial(bounding_probe, shapes.second, shapes.center, shapes.rotation)
        gap = nearest_convex(geometry, shapes.first, used(items.lane), probe, touching, shapes, score_shape).score
        return put(found, only(gap <= 0, items.lane * blank.shape[1] + take(chunk.query_world.body, rows)), True)

    probe: DistanceProbe = bounding_probe(
        world_shape.solid, world_shape.pose.position, rotation_matrix(world_shape.pose.orientation)
    )
    return chunk.traverse(query_filter, probe, lambda _: touching, visit, blank.ravel()).reshape(blank.shape)


def overlapping(view: QueryView, world_shape: WorldShape, query_filter: QueryFilter) -> Array:
    """Returns a (shape, slot) mask of the bodies that each shape overlaps."""
    blank = jnp.zeros((len(jax.tree.leaves(world_shape)[0]), len(view.state.bodies.alive)), bool)
    return view.run(_search_overlaps, (world_shape, query_filter), blank)
