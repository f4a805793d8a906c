"""Decides which parts of a compiled MuJoCo model are simulated, and describes all the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsleep._scene.models.optional import require_mujoco

FILTER_BITS = 15  # of contype and conaffinity
_MOST_NAMES = 3  # that one phrase lists
_SHOWN_GROUPS = 3  # MuJoCo draws the geoms of groups 0 to 2
_GREY = (0.5, 0.5, 0.5, 1)  # a geom of this colour takes that of its material
_READ_OPTIONS = {"timestep", "gravity", "disableflags", "enableflags", "disableactuator"}
_FLUID_OPTIONS = {"density", "viscosity", "wind"}
_READ_FLAGS = {
    *("constraint", "equality", "frictionloss", "limit", "contact", "spring", "damper", "gravity"),
    *("clampctrl", "filterparent", "actuation", "sleep"),
}
# Comparing with this model reveals the settings that differ from MuJoCo's defaults.
_DEFAULTS = '<mujoco><asset><material name="m"/></asset><worldbody><geom size="1"/></worldbody></mujoco>'


def counted(noun: str, count: int) -> list[str]:
    """Returns a phrase such as ["3 sensors"], or no phrase for a count of zero."""
    return [f"{count} {noun}{'s' * (count != 1)}"] if count else []


def named(feature: str, names: Sequence[str | int]) -> list[str]:
    """Returns a phrase such as ["spatial tendons ('a', #1)"], or no phrase for no names. Numbers are unnamed items."""
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(repr(name) if isinstance(name, str) else f"#{name}" for name in distinct[:_MOST_NAMES])
    more = f" and {len(distinct) - _MOST_NAMES} more" if len(distinct) > _MOST_NAMES else ""
    return [f"{feature} ({shown}{more})"] if distinct else []


def _among(values: np.ndarray, enum: str, *members: str) -> np.ndarray:
    """Marks the values that equal one of an enum's members, named without prefix: "HINGE" for mjJNT_HINGE."""
    known = {name.partition("_")[2]: int(value) for name, value in getattr(require_mujoco(), enum).__members__.items()}
    return np.isin(values, [known[member] for member in members])


def _any_per_row(differs: np.ndarray) -> np.ndarray:
    return np.asarray(differs.any(axis=tuple(range(1, differs.ndim))))


def _feature_phrases(m: Any, kind: str, features: dict[str, np.ndarray], where: np.ndarray | bool = True) -> list[str]:
    """Returns a phrase for each feature in use. An element has a feature if its row of that array is not zero."""
    return [
        phrase
        for feature, values in features.items()
        for phrase in named(
            feature, [getattr(m, kind)(i).name or i for i in np.flatnonzero(_any_per_row(values != 0) & where).tolist()]
        )
    ]


def _has_custom_softness(solref: np.ndarray, solimp: np.ndarray, defaults: Any) -> np.ndarray:
    return _any_per_row(solref != defaults.opt.o_solref) | _any_per_row(solimp != defaults.opt.o_solimp)


def simulated_geoms(m: Any) -> np.ndarray:
    """Returns a mask of the geoms that jaxsleep has a shape for, whether or not they collide with anything."""
    solid = _among(m.geom_type, "mjtGeom", "PLANE", "SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX", "MESH")
    return solid | (_among(m.geom_type, "mjtGeom", "HFIELD") & (m.body_treeid[m.geom_bodyid] < 0))


def simulated_tendons(m: Any) -> np.ndarray:
    """Returns a mask of the fixed tendons, which MuJoCo allows only over hinges and sliders."""
    return _among(m.tendon_type, "mjtTendon", "FIXED")


def simulated_equalities(m: Any) -> np.ndarray:
    """Returns a mask of the active connect, weld and joint equalities."""
    return _among(m.eq_type, "mjtEq", "CONNECT", "WELD", "JOINT") & m.eq_active0.astype(bool)


def on_joint(m: Any) -> np.ndarray:
    """Returns a mask of the actuators whose transmission is a joint."""
    return _among(m.actuator_trntype, "mjtTrn", "JOINT", "JOINTINPARENT")  # the same for hinges and sliders


