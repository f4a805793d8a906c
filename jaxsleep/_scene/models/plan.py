"""Collects the geoms, actuators, routes and visuals of a scene's models until it is built."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxsleep._base.constants import SUBSTEPS
from jaxsleep._runtime.graph.forests import padded
from jaxsleep._runtime.math import Vec, columns
from jaxsleep._state.actuation import ACTUATION_TABLES
from jaxsleep._state.arguments import Values, is_traced
from jaxsleep._state.columns import columns_of
from jaxsleep._state.compliance import AxisCompliance, Compliance, ContactModel, GeomContact, Geoms, GeomSurface
from jaxsleep._state.flags import Kind
from jaxsleep._state.joints import AXES, DERIVED, Drive
from jaxsleep._state.visuals import Surface, Visuals


@dataclasses.dataclass(frozen=True)
class GeomRow:
    """Holds one row of `Geoms`. The defaults are MuJoCo's, and serve the colliders that come from no file."""

    surface: GeomSurface = GeomSurface(0, 3, Vec([0, 0, 0]))
    contact: GeomContact = GeomContact(Compliance(Vec([0.02, 1]), Vec([0.9, 0.95, 1e-3, 0.5, 2]), 0, 0).pack(), 0, 1, 1)
    gap: float = 0
    compliant: bool = False
    part: tuple[int, int] | None = None  # the slot and the number of its collider
    pair: tuple[int, int] | None = None  # the rows of the two geoms, if it is an explicit pair


def geom_table(rows: list[GeomRow], dtype: Any) -> Geoms:
    """Makes `Geoms` from its rows."""
    partners, pairs = ([list[int]() for _ in rows] for _ in range(2))
    margins = np.array([(Compliance.unpack(row.contact.compliance).margin, row.gap, 0) for row in rows], float)
    margins[:, 2] = margins[:, :2].sum(1).clip(0)
    for number, row in enumerate(rows):
        if row.pair:
            holder, other = sorted(row.pair, key=lambda geom: len(partners[geom]))
            partners[holder].append(other)
            pairs[holder].append(number)
            margins[list(row.pair), 2] = np.maximum(margins[list(row.pair), 2], margins[number, 2])
    lists = (padded(x) if any(x) else np.zeros((len(rows), 0), "int32") for x in (partners, pairs))
    records = (np.array([list(getattr(row, name).pack()) for row in rows], dtype) for name in ("surface", "contact"))
    compliant = np.array([row.compliant for row in rows])
    return Geoms(compliant, *records, *lists, margins.astype(dtype) if margins.any() else None)  # type: ignore[arg-type, call-arg]


def actuation_table(name: str, rows: list[Values], dtype: Any) -> Any:
    """Makes one of the `ACTUATION_TABLES` from rows that may leave out columns, or `None` from no rows."""
    table = ACTUATION_TABLES[name]
    made = {
        key: np.array([row.get(key, x.default) for row in rows], dtype if x.dtype is float else x.dtype)
        for key, x in columns_of(table).items()
    }
    return table(**made) if rows else None


def _damps_later(multibody: Any) -> bool:
    if multibody is None or multibody.axes.compliance is None:
        return False
    later, drive = AxisCompliance.unpack(columns(multibody.axes.compliance)).later, multibody.axes.drive
    if is_traced(drive):
        return bool(np.any(later.items))
    own = Drive.unpack(columns(drive))
    return bool(np.any(later[0] * own.damping) or np.any(later[1] * own.motor_damping))


@dataclasses.dataclass
class ModelPlan:
    """Holds what models have added so far, apart from their bodies, joints and sites."""

    geoms: list[GeomRow] = dataclasses.field(default_factory=lambda: [GeomRow()])
    geom_names: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    actuators: list[Values] = dataclasses.field(default_factory=list)
    routes: list[Values] = dataclasses.field(default_factory=list)
    segments: list[Values] = dataclasses.field(default_factory=list)  # `tendon` is the row of a joint here
    drags: list[Values] = dataclasses.field(default_factory=list)
    visuals: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    meshes: list[Surface] = dataclasses.field(default_factory=list)
    compliant_slots: list[int] = dataclasses.field(default_factory=list)
    compliant_joints: int = 0
    longest_substep: float = math.inf  # s, that integrates each compliant model as well as MuJoCo does
    elliptic: bool = False

    def contact_model(self, kinds: Any, joints: int, has_room: bool) -> str:
        """Chooses `Static.contacts` for a scene with bodies of these kinds, and so many joints."""
        if not any(row.compliant for row in self.geoms) and not self.compliant_joints:
            return ContactModel.RIGID
        others = has_room or is_traced(kinds) or (np.delete(kinds, self.compliant_slots) == Kind.DYNAMIC).any()
        return ContactModel.MIXED if others or joints > self.compliant_joints else ContactModel.COMPLIANT

    def substeps(self, contacts: str, dt: Any) -> int:
        """Chooses the number of substeps, for a scene that was given none."""
        if contacts != ContactModel.COMPLIANT or is_traced(dt):
            return SUBSTEPS
        return min(max(math.ceil(float(dt) / self.longest_substep - 1e-3), 1), SUBSTEPS)

    def _needs_geoms(self) -> bool:
        special = (row.compliant or row.pair or row.surface.priority or row.surface.dimension > 3 for row in self.geoms)
        return any(special) or self.compliant_joints > 0 or sum(row.surface.dimension == 1 for row in self.geoms) > 1

    def tables(self, colliders: Values, multibody: Any, dtype: Any) -> tuple[Values, Values]:
        """Returns the collider table with its geoms, and the tables of the state that the models need."""

        def placed(segment: Values) -> Values:
            if (joint := segment.get("tendon", -1)) < 0:
                return segment
            table = multibody.articulations
            axes = table.axes[multibody.joints.articulation[joint], table.coupling.shape[-1] :]
            return segment | {"tendon": axes.tolist().index(joint * AXES + DERIVED)}

        rows = vars(self) | {"segments": list(map(placed, self.segments))}
        tables = {name: actuation_table(name, rows[name], dtype) for name in ACTUATION_TABLES}
        if not self._needs_geoms():
            return colliders, tables
        geoms = {row.part: number for number, row in enumerate(self.geoms)}
        parts = zip(colliders["body"].tolist(), colliders["number"].tolist(), strict=True)
        colliders = colliders | {"geom": np.array([geoms.get(part, 0) for part in parts], "int32")}
        return colliders, tables | {"geoms": geom_table(self.geoms, dtype)}

    def static(self, multibody: Any) -> Values:
        """Returns its other fields of `Static`."""
        return {
            "damps_later": _damps_later(multibody),
            "elliptic": self.elliptic,
            "stepped_actuators": any(row.get("stepped") for row in self.actuators),
            "adhesion": any(row.get("adheres") for row in self.actuators),
            "geom_names": tuple((name, *part) for name, part in self.geom_names.items()),
            "visuals": Visuals(self.visuals, self.meshes),
        }
