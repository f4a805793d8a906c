"""Builds the convex hull of a point cloud with Qhull: its vertices, its faces as polygons, and its mass properties."""

from typing import NamedTuple

import numpy as np

from jaxsleep._runtime.math import UPPER

BLOCK = 8  # vertices or planes that are searched at once
CORNERS = 8  # of the polygon of a face; a face with more loses the corners that add the least area
_FLAT = 1e-6  # of its length; a thinner hull has no volume in float32
_COPLANAR = 1e-4  # radians; triangles that differ by less are one face, even if their vertices were rounded


class Hull(NamedTuple):
    """Holds a convex hull, whose geometry is measured from its centre of mass, `center`."""

    center: np.ndarray  # (3,), m, the centre of mass
    vertices: np.ndarray  # (vertex, 3)
    triangles: np.ndarray  # (triangle, 3), counter-clockwise from outside
    planes: np.ndarray  # (face, 4), the outward normal and the offset
    outlines: np.ndarray  # (face, CORNERS, 3); the last corner is repeated
    facts: tuple[float, np.ndarray, float, float]  # volume, inertia per unit mass, width and radius


def _outline(points: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Sorts the vertices of a face into a polygon, and removes its smallest ears until at most `CORNERS` remain."""
    spokes = points - points.mean(0)
    points = points[np.argsort(np.arctan2(spokes @ np.cross(normal, spokes[0]), spokes @ spokes[0]), kind="stable")]
    while len(points) > CORNERS:
        ears = np.cross(np.roll(points, 1, 0) - points, np.roll(points, -1, 0) - points)
        points = np.delete(points, np.argmin(abs(ears @ normal)), 0)
    return np.concatenate([points, points[-1:].repeat(CORNERS - len(points), 0)])


def make_hull(points: np.ndarray) -> Hull:
    """Computes the hull, merges its coplanar triangles into faces, and integrates its mass over tetrahedra."""
    # These are imported here, because they take as long to import as all of jaxsleep.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import ConvexHull

    if len(points) < 4:
        raise ValueError(f"a ConvexHull needs at least 4 vertices, got {len(points) or 'an empty array'}")
    middle = points.mean(0)
    spread = np.linalg.svd(points - middle, compute_uv=False)
    if spread[2] <= _FLAT * spread[0]:
        raise ValueError(
            "the vertices of a ConvexHull are flat: they lie in one plane, so it has no volume. "
            "Give it some thickness, or use a static Mesh."
        )
    hull = ConvexHull(points - middle)
    corners, normals = hull.points[hull.simplices], hull.equations[:, :3]
    signed = np.linalg.det(corners) / 6  # the volumes of tetrahedra from the middle
    volumes, sums = abs(signed), corners.sum(1)
    center = volumes @ sums / 4 / volumes.sum()
    moments = np.einsum("t,tci,tcj->ij", volumes, corners, corners) + np.einsum("t,ti,tj->ij", volumes, sums, sums)
    moments = moments / 20 / volumes.sum() - np.outer(center, center)
    inertia = np.trace(moments) * np.eye(3) - moments

    points = hull.points - center
    own, other = np.nonzero(np.linalg.norm(normals[:, None] - normals[hull.neighbors], axis=-1) < _COPLANAR)
    links = coo_array((np.ones(len(own)), (own, hull.neighbors[own, other])), shape=(len(normals),) * 2)
    _, face = connected_components(links, directed=False)
    planes, outlines = [], []
    for members in np.split(np.argsort(face, kind="stable"), np.cumsum(np.bincount(face))[:-1]):
        normal, rim = normals[members[volumes[members].argmax()]], points[np.unique(hull.simplices[members])]
        planes.append([*normal, (rim @ normal).max()])
        outlines.append(_outline(rim, normal))

    used, triangles = np.unique(np.where(signed[:, None] < 0, hull.simplices[:, ::-1], hull.simplices), False, True)
    width, radius = 2 * min(plane[3] for plane in planes), np.linalg.norm(points[used], axis=1).max()
    facts = volumes.sum(), np.array([inertia[at] for at in UPPER]), width, radius
    return Hull(middle + center, points[used], triangles.reshape(-1, 3), np.array(planes), np.array(outlines), facts)
