"""Represents a body as one row of named values, and merges new values with old ones.

`xp` is NumPy or `jax.numpy`.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsleep._edits.shape_rows import EXPECTED_SHAPE, is_simple
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.mass import body_mass, shape_mass
from jaxsleep._geometry.shapes.plane import Plane
from jaxsleep._geometry.shapes.polytopes import HeightField
from jaxsleep._sleep.detect_writes import moves
from jaxsleep._state.arguments import Reader, Values
from jaxsleep._state.bodies import BODY_COLUMNS, COLLIDER_COLUMNS, SURFACE
from jaxsleep._state.columns import default_rows
from jaxsleep._state.flags import Kind, Pending

DENSITY = 1000.0  # kg/m³


def blank_colliders(count: int, dtype: Any, parts: bool) -> Values:
    """Makes the rows of free colliders. `parts` says whether the scene has the columns of compound shapes."""
    return default_rows(COLLIDER_COLUMNS, count, dtype, parts)


def blank_rows(count: int, dtype: Any, parts: bool) -> Values:
    """Makes the rows of free body slots."""
    return default_rows(BODY_COLUMNS, count, dtype, parts)


def blank_body(count: int, dtype: Any, parts: bool) -> Values:
    """Returns what `read_rows` gives for free slots."""
    colliders = blank_colliders(count, dtype, False)
    shape = {"shape_kind": colliders["kind"], "size": colliders["size"]}
    return blank_rows(count, dtype, parts) | {name: colliders[name] for name in SURFACE} | shape


class ShapeProperties(NamedTuple):
    """Holds the mass properties and bounds that follow from the shape of each body."""

    volume: Any
    center: Any
    inertia: Any
    bounds: Any = None  # only in a scene with parts
    parts: Any = None  # how many part numbers the body has used


def shape_properties(xp: Any, assets: Assets, parts: Values) -> ShapeProperties:
    """Computes the shape properties of bodies from simple parts, or from the result of `collider_columns`."""
    if is_simple(parts):
        return ShapeProperties(*shape_mass(xp, parts["kind"][:, 0], parts["size"][:, 0]))
    mass, bounds = body_mass(xp, assets, parts)
    return ShapeProperties(*mass, bounds, parts["used"].sum(1, dtype="int32"))


def density_of(xp: Any, old: Values, given: Values) -> Any:
    """Returns the density of the parts that have none of their own.

    Where a mass was given, only the ratio to the other parts' densities matters, so the default serves.
    """
    if "density" in given:
        return given["density"]
    return xp.where(old["mass_given"] | ("mass" in given), DENSITY, old["mass"] / old["volume"])


def collider_columns(xp: Any, parts: Values, old: Values, given: Values) -> Values:
    """Converts parts with all columns to (body, part) columns of the collider table, except `body`."""
    body, shape = old | given, parts["kind"].shape
    new = {name: parts[name] for name in ("kind", "size", "asset", "used", "position", "orientation")}
    new |= {name: xp.where(parts[f"own_{name}"], parts[name], body[name][:, None]) for name in SURFACE}
    weight = xp.where(parts["own_density"], parts["density"] / density_of(xp, old, given)[:, None], 1)
    return new | {"weight": weight, "number": np.broadcast_to(np.arange(shape[1], dtype="int32"), shape)}


def per_row(mask: Any, like: Any) -> Any:
    """Reshapes a mask with one entry per row so that it broadcasts against `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - 1))


def differs(a: Any, b: Any) -> Any:
    """Returns whether each row of `a` differs from that of `b` in any entry."""
    return (a != b).any(tuple(range(1, a.ndim)))


def keep_bits(xp: Any, same: Any, new: Any, old: Any) -> Any:
    """Returns the old bits where `same` is set and the new value elsewhere, always with the derivative of the new."""
    if xp is np:
        return np.where(per_row(same, new), old, new)
    return xp.where(per_row(same, new), jax.lax.stop_gradient(old) + (new - jax.lax.stop_gradient(new)), new)


def unless_rounding(xp: Any, new: Any, old: Any) -> Any:
    """Keeps the old value of each row in which the new one differs only by rounding.

    Writing back what `get_body` returned must not count as a change.
    """
    axes = tuple(range(1, new.ndim))
    return keep_bits(xp, abs(new - old).max(axes) <= 8 * np.finfo(new.dtype).eps * abs(old).max(axes), new, old)


def updated_columns(xp: Any, old: Values, given: Values, properties: ShapeProperties | None, reshaped: Any) -> Values:
    """Returns the values that an edit writes to the body table: those given, and those derived from them."""
    new = {name: rows for name, rows in given.items() if name not in ("density", "inertia", "awake", "parts", *SURFACE)}
    if "orientation" in given:
        square = (given["orientation"] ** 2).sum(-1, keepdims=True)
        new["orientation"] = given["orientation"] / xp.where((abs(square - 1) < 1e-6) | (square == 0), 1, square) ** 0.5
    if "kind" in given:  # a body that turns static stops, or its velocity would make it a conveyor belt
        stops = (given["kind"] == Kind.STATIC) & (old["kind"] != Kind.STATIC)
        new |= {n: xp.where(stops[:, None], 0, old[n]) for n in ("velocity", "angular_velocity") if n not in given}
    if properties is not None:
        # A centre of mass that the user has moved keeps its offset from the centre of the shape.
        center = old["bounds"][:, :3] if "bounds" in old else shape_mass(xp, old["shape_kind"], old["size"]).center
        follow = {"center_of_mass": properties.center + (old["center_of_mass"] - center), "inertia": properties.inertia}
        follow |= {"volume": properties.volume} | ({"bounds": properties.bounds} if "bounds" in old else {})
        new = {name: keep_bits(xp, ~reshaped & old["alive"], x, old[name]) for name, x in follow.items()} | new
        new |= {"parts_made": properties.parts} if "bounds" in old else {}
        if "mass" not in given:
            scaled = unless_rounding(xp, old["mass"] * (new["volume"] / old["volume"]), old["mass"])
            new["mass"] = xp.where(old["mass_given"], old["mass"], scaled)
    if "density" in given:
        new["mass"] = unless_rounding(xp, given["density"] * (old | new)["volume"], old["mass"])
    if "mass" in given or "density" in given:
        new["mass_given"] = xp.full(len(new["mass"]), "mass" in given)
    if "inertia" in given:
        new["inertia"] = unless_rounding(xp, given["inertia"] / (old | new)["mass"][:, None], old["inertia"])
    return new


def with_defaults(given: Values, count: int, dtype: Any) -> Values:
    """Completes the values of new bodies with the defaults that differ from those of a free slot."""
    defaults = {"kind": np.full(count, Kind.DYNAMIC, "int8"), "awake": np.ones(count, bool)}
    return defaults | ({} if "mass" in given else {"density": np.full(count, DENSITY, dtype)}) | given


def new_rows(xp: Any, given: Values, properties: ShapeProperties) -> Values:
    """Makes whole rows of the body table for new bodies. The caller sets their island labels."""
    layout = len(given["position"]), given["position"].dtype, properties.bounds is not None
    blank = blank_rows(*layout)
    rows = (
        blank
        | updated_columns(xp, blank_body(*layout), given, properties, ~blank["alive"])
        | {"alive": ~blank["alive"]}
    )
    awake = xp.where(rows["kind"] == Kind.DYNAMIC, given["awake"], (rows["kind"] == Kind.KINEMATIC) & moves(rows))
    pending = blank["pending"] | Pending.VISIT | Pending.REFRESH
    return rows | {"awake": awake, "was_awake": awake.astype("uint8") * 3, "pending": pending}


def shape_of_group(reader: Reader, shape: Any, position: Any, keywords: Values) -> tuple[tuple[int, ...], Values]:
    """Returns the batch shape of new bodies, () for one or (n,) for several, and all their keywords."""
    lead = reader.array("position", position).shape[:-1]
    if len(lead) > 1:
        raise ValueError(f"position of {reader.describe(0)} must have shape (3,) or (n, 3), got {len(lead) + 1} axes")
    if shape is None:
        raise TypeError(f"shape of {reader.describe(0)} must be {EXPECTED_SHAPE}, got None")
    defaults = {"kind": "static"} if isinstance(shape, Plane | HeightField) else {}
    return lead, defaults | keywords | {"shape": shape, "position": position}
