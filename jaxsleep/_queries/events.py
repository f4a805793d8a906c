"""Reports what changed in the last step. A step only keeps the old flags, and events are derived on request."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxsleep._base.rules import NOT_NEGATIVE
from jaxsleep._pipeline import stages
from jaxsleep._queries.contacts import pair_forces, soft_pairs
from jaxsleep._runtime.access import NOWHERE, combine, only, take
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import columns, norm
from jaxsleep._state.arguments import Reader
from jaxsleep._state.batch import per_world
from jaxsleep._state.flags import PairFlag, Past, has
from jaxsleep._state.state import State, check_state, has_parts


class PairEvents(struct.PyTreeNode):
    """Lists events, with at most one row for each pair of bodies. A row that is not `valid` has -1 for its bodies."""

    valid: Array
    body_a: Array  # the lower slot
    body_b: Array
    sensor: Array  # whether it is the overlap of a sensor instead of a contact
    force: Array  # N, between the two, averaged over the step


class Torn(struct.PyTreeNode):
    """Lists tears, with a row for each soft body. A row that is not `valid` holds -1 and zeros."""

    valid: Array
    body: Array  # the slot of the piece that has `particle` now
    particle: Array  # the one that was split
    new_particle: Array
    point: Array  # (3,), m


class Events(struct.PyTreeNode):
    """Holds the result of `events`."""

    began: PairEvents
    ended: PairEvents
    impacts: PairEvents
    torn: Torn
    woke: Array  # (body,), since the end of the step before
    fell_asleep: Array


def _groups(bodies: Array, kind: Array) -> Array:
    """Labels each row with a number that it shares with the rows of the same bodies and kind."""
    *keys, order = lax.sort([bodies[:, 0], bodies[:, 1], kind, arange(len(kind))], num_keys=3)
    starts = (jnp.stack(keys) != jnp.roll(jnp.stack(keys), 1, 1)).any(0)
    return jnp.zeros_like(order).at[order].set(lax.cummax(jnp.where(starts, arange(len(kind)), 0)))


def _torn(state: State) -> Torn:
    old, new = (jnp.zeros((0, 2), "int32") if state.soft is None else state.soft.materials.torn).T
    body, point = (x[old] for x in (state.particles.body, state.particles.position))
    return Torn(old >= 0, jnp.where(old >= 0, body, -1), old, new, jnp.where((old >= 0)[:, None], point, 0))


@per_world
def _events(state: State, threshold: Array) -> Events:
    pairs, fresh, count = state.pairs, state.ledger.eventful, len(state.pairs.flags)
    freed = has(pairs.past, Past.FREED)
    # Each row is there twice: as it is now, and as it was.
    now = arange(2 * count) < count
    bodies = jnp.concatenate([pairs.bodies, jnp.where(freed[:, None], pairs.past_bodies, pairs.bodies)])
    met = fresh & jnp.concatenate([has(pairs.flags, PairFlag.TOUCHING | PairFlag.INSIDE), has(pairs.past, Past.MET)])
    sensor = jnp.concatenate([has(pairs.flags, PairFlag.SENSOR), has(pairs.past, Past.SENSOR)])
    if has_parts(state):  # two bodies may have many rows, and pass their contact from one to the next
        removed = ~now & jnp.tile(has(pairs.past, Past.REMOVED), 2)
        group = _groups(bodies, sensor.astype("int32") + removed.astype("int32") * 2)
    else:
        group = jnp.concatenate([arange(count), arange(count) + jnp.where(freed, count, 0)])

    def first(mask: Array) -> Array:
        return take(combine("min", jnp.full_like(group, NOWHERE), only(mask, group), arange(2 * count)), group)

    solved, blank = fresh & (pairs.colour >= 0), jnp.zeros((2 * count, 3), state.dt.dtype)
    if state.soft is not None:
        solved |= fresh & soft_pairs(state) & take(state.bodies.awake, pairs.bodies).any(1)
    force = norm(columns(take(combine("add", blank, only(solved, group[:count]), pair_forces(state)), group)))
    is_now, was = first(met & now), first(met & ~now)
    leads, struck = is_now == arange(2 * count), first(jnp.pad(solved & has(pairs.flags, PairFlag.HIT), (0, count)))

    def rows(valid: Array, half: slice) -> PairEvents:
        a, b = jnp.where(valid[:, None], bodies, -1)[half].T
        return PairEvents(valid[half], a, b, (valid & sensor)[half], jnp.where(valid, force, 0)[half])

    began, present = leads & (was == NOWHERE), slice(count)
    return Events(
        began=rows(began, present),
        ended=rows((was == arange(2 * count)) & (is_now == NOWHERE), slice(count, None)),
        impacts=rows(leads & (began | (struck != NOWHERE)) & (force > threshold), present),
        torn=_torn(state),
        woke=state.bodies.was_awake == 1,
        fell_asleep=state.bodies.was_awake == 2,
    )


def events(state: State, *, force_threshold: Any = 0) -> Events:
    """Returns the last step's events: `began`, `ended`, `impacts`, `torn`, and the masks `woke` and `fell_asleep`.

    The first three have `valid`, `body_a`, `body_b`, `sensor` and `force`, in arrays of a fixed size. An impact is a
    collision whose force, averaged over the step, is above `force_threshold` newtons. Falling asleep ends no contact.
    """
    check_state(state)
    return _events(
        state,
        Reader(state.dt.dtype, (), lambda _: "events").numbers("force_threshold", force_threshold, NOT_NEGATIVE)[0],
    )


def detect_collisions(state: State) -> State:
    """Updates `contacts` and `events` for the present poses. It moves nothing, and takes no time off the clock."""
    return stages.collide(state)
