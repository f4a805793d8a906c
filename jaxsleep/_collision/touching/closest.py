"""Where a facet comes closest to a rigid shape, or to another facet."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._active import owners
from jaxsleep._collision.placing import Mounted, parts_at
from jaxsleep._collision.touching.gauge import Clock, Patch
from jaxsleep._constants import SOFT_TOUCH
from jaxsleep._geometry.hierarchy import Ball
from jaxsleep._geometry.kinds import FACET, Geometry, is_mesh, is_round, is_scenery
from jaxsleep._geometry.nearest import nearest_piece
from jaxsleep._geometry.separation import Separation, separate
from jaxsleep._geometry.support import Duo, Kinds, Kit, Solid
from jaxsleep._math import (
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
from jaxsleep._matter import Spot
from jaxsleep._pool.access import take, used
from jaxsleep._records import Snapshot
from jaxsleep._soft.rows import Atlas
from jaxsleep._state import kit_of


class Closest(NamedTuple):
    found: Scalar
    spot: Spot
    gap: Scalar
    radius: Scalar  # of the facets
    unique: Scalar  # these two can touch nowhere else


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


def _facing(first: Solid, corners: Vec, radius: Scalar) -> Duo:
    facet, middle = _solid(corners)
    upright = Vec(Vec(0 * radius + float(i == k) for k in range(3)) for i in range(3))
    return Duo(first, facet, upright, middle, SOFT_TOUCH * radius)


def _fastest(patch: Patch) -> Scalar:
    return most(map(norm, patch.velocity))


def _before_shape(_: Kinds, patch: Patch, shape: Mounted, clock: Clock) -> tuple[Duo, Scalar, Vec]:
    body = shape.body
    levers = Vec((x - body.position) - body.offset for x in patch.position)
    corners = Vec(shape.to_shape(unrotate(body.orientation, x) - shape.origin) for x in levers)
    speed = _fastest(patch) + norm(body.velocity) + norm(body.spin) * most(map(norm, levers))
    duo, (kind, size) = _facing(shape.part.solid, corners, patch.radius), shape.part.solid[:2]
    # From a poor start, the search may end on the far side of a facet. A small or round shape gets a good one.
    zero, half = 0 * speed, select(kind == Geometry.CAPSULE, size[1], 0.0)
    core = vec(zero, zero, clip(_nearest(corners, vec(zero, zero, zero))[2], -half, half))
    small = is_round(kind) | (~is_scenery(kind) & (most(size) < 2 * most(duo.second.size)))
    return (
        duo,
        patch.radius + clock.reach(patch.radius, speed),
        select(small, unit(_nearest(corners, core) - core), 0.0),
    )


def _on_shape(_: Kinds, patch: Patch, shape: Mounted, duo: Duo, at: Separation, cutoff: Scalar) -> Closest:
    assert duo.second.corners is not None
    kind, below = duo.first.kind, (duo.first.kind == Geometry.HEIGHT_FIELD) & (at.normal[2] < -0.01)
    normal, height = select(below, (-at.normal, -at.gap), (at.normal, at.gap))
    anchor = shape.to_body(duo.center + at.point - normal * height) + shape.origin
    spot = Spot(_weights(duo.second.corners, at.point), anchor, rotate(shape.orientation, normal))
    unique = (kind == Geometry.SPHERE) | (kind == Geometry.ELLIPSOID) | ((total(duo.second.size) == 0) & ~is_mesh(kind))
    return Closest(at.gap < cutoff, spot, height - patch.radius, patch.radius, unique)


def closest_to_shape(atlas: Atlas, corners: Array, collider: Array) -> Closest:
    worlds, pool = atlas
    kit, body = kit_of(worlds), owners(pool, worlds.colliders, collider)
    snapshot, center = (unstacked(take(x, body)) for x in (worlds.bodies.snapshot, worlds.bodies.center_of_mass))
    patch, shape = (
        Patch.of(atlas, corners),
        Mounted(parts_at(worlds.colliders, collider), Snapshot.unpack(snapshot), center),
    )
    duo, cutoff, guess = kit.run(_before_shape, patch, shape, Clock.of(atlas, body))

    def ask(piece: Solid, question: tuple[Duo, Vec], live: Array, bound: Array) -> tuple[Array, Separation]:
        duo, guess = question
        first = piece if piece.corners else piece._replace(corners=duo.second.corners)
        at = separate(kit._replace(kinds=(FACET, *kit.kinds)), duo._replace(first=first), live, bound, guess)
        return at.gap, at

    def probe() -> Ball:
        return Ball(duo.center, duo.second.size, norm(duo.second.size))

    nearest = nearest_piece(kit, duo.first, used(corners[0]), probe, cutoff, (duo, guess), ask)
    return kit.run(_on_shape, patch, shape, duo, nearest.details._replace(gap=nearest.score), cutoff)


def _before_facet(_: Kinds, patch: Patch, other: Patch, clock: Clock) -> tuple[Duo, Scalar, Vec]:
    (first, middle), radius = _solid(other.position), patch.radius + other.radius
    own, theirs = (Vec(x - middle for x in side.position) for side in (patch, other))
    duo = _facing(first, own, radius)
    point = _nearest(own, _nearest(theirs, duo.center))
    guess = unit(point - _nearest(theirs, point))
    return (
        duo,
        radius + clock.reach(radius, _fastest(patch) + _fastest(other)),
        select(nonzero(guess), guess, duo.rotation[2]),
    )


def _on_facet(_: Kinds, duo: Duo, at: Separation, cutoff: Scalar, radius: Scalar) -> Closest:
    assert duo.first.corners is not None and duo.second.corners is not None
    anchor = _weights(duo.first.corners, duo.center + at.point - at.normal * at.gap)
    spot = Spot(_weights(duo.second.corners, at.point), anchor, at.normal)
    return Closest(at.gap < cutoff, spot, at.gap - radius, radius, radius < 0)


def closest_to_facet(atlas: Atlas, corners: Array, others: Array) -> Closest:
    kit = Kit((FACET,), atlas.worlds.static.assets)
    patch, other, live = Patch.of(atlas, corners), Patch.of(atlas, others), used(corners[0])
    duo, cutoff, guess = kit.run(_before_facet, patch, other, Clock.of(atlas, atlas.piece_of(corners[0])))
    closest = kit.run(_on_facet, duo, separate(kit, duo, live, cutoff, guess), cutoff, patch.radius + other.radius)
    return closest._replace(found=closest.found & live)
