"""Adds the joints, tendons and equalities of a compiled model to a scene's plan."""

from typing import Any

import numpy as np

from jaxsleep._base.constants import FAR
from jaxsleep._edits.joints.parameters import MAIN, MOVING
from jaxsleep._runtime.math import Vec
from jaxsleep._scene.joints.arguments import axis_orientation
from jaxsleep._scene.joints.plan import JointForm, JointPlan, Tendon, joint_rows
from jaxsleep._scene.models.bodies import can_move
from jaxsleep._scene.models.contacts import compliance
from jaxsleep._scene.models.enums import among, member
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.plan import ModelPlan
from jaxsleep._scene.models.poses import composed, inverted, pose
from jaxsleep._scene.models.routes import tendon_segments
from jaxsleep._scene.models.unsupported import fixed_tendons, simulated_equalities, simulated_tendons, wraps_of
from jaxsleep._state.arguments import Values
from jaxsleep._state.compliance import AxisCompliance, Compliance
from jaxsleep._state.joints import DERIVED, DRIVE_FIELDS, TURN, JointKind

KINDS = np.array([JointKind.FREE, JointKind.BALL, JointKind.SLIDER, JointKind.HINGE])  # indexed by `mjtJoint`


def _integration(file: ModelFile, of_tendon: bool) -> tuple[Vec, Vec]:
    """Returns `explicit` and `later` of an `AxisCompliance`, which make it follow the file's integrator."""
    integrator, damps = member(file.model.opt.integrator, "mjtIntegrator"), file.has("eulerdamp") and not of_tendon
    ways = {"EULER": ((not damps, 1, 1), (damps, 0)), "RK4": ((0.5, 0.5, 1), (0, 0)), "DISCRETE": ((0, 0, -1), (0, 0))}
    explicit, later = ways.get(integrator, ((0, 0, 1), (1, 1)))
    return Vec(explicit), Vec(later)


