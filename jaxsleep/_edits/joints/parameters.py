"""Turns the keywords of joints into checked rows, and writes them into the drives of their axes."""

from typing import Any

import numpy as np

from jaxsleep._base.constants import FAR
from jaxsleep._base.rules import NOT_NEGATIVE, VECTOR, Rule
from jaxsleep._joints.types import Motor
from jaxsleep._runtime.math import any_of
from jaxsleep._state.arguments import RULES, Reader, Values, is_traced, namespace, suggestion
from jaxsleep._state.joints import AXES, DERIVED, DRIVE_FIELDS, TURN, JointKind

_GAINS = "stiffness", "damping", "friction", "armature", "motor_stiffness", "motor_damping", "max_force", "max_speed"
SCALARS = "position", "velocity", "target", "target_velocity", "force", "rest"  # of a joint with one axis
VECTORS = {"rotation": "position", "spin": "velocity", "target_rotation": "target", "target_spin": "target_velocity"}
VECTORS["torque"] = "force"  # what a ball joint has instead
_RULES = dict.fromkeys(_GAINS, NOT_NEGATIVE) | dict.fromkeys(SCALARS, Rule()) | dict.fromkeys(VECTORS, VECTOR)
_RULES |= dict.fromkeys(("rotation", "target_rotation"), RULES["orientation"])
_RULES["limits"] = Rule((2,), "(lower, upper), with the lower one first", lambda x: x[..., 0] <= x[..., 1])

MOVING = np.array([[axis in axes for axis in range(AXES)] for axes in JointKind.MOVING])
MAIN = np.array(JointKind.MAIN)[:, None] == np.arange(AXES)


def blank_drives(kind: np.ndarray) -> np.ndarray:
    """Returns (joint, axis, Drive) rows in which nothing acts, and the axes that each kind lacks are locked."""
    reach = np.where(MOVING[kind] | (np.arange(AXES) == DERIVED) | (kind == JointKind.DISTANCE)[:, None], FAR, 0)
    values: Values = {"lower": -reach, "upper": reach, "least_force": -FAR, "most_force": FAR, "max_speed": FAR}
    return np.stack([np.broadcast_to(values.get(name, 0.0), reach.shape) for name in DRIVE_FIELDS], -1)


def read_joint(reader: Reader, keywords: Values) -> Values:
    """Checks the keywords of joints, and returns a row of each for every joint.

    A `motor` is expanded into its gains.
    """
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if (motor := keywords.pop("motor", None)) is not None:
        if not isinstance(motor, Motor):
            raise TypeError(
                f"motor of {reader.describe(0)} must be a Motor, such as Motor(stiffness=100), got {motor!r}"
            )
        keywords = {
            "motor_stiffness": motor.stiffness,
            "motor_damping": motor.damping,
            "max_force": motor.max_force,
        } | keywords
    given = {}
    for name, value in keywords.items():
        if name not in _RULES:
            raise TypeError(
                f"unknown keyword {name!r} for {reader.describe(0)}.{suggestion(name, (*_RULES, 'motor', 'wake'))}"
            )
        if name in ("limits", "max_force", "max_speed"):  # these may be infinite
            value = reader.floats(name, value).clip(-FAR, FAR)
        given[name] = reader.numbers(name, value, _RULES[name])
    return given


def _inapplicable(given: Values, kind: Any) -> dict[str, Any]:
    """Returns, for each keyword, a mask of the joints whose kind has no use for it."""
    fixed, ball = kind == JointKind.FIXED, kind == JointKind.BALL
    return {name: ~ball if name in VECTORS else fixed | ball if name in SCALARS else fixed for name in given}


def require_applicable(reader: Reader, given: Values, kind: Any) -> None:
    """Raises if a keyword does not apply to a joint's kind, unless the kinds are traced."""
    for name, wrong in ({} if is_traced(kind) else _inapplicable(given, kind)).items():
        if (wrong := wrong & ~np.asarray(reader.skipped)).any():
            row, instead = int(wrong.argmax()), {one: other for other, one in VECTORS.items()}
            remedy = f" Use {instead[name]}." if kind[row] == JointKind.BALL and name in instead else ""
            remedy = f" Use {VECTORS[name]}." if name in VECTORS and kind[row] != JointKind.FIXED else remedy
            raise ValueError(f"{reader.describe(row)} is a {JointKind.NAMES[kind[row]]}, so it has no {name}.{remedy}")


def wrong_values(xp: Any, given: Values, kind: Any) -> Any:
    """Returns a mask of the rows that would have been refused, had they not been traced."""
    wrong = [kind < 0, *_inapplicable(given, kind).values()]
    for name, rows in given.items():
        holds = _RULES[name].holds
        wrong.append(~(xp.isfinite(rows).all(tuple(range(1, rows.ndim))) & (holds(rows) if holds else True)))
    return any_of(wrong)


def by_axis(given: Values, kind: Any) -> dict[str, tuple[Any, Any]]:
    """Returns a (joint, axis) mask and the values to write, for each drive column, position and velocity that is given.

    Rotations must already be rotation vectors.
    """
    xp = namespace(given, kind)
    moving, main, writes = xp.asarray(MOVING)[kind], xp.asarray(MAIN)[kind], dict[str, tuple[Any, Any]]()
    for name, rows in given.items():
        if name in VECTORS:
            writes[VECTORS[name]] = moving, xp.pad(rows, ((0, 0), (TURN, 1)))
        elif name == "limits":  # no angle is below zero
            lower = xp.where((kind == JointKind.BALL) & (rows[:, 0] <= 0), -FAR, rows[:, 0])
            writes |= {"lower": (main, lower[:, None]), "upper": (main, rows[:, 1:])}
        elif name == "max_force":
            writes |= {"least_force": (moving, -rows[:, None]), "most_force": (moving, rows[:, None])}
        else:
            writes[name] = moving, rows[:, None]
    return writes


def with_writes(drives: Any, writes: dict[str, tuple[Any, Any]]) -> Any:
    """Returns the drives with the writes from `by_axis` applied."""
    xp = namespace(drives, writes)
    return xp.stack(
        [xp.where(*writes[n], drives[..., i]) if n in writes else drives[..., i] for i, n in enumerate(DRIVE_FIELDS)],
        -1,
    )
