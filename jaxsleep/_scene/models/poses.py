"""Composes and inverts poses that are packed as NumPy arrays of seven numbers."""

import functools
from typing import Any

import numpy as np

from jaxsleep._runtime.math import Pose, Vec


def pose(position: Any = (0, 0, 0), orientation: Any = (1, 0, 0, 0)) -> np.ndarray:
    """Packs a position and a quaternion (w, x, y, z) into one array. The default is the identity."""
    return np.array([*position, *orientation], float)


def _unpacked(packed: np.ndarray) -> Pose:
    return Pose(Vec(packed[:3]), Vec(packed[3:]))


def composed(*poses: np.ndarray) -> np.ndarray:
    """Composes poses, each of which is given in the frame of the one before."""
    return pose(*functools.reduce(Pose.then, map(_unpacked, poses)))


def inverted(packed: np.ndarray) -> np.ndarray:
    return pose(*_unpacked(packed).inverted())
