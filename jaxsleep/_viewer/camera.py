"""Frames the opening view of a replay, and finds the scenery that occludes it."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxsleep._geometry.distance import CLOSED_FORM
from jaxsleep._geometry.kinds import is_mesh
from jaxsleep._state.flags import Kind
from jaxsleep._viewer.colliders import PlacedColliders, plane_normals, planes
from jaxsleep._viewer.keyframes import changes
from jaxsleep._viewer.meshes import half_extents
from jaxsleep._viewer.occlusion import first_hits, meets_boxes
from jaxsleep._viewer.rotations import from_z_to, rotate, unit

FIELD_OF_VIEW = np.radians(32)  # vertical
_ASPECT = 1.4  # the narrowest window, width over height, that shows everything
_DISTANCE = 7.0  # viser's shadows end 20 units from the camera, so every scene is scaled to be seen from here
CAMERA = _DISTANCE * unit(np.array([0.55, -0.83, 0.42]))  # once the scene is turned so that z is up
_STRAY = 30  # a body this many times further out than is typical does not widen the view
_SAMPLES = 32  # frames that are enough to find where the action is
_MOST_HIDDEN = 0.15  # the share of the bodies that opaque scenery may hide
_MOST_HIDDEN_BY_MESH = 0.5  # one hill in the way should not make a whole terrain translucent
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


class CameraView(NamedTuple):
    """Maps the world to the view.

    The scene is drawn at `(position - centre) * scale`, which also spares float32 a faraway origin.
    """

    centre: np.ndarray  # m
    scale: float  # units per metre
    up: np.ndarray  # a unit vector


def _corners(placed: PlacedColliders, frames: np.ndarray, colliders: np.ndarray) -> np.ndarray:
    """Returns the corners of each collider's oriented bounding box in its given frame, as (collider, 8, 3)."""
    at = frames, colliders
    local = half_extents(placed.shape_kind[at], placed.size[at])[:, None] * _CORNERS
    return placed.position[at][:, None] + rotate(unit(placed.orientation[at].astype(float))[:, None], local)


def _radius(points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.ptp(points, axis=-2), axis=-1) / 2


def _subject(placed: PlacedColliders, chosen: np.ndarray) -> np.ndarray:
    """Returns points that bound where the chosen colliders start, and where most of them go."""
    colliders = np.flatnonzero(chosen.any(0))
    first = chosen.argmax(0)[colliders]
    start = _corners(placed, first, colliders)
    distance = np.linalg.norm(start.mean(1) - np.median(start.mean(1), 0), axis=-1)
    near = distance <= _STRAY * (np.median(distance) + np.median(_radius(start)))
    colliders, first, start = colliders[near], first[near], start[near]

    eventful = np.flatnonzero(changes(placed.position).any(-1))
    samples = np.unique(eventful[np.linspace(0, len(eventful) - 1, _SAMPLES).astype(int)])
    path = np.stack([_corners(placed, np.where(chosen[i, colliders], i, first), colliders) for i in samples])
    # The tenth that goes furthest each way may leave the picture, or one ball that rolls off would shrink the rest.
    low = np.minimum(np.quantile(path.min((0, 2)), 0.1, 0, method="nearest"), start.min((0, 1)))
    high = np.maximum(np.quantile(path.max((0, 2)), 0.9, 0, method="nearest"), start.max((0, 1)))
    points = path.reshape(-1, 3)
    return np.r_[start.reshape(-1, 3), points[((points >= low) & (points <= high)).all(-1)]]


def _middle(points: np.ndarray) -> np.ndarray:
    return (points.min(0) + points.max(0)) / 2


def _ground_below(placed: PlacedColliders, point: np.ndarray, up: np.ndarray, depth: float) -> np.ndarray:
    """Returns the points of planes and meshes that are under `point`, within `depth` of it."""
    at = 0, np.flatnonzero(planes(placed)[0])
    normals = plane_normals(placed, at)
    heights = ((point - placed.position[at]) * normals).sum(-1, keepdims=True)
    feet = (point - heights * normals)[np.abs(heights[:, 0]) < depth]

    meshes = np.flatnonzero(placed.visible[0] & is_mesh(placed.shape_kind[0]))
    end = point - depth * up[None]
    below = meshes[meets_boxes(placed, (0, meshes), point, end)[:, 0]]
    hit = min((first_hits(placed, 0, mesh, point, end)[0] for mesh in below), default=np.inf)
    return np.r_[feet, point + hit * (end - point)] if hit < 1 else feet


