"""Computes the manifolds of a box with a plane and with another box, by SAT and polygon clipping."""

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.axes import largest_axis, roll_from, roll_to
from jaxsleep._geometry.manifolds.types import PROBE_DEPTH, LocalManifold, Placement, clip_line, closest_on_segments
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    all_of,
    best,
    clip,
    cross,
    dot,
    most,
    norm,
    ratio,
    reciprocal,
    root,
    select,
    sign,
    unit,
    vec,
)

# Diagonals come first, because a solver sweep over the points in this order tilts the box least.
CORNERS = ((1, 1), (-1, -1), (1, -1), (-1, 1))
NEARLY_A_FACE = 0.99  # cosine; an edge-edge axis this close to a face's normal gives way to that face


def plane_box(p: Placement) -> LocalManifold:
    """Computes the manifold of a plane and a box, whose points are the corners of the incident face."""
    down = -(p.rotation.T @ p.first)
    axis = largest_axis(abs(down))
    x, y, z = roll_to(axis, p.second)
    z = z * sign(roll_to(axis, down)[2])
    return LocalManifold(p.first, 0.0, [roll_from(axis, vec(x * i, y * j, z)) for i, j in CORNERS], [True] * 4)


def _clip_face(half: Vec, center: Vec, u: Vec, v: Vec, tolerance: Scalar) -> list[tuple[Scalar, Vec]]:
    """Clips the parallelogram `center ± u ± v` against a rectangle, seen along z, and returns the candidate corners.

    Each is a penalty, which is FAR if the corner does not exist, and a point on the parallelogram.
    """
    # Slack keeps edges that nearly coincide from crossing at a place that rounding decides.
    limit, corners, one = half[:2] + tolerance, [], 1 + 0 * tolerance
    for middle, direction in ((center + v, u), (center - v, -u), (center + u, -v), (center - u, v)):
        first, last = clip_line(middle[:2], direction[:2], -limit, limit, -one, one)
        corners += [
            (select(first <= last, 0 * one, FAR), middle + direction * clip(t, -1.0, 1.0)) for t in (first, last)
        ]
    inverse = reciprocal(u[0] * v[1] - u[1] * v[0])
    for i, j in CORNERS:
        x, y = half[0] * i - center[0], half[1] * j - center[1]
        s, t = (x * v[1] - y * v[0]) * inverse, (y * u[0] - x * u[1]) * inverse
        corners.append(
            (
                select((abs(s) < 1) & (abs(t) < 1), 0 * one, FAR),
                center + u * clip(s, -1.0, 1.0) + v * clip(t, -1.0, 1.0),
            )
        )
    return corners


def _reduce_to_four(corners: list[tuple[Scalar, Vec]], tolerance: Scalar) -> tuple[list[Vec], list[Scalar]]:
    """Reduces a manifold to the deepest corner, the one furthest from it, and the furthest on each side of those."""
    # A slight bias to one side breaks ties between equally deep corners, and favours true corners.
    score, first = best((1e-3 * (p[0] + 0.7 * p[1]) - p[2] - penalty, p) for penalty, p in corners)
    exists = score > -FAR / 2
    offsets = [(penalty, p, (p - first)[:2]) for penalty, p in corners]
    square, second = best((dot(d, d) - penalty, p) for penalty, p, d in offsets)
    line = (second - first)[:2]
    areas = [(penalty, p, line[0] * d[1] - line[1] * d[0]) for penalty, p, d in offsets]
    left, third = best((area - penalty, p) for penalty, p, area in areas)
    right, fourth = best((-area - penalty, p) for penalty, p, area in areas)
    least_area = 2 * tolerance * root(square)
    return [first, second, third, fourth], [exists, square > 4 * tolerance**2, left > least_area, right > least_area]


