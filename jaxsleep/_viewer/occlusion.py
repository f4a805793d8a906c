"""Intersects lines of sight from one point with colliders. Line `i` is `start + t * (ends[i] - start)`."""

import numpy as np

from jaxsleep._viewer.colliders import Index, PlacedColliders
from jaxsleep._viewer.meshes import half_extents, mesh_instances, mesh_of
from jaxsleep._viewer.rotations import inverse, rotate, unit

_EDGE = 1e-9  # barycentric tolerance; without it, a line could slip between triangles that share an edge


def meets_boxes(placed: PlacedColliders, at: Index, start: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Tests each segment against each collider's oriented bounding box by the slab method, as (collider, line)."""
    back = inverse(unit(placed.orientation[at]))[:, None]
    start, ends = (rotate(back, x - placed.position[at][:, None]) for x in (start, ends))
    half = half_extents(placed.shape_kind[at], placed.size[at])[:, None]
    # Find where each line crosses the two faces of each slab of the box.
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = np.stack([-half - start, half - start]) / (ends - start)
    return np.maximum(crossings.min(0).max(-1), 0) <= np.minimum(crossings.max(0).min(-1), 1)


def _drawn_triangles(placed: PlacedColliders, frame: int, collider: int) -> np.ndarray:
    """Returns the triangles that draw a collider, as (triangle, 3, 3), in m, in the collider's frame."""
    at, found = (frame, [collider]), []
    for instances in mesh_instances(placed.shape_kind[at], placed.size[at], placed.asset[at]):
        if instances.chosen[0]:
            mesh = mesh_of(instances.mesh, placed.assets)
            found.append((mesh.vertices * instances.scale + np.multiply(instances.lift, (0, 0, 1)))[mesh.faces])
    return np.concatenate(found)


def first_hits(placed: PlacedColliders, frame: int, collider: int, start: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns, for each line, the least positive `t` at which it meets the collider's surface, or infinity."""
    back, origin = inverse(unit(placed.orientation[frame, collider].astype(float))), placed.position[frame, collider]
    a, b, c = np.moveaxis(_drawn_triangles(placed, frame, collider) - rotate(back, start - origin), 1, 0)
    sides = np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)])
    volume = (a * sides[0]).sum(-1)
    result = []
    for direction in rotate(back, ends - start):  # one at a time, because a terrain has too many triangles for more
        weights = sides @ direction  # unnormalised barycentric coordinates in each triangle's plane
        total = weights.sum(0)
        with np.errstate(divide="ignore", invalid="ignore"):
            t, inside = volume / total, (weights / total >= -_EDGE).all(0)
        result.append(t[inside & (t > 0)].min(initial=np.inf))
    return np.array(result)
