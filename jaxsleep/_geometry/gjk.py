"""The direction in which two convex shapes are furthest apart, or overlap least, and when two that move first meet.

The search is GJK on the set of differences of their points. GJK needs a target outside that set. So if the shapes
overlap, the target lies just beyond the best supporting plane so far, and moves whenever a better one turns up. That
descends to a locally least overlap with a single triangle as its memory, where EPA would need a growing polytope.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.kinds import TRIANGLE, Kinds, by_kind, is_plane, without_scenery
from jaxsleep._geometry.shapes.plane import PLANE
from jaxsleep._geometry.shapes.polytopes import MESH
from jaxsleep._geometry.support import GeometryContext, ShapePair, furthest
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

_ROUNDS = 32
_ADVANCES = 24
_SIDES = 48
_PRECISION = 5e-4  # tolerances; the error of a normal between curved shapes goes with its root
_ARRIVED = 8e-3  # tolerances; a sweep ends this near to its target
# Descent could end on the far side of a slab. So the search first parts the centres by this share, and looks for any
# plane between the shapes; for all but deep overlaps there is one, and it is on the right side.
_SHRINK = 0.02


class Separation(NamedTuple):
    gap: Scalar  # m; negative for an overlap
    normal: Vec  # from the first shape to the second, in the frame of the first
    point: Vec  # m, of the second shape's core, from its centre, along the axes of the first


class _GjkState(NamedTuple):
    points: Vec  # (3, 6): a difference, and the point of the second core that it was made from
    found: Separation  # of the cores
    directions: tuple[Vec, Vec]  # to try next, out of each shape
    reached: Scalar  # how far the triangle extends that way
    seeking: Scalar  # no plane between the shrunk shapes is known yet
    rounds: Scalar  # left


def triangle_normal(shapes: ShapePair) -> Vec:
    """On the side of the second shape, except that a height field is solid below."""
    assert shapes.first.corners is not None
    a, b, c = shapes.first.corners[:3]
    normal = unit(cross(b - a, c - a))
    return select((shapes.first.kind == MESH.number) & (dot(normal, shapes.center - a) < 0), -normal, normal)


def _first_guess(kinds: Kinds, shapes: ShapePair) -> Vec:
    """The face of the first shape's box that is best for the second's box."""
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
    found, rounds = Separation(zero - FAR, normal, normal * 0), select(live, jnp.int32(_ROUNDS), 0)
    return _GjkState(Vec([Vec([zero] * 6)] * 3), found, shapes.outwards(normal), zero - FAR, live & seek, rounds)


def _nearest(new: Vec, old: Vec, target: Vec) -> tuple[Vec, Vec, Vec, Scalar]:
    """Of the triangles from a new point to two old ones, the nearest to the target.

    Returns it, the vector from it to the target, its nearest point, and whether the four points enclose the target.
    """
    aim, edges, zero = target - new[:3], [point - new for point in old], 0 * new[0]
    faces, rims, heights = [], [], []
    for i in range(3):
        j = (i + 1) % 3
        a, b, number = edges[i][:3], edges[j][:3], zero + i
        along = clip(ratio(dot(aim, a), dot(a, a), 1e-30), 0.0, 1.0)
        rims.append((-dot(aim - a * along, aim - a * along), (aim - a * along, along, zero, number)))
        normal = cross(a, b)
        inverse = reciprocal(dot(normal, normal), 1e-9 * dot(a, a) * dot(b, b) + 1e-36)
        u, v, height = dot(cross(aim, b), normal) * inverse, dot(cross(a, aim), normal) * inverse, dot(aim, normal)
        inside = (inverse > 0) & (u >= 0) & (v >= 0) & (u + v <= 1)
        faces.append(
            (select(inside, -height * height * inverse, -FAR * FAR), (normal * (height * inverse), u, v, number))
        )
        heights.append(height)
    _, (offset, u, v, number) = best(faces + rims)
    a, b = select(number == 0, (old[0], old[1]), select(number == 1, (old[1], old[2]), (old[2], old[0])))
    side = sign(dot(cross(edges[0][:3], edges[1][:3]), edges[2][:3]))
    encloses = all_of(height * side > 0 for height in heights)
    return vec(new, a, b), offset, new + (a - new) * u + (b - new) * v, encloses


def _refine(kinds: Kinds, shapes: ShapePair, cutoff: Scalar, search: _GjkState, tips: Any) -> _GjkState:
    direction, fresh = search.directions[0], search.rounds == _ROUNDS
    own = furthest(kinds, shapes.first, direction, tips[0]) - shapes.center
    other = shapes.rotation @ furthest(without_scenery(kinds), shapes.second, search.directions[1], tips[1])
    new = vec(*(own - other), *other)
    noise = 2 * jnp.finfo(shapes.tolerance.dtype).eps * most(abs(new[:3]))
    precision, standoff = _PRECISION * shapes.tolerance + noise, shapes.tolerance + 50 * noise

    gap, before = -dot(new[:3], direction), search.found
    settled = (-gap - search.reached < precision) & (abs(gap - before.gap) < precision)
    found = select(gap > before.gap, before._replace(gap=gap, normal=direction), before)
    seeking = search.seeking & (gap + _SHRINK * dot(shapes.center, direction) <= 0) & (search.rounds > _ROUNDS // 2)
    target = select(seeking, shapes.center * _SHRINK, found.normal * maximum(standoff - found.gap, 0.0))
    points, offset, nearest, encloses = _nearest(new, select(fresh, Vec([new] * 3), search.points), target)
    stuck = encloses | (dot(offset, offset) < precision * precision)
    direction = select(dot(offset, offset) > noise * noise, unit(offset), found.normal)

    clear = found.gap - shapes.first.radius - shapes.second.radius > cutoff
    done = settled | clear | is_plane(shapes.first.kind)
    after = _GjkState(
        points,
        found._replace(point=select(settled, before.point, nearest[3:])),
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
    """For the `live` lanes. A gap beyond the `cutoff` is only a lower bound. A `guess` of zero is none.

    Unless it should `seek`, it finds the least overlap near that guess.
    """
    cutoff = jnp.full_like(shapes.tolerance, cutoff)

    def refine(search: _GjkState) -> _GjkState:
        return geometry.run(
            _refine, shapes, cutoff, search, geometry.for_hulls(shapes, search.rounds > 0, search.directions)[1]
        )

    found = lax.while_loop(
        lambda s: (s.rounds > 0).any(), refine, geometry.run(_start, shapes, guess, live, jnp.asarray(seek))
    ).found
    return found._replace(gap=found.gap - shapes.first.radius - shapes.second.radius)


def least_overlap(geometry: GeometryContext, shapes: ShapePair, live: Array, cutoff: Array) -> Separation:
    """`gjk`, from many sides where the shapes overlap, since a deep overlap has several locally least ones."""
    height, turn = 1 - (2 * np.arange(_SIDES) + 1) / _SIDES, np.arange(_SIDES) * np.pi * (3 - 5**0.5)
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
    return lax.while_loop(lambda s: (s[0] == 0) | (unsure(s[1]).any() & (s[0] <= _SIDES)), attempt, start)[1]


class ShapeCast(NamedTuple):
    time: Scalar  # in multiples of the motion; infinite for a miss
    at: Separation  # then
    start: Separation


def _advance(
    _: Kinds, shapes: ShapePair, motion: Vec, limit: Scalar, target: Scalar, time: Scalar, at: Separation
) -> Any:
    closing, left = -dot(at.normal, motion), at.gap - target
    approaches = closing * closing > 1e-8 * dot(motion, motion)
    approaches &= closing > 0
    arrived = left < _ARRIVED * shapes.tolerance + 4 * jnp.finfo(left.dtype).eps * most(abs(shapes.center))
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
    """When the gap first falls to `target`, as the second shape moves. It must be approaching then.

    The gap is convex in time, so following its tangent never goes too far.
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
    return lax.while_loop(lambda state: state[1].any() & (state[2] < _ADVANCES), advance, start)[0]
