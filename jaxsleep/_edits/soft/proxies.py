"""Extends the edits of bodies to proxies, which stand for pieces of soft bodies, and to attachments."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._base.status import Status
from jaxsleep._edits.wake import islands_of, slots_mask, with_woken
from jaxsleep._edits.write import report_fault
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import columns, stacked, unit, unrotate
from jaxsleep._state.active import holds
from jaxsleep._state.arguments import Reader, is_known
from jaxsleep._state.batch import per_world
from jaxsleep._state.flags import Pending
from jaxsleep._state.handles import Body
from jaxsleep._state.soft import FACET_CONTACTS, SoftContactFlag
from jaxsleep._state.state import State, with_bodies, with_soft

# The keywords of `set_body` that a piece takes. All others follow from its particles.
PIECE_KEYWORDS = (
    "friction",
    "rolling_friction",
    "torsional_friction",
    "linear_damping",
    "gravity_scale",
    "force",
    "collision_layer",
    "collision_mask",
    "can_sleep",
    "awake",
    "user_data",
)


def is_piece(state: State, rows: Array) -> Array:
    """Returns whether each of these slots holds a proxy."""
    return holds(state.soft.proxies.soft >= 0, rows)


@per_world
def _report_pieces(state: State, handle: Body) -> tuple[State, Array]:
    wrong = is_piece(state, only(handle.index >= 0, jnp.asarray(handle.index)))
    return report_fault(state, Status.INVALID_VALUE, wrong, handle.index), wrong


def rigid_only(state: State, handle: Body, reader: Reader, cause: str) -> tuple[State, Body]:
    """Raises if a handle selects a proxy. Under tracing it sets a status bit instead, and drops that handle."""
    if state.soft is None or not handle.index.size:
        return state, handle
    state, wrong = _report_pieces(state, handle)
    wrong = wrong.reshape(-1, wrong.shape[-1]).any(0)
    if not is_known(wrong):
        return state, Body(jnp.where(wrong, -1, handle.index), handle.generation)
    for row in np.flatnonzero(wrong).tolist():
        raise ValueError(
            f"{reader.describe(row)} is soft, and so {cause}. "
            "Choose rigid bodies, or see get_soft_body and set_soft_body."
        )
    return state, handle


def whole_soft_bodies(state: State, rows: Array, wake: Array) -> tuple[Array, Array]:
    """Extends these slots to all pieces of their soft bodies. It also returns whether each wakes its neighbours."""
    soft, slots = state.soft.proxies.soft, arange(len(state.bodies.alive))

    def grown(rows: Array) -> Array:
        chosen = put(
            jnp.zeros(len(state.soft.materials.mass), bool), only(is_piece(state, rows), take(soft, rows)), True
        )
        return slots_mask(state.bodies, rows) | ((soft >= 0) & take(chosen, soft))

    return only(grown(rows), slots), grown(only(wake, rows))


def set_attachments(state: State, particles: Array, holders: Array) -> State:
    """Attaches each particle where it is, or releases it if its holder is nowhere. The old and new holders wake."""
    soft, attaches = state.soft, used(holders)
    old = take(soft.particles.holder, particles)
    particles = only(jnp.where(attaches, holders, -1) != old, particles)
    body = state.bodies.rows(holders, "position", "orientation", "center_of_mass")
    lever = unrotate(
        unit(columns(body["orientation"])), columns(take(soft.particles.position, particles) - body["position"])
    )
    spot = jnp.pad(stacked(lever) - body["center_of_mass"], ((0, 0), (3, 3))).at[:, 0].set(1)
    new = {
        "flags": jnp.where(attaches, SoftContactFlag.USED | SoftContactFlag.ATTACHED | SoftContactFlag.NEW, 0),
        "other": holders,
        "facet": -1,
        "pair": -1,
    }
    rows = only(used(particles), (state.static.soft.faces + particles) * FACET_CONTACTS)
    contacts = {
        name: put(getattr(soft.contacts, name), rows, x) for name, x in (new | {"spot": spot, "load": 0}).items()
    }
    state = with_soft(
        state,
        contacts=contacts,
        particles={"holder": put(soft.particles.holder, particles, jnp.where(attaches, holders, -1))},
    )
    return with_woken(
        state, islands_of(state.bodies, only(used(particles)[None], jnp.stack([holders, only(old >= 0, old)])).ravel())
    )


def release_soft(state: State, rows: Array) -> State:
    """Prepares these slots to be freed: deactivates their particles, and releases those that are attached to them."""
    soft, gone = state.soft, slots_mask(state.bodies, rows)
    piece, holder = soft.particles.piece, soft.particles.holder
    dead = (piece >= 0) & take(gone, piece)
    freed = (holder >= 0) & (dead | take(gone, holder))
    contacts = only(freed, (state.static.soft.faces + arange(len(piece))) * FACET_CONTACTS)
    idle = jnp.repeat(take(dead, soft.facets.particles[:, 0]), FACET_CONTACTS)
    state = with_bodies(
        state,
        pending=state.bodies.pending | slots_mask(state.bodies, only(freed, piece)).astype("uint8") * Pending.VISIT,
    )
    return with_soft(
        state,
        particles={
            "piece": jnp.where(dead, -1, piece),
            "holder": jnp.where(freed, -1, holder),
            "velocity": jnp.where(dead[:, None], 0, soft.particles.velocity),
        },
        contacts={"flags": put(jnp.where(idle, 0, soft.contacts.flags), contacts, 0)},
        proxies={"soft": jnp.where(gone, -1, soft.proxies.soft), "pinned": soft.proxies.pinned & ~gone},
    )


def add_particle_velocity(state: State, change: Array) -> State:
    """Adds the change of each proxy's velocity to those of its particles that are not pinned."""
    particles = state.soft.particles
    moves = (particles.piece >= 0) & ~particles.pinned
    return with_soft(
        state, particles={"velocity": particles.velocity + jnp.where(moves[:, None], take(change, particles.piece), 0)}
    )
