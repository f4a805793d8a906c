"""Adds a compiled model to a scene."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsleep._scene.joints.arguments import unit_rows
from jaxsleep._scene.joints.plan import JointPlan, Naming
from jaxsleep._scene.models.actuators import add_actuators
from jaxsleep._scene.models.appearance import add_appearance
from jaxsleep._scene.models.bodies import add_bodies
from jaxsleep._scene.models.contacts import add_contacts
from jaxsleep._scene.models.drags import drag_rows
from jaxsleep._scene.models.enums import member
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.joints import KINDS, JointImporter
from jaxsleep._scene.models.model import CoordinateLayout, JointAddresses, Keyframe, Keyframes, Model
from jaxsleep._scene.models.optional import require_mujoco
from jaxsleep._scene.models.plan import ModelPlan
from jaxsleep._scene.models.poses import composed, pose
from jaxsleep._state.arguments import RULES, Reader, check_concrete
from jaxsleep._state.handles import Body, Joint, Part, Site
from jaxsleep._state.joints import AXES, JointKind


def _claim_names(noun: str, taken: dict[str, int], rows: np.ndarray, names: list[str | None]) -> None:
    for row, name in zip(rows.tolist(), names, strict=True):
        Naming(noun, taken, row, name if row >= 0 else None).claim(1)


def _activations(m: Any, act: np.ndarray) -> np.ndarray:
    """Spreads MuJoCo's `act` to one number for each actuator."""
    return np.r_[act, 0][m.actuator_actadr]


def _keyframes(file: ModelFile) -> Keyframes:
    m = file.model
    tables = (
        m.key_qpos,
        m.key_qvel,
        m.key_ctrl,
        m.key_mpos.reshape(m.nkey, m.nmocap, 3),
        m.key_mquat.reshape(m.nkey, m.nmocap, 4),
    )
    names = enumerate(file.names("key", m.nkey, ""))
    return Keyframes(
        {
            name or i: Keyframe._make(
                [*(x[i].copy() for x in tables), float(m.key_time[i]), _activations(m, m.key_act[i])]
            )
            for i, name in names
        }
    )


def _note_settings(file: ModelFile, models: ModelPlan, slots: np.ndarray, joints: int) -> None:
    """Notes what a compliant model asks of the solver. Four substeps stand in for the stages of Runge-Kutta."""
    options = file.model.opt
    if file.compliant:
        stages = 4 if member(options.integrator, "mjtIntegrator") == "RK4" else 1
        models.longest_substep = min(models.longest_substep, options.timestep / stages)
        models.elliptic |= member(options.cone, "mjtCone") == "ELLIPTIC"
        models.compliant_slots += slots[1:].tolist()
        models.compliant_joints += joints


def _converted(
    file: ModelFile, add_body: Callable[..., Any], plan: JointPlan, models: ModelPlan, frame: np.ndarray, prefix: str
) -> Model:
    m, mujoco, first_joint, first_actuator = file.model, require_mujoco(), plan.joint_count, len(models.actuators)
    mujoco.mj_kinematics(m, data := mujoco.MjData(m))
    placed = add_bodies(file, data, add_body, plan, frame, prefix)
    slots, ranges = placed.slots, np.where(m.actuator_ctrllimited[:, None], m.actuator_ctrlrange, [-np.inf, np.inf])
    clamps = np.where(file.has("clampctrl"), ranges, [-np.inf, np.inf])
    importer = JointImporter(file, data, plan, models, slots, frame)
    importer.add_trees()
    importer.add_tendons()
    equalities, actuators, kinds = importer.add_equalities(), add_actuators(importer, clamps), KINDS[m.jnt_type]
    models.actuators += actuators
    models.drags += drag_rows(file, slots, frame)
    add_contacts(file, models, placed.parts)
    add_appearance(file, models, placed, frame)
    _note_settings(file, models, slots, plan.joint_count - first_joint)
    labels = file.names("geom", m.ngeom, prefix)
    models.geom_names = {name: x for geom, x in placed.parts.items() if (name := labels[geom])} | models.geom_names

    joints, names = np.where(kinds == JointKind.FREE, -1, importer.rows), file.names("joint", m.njnt, prefix)
    _claim_names("joint", plan.joint_names, joints, names)
    _claim_names(
        "joint",
        plan.joint_names,
        equalities,
        [None if x in names else x for x in file.names("equality", m.neq, prefix)],
    )

    poses = [
        composed(pose() if body else frame, pose(*own))
        for body, *own in zip(m.site_bodyid, m.site_pos, m.site_quat, strict=True)
    ]
    sites = plan.add_sites(slots[m.site_bodyid], np.reshape(poses, (-1, 7)))
    _claim_names("site", plan.site_names, sites, file.names("site", m.nsite, prefix))

    def addresses(rows: np.ndarray, *wanted: int) -> JointAddresses:
        return JointAddresses(*(x[np.isin(kinds, wanted)].astype("int32") for x in (rows, m.jnt_qposadr, m.jnt_dofadr)))

    scalar = addresses(joints * AXES + np.array(JointKind.MAIN)[kinds], JointKind.HINGE, JointKind.SLIDER)
    others = addresses(joints, JointKind.BALL), addresses(slots[m.jnt_bodyid], JointKind.FREE)
    motors = [(i, row["axis"]) for i, row in enumerate(actuators) if "axis" in row and not row["stepped"]]
    layout = CoordinateLayout(
        frame,
        (m.nq, m.nv, m.nu),
        scalar,
        *others,
        actuators=slice(first_actuator, len(models.actuators)) if actuators else slice(0, 0),
        controls=m.actuator_ctrladr.copy(),
        clamps=clamps[m.actuator_ctrladr],
        motors=np.array(motors, "int32").reshape(-1, 2),
        tendons=np.c_[importer.tendon_rows, importer.tendon_routes],
        slots=int(slots.max()) + 1,
        joints=plan.joint_count,
    )
    parts = (placed.parts.get(geom, (-1, 0)) for geom in range(m.ngeom))
    return Model(
        *(Body.first(slots), Joint.first(joints), Site.first(sites), Joint.first(equalities)),
        geoms=tuple(Part(Body.first(slot), number) for slot, number in parts),
        actuators=tuple(file.names("actuator", m.nactuator, prefix)),
        sensors=tuple(file.names("sensor", m.nsensor, prefix)),
        qpos0=m.qpos0.copy(),
        joint_range=m.jnt_range.copy(),
        control_range=ranges,
        keyframes=_keyframes(file),
        _layout=layout,
        _file=file._replace(urdf=None),
    )


def convert(
    file: ModelFile,
    add_body: Callable[..., Any],
    plan: JointPlan,
    models: ModelPlan,
    position: Any,
    orientation: Any,
    prefix: str,
) -> Model:
    """Adds the file's contents to a scene, with its world frame at the given pose, and returns their handles."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    check_concrete("add_model", (position, orientation), "Move its base with set_body instead.")
    reader = Reader(np.float64, (), lambda _: "the model")
    place, rotation = (
        reader.numbers(name, x, RULES[name])[0] for name, x in (("position", position), ("orientation", orientation))
    )
    try:
        return _converted(file, add_body, plan, models, pose(place, unit_rows(rotation)), prefix)
    except ValueError as error:
        remedy = ". Give each model its own prefix." if "already taken" in str(error) else ""
        raise ValueError(f"cannot load {file.title}: {error}{remedy}") from error
