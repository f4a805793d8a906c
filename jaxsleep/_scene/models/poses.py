"""Poses as seven NumPy numbers: a position and an orientation."""

import functools
from typing import Any

import numpy as np

from jaxsleep._runtime.math import Pose, Vec


def pose(position: Any = (0, 0, 0), orientation: Any = (1, 0, 0, 0)) -> np.ndarray:
    return np.array([*position, *orientation], float)


def _unpacked(packed: np.ndarray) -> Pose:
    return Pose(Vec(packed[:3]), Vec(packed[3:]))


def chained(*poses: np.ndarray) -> np.ndarray:
    """Each is given in the frame of the one before."""
    return pose(*functools.reduce(Pose.then, map(_unpacked, poses)))


def undone(packed: np.ndarray) -> np.ndarray:
    return pose(*_unpacked(packed).inverted())
