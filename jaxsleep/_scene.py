"""The mutable builder."""

import math
from typing import Any

import jax
import numpy as np

from jaxsleep._assemble import assemble, default_pairs
from jaxsleep._collision.materials import MIXES
from jaxsleep._config import Capacity, Hooks, Sleep, check_sleep, read_hooks, whole_number
from jaxsleep._constants import SUBSTEPS
from jaxsleep._describe import SHOWN, and_more, counted, is_readable, numbers, shape_text
from jaxsleep._edits.arguments import (
    NOT_NEGATIVE,
    POSITIVE,
    SURFACE,
    VECTOR,
    Reader,
    Rule,
    Values,
    is_traced,
    namespace,
)
from jaxsleep._edits.bodies import require_solid
from jaxsleep._edits.handles import Body
from jaxsleep._edits.rows import (
    blank_body,
    blank_colliders,
    blank_rows,
    collider_columns,
    form_of,
    new_rows,
    shape_of_group,
    with_defaults,
)
from jaxsleep._edits.shapes import completed, is_compound, is_simple, joined, read_body, read_shape
from jaxsleep._geometry.assets import Asset, Assets
from jaxsleep._geometry.kinds import is_mesh, is_scenery
from jaxsleep._geometry.shapes import Plane, Shape
from jaxsleep._math import wide_floats
from jaxsleep._state import Kind, State, Static
from jaxsleep._table import Table

# Arguments are checked in double precision, and rounded when the scene is built.
_EXACT = np.float64
_COLOR = Rule((3,), "red, green and blue between 0 and 1", lambda c: ((c >= 0) & (c <= 1)).all(-1))
_SLOPE = Rule((), "an angle from 0 to π/2 radians", lambda x: (x >= 0) & (x <= math.pi / 2))


def _rounded(values: Values, dtype: Any) -> Values:
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, values)


def _read_color(reader: Reader, color: Any) -> np.ndarray:
    if isinstance(color, str):
        if len(color) != 7 or color[0] != "#" or not set(color[1:].lower()) <= set("0123456789abcdef"):
            raise ValueError(f'color of {reader.describe(0)} must be "#rrggbb" or three numbers, got {color!r}')
        color = np.frombuffer(bytes.fromhex(color[1:]), "uint8") / 255
    rgb = np.round(255 * np.asarray(reader.numbers("color", color, _COLOR)))
    return np.pad(rgb, ((0, 0), (0, 1)), constant_values=255).astype("uint8")


