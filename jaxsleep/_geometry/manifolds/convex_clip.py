"""The manifold of any two convex shapes: the overlap of their faces, seen along the direction between them.

`find_contact` searches, and so has loops and no derivatives. `manifold_of` is a kernel that adds those.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR, POINTS, UPRIGHT
from jaxsleep._geometry.convex_hull import CORNERS
from jaxsleep._geometry.curvature import CurvedSide, roll, turning_normal
from jaxsleep._geometry.gjk import Separation, gjk
from jaxsleep._geometry.kinds import Kinds, has_rim, is_height_field
from jaxsleep._geometry.manifolds.types import PROBE_DEPTH, LocalManifold
from jaxsleep._geometry.support import GeometryContext, ShapePair, Solid
from jaxsleep._geometry.support_faces import FacePair, following, is_curved, kinks, meet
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
_FLATTEST = 1 / UPRIGHT  # sizes; the largest radius with which a shape rolls, as a coin does that has nearly settled
_HEIGHT_COST = 10.0  # in choosing points, a gap counts against so much distance from the others


class ClippedContact(Record):
    """Along the axes of the first shape, from the centre of the second. Flags are 0 or 1."""

    normal: Vec = field(3)  # from the first to the second
    points: Vec = field(POINTS, 3)  # m, on the second
    gaps: Vec = field(POINTS)  # m
    valid: Vec = field(POINTS)  # or -1 for a probe
    radii: Vec = field(POINTS)  # m, with which the incident shape rolls at each
    flipped: Scalar
    locked: Scalar


class ContactSensitivity(Record):
    """What the derivative of a `ClippedContact` needs."""

    kinks: Vec = field(2, 6)
    grips: Vec = field(POINTS, 2, 2)  # how much of the first shape's motion in the plane each point follows
    closest: Vec = field(POINTS)  # 1 for the point where the shapes are closest, as opposed to a corner of the overlap


class _Corner(NamedTuple):
    """In the frame (normal, tangent, tangent)."""

    exists: Scalar
    point: Vec  # on the second shape
    gap: Scalar
    grip: Any = None
    closest: Any = None


class _Flat(NamedTuple):
    """A face, seen along the normal."""

    corners: Vec
    normal: Vec
    usable: Scalar

    def height(self, point: Vec) -> Scalar:
        return self.corners[0] - ratio(dot(self.normal[1:], point[1:] - self.corners[1:]), self.normal[0], _FACING / 2)


def _project(_: Kinds, shapes: ShapePair, meeting: FacePair, outlines: tuple[Vec, Vec]) -> tuple[_Flat, _Flat]:
    axes, (own, other) = basis(meeting.normal), meeting.faces
    normals = axes @ own.normal, -(axes @ (shapes.rotation @ other.normal))
    corners = axes @ (outlines[0] - shapes.center), axes @ (shapes.rotation @ outlines[1])
    first, second = (_Flat(x, n, n[0] > _FACING) for x, n in zip(corners, normals, strict=True))
    return first, second


def _fence(_: Kinds, start: Vec, end: Vec, middle: Vec, slack: Scalar) -> Vec:
    """The line of an edge, as an outward normal and an offset."""
    normal = unit(vec(end[2] - start[2], start[1] - end[1]))
    normal = normal * sign(dot(normal, start[1:] - middle[1:]))
    return vec(*normal, dot(normal, start[1:]) + slack)


def _cut(_: Kinds, slides: bool, flats: tuple[_Flat, _Flat], ends: Vec, fences: tuple[Vec, Vec]) -> list[_Corner]:
    """The two ends of what lies over the first face of an edge of the second; and a corner of the first."""
    first, second = flats
    start, edge, zero = second.corners, ends - second.corners, 0 * ends[0]
    enters, leaves, outside = [(zero, vec(zero, zero))], [(zero - 1, vec(zero, zero))], ~first.usable
    for fence in fences[0]:
        before, after = (dot(fence[:2], point[1:]) - fence[2] for point in (start, ends))
        crossing = ratio(before, before - after)
        enters.append((select(before > 0, crossing, -1.0), fence[:2]))
        leaves.append((select(after > 0, -crossing, -2.0), fence[:2]))
        outside |= (before > 0) & (after > 0)
    (enter, entry), (leave, departure) = best(enters), best(leaves)
    corners = []
    for share, across in (enter, entry), (-leave, departure):
        point = start + edge * share
        grip = Vec(across * ratio(x, dot(across, edge[1:]), 0.02 * norm(edge[1:])) for x in edge[1:])
        corners.append(_Corner(~outside & (enter <= -leave), point, point[0] - first.height(point), grip))
    own, one = first.corners, zero + 1
    inside = second.usable & (most(dot(fence[:2], own[1:]) - fence[2] for fence in fences[1]) <= 0)
    height = second.height(own)
    corners.append(_Corner(inside, vec(height, *own[1:]), height - own[0], vec(vec(one, zero), vec(zero, one))))
    return [c._replace(closest=zero) if slides else c._replace(grip=None) for c in corners]


def _cut_with_slides(kinds: Kinds, *arguments: Any) -> list[_Corner]:
    return _cut(kinds, True, *arguments)


def _cut_plainly(kinds: Kinds, *arguments: Any) -> list[_Corner]:
    return _cut(kinds, False, *arguments)


def _closest(kinds: Kinds, shapes: ShapePair, meeting: FacePair, found: Separation) -> tuple[_Corner, Scalar, Scalar]:
    """The closest point; the least gap that any other can have; and how far lines may miss each other."""
    # Where the normal has snapped to a face, a round shape's point must follow, or its spin would lift it.
    before, after = (shapes.outwards(normal)[1] for normal in (found.normal, meeting.normal))
    rolled = shapes.rotation @ roll(kinds, shapes.second, shapes.rotation.T @ found.point, before, after - before)
    point = found.point + select(meeting.flipped, 0 * rolled, rolled) - meeting.normal * shapes.second.radius
    tolerance = shapes.tolerance
    grip = select(meeting.locked & meeting.flipped, 1 + 0 * tolerance, 0.0)
    grip = vec(vec(grip, 0 * grip), vec(0 * grip, grip))
    sunk = is_height_field(shapes.first.kind) & (dot(found.normal, meeting.normal) < -0.5)
    lines = ~meeting.faces[0].flat & ~meeting.faces[1].flat
    corner = _Corner(~meeting.inner, basis(meeting.normal) @ point, found.gap, grip, 1 + 0 * tolerance)
    return corner, select(sunk, -FAR, found.gap), select(lines, 2 * tolerance, 0.05 * tolerance)


def _overlap(
    geometry: GeometryContext, shapes: ShapePair, meeting: FacePair, outlines: Any, found: Separation, slides: bool
) -> _Corner:
    """All corners of the overlap, and the closest point, as (corner, lane) arrays."""
    closest, floor, slack = geometry.run(_closest, shapes, meeting, found)
    flats = geometry.run(_project, shapes, meeting, outlines)

    def fences(corners: Vec) -> Vec:
        lines = geometry.run(_fence, corners, following(corners), Vec(x.mean(0) for x in corners), slack)
        return Vec(Vec(x[i] for x in lines) for i in range(CORNERS))

    cut = _cut_with_slides if slides else _cut_plainly
    parts = geometry.run(cut, flats, following(flats[1].corners), tuple(fences(flat.corners) for flat in flats))
    closest = jax.tree.map(lambda x: x[None], closest if slides else closest._replace(grip=None, closest=None))
    corners = jax.tree.map(lambda *x: jnp.concatenate(x), *parts, closest)
    # Beside an inner edge, a face may pass the triangle at any depth without overlapping it.
    real = ~meeting.inner[None] | (corners.gap > (floor - 2 * shapes.tolerance)[None])
    gap = jnp.where(meeting.locked[None], corners.gap, jnp.maximum(corners.gap, floor[None]))
    return corners._replace(exists=corners.exists & real, gap=gap)


def _deepest(_: Kinds, corner: _Corner, handicap: Scalar) -> Scalar:
    # A slight lean to one side settles which of several equally deep corners comes first.
    return select(corner.exists, 1e-4 * (corner.point[1] + 0.7 * corner.point[2]) - corner.gap - handicap, -FAR)


def _furthest(_: Kinds, corner: _Corner, first: _Corner, least: Scalar) -> Scalar:
    distance = norm(corner.point[1:] - first.point[1:])
    return select(corner.exists & (distance > least), distance - _HEIGHT_COST * (corner.gap - first.gap), -FAR)


def _widest(_: Kinds, corner: _Corner, first: _Corner, second: _Corner, least: Scalar) -> list[Scalar]:
    (x, y), (u, v) = corner.point[1:] - first.point[1:], unit(second.point[1:] - first.point[1:])
    usable, cost = corner.exists & second.exists, _HEIGHT_COST * (corner.gap - first.gap)
    return [select(usable & (side > least), side - cost, -FAR) for side in (u * y - v * x, v * x - u * y)]


def highest_row(scores: Array) -> Array:
    """The flat index of the first highest score of each lane. A lane of NaN gets its last."""
    rows = lax.broadcasted_iota(jnp.int32, scores.shape, 0)
    row = jnp.where(scores == scores.max(0)[None], rows, len(scores) - 1).min(0)
    return row * scores.shape[1] + lax.iota(jnp.int32, scores.shape[1])


def _widest_four(geometry: GeometryContext, corners: _Corner, tolerance: Array) -> list[_Corner]:
    """The deepest corner, the one furthest from it, and the furthest on each side of the line through them."""

    def pick(scores: Array) -> _Corner:
        at = highest_row(scores)
        chosen = jax.tree.map(lambda x: x.ravel().at[at].get(mode="promise_in_bounds"), corners)
        return chosen._replace(exists=scores.max(0) > -FAR / 2)

    is_closest = lax.broadcasted_iota(jnp.int32, corners.gap.shape, 0) == len(corners.gap) - 1
    first = pick(geometry.run(_deepest, corners, jnp.where(is_closest, 0.05 * tolerance[None], 0)))
    second = pick(geometry.run(_furthest, corners, first, 5 * tolerance))
    return [first, second, *map(pick, geometry.run(_widest, corners, first, second, 5 * tolerance))]


def _centred(shapes: ShapePair, meeting: FacePair, point: Vec) -> Vec:
    """The outline of a round side has a width. A point off its middle would make the shape roll on level ground."""
    frames = (None, shapes.center), (shapes.rotation, 0 * shapes.center)
    for face, direction, (rotation, origin) in zip(meeting.faces, shapes.outwards(meeting.normal), frames, strict=True):
        aside = unit(vec(-direction[1], direction[0], 0 * shapes.tolerance))
        aside = select(
            ~face.flat & nonzero(face.normal) & (norm(direction[:2]) > _FACING),
            rotation @ aside if rotation else aside,
            0.0,
        )
        point = point - aside * dot(aside, point + origin)
    return point


def _touch(
    kinds: Kinds, shapes: ShapePair, meeting: FacePair, found: Separation, corners: list[_Corner], spin: Vec
) -> ClippedContact:
    one, axes, probe = 1 + 0 * shapes.tolerance, basis(meeting.normal), ~corners[0].exists
    normal, flipped = select(probe, found.normal, meeting.normal), meeting.flipped & ~probe
    points = [_centred(shapes, meeting, axes.T @ corner.point) for corner in corners]
    point = select(probe, found.point - normal * shapes.second.radius, points[0])
    gap = select(probe, found.gap + PROBE_DEPTH * shapes.tolerance, corners[0].gap)

    # The solver moves a point on an arc. For a shape that rolls, that must be the arc of its centre of curvature.
    ahead, directions = unit(cross(spin, normal)), shapes.outwards(normal)
    points = [point, *(select(c.exists, x, point) for c, x in zip(corners[1:], points[1:], strict=True))]
    own = Solid(*shapes.first[:3]), [x - normal * gap + shapes.center for x in points], directions[0], ahead
    other = Solid(*shapes.second[:3]), [shapes.rotation.T @ x for x in points], directions[1], shapes.rotation.T @ ahead
    solid, places, direction, turn = select(flipped, own, other)
    bends = (dot(roll(kinds, solid, place, direction, turn), turn) for place in places)
    radii = Vec(maximum(solid.radius + clip(x, 0.0, _FLATTEST * most(solid.size)), shapes.tolerance) for x in bends)
    curved = [is_curved(side.kind, face) for side, face in zip(shapes[:2], meeting.faces, strict=True)]
    on_rim = has_rim(solid.kind) & (norm(direction[:2]) > UPRIGHT)
    return ClippedContact(
        normal,
        Vec(points),
        Vec([gap, *(select(c.exists, c.gap, gap) for c in corners[1:])]),
        Vec([select(probe, -one, one), *(select(c.exists, one, 0.0) for c in corners[1:])]),
        select(curved[0] | curved[1] | on_rim, radii, 0.0),
        select(flipped, one, 0.0),
        select(meeting.locked & ~probe, one, 0.0),
    )


def find_contact(
    geometry: GeometryContext, shapes: ShapePair, live: Array, spin: Vec, slides: bool
) -> tuple[ClippedContact, ContactSensitivity | None]:
    """For arrays of lanes. `spin` is the second shape's, relative to the first. A `ContactSensitivity` comes only with `slides`."""
    found = gjk(geometry, shapes, live)
    meeting, outlines = meet(geometry, shapes, live, found)
    corners = _widest_four(geometry, _overlap(geometry, shapes, meeting, outlines, found, slides), shapes.tolerance)
    touch = geometry.run(_touch, shapes, meeting, found, corners, spin)
    if not slides:
        return touch, None
    return touch, ContactSensitivity(
        kinks(geometry, shapes, meeting, outlines), Vec(c.grip for c in corners), Vec(c.closest for c in corners)
    )


