"""Splits colliders into layers by how long they hold still, so that a resting one is not stored in every frame.

viser can replace the arrays of a batched mesh, but not some of their rows. So there is a mesh for each layer, and layer
k is rewritten only every 2**k frames. A collider is drawn by the slowest layer whose span it holds still through. A
rest of n frames then takes at most 2 log₂ n rows, and a collider that never changes takes one.
"""

from collections.abc import Iterator

import numpy as np


def changes(*fields: np.ndarray) -> np.ndarray:
    """Returns a (frame, collider) mask of where any field differs from the frame before. Frame 0 is all true."""
    changed = np.zeros(fields[0].shape[:2], bool)
    changed[0] = True
    for field in fields:
        before, after = field[:-1], field[1:]
        differs = (before != after) & ((before == before) | (after == after))  # NaN that stays NaN is no change
        changed[1:] |= differs.any(tuple(range(2, field.ndim)))
    return changed


def rewrites(changed: np.ndarray) -> Iterator[tuple[int, dict[int, np.ndarray]]]:
    """Yields each frame in which something changes, with the colliders of the layers that are rewritten then."""
    frames = np.flatnonzero(changed.any(-1))
    version = np.cumsum(changed[frames], 0, dtype="int32")
    slowest = (len(frames) - 1).bit_length()

    def holds(at: int, layer: int) -> np.ndarray:
        if layer > slowest:
            return np.zeros(changed.shape[1], bool)
        first = at >> layer << layer
        return version[first] == version[min(first + 2**layer, len(frames)) - 1]

    for at, frame in enumerate(frames):
        due = [layer for layer in range(slowest + 1) if at % 2**layer == 0]
        yield int(frame), {layer: holds(at, layer) & ~holds(at, layer + 1) for layer in due}
