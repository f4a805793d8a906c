"""Computes the manifolds of spheres and capsules in closed form.

Both are a segment along z with a radius. The second shape of a pair is always the incident one.
"""

from jaxsleep._geometry.axes import largest_axis
from jaxsleep._geometry.manifolds.types import LocalManifold, Placement, clip_line, closest_on_segments
from jaxsleep._runtime.math import Scalar, Vec, clip, cross, dot, maximum, minimum, norm, ratio, select, sign, unit, vec

FLAT = 0.998  # cosine; a capsule within 3.6° of a face or of another capsule lies on it with two points
EDGE = 0.06  # the matching sine


def _on_axis(height: Scalar) -> Vec:
    return vec(0 * height, 0 * height, height)


def beyond_box(point: Vec, half: Vec) -> Vec:
    """Returns the vector to a point from the closest point of a box, which is zero inside the box."""
    return Vec(select(x >= h, x - h, select(x <= -h, x + h, 0.0)) for x, h in zip(point, half, strict=True))


def _segment_points(
    at: Scalar, first: Scalar, last: Scalar, usable: Scalar, tolerance: Scalar
) -> tuple[list[Vec], list[Scalar]]:
    """Returns the ends of the clipped segment that lies on the other shape, and the closest point if it is outside."""
    ends = usable & (last - first > tolerance)
    covered = ends & (at > first - tolerance) & (at < last + tolerance)
    return [_on_axis(t) for t in (select(covered, first, at), last, first)], [True, ends, ends & ~covered]


def plane_round(p: Placement) -> LocalManifold:
    """Computes the manifold of a plane and a sphere or a capsule, with a point at each end of the segment."""
    radius, half, _ = p.second
    return LocalManifold(p.first, 0.0, [_on_axis(-half), _on_axis(half)], [True, half > 0], radius)


def round_round(p: Placement) -> LocalManifold:
    """Computes the manifold of two spheres or capsules from the closest points of their segments."""
    (own_radius, own_half, _), (radius, half, _) = p.first, p.second
    up, axis = _on_axis(1 + 0 * half), p.rotation.T[2]
    s, t = closest_on_segments(p.center, up, own_half, axis, half)
    between = p.center + axis * t - _on_axis(s)
    # Where the two axes intersect there is no direction between them, so separate them perpendicular to both.
    across = cross(up, axis)
    fallback = select(norm(across) > EDGE, across, vec(up[2], up[0], up[0]))
    normal = unit(select(norm(between) > 1e-4 * p.tolerance, between, fallback))
    first, last = clip_line(p.center[2:], axis[2:], vec(-own_half), vec(own_half), -half, half)
    side_by_side = (abs(axis[2]) > FLAT) & (abs(normal[2]) < EDGE)
    points, valid = _segment_points(t, first, last, side_by_side, p.tolerance)
    return LocalManifold(normal, normal[2] * s + own_radius, points, valid, radius)


def _face_normal(scores: Vec, side: Vec) -> Vec:
    return Vec(select(flag, sign(x), 0.0) for flag, x in zip(largest_axis(scores), side, strict=True))


def box_sphere(p: Placement) -> LocalManifold:
    """Computes the manifold of a box and a sphere from the point of the box that is closest to its centre."""
    outside = beyond_box(p.center, p.first)
    normal = select(norm(outside) > 0, unit(outside), _face_normal(abs(p.center) - p.first, p.center))
    return LocalManifold(normal, dot(abs(normal), p.first), [p.center * 0], [True], p.second[0])


def closest_to_box(half_extents: Vec, center: Vec, axis: Vec, half: Scalar) -> Scalar:
    """Returns the parameter at which a segment comes closest to a box.

    The derivative of the squared distance is piecewise linear, so this brackets its zero and interpolates.
    """

    def slope(t: Scalar) -> Scalar:
        return dot(beyond_box(center + axis * t, half_extents), axis)

    low, high = (-half, slope(-half)), (half, slope(half))
    for origin, direction, extent in zip(center, axis, half_extents, strict=True):
        for face in (-extent, extent):
            t = clip(ratio(face - origin, direction, 1e-6), -half, half)
            value = slope(t)
            low = select((value <= 0) & (t > low[0]), (t, value), low)
            high = select((value > 0) & (t < high[0]), (t, value), high)
    return low[0] + (high[0] - low[0]) * clip(
        ratio(-low[1], high[1] - low[1]) + select(high[1] < 0, 1 + 0 * half, 0.0), 0.0, 1.0
    )


def box_capsule(p: Placement) -> LocalManifold:
    """Computes the manifold of a box and a capsule, by clipping the segment to the closest face or edge."""
    box, (radius, half, _), axis = p.first, p.second, p.rotation.T[2]
    t = closest_to_box(box, p.center, axis, half)
    point = p.center + axis * t
    outside = beyond_box(point, box)
    apart, direction = norm(outside) > 1e-2 * p.tolerance, unit(outside)
    inner = _face_normal(abs(p.center) - abs(axis) * half - box, p.center)
    face = select(apart, _face_normal(abs(direction), direction), inner)
    on_face = ~apart | (dot(face, direction) > FLAT)
    normal = select(on_face, face, direction)

    # Clip the segment to the part that lies over the closest face, or along the closest edge.
    def limits(n: Scalar, x: Scalar, extent: Scalar) -> Vec:
        over = vec(minimum(-extent, x), maximum(extent, x))
        beside = select(
            on_face, vec(x - 4 * (half + extent), x + 4 * (half + extent)), vec(x, x) + vec(-radius, radius) * EDGE
        )
        return select(abs(n) < EDGE, over, beside)

    low, high = Vec(map(limits, normal, point, box)).T
    first, last = clip_line(p.center, axis, low, high, -half, half)
    points, valid = _segment_points(t, first, last, last - first > 4 * EDGE * radius, p.tolerance)
    return LocalManifold(normal, dot(abs(normal), box), points, valid, radius)
