"""Adds the bodies of a compiled model to a scene."""

import collections
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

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
from jaxsleep._scene.models.appearance import colours_of
from jaxsleep._scene.models.contacts import geom_friction
from jaxsleep._scene.models.drags import has_passive_forces
from jaxsleep._scene.models.enums import among, member
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.poses import composed, inverted, pose
from jaxsleep._scene.models.unsupported import FILTER_BITS, colliding_geoms, simulated_geoms
from jaxsleep._scene.models.urdf import overlapping_links

_LEAST_MASS = 1e-9  # kg; MuJoCo allows none in a body that is welded to another
_LEAST_INERTIA = 1e-12  # m², per unit mass
_PLACEHOLDER_SIZE = 1e-3  # m; the least size of a body without geoms
VISIBLE = 1 << FILTER_BITS + 1  # the collision layer, which no mask of a geom has, of those that a rangefinder sees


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
    return makers[member(m.geom_type[geom], "mjtGeom")]()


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
    """Returns the pairs of bodies that do not collide: welded, parent and child, or explicitly excluded."""
    m, welded, moves = file.model, collections.defaultdict(list), can_move(file.model)
    for body in solid:
        welded[m.body_weldid[body]].append(body)
    pairs = [divmod(int(signature), 2**16) for signature in m.exclude_signature]
    for weld, bodies in welded.items():
        pairs += itertools.combinations(bodies, 2) if weld else []
        above = m.body_weldid[m.body_parentid[weld]]
        if file.has("filterparent") and (above or file.urdf):  # in MJCF, what is fixed counts as the world
            pairs += itertools.product(welded.get(above, []), bodies)
    pairs += overlapping_links(m) if file.urdf else []
    return sorted({(min(pair), max(pair)) for pair in pairs if moves[list(pair)].any()})


class PlacedBodies(NamedTuple):
    """Says where the bodies and geoms of a model went."""

    slots: np.ndarray  # of each body; -1 for the world
    mounts: list[tuple[int, np.ndarray]]  # for each geom, the slot that carries it and its pose in that
    parts: dict[int, tuple[int, int]]  # the slot and the number of each geom that has a collider
    placeholders: list[tuple[int, int]]  # the colliders of the bodies that have no such geom


def _with_colliders(m: Any, opaque: np.ndarray) -> np.ndarray:
    """Marks the geoms that collide. So do planes, and whatever simple shapes the model's rangefinders could see."""
    seen = opaque & among(m.sensor_type, "mjtSensor", "RANGEFINDER").any() & ~among(m.geom_type, "mjtGeom", "MESH")
    scenery = among(m.geom_type, "mjtGeom", "PLANE", "HFIELD") & (m.body_treeid[m.geom_bodyid] < 0)
    return simulated_geoms(m) & (colliding_geoms(m) | seen | scenery)


def _placeholder(m: Any, kinds: np.ndarray, body: int) -> Any:
    """Makes a shape of about a body's size. It is of a kind that the scene has anyway, if possible."""
    size = max(np.sqrt(m.body_inertia[body].sum() / max(m.body_mass[body], _LEAST_MASS)), _PLACEHOLDER_SIZE)
    if among(kinds, "mjtGeom", "BOX").any():
        return Box([size / 3**0.5] * 3)
    return Capsule(size / 2, size / 2) if among(kinds, "mjtGeom", "CAPSULE").any() else Sphere(size)


def _mount(m: Any, data: Any, geom: int) -> tuple[int, np.ndarray]:
    """Returns the body that carries a geom, and its pose there. Scenery on a mocap body's link goes to that body."""
    body, own = m.geom_bodyid[geom], pose(m.geom_pos[geom], m.geom_quat[geom])
    if not (
        among(m.geom_type[geom], "mjtGeom", "PLANE", "HFIELD") and m.body_mocapid[root := m.body_rootid[body]] >= 0
    ):
        return body, own
    return root, composed(
        inverted(pose(data.xpos[root], data.xquat[root])), pose(data.xpos[body], data.xquat[body]), own
    )


def add_bodies(
    file: ModelFile, data: Any, add_body: Callable[..., Any], plan: JointPlan, frame: np.ndarray, prefix: str
) -> PlacedBodies:
    """Adds the model's bodies, in the pose that `data` holds. Each geom of the world follows as a static body."""
    m, (colours, shown), friction = file.model, colours_of(file.model, "geom"), geom_friction(file)
    kept, solid = _with_colliders(m, colours[:, 3] > 0), colliding_geoms(m) & file.has("contact", "constraint")
    mounts = [_mount(m, data, geom) for geom in range(m.ngeom)]
    carriers, parts, placeholders = np.array([body for body, _ in mounts], int), {}, []

    def collider(geom: int) -> Collider:
        words = _filter(m.geom_contype[geom] * solid[geom], m.geom_conaffinity[geom] * solid[geom])
        words["collision_layer"] |= VISIBLE * bool(colours[geom, 3] > 0)
        own = friction[geom] * (m.geom_condim[geom] >= np.array([0, 4, 6]))
        surface = dict(zip(("friction", "torsional_friction", "rolling_friction"), own, strict=True)) | words
        at = mounts[geom][1] if carriers[geom] else pose()
        return Collider(_shape(m, geom), at[:3], at[3:], **surface)

    def add(body: int, own: np.ndarray, place: np.ndarray, **keywords: Any) -> int:
        geoms, place = own[kept[own]].tolist(), composed(frame, place)
        shape = list(map(collider, geoms)) or [
            Collider(_placeholder(m, m.geom_type[kept], body), m.body_ipos[body], **_filter(0, 0))
        ]
        colour = colours[own[shown[own].argmax()], :3] if len(own) else None
        slot = int(add_body(shape, place[:3], orientation=place[3:], color=colour, **keywords).index)
        parts.update({geom: (slot, number) for number, geom in enumerate(geoms)})
        placeholders.extend([] if geoms else [(slot, 0)])
        return slot

    slots, names, moves = [-1], file.names("body", m.nbody, prefix), can_move(m)
    for body in range(1, m.nbody):
        policy = member(m.tree_sleep_policy[m.body_treeid[body]], "mjtSleepPolicy") if m.body_treeid[body] >= 0 else ""
        keywords = _mass(m, body) | {
            "kind": "dynamic" if moves[body] else "kinematic" if m.body_mocapid[body] >= 0 else "static",
            "gravity_scale": 1 - m.body_gravcomp[body] * has_passive_forces(file),
            "can_sleep": policy != "NEVER",
            "awake": not (policy == "INIT" and file.has("sleep")),
        }
        own, place = np.flatnonzero(carriers == body), pose(data.xpos[body], data.xquat[body])
        slots.append(add(body, own, place, name=names[body], **keywords))

    labels, world = file.names("geom", m.ngeom, prefix), {}
    for geom in np.flatnonzero(carriers == 0).tolist():
        name = None if labels[geom] in names else labels[geom]
        world[geom] = add(0, np.array([geom]), mounts[geom][1], kind="static", name=name)
    for a, b in _excluded_pairs(file, np.unique(m.geom_bodyid[kept & solid]).tolist()):
        plan.excluded_pairs += [(slot, slots[b]) for slot in ([slots[a]] if a else world.values())]
    placed = [(slots[body], own) if body else (world[geom], pose()) for geom, (body, own) in enumerate(mounts)]
    return PlacedBodies(np.array(slots), placed, parts, placeholders)
