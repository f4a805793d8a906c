"""Spawns and removes bodies, within a fixed number of slots."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._base.status import Status
from jaxsleep._edits.bodies import read_keywords, reject_dynamic_scenery
from jaxsleep._edits.body_rows import blank_body, blank_colliders, blank_rows, new_rows, shape_of_group, with_defaults
from jaxsleep._edits.collider_rows import (
    has_room,
    lowest_free,
    owner_indices,
    release_colliders,
    write_colliders,
    write_columns,
)
from jaxsleep._edits.joints.remove import detach, needed_by_models
from jaxsleep._edits.soft.proxies import release_soft, whole_soft_bodies
from jaxsleep._edits.wake import PendingWake, disturbance, islands_of, wake_neighbours, with_woken
from jaxsleep._edits.write import non_finite, relabel_islands, report_fault, resolve, validate_rows, write_rows
from jaxsleep._runtime.access import only, take, used
from jaxsleep._runtime.lists import arange
from jaxsleep._sleep.detect_writes import fingerprint
from jaxsleep._state.arguments import Reader, Values, is_known
from jaxsleep._state.batch import per_world
from jaxsleep._state.flags import Health, Kind, Pending
from jaxsleep._state.handles import Body, look_up, select_bodies
from jaxsleep._state.state import State, check_state, has_articulations, has_parts, with_bodies, with_fault


@per_world
def _spawn(state: State, given: Values, wanted: Array) -> tuple[PendingWake, Body]:
    count, free = len(given["position"]), ~state.bodies.alive
    blank, asked = blank_body(count, state.dt.dtype, has_parts(state)), wanted.reshape(-1)
    given, bad = validate_rows(state, arange(count), given, blank)
    rows = lowest_free(free, asked & ~bad)
    rows = only(has_room(state, rows, given), rows)
    state = with_fault(state, Status.BODY_OVERFLOW, (asked & ~bad & ~used(rows)).any())
    state = with_fault(state, Status.INVALID_VALUE, (asked & bad).any())

    state, _, properties = write_colliders(state, rows, blank, given)
    assert properties is not None
    values, broken = new_rows(jnp, given, properties), non_finite(given, count)
    values |= {
        "island": jnp.where(values["kind"] == Kind.DYNAMIC, rows, -1),
        "seen": fingerprint(values),
        "health": jnp.where(broken, Health.BROKEN, Health.SOUND),
        "pending": values["pending"] | given["awake"].astype("uint8") * Pending.DISTURB,
    }
    state = write_rows(state, rows, values)
    handle = Body(jnp.where(used(rows), rows, -1), jnp.where(used(rows), take(state.bodies.generation, rows), 0))
    return disturbance(state, None, only(given["awake"] & ~broken, rows)), jax.tree.map(
        lambda x: x.reshape(wanted.shape), handle
    )


def spawn(
    state: State, shape: Any, position: Any = (0, 0, 0), *, where: Any = True, **keywords: Any
) -> tuple[State, Body]:
    """Adds a body in the lowest free slot, or n of them if `position` has shape (n, 3). Returns `(state, Body)`.

    The keywords are those of `set_body`. With `awake=False` it is parked, and wakes nothing. A body is spawned only
    where `where` is true; otherwise its handle has index -1. So has one that finds no free slot or too few
    colliders, which also sets `Status.BODY_OVERFLOW`.
    """
    check_state(state)
    lead, keywords = shape_of_group(
        Reader(state.dt.dtype, None, lambda _: "the spawned body"), shape, position, keywords
    )
    reader = Reader(state.dt.dtype, lead, lambda row: f"spawned body {row}" if lead else "the spawned body")
    given = read_keywords(state, reader, keywords)
    given = with_defaults(given, len(given["position"]), state.dt.dtype)
    if "parts" in given:
        reject_dynamic_scenery(reader, given["kind"], given["parts"]["kind"])
    edit, handle = _spawn(state, given, reader.flags("where", where).reshape(lead))
    return wake_neighbours(edit), handle


@per_world
def _remove(state: State, handle: Body, wake: Array) -> State:
    state, rows = resolve(state, handle)
    if has_articulations(state):
        needed = needed_by_models(state, rows)
        state, rows = report_fault(state, Status.INVALID_VALUE, needed, rows), only(~needed, rows)
    if state.soft is not None:
        rows, wake = whole_soft_bodies(state, rows, wake)
    same_islands, woken = islands_of(state.bodies, rows), islands_of(state.bodies, only(wake, rows))
    state = detach(wake_neighbours(disturbance(state, only(wake, rows), None)), rows)
    state = state if state.soft is None else release_soft(state, rows)
    blank = blank_rows(len(rows), state.dt.dtype, has_parts(state))
    blank |= {"seen": fingerprint(blank), "generation": take(state.bodies.generation, rows) + 1}
    colliders = only(used(owner_indices(state, rows)), arange(len(state.colliders.kind))) if has_parts(state) else rows
    state = write_rows(state, rows, blank | {"pending": blank["pending"] | Pending.VISIT | Pending.REFRESH})
    state = write_columns(release_colliders(state, colliders), rows, blank_colliders(len(rows), state.dt.dtype, False))
    return with_woken(with_bodies(state, **relabel_islands(state.bodies, same_islands)), woken)


@per_world
def _needed_by_models(state: State, handle: Body) -> Array:
    return needed_by_models(*resolve(state, handle))


def remove(state: State, body: Any, *, wake: Any = True) -> State:
    """Frees the slots of these bodies, which makes their handles and names invalid, and wakes what touched them.

    Their joints and attachments go too. Any piece of a soft body stands for all of it.
    """
    check_state(state)
    handle, _, reader = select_bodies(state, body)
    if has_articulations(state) and is_known(needed := _needed_by_models(state, handle)):
        for *_, row in np.argwhere(needed):
            raise ValueError(
                f"{reader.describe(row)} is part of a model's articulation, which cannot be taken apart. "
                "Remove all its links in one call, as in remove(state, model.bodies)."
            )
    return _remove(state, handle, reader.flags("wake", wake))


@per_world
def _is_valid(state: State, handle: Body) -> Array:
    return look_up(state, handle)[0]


def is_valid(state: State, body: Any) -> Array:
    """Returns whether each handle, name or index stands for a body that exists."""
    check_state(state)
    chosen = select_bodies(state, body, masks=False, strict=False)
    return _is_valid(state, jax.tree.map(lambda x: x.reshape(chosen.shape), chosen.handle))
