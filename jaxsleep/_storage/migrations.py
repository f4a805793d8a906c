"""Presents a file of an earlier format version as one of the present version."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsleep._base.constants import FAR
from jaxsleep._collision.filters import CONVEX, DYNAMIC, MOVABLE
from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._geometry.mass import shape_mass
from jaxsleep._joints.kinematics import carriers_of
from jaxsleep._scene.models.plan import GeomRow, geom_table
from jaxsleep._state.bodies import BODY_COLUMNS, COLLIDER_COLUMNS
from jaxsleep._state.compliance import ContactModel
from jaxsleep._state.flags import Kind
from jaxsleep._state.joints import AXES

Header = dict[str, Any]
Members = Callable[[str], np.ndarray]

# The names that tables, columns and sizes had up to version 4.
_NAMES_IN_VERSION_4 = {
    "bvh": "tree",
    "bvh_moves": "tree_moves",
    "multibody": "rig",
    "articulations": "trees",
    "articulation": "tree",
    "chains": "paths",
    "dofs": "freedoms",
    "drive": "law",
    "exclusions": "shuns",
    "exclusion": "shun",
    "materials": "matter",
    "fem_meshes": "lattices",
    "contacts": "touches",
    "proxies": "pieces",
}


def _from_version_1(header: Header, read: Members) -> tuple[Header, Members]:
    """Upgrades version 1, which had one simple shape to a body, and no layers, sensors, events or characters."""
    kinds, sizes = read("data/colliders.kind.npy"), read("data/colliders.size.npy")
    flags, everything = read("cache/pairs.flags.npy"), np.full(kinds.shape, 2**32 - 1, "uint32")
    role = DYNAMIC * read("cache/tree.paired_dynamic.npy") + CONVEX * ~is_scenery(kinds)
    role += MOVABLE * (read("data/bodies.kind.npy") != Kind.STATIC)
    new = {
        "data/bodies.volume": shape_mass(np, kinds, sizes).volume,
        "data/bodies.was_awake": read("data/bodies.awake.npy").astype("uint8") * 3,
        "data/shapes.kind": read("data/shapes.kind.npy")[..., None],
        "data/shapes.size": read("data/shapes.size.npy")[..., None, :],
        "data/ledger.eventful": np.zeros(kinds.shape[:-1], bool),
        "cache/tree.paired_filter": np.stack([everything & 1, everything, role.astype("uint32")], -1),
        "cache/pairs.past": np.zeros_like(flags),
        "cache/pairs.past_bodies": np.zeros((*flags.shape, 2), "int32"),
    }

    def member(name: str) -> np.ndarray:
        return new[stem] if (stem := name.removesuffix(".npy")) in new else read(name)

    static = header["static"] | {"assets": [], "hooks": []}
    return header | {"colliders": header["slots"], "parts": False, "shape_parts": 1, "static": static}, member


def _from_version_2(header: Header, read: Members) -> tuple[Header, Members]:
    """Upgrades version 2, which had no joints or sites."""
    static = header["static"] | {"joint_names": [], "site_names": [], "frictionless": False}
    return header | {"rig": None, "sites": 0, "static": static}, read


def _from_version_3(header: Header, read: Members) -> tuple[Header, Members]:
    """Upgrades version 3, which had no soft bodies."""
    return header | {"particles": 0, "static": header["static"] | {"soft": [[], False, False]}}, read


def _from_version_4(header: Header, read: Members) -> tuple[Header, Members]:
    """Upgrades version 4, which had no backlog, rolling torques, firmness or models, and other names for tables."""
    blank = ["cache/backlog", "cache/ledger.backlog", "cache/pairs.torque", "cache/pairs.firmness"]
    count = header["colliders"]
    default = max(1, min(count * (count - 1) // 2, 14 * count))
    chosen = header["pairs"] - default not in (0, 5 * count, 10 * count)  # with no mesh, one, or more

    def member(name: str) -> np.ndarray:
        if name == "data/ledger.chosen.npy":
            return np.full(read("data/steps.npy").shape, chosen)
        if name == "data/multibody.articulations.carriers.npy":
            ancestry, coordinates = (read(f"data/rig.trees.{x}.npy") for x in ("ancestry", "coordinates"))
            return carriers_of(ancestry, coordinates, header["rig"]["freedoms"])
        array = read(re.sub(r"\w+", lambda word: _NAMES_IN_VERSION_4.get(word[0], word[0]), name))
        if name == "data/multibody.axes.drive.npy":  # it had no greatest speed
            return np.concatenate([array, np.full_like(array[..., :1], FAR)], -1)
        if name == "data/multibody.axes.warm.npy":  # the last column of an articulation's axis was a force
            reduced = np.repeat(read("data/rig.joints.tree.npy") >= 0, AXES, -1)
            return np.where(reduced[..., None] & (np.arange(4) == 3), np.zeros((), array.dtype), array)
        if name == "data/multibody.articulations.axes.npy":  # ball joints had derived coordinates
            derived = np.arange(array.shape[-1]) >= header["rig"]["freedoms"]
            return np.where(derived & (read("data/rig.trees.coordinates.npy") >= 0), np.int32(-1), array)
        if name == "cache/pairs.manifold.npy":  # its points had one radius
            return array[..., np.r_[:16, 16, 16, 16, 16:21]]
        return np.concatenate([array, 0 * array[..., :2]], -1) if name == "cache/pairs.material.npy" else array

    renamed = {old: new for new, old in _NAMES_IN_VERSION_4.items()}
    sizes = header["rig"] and {renamed.get(name, name): size for name, size in header["rig"].items()}
    static = header["static"] | {"contacts": ContactModel.RIGID, "geom_names": []}
    static |= dict.fromkeys(("elliptic", "damps_later", "stepped_actuators", "adhesion"), False)
    header = header | {"multibody": sizes, "blank": header["blank"] + blank, "static": static}
    header["models"] = {"tables": [], "meshes": 0}
    return _with_frictionless_geoms(header, member) if static["frictionless"] else (header, member)


def _with_frictionless_geoms(header: Header, read: Members) -> tuple[Header, Members]:
    """Gives a geom to the colliders that a negative friction marked as having none against each other."""
    friction = read("data/colliders.friction.npy")
    geoms = geom_table([GeomRow(), GeomRow(GeomRow().surface.replace(dimension=1))], friction.dtype)
    new = {
        f"data/geoms.{name}.npy": np.broadcast_to(x, (*header["worlds"], *x.shape))
        for name, x in geoms.tables().items()
    }
    new |= {"data/colliders.friction.npy": abs(friction), "data/colliders.geom.npy": (friction < 0).astype("int32")}
    blank = [name for name in header["blank"] if name != "data/colliders.geom"]
    header = header | {"blank": blank, "models": {"tables": ["geoms"], "meshes": 0}}
    return header, lambda name: new[name] if name in new else read(name)


def _later_columns(version: int) -> list[str]:
    """Lists the columns of bodies, colliders and registered shapes that a version did not have."""
    tables = {"bodies.": BODY_COLUMNS} | dict.fromkeys(("colliders.", "shapes.", "shapes.own_"), COLLIDER_COLUMNS)
    return [f"data/{table}{name}" for table, own in tables.items() for name, x in own.items() if x.since > version]


def migrated(header: Header, read: Members) -> tuple[Header, Members]:
    """Applies each later migration in turn. The header's `blank` then lists the arrays that start as in a new state."""
    header = header | {"blank": _later_columns(header["version"])}
    for version, migrate in enumerate((_from_version_1, _from_version_2, _from_version_3, _from_version_4), 1):
        if 1 <= header["version"] <= version:
            header, read = migrate(header, read)
    return header, read
