"""Gives a running simulation more room."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsleep._assemble import blank_pairs, blank_tree, default_pairs, tables_of
from jaxsleep._batch import each_world
from jaxsleep._collision.tree import FAN, Levels
from jaxsleep._config import Capacity
from jaxsleep._devices import gathered
from jaxsleep._edits.arguments import is_traced
from jaxsleep._edits.rows import blank_rows
from jaxsleep._pool.lists import arange
from jaxsleep._state import Pending, State, check_state, has, pair_capacity, with_bodies, with_ledger, with_pairs
from jaxsleep._status import Status


def _grow(state: State, slots: int, pairs: int) -> State:
    dtype, old_slots, old_pairs = state.dt.dtype, len(state.bodies.alive), pair_capacity(state)

    def append(old: Any, more: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), old, more)

    def overlay(blank: np.ndarray, old: jax.Array) -> jax.Array:
        return jnp.asarray(blank).at[: len(old)].set(old)

    bodies, colliders = append((state.bodies, state.colliders), tables_of(blank_rows(slots - old_slots, dtype)))
    tree, blank = state.tree, blank_tree(slots, dtype)
    if slots > old_slots:
        start, leaves = Levels.of(slots).starts[-1], tree.nodes[Levels.of(old_slots).starts[-1] :][:old_slots]
        nodes = jnp.asarray(blank.nodes).at[start : start + old_slots].set(leaves)
        parts = {name: overlay(getattr(blank, name), x) for name, x in vars(tree).items() if name != "nodes"}
        tree = dataclasses.replace(tree, nodes=_enclosing(nodes, Levels.of(slots)), **parts)
    more = blank_pairs(pairs - old_pairs, dtype)
    table = append(state.pairs, dataclasses.replace(more, free=more.free + old_pairs))
    state = dataclasses.replace(state, bodies=bodies, colliders=colliders, tree=tree, pairs=table)

    # Pairs that found no room are not searched for again, so after an overflow all pairs are found anew.
    lost = has(state.status, int(Status.CONTACT_OVERFLOW))
    state = state.replace(tree=tree.replace(paired_box=jnp.where(lost, blank.paired_box, tree.paired_box)))
    state = with_pairs(
        state,
        flags=jnp.where(lost, 0, table.flags),
        colour=jnp.where(lost, -1, table.colour),
        free=jnp.where(lost, arange(pairs), table.free),
    )
    state = with_bodies(
        state, pending=bodies.pending | (lost & bodies.alive).astype("uint8") * (Pending.VISIT | Pending.REFRESH)
    )
    state = with_ledger(state, pairs=jnp.where(lost, 0, state.ledger.pairs), pairs_lost=0)
    return state.replace(status=state.status & ~int(Status.CONTACT_OVERFLOW | Status.BODY_OVERFLOW))


def _enclosing(nodes: jax.Array, levels: Levels) -> jax.Array:
    """Computes the ancestors from the leaves."""
    ends = [*levels.starts[1:], levels.nodes]
    for level in reversed(range(1, levels.depth)):
        merged = nodes[levels.starts[level] : ends[level]].reshape(-1, FAN, 6).min(1)
        nodes = nodes.at[levels.starts[level - 1] : levels.starts[level - 1] + len(merged)].set(merged)
    return nodes


_resize = jax.jit(lambda state, *sizes: each_world(lambda world: _grow(world, *sizes), state), static_argnums=(1, 2))


def resize(state: State, capacity: Capacity) -> State:
    """The same simulation with at least this much room in every world, and its overflow bits cleared.

    `spare_bodies` counts the slots that are free afterwards. Nothing shrinks, and handles stay valid. Under `jit`,
    where it is not known which slots are free, that many slots are added.
    """
    check_state(state)
    if not isinstance(capacity, Capacity):
        raise TypeError(f"capacity must be a Capacity, such as Capacity(contacts=128), got {capacity!r}")
    alive, pairs = state.bodies.alive, pair_capacity(state)
    if capacity.contacts is not None and capacity.contacts < pairs:
        raise ValueError(
            f"Capacity.contacts must be at least the present {pairs}, got {capacity.contacts}: resize only adds room"
        )
    in_use = alive.shape[-1] if is_traced(alive) else int(np.asarray(gathered(alive)).sum(-1).max())
    slots = max(alive.shape[-1], in_use + capacity.spare_bodies)
    return _resize(state, slots, capacity.contacts or max(pairs, default_pairs(slots)))
