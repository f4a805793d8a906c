"""Adds the actuators of a compiled model to a scene's plan."""

import math

import numpy as np

from jaxsleep._base.constants import FAR
from jaxsleep._scene.models.enums import among, member
from jaxsleep._scene.models.joints import KINDS, JointImporter
from jaxsleep._scene.models.routes import transmission_segments
from jaxsleep._scene.models.unsupported import acting_actuators, fixed_tendons, on_scalar_joint
from jaxsleep._state.actuation import Dynamics, Response, SegmentKind
from jaxsleep._state.arguments import Values
from jaxsleep._state.joints import AXES, DERIVED, JointKind

_DYNAMICS = {"INTEGRATOR": Dynamics.INTEGRATOR, "FILTER": Dynamics.FILTER, "FILTEREXACT": Dynamics.EXACT_FILTER}
_DYNAMICS |= {"MUSCLE": Dynamics.MUSCLE}
_RESPONSES = {"AFFINE": Response.AFFINE, "MUSCLE": Response.MUSCLE}


def _parameters(importer: JointImporter, actuator: int, control_range: np.ndarray) -> Values:
    m = importer.file.model
    output, unlimited = m.actuator_outadr[actuator], (-FAR, FAR)
    kinds = [_DYNAMICS.get(member(m.actuator_dyntype[actuator], "mjtDyn"), Dynamics.NONE)]
    kinds += [_RESPONSES.get(member(m.actuator_gaintype[actuator], "mjtGain"), Response.PLAIN)]
    kinds += [_RESPONSES.get(member(m.actuator_biastype[actuator], "mjtBias"), Response.PLAIN)]
    forces = m.actuator_forcerange[actuator] if m.actuator_forcelimited[actuator] else unlimited
    return {
        "control": np.clip(0, *control_range),
        "gain": m.actuator_gainprm[actuator],
        "bias": m.actuator_biasprm[actuator],
        "timing": m.actuator_dynprm[actuator, :3],
        "kinds": kinds,
        "early": m.actuator_actearly[actuator],
        "ranges": [forces, m.actuator_actrange[actuator] if m.actuator_actlimited[actuator] else unlimited],
        "muscle": [*m.actuator_lengthrange[output], m.actuator_acc0[output]],
    }


def _as_motor(importer: JointImporter, own: Values, joint: int, axis: int) -> Values:
    """Makes an actuator the motor of an axis. Only one whose force is linear in its control needs no work in a step."""
    gear, allowed = own["gear"], importer.read(joint, axis, "least_force", "most_force")
    forces = np.where(
        np.abs(own["ranges"][0]) < FAR, gear * np.array(own["ranges"][0]), np.sign(gear) * np.array([-FAR, FAR])
    )
    importer.write(joint, axis, **dict(zip(("least_force", "most_force"), np.sort(forces).clip(*allowed), strict=True)))
    stepped = (
        own["kinds"][0] != Dynamics.NONE or own["kinds"][1] != Response.PLAIN or own["kinds"][2] == Response.MUSCLE
    )
    bias = own["bias"][:3] * (own["kinds"][2] == Response.AFFINE)
    force, (stiffness, damping) = (
        gear * (own["gain"][0] * own["control"] * (not stepped) + bias[0]),
        -bias[1:] * gear**2,
    )
    column, gain = (
        ("target", stiffness) if stiffness else ("target_velocity", damping) if damping else ("feed_forward", 1)
    )
    importer.write(joint, axis, motor_stiffness=stiffness, motor_damping=damping, **{"target": 0, column: force / gain})
    return own | {"axis": joint * AXES + axis, "body": importer.child(joint), "stepped": stepped}


def add_actuators(importer: JointImporter, control_ranges: np.ndarray) -> list[Values]:
    """Returns their rows. The first on a joint or a fixed tendon is its motor, and any other gets its own tendon."""
    m, rows, driven = importer.file.model, [], set()
    acting, direct, on_tendon = acting_actuators(m), on_scalar_joint(m), among(m.actuator_trntype, "mjtTrn", "TENDON")
    for actuator, target in enumerate(m.actuator_trnid[:, 0].tolist()):
        own = _parameters(importer, actuator, control_ranges[m.actuator_ctrladr[actuator]])
        gear = m.actuator_gear[m.actuator_outadr[actuator]]
        if not acting[actuator]:
            rows.append(own)
        elif direct[actuator] or (on_tendon[actuator] and fixed_tendons(m)[target]):
            joint = importer.rows[target] if direct[actuator] else importer.tendon_rows[target]
            axis = JointKind.MAIN[KINDS[m.jnt_type[target]]] if direct[actuator] else DERIVED
            if joint < 0 or joint in driven:
                terms = [(target, 1.0)] if direct[actuator] else importer.terms(target)
                joint, axis = importer.add_tendon(terms), DERIVED
            driven.add(joint)
            rows.append(_as_motor(importer, own | {"gear": gear[0]}, joint, axis))
        elif member(m.actuator_trntype[actuator], "mjtTrn") == "BODY":
            rows.append(own | {"gear": 1, "adheres": True, "body": importer.slots[target], "stepped": True})
        else:
            segments = [] if on_tendon[actuator] else transmission_segments(m, actuator, gear)
            route = importer.tendon_routes[target] if on_tendon[actuator] else importer.add_route(segments)
            turns = [x["gear"] for x in segments if x["kind"] == SegmentKind.OFFSET and not x["gear"][:3].any()]
            own |= {"gear": gear[0] if on_tendon[actuator] else 1, "period": 2 * math.pi * np.linalg.norm(turns)}
            rows.append(own | {"route": route, "body": importer.models.routes[route]["body"], "stepped": True})
    return rows
