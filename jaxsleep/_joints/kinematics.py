"""From the coordinates of articulations to the poses and twists of their links. Arrays start with the axis of the articulations.

A *motion* is a twist whose linear part is that of the articulation's origin, so that motions add along a chain.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._joints.dense import contract, packed, picked, pose_of, times
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    columns,
    compose,
    cross,
    exponential,
    logarithm,
    norm,
    reciprocal,
    rotate,
    rotation_matrix,
    select,
    stacked,
    unit,
    vec,
)
from jaxsleep._state.joints import AXES, DERIVED, JointKind

LAYOUT = "links above ancestry coordinates axes coupling curved curve"


class LinkFrames(NamedTuple):
    """For each node, from the articulation's origin, along the axes of the world."""

    pose: Pose  # of its link
    center: Vec  # m, of that link's mass
    anchor: Vec  # m
    frame: Vec  # (3, 3), the joint's axes


def _across(root: Scalar, base: Pose, frames: tuple[Pose, Pose], position: Vec) -> Pose:
    """From the link before a joint to the one after."""
    first = select(root, base.then(frames[0]), frames[0])
    return first.then(Pose(position[:3], exponential(position[3:]))).then(frames[1].inverted())


def _joined(follows: Scalar, before: Pose, pose: Pose) -> Pose:
    return select(follows, before.then(pose), pose)


def _placed(kind: Scalar, pose: Pose, frame: Pose, center: Vec) -> LinkFrames:
    pose, free = pose._replace(orientation=unit(pose.orientation)), kind == JointKind.FREE
    center, joint = pose.position + rotate(pose.orientation, center), pose.then(frame)
    axes = rotation_matrix(select(free, vec(1.0, 0.0, 0.0, 0.0), joint.orientation)).T
    return LinkFrames(pose, center, select(free, center, joint.position), axes)


def _moved(kind: Scalar, position: Vec, travel: Vec) -> Vec:
    turn = logarithm(compose(exponential(position[3:]), exponential(travel[3:])))
    moved = select(kind == JointKind.BALL, vec(*position[:3], *turn), position + travel)
    return select(kind == JointKind.FREE, 0 * moved, moved)  # its pose is that of its body


def shifted(twist: Vec, lever: Vec) -> Vec:
    """The same motion, with the linear part of the point at this lever."""
    return vec(*twist[:3] + cross(twist[3:], lever), *twist[3:])


def as_motions(twists: Array, centers: Vec) -> Array:
    return stacked(shifted(columns(twists), -centers))