def _points_to_show(placed: PlacedColliders, up: np.ndarray) -> np.ndarray:
    flat = planes(placed)
    solids = placed.visible & ~flat
    if not solids.any():
        return _CORNERS + (placed.position[flat][0] if flat.any() else 0.0)
    movers = solids & (placed.kind != Kind.STATIC)
    # A mesh is scenery even if it is kinematic, as long as there is anything else to watch.
    subject = next(x for x in (movers & ~is_mesh(placed.shape_kind), movers, solids) if x.any())
    points = _subject(placed, subject)
    centre, radius = _middle(points), _radius(points)

    # Nearby scenery is shown whole, unless it is as large as a floor.
    scenery = _corners(placed, np.array(0), np.flatnonzero(solids[0] & ~(movers & subject)[0]))
    scenery = scenery[np.linalg.norm(scenery - centre, axis=-1).max(-1) < 3 * radius]
    # The ground must be in the picture, or a body's height above it would not show.
    return np.r_[points, scenery.reshape(-1, 3), _ground_below(placed, centre, up, _STRAY * float(radius))]


def _up(placed: PlacedColliders, gravity: np.ndarray) -> np.ndarray:
    """Returns the up direction: against gravity, or without any the normal of the first plane, or else z."""
    normals = plane_normals(placed, (0, np.flatnonzero(planes(placed)[0])))
    candidates = -gravity.astype(float), *normals, np.array([0.0, 0, 1])
    return unit(next(x for x in candidates if np.isfinite(x).all() and x.any()))


def opening_view(placed: PlacedColliders, gravity: np.ndarray) -> CameraView:
    """Chooses the centre and the scale at which the moving bodies and nearby scenery fit in the picture."""
    up = _up(placed, gravity)
    points = _points_to_show(placed, up)
    back = rotate(from_z_to(up), unit(CAMERA))
    right = unit(np.cross(up, back))
    axes = np.stack([right, np.cross(back, right), back])
    centre = _middle(points @ axes.T) @ axes
    across, above, nearer = axes @ (points - centre).T
    # The margin at the top leaves room for the caption.
    spread = np.max([1.15 * np.abs(across) / _ASPECT, 1.35 * above, -1.15 * above], 0)
    needed = nearer + spread / np.tan(FIELD_OF_VIEW / 2)
    return CameraView(centre, _DISTANCE / (needed.max() or 1), up)


def occluders(placed: PlacedColliders, view: CameraView) -> np.ndarray:
    """Returns a mask of the scenery that hides the action from the opening camera, such as a bin's near walls."""
    eye = view.centre + rotate(from_z_to(view.up), CAMERA) / view.scale
    result = np.zeros(placed.visible.shape[1], bool)
    is_plane, is_dynamic = planes(placed)[0], placed.kind == Kind.DYNAMIC
    at = 0, np.flatnonzero(is_plane)
    result[is_plane] = ((eye - placed.position[at]) * plane_normals(placed, at)).sum(-1) < 0

    targets = placed.position[-1, placed.visible[-1] & is_dynamic[-1]]
    if len(targets):
        targets = targets[:: len(targets) // 64 + 1]
        scenery = np.flatnonzero(placed.visible[0] & ~is_plane & ~is_dynamic[0])
        result[scenery] = meets_boxes(placed, (0, scenery), eye, targets).mean(-1) > _MOST_HIDDEN
        # The box around a terrain, a bowl or a ramp also holds the bodies that lie on it in plain view.
        for collider in np.flatnonzero(result & ~np.isin(placed.shape_kind[0], list(CLOSED_FORM))).tolist():
            most = _MOST_HIDDEN_BY_MESH if is_mesh(placed.shape_kind[0, collider]) else _MOST_HIDDEN
            result[collider] = (first_hits(placed, 0, collider, eye, targets) < 1).mean() > most
    return result
