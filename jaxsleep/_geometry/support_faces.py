"""Finds the support faces with which two convex shapes touch, once GJK has found the normal between them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._geometry.convex_hull import CORNERS
from jaxsleep._geometry.gjk import Separation, triangle_normal
from jaxsleep._geometry.kinds import (
    FACET,
    SHAPE_TYPES,
    TRIANGLE,
    Kinds,
    by_kind,
    cases_of,
    has_meshes,
    is_height_field,
    is_mesh,
    is_polyhedron,
    without_scenery,
)
from jaxsleep._geometry.shapes.polytopes import HULL
from jaxsleep._geometry.shapes.revolution import azimuth, cap
from jaxsleep._geometry.shapes.shape_type import Face, FaceCorner
from jaxsleep._geometry.support import GeometryContext, ShapePair, Solid, support_point
from jaxsleep._runtime.access import take
from jaxsleep._runtime.math import (
    UPPER,
    Scalar,
    Vec,
    any_of,
    columns,
    cross,
    dot,
    minimum,
    norm,
    ratio,
    select,
    unit,
    vec,
)

_SNAP = math.cos(0.01)  # a normal this close to that of a flat face snaps to it
_LEAN = 0.01  # radians by which a normal may lean over an edge into the next triangle
_THIN = 0.01  # tolerances; the line along a round side is a polygon this wide
_LEVEL = 0.015  # radians; an edge this level touches along its length. Round shapes blur a normal by a third of it
_EDGE_RADIUS = 1e6  # tolerances; a straight edge bends like an arc of this radius
_ANGLES = np.arange(CORNERS) * 2 * np.pi / CORNERS
_PATTERNS = np.array([np.cos(_ANGLES), np.sin(_ANGLES), [1, -1, -1] + [1] * 5, [1, 1] + [-1] * 6, range(CORNERS)])


class FacePair(NamedTuple):
    """Holds the support faces of two shapes, their contact normal, and which of them is the reference."""

    normal: Vec  # from the first shape to the second, in the frame of the first
    locked: Scalar  # it is the normal of a flat face
    flipped: Scalar  # the second shape is the reference: it has that face, or else it is the straighter one
    internal_edge: Scalar  # the shapes are closest at an internal edge, and the triangle's own normal stands in
    faces: tuple[Face, Face]


def _face(kinds: Kinds, solid: Solid, direction: Vec, plane: Vec | None, triangle: Any) -> Face:
    zero = 0 * direction[0]
    yes = zero == 0
    cases = {
        **cases_of("face", solid.size, direction),
        FACET: lambda: cap(direction),
        HULL.number: lambda: Face(plane[:3], yes),  # type: ignore[index]
        TRIANGLE: lambda: Face(triangle(), yes),
    }
    return by_kind(kinds, solid.kind, Face(vec(zero, zero, zero), ~yes), cases)


def is_internal_edge(_: Kinds, shapes: ShapePair, normal: Vec) -> Scalar:
    """Tells whether a normal comes from an internal edge of a mesh, and would cause a ghost contact.

    Such a normal leans over an edge so far that the neighbouring triangle rises above its plane.
    """
    assert shapes.first.corners is not None
    corners, beyond, up = shapes.first.corners[:3], shapes.first.corners[3:], triangle_normal(shapes)
    # Over a sharp corner, a slight tilt is shared between two edges, and is slighter still over each.
    leans, most_lean = [], minimum(0.03 * norm(cross(normal, up)), _LEAN)
    for i in range(3):
        along = unit(corners[(i + 1) % 3] - corners[i])
        inward, to_neighbour = (
            unit(x - along * dot(x, along)) for x in (corners[i - 1] - corners[i], beyond[i] - corners[i])
        )
        leans.append((dot(normal, inward) < 0) & (dot(normal, to_neighbour) > most_lean))
    below = is_height_field(shapes.first.kind) & (dot(normal, up) < -_LEAN)
    return is_mesh(shapes.first.kind) & (any_of(leans) | below) & (dot(normal, up) < _SNAP)


def is_curved(kind: Scalar, face: Face) -> Scalar:
    """Tells whether a support feature is a line or a point of a curved surface."""
    return ~face.flat & ~is_polyhedron(kind) & (kind != FACET)


def _face_pair(kinds: Kinds, shapes: ShapePair, normal: Vec, internal_edge: Scalar, planes: Any) -> FacePair:
    directions = shapes.outwards(normal)
    own = _face(kinds, shapes.first, directions[0], planes[0], lambda: triangle_normal(shapes))
    other = _face(without_scenery(kinds), shapes.second, directions[1], planes[1], None)
    locks = [face.flat & (dot(face.normal, d) > _SNAP) for face, d in zip((own, other), directions, strict=True)]
    flipped = ~locks[0] & (locks[1] | (is_curved(shapes.first.kind, own) & ~is_curved(shapes.second.kind, other)))
    normal = select(locks[0], own.normal, select(locks[1], -(shapes.rotation @ other.normal), normal))
    return FacePair(normal, locks[0] | locks[1], flipped, internal_edge, (own, other))


def _outline(kinds: Kinds, solid: Solid, direction: Vec, face: Face, tolerance: Scalar, pattern: Vec, hull: Any) -> Vec:
    """Returns one corner of a face's polygon, in its shape's frame."""
    around, size, number = azimuth(direction), solid.size, pattern[4]
    aside = vec(-around[1], around[0], 0 * around[0]) * (pattern[3] * _THIN * tolerance)
    faceless = tuple(shape.number for shape in SHAPE_TYPES if shape.support and not shape.face_corner)

    def triangle() -> Vec:
        assert solid.corners is not None
        return select(number == 0, solid.corners[0], select(number == 1, solid.corners[1], solid.corners[2]))

    cases = {
        **cases_of("face_corner", size, face, FaceCorner(pattern[:2], pattern[2:4], around, aside)),
        faceless: lambda: support_point(tuple(kind for kind in kinds if kind in faceless), solid, direction, None),
        HULL.number: lambda: hull,
        (*TRIANGLE, FACET): triangle,
    }
    return by_kind(kinds, solid.kind, 0 * size, cases) + direction * solid.radius


def _outlines(kinds: Kinds, shapes: ShapePair, face_pair: FacePair, pattern: Vec, hulls: Any) -> tuple[Vec, Vec]:
    directions, faces = shapes.outwards(face_pair.normal), face_pair.faces
    return (
        _outline(kinds, shapes.first, directions[0], faces[0], shapes.tolerance, pattern, hulls[0]),
        _outline(without_scenery(kinds), shapes.second, directions[1], faces[1], shapes.tolerance, pattern, hulls[1]),
    )


def _plane_queries(_: Kinds, shapes: ShapePair, normal: Vec, hull_points: Any) -> tuple[Vec, ...]:
    """Returns the queries that select a hull's face: the best aligned of those that hold the support vertex."""
    weight = 0.05 / shapes.tolerance
    return tuple(vec(*(d + tip * weight), -weight) for d, tip in zip(shapes.outwards(normal), hull_points, strict=True))


