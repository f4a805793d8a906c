"""Reads the mesh formats that MuJoCo cannot, and the visual meshes of URDF files, with trimesh."""

from pathlib import Path
from typing import Any

import numpy as np


def read_surfaces(file: Path) -> list[tuple[np.ndarray, np.ndarray, Any]]:
    """Returns the vertices in metres, the triangles and the RGBA colour or `None` of each part of a mesh file."""
    import trimesh  # part of the optional extra

    try:
        scene = trimesh.load_scene(file)
        parts = (scene.convert_units("meters") if scene.units else scene).dump()
    except Exception as error:  # each format's reader raises errors of its own
        raise ValueError(f"the mesh {str(file)!r} is damaged, or in an unknown format ({error})") from error
    surfaces = []
    for part in parts:
        if isinstance(part, trimesh.Trimesh) and len(part.faces):
            material = getattr(part.visual, "material", None)
            colour = material.main_color / 255 if material is not None and file.suffix.lower() == ".dae" else None
            surfaces.append((np.asarray(part.vertices), np.asarray(part.faces), colour))
    if not surfaces:
        raise ValueError(f"the mesh {str(file)!r} is damaged: it has no triangles")
    return surfaces


def as_obj(file: Path) -> bytes:
    """Converts a mesh file to the OBJ format."""
    import trimesh

    parts = [trimesh.Trimesh(vertices, faces) for vertices, faces, _ in read_surfaces(file)]
    return trimesh.exchange.obj.export_obj(trimesh.util.concatenate(parts), include_normals=False).encode()
