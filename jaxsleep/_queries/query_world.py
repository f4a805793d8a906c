"""Presents the colliders of a world to queries, and holds the loops that every query shares.

Bodies may have moved since the last broad phase, so each call builds a BVH of its own from fresh AABBs, in the leaf
order of the dynamic BVH.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR
from jaxsleep._collision.collider_poses import PosedShape, parts_at
from jaxsleep._geometry.assets import Assets, TracedAssets
from jaxsleep._geometry.bvh import BVH, EMPTY, Items, Probe, build_bvh, rows_of, traverse_bvh
from jaxsleep._geometry.kinds import FACET, Kinds, reach
from jaxsleep._geometry.shapes.capsule import CAPSULE
from jaxsleep._geometry.support import GeometryContext, Solid
from jaxsleep._runtime.access import integer, only, put, take, used
from jaxsleep._runtime.codegen.call import WorldGroups
from jaxsleep._runtime.lists import WORD, arange, ceil_divide, count_up
from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    cross,
    finite,
    maximum,
    most,
    norm,
    rotation_matrix,
    select,
    sign,
    stacked,
    unit,
    unstacked,
    vec,
)
from jaxsleep._runtime.primitives.query import answer
from jaxsleep._runtime.primitives.template import Template, name_of, paths_of
from jaxsleep._state.flags import Health
from jaxsleep._state.state import State, has_parts

T = TypeVar("T")

_WIDEST = 16384  # lanes in a chunk on an accelerator
_GROUP = 128  # queries that are worth a thread


class WorldShape(NamedTuple):
    """Holds a shape and its pose in the world frame."""

    solid: Solid
    pose: Pose


def place_part(part: PosedShape, position: Vec, orientation: Vec) -> WorldShape:
    """Composes a part's local pose with the pose of its body."""
    return WorldShape(part.solid, Pose(position, unit(orientation)).then(part.pose))


def _face_rows(state: State, rows: Array) -> tuple[Array, Array]:
    """Returns whether each row of a `QueryWorld` is the face of a soft body, and its particles as (corner, lane)."""
    face = rows - len(state.colliders.kind)
    return face >= 0, take(state.soft.facets.particles, face).T


def collider_of(state: State, rows: Array) -> Array:
    """Returns the collider of each row of a `QueryWorld`. For a soft face, that is the box of its piece's proxy."""
    if state.soft is None:
        return rows
    is_face, corners = _face_rows(state, rows)
    return jnp.where(is_face, take(state.soft.particles.piece, corners[0]), rows)


def owner_of(state: State, rows: Array) -> Array:
    """Returns the body slot of each row of a `QueryWorld`."""
    return take(state.colliders.body, collider_of(state, rows)) if has_parts(state) else collider_of(state, rows)


def rigid_shapes_of(state: State, colliders: Array) -> WorldShape:
    """Returns the shapes of these colliders at their present poses."""
    pose = state.bodies.rows(owner_of(state, colliders), "position", "orientation").values()
    return place_part(parts_at(state.colliders, colliders), *map(unstacked, pose))


def _face_shape(corners: Vec, radius: Scalar, is_segment: Scalar) -> WorldShape:
    """Makes the shape of a soft face: a capsule for a segment, or a facet in its frame's plane z = 0 for a triangle."""
    (a, b, c), zero = corners, 0 * radius
    axis, middle = (
        unit(select(is_segment, b - a, cross(b - a, c - a))),
        a + select(is_segment, (b - a) * 0.5, (b + c - a * 2) * (1 / 3)),
    )
    x, y, z = axis * sign(axis[2])
    pose = Pose(middle, unit(vec(1 + z, -y, x, zero)))
    own = Vec(map(pose.inside, corners))
    size = select(is_segment, vec(radius, 0.5 * norm(b - a), zero), Vec(map(most, abs(own).T)) + radius)
    kind = select(is_segment, jnp.full_like(radius, CAPSULE.number, "int8"), FACET)
    return WorldShape(Solid(kind, size, jnp.full_like(radius, -1, "int32"), Vec([*own, *own]), radius), pose)


