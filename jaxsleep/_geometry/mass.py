"""Computes the volume, centre of mass and inertia of shapes and of compound bodies. `xp` is NumPy or `jax.numpy`."""

import functools
import operator
from typing import Any, NamedTuple

import jax

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.kinds import cases_of, is_plane, is_round, is_scenery
from jaxsleep._geometry.shapes.box import box_mass
from jaxsleep._geometry.shapes.polytopes import HULL
from jaxsleep._runtime.math import UPPER, Vec, columns, dot, rotated_tensor, rotation_matrix, symmetric


class Mass(NamedTuple):
    """Holds the mass properties that do not depend on the density."""

    volume: Any  # m³
    center: Any  # (3,), m
    inertia: Any  # (6,), m², per unit mass, about the centre


def shape_mass(xp: Any, kind: Any, size: Any) -> Mass:
    """Computes the mass properties of shapes from their kinds and sizes. A hull gets those of its local AABB.

    Scenery has no mass, and gets the properties of a unit box, so that every number stays finite.
    """
    sizes = [xp.where(is_scenery(kind), 0.5, size[..., i]) for i in range(3)]
    zero = xp.zeros_like(sizes[0])

    def chosen(function: str, otherwise: Any) -> Any:
        for kinds, case in cases_of(function, *sizes).items():
            matches = functools.reduce(operator.or_, (kind == number for number in kinds))
            otherwise = jax.tree.map(functools.partial(xp.where, matches), case(), otherwise)
        return otherwise

    values, center = list(chosen("mass", box_mass(*sizes))), xp.stack([zero, zero, chosen("centroid_height", zero)], -1)
    return Mass(values[0], center, xp.stack(values[1:] + [zero] * 3, -1))


def _length(xp: Any, vector: Vec) -> Any:
    return xp.sqrt(dot(vector, vector) + 1e-30)


def body_mass(xp: Any, assets: Assets, parts: dict[str, Any]) -> tuple[Mass, Any]:
    """Computes the mass properties of compound bodies by the parallel axis theorem, and their `Bodies.bounds`.

    `parts` holds the (body, part) columns of a collider table. Each part's volume counts by its weight. A sensor weighs
    nothing, unless the body has no other parts.
    """
    kind, size, used = parts["kind"], parts["size"], parts["used"]
    facts = type(facts := assets.facts(size.dtype))(*(xp.asarray(table)[parts["asset"]] for table in facts))
    own, hull = shape_mass(xp, kind, size), kind == HULL.number
    solid = used & ~parts["sensor"]
    counts = xp.where(solid.any(1, keepdims=True), solid, used)
    volumes = xp.where(counts, parts["weight"] * xp.where(hull, facts.volume, own.volume), 0)
    volume = volumes.sum(1)
    shares = volumes / xp.where(volume > 0, volume, 1)[:, None]

    rotation, position = rotation_matrix(columns(parts["orientation"])), columns(parts["position"])
    centers = position + rotation @ columns(own.center)
    center = Vec((shares * x).sum(1, keepdims=True) for x in centers)
    arm = centers - center
    tensor = rotated_tensor(rotation, symmetric(columns(xp.where(hull[..., None], facts.inertia, own.inertia))))
    shifted = (
        entry + dot(arm, arm) * float(i == j) - arm[i] * arm[j] for entry, (i, j) in zip(tensor, UPPER, strict=True)
    )
    inertia = xp.stack([(shares * entry).sum(1) for entry in shifted], -1)

    radius = xp.where(hull, facts.radius, _length(xp, columns(size)))
    radius = xp.where(is_round(kind), size[..., 0] + size[..., 1], xp.where(is_plane(kind), FAR, radius))
    width = xp.where(hull, facts.width, 2 * xp.where(is_round(kind), size[..., 0], size.min(-1)))
    bounds = (
        xp.where(used, _length(xp, position - center) + radius, 0).max(1),
        xp.where(used & ~is_scenery(kind), width, FAR).min(1),
    )
    return Mass(volume, xp.concatenate(list(center), 1), inertia), xp.concatenate([*center, xp.stack(bounds, 1)], 1)
