"""The colliders of a world as a query sees them, and the loops that every query shares.

Bodies may have been moved since the broad phase last looked, so each call makes boxes of its own, in that tree's order.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._collision.placing import Part, parts_at
from jaxsleep._constants import FAR
from jaxsleep._flags import Health
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.hierarchy import EMPTY, Items, Probe, group_boxes, rows_of, walk_tree
from jaxsleep._geometry.kinds import reach
from jaxsleep._geometry.support import Kinds, Kit, Solid
from jaxsleep._math import Pose, Vec, finite, maximum, rotation_matrix, stacked, unit, unstacked
from jaxsleep._pool.access import only, take, used
from jaxsleep._pool.lists import WORD, arange, ceil_divide
from jaxsleep._pool.questions import answer
from jaxsleep._state import State, has_parts

T = TypeVar("T")

_CPU_LANES, _ACCELERATOR_LANES = 112, 16384


class Shaped(NamedTuple):
    """A shape in the world frame."""

    solid: Solid
    pose: Pose


def placed(part: Part, position: Vec, orientation: Vec) -> Shaped:
    return Shaped(part.solid, Pose(position, unit(orientation)).then(part.pose))


def owner_of(state: State, colliders: Array) -> Array:
    return take(state.colliders.body, colliders) if has_parts(state) else colliders


def shapes_of(state: State, colliders: Array) -> Shaped:
    pose = state.bodies.rows(owner_of(state, colliders), "position", "orientation").values()
    return placed(parts_at(state.colliders, colliders), *map(unstacked, pose))


class Sight(NamedTuple):
    """A row for each collider, but for `boxes`."""

    shapes: Shaped
    body: Array  # -1 for one that cannot be seen
    dynamic: Array
    layer: Array
    mask: Array
    order: Array
    boxes: Array  # (node, FAN, 6)


def sight_of(state: State, sensors: Any = False, hidden: Array | None = None) -> Sight:
    state, rows = lax.stop_gradient(state.replace(user=None)), arange(len(state.colliders.kind))
    bodies, colliders, shapes, body = state.bodies, state.colliders, shapes_of(state, rows), owner_of(state, rows)
    seen = bodies.alive & (bodies.health != Health.BROKEN) & (True if hidden is None else ~hidden)
    seen = seen if state.soft is None else seen & (state.soft.pieces.soft < 0)
    seen = take(seen, body) & (colliders.used if has_parts(state) else True) & (sensors | ~colliders.sensor)
    seen &= finite((shapes.pose, shapes.solid.size))
    sides = [
        maximum(side * x - reach(shapes.solid.kind, shapes.solid.size, row * -side) - 1e-6 * abs(x), -FAR)
        for side in (1, -1)
        for x, row in zip(shapes.pose.position, rotation_matrix(shapes.pose.orientation), strict=True)
    ]
    boxes = take(jnp.where(seen[:, None], stacked(Vec(sides)), EMPTY), state.tree.order)
    masks = colliders.collision_layer, colliders.collision_mask
    return Sight(
        shapes,
        jnp.where(seen, body, -1),
        take(bodies.dynamic, body),
        *masks,
        state.tree.order,
        group_boxes(jnp, boxes).boxes,
    )


class Filter(NamedTuple):
    """A row for each question."""

    mask: Array
    layer: Any  # None for a question that every mask lets through
    exclude: Array  # (few,), slots


class Chunk(NamedTuple):
    """Some questions, one to a lane, and what they are asked of."""

    kit: Kit
    sight: Sight  # of all worlds
    colliders: int  # per world
    world: Array  # nowhere for a lane without a question

    def walk(
        self,
        wanted: Filter,
        probe: Probe,
        bound: Callable[[T], Array],
        visit: Callable[[Items, Array, T], T],
        carry: T,
    ) -> T:
        """`visit(items, colliders, carry)` gets the rows of the `sight` that the probe meets and the filter passes."""
        sight, tree = self.sight, group_boxes(np, np.zeros((self.colliders, 6)))

        def each(items: Items, carry: T) -> T:
            start, own = take(self.world, items.lane) * self.colliders, rows_of(wanted, items.lane)
            rows = start + take(sight.order, start + items.leaf)
            passes = (take(sight.layer, rows) & own.mask != 0) & (own.exclude != take(sight.body, rows)[:, None]).all(1)
            passes &= True if own.layer is None else take(sight.mask, rows) & own.layer != 0
            return visit(items._replace(lane=only(passes, items.lane)), rows, carry)

        roots, shift = jnp.where(used(self.world), 0, -1).astype("int32"), self.world * len(tree.boxes)
        return walk_tree(self.kit.cpu, tree._replace(boxes=sight.boxes), roots, probe, bound, each, carry, shift=shift)


@dataclasses.dataclass(frozen=True)  # JAX refers weakly to a callable parameter, which rules out a tuple
class Asker:
    """Answers questions with `function(chunk, questions, blank answers)`."""

    function: Callable[[Chunk, Any, Any], Any]
    kinds: Kinds
    assets: Assets
    colliders: int

    def __call__(self, blank: T, questions: Any, world: Array, sight: Sight, cpu: bool) -> T:
        count, kit = len(world), Kit(self.kinds, self.assets, cpu)
        width = min(ceil_divide(count, WORD) * WORD, _CPU_LANES if cpu else _ACCELERATOR_LANES)
        rows = arange(ceil_divide(count, width) * width).reshape(-1, width)

        def run(rows: Array) -> T:
            chunk = Chunk(kit, sight, self.colliders, only(rows < count, take(world, rows)))
            return self.function(chunk, *rows_of((questions, blank), rows))

        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], lax.map(run, rows)) if count else blank


class View(NamedTuple):
    """One world, ready for questions. The kinds and assets include those that the questions bring."""

    state: State
    sight: Sight
    kinds: Kinds
    assets: Assets

    def ask(self, function: Callable[[Chunk, Any, T], T], questions: Any, blank: T) -> T:
        return answer(Asker(function, self.kinds, self.assets, len(self.sight.body)), blank, questions, self.sight)

    def piece(self, collider: Array, triangle: Array) -> Shaped:
        """With derivatives."""
        solid, pose = shapes_of(self.state, jnp.maximum(collider, 0))
        return Shaped(Kit(self.kinds, self.assets, False).triangle(solid, triangle), pose)
