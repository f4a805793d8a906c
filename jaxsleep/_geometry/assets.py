"""Stores the vertices of hulls, meshes and height fields. They are static, so a batch holds them once, in NumPy."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsleep._geometry.bvh import BVH, build_bvh, spatial_order
from jaxsleep._geometry.convex_hull import BLOCK, CORNERS, Hull, make_hull
from jaxsleep._geometry.shapes.shape_type import ShapeType
from jaxsleep._geometry.trimesh import clean_triangles, with_neighbours

# The root of a BVH with one infinite leaf, stored before those of the meshes. It stands for any convex shape.
WHOLE = 0


class Asset:
    """Holds one hull, mesh or height field. Its origin is moved to `center`, and each collider's pose compensates."""

    def __init__(self, shape: ShapeType, vertices: np.ndarray, faces: np.ndarray) -> None:
        self.name, self.kind = shape.name, shape.number
        self.source = (np.array(vertices, "<f8") + 0.0, np.array(faces, "<i4"))
        content = b"%d %d " % (self.kind, len(faces)) + b"".join(x.tobytes() for x in self.source)
        self.digest = hashlib.sha256(content).digest()
        self.hull: Hull | None = None
        if not shape.triangles:
            self.hull = make_hull(self.source[0])
            self.center, self.vertices, self.faces = self.hull.center, self.hull.vertices, self.hull.triangles
        else:
            vertices, faces = clean_triangles(*self.source)
            self.center = (vertices.min(0) + vertices.max(0)) / 2
            self.vertices, self.faces = vertices - self.center, faces[spatial_order(vertices[faces].mean(1))]
        self.size = abs(self.vertices).max(0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Asset) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"{self.name}({len(self.vertices):,} vertices, {len(self.faces):,} triangles)"

    @functools.cached_property
    def triangles(self) -> np.ndarray:
        return with_neighbours(self.vertices, self.faces)


class AssetProperties(NamedTuple):
    """Holds the mass properties and the bounds of the assets, with a row for each."""

    center: np.ndarray  # (3,), m
    volume: np.ndarray  # m³
    inertia: np.ndarray  # (6,), m², per unit mass
    width: np.ndarray  # m
    radius: np.ndarray  # m


class HullTables(NamedTuple):
    """Holds the vertices, face planes and face polygons of all convex hulls, padded to whole blocks."""

    blocks: np.ndarray  # (asset, 4): the first block of its vertices and their number, and the same of its planes
    vertices: np.ndarray  # (block, BLOCK, 3)
    planes: np.ndarray  # (block, BLOCK, 4), a normal and an offset
    outlines: np.ndarray  # (block * BLOCK, CORNERS, 3)


class MeshTables(NamedTuple):
    """Holds the BVHs, vertices and triangles of all meshes and height fields."""

    roots: np.ndarray  # (asset,)
    bvh: BVH
    vertices: np.ndarray  # (vertex, 3)
    triangles: np.ndarray  # (triangle, 6): the corners, and the neighbour's far vertex across each edge


def _in_blocks(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, rows[-1:].repeat(-len(rows) % BLOCK, 0)])


def _starts(parts: Iterable[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, parts)], dtype="int32")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Assets:
    """Holds the assets of a scene, and flat tables of them all, each built once for each precision."""

    items: tuple[Asset, ...] = ()

    def _table(self, make: Any, dtype: Any) -> Any:
        made = self.__dict__.setdefault("_made", {})
        if (key := (make.__name__, np.dtype(dtype))) not in made:
            made[key] = make(dtype)
        return made[key]

    def facts(self, dtype: Any) -> AssetProperties:
        return self._table(self._facts, dtype)

    def _facts(self, dtype: Any) -> AssetProperties:
        # The last row serves every other shape, whose asset is -1.
        rows = [(a.center, *(a.hull.facts if a.hull else (1, np.ones(6), 1, 1))) for a in self.items]
        return AssetProperties(
            *(np.array(x, dtype) for x in zip(*rows, (np.zeros(3), 1, np.ones(6), 1, 1), strict=True))
        )

    def hulls(self, dtype: Any) -> HullTables:
        return self._table(self._hulls, dtype)

    def meshes(self, dtype: Any) -> MeshTables:
        return self._table(self._meshes, dtype)

    def shared(self, dtype: Any) -> list[tuple[np.ndarray, tuple[Any, ...]]]:
        """Returns the tables that are in use, each with a shape in which the number of rows is a symbol."""
        tables = jax.tree.leaves(self.hulls(dtype)) if any(asset.hull for asset in self.items) else []
        tables += jax.tree.leaves(self.meshes(dtype)) if not all(asset.hull for asset in self.items) else []
        return [(x, (f"asset_rows{i}", *x.shape[1:])) for i, x in enumerate(tables)]

    def _hulls(self, dtype: Any) -> HullTables:
        nothing = np.zeros((0, 3)), np.zeros((0, 4)), np.zeros((0, CORNERS, 3))
        parts = [(a.hull.vertices, a.hull.planes, a.hull.outlines) if a.hull else nothing for a in self.items]
        padded = [list(map(_in_blocks, column)) for column in zip(*parts, strict=True)]
        ends = [_starts(column) // BLOCK for column in padded[:2]]
        vertices, planes, outlines = (np.concatenate(column).astype(dtype) for column in padded)
        blocks = np.stack([x for end in ends for x in (end[:-1], np.diff(end))], 1)
        return HullTables(blocks, vertices.reshape(-1, BLOCK, 3), planes.reshape(-1, BLOCK, 4), outlines)

    def _meshes(self, dtype: Any) -> MeshTables:
        meshes = [asset for asset in self.items if not asset.hull]
        vertices = [mesh.vertices.astype(dtype) for mesh in meshes]
        corners = [points[mesh.faces] for points, mesh in zip(vertices, meshes, strict=True)]
        boxes = [np.full((1, 6), -np.inf, dtype), *(np.hstack([c.min(1), -c.max(1)]) for c in corners)]
        trees = [build_bvh(np, leaves) for leaves in boxes]
        roots, leaves = _starts(bvh.first for bvh in trees), [0, *_starts(corners)]
        first = [np.where(t.first < 0, t.first - n, t.first + r) for t, r, n in zip(trees, roots, leaves, strict=False)]
        own = dict(zip(meshes, roots[1:], strict=False))
        return MeshTables(
            np.array([own.get(asset, WHOLE) for asset in self.items], "int32"),
            BVH(
                np.concatenate([bvh.boxes for bvh in trees]),
                np.concatenate(first).astype("int32"),
            ),
            np.concatenate(vertices),
            np.concatenate([m.triangles + n for m, n in zip(meshes, _starts(vertices), strict=False)]).astype("int32"),
        )


@functools.partial(jax.tree_util.register_dataclass, data_fields=["tables"], meta_fields=["items"])
@dataclasses.dataclass(frozen=True, eq=False)
class TracedAssets(Assets):
    """Stands for any assets in a native program, which gets their `shared` tables as arguments."""

    tables: Sequence[Any] = ()
    __eq__, __hash__ = object.__eq__, object.__hash__

    def hulls(self, dtype: Any) -> HullTables:
        return HullTables(*self.tables[: len(HullTables._fields)])

    def meshes(self, dtype: Any) -> MeshTables:
        roots, boxes, first, vertices, triangles = self.tables[-5:]
        return MeshTables(roots, BVH(boxes, first), vertices, triangles)
