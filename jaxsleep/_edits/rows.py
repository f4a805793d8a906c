"""A body as one row of named values, and how new values combine with old ones. `xp` is NumPy or `jax.numpy`."""

from typing import Any

import jax
import numpy as np

from jaxsleep._edits.arguments import Reader, Values
from jaxsleep._geometry.kinds import Geometry, mass_properties
from jaxsleep._geometry.shapes import Plane
from jaxsleep._records import Snapshot
from jaxsleep._sleep.notice import moves
from jaxsleep._state import Kind, Pending

# The names under which a row holds the fields of its collider.
COLLIDER = {"shape_kind": "kind", "shape_size": "size", "friction": "friction", "restitution": "restitution"}
DENSITY = 1000.0  # kg/m³


def blank_rows(count: int, dtype: Any) -> Values:
    """Free slots. All their numbers are safe to compute with."""

    def rows(value: Any, dtype: Any = dtype) -> np.ndarray:
        return np.repeat(np.asarray(value, dtype)[None], count, 0)

    zeros = {"position": 3, "velocity": 3, "angular_velocity": 3, "center_of_mass": 3, "force": 3, "torque": 3}
    zeros |= {"push": 6, "residual": 3, "quiet_velocity": 6, "snapshot": Snapshot.size()}
    return (
        {name: rows(np.zeros(size)) for name, size in zeros.items()}
        | {name: rows(0) for name in ("linear_damping", "angular_damping", "quiet_time", "restitution")}
        | {name: rows(False, bool) for name in ("awake", "alive", "mass_given")}
        | {
            "orientation": rows((1, 0, 0, 0)),
            "mass": rows(1),
            "inertia": rows((1, 1, 1, 0, 0, 0)),
            "gravity_scale": rows(1),
            "friction": rows(0.5),
            "shape_kind": rows(Geometry.BOX, "int8"),
            "shape_size": rows((1, 1, 1)),
            "kind": rows(Kind.STATIC, "int8"),
            "island": rows(-1, "int32"),
            "can_sleep": rows(True, bool),
            "user_data": rows(np.zeros(4), "uint32"),
            "color": rows(np.zeros(4), "uint8"),
            "health": rows(0, "int8"),
            "pending": rows(0, "uint8"),
        }
    )


def per_row(mask: Any, like: Any) -> Any:
    return mask.reshape(mask.shape + (1,) * (like.ndim - 1))


def differs(a: Any, b: Any) -> Any:
    return (a != b).any(tuple(range(1, a.ndim)))


def _keep(xp: Any, same: Any, new: Any, old: Any) -> Any:
    """The old bits where nothing really changes, but always the derivative of the new value."""
    if xp is np:
        return np.where(per_row(same, new), old, new)
    return xp.where(per_row(same, new), jax.lax.stop_gradient(old) + (new - jax.lax.stop_gradient(new)), new)


def _unless_rounding(xp: Any, new: Any, old: Any) -> Any:
    """Writing back what `get_body` returned must not count as a change."""
    axes = tuple(range(1, new.ndim))
    return _keep(xp, abs(new - old).max(axes) <= 8 * np.finfo(new.dtype).eps * abs(old).max(axes), new, old)


def updated(xp: Any, old: Values, given: Values) -> Values:
    """The values that an edit writes: those given, and those that follow from them."""
    new = {name: rows for name, rows in given.items() if name not in ("density", "inertia", "awake")}
    now = old | new
    if "orientation" in given:
        square = (given["orientation"] ** 2).sum(-1, keepdims=True)
        new["orientation"] = given["orientation"] / xp.where((abs(square - 1) < 1e-6) | (square == 0), 1, square) ** 0.5
    if "kind" in given:  # a static body with a velocity is a belt, which nobody means by making a body static
        stops = (given["kind"] == Kind.STATIC) & (old["kind"] != Kind.STATIC)
        new |= {n: xp.where(stops[:, None], 0, old[n]) for n in ("velocity", "angular_velocity") if n not in given}
    if "shape_size" in given or "density" in given:
        volume, inertia = mass_properties(xp, now["shape_kind"], now["shape_size"])
    if "shape_size" in given:
        same = ~(differs(now["shape_kind"], old["shape_kind"]) | differs(now["shape_size"], old["shape_size"]))
        new["inertia"] = _keep(xp, same & old["alive"], inertia, old["inertia"])
        if "mass" not in given:
            scale = volume / mass_properties(xp, old["shape_kind"], old["shape_size"])[0]
            new["mass"] = xp.where(
                old["mass_given"], old["mass"], _unless_rounding(xp, old["mass"] * scale, old["mass"])
            )
    if "density" in given:
        new["mass"] = _unless_rounding(xp, given["density"] * volume, old["mass"])
    if "mass" in given or "density" in given:
        new["mass_given"] = xp.full(len(new["mass"]), "mass" in given)
    if "inertia" in given:
        new["inertia"] = _unless_rounding(xp, given["inertia"] / (old | new)["mass"][:, None], old["inertia"])
    return new


def with_defaults(given: Values, count: int, dtype: Any) -> Values:
    """What a new body is given, with the defaults that differ from those of a free slot."""
    defaults = {"kind": np.full(count, Kind.DYNAMIC, "int8"), "awake": np.ones(count, bool)}
    return defaults | ({} if "mass" in given else {"density": np.full(count, DENSITY, dtype)}) | given


def new_rows(xp: Any, given: Values) -> Values:
    """Whole rows for new bodies, but for their island."""
    blank = blank_rows(len(given["position"]), given["position"].dtype)
    rows = blank | updated(xp, blank, given) | {"alive": ~blank["alive"]}
    awake = xp.where(rows["kind"] == Kind.DYNAMIC, given["awake"], (rows["kind"] == Kind.KINEMATIC) & moves(rows))
    return rows | {"awake": awake, "pending": blank["pending"] | Pending.VISIT | Pending.REFRESH}


def shape_of_group(reader: Reader, shape: Any, position: Any, keywords: Values) -> tuple[tuple[int, ...], Values]:
    """() for one new body or (n,) for several, and all their keywords."""
    lead = reader.array("position", position).shape[:-1]
    if len(lead) > 1:
        raise ValueError(f"position of {reader.describe(0)} must have shape (3,) or (n, 3), got {len(lead) + 1} axes")
    if shape is None:
        raise TypeError(f"shape of {reader.describe(0)} must be a Plane, Sphere, Box or Capsule, got None")
    return lead, ({"kind": "static"} if isinstance(shape, Plane) else {}) | keywords | {
        "shape": shape,
        "position": position,
    }
