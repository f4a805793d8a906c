"""Defines the plane, which bounds a half-space and whose sizes are its unit normal."""

import dataclasses
from typing import Any

import jax

from jaxsleep._base.rules import Rule
from jaxsleep._geometry.ray_intervals import below
from jaxsleep._geometry.shapes.shape_type import Face, Shape, ShapeType


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plane(Shape):
    """Bounds a solid half-space at the body's origin, with an outward `normal`. It cannot be dynamic."""

    normal: Any = (0, 0, 1)


PLANE = ShapeType(
    number=0,
    public=Plane,
    arguments={"normal": Rule((3,), "finite and not zero", lambda n: (n != 0).any(-1))},
    size=lambda _, normal: normal / (normal * normal).sum(-1, keepdims=True) ** 0.5,
    ray=lambda normal, ray: below(ray, normal, 0.0),
    face=lambda normal, direction: Face(normal, 0 * direction[0] == 0),
    unbounded=True,
)
