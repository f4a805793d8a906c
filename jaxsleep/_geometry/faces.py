"""The faces with which two convex shapes meet, once the direction between them is known."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._geometry.hulls import CORNERS
from jaxsleep._geometry.kinds import FACET, Geometry, has_meshes, is_mesh
from jaxsleep._geometry.patch import largest_axis, roll_from, roll_to
from jaxsleep._geometry.separation import Separation, triangle_normal
from jaxsleep._geometry.support import TRIANGLE, Duo, Kinds, Kit, Solid, by_kind, furthest, without_scenery
from jaxsleep._math import (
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
    sign,
    unit,
    vec,
)
from jaxsleep._pool.access import take

_SNAP = math.cos(0.01)  # a normal this close to that of a flat face is that normal
_LEAN = 0.01  # radians by which a normal may lean over an edge into the next triangle
_THIN = 0.01  # tolerances; the line along a round side is an outline this wide
_LEVEL = 0.015  # radians; an edge this level touches along its length. Round shapes blur a normal by a third of it
_KINK = 1e6  # tolerances; a straight edge bends like an arc of this radius
_ANGLES = np.arange(CORNERS) * 2 * np.pi / CORNERS
_PATTERNS = np.array([np.cos(_ANGLES), np.sin(_ANGLES), [1, -1, -1] + [1] * 5, [1, 1] + [-1] * 6, range(CORNERS)])


class Face(NamedTuple):
    normal: Vec  # in its shape's frame; zero for a shape without faces or lines
    flat: Scalar  # otherwise it is a line, or a point


class Meeting(NamedTuple):
    normal: Vec  # from the first shape to the second, in the frame of the first
    locked: Scalar  # it is the normal of a flat face
    flipped: Scalar  # the second shape is the reference: it has that face, or else it is the straighter one
    inner: Scalar  # the shapes are closest at an edge inside a mesh, and the triangle's own normal stands in
    faces: tuple[Face, Face]


def _azimuth(direction: Vec) -> Vec:
    one = 1 + 0 * direction[0]
    return select(norm(direction[:2]) > 1e-3, unit(direction[:2]), vec(one, 0 * one))


def _face(kinds: Kinds, solid: Solid, direction: Vec, plane: Vec | None, triangle: Any) -> Face:
    zero, around = 0 * direction[0], _azimuth(direction)
    yes, (radius, _, half) = zero == 0, solid.size
    side, slant = Face(vec(*around, zero), ~yes), Face(unit(vec(*around * (2 * half), radius)), ~yes)
    cap = Face(vec(zero, zero, sign(direction[2])), yes)
    cases = {
        Geometry.PLANE: lambda: Face(solid.size, yes),
        Geometry.BOX: lambda: Face(Vec(map(select, largest_axis(abs(direction)), map(sign, direction), [0] * 3)), yes),
        FACET: lambda: cap,
        Geometry.CAPSULE: lambda: side,
        Geometry.CYLINDER: lambda: select(abs(direction[2]) > norm(direction[:2]), cap, side),
        Geometry.CONE: lambda: select(-direction[2] > dot(direction, slant.normal), cap, slant),
        Geometry.HULL: lambda: Face(plane[:3], yes),  # type: ignore[index]
        TRIANGLE: lambda: Face(triangle(), yes),
    }
    return by_kind(kinds, solid.kind, Face(vec(zero, zero, zero), ~yes), cases)


def is_inner(_: Kinds, duo: Duo, normal: Vec) -> Scalar:
    """Whether a normal leans over an edge of a triangle so far that the next triangle rises above its plane."""
    assert duo.first.corners is not None
    corners, beyond, up = duo.first.corners[:3], duo.first.corners[3:], triangle_normal(duo)
    # Over a sharp corner, a slight tilt is shared between two edges, and is slighter still over each.
    leans, most_lean = [], minimum(0.03 * norm(cross(normal, up)), _LEAN)
    for i in range(3):
        along = unit(corners[(i + 1) % 3] - corners[i])
        inward, wing = (unit(x - along * dot(x, along)) for x in (corners[i - 1] - corners[i], beyond[i] - corners[i]))
        leans.append((dot(normal, inward) < 0) & (dot(normal, wing) > most_lean))
    below = (duo.first.kind == Geometry.HEIGHT_FIELD) & (dot(normal, up) < -_LEAN)
    return is_mesh(duo.first.kind) & (any_of(leans) | below) & (dot(normal, up) < _SNAP)


def is_curved(kind: Scalar, face: Face) -> Scalar:
    return ~face.flat & (kind != Geometry.BOX) & (kind != Geometry.HULL) & (kind != FACET)


def _meet(kinds: Kinds, duo: Duo, normal: Vec, inner: Scalar, planes: Any) -> Meeting:
    directions = duo.outwards(normal)
    own = _face(kinds, duo.first, directions[0], planes[0], lambda: triangle_normal(duo))
    other = _face(without_scenery(kinds), duo.second, directions[1], planes[1], None)
    locks = [face.flat & (dot(face.normal, d) > _SNAP) for face, d in zip((own, other), directions, strict=True)]
    flipped = ~locks[0] & (locks[1] | (is_curved(duo.first.kind, own) & ~is_curved(duo.second.kind, other)))
    normal = select(locks[0], own.normal, select(locks[1], -(duo.rotation @ other.normal), normal))
    return Meeting(normal, locks[0] | locks[1], flipped, inner, (own, other))


def _outline(kinds: Kinds, solid: Solid, direction: Vec, face: Face, tolerance: Scalar, pattern: Vec, hull: Any) -> Vec:
    """One corner of a face, in its shape's frame."""
    (cosine, sine, u, v, number), (x, y), size = pattern, _azimuth(direction), solid.size
    aside = vec(-y, x, 0 * x) * (v * _THIN * tolerance)

    def box() -> Vec:
        axis = largest_axis(abs(face.normal))
        return roll_from(axis, vec(u, v, roll_to(axis, face.normal)[2])) * size

    def cap() -> Vec:  # with a corner at its lowest point
        return vec(x * cosine - y * sine, y * cosine + x * sine, face.normal[2]) * size

    def triangle() -> Vec:
        assert solid.corners is not None
        return select(number == 0, solid.corners[0], select(number == 1, solid.corners[1], solid.corners[2]))

    cases = {
        Geometry.BOX: box,
        Geometry.CAPSULE: lambda: vec(0 * x, 0 * x, u * size[1]) + aside,
        Geometry.CYLINDER: lambda: select(face.flat, cap(), vec(x, y, u) * size + aside),
        Geometry.CONE: lambda: select(face.flat, cap(), vec(*vec(x, y) * ((1 - u) / 2), u) * size + aside),
        Geometry.ELLIPSOID: lambda: furthest((Geometry.ELLIPSOID,), solid, direction, None),
        Geometry.HULL: lambda: hull,
        (*TRIANGLE, FACET): triangle,
    }
    return by_kind(kinds, solid.kind, 0 * size, cases) + direction * solid.radius