def _moving(kinds: Kinds, shapes: ShapePair, touch: ClippedContact, give: ContactSensitivity) -> ClippedContact:
    first, second = (CurvedSide(kinds, shapes, i, touch.normal, give.kinks[i]) for i in range(2))
    locked, tangents = touch.locked > 0, basis(touch.normal)[1:]
    normal = turning_normal(first, second, touch.points[0], touch.gaps[0], locked, touch.flipped > 0)
    points, gaps = [], []
    for point, gap, grip, closest in zip(touch.points, touch.gaps, give.grips, give.closest, strict=True):
        own = second.shift(point, normal, (closest > 0) & ~locked)
        apart = own - first.shift(point - touch.normal * gap, normal, False)
        points.append(point + own - tangents.T @ (grip @ (tangents @ apart)))
        gaps.append(gap + dot(normal, apart))
    return touch.replace(normal=normal, points=Vec(points), gaps=Vec(gaps))


def manifold_of(
    kinds: Kinds, shapes: ShapePair, touch: ClippedContact, give: ContactSensitivity | None
) -> LocalManifold:
    touch = touch if give is None else _moving(kinds, shapes, touch, give)
    normal, flipped = touch.normal, touch.flipped > 0
    # The plane goes through the reference shape's first point. Each other point is moved to have its gap from that.
    side = select(flipped, -1 + 0 * touch.flipped, 1.0)
    level = dot(normal, touch.points[0]) - select(flipped, 0.0 * side, touch.gaps[0])
    points = [
        point + normal * (level + side * (gap + radius) - dot(normal, point))
        for point, gap, radius in zip(touch.points, touch.gaps, touch.radii, strict=True)
    ]
    return LocalManifold(
        select(flipped, shapes.outwards(normal)[1], normal),
        select(flipped, -level, level + dot(normal, shapes.center)),
        [select(flipped, point + shapes.center, shapes.rotation.T @ point) for point in points],
        [valid != 0 for valid in touch.valid],
        touch.radii,
        flipped,
        touch.valid[0] < 0,
    )
