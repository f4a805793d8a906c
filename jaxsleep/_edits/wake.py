"""Finds and wakes the bodies that an edit affects. They are awake in the returned state, before any step."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.config import Hooks
from jaxsleep._base.constants import FAR, TOUCH_MOST
from jaxsleep._collision.dynamic_bvh import search
from jaxsleep._collision.filters import filters, may_pair, senses
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.kinds import is_plane, reach, width
from jaxsleep._geometry.support import ShapePair, Solid, least_gap
from jaxsleep._pipeline.features import features_of
from jaxsleep._pipeline.template import state_template
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.lists import Rows, when
from jaxsleep._runtime.math import (
    Pose,
    Vec,
    columns,
    compose,
    conjugate,
    maximum,
    minimum,
    rotation_matrix,
    select,
    stacked,
    unit,
)
from jaxsleep._runtime.pool import Mode, Pool
from jaxsleep._runtime.primitives.pooled import pooled
from jaxsleep._runtime.primitives.template import Template
from jaxsleep._sleep.islands import touched_by, whole_islands
from jaxsleep._state.active import owners, pairs_of, per_part
from jaxsleep._state.bodies import Bodies
from jaxsleep._state.manifold import touch_margin
from jaxsleep._state.state import State, batch_shape, flattened, has_parts, pool_of, stepped_part, with_bodies

_FEW = 8  # bodies; comparing each slot with so few labels beats a scatter and a gather


def slots_mask(bodies: Bodies, rows: Array) -> Array:
    """Converts a list of slots to a mask over all slots."""
    return put(jnp.zeros_like(bodies.alive), rows, True)


def islands_of(bodies: Bodies, rows: Array) -> Array:
    """Returns a mask of all bodies in the islands of these slots, for one world."""
    label = take(bodies.island, rows)
    label = only(used(rows) & (label >= 0), label)
    if len(rows) <= _FEW:
        return (bodies.island[None] == label[:, None]).any(0)
    return (bodies.island >= 0) & take(slots_mask(bodies, label), bodies.island)


def _box(body: Any) -> Groups:
    """Computes a collider's AABB, enlarged by the largest touching margin."""
    rotation = rotation_matrix(unit(body.orientation))
    sides = [
        side * body.position[i] - reach(body.kind, body.size, rotation[i] * -side) for side in (1, -1) for i in range(3)
    ]
    return {"lane": {"box": Vec(maximum(bound - TOUCH_MOST, -FAR) for bound in sides)}}


def _may_touch(sides: Any) -> Groups:
    """Tests two colliders conservatively, by SAT on their bounding boxes.

    A near miss within the box around a cylinder or the like counts as touching.
    """
    solids = [Solid(kind, size, kind) for kind, size in zip(sides.kind, sides.size, strict=True)]
    both = [(solid, Pose(x, unit(q))) for solid, x, q in zip(solids, sides.position, sides.orientation, strict=True)]
    (first, a), (second, b) = select(is_plane(sides.kind[1]), both[::-1], both)
    margin, rotation = touch_margin(minimum(*map(width, sides.kind, sides.size))), compose(conjugate(a[1]), b[1])
    shapes = ShapePair(first, second, rotation_matrix(rotation), a.inside(b.position), margin)
    return {"lane": {"touching": least_gap(shapes, 0 * shapes.center) <= margin}}


def _touching_now(worlds: State, pool: Pool, placed: Array, found: Array) -> Array:
    """Marks in `found` the bodies that may touch a `placed` one at the present poses, by searching the BVH."""
    colliders = worlds.colliders

    def shapes_at(rows: Array) -> dict[str, Array]:
        poses = worlds.bodies.rows(owners(pool, colliders, rows), "position", "orientation")
        if has_parts(worlds):
            body, part = (Pose(*map(columns, x.values())) for x in (poses, colliders.rows(rows, *poses)))
            poses = dict(
                zip(poses, map(stacked, body._replace(orientation=unit(body.orientation)).then(part)), strict=True)
            )
        return poses | colliders.rows(rows, "kind", "size")

    def test(own: Array, other: Array, found: Array) -> Array:
        ends = jnp.stack([own, other])
        both = filters(worlds, pool, ends)
        touching = pool.lanes(_may_touch, sides=shapes_at(ends))["touching"] & may_pair(worlds, both) & ~senses(both)
        touching &= take(colliders.used, other) if has_parts(worlds) else True
        return put(found, only(touching, owners(pool, colliders, other)), True)

    def look(rows: Array, found: Array) -> Array:
        return search(pool, worlds.bvh, rows, pool.lanes(_box, body=shapes_at(rows))["box"], test, found)

    placed = per_part(pool, colliders, placed) & (colliders.used if has_parts(worlds) else True)
    return Rows.of(placed, pool.width).fold(look, found)


def _find_neighbours(state: State, masks: tuple[Array, Any, Any], mode: Mode) -> tuple[State, Any]:
    """Marks the islands to wake in the first of the masks. The other two are those of a `PendingWake`."""
    (blank, changed, placed), worlds, pool = masks, flattened(state), pool_of(state, mode)
    edited = sum(mask.reshape(-1).astype("int8") for mask in (changed, placed) if mask is not None) > 0

    def find(found: Array) -> Array:
        if changed is not None:
            mask = changed.reshape(-1)
            found = touched_by(worlds, pool, features_of(state), pairs_of(worlds, pool, mask), mask)
        if placed is not None:
            found = _touching_now(worlds, pool, placed.reshape(-1), found)
        return whole_islands(pool, worlds.bodies.island, found & worlds.bodies.mobile)

    return state, (when(jnp.any(edited), find, blank.reshape(-1)).reshape(blank.shape), changed, placed)


def _template(state: State, masks: Any, modes: Any) -> Template:
    return state_template("", state, masks, jax.tree.map(lambda _: state.bodies.awake, masks), modes)


class PendingWake(NamedTuple):
    """Holds an edited state, and masks of the slots whose neighbours must still wake."""

    state: State
    changed: Array | None  # (body,), wake what touched these in the last step
    placed: Array | None  # (body,), wake what touches these now


def disturbance(state: State, changed: Array | None, placed: Array | None) -> PendingWake:
    """Makes a `PendingWake` from lists of slots."""
    return PendingWake(state, *(None if rows is None else slots_mask(state.bodies, rows) for rows in (changed, placed)))


def with_woken(state: State, mask: Array) -> State:
    """Wakes the mobile bodies in a mask."""
    return with_bodies(state, awake=state.bodies.awake | (mask & state.bodies.mobile))


@jax.jit
def _wake_neighbours(edit: PendingWake) -> State:
    static = dataclasses.replace(edit.state.static, geometries=(), assets=Assets(), hooks=Hooks())
    state = lax.stop_gradient(stepped_part(dataclasses.replace(edit.state, static=static)))
    masks = jnp.zeros_like(state.bodies.alive), edit.changed, edit.placed
    return with_woken(edit.state, pooled(_find_neighbours, _template, len(batch_shape(state)), state, masks)[1][0])


def wake_neighbours(edit: PendingWake) -> State:
    """Wakes the islands that touched the changed bodies, or that touch the placed ones now.

    It is compiled apart from the edits, so that they share it when they are called outside `jit`.
    """
    return edit.state if edit.changed is None and edit.placed is None else _wake_neighbours(edit)
