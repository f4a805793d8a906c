"""Translates the contact parameters of a compiled model's geoms and explicit pairs into rows of `Geoms`."""

from typing import Any

import numpy as np

from jaxsleep._runtime.math import Vec
from jaxsleep._scene.models.enums import member
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.plan import GeomRow, ModelPlan
from jaxsleep._state.compliance import EXPLICIT, Compliance, GeomContact, GeomSurface


def compliance(file: ModelFile, solref: Any, solimp: Any, margin: float, weight: float) -> Compliance:
    """Keeps a time constant at two of the file's steps or more, so that a shorter step does not make it stiffer."""
    time = max(solref[0], 2 * file.model.opt.timestep) if solref[0] > 0 and file.has("refsafe") else solref[0]
    return Compliance(Vec([time, solref[1]]), Vec(solimp), margin, weight)


def geom_friction(file: ModelFile) -> np.ndarray:
    """Returns the sliding, torsional and rolling friction of each geom."""
    m = file.model
    return np.tile(m.opt.o_friction[[0, 2, 3]], (m.ngeom, 1)) if file.has("override") else m.geom_friction


def _contact(file: ModelFile, solref: Any, solimp: Any, margin: float, weight: float, anisotropy: float) -> GeomContact:
    options = file.model.opt
    if file.has("override"):
        solref, solimp, margin = options.o_solref, options.o_solimp, options.o_margin / 2
    own = compliance(file, solref, solimp, margin * file.compliant, weight)
    return GeomContact(own.pack(), member(options.solmix, "mjtSolMix") == "SERIES", options.impratio, anisotropy)


def add_contacts(file: ModelFile, plan: ModelPlan, parts: dict[int, tuple[int, int]]) -> None:
    """Adds a row for each geom that has a collider among the `parts`, and for each explicit pair of those."""
    m, friction = file.model, geom_friction(file)
    weights, rows = m.body_invweight0[m.geom_bodyid, 0], {geom: len(plan.geoms) + i for i, geom in enumerate(parts)}
    for geom, part in parts.items():
        dimension = int(m.geom_condim[geom])
        surface = GeomSurface(m.geom_priority[geom], dimension, Vec(friction[geom] * (dimension < np.array([0, 4, 6]))))
        contact = _contact(file, m.geom_solref[geom], m.geom_solimp[geom], m.geom_margin[geom], weights[geom], 1)
        plan.geoms.append(GeomRow(surface, contact, m.geom_gap[geom], file.compliant, part))
    for pair, ends in enumerate(
        np.c_[m.pair_geom1, m.pair_geom2].tolist() if file.has("contact", "constraint") else []
    ):
        if rows.keys() >= set(ends):
            first, second, torsional, rolling, _ = m.opt.o_friction if file.has("override") else m.pair_friction[pair]
            surface = GeomSurface(EXPLICIT, m.pair_dim[pair], Vec([first, torsional, rolling]))
            halves = m.pair_margin[pair] / 2, weights[ends].mean()
            contact = _contact(file, m.pair_solref[pair], m.pair_solimp[pair], *halves, second / first if first else 1)
            plan.geoms.append(GeomRow(surface, contact, m.pair_gap[pair] / 2, pair=(rows[ends[0]], rows[ends[1]])))
