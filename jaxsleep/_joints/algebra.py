"""Small dense matrices, in batches."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxsleep._math import Pose, Vec, columns, select, stacked, vec


def contract(indices: str, *arrays: Array) -> Array:
    # By default an accelerator would round the factors to 8 or 11 bits.
    return jnp.einsum(indices, *arrays, precision="highest")


def times(matrix: Array, vector: Array) -> Array:
    """For matrices so small that a call of a library would cost more."""
    return (matrix * vector[..., None, :]).sum(-1)


def product(a: Array, b: Array) -> Array:
    return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)


def diagonal(entries: Array) -> Array:
    return entries[..., None] * identity(entries.shape[:-1], entries.shape[-1], entries.dtype)


def identity(batch: tuple[int, ...], size: int, dtype: jnp.dtype) -> Array:
    return jnp.broadcast_to(jnp.eye(size, dtype=dtype), (*batch, size, size))


def inverted(matrix: Array) -> Array:
    """Of positive definite ones."""
    return cho_solve((jnp.linalg.cholesky(matrix), True), identity(matrix.shape[:-2], matrix.shape[-1], matrix.dtype))


def picked(table: Array, index: Array) -> Array:
    """For each lane, these entries of its second axis, and zeros for -1."""
    rows = jnp.take_along_axis(table, index.reshape(index.shape + (1,) * (table.ndim - 2)), 1, mode="clip")
    return jnp.where((index >= 0).reshape(index.shape + (1,) * (table.ndim - 2)), rows, jnp.zeros((), table.dtype))


def upright(orientation: Vec) -> Vec:
    """A row of zeros stands for the world, or for nothing."""
    w, x, y, z = orientation
    return vec(select((w == 0) & (x == 0) & (y == 0) & (z == 0), 1.0, w), x, y, z)


def pose_of(packed: Array) -> Pose:
    return Pose(columns(packed[..., :3]), upright(columns(packed[..., 3:])))


def packed(pose: Pose) -> Array:
    return stacked(vec(*pose.position, *pose.orientation))
