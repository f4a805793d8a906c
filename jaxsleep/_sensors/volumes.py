"""Tests points and rays against the volumes of sites. A site has one of MuJoCo's types, sizes and a pose."""

from jax import Array

from jaxsleep._geometry.kinds import SHAPE_TYPES
from jaxsleep._geometry.ray_intervals import Ray
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import Pose, Scalar, Vec, columns, unrotate
from jaxsleep._scene.models.appearance import SHAPE_SIZES
from jaxsleep._scene.models.enums import member


def _crossing(kind: str, size: Vec, frame: Pose, point: Vec, direction: Vec) -> tuple[Scalar, Scalar]:
    """Returns where a line enters and leaves a site. A mesh counts as the box around it."""
    kind = kind.replace("MESH", "BOX")
    shape = next(shape for shape in SHAPE_TYPES if shape.name.upper() == kind)
    assert shape.ray is not None
    own = Vec((*size, 0 * size[0])[i] for i in SHAPE_SIZES[kind])
    return shape.ray(own, Ray(frame.inside(point), unrotate(frame.orientation, direction)))[:2]


def ray_meets(kind: int, size: Array, frame: Pose, point: Vec, direction: Vec) -> Scalar:
    """Returns whether rays start in sites, or hit them."""
    enters, leaves = fused(_crossing, columns(size), frame, point, direction, options=(member(kind, "mjtGeom"),))
    return (enters <= leaves) & (leaves >= 0)


def contains(kind: int, size: Array, frame: Pose, point: Vec) -> Scalar:
    """Returns whether points lie in sites."""
    direction = Vec(0 * x + 3**-0.5 for x in point)
    enters, leaves = fused(_crossing, columns(size), frame, point, direction, options=(member(kind, "mjtGeom"),))
    return (enters <= 0) & (leaves >= 0)
