"""Writes rows of values into the slots of one world, and wakes what that affects."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.status import Status
from jaxsleep._edits.body_rows import differs, updated_columns
from jaxsleep._edits.collider_rows import ColliderUpdate, has_room, holds_scenery, write_colliders
from jaxsleep._edits.shape_rows import invalid_parts
from jaxsleep._edits.wake import PendingWake, disturbance, islands_of, slots_mask, with_woken
from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._pipeline.features import features_of
from jaxsleep._runtime.access import NOWHERE, combine, only, put, take, used
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import any_of
from jaxsleep._sleep.detect_writes import fingerprint, moves
from jaxsleep._state.arguments import RULES, Values, out_of_range
from jaxsleep._state.bodies import SURFACE, WRITABLE, Bodies, fields_that_wake
from jaxsleep._state.columns import Wakes
from jaxsleep._state.flags import Health, Kind, Pending
from jaxsleep._state.handles import Body, look_up
from jaxsleep._state.state import State, with_bodies, with_fault

_GEOMETRY = {"shape", *fields_that_wake(Wakes.NEIGHBOURS)}
_SURFACE, _INERT = fields_that_wake(Wakes.SUPPORTED), fields_that_wake(Wakes.NOTHING)


def report_fault(state: State, bit: Status, wrong: Array, index: Array) -> State:
    """Sets a status bit if any row is `wrong`, and records the highest such `index` as the faulty body."""
    return with_fault(state, bit, wrong.any(), jnp.where(wrong, index, -1).max(initial=-1))


def resolve(state: State, handle: Body) -> tuple[State, Array]:
    """Returns the state and the slot of each handle, or `NOWHERE`. A stale one sets `Status.INVALID_HANDLE`."""
    exists, wrong = look_up(state, handle)
    return report_fault(state, Status.INVALID_HANDLE, wrong, handle.index), only(exists, jnp.asarray(handle.index))


def read_rows(state: State, rows: Array) -> Values:
    """Gathers the rows of bodies, with the shape and the surface of their first collider."""
    values = state.bodies.rows(rows, *vars(state.bodies)) | state.colliders.rows(rows, "size", *SURFACE)
    return values | {"shape_kind": take(state.colliders.kind, rows)}


def write_rows(state: State, rows: Array, values: Values) -> State:
    """Scatters values into these rows of the body table."""
    return with_bodies(state, **{name: put(getattr(state.bodies, name), rows, x) for name, x in values.items()})


def resolve_shape_index(state: State, given: Values) -> tuple[Values, Array]:
    """Looks up a registered shape. Also returns where its index is out of range."""
    given = dict(given)
    if (index := given.pop("shape_index", None)) is None:
        return given, jnp.bool_(False)
    parts = {name: take(table, index) for name, table in state.shapes.items()}
    return given | {"parts": parts}, (index < 0) | (index >= len(state.shapes["kind"]))


def validate_rows(state: State, rows: Array, given: Values, old: Values) -> tuple[Values, Array]:
    """Looks up registered shapes, and finds the rows whose traced values are wrong."""
    given, bad = resolve_shape_index(state, given)
    dynamic = (old | given)["kind"] == Kind.DYNAMIC
    if "parts" in given:
        bad |= (dynamic & is_scenery(given["parts"]["kind"]).any(1)) | invalid_parts(jnp, given["parts"])[0]
    elif "kind" in given:
        bad |= dynamic & holds_scenery(state, rows)
    return given, bad | out_of_range(given, len(rows))


def non_finite(given: Values, count: int) -> Array:
    """Returns a mask of the rows that were given NaN or infinity."""
    broken = invalid_parts(jnp, given["parts"])[1] if "parts" in given else jnp.zeros(count, bool)
    return any_of([broken, *(~jnp.isfinite(x).all(tuple(range(1, x.ndim))) for n, x in given.items() if n in RULES)])


def relabel_islands(bodies: Bodies, affected: Array) -> Values:
    """Recomputes the island labels after bodies joined or left the island graph.

    The next step splits the islands that fell apart.
    """
    slots, dynamic = arange(len(bodies.alive)), bodies.dynamic
    label = only(dynamic & (bodies.island >= 0), bodies.island)
    lowest = combine("min", jnp.full_like(slots, NOWHERE), label, slots)
    island = jnp.where(dynamic, jnp.where(used(label), take(lowest, label), slots), -1)
    return {"island": island, "pending": bodies.pending | affected.astype("uint8") * Pending.VISIT}


def park(state: State, rows: Array) -> State:
    """Stops the islands of these slots, except those with a body that may not sleep."""
    bodies = state.bodies
    sleepless = islands_of(bodies, only(bodies.dynamic & ~bodies.can_sleep, arange(len(bodies.alive))))
    stops = islands_of(bodies, rows) & ~sleepless
    new = {
        name: jnp.where(stops[:, None], 0, getattr(bodies, name))
        for name in ("velocity", "angular_velocity", "push", "quiet_velocity", "quiet_travel")
    }
    seen = fingerprint(bodies.pick(*WRITABLE) | new)
    moved = (seen[:, :7] != bodies.seen[:, :7]).any(1)  # by a `replace` that no step has noticed yet
    pending = bodies.pending & (255 - Pending.DISTURB) | Pending.VISIT | moved.astype("uint8") * Pending.REFRESH
    new |= {"seen": jnp.where(stops[:, None], seen, bodies.seen), "pending": jnp.where(stops, pending, bodies.pending)}
    state = features_of(state).stop(state, stops)
    return with_bodies(state, awake=bodies.awake & ~stops, quiet_time=jnp.where(stops, 0, bodies.quiet_time), **new)


def edit(state: State, handle: Body, given: Values, wake: Array) -> PendingWake:
    """Applies `set_body` to one world, and leaves the waking of neighbours to the caller."""
    state, rows = resolve(state, handle)
    old = read_rows(state, rows)
    given, bad = validate_rows(state, rows, given, old)
    state, rows = report_fault(state, Status.INVALID_VALUE, used(rows) & bad, rows), only(~bad, rows)
    if "parts" in given:
        fits = has_room(state, rows, given)
        state, rows = report_fault(state, Status.BODY_OVERFLOW, ~fits, rows), only(fits, rows)
    return write_bodies(write_colliders(state, rows, old, given), rows, old, given, wake)


def write_bodies(update: ColliderUpdate, rows: Array, old: Values, given: Values, wake: Array) -> PendingWake:
    """Finishes an edit whose colliders are written: updates the body table, and wakes the bodies' own islands."""
    state, count = update.state, len(rows)
    new = updated_columns(jnp, old, given, update.properties, update.changes.get("shape"))
    now, nothing = old | new, jnp.zeros(count, bool)
    change = {name: differs(x, old[name]) for name, x in new.items()} | update.changes
    bookkeeping: Values = {}
    unnoticed = nothing
    if new.keys() & set(WRITABLE):
        bookkeeping["seen"] = fingerprint(now)
        unnoticed = differs(fingerprint(old), old["seen"])
    if "position" in new:
        bookkeeping["residual"] = jnp.where(change["position"][:, None], 0, old["residual"])

    def changed(names: set[str]) -> Array:
        return any_of([nothing, *(flag for name, flag in change.items() if name in names)])

    dynamic, was_dynamic = now["kind"] == Kind.DYNAMIC, old["kind"] == Kind.DYNAMIC
    reshaped, affects_motion = changed(_GEOMETRY) | unnoticed, changed(set(change) - _INERT) | unnoticed
    wakes_island = affects_motion | (changed({"can_sleep"}) & ~now["can_sleep"])
    disturbs = wake & (reshaped | (~dynamic & changed(_SURFACE)))
    # Even an unchanged pose or size renews the manifolds, so that its derivative reaches them.
    refresh = reshaped | bool(change.keys() & _GEOMETRY)
    flags = (affects_motion | refresh, Pending.VISIT), (refresh, Pending.REFRESH), (disturbs, Pending.DISTURB)
    bookkeeping["pending"] = old["pending"] | sum(flag.astype("uint8") * bit for flag, bit in flags)
    bookkeeping["quiet_time"] = jnp.where(wake & wakes_island, jnp.minimum(old["quiet_time"], 0), old["quiet_time"])
    bookkeeping["awake"] = jnp.where(dynamic, old["awake"] & was_dynamic, (now["kind"] == Kind.KINEMATIC) & moves(now))
    broken = non_finite(given, count)
    bookkeeping["health"] = jnp.where(broken, Health.BROKEN, old["health"])
    bookkeeping["pending"] |= broken.astype("uint8") * Pending.VISIT

    woken = islands_of(state.bodies, only(wake & wakes_island, rows))
    state = write_rows(state, rows, new | lax.stop_gradient(bookkeeping))
    if "kind" in new:
        switched = only(change["kind"], rows)
        state = with_bodies(state, **relabel_islands(state.bodies, islands_of(state.bodies, switched)))
        woken |= slots_mask(state.bodies, only(wake, switched))
    # What touches a dynamic body is in its island already.
    outside = (
        only(disturbs & ~(dynamic & was_dynamic), rows)
        if change.keys() & (_GEOMETRY | _SURFACE | set(WRITABLE))
        else None
    )
    placed = only(wake & reshaped & ~broken, rows) if change.keys() & _GEOMETRY else None
    return disturbance(with_woken(state, woken), outside, placed)