def _outlines(kinds: Kinds, duo: Duo, meeting: Meeting, pattern: Vec, hulls: Any) -> tuple[Vec, Vec]:
    directions, faces = duo.outwards(meeting.normal), meeting.faces
    return (
        _outline(kinds, duo.first, directions[0], faces[0], duo.tolerance, pattern, hulls[0]),
        _outline(without_scenery(kinds), duo.second, directions[1], faces[1], duo.tolerance, pattern, hulls[1]),
    )


def _plane_queries(_: Kinds, duo: Duo, normal: Vec, tips: Any) -> tuple[Vec, ...]:
    """The best face has the normal nearest to a direction, among those that hold the furthest vertex."""
    weight = 0.05 / duo.tolerance
    return tuple(vec(*(d + tip * weight), -weight) for d, tip in zip(duo.outwards(normal), tips, strict=True))


def _past_inner_edges(kinds: Kinds, duo: Duo, normal: Vec) -> tuple[Vec, Scalar, tuple[Vec, Vec]]:
    inner = duo.tolerance < 0
    if has_meshes(kinds):
        inner = is_inner(kinds, duo, normal)
        normal = select(inner, triangle_normal(duo), normal)
    return normal, inner, duo.outwards(normal)


def meet(kit: Kit, duo: Duo, live: Array, found: Separation, smooth: bool = True) -> tuple[Meeting, tuple[Vec, Vec]]:
    """Also returns the outlines of both faces, as (corner, lane) arrays in their shapes' frames.

    If `smooth`, the edges inside a mesh do not count.
    """
    normal, inner, directions = (kit if smooth else kit._replace(kinds=())).run(_past_inner_edges, duo, found.normal)
    planes, hulls, dtype = (None, None), [None, None], duo.tolerance.dtype
    if Geometry.HULL in kit.kinds:
        tips = kit.for_hulls(duo, live, directions)[1]
        rows, planes = kit.for_hulls(duo, live, kit.run(_plane_queries, duo, normal, tips))
        table = jnp.asarray(kit.assets.hulls(dtype).outlines)
        hulls = [columns(take(table, row).swapaxes(0, 1)) for row in rows]  # type: ignore[misc]
    meeting = kit.run(_meet, duo, normal, inner, planes)
    return meeting, kit.run(_outlines, duo, meeting, Vec(jnp.asarray(row[:, None], dtype) for row in _PATTERNS), hulls)


def following(outline: Any) -> Any:
    """The next corner of each."""
    return jax.tree.map(lambda x: jnp.roll(x, -1, 0), outline)


def _kink(_: Kinds, start: Vec, end: Vec, direction: Vec, top: Scalar, tolerance: Scalar) -> tuple[Scalar, Vec]:
    """How far an edge is from lying level at the top, in radians, and its matrix."""
    length, along = norm(end - start), unit(end - start)
    tilt, drop = dot(along, direction), ratio(top - dot(start, direction), length)
    level = (length > tolerance) & (abs(tilt) < _LEVEL) & (drop < 2 * _LEVEL)
    along -= direction * tilt  # sliding must not change the gap
    matrix = Vec(select(level, along[i] * along[j] * _KINK * tolerance, 0.0) for i, j in UPPER)
    return select(level, abs(tilt) + drop, 1.0), matrix


def kinks(kit: Kit, duo: Duo, meeting: Meeting, outlines: tuple[Vec, Vec]) -> Vec:
    """For each shape, how its furthest point slides along a straight edge as the normal turns: a symmetric matrix."""

    def of(outline: Vec, direction: Vec) -> Vec:
        top = dot(outline, (x[None] for x in direction)).max(0)
        misfit, matrix = kit.run(_kink, outline, following(outline), direction, top, duo.tolerance)
        # Two edges of a narrow face can both be nearly level while the face is not.
        chosen = jnp.arange(len(misfit))[:, None] == misfit.argmin(0)[None]
        return Vec(jnp.where(chosen, x, 0).sum(0) for x in matrix)

    return Vec(map(of, outlines, duo.outwards(meeting.normal)))
