"""What follows from a shape's kind and size alone."""

import math
from typing import Any

from jaxsleep._constants import FAR
from jaxsleep._math import Scalar, Vec, dot, least, norm, select, vec


class Geometry:
    """The kinds of shape, and what their three sizes mean. The numbers are part of the file format."""

    PLANE = 0  # the unit normal
    BOX = 1  # half extents
    CAPSULE = 2  # radius, half height, 0
    SPHERE = 3  # radius, 0, 0
    NAMES = ("Plane", "Box", "Capsule", "Sphere")


def bounding_radius(kind: Scalar, size: Vec) -> Scalar:
    return select(
        kind == Geometry.PLANE, FAR + 0 * size[0], select(kind == Geometry.BOX, norm(size), size[0] + size[1])
    )


def width(kind: Scalar, size: Vec) -> Scalar:
    return select(kind == Geometry.PLANE, FAR + 0 * size[0], 2 * select(kind == Geometry.BOX, least(size), size[0]))


def reach(kind: Scalar, size: Vec, direction: Vec) -> Scalar:
    """How far a shape extends along a unit vector of its own frame."""
    along_normal = dot(abs(direction - size), (1, 1, 1)) == 0
    bounded = select(kind == Geometry.BOX, dot(abs(direction), size), size[0] + abs(direction[2]) * size[1])
    return select(kind == Geometry.PLANE, select(along_normal, 0 * size[0], FAR), bounded)


def mass_properties(xp: Any, kind: Any, size: Any) -> tuple[Any, Any]:
    """The volume, and the inertia per unit mass in symmetric form. `xp` is NumPy or `jax.numpy`.

    A plane has neither, and gets those of a unit box so that every number stays finite.
    """
    is_box = kind <= Geometry.BOX
    x, y, z = (xp.where(kind == Geometry.PLANE, 0.5, size[..., i]) for i in range(3))
    radius, half = x, y
    tube = half / (half + 2 / 3 * radius)  # the cylinder's share of the mass
    along = radius**2 * (tube / 2 + (1 - tube) * 2 / 5)
    across = tube * (radius**2 / 4 + half**2 / 3) + (1 - tube) * (2 / 5 * radius**2 + half**2 + 3 / 4 * radius * half)
    box = vec(y * y + z * z, x * x + z * z, x * x + y * y) * (1 / 3)
    diagonal = [xp.where(is_box, a, b) for a, b in zip(box, (across, across, along), strict=True)]
    volume = xp.where(is_box, 8 * x * y * z, math.pi * radius**2 * (2 * half + 4 / 3 * radius))
    return volume, xp.stack(diagonal + [xp.zeros_like(volume)] * 3, -1)