def _reasons_to_omit_actuators(m: Any) -> dict[str, np.ndarray]:
    """Maps each reason to leave an actuator out to a mask of the actuators that it applies to."""
    target, group = m.actuator_trnid[:, 0], m.actuator_group
    direct, on_tendon = on_joint(m), _among(m.actuator_trntype, "mjtTrn", "TENDON")
    on_scalar = np.isin(target, np.flatnonzero(_among(m.jnt_type, "mjtJoint", "HINGE", "SLIDE")))
    on_fixed = np.isin(target, np.flatnonzero(simulated_tendons(m)))
    muscle = _among(m.actuator_gaintype, "mjtGain", "MUSCLE")
    affine = _among(m.actuator_biastype, "mjtBias", "AFFINE")
    linear = _among(m.actuator_gaintype, "mjtGain", "FIXED") & (affine | _among(m.actuator_biastype, "mjtBias", "NONE"))
    return {
        "actuators in disabled groups": np.isin(group, [i for i in range(31) if m.opt.disableactuator >> i & 1]),
        "plugin actuators": m.actuator_plugin >= 0,
        "muscles": muscle,
        "adhesion actuators": _among(m.actuator_trntype, "mjtTrn", "BODY"),
        "actuators on ball or free joints": direct & ~on_scalar,
        "actuators on spatial tendons": on_tendon & ~on_fixed,
        "actuators on sites, slider-cranks or orientations": ~direct & ~on_tendon,
        "actuators with activation dynamics": ~_among(m.actuator_dyntype, "mjtDyn", "NONE") | (m.actuator_actnum > 0),
        "actuators with a varying gain or a nonlinear bias": ~linear,
        "actuators without exactly one control and one force": (m.actuator_ctrlnum != 1) | (m.actuator_outnum != 1),
        "actuators with positive feedback": affine & _any_per_row(m.actuator_biasprm[:, 1:3] > 0),
        "actuators with a delay": m.actuator_delay > 0,
    }


def simulated_actuators(m: Any) -> np.ndarray:
    """Returns a mask of the motors and servos that act on a hinge, a slider or a fixed tendon."""
    return ~np.any(list(_reasons_to_omit_actuators(m).values()), axis=0)


def _options(m: Any, defaults: Any) -> list[str]:
    mujoco = require_mujoco()
    changed = [
        name
        for name in dir(m.opt)
        if not (name.startswith("_") or name in _READ_OPTIONS)
        and not np.array_equal(getattr(m.opt, name), getattr(defaults.opt, name))
    ]
    flags = [
        flag
        for enum, field in ((mujoco.mjtDisableBit, "disableflags"), (mujoco.mjtEnableBit, "enableflags"))
        for name, bit in enum.__members__.items()
        if (flag := name.partition("_")[2].lower()) and flag not in _READ_FLAGS
        if (getattr(m.opt, field) ^ getattr(defaults.opt, field)) & int(bit)
    ]
    groups = {
        "fluid forces": [name for name in changed if name in _FLUID_OPTIONS],
        "options": [name for name in changed if name not in _FLUID_OPTIONS],
        "flags": flags,
    }
    return [f"{group} ({', '.join(names)})" for group, names in groups.items() if names]


def _geoms(m: Any, defaults: Any) -> list[str]:
    kept, terrain = simulated_geoms(m), _among(m.geom_type, "mjtGeom", "HFIELD")
    filters = m.geom_contype | m.geom_conaffinity
    left_out = {
        "SDF geoms": ~kept & ~terrain,
        "height fields on moving bodies": ~kept & terrain,
        "fluid shapes of geoms": m.geom_fluid[:, 0],
    }
    contact = {
        f"contype and conaffinity bits above {FILTER_BITS - 1} of geoms": filters >> FILTER_BITS,
        "torsional and rolling friction of geoms": m.geom_condim > 3,
        "priority of geoms": m.geom_priority,
        "margin of geoms": m.geom_margin,
        "gap of geoms": m.geom_gap,
        "solref and solimp of geoms": _has_custom_softness(m.geom_solref, m.geom_solimp, defaults),
        "surface velocity of geoms": m.geom_surfacevel,
        "adhesion of geoms": m.geom_adhesion,
    }
    return _feature_phrases(m, "geom", left_out) + _feature_phrases(m, "geom", contact, kept & (filters != 0))


def _joints(m: Any, defaults: Any) -> list[str]:
    def of_dofs(mask: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(m.njnt), m.dof_jntid[mask])

    kept, direct, target = simulated_actuators(m), on_joint(m), m.actuator_trnid[:, 0]
    shared = np.bincount(target[kept & direct], minlength=m.njnt) > 1
    for tendon in target[kept & ~direct]:
        shared[m.wrap_objid[m.tendon_adr[tendon] :][: m.tendon_num[tendon]]] = True
    limited = m.jnt_limited.astype(bool)
    soft_friction = of_dofs((m.dof_frictionloss > 0) & _has_custom_softness(m.dof_solref, m.dof_solimp, defaults))
    features = {
        "stiffness of free joints": _among(m.jnt_type, "mjtJoint", "FREE") & (m.jnt_stiffness != 0),
        "nonlinear stiffness of joints": m.jnt_stiffnesspoly,
        "nonlinear damping of joints": of_dofs(_any_per_row(m.dof_dampingpoly != 0)),
        "plastic springs of joints": m.jnt_plasticadr >= 0,
        "margin of joints": limited & (m.jnt_margin != 0),
        "solref and solimp of joints": limited & _has_custom_softness(m.jnt_solref, m.jnt_solimp, defaults)
        | soft_friction,
        "actuatorfrcrange of joints that a tendon or several actuators drive": shared & (m.jnt_actfrclimited != 0),
        "actuatorgravcomp of joints": m.jnt_actgravcomp,
    }
    return _feature_phrases(m, "joint", features)


