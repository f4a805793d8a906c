"""Turns the groups of bodies that a scene has collected into rows of bodies and colliders."""

from typing import Any

import jax
import numpy as np

from jaxsleep._edits.body_rows import blank_body, blank_colliders, collider_columns, new_rows, shape_properties
from jaxsleep._edits.shape_rows import complete_parts, joined
from jaxsleep._geometry.assets import Assets
from jaxsleep._state.arguments import Values, namespace
from jaxsleep._state.bodies import SURFACE


def cast_floats(values: Values, dtype: Any) -> Values:
    """Casts the float arrays to `dtype`, and leaves the others alone."""
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, values)


def most_parts(shapes: list[Values]) -> int:
    """Returns the largest number of parts among these shapes, or 1 if there are none."""
    return max((shape["kind"].shape[1] for shape in shapes), default=1)


def shape_table(shapes: list[Values], parts: bool) -> Values:
    """Stacks registered shapes into (shape, part) columns."""
    most, shapes = most_parts(shapes), [{"kind": np.zeros((0, 1), "int8"), "size": np.zeros((0, 1, 3))}, *shapes]
    return joined([complete_parts(shape, most) if parts else shape for shape in shapes], 0)


def group_tables(given: Values, assets: Assets, parts: bool) -> tuple[Values, Values]:
    """Returns the rows of a group of bodies, and the (body, part) columns of their colliders."""
    xp, blank = namespace(given), blank_body(len(given["kind"]), given["position"].dtype, parts)
    if parts:
        colliders = collider_columns(xp, complete_parts(given["parts"]), blank, given)
    else:
        colliders = given["parts"] | {name: (blank | given)[name][:, None] for name in SURFACE}
    return new_rows(xp, given, shape_properties(xp, assets, colliders)), colliders


def collider_table(groups: list[Values], spare_bodies: int, spares: int, dtype: Any, parts: bool) -> Values:
    """Lays out the collider table: the first part of each slot, then all further parts, then the spare ones."""
    firsts, others, slot = [], [], 0
    for group in groups:
        count, columns = group["kind"].shape
        bodies = np.repeat(np.arange(slot, slot := slot + count, dtype="int32")[:, None], columns, 1)
        group = group | ({"body": bodies, "geom": 0 * bodies} if parts else {})
        firsts.append({name: x[:, 0] for name, x in group.items()})
        others.append({name: x[:, 1:].reshape(-1, *x.shape[2:]) for name, x in group.items()})
    return joined(
        [*firsts, blank_colliders(spare_bodies, dtype, parts), *others, blank_colliders(spares, dtype, parts)], 0
    )
