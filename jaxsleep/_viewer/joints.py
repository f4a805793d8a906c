"""Computes the line segments that depict joints."""

import numpy as np

from jaxsleep._state.flags import Kind
from jaxsleep._viewer.colliders import of_bodies
from jaxsleep._viewer.recording import Recording
from jaxsleep._viewer.rotations import rotate, unit


def joint_lines(recording: Recording) -> np.ndarray:
    """Returns segments from each parent to its anchor, on to the child's anchor, and to the child.

    The shape is (frame, line, 2, 3), in m. A hidden line has zero length. The origin of a static body may be far off,
    so no line leads to it.
    """
    if (joints := recording.joints) is None:
        return np.zeros((len(recording.time), 0, 2, 3))
    ends = []
    for side in range(2):
        slot, own = joints["bodies"][..., side], joints["anchors"][:, :, side]
        position, orientation, kind = (of_bodies(recording[name], slot) for name in ("position", "orientation", "kind"))
        with np.errstate(invalid="ignore"):
            anchor = np.where(slot[..., None] >= 0, position + rotate(unit(orientation), own), own)
        ends.append((np.where(((slot >= 0) & (kind != Kind.STATIC))[..., None], position, anchor), anchor))
    corners = np.stack([*ends[0], *ends[1][::-1]], 2)
    corners[~(joints["shown"] & np.isfinite(corners).all((2, 3)))] = 0
    return np.stack([corners[:, :, :-1], corners[:, :, 1:]], 3).reshape(len(corners), -1, 2, 3)
