"""The record that describes a kind of shape to collision, queries, mass properties and the viewer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxsleep._base.rules import Rule
from jaxsleep._geometry.ray_intervals import Ray, Stretch
from jaxsleep._runtime.math import Scalar, Vec


class Shape:
    """The base of the shapes that users build bodies from. Sizes may be traced, and arrays give each body its own."""


class Face(NamedTuple):
    """The feature of a shape that faces a direction: a flat face, a line or a point."""

    normal: Vec  # in its shape's frame; zero for a point
    flat: Scalar  # otherwise it is a line or a point


class FaceCorner(NamedTuple):
    """Asks for one of the eight corners of a face's outline, which go around it in order and may repeat."""

    circle: Vec  # (2,), that corner of a regular octagon in the unit circle
    square: Vec  # (2,), that corner of the square (±1, ±1), whose last corner repeats
    azimuth: Vec  # (2,), the unit direction of the contact, seen along z
    aside: Vec  # m, to add to the end of a line, so that its outline has a tiny width


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ShapeType:
    """A kind of shape. A collider stores its `number` and three sizes, and every function works in the shape's frame.

    The sizes are the half extents of a box around the shape, which stretches with them, unless it is `rounded` or a
    plane. A rounded shape is a core with a radius around it, and its functions describe that core.
    """

    number: int  # part of the file format, so it never changes
    public: type[Shape]
    arguments: Mapping[str, Rule] = dataclasses.field(default_factory=dict)  # the fields of `public`
    size: Callable[..., Any] | None = None  # (xp, *arguments) → (body, 3), where xp is NumPy or `jax.numpy`
    shown: tuple[int, ...] = (0, 1, 2)  # the sizes that a table of bodies shows

    # (x, y, z) → the volume, and the three principal moments per unit mass about the centroid
    mass: Callable[..., tuple[Any, ...]] | None = None
    centroid_height: Callable[..., Any] | None = None  # (x, y, z) → its z, if the centroid is not the origin
    support: Callable[[Vec, Vec], Vec] | None = None  # (size, direction) → the furthest point, for GJK
    ray: Callable[[Vec, Ray], Stretch] | None = None  # (size, ray) → the part of the ray's line that is inside
    # (size, direction) → the feature that faces it, and a corner of that. Without them it touches at its support point.
    face: Callable[[Vec, Vec], Face] | None = None
    face_corner: Callable[[Vec, Face, FaceCorner], Vec] | None = None
    # (size, support point, direction, change of the direction) → the change of that point, where the surface is curved
    curvature: Callable[[Vec, Vec, Vec, Vec], Vec] | None = None
    extent: Callable[[Vec, Vec], Scalar] | None = None  # (size, unit direction) → a tighter reach than its box has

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
        """Whether it has no mass, so that it cannot be dynamic, and never meets another such shape."""
        return self.unbounded or self.triangles
