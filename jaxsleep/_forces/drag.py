"""Computes the forces of a fluid by MuJoCo's two models, in the frame of a box or an ellipsoid."""

import math
from typing import Any

from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    cross,
    dot,
    least,
    maximum,
    most,
    norm,
    ratio,
    root,
    rotate,
    select,
    total,
    unit,
    unrotate,
    vec,
)

_OTHERS = (1, 2), (2, 0), (0, 1)


def _on_box(size: Vec, velocity: Vec, spin: Vec) -> Vec:
    """Returns the quadratic drag, per unit density."""
    areas = Vec(2 * size[j] * size[k] for j, k in _OTHERS)
    moments = Vec(0.5 * x * (size[j] ** 4 + size[k] ** 4) for x, (j, k) in zip(size, _OTHERS, strict=True))
    return -vec(*areas * abs(velocity) * velocity, *moments * abs(spin) * spin)


def _on_ellipsoid(size: Vec, own: Vec, velocity: Vec, spin: Vec) -> Vec:
    """Returns the drag, the lift and the force of the added mass, per unit density."""
    (blunt, slender, angular, kutta, magnus), momentum, turning = own[1:6], own[6:9] * velocity, own[9:12] * spin
    longest, direction = most(size), unit(velocity)
    middle = total(size) - longest - least(size)
    # The area of its shadow along the velocity, and the normal of the section that casts it.
    sections = Vec(ratio(size[j] * size[k], longest * middle) ** 2 for j, k in _OTHERS)
    normal, largest = sections * direction, math.pi * longest * middle
    area = largest * ratio(norm(normal), root(dot(normal, direction)))
    circulation = cross(unit(normal), velocity) * (kutta * area * dot(unit(normal), direction))
    force = cross(momentum, spin) + cross(circulation, velocity)
    force = force + cross(spin, velocity) * (magnus * 4 / 3 * math.pi * size[0] * size[1] * size[2])
    force = force - velocity * (norm(velocity) * (blunt * area + slender * (largest - area)))
    swept = Vec(8 / 15 * math.pi * x * maximum(size[j], size[k]) ** 4 for x, (j, k) in zip(size, _OTHERS, strict=True))
    moments = swept * (angular - slender) + 8 / 15 * math.pi * middle * longest**4 * slender
    scale = most(moments)
    resistance = scale * norm(spin * moments * ratio(1.0, scale, 1e-30))
    return vec(*force, *cross(momentum, velocity) + cross(turning, spin) - spin * resistance)


def drag_wrench(drag: Any, body: Any) -> Vec:
    """Returns the wrench of a row of `Drags` about its body's centre of mass, in the world frame."""
    orientation, (density, viscosity), wind = unit(body.orientation), drag.fluid[:2], drag.fluid[2:]
    frame = Pose(rotate(orientation, -body.center_of_mass), orientation).then(Pose(drag.frame[:3], drag.frame[3:]))
    swing = cross(body.angular_velocity, frame.position)
    velocity, spin = (unrotate(frame.orientation, x) for x in (body.velocity + swing - wind, body.angular_velocity))
    ellipsoid = _on_ellipsoid(drag.size, drag.ellipsoid, velocity, spin)
    radius: Scalar = total(drag.size) / 3
    viscous = vec(*velocity * (6 * radius), *spin * (8 * radius**3)) * (-math.pi * viscosity)
    own = select(drag.ellipsoid[0] > 0, ellipsoid, _on_box(drag.size, velocity, spin)) * density + viscous
    force, torque = (rotate(frame.orientation, own[i : i + 3]) for i in (0, 3))
    # The joint has damped the velocity of the centre already, so this adds what the origin's differs by.
    lever = rotate(orientation, -body.center_of_mass)
    swing = cross(body.angular_velocity, lever) * -drag.origin_damping
    torque = torque + cross(frame.position, force) + cross(lever, swing - body.velocity * drag.origin_damping)
    return vec(*force + swing, *torque)
