"""Defines the public functions that cast rays and shapes, and test overlaps."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxsleep._base.rules import VECTOR, Rule
from jaxsleep._collision.collider_poses import SHAPE, PosedShape
from jaxsleep._edits.shape_rows import complete_parts, read_shape
from jaxsleep._edits.wake import slots_mask
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.bvh import rows_of
from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._geometry.ray_intervals import Ray
from jaxsleep._queries.closest_points import tolerance_of
from jaxsleep._queries.query_world import (
    QueryFilter,
    QueryView,
    WorldShape,
    collider_of,
    kinds_of,
    owner_of,
    place_part,
    query_world_of,
)
from jaxsleep._queries.ray_cast import RayHit, trace_rays
from jaxsleep._queries.shape_cast import SweepQuery, overlapping, sweep_shapes
from jaxsleep._runtime.access import NOWHERE, only, take
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import Vec, finite, nonzero, select, stacked, unit, unstacked
from jaxsleep._state.arguments import RULES, Reader, Values, is_traced
from jaxsleep._state.batch import each_world
from jaxsleep._state.handles import Body, look_up, select_bodies
from jaxsleep._state.state import State, check_state, has_parts, with_user

EVERY_LAYER = 2**32 - 1
_FEW = 8  # excluded bodies that each query lists; more than this are hidden from the BVH instead
_RULES = {
    "origin": VECTOR,
    "position": VECTOR,
    "orientation": RULES["orientation"],
    "direction": Rule((3,), "finite and not zero", lambda x: (x != 0).any(-1)),
}


class Hit(struct.PyTreeNode):
    """Describes the first hit of a cast.

    For a miss the distance is `max_distance`, the body's index is -1, and the rest is zero.
    """

    hit: Array
    distance: Array  # m
    point: Array  # (3,), m, on the body
    normal: Array  # (3,), out of the body
    body: Body
    part: Array  # its number within the body


class _QuerySignature(NamedTuple):
    """Holds the static arguments of a query, which key its compilation."""

    function: Any
    shape: tuple[int, ...]
    kinds: tuple[int, ...]
    assets: Assets


@functools.partial(jax.jit, static_argnums=0)
def _run(signature: _QuerySignature, state: State, given: Values, exclude: Body, sensors: Array) -> Any:
    def in_world(state: State) -> Any:
        slots = only(look_up(state, exclude)[0], exclude.index)
        few, count = len(slots) <= _FEW, math.prod(signature.shape)
        query_world = query_world_of(state, sensors, None if few else slots_mask(state.bodies, slots))
        listed = (
            jnp.pad(slots, (0, _FEW - len(slots)), constant_values=NOWHERE) if few else jnp.full(_FEW, NOWHERE, "int32")
        )
        query_filter = QueryFilter(given["collision_mask"], None, jnp.tile(listed[None], (count, 1)))
        result = signature.function(
            QueryView(state, query_world, signature.kinds, signature.assets), given, query_filter
        )
        return jax.tree.map(lambda x: x.reshape(signature.shape + x.shape[1:]), result)

    return each_world(in_world, state)


def _read_shape(state: State, reader: Reader, shape: Any) -> tuple[Values, tuple[int, ...], Assets]:
    """Parses a query's shape, and returns it with the kinds and assets to compile for.

    A query may bring kinds of shape and hulls that the scene lacks.
    """
    assets = {asset: i for i, asset in enumerate(state.static.assets.items)}
    given = read_shape(reader, shape, lambda asset: assets.setdefault(asset, len(assets)))
    kinds, wants = set(kinds_of(state)), "convex, or a list of convex Colliders"
    if (index := given.get("shape_index")) is not None:
        count, table = state.shapes["kind"].shape[-2], state.shapes["kind"]
        if not count:
            raise ValueError(f"shape of {reader.describe(0)} is an integer, but Scene.add_shape registered no shapes")
        reader.require("shape", index, (index >= 0) & (index < count), f"one of the {count} integers from add_shape")
        if not is_traced((index, table)) and table.ndim == 2:
            reader.require("shape", index, ~is_scenery(np.asarray(table)[index]).any(1), wants)
    elif is_scenery(given["parts"]["kind"]).any():
        raise ValueError(f"shape of {reader.describe(0)} must be {wants}, got {shape!r}")
    else:
        kinds |= set(np.unique(given["parts"]["kind"]).tolist())
    return given, tuple(sorted(kinds)), Assets(tuple(assets))


def _run_query(function: Any, what: str, state: State, exclude: Any, sensors: Any, **arguments: Any) -> Any:
    """Checks and broadcasts the arguments of a public query, and runs `function` on them in every world."""
    check_state(state)
    reader = Reader(state.dt.dtype, None, lambda _: f"the {what}")
    leads = {
        name: reader.array(name, x).shape[: -1 if name in _RULES else None]
        for name, x in arguments.items()
        if name != "shape"
    }
    try:
        lead = np.broadcast_shapes(*leads.values())
    except ValueError:
        raise ValueError(f"the arguments of the {what}s must broadcast, but have the leading shapes {leads}") from None
    reader = reader._replace(bodies=lead, describe=lambda row: f"{what} {row}" if lead else f"the {what}")
    given = {name: reader.numbers(name, x, _RULES[name]) for name, x in arguments.items() if name in _RULES}
    given["collision_mask"] = reader.bits("collision_mask", arguments["collision_mask"])
    if "max_distance" in arguments:
        given["max_distance"] = limit = reader.rows(
            "max_distance", reader.floats("max_distance", arguments["max_distance"])
        )
        reader.require("max_distance", limit, limit >= 0, "zero or more")
    kinds, assets = kinds_of(state), state.static.assets
    if "shape" in arguments:
        shape_values, kinds, assets = _read_shape(state, reader, arguments["shape"])
        given |= shape_values
    excluded = select_bodies(state, [] if exclude is None else exclude).handle
    sensors = reader._replace(bodies=()).flags("sensors", sensors)[0]
    return _run(_QuerySignature(function, lead, kinds, assets), with_user(state, None), given, excluded, sensors)


def _hit(state: State, ray_hit: RayHit, limit: Array) -> Hit:
    hit, body = ray_hit.collider >= 0, owner_of(state, ray_hit.collider)
    part = take(state.colliders.number, collider_of(state, ray_hit.collider)) if has_parts(state) else 0 * body
    handle = Body(jnp.where(hit, body, -1), jnp.where(hit, take(state.bodies.generation, body), 0))
    distance = jnp.where(hit, ray_hit.distance, limit)
    return Hit(hit, distance, stacked(ray_hit.point), stacked(ray_hit.normal), handle, jnp.where(hit, part, 0))


def _cast_rays(view: QueryView, given: Values, query_filter: QueryFilter) -> Hit:
    ray = Ray(unstacked(given["origin"]), unit(unstacked(given["direction"])))
    limit = jnp.where(finite(ray) & nonzero(ray.direction), given["max_distance"], -1)
    return _hit(view.state, trace_rays(view, ray, limit, query_filter), given["max_distance"])


def cast_ray(
    state: State,
    origin: Any,
    direction: Any,
    max_distance: Any = math.inf,
    *,
    collision_mask: Any = EVERY_LAYER,
    exclude: Any = None,
    sensors: Any = False,
) -> Hit:
    """Finds the first body along a ray: `hit`, `distance` in metres, `point`, `normal`, `body` (a handle) and `part`.

    Arrays of rays broadcast. `direction` may have any length. The ray sees colliders with a layer in `collision_mask`,
    but not the bodies in `exclude`, and sensors only if asked. One that starts inside a shape hits it at distance 0.
    For a miss, `distance` is `max_distance`.
    """
    given = {"origin": origin, "direction": direction, "max_distance": max_distance, "collision_mask": collision_mask}
    return _run_query(_cast_rays, "ray", state, exclude, sensors, **given)


def _each_part(view: QueryView, given: Values) -> tuple[WorldShape, Array, Array]:
    """Flattens the parts of all query shapes, and returns them with the query of each and whether it is valid."""
    parts, known = given.get("parts"), jnp.bool_(True)
    if parts is None:
        index = given["shape_index"]
        parts, known = (
            rows_of(view.state.shapes, index),
            ((index >= 0) & (index < len(view.state.shapes["kind"])))[:, None],
        )
    parts = jax.tree.map(jnp.asarray, complete_parts(parts))
    query = jnp.repeat(arange(len(parts["kind"])), parts["kind"].shape[1])
    part = PosedShape.of({name: unstacked(parts[name].reshape(-1, *parts[name].shape[2:])) for name in SHAPE})
    world_shape = place_part(part, *(unstacked(take(given[name], query)) for name in ("position", "orientation")))
    return world_shape, query, (known & parts["used"] & ~is_scenery(parts["kind"])).ravel() & finite(world_shape.pose)


def _cast_shapes(view: QueryView, given: Values, query_filter: QueryFilter) -> Hit:
    (world_shape, query, counts), limit = _each_part(view, given), given["max_distance"]
    direction, slack = unit(unstacked(take(given["direction"], query))), tolerance_of(world_shape.solid)
    reach = jnp.where(counts & finite(direction) & nonzero(direction), take(limit, query), -1)
    cast = SweepQuery(world_shape, direction, 0 * slack, Vec([-slack] * 2))
    ray_hit = sweep_shapes(view, cast, reach, rows_of(query_filter, query)).ray_hit
    distances = select(ray_hit.collider >= 0, ray_hit.distance, jnp.inf).reshape(
        len(limit), len(query) // max(len(limit), 1) or 1
    )
    first = arange(len(limit)) * distances.shape[1] + distances.argmin(1).astype("int32")
    return _hit(view.state, rows_of(ray_hit, first), limit)


def cast_shape(
    state: State,
    shape: Any,
    position: Any,
    direction: Any,
    max_distance: Any = math.inf,
    *,
    orientation: Any = (1, 0, 0, 0),
    collision_mask: Any = EVERY_LAYER,
    exclude: Any = None,
    sensors: Any = False,
) -> Hit:
    """Sweeps a convex or compound shape from `position` without turning it, and is otherwise like `cast_ray`.

    `distance` is how far it gets. A shape that overlaps a body at the start hits it at distance 0, but one that only
    touches it is free to move along it or away.
    """
    given = {"shape": shape, "position": position, "orientation": orientation, "collision_mask": collision_mask}
    return _run_query(
        _cast_shapes, "cast", state, exclude, sensors, **given, direction=direction, max_distance=max_distance
    )


def _overlap(view: QueryView, given: Values, query_filter: QueryFilter) -> Array:
    world_shape, query, counts = _each_part(view, given)
    found = overlapping(view, world_shape, rows_of(query_filter, query)) & counts[:, None]
    return jnp.zeros((len(query_filter.mask), found.shape[1]), bool).at[query].max(found)


def overlap(
    state: State,
    shape: Any,
    position: Any,
    *,
    orientation: Any = (1, 0, 0, 0),
    collision_mask: Any = EVERY_LAYER,
    exclude: Any = None,
    sensors: Any = False,
) -> Array:
    """Returns a mask of the slots whose bodies overlap a convex or compound shape.

    The keywords are those of `cast_shape`.
    """
    given = {"shape": shape, "position": position, "orientation": orientation, "collision_mask": collision_mask}
    return _run_query(_overlap, "overlap", state, exclude, sensors, **given)
