"""Computes the manifold of any two convex shapes, by GJK and polygon clipping of their support faces.

`find_clipped_contact` searches, and so has loops and no derivatives. `manifold_of` is a kernel that adds the
derivatives.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR, POINTS, UPRIGHT
from jaxsleep._geometry.convex_hull import CORNERS
from jaxsleep._geometry.curvature import CurvedSide, support_shift, turning_normal
from jaxsleep._geometry.gjk import Separation, gjk
from jaxsleep._geometry.kinds import Kinds, has_rim, is_height_field
from jaxsleep._geometry.manifolds.types import PROBE_DEPTH, LocalManifold
from jaxsleep._geometry.support import GeometryContext, ShapePair, Solid
from jaxsleep._geometry.support_faces import FacePair, edge_curvatures, is_curved, next_corners, support_faces
from jaxsleep._runtime.math import (
    Record,
    Scalar,
    Vec,
    basis,
    best,
    clip,
    cross,
    dot,
    field,
    maximum,
    most,
    nonzero,
    norm,
    ratio,
    select,
    sign,
    unit,
    vec,
)

_FACING = 0.3  # cosine; a face that is turned further from the normal bounds no contact
_MOST_RADIUS = 1 / UPRIGHT  # sizes; the largest radius with which a shape rolls, as a nearly settled coin does
_GAP_COST = 10.0  # in manifold reduction, a unit of gap counts against so much distance from the other points


class ClippedContact(Record):
    """Holds up to four contact points, along the axes of the first shape and from the centre of the second.

    Its flags are 0 or 1.
    """

    normal: Vec = field(3)  # from the first to the second
    points: Vec = field(POINTS, 3)  # m, on the second
    gaps: Vec = field(POINTS)  # m
    valid: Vec = field(POINTS)  # or -1 for a probe
    radii: Vec = field(POINTS)  # m, with which the incident shape rolls at each
    flipped: Scalar
    locked: Scalar


class ContactSensitivity(Record):
    """Holds what the implicit derivative of a `ClippedContact` needs."""

    kinks: Vec = field(2, 6)
    couplings: Vec = field(POINTS, 2, 2)  # how much of the first shape's tangential motion each point follows
    closest: Vec = field(POINTS)  # 1 for the point where the shapes are closest, 0 for a corner of the clipped polygon


class _Corner(NamedTuple):
    """Holds a candidate contact point, in the frame (normal, tangent, tangent)."""

    exists: Scalar
    point: Vec  # on the second shape
    gap: Scalar
    coupling: Any = None
    closest: Any = None


class _ProjectedFace(NamedTuple):
    """Holds a support face in the frame (normal, tangent, tangent)."""

    corners: Vec
    normal: Vec
    usable: Scalar

    def height(self, point: Vec) -> Scalar:
        return self.corners[0] - ratio(dot(self.normal[1:], point[1:] - self.corners[1:]), self.normal[0], _FACING / 2)


def _project(
    _: Kinds, shapes: ShapePair, face_pair: FacePair, outlines: tuple[Vec, Vec]
) -> tuple[_ProjectedFace, _ProjectedFace]:
    axes, (own, other) = basis(face_pair.normal), face_pair.faces
    normals = axes @ own.normal, -(axes @ (shapes.rotation @ other.normal))
    corners = axes @ (outlines[0] - shapes.center), axes @ (shapes.rotation @ outlines[1])
    first, second = (_ProjectedFace(x, n, n[0] > _FACING) for x, n in zip(corners, normals, strict=True))
    return first, second


def _side_plane(_: Kinds, start: Vec, end: Vec, middle: Vec, slack: Scalar) -> Vec:
    """Returns the clipping plane through an edge, as an outward normal in the tangent plane and an offset."""
    normal = unit(vec(end[2] - start[2], start[1] - end[1]))
    normal = normal * sign(dot(normal, start[1:] - middle[1:]))
    return vec(*normal, dot(normal, start[1:]) + slack)


def _clip_edge(
    _: Kinds,
    differentiable: bool,
    faces: tuple[_ProjectedFace, _ProjectedFace],
    ends: Vec,
    side_planes: tuple[Vec, Vec],
) -> list[_Corner]:
    """Clips an edge of the second face against the first face by the Cyrus–Beck method.

    Returns three candidates: the two ends of the clipped edge, and a corner of the first face.
    """
    first, second = faces
    start, edge, zero = second.corners, ends - second.corners, 0 * ends[0]
    enters, leaves, outside = [(zero, vec(zero, zero))], [(zero - 1, vec(zero, zero))], ~first.usable
    for plane in side_planes[0]:
        before, after = (dot(plane[:2], point[1:]) - plane[2] for point in (start, ends))
        crossing = ratio(before, before - after)
        enters.append((select(before > 0, crossing, -1.0), plane[:2]))
        leaves.append((select(after > 0, -crossing, -2.0), plane[:2]))
        outside |= (before > 0) & (after > 0)
    (enter, entry), (leave, departure) = best(enters), best(leaves)
    corners = []
    for share, across in (enter, entry), (-leave, departure):
        point = start + edge * share
        coupling = Vec(across * ratio(x, dot(across, edge[1:]), 0.02 * norm(edge[1:])) for x in edge[1:])
        corners.append(_Corner(~outside & (enter <= -leave), point, point[0] - first.height(point), coupling))
    own, one = first.corners, zero + 1
    inside = second.usable & (most(dot(plane[:2], own[1:]) - plane[2] for plane in side_planes[1]) <= 0)
    height = second.height(own)
    corners.append(_Corner(inside, vec(height, *own[1:]), height - own[0], vec(vec(one, zero), vec(zero, one))))
    return [c._replace(closest=zero) if differentiable else c._replace(coupling=None) for c in corners]


def _clip_edge_differentiable(kinds: Kinds, *arguments: Any) -> list[_Corner]:
    return _clip_edge(kinds, True, *arguments)


def _clip_edge_plain(kinds: Kinds, *arguments: Any) -> list[_Corner]:
    return _clip_edge(kinds, False, *arguments)


def _closest(kinds: Kinds, shapes: ShapePair, face_pair: FacePair, found: Separation) -> tuple[_Corner, Scalar, Scalar]:
    """Returns the closest point, the least gap that any other can have, and the slack of the clipping planes."""
    # Where the normal has snapped to a face, a round shape's point must follow, or its spin would lift it.
    before, after = (shapes.outwards(normal)[1] for normal in (found.normal, face_pair.normal))
    rolled = shapes.rotation @ support_shift(
        kinds, shapes.second, shapes.rotation.T @ found.point, before, after - before
    )
    point = found.point + select(face_pair.flipped, 0 * rolled, rolled) - face_pair.normal * shapes.second.radius
    tolerance = shapes.tolerance
    coupling = select(face_pair.locked & face_pair.flipped, 1 + 0 * tolerance, 0.0)
    coupling = vec(vec(coupling, 0 * coupling), vec(0 * coupling, coupling))
    sunk = is_height_field(shapes.first.kind) & (dot(found.normal, face_pair.normal) < -0.5)
    lines = ~face_pair.faces[0].flat & ~face_pair.faces[1].flat
    corner = _Corner(~face_pair.internal_edge, basis(face_pair.normal) @ point, found.gap, coupling, 1 + 0 * tolerance)
    return corner, select(sunk, -FAR, found.gap), select(lines, 2 * tolerance, 0.05 * tolerance)


def _clip_faces(
    geometry: GeometryContext,
    shapes: ShapePair,
    face_pair: FacePair,
    outlines: Any,
    found: Separation,
    differentiable: bool,
) -> _Corner:
    """Returns all corners of the clipped polygon, and then the closest point, as (corner, lane) arrays."""
    closest, floor, slack = geometry.run(_closest, shapes, face_pair, found)
    faces = geometry.run(_project, shapes, face_pair, outlines)

    def side_planes(corners: Vec) -> Vec:
        lines = geometry.run(_side_plane, corners, next_corners(corners), Vec(x.mean(0) for x in corners), slack)
        return Vec(Vec(x[i] for x in lines) for i in range(CORNERS))

    clip_edge = _clip_edge_differentiable if differentiable else _clip_edge_plain
    parts = geometry.run(
        clip_edge, faces, next_corners(faces[1].corners), tuple(side_planes(face.corners) for face in faces)
    )
    closest = jax.tree.map(
        lambda x: x[None], closest if differentiable else closest._replace(coupling=None, closest=None)
    )
    corners = jax.tree.map(lambda *x: jnp.concatenate(x), *parts, closest)
    # Beside an internal edge, a face may pass the triangle at any depth without overlapping it.
    real = ~face_pair.internal_edge[None] | (corners.gap > (floor - 2 * shapes.tolerance)[None])
    gap = jnp.where(face_pair.locked[None], corners.gap, jnp.maximum(corners.gap, floor[None]))
    return corners._replace(exists=corners.exists & real, gap=gap)


def _depth_score(_: Kinds, corner: _Corner, penalty: Scalar) -> Scalar:
    # A slight bias to one side breaks ties between equally deep corners.
    return select(corner.exists, 1e-4 * (corner.point[1] + 0.7 * corner.point[2]) - corner.gap - penalty, -FAR)


def _distance_score(_: Kinds, corner: _Corner, first: _Corner, least: Scalar) -> Scalar:
    distance = norm(corner.point[1:] - first.point[1:])
    return select(corner.exists & (distance > least), distance - _GAP_COST * (corner.gap - first.gap), -FAR)


def _area_scores(_: Kinds, corner: _Corner, first: _Corner, second: _Corner, least: Scalar) -> list[Scalar]:
    (x, y), (u, v) = corner.point[1:] - first.point[1:], unit(second.point[1:] - first.point[1:])
    usable, cost = corner.exists & second.exists, _GAP_COST * (corner.gap - first.gap)
    return [select(usable & (side > least), side - cost, -FAR) for side in (u * y - v * x, v * x - u * y)]


def highest_row(scores: Array) -> Array:
    """Returns the flat index of the first highest score of each lane. A lane of NaN gets its last row."""
    rows = lax.broadcasted_iota(jnp.int32, scores.shape, 0)
    row = jnp.where(scores == scores.max(0)[None], rows, len(scores) - 1).min(0)
    return row * scores.shape[1] + lax.iota(jnp.int32, scores.shape[1])


def _reduce_to_four(geometry: GeometryContext, corners: _Corner, tolerance: Array) -> list[_Corner]:
    """Reduces a manifold to the deepest corner, the one furthest from it, and the furthest on each side of those."""

    def pick(scores: Array) -> _Corner:
        at = highest_row(scores)
        chosen = jax.tree.map(lambda x: x.ravel().at[at].get(mode="promise_in_bounds"), corners)
        return chosen._replace(exists=scores.max(0) > -FAR / 2)

    is_closest = lax.broadcasted_iota(jnp.int32, corners.gap.shape, 0) == len(corners.gap) - 1
    first = pick(geometry.run(_depth_score, corners, jnp.where(is_closest, 0.05 * tolerance[None], 0)))
    second = pick(geometry.run(_distance_score, corners, first, 5 * tolerance))
    return [first, second, *map(pick, geometry.run(_area_scores, corners, first, second, 5 * tolerance))]


def _centred(shapes: ShapePair, face_pair: FacePair, point: Vec) -> Vec:
    """Moves a point to the middle of a round side's thin polygon, or the shape would roll on level ground."""
    frames = (None, shapes.center), (shapes.rotation, 0 * shapes.center)
    for face, direction, (rotation, origin) in zip(
        face_pair.faces, shapes.outwards(face_pair.normal), frames, strict=True
    ):
        aside = unit(vec(-direction[1], direction[0], 0 * shapes.tolerance))
        aside = select(
            ~face.flat & nonzero(face.normal) & (norm(direction[:2]) > _FACING),
            rotation @ aside if rotation else aside,
            0.0,
        )
        point = point - aside * dot(aside, point + origin)
    return point


