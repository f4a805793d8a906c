"""Finds the closest points of two shapes in a query, and differentiates them implicitly."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import FEATURE_MARGIN
from jaxsleep._geometry.bvh import DistanceProbe
from jaxsleep._geometry.curvature import CurvedSide, turning_normal
from jaxsleep._geometry.gjk import Separation
from jaxsleep._geometry.kinds import Kinds, bounding_radius, width
from jaxsleep._geometry.support import ShapePair, Solid, aabb_half_extents
from jaxsleep._geometry.support_faces import edge_curvatures, support_faces
from jaxsleep._queries.query_world import QueryChunk, WorldShape
from jaxsleep._runtime.math import Vec, compose, conjugate, dot, minimum, rotation_matrix, select


def tolerance_of(solid: Solid) -> Array:
    """Returns the geometric tolerance of a shape in metres, which is proportional to its width."""
    return FEATURE_MARGIN * width(solid.kind, solid.size)


def shape_pair(_: Kinds, first: WorldShape, second: WorldShape) -> ShapePair:
    """Expresses two world shapes as a `ShapePair`, in the frame of the first."""
    rotation = rotation_matrix(compose(conjugate(first.pose.orientation), second.pose.orientation))
    if first.solid.skin is not None and second.solid.corners is None:  # both sides are searched for all kinds
        second = second._replace(solid=second.solid._replace(corners=Vec([second.solid.size] * 3)))
    tolerance = minimum(tolerance_of(first.solid), tolerance_of(second.solid))
    return ShapePair(first.solid, second.solid, rotation, first.pose.inside(second.pose.position), tolerance)


def with_first_shape(shapes: ShapePair, convex: Solid) -> ShapePair:
    """Replaces the first shape of a pair by a convex one, such as a triangle of its mesh."""
    return shapes._replace(first=convex)


def bounding_probe(solid: Solid, center: Vec, rotation: Vec) -> DistanceProbe:
    """Makes the BVH probe that bounds a shape by its AABB and its bounding sphere."""
    return DistanceProbe(center, aabb_half_extents(solid, rotation), bounding_radius(solid.kind, solid.size))


class ClosestPoints(NamedTuple):
    """Describes where two shapes are closest, along the axes of the first and from the centre of the second."""

    collider: Array  # that of the first shape, or -1
    triangle: Array
    gap: Array
    normal: Vec
    point: Vec  # on the second shape
    locked: Array  # the normal is that of a flat face
    flipped: Array  # the second shape is the reference
    kinks: Vec  # for each shape, how its support point slides along a straight edge as the normal turns


def blank_closest(like: Array) -> ClosestPoints:
    """Makes a `ClosestPoints` of zeros, with the lanes of `like`."""
    zero, none = jnp.zeros_like(like), jnp.zeros(like.shape, "int32")
    return ClosestPoints(
        none, none, zero, Vec([zero] * 3), Vec([zero] * 3), none > 0, none > 0, Vec([Vec([zero] * 6)] * 2)
    )


def closest_of(chunk: QueryChunk, shapes: ShapePair, row: Array, triangle: Array, found: Separation) -> ClosestPoints:
    """Completes a GJK result with the supporting features, which its derivative needs. Row -1 means a miss."""
    shapes, hit = with_first_shape(shapes, chunk.geometry.triangle(shapes.first, triangle)), row >= 0
    meeting, outlines = support_faces(chunk.geometry, shapes, hit, found, smooth=False)
    point, bends = (
        found.point - meeting.normal * shapes.second.radius,
        edge_curvatures(chunk.geometry, shapes, meeting, outlines),
    )
    closest = ClosestPoints(row % chunk.colliders, triangle, found.gap, meeting.normal, point, *meeting[1:3], bends)
    return select(hit, closest, blank_closest(found.gap)._replace(collider=row))


def differentiable_contact(kinds: Kinds, shapes: ShapePair, closest: ClosestPoints) -> tuple[Array, Vec, Vec]:
    """Returns the gap, the normal and the point, with their implicit derivatives."""
    first, second = (CurvedSide(kinds, shapes, i, closest.normal, closest.kinks[i]) for i in range(2))
    normal = turning_normal(first, second, closest.point, closest.gap, closest.locked, closest.flipped)
    own = second.shift(closest.point, normal, ~closest.locked)
    apart = own - first.shift(closest.point - closest.normal * closest.gap, normal, ~closest.locked)
    # To first order the gap changes along the normal alone, so this has the right second derivative too.
    gap = closest.gap * dot(normal, closest.normal) + dot(normal, apart)
    on_first = own - apart + (normal * gap - closest.normal * closest.gap)
    return gap, normal, closest.point + select(closest.locked & closest.flipped, on_first, own)
