"""Computes the signed distance between bodies."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.bvh import Items, keep_lowest, rows_of
from jaxsleep._geometry.distance import CLOSED_FORM, between_planes, signed_distance
from jaxsleep._geometry.gjk import Separation, least_overlap
from jaxsleep._geometry.kinds import Kinds, bounding_radius, is_plane, is_scenery, rank
from jaxsleep._geometry.nearest import nearest_convex
from jaxsleep._geometry.support import ShapePair, Solid
from jaxsleep._queries.closest_points import (
    ClosestPoints,
    blank_closest,
    bounding_probe,
    closest_of,
    differentiable_contact,
    shape_pair,
    with_first_shape,
)
from jaxsleep._queries.query_world import QueryChunk, QueryView, WorldShape, kinds_of, query_world_of, shapes_of
from jaxsleep._runtime.access import combine, only, take, used
from jaxsleep._runtime.lanes import with_derivative
from jaxsleep._runtime.lists import arange, ceil_divide, count_up
from jaxsleep._runtime.math import Vec, columns, compose, conjugate, norm, rotation_matrix, select, unit, unrotate
from jaxsleep._state.active import swapped
from jaxsleep._state.batch import per_world
from jaxsleep._state.handles import Body, look_up, select_bodies
from jaxsleep._state.state import State, check_state, has_parts, has_soft


def _closed_form(state: State, slots: Array) -> Array:
    """Computes the distances in closed form, for a scene of single planes, boxes, capsules and spheres."""

    def of_pair(slots: Array) -> Array:
        kinds = take(state.colliders.kind, slots)
        slots = jnp.where(kinds[0] > kinds[1], slots[::-1], slots)
        position, orientation, sizes = (
            Vec(map(columns, take(table, slots)))
            for table in (state.bodies.position, state.bodies.orientation, state.colliders.size)
        )
        first, second = map(unit, orientation)
        rotation, center = (
            rotation_matrix(compose(conjugate(first), second)),
            unrotate(first, position[1] - position[0]),
        )
        return signed_distance(Vec(take(state.colliders.kind, slots)), sizes, rotation, center)

    return jax.vmap(of_pair)(slots)


class _NearestParts(NamedTuple):
    """Holds the closest pair of parts of each query so far."""

    gap: Array
    first: Array
    second: Array
    triangle: Array
    at: Separation


def _search(chunk: QueryChunk, query: tuple[Array, Array], _: Any) -> tuple[Array, ClosestPoints]:
    """Runs GJK on all pairs of parts of all lanes, and keeps the closest pair of each.

    The `order` of the `QueryWorld` must list the colliders by body.
    """
    (starts, counts), geometry, query_world, width = query, chunk.geometry, chunk.query_world, len(chunk.world)
    pairs = jnp.where(used(chunk.world), counts[:, 0] * counts[:, 1], 0)
    ends = jnp.cumsum(pairs, dtype="int32")

    def score_shape(convex: Solid, shapes: ShapePair, live: Array, bound: Array) -> tuple[Array, Separation]:
        found = least_overlap(geometry, with_first_shape(shapes, convex), live, bound)
        return found.gap, found

    def visit(k: Array, kept: _NearestParts) -> _NearestParts:
        item = k * width + arange(width)
        lane = only(item < ends[-1], (item[:, None] >= ends[None]).sum(1, dtype="int32"))
        places = jnp.stack(jnp.divmod(item - take(ends - pairs, lane), take(counts[:, 1], lane)))
        offset = (take(chunk.world, lane) * chunk.colliders)[None]
        rows = offset + take(query_world.order, offset + take(starts, lane).T + places)
        rows = swapped(rows, jnp.greater(*rank(take(query_world.shapes.solid.kind, rows))))
        shapes, bound = (
            geometry.run(shape_pair, *(rows_of(query_world.shapes, row) for row in rows)),
            take(kept.gap, lane),
        )
        radii = sum(bounding_radius(solid.kind, solid.size) for solid in shapes[:2])
        live = used(lane) & ~is_scenery(shapes.second.kind) & (norm(shapes.center) - radii < bound)
        probe = functools.partial(bounding_probe, shapes.second, shapes.center, shapes.rotation)
        found = nearest_convex(geometry, shapes.first, live, probe, bound, shapes, score_shape)
        return keep_lowest(Items(lane, lane, lane), _NearestParts(found.score, rows[0], rows[1], *found[1:]), kept)

    zero, nothing = jnp.zeros(width, query_world.bvh.boxes.dtype), jnp.full(width, -1, "int32")
    blank = _NearestParts(zero + FAR, nothing, nothing, nothing, Separation(zero, Vec([zero] * 3), Vec([zero] * 3)))
    found = count_up(ceil_divide(ends[-1], width), visit, blank)
    shapes = geometry.run(shape_pair, *(rows_of(query_world.shapes, jnp.maximum(row, 0)) for row in found[1:3]))
    return found.second % chunk.colliders, closest_of(chunk, shapes, found.first, found.triangle, found.at)


def _differentiable_gap(kinds: Kinds, first: WorldShape, second: WorldShape, closest: ClosestPoints) -> Array:
    return differentiable_contact(kinds, shape_pair(kinds, first, second), closest)[0]


def _by_search(state: State, slots: Array) -> Array:
    """Computes the distances by GJK, for scenes with any shapes."""
    query_world, kinds = query_world_of(state, sensors=True), kinds_of(state)
    owner = only(query_world.body >= 0, query_world.body)
    counts = combine("add", jnp.zeros(len(state.bodies.alive), "int32"), owner, 1)
    view = QueryView(state, query_world._replace(order=jnp.argsort(owner).astype("int32")), kinds, state.static.assets)
    query = take(jnp.cumsum(counts, dtype="int32") - counts, slots), take(counts, slots)
    second, closest = view.run(_search, query, (slots[:, 0], blank_closest(jnp.zeros(len(slots), state.dt.dtype))))
    convex_shapes = view.convex_shape(closest.collider, closest.triangle), shapes_of(state, second)
    gap = with_derivative(_differentiable_gap, (kinds,), closest.gap, *convex_shapes, closest)
    # The search skips pairs of scenery. Of those, only two planes can be a finite distance apart.
    a, b = (shapes_of(state, slot) for slot in slots.T)
    shapes, planes = shape_pair(kinds, a, b), is_plane(a.solid.kind) & is_plane(b.solid.kind)
    otherwise = jnp.where(planes, between_planes(a.solid.size, b.solid.size, shapes.rotation, shapes.center), jnp.inf)
    return jnp.where(closest.collider >= 0, gap, otherwise)


@per_world
def _distance(state: State, a: Body, b: Body) -> Array:
    simple = not (has_parts(state) or has_soft(state)) and set(state.static.geometries) <= CLOSED_FORM
    gaps = (_closed_form if simple else _by_search)(state, jnp.stack([a.index, b.index], -1).reshape(-1, 2))
    return select(look_up(state, a)[0] & look_up(state, b)[0], gaps.reshape(a.index.shape), 0.0)


def distance(state: State, a: Any, b: Any) -> Array:
    """Returns the signed distance in metres between two bodies' surfaces: their gap, or minus their overlap's depth.

    It is exact and differentiable at any range, so a loss can pull bodies together before they touch. Several bodies
    in `a` and `b` broadcast against each other. Index -1 gives zero.

    Overlaps of compound bodies, meshes and soft bodies are those of the deepest part or face. A mesh never meets a
    plane or another mesh, so they are infinitely far apart.
    """
    check_state(state)
    first, second = (select_bodies(state, body, masks=False) for body in (a, b))
    try:
        shape = np.broadcast_shapes(first.shape, second.shape)
    except ValueError:
        raise ValueError(
            f"a and b must broadcast against each other, but have shapes {first.shape} and {second.shape}. "
            "For all pairs, pass a[:, None]."
        ) from None

    def spread(handle: Body, own: tuple[int, ...]) -> Body:
        return jax.tree.map(lambda x: jnp.broadcast_to(x.reshape(own), shape), handle)

    return _distance(state, spread(first.handle, first.shape), spread(second.handle, second.shape))
