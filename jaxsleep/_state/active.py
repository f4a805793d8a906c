"""Lists the rows that a step works on, and maps rows to their worlds, bodies and islands."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxsleep._runtime.access import integer, only, take, used
from jaxsleep._runtime.lists import WORD, Rows, arange, ceil_divide
from jaxsleep._runtime.math import any_of
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.bodies import Colliders
from jaxsleep._state.feature import Feature, Features
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.state import Pairs, State, has_parts, pair_capacity


class Edges(struct.PyTreeNode):
    """Lists the edges that one feature adds to the island graph."""

    rows: Rows
    feature: Feature = struct.field(pytree_node=False)


class Active(NamedTuple):
    """Lists the bodies that a step works on, with their pairs and other edges.

    Each list is grouped by world, in an order that depends on that world alone.
    """

    mask: Array  # (body,)
    bodies: Rows
    pairs: Rows  # the pairs with a listed body
    edges: tuple[Edges, ...]  # likewise, for each feature of the scene

    @property
    def features(self) -> Features:
        return Features(edges.feature for edges in self.edges)


def world_of(rows: Array, per_world: int) -> Array:
    """Returns the world of each pooled row, in a table with `per_world` rows in each world."""
    return only(used(rows), lax.div(rows, integer(per_world)))


def pair_ends(pool: Pool, bodies: Array, rows: Array) -> Array:
    """Returns the (2, lane) pooled body rows of a chunk of pairs, from the `Pairs.bodies` table."""
    first = lax.div(rows, integer(pool.per_world(bodies))) * integer(pool.slots)
    return only(used(rows)[None], take(bodies, rows).T + first[None])


def part_ends(pool: Pool, pairs: Pairs, rows: Array) -> Array:
    """Returns the (2, lane) pooled collider rows of a chunk of pairs."""
    if pairs.colliders is None:
        return pair_ends(pool, pairs.bodies, rows)
    return pair_ends(dataclasses.replace(pool, slots=pool.parts), pairs.colliders, rows)


def owners(pool: Pool, colliders: Colliders, rows: Array) -> Array:
    """Returns the pooled body row of each pooled collider row."""
    if colliders.body is None:
        return rows
    slot = take(colliders.body, rows)
    return only(used(rows) & (slot >= 0), world_of(rows, pool.parts) * pool.slots + slot)


def per_part(pool: Pool, colliders: Colliders, table: Array) -> Array:
    """Spreads a value of each body to its colliders. A collider that never had a body gets zero."""
    if colliders.body is None:
        return table
    rows = owners(pool, colliders, arange(colliders.body.shape[0]))
    return jnp.where(used(rows), take(table, rows), jnp.zeros((), table.dtype))


def listed_parts(worlds: State, pool: Pool, active: Active) -> Rows:
    """Lists the colliders of the active bodies."""
    return pool.listed(per_part(pool, worlds.colliders, active.mask)) if has_parts(worlds) else active.bodies


def swapped(ends: Array, swap: Array) -> Array:
    """Exchanges the two ends in the lanes where `swap` holds."""
    return jnp.where(swap[None], ends[::-1], ends)


def island_rows(pool: Pool, island: Array, rows: Array) -> Array:
    """Returns the pooled row of the body that labels each body's island, or nowhere."""
    label = take(island, rows)
    return only(used(rows) & (label >= 0), rows - lax.rem(rows, integer(pool.slots)) + label)


def rows_below(pool: Pool, counts: Array, per_world: int, keep: Callable[[Array, Array], Any]) -> Rows:
    """Lists the rows for which `keep(rows, world)` holds, among the first `counts` rows of each world in a table."""
    if not pool.mode.native:
        rows = only((arange(per_world)[None] < counts[:, None]).reshape(-1), arange(pool.worlds * per_world))
        return pool.listed(used(rows) & keep(rows, world_of(rows, per_world)))
    words = ceil_divide(per_world, WORD)
    counts = jnp.minimum(counts, integer(per_world))
    in_use = Rows.of((arange(words)[None] * WORD < counts[:, None]).reshape(-1), pool.width // WORD * 4)

    def scan(word: Array, found: Rows) -> Rows:
        world = world_of(word, words)
        slot = (word - world * words)[:, None] * WORD + arange(WORD)[None]
        counted = slot < jnp.where(used(word), take(counts, world), 0)[:, None]
        rows = (world[:, None] * per_world + slot).reshape(-1)
        return found.append(rows, counted.reshape(-1) & keep(rows, jnp.repeat(world, WORD)))

    return in_use.fold(scan, Rows.empty(pool.worlds * per_world, pool.width))


def pairs_of(worlds: State, pool: Pool, mask: Array) -> Rows:
    """Lists the pairs with a body in the mask. It reads only worlds with such a body, and rows that were ever used."""

    def is_wanted(rows: Array, world: Array) -> Array:
        a, b = take(mask, take(worlds.pairs.bodies, rows).T + (world * integer(pool.slots))[None])
        return a | b

    def is_live(rows: Array) -> Array:
        return has(take(worlds.pairs.flags, rows), PairFlag.LIVE)

    reach = jnp.where(pool.by_world(mask).any(1), worlds.ledger.pair_reach, 0)
    # The scan is most of what a sleeper's pair costs, so it leaves the flags to a second pass.
    listed = rows_below(pool, reach, pair_capacity(worlds), is_wanted)
    return listed.filter(is_live)


def has_end_in(worlds: State, pool: Pool, mask: Array, rows: Array) -> Array:
    """Returns whether each of these pairs has a body in a mask."""
    a, b = take(mask, pair_ends(pool, worlds.pairs.bodies, rows))
    return a | b


def rigid_pairs(worlds: State, pool: Pool, active: Active) -> Rows:
    """Lists the active pairs without a proxy, which are those that have manifolds."""
    proxies = active.features.proxies(worlds)

    def is_rigid(rows: Array) -> Array:
        return ~any_of(has_end_in(worlds, pool, mask, rows) for mask in proxies)

    return active.pairs.filter(is_rigid) if proxies else active.pairs


def pooled_rows(table: Array, rows: Array, worlds: int, per_world: int) -> Array:
    """Reads a table whose entries are rows of another table, and returns them as pooled rows. -1 becomes nowhere."""
    entries = take(table, rows)
    world = lax.expand_dims(world_of(rows, table.shape[0] // worlds), range(rows.ndim, entries.ndim))
    return only(used(world) & (entries >= 0), world * per_world + entries)


def holds(mask: Array, rows: Array) -> Array:
    """Reads a mask at these rows, and gives false for nowhere."""
    return used(rows) & take(mask, rows)


EdgeLists = list[tuple[Rows, Callable[[Array], Array]]]


def list_edges(worlds: State, pool: Pool, features: Features, mask: Array) -> tuple[Edges, ...]:
    """Lists each feature's edges that have an end in a mask of bodies."""
    return tuple(Edges(feature.list_edges(worlds, pool, mask), feature) for feature in features)


def with_ends(worlds: State, pool: Pool, edges: tuple[Edges, ...]) -> EdgeLists:
    """Pairs each list of edges with the function that gives their ends."""
    return [(x.rows, functools.partial(x.feature.edge_ends, worlds, pool)) for x in edges]


def list_rows(worlds: State, pool: Pool, features: Features, mask: Array) -> Active:
    """Lists the bodies in a mask, with their pairs and other edges."""
    return Active(mask, pool.listed(mask), pairs_of(worlds, pool, mask), list_edges(worlds, pool, features, mask))
