"""Presents a file of an earlier format version as one of the present version."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsleep._collision.filters import CONVEX, DYNAMIC, MOVABLE
from jaxsleep._collision.materials import RESISTANCES
from jaxsleep._flags import Kind
from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._geometry.mass import shape_mass

Header = dict[str, Any]
Members = Callable[[str], np.ndarray]


def _from_version_1(header: Header, read: Members) -> tuple[Header, Members]:
    """It had one simple shape to a body, and no layers, sensors, events or characters."""
    kinds, sizes = read("data/colliders.kind.npy"), read("data/colliders.size.npy")
    flags, everything = read("cache/pairs.flags.npy"), np.full(kinds.shape, 2**32 - 1, "uint32")
    role = DYNAMIC * read("cache/tree.paired_dynamic.npy") + CONVEX * ~is_scenery(kinds)
    role += MOVABLE * (read("data/bodies.kind.npy") != Kind.STATIC)
    new = {
        "data/bodies.volume": shape_mass(np, kinds, sizes).volume,
        "data/bodies.ccd": np.zeros(kinds.shape, bool),
        "data/bodies.character": np.full((*kinds.shape, 2), -1, sizes.dtype),
        "data/bodies.was_awake": read("data/bodies.awake.npy").astype("uint8") * 3,
        "data/colliders.sensor": np.zeros(kinds.shape, bool),
        "data/colliders.collision_layer": everything & 1,
        "data/colliders.collision_mask": everything,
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
    """It had no joints or sites."""
    static = header["static"] | {"joint_names": [], "site_names": [], "frictionless": False}
    return header | {"rig": None, "sites": 0, "static": static}, read


def _from_version_3(header: Header, read: Members) -> tuple[Header, Members]:
    """It had no soft bodies."""
    return header | {"particles": 0, "static": header["static"] | {"soft": [[], False, False]}}, read


def _from_version_4(header: Header, read: Members) -> tuple[Header, Members]:
    """It had no backlog, rolling friction, firmness or drift. `blank` lists what starts as in a new state."""
    blank = ["cache/backlog", "cache/ledger.backlog", "cache/pairs.torque", "cache/pairs.firmness"]
    blank += ["data/bodies.quiet_travel", "data/bodies.last_drift"]
    blank += [f"data/{x}{name}" for x in ("colliders.", "shapes.", "shapes.own_") for name in RESISTANCES]
    count = header["colliders"]
    default = max(1, min(count * (count - 1) // 2, 14 * count))
    chosen = header["pairs"] - default not in (0, 5 * count, 10 * count)  # with no mesh, one, or more

    def member(name: str) -> np.ndarray:
        if name == "data/ledger.chosen.npy":
            return np.full(read("data/steps.npy").shape, chosen)
        array = read(name)
        if name == "cache/pairs.manifold.npy":  # its points had one radius
            return array[..., np.r_[:16, 16, 16, 16, 16:21]]
        return np.concatenate([array, 0 * array[..., :2]], -1) if name == "cache/pairs.material.npy" else array

    return header | {"blank": blank}, member


def migrated(header: Header, read: Members) -> tuple[Header, Members]:
    for version, migrate in enumerate((_from_version_1, _from_version_2, _from_version_3, _from_version_4), 1):
        if 1 <= header["version"] <= version:
            header, read = migrate(header, read)
    return header, read
