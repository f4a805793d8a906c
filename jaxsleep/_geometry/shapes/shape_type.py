"""Defines the record that describes a kind of shape to collision, queries, mass properties and the viewer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxsleep._base.rules import Rule
from jaxsleep._geometry.ray_intervals import Ray, RayInterval
from jaxsleep._runtime.math import Scalar, Vec


class Shape:
    """Is the base of the shapes that bodies are built from. Sizes may be traced, and arrays give each body its own."""


class Face(NamedTuple):
    """Describes the support feature of a shape in a direction: a flat face, a line or a point."""

    normal: Vec  # in its shape's frame; zero for a point
    flat: Scalar  # otherwise it is a line or a point


class FaceCorner(NamedTuple):
    """Selects one of the eight corners of a face's polygon, which go around it in order and may repeat."""

    circle: Vec  # (2,), that corner of a regular octagon in the unit circle
    square: Vec  # (2,), that corner of the square (±1, ±1), whose last corner repeats
    azimuth: Vec  # (2,), the unit direction of the contact, seen along z
    aside: Vec  # m, added to the end of a line, so that its polygon has a tiny width


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ShapeType:
    """Describes a kind of shape. A collider stores its `number` and three sizes.

    Every function works in the shape's frame. The sizes are the half extents of the shape's local AABB, and the shape
    scales with them, unless it is `rounded` or a plane. A rounded shape is a core with a radius around it, and its
    support function and faces describe that core.
    """

    number: int  # part of the file format, so it never changes
    public: type[Shape]
    arguments: Mapping[str, Rule] = dataclasses.field(default_factory=dict)  # the fields of `public`
    size: Callable[..., Any] | None = None  # (xp, *arguments) → (body, 3), where xp is NumPy or `jax.numpy`
    shown: tuple[int, ...] = (0, 1, 2)  # the sizes that a table of bodies shows

    # (x, y, z) → the volume, and the three principal moments per unit mass about the centroid
    mass: Callable[..., tuple[Any, ...]] | None = None
    centroid_height: Callable[..., Any] | None = None  # (x, y, z) → its z, if the centroid is not the origin
    support: Callable[[Vec, Vec], Vec] | None = None  # (size, direction) → the support point, for GJK
    ray: Callable[[Vec, Ray], RayInterval] | None = None  # (size, ray) → the interval of its line that is inside
    # (size, direction) → the support feature, and one of its corners. Without them, the support point is the contact.
    face: Callable[[Vec, Vec], Face] | None = None
    face_corner: Callable[[Vec, Face, FaceCorner], Vec] | None = None
    # (size, support point, direction, change of the direction) → the change of that point, where the surface is curved
    curvature: Callable[[Vec, Vec, Vec, Vec], Vec] | None = None
    extent: Callable[[Vec, Vec], Scalar] | None = None  # (size, unit direction) → a tighter bound than its AABB gives

    polyhedral: bool = False  # it is convex and has no curved surface, so it cannot roll
    smooth: bool = False  # it is strictly convex, so it always touches at one point
    rounded: bool = False  # it is a segment along z with a radius, and its sizes are (radius, half height, 0)
    isotropic: bool = False  # turning about its origin does not move its surface
    rimmed: bool = False  # it is a solid of revolution about z, with sharp circular edges
    unbounded: bool = False  # it is a half-space, and its sizes are its unit normal
    has_asset: bool = False  # it is given by static vertices, which the algorithms search instead of calling functions
    triangles: bool = False  # it is a surface of triangles, and may be concave
    solid_below: bool = False  # all that lies below those triangles is inside it

    def __post_init__(self) -> None:
        needed = [
            "size",
            "ray",
            *["mass"] * (not self.unbounded),
            *["support"] * (not self.unbounded and not self.isotropic),
        ]
        if not self.has_asset and (lacking := [name for name in needed if getattr(self, name) is None]):
            raise TypeError(f"the ShapeType of {self.name} needs {' and '.join(lacking)}")

    @property
    def name(self) -> str:
        return self.public.__name__

    @property
    def scenery(self) -> bool:
        """Tells whether the shape has no mass, so that it cannot be dynamic and never collides with another such."""
        return self.unbounded or self.triangles
