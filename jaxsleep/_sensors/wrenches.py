"""Sums what equalities and spatial tendons exert on each body, as (body, 6) wrenches about the model's origin."""

import jax.numpy as jnp
from jax import Array

from jaxsleep._edits.joints.articulations import gathered, rows_at
from jaxsleep._joints.dense import pose_of
from jaxsleep._runtime.access import add, put, take
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import Pose, clip, columns, cross, select, stacked, vec
from jaxsleep._scene.models.controls import route_stretches, segment_stretches
from jaxsleep._sensors.scope import SensorScope
from jaxsleep._state.actuation import SegmentKind


def _ids(scope: SensorScope, slots: Array) -> Array:
    """Returns MuJoCo's ids of these bodies, and that of the world for any that is not the model's."""
    blank = jnp.zeros(len(scope.state.bodies.alive), "int32")
    return gathered(put(blank, rows_at(jnp.asarray(scope.slots)), arange(scope.m.nbody)), slots)


def equality_wrenches(scope: SensorScope) -> Array:
    """Sums the reactions of the joints that act through impulses."""
    state, sums = scope.state, jnp.zeros((scope.m.nbody, 6), scope.state.dt.dtype)
    if state.multibody is None or not state.multibody.chains.closed.size:
        return sums
    joints, poses = scope.probe.after.multibody.joints, (state.bodies.position, state.bodies.orientation)
    child = Pose(*(columns(gathered(x, joints.bodies[:, 1])) for x in poses))
    anchor, reaction = scope.frame.inside(child.then(pose_of(joints.frames[:, 1])).position), columns(joints.reaction)
    force, torque = scope.inward(reaction[:3]), scope.inward(reaction[3:])
    acts, ends = joints.alive & (joints.articulation < 0), _ids(scope, joints.bodies)
    wrench = stacked(select(acts, vec(*force, *torque + cross(anchor, force)), 0.0))
    return add(add(sums, ends[:, 1], wrench), ends[:, 0], -wrench)


def _segment_forces(scope: SensorScope) -> Array:
    """Returns the force with which each segment lengthens, from its route or from its row in an articulation."""
    state, segments = scope.state, scope.state.segments
    forces = jnp.zeros(len(segments.kind), state.dt.dtype)
    if state.routes is not None:
        (stiffness, damping, *slack), (length, speed) = columns(state.routes.spring), columns(route_stretches(state))
        along = -stiffness * (length - clip(length, *slack)) - damping * speed
        if scope.model.actuators:
            route, gear = (x[scope.model._layout.actuators] for x in (state.actuators.route, state.actuators.gear))
            along = add(along, rows_at(route), scope.actuators.force * gear)
        forces += gathered(along, segments.route)
    if state.multibody is not None and (tendons := (table := state.multibody.articulations).coupling.shape[1]):
        rows = take(table.axes[:, -tendons:], gathered(state.multibody.links.articulation, segments.body))
        axis = jnp.where(arange(tendons)[None] == segments.tendon[:, None], rows, -1).max(1)
        forces += gathered(scope.probe.after.multibody.axes.warm[:, :3].sum(1), axis)
    return forces


def tendon_wrenches(scope: SensorScope) -> Array:
    """Sums the pulls of spatial tendons. As in MuJoCo, other transmissions count as part of the joints."""
    segments, sums = scope.state.segments, jnp.zeros((scope.m.nbody, 6), scope.state.dt.dtype)
    if segments is None:
        return sums
    forces = jnp.where(segments.kind < SegmentKind.OFFSET, _segment_forces(scope), 0)
    for side, pull in enumerate(segment_stretches(scope.state).pulls):
        sums = add(sums, _ids(scope, segments.bodies[:, side]), stacked(pull * forces))
    force, torque = scope.inward(columns(sums[:, :3])), scope.inward(columns(sums[:, 3:]))
    return stacked(vec(*force, *torque + cross(scope.centers[0], force)))
