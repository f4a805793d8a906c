"""Reads MuJoCo's enumerations by the names of their members, without the prefix: "HINGE" for mjJNT_HINGE."""

import functools
from typing import Any

import numpy as np

from jaxsleep._scene.models.optional import require_mujoco


@functools.cache
def _values(enum: str) -> dict[str, int]:
    return {name.partition("_")[2]: int(x) for name, x in getattr(require_mujoco(), enum).__members__.items()}


def among(values: Any, enum: str, *members: str) -> np.ndarray:
    """Marks the values that equal one of these members."""
    return np.isin(values, [_values(enum)[member] for member in members])


def member(value: Any, enum: str) -> str:
    return next(name for name, x in _values(enum).items() if x == value)


def has_flags(m: Any, *flags: str) -> bool:
    """Returns whether a model has all of these flags enabled."""
    off, on = _values("mjtDisableBit"), _values("mjtEnableBit")
    return all(
        not m.opt.disableflags & off[name] if name in off else m.opt.enableflags & on[name]
        for name in map(str.upper, flags)
    )
