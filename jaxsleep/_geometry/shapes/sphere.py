"""Defines the sphere, whose sizes are (radius, 0, 0) and whose core is its centre."""

import dataclasses
from typing import Any

import jax

from jaxsleep._base.rules import POSITIVE
from jaxsleep._geometry.ray_intervals import in_sphere
from jaxsleep._geometry.shapes.capsule import capsule_mass
from jaxsleep._geometry.shapes.shape_type import Shape, ShapeType


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sphere(Shape):
    """Describes a ball with this `radius` in metres."""

    radius: Any


SPHERE = ShapeType(
    number=3,
    public=Sphere,
    arguments={"radius": POSITIVE},
    size=lambda xp, radius: xp.stack([radius, xp.zeros_like(radius), xp.zeros_like(radius)], -1),
    shown=(0,),
    mass=capsule_mass,
    ray=lambda size, ray: in_sphere(ray, size[0], 0 * ray.origin[0]),
    smooth=True,
    rounded=True,
    isotropic=True,
)
