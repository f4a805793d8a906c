"""Defines the shapes of soft bodies, which check their meshes when they are made."""

import dataclasses
import itertools
from typing import Any, Self

import numpy as np

from jaxsleep._base.config import whole_number
from jaxsleep._base.rules import POSITIVE, VECTOR
from jaxsleep._state.arguments import Reader, check_concrete, is_traced, namespace

_FLAT = 1e-6  # of the measure that an element's longest edge would give it


def _read_vertices(kind: str, name: str, given: Any, least: int) -> Any:
    reader = Reader(np.float64, None, lambda _: f"this {kind}")
    vertices = reader.floats(name, given)
    if vertices.ndim != 2 or vertices.shape[1] != 3 or len(vertices) < least:
        raise ValueError(
            f"{name} of this {kind} must have shape (n, 3) with n at least {least}, got shape {vertices.shape}"
        )
    return reader._replace(describe=lambda row: f"vertex {row} of this {kind}").numbers("position", vertices, VECTOR)


def _read_cells(kind: str, name: str, noun: str, given: Any, corners: int, vertices: Any) -> np.ndarray:
    check_concrete(f"{name} of a {kind}", given)
    cells = Reader(None, None, lambda _: f"this {kind}").array(name, given, "iu", "integers")
    if cells.ndim != 2 or cells.shape[1] != corners or not len(cells):
        raise ValueError(f"{name} of this {kind} must have shape (n, {corners}), got shape {cells.shape}")

    def refuse(bad: np.ndarray, what: str) -> None:
        for row in np.flatnonzero(bad)[:1]:
            raise ValueError(f"{noun} {row} of this {kind}, with the vertices {cells[row].tolist()}, {what}")

    refuse(((cells < 0) | (cells >= len(vertices))).any(1), f"is out of range: they go from 0 to {len(vertices) - 1}")
    refuse(
        ~np.isin(np.arange(len(cells)), np.unique(np.sort(cells, 1), axis=0, return_index=True)[1]),
        "repeats an earlier one. Remove it.",
    )
    if not is_traced(vertices):
        edges = vertices[cells[:, 1:]] - vertices[cells[:, :1]]
        longest = np.linalg.norm(edges, axis=2).max(1)
        flat = np.linalg.svd(edges, compute_uv=False)[:, -1] <= _FLAT * np.maximum(longest, 1e-3 * longest.max())
        refuse(flat, f"has no {('length', 'area', 'volume')[corners - 2]}. Move or merge those vertices.")
        if corners == 4:
            refuse(np.linalg.det(edges) < 0, "is inverted. Swap two of them, so that (b - a) × (c - a) points to d.")
    for vertex in np.setdiff1d(np.arange(len(vertices)), cells)[:1]:
        raise ValueError(f"vertex {vertex} of this {kind} is in no {noun}, and so would have no mass. Remove it.")
    return cells.astype("int32")


