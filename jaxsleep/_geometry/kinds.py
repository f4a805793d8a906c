"""What follows from a shape's kind and size alone."""

from typing import Any

from jaxsleep._constants import FAR
from jaxsleep._math import Scalar, Vec, dot, least, norm, select


class Geometry:
    """The kinds of shape, and what their three sizes mean. The numbers are part of the file format."""

    PLANE = 0  # the unit normal
    BOX = 1  # half extents
    CAPSULE = 2  # radius, half height, 0
    SPHERE = 3  # radius, 0, 0
    # The sizes of all others are the half extents of a box around them.
    CYLINDER = 4
    CONE = 5
    ELLIPSOID = 6
    # These have an `Asset` too.
    HULL = 7
    MESH = 8
    HEIGHT_FIELD = 9
    NAMES = ("Plane", "Box", "Capsule", "Sphere", "Cylinder", "Cone", "Ellipsoid", "ConvexHull", "Mesh", "HeightField")


FACET = -1  # the kind of a vertex, a segment or a triangle of a soft body, which has three `corners`


def is_round(kind: Any) -> Any:
    """A segment along z with a radius around it."""
    return (kind == Geometry.CAPSULE) | (kind == Geometry.SPHERE)


def is_mesh(kind: Any) -> Any:
    return kind >= Geometry.MESH


def is_scenery(kind: Any) -> Any:
    """It has no mass, so it cannot be dynamic, and two such shapes never meet."""
    return (kind == Geometry.PLANE) | is_mesh(kind)


def has_meshes(kinds: tuple[int, ...]) -> bool:
    return any(map(is_mesh, kinds))


def rank(kind: Any) -> Any:
    """Of two shapes, the one of lower rank comes first: meshes, and then the others in order. A facet is as a box."""
    return select(kind == FACET, Geometry.BOX, kind) - is_mesh(kind).astype(kind.dtype) * len(Geometry.NAMES)


def bounding_radius(kind: Scalar, size: Vec) -> Scalar:
    return select(kind == Geometry.PLANE, FAR + 0 * size[0], select(is_round(kind), size[0] + size[1], norm(size)))


def width(kind: Scalar, size: Vec) -> Scalar:
    return select(is_scenery(kind), FAR + 0 * size[0], 2 * select(is_round(kind), size[0], least(size)))


def reach(kind: Scalar, size: Vec, direction: Vec) -> Scalar:
    """How far a shape extends at most along a unit vector of its own frame."""
    along_normal = dot(abs(direction - size), (1, 1, 1)) == 0
    bounded = select(is_round(kind), size[0] + abs(direction[2]) * size[1], dot(abs(direction), size))
    return select(kind == Geometry.PLANE, select(along_normal, 0 * size[0], FAR), bounded)


def can_roll(kinds: tuple[int, ...]) -> bool:
    return any(
        kind in (Geometry.SPHERE, Geometry.CAPSULE) or Geometry.CYLINDER <= kind < Geometry.HULL for kind in kinds
    )
