"""The mutable builder."""

from typing import Any

import jax
import numpy as np

from jaxsleep._assemble import assemble, default_pairs
from jaxsleep._config import Capacity, Sleep, check_sleep, whole_number
from jaxsleep._constants import SUBSTEPS
from jaxsleep._describe import SHOWN, and_more, counted, is_readable, numbers, shape_text
from jaxsleep._edits.arguments import POSITIVE, VECTOR, Reader, Rule, Values, is_traced, namespace
from jaxsleep._edits.bodies import require_solid
from jaxsleep._edits.handles import Body
from jaxsleep._edits.rows import blank_rows, new_rows, shape_of_group, with_defaults
from jaxsleep._geometry.shapes import Plane, Shape
from jaxsleep._math import wide_floats
from jaxsleep._solver.contacts import MIXES
from jaxsleep._state import Kind, Shapes, State, Static
from jaxsleep._table import Table

# Arguments are checked in double precision, and rounded when the scene is built.
_EXACT = np.float64
_COLOR = Rule((3,), "red, green and blue between 0 and 1", lambda c: ((c >= 0) & (c <= 1)).all(-1))


def _rounded(values: Values, dtype: Any) -> Values:
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in values.items()}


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
        hooks: Must be None; this version has no contact hooks.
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
        hooks: None = None,
    ) -> None:
        check_sleep(sleep)
        if not isinstance(capacity, Capacity):
            raise TypeError(f"capacity must be a Capacity, such as Capacity(contacts=128), got {capacity!r}")
        if not isinstance(friction_mix, str) or friction_mix not in MIXES:
            raise ValueError(f'friction_mix must be "geometric", "max" or "min", got {friction_mix!r}')
        if hooks is not None:
            raise TypeError("hooks must be None: this version has no contact hooks")
        reader = Reader(_EXACT, (), lambda _: "the scene")
        self._world = {
            "dt": reader.numbers("dt", dt, POSITIVE)[0],
            "gravity": reader.numbers("gravity", gravity, VECTOR)[0],
        }
        self._sleep = Sleep(
            **{name: reader.rows(f"Sleep.{name}", namespace(x).asarray(x))[0] for name, x in vars(sleep).items()}
        )
        self._capacity, self._friction_mix = capacity, friction_mix
        self._substeps = whole_number("solver_substeps", solver_substeps, 1)
        self._groups: list[Values] = []
        self._shapes: list[Values] = []
        self._names: dict[str, int] = {}
        self._count = 0

    def __repr__(self) -> str:
        settings = [f"{name}={numbers(x) if is_readable(x) else 'traced'}" for name, x in self._world.items()]
        return f"Scene({counted(self._count, 'body', 'bodies')}, {', '.join(settings)})"

    def _repr_html_(self) -> str:
        """A row for each call of `add_body`, which shows its first body."""
        rows, first, names = [], 0, {slot: name for name, slot in self._names.items()}
        for group in filter(lambda group: len(group["kind"]), self._groups[:SHOWN]):
            last, cells = first + len(group["kind"]) - 1, ["traced"] * 3
            shape, size, kind, position = values = [group[n] for n in ("shape_kind", "shape_size", "kind", "position")]
            if is_readable(values):
                cells = [shape_text(int(shape[0]), size[0]), Kind.NAMES[kind[0]], numbers(position[0])]
            rows.append([str(first) if last == first else f"{first} to {last}", names.get(first, ""), *cells])
            first = last + 1
        header = "slots", "name", "shape", "kind", "position, m"
        return Table(repr(self), header, rows, and_more(len(self._groups), "groups")).html()

    def add_ground(self, *, friction: Any = 0.5, restitution: Any = 0) -> Body:
        """Adds a static `Plane()` through the origin, named "ground"."""
        return self.add_body(Plane(), kind="static", friction=friction, restitution=restitution, name="ground")

    def add_shape(self, shape: Shape) -> int:
        """Registers a shape, and returns an integer that any `shape` argument accepts, also traced or in arrays.

        A scene can later use only the kinds of shape that it was built with, and registering one counts.
        """
        if not isinstance(shape, Shape):
            raise TypeError(f"shape must be a Plane, Sphere, Box or Capsule, got {shape!r}")
        self._shapes.append(Reader(_EXACT, (), lambda _: f"shape {len(self._shapes)}").shape(shape))
        return len(self._shapes) - 1

    def add_body(
        self, shape: Any, position: Any = (0, 0, 0), *, name: Any = None, color: Any = None, **keywords: Any
    ) -> Body:
        """Adds a body, or n of them if `position` has shape (n, 3); all other numbers broadcast against it.

        `name` is a string, or a list with one for each body. `color` is "#rrggbb", or three numbers from 0 to 1. The
        other keywords are those of `set_body`; `awake=False` adds the body parked. A `Plane` is static by default.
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
        given = reader.keywords(keywords, ("name", "color"))
        if "shape_index" in given:
            given |= self._registered(reader, given.pop("shape_index"))
        given = with_defaults(given, count, _EXACT) | ({} if color is None else {"color": _read_color(reader, color)})
        require_solid(reader, given["kind"], given["shape_kind"])
        if names is not None:
            self._check_names(names, count)
            self._names |= {name: first + i for i, name in enumerate(names)}
        self._groups.append(given)
        self._count += count
        return Body(np.arange(first, first + count, dtype="int32").reshape(lead)[()], np.zeros(lead, "int32")[()])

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

    def _shape_table(self) -> Values:
        blank = {name: blank_rows(0, _EXACT)[name] for name in ("shape_kind", "shape_size")}
        return jax.tree.map(lambda *parts: namespace(parts).concatenate(parts), blank, *self._shapes)

    def _registered(self, reader: Reader, index: Any) -> Values:
        if not self._shapes:
            raise ValueError(f"shape of {reader.describe(0)} is an integer, but add_shape has registered no shapes")
        known = (index >= 0) & (index < len(self._shapes))
        reader.require("shape", index, known, f"one of the {len(self._shapes)} integers from add_shape")
        table = self._shape_table()
        xp = namespace(index, table)
        # A traced index that is out of range gives a size that the first step reports.
        size = xp.where(known[:, None], xp.asarray(table["shape_size"])[index], np.nan)
        return {"shape_kind": xp.asarray(table["shape_kind"])[index], "shape_size": size}

    def build(self) -> State:
        """The initial state, in float64 if `jax_enable_x64` is on and in float32 otherwise."""
        dtype, slots = np.float64 if wide_floats() else np.float32, self._count + self._capacity.spare_bodies
        if slots == 0:
            raise ValueError("the scene has no bodies: call add_body, or give it Capacity(spare_bodies=...)")
        groups = [new_rows(namespace(given), _rounded(given, dtype)) for given in self._groups]
        groups.append(blank_rows(self._capacity.spare_bodies, dtype))
        xp = namespace(groups)
        rows = _rounded({name: xp.concatenate([group[name] for group in groups]) for name in groups[0]}, dtype)
        rows["island"] = xp.where(rows["kind"] == Kind.DYNAMIC, np.arange(slots, dtype="int32"), -1)

        shapes = _rounded(self._shape_table(), dtype)
        kinds = [group["shape_kind"] for group in (shapes, *self._groups) if not is_traced(group["shape_kind"])]
        geometries = tuple(np.unique(np.concatenate(kinds)).tolist())
        numbers = {name: x if name == "enabled" else x.astype(dtype) for name, x in vars(self._sleep).items()}
        return assemble(
            rows,
            self._capacity.contacts or default_pairs(slots),
            **_rounded(self._world, dtype),
            sleep=Sleep(**numbers),
            shapes=Shapes(shapes["shape_kind"], shapes["shape_size"]),
            static=Static(tuple(self._names.items()), geometries, self._substeps, self._friction_mix),
        )
