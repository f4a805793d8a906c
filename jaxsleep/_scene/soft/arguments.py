"""Reads the arguments of `Scene.add_soft_body`."""

from typing import Any, NamedTuple

import numpy as np

from jaxsleep._base.constants import CHEBYSHEV_ROUNDS, SOFT_MARGIN
from jaxsleep._base.rules import VECTOR
from jaxsleep._edits.soft.api import read_materials, read_vertex_numbers, require_solvable
from jaxsleep._edits.soft.proxies import PIECE_KEYWORDS
from jaxsleep._scene.soft.mesh import SoftMesh, build_fem_mesh
from jaxsleep._scene.soft.shapes import SoftShape
from jaxsleep._soft.masses import lump_masses, rounds_needed
from jaxsleep._state.arguments import Reader, Values, is_traced, namespace
from jaxsleep._state.soft import SoftSizes

_GRAVITY = 9.81  # m/s²
# The defaults for ropes, cloths and solids. A *size* is the length, or the root of the area or the volume.
_STRAINS = 1 / 2000, 1 / 300, 1 / 100  # at the top, when it hangs or stands under its own weight
_RADII = 0.005, 0.005, 0.01  # sizes
_AIR_DAMPING = 2.0, 2.0, 0.0  # 1/s, linear damping
_DROOP = 0.02  # sizes; an overhang twice as long as this bends under its own weight


class SoftBodyPlan(NamedTuple):
    """Holds one soft body as it was added to a scene, after its arguments were checked."""

    sizes: SoftSizes
    mesh: SoftMesh
    particles: Values  # a row for each vertex
    materials: Values


def _defaults(dimension: int, materials: Values, measure: Any, substep: Any) -> Values:
    """Chooses a stiffness, a bending stiffness and a radius from the soft body's weight and size."""
    xp, size, weight = namespace(materials, measure, substep), measure ** (1 / dimension), materials["mass"] * _GRAVITY
    stiffness = weight / (_STRAINS[dimension - 1] * size ** (dimension - 1))
    # On a fine mesh with a long step, the stiffness is lowered to use half the rounds, which leaves room for tearing.
    rounds, _ = rounds_needed(xp, dimension, materials | {"stiffness": stiffness, "bending": 0 * stiffness}, substep)
    stiffness = stiffness * xp.minimum(0.5 * CHEBYSHEV_ROUNDS / rounds, 1) ** 2
    bending = weight / measure * (_DROOP * size) ** 3 * float(dimension < 3)
    return {"stiffness": stiffness, "bending": bending, "radius": _RADII[dimension - 1] * size}


def read_soft_body(
    reader: Reader, slot: int, substep: Any, shape: Any, pinned: Any, velocity: Any, **given: Any
) -> SoftBodyPlan:
    """Checks the arguments, builds the FEM mesh and fills in the defaults. The first piece gets `slot`."""
    if not isinstance(shape, SoftShape):
        raise TypeError(f"soft must be a Rope, a Cloth or a SoftSolid, got {shape!r}. For a rigid shape, use add_body.")
    vertices, cells = shape.mesh
    mesh, count, dimension = build_fem_mesh(vertices, cells), len(vertices), cells.shape[1] - 1
    share, rates = lump_masses(namespace(vertices), mesh.fem_mesh)
    if is_traced(self_collides := reader.flags("self_collision", given.pop("self_collision"))):
        raise TypeError(f"self_collision of {reader.describe(0)} decides what is compiled, so it cannot be traced")
    own = {name: getattr(shape, name, None) for name in ("stiffness", "bending", "poisson", "radius")}
    materials = {
        "poisson": np.zeros(()),
        "tear_strain": np.array(np.inf),
        "rates": rates,
        "self_collision": self_collides[0],
    }
    materials |= read_materials(reader, own | given)
    materials = _defaults(dimension, materials, mesh.fem_mesh["measure"].sum(), substep) | materials
    require_solvable(reader, dimension, materials, substep)

    member = np.argsort(mesh.fem_mesh["members"])
    particles = {
        "position": vertices,
        "rest": vertices,
        "share": share[member],
        "member": member,
        "piece": slot + mesh.pieces,
    }
    particles["pinned"] = np.isin(
        np.arange(count), read_vertex_numbers(reader, "pinned", [] if pinned is None else pinned, count)
    )
    velocity = reader._replace(bodies=(count,)).numbers("velocity", velocity, VECTOR)
    particles["velocity"] = namespace(velocity).where(particles["pinned"][:, None], 0, velocity)
    sizes = SoftSizes(slot, dimension, count, len(cells), mesh.fem_mesh["hinges"].shape[1], len(mesh.faces))
    return SoftBodyPlan(sizes, mesh, particles, materials)


def piece_keywords(reader: Reader, added: SoftBodyPlan, keywords: Values) -> tuple[Any, Values]:
    """Returns the half extents of each piece's AABB, and the other keywords of `add_body` for its proxy."""
    for name in keywords.keys() - {*PIECE_KEYWORDS, "color"}:
        raise TypeError(
            f"{reader.describe(0)} takes no keyword {name!r}. Of those for bodies it takes {', '.join(PIECE_KEYWORDS)}."
        )
    own, materials, pieces = added.particles, added.materials, added.mesh.pieces
    xp, masks = namespace(own, materials), pieces[None] == np.arange(pieces.max() + 1)[:, None]
    shares = xp.where(masks, own["share"][None], 0)
    center, velocity = (shares @ own[name] / shares.sum(1, keepdims=True) for name in ("position", "velocity"))
    size = xp.where(masks[..., None], abs(own["position"][None] - center[:, None]), 0).max(1)
    fixed = {"position": center, "velocity": velocity, "mass": shares.sum(1) * materials["mass"]}
    return size + (1 + SOFT_MARGIN) * materials["radius"], {
        "linear_damping": _AIR_DAMPING[added.sizes.dimension - 1]
    } | keywords | fixed
