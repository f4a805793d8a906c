"""Divides a compiled model's spatial tendons, and the transmissions that are no scalar joints, into segments."""

from typing import Any

import numpy as np

from jaxsleep._scene.models.enums import member
from jaxsleep._scene.models.poses import pose
from jaxsleep._scene.models.unsupported import wraps_of
from jaxsleep._state.actuation import SegmentKind
from jaxsleep._state.arguments import Values

Frame = tuple[int, np.ndarray]  # one of MuJoCo's bodies, and a pose on it
_WORLD: Frame = 0, pose()


def _site(m: Any, site: int) -> Frame:
    return int(m.site_bodyid[site]), pose(m.site_pos[site], m.site_quat[site])


def _segment(kind: int, *frames: Frame, **columns: Any) -> Values:
    bodies, poses = zip(*frames, *[_WORLD] * (4 - len(frames)), strict=True)
    return {"kind": kind, "bodies": bodies, "frames": poses} | columns


def tendon_segments(m: Any, data: Any, tendon: int, weight: float = 1) -> list[Values]:
    """Returns the segments of a spatial tendon, with MuJoCo's bodies. `data` holds the model's first pose."""
    segments, last, wrap, divisor, wraps = [], None, None, 1.0, wraps_of(m, tendon)
    for kind, item, number in zip(m.wrap_type[wraps], m.wrap_objid[wraps], m.wrap_prm[wraps], strict=True):
        if (name := member(kind, "mjtWrap")) == "PULLEY":
            last, divisor = None, number
        elif name != "SITE":
            wrap = name, item, round(number)
        else:
            if last is not None and wrap is None:
                segments.append(_segment(SegmentKind.STRAIGHT, last, _WORLD, _site(m, item), weight=weight / divisor))
            elif last is not None and wrap is not None:
                (name, geom, side), radius = wrap, m.geom_size[wrap[1], 0]
                inside = np.linalg.norm(data.site_xpos[side] - data.geom_xpos[geom]) < radius
                around = int(m.geom_bodyid[geom]), pose(m.geom_pos[geom], m.geom_quat[geom])
                frames = last, around, _site(m, item), _site(m, side) if side >= 0 else _WORLD
                own = {"gear": (radius, 0, 0, 0, 0, 0), "side": (side >= 0) * (-1 if inside else 1)}
                segments.append(_segment(getattr(SegmentKind, name), *frames, **own, weight=weight / divisor))
            last, wrap = _site(m, item), None
    return segments


def _common_ancestor(m: Any, a: int, b: int) -> int:
    while a != b:
        a, b = min(a, b), m.body_parentid[max(a, b)]
    return int(a)


def transmission_segments(m: Any, actuator: int, gear: np.ndarray) -> list[Values]:
    """Returns the segments of a transmission by a site, a slider-crank, a ball joint or a free joint."""
    kind, (target, other) = member(m.actuator_trntype[actuator], "mjtTrn"), m.actuator_trnid[actuator]
    if kind == "SLIDERCRANK":
        rod = np.r_[m.actuator_cranklength[actuator], np.zeros(5)]
        return [_segment(SegmentKind.CRANK, _site(m, other), _WORLD, _site(m, target), gear=rod, weight=gear[0])]
    if kind == "SITE" and other < 0:
        return [_segment(SegmentKind.THRUST, _WORLD, _WORLD, *[_site(m, target)] * 2, gear=gear)]
    if kind == "SITE":
        own, base = _site(m, target), _site(m, other)
        return [
            _segment(SegmentKind.OFFSET, base, (_common_ancestor(m, own[0], base[0]), pose()), own, base, gear=gear)
        ]
    body = int(m.jnt_bodyid[target])
    child, parent = (body, pose()), (int(m.body_parentid[body]), pose(m.body_pos[body], m.body_quat[body]))
    if member(m.jnt_type[target], "mjtJoint") == "BALL":
        axes = child if kind == "JOINT" else parent
        return [_segment(SegmentKind.OFFSET, parent, _WORLD, child, axes, gear=np.r_[0, 0, 0, gear[:3]])]
    parts = (_WORLD, np.r_[gear[:3], 0, 0, 0]), (child if kind == "JOINT" else _WORLD, np.r_[0, 0, 0, gear[3:]])
    return [_segment(SegmentKind.THRUST, _WORLD, _WORLD, child, axes, gear=own) for axes, own in parts if own.any()]
