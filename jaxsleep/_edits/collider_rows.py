"""Writes the shapes and surfaces of bodies into the collider table of one world."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._edits.body_rows import BodyForm, collider_columns, differs, form_of
from jaxsleep._edits.shape_rows import completed
from jaxsleep._geometry.bvh import EMPTY
from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._runtime.access import NOWHERE, only, put, take, used
from jaxsleep._runtime.lists import arange, ranks
from jaxsleep._runtime.math import any_of
from jaxsleep._state.arguments import Values
from jaxsleep._state.bodies import SURFACE
from jaxsleep._state.state import State, has_parts


class Refit(NamedTuple):
    state: State
    changes: dict[str, Array]  # for "shape" and each surface keyword that was written, whether it differs, by body
    form: BodyForm | None = None  # if the shape was written


def write_columns(state: State, rows: Array, values: Values) -> State:
    colliders = state.colliders
    return state.replace(
        colliders=colliders.replace(**{n: put(vars(colliders)[n], rows, x) for n, x in values.items()})
    )


def belonging(state: State, rows: Array) -> Array:
    """For each collider, the place of its body among these slots, or nowhere."""
    places = put(jnp.full(len(state.bodies.alive), NOWHERE, "int32"), rows, arange(len(rows)))
    return only(state.colliders.used, take(places, state.colliders.body)) if has_parts(state) else places


def _any_part(mine: Array, flags: Array, count: int) -> Array:
    return put(jnp.zeros(count, bool), only(flags, mine), True)


def holds_scenery(state: State, rows: Array) -> Array:
    if not has_parts(state):
        return is_scenery(take(state.colliders.kind, rows))
    return _any_part(belonging(state, rows), is_scenery(state.colliders.kind), len(rows))


def release(state: State, colliders: Array) -> State:
    """An empty box disowns their pairs at once. The next step frees them."""
    state = state.replace(bvh=state.bvh.replace(paired_box=put(state.bvh.paired_box, colliders, EMPTY)))
    return write_columns(state, colliders, {"used": False}) if has_parts(state) else state


def lowest_free(free: Array, wanted: Array) -> Array:
    """A free row for each flag that is set, for as long as there are any."""
    rows = put(jnp.full(wanted.size, NOWHERE, "int32"), only(free, ranks(free)[0]), arange(len(free)))
    return only(wanted, take(rows, ranks(wanted.ravel())[0]).reshape(wanted.shape))


def spare_colliders(state: State) -> Array:
    return ~state.colliders.used & (arange(len(state.colliders.used)) >= len(state.bodies.alive))


def _places(state: State, rows: Array, wanted: Array) -> Array:
    """The collider of each (body, part): the one that has its number now, or else a spare one."""
    (count, parts), mine, number = wanted.shape, belonging(state, rows), state.colliders.number
    kept = only(used(mine) & (number < parts), mine * parts + number)
    places = put(jnp.full(wanted.size, NOWHERE, "int32"), kept, arange(len(mine))).reshape(count, parts)
    places, wanted = places.at[:, 0].set(rows), wanted & used(rows)[:, None]
    return only(wanted, jnp.minimum(places, lowest_free(spare_colliders(state), wanted & ~used(places))))


def has_room(state: State, rows: Array, given: Values) -> Array:
    if "parts" not in given or given["parts"]["kind"].shape[1] == 1:
        return jnp.ones(len(rows), bool)
    wanted = given["parts"]["used"]
    return (used(_places(state, rows, wanted)) | ~wanted).all(1) | ~used(rows)


def _write_parts(state: State, rows: Array, old: Values, given: Values) -> Refit:
    new = collider_columns(jnp, completed(given["parts"]), old, given)
    places, mine = _places(state, rows, new["used"]), belonging(state, rows)
    leaves = used(mine) & ~put(jnp.zeros(len(mine), bool), places, True)

    def unlike(name: str, x: Array) -> Array:
        before = take(vars(state.colliders)[name], places)
        changed = abs(x - before) > 1e-6 * before if name == "weight" else x != before
        return (used(places) & changed.any(tuple(range(2, x.ndim)))).any(1)

    changed = any_of([_any_part(mine, leaves, len(rows)), *(unlike(name, x) for name, x in new.items())])
    state = release(state, only(leaves, arange(len(mine))))
    state = write_columns(state, places, new | {"body": jnp.broadcast_to(rows[:, None], places.shape)})
    return Refit(state, {"shape": changed}, form_of(jnp, state.static.assets, new))


def write_colliders(state: State, rows: Array, old: Values, given: Values) -> Refit:
    """A surface keyword goes to all parts of a body, but for new parts that have their own."""
    values = {name: given[name] for name in SURFACE if name in given}
    if not has_parts(state):
        shape = {name: given["parts"][name][:, 0] for name in ("kind", "size")} if "parts" in given else {}
        changes = {name: differs(x, take(vars(state.colliders)[name], rows)) for name, x in (values | shape).items()}
        if shape:
            changes["shape"] = changes.pop("kind") | changes.pop("size")
        form = form_of(jnp, state.static.assets, given["parts"]) if shape else None
        return Refit(write_columns(state, rows, values | shape), changes, form)
    if "parts" in given:
        return _write_parts(state, rows, old, given)
    if not values:
        return Refit(state, {})
    mine = belonging(state, rows)
    values = {name: take(jnp.asarray(x), mine) for name, x in values.items()}
    changes = {name: _any_part(mine, x != vars(state.colliders)[name], len(rows)) for name, x in values.items()}
    return Refit(write_columns(state, only(used(mine), arange(len(mine))), values), changes)
