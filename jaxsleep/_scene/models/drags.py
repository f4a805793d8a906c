"""Translates a compiled model's fluid, and the dampers of its free joints, into rows of `Drags`."""

import numpy as np

from jaxsleep._runtime.math import Vec, rotate
from jaxsleep._scene.models.enums import among, member
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.poses import pose
from jaxsleep._state.arguments import Values

_LEAST_MASS = 1e-15  # kg; MuJoCo's fluid does not act on a lighter body


def has_passive_forces(file: ModelFile) -> bool:
    """Returns whether fluids and gravity compensation act. MuJoCo turns them off with the springs and the dampers."""
    return file.has("spring") or file.has("damper")


def _semi_axes(kind: str, size: np.ndarray) -> np.ndarray:
    known = {"SPHERE": size[[0, 0, 0]], "CYLINDER": size[[0, 0, 1]], "CAPSULE": size[[0, 0, 1]] + (0, 0, size[0])}
    return known.get(kind, size)


def drag_rows(file: ModelFile, slots: np.ndarray, frame: np.ndarray) -> list[Values]:
    """A body meets the fluid as the box of its inertia, unless some of its geoms are ellipsoids for that purpose."""
    m, rows = file.model, list[Values]()
    fluid = m.opt.density, m.opt.viscosity, *rotate(Vec(frame[3:]), Vec(m.opt.wind))
    wet = (m.body_treeid >= 0) & (m.body_mass > _LEAST_MASS) & (any(fluid[:2]) and has_passive_forces(file))
    for body in np.flatnonzero(wet):
        own, inertia = {"body": slots[body], "fluid": fluid}, m.body_inertia[body]
        shapes = [
            {"frame": pose(m.geom_pos[geom], m.geom_quat[geom]), "ellipsoid": m.geom_fluid[geom]}
            | {"size": _semi_axes(member(m.geom_type[geom], "mjtGeom"), m.geom_size[geom])}
            for geom in np.flatnonzero((m.geom_bodyid == body) & (m.geom_fluid[:, 0] > 0))
        ]
        size = np.sqrt(1.5 * (inertia.sum() - 2 * inertia).clip(_LEAST_MASS) / m.body_mass[body])
        rows += [own | x for x in shapes or [{"frame": pose(m.body_ipos[body], m.body_iquat[body]), "size": size}]]
    for joint in np.flatnonzero(among(m.jnt_type, "mjtJoint", "FREE") & file.has("damper")):
        body, damping = m.jnt_bodyid[joint], m.dof_damping[m.jnt_dofadr[joint]]
        if damping and np.linalg.norm(m.body_ipos[body]) > 1e-6:
            rows.append({"body": slots[body], "origin_damping": damping})
    return rows
