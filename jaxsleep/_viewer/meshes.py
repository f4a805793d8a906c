"""How each kind of shape is drawn: as a few stretched copies of unit meshes, which all bodies share."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxsleep._geometry.kinds import Geometry

_SIDES = 24  # around a round shape
_BEVEL = 0.06  # of a half extent
_BEVELLED_ASPECT = 4  # a bevel stretches with its box, and on a longer one it would misstate the shape


class Mesh(NamedTuple):
    vertices: np.ndarray  # (vertex, 3)
    faces: np.ndarray  # (face, 3), counter-clockwise from outside
    flat: bool  # whether its edges are sharp


class Part(NamedTuple):
    """One copy of a mesh for each chosen body."""

    mesh: str
    chosen: np.ndarray  # (body,)
    scale: np.ndarray  # (body, 3)
    lift: np.ndarray | float = 0.0  # along the body's z axis
    shade: float = 1.0  # multiplies the body's colour


def _convex(vertices: np.ndarray, faces: np.ndarray, flat: bool) -> Mesh:
    """Winds each face of a convex mesh around the origin outwards."""
    inward = np.linalg.det(vertices[faces]) < 0
    return Mesh(vertices.astype("float32"), np.where(inward[:, None], faces[:, ::-1], faces).astype("uint32"), flat)


def _box(bevel: float) -> Mesh:
    """Each corner has three vertices: one on each face that meets there."""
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


def _lathe(radii: np.ndarray, heights: np.ndarray) -> Mesh:
    """A profile turned about z."""
    angles = np.linspace(0, 2 * np.pi, _SIDES, endpoint=False)
    vertices = np.stack(np.broadcast_arrays(*(np.outer(radii, f(angles)) for f in (np.cos, np.sin)), heights[:, None]))
    here = np.arange(len(radii) * _SIDES).reshape(-1, _SIDES)
    beside = np.roll(here, -1, 1)
    faces = np.stack([here[:-1], beside[:-1], here[1:], beside[:-1], beside[1:], here[1:]], -1)
    return Mesh(vertices.reshape(3, -1).T.astype("float32"), faces.reshape(-1, 3).astype("uint32"), flat=False)


_LATITUDES = np.linspace(-np.pi / 2, np.pi / 2, _SIDES // 2 + 1) * 0.999  # a ring of radius 0 would have no normals
MESHES = {
    "box": _box(0),
    "bevelled box": _box(_BEVEL),
    "ball": _lathe(np.cos(_LATITUDES), np.sin(_LATITUDES)),
    "tube": _lathe(np.ones(2), np.array([-1.0, 1.0])),
}


def parts(kind: np.ndarray, size: np.ndarray) -> Iterator[Part]:
    """The parts of bodies with these shapes. A plane has none, because it is drawn as a grid."""
    box, sphere, capsule = (kind == k for k in (Geometry.BOX, Geometry.SPHERE, Geometry.CAPSULE))
    # Without bevels, a stack of boxes in one colour looks like a single column.
    compact = size.max(-1) <= _BEVELLED_ASPECT * size.min(-1)
    yield Part("bevelled box", box & compact, size)
    yield Part("box", box & ~compact, size)

    radii, half_height = size[:, [0, 0, 0]], size[:, 1]
    yield Part("ball", sphere, radii)
    yield Part("tube", sphere, radii * (1.004, 1.004, 0.09), shade=0.6)  # a stripe, to tell rolling from sliding
    yield Part("tube", capsule, size[:, [0, 0, 1]])
    yield Part("ball", capsule, radii, half_height)
    yield Part("ball", capsule, radii, -half_height)


def half_extents(kind: np.ndarray, size: np.ndarray) -> np.ndarray:
    """(body, 3): a box in each body's frame that holds all its parts."""
    result = np.zeros(size.shape)
    for part in parts(kind, size):
        reach = part.scale + np.abs(part.lift)[..., None] * np.array([0, 0, 1])
        result = np.where(part.chosen[:, None], np.maximum(result, reach), result)
    return result
