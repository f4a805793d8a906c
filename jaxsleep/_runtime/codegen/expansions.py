"""Decomposes some primitives into simpler ones. Each function takes its primitive's operands and parameters."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def _arg_extreme(largest: bool, x: Array, axes: tuple[int], index_dtype: Any) -> Array:
    """Computes `argmax` or `argmin`. The first index wins a tie, and NaN beats every number."""
    (axis,) = axes
    extreme = (x.max if largest else x.min)(axis, keepdims=True)
    places = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.where((x == extreme) | (x != x), places, jnp.iinfo(index_dtype).max).min(axis)


def _sort_key(key: Array) -> Array:
    """Maps floats to integers in the order of `lax.sort`: both zeros are equal, and NaN comes last."""
    if not jnp.issubdtype(key.dtype, jnp.floating):
        return key
    key = jnp.where(key == 0, 0, jnp.where(key != key, jnp.nan, key))
    bits = lax.bitcast_convert_type(key, f"int{8 * key.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _sort(*arrays: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array]:
    """Sorts all rows by a stable bottom-up merge sort. It sorts a permutation, and applies that at the end."""
    moved = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    keys, size = [_sort_key(x.ravel()) for x in moved[:num_keys]], moved[0].size
    length, end = jnp.asarray(moved[0].shape[-1], "int32"), jnp.asarray(size, "int32")

    def entry(table: Array, i: Array) -> Array:
        return lax.dynamic_index_in_dim(table, i, keepdims=False, allow_negative_indices=False)

    def merge_runs(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        run, order = carry

        def merge_two(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            start, merged = carry
            left_in_row = length - lax.rem(start, length)
            middle = start + lax.min(run, left_in_row)
            stop = middle + lax.min(run, start + left_in_row - middle)

            def take_next(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                i, j, merged = carry
                a, b, less = entry(order, i), entry(order, j), jnp.bool_(False)
                for key in reversed(keys):
                    less = (entry(key, b) < entry(key, a)) | (less & (entry(key, b) == entry(key, a)))
                second = (j < stop) & (less | (i >= middle))
                merged = lax.dynamic_update_index_in_dim(merged, lax.select(second, b, a), i + j - middle, 0)
                return lax.select(second, i, i + 1), lax.select(second, j + 1, j), merged

            return stop, lax.while_loop(lambda c: (c[0] < middle) | (c[1] < stop), take_next, (start, middle, merged))[
                2
            ]

        return 2 * run, lax.while_loop(lambda c: c[0] < end, merge_two, (jnp.int32(0), jnp.zeros_like(order)))[1]

    order = lax.while_loop(lambda c: c[0] < length, merge_runs, (jnp.int32(1), lax.iota("int32", size)))[1]
    return [jnp.moveaxis(x.ravel().at[order].get(mode="clip").reshape(x.shape), -1, dimension) for x in moved]


def _tile(x: Array, reps: tuple[int, ...]) -> Array:
    spread = [size for pair in zip(reps, x.shape, strict=True) for size in pair]
    tiled = lax.broadcast_in_dim(x, spread, range(1, 2 * x.ndim, 2))
    return tiled.reshape([count * size for count, size in zip(reps, x.shape, strict=True)])


EXPANSIONS: dict[str, Any] = {
    "argmax": lambda x, **params: _arg_extreme(True, x, **params),
    "argmin": lambda x, **params: _arg_extreme(False, x, **params),
    "sort": _sort,
    "tile": _tile,
}
