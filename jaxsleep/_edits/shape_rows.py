"""Turns a `shape` argument into *parts*: columns of shape (body, part).

One simple shape gives only a `kind` and a `size`. `complete_parts` adds the other columns, which compound shapes and
those with vertices always have.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsleep._geometry.assets import Asset
from jaxsleep._geometry.kinds import SHAPE_TYPES, has_asset, is_plane, is_round
from jaxsleep._geometry.shapes.box import BOX
from jaxsleep._geometry.shapes.compound import Collider
from jaxsleep._geometry.shapes.polytopes import Vertices
from jaxsleep._geometry.shapes.shape_type import Shape
from jaxsleep._runtime.math import columns, compose, rotate, stacked
from jaxsleep._state.arguments import RULES, Reader, Values, namespace
from jaxsleep._state.bodies import MATERIAL, SURFACE

FindAsset = Callable[[Asset], int]

EXPECTED_SHAPE = "a shape such as Box or Sphere, a list of Colliders, or an integer from add_shape"
# A part may override these values of its body. The column `own_...` says whether it does.
OVERRIDABLE = ("density", *SURFACE)


def is_compound(shape: Any) -> bool:
    """Returns whether a `shape` argument is a `Collider`, or a list of colliders or shapes."""
    if isinstance(shape, list | tuple):
        return not shape or any(isinstance(item, Collider | Shape) for item in shape)
    return isinstance(shape, Collider)


def is_simple(parts: Values) -> bool:
    """Returns whether the parts have only a `kind` and a `size`."""
    return "position" not in parts


def complete_parts(parts: Values, count: int | None = None) -> Values:
    """Fills in the missing columns with defaults, and pads with unused parts up to `count`."""
    shape, dtype = parts["kind"].shape, parts["size"].dtype
    blank = {"kind": np.int8(BOX.number), "size": np.ones(3, dtype), "asset": np.int32(-1), "used": np.False_}
    blank |= {"position": np.zeros(3, dtype), "orientation": np.array([1, 0, 0, 0], dtype), "sensor": np.False_}
    blank |= {name: np.ones((), dtype) for name in ("density", *MATERIAL)}
    blank |= {name: np.uint32(0) for name in ("collision_layer", "collision_mask")}
    blank |= {f"own_{name}": np.False_ for name in OVERRIDABLE}

    def filled(value: Any, parts: int) -> np.ndarray:
        return np.broadcast_to(value, (shape[0], parts, *value.shape))

    parts = {name: filled(x, shape[1]) for name, x in blank.items()} | {"used": np.ones(shape, bool)} | parts
    if count is None or count == shape[1]:
        return parts
    return joined([parts, {name: filled(x, count - shape[1]) for name, x in blank.items()}], 1)


def joined(tables: list[Values], axis: int) -> Values:
    """Concatenates tables column by column along `axis`."""
    return jax.tree.map(lambda *x: namespace(x).concatenate(x, axis), *tables)


def transform_parts(parts: Values, position: Any, orientation: Any) -> Values:
    """Transforms parts, which must have all columns, by one pose for each body."""
    xp = namespace(parts["position"], parts["orientation"], position, orientation)
    square = (orientation * orientation).sum(-1, keepdims=True)
    turn = columns((orientation / xp.where(square == 0, 1, square) ** 0.5)[:, None])
    moved = columns(position[:, None]) + rotate(turn, columns(parts["position"]))
    return parts | {
        "position": stacked(moved, xp),
        "orientation": stacked(compose(turn, columns(parts["orientation"])), xp),
    }


def _simple_shape(reader: Reader, shape: Shape) -> tuple[int, Any]:
    described = next(known for known in SHAPE_TYPES if isinstance(shape, known.public))
    assert described.size is not None
    values = [reader.numbers(name, getattr(shape, name), rule) for name, rule in described.arguments.items()]
    return described.number, described.size(namespace(values), *values)


def _one_shape(reader: Reader, shape: Shape, find: FindAsset) -> Values:
    if not isinstance(shape, Vertices):
        kind, size = _simple_shape(reader, shape)
        return {"kind": np.full((len(size), 1), kind, "int8"), "size": size[:, None]}
    asset = shape.asset
    own = {"kind": np.int8(asset.kind), "size": asset.size.astype(reader.dtype), "asset": np.int32(find(asset))}
    own["position"] = asset.center.astype(reader.dtype)
    return complete_parts({name: reader.rows(name, np.asarray(x), x.shape)[:, None] for name, x in own.items()})


def override_columns(reader: Reader, keywords: Values) -> Values:
    """Returns the columns and the `own_...` flags for the keywords that a part overrides."""
    given = reader.keywords({name: keywords.get(name) for name in OVERRIDABLE})
    flags = {f"own_{name}": np.ones((len(x), 1), bool) for name, x in given.items()}
    return {name: x[:, None] for name, x in given.items()} | flags


def _collider(reader: Reader, number: int, collider: Any, find: FindAsset) -> Values:
    describe = reader.describe
    reader = reader._replace(describe=lambda row: f"part {number} of {describe(row)}")
    collider = Collider(collider) if isinstance(collider, Shape) else collider
    if not isinstance(collider, Collider) or not isinstance(collider.shape, Shape):
        raise TypeError(
            f"{reader.describe(0)} must be a Collider of one shape, such as Collider(Box(...)), got {collider!r}"
        )
    pose = (reader.numbers(name, getattr(collider, name), RULES[name]) for name in ("position", "orientation"))
    return transform_parts(complete_parts(_one_shape(reader, collider.shape, find)), *pose) | override_columns(
        reader, vars(collider)
    )


def read_shape(reader: Reader, shape: Any, find: FindAsset) -> Values:
    """Parses a `shape` argument into `parts`, or into `shape_index` for a registered shape."""
    if isinstance(shape, Shape):
        return {"parts": _one_shape(reader, shape, find)}
    if not is_compound(shape):
        return {"shape_index": reader.rows("shape", reader.array("shape", shape, "iu", EXPECTED_SHAPE)).astype("int32")}
    colliders = [shape] if isinstance(shape, Collider) else shape
    if not colliders:
        raise ValueError(
            f"shape of {reader.describe(0)} is an empty list; a compound shape needs at least one Collider"
        )
    return {"parts": joined([_collider(reader, i, collider, find) for i, collider in enumerate(colliders)], 1)}


def read_body(reader: Reader, keywords: Values, also: tuple[str, ...], find: FindAsset) -> Values:
    """Parses all keywords of a body. `also` lists the caller's own keywords, for spelling suggestions."""
    shape = keywords.get("shape")
    return reader.keywords(keywords, also) | ({} if shape is None else read_shape(reader, shape, find))


def invalid_parts(xp: Any, parts: Values) -> tuple[Any, Any]:
    """Checks traced parts, and returns two masks of bodies.

    The first marks those with a part that a `Reader` would have refused, and the second those with NaN or infinity.
    """
    kind, size = parts["kind"], parts["size"]
    bad = xp.where(is_round(kind), (size[..., 0] <= 0) | (size[..., 1] < 0), (size <= 0).any(-1))
    bad, finite = bad & ~is_plane(kind) & ~has_asset(kind), xp.isfinite(size).all(-1)
    for name in () if is_simple(parts) else ("position", "orientation", "density", *MATERIAL):
        sound = xp.isfinite(parts[name]).all(tuple(range(2, parts[name].ndim)))
        finite &= sound
        if holds := RULES[name].holds:
            bad |= sound & ~holds(parts[name])
    return bad.any(1), ~finite.all(1)
