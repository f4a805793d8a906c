"""Grows the capacities of a running simulation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsleep._base.config import Capacity
from jaxsleep._base.status import Status
from jaxsleep._collision.dynamic_bvh import FAN, Levels
from jaxsleep._edits.body_rows import blank_colliders, blank_rows, shape_properties
from jaxsleep._edits.shape_rows import complete_parts
from jaxsleep._geometry.kinds import is_mesh
from jaxsleep._runtime.lists import arange
from jaxsleep._scene.make_state import blank_backlog, blank_bvh, blank_pairs, bodies_of, default_pairs
from jaxsleep._scene.soft.layout import grown
from jaxsleep._state.arguments import is_traced
from jaxsleep._state.batch import each_world
from jaxsleep._state.bodies import Colliders
from jaxsleep._state.compliance import ContactModel
from jaxsleep._state.devices import gathered
from jaxsleep._state.flags import Pending, has
from jaxsleep._state.geoms import has_rigid_contacts
from jaxsleep._state.state import (
    DynamicBVH,
    State,
    check_state,
    has_parts,
    pair_capacity,
    with_bodies,
    with_ledger,
    with_pairs,
    with_soft,
)


def _with_parts(state: State) -> State:
    """Adds the columns of compound shapes to a state that has none."""
    slots, dtype, bodies, pairs = len(state.bodies.alive), state.dt.dtype, state.bodies, state.pairs
    columns = (
        blank_colliders(slots, dtype, True) | state.colliders.tables() | {"used": bodies.alive, "body": arange(slots)}
    )
    properties = shape_properties(jnp, state.static.assets, {name: x[:, None] for name, x in columns.items()})
    blank = blank_pairs(len(pairs.flags), dtype, state.static, True)
    return dataclasses.replace(
        state,
        bodies=dataclasses.replace(bodies, bounds=properties.bounds, parts_made=properties.parts),
        colliders=Colliders(**columns),
        shapes=complete_parts(state.shapes),
        pairs=dataclasses.replace(pairs, colliders=pairs.bodies, material=blank.material),
    )


def _grow(state: State, slots: int, colliders: int, pairs: int, particles: int) -> State:
    """Grows the tables of one world to these sizes, and clears its overflow bits."""
    state = _with_parts(state) if colliders > slots and not has_parts(state) else state
    dtype, parts, old_pairs = state.dt.dtype, has_parts(state), pair_capacity(state)
    old_slots, old_colliders = len(state.bodies.alive), len(state.colliders.kind)
    # The first parts of the new slots come before all further parts.
    moved = np.r_[:old_slots, slots : slots + old_colliders - old_slots].astype("int32")
    added = np.setdiff1d(np.arange(colliders, dtype="int32"), moved)

    def append(old: Any, more: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), old, more)

    def overlay(blank: Any, old: jax.Array) -> jax.Array:
        return jnp.asarray(blank).at[moved].set(old)

    bodies = append(state.bodies, bodies_of(blank_rows(slots - old_slots, dtype, parts)))
    columns = jax.tree.map(overlay, Colliders(**blank_colliders(colliders, dtype, parts)), state.colliders)
    bvh, blank = state.bvh, blank_bvh(colliders, dtype, state.multibody, state.geoms)
    if colliders > old_colliders:
        start, leaves = (
            Levels.of(colliders).starts[0],
            bvh.nodes[Levels.of(old_colliders).starts[0] :][:old_colliders],
        )
        order = jnp.concatenate([jnp.asarray(moved)[bvh.order], added])
        bvh = DynamicBVH(
            nodes=_refit_bvh(
                jnp.asarray(blank.nodes).at[start : start + old_colliders].set(leaves), Levels.of(colliders)
            ),
            order=order,
            place=jnp.zeros_like(order).at[order].set(arange(colliders)),
            paired_box=overlay(blank.paired_box, bvh.paired_box),
            paired_filter=overlay(blank.paired_filter, bvh.paired_filter),
        )
    more = blank_pairs(pairs - old_pairs, dtype, state.static, parts)
    table = state.pairs.replace(colliders=jnp.asarray(moved)[state.pairs.colliders]) if parts else state.pairs
    table = append(table, dataclasses.replace(more, free=more.free + old_pairs))
    backlog = (
        jnp.asarray(blank_backlog(colliders, pairs)).at[: len(state.backlog)].set(jnp.asarray(moved)[state.backlog])
    )
    state = dataclasses.replace(state, bodies=bodies, colliders=columns, bvh=bvh, pairs=table, backlog=backlog)

    if slots > old_slots and not has_rigid_contacts(state):  # bodies that come from no file have rigid ones
        state = dataclasses.replace(state, static=dataclasses.replace(state.static, contacts=ContactModel.MIXED))

    if state.multibody is not None:
        links = jax.tree.map(
            lambda x: append(x, jnp.full((slots - old_slots, *x.shape[1:]), -1, x.dtype)), state.multibody.links
        )
        state = state.replace(multibody=state.multibody.replace(links=links))

    if state.soft is not None:
        soft_static = state.static.soft._replace(
            tears=state.static.soft.tears or particles > len(state.soft.particles.soft)
        )
        soft, static = (
            grown(state.soft, soft_static, particles, slots),
            dataclasses.replace(state.static, soft=soft_static),
        )
        other = jnp.where(soft.contacts.other >= 0, jnp.asarray(moved)[soft.contacts.other], -1)
        state = with_soft(dataclasses.replace(state, soft=soft, static=static), contacts={"other": other})

    # Pairs that found no room are not searched for again, so after an overflow all pairs are found anew.
    lost = has(state.status, int(Status.CONTACT_OVERFLOW))
    state = state.replace(bvh=bvh.replace(paired_box=jnp.where(lost, blank.paired_box, bvh.paired_box)))
    state = with_pairs(
        state,
        flags=jnp.where(lost, 0, table.flags),
        colour=jnp.where(lost, -1, table.colour),
        free=jnp.where(lost, arange(pairs), table.free),
    )
    state = with_bodies(
        state, pending=bodies.pending | (lost & bodies.alive).astype("uint8") * (Pending.VISIT | Pending.REFRESH)
    )
    counts = {name: jnp.where(lost, 0, x) for name, x in state.ledger.pick("pairs", "backlog").items()}
    state = with_ledger(state, **counts, pairs_lost=0)
    return state.replace(status=state.status & ~int(Status.CONTACT_OVERFLOW | Status.BODY_OVERFLOW))


def _refit_bvh(nodes: jax.Array, levels: Levels) -> jax.Array:
    """Refits the BVH bottom-up: computes the AABBs of the inner nodes from those of the leaves."""
    ends = [levels.nodes, *levels.starts]
    for level in range(levels.depth - 1):
        merged = nodes[levels.starts[level] : ends[level]].reshape(-1, FAN, 6).min(1)
        nodes = nodes.at[levels.starts[level + 1] : levels.starts[level + 1] + len(merged)].set(merged)
    return nodes


_resize = jax.jit(
    lambda state, *sizes: each_world(lambda world: _grow(world, *sizes), state), static_argnums=(1, 2, 3, 4)
)


def resize(state: State, capacity: Capacity) -> State:
    """Returns the same simulation with at least this much room in every world, and its overflow bits cleared.

    The spare bodies, colliders and particles count those that are free afterwards; each new slot also brings colliders
    for the largest registered shape. Nothing shrinks, and handles stay valid. Under `jit`, where it is not known which
    are free, that many are added.
    """
    check_state(state)
    if not isinstance(capacity, Capacity):
        raise TypeError(f"capacity must be a Capacity, such as Capacity(contacts=128), got {capacity!r}")
    alive, pairs = state.bodies.alive, pair_capacity(state)
    if capacity.contacts is not None and capacity.contacts < pairs:
        raise ValueError(
            f"Capacity.contacts must be at least the present {pairs}, got {capacity.contacts}: resize only adds room"
        )
    old_slots, old_colliders = alive.shape[-1], state.colliders.kind.shape[-1]
    slots = max(old_slots, _most_in_use(alive) + capacity.spare_bodies)
    further = _most_in_use(state.colliders.used[..., old_slots:]) if has_parts(state) else 0
    further = max(old_colliders - old_slots, further + capacity.spare_colliders)
    colliders = slots + further + (slots - old_slots) * (state.shapes["kind"].shape[-1] - 1)
    default = default_pairs(colliders, sum(map(is_mesh, (asset.kind for asset in state.static.assets.items))))
    particles = state.particles.alive.shape[-1]
    if state.soft is not None and capacity.spare_particles is not None:
        particles = max(particles, _most_in_use(state.soft.particles.soft >= 0) + capacity.spare_particles)
    state = _resize(state, slots, colliders, capacity.contacts or max(pairs, default), particles)
    return state if capacity.contacts is None else with_ledger(state, chosen=True)


def _most_in_use(mask: jax.Array) -> int:
    return mask.shape[-1] if is_traced(mask) else int(np.asarray(gathered(mask)).sum(-1).max())
