"""Chooses what the opening camera looks at, from where, and through what."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxsleep._geometry.kinds import Geometry
from jaxsleep._state import Kind
from jaxsleep._viewer.holds import changes
from jaxsleep._viewer.meshes import half_extents
from jaxsleep._viewer.recording import Recording
from jaxsleep._viewer.rotations import from_z_to, rotate, unit

FIELD_OF_VIEW = np.radians(32)  # vertical
_ASPECT = 1.4  # the narrowest window, width over height, that shows everything
_DISTANCE = 7.0  # viser's shadows end 20 units from the camera, so every scene is scaled to be seen from here
CAMERA = _DISTANCE * unit(np.array([0.55, -0.83, 0.42]))  # once the scene is turned so that z is up
_STRAY = 30  # a body this many times further out than is typical does not widen the view
_SAMPLES = 32  # frames that are enough to find where the action is
_MOST_HIDDEN = 0.15  # the share of the bodies that opaque scenery may hide
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


class View(NamedTuple):
    """The scene is drawn at `(position - centre) * scale`, which also spares float32 a faraway origin."""

    centre: np.ndarray  # m
    scale: float  # units per metre
    up: np.ndarray  # a unit vector


def plane_normals(recording: Recording, *at: int | np.ndarray) -> np.ndarray:
    return unit(rotate(unit(recording.orientation[at].astype(float)), recording.size[at]))


def _corners(recording: Recording, frames: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    """(body, 8, 3): the corners of a box around each body in its frame."""
    at = frames, bodies
    local = half_extents(recording.shape_kind[at], recording.size[at])[:, None] * _CORNERS
    return recording.position[at][:, None] + rotate(unit(recording.orientation[at].astype(float))[:, None], local)


def _radius(points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.ptp(points, axis=-2), axis=-1) / 2


def _subject(recording: Recording, chosen: np.ndarray) -> np.ndarray:
    """Points around where the chosen bodies start, and around where most of them go."""
    bodies = np.flatnonzero(chosen.any(0))
    first = chosen.argmax(0)[bodies]
    start = _corners(recording, first, bodies)
    distance = np.linalg.norm(start.mean(1) - np.median(start.mean(1), 0), axis=-1)
    near = distance <= _STRAY * (np.median(distance) + np.median(_radius(start)))
    bodies, first, start = bodies[near], first[near], start[near]

    eventful = np.flatnonzero(changes(recording.position).any(-1))
    samples = np.unique(eventful[np.linspace(0, len(eventful) - 1, _SAMPLES).astype(int)])
    path = np.stack([_corners(recording, np.where(chosen[i, bodies], i, first), bodies) for i in samples])
    # The tenth that goes furthest each way may leave the picture, or one ball that rolls off would shrink the rest.
    low = np.minimum(np.quantile(path.min((0, 2)), 0.1, 0, method="nearest"), start.min((0, 1)))
    high = np.maximum(np.quantile(path.max((0, 2)), 0.9, 0, method="nearest"), start.max((0, 1)))
    points = path.reshape(-1, 3)
    return np.r_[start.reshape(-1, 3), points[((points >= low) & (points <= high)).all(-1)]]


def _middle(points: np.ndarray) -> np.ndarray:
    return (points.min(0) + points.max(0)) / 2


def _points_to_show(recording: Recording, visible: np.ndarray) -> np.ndarray:
    planes = visible & (recording.shape_kind == Geometry.PLANE)
    solids = visible & ~planes
    if not solids.any():
        return _CORNERS + (recording.position[planes][0] if planes.any() else 0.0)
    movers = solids & (recording.kind != Kind.STATIC)
    points = _subject(recording, movers if movers.any() else solids)
    centre, radius = _middle(points), _radius(points)

    # Nearby scenery is shown whole, unless it is as large as a floor.
    scenery = _corners(recording, np.array(0), np.flatnonzero(solids[0] & ~movers[0]))
    scenery = scenery[np.linalg.norm(scenery - centre, axis=-1).max(-1) < 3 * radius]
    # A body above the ground looks as if it were, only with the ground in the picture.
    at = 0, np.flatnonzero(planes[0])
    normals = plane_normals(recording, *at)
    heights = ((centre - recording.position[at]) * normals).sum(-1, keepdims=True)
    feet = (centre - heights * normals)[np.abs(heights[:, 0]) < _STRAY * radius]
    return np.r_[points, scenery.reshape(-1, 3), feet]


def _up(recording: Recording, visible: np.ndarray) -> np.ndarray:
    """Against gravity; without any, along the normal of the first plane, or else z."""
    planes = np.flatnonzero(visible[0] & (recording.shape_kind[0] == Geometry.PLANE))
    candidates = -recording.gravity[0].astype(float), *plane_normals(recording, 0, planes), np.array([0.0, 0, 1])
    return unit(next(x for x in candidates if np.isfinite(x).all() and x.any()))


def opening_view(recording: Recording, visible: np.ndarray) -> View:
    up, points = _up(recording, visible), _points_to_show(recording, visible)
    back = rotate(from_z_to(up), unit(CAMERA))
    right = unit(np.cross(up, back))
    axes = np.stack([right, np.cross(back, right), back])
    centre = _middle(points @ axes.T) @ axes
    across, above, nearer = axes @ (points - centre).T
    # The margin at the top leaves room for the caption.
    spread = np.max([1.15 * np.abs(across) / _ASPECT, 1.35 * above, -1.15 * above], 0)
    needed = nearer + spread / np.tan(FIELD_OF_VIEW / 2)
    return View(centre, _DISTANCE / (needed.max() or 1), up)


def in_the_way(recording: Recording, visible: np.ndarray, view: View) -> np.ndarray:
    """(body,): the scenery that hides the action from the opening camera, such as the near walls of a bin."""
    eye = view.centre + rotate(from_z_to(view.up), CAMERA) / view.scale
    result = np.zeros(visible.shape[1], bool)
    is_plane, is_dynamic = recording.shape_kind == Geometry.PLANE, recording.kind == Kind.DYNAMIC
    planes = np.flatnonzero(visible[0] & is_plane[0])
    result[planes] = ((eye - recording.position[0, planes]) * plane_normals(recording, 0, planes)).sum(-1) < 0

    targets = recording.position[-1, visible[-1] & is_dynamic[-1]]
    if len(targets):
        targets = targets[:: len(targets) // 64 + 1]
        at = 0, np.flatnonzero(visible[0] & ~is_plane[0] & ~is_dynamic[0])
        inverse = unit(recording.orientation[at])[:, None] * (1, -1, -1, -1)
        start, end = (rotate(inverse, x - recording.position[at][:, None]) for x in (eye, targets))
        half = half_extents(recording.shape_kind[at], recording.size[at])[:, None]
        # Where along each line of sight it crosses the two faces of each slab of the box.
        with np.errstate(divide="ignore", invalid="ignore"):
            crossings = np.stack([-half - start, half - start]) / (end - start)
        hidden = np.maximum(crossings.min(0).max(-1), 0) < np.minimum(crossings.max(0).min(-1), 1)
        result[at[1]] = hidden.mean(-1) > _MOST_HIDDEN
    return result