class Scene:
    """Collects bodies, and builds a `State` from them.

    Args:
        dt: The time step in seconds.
        gravity: In m/s², along any direction.
        sleep: When islands fall asleep.
        capacity: Room for bodies that are spawned later, and for contacts.
        solver_substeps: Contacts get stiffer, and the step slower, with more of them.
        friction_mix: How the friction of two surfaces combines: "geometric", "max" or "min".
        hooks: Functions that filter pairs and change contacts.
    """

    def __init__(
        self,
        dt: Any = 1 / 240,
        gravity: Any = (0, 0, -9.81),
        *,
        sleep: Sleep = Sleep(),
        capacity: Capacity = Capacity(),
        solver_substeps: int = SUBSTEPS,
        friction_mix: str = "geometric",
        hooks: Hooks | None = None,
    ) -> None:
        check_sleep(sleep)
        if not isinstance(capacity, Capacity):
            raise TypeError(f"capacity must be a Capacity, such as Capacity(contacts=128), got {capacity!r}")
        if not isinstance(friction_mix, str) or friction_mix not in MIXES:
            raise ValueError(f'friction_mix must be "geometric", "max" or "min", got {friction_mix!r}')
        reader = Reader(_EXACT, (), lambda _: "the scene")
        self._world = {
            "dt": reader.numbers("dt", dt, POSITIVE)[0],
            "gravity": reader.numbers("gravity", gravity, VECTOR)[0],
        }
        self._sleep = Sleep(
            **{name: reader.rows(f"Sleep.{name}", namespace(x).asarray(x))[0] for name, x in vars(sleep).items()}
        )
        self._capacity, self._friction_mix, self._hooks = capacity, friction_mix, read_hooks(hooks)
        self._substeps = whole_number("solver_substeps", solver_substeps, 1)
        self._groups: list[Values] = []
        self._shapes: list[Values] = []
        self._names: dict[str, int] = {}
        self._assets: dict[Asset, int] = {}
        self._drawn: list[tuple[int, int]] = []  # how many bodies were given a registered shape, of how many parts
        self._count = 0

    def __repr__(self) -> str:
        settings = [f"{name}={numbers(x) if is_readable(x) else 'traced'}" for name, x in self._world.items()]
        return f"Scene({counted(self._count, 'body', 'bodies')}, {', '.join(settings)})"

    def _repr_html_(self) -> str:
        """A row for each call of `add_body`, which shows its first body."""
        rows, first, names = [], 0, {slot: name for name, slot in self._names.items()}
        for group in filter(lambda group: len(group["kind"]), self._groups[:SHOWN]):
            last, cells = first + len(group["kind"]) - 1, ["traced"] * 3
            parts, kind, position = values = [group[name] for name in ("parts", "kind", "position")]
            if is_readable(values):
                shape = shape_text(*(x[0][completed(parts)["used"][0]] for x in (parts["kind"], parts["size"])))
                cells = [shape, Kind.NAMES[kind[0]], numbers(position[0])]
            rows.append([str(first) if last == first else f"{first} to {last}", names.get(first, ""), *cells])
            first = last + 1
        header = "slots", "name", "shape", "kind", "position, m"
        return Table(repr(self), header, rows, and_more(len(self._groups), "groups")).html()

    def add_ground(self, *, friction: Any = 0.5, restitution: Any = 0) -> Body:
        """Adds a static `Plane()` through the origin, named "ground"."""
        return self.add_body(Plane(), kind="static", friction=friction, restitution=restitution, name="ground")

    def add_shape(self, shape: Any) -> int:
        """Registers a shape, and returns an integer that any `shape` argument accepts, also traced or in arrays.

        A scene can later use only the kinds of shape, and the hulls and meshes, that it was built with. Registering
        one counts.
        """
        if not (isinstance(shape, Shape) or is_compound(shape)):
            raise TypeError(f"shape must be a shape such as Box or Sphere, or a list of Colliders, got {shape!r}")
        reader, assets = Reader(_EXACT, (), lambda _: f"shape {len(self._shapes)}"), dict(self._assets)
        self._shapes.append(read_shape(reader, shape, lambda asset: assets.setdefault(asset, len(assets)))["parts"])
        self._assets = assets
        return len(self._shapes) - 1

    def add_body(
        self, shape: Any, position: Any = (0, 0, 0), *, name: Any = None, color: Any = None, **keywords: Any
    ) -> Body:
        """Adds a body, or n of them if `position` has shape (n, 3); all other numbers broadcast against it.

        `name` is a string, or a list with one for each body. `color` is "#rrggbb", or three numbers from 0 to 1. The
        other keywords are those of `set_body`; `awake=False` adds the body parked. A `Plane` or a `HeightField` is
        static by default. `shape` may be a list of `Collider`s.
        """
        first, names = self._count, [name] if isinstance(name, str) else name

        def describe(row: int) -> str:
            return (
                f"body {names[row]!r}"
                if isinstance(names, list | tuple) and row < len(names)
                else f"body {first + row}"
            )

        lead, keywords = shape_of_group(Reader(_EXACT, None, describe), shape, position, keywords)
        reader, count = Reader(_EXACT, lead, describe), int(np.prod(lead))
        assets = dict(self._assets)  # a call that raises leaves the scene as it was
        given = read_body(reader, keywords, ("name", "color"), lambda asset: assets.setdefault(asset, len(assets)))
        if drawn := "shape_index" in given:
            given["parts"] = self._registered(reader, given.pop("shape_index"))
        given = with_defaults(given, count, _EXACT) | ({} if color is None else {"color": _read_color(reader, color)})
        require_solid(reader, given["kind"], given["parts"]["kind"])
        if names is not None:
            self._check_names(names, count)
            self._names |= {name: first + i for i, name in enumerate(names)}
        self._groups.append(given)
        self._drawn += [given["parts"]["kind"].shape] * drawn
        self._count, self._assets = self._count + count, assets
        return Body(np.arange(first, first + count, dtype="int32").reshape(lead)[()], np.zeros(lead, "int32")[()])

    def add_character(
        self,
        shape: Any,
        position: Any = (0, 0, 0),
        *,
        mass: Any = 70,
        max_slope: Any = math.pi / 4,
        step_height: Any = 0.3,
        **keywords: Any,
    ) -> Body:
        """Adds a kinematic body for `move_and_slide`, of one convex shape. Other keywords are those of `add_body`.

        It walks up slopes of up to `max_slope` radians, and steps of up to `step_height` metres. Its `mass` sets how
        hard it pushes dynamic bodies.
        """
        reader = Reader(_EXACT, np.shape(position)[:-1], lambda _: "the character")
        limits = (
            reader.numbers("max_slope", max_slope, _SLOPE),
            reader.numbers("step_height", step_height, NOT_NEGATIVE),
        )
        shaped = read_shape(reader, shape, lambda _: 0)
        parts = completed(shaped.get("parts") or self._registered(reader, shaped["shape_index"]))
        if not is_traced(parts["kind"]) and (parts["used"][:, 1:].any() or is_scenery(parts["kind"]).any()):
            raise ValueError("shape of the character must be one convex shape, such as a Capsule or a Box")
        if "kind" in keywords or "density" in keywords:
            raise TypeError("a character is kinematic and has a mass, so it takes neither kind nor density")
        body = self.add_body(shape, position, kind="kinematic", mass=mass, **keywords)
        self._groups[-1]["character"] = namespace(limits).stack(limits, -1)
        return body

    def _check_names(self, names: Any, count: int) -> None:
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"name must be a string, or a list of them, got {names!r}")
        if len(names) != count:
            raise ValueError(f"name must be a list with one name for each of the {count} bodies, got {names!r}")
        seen = set()
        for name in names:
            if name in self._names or name in seen:
                raise ValueError(f"name {name!r} is already taken by another body; names must be unique")
            seen.add(name)

    def _shape_table(self, parts: bool) -> Values:
        shapes = [{"kind": np.zeros((0, 1), "int8"), "size": np.zeros((0, 1, 3), _EXACT)}, *self._shapes]
        return joined([completed(shape, _most_parts(shapes)) if parts else shape for shape in shapes], 0)

    def _registered(self, reader: Reader, index: Any) -> Values:
        if not self._shapes:
            raise ValueError(f"shape of {reader.describe(0)} is an integer, but add_shape has registered no shapes")
        known = (index >= 0) & (index < len(self._shapes))
        reader.require("shape", index, known, f"one of the {len(self._shapes)} integers from add_shape")
        table = self._shape_table(not all(map(is_simple, self._shapes)))
        parts = {name: namespace(index, x).asarray(x)[index] for name, x in table.items()}
        # A traced index that is out of range gives a size that the first step reports.
        return parts | {"size": namespace(parts).where(known[:, None, None], parts["size"], np.nan)}

    def _spare_colliders(self) -> int:
        """Those asked for, and enough that spare bodies and those with a registered shape can take any such shape."""
        movable = [g["parts"] for g in self._groups if is_traced(g["kind"]) or (g["kind"] != Kind.STATIC).any()]
        for_spares = self._capacity.spare_bodies * (_most_parts(self._shapes + movable) - 1)
        for_drawn = sum(count * (_most_parts(self._shapes) - parts) for count, parts in self._drawn)
        return self._capacity.spare_colliders + for_spares + for_drawn

    def build(self) -> State:
        """The initial state, in float64 if `jax_enable_x64` is on and in float32 otherwise."""
        dtype, spares = np.float64 if wide_floats() else np.float32, self._capacity.spare_bodies
        if (slots := self._count + spares) == 0:
            raise ValueError("the scene has no bodies: call add_body, or give it Capacity(spare_bodies=...)")
        shapes, assets = self._shapes + [group["parts"] for group in self._groups], Assets(tuple(self._assets))
        parts = self._capacity.spare_colliders > 0 or not all(map(is_simple, shapes))
        groups = [_tables(_rounded(given, dtype), assets, parts) for given in self._groups]
        rows = joined([*(rows for rows, _ in groups), blank_rows(spares, dtype, parts)], 0)
        rows["island"] = namespace(rows).where(rows["kind"] == Kind.DYNAMIC, np.arange(slots, dtype="int32"), -1)
        colliders = _collider_table([own for _, own in groups], spares, self._spare_colliders(), dtype, parts)

        kinds = [shape["kind"][completed(shape)["used"]] for shape in shapes if not is_traced(shape["kind"])]
        geometries = tuple(np.unique(np.concatenate([np.zeros(0, "int8"), *kinds])).tolist())
        numbers = {name: x if name == "enabled" else x.astype(dtype) for name, x in vars(self._sleep).items()}
        names = tuple(self._names.items())
        return assemble(
            _rounded(rows, dtype),
            _rounded(colliders, dtype),
            self._capacity.contacts or default_pairs(len(colliders["kind"]), sum(int(is_mesh(x).sum()) for x in kinds)),
            **_rounded(self._world, dtype),
            sleep=Sleep(**numbers),
            shapes=_rounded(self._shape_table(parts), dtype),
            static=Static(names, geometries, self._substeps, self._friction_mix, assets, self._hooks),
        )