class Skeleton(NamedTuple):
    """The rows of `Trees`, and those of `Joints` for their nodes, with zeros for nodes that they lack."""

    articulation: Any
    joint: Any

    @property
    def dofs(self) -> int:
        return self.articulation.coupling.shape[-1]

    @property
    def dtype(self) -> Any:
        return self.joint.frames.dtype

    @property
    def nodes(self) -> Array:
        """Of the degrees of freedom."""
        return self.articulation.coordinates[:, : self.dofs] // AXES

    def by_node(self, values: Array) -> Array:
        """From (articulation, freedom) to (articulation, node, 6)."""
        articulations, nodes = self.articulation.above.shape
        places = self.articulation.coordinates[:, : self.dofs]
        places = jnp.where(places < 0, nodes * AXES, places)
        table = jnp.zeros((articulations, nodes * AXES), values.dtype).at[arange(articulations)[:, None], places]
        return table.add(values, mode="drop").reshape(articulations, nodes, AXES)[..., :DERIVED]

    def by_dof(self, values: Array) -> Array:
        """The inverse of `by_node`."""
        padded = jnp.pad(values, ((0, 0), (0, 0), (0, 1))).reshape(len(values), -1)
        return picked(padded, self.articulation.coordinates[:, : self.dofs])

    def downwards(self, values: Array) -> Array:
        """For each node, the sum over those that move it."""
        return contract("tkm,tmc->tkc", self.articulation.ancestry.astype(self.dtype), values)

    def upwards(self, values: Array) -> Array:
        """For each node, the sum over those that it moves."""
        return contract("tkm,tkc->tmc", self.articulation.ancestry.astype(self.dtype), values)

    def moved(self, position: Array, travel: Array) -> Array:
        both = (columns(self.by_node(x)) for x in (position, travel))
        return self.by_dof(stacked(fused(_moved, self.joint.kind, *both)))

    def origin(self, bases: Array) -> Array:
        """A point near each articulation, so that float32 works far from the world's. `bases` are the positions of those."""
        on_world = (self.joint.bodies[:, :1, :1] < 0) & (self.joint.kind[:, :1, None] != JointKind.FREE)
        return jnp.where(on_world, self.joint.frames[:, :1, 0, :3], bases[:, :1])

    def placed(self, position: Array, bases: Pose, centers: Array) -> LinkFrames:
        """Each round doubles the length of chain that a pose covers."""
        above, frames = (
            self.articulation.above,
            (pose_of(self.joint.frames[:, :, 0]), pose_of(self.joint.frames[:, :, 1])),
        )
        pose = fused(_across, above < 0, bases, frames, columns(self.by_node(position)))
        for _ in range((above.shape[1] - 1).bit_length()):
            pose = fused(_joined, above >= 0, pose_of(picked(packed(pose), above)), pose)
            above = picked(above + 1, above) - 1
        return fused(_placed, self.joint.kind, pose, frames[1], columns(centers))

    def motions(self, placed: LinkFrames) -> Array:
        """(articulation, freedom, 6), at unit speed."""
        turns = [vec(*cross(placed.anchor, axis), *axis) for axis in placed.frame]
        slides = [vec(*axis, *0 * axis) for axis in placed.frame]
        every = jnp.stack([stacked(x) for x in (*slides, *turns, 0 * turns[0])], 2)
        return picked(every.reshape(len(every), -1, 6), self.articulation.coordinates[:, : self.dofs])

    def own_motions(self, motions: Array, velocity: Array) -> Array:
        """What each node adds to the motion of the one before."""
        owns = self.nodes[:, None] == arange(self.articulation.above.shape[1])[None, :, None]
        return contract("tkn,tnc->tkc", owns.astype(self.dtype), motions * velocity[..., None])

    def twists(self, placed: LinkFrames, own_motions: Array) -> Array:
        return stacked(shifted(columns(self.downwards(own_motions)), placed.center))

    def derived(self, position: Array) -> tuple[Array, Array]:
        """The positions of all coordinates, and the derivative of the derived ones in the others."""
        articulation = self.articulation
        if not articulation.curved.shape[1]:
            return position, articulation.coupling
        origin, a, b, c, d, e = columns(articulation.curve)
        x = picked(position, articulation.curved) - origin
        length = times(articulation.coupling, position) - (a + x * (b + x * (c + x * (d + x * e))))
        slope = b + x * (2 * c + x * (3 * d + x * 4 * e))
        rates = articulation.coupling - select(
            articulation.curved[..., None] == arange(self.dofs)[None, None], slope[..., None], 0.0
        )

        balls = articulation.coordinates[:, self.dofs :] // AXES
        angle = picked(norm(columns(self.by_node(position)[..., 3:])), balls)
        own = (balls[..., None] == self.nodes[:, None]) & (balls >= 0)[..., None]
        tilt = select(own, position[:, None] * reciprocal(angle)[..., None], 0.0)
        return jnp.concatenate([position, length + angle], 1), rates + tilt


def with_derived(rates: Array, values: Array) -> Array:
    """From the speeds of the degrees of freedom, or a like vector, to those of all coordinates."""
    return jnp.concatenate([values, times(rates, values)], 1)


def on_dofs(rates: Array, impulses: Array) -> Array:
    """The transpose of `with_derived`."""
    dofs = rates.shape[-1]
    return impulses[:, :dofs] + contract("txn,tx->tn", rates, impulses[:, dofs:])


def bases_of(above: Array, kind: Array, bodies: Array) -> Array:
    """For the root nodes, the slot whose pose they start from: a floating one's own. Otherwise -1."""
    return jnp.where(above < 0, jnp.where(kind == JointKind.FREE, bodies[..., 1], bodies[..., 0]), -1)
