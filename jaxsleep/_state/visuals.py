"""Holds how the bodies of a model file look. It is static, and no step reads it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

# A row either styles the collider `part` of its body, or is a further shape that is only drawn.
VISUAL = np.dtype(
    [
        ("body", "<i4"),  # a slot, or -1 for the world
        ("part", "<i4"),  # or -1
        ("kind", "i1"),  # the number of a ShapeType
        ("mesh", "<i4"),  # or -1
        ("site", "?"),
        ("size", "<f4", 3),
        ("pose", "<f8", 7),  # in the body's frame
        ("color", "u1", 4),  # RGBA; a collider with an alpha of 0 is hidden
    ]
)
Surface = tuple[np.ndarray, np.ndarray]  # vertices and triangles


class Visuals:
    """Holds rows of `VISUAL`, and their meshes. Two are equal if their contents are."""

    def __init__(self, rows: Any = (), meshes: Sequence[Surface] = ()) -> None:
        self.rows = np.array(rows if len(rows) else [], VISUAL)
        self.meshes = tuple((np.asarray(vertices, "<f4"), np.asarray(faces, "<u4")) for vertices, faces in meshes)
        digest = hashlib.sha256(self.rows.tobytes())
        for mesh in self.meshes:
            digest.update(b"%d %b%b" % (len(mesh[0]), mesh[0].tobytes(), mesh[1].tobytes()))
        self._digest = digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Visuals) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Visuals({len(self.rows)} shapes, {len(self.meshes)} meshes)"
