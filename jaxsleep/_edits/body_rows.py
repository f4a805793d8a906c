"""A body as one row of named values, and how new values combine with old ones. `xp` is NumPy or `jax.numpy`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsleep._edits.shape_rows import WANTED, is_simple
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
    return default_rows(COLLIDER_COLUMNS, count, dtype, parts)


def blank_rows(count: int, dtype: Any, parts: bool) -> Values:
    """Makes the rows of free body slots."""
    return default_rows(BODY_COLUMNS, count, dtype, parts)


def blank_body(count: int, dtype: Any, parts: bool) -> Values:
    """What `read_rows` gives for free slots."""
    colliders = blank_colliders(count, dtype, False)
    shape = {"shape_kind": colliders["kind"], "size": colliders["size"]}
    return blank_rows(count, dtype, parts) | {name: colliders[name] for name in SURFACE} | shape


class BodyForm(NamedTuple):
    """What follows from the shape of each body."""

    volume: Any
    center: Any
    inertia: Any
    bounds: Any = None  # only in a scene with parts
    parts: Any = None  # how many numbers they have used up


def form_of(xp: Any, assets: Assets, parts: Values) -> BodyForm:
    """Of simple parts, or of `collider_columns`."""
    if is_simple(parts):
        return BodyForm(*shape_mass(xp, parts["kind"][:, 0], parts["size"][:, 0]))
    mass, bounds = body_mass(xp, assets, parts)
    return BodyForm(*mass, bounds, parts["used"].sum(1, dtype="int32"))


def density_of(xp: Any, old: Values, given: Values) -> Any:
    """That of the parts which have none of their own. Where a mass was given, only its ratio to theirs matters."""
    if "density" in given:
        return given["density"]
    return xp.where(old["mass_given"] | ("mass" in given), DENSITY, old["mass"] / old["volume"])


def collider_columns(xp: Any, parts: Values, old: Values, given: Values) -> Values:
    """Completed parts as (body, part) columns of the collider table, but for their body."""
    body, shape = old | given, parts["kind"].shape
    new = {name: parts[name] for name in ("kind", "size", "asset", "used", "position", "orientation")}
    new |= {name: xp.where(parts[f"own_{name}"], parts[name], body[name][:, None]) for name in SURFACE}
    weight = xp.where(parts["own_density"], parts["density"] / density_of(xp, old, given)[:, None], 1)
    return new | {"weight": weight, "number": np.broadcast_to(np.arange(shape[1], dtype="int32"), shape)}


def per_row(mask: Any, like: Any) -> Any:
    return mask.reshape(mask.shape + (1,) * (like.ndim - 1))


def differs(a: Any, b: Any) -> Any:
    return (a != b).any(tuple(range(1, a.ndim)))


def keep(xp: Any, same: Any, new: Any, old: Any) -> Any:
    """The old bits where nothing really changes, but always the derivative of the new value."""
    if xp is np:
        return np.where(per_row(same, new), old, new)
    return xp.where(per_row(same, new), jax.lax.stop_gradient(old) + (new - jax.lax.stop_gradient(new)), new)


def unless_rounding(xp: Any, new: Any, old: Any) -> Any:
    """Writing back what `get_body` returned must not count as a change."""
    axes = tuple(range(1, new.ndim))
    return keep(xp, abs(new - old).max(axes) <= 8 * np.finfo(new.dtype).eps * abs(old).max(axes), new, old)


def updated(xp: Any, old: Values, given: Values, form: BodyForm | None, reshaped: Any) -> Values:
    """The values that an edit writes to the body table: those given, and those that follow from them."""
    new = {name: rows for name, rows in given.items() if name not in ("density", "inertia", "awake", "parts", *SURFACE)}
    if "orientation" in given:
        square = (given["orientation"] ** 2).sum(-1, keepdims=True)
        new["orientation"] = given["orientation"] / xp.where((abs(square - 1) < 1e-6) | (square == 0), 1, square) ** 0.5
    if "kind" in given:  # a static body with a velocity is a belt, which nobody means by making a body static
        stops = (given["kind"] == Kind.STATIC) & (old["kind"] != Kind.STATIC)
        new |= {n: xp.where(stops[:, None], 0, old[n]) for n in ("velocity", "angular_velocity") if n not in given}
    if form is not None:
        # A centre of mass that the user has moved keeps its offset from the centre of the shape.
        center = old["bounds"][:, :3] if "bounds" in old else shape_mass(xp, old["shape_kind"], old["size"]).center
        follow = {"center_of_mass": form.center + (old["center_of_mass"] - center), "inertia": form.inertia}
        follow |= {"volume": form.volume} | ({"bounds": form.bounds} if "bounds" in old else {})
        new = {name: keep(xp, ~reshaped & old["alive"], x, old[name]) for name, x in follow.items()} | new
        new |= {"parts_made": form.parts} if "bounds" in old else {}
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
    """What a new body is given, with the defaults that differ from those of a free slot."""
    defaults = {"kind": np.full(count, Kind.DYNAMIC, "int8"), "awake": np.ones(count, bool)}
    return defaults | ({} if "mass" in given else {"density": np.full(count, DENSITY, dtype)}) | given


def new_rows(xp: Any, given: Values, form: BodyForm) -> Values:
    """Whole rows of the body table for new bodies, but for their island."""
    layout = len(given["position"]), given["position"].dtype, form.bounds is not None
    blank = blank_rows(*layout)
    rows = blank | updated(xp, blank_body(*layout), given, form, ~blank["alive"]) | {"alive": ~blank["alive"]}
    awake = xp.where(rows["kind"] == Kind.DYNAMIC, given["awake"], (rows["kind"] == Kind.KINEMATIC) & moves(rows))
    pending = blank["pending"] | Pending.VISIT | Pending.REFRESH
    return rows | {"awake": awake, "was_awake": awake.astype("uint8") * 3, "pending": pending}


def shape_of_group(reader: Reader, shape: Any, position: Any, keywords: Values) -> tuple[tuple[int, ...], Values]:
    """() for one new body or (n,) for several, and all their keywords."""
    lead = reader.array("position", position).shape[:-1]
    if len(lead) > 1:
        raise ValueError(f"position of {reader.describe(0)} must have shape (3,) or (n, 3), got {len(lead) + 1} axes")
    if shape is None:
        raise TypeError(f"shape of {reader.describe(0)} must be {WANTED}, got None")
    defaults = {"kind": "static"} if isinstance(shape, Plane | HeightField) else {}
    return lead, defaults | keywords | {"shape": shape, "position": position}