def shapes_of(state: State, rows: Array) -> WorldShape:
    """Returns the shapes of these rows of a `QueryWorld`, whether colliders or soft faces."""
    rigid = rigid_shapes_of(state, collider_of(state, rows))
    if state.soft is None:
        return rigid
    (is_face, corners), soft = _face_rows(state, rows), state.soft
    radius = take(soft.materials.radius, take(soft.particles.soft, corners[0]))
    face = _face_shape(Vec(map(unstacked, take(soft.particles.position, corners))), radius, corners[0] == corners[2])
    rigid = rigid._replace(solid=rigid.solid._replace(corners=face.solid.corners, skin=0 * radius))
    return select(is_face, face, rigid)


def kinds_of(state: State) -> Kinds:
    """Returns the kinds of shape that a query may meet, including those of soft faces."""
    faces = {CAPSULE.number if body.dimension == 1 else FACET for body in state.static.soft.bodies}
    return tuple(sorted(faces.union(state.static.geometries)))


class QueryWorld(NamedTuple):
    """Holds a row for each collider and then for each face of a soft body, and a BVH over those rows."""

    shapes: WorldShape
    body: Array  # a slot, or -1 for a row that queries ignore
    dynamic: Array
    layer: Array
    mask: Array
    order: Array  # the row at each leaf of the BVH
    bvh: BVH


def query_world_of(state: State, sensors: Any = False, hidden: Array | None = None) -> QueryWorld:
    """Builds the `QueryWorld` of one world, without derivatives.

    It leaves out free and broken bodies, those in the mask `hidden`, and sensors unless `sensors` is set.
    """
    state, count = lax.stop_gradient(state.replace(user=None)), len(state.colliders.kind)
    rows, bodies = arange(count + state.static.soft.faces), state.bodies
    shapes, body, order = (
        shapes_of(state, rows),
        owner_of(state, rows),
        jnp.concatenate([state.bvh.order, rows[count:]]),
    )
    colliders = state.colliders if state.soft is None else rows_of(state.colliders, collider_of(state, rows))
    seen = bodies.alive & (bodies.health != Health.BROKEN) & (True if hidden is None else ~hidden)
    seen = take(seen, body) & (colliders.used if has_parts(state) else True) & (sensors | ~colliders.sensor)
    if state.soft is not None:
        seen &= (collider_of(state, rows) >= 0) & ((take(state.soft.proxies.soft, body) >= 0) == (rows >= count))
    seen &= finite((shapes.pose, shapes.solid.size))
    sides = [
        maximum(side * x - reach(shapes.solid.kind, shapes.solid.size, row * -side) - 1e-6 * abs(x), -FAR)
        for side in (1, -1)
        for x, row in zip(shapes.pose.position, rotation_matrix(shapes.pose.orientation), strict=True)
    ]
    boxes = take(jnp.where(seen[:, None], stacked(Vec(sides)), EMPTY), order)
    masks = colliders.collision_layer, colliders.collision_mask
    return QueryWorld(
        shapes,
        jnp.where(seen, body, -1),
        take(bodies.dynamic, body),
        *masks,
        order,
        jax.tree.map(jnp.asarray, build_bvh(jnp, boxes)),
    )


class QueryFilter(NamedTuple):
    """Says which colliders each query may hit, with a row for each query."""

    mask: Array
    layer: Any  # None for a query that every mask lets through
    exclude: Array  # (few,), slots


class QueryChunk(NamedTuple):
    """Holds what a chunk of queries, one to a lane, runs against."""

    geometry: GeometryContext
    query_world: QueryWorld  # of all worlds
    colliders: int  # per world
    nodes: int  # of the BVH, per world
    world: Array  # (lane,), NOWHERE for a lane without a query

    def traverse(
        self,
        query_filter: QueryFilter,
        probe: Probe,
        bound: Callable[[T], Array],
        visit: Callable[[Items, Array, T], T],
        carry: T,
    ) -> T:
        """Traverses the BVH of each lane's world.

        `visit(items, rows, carry)` gets the rows of the `QueryWorld` that the probe meets and the filter passes.
        """
        query_world = self.query_world

        def each(items: Items, carry: T) -> T:
            start, own = take(self.world, items.lane) * self.colliders, rows_of(query_filter, items.lane)
            rows = start + take(query_world.order, start + items.leaf)
            passes = (take(query_world.layer, rows) & own.mask != 0) & (
                own.exclude != take(query_world.body, rows)[:, None]
            ).all(1)
            passes &= True if own.layer is None else take(query_world.mask, rows) & own.layer != 0
            return visit(items._replace(lane=only(passes, items.lane)), rows, carry)

        roots, shift = jnp.where(used(self.world), 0, -1).astype("int32"), self.world * self.nodes
        return traverse_bvh(query_world.bvh, roots, probe, bound, each, carry, shift=shift)


