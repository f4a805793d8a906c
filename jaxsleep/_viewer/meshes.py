"""Draws each kind of shape as a few scaled instances of meshes, which all colliders share."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxsleep._geometry.assets import Asset
from jaxsleep._geometry.convex_hull import make_hull
from jaxsleep._geometry.kinds import SHAPE_TYPES, has_asset, is_mesh
from jaxsleep._geometry.shapes.box import BOX
from jaxsleep._geometry.shapes.capsule import CAPSULE
from jaxsleep._geometry.shapes.cone import CONE
from jaxsleep._geometry.shapes.cylinder import CYLINDER
from jaxsleep._geometry.shapes.ellipsoid import ELLIPSOID
from jaxsleep._geometry.shapes.plane import PLANE
from jaxsleep._geometry.shapes.shape_type import ShapeType
from jaxsleep._geometry.shapes.sphere import SPHERE
from jaxsleep._runtime.math import Vec, columns

_SIDES = 24  # around a round shape
_BEVEL = 0.06  # of a half extent
_BEVELLED_ASPECT = 4  # a bevel stretches with its box, and on a longer one it would misstate the shape


class RenderMesh(NamedTuple):
    """Holds a triangle mesh for drawing."""

    vertices: np.ndarray  # (vertex, 3)
    faces: np.ndarray  # (face, 3), counter-clockwise from outside
    flat: bool  # whether its edges are sharp


class MeshInstances(NamedTuple):
    """Describes one instance of a mesh for each chosen collider."""

    mesh: str | int  # a key of MESHES, the name of a shape, or the index of an asset
    chosen: np.ndarray  # (collider,)
    scale: np.ndarray  # (collider, 3)
    lift: np.ndarray | float = 0.0  # along the collider's z axis
    shade: float = 1.0  # multiplies the body's colour


def _convex(vertices: np.ndarray, faces: np.ndarray, flat: bool) -> RenderMesh:
    """Winds each face of a convex mesh around the origin outwards."""
    inward = np.linalg.det(vertices[faces]) < 0
    return RenderMesh(
        vertices.astype("float32"), np.where(inward[:, None], faces[:, ::-1], faces).astype("uint32"), flat
    )


def _box(bevel: float) -> RenderMesh:
    """Makes a box of half extent 1 with bevelled edges. Each corner has three vertices, one on each of its faces."""
    corners = np.array(list(itertools.product((-1, 1), repeat=3)))
    vertices = (corners[:, None] * (1 - bevel * (1 - np.eye(3)))).reshape(-1, 3)
    quads = []
    for axis, (first, second) in enumerate([(1, 2), (0, 2), (0, 1)]):
        quads += [3 * np.flatnonzero(corners[:, axis] == side) + axis for side in (-1, 1)]
        for sides in itertools.product((-1, 1), repeat=2) if bevel else ():
            ends = 3 * np.flatnonzero((corners[:, [first, second]] == sides).all(-1))
            quads.append(np.r_[ends + first, ends + second])
    faces = np.array(quads)[:, [[0, 1, 2], [1, 3, 2]]].reshape(-1, 3)
    return _convex(vertices, np.r_[faces, np.arange(24).reshape(8, 3)] if bevel else faces, flat=True)


def _lathe(radii: np.ndarray, heights: np.ndarray) -> RenderMesh:
    """Makes a surface of revolution about z."""
    angles = np.linspace(0, 2 * np.pi, _SIDES, endpoint=False)
    vertices = np.stack(np.broadcast_arrays(*(np.outer(radii, f(angles)) for f in (np.cos, np.sin)), heights[:, None]))
    here = np.arange(len(radii) * _SIDES).reshape(-1, _SIDES)
    beside = np.roll(here, -1, 1)
    faces = np.stack([here[:-1], beside[:-1], here[1:], beside[:-1], beside[1:], here[1:]], -1)
    return RenderMesh(vertices.reshape(3, -1).T.astype("float32"), faces.reshape(-1, 3).astype("uint32"), flat=False)


def _closed(radii: list[float], heights: list[float]) -> RenderMesh:
    """Makes a closed surface of revolution, from a profile that starts and ends on the axis.

    A point that is given twice makes a sharp rim, with two sets of normals.
    """
    vertices, faces, flat = _lathe(np.array(radii, float), np.array(heights, float))
    corners = vertices[faces]
    return RenderMesh(vertices, faces[(corners != np.roll(corners, 1, 1)).any(-1).all(-1)], flat)


_LATITUDES = np.linspace(-np.pi / 2, np.pi / 2, _SIDES // 2 + 1) * 0.999  # a ring of radius 0 would have no normals
MESHES = {
    "box": _box(0),
    "bevelled box": _box(_BEVEL),
    "ball": _lathe(np.cos(_LATITUDES), np.sin(_LATITUDES)),
    "tube": _lathe(np.ones(2), np.array([-1.0, 1.0])),
    "cylinder": _closed([0, 1, 1, 1, 1, 0], [-1, -1, -1, 1, 1, 1]),
    "cone": _closed([0, 1, 1, 0], [-1, -1, -1, 1]),
}


# Any other shape without an asset is drawn from its support function.
_STYLED = PLANE, BOX, CAPSULE, SPHERE, CYLINDER, CONE, ELLIPSOID
_PLAIN = {shape.name: shape for shape in SHAPE_TYPES if not shape.has_asset and shape not in _STYLED}


@functools.cache
def support_mesh(shape: ShapeType) -> RenderMesh:
    """Returns the convex hull of a shape's support points at unit size."""
    assert shape.support is not None
    directions = columns(MESHES["ball"].vertices)
    hull = make_hull(np.stack(list(shape.support(Vec(0 * x + 1 for x in directions), directions)), -1).astype(float))
    return RenderMesh(
        (hull.vertices + hull.center).astype("float32"), hull.triangles.astype("uint32"), shape.polyhedral
    )


