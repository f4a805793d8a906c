"""Adds the bodies of a compiled model to a scene."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsleep._geometry.shapes.box import Box
from jaxsleep._geometry.shapes.capsule import Capsule
from jaxsleep._geometry.shapes.compound import Collider
from jaxsleep._geometry.shapes.cylinder import Cylinder
from jaxsleep._geometry.shapes.ellipsoid import Ellipsoid
from jaxsleep._geometry.shapes.plane import Plane
from jaxsleep._geometry.shapes.polytopes import ConvexHull, HeightField
from jaxsleep._geometry.shapes.sphere import Sphere
from jaxsleep._runtime.math import Vec, rotation_matrix
from jaxsleep._scene.joints.plan import JointPlan
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.optional import require_mujoco
from jaxsleep._scene.models.poses import composed, pose
from jaxsleep._scene.models.unsupported import FILTER_BITS, counted, geom_colours, simulated_geoms

_LEAST_MASS = 1e-9  # kg; MuJoCo allows none in a body that is welded to another
_LEAST_INERTIA = 1e-12  # m², per unit mass
_PLACEHOLDER_SIZE = 1e-3  # m; the size of a body without geoms


def _hull(m: Any, mesh: int) -> ConvexHull:
    vertices = m.mesh_vert[m.mesh_vertadr[mesh] :][: m.mesh_vertnum[mesh]]
    if (start := m.mesh_graphadr[mesh]) >= 0:  # MuJoCo's own hull may use fewer vertices
        count = m.mesh_graph[start]
        vertices = vertices[m.mesh_graph[start + 2 + count :][:count]]
    return ConvexHull(vertices)


def _height_field(m: Any, field: int) -> HeightField:
    rows, columns, (x, y, top, _) = m.hfield_nrow[field], m.hfield_ncol[field], m.hfield_size[field]
    heights = m.hfield_data[m.hfield_adr[field] :][: rows * columns].reshape(rows, columns)
    return HeightField(heights.T * top, (2 * x / (columns - 1), 2 * y / (rows - 1)))


def _shape(m: Any, geom: int) -> Any:
    size, data = m.geom_size[geom].copy(), m.geom_dataid[geom]
    makers: dict[str, Callable[[], Any]] = {
        "PLANE": Plane,
        "SPHERE": lambda: Sphere(size[0]),
        "CAPSULE": lambda: Capsule(*size[:2]),
        "CYLINDER": lambda: Cylinder(*size[:2]),
        "ELLIPSOID": lambda: Ellipsoid(size),
        "BOX": lambda: Box(size),
        "MESH": lambda: _hull(m, data),
        "HFIELD": lambda: _height_field(m, data),
    }
    return makers[require_mujoco().mjtGeom(m.geom_type[geom]).name.removeprefix("mjGEOM_")]()


def _filter(contype: int, conaffinity: int) -> dict[str, int]:
    """Translates MuJoCo's contype and conaffinity into a collision layer and mask.

    MuJoCo pairs two geoms if either's type meets the other's affinity, and jaxsleep only if both masks agree. With
    both words in the layer, and both swapped in the mask, each of jaxsleep's two tests equals MuJoCo's whole test.
    Bit 0 is left to bodies from outside the file, which act as geoms with the defaults.
    """
    kind, affinity = (int(word) % 2**FILTER_BITS for word in (contype, conaffinity))
    high = FILTER_BITS + 2
    return {
        "collision_layer": kind << 1 | affinity << high,
        "collision_mask": affinity << 1 | kind << high | (kind | affinity) & 1,
    }


def _mass(m: Any, body: int) -> dict[str, Any]:
    mass, axes = (
        max(m.body_mass[body], _LEAST_MASS),
        np.array(list(map(list, rotation_matrix(Vec(m.body_iquat[body]))))),
    )
    moments = np.maximum(m.body_inertia[body], max(mass * _LEAST_INERTIA, 1e-6 * m.body_inertia[body].max()))
    return {"mass": mass, "center_of_mass": m.body_ipos[body], "inertia": axes * moments @ axes.T}


def can_move(m: Any) -> np.ndarray:
    """Returns a mask of the bodies that have a joint between them and the world, or descend from a mocap body."""
    return (m.body_treeid >= 0) | ((m.body_mocapid < 0) & (m.body_mocapid[m.body_rootid] >= 0))


def _excluded_pairs(file: ModelFile, solid: list[int]) -> list[tuple[int, int]]:
    """Returns the pairs of bodies that MuJoCo does not collide: welded, parent and child, or explicitly excluded."""
    m, welded, moves = file.model, collections.defaultdict(list), can_move(file.model)
    for body in solid:
        welded[m.body_weldid[body]].append(body)
    pairs = [divmod(int(signature), 2**16) for signature in m.exclude_signature]
    for weld, bodies in welded.items():
        pairs += itertools.combinations(bodies, 2) if weld else []
        if file.has("filterparent") and (above := m.body_weldid[m.body_parentid[weld]]):
            pairs += itertools.product(welded.get(above, []), bodies)
    return sorted({(min(pair), max(pair)) for pair in pairs if moves[list(pair)].any()})


def add_bodies(
    file: ModelFile, add_body: Callable[..., Any], plan: JointPlan, frame: np.ndarray, prefix: str
) -> np.ndarray:
    """Adds the model's bodies and returns the slot of each.

    The world body gets -1. Each of its geoms becomes a static body, after the others.
    """
    m, mujoco = file.model, require_mujoco()
    mujoco.mj_kinematics(m, data := mujoco.MjData(m))
    filters = (m.geom_contype | m.geom_conaffinity) % 2**FILTER_BITS != 0
    kept, solid, (colours, shown) = simulated_geoms(m), filters & file.has("contact", "constraint"), geom_colours(m)
    frictionless = kept & solid & (m.geom_condim == 1)
    placeholder = (
        Box([_PLACEHOLDER_SIZE] * 3)
        if (m.geom_type == int(mujoco.mjtGeom.mjGEOM_BOX)).any()
        else Sphere(_PLACEHOLDER_SIZE)
    )
    dropped = 0

    def surface(geom: int) -> dict[str, Any]:
        words = _filter(m.geom_contype[geom] * solid[geom], m.geom_conaffinity[geom] * solid[geom])
        return words | {"friction": m.geom_friction[geom, 0]}

    def add(
        geoms: np.ndarray, poses: list[np.ndarray], place: np.ndarray, colour_geoms: np.ndarray, **keywords: Any
    ) -> int:
        if len(geoms) == 1 and (poses[0] == pose()).all():
            shape, keywords = _shape(m, geoms[0]), keywords | surface(geoms[0])
        elif len(geoms):
            shape = [Collider(_shape(m, g), at[:3], at[3:], **surface(g)) for g, at in zip(geoms, poses, strict=True)]
        else:
            shape, keywords = placeholder, keywords | _filter(0, 0)
        colour = colours[colour_geoms[shown[colour_geoms].argmax()], :3].clip(0, 1) if len(colour_geoms) else None
        place = composed(frame, place)
        slot = int(add_body(shape, place[:3], orientation=place[3:], color=colour, **keywords).index)
        plan.frictionless += [
            (slot, part) for part in np.flatnonzero(frictionless[geoms] & (frictionless.sum() > 1)).tolist()
        ]
        return slot

    def geoms_of(body: int) -> np.ndarray:
        return np.flatnonzero(kept & (m.geom_bodyid == body))

    slots, names, moves = [-1], file.names("body", m.nbody, prefix), can_move(m)
    for body in range(1, m.nbody):
        # Visual geoms are kept only on a body that has no collision geoms, which would otherwise be invisible.
        own = geoms_of(body)
        geoms = own[filters[own]] if filters[own].any() else own
        dropped += len(own) - len(geoms)
        policy = m.tree_sleep_policy[m.body_treeid[body]] if m.body_treeid[body] >= 0 else None
        keywords = _mass(m, body) | {
            "kind": "dynamic" if moves[body] else "kinematic" if m.body_mocapid[body] >= 0 else "static",
            "gravity_scale": 1 - m.body_gravcomp[body],
            "can_sleep": bool(policy != int(mujoco.mjtSleepPolicy.mjSLEEP_NEVER)),
            "awake": bool(policy != int(mujoco.mjtSleepPolicy.mjSLEEP_INIT)),
        }
        poses = [pose(m.geom_pos[geom], m.geom_quat[geom]) for geom in geoms]
        slots.append(add(geoms, poses, pose(data.xpos[body], data.xquat[body]), own, name=names[body], **keywords))

    labels = file.names("geom", m.ngeom, prefix)
    world_slots = [
        add(
            one,
            [pose()],
            pose(m.geom_pos[geom], m.geom_quat[geom]),
            one,
            kind="static",
            name=None if labels[geom] in names else labels[geom],
        )
        for geom, one in zip(geoms_of(0), geoms_of(0)[:, None], strict=True)
    ]
    for a, b in _excluded_pairs(file, np.unique(m.geom_bodyid[kept & solid]).tolist()):
        plan.excluded_pairs += [(slot, slots[b]) for slot in ([slots[a]] if a else world_slots)]
    file.ignored.extend(counted("visual geom", dropped))
    return np.array(slots)
