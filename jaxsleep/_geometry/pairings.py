"""Which manifold function serves which two kinds of shape."""

from collections.abc import Callable

import numpy as np

from jaxsleep._geometry.boxes import box_box, plane_box
from jaxsleep._geometry.kinds import Geometry, is_scenery
from jaxsleep._geometry.patch import Patch, Placement
from jaxsleep._geometry.rounded import box_capsule, box_sphere, plane_round, round_round

Pairing = Callable[[Placement], Patch]

# The lower kind comes first.
_PAIRINGS: dict[tuple[int, int], Pairing] = {
    (Geometry.PLANE, Geometry.BOX): plane_box,
    (Geometry.PLANE, Geometry.CAPSULE): plane_round,
    (Geometry.PLANE, Geometry.SPHERE): plane_round,
    (Geometry.BOX, Geometry.BOX): box_box,
    (Geometry.BOX, Geometry.CAPSULE): box_capsule,
    (Geometry.BOX, Geometry.SPHERE): box_sphere,
    (Geometry.CAPSULE, Geometry.CAPSULE): round_round,
    (Geometry.CAPSULE, Geometry.SPHERE): round_round,
    (Geometry.SPHERE, Geometry.SPHERE): round_round,
}


def pairings(geometries: tuple[int, ...]) -> tuple[list[Pairing | None], np.ndarray]:
    """The functions that a scene needs, and a table from two kinds, in either order, to a place in that list.

    `None` stands for the search that serves any two shapes, and comes last.
    """
    twos = [(a, b) for a in geometries for b in geometries if a <= b and not (is_scenery(a) and is_scenery(b))]
    needed = {kinds: _PAIRINGS.get(kinds) for kinds in sorted(twos, key=lambda kinds: kinds not in _PAIRINGS)}
    functions = list(dict.fromkeys(needed.values()))
    table = np.zeros((len(Geometry.NAMES),) * 2, np.int32)
    for (a, b), function in needed.items():
        table[a, b] = table[b, a] = functions.index(function)
    return functions, table
