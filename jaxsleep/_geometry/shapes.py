"""The shapes that users build bodies from. Their sizes may be arrays, to give each body its own, and may be traced."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plane:
    """The boundary of a solid half-space through the body's origin, with its outward `normal`. It cannot be dynamic."""

    normal: Any = (0, 0, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sphere:
    """A ball with this `radius` in metres."""

    radius: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Box:
    """A box that reaches `half_extents` metres from its origin along x, y and z."""

    half_extents: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Capsule:
    """All points within `radius` metres of a segment that reaches `half_height` metres each way along z."""

    radius: Any
    half_height: Any


Shape = Plane | Sphere | Box | Capsule
