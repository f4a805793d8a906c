"""Where a facet comes closest to a rigid shape, or to another facet."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import SOFT_TOUCH
from jaxsleep._collision.collider_poses import MountedShape, parts_at
from jaxsleep._geometry.bvh import Ball
from jaxsleep._geometry.gjk import Separation, gjk
from jaxsleep._geometry.kinds import FACET, Kinds, is_height_field, is_mesh, is_round, is_scenery, is_smooth
from jaxsleep._geometry.nearest import nearest_piece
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
from jaxsleep._soft.collision.refresh import Clock, FacetPoints
from jaxsleep._soft.indexing import IndexMap
from jaxsleep._state.active import owners
from jaxsleep._state.records import Snapshot
from jaxsleep._state.soft import SoftContactPoint
from jaxsleep._state.state import geometry_of


class FacetContact(NamedTuple):
    found: Scalar
    spot: SoftContactPoint
    gap: Scalar
    radius: Scalar  # of the facets
    unique: Scalar  # these two can contact nowhere else


def _weights(corners: Vec, point: Vec) -> Vec:
    """Of the point of a facet that is nearest to this one."""
    a, b, aim = corners[1] - corners[0], corners[2] - corners[0], point - corners[0]
    aa, ab, bb, along, across = dot(a, a), dot(a, b), dot(b, b), dot(aim, a), dot(aim, b)
    inverse = reciprocal(aa * bb - ab * ab, 1e-6 * aa * bb + 1e-36)
    u, v = (bb * along - ab * across) * inverse, (aa * across - ab * along) * inverse
    first, second, third = (
        clip(ratio(dot(x, edge), dot(edge, edge)), 0.0, 1.0) for x, edge in ((aim, a), (aim, b), (aim - a, b - a))
    )
    rims = (first, 0 * u), (0 * u, second), (1 - third, third)
    _, rim = best((-dot(aim - a * x - b * y, aim - a * x - b * y), (x, y)) for x, y in rims)
    u, v = select((inverse > 0) & (u >= 0) & (v >= 0) & (u + v <= 1), (u, v), rim)
    return vec(maximum(1 - u - v, 0.0), u, v)


def _nearest(corners: Vec, point: Vec) -> Vec:
    return dot(corners, _weights(corners, point))


def _solid(corners: Vec) -> tuple[Solid, Vec]:
    """A facet about its middle, and that middle."""
    middle = corners[0] + total(x - corners[0] for x in corners[1:]) * (1 / 3)
    around = Vec(x - middle for x in corners)
    kind = jnp.full_like(middle[0], FACET, "int8")
    return Solid(kind, Vec(map(most, abs(around).T)), 0 * kind.astype("int32"), around), middle


def _facing(first: Solid, corners: Vec, radius: Scalar) -> ShapePair:
    facet, middle = _solid(corners)
    upright = Vec(Vec(0 * radius + float(i == k) for k in range(3)) for i in range(3))
    return ShapePair(first, facet, upright, middle, SOFT_TOUCH * radius)


def _fastest(patch: FacetPoints) -> Scalar:
    return most(map(norm, patch.velocity))


def _before_shape(_: Kinds, patch: FacetPoints, shape: MountedShape, clock: Clock) -> tuple[ShapePair, Scalar, Vec]:
    body = shape.body
    levers = Vec((x - body.position) - body.offset for x in patch.position)
    corners = Vec(shape.to_shape(unrotate(body.orientation, x) - shape.origin) for x in levers)
    speed = _fastest(patch) + norm(body.velocity) + norm(body.spin) * most(map(norm, levers))
    shapes, (kind, size) = _facing(shape.part.solid, corners, patch.radius), shape.part.solid[:2]
    # From a poor start, the search may end on the far side of a facet. A small or round shape gets a good one.
    zero, half = 0 * speed, select(is_round(kind), size[1], 0.0)
    core = vec(zero, zero, clip(_nearest(corners, vec(zero, zero, zero))[2], -half, half))
    small = is_round(kind) | (~is_scenery(kind) & (most(size) < 2 * most(shapes.second.size)))
    return (
        shapes,
        patch.radius + clock.reach(patch.radius, speed),
        select(small, unit(_nearest(corners, core) - core), 0.0),
    )


def _on_shape(
    _: Kinds, patch: FacetPoints, shape: MountedShape, shapes: ShapePair, at: Separation, cutoff: Scalar
) -> FacetContact:
    assert shapes.second.corners is not None
    kind, below = shapes.first.kind, is_height_field(shapes.first.kind) & (at.normal[2] < -0.01)
    normal, height = select(below, (-at.normal, -at.gap), (at.normal, at.gap))
    anchor = shape.to_body(shapes.center + at.point - normal * height) + shape.origin
    spot = SoftContactPoint(_weights(shapes.second.corners, at.point), anchor, rotate(shape.orientation, normal))
    unique = is_smooth(kind) | ((total(shapes.second.size) == 0) & ~is_mesh(kind))
    return FacetContact(at.gap < cutoff, spot, height - patch.radius, patch.radius, unique)


def closest_to_shape(index_map: IndexMap, corners: Array, collider: Array) -> FacetContact:
    worlds, pool = index_map
    geometry, body = geometry_of(worlds), owners(pool, worlds.colliders, collider)
    snapshot, center = (unstacked(take(x, body)) for x in (worlds.bodies.snapshot, worlds.bodies.center_of_mass))
    patch, shape = (
        FacetPoints.of(index_map, corners),
        MountedShape(parts_at(worlds.colliders, collider), Snapshot.unpack(snapshot), center),
    )
    shapes, cutoff, guess = geometry.run(_before_shape, patch, shape, Clock.of(index_map, body))

    def ask(piece: Solid, question: tuple[ShapePair, Vec], live: Array, bound: Array) -> tuple[Array, Separation]:
        shapes, guess = question
        first = piece if piece.corners else piece._replace(corners=shapes.second.corners)
        at = gjk(geometry._replace(kinds=(FACET, *geometry.kinds)), shapes._replace(first=first), live, bound, guess)
        return at.gap, at

    def probe() -> Ball:
        return Ball(shapes.center, shapes.second.size, norm(shapes.second.size))

    nearest = nearest_piece(geometry, shapes.first, used(corners[0]), probe, cutoff, (shapes, guess), ask)
    return geometry.run(_on_shape, patch, shape, shapes, nearest.details._replace(gap=nearest.score), cutoff)


def _before_facet(_: Kinds, patch: FacetPoints, other: FacetPoints, clock: Clock) -> tuple[ShapePair, Scalar, Vec]:
    (first, middle), radius = _solid(other.position), patch.radius + other.radius
    own, theirs = (Vec(x - middle for x in side.position) for side in (patch, other))
    shapes = _facing(first, own, radius)
    point = _nearest(own, _nearest(theirs, shapes.center))
    guess = unit(point - _nearest(theirs, point))
    return (
        shapes,
        radius + clock.reach(radius, _fastest(patch) + _fastest(other)),
        select(nonzero(guess), guess, shapes.rotation[2]),
    )


def _on_facet(_: Kinds, shapes: ShapePair, at: Separation, cutoff: Scalar, radius: Scalar) -> FacetContact:
    assert shapes.first.corners is not None and shapes.second.corners is not None
    anchor = _weights(shapes.first.corners, shapes.center + at.point - at.normal * at.gap)
    spot = SoftContactPoint(_weights(shapes.second.corners, at.point), anchor, at.normal)
    return FacetContact(at.gap < cutoff, spot, at.gap - radius, radius, radius < 0)


def closest_to_facet(index_map: IndexMap, corners: Array, others: Array) -> FacetContact:
    geometry = GeometryContext((FACET,), index_map.worlds.static.assets)
    patch, other, live = FacetPoints.of(index_map, corners), FacetPoints.of(index_map, others), used(corners[0])
    shapes, cutoff, guess = geometry.run(
        _before_facet, patch, other, Clock.of(index_map, index_map.piece_of(corners[0]))
    )
    closest = geometry.run(
        _on_facet, shapes, gjk(geometry, shapes, live, cutoff, guess), cutoff, patch.radius + other.radius
    )
    return closest._replace(found=closest.found & live)
