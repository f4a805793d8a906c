"""Finds the closest points between a facet and a rigid shape or another facet, by GJK."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import SOFT_TOUCH
from jaxsleep._collision.collider_poses import MountedShape, parts_at
from jaxsleep._geometry.bvh import DistanceProbe
from jaxsleep._geometry.gjk import Separation, gjk
from jaxsleep._geometry.kinds import FACET, Kinds, is_height_field, is_mesh, is_round, is_scenery, is_smooth
from jaxsleep._geometry.nearest import nearest_convex
from jaxsleep._geometry.support import GeometryContext, ShapePair, Solid
from jaxsleep._runtime.access import take, used
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    best,
    clip,
    dot,
    maximum,
    most,
    nonzero,
    norm,
    ratio,
    reciprocal,
    rotate,
    select,
    total,
    unit,
    unrotate,
    unstacked,
    vec,
)
from jaxsleep._soft.collision.refresh import FacetPoints, Lookahead
from jaxsleep._soft.indexing import IndexMap
from jaxsleep._state.active import owners
from jaxsleep._state.records import Snapshot
from jaxsleep._state.soft import SoftContactPoint
from jaxsleep._state.state import geometry_of


class FacetContact(NamedTuple):
    """Holds the closest points of a facet and another shape, and whether they are within the speculative margin."""

    found: Scalar
    spot: SoftContactPoint
    gap: Scalar
    radius: Scalar  # m, the facet's radius, or the sum of both facets' radii
    unique: Scalar  # whether these two can touch at no other point


def _barycentric(corners: Vec, point: Vec) -> Vec:
    """Returns the barycentric coordinates of the point of a facet that is nearest to `point`."""
    a, b, offset = corners[1] - corners[0], corners[2] - corners[0], point - corners[0]
    aa, ab, bb, along, across = dot(a, a), dot(a, b), dot(b, b), dot(offset, a), dot(offset, b)
    inverse = reciprocal(aa * bb - ab * ab, 1e-6 * aa * bb + 1e-36)
    u, v = (bb * along - ab * across) * inverse, (aa * across - ab * along) * inverse
    first, second, third = (
        clip(ratio(dot(x, edge), dot(edge, edge)), 0.0, 1.0)
        for x, edge in ((offset, a), (offset, b), (offset - a, b - a))
    )
    on_edges = (first, 0 * u), (0 * u, second), (1 - third, third)
    _, on_edge = best((-dot(offset - a * x - b * y, offset - a * x - b * y), (x, y)) for x, y in on_edges)
    u, v = select((inverse > 0) & (u >= 0) & (v >= 0) & (u + v <= 1), (u, v), on_edge)
    return vec(maximum(1 - u - v, 0.0), u, v)


def _nearest(corners: Vec, point: Vec) -> Vec:
    return dot(corners, _barycentric(corners, point))


def _solid(corners: Vec) -> tuple[Solid, Vec]:
    """Returns a facet as a convex shape about its centroid, and that centroid."""
    middle = corners[0] + total(x - corners[0] for x in corners[1:]) * (1 / 3)
    around = Vec(x - middle for x in corners)
    kind = jnp.full_like(middle[0], FACET, "int8")
    return Solid(kind, Vec(map(most, abs(around).T)), 0 * kind.astype("int32"), around), middle


def _shape_pair(first: Solid, corners: Vec, radius: Scalar) -> ShapePair:
    facet, middle = _solid(corners)
    identity = Vec(Vec(0 * radius + float(i == k) for k in range(3)) for i in range(3))
    return ShapePair(first, facet, identity, middle, SOFT_TOUCH * radius)


def _fastest(points: FacetPoints) -> Scalar:
    return most(map(norm, points.velocity))


def _shape_query(
    _: Kinds, points: FacetPoints, shape: MountedShape, lookahead: Lookahead
) -> tuple[ShapePair, Scalar, Vec]:
    """Sets up GJK in the rigid shape's frame, and returns the shape pair, the cutoff and the first direction."""
    body = shape.body
    levers = Vec((x - body.position) - body.offset for x in points.position)
    corners = Vec(shape.to_shape(unrotate(body.orientation, x) - shape.origin) for x in levers)
    speed = _fastest(points) + norm(body.velocity) + norm(body.spin) * most(map(norm, levers))
    shapes, (kind, size) = _shape_pair(shape.part.solid, corners, points.radius), shape.part.solid[:2]
    # From a poor first direction, GJK may end on the far side of a facet. A small or round shape gets a good one.
    zero, half = 0 * speed, select(is_round(kind), size[1], 0.0)
    core = vec(zero, zero, clip(_nearest(corners, vec(zero, zero, zero))[2], -half, half))
    small = is_round(kind) | (~is_scenery(kind) & (most(size) < 2 * most(shapes.second.size)))
    return (
        shapes,
        points.radius + lookahead.margin(points.radius, speed),
        select(small, unit(_nearest(corners, core) - core), 0.0),
    )


