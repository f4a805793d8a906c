"""Chooses which bodies are labelled with their names, and where."""

import numpy as np

from jaxsleep._viewer.colliders import PlacedColliders, planes
from jaxsleep._viewer.meshes import half_extents
from jaxsleep._viewer.recording import Recording
from jaxsleep._viewer.rotations import inverse, rotate, unit

_MOST_LABELS = 12  # more would hide the bodies


def chosen_names(recording: Recording, placed: PlacedColliders, labels: bool | None) -> list[tuple[str, int]]:
    """Lists the names to show, with their slots. A body of planes alone has no top to put a name on."""
    flat = planes(placed)[0]
    endless = set(placed.body[0, flat].tolist()) - set(placed.body[0, placed.visible[0] & ~flat].tolist())
    names = [(name, slot) for name, slot in recording.names if slot not in endless]
    return names if (len(names) <= _MOST_LABELS if labels is None else labels) else []


def anchors(placed: PlacedColliders, frame: int, slots: list[int], up: np.ndarray) -> dict[int, np.ndarray]:
    """Returns a point a little above all parts of each of these bodies, if it has any."""
    at = frame, np.flatnonzero(placed.visible[frame] & np.isin(placed.body[frame], slots))
    bodies, owner, counts = np.unique(placed.body[at], return_inverse=True, return_counts=True)
    middle, height = np.zeros((len(bodies), 3)), np.zeros(len(bodies))
    # Not the body's origin, which can be far from its parts.
    np.add.at(middle, owner, placed.position[at] / counts[owner, None])
    upward = rotate(inverse(unit(placed.orientation[at])), up)
    reach = (np.abs(upward) * half_extents(placed.shape_kind[at], placed.size[at])).sum(-1)
    np.maximum.at(height, owner, (placed.position[at] - middle[owner]) @ up + reach)
    return dict(zip(bodies.tolist(), middle + 1.1 * height[:, None] * up, strict=True))
