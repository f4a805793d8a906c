"""Gathers and scatters the rows of a table, addressed by row numbers, as a contiguous span or as one block.

An unused lane has the index `NOWHERE`, which is past the end of any table. A gather then clamps it to the last row and
a scatter drops it, whereas -1 would write to the last row.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxsleep._runtime.primitives.make import make_primitive

NOWHERE = 2**31 - 1
_WITHIN: dict[str, Any] = {"mode": "clip", "unique_indices": True, "wrap_negative_indices": False}
_SCATTERS = {"set": lax.scatter, "add": lax.scatter_add, "min": lax.scatter_min, "max": lax.scatter_max}


class Span(struct.PyTreeNode):
    """Addresses `width` consecutive rows."""

    start: Array
    width: int = struct.field(pytree_node=False)


class Block(NamedTuple):
    """Addresses one entry of a scratch table of shape (chunk, column, lane), which needs no transposing."""

    chunk: Array


class LaneBlocks(NamedTuple):
    """Addresses a table like a `Block`, but with an entry of its own for each lane."""

    chunks: Array  # (lane,)
    alike: Array | None  # whether all lanes have the same one, which is much quicker; `None` never tries that


def _each_lane(index: LaneBlocks) -> tuple[Any, ...]:
    return index.chunks, ..., lax.iota(jnp.int32, len(index.chunks))


def _take_by_lane(table: Array, index: LaneBlocks) -> Array:
    def slowly() -> Array:
        return jnp.moveaxis(table.at[_each_lane(index)].get(**_WITHIN), 0, -1)

    return (
        slowly() if index.alike is None else lax.cond(index.alike, lambda: take(table, Block(index.chunks[0])), slowly)
    )


def _add_by_lane(table: Array, index: LaneBlocks, rows: Array) -> Array:
    def slowly(table: Array) -> Array:
        return table.at[_each_lane(index)].add(jnp.moveaxis(rows, -1, 0), **_WITHIN)

    if index.alike is None:
        return slowly(table)
    # Native code updates a table in place only if one branch leaves it alone.
    table = lax.cond(index.alike, lambda x: add(x, Block(index.chunks[0]), rows), lambda x: x, table)
    return lax.cond(index.alike, lambda x: x, slowly, table)


# An array of row numbers is (lane,), or (side, lane) for several rows per lane.
Index = Array | Span | Block | LaneBlocks


def _allocated(rows: Array, *, shape: tuple[int, ...], dtype: Any, fill: int, only_last: bool) -> list[Array]:
    return [
        lax.empty(shape, dtype).at[-1:].set(jnp.asarray(fill, dtype)) if only_last else jnp.full(shape, fill, dtype)
    ]


_scratch = make_primitive(
    "scratch", lambda rows, shape, dtype, **_: [rows.update(shape=shape, dtype=dtype)], _allocated
)


def scratch(shape: tuple[int, ...], dtype: Any, rows: Any = 0, fill: int = 0) -> Array:
    """Allocates a table whose first `rows` rows and last row hold `fill`. The other rows are uninitialised."""
    only_last = isinstance(rows, int) and rows == 0
    return _scratch.bind(integer(rows), shape=shape, dtype=np.dtype(dtype), fill=fill, only_last=only_last)[0]


def integer(size: Any) -> Any:
    """Converts a size, which is symbolic in a native program, to an int32 value."""
    return np.int32(size) if isinstance(size, int | np.integer) else jnp.asarray(size, "int32")


def lane_axis(index: Index) -> int:
    """Returns the axis along which the lanes lie in the result of `take`."""
    return -1 if isinstance(index, Block | LaneBlocks) else 0 if isinstance(index, Span) else index.ndim - 1


def take(table: Array, index: Index) -> Array:
    """Gathers rows, and clamps indices that are out of range."""
    if isinstance(index, LaneBlocks):
        return _take_by_lane(table, index)
    if isinstance(index, Block):
        return lax.dynamic_index_in_dim(table, index.chunk, keepdims=False, allow_negative_indices=False)
    if isinstance(index, Span):
        return lax.dynamic_slice_in_dim(table, index.start, index.width, allow_negative_indices=False)
    numbers = lax.GatherDimensionNumbers(_window_axes(table, index), (0,), (0,))
    return lax.gather(table, lax.expand_dims(index, (-1,)), numbers, (1, *table.shape[1:]), mode="clip")


def _window_axes(table: Array, index: Array) -> tuple[int, ...]:
    return tuple(range(index.ndim, index.ndim + table.ndim - 1))


def put(table: Array, index: Index, rows: Any) -> Array:
    """Overwrites rows. A row number that is out of range is dropped."""
    if isinstance(index, LaneBlocks):
        raise TypeError("blocks of lanes can only be read and added to")
    if isinstance(index, Block | Span):
        start, rows = (index.chunk, lax.expand_dims(rows, (0,))) if isinstance(index, Block) else (index.start, rows)
        return lax.dynamic_update_slice_in_dim(table, rows, start, 0, allow_negative_indices=False)
    return combine("set", table, index, rows)


def add(table: Array, index: Index, rows: Any) -> Array:
    """Adds to rows. Repeated row numbers accumulate, and those out of range are dropped."""
    if isinstance(index, LaneBlocks):
        return _add_by_lane(table, index, rows)
    if isinstance(index, Block | Span):
        return put(table, index, take(table, index) + rows)
    return combine("add", table, index, rows)


def add_by_lane(table: Array, index: Index, rows: Any) -> Array:
    """Adds like `add`, but in lane-major order, so that a sum does not depend on where a chunk ends."""
    if isinstance(index, Array) and index.ndim == 2:
        index, rows = index.T, rows.swapaxes(0, 1)
    return add(table, index, rows)


def combine(operation: str, table: Array, index: Array, rows: Any) -> Array:
    """Scatters with "set", "add", "min" or "max". The row numbers of a "set" of floats must be unique."""
    rows = jnp.broadcast_to(jnp.asarray(rows, table.dtype), index.shape + table.shape[1:])
    numbers = lax.ScatterDimensionNumbers(_window_axes(table, index), (0,), (0,))
    # Without unique indices, the JVP of an overwrite builds a table of the winning updates for each chunk.
    unique = operation == "set" and jnp.issubdtype(table.dtype, jnp.floating)
    return _SCATTERS[operation](table, lax.expand_dims(index, (-1,)), rows, numbers, unique_indices=unique, mode="drop")


def only(condition: Array | bool, index: Array) -> Array:
    """Returns `index` where the condition holds, and `NOWHERE` elsewhere."""
    return lax.select(jnp.broadcast_to(condition, index.shape), index, lax.full(index.shape, NOWHERE, index.dtype))


def used(index: Array) -> Array:
    """Returns the mask of the lanes whose index is not `NOWHERE`."""
    return lax.ne(index, np.int32(NOWHERE))


def or_zero(rows: Array, index: Index) -> Array:
    """Zeroes the unused lanes of rows that were gathered at `index`."""
    if not isinstance(index, Array):
        return rows
    return jnp.where(lax.expand_dims(used(index), range(index.ndim, rows.ndim)), rows, jnp.zeros((), rows.dtype))
