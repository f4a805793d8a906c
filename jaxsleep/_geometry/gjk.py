"""Finds the distance or the penetration of two convex shapes by GJK, and their time of impact by a shape cast.

GJK searches the Minkowski difference of the shapes, and needs a target outside it. So if the shapes overlap, the target
lies just beyond the best supporting plane so far, and moves whenever a better one turns up. That descends to a local
minimum of the penetration with a simplex of one triangle, where EPA would need a growing polytope.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.kinds import TRIANGLE, Kinds, by_kind, is_plane, without_scenery
from jaxsleep._geometry.shapes.plane import PLANE
from jaxsleep._geometry.shapes.polytopes import MESH
from jaxsleep._geometry.support import GeometryContext, ShapePair, support_point
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    all_of,
    best,
    clip,
    cross,
    dot,
    maximum,
    most,
    nonzero,
    ratio,
    reciprocal,
    select,
    sign,
    unit,
    vec,
)

_ITERATIONS = 32
_CAST_ITERATIONS = 24
_RESTARTS = 48
_PRECISION = 5e-4  # tolerances; the error of a normal between curved shapes goes with its square root
_CAST_TOLERANCE = 8e-3  # tolerances; a shape cast ends this near to its target
# The descent could end on the far side of a slab. So GJK first moves the centres apart by this share, and looks for a
# separating plane. For all but deep overlaps there is one, and it is on the right side.
_SHRINK = 0.02


class Separation(NamedTuple):
    """Holds the signed distance between two shapes, with its normal and a witness point."""

    gap: Scalar  # m; negative for an overlap
    normal: Vec  # from the first shape to the second, in the frame of the first
    point: Vec  # m, of the second shape's core, from its centre, along the axes of the first


class _GjkState(NamedTuple):
    """Holds the simplex and the best result so far, between two iterations of GJK."""

    simplex: Vec  # (3, 6): a point of the Minkowski difference, and its witness on the second core
    found: Separation  # of the cores
    directions: tuple[Vec, Vec]  # to try next, out of each shape
    reached: Scalar  # how far the simplex extends that way
    seeking: Scalar  # no plane that separates the shrunk shapes is known yet
    rounds: Scalar  # the iterations that are left


def triangle_normal(shapes: ShapePair) -> Vec:
    """Returns the triangle's unit normal on the side of the second shape. That of a height field always points up."""
    assert shapes.first.corners is not None
    a, b, c = shapes.first.corners[:3]
    normal = unit(cross(b - a, c - a))
    return select((shapes.first.kind == MESH.number) & (dot(normal, shapes.center - a) < 0), -normal, normal)


def _first_guess(kinds: Kinds, shapes: ShapePair) -> Vec:
    """Returns the face normal of the first shape's bounding box that best separates it from the second's."""
    one = 1 + 0 * shapes.tolerance
    halves = [select(s.radius > 0, vec(0 * one, 0 * one, s.size[1]), s.size) for s in shapes[:2]]
    gaps = abs(shapes.center) - halves[0] - abs(shapes.rotation) @ halves[1]
    _, axis = best((gaps[i], Vec(sign(shapes.center[i]) * float(i == k) for k in range(3))) for i in range(3))
    cases = {PLANE.number: lambda: shapes.first.size, TRIANGLE: lambda: triangle_normal(shapes)}
    return by_kind(kinds, shapes.first.kind, axis, cases)


def _start(kinds: Kinds, shapes: ShapePair, guess: Vec | None, live: Scalar, seek: Scalar) -> _GjkState:
    normal, zero = _first_guess(kinds, shapes), 0 * shapes.tolerance
    if guess is not None:
        normal = select(nonzero(guess) & ~is_plane(shapes.first.kind), guess, normal)
    found, rounds = Separation(zero - FAR, normal, normal * 0), select(live, jnp.int32(_ITERATIONS), 0)
    return _GjkState(Vec([Vec([zero] * 6)] * 3), found, shapes.outwards(normal), zero - FAR, live & seek, rounds)


