"""The shapes that users build bodies from. Sizes may be traced, and may be arrays that give each body its own."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxsleep._constants import FAR
from jaxsleep._geometry.assets import Asset
from jaxsleep._geometry.kinds import Geometry
from jaxsleep._geometry.triangles import grid_triangles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plane:
    """The boundary of a solid half-space through the body's origin, with its outward `normal`. It cannot be dynamic."""

    normal: Any = (0, 0, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sphere:
    """A ball with this `radius` in metres."""

    radius: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Box:
    """A box that reaches `half_extents` metres from its origin along x, y and z."""

    half_extents: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Capsule:
    """All points within `radius` metres of a segment that reaches `half_height` metres each way along z."""

    radius: Any
    half_height: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cylinder:
    """A cylinder of this `radius` that reaches `half_height` metres each way along z."""

    radius: Any
    half_height: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cone:
    """A cone with its tip `half_height` metres up z, and its base of this `radius` as far down."""

    radius: Any
    half_height: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ellipsoid:
    """A ball stretched to these `radii` along x, y and z."""

    radii: Any


def _known(owner: str, name: str, value: Any, columns: int | None = 3) -> np.ndarray:
    """A finite array of shape (n, columns), or of any shape without them."""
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


def checked_asset(kind: int, vertices: Any, faces: Any) -> Asset:
    name = Geometry.NAMES[kind]
    vertices = _known(name, "vertices", vertices)
    if kind == Geometry.HULL:
        return Asset(kind, vertices, np.zeros((0, 3)))
    faces = _known(name, "faces", faces)
    if (wrong := np.argwhere((faces < 0) | (faces >= len(vertices)) | (faces % 1 != 0))).size:
        raise ValueError(
            f"face {wrong[0, 0]} of a {name} has the index {faces[*wrong[0]]}, which is out of range: "
            f"its vertices are numbered from 0 to {len(vertices) - 1}"
        )
    return Asset(kind, vertices, faces)


class Vertices:
    """A shape whose geometry is static, and is prepared once."""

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
    """The smallest convex solid around `vertices`, an (n, 3) array in metres. Any of them may lie inside or repeat."""

    def __init__(self, vertices: Any) -> None:
        self.asset = checked_asset(Geometry.HULL, vertices, None)


class Mesh(Vertices):
    """A surface of triangles with two sides, for static and kinematic bodies.

    `vertices` is an (n, 3) array in metres, and each row of `faces` holds three indices into it, in either order.
    """

    def __init__(self, vertices: Any, faces: Any) -> None:
        self.asset = checked_asset(Geometry.MESH, vertices, faces)


class HeightField(Vertices):
    """Terrain, static by default. `heights[i, j]` is its z in metres, with i along x and j along y.

    The grid is centred on the origin. `cell_size` is its spacing: one number, or one for x and one for y.
    """

    def __init__(self, heights: Any, cell_size: Any) -> None:
        heights, cell = _known("HeightField", "heights", heights, None), _known("HeightField", "cells", cell_size, None)
        if heights.ndim != 2 or min(heights.shape) < 2:
            raise ValueError(f"the heights of a HeightField must be a grid of at least 2 x 2, got {heights.shape}")
        if cell.shape not in ((), (2,)) or (cell <= 0).any():
            raise ValueError(f"cell_size of a HeightField must be one or two positive numbers, got {cell_size!r}")
        self.asset = Asset(Geometry.HEIGHT_FIELD, *grid_triangles(heights, np.broadcast_to(cell, 2)))


Shape = Plane | Sphere | Box | Capsule | Cylinder | Cone | Ellipsoid | Vertices


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Collider:
    """One part of a compound shape, which is a list of these. Its pose is in the body's frame.

    A keyword that is left out takes the body's value.
    """

    shape: Shape
    position: Any = (0, 0, 0)
    orientation: Any = (1, 0, 0, 0)
    _: dataclasses.KW_ONLY
    density: Any = None
    friction: Any = None
    rolling_friction: Any = None
    torsional_friction: Any = None
    restitution: Any = None
    sensor: Any = None
    collision_layer: Any = None
    collision_mask: Any = None
