"""Defines the tables of bodies and colliders. Shapes are those of one row, and each field is described here alone."""

from typing import Any

from jax import Array

from jaxsleep._base.constants import FAR
from jaxsleep._base.rules import FRACTION, INERTIA, NOT_NEGATIVE, NUMBER, POSITIVE, QUATERNION, VECTOR
from jaxsleep._geometry.shapes.box import BOX
from jaxsleep._state.columns import Wakes, column, columns_of, derived
from jaxsleep._state.flags import Health, Kind
from jaxsleep._state.node import Node
from jaxsleep._state.records import Snapshot

_ZERO, _IDENTITY = (0, 0, 0), (1, 0, 0, 0)


class Bodies(Node):
    """Has a row for each body slot."""

    position: Array = column(_ZERO, keyword=VECTOR, wakes=Wakes.NEIGHBOURS)  # m, of the origin
    orientation: Array = column(_IDENTITY, keyword=QUATERNION, wakes=Wakes.NEIGHBOURS)  # (w, x, y, z)
    velocity: Array = column(_ZERO, keyword=VECTOR, wakes=Wakes.SUPPORTED)  # m/s, of the centre of mass
    angular_velocity: Array = column(_ZERO, keyword=VECTOR, wakes=Wakes.SUPPORTED)  # rad/s
    mass: Array = column(1, keyword=POSITIVE)  # kg
    awake: Array = column(False, bool, keyword=True)
    island: Array = column(-1, "int32")  # the lowest slot in the island, or -1
    alive: Array = column(False, bool)
    kind: Array = column(Kind.STATIC, "int8", keyword=True, wakes=Wakes.NEIGHBOURS)
    generation: Array = derived()  # how often the slot has been freed; it outlives the body, so it has no default
    center_of_mass: Array = column(_ZERO, keyword=VECTOR, wakes=Wakes.NEIGHBOURS)  # m, in the body frame
    inertia: Array = column((1, 1, 1, 0, 0, 0), keyword=INERTIA)  # m², per unit mass, so that writing a mass is enough
    volume: Array = column(8)  # m³; each part counts by its weight
    mass_given: Array = column(False, bool, wakes=Wakes.NOTHING)  # otherwise a new shape keeps the density
    gravity_scale: Array = column(1, keyword=NUMBER)
    linear_damping: Array = column(0, keyword=NOT_NEGATIVE)  # 1/s
    angular_damping: Array = column(0, keyword=NOT_NEGATIVE)  # 1/s
    force: Array = column(_ZERO, keyword=VECTOR)  # N
    torque: Array = column(_ZERO, keyword=VECTOR)  # N m
    push: Array = column([0] * 6)  # N and N m, for the next step only
    can_sleep: Array = column(True, bool, keyword=True, wakes=Wakes.NOTHING)
    ccd: Array = column(False, bool, keyword=True, wakes=Wakes.NOTHING, since=2)
    character: Array = column((-1, -1), since=2)  # its steepest slope in rad and highest step in m, if it is one
    user_data: Array = column([0] * 4, "uint32", keyword=True, wakes=Wakes.NOTHING)  # the lowest word first
    color: Array = column([0] * 4, "uint8")  # RGBA; all 0 if none was given
    residual: Array = column(_ZERO)  # m, what rounding took from the position, as in Kahan summation
    quiet_time: Array = column(0)  # s below the sleep thresholds; negative to rule out the next step
    quiet_velocity: Array = column([0] * 6)  # m/s and rad/s, when that time began
    quiet_travel: Array = column([0] * 7, since=5)  # m, recent travel and turn × radius; then a count of reversals
    last_drift: Array = column([0] * 6, since=5)  # the direction of its drift at the last reversal
    health: Array = column(Health.SOUND, "int8")
    pending: Array = column(0, "uint8")  # Pending bits
    seen: Array = derived()  # (14,), the bits of the WRITABLE fields as the library left them
    snapshot: Array = column([0] * Snapshot.size())
    was_awake: Array = column(0, "uint8")  # bit 0 after the last step, and bit 1 after the one before
    # In m: the centre of its volume, its radius about that, and its least width.
    bounds: Any = column((0, 0, 0, 1, FAR), only_with_parts=True)
    parts_made: Any = column(0, "int32", wakes=Wakes.NOTHING, only_with_parts=True)  # the number of its next part

    @property
    def dynamic(self) -> Array:
        return self.alive & (self.kind == Kind.DYNAMIC)

    @property
    def mobile(self) -> Array:
        """Marks the bodies that contacts can move, which are the nodes of the island graph."""
        return self.dynamic & (self.health == Health.SOUND)


WRITABLE = ("position", "orientation", "velocity", "angular_velocity", "mass")
TIMERS = ("quiet_time", "quiet_velocity", "quiet_travel")


class Colliders(Node):
    """Has a row for each collider. Collider `i` is part 0 of body `i`.

    A scene with compound shapes, hulls or meshes has *parts*: further rows that any body can use, and more columns.
    """

    kind: Array = column(BOX.number, "int8")  # the number of a ShapeType
    size: Array = column((1, 1, 1))  # m; see `ShapeType`
    friction: Array = column(0.5, keyword=NOT_NEGATIVE, wakes=Wakes.SUPPORTED)
    rolling_friction: Array = column(0, keyword=NOT_NEGATIVE, wakes=Wakes.SUPPORTED, since=5)  # m
    torsional_friction: Array = column(0, keyword=NOT_NEGATIVE, wakes=Wakes.SUPPORTED, since=5)  # m
    restitution: Array = column(0, keyword=FRACTION, wakes=Wakes.SUPPORTED)
    sensor: Array = column(False, bool, keyword=True, wakes=Wakes.NEIGHBOURS, since=2)
    collision_layer: Array = column(1, "uint32", keyword=True, wakes=Wakes.NEIGHBOURS, since=2)
    collision_mask: Array = column(2**32 - 1, "uint32", keyword=True, wakes=Wakes.NEIGHBOURS, since=2)
    used: Any = column(False, bool, only_with_parts=True)
    body: Any = column(-1, "int32", only_with_parts=True)  # the slot that has it or had it last, or -1
    number: Any = column(0, "int32", only_with_parts=True)  # among that body's parts
    asset: Any = column(-1, "int32", only_with_parts=True)  # its place in `Static.assets`, or -1
    position: Any = column(_ZERO, only_with_parts=True)  # m, in the body frame
    orientation: Any = column(_IDENTITY, only_with_parts=True)
    weight: Any = column(1, only_with_parts=True)  # its density over the body's
    geom: Any = column(0, "int32", only_with_parts=True, since=5)  # its row in `Geoms`


BODY_COLUMNS, COLLIDER_COLUMNS = columns_of(Bodies), columns_of(Colliders)
KEYWORD_COLUMNS = {name: x for name, x in (*BODY_COLUMNS.items(), *COLLIDER_COLUMNS.items()) if x.keyword}
SURFACE = tuple(name for name, x in COLLIDER_COLUMNS.items() if x.keyword)  # the keywords that colliders hold
MATERIAL = tuple(name for name in SURFACE if COLLIDER_COLUMNS[name].dtype is float)


def fields_that_wake(wakes: Wakes) -> set[str]:
    """Returns the names of the body columns and collider keywords whose change has this effect."""
    return {name for name, x in (BODY_COLUMNS | KEYWORD_COLUMNS).items() if x.wakes is wakes}