def _assemble_contact(
    kinds: Kinds, shapes: ShapePair, face_pair: FacePair, found: Separation, corners: list[_Corner], spin: Vec
) -> ClippedContact:
    """Assembles the contact from the chosen corners, with a rolling radius for each. Without any, it is a probe."""
    one, axes, probe = 1 + 0 * shapes.tolerance, basis(face_pair.normal), ~corners[0].exists
    normal, flipped = select(probe, found.normal, face_pair.normal), face_pair.flipped & ~probe
    points = [_centred(shapes, face_pair, axes.T @ corner.point) for corner in corners]
    point = select(probe, found.point - normal * shapes.second.radius, points[0])
    gap = select(probe, found.gap + PROBE_DEPTH * shapes.tolerance, corners[0].gap)

    # The solver moves a point on an arc. For a shape that rolls, that must be the arc of its centre of curvature.
    ahead, directions = unit(cross(spin, normal)), shapes.outwards(normal)
    points = [point, *(select(c.exists, x, point) for c, x in zip(corners[1:], points[1:], strict=True))]
    own = Solid(*shapes.first[:3]), [x - normal * gap + shapes.center for x in points], directions[0], ahead
    other = Solid(*shapes.second[:3]), [shapes.rotation.T @ x for x in points], directions[1], shapes.rotation.T @ ahead
    solid, places, direction, turn = select(flipped, own, other)
    bends = (dot(support_shift(kinds, solid, place, direction, turn), turn) for place in places)
    radii = Vec(maximum(solid.radius + clip(x, 0.0, _MOST_RADIUS * most(solid.size)), shapes.tolerance) for x in bends)
    curved = [is_curved(side.kind, face) for side, face in zip(shapes[:2], face_pair.faces, strict=True)]
    on_rim = has_rim(solid.kind) & (norm(direction[:2]) > UPRIGHT)
    return ClippedContact(
        normal,
        Vec(points),
        Vec([gap, *(select(c.exists, c.gap, gap) for c in corners[1:])]),
        Vec([select(probe, -one, one), *(select(c.exists, one, 0.0) for c in corners[1:])]),
        select(curved[0] | curved[1] | on_rim, radii, 0.0),
        select(flipped, one, 0.0),
        select(face_pair.locked & ~probe, one, 0.0),
    )


