"""Decides which colliders are written into a replay in which frame, and into which of its layers."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from jaxsleep._viewer.colliders import PlacedColliders, of_bodies
from jaxsleep._viewer.keyframes import changes, rewrites
from jaxsleep._viewer.recording import Recording

# A layer is the number of one from `rewrites`, or the index of an asset that has a layer to itself.
Layer = tuple[Literal["held", "asset"], int]


def redrawn(recording: Recording, placed: PlacedColliders, colors: np.ndarray) -> np.ndarray:
    """Returns a (frame, collider) mask of those that look different from the frame before."""
    looks = placed.position, placed.orientation, placed.kind, placed.shape_kind, placed.size, placed.asset
    changed = changes(*looks, colors, placed.sensor, placed.body, of_bodies(recording.generation, placed.body))
    # An unused collider still follows the body that had it last.
    return changes(placed.visible) | changed & placed.visible


def schedule(placed: PlacedColliders, changed: np.ndarray) -> Iterator[tuple[int, dict[Layer, np.ndarray]]]:
    """Yields the `rewrites` of the layers, but gives its own layer to an asset with more vertices than instances.

    The player keeps and draws a mesh once for each layer that ever holds it, even while that layer is empty. Such an
    asset is therefore kept out of the shared layers, and all its instances are rewritten whenever one changes.
    """
    assets = np.where(placed.visible, placed.asset, -1) if placed.assets else placed.asset
    copies = [np.bincount(row[row >= 0], minlength=len(placed.assets)) for row in assets[changed.any(-1)]]
    apart = np.flatnonzero(np.max(copies, 0) < [len(asset.vertices) for asset in placed.assets])
    for frame, held in rewrites(changed):
        rest = ~np.isin(assets[frame], apart)
        layers: dict[Layer, np.ndarray] = {("held", layer): colliders & rest for layer, colliders in held.items()}
        due = np.intersect1d(apart, assets[max(frame - 1, 0) : frame + 1, changed[frame]])
        yield frame, layers | {("asset", asset): assets[frame] == asset for asset in due.tolist()}
