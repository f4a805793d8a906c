"""The signed distance between bodies."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._active import swapped
from jaxsleep._batch import per_world
from jaxsleep._constants import FAR
from jaxsleep._edits.handles import Body, look_up, select_bodies
from jaxsleep._geometry.distance import between_planes, signed_distance
from jaxsleep._geometry.hierarchy import Items, keep_lowest, rows_of
from jaxsleep._geometry.kinds import Geometry, bounding_radius, is_scenery, rank
from jaxsleep._geometry.nearest import nearest_piece
from jaxsleep._geometry.separation import Separation, least_overlap
from jaxsleep._geometry.support import Duo, Kinds, Solid
from jaxsleep._math import Vec, columns, compose, conjugate, norm, rotation_matrix, select, unit, unrotate
from jaxsleep._pool.access import combine, only, take, used
from jaxsleep._pool.lanes import with_derivative
from jaxsleep._pool.lists import arange, ceil_divide, count_up
from jaxsleep._queries.contact import Closest, around, between, blank_closest, closest_of, moving, with_piece
from jaxsleep._queries.sight import Chunk, Shaped, View, kinds_of, shapes_of, sight_of
from jaxsleep._state import State, check_state, has_parts, has_soft


def _closed_form(state: State, slots: Array) -> Array:
    """For a scene of single planes, boxes, capsules and spheres."""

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


class _Found(NamedTuple):
    gap: Array
    first: Array
    second: Array
    triangle: Array
    at: Separation


def _search(chunk: Chunk, question: tuple[Array, Array], _: Any) -> tuple[Array, Closest]:
    """Goes through all pairs of parts of all lanes. The `order` of the sight lists the colliders by body."""
    (starts, counts), kit, sight, width = question, chunk.kit, chunk.sight, len(chunk.world)
    pairs = jnp.where(used(chunk.world), counts[:, 0] * counts[:, 1], 0)
    ends = jnp.cumsum(pairs, dtype="int32")

    def ask(piece: Solid, duo: Duo, live: Array, bound: Array) -> tuple[Array, Separation]:
        found = least_overlap(kit, with_piece(duo, piece), live, bound)
        return found.gap, found

    def visit(k: Array, kept: _Found) -> _Found:
        item = k * width + arange(width)
        lane = only(item < ends[-1], (item[:, None] >= ends[None]).sum(1, dtype="int32"))
        places = jnp.stack(jnp.divmod(item - take(ends - pairs, lane), take(counts[:, 1], lane)))
        offset = (take(chunk.world, lane) * chunk.colliders)[None]
        rows = offset + take(sight.order, offset + take(starts, lane).T + places)
        rows = swapped(rows, jnp.greater(*rank(take(sight.shapes.solid.kind, rows))))
        duo, bound = kit.run(between, *(rows_of(sight.shapes, row) for row in rows)), take(kept.gap, lane)
        radii = sum(bounding_radius(solid.kind, solid.size) for solid in duo[:2])
        live = used(lane) & ~is_scenery(duo.second.kind) & (norm(duo.center) - radii < bound)
        probe = functools.partial(around, duo.second, duo.center, duo.rotation)
        found = nearest_piece(kit, duo.first, live, probe, bound, duo, ask)
        return keep_lowest(Items(lane, lane, lane), _Found(found.score, rows[0], rows[1], *found[1:]), kept)

    zero, nothing = jnp.zeros(width, sight.tree.boxes.dtype), jnp.full(width, -1, "int32")
    blank = _Found(zero + FAR, nothing, nothing, nothing, Separation(zero, Vec([zero] * 3), Vec([zero] * 3)))
    found = count_up(ceil_divide(ends[-1], width), visit, blank)
    duo = kit.run(between, *(rows_of(sight.shapes, jnp.maximum(row, 0)) for row in found[1:3]))
    return found.second % chunk.colliders, closest_of(chunk, duo, found.first, found.triangle, found.at)


def _exactly(kinds: Kinds, first: Shaped, second: Shaped, closest: Closest) -> Array:
    return moving(kinds, between(kinds, first, second), closest)[0]


def _by_search(state: State, slots: Array) -> Array:
    sight, kinds = sight_of(state, sensors=True), kinds_of(state)
    owner = only(sight.body >= 0, sight.body)
    counts = combine("add", jnp.zeros(len(state.bodies.alive), "int32"), owner, 1)
    view = View(state, sight._replace(order=jnp.argsort(owner).astype("int32")), kinds, state.static.assets)
    question = take(jnp.cumsum(counts, dtype="int32") - counts, slots), take(counts, slots)
    second, closest = view.ask(_search, question, (slots[:, 0], blank_closest(jnp.zeros(len(slots), state.dt.dtype))))
    pieces = view.piece(closest.collider, closest.triangle), shapes_of(state, second)
    gap = with_derivative(_exactly, (kinds,), closest.gap, *pieces, closest)
    # No search serves two pieces of scenery.
    a, b = (shapes_of(state, slot) for slot in slots.T)
    duo, planes = between(kinds, a, b), (a.solid.kind == Geometry.PLANE) & (b.solid.kind == Geometry.PLANE)
    otherwise = jnp.where(planes, between_planes(a.solid.size, b.solid.size, duo.rotation, duo.center), jnp.inf)
    return jnp.where(closest.collider >= 0, gap, otherwise)


@per_world
def _distance(state: State, a: Body, b: Body) -> Array:
    simple = not (has_parts(state) or has_soft(state)) and all(
        kind <= Geometry.SPHERE for kind in state.static.geometries
    )
    gaps = (_closed_form if simple else _by_search)(state, jnp.stack([a.index, b.index], -1).reshape(-1, 2))
    return select(look_up(state, a)[0] & look_up(state, b)[0], gaps.reshape(a.index.shape), 0.0)


def distance(state: State, a: Any, b: Any) -> Array:
    """The signed distance in metres between the surfaces of two bodies: their gap, or minus the depth of their overlap.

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
