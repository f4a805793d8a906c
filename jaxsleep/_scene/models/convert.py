"""Adds a compiled model to a scene."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsleep._scene.joints.arguments import unit_rows
from jaxsleep._scene.joints.plan import JointPlan, Naming
from jaxsleep._scene.models.bodies import add_bodies
from jaxsleep._scene.models.file import ModelFile
from jaxsleep._scene.models.joints import KINDS, JointImporter
from jaxsleep._scene.models.model import CoordinateLayout, JointAddresses, Keyframe, Keyframes, Model
from jaxsleep._scene.models.poses import composed, pose
from jaxsleep._state.arguments import RULES, Reader, check_concrete
from jaxsleep._state.handles import Body, Joint, Site
from jaxsleep._state.joints import AXES, JointKind


def _claim_names(noun: str, taken: dict[str, int], rows: np.ndarray, names: list[str | None]) -> None:
    for row, name in zip(rows.tolist(), names, strict=True):
        Naming(noun, taken, row, name if row >= 0 else None).claim(1)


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
        {name or i: Keyframe._make([*(x[i].copy() for x in tables), float(m.key_time[i])]) for i, name in names}
    )


def _converted(file: ModelFile, add_body: Callable[..., Any], plan: JointPlan, frame: np.ndarray, prefix: str) -> Model:
    m, slots = file.model, add_bodies(file, add_body, plan, frame, prefix)
    ranges = np.where(m.actuator_ctrllimited[:, None], m.actuator_ctrlrange, [-np.inf, np.inf])
    importer = JointImporter(file, plan, slots, frame)
    importer.add_trees()
    importer.add_tendons()
    equalities, controls, kinds = importer.add_equalities(), importer.add_actuators(ranges), KINDS[m.jnt_type]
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
    layout = CoordinateLayout(
        frame, (m.nq, m.nv, m.nu), scalar, *others, controls, int(slots.max()) + 1, plan.joint_count
    )
    handles = Body.first(slots), Joint.first(joints), Site.first(sites), Joint.first(equalities)
    return Model(*handles, tuple(file.names("actuator", m.nactuator, prefix)), ranges, _keyframes(file), layout)


def convert(
    file: ModelFile, add_body: Callable[..., Any], plan: JointPlan, position: Any, orientation: Any, prefix: str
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
        return _converted(file, add_body, plan, pose(place, unit_rows(rotation)), prefix)
    except ValueError as error:
        remedy = ". Give each model its own prefix." if "already taken" in str(error) else ""
        raise ValueError(f"cannot load {file.path!r}: {error}{remedy}") from error