def _reduce_simplex(new: Vec, old: Vec, target: Vec) -> tuple[Vec, Vec, Vec, Scalar]:
    """Reduces the simplex to the triangle, from the new point to two old ones, that is nearest to the target.

    Returns that triangle, the vector from it to the target, its closest point, and whether the tetrahedron of all four
    points encloses the target.
    """
    aim, edges, zero = target - new[:3], [point - new for point in old], 0 * new[0]
    on_faces, on_edges, heights = [], [], []
    for i in range(3):
        j = (i + 1) % 3
        a, b, number = edges[i][:3], edges[j][:3], zero + i
        along = clip(ratio(dot(aim, a), dot(a, a), 1e-30), 0.0, 1.0)
        on_edges.append((-dot(aim - a * along, aim - a * along), (aim - a * along, along, zero, number)))
        normal = cross(a, b)
        inverse = reciprocal(dot(normal, normal), 1e-9 * dot(a, a) * dot(b, b) + 1e-36)
        u, v, height = dot(cross(aim, b), normal) * inverse, dot(cross(a, aim), normal) * inverse, dot(aim, normal)
        inside = (inverse > 0) & (u >= 0) & (v >= 0) & (u + v <= 1)
        on_faces.append(
            (select(inside, -height * height * inverse, -FAR * FAR), (normal * (height * inverse), u, v, number))
        )
        heights.append(height)
    _, (offset, u, v, number) = best(on_faces + on_edges)
    a, b = select(number == 0, (old[0], old[1]), select(number == 1, (old[1], old[2]), (old[2], old[0])))
    side = sign(dot(cross(edges[0][:3], edges[1][:3]), edges[2][:3]))
    encloses = all_of(height * side > 0 for height in heights)
    return vec(new, a, b), offset, new + (a - new) * u + (b - new) * v, encloses


