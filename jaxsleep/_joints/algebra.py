"""Small dense matrices, in batches."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsleep._math import Pose, Vec, columns, maximum, reciprocal, root, select, stacked, total, vec
from jaxsleep._pool.jacobians import fused

_SMALL = 10  # rows; up to here a matrix is factorised faster in one loop over the batch than by a library


def contract(indices: str, *arrays: Array) -> Array:
    # By default an accelerator would round the factors to 8 or 11 bits.
    return jnp.einsum(indices, *arrays, precision="highest")


def times(matrix: Array, vector: Array) -> Array:
    return contract("...ij,...j->...i", matrix, vector)


@jax.custom_jvp
@jax.jit
def combined(weights: Array, rows: Array) -> Array:
    """The sum of a matrix's rows, with these weights. On the CPU it vectorises, and `times` inside a loop does not."""
    return product(weights[..., None, :], rows)[..., 0, :]


@combined.defjvp
def _combined_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return jax.jvp(functools.partial(contract, "...i,...ij->...j"), primals, tangents)


def product(a: Array, b: Array) -> Array:
    """Of matrices so small that a call of a library would cost more."""
    return total(a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1]))


def summed(array: Array, axis: int = -1) -> Array:
    """Along a short axis, for which `sum` is many times slower on the CPU."""
    return total(jnp.unstack(array, axis=axis))


def diagonal(entries: Array) -> Array:
    return entries[..., None] * identity(entries.shape[:-1], entries.shape[-1], entries.dtype)


def identity(batch: tuple[int, ...], size: int, dtype: jnp.dtype) -> Array:
    return jnp.broadcast_to(jnp.eye(size, dtype=dtype), (*batch, size, size))


def inverted(matrix: Array) -> Array:
    """Of positive definite ones."""
    if matrix.shape[-1] <= _SMALL:
        half = whitening(matrix, jnp.finfo(matrix.dtype).eps * jnp.diagonal(matrix, axis1=-2, axis2=-1))
        return product(half.mT, half)
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return cho_solve((lower, True), identity(matrix.shape[:-2], matrix.shape[-1], matrix.dtype))


def _whitening(matrix: Vec, least: Vec) -> Vec:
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


def whitening(matrix: Array, least: Array) -> Array:
    """The inverse of a small matrix's Cholesky factor. No pivot falls below its `least`, even if rounding would."""
    rows = fused(_whitening, Vec(columns(matrix[..., i, :]) for i in range(matrix.shape[-1])), columns(least))
    return jnp.stack(list(map(stacked, rows)), -2)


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
