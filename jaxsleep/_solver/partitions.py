"""Divides the bodies of a large world into partitions that no constraint joins, so that threads can solve them at once.

A partition's tables also fit in the L2 cache. Two islands belong to one partition if a contact between them is solved,
which happens before they touch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._runtime.access import only, put, scratch, take, used
from jaxsleep._runtime.graph.union_find import components
from jaxsleep._runtime.lists import Rows, arange, count_up, when
from jaxsleep._runtime.math import any_of
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import (
    Active,
    EdgeLists,
    has_end_in,
    holds,
    island_rows,
    pair_ends,
    with_ends,
)
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.state import State

_PARTITION_BODIES = 400  # moving bodies in each partition
_MOST_PARTITIONS = 64  # because each fills a few tables that have a row for every body


class _PartitionedRows(NamedTuple):
    """Holds a list and, if there are several partitions, a copy sorted by partition with the chunk where each ends."""

    whole: Rows
    rows: Rows
    ends: Array

    def part(self, partition: Array, several: Array) -> Rows:
        """Lists the rows of one partition, which are all rows unless there are `several`."""

        def keep(rows: Array, kept: Rows) -> Rows:
            return kept.append(rows, used(rows))

        first = jnp.where(partition > 0, take(self.ends, partition - 1), 0)
        own = self.whole.fold(keep, self.whole.cleared(), ~several)
        return count_up(take(self.ends, partition) - first, lambda k, own: keep(self.rows.chunk(first + k), own), own)


class Partitions(NamedTuple):
    """Holds the number of partitions, and the bodies and pairs of each."""

    number: Array
    bodies: _PartitionedRows
    pairs: _PartitionedRows

    def rows(self, partition: Array) -> tuple[Rows, Rows]:
        """Lists the bodies and the pairs of one partition."""
        return self.bodies.part(partition, self.number > 1), self.pairs.part(partition, self.number > 1)


def _assign_partitions(worlds: State, pool: Pool, active: Active, bodies: Rows, moving: Array, count: Array) -> Array:
    """Returns each body's partition. Union-find merges the islands, and each partition gets equally many components."""
    pairs, dynamic = worlds.pairs, moving & worlds.bodies.mobile

    def is_bridge(rows: Array) -> Array:
        near = (take(pairs.colour, rows) >= 0) & ~has(take(pairs.flags, rows), PairFlag.TOUCHING)
        return any_of([near, *(has_end_in(worlds, pool, mask, rows) for mask in active.features.proxies(worlds))])

    def joined(mask: Array, ends_of: Callable[[Array], Array], rows: Array) -> Array:
        ends = ends_of(rows)
        return only(holds(mask, ends).all(0)[None], ends)

    def start(rows: Array, parent: Array) -> Array:
        label = island_rows(pool, worlds.bodies.island, rows)
        return put(parent, rows, jnp.where(holds(dynamic, rows) & holds(dynamic, label) & (label < rows), label, rows))

    bridges = functools.partial(joined, dynamic, functools.partial(pair_ends, pool, pairs.bodies))
    edges: EdgeLists = [(active.pairs.filter(is_bridge), bridges)]
    edges += [(rows, functools.partial(joined, moving, ends)) for rows, ends in with_ends(worlds, pool, active.edges)]
    root = components(bodies.fold(start, scratch((pool.size,), "int32")), bodies, edges)
    roots = bodies.filter(lambda rows: take(root, rows) == rows)

    def number(k: Array, partition: Array) -> Array:
        return put(partition, roots.chunk(k), lax.div((k * pool.width + arange(pool.width)) * count, roots.count))

    of_root = count_up(roots.chunks, number, scratch((pool.size,), "int32"))
    return bodies.fold(
        lambda rows, partition: put(partition, rows, take(of_root, take(root, rows))), scratch((pool.size,), "int32")
    )


def find_partitions(
    worlds: State, pool: Pool, active: Active, bodies: Rows, moving: Array, ends: Callable[[Array], Array]
) -> Partitions:
    """Partitions `bodies`, which lists those that are `moving`. `ends` gives the bodies that each pair moves."""
    number = jnp.clip(bodies.count // _PARTITION_BODIES, 1, _MOST_PARTITIONS)
    blank = scratch((pool.size,), "int32")
    partition = when(number > 1, lambda _: _assign_partitions(worlds, pool, active, bodies, moving, number), blank)

    def of_pair(rows: Array) -> Array:
        return only(take(worlds.pairs.colour, rows) >= 0, take(partition, ends(rows).min(0)))

    def sort(rows: Rows, key: Callable[[Array], Array]) -> _PartitionedRows:
        return _PartitionedRows(
            rows, *rows.replace(count=jnp.where(number > 1, rows.count, 0)).sort(key, _MOST_PARTITIONS)
        )

    return Partitions(number, sort(bodies, functools.partial(take, partition)), sort(active.pairs, of_pair))
