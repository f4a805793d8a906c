"""Provides batched linear algebra for small dense matrices, and packs poses."""

import jax.numpy as jnp
from jax import Array

from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import Pose, Vec, columns, maximum, reciprocal, root, select, stacked, total, vec


def contract(indices: str, *arrays: Array) -> Array:
    """Evaluates an einsum at full precision."""
    # By default an accelerator would round the factors to 8 or 11 bits.
    return jnp.einsum(indices, *arrays, precision="highest")


def times(matrix: Array, vector: Array) -> Array:
    """Multiplies matrices by vectors."""
    return contract("...ij,...j->...i", matrix, vector)


def product(a: Array, b: Array) -> Array:
    """Multiplies matrices by matrices."""
    return contract("...ij,...jk->...ik", a, b)


def diagonal(entries: Array) -> Array:
    size = entries.shape[-1]
    return entries[..., None] * jnp.broadcast_to(jnp.eye(size, dtype=entries.dtype), (*entries.shape, size))


def _inverse_cholesky(matrix: Vec, least: Vec) -> Vec:
    size = len(matrix)
    lower, result = ([[0 * least[0]] * size for _ in range(size)] for _ in range(2))
    for j in range(size):
        column = [total([matrix[i][j], *(-lower[i][k] * lower[j][k] for k in range(j))]) for i in range(size)]
        result[j][j] = reciprocal(root(maximum(column[j], least[j])))
        for i in range(j + 1, size):
            lower[i][j] = column[i] * result[j][j]
        for k in range(j):
            result[j][k] = -total(lower[j][i] * result[i][k] for i in range(k, j)) * result[j][j]
    return Vec(map(Vec, result))


def inverse_cholesky(matrix: Array, least: Array) -> Array:
    """Returns the inverse of a small matrix's Cholesky factor. No pivot falls below its `least`, despite rounding."""
    rows = fused(_inverse_cholesky, Vec(columns(matrix[..., i, :]) for i in range(matrix.shape[-1])), columns(least))
    return jnp.stack(list(map(stacked, rows)), -2)


def picked(table: Array, index: Array) -> Array:
    """Gathers these entries of the second axis in each lane, with zeros for -1."""
    rows = jnp.take_along_axis(table, index.reshape(index.shape + (1,) * (table.ndim - 2)), 1, mode="clip")
    return jnp.where((index >= 0).reshape(index.shape + (1,) * (table.ndim - 2)), rows, jnp.zeros((), table.dtype))


def or_identity(orientation: Vec) -> Vec:
    """Replaces a zero quaternion, as gathered for the world or for padding, by the identity."""
    w, x, y, z = orientation
    return vec(select((w == 0) & (x == 0) & (y == 0) & (z == 0), 1.0, w), x, y, z)


def pose_of(packed: Array) -> Pose:
    """Unpacks poses from rows of a position and a quaternion. A row of zeros gives the identity."""
    return Pose(columns(packed[..., :3]), or_identity(columns(packed[..., 3:])))


def packed(pose: Pose) -> Array:
    """Packs poses into rows of a position and a quaternion."""
    return stacked(vec(*pose.position, *pose.orientation))