def _correct_internal_edges(kinds: Kinds, shapes: ShapePair, normal: Vec) -> tuple[Vec, Scalar, tuple[Vec, Vec]]:
    """Replaces a normal that comes from an internal edge by the triangle's own."""
    internal_edge = shapes.tolerance < 0
    if has_meshes(kinds):
        internal_edge = is_internal_edge(kinds, shapes, normal)
        normal = select(internal_edge, triangle_normal(shapes), normal)
    return normal, internal_edge, shapes.outwards(normal)


def support_faces(
    geometry: GeometryContext, shapes: ShapePair, live: Array, found: Separation, smooth: bool = True
) -> tuple[FacePair, tuple[Vec, Vec]]:
    """Returns the support faces of both shapes, and their polygons as (corner, lane) arrays in their shapes' frames.

    If `smooth`, the internal edges of a mesh do not count.
    """
    normal, internal_edge, directions = (geometry if smooth else geometry._replace(kinds=())).run(
        _correct_internal_edges, shapes, found.normal
    )
    planes, hulls, dtype = (None, None), [None, None], shapes.tolerance.dtype
    if HULL.number in geometry.kinds:
        hull_points = geometry.hull_supports(shapes, live, directions)[1]
        rows, planes = geometry.hull_supports(shapes, live, geometry.run(_plane_queries, shapes, normal, hull_points))
        table = jnp.asarray(geometry.assets.hulls(dtype).outlines)
        hulls = [columns(take(table, row).swapaxes(0, 1)) for row in rows]  # type: ignore[misc]
    face_pair = geometry.run(_face_pair, shapes, normal, internal_edge, planes)
    return face_pair, geometry.run(
        _outlines, shapes, face_pair, Vec(jnp.asarray(row[:, None], dtype) for row in _PATTERNS), hulls
    )


def next_corners(outline: Any) -> Any:
    """Returns the successor of each corner of a polygon."""
    return jax.tree.map(lambda x: jnp.roll(x, -1, 0), outline)


def _edge_curvature(
    _: Kinds, start: Vec, end: Vec, direction: Vec, top: Scalar, tolerance: Scalar
) -> tuple[Scalar, Vec]:
    """Returns how far an edge is from being the support feature, in radians, and its matrix of radii of curvature."""
    length, along = norm(end - start), unit(end - start)
    tilt, drop = dot(along, direction), ratio(top - dot(start, direction), length)
    level = (length > tolerance) & (abs(tilt) < _LEVEL) & (drop < 2 * _LEVEL)
    along -= direction * tilt  # sliding must not change the gap
    matrix = Vec(select(level, along[i] * along[j] * _EDGE_RADIUS * tolerance, 0.0) for i, j in UPPER)
    return select(level, abs(tilt) + drop, 1.0), matrix


def edge_curvatures(
    geometry: GeometryContext, shapes: ShapePair, face_pair: FacePair, outlines: tuple[Vec, Vec]
) -> Vec:
    """Returns a symmetric matrix for each shape: how its support point slides along an edge as the normal turns."""

    def of(outline: Vec, direction: Vec) -> Vec:
        top = dot(outline, (x[None] for x in direction)).max(0)
        misfit, matrix = geometry.run(_edge_curvature, outline, next_corners(outline), direction, top, shapes.tolerance)
        # Two edges of a narrow face can both be nearly level while the face is not.
        chosen = jnp.arange(len(misfit))[:, None] == misfit.argmin(0)[None]
        return Vec(jnp.where(chosen, x, 0).sum(0) for x in matrix)

    return Vec(map(of, outlines, shapes.outwards(face_pair.normal)))