def mesh_of(key: str | int, assets: tuple[Asset, ...]) -> RenderMesh:
    """Returns the mesh for a value of `MeshInstances.mesh`."""
    if isinstance(key, str):
        return MESHES[key] if key in MESHES else support_mesh(_PLAIN[key])
    return RenderMesh(assets[key].vertices, assets[key].faces, flat=True)


def is_sheet(key: str | int, assets: tuple[Asset, ...]) -> bool:
    """Returns whether a mesh is a surface with no inside, whose faces may be wound either way."""
    return isinstance(key, int) and is_mesh(assets[key].kind)


def _primitives(kind: np.ndarray, size: np.ndarray) -> Iterator[MeshInstances]:
    box, sphere, capsule = (kind == k for k in (BOX.number, SPHERE.number, CAPSULE.number))
    # Without bevels, a stack of boxes in one colour looks like a single column.
    compact = size.max(-1) <= _BEVELLED_ASPECT * size.min(-1)
    yield MeshInstances("bevelled box", box & compact, size)
    yield MeshInstances("box", box & ~compact, size)

    radii, half_height = size[:, [0, 0, 0]], size[:, 1]
    yield MeshInstances("ball", sphere, radii)
    # A stripe tells rolling from sliding.
    yield MeshInstances("tube", sphere, radii * (1.004, 1.004, 0.09), shade=0.6)
    yield MeshInstances("tube", capsule, size[:, [0, 0, 1]])
    yield MeshInstances("ball", capsule, radii, half_height)
    yield MeshInstances("ball", capsule, radii, -half_height)

    cylinder, cone = kind == CYLINDER.number, kind == CONE.number
    yield MeshInstances("cylinder", cylinder, size)
    yield MeshInstances("cone", cone, size)
    yield MeshInstances("ball", kind == ELLIPSOID.number, size)
    # A stripe around these would not show them roll, so each flat end gets one across it.
    stripe = size * (0.9, 0.07, 0)
    stripe[:, 2] = 0.004 * size.min(-1)
    yield MeshInstances("box", cylinder, stripe, size[:, 2], shade=0.6)
    yield MeshInstances("box", cylinder | cone, stripe, -size[:, 2], shade=0.6)
    for name, shape in _PLAIN.items():
        yield MeshInstances(name, kind == shape.number, size)


def mesh_instances(kind: np.ndarray, size: np.ndarray, asset: np.ndarray) -> Iterator[MeshInstances]:
    """Yields the mesh instances that draw these colliders, in metres. A plane has none, because it is a grid."""
    yield from _primitives(kind, size)
    for index in np.unique(asset[asset >= 0]).tolist():
        yield MeshInstances(index, asset == index, np.ones_like(size))


def half_extents(kind: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Returns the half extents, as (collider, 3), of a box in each collider's frame that holds all its instances."""
    result = np.where(has_asset(kind)[:, None], size, 0.0)
    for instances in _primitives(kind, size):
        reach = instances.scale + np.abs(instances.lift)[..., None] * np.array([0, 0, 1])
        result = np.where(instances.chosen[:, None], np.maximum(result, reach), result)
    return result