def _face_contact(p: Placement, gaps: Vec) -> LocalManifold:
    """Clips the incident face of the second box against the reference face of the first, which has the largest gap."""
    face = largest_axis(gaps)
    half, center, rotation = (roll_to(face, x) for x in (p.first, p.center, p.rotation))
    side = sign(center[2])
    center, rotation = vec(*center[:2], center[2] * side), vec(*rotation[:2], rotation[2] * side)
    opposing = largest_axis(abs(rotation[2]))
    u, v, w = roll_to(opposing, rotation.T * p.second)
    points, valid = _reduce_to_four(_clip_face(half, center - w * sign(w[2]), u, v, p.tolerance), p.tolerance)
    # Boxes that only graze along an edge do not block each other, or a box would trip over the seams of a floor.
    solid = all_of(gap < -p.tolerance for gap in roll_to(face, gaps)[:2])
    normal = roll_from(face, vec(0 * side, 0 * side, side))
    return LocalManifold(
        normal, half[2], [rotation.T @ (point - center) for point in points], [v & solid for v in valid]
    )


def _edge_axis(p: Placement) -> tuple[Scalar, tuple[Vec, Vec]]:
    """Returns the largest gap over the nine edge-edge axes of SAT, and its two edges as unit vectors of each frame."""
    rotation, size = p.rotation, abs(p.rotation)
    one, candidates = 1 + 0 * p.tolerance, []
    for i in range(3):
        for j in range(3):
            i1, i2, j1, j2 = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
            distance = abs(p.center[i2] * rotation[i1][j] - p.center[i1] * rotation[i2][j])
            extent = (
                p.first[i1] * size[i2][j]
                + p.first[i2] * size[i1][j]
                + p.second[j1] * size[i][j2]
                + p.second[j2] * size[i][j1]
            )
            sine = norm(vec(rotation[i1][j], rotation[i2][j]))
            candidates.append((select(sine > 0.02, ratio(distance - extent, sine), -FAR), (one * i, one * j)))
    gap, (i, j) = best(candidates)
    return gap, (Vec(select(i == k, one, 0.0) for k in range(3)), Vec(select(j == k, one, 0.0) for k in range(3)))


def _edge_contact(p: Placement, own_edge: Vec, other_edge: Vec) -> tuple[Vec, Vec]:
    """Returns the normal of two crossing edges, and the closest point on the second box, in that box's frame."""
    direction = p.rotation @ other_edge
    normal = unit(cross(own_edge, direction))
    normal = normal * sign(dot(normal, p.center))
    own = Vec(h * sign(n) * (1 - e) for h, n, e in zip(p.first, normal, own_edge, strict=True))
    other = Vec(-h * sign(n) * (1 - e) for h, n, e in zip(p.second, p.rotation.T @ normal, other_edge, strict=True))
    reaches = dot(p.first, own_edge), dot(p.second, other_edge)
    _, t = closest_on_segments(p.to_first(other) - own, own_edge, reaches[0], direction, reaches[1])
    return normal, other + other_edge * t


def box_box(p: Placement) -> LocalManifold:
    """Computes the manifold of two boxes by SAT: a clipped face, one edge-edge point, or else a probe."""
    reverse = p.reversed()
    gaps, reverse_gaps = (abs(q.center) - q.first - abs(q.rotation) @ q.second for q in (p, reverse))
    # On a tie the larger box gives the reference face, so that the points lie on the smaller one.
    flipped = most(reverse_gaps) > most(gaps) + 0.1 * p.tolerance * sign(
        dot(p.first, p.first) - dot(p.second, p.second)
    )
    p, gaps = select(flipped, (reverse, reverse_gaps), (p, gaps))
    face = _face_contact(p, gaps)

    edge_gap, edges = _edge_axis(p)
    normal, point = _edge_contact(p, *edges)
    clearly = (edge_gap > most(gaps) + p.tolerance) & (dot(normal, face.normal) < NEARLY_A_FACE)
    on_edge = clearly | ((edge_gap > most(gaps) + 1e-2 * p.tolerance) & ~face.valid[0])
    normal = select(on_edge, normal, face.normal)
    points = [select(on_edge, point, face.points[0]), *face.points[1:]]
    valid = [on_edge | face.valid[0], *(v & ~on_edge for v in face.valid[1:])]
    # Without a speculative point, boxes that approach corner to corner would not detect their impact in time.
    probe, gap = ~valid[0], most(gaps) + PROBE_DEPTH * p.tolerance
    offset = dot(abs(normal), p.first)
    points[0] = select(probe, p.rotation.T @ (normal * (offset + gap - dot(normal, p.center))), points[0])
    return LocalManifold(normal, offset, points, [True, *valid[1:]], flipped=flipped, probe=probe)
