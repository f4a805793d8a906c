"""Adds the joints, tendons, equalities and actuators of a compiled model to a scene's plan."""

import itertools
from typing import Any

import numpy as np

from jaxsleep._base.constants import FAR
from jaxsleep._edits.joints.parameters import MAIN, MOVING
from jaxsleep._scene.joints.arguments import axis_orientation
from jaxsleep._scene.joints.plan import JointForm, JointPlan, Tendon, joint_rows
from jaxsleep._scene.models.bodies import can_move
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.model import ControlMap
from jaxsleep._scene.models.optional import require_mujoco
from jaxsleep._scene.models.poses import composed, inverted, pose
from jaxsleep._scene.models.unsupported import on_joint, simulated_actuators, simulated_equalities, simulated_tendons
from jaxsleep._state.joints import AXES, DERIVED, DRIVE_FIELDS, JointKind

KINDS = np.array([JointKind.FREE, JointKind.BALL, JointKind.SLIDER, JointKind.HINGE])  # indexed by `mjtJoint`


class JointImporter:
    """Translates a model's joints, tendons, equalities and actuators into rows of a plan.

    `add_trees` must be called first, because the other methods refer to the rows that it adds.
    """

    def __init__(self, file: ModelFile, plan: JointPlan, slots: np.ndarray, frame: np.ndarray) -> None:
        self._file, self._plan, self._slots, self._frame = file, plan, slots, frame
        self._drives: dict[int, np.ndarray] = {}  # (axis, drive field), shared with the plan
        self.rows = np.full(file.model.njnt, -1)

    def _add(self, kind: int, bodies: Any, form: int = JointForm.MODEL, **given: Any) -> int:
        rows = joint_rows(kind, self._slots[list(bodies)], form, **{name: np.array([x]) for name, x in given.items()})
        row = int(self._plan.add_joints(rows)[0])
        self._drives[row] = rows["drive"][0]
        return row

    def _write(self, row: int, axes: Any, **values: Any) -> None:
        for name, value in values.items():
            self._drives[row][axes, DRIVE_FIELDS.index(name)] = value

    def _set_passive(self, row: int, axes: Any, stiffness: Any, damping: Any, friction: Any, armature: Any) -> None:
        has = self._file.has
        gains = {"stiffness": stiffness * has("spring"), "damping": damping * has("damper"), "armature": armature}
        self._write(row, axes, **gains, friction=friction * has("frictionloss", "constraint"))

    def _set_limit(self, row: int, axes: Any, limited: bool, lower: float, upper: float) -> None:
        if limited and self._file.has("limit", "constraint"):
            self._write(row, axes, lower=lower, upper=upper)

    def _in_scene_frame(self, body: int, local: np.ndarray) -> np.ndarray:
        """Moves a pose on MuJoCo's world body into the scene's frame. A pose on any other body stays as it is."""
        return local if body else composed(self._frame, local)

    def _add_joint(self, joint: int, before: np.ndarray, follows: int) -> int:
        m = self._file.model
        kind, body, start = KINDS[m.jnt_type[joint]], m.jnt_bodyid[joint], m.jnt_qposadr[joint]
        scalar, position = kind in (JointKind.HINGE, JointKind.SLIDER), MAIN[kind] * m.qpos0[start]
        own = pose(m.jnt_pos[joint], axis_orientation(m.jnt_axis[joint]) if scalar else pose()[3:])
        # The file's body poses have the joint at its `ref`, whereas the joint frames must coincide at position 0.
        half = position[3] / 2
        reference = pose(position[:3], (np.cos(half), np.sin(half), 0, 0))
        frames = [pose(), pose()] if kind == JointKind.FREE else [composed(before, own, inverted(reference)), own]
        row = self._add(kind, (m.body_parentid[body], body), frames=frames, position=position * scalar, follows=follows)
        dofs, stiffness = m.dof_jntid == joint, m.jnt_stiffness[joint] * (kind != JointKind.FREE)
        self._set_passive(
            row, MOVING[kind], stiffness, m.dof_damping[dofs], m.dof_frictionloss[dofs], m.dof_armature[dofs]
        )
        lower, upper = m.jnt_range[joint]
        self._set_limit(
            row, MAIN[kind], m.jnt_limited[joint] and kind != JointKind.FREE, lower if scalar else -FAR, upper
        )
        if scalar:
            self._write(row, MAIN[kind], rest=m.qpos_spring[start], target=m.qpos0[start])
            if m.jnt_actfrclimited[joint]:
                self._write(
                    row, MAIN[kind], least_force=m.jnt_actfrcrange[joint, 0], most_force=m.jnt_actfrcrange[joint, 1]
                )
        self.rows[joint] = row
        return row

    def add_trees(self) -> None:
        """Adds the joints of the kinematic trees. A lone free body without damping, armature or friction needs none."""
        m = self._file.model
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

    def _add_tendon(self, terms: list[tuple[int, float]], curved: int = -1, curve: Any = (0,) * 6) -> int:
        """Adds a tendon and returns its row. Tie joints merge all the bodies that it spans into one articulation."""
        bodies = self._file.model.jnt_bodyid[[joint for joint, _ in terms] + [curved] * (curved >= 0)]
        ties = [self._add(JointKind.TIE, pair) for pair in list(itertools.pairwise(bodies)) or [bodies[[0, 0]]]]
        rows = [(self.rows[joint], weight) for joint, weight in terms]
        self._plan.tendons.append(Tendon(ties[0], rows, self.rows[curved] if curved >= 0 else -1, curve))
        return ties[0]

    def _terms(self, tendon: int) -> list[tuple[int, float]]:
        m = self._file.model
        wraps = range(m.tendon_adr[tendon], m.tendon_adr[tendon] + m.tendon_num[tendon])
        return [(m.wrap_objid[wrap], m.wrap_prm[wrap]) for wrap in wraps]

    def add_tendons(self) -> None:
        """Adds the fixed tendons that have a spring, damping, friction, armature or a limit."""
        m = self._file.model
        gains = np.stack([m.tendon_stiffness, m.tendon_damping, m.tendon_frictionloss, m.tendon_armature], 1)
        for tendon in np.flatnonzero(simulated_tendons(m) & (gains.any(1) | (m.tendon_limited != 0))).tolist():
            row = self._add_tendon(self._terms(tendon))
            self._set_passive(row, DERIVED, *gains[tendon])
            self._write(row, DERIVED, rest=m.tendon_lengthspring[tendon].mean())
            self._set_limit(row, DERIVED, m.tendon_limited[tendon], *m.tendon_range[tendon])

    def _add_loop_closure(self, equality: int, weld: bool) -> int:
        m = self._file.model
        ids, data = [m.eq_obj1id[equality], m.eq_obj2id[equality]], m.eq_data[equality]
        if m.eq_objtype[equality] == int(require_mujoco().mjtObj.mjOBJ_SITE):
            ids, frames = list(m.site_bodyid[ids]), [pose(m.site_pos[site], m.site_quat[site]) for site in ids]
        else:
            frames = [pose(data[3:6], data[6:10]), pose(data[:3])] if weld else [pose(data[:3]), pose(data[3:6])]
        order = slice(None, None, 1 if can_move(m)[ids[1]] or not ids[0] else -1)
        kind = JointKind.FIXED if weld and data[10] else JointKind.BALL
        return self._add(
            kind, ids[order], JointForm.IMPULSES, frames=list(map(self._in_scene_frame, ids, frames))[order]
        )

    def add_equalities(self) -> np.ndarray:
        """Adds the equalities, and returns the joint row of each connect and weld, or -1 for the others."""
        m, types, rows = self._file.model, require_mujoco().mjtEq, np.full(self._file.model.neq, -1)
        for equality in np.flatnonzero(simulated_equalities(m) & self._file.has("equality", "constraint")).tolist():
            if m.eq_type[equality] != int(types.mjEQ_JOINT):
                rows[equality] = self._add_loop_closure(equality, m.eq_type[equality] == int(types.mjEQ_WELD))
                continue
            first, second = int(m.eq_obj1id[equality]), int(m.eq_obj2id[equality])
            origin, polynomial = m.qpos0[m.jnt_qposadr[[first, second]]], m.eq_data[equality, :5].copy()
            polynomial[0] += origin[0]
            polynomial[1:] *= second >= 0
            self._write(self._add_tendon([(first, 1.0)], second, (origin[1], *polynomial)), DERIVED, lower=0, upper=0)
        return rows

    def add_actuators(self, ranges: np.ndarray) -> ControlMap:
        """Adds the actuators. The first on a joint becomes that joint's motor, and any other gets its own tendon."""
        m, controls, driven, direct = self._file.model, [], set(), on_joint(self._file.model)
        for actuator in np.flatnonzero(simulated_actuators(m) & self._file.has("actuation")):
            target, entry = m.actuator_trnid[actuator, 0], m.actuator_ctrladr[actuator]
            if direct[actuator] and target not in driven:
                row, axis = self.rows[target], JointKind.MAIN[KINDS[m.jnt_type[target]]]
                driven.add(target)
            else:
                row, axis = self._add_tendon([(target, 1.0)] if direct[actuator] else self._terms(target)), DERIVED
            gear = m.actuator_gear[m.actuator_outadr[actuator], 0]
            bias = m.actuator_biasprm[actuator, :3] * (m.actuator_biastype[actuator] != 0)
            stiffness, damping = -bias[1:] * gear**2
            column, gain = (
                ("target", stiffness) if stiffness else ("target_velocity", damping) if damping else ("feed_forward", 1)
            )
            scale, offset = gear * np.array([m.actuator_gainprm[actuator, 0], bias[0]]) / gain
            bounds = ranges[entry] if self._file.has("clampctrl") else np.array([-np.inf, np.inf])
            values = {"target": 0, column: scale * np.clip(0, *bounds) + offset}
            if m.actuator_forcelimited[actuator]:
                allowed = self._drives[row][axis, [DRIVE_FIELDS.index("least_force"), DRIVE_FIELDS.index("most_force")]]
                values["least_force"], values["most_force"] = np.sort(gear * m.actuator_forcerange[actuator]).clip(
                    *allowed
                )
            self._write(row, axis, motor_stiffness=stiffness, motor_damping=damping, **values)
            controls.append((entry, row * AXES + axis, DRIVE_FIELDS.index(column), scale, offset, *bounds))
        table = np.array(controls, float).reshape(-1, 7)
        return ControlMap(*table[:, :3].astype("int32").T, *table[:, 3:5].T, table[:, 5:])  # type: ignore[call-arg]
