"""Defines the shapes that are given by static vertices: the convex hull, the triangle mesh and the height field.

Their sizes are the half extents of their local AABB. Their vertices are an `Asset`, which a batch holds once.
"""

from typing import Any

import jax
import numpy as np

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.assets import Asset
from jaxsleep._geometry.shapes.shape_type import Shape, ShapeType
from jaxsleep._geometry.trimesh import grid_triangles


def _checked_array(owner: str, name: str, value: Any, columns: int | None = 3) -> np.ndarray:
    """Validates a finite, untraced array of shape (n, columns), or of any shape if `columns` is `None`."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        raise TypeError(f"the {name} of a {owner} are static, so they cannot be traced. Register it with add_shape.")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"the {name} of a {owner} must be an array, but its rows differ in length") from None
    if array.dtype.kind not in "fiu":
        raise TypeError(f"the {name} of a {owner} must be numbers, got {array.dtype}")
    if not array.size:
        raise ValueError(f"the {name} of a {owner} are empty")
    if columns and (array.ndim != 2 or array.shape[1] != columns):
        raise ValueError(f"the {name} of a {owner} must have shape (n, {columns}), got shape {array.shape}")
    if (wrong := np.argwhere(~(abs(array) < FAR))).size:
        at = ", ".join(map(str, wrong[0]))
        raise ValueError(f"the {name} of a {owner} must be finite, with no NaN, but [{at}] is {array[*wrong[0]]}")
    return array


def checked_asset(shape: ShapeType, vertices: Any, faces: Any) -> Asset:
    """Validates a user's vertices and faces, and builds their `Asset`. A hull ignores `faces`."""
    name = shape.name
    vertices = _checked_array(name, "vertices", vertices)
    if not shape.triangles:
        return Asset(shape, vertices, np.zeros((0, 3)))
    faces = _checked_array(name, "faces", faces)
    if (wrong := np.argwhere((faces < 0) | (faces >= len(vertices)) | (faces % 1 != 0))).size:
        raise ValueError(
            f"face {wrong[0, 0]} of a {name} has the index {faces[*wrong[0]]}, which is out of range: "
            f"its vertices are numbered from 0 to {len(vertices) - 1}"
        )
    return Asset(shape, vertices, faces)


class Vertices(Shape):
    """Is the base of the shapes whose geometry is static and is preprocessed once."""

    asset: Asset

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vertices) and self.asset == other.asset

    def __hash__(self) -> int:
        return hash(self.asset)

    def __repr__(self) -> str:
        return repr(self.asset)


class ConvexHull(Vertices):
    """Describes the convex hull of `vertices`, an (n, 3) array in metres. Any of them may lie inside or repeat."""

    def __init__(self, vertices: Any) -> None:
        self.asset = checked_asset(HULL, vertices, None)


class Mesh(Vertices):
    """Describes a two-sided triangle mesh, for static and kinematic bodies.

    `vertices` is an (n, 3) array in metres, and each row of `faces` holds three indices into it, in either winding.
    """

    def __init__(self, vertices: Any, faces: Any) -> None:
        self.asset = checked_asset(MESH, vertices, faces)


class HeightField(Vertices):
    """Describes terrain, static by default. `heights[i, j]` is its z in metres, with i along x and j along y.

    The grid is centred on the origin. `cell_size` is its spacing: one number, or one for x and one for y.
    """

    def __init__(self, heights: Any, cell_size: Any) -> None:
        heights, cell = (
            _checked_array("HeightField", "heights", heights, None),
            _checked_array("HeightField", "cells", cell_size, None),
        )
        if heights.ndim != 2 or min(heights.shape) < 2:
            raise ValueError(f"the heights of a HeightField must be a grid of at least 2 x 2, got {heights.shape}")
        if cell.shape not in ((), (2,)) or (cell <= 0).any():
            raise ValueError(f"cell_size of a HeightField must be one or two positive numbers, got {cell_size!r}")
        self.asset = Asset(HEIGHT_FIELD, *grid_triangles(heights, np.broadcast_to(cell, 2)))


HULL = ShapeType(number=7, public=ConvexHull, shown=(), has_asset=True, polyhedral=True)
MESH = ShapeType(number=8, public=Mesh, shown=(), has_asset=True, triangles=True)
HEIGHT_FIELD = ShapeType(number=9, public=HeightField, shown=(), has_asset=True, triangles=True, solid_below=True)
