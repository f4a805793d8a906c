"""Finds the features of a compiled MuJoCo model that change its motion and are not simulated."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsleep._scene.models.enums import among, has_flags

FILTER_BITS = 15  # of contype and conaffinity
_MOST_NAMES = 3  # that one phrase lists

# What `ignore=` takes, and what each name stands for.
FEATURES = {
    "flex": "flex objects",
    "plugins": "plugins",
    "sdf": "SDF geoms",
    "moving_height_fields": "height fields on bodies with joints",
    "filter_bits": f"contype and conaffinity bits above {FILTER_BITS - 1} of geoms",
    "surface_velocity": "the surface velocity of geoms",
    "geom_adhesion": "the passive adhesion of geoms and pairs",
    "anisotropic_friction": "the anisotropic friction of rigid contacts, in pairs",
    "solreffriction": "the solreffriction of pairs",
    "free_joint_springs": "the stiffness of free joints",
    "free_joint_armature": "armature and dry friction away from the centre of mass, in free joints",
    "nonlinear_springs": "polynomial stiffness and damping",
    "plastic_springs": "plastic springs",
    "dead_bands": "the dead bands of fixed tendons' springs",
    "shared_force_ranges": "the actuatorfrcrange of tendons, and of joints that more than their own motor acts on",
    "wrapping_chains": "tendons around spools or several geoms in a row",
    "capstan_friction": "the capstan friction of tendons",
    "curved_tendon_equalities": "nonlinear equalities between tendons",
    "actuator_types": "DC motors, PID, orientation and user-defined actuators",
    "actuator_delays": "the delays of actuators",
    "sensor_types": "sensors of cameras, distances between geoms, tactile, plugin, user-defined and delayed ones",
}


def counted(noun: str, count: int) -> list[str]:
    """Returns a phrase such as ["3 sensors"], or no phrase for a count of zero."""
    return [f"{count} {noun}{'s' * (count != 1)}"] if count else []


def named(feature: str, names: Sequence[str | int]) -> list[str]:
    """Returns a phrase such as ["flex objects ('a', #1)"], or no phrase for no names. Numbers are unnamed items."""
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(repr(name) if isinstance(name, str) else f"#{name}" for name in distinct[:_MOST_NAMES])
    more = f" and {len(distinct) - _MOST_NAMES} more" if len(distinct) > _MOST_NAMES else ""
    return [f"{feature} ({shown}{more})"] if distinct else []


def _rows(values: np.ndarray) -> np.ndarray:
    """Marks the rows that are not all zero."""
    return np.asarray((values != 0).any(axis=tuple(range(1, values.ndim))))


def simulated_geoms(m: Any) -> np.ndarray:
    """Marks the geoms that jaxsleep has a shape for, whether or not they collide with anything."""
    solid = among(m.geom_type, "mjtGeom", "PLANE", "SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX", "MESH")
    return solid | (among(m.geom_type, "mjtGeom", "HFIELD") & (m.body_treeid[m.geom_bodyid] < 0))


def colliding_geoms(m: Any) -> np.ndarray:
    """Marks the geoms that a filter or an explicit pair lets touch something."""
    return ((m.geom_contype | m.geom_conaffinity) != 0) | np.isin(np.arange(m.ngeom), [m.pair_geom1, m.pair_geom2])


def fixed_tendons(m: Any) -> np.ndarray:
    return among(m.tendon_type, "mjtTendon", "FIXED")


def wraps_of(m: Any, tendon: int) -> slice:
    return slice(m.tendon_adr[tendon], m.tendon_adr[tendon] + m.tendon_num[tendon])


def simulated_tendons(m: Any) -> np.ndarray:
    """Marks the fixed tendons, and those whose spheres and cylinders each lie between two sites."""
    geoms = among(m.wrap_type, "mjtWrap", "SPHERE", "CYLINDER")
    chained = among(m.wrap_type, "mjtWrap", "SPOOL") | (geoms & np.roll(geoms, 1))
    return np.array([not chained[wraps_of(m, tendon)].any() for tendon in range(m.ntendon)], bool)


def _curved_between_tendons(m: Any) -> np.ndarray:
    return among(m.eq_type, "mjtEq", "TENDON") & (m.eq_obj2id >= 0) & _rows(m.eq_data[:, 2:5])


def simulated_equalities(m: Any) -> np.ndarray:
    """Marks the active connect, weld, joint and tendon equalities."""
    lacking = np.flatnonzero(~simulated_tendons(m))
    on_lacking = among(m.eq_type, "mjtEq", "TENDON") & (np.isin(m.eq_obj1id, lacking) | np.isin(m.eq_obj2id, lacking))
    known = among(m.eq_type, "mjtEq", "CONNECT", "WELD", "JOINT", "TENDON")
    return known & m.eq_active0.astype(bool) & ~_curved_between_tendons(m) & ~on_lacking


def on_scalar_joint(m: Any) -> np.ndarray:
    """Marks the actuators whose transmission is a hinge or a slider."""
    scalar = np.flatnonzero(among(m.jnt_type, "mjtJoint", "HINGE", "SLIDE"))
    return among(m.actuator_trntype, "mjtTrn", "JOINT", "JOINTINPARENT") & np.isin(m.actuator_trnid[:, 0], scalar)


def _of_known_type(m: Any) -> np.ndarray:
    known = among(m.actuator_dyntype, "mjtDyn", "NONE", "INTEGRATOR", "FILTER", "FILTEREXACT", "MUSCLE")
    known &= among(m.actuator_gaintype, "mjtGain", "FIXED", "AFFINE", "MUSCLE")
    known &= among(m.actuator_biastype, "mjtBias", "NONE", "AFFINE", "MUSCLE")
    return known & ~among(m.actuator_trntype, "mjtTrn", "SO3") & (m.actuator_ctrlnum == 1) & (m.actuator_outnum == 1)


def acting_actuators(m: Any) -> np.ndarray:
    """Marks the actuators that are simulated and not turned off."""
    off = np.isin(m.actuator_group, [i for i in range(31) if m.opt.disableactuator >> i & 1])
    off |= among(m.actuator_trntype, "mjtTrn", "TENDON") & np.isin(
        m.actuator_trnid[:, 0], np.flatnonzero(~simulated_tendons(m))
    )
    return _of_known_type(m) & (m.actuator_plugin < 0) & ~off & has_flags(m, "actuation")


def simulated_sensors(m: Any) -> np.ndarray:
    lacking = "CAMPROJECTION", "GEOMDIST", "GEOMNORMAL", "GEOMFROMTO", "TACTILE", "PLUGIN", "USER"
    by_camera = among(m.sensor_type, "mjtSensor", "RANGEFINDER") & among(m.sensor_objtype, "mjtObj", "CAMERA")
    late = (m.sensor_delay > 0) | (m.sensor_interval[:, 0] > 0)
    return ~among(m.sensor_type, "mjtSensor", *lacking) & ~by_camera & ~late


def _needs_high_bits(m: Any) -> np.ndarray:
    """Marks the geoms that would pair differently without their high bits."""
    words, kinds = np.unique(np.c_[m.geom_contype, m.geom_conaffinity], axis=0, return_inverse=True)
    meets = words[:, :1] & words[:, 1]
    meets |= meets.T
    return ((meets != 0) & (meets % 2**FILTER_BITS == 0)).any(1)[kinds.ravel()] if m.ngeom else np.zeros(0, bool)


def _shares_force_range(m: Any) -> np.ndarray:
    acting, direct, target = acting_actuators(m), on_scalar_joint(m), m.actuator_trnid[:, 0]
    shared, on_tendon = (
        np.bincount(target[acting & direct], minlength=m.njnt) > 1,
        among(m.actuator_trntype, "mjtTrn", "TENDON"),
    )
    for tendon in target[acting & on_tendon & np.isin(target, np.flatnonzero(fixed_tendons(m)))]:
        shared[m.wrap_objid[wraps_of(m, tendon)]] = True
    return (shared | (m.jnt_actgravcomp != 0)) & (m.jnt_actfrclimited != 0)


def _elements(m: Any, compliant: bool) -> list[tuple[str, str, np.ndarray]]:
    """Lists each feature with a kind of element, and with an array whose row is not zero if that element has it."""

    def of_dofs(values: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(m.njnt), m.dof_jntid[_rows(values)])

    solid, free = colliding_geoms(m) & has_flags(m, "contact", "constraint"), among(m.jnt_type, "mjtJoint", "FREE")
    offset = free & (np.linalg.norm(m.body_ipos[m.jnt_bodyid], axis=1) > 1e-3)
    heavy = (m.dof_armature > 0.01 * m.body_subtreemass[m.dof_bodyid]) | (m.dof_frictionloss > 0)
    lacking, terrain = solid & ~simulated_geoms(m), among(m.geom_type, "mjtGeom", "HFIELD")
    capstan = np.array([m.wrap_capstan[wraps_of(m, tendon)].any() for tendon in range(m.ntendon)], bool)
    return [
        ("plugins", "body", m.body_plugin >= 0),
        ("plugins", "actuator", m.actuator_plugin >= 0),
        ("sdf", "geom", lacking & ~terrain),
        ("moving_height_fields", "geom", lacking & terrain),
        ("filter_bits", "geom", solid & _needs_high_bits(m)),
        ("surface_velocity", "geom", solid & _rows(m.geom_surfacevel)),
        ("geom_adhesion", "geom", solid & _rows(m.geom_adhesion)),
        ("geom_adhesion", "pair", m.pair_adhesion),
        (
            "anisotropic_friction",
            "pair",
            (m.pair_friction[:, 0] != m.pair_friction[:, 1]) & (m.pair_dim > 1) & (not compliant),
        ),
        ("solreffriction", "pair", _rows(m.pair_solreffriction) & (compliant and m.opt.cone != 0)),
        ("free_joint_springs", "joint", free & (m.jnt_stiffness != 0)),
        ("free_joint_armature", "joint", offset & of_dofs(heavy)),
        ("nonlinear_springs", "joint", _rows(m.jnt_stiffnesspoly) | of_dofs(m.dof_dampingpoly)),
        ("nonlinear_springs", "tendon", _rows(m.tendon_stiffnesspoly) | _rows(m.tendon_dampingpoly)),
        ("nonlinear_springs", "actuator", m.actuator_dampingpoly),
        ("plastic_springs", "joint", m.jnt_plasticadr >= 0),
        ("plastic_springs", "tendon", m.tendon_plasticadr >= 0),
        ("dead_bands", "tendon", fixed_tendons(m) * m.tendon_stiffness * np.ptp(m.tendon_lengthspring, axis=1)),
        ("shared_force_ranges", "joint", _shares_force_range(m)),
        ("shared_force_ranges", "tendon", m.tendon_actfrclimited),
        ("wrapping_chains", "tendon", ~simulated_tendons(m)),
        ("capstan_friction", "tendon", capstan),
        ("curved_tendon_equalities", "equality", _curved_between_tendons(m) & m.eq_active0.astype(bool)),
        ("actuator_types", "actuator", ~_of_known_type(m) & (m.actuator_plugin < 0)),
        ("actuator_delays", "actuator", m.actuator_delay),
        ("sensor_types", "sensor", ~simulated_sensors(m)),
    ]


def unsupported(m: Any, compliant: bool = True) -> dict[str, str]:
    """Returns a phrase for each of the `FEATURES` that a `mujoco.MjModel` has, which names its first elements."""
    found: dict[str, list[str | int]] = {"flex": list(range(m.nflex))}
    for feature, kind, values in _elements(m, compliant):
        found.setdefault(feature, []).extend(
            getattr(m, kind)(i).name or i for i in np.flatnonzero(_rows(values)).tolist()
        )
    return {feature: phrase for feature, names in found.items() for phrase in named(FEATURES[feature], names)}
