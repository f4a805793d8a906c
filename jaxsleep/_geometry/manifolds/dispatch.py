"""Chooses the manifold function for each two kinds of shape."""

from collections.abc import Callable

import numpy as np

from jaxsleep._geometry.kinds import SHAPE_TYPES, is_scenery
from jaxsleep._geometry.manifolds.box_sat import box_box, plane_box
from jaxsleep._geometry.manifolds.sphere_capsule import box_capsule, box_sphere, plane_round, round_round
from jaxsleep._geometry.manifolds.types import LocalManifold, Placement
from jaxsleep._geometry.shapes.box import BOX
from jaxsleep._geometry.shapes.capsule import CAPSULE
from jaxsleep._geometry.shapes.plane import PLANE
from jaxsleep._geometry.shapes.sphere import SPHERE

Pairing = Callable[[Placement], LocalManifold]

# The lower kind comes first.
_PAIRINGS: dict[tuple[int, int], Pairing] = {
    (PLANE.number, BOX.number): plane_box,
    (PLANE.number, CAPSULE.number): plane_round,
    (PLANE.number, SPHERE.number): plane_round,
    (BOX.number, BOX.number): box_box,
    (BOX.number, CAPSULE.number): box_capsule,
    (BOX.number, SPHERE.number): box_sphere,
    (CAPSULE.number, CAPSULE.number): round_round,
    (CAPSULE.number, SPHERE.number): round_round,
    (SPHERE.number, SPHERE.number): round_round,
}


def pairings(geometries: tuple[int, ...]) -> tuple[list[Pairing | None], np.ndarray]:
    """Returns the manifold functions that a scene needs, and a symmetric table from two kinds to an index in them.

    `None` stands for GJK with polygon clipping, which serves any two shapes, and comes last.
    """
    kind_pairs = [(a, b) for a in geometries for b in geometries if a <= b and not (is_scenery(a) and is_scenery(b))]
    needed = {kinds: _PAIRINGS.get(kinds) for kinds in sorted(kind_pairs, key=lambda kinds: kinds not in _PAIRINGS)}
    functions = list(dict.fromkeys(needed.values()))
    table = np.zeros((len(SHAPE_TYPES),) * 2, np.int32)
    for (a, b), function in needed.items():
        table[a, b] = table[b, a] = functions.index(function)
    return functions, table
