"""Implements quaternions (w, x, y, z) in NumPy, so that drawing compiles nothing."""

import numpy as np


def unit(vectors: np.ndarray) -> np.ndarray:
    """Normalises along the last axis, and leaves zero vectors as they are."""
    length = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(length > 0, length, 1)


def rotate(quaternion: np.ndarray, vector: np.ndarray) -> np.ndarray:
    twice = 2 * np.cross(quaternion[..., 1:], vector)
    return vector + quaternion[..., :1] * twice + np.cross(quaternion[..., 1:], twice)


def inverse(quaternion: np.ndarray) -> np.ndarray:
    return quaternion * (1, -1, -1, -1)


def compose(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Returns the rotation by `inner` and then by `outer`."""
    (w, u), (s, v) = ((q[..., :1], q[..., 1:]) for q in (outer, inner))
    return np.concatenate([w * s - (u * v).sum(-1, keepdims=True), w * v + s * u + np.cross(u, v)], -1)


def from_z_to(direction: np.ndarray) -> np.ndarray:
    """Returns the shortest rotation that takes the z axis to a unit vector."""
    x, y, z = direction.astype(float)
    return np.array([0.0, 1, 0, 0]) if z < -1 + 1e-9 else unit(np.array([1 + z, -y, x, 0]))
