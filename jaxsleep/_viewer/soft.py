"""Triangulates the surface of each piece of a soft body."""

import numpy as np

from jaxsleep._viewer.recording import Recording
from jaxsleep._viewer.rotations import from_z_to, rotate, unit

_SIDES = 6  # of the tube around a rope


def piece_slots(recording: Recording) -> list[int]:
    """Lists the slots that hold a piece of a soft body in any frame."""
    return [] if recording.soft is None else np.flatnonzero((recording.soft["number"] >= 0).any(0)).tolist()


def _tubes(ends: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vertices and faces of a tube around each segment of a rope."""
    turns = np.stack([from_z_to(unit(b - a + 1e-12)) for a, b in ends.astype(float)])
    angles = 2 * np.pi * np.arange(_SIDES) / _SIDES
    ring = rotate(turns[:, None], radius * np.c_[np.cos(angles), np.sin(angles), 0 * angles])
    here, beside = np.arange(_SIDES), np.roll(np.arange(_SIDES), -1)
    faces = np.c_[here, beside, beside + _SIDES, here, beside + _SIDES, here + _SIDES].reshape(-1, 3)
    return (ends[:, :, None] + ring[:, None]).reshape(-1, 3), (
        faces + 2 * _SIDES * np.arange(len(ends))[:, None, None]
    ).reshape(-1, 3)


def surface(recording: Recording, frame: int, slot: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vertices and faces of a piece. They are empty if the slot holds no piece in this frame."""
    soft = {name: x[frame] for name, x in recording.soft.items()}
    faces = soft["faces"][soft["piece"][soft["faces"][:, 0]] == slot]
    if len(faces) and faces[0, 0] == faces[0, 2]:
        return _tubes(soft["position"][faces[:, :2]], soft["radius"][soft["number"][slot]])
    used, faces = np.unique(faces, return_inverse=True)
    return soft["position"][used], faces.reshape(-1, 3)