def _grid(kind: str, size: Any, counts: Any, center: Any, axes: int) -> tuple[Any, np.ndarray]:
    """Returns the vertices of a regular grid, and their numbers as an array of the grid's shape."""
    reader = Reader(np.float64, (), lambda _: f"this {kind}")
    if np.shape(counts) not in ((), (axes,)):
        raise ValueError(f"vertices of this {kind} must be one count or {axes}, got {counts!r}")
    counts = [whole_number("vertices", n, 2) for n in np.broadcast_to(counts, axes)]
    size = reader._replace(bodies=(axes,)).numbers("half_extents", size, POSITIVE)
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in counts), indexing="ij"), -1).reshape(-1, axes)
    vertices = namespace(size).pad(places * size[None], ((0, 0), (0, 3 - axes))) + reader.numbers(
        "center", center, VECTOR
    )
    return vertices, np.arange(len(places)).reshape(counts)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SoftShape:
    """Holds what all soft shapes have in common. A value of `None` is chosen from the body's mass and size."""

    stiffness: Any = None
    radius: Any = None
    mesh: tuple[Any, np.ndarray] = dataclasses.field(init=False)  # its vertices and cells, as they were checked

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.mesh[0]):,} vertices, {len(self.mesh[1]):,} elements)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rope(SoftShape):
    """Describes a rope, with a segment from each point to the next.

    `stiffness` is EA in N, `bending` is EI in N m², and `radius` is in m.
    """

    points: Any
    _: dataclasses.KW_ONLY
    bending: Any = None

    def __post_init__(self) -> None:
        points = _read_vertices("Rope", "points", self.points, 2)
        segments = np.arange(len(points) - 1)[:, None] + np.arange(2)
        object.__setattr__(self, "mesh", (points, _read_cells("Rope", "segments", "segment", segments, 2, points)))

    @classmethod
    def line(cls, start: Any, end: Any, vertices: int = 25, **keywords: Any) -> Self:
        """Makes a straight rope whose vertices are evenly spaced from `start` to `end`."""
        reader = Reader(np.float64, (), lambda _: "this Rope")
        start, end = reader.numbers("start", start, VECTOR), reader.numbers("end", end, VECTOR)
        return cls(
            start + (end - start) * np.linspace(0, 1, whole_number("vertices", vertices, 2))[:, None], **keywords
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cloth(SoftShape):
    """Describes a cloth as a triangle mesh.

    `stiffness` is in N/m, `bending` is in N m, and `radius`, which is half the thickness, is in m.
    """

    vertices: Any
    faces: Any
    _: dataclasses.KW_ONLY
    bending: Any = None

    def __post_init__(self) -> None:
        vertices = _read_vertices("Cloth", "vertices", self.vertices, 3)
        object.__setattr__(self, "mesh", (vertices, _read_cells("Cloth", "faces", "face", self.faces, 3, vertices)))

    @classmethod
    def sheet(cls, half_extents: Any, center: Any = (0, 0, 0), vertices: Any = 16, **keywords: Any) -> Self:
        """Makes a horizontal grid of (nx, ny) vertices. The vertex at (i, j) has the number `i * ny + j`."""
        points, at = _grid("Cloth", half_extents, vertices, center, 2)
        squares = np.stack([at[:-1, :-1], at[1:, :-1], at[1:, 1:], at[:-1, 1:]], -1)
        # Diagonals alternate, so that it folds alike along both.
        squares = np.where((np.indices(squares.shape[:2]).sum(0) % 2 == 1)[..., None], np.roll(squares, 1, -1), squares)
        return cls(points, squares[..., [0, 1, 2, 0, 2, 3]].reshape(-1, 3), **keywords)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SoftSolid(SoftShape):
    """Describes a solid as a tetrahedral mesh.

    `stiffness` is Young's modulus in Pa, and `radius` is the thickness of a collision skin around the mesh, in m.
    """

    vertices: Any
    tetrahedra: Any
    _: dataclasses.KW_ONLY
    poisson: Any = 0.45

    def __post_init__(self) -> None:
        vertices = _read_vertices("SoftSolid", "vertices", self.vertices, 4)
        cells = _read_cells("SoftSolid", "tetrahedra", "tetrahedron", self.tetrahedra, 4, vertices)
        object.__setattr__(self, "mesh", (vertices, cells))

    @classmethod
    def block(cls, half_extents: Any, center: Any = (0, 0, 0), vertices: Any = 4, **keywords: Any) -> Self:
        """Makes a grid of (nx, ny, nz) vertices. The vertex at (i, j, k) has the number `(i * ny + j) * nz + k`."""
        points, at = _grid("SoftSolid", half_extents, vertices, center, 3)
        walks = np.array([np.tri(4, 3, -1, int)[:, order] for order in itertools.permutations(range(3))])
        origins = np.indices([n - 1 for n in at.shape]).reshape(3, -1).T[:, None, None]
        # Six tetrahedra surround the diagonal of each cube, and neighbouring cubes are mirror images.
        corners = (origins + (walks[None] ^ origins % 2)).reshape(-1, 4, 3)
        inverted = np.linalg.det(corners[:, 1:] - corners[:, :1]) < 0
        corners[inverted] = corners[inverted][:, [1, 0, 2, 3]]
        return cls(points, at[tuple(np.moveaxis(corners, -1, 0))], **keywords)
