"""Draws the bodies of a model as its file does: with their visual meshes, their sites and the colour of each geom."""

from typing import Any, NamedTuple

import numpy as np

from jaxsleep._geometry.shapes.polytopes import HULL
from jaxsleep._state.flags import Kind
from jaxsleep._state.visuals import Visuals
from jaxsleep._viewer.colliders import PlacedColliders
from jaxsleep._viewer.recording import Recording
from jaxsleep._viewer.rotations import compose, rotate, unit

_TRANSLUCENT = 160  # the alpha below which a shape is drawn as glass


class _DrawnMesh(NamedTuple):
    """Stands for an `Asset` that is only drawn."""

    vertices: np.ndarray
    faces: np.ndarray
    kind: int = HULL.number


def _restyled(recording: Recording, placed: PlacedColliders, rows: np.ndarray) -> np.ndarray:
    """Returns the (frame, collider, 4) colours that these rows give to colliders, and -1 for the others."""
    colors = np.full(
        (recording.alive.shape[1], max(rows["part"].max(initial=0), recording.parts["number"].max()) + 1, 4), -1
    )
    colors[rows["body"], rows["part"]] = rows["color"]
    first = np.take_along_axis(recording.generation, placed.body, 1) == 0
    return np.where(first[..., None], colors[placed.body, recording.parts["number"]], -1)


def with_visuals(recording: Recording, placed: PlacedColliders, visuals: Visuals) -> tuple[PlacedColliders, np.ndarray]:
    """Hides the colliders that are not to be seen, and appends the shapes that are only drawn.

    It also returns their (frame, collider, 3) colours, which are -1 where the file gives none.
    """
    styles, rows = visuals.rows[visuals.rows["part"] >= 0], visuals.rows[visuals.rows["part"] < 0]
    colors, body, on_body = _restyled(recording, placed, styles), rows["body"].clip(0), rows["body"] >= 0
    with np.errstate(invalid="ignore"):  # a broken pose is left out below
        turn = np.where(on_body[:, None], unit(recording.orientation[:, body].astype(float)), (1, 0, 0, 0))
        position = np.where(on_body[:, None], recording.position[:, body], 0) + rotate(turn, rows["pose"][:, :3])
    present = (recording.alive[:, body] & (recording.generation[:, body] == 0)) | ~on_body
    more: dict[str, Any] = {
        "visible": present & np.isfinite(position).all(-1),
        "body": body,
        "kind": np.where(on_body, recording.kind[:, body], Kind.STATIC),
        "shape_kind": rows["kind"],
        "size": rows["size"],
        "asset": np.where(rows["mesh"] >= 0, rows["mesh"] + len(placed.assets), -1),
        "sensor": rows["color"][:, 3] < _TRANSLUCENT,
        "position": position,
        "orientation": compose(turn, rows["pose"][:, 3:]),
    }

    def appended(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.concatenate([old, np.broadcast_to(new, (len(old), len(rows), *old.shape[2:]))], 1)

    alpha = colors[..., 3]
    placed = placed._replace(
        visible=placed.visible & (alpha != 0), sensor=placed.sensor | ((alpha > 0) & (alpha < _TRANSLUCENT))
    )
    assets: Any = (*placed.assets, *(_DrawnMesh(*mesh) for mesh in visuals.meshes))
    placed = PlacedColliders(**{name: appended(getattr(placed, name), x) for name, x in more.items()}, assets=assets)
    return placed, appended(colors, rows["color"])[..., :3]


def sites_of(placed: PlacedColliders, visuals: Visuals) -> np.ndarray:
    """Marks the shapes that are sites, which keep their own colours under every tint."""
    sites = visuals.rows["site"][visuals.rows["part"] < 0]
    return np.r_[np.zeros(placed.body.shape[1] - len(sites), bool), sites]


def without_own_joints(recording: Recording, visuals: Visuals) -> Recording:
    """Hides the lines of the joints that hold a model's bodies, since its shapes show them."""
    if (joints := recording.joints) is None:
        return recording
    shown = joints["shown"] & ~np.isin(joints["bodies"][..., 1], visuals.rows["body"])
    return recording.replace(joints=joints | {"shown": shown})