class JointImporter:
    """Translates a model's joints, tendons and equalities into rows of a scene's plans.

    `add_trees` must be called first, because the other methods refer to the rows that it adds.
    """

    def __init__(
        self, file: ModelFile, data: Any, plan: JointPlan, models: ModelPlan, slots: np.ndarray, frame: np.ndarray
    ) -> None:
        self.file, self._data, self._plan, self.models, self.slots, self._frame = file, data, plan, models, slots, frame
        self._added: dict[int, Values] = {}  # shared with the plan
        self._jointed: set[int] = set()  # bodies
        self.rows = np.full(file.model.njnt, -1)
        self.tendon_rows, self.tendon_routes = np.full((2, file.model.ntendon), -1)

    def _add(self, kind: int, bodies: Any, form: int = JointForm.MODEL, **given: Any) -> int:
        rows = joint_rows(kind, self.slots[list(bodies)], form, **{name: np.array([x]) for name, x in given.items()})
        self._added[row := int(self._plan.add_joints(rows)[0])] = rows
        return row

    def child(self, row: int) -> int:
        return int(self._added[row]["bodies"][0, 1])

    def read(self, row: int, axis: int, *names: str) -> np.ndarray:
        return self._added[row]["drive"][0, axis, list(map(DRIVE_FIELDS.index, names))]

    def write(self, row: int, axes: Any, **values: Any) -> None:
        for name, value in values.items():
            self._added[row]["drive"][0, axes, DRIVE_FIELDS.index(name)] = value

    def _soften(self, row: int, axes: Any, limit: Compliance, friction: Compliance | None = None) -> None:
        """Gives axes the compliance of their limits and of their dry friction, whose impedance is constant."""
        if not self.file.compliant:
            return
        give = damping = 0.0
        if friction is not None:
            (time, direct), (impedance, last) = friction.reference, np.clip(friction.shape[:2].items, 1e-4, 1 - 1e-4)
            give, damping = friction.weight * (1 / impedance - 1), (2 / time if time > 0 else -direct) / last
        explicit, later = _integration(self.file, self._added[row]["kind"][0] == JointKind.TIE)
        self._added[row]["compliance"][0, axes] = list(
            AxisCompliance(limit.pack(), give, damping, explicit, later).pack()
        )

    def _set_passive(self, row: int, axes: Any, stiffness: Any, damping: Any, friction: Any, armature: Any) -> None:
        has = self.file.has
        gains = {"stiffness": stiffness * has("spring"), "damping": damping * has("damper"), "armature": armature}
        self.write(row, axes, **gains, friction=friction * has("frictionloss", "constraint"))

    def _of_actuators(self, target: int, *transmissions: str) -> np.ndarray:
        """Returns the damping and the armature that actuators add to a joint or a tendon."""
        m = self.file.model
        own = among(m.actuator_trntype, "mjtTrn", *transmissions) & (m.actuator_trnid[:, 0] == target)
        squares = m.actuator_gear[m.actuator_outadr[own], 0] ** 2
        return np.array([m.actuator_damping[own] @ squares, m.actuator_armature[own] @ squares])

    def _set_limit(self, row: int, axes: Any, limited: bool, lower: float, upper: float) -> None:
        if limited and self.file.has("limit", "constraint"):
            self.write(row, axes, lower=lower, upper=upper)

    def _in_scene_frame(self, body: int, local: np.ndarray) -> np.ndarray:
        """Moves a pose on MuJoCo's world body into the scene's frame. A pose on any other body stays as it is."""
        return local if body else composed(self._frame, local)

    def _add_joint(self, joint: int, before: np.ndarray, follows: int) -> int:
        m = self.file.model
        kind, body, start = KINDS[m.jnt_type[joint]], m.jnt_bodyid[joint], m.jnt_qposadr[joint]
        scalar, position = kind in (JointKind.HINGE, JointKind.SLIDER), MAIN[kind] * m.qpos0[start]
        own = pose(m.jnt_pos[joint], axis_orientation(m.jnt_axis[joint]) if scalar else pose()[3:])
        # The file's body poses have the joint at its `ref`, whereas the joint frames must coincide at position 0.
        half = position[3] / 2
        reference = pose(position[:3], (np.cos(half), np.sin(half), 0, 0))
        frames = [pose(), pose()] if kind == JointKind.FREE else [composed(before, own, inverted(reference)), own]
        row = self._add(kind, (m.body_parentid[body], body), frames=frames, position=position * scalar, follows=follows)
        dofs, stiffness = m.dof_jntid == joint, m.jnt_stiffness[joint] * (kind != JointKind.FREE)
        damping, armature = self._of_actuators(joint, "JOINT", "JOINTINPARENT")
        passive = m.dof_damping[dofs] + damping, m.dof_frictionloss[dofs], m.dof_armature[dofs] + armature
        self._set_passive(row, MOVING[kind], stiffness, *passive)
        for axis, dof in zip(JointKind.MOVING[kind], np.flatnonzero(dofs), strict=True):
            limit = compliance(
                self.file, m.jnt_solref[joint], m.jnt_solimp[joint], m.jnt_margin[joint], m.dof_invweight0[dof]
            )
            self._soften(row, axis, limit, compliance(self.file, m.dof_solref[dof], m.dof_solimp[dof], 0, limit.weight))
        lower, upper = m.jnt_range[joint]
        self._set_limit(
            row, MAIN[kind], m.jnt_limited[joint] and kind != JointKind.FREE, lower if scalar else -FAR, upper
        )
        if scalar:
            self.write(row, MAIN[kind], rest=m.qpos_spring[start], target=m.qpos0[start])
            if self.file.urdf:
                self.write(row, MAIN[kind], max_speed=min(self.file.urdf.speeds.get(m.joint(joint).name, FAR), FAR))
            if m.jnt_actfrclimited[joint]:
                self.write(
                    row, MAIN[kind], least_force=m.jnt_actfrcrange[joint, 0], most_force=m.jnt_actfrcrange[joint, 1]
                )
        self.rows[joint] = row
        return row

    def add_trees(self) -> None:
        """Adds the joints of the kinematic trees. A lone free body without damping, armature or friction needs none."""
        m = self.file.model
        has_passive_forces = np.unique(
            m.dof_bodyid[(m.dof_damping != 0) | (m.dof_armature != 0) | (m.dof_frictionloss != 0)]
        )
        for body in np.flatnonzero(can_move(m)):
            joints, parent = np.flatnonzero(m.jnt_bodyid == body), m.body_parentid[body]
            before, row = self._in_scene_frame(parent, pose(m.body_pos[body], m.body_quat[body])), -1
            if not len(joints):
                self._add(JointKind.FIXED, (parent, body), frames=[before, pose()])
            elif (
                KINDS[m.jnt_type[joints[0]]] != JointKind.FREE or body in m.body_parentid or body in has_passive_forces
            ):
                for joint in joints.tolist():
                    row, before = self._add_joint(joint, before, row), pose()
            else:
                continue
            self._jointed.add(int(body))

    def _tie(self, bodies: Any) -> list[int]:
        """Adds the tie joints that merge the trees of these bodies into one articulation, and returns their rows."""
        m, moves = self.file.model, can_move(self.file.model)
        trees = {m.body_treeid[body] if m.body_treeid[body] >= 0 else -1 - body: body for body in bodies if moves[body]}
        if not trees:
            return []
        for body in set(trees.values()) - self._jointed:  # a lone free body
            self._add_joint(m.body_jntadr[body], pose(), -1)
            self._jointed.add(body)
        first, *others = trees.values()
        others += {body for body in bodies if m.body_mocapid[body] >= 0}
        return [self._add(JointKind.TIE, (other, first)) for other in others or [first]]

    def _in_scene(self, segments: list[Values], **columns: Any) -> list[Values]:
        return [
            x
            | columns
            | {
                "bodies": self.slots[list(x["bodies"])],
                "frames": list(map(self._in_scene_frame, x["bodies"], x["frames"])),
            }
            for x in segments
        ]

    def add_route(self, segments: list[Values], spring: Any = (0, 0, 0, 0)) -> int:
        """Adds a route and returns its row."""
        m, route = self.file.model, len(self.models.routes)
        bodies = [body for segment in segments for body in segment["bodies"]]
        if len({m.body_rootid[body] for body in bodies if m.body_weldid[body]}) > 1:
            self._tie(bodies)
        lead = next((self.slots[body] for body in bodies if can_move(m)[body]), -1)
        self.models.routes.append({"spring": spring, "body": lead})
        self.models.segments += self._in_scene(segments, route=route, body=lead)
        return route

    def add_tendon(
        self, terms: list[tuple[int, float]], segments: Any = (), curved: int = -1, curve: Any = (0,) * 6
    ) -> int:
        """Adds a length that the articulation solves for, and returns its joint's row, or -1 if it is constant."""
        m = self.file.model
        bodies = m.jnt_bodyid[[joint for joint, _ in terms] + [curved] * (curved >= 0)].tolist()
        if not (ties := self._tie(bodies + [body for segment in segments for body in segment["bodies"]])):
            return -1
        rows = [(self.rows[joint], weight) for joint, weight in terms]
        self._plan.tendons.append(Tendon(ties[0], rows, self.rows[curved] if curved >= 0 else -1, curve))
        self._added[ties[0]]["position"][0, DERIVED] = sum(m.qpos0[m.jnt_qposadr[joint]] * x for joint, x in terms)
        self.models.segments += self._in_scene(segments, tendon=ties[0], body=self.child(ties[0]))
        return ties[0]

    def terms(self, tendon: int, weight: float = 1) -> list[tuple[int, float]]:
        """Returns the joints of a fixed tendon with their coefficients, and nothing for a spatial one."""
        m, wraps = self.file.model, wraps_of(self.file.model, tendon)
        return (
            list(zip(m.wrap_objid[wraps], m.wrap_prm[wraps] * weight, strict=True)) if fixed_tendons(m)[tendon] else []
        )

    def _segments(self, tendon: int, weight: float = 1) -> list[Values]:
        m = self.file.model
        return [] if fixed_tendons(m)[tendon] else tendon_segments(m, self._data, tendon, weight)

    def add_tendons(self) -> None:
        """Adds a route for each spatial tendon, with its spring. Whatever else a tendon has needs a joint."""
        m, file = self.file.model, self.file
        for tendon in np.flatnonzero(simulated_tendons(m)).tolist():
            damping, armature = self._of_actuators(tendon, "TENDON") + (
                m.tendon_damping[tendon],
                m.tendon_armature[tendon],
            )
            gains, segments = (
                [m.tendon_stiffness[tendon], damping, m.tendon_frictionloss[tendon], armature],
                self._segments(tendon),
            )
            if segments:
                spring = gains[0] * file.has("spring"), damping * file.has("damper"), *m.tendon_lengthspring[tendon]
                self.tendon_routes[tendon], gains[:2] = self.add_route(segments, spring), (0, 0)
            if (
                not (any(gains) or m.tendon_limited[tendon])
                or (row := self.add_tendon(self.terms(tendon), segments)) < 0
            ):
                continue
            self.tendon_rows[tendon], weight = row, m.tendon_invweight0[tendon]
            self._set_passive(row, DERIVED, *gains)
            self.write(row, DERIVED, rest=m.tendon_lengthspring[tendon].mean())
            self._set_limit(row, DERIVED, m.tendon_limited[tendon], *m.tendon_range[tendon])
            limit = compliance(
                file, m.tendon_solref_lim[tendon], m.tendon_solimp_lim[tendon], m.tendon_margin[tendon], weight
            )
            self._soften(
                row,
                DERIVED,
                limit,
                compliance(file, m.tendon_solref_fri[tendon], m.tendon_solimp_fri[tendon], 0, weight),
            )

    def _of_equality(self, equality: int, weight: float, scale: float = 1) -> Compliance:
        """Returns the compliance of a row whose violation is measured in units of `scale`."""
        m = self.file.model
        return compliance(
            self.file, m.eq_solref[equality], m.eq_solimp[equality] / (1, 1, scale, 1, 1), 0, weight / scale**2
        )

    def _add_loop_closure(self, equality: int, weld: bool) -> int:
        m = self.file.model
        ids, data = [m.eq_obj1id[equality], m.eq_obj2id[equality]], m.eq_data[equality]
        if member(m.eq_objtype[equality], "mjtObj") == "SITE":
            ids, frames = list(m.site_bodyid[ids]), [pose(m.site_pos[site], m.site_quat[site]) for site in ids]
        else:
            frames = [pose(data[3:6], data[6:10]), pose(data[:3])] if weld else [pose(data[:3]), pose(data[3:6])]
        order = slice(None, None, 1 if can_move(m)[ids[1]] or not ids[0] else -1)
        kind, weights = JointKind.FIXED if weld and data[10] else JointKind.BALL, m.body_invweight0[ids].sum(0)
        row = self._add(
            kind, ids[order], JointForm.IMPULSES, frames=list(map(self._in_scene_frame, ids, frames))[order]
        )
        self._soften(row, slice(TURN), self._of_equality(equality, weights[0]))
        if kind == JointKind.FIXED:  # MuJoCo measures half the angle, times the torque scale
            self._soften(row, slice(TURN, DERIVED), self._of_equality(equality, weights[1], data[10] / 2))
        return row

    def _add_coupling(self, equality: int, of_joints: bool) -> None:
        """Locks one joint or tendon to a polynomial in another, which is linear for a tendon."""
        m, polynomial = self.file.model, self.file.model.eq_data[equality, :5].copy()
        first, second = both = int(m.eq_obj1id[equality]), int(m.eq_obj2id[equality])
        origin = m.qpos0[m.jnt_qposadr[list(both)]] if of_joints else m.tendon_length0[list(both)]
        polynomial[0] += origin[0]
        polynomial[1:] *= second >= 0
        if of_joints:
            row, length = self.add_tendon([(first, 1.0)], (), second, (origin[1], *polynomial)), 0.0
        else:
            parts = [(first, 1.0), (second, -polynomial[1])][: 1 + (second >= 0)]
            terms = [x for part in parts for x in self.terms(*part)]
            segments = [x for part in parts for x in self._segments(*part)]
            row, length = self.add_tendon(terms, segments), polynomial[0] - polynomial[1] * origin[1]
        if row >= 0:
            weights = m.dof_invweight0[m.jnt_dofadr] if of_joints else m.tendon_invweight0
            self.write(row, DERIVED, lower=length, upper=length)
            self._soften(row, DERIVED, self._of_equality(equality, weights[first] + weights[second] * (second >= 0)))

    def add_equalities(self) -> np.ndarray:
        """Adds the equalities, and returns the joint row of each connect and weld, or -1 for the others."""
        m, rows = self.file.model, np.full(self.file.model.neq, -1)
        for equality in np.flatnonzero(simulated_equalities(m) & self.file.has("equality", "constraint")).tolist():
            if (kind := member(m.eq_type[equality], "mjtEq")) in ("CONNECT", "WELD"):
                rows[equality] = self._add_loop_closure(equality, kind == "WELD")
            else:
                self._add_coupling(equality, kind == "JOINT")
        return rows