def _most_parts(shapes: list[Values]) -> int:
    return max((shape["kind"].shape[1] for shape in shapes), default=1)


def _tables(given: Values, assets: Assets, parts: bool) -> tuple[Values, Values]:
    """The rows of a group of bodies, and the (body, part) columns of their colliders."""
    xp, blank = namespace(given), blank_body(len(given["kind"]), given["position"].dtype, parts)
    if parts:
        colliders = collider_columns(xp, completed(given["parts"]), blank, given)
    else:
        colliders = given["parts"] | {name: (blank | given)[name][:, None] for name in SURFACE}
    return new_rows(xp, given, form_of(xp, assets, colliders)), colliders


def _collider_table(groups: list[Values], spare_bodies: int, spares: int, dtype: Any, parts: bool) -> Values:
    """The first part of each slot, then all further parts, and then the spare ones."""
    firsts, others, slot = [], [], 0
    for group in groups:
        count, columns = group["kind"].shape
        bodies = np.repeat(np.arange(slot, slot := slot + count, dtype="int32")[:, None], columns, 1)
        group = group | ({"body": bodies} if parts else {})
        firsts.append({name: x[:, 0] for name, x in group.items()})
        others.append({name: x[:, 1:].reshape(-1, *x.shape[2:]) for name, x in group.items()})
    return joined(
        [*firsts, blank_colliders(spare_bodies, dtype, parts), *others, blank_colliders(spares, dtype, parts)], 0
    )