def _iterate(kinds: Kinds, shapes: ShapePair, cutoff: Scalar, search: _GjkState, hull_points: Any) -> _GjkState:
    """Runs one iteration of GJK: adds a support point, reduces the simplex, and tests for convergence."""
    direction, fresh = search.directions[0], search.rounds == _ITERATIONS
    own = support_point(kinds, shapes.first, direction, hull_points[0]) - shapes.center
    other = shapes.rotation @ support_point(without_scenery(kinds), shapes.second, search.directions[1], hull_points[1])
    new = vec(*(own - other), *other)
    noise = 2 * jnp.finfo(shapes.tolerance.dtype).eps * most(abs(new[:3]))
    precision, standoff = _PRECISION * shapes.tolerance + noise, shapes.tolerance + 50 * noise

    gap, before = -dot(new[:3], direction), search.found
    converged = (-gap - search.reached < precision) & (abs(gap - before.gap) < precision)
    found = select(gap > before.gap, before._replace(gap=gap, normal=direction), before)
    seeking = search.seeking & (gap + _SHRINK * dot(shapes.center, direction) <= 0) & (search.rounds > _ITERATIONS // 2)
    target = select(seeking, shapes.center * _SHRINK, found.normal * maximum(standoff - found.gap, 0.0))
    simplex, offset, nearest, encloses = _reduce_simplex(new, select(fresh, Vec([new] * 3), search.simplex), target)
    stuck = encloses | (dot(offset, offset) < precision * precision)
    direction = select(dot(offset, offset) > noise * noise, unit(offset), found.normal)

    clear = found.gap - shapes.first.radius - shapes.second.radius > cutoff
    done = converged | clear | is_plane(shapes.first.kind)
    after = _GjkState(
        simplex,
        found._replace(point=select(converged, before.point, nearest[3:])),
        shapes.outwards(direction),
        select(seeking, -FAR + 0 * gap, dot(nearest[:3], direction)),
        seeking & ~stuck,
        select(done, 0 * search.rounds, search.rounds - 1),
    )
    return select(search.rounds > 0, after, search)


def gjk(
    geometry: GeometryContext,
    shapes: ShapePair,
    live: Array,
    cutoff: Any = FAR,
    guess: Vec | None = None,
    seek: Any = True,
) -> Separation:
    """Computes the separation of two convex shapes in the `live` lanes.

    A gap beyond `cutoff` is only a lower bound. A `guess` of zero counts as none. With `seek`, the search first looks
    for a plane between the slightly shrunk shapes. Without it, the result is the least penetration near the guess.
    """
    cutoff = jnp.full_like(shapes.tolerance, cutoff)

    def iterate(search: _GjkState) -> _GjkState:
        return geometry.run(
            _iterate, shapes, cutoff, search, geometry.hull_supports(shapes, search.rounds > 0, search.directions)[1]
        )

    found = lax.while_loop(
        lambda s: (s.rounds > 0).any(), iterate, geometry.run(_start, shapes, guess, live, jnp.asarray(seek))
    ).found
    return found._replace(gap=found.gap - shapes.first.radius - shapes.second.radius)


def least_overlap(geometry: GeometryContext, shapes: ShapePair, live: Array, cutoff: Array) -> Separation:
    """Runs `gjk`, and restarts it from a Fibonacci sphere of directions, as a deep overlap has several local minima."""
    height, turn = 1 - (2 * np.arange(_RESTARTS) + 1) / _RESTARTS, np.arange(_RESTARTS) * np.pi * (3 - 5**0.5)
    spiral = np.stack([np.cos(turn) * (1 - height**2) ** 0.5, np.sin(turn) * (1 - height**2) ** 0.5, height], 1)
    guesses, zero = jnp.asarray(np.vstack([np.zeros(3), spiral]), cutoff.dtype), jnp.zeros_like(cutoff)

    def unsure(kept: Separation) -> Array:
        return live & (kept.gap < -0.05 * shapes.tolerance) & ~is_plane(shapes.first.kind)

    def attempt(state: tuple[Array, Separation]) -> tuple[Array, Separation]:
        count, kept = state
        going = unsure(kept) | (live & (count == 0))
        found = gjk(geometry, shapes, going, cutoff, Vec(zero + x for x in guesses[count]), count == 0)
        return count + 1, select(going & (found.gap > kept.gap), found, kept)

    start = jnp.int32(0), Separation(zero - FAR, Vec([zero] * 3), Vec([zero] * 3))
    return lax.while_loop(lambda s: (s[0] == 0) | (unsure(s[1]).any() & (s[0] <= _RESTARTS)), attempt, start)[1]


class ShapeCast(NamedTuple):
    """Holds the time of impact of a shape cast, and the separations at that time and at the start."""

    time: Scalar  # in multiples of the motion; infinite for a miss
    at: Separation  # at that time
    start: Separation


def _advance(
    _: Kinds, shapes: ShapePair, motion: Vec, limit: Scalar, target: Scalar, time: Scalar, at: Separation
) -> Any:
    """Takes one step of conservative advancement, and returns the new time and whether to go on."""
    closing, left = -dot(at.normal, motion), at.gap - target
    approaches = closing * closing > 1e-8 * dot(motion, motion)
    approaches &= closing > 0
    arrived = left < _CAST_TOLERANCE * shapes.tolerance + 4 * jnp.finfo(left.dtype).eps * most(abs(shapes.center))
    later = time + ratio(maximum(left, 0.0), closing, 0.0)
    hits = (approaches | (arrived & (time > 0) & (left < -shapes.tolerance))) & (later <= limit)
    return select(hits, later, jnp.inf), hits & ~arrived


def sweep(
    geometry: GeometryContext,
    shapes: ShapePair,
    live: Array,
    motion: Vec,
    limit: Array,
    target: Any = 0,
    cutoff: Any = FAR,
) -> ShapeCast:
    """Casts the second shape along `motion`, and finds when the gap first falls to `target` while they approach.

    This is conservative advancement. The gap is convex in time, so following its tangent never overshoots.
    """
    target, zero = jnp.full_like(limit, target), jnp.zeros_like(limit)

    def advance(state: tuple[ShapeCast, Array, Array]) -> tuple[ShapeCast, Array, Array]:
        old, going, count = state
        time = jnp.where(going, old.time, 0)
        at = gjk(geometry, shapes._replace(center=shapes.center + motion * time), going, cutoff, old.at.normal)
        time, again = geometry.run(_advance, shapes, motion, limit, target, time, at)
        return select(going, ShapeCast(time, at, select(count == 0, at, old.start)), old), going & again, count + 1

    nothing = Separation(zero + FAR, Vec([zero] * 3), Vec([zero] * 3))
    start = ShapeCast(jnp.where(live, zero, jnp.inf), nothing, nothing), live, jnp.int32(0)
    return lax.while_loop(lambda state: state[1].any() & (state[2] < _CAST_ITERATIONS), advance, start)[0]
