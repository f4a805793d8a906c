"""The colliders of a world as a query sees them, and the loops that every query shares.

Bodies may have been moved since the broad phase last looked, so each call makes boxes of its own, in that tree's order.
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
from jaxsleep._geometry.bvh import BVH, EMPTY, Items, Probe, group_boxes, rows_of, traverse_bvh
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
_GROUP = 128  # questions that are worth a thread


class Shaped(NamedTuple):
    """A shape in the world frame."""

    solid: Solid
    pose: Pose


def placed(part: PosedShape, position: Vec, orientation: Vec) -> Shaped:
    return Shaped(part.solid, Pose(position, unit(orientation)).then(part.pose))


def _face_rows(state: State, rows: Array) -> tuple[Array, Array]:
    """Whether each row of a `QueryWorld` is the face of a soft body, and its (corner, lane) particles."""
    face = rows - len(state.colliders.kind)
    return face >= 0, take(state.soft.facets.particles, face).T


def collider_of(state: State, rows: Array) -> Array:
    """That of a face is the box around its piece."""
    if state.soft is None:
        return rows
    is_face, corners = _face_rows(state, rows)
    return jnp.where(is_face, take(state.soft.particles.piece, corners[0]), rows)


def owner_of(state: State, rows: Array) -> Array:
    return take(state.colliders.body, collider_of(state, rows)) if has_parts(state) else collider_of(state, rows)


def rigid_shapes_of(state: State, colliders: Array) -> Shaped:
    pose = state.bodies.rows(owner_of(state, colliders), "position", "orientation").values()
    return placed(parts_at(state.colliders, colliders), *map(unstacked, pose))


def _face_shape(corners: Vec, radius: Scalar, is_segment: Scalar) -> Shaped:
    """A segment is a capsule. A triangle is a facet in the plane z = 0 of its frame."""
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
    return Shaped(Solid(kind, size, jnp.full_like(radius, -1, "int32"), Vec([*own, *own]), radius), pose)


def shapes_of(state: State, rows: Array) -> Shaped:
    """Of rows of a `QueryWorld`."""
    rigid = rigid_shapes_of(state, collider_of(state, rows))
    if state.soft is None:
        return rigid
    (is_face, corners), soft = _face_rows(state, rows), state.soft
    radius = take(soft.materials.radius, take(soft.particles.soft, corners[0]))
    face = _face_shape(Vec(map(unstacked, take(soft.particles.position, corners))), radius, corners[0] == corners[2])
    rigid = rigid._replace(solid=rigid.solid._replace(corners=face.solid.corners, skin=0 * radius))
    return select(is_face, face, rigid)


def kinds_of(state: State) -> Kinds:
    """Those that a query may meet."""
    faces = {CAPSULE.number if body.dimension == 1 else FACET for body in state.static.soft.bodies}
    return tuple(sorted(faces.union(state.static.geometries)))


class QueryWorld(NamedTuple):
    """A row for each collider, and then for each face of a soft body; but for the `tree`."""

    shapes: Shaped
    body: Array  # -1 for one that cannot be seen
    dynamic: Array
    layer: Array
    mask: Array
    order: Array
    bvh: BVH


def query_world_of(state: State, sensors: Any = False, hidden: Array | None = None) -> QueryWorld:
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
        jax.tree.map(jnp.asarray, group_boxes(jnp, boxes)),
    )


class Filter(NamedTuple):
    """A row for each question."""

    mask: Array
    layer: Any  # None for a question that every mask lets through
    exclude: Array  # (few,), slots


class Chunk(NamedTuple):
    """Some questions, one to a lane, and what they are asked of."""

    geometry: GeometryContext
    query_world: QueryWorld  # of all worlds
    colliders: int  # per world
    nodes: int  # of the tree, per world
    world: Array  # nowhere for a lane without a question

    def walk(
        self,
        wanted: Filter,
        probe: Probe,
        bound: Callable[[T], Array],
        visit: Callable[[Items, Array, T], T],
        carry: T,
    ) -> T:
        """`visit(items, colliders, carry)` gets the rows of the `query_world` that the probe meets and the filter passes."""
        query_world = self.query_world

        def each(items: Items, carry: T) -> T:
            start, own = take(self.world, items.lane) * self.colliders, rows_of(wanted, items.lane)
            rows = start + take(query_world.order, start + items.leaf)
            passes = (take(query_world.layer, rows) & own.mask != 0) & (
                own.exclude != take(query_world.body, rows)[:, None]
            ).all(1)
            passes &= True if own.layer is None else take(query_world.mask, rows) & own.layer != 0
            return visit(items._replace(lane=only(passes, items.lane)), rows, carry)

        roots, shift = jnp.where(used(self.world), 0, -1).astype("int32"), self.world * self.nodes
        return traverse_bvh(query_world.bvh, roots, probe, bound, each, carry, shift=shift)


@dataclasses.dataclass(frozen=True)  # JAX refers weakly to a callable parameter, which rules out a tuple
class Asker:
    """Answers questions with `function(chunk, questions, blank answers)`."""

    function: Callable[[Chunk, Any, Any], Any]
    kinds: Kinds
    assets: Assets

    def __call__(self, blank: T, questions: Any, world: Array, query_worlds: QueryWorld, native: bool) -> T:
        count, geometry, sizes = (
            world.size,
            GeometryContext(self.kinds, self.assets),
            (query_worlds.body.shape[1], query_worlds.bvh.first.shape[1]),
        )
        width = WORD if native else min(ceil_divide(count, WORD) * WORD, _WIDEST)
        query_world = jax.tree.map(lambda x: lax.collapse(x, 0, 2), query_worlds)

        def run(k: Array, answers: T) -> T:
            rows = only(k * width + arange(width) < integer(count), k * width + arange(width))
            chunk = Chunk(geometry, query_world, *sizes, only(used(rows), take(world, rows)))
            found = self.function(chunk, *rows_of((questions, answers), rows))
            return jax.tree.map(lambda table, x: put(table, rows, x), answers, found)

        return count_up(ceil_divide(count, width), run, blank) if width else blank

    def template(self, rows: tuple[Any, Any, Array], query_worlds: QueryWorld) -> Template:
        """An answer may have an entry for each body."""
        tables, structure = jax.tree.flatten(query_worlds)
        names = ["colliders"] * (len(tables) - 2) + ["nodes"] * 2
        shared = [(x, ("query_worlds", name, *x.shape[2:])) for x, name in zip(tables, names, strict=True)]

        def restore(_: QueryWorld, arrays: Sequence[Array]) -> tuple[Asker, QueryWorld]:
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
    """One world, ready for questions. The kinds and assets include those that the questions bring."""

    state: State
    query_world: QueryWorld
    kinds: Kinds
    assets: Assets

    def ask(self, function: Callable[[Chunk, Any, T], T], questions: Any, blank: T) -> T:
        return answer(Asker(function, self.kinds, self.assets), blank, questions, self.query_world)

    def piece(self, collider: Array, triangle: Array) -> Shaped:
        """With derivatives."""
        solid, pose = shapes_of(self.state, jnp.maximum(collider, 0))
        return Shaped(GeometryContext(self.kinds, self.assets).triangle(solid, triangle), pose)
