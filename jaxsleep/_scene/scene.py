"""Defines `Scene`, the mutable builder of a state."""

import bisect
import copy
import functools
import math
from typing import Any

import numpy as np

from jaxsleep._base.config import Capacity, Hooks, Sleep, check_sleep, read_hooks, whole_number
from jaxsleep._base.constants import SUBSTEPS
from jaxsleep._base.rules import NOT_NEGATIVE, POSITIVE, VECTOR, Rule
from jaxsleep._base.status import InvalidHandle
from jaxsleep._base.text_table import TextTable
from jaxsleep._edits.bodies import reject_dynamic_scenery
from jaxsleep._edits.body_rows import blank_rows, shape_of_group, with_defaults
from jaxsleep._edits.shape_rows import complete_parts, is_compound, is_simple, joined, read_body, read_shape
from jaxsleep._geometry.assets import Asset, Assets
from jaxsleep._geometry.kinds import is_mesh, is_scenery
from jaxsleep._geometry.shapes.box import Box
from jaxsleep._geometry.shapes.plane import Plane
from jaxsleep._geometry.shapes.shape_type import Shape
from jaxsleep._runtime.math import Pose, columns, wide_floats
from jaxsleep._scene.body_tables import cast_floats, collider_table, group_tables, most_parts, shape_table
from jaxsleep._scene.joints.arguments import read_joints, unit_rows
from jaxsleep._scene.joints.layout import with_joint_tables
from jaxsleep._scene.joints.plan import IDENTITY_POSE, JointPlan, Naming
from jaxsleep._scene.make_state import assemble, default_pairs
from jaxsleep._scene.models.convert import convert
from jaxsleep._scene.models.file import ModelFile, Source, compile_file
from jaxsleep._scene.models.model import Model
from jaxsleep._scene.models.plan import ModelPlan
from jaxsleep._scene.soft.arguments import piece_keywords, read_soft_body
from jaxsleep._scene.soft.plan import SoftPlan
from jaxsleep._state.arguments import RULES, Reader, Values, check_concrete, is_traced, namespace
from jaxsleep._state.describe import SHOWN, and_more, counted, is_readable, numbers, shape_text
from jaxsleep._state.flags import Kind
from jaxsleep._state.handles import Body, Joint, Site, SoftBody, as_handle
from jaxsleep._state.mixing import MIXES
from jaxsleep._state.state import State, Static

# Arguments are checked in double precision, and rounded when the scene is built.
_EXACT = np.float64
_COLOR = Rule((3,), "red, green and blue between 0 and 1", lambda c: ((c >= 0) & (c <= 1)).all(-1))
_SLOPE = Rule((), "an angle from 0 to π/2 radians", lambda x: (x >= 0) & (x <= math.pi / 2))


def _read_color(reader: Reader, color: Any) -> np.ndarray:
    if isinstance(color, str):
        if len(color) != 7 or color[0] != "#" or not set(color[1:].lower()) <= set("0123456789abcdef"):
            raise ValueError(f'color of {reader.describe(0)} must be "#rrggbb" or three numbers, got {color!r}')
        color = np.frombuffer(bytes.fromhex(color[1:]), "uint8") / 255
    rgb = np.round(255 * np.asarray(reader.numbers("color", color, _COLOR)))
    return np.pad(rgb, ((0, 0), (0, 1)), constant_values=255).astype("uint8")


