"""Computes the world pose of each collider of a recording, and gathers what it takes from its body."""

from typing import NamedTuple

import numpy as np

from jaxsleep._geometry.assets import Asset
from jaxsleep._geometry.kinds import is_plane
from jaxsleep._viewer.recording import Recording
from jaxsleep._viewer.rotations import compose, rotate, unit

Index = tuple[int | np.ndarray, int | np.ndarray]  # frames and colliders


class PlacedColliders(NamedTuple):
    """Holds the colliders of a recording at their world poses.

    Every array starts with the axes (frame, collider), and means nothing where the collider is not visible.
    """

    visible: np.ndarray  # whether it is in use, and has a place and a size
    body: np.ndarray  # a slot
    kind: np.ndarray  # the Kind of that body
    shape_kind: np.ndarray
    size: np.ndarray  # (3,)
    asset: np.ndarray  # an index into `assets`, or -1
    sensor: np.ndarray
    position: np.ndarray  # (3,), m, in the world
    orientation: np.ndarray  # (4,)
    assets: tuple[Asset, ...]


def of_bodies(field: np.ndarray, body: np.ndarray) -> np.ndarray:
    """Gathers a (frame, body) field at the slots in `body`, such as those of each frame's colliders."""
    return field[np.arange(len(field))[:, None], body]


def place(recording: Recording) -> PlacedColliders:
    """Composes the pose of each collider with that of its body, in every frame."""
    position, orientation, present = recording.position, recording.orientation, recording.alive
    if (parts := recording.parts) is None:
        body, asset = (np.broadcast_to(x, present.shape) for x in (np.arange(present.shape[1]), -1))
    else:
        body, asset = np.maximum(parts["body"], 0), parts["asset"]
        present = parts["used"] & (parts["body"] >= 0) & of_bodies(present, body)
        with np.errstate(invalid="ignore"):  # a broken pose is left out below
            # In float64, or the parts of a faraway body would jitter against each other.
            turn = unit(of_bodies(orientation, body).astype(float))
            position = of_bodies(position, body) + rotate(turn, parts["position"])
            orientation = compose(turn, parts["orientation"])
    finite = (np.isfinite(x).all(-1) for x in (position, orientation, recording.size))
    return PlacedColliders(
        visible=np.logical_and.reduce([present, *finite]),
        body=body,
        kind=of_bodies(recording.kind, body),
        shape_kind=recording.shape_kind,
        size=recording.size,
        asset=asset,
        sensor=recording.sensor,
        position=position,
        orientation=orientation,
        assets=recording.assets.items,
    )


def planes(placed: PlacedColliders) -> np.ndarray:
    """Returns a (frame, collider) mask of the visible planes."""
    return placed.visible & is_plane(placed.shape_kind)


def plane_normals(placed: PlacedColliders, at: Index) -> np.ndarray:
    """Returns the unit normals of these planes in the world frame."""
    return unit(rotate(unit(placed.orientation[at].astype(float)), placed.size[at]))
