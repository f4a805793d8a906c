"""The ways in which a chunk addresses a table: by row numbers, as a span of rows, or as one block.

A lane that is not in use points past the end of its table. A read then gives the last row and a write is dropped,
whereas -1 would write to the last row.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxsleep._pool.calls import called_if_large, tracing_for_cpu

NOWHERE = 2**31 - 1


class Span(struct.PyTreeNode):
    """Consecutive rows."""

    start: Array
    width: int = struct.field(pytree_node=False)


class Block(NamedTuple):
    """One entry of a scratch table of shape (chunk, column, lane), which needs no transposing."""

    chunk: Array


Index = Array | Span | Block  # an array of row numbers is (lane,), or (side, lane) for several rows per lane


def scratch(shape: tuple[int, ...], dtype: Any, count: Array) -> Array:
    """A table of zeros. XLA's CPU backend fills one with short rows number by number, and a flat one in vectors.

    Waiting for the `count` of the work that will use it keeps the filling inside any loop that decides on that work.
    """
    if not tracing_for_cpu.value:
        return jnp.zeros(shape, dtype)
    return lax.optimization_barrier((jnp.zeros(math.prod(shape), dtype), count))[0].reshape(shape)


def lane_axis(index: Index) -> int:
    return -1 if isinstance(index, Block) else 0 if isinstance(index, Span) else index.ndim - 1


@called_if_large
def take(table: Array, index: Index) -> Array:
    if isinstance(index, Block):
        return lax.dynamic_index_in_dim(table, index.chunk, keepdims=False, allow_negative_indices=False)
    if isinstance(index, Span):
        return lax.dynamic_slice_in_dim(table, index.start, index.width, allow_negative_indices=False)
    return table.at[index].get(mode="clip", wrap_negative_indices=False)


@called_if_large
def _overwrite(table: Array, start: Array, rows: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(table, rows, start, 0, allow_negative_indices=False)


@called_if_large
def _scatter(table: Array, index: Array, rows: Array, *, operation: str) -> Array:
    return getattr(table.at[index], operation)(rows, mode="drop", wrap_negative_indices=False)


def put(table: Array, index: Index, rows: Any) -> Array:
    if isinstance(index, Block | Span):
        start, rows = (index.chunk, rows[None]) if isinstance(index, Block) else (index.start, rows)
        return _overwrite(table, start, rows)
    return combine("set", table, index, rows)


def add(table: Array, index: Index, rows: Any) -> Array:
    if isinstance(index, Block | Span):
        return put(table, index, take(table, index) + rows)
    return combine("add", table, index, rows)


def combine(operation: str, table: Array, index: Array, rows: Any) -> Array:
    """Scatters with "set", "add", "min" or "max"."""
    rows = jnp.broadcast_to(jnp.asarray(rows, table.dtype), index.shape + table.shape[1:])
    # XLA would copy the rows to flatten them.
    return _scatter(table, index.ravel(), rows.reshape(index.size, *table.shape[1:]), operation=operation)


def only(condition: Array | bool, index: Array) -> Array:
    """`index` where the condition holds, and nowhere elsewhere."""
    return lax.select(jnp.broadcast_to(condition, index.shape), index, lax.full_like(index, NOWHERE))


def used(index: Array) -> Array:
    return index != NOWHERE


def or_zero(rows: Array, index: Index) -> Array:
    """Rows that were taken at this index, with zeros for those from nowhere."""
    if not isinstance(index, Array):
        return rows
    return jnp.where(lax.expand_dims(used(index), range(index.ndim, rows.ndim)), rows, jnp.zeros((), rows.dtype))
