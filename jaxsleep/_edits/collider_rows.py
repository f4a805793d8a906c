"""Writes the shapes and surfaces of bodies into the collider table of one world."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._edits.body_rows import ShapeProperties, collider_columns, differs, shape_properties
from jaxsleep._edits.shape_rows import complete_parts
from jaxsleep._geometry.bvh import EMPTY
from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._runtime.access import NOWHERE, only, put, take, used
from jaxsleep._runtime.lists import arange, ranks
from jaxsleep._runtime.math import any_of
from jaxsleep._state.arguments import Values
from jaxsleep._state.bodies import SURFACE
from jaxsleep._state.state import State, has_parts


class ColliderUpdate(NamedTuple):
    """Holds a state whose colliders were written, and what `write_bodies` needs to finish the edit."""

    state: State
    changes: dict[str, Array]  # (body,), whether "shape" and each surface keyword that was written changed
    properties: ShapeProperties | None = None  # only if the shape was written


def write_columns(state: State, rows: Array, values: Values) -> State:
    """Scatters values into these rows of the collider table."""
    colliders = state.colliders
    return state.replace(
        colliders=colliders.replace(**{n: put(vars(colliders)[n], rows, x) for n, x in values.items()})
    )


def owner_indices(state: State, rows: Array) -> Array:
    """Returns, for each collider, the index of its body within `rows`, or `NOWHERE`."""
    places = put(jnp.full(len(state.bodies.alive), NOWHERE, "int32"), rows, arange(len(rows)))
    return only(state.colliders.used, take(places, state.colliders.body)) if has_parts(state) else places


def _any_part(mine: Array, flags: Array, count: int) -> Array:
    return put(jnp.zeros(count, bool), only(flags, mine), True)


def holds_scenery(state: State, rows: Array) -> Array:
    """Returns whether each of these bodies has a collider with a scenery shape."""
    if not has_parts(state):
        return is_scenery(take(state.colliders.kind, rows))
    return _any_part(owner_indices(state, rows), is_scenery(state.colliders.kind), len(rows))


def release_colliders(state: State, colliders: Array) -> State:
    """Frees colliders. Emptying their AABBs invalidates their pairs at once, and the next step frees those."""
    state = state.replace(bvh=state.bvh.replace(paired_box=put(state.bvh.paired_box, colliders, EMPTY)))
    return write_columns(state, colliders, {"used": False}) if has_parts(state) else state


def lowest_free(free: Array, wanted: Array) -> Array:
    """Allocates the lowest free row to each set flag of `wanted`. The rest get `NOWHERE`, as do flags left over."""
    rows = put(jnp.full(wanted.size, NOWHERE, "int32"), only(free, ranks(free)[0]), arange(len(free)))
    return only(wanted, take(rows, ranks(wanted.ravel())[0]).reshape(wanted.shape))


def spare_colliders(state: State) -> Array:
    """Returns a mask of the unused colliders, except those reserved for the first part of each slot."""
    return ~state.colliders.used & (arange(len(state.colliders.used)) >= len(state.bodies.alive))


def _assign_colliders(state: State, rows: Array, wanted: Array) -> Array:
    """Assigns a collider to each (body, part): the one that has its number now, or else a spare one."""
    (count, parts), mine, number = wanted.shape, owner_indices(state, rows), state.colliders.number
    kept = only(used(mine) & (number < parts), mine * parts + number)
    places = put(jnp.full(wanted.size, NOWHERE, "int32"), kept, arange(len(mine))).reshape(count, parts)
    places, wanted = places.at[:, 0].set(rows), wanted & used(rows)[:, None]
    return only(wanted, jnp.minimum(places, lowest_free(spare_colliders(state), wanted & ~used(places))))


def has_room(state: State, rows: Array, given: Values) -> Array:
    """Returns whether each body finds enough colliders for the parts of its new shape."""
    if "parts" not in given or given["parts"]["kind"].shape[1] == 1:
        return jnp.ones(len(rows), bool)
    wanted = given["parts"]["used"]
    return (used(_assign_colliders(state, rows, wanted)) | ~wanted).all(1) | ~used(rows)


def _write_parts(state: State, rows: Array, old: Values, given: Values) -> ColliderUpdate:
    """Replaces all parts of these bodies, and frees the colliders that are left over."""
    new = collider_columns(jnp, complete_parts(given["parts"]), old, given)
    places, mine = _assign_colliders(state, rows, new["used"]), owner_indices(state, rows)
    leaves = used(mine) & ~put(jnp.zeros(len(mine), bool), places, True)

    def column_differs(name: str, x: Array) -> Array:
        before = take(vars(state.colliders)[name], places)
        changed = abs(x - before) > 1e-6 * before if name == "weight" else x != before
        return (used(places) & changed.any(tuple(range(2, x.ndim)))).any(1)

    changed = any_of([_any_part(mine, leaves, len(rows)), *(column_differs(name, x) for name, x in new.items())])
    # A model's body keeps the contacts of its file when it changes shape, but a new body in its slot does not.
    geoms = {"geom": jnp.where(take(state.colliders.used, places), take(state.colliders.geom, places), 0)}
    state = release_colliders(state, only(leaves, arange(len(mine))))
    state = write_columns(state, places, new | {"body": jnp.broadcast_to(rows[:, None], places.shape)} | geoms)
    return ColliderUpdate(state, {"shape": changed}, shape_properties(jnp, state.static.assets, new))


def write_colliders(state: State, rows: Array, old: Values, given: Values) -> ColliderUpdate:
    """Writes the given shapes and surface keywords to the colliders of these bodies.

    A surface keyword goes to all parts of a body, except new parts that override it.
    """
    values = {name: given[name] for name in SURFACE if name in given}
    if not has_parts(state):
        shape = {name: given["parts"][name][:, 0] for name in ("kind", "size")} if "parts" in given else {}
        changes = {name: differs(x, take(vars(state.colliders)[name], rows)) for name, x in (values | shape).items()}
        if shape:
            changes["shape"] = changes.pop("kind") | changes.pop("size")
        properties = shape_properties(jnp, state.static.assets, given["parts"]) if shape else None
        return ColliderUpdate(write_columns(state, rows, values | shape), changes, properties)
    if "parts" in given:
        return _write_parts(state, rows, old, given)
    if not values:
        return ColliderUpdate(state, {})
    mine = owner_indices(state, rows)
    values = {name: take(jnp.asarray(x), mine) for name, x in values.items()}
    changes = {name: _any_part(mine, x != vars(state.colliders)[name], len(rows)) for name, x in values.items()}
    return ColliderUpdate(write_columns(state, only(used(mine), arange(len(mine))), values), changes)
