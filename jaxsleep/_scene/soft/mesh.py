"""Builds one soft body's row of `FemMesh`, and its surface faces, from its vertices and cells."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._geometry.bvh import spatial_order
from jaxsleep._state.arguments import Values, is_traced, namespace

# The side opposite each corner, by the number of corners. A tetrahedron's run anticlockwise, seen from outside.
_SIDES = {2: [[1], [0]], 3: [[1, 2], [2, 0], [0, 1]], 4: [[1, 2, 3], [0, 3, 2], [0, 1, 3], [0, 2, 1]]}


class SoftMesh(NamedTuple):
    """Holds one soft body's FEM mesh, its surface faces, and the piece of each vertex."""

    fem_mesh: Values  # its `members` are vertex numbers
    faces: np.ndarray  # (face, 3), vertex numbers
    face_cells: np.ndarray
    pieces: np.ndarray  # (vertex,), from 0


def _sides(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the side opposite each corner of each cell, and the two indices of each side that two cells share."""
    sides = cells[:, _SIDES[cells.shape[1]]].reshape(cells.size, -1)
    keys = np.sort(sides, 1)
    order = np.lexsort(keys.T)
    twins = np.flatnonzero((np.diff(keys[order], axis=0) == 0).all(1))
    return sides, order[twins], order[twins + 1]


def _length(xp: Any, vectors: Any) -> Any:
    return xp.sqrt((vectors**2).sum(-1))


def _cells(xp: Any, corners: Any) -> tuple[Any, Any]:
    """Returns the shape-function gradients and the measures of cells, from their (cell, corner, 3) rest positions.

    The gradients of a segment or a triangle are given in an orthonormal frame of its own.
    """
    edges = corners[:, 1:] - corners[:, :1]
    if (dimension := edges.shape[1]) < 3:
        edges = xp.linalg.cholesky(edges @ edges.swapaxes(1, 2))
    return xp.linalg.inv(edges).transpose(2, 1, 0), xp.linalg.det(edges) / math.factorial(dimension)


def _hinge_weights(xp: Any, corners: Any) -> Any:
    """Returns the weights of the quadratic bending energy, from (corner, hinge, 3) rest positions.

    The two cells' own corners come first, and then those that they share. The weighted sum of the corners is zero if
    the hinge is flat, and otherwise grows as its angle over the root of its width.
    """
    if len(corners) == 3:
        a, b = (_length(xp, corners[i] - corners[2]) for i in range(2))
        return xp.stack([1 / a, 1 / b, -1 / a - 1 / b]) / xp.sqrt((a + b) / 2)[None]
    edge, wings = corners[3] - corners[2], corners[:2] - corners[2:3]
    length = _length(xp, edge)
    along, heights = (
        (wings * edge[None]).sum(-1) / length[None] ** 2,
        _length(xp, xp.cross(wings, edge[None])) / length[None],
    )
    weights = xp.concatenate([1 / heights, xp.stack([((along - 1) / heights).sum(0), -(along / heights).sum(0)])])
    return weights * xp.sqrt(2 * length / heights.sum(0))[None]


def _pieces(count: int, cells: np.ndarray) -> np.ndarray:
    """Labels the connected component of each vertex."""
    from scipy.sparse import coo_array, csgraph

    ends = np.concatenate([cells[:, pair] for pair in itertools.pairwise(range(cells.shape[1]))]).T
    return csgraph.connected_components(coo_array((np.ones(ends.shape[1]), tuple(ends)), (count, count)), False)[1]


def build_fem_mesh(vertices: Any, cells: np.ndarray) -> SoftMesh:
    """Builds the FEM mesh, the hinges and the surface of a soft body.

    Members and faces are sorted spatially, so that clusters are compact, unless the vertices are traced.
    """
    xp, (count, corners) = namespace(vertices), cells.shape

    def compact(points: Any) -> np.ndarray:
        return np.arange(len(points)) if is_traced(points) else spatial_order(points)

    sides, first, second = _sides(cells)
    if corners == 4:
        outer = np.setdiff1d(np.arange(cells.size), [first, second])
        faces, face_cells, first, second = sides[outer], outer // 4, first[:0], second[:0]
    else:
        faces, face_cells = cells[:, [0, 1, 2 % corners]], np.arange(count)
    own = cells.ravel()[np.stack([first, second])]
    hinges, members = np.concatenate([own, sides[first].T]), compact(vertices)
    weights = _hinge_weights(xp, vertices[hinges]) if len(first) else np.zeros(hinges.shape)
    place, order = np.argsort(members), compact(vertices[faces].mean(1))
    gradients, measure = _cells(xp, vertices[cells])
    fem_mesh = {"members": members, "cells": place[cells.T], "gradients": gradients, "measure": measure}
    fem_mesh |= {"hinges": place[hinges], "hinge_cells": np.stack([first, second]) // corners, "hinge_weights": weights}
    return SoftMesh(fem_mesh, faces[order], face_cells[order], _pieces(len(vertices), cells))
