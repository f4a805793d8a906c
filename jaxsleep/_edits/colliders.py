"""Defines the public functions that add, change and remove one part of a body."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.status import InvalidHandle, Status
from jaxsleep._edits.bodies import read_keywords, reject_scenery_edit
from jaxsleep._edits.body_rows import collider_columns, density_of, differs, shape_properties
from jaxsleep._edits.collider_rows import (
    ColliderUpdate,
    lowest_free,
    owner_indices,
    release_colliders,
    spare_colliders,
    write_columns,
)
from jaxsleep._edits.shape_rows import OVERRIDABLE, complete_parts, invalid_parts, transform_parts
from jaxsleep._edits.soft.proxies import is_piece, rigid_only
from jaxsleep._edits.wake import PendingWake, disturbance, wake_neighbours
from jaxsleep._edits.write import read_rows, report_fault, resolve, resolve_shape_index, write_bodies
from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._geometry.shapes.compound import Collider
from jaxsleep._runtime.access import add, only, take, used
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import any_of, columns, rotate, stacked
from jaxsleep._state.arguments import Reader, Values, is_traced, out_of_range, suggestion
from jaxsleep._state.batch import per_world
from jaxsleep._state.devices import spans_hosts
from jaxsleep._state.flags import Kind
from jaxsleep._state.handles import Body, Part, named_part, select_bodies
from jaxsleep._state.state import State, check_state, has_parts, with_bodies

_GEOMETRY = "shape", "position", "orientation"
_KEYWORDS = (*_GEOMETRY, *OVERRIDABLE)


def _select(state: State, body: Any, what: str) -> tuple[Body, Reader]:
    check_state(state)
    if not has_parts(state):
        raise ValueError(
            f"{what} needs a scene with compound shapes or spare colliders. "
            "Build it with Capacity(spare_colliders=...), or call resize()."
        )
    handle, shape, reader = select_bodies(state, body, masks=False)
    if shape != ():
        raise ValueError(f"{what} takes one body at a time, got {len(handle.index)}")
    rigid_only(state, handle, reader, "has no colliders to edit")
    return handle, reader


def _select_part(state: State, part: Any, what: str) -> tuple[Body, Array, Reader]:
    check_state(state)
    part = named_part(state, part) if isinstance(part, str) else part
    if not isinstance(part, tuple) or len(part) != 2:
        raise TypeError(
            f"{what} takes a part: (body, number), a geom's name, or what add_collider returned. Got {part!r}"
        )
    handle, reader = _select(state, part[0], what)
    number = reader.rows("number", reader.array("number", part[1], "iu", "an integer")).astype("int32")
    tables = state.colliders.used, state.colliders.body, state.colliders.number
    if not is_traced((handle, number, tables)) and not spans_hosts(tables) and handle.index[0] >= 0:
        in_use, bodies, numbers = map(np.asarray, tables)
        if not (in_use & (bodies == handle.index[0]) & (numbers == number[0])).any():
            raise InvalidHandle(f"part {number[0]} of {reader.describe(0)} was removed, or never existed")
    return handle, number, reader


def _read(state: State, handle: Body, reader: Reader, keywords: Values) -> Values:
    for name in keywords.keys() - set(_KEYWORDS):
        raise TypeError(f"unknown keyword {name!r} for a collider.{suggestion(name, (*_KEYWORDS, 'wake'))}")
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if isinstance(collider := keywords.get("shape"), Collider):
        keywords = vars(collider) | keywords | {"shape": collider.shape}
    if isinstance(keywords.get("shape"), list | tuple):
        raise TypeError(f"a collider of {reader.describe(0)} has one shape, not a list. Add each part by itself.")
    given = read_keywords(state, reader, keywords)
    reject_scenery_edit(state, handle, reader, given)
    return given


def _find(state: State, handle: Body, number: Array) -> tuple[State, Array, Array]:
    """Returns the state, the body's slot and the collider's row. A missing part sets `Status.INVALID_HANDLE`."""
    state, rows = resolve(state, handle)
    place = only(
        used(owner_indices(state, rows)) & (state.colliders.number == number[0]), arange(len(state.colliders.used))
    )
    place = place.min(keepdims=True)
    return report_fault(state, Status.INVALID_HANDLE, used(rows) & ~used(place), rows), only(used(place), rows), place


def _validate(state: State, rows: Array, given: Values) -> tuple[State, Array, Values]:
    """Looks up a registered shape, and reports and drops an edit whose traced values are invalid."""
    given, bad = resolve_shape_index(state, given)
    bad |= out_of_range(given, 1) | any_of(
        [bad, *(~jnp.isfinite(given[name]).all() for name in given.keys() - {"parts"})]
    )
    bad = bad if state.soft is None else bad | is_piece(state, rows)
    if "parts" in given:
        parts = complete_parts(given["parts"])
        dynamic = take(state.bodies.kind, rows) == Kind.DYNAMIC
        bad |= (
            any_of(invalid_parts(jnp, parts))
            | parts["used"][:, 1:].any(1)
            | (dynamic & is_scenery(parts["kind"][:, 0]))
        )
        given["parts"] = jax.tree.map(lambda x: x[:, :1], parts)
    return report_fault(state, Status.INVALID_VALUE, used(rows) & bad, rows), only(~bad, rows), given


def _update_body(state: State, rows: Array, old: Values, changes: Values, wake: Array) -> PendingWake:
    """Finishes the edit of a collider, and recomputes its body's mass properties if the shape changed."""
    parts = {name: table[None] for name, table in state.colliders.tables().items()}
    properties = shape_properties(jnp, state.static.assets, parts | {"used": used(owner_indices(state, rows))[None]})
    # A body without parts keeps the mass that it had.
    kept = properties.volume > 0
    mass = properties._replace(
        volume=jnp.where(kept, properties.volume, old["volume"]),
        center=jnp.where(kept[:, None], properties.center, old["bounds"][:, :3]),
        inertia=jnp.where(kept[:, None], properties.inertia, old["inertia"]),
        bounds=jnp.where(kept[:, None], properties.bounds, old["bounds"]),
        parts=old["parts_made"],
    )
    return write_bodies(ColliderUpdate(state, changes, mass if "shape" in changes else None), rows, old, {}, wake)


