"""Registers the kinds of shape, and computes what follows from a kind and its sizes alone."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.shapes.box import BOX
from jaxsleep._geometry.shapes.capsule import CAPSULE
from jaxsleep._geometry.shapes.cone import CONE
from jaxsleep._geometry.shapes.cylinder import CYLINDER
from jaxsleep._geometry.shapes.ellipsoid import ELLIPSOID
from jaxsleep._geometry.shapes.plane import PLANE
from jaxsleep._geometry.shapes.polytopes import HEIGHT_FIELD, HULL, MESH
from jaxsleep._geometry.shapes.sphere import SPHERE
from jaxsleep._runtime.math import Scalar, Vec, dot, least, norm, select

T = TypeVar("T")
Kinds = tuple[int, ...]

# The types are in the order of their numbers, so a new shape goes at the end.
SHAPE_TYPES = PLANE, BOX, CAPSULE, SPHERE, CYLINDER, CONE, ELLIPSOID, HULL, MESH, HEIGHT_FIELD
assert [shape.number for shape in SHAPE_TYPES] == list(range(len(SHAPE_TYPES))), "a shape has the wrong number"
ALL_KINDS = tuple(range(len(SHAPE_TYPES)))
FACET = -1  # the kind of a vertex, a segment or a triangle of a soft body, which has three `corners`


def _having(flag: str) -> Callable[[Any], Any]:
    """Makes the predicate for a flag of `ShapeType`. The predicate takes a kind, or an array of them."""
    kinds = [shape.number for shape in SHAPE_TYPES if getattr(shape, flag)]
    return lambda kind: functools.reduce(operator.or_, (kind == number for number in kinds))


is_plane = _having("unbounded")
is_sphere = _having("isotropic")
is_round = _having("rounded")
is_smooth = _having("smooth")
is_polyhedron = _having("polyhedral")
is_mesh = _having("triangles")
is_height_field = _having("solid_below")
is_scenery = _having("scenery")
has_rim = _having("rimmed")
has_asset = _having("has_asset")


def has_meshes(kinds: Kinds) -> bool:
    return any(map(is_mesh, kinds))


def can_roll(kinds: Kinds) -> bool:
    """Tells whether any of these kinds has a curved surface."""
    return not all(is_scenery(kind) or is_polyhedron(kind) for kind in kinds)


def without_scenery(kinds: Kinds) -> Kinds:
    return tuple(kind for kind in kinds if not is_scenery(kind))


TRIANGLE = tuple(filter(is_mesh, ALL_KINDS))


def cases_of(function: str, *arguments: Any) -> dict[Any, Callable[[], Any]]:
    """Returns the calls of a function of `ShapeType` as cases for `by_kind`. Shapes that share one share a case."""
    sharing: dict[Callable[..., Any], list[int]] = {}
    for shape in SHAPE_TYPES:
        if (own := getattr(shape, function)) is not None:
            sharing.setdefault(own, []).append(shape.number)
    return {tuple(kinds): functools.partial(own, *arguments) for own, kinds in sharing.items()}


def by_kind(kinds: Kinds, kind: Scalar, otherwise: T, cases: dict[Any, Callable[[], Any]]) -> T:
    """Chooses among cases, each for a kind or a tuple of them. Those of kinds that are not in use are never traced."""
    for key, case in cases.items():
        if present := [k for k in (key if isinstance(key, tuple) else (key,)) if k in kinds]:
            value = case()
            for k in present:
                otherwise = select(kind == k, value, otherwise)
    return otherwise


def rank(kind: Any) -> Any:
    """Returns the key that orders the shapes of a pair: meshes first, then the others by number, a facet as a box."""
    return select(kind == FACET, BOX.number, kind) - is_mesh(kind).astype(kind.dtype) * len(SHAPE_TYPES)


def bounding_radius(kind: Scalar, size: Vec) -> Scalar:
    """Returns the radius of a bounding sphere about the shape's origin, or `FAR` for a plane."""
    return select(is_plane(kind), FAR + 0 * size[0], select(is_round(kind), size[0] + size[1], norm(size)))


def width(kind: Scalar, size: Vec) -> Scalar:
    """Returns the smallest extent of the shape's local AABB, or `FAR` for scenery."""
    return select(is_scenery(kind), FAR + 0 * size[0], 2 * select(is_round(kind), size[0], least(size)))


def reach(kind: Scalar, size: Vec, direction: Vec) -> Scalar:
    """Returns an upper bound on the shape's support distance along a unit vector of its own frame."""
    along_normal = dot(abs(direction - size), (1, 1, 1)) == 0
    bounded = select(is_round(kind), size[0] + abs(direction[2]) * size[1], dot(abs(direction), size))
    return select(is_plane(kind), select(along_normal, 0 * size[0], FAR), bounded)