@dataclasses.dataclass(frozen=True)  # JAX refers weakly to a callable parameter, which rules out a tuple
class QueryRunner:
    """Runs queries chunk by chunk, with `function(chunk, queries, blank answers)`."""

    function: Callable[[QueryChunk, Any, Any], Any]
    kinds: Kinds
    assets: Assets

    def __call__(self, blank: T, queries: Any, world: Array, query_worlds: QueryWorld, native: bool) -> T:
        count, geometry, sizes = (
            world.size,
            GeometryContext(self.kinds, self.assets),
            (query_worlds.body.shape[1], query_worlds.bvh.first.shape[1]),
        )
        width = WORD if native else min(ceil_divide(count, WORD) * WORD, _WIDEST)
        query_world = jax.tree.map(lambda x: lax.collapse(x, 0, 2), query_worlds)

        def run(k: Array, answers: T) -> T:
            rows = only(k * width + arange(width) < integer(count), k * width + arange(width))
            chunk = QueryChunk(geometry, query_world, *sizes, only(used(rows), take(world, rows)))
            found = self.function(chunk, *rows_of((queries, answers), rows))
            return jax.tree.map(lambda table, x: put(table, rows, x), answers, found)

        return count_up(ceil_divide(count, width), run, blank) if width else blank

    def template(self, rows: tuple[Any, Any, Array], query_worlds: QueryWorld) -> Template:
        """Describes the call for native compilation, with symbolic sizes.

        A boolean answer with two axes has an entry for each body slot.
        """
        tables, structure = jax.tree.flatten(query_worlds)
        names = ["colliders"] * (len(tables) - 2) + ["nodes"] * 2
        shared = [(x, ("query_worlds", name, *x.shape[2:])) for x, name in zip(tables, names, strict=True)]

        def restore(_: QueryWorld, arrays: Sequence[Array]) -> tuple[QueryRunner, QueryWorld]:
            own = dataclasses.replace(self, assets=TracedAssets(tables=arrays[len(tables) :]))
            return own, jax.tree.unflatten(structure, arrays[: len(tables)])

        shapes = [("slots",) if x.ndim == 2 and x.dtype == bool else x.shape[1:] for x in jax.tree.leaves(rows[0])]
        return Template(
            identity=(name_of(self.function), self.kinds, paths_of((rows, query_worlds))),
            shapes=shapes + [x.shape[1:] for x in jax.tree.leaves(rows[1:])],
            groups=WorldGroups(_GROUP),
            title="a query",
            shared=shared + self.assets.shared(query_worlds.bvh.boxes.dtype),
            restore=restore,
        )


class QueryView(NamedTuple):
    """Holds one world that is ready for queries. Its kinds and assets include those that the queries bring."""

    state: State
    query_world: QueryWorld
    kinds: Kinds
    assets: Assets

    def run(self, function: Callable[[QueryChunk, Any, T], T], queries: Any, blank: T) -> T:
        """Runs `function` on all queries, without derivatives, and pools them across any enclosing `vmap`."""
        return answer(QueryRunner(function, self.kinds, self.assets), blank, queries, self.query_world)

    def convex_shape(self, collider: Array, triangle: Array) -> WorldShape:
        """Returns the shape of each collider, or the given triangle of a mesh, with derivatives."""
        solid, pose = shapes_of(self.state, jnp.maximum(collider, 0))
        return WorldShape(GeometryContext(self.kinds, self.assets).triangle(solid, triangle), pose)