@per_world
def _add(state: State, handle: Body, given: Values, wake: Array) -> tuple[PendingWake, Part]:
    state, rows, given = _validate(*resolve(state, handle), given)
    place = lowest_free(spare_colliders(state), used(rows))
    state, rows = report_fault(state, Status.BODY_OVERFLOW, used(rows) & ~used(place), rows), only(used(place), rows)
    own = {name: given[name][:, None] for name in OVERRIDABLE if name in given}
    own |= {f"own_{name}": jnp.ones((1, 1), bool) for name in own}
    number = take(state.bodies.parts_made, rows)
    state = with_bodies(state, parts_made=add(state.bodies.parts_made, rows, 1))
    old, geom = read_rows(state, rows), jnp.where(take(state.colliders.used, rows), take(state.colliders.geom, rows), 0)
    new = collider_columns(jnp, transform_parts(given["parts"], given["position"], given["orientation"]) | own, old, {})
    state = write_columns(
        state, place, {n: x[:, 0] for n, x in new.items()} | {"body": rows, "number": number, "geom": geom}
    )
    body = Body(jnp.where(used(rows), rows, -1)[0], take(state.bodies.generation, rows)[0])
    return _update_body(state, rows, old, {"shape": used(rows)}, wake), Part(body, number[0])


def add_collider(
    state: State,
    body: Any,
    shape: Any,
    position: Any = None,
    orientation: Any = None,
    *,
    wake: Any = True,
    **keywords: Any,
) -> tuple[State, Part]:
    """Gives a body one more part, and returns `(state, part)`. Its mass and inertia follow.

    `shape` is a `Collider`, or a shape with the arguments of one. Without a spare collider it sets
    `Status.BODY_OVERFLOW`, and the part's body has index -1.
    """
    handle, reader = _select(state, body, "add_collider")
    if shape is None:
        raise TypeError(f"shape of the collider for {reader.describe(0)} must be a shape or a Collider, got None")
    given = _read(state, handle, reader, keywords | {"shape": shape, "position": position, "orientation": orientation})
    upright = reader.keywords({"position": (0, 0, 0), "orientation": (1, 0, 0, 0)})
    edit, part = _add(state, handle, upright | given, reader.flags("wake", wake))
    return wake_neighbours(edit), part


