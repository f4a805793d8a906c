"""Where lines from one point meet colliders. Line `i` is `start + t * (ends[i] - start)`."""

import numpy as np

from jaxsleep._viewer.colliders import Index, PlacedColliders
from jaxsleep._viewer.meshes import half_extents, mesh_of, pieces
from jaxsleep._viewer.rotations import inverse, rotate, unit

_EDGE = 1e-9  # of a triangle; without it, a line could slip between two that share an edge


def meets_boxes(placed: PlacedColliders, at: Index, start: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(collider, line): whether it passes through the box around the collider between its start and its end."""
    back = inverse(unit(placed.orientation[at]))[:, None]
    start, ends = (rotate(back, x - placed.position[at][:, None]) for x in (start, ends))
    half = half_extents(placed.shape_kind[at], placed.size[at])[:, None]
    # Where along each line it crosses the two faces of each slab of the box.
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = np.stack([-half - start, half - start]) / (ends - start)
    return np.maximum(crossings.min(0).max(-1), 0) <= np.minimum(crossings.max(0).min(-1), 1)


def _drawn_triangles(placed: PlacedColliders, frame: int, collider: int) -> np.ndarray:
    """(triangle, 3, 3), m, in the collider's frame."""
    at, found = (frame, [collider]), []
    for piece in pieces(placed.shape_kind[at], placed.size[at], placed.asset[at]):
        if piece.chosen[0]:
            mesh = mesh_of(piece.mesh, placed.assets)
            found.append((mesh.vertices * piece.scale + np.multiply(piece.lift, (0, 0, 1)))[mesh.faces])
    return np.concatenate(found)


def first_hits(placed: PlacedColliders, frame: int, collider: int, start: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(line,): the least positive `t` at which it meets the collider's surface, or infinity."""
    back, origin = inverse(unit(placed.orientation[frame, collider].astype(float))), placed.position[frame, collider]
    a, b, c = np.moveaxis(_drawn_triangles(placed, frame, collider) - rotate(back, start - origin), 1, 0)
    sides = np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)])
    volume = (a * sides[0]).sum(-1)
    result = []
    for direction in rotate(back, ends - start):  # one at a time, because a terrain has too many triangles for more
        weights = sides @ direction  # of the corners, where the line meets each triangle's plane
        total = weights.sum(0)
        with np.errstate(divide="ignore", invalid="ignore"):
            t, inside = volume / total, (weights / total >= -_EDGE).all(0)
        result.append(t[inside & (t > 0)].min(initial=np.inf))
    return np.array(result)
