"""Computes the signed distance of two shapes in closed form, exact at any range and in two orders of derivative.

Every shape but a plane is a *core* with a radius around it. The core is a box, which may be as thin as a segment or a
point. Each function here is for one pair. Where a scalar has an axis, that axis runs over candidates.
"""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.kinds import is_plane
from jaxsleep._geometry.manifolds.sphere_capsule import beyond_box, closest_to_box
from jaxsleep._geometry.manifolds.types import Placement
from jaxsleep._geometry.shapes.box import BOX
from jaxsleep._geometry.shapes.capsule import CAPSULE
from jaxsleep._geometry.shapes.plane import PLANE
from jaxsleep._geometry.shapes.sphere import SPHERE
from jaxsleep._runtime.math import Scalar, Vec, cross, dot, norm, ratio, select, total, unit, vec

CLOSED_FORM = {PLANE.number, BOX.number, CAPSULE.number, SPHERE.number}  # the kinds that this module serves
# These are the midpoints of a cube's edges. Each edge runs along the axis on which its midpoint is zero.
_EDGES = np.array([place for place in itertools.product((-1, 0, 1), repeat=3) if place.count(0) == 1]).T


def _core(kind: Scalar, size: Vec) -> tuple[Vec, Scalar]:
    zero = 0 * size[0]
    return select(kind == BOX.number, (size, zero), (vec(zero, zero, size[1]), size[0]))


def _support_distance(half_extents: Vec, direction: Vec) -> Scalar:
    # Where a face lies flat, tilting it either way is alike. A sign of zero then gives the mean of both derivatives.
    return dot(half_extents, (x * lax.stop_gradient(jnp.sign(x)) for x in direction))


def _edges_to_box(p: Placement) -> Scalar:
    """Returns the distance from each edge of the second box to the first box."""
    places = Vec(jnp.asarray(row, p.tolerance.dtype) for row in _EDGES)
    along = Vec(1 - abs(place) for place in places)
    middle, axis, half = p.to_first(places * p.second), p.rotation @ along, dot(along, p.second)
    share = lax.stop_gradient(ratio(closest_to_box(p.first, middle, axis, half), half))
    # The closest point slides as the boxes move. One Newton step of length zero gives it that derivative.
    point = middle + axis * (share * half)
    slope = dot(beyond_box(point, p.first), axis)
    curvature = total(select(abs(x) >= h, a * a, 0.0) for x, h, a in zip(point, p.first, axis, strict=True))
    slide = select(abs(share * half) < (1 - 1e-5) * half, ratio(lax.stop_gradient(slope) - slope, curvature, 1e-4), 0.0)
    return norm(beyond_box(point + axis * slide, p.first))


def _largest_gap(p: Placement) -> Scalar:
    """Returns the largest gap along the fifteen axes of SAT. If the boxes overlap, this is their signed distance."""
    one = 1 + 0 * p.tolerance
    own = [Vec(one * float(i == k) for k in range(3)) for i in range(3)]
    axes = [*own, *p.rotation.T, *(cross(a, b) for a in own for b in p.rotation.T)]
    axis = Vec(jnp.stack(parts) for parts in zip(*axes, strict=True))
    usable, axis = norm(axis) > 1e-4, unit(axis)
    gaps = (
        abs(dot(axis, p.center)) - _support_distance(p.first, axis) - _support_distance(p.second, p.rotation.T @ axis)
    )
    return select(usable, gaps, -FAR).max()


def between_planes(first: Vec, second: Vec, rotation: Vec, center: Vec) -> Scalar:
    """Returns the distance between two half-spaces, which is minus infinity unless they face each other."""
    return select(norm(rotation.T @ first + second) < 1e-5, dot(first, center), -jnp.inf)


def _from_plane(normal: Vec, p: Placement, kind: Scalar, size: Vec, radius: Scalar) -> Scalar:
    height, down = dot(normal, p.center), -(p.rotation.T @ normal)
    facing = between_planes(normal, size, p.rotation, p.center)
    return select(is_plane(kind), facing, height - _support_distance(p.second, down) - radius)


def signed_distance(kinds: Vec, sizes: Vec, rotation: Vec, center: Vec) -> Scalar:
    """Returns the signed distance between two shapes of the `CLOSED_FORM` kinds.

    The second shape is posed in the frame of the first, and is a plane only if the first is one too.
    """
    (first, own_radius), (second, radius) = map(_core, kinds, sizes)
    p = Placement(first, second, rotation, center, 1e-5 * (total(first) + total(second)))
    gap, apart = _largest_gap(p), jnp.concatenate([_edges_to_box(p), _edges_to_box(p.reversed())]).min()
    cores = select((gap > 0) & (apart > p.tolerance), apart, gap)
    from_plane = _from_plane(sizes[0], p, kinds[1], sizes[1], radius)
    return select(is_plane(kinds[0]), from_plane, cores - own_radius - radius)
