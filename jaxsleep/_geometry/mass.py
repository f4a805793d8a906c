"""The volume, centre of mass and inertia of shapes, and of bodies made of several. `xp` is NumPy or `jax.numpy`."""

import math
from typing import Any, NamedTuple

from jaxsleep._constants import FAR
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.kinds import Geometry, is_round, is_scenery
from jaxsleep._math import UPPER, Vec, columns, dot, rotated_tensor, rotation_matrix, symmetric, vec


class Mass(NamedTuple):
    volume: Any  # m³
    center: Any  # (3,), m
    inertia: Any  # (6,), m², per unit mass, about the centre


def shape_mass(xp: Any, kind: Any, size: Any) -> Mass:
    """Scenery has no mass, and gets that of a unit box so that every number stays finite."""
    x, y, z = (xp.where(is_scenery(kind), 0.5, size[..., i]) for i in range(3))
    squares, zero = vec(y * y + z * z, x * x + z * z, x * x + y * y), xp.zeros_like(x)
    tube = y / (y + 2 / 3 * x)  # of a capsule's mass
    along = x * x * (tube / 2 + (1 - tube) * 2 / 5)
    across = tube * (x * x / 4 + y * y / 3) + (1 - tube) * (2 / 5 * x * x + y * y + 3 / 4 * x * y)
    cases = [
        (is_round(kind), math.pi * x * x * (2 * y + 4 / 3 * x), across, across, along),
        (kind == Geometry.CYLINDER, 2 * math.pi * x * x * z, *[x * x / 4 + z * z / 3] * 2, x * x / 2),
        (kind == Geometry.CONE, 2 / 3 * math.pi * x * x * z, *[3 / 20 * squares[1]] * 2, 3 / 10 * x * x),
        (kind == Geometry.ELLIPSOID, 4 / 3 * math.pi * x * y * z, *squares * (1 / 5)),
    ]
    values = [8 * x * y * z, *squares * (1 / 3)]
    for chosen, *own in cases:
        values = [xp.where(chosen, a, b) for a, b in zip(own, values, strict=True)]
    center = xp.stack([zero, zero, xp.where(kind == Geometry.CONE, -z / 2, 0)], -1)
    return Mass(values[0], center, xp.stack(values[1:] + [zero] * 3, -1))


def _length(xp: Any, vector: Vec) -> Any:
    return xp.sqrt(dot(vector, vector) + 1e-30)


def body_mass(xp: Any, assets: Assets, parts: dict[str, Any]) -> tuple[Mass, Any]:
    """Of bodies whose parts are the (body, part) columns of a collider table. Also their `Bodies.bounds`.

    Each part's volume counts by its weight. A sensor weighs nothing, unless the body has no other parts.
    """
    kind, size, used = parts["kind"], parts["size"], parts["used"]
    facts = type(facts := assets.facts(size.dtype))(*(xp.asarray(table)[parts["asset"]] for table in facts))
    own, hull = shape_mass(xp, kind, size), kind == Geometry.HULL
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
    radius = xp.where(is_round(kind), size[..., 0] + size[..., 1], xp.where(kind == Geometry.PLANE, FAR, radius))
    width = xp.where(hull, facts.width, 2 * xp.where(is_round(kind), size[..., 0], size.min(-1)))
    bounds = (
        xp.where(used, _length(xp, position - center) + radius, 0).max(1),
        xp.where(used & ~is_scenery(kind), width, FAR).min(1),
    )
    return Mass(volume, xp.concatenate(list(center), 1), inertia), xp.concatenate([*center, xp.stack(bounds, 1)], 1)