def find_clipped_contact(
    geometry: GeometryContext, shapes: ShapePair, live: Array, spin: Vec, differentiable: bool
) -> tuple[ClippedContact, ContactSensitivity | None]:
    """Runs GJK, clips the support faces and keeps four points, for arrays of lanes.

    `spin` is the angular velocity of the second shape relative to the first. The `ContactSensitivity` is `None` unless
    `differentiable`.
    """
    found = gjk(geometry, shapes, live)
    face_pair, outlines = support_faces(geometry, shapes, live, found)
    corners = _reduce_to_four(
        geometry, _clip_faces(geometry, shapes, face_pair, outlines, found, differentiable), shapes.tolerance
    )
    contact = geometry.run(_assemble_contact, shapes, face_pair, found, corners, spin)
    if not differentiable:
        return contact, None
    return contact, ContactSensitivity(
        edge_curvatures(geometry, shapes, face_pair, outlines),
        Vec(c.coupling for c in corners),
        Vec(c.closest for c in corners),
    )


def _with_derivatives(
    kinds: Kinds, shapes: ShapePair, contact: ClippedContact, sensitivity: ContactSensitivity
) -> ClippedContact:
    """Attaches the implicit derivatives to the normal, the points and the gaps, and changes no value."""
    first, second = (CurvedSide(kinds, shapes, i, contact.normal, sensitivity.kinks[i]) for i in range(2))
    locked, tangents = contact.locked > 0, basis(contact.normal)[1:]
    normal = turning_normal(first, second, contact.points[0], contact.gaps[0], locked, contact.flipped > 0)
    points, gaps = [], []
    for point, gap, coupling, closest in zip(
        contact.points, contact.gaps, sensitivity.couplings, sensitivity.closest, strict=True
    ):
        own = second.shift(point, normal, (closest > 0) & ~locked)
        apart = own - first.shift(point - contact.normal * gap, normal, False)
        points.append(point + own - tangents.T @ (coupling @ (tangents @ apart)))
        gaps.append(gap + dot(normal, apart))
    return contact.replace(normal=normal, points=Vec(points), gaps=Vec(gaps))


def manifold_of(
    kinds: Kinds, shapes: ShapePair, contact: ClippedContact, sensitivity: ContactSensitivity | None
) -> LocalManifold:
    """Converts a clipped contact into a manifold, which has derivatives if a sensitivity is given."""
    contact = contact if sensitivity is None else _with_derivatives(kinds, shapes, contact, sensitivity)
    normal, flipped = contact.normal, contact.flipped > 0
    # The plane goes through the reference shape's first point. Each other point is moved to have its gap from that.
    side = select(flipped, -1 + 0 * contact.flipped, 1.0)
    level = dot(normal, contact.points[0]) - select(flipped, 0.0 * side, contact.gaps[0])
    points = [
        point + normal * (level + side * (gap + radius) - dot(normal, point))
        for point, gap, radius in zip(contact.points, contact.gaps, contact.radii, strict=True)
    ]
    return LocalManifold(
        select(flipped, shapes.outwards(normal)[1], normal),
        select(flipped, -level, level + dot(normal, shapes.center)),
        [select(flipped, point + shapes.center, shapes.rotation.T @ point) for point in points],
        [valid != 0 for valid in contact.valid],
        contact.radii,
        flipped,
        contact.valid[0] < 0,
    )
