"""The first collider in the way of each of many convex shapes, and all that each overlaps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.bvh import Ball, Beam, Items, keep_lowest, rows_of
from jaxsleep._geometry.curvature import change
from jaxsleep._geometry.gjk import Separation, gjk, sweep
from jaxsleep._geometry.kinds import Kinds
from jaxsleep._geometry.nearest import nearest_piece
from jaxsleep._geometry.support import ShapePair, Solid, half_box
from jaxsleep._queries.closest_points import (
    ClosestPoints,
    around,
    between,
    blank_closest,
    closest_of,
    moving,
    with_piece,
)
from jaxsleep._queries.query_world import Chunk, Filter, QueryView, Shaped
from jaxsleep._queries.ray_cast import RayHit
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lanes import with_derivative
from jaxsleep._runtime.math import Vec, dot, ratio, rotate, rotation_matrix, select, unrotate


class Throw(NamedTuple):
    shaped: Shaped
    direction: Vec
    skin: Array  # m; the gap at which it stops
    # m; with less of a gap at the start, it is stuck whichever way it goes. For scenery, and for dynamic bodies.
    stuck: Vec


class _FirstObstruction(NamedTuple):
    score: Array  # the distance, or a negative number for one that is stuck, the lower the deeper
    collider: Array
    triangle: Array
    at: Separation


def _relative(kinds: Kinds, other: Shaped, throw: Throw) -> tuple[ShapePair, Vec]:
    return between(kinds, other, throw.shaped), unrotate(other.pose.orientation, throw.direction)


def _glancing(at: Separation, direction: Vec, skin: Array) -> Array:
    """Added to a score, so that of hits within a little of the skin the most direct one wins: a floor, not its wall."""
    return 0.2 * skin * jnp.maximum(1 + dot(at.normal, direction), 0)


def _search(chunk: Chunk, question: tuple[Throw, Array, Filter], _: Any) -> tuple[Array, ClosestPoints]:
    (throw, limit, wanted), geometry = question, chunk.geometry

    def ask(piece: Solid, question: Any, live: Array, bound: Array) -> tuple[Array, Separation]:
        shapes, direction, skin, stuck = question
        path = sweep(geometry, with_piece(shapes, piece), live, direction, jnp.maximum(bound, 0), skin)
        return select(
            path.start.gap < stuck,
            (path.start.gap - stuck, path.start),
            (path.time + _glancing(path.at, direction, skin), path.at),
        )

    def visit(items: Items, rows: Array, kept: _FirstObstruction) -> _FirstObstruction:
        own, bound = rows_of((throw, kept.score), items.lane)
        shapes, direction = geometry.run(_relative, rows_of(chunk.query_world.shapes, rows), own)
        question = (
            shapes,
            direction,
            own.skin,
            jnp.where(take(chunk.query_world.dynamic, rows), own.stuck[1], own.stuck[0]),
        )

        def beam() -> Beam:
            return Beam.of(shapes.center, half_box(shapes.second, shapes.rotation) + own.skin, direction)

        found = nearest_piece(geometry, shapes.first, used(items.lane), beam, bound, question, ask)
        return keep_lowest(items, _FirstObstruction(found.score, rows, *found[1:]), kept)

    (solid, pose), zero, nothing = throw.shaped, jnp.zeros_like(limit), jnp.full(limit.shape, -1, "int32")
    probe = Beam.of(pose.position, half_box(solid, rotation_matrix(pose.orientation)) + throw.skin, throw.direction)
    blank = _FirstObstruction(
        jnp.minimum(limit, FAR) + 1e-30, nothing, nothing, Separation(zero, Vec([zero] * 3), Vec([zero] * 3))
    )
    found = chunk._replace(world=only(limit >= 0, chunk.world)).walk(wanted, probe, lambda k: k.score, visit, blank)
    shapes, direction = geometry.run(
        _relative, rows_of(chunk.query_world.shapes, jnp.maximum(found.collider, 0)), throw
    )
    distance = jnp.maximum(found.score - _glancing(found.at, direction, throw.skin), 0)
    score = jnp.where(found.collider >= 0, jnp.minimum(found.score, distance), 0)
    shapes = shapes._replace(center=shapes.center + direction * jnp.maximum(score, 0))
    return score, closest_of(chunk, shapes, found.collider, found.triangle, found.at)


def _results(kinds: Kinds, exact: bool, other: Shaped, throw: Throw, distance: Array, closest: ClosestPoints) -> Any:
    shapes, direction = _relative(kinds, other, throw)
    gap, normal, point = closest.gap, closest.normal, closest.point
    if exact:
        wider = change(
            moving(kinds, shapes._replace(center=shapes.center + direction * distance), closest)[0] - throw.skin
        )
        distance += select(distance > 0, ratio(wider, -dot(normal, lax.stop_gradient(direction)), 1e-4), 0.0)
        gap, normal, point = moving(kinds, shapes._replace(center=shapes.center + direction * distance), closest)
    point = (
        throw.shaped.pose.position + throw.direction * distance + rotate(other.pose.orientation, point - normal * gap)
    )
    return distance, point, rotate(other.pose.orientation, normal), gap


class Obstruction(NamedTuple):
    """The point of its `RayHit` is on the collider."""

    strike: RayHit
    gap: Array  # m, then
    stuck: Array
    flat: Array  # they meet on a flat face


def first_in_way(view: QueryView, throw: Throw, limit: Array, wanted: Filter) -> Obstruction:
    """Nothing is hit within a negative limit."""
    score, closest = view.ask(_search, (throw, limit, wanted), (limit, blank_closest(limit)))
    arguments = view.piece(closest.collider, closest.triangle), throw, jnp.maximum(score, 0), closest
    values = _results(view.kinds, False, *lax.stop_gradient(arguments))
    values = with_derivative(_results, (view.kinds, True), values, *arguments)
    *strike, gap = select(closest.collider >= 0, values, 0.0)
    return Obstruction(RayHit(closest.collider, *strike), gap, score < 0, closest.locked)


def _search_overlaps(chunk: Chunk, question: tuple[Shaped, Filter], blank: Array) -> Array:
    (shaped, wanted), geometry = question, chunk.geometry
    touching = jnp.full_like(shaped.pose.position[0], 1e-30)

    def ask(piece: Solid, shapes: ShapePair, live: Array, _: Array) -> tuple[Array, None]:
        return gjk(geometry, with_piece(shapes, piece), live, 0).gap, None

    def visit(items: Items, rows: Array, found: Array) -> Array:
        shapes = geometry.run(between, rows_of(chunk.query_world.shapes, rows), rows_of(shaped, items.lane))
        probe = functools.partial(around, shapes.second, shapes.center, shapes.rotation)
        gap = nearest_piece(geometry, shapes.first, used(items.lane), probe, touching, shapes, ask).score
        return put(found, only(gap <= 0, items.lane * blank.shape[1] + take(chunk.query_world.body, rows)), True)

    probe: Ball = around(shaped.solid, shaped.pose.position, rotation_matrix(shaped.pose.orientation))
    return chunk.walk(wanted, probe, lambda _: touching, visit, blank.ravel()).reshape(blank.shape)


def overlapping(view: QueryView, shaped: Shaped, wanted: Filter) -> Array:
    """A (shape, slot) mask."""
    blank = jnp.zeros((len(jax.tree.leaves(shaped)[0]), len(view.state.bodies.alive)), bool)
    return view.ask(_search_overlaps, (shaped, wanted), blank)