@per_world
def _set(state: State, handle: Body, number: Array, given: Values, wake: Array) -> PendingWake:
    state, rows, place = _find(state, handle, number)
    state, rows, given = _validate(state, rows, given)
    old, before = read_rows(state, rows), state.colliders.rows(place, *state.colliders.tables())
    new = {name: given[name] for name in OVERRIDABLE[1:] if name in given}
    if "density" in given:
        new["weight"] = given["density"] / density_of(jnp, old, {})
    if given.keys() & {"parts", "position", "orientation"}:
        middle = take(
            jnp.asarray(state.static.assets.facts(state.dt.dtype).center),
            before["asset"] % (len(state.static.assets.items) + 1),
        )
        position = before["position"] - stacked(rotate(columns(before["orientation"]), columns(middle)))
        same = {name: before[name][:, None] for name in ("kind", "size", "asset")} | {"position": middle[:, None]}
        parts = given.get("parts") or complete_parts(same)
        parts = transform_parts(parts, given.get("position", position), given.get("orientation", before["orientation"]))
        new |= {name: parts[name][:, 0] for name in ("kind", "size", "asset", "position", "orientation")}
    changes = {name: differs(x, before[name]) for name, x in new.items()}
    if shape_changes := [changes.pop(name) for name in list(changes) if name not in OVERRIDABLE or name == "sensor"]:
        changes["shape"] = any_of(shape_changes)
    return _update_body(write_columns(state, only(used(rows), place), new), rows, old, changes, wake)


@per_world
def _set_each(state: State, edits: Any) -> State:
    return lax.scan(lambda state, edit: (wake_neighbours(_set(state, *edit)), None), state, edits)[0]


def _checked_edit(state: State, part: Any, wake: Any, keywords: Values) -> tuple[Body, Array, Values, Array]:
    handle, number, reader = _select_part(state, part, "set_collider")
    return handle, number, _read(state, handle, reader, keywords), reader.flags("wake", wake)


def _for_each_part(name: str, value: Any, count: int) -> list[Any]:
    if name in _GEOMETRY:
        raise ValueError(f"set_collider changes the {name} of one part at a time. Call it for each part.")
    if np.shape(value) not in ((), (count,)):
        raise ValueError(f"{name} must be one value, or one for each of the {count} parts, got shape {np.shape(value)}")
    return list(value) if np.ndim(value) else [value] * count


def set_collider(state: State, part: Any, *, wake: Any = True, **keywords: Any) -> State:
    """Changes a part, given as `(body, number)` or by its geom's name. The keywords are those of `Collider`.

    For a list of `Part`s or names, such as a model's `geoms`, each keyword is one value or has one for each part.
    """
    if not (isinstance(part, list) or (isinstance(part, tuple) and all(isinstance(x, Part | str) for x in part[-1:]))):
        return wake_neighbours(_set(state, *_checked_edit(state, part, wake, keywords)))
    given = {name: _for_each_part(name, x, len(part)) for name, x in keywords.items() if x is not None}
    edits = [_checked_edit(state, own, wake, {name: x[i] for name, x in given.items()}) for i, own in enumerate(part)]
    return _set_each(state, jax.tree.map(lambda *x: jnp.stack(x), *edits)) if edits else state


@per_world
def _remove(state: State, handle: Body, number: Array, wake: Array) -> PendingWake:
    state, rows, place = _find(state, handle, number)
    state = wake_neighbours(disturbance(state, only(wake, rows), None))  # before the collider's pairs are released
    return _update_body(release_colliders(state, place), rows, read_rows(state, rows), {"shape": used(rows)}, wake)


def remove_collider(state: State, part: Any, *, wake: Any = True) -> State:
    """Removes one part, given as `(body, number)`. The others keep their numbers, and a body may have none."""
    handle, number, reader = _select_part(state, part, "remove_collider")
    return _remove(state, handle, number, reader.flags("wake", wake)).state
