"""Finds how a model looks: the colours of its geoms, the geoms that are only drawn, and its sites."""

from typing import Any

import numpy as np

from jaxsleep._geometry.kinds import SHAPE_TYPES
from jaxsleep._scene.models.enums import member
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.plan import ModelPlan
from jaxsleep._scene.models.poses import composed, pose

_SHOWN_GROUPS = 3  # MuJoCo draws groups 0 to 2
_GREY = (0.5, 0.5, 0.5, 1)  # a geom or a site of this colour takes that of its material
_KINDS = {shape.name.upper(): shape.number for shape in SHAPE_TYPES}
SHAPE_SIZES = {
    "SPHERE": [0, 3, 3],
    "CAPSULE": [0, 1, 3],
    "CYLINDER": [0, 0, 1],
    "ELLIPSOID": [0, 1, 2],
    "BOX": [0, 1, 2],
}


def _material_colour(m: Any, material: int) -> np.ndarray:
    """Multiplies a material's colour by the mean of its texture."""
    if (texture := m.mat_texid[material, 1]) < 0 or (channels := m.tex_nchannel[texture]) < 3:
        return m.mat_rgba[material]
    pixels = m.tex_data[m.tex_adr[texture] :][: m.tex_width[texture] * m.tex_height[texture] * channels]
    return m.mat_rgba[material] * np.r_[pixels.reshape(-1, channels)[::17, :3].mean(0) / 255, 1]


def colours_of(m: Any, element: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the RGBA colour of each "geom" or "site", and a mask of those that MuJoCo draws."""
    colours, materials = getattr(m, f"{element}_rgba").clip(0, 1), getattr(m, f"{element}_matid")
    for material in np.unique(materials[materials >= 0]):
        colours[(materials == material) & (colours == _GREY).all(1)] = _material_colour(m, material).clip(0, 1)
    return colours, (getattr(m, f"{element}_group") < _SHOWN_GROUPS) & (colours[:, 3] > 0)


def _bytes(colour: Any) -> tuple[int, ...]:
    return tuple(np.round(255 * np.clip(colour, 0, 1)).astype(int).tolist())


class _Painter:
    """Adds rows of `VISUAL` to a plan, and each mesh once."""

    def __init__(self, plan: ModelPlan) -> None:
        self._plan, self._meshes = plan, dict[Any, int]()

    def style(self, part: tuple[int, int], colour: Any) -> None:
        self._plan.visuals.append((*part, 0, -1, False, (0, 0, 0), pose(), _bytes(colour)))

    def draw(self, slot: int, kind: str, size: Any, place: np.ndarray, colour: Any, site: bool = False) -> None:
        if kind in SHAPE_SIZES:
            size = np.r_[size[:3], 0][SHAPE_SIZES[kind]]
            self._plan.visuals.append((slot, -1, _KINDS[kind], -1, site, size, place, _bytes(colour)))

    def draw_mesh(self, slot: int, key: Any, mesh: Any, place: np.ndarray, colour: Any) -> None:
        """Moves the mesh's origin to its middle, as the viewer expects."""
        low, high = mesh[0].min(0), mesh[0].max(0)
        if key not in self._meshes:
            self._meshes[key] = len(self._plan.meshes)
            self._plan.meshes.append((mesh[0] - (low + high) / 2, mesh[1]))
        place, kind = composed(place, pose((low + high) / 2)), _KINDS["CONVEXHULL"]
        self._plan.visuals.append((slot, -1, kind, self._meshes[key], False, (high - low) / 2, place, _bytes(colour)))


def add_appearance(file: ModelFile, plan: ModelPlan, placed: Any, frame: np.ndarray) -> None:
    """`placed` is the result of `add_bodies`. A body that MuJoCo would not draw at all shows its hidden geoms."""
    m, painter, (colours, shown) = file.model, _Painter(plan), colours_of(file.model, "geom")
    shown |= (colours[:, 3] > 0) & (m.geom_bodyid > 0) & (not shown[m.geom_bodyid > 0].any())
    for link, kind, shape, place, colour in file.urdf.visuals if file.urdf else []:
        shown[m.geom_bodyid == (body := m.body(link).id)] = False
        place = place if body else composed(frame, place)
        if kind == "MESH":
            painter.draw_mesh(placed.slots[body], id(shape), shape, place, colour)
        else:
            painter.draw(placed.slots[body], kind, shape, place, colour)
    for part in placed.placeholders:
        painter.style(part, (0, 0, 0, 0))
    for geom, (slot, place) in enumerate(placed.mounts):
        kind, mesh = member(m.geom_type[geom], "mjtGeom"), m.geom_dataid[geom]
        if geom in placed.parts:
            painter.style(placed.parts[geom], colours[geom] * (shown[geom] and kind != "MESH"))
        if shown[geom] and kind in ("MESH", "SDF") and mesh >= 0:
            vertices = m.mesh_vert[m.mesh_vertadr[mesh] :][: m.mesh_vertnum[mesh]]
            faces = m.mesh_face[m.mesh_faceadr[mesh] :][: m.mesh_facenum[mesh]]
            painter.draw_mesh(slot, ("mesh", mesh), (vertices, faces), place, colours[geom])
        elif shown[geom] and geom not in placed.parts:
            painter.draw(slot, kind, m.geom_size[geom], place, colours[geom])
    colours, shown = colours_of(m, "site")
    for site in np.flatnonzero(shown):
        body, place = m.site_bodyid[site], pose(m.site_pos[site], m.site_quat[site])
        kind, place = member(m.site_type[site], "mjtGeom"), place if body else composed(frame, place)
        painter.draw(placed.slots[body], kind, m.site_size[site], place, colours[site], site=True)