def _shape_contact(
    _: Kinds, points: FacetPoints, shape: MountedShape, shapes: ShapePair, at: Separation, cutoff: Scalar
) -> FacetContact:
    """Converts GJK's result into a contact that is anchored in the rigid body."""
    assert shapes.second.corners is not None
    kind, below = shapes.first.kind, is_height_field(shapes.first.kind) & (at.normal[2] < -0.01)
    normal, height = select(below, (-at.normal, -at.gap), (at.normal, at.gap))
    anchor = shape.to_body(shapes.center + at.point - normal * height) + shape.origin
    spot = SoftContactPoint(_barycentric(shapes.second.corners, at.point), anchor, rotate(shape.orientation, normal))
    unique = is_smooth(kind) | ((total(shapes.second.size) == 0) & ~is_mesh(kind))
    return FacetContact(at.gap < cutoff, spot, height - points.radius, points.radius, unique)


def closest_to_shape(index_map: IndexMap, corners: Array, collider: Array) -> FacetContact:
    """Finds each facet's contact with a rigid collider, which for a mesh is that with the nearest triangle."""
    worlds, pool = index_map
    geometry, body = geometry_of(worlds), owners(pool, worlds.colliders, collider)
    snapshot, center = (unstacked(take(x, body)) for x in (worlds.bodies.snapshot, worlds.bodies.center_of_mass))
    points, shape = (
        FacetPoints.of(index_map, corners),
        MountedShape(parts_at(worlds.colliders, collider), Snapshot.unpack(snapshot), center),
    )
    shapes, cutoff, guess = geometry.run(_shape_query, points, shape, Lookahead.of(index_map, body))

    def run_gjk(piece: Solid, query: tuple[ShapePair, Vec], live: Array, bound: Array) -> tuple[Array, Separation]:
        shapes, guess = query
        first = piece if piece.corners else piece._replace(corners=shapes.second.corners)
        at = gjk(geometry._replace(kinds=(FACET, *geometry.kinds)), shapes._replace(first=first), live, bound, guess)
        return at.gap, at

    def probe() -> DistanceProbe:
        return DistanceProbe(shapes.center, shapes.second.size, norm(shapes.second.size))

    nearest = nearest_convex(geometry, shapes.first, used(corners[0]), probe, cutoff, (shapes, guess), run_gjk)
    return geometry.run(_shape_contact, points, shape, shapes, nearest.details._replace(gap=nearest.score), cutoff)


def _facet_query(
    _: Kinds, points: FacetPoints, other: FacetPoints, lookahead: Lookahead
) -> tuple[ShapePair, Scalar, Vec]:
    """Sets up GJK about the other facet's centroid, and returns the shape pair, the cutoff and the first direction."""
    (first, middle), radius = _solid(other.position), points.radius + other.radius
    own, theirs = (Vec(x - middle for x in side.position) for side in (points, other))
    shapes = _shape_pair(first, own, radius)
    point = _nearest(own, _nearest(theirs, shapes.center))
    guess = unit(point - _nearest(theirs, point))
    return (
        shapes,
        radius + lookahead.margin(radius, _fastest(points) + _fastest(other)),
        select(nonzero(guess), guess, shapes.rotation[2]),
    )


def _facet_contact(_: Kinds, shapes: ShapePair, at: Separation, cutoff: Scalar, radius: Scalar) -> FacetContact:
    """Converts GJK's result into a contact with barycentric coordinates on both facets."""
    assert shapes.first.corners is not None and shapes.second.corners is not None
    anchor = _barycentric(shapes.first.corners, shapes.center + at.point - at.normal * at.gap)
    spot = SoftContactPoint(_barycentric(shapes.second.corners, at.point), anchor, at.normal)
    return FacetContact(at.gap < cutoff, spot, at.gap - radius, radius, radius < 0)


def closest_to_facet(index_map: IndexMap, corners: Array, others: Array) -> FacetContact:
    """Finds the contact between each facet and another one."""
    geometry = GeometryContext((FACET,), index_map.worlds.static.assets)
    points, other, live = FacetPoints.of(index_map, corners), FacetPoints.of(index_map, others), used(corners[0])
    shapes, cutoff, guess = geometry.run(
        _facet_query, points, other, Lookahead.of(index_map, index_map.piece_of(corners[0]))
    )
    closest = geometry.run(
        _facet_contact, shapes, gjk(geometry, shapes, live, cutoff, guess), cutoff, points.radius + other.radius
    )
    return closest._replace(found=closest.found & live)