def _tendons(m: Any, defaults: Any) -> list[str]:
    kept, limited, (shortest, longest) = simulated_tendons(m), m.tendon_limited.astype(bool), m.tendon_lengthspring.T
    soft_limit = limited & _has_custom_softness(m.tendon_solref_lim, m.tendon_solimp_lim, defaults)
    soft_friction = (m.tendon_frictionloss > 0) & _has_custom_softness(
        m.tendon_solref_fri, m.tendon_solimp_fri, defaults
    )
    features = {
        "spring dead bands of tendons": (m.tendon_stiffness != 0) & (shortest != longest),
        "nonlinear stiffness of tendons": m.tendon_stiffnesspoly,
        "nonlinear damping of tendons": m.tendon_dampingpoly,
        "plastic springs of tendons": m.tendon_plasticadr >= 0,
        "margin of tendons": limited & (m.tendon_margin != 0),
        "solref and solimp of tendons": soft_limit | soft_friction,
        "actuatorfrcrange of tendons": m.tendon_actfrclimited,
    }
    return _feature_phrases(m, "tendon", {"spatial tendons": ~kept}) + _feature_phrases(m, "tendon", features, kept)


def _equalities(m: Any, defaults: Any) -> list[str]:
    kept, active, on_tendons = simulated_equalities(m), m.eq_active0.astype(bool), _among(m.eq_type, "mjtEq", "TENDON")
    scaled = _among(m.eq_type, "mjtEq", "WELD") & ~np.isin(m.eq_data[:, 10], (0, 1))
    features = {
        "inactive equalities": ~active,
        "tendon equalities": active & on_tendons,
        "flex equalities": active & ~kept & ~on_tendons,
        "solref and solimp of equalities": kept & _has_custom_softness(m.eq_solref, m.eq_solimp, defaults),
        "torquescale of welds": kept & scaled,
    }
    return _feature_phrases(m, "equality", features)


def _actuators(m: Any) -> list[str]:
    phrases, kept = [], np.ones(m.nactuator, bool)
    for reason, mask in _reasons_to_omit_actuators(m).items():  # each actuator is listed under its first reason only
        phrases += _feature_phrases(m, "actuator", {reason: mask}, kept)
        kept &= ~mask
    features = {
        "damping of actuators": (m.actuator_damping != 0) | _any_per_row(m.actuator_dampingpoly != 0),
        "armature of actuators": m.actuator_armature,
        "control history of actuators": m.actuator_history[:, 0],
    }
    return phrases + _feature_phrases(m, "actuator", features, kept)


def geom_colours(m: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the RGBA colour of each geom, and a mask of the geoms that MuJoCo draws."""
    colours = m.geom_rgba.copy()
    inherits = (m.geom_matid >= 0) & ~_any_per_row(colours != _GREY)
    colours[inherits] = m.mat_rgba[m.geom_matid[inherits]]
    return colours, (m.geom_group < _SHOWN_GROUPS) & (colours[:, 3] > 0)


def _appearance(m: Any, defaults: Any) -> list[str]:
    colours, shown = geom_colours(m)
    shown &= m.geom_bodyid > 0  # each geom of the world is a body of its own
    painted = np.unique(np.column_stack([m.geom_bodyid, colours])[shown], axis=0)[:, 0].astype(int)
    fields = ("emission", "specular", "shininess", "reflectance", "metallic", "roughness")
    finish = np.column_stack([getattr(m, f"mat_{field}") != getattr(defaults, f"mat_{field}") for field in fields])
    return [
        *_feature_phrases(m, "body", {"several colours on one body": np.bincount(painted, minlength=m.nbody) > 1}),
        *_feature_phrases(m, "material", {"gloss and glow of materials": finish}),
        *(["<visual> settings"] if repr(m.vis) != repr(defaults.vis) else []),
    ]


def unsupported(m: Any) -> list[str]:
    """Returns a phrase for each feature of a `mujoco.MjModel` that is not simulated, those affecting motion first."""
    defaults = require_mujoco().MjModel.from_xml_string(_DEFAULTS)
    counts = {
        "explicit contact pair": m.npair,
        "flex object": m.nflex,
        "plugin": m.nplugin,
        "sensor": m.nsensor,
        "camera": m.ncam,
        "light": m.nlight,
        "texture": m.ntex,
        "skin": m.nskin,
        "custom field": m.nnumeric + m.ntext + m.ntuple,
    }
    has_user_data = m.nuserdata or any(getattr(m, name) for name in dir(m) if name.startswith("nuser_"))
    return [
        *_actuators(m),
        *_tendons(m, defaults),
        *_equalities(m, defaults),
        *_joints(m, defaults),
        *_geoms(m, defaults),
        *_options(m, defaults),
        *_feature_phrases(
            m, "key", {"activations in keyframes": m.key_act, "plastic state in keyframes": m.key_plastic}
        ),
        *(phrase for noun, count in counts.items() for phrase in counted(noun, count)),
        *(["user data"] if has_user_data else []),
        *_appearance(m, defaults),
    ]