class Scene:
    """Collects bodies and joints, and builds a `State` from them.

    Args:
        dt: The time step in seconds.
        gravity: The acceleration in m/s², along any direction.
        sleep: When islands fall asleep.
        capacity: Room for bodies that are spawned later, and for contacts.
        solver_substeps: Contacts get stiffer, and the step slower, with more of them. The default is 4, and
            one for each step of MuJoCo in a scene that only has the bodies and contacts of model files.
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
        solver_substeps: int | None = None,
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
        self._substeps = None if solver_substeps is None else whole_number("solver_substeps", solver_substeps, 1)
        self._groups: list[Values] = []
        self._firsts: list[int] = []  # the first slot of each group
        self._shapes: list[Values] = []
        self._names: dict[str, int] = {}
        self._assets: dict[Asset, int] = {}
        self._registered_groups: list[tuple[int, int]] = []  # (bodies, parts) of each group with a registered shape
        self._count, self._plan, self._soft, self._imported = 0, JointPlan(), SoftPlan(), ModelPlan()
        self.models: list[Model] = []

    def __repr__(self) -> str:
        settings = [f"{name}={numbers(x) if is_readable(x) else 'traced'}" for name, x in self._world.items()]
        return f"Scene({counted(self._count, 'body', 'bodies')}, {', '.join(settings)})"

    def _repr_html_(self) -> str:
        """Renders a table with a row for each call of `add_body`, which shows its first body."""
        rows, first, names = [], 0, {slot: name for name, slot in self._names.items()}
        for group in filter(lambda group: len(group["kind"]), self._groups[:SHOWN]):
            last, cells = first + len(group["kind"]) - 1, ["traced"] * 3
            parts, kind, position = values = [group[name] for name in ("parts", "kind", "position")]
            if is_readable(values):
                shape = shape_text(*(x[0][complete_parts(parts)["used"][0]] for x in (parts["kind"], parts["size"])))
                cells = [shape, Kind.NAMES[kind[0]], numbers(position[0])]
            rows.append([str(first) if last == first else f"{first} to {last}", names.get(first, ""), *cells])
            first = last + 1
        header = "slots", "name", "shape", "kind", "position, m"
        return TextTable(repr(self), header, rows, and_more(len(self._groups), "groups")).html()

    def add_ground(
        self, *, friction: Any = 0.5, rolling_friction: Any = 0, torsional_friction: Any = 0, restitution: Any = 0
    ) -> Body:
        """Adds a static `Plane()` through the origin, named "ground"."""
        resistances = {"rolling_friction": rolling_friction, "torsional_friction": torsional_friction}
        return self.add_body(Plane(), friction=friction, **resistances, restitution=restitution, name="ground")

    def add_shape(self, shape: Any) -> int:
        """Registers a shape, and returns an integer that any `shape` argument accepts, also traced or in arrays.

        A scene can later use only the kinds of shape, and the hulls and meshes, that it was built with. Registering
        one counts.
        """
        if not (isinstance(shape, Shape) or is_compound(shape)):
            raise TypeError(f"shape must be a shape such as Box or Sphere, or a list of Colliders, got {shape!r}")
        reader, assets = Reader(_EXACT, (), lambda _: f"shape {len(self._shapes)}"), dict[Asset, int]()
        self._shapes.append(read_shape(reader, shape, functools.partial(self._asset_index, assets))["parts"])
        self._assets |= assets
        return len(self._shapes) - 1

    def add_body(
        self, shape: Any, position: Any = (0, 0, 0), *, name: Any = None, color: Any = None, **keywords: Any
    ) -> Body:
        """Adds a body, or n of them if `position` has shape (n, 3); all other numbers broadcast against it.

        `name` is a string, or a list with one for each body. `color` is "#rrggbb", or three numbers from 0 to 1. The
        other keywords are those of `set_body`; `awake=False` adds the body parked. A `Plane` or a `HeightField` is
        static by default. `shape` may be a list of `Collider`s.
        """
        first, names = self._count, Naming("body", self._names, self._count, name)
        describe = names.describe
        lead, keywords = shape_of_group(Reader(_EXACT, None, describe), shape, position, keywords)
        reader, count = Reader(_EXACT, lead, describe), int(np.prod(lead))
        assets: dict[Asset, int] = {}  # a call that raises leaves the scene as it was
        given = read_body(reader, keywords, ("name", "color"), functools.partial(self._asset_index, assets))
        if is_registered := "shape_index" in given:
            given["parts"] = self._registered(reader, given.pop("shape_index"))
        given = with_defaults(given, count, _EXACT) | ({} if color is None else {"color": _read_color(reader, color)})
        reject_dynamic_scenery(reader, given["kind"], given["parts"]["kind"])
        names.claim(count)
        self._groups.append(given)
        self._registered_groups += [given["parts"]["kind"].shape] * is_registered
        self._firsts.append(first)
        self._assets |= assets
        self._count += count
        return Body.first(np.arange(first, first + count).reshape(lead))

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
        parts = complete_parts(shaped.get("parts") or self._registered(reader, shaped["shape_index"]))
        if not is_traced(parts["kind"]) and (parts["used"][:, 1:].any() or is_scenery(parts["kind"]).any()):
            raise ValueError("shape of the character must be one convex shape, such as a Capsule or a Box")
        if "kind" in keywords or "density" in keywords:
            raise TypeError("a character is kinematic and has a mass, so it takes neither kind nor density")
        body = self.add_body(shape, position, kind="kinematic", mass=mass, **keywords)
        self._groups[-1]["character"] = namespace(limits).stack(limits, -1)
        return body

    def add_joint(
        self,
        joint: Any,
        parent: Any,
        child: Any,
        *,
        anchor: Any,
        reduced: bool | None = None,
        name: Any = None,
        child_anchor: Any = None,
        collide: Any = None,
    ) -> Joint:
        """Joins two bodies, or n pairs of them; all numbers broadcast against `child`. `parent=None` is the world.

        Args:
            anchor: Where they meet. Like a joint's axis, it is in the world frame, with the bodies as they were added.
            reduced: True for reduced coordinates, False for impulses, and None for an articulation if the tree of
                joints has a motor. A `DistanceJoint`, and a joint that closes a loop, always uses impulses.
            child_anchor: The other end of a `DistanceJoint`; by default the child's origin.
            collide: Whether the two bodies touch each other. By default only those of a `DistanceJoint` do.
        """
        plan, slots = self._plan, (self._slots(parent), self._slots(child))
        if slots[0].shape not in ((), slots[1].shape):
            raise ValueError(f"parent must be one body or one for each child, got {slots[0].size} for {slots[1].size}")
        names = Naming("joint", plan.joint_names, plan.joint_count, name)
        bodies, reader = (
            np.stack(np.broadcast_arrays(*slots), -1).reshape(-1, 2),
            Reader(_EXACT, slots[1].shape, names.describe),
        )
        rows = read_joints(
            reader, joint, bodies, list(map(self._poses, bodies.T)), anchor, child_anchor, reduced, collide
        )
        names.claim(len(bodies))
        return Joint.first(plan.add_joints(rows).reshape(slots[1].shape))

    def add_site(self, body: Any, position: Any, orientation: Any = (1, 0, 0, 0), *, name: Any = None) -> Site:
        """Adds a frame for `get_site`, or n of them, with this pose in the frame of `body`. `None` is the world."""
        names, slots = Naming("site", self._plan.site_names, self._plan.site_count, name), self._slots(body)
        lead = slots.shape or Reader(_EXACT, None, names.describe).array("position", position).shape[:-1][:1]
        reader = Reader(_EXACT, lead, names.describe)
        pose = (
            reader.numbers("position", position, VECTOR),
            unit_rows(reader.numbers("orientation", orientation, RULES["orientation"])),
        )
        names.claim(len(pose[0]))
        return Site.first(
            self._plan.add_sites(reader.rows("body", slots), namespace(pose).concatenate(pose, 1)).reshape(lead)
        )

    def add_soft_body(
        self,
        soft: Any,
        *,
        mass: Any = 1,
        pinned: Any = None,
        tear_strain: Any = None,
        internal_damping: Any = 0.01,
        self_collision: bool = False,
        velocity: Any = (0, 0, 0),
        name: str | None = None,
        **keywords: Any,
    ) -> SoftBody:
        """Adds a `Rope`, a `Cloth` or a `SoftSolid`. Each connected piece of it takes a body slot.

        Args:
            mass: The total mass, in kg.
            pinned: The numbers of the vertices that stay where they are.
            tear_strain: It tears where an edge has stretched by this fraction of its rest length.
            internal_damping: The ratio of its viscosity to its stiffness, in seconds.
            keywords: These keywords of `add_body`: `color`, `friction`, `linear_damping`, `gravity_scale`, `force`,
                `collision_layer`, `collision_mask`, `can_sleep`, `awake` and `user_data`.
        """
        first, names = self._count, Naming("body", self._names, self._count, name)
        reader, substep = (
            Reader(_EXACT, (), lambda _: f"soft {names.describe(0)}"),
            self._world["dt"] / (self._substeps or SUBSTEPS),
        )
        given = {"mass": mass, "tear_strain": tear_strain, "internal_damping": internal_damping}
        added = read_soft_body(reader, first, substep, soft, pinned, velocity, self_collision=self_collision, **given)
        size, keywords = piece_keywords(reader, added, keywords)
        names.check(1)
        self.add_body(Box(size), **keywords)
        names.claim(1)
        self._soft.add(added, len(self._groups) - 1, tear_strain is not None)
        return SoftBody.first(first)

    def add_attachment(self, soft: Any, vertices: Any, body: Any) -> None:
        """Ties these vertices of a soft body to a rigid one, where they are."""
        self._soft.attach(self._slots(soft, pieces=True), vertices, self._slots(body))

    def add_model(
        self,
        source: Source,
        position: Any = (0, 0, 0),
        *,
        orientation: Any = (1, 0, 0, 0),
        prefix: str = "",
        contacts: str = "file",
        ignore: Any = (),
    ) -> Model:
        """Adds the contents of an MJCF or URDF model, with its world frame at this pose, and `prefix` before its names.

        The scene keeps its own time step, gravity and `friction_mix`.

        Args:
            source: A path, XML text, a `mujoco.MjModel` or a `mujoco.MjSpec`.
            contacts: "file" for contacts, limits and equalities that give way as in MuJoCo, or "rigid" for hard ones.
            ignore: The names of features to leave out. Without that, one that is not simulated is an error.
        """
        self._add_file(file := compile_file(source, contacts, ignore), position, orientation, prefix)
        file.warn()
        return self.models[-1]

    def _add_file(self, file: ModelFile, position: Any, orientation: Any, prefix: str) -> None:
        draft = copy.copy(self)  # a call that raises leaves the scene as it was
        vars(draft).update({name: copy.copy(x) for name, x in vars(self).items() if isinstance(x, list | dict)})
        draft._plan = JointPlan(**{name: copy.copy(x) for name, x in vars(self._plan).items()})
        draft._imported = ModelPlan(**{name: copy.copy(x) for name, x in vars(self._imported).items()})
        draft.models.append(convert(file, draft.add_body, draft._plan, draft._imported, position, orientation, prefix))
        vars(self).update(vars(draft))

    def _asset_index(self, new: dict[Asset, int], asset: Asset) -> int:
        """Returns the index of an asset. One that the scene lacks is entered in `new`."""
        return self._assets[asset] if asset in self._assets else new.setdefault(asset, len(self._assets) + len(new))

    def _slots(self, body: Any, pieces: bool = False) -> np.ndarray:
        index = as_handle(Body, self._names, -1 if body is None else body).index
        check_concrete("choosing the bodies of a joint or a site", index)
        if (index := np.asarray(index)).ndim > 1:
            raise ValueError(f"bodies must be given singly or as one list, got shape {index.shape}")
        if (outside := (index < -1) | (index >= self._count)).any():
            raise InvalidHandle(
                f"body {index[outside][0]} does not exist: this scene has {counted(self._count, 'body', 'bodies')}"
            )
        if not pieces and (soft := np.isin(index, self._soft.slots)).any():
            raise ValueError(
                f"body {index[soft][0]} is soft, and this takes rigid ones. Join the two with add_attachment."
            )
        return index

    def _poses(self, slots: np.ndarray) -> Pose:
        """Returns the poses with which these bodies were added, and the identity for the world (-1)."""
        rows = [IDENTITY_POSE]
        for slot in slots:
            number = bisect.bisect(self._firsts, max(slot, 0)) - 1
            group, row = self._groups[number], max(slot, 0) - self._firsts[number]
            pose = (
                group["position"][row],
                unit_rows(group["orientation"][row]) if "orientation" in group else IDENTITY_POSE[3:],
            )
            rows.append(namespace(pose).concatenate(pose) if slot >= 0 else IDENTITY_POSE)
        table = columns(namespace(rows).stack(rows)[1:])
        return Pose(table[:3], table[3:])

    def _registered(self, reader: Reader, index: Any) -> Values:
        """Returns the parts of the registered shapes at these indices."""
        if not self._shapes:
            raise ValueError(f"shape of {reader.describe(0)} is an integer, but add_shape has registered no shapes")
        known = (index >= 0) & (index < len(self._shapes))
        reader.require("shape", index, known, f"one of the {len(self._shapes)} integers from add_shape")
        wanted, index = (range(len(self._shapes)), index) if is_traced(index) else np.unique(index, return_inverse=True)
        shapes = [self._shapes[i] for i in wanted]
        table = shape_table(shapes, not all(map(is_simple, shapes)))
        parts = {name: namespace(index, x).asarray(x)[index] for name, x in table.items()}
        # A traced index that is out of range gives a size that the first step reports.
        return parts | {"size": namespace(parts).where(known[:, None, None], parts["size"], np.nan)}

    def _spare_colliders(self) -> int:
        """Counts the spare colliders to allocate.

        They are those asked for, and enough that spare bodies and those with a registered shape can take any registered
        shape.
        """
        movable = [g["parts"] for g in self._groups if is_traced(g["kind"]) or (g["kind"] != Kind.STATIC).any()]
        for_spares = self._capacity.spare_bodies * (most_parts(self._shapes + movable) - 1)
        most = most_parts(self._shapes)
        for_registered = sum(count * (most - parts) for count, parts in self._registered_groups)
        return self._capacity.spare_colliders + for_spares + for_registered

    def build(self) -> State:
        """Returns the initial state, in float64 if `jax_enable_x64` is on and in float32 otherwise."""
        dtype, spares = (
            np.float64 if wide_floats() else np.float32,
            self._capacity.spare_bodies + self._soft.spare_slots,
        )
        if (slots := self._count + spares) == 0:
            raise ValueError("the scene has no bodies: call add_body, or give it Capacity(spare_bodies=...)")
        shapes, assets = (
            self._shapes + [g["parts"] for i, g in enumerate(self._groups) if i not in self._soft.groups],
            Assets(tuple(self._assets)),
        )
        parts = self._capacity.spare_colliders > 0 or not all(map(is_simple, shapes))
        groups = [group_tables(cast_floats(given, dtype), assets, parts) for given in self._groups]
        rows = joined([*(rows for rows, _ in groups), blank_rows(spares, dtype, parts)], 0)
        rows["island"] = namespace(rows).where(rows["kind"] == Kind.DYNAMIC, np.arange(slots, dtype="int32"), -1)
        colliders = collider_table([own for _, own in groups], spares, self._spare_colliders(), dtype, parts)

        kinds = [shape["kind"][complete_parts(shape)["used"]] for shape in shapes if not is_traced(shape["kind"])]
        geometries = tuple(np.unique(np.concatenate([np.zeros(0, "int8"), *kinds])).tolist())
        numbers = {name: x if name == "enabled" else x.astype(dtype) for name, x in vars(self._sleep).items()}
        names, plan = tuple(self._names.items()), self._plan
        further = tuple(plan.joint_names.items()), tuple(plan.site_names.items())
        rows, tables = with_joint_tables(plan, rows, dtype)
        colliders, imported = self._imported.tables(colliders, tables.get("multibody"), dtype)
        contacts = self._imported.contact_model(rows["kind"], plan.joint_count, spares > 0)
        substeps = self._substeps or self._imported.substeps(contacts, self._world["dt"])
        soft_static, soft = self._soft.built(self._capacity.spare_particles, rows, dtype)
        return assemble(
            cast_floats(rows, dtype),
            cast_floats(colliders, dtype),
            self._capacity.contacts or default_pairs(len(colliders["kind"]), sum(int(is_mesh(x).sum()) for x in kinds)),
            self._capacity.contacts is not None,
            **cast_floats(self._world, dtype),
            sleep=Sleep(**numbers),
            shapes=cast_floats(shape_table(self._shapes, parts), dtype),
            static=Static(
                names,
                geometries,
                substeps,
                self._friction_mix,
                assets,
                self._hooks,
                *further,
                soft_static,
                contacts,
                **self._imported.static(tables.get("multibody")),
            ),
            soft=soft,
            **tables,
            **imported,
        )
