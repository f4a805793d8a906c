"""Preprocesses a triangle mesh: welds its vertices, drops degenerate triangles, and finds their adjacency."""

import numpy as np

_WELD = 2.0**-24  # of a mesh's length; float32 cannot tell closer vertices apart
_ON_EDGE = 1e-5  # of an edge's length


def _unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each distinct row first occurs, and the inverse map, much faster than `np.unique(axis=0)`."""
    order = np.lexsort(rows.T)
    new = np.r_[True, (np.diff(rows[order], axis=0) != 0).any(1)]
    which = np.empty(len(rows), int)
    which[order] = np.cumsum(new) - 1
    return order[new], which


def clean_triangles(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Welds coincident vertices, and drops unused vertices and duplicate or degenerate triangles."""
    used, faces = np.unique(faces, return_inverse=True)
    vertices, faces = vertices[used], faces.reshape(-1, 3)
    cell = _WELD * (np.ptp(vertices, axis=0).max() or 1)
    kept, which = _unique_rows(np.round((vertices - vertices.min(0)) / cell))
    vertices, faces = vertices[kept], which[faces]
    faces = faces[np.sort(_unique_rows(np.sort(faces, 1))[0])]
    edges = vertices[faces] - vertices[np.roll(faces, 1, 1)]
    areas = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1)
    faces = faces[areas > cell * np.linalg.norm(edges, axis=2).max(1)]
    if not len(faces):
        raise ValueError("no face of this Mesh has any area: the three vertices of each lie on one line")
    return vertices, faces


def _t_junctions(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds T-junctions: pairs of collinear edges of which the second has its midpoint on the first."""
    from scipy.spatial import KDTree

    middles, along = (starts + ends) / 2, ends - starts
    lengths = np.linalg.norm(along, axis=1)
    near = KDTree(middles).query_ball_point(middles, lengths / 2)
    long, short = np.repeat(np.arange(len(near)), list(map(len, near))), np.concatenate(near).astype(int)
    aside = [np.linalg.norm(np.cross(along[long], x[short] - starts[long]), axis=1) for x in (starts, ends)]
    on_it = (long != short) & (np.maximum(*aside) < _ON_EDGE * lengths[long] ** 2)
    return long[on_it], short[on_it]


def with_neighbours(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Extends each face by the far vertices of its neighbours, across the edge that starts at each corner.

    A boundary edge gets the far vertex of its own face, as if that face were folded back.
    """
    starts, ends, far = (np.roll(faces, -k, 1).ravel() for k in range(3))
    keys = np.minimum(starts, ends) * len(vertices) + np.maximum(starts, ends)
    order = np.argsort(keys, kind="stable")
    shared = np.flatnonzero(np.diff(keys[order]) == 0)
    across = np.arange(len(keys))
    across[order[shared + 1]], across[order[shared]] = order[shared], order[shared + 1]
    # At a T-junction the edges overlap, but do not share their ends.
    if len(unmatched := np.flatnonzero(across == np.arange(len(keys)))):
        long, short = (unmatched[x] for x in _t_junctions(vertices[starts[unmatched]], vertices[ends[unmatched]]))
        across[long], across[short] = short, long
    return np.hstack([faces, far[across].reshape(-1, 3)])


def grid_triangles(heights: np.ndarray, cell_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Triangulates a height field, and returns its vertices and its upward faces."""
    x, y = ((np.arange(count) - (count - 1) / 2) * step for count, step in zip(heights.shape, cell_size, strict=True))
    vertices = np.stack(np.broadcast_arrays(x[:, None], y[None], heights), -1).reshape(-1, 3)
    at = np.arange(heights.size).reshape(heights.shape)
    low, along_x, along_y, high = at[:-1, :-1], at[1:, :-1], at[:-1, 1:], at[1:, 1:]
    return vertices, np.stack([low, along_x, high, low, high, along_y], -1).reshape(-1, 3)
