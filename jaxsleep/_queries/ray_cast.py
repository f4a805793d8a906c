"""Casts rays through the BVH, and finds the first collider along each."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._geometry.bvh import Items, SweptAABB, keep_lowest, rows_of
from jaxsleep._geometry.kinds import Kinds
from jaxsleep._geometry.nearest import first_entry
from jaxsleep._geometry.ray_cast import ray_interval
from jaxsleep._geometry.ray_intervals import Ray, below
from jaxsleep._queries.query_world import QueryChunk, QueryFilter, QueryView, WorldShape
from jaxsleep._runtime.access import used
from jaxsleep._runtime.lanes import with_derivative
from jaxsleep._runtime.math import Pose, Vec, dot, rotate, select, unit, unrotate


class RayHit(NamedTuple):
    """Describes what a ray or a swept shape hits, in the world frame.

    For a miss the collider is -1, and the rest is zero.
    """

    collider: Array
    distance: Array
    point: Vec
    normal: Vec


class _NearestHit(NamedTuple):
    """Holds the nearest hit of each ray so far, during the traversal."""

    distance: Array
    collider: Array
    triangle: Array
    normal: Vec  # in the collider's frame


def _in_frame(_: Kinds, ray: Ray, pose: Pose) -> Ray:
    return Ray(pose.inside(ray.origin), unrotate(pose.orientation, ray.direction))


def _search(chunk: QueryChunk, query: tuple[Ray, QueryFilter], blank: _NearestHit) -> _NearestHit:
    ray, query_filter = query

    def visit(items: Items, rows: Array, kept: _NearestHit) -> _NearestHit:
        (solid, pose), (own, bound) = rows_of(chunk.query_world.shapes, rows), rows_of((ray, kept.distance), items.lane)
        found = first_entry(
            chunk.geometry, solid, chunk.geometry.run(_in_frame, own, pose), used(items.lane), bound, 0.0
        )
        return keep_lowest(items, _NearestHit(found.score, rows % chunk.colliders, *found[1:]), kept)

    probe = SweptAABB.of(ray.origin, 0 * ray.origin, ray.direction)
    return chunk.traverse(query_filter, probe, lambda kept: kept.distance, visit, blank)


def _differentiable_hit(kinds: Kinds, world_shape: WorldShape, ray: Ray, found: _NearestHit) -> tuple[Array, Vec]:
    """Recomputes the distance and the normal of a known hit in closed form, for their derivatives."""
    own = _in_frame(kinds, ray, world_shape.pose)
    face = below(own, found.normal, lax.stop_gradient(dot(found.normal, own.at(found.distance))))
    distance, _, normal = ray_interval(kinds, world_shape.solid, own, face)
    return distance, rotate(world_shape.pose.orientation, unit(normal))


def trace_rays(view: QueryView, ray: Ray, limit: Array, query_filter: QueryFilter) -> RayHit:
    """Returns the first hit of each ray within `limit`. Nothing is hit within a negative limit.

    A ray that starts inside a shape hits it at distance 0, with the normal against its direction.
    """
    nothing = jnp.full(limit.shape, -1, "int32")
    blank = _NearestHit(jnp.nextafter(lax.stop_gradient(limit), jnp.inf) + 1e-30, nothing, nothing, 0 * ray.origin)
    found = view.run(_search, (ray, query_filter), blank)
    hit, world_shape = found.collider >= 0, view.convex_shape(found.collider, found.triangle)
    found = found._replace(distance=jnp.where(hit, found.distance, 0))
    values = found.distance, rotate(lax.stop_gradient(world_shape.pose.orientation), unit(found.normal))
    values = with_derivative(_differentiable_hit, (view.kinds,), values, world_shape, ray, found)
    distance, normal = select(found.distance > 0, values, (0 * found.distance, -ray.direction))
    return RayHit(found.collider, *select(hit, (distance, ray.at(distance), normal), 0.0))
