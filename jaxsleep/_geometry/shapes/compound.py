"""Defines the parts of compound shapes."""

import dataclasses
from typing import Any

import jax

from jaxsleep._geometry.shapes.shape_type import Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Collider:
    """Describes one part of a compound shape, which is a list of these. Its pose is in the body's frame.

    A keyword that is left out takes the body's value.
    """

    shape: Shape
    position: Any = (0, 0, 0)
    orientation: Any = (1, 0, 0, 0)
    _: dataclasses.KW_ONLY
    density: Any = None
    friction: Any = None
    rolling_friction: Any = None
    torsional_friction: Any = None
    restitution: Any = None
    sensor: Any = None
    collision_layer: Any = None
    collision_mask: Any = None
