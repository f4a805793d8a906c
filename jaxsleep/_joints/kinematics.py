"""Computes the poses and twists of links from the coordinates of articulations, by forward kinematics.

The first axis of each array is the articulation. A *motion* is a spatial velocity: a twist whose linear part is taken
at the articulation's origin, so that motions add from parent to child.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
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
    rotate,
    rotation_matrix,
    select,
    stacked,
    unit,
    vec,
)
from jaxsleep._solver.spatial import moved_twist
from jaxsleep._state.joints import AXES, DERIVED, JointKind


class LinkFrames(NamedTuple):
    """Holds the frames of each node, relative to the articulation's origin and along the axes of the world."""

    pose: Pose  # of its link
    center: Vec  # m, of that link's mass
    anchor: Vec  # m
    frame: Vec  # (3, 3), the joint's axes


def _across(root: Scalar, base: Pose, frames: tuple[Pose, Pose], position: Vec) -> Pose:
    """Returns the pose of a joint's child link relative to its parent link, or for a root relative to the origin."""
    first = select(root, base.then(frames[0]), frames[0])
    return first.then(Pose(position[:3], exponential(position[3:]))).then(frames[1].inverted())


def _joined(follows: Scalar, before: Pose, pose: Pose) -> Pose:
    return select(follows, before.then(pose), pose)


def link_frames(kind: Scalar, pose: Pose, frame: Pose, center: Vec) -> LinkFrames:
    pose, free = pose._replace(orientation=unit(pose.orientation)), kind == JointKind.FREE
    center, joint = pose.position + rotate(pose.orientation, center), pose.then(frame)
    axes = rotation_matrix(select(free, vec(1.0, 0.0, 0.0, 0.0), joint.orientation)).T
    return LinkFrames(pose, center, select(free, center, joint.position), axes)


def moved_axes(kind: Scalar, position: Vec, travel: Vec) -> Vec:
    """Advances a node's coordinates by `travel`. A ball joint composes its rotation vectors."""
    turn = logarithm(compose(exponential(position[3:]), exponential(travel[3:])))
    moved = select(kind == JointKind.BALL, vec(*position[:3], *turn), position + travel)
    return select(kind == JointKind.FREE, 0 * moved, moved)  # its pose is that of its body


def as_motions(twists: Array, centers: Vec) -> Array:
    """Converts twists about these centres to motions about the articulation's origin."""
    return stacked(moved_twist(columns(twists), -centers))


class Skeleton(NamedTuple):
    """Holds rows of `Articulations`, and the rows of `Joints` for their nodes, with zeros for unused nodes."""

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
        """Returns the node of each DOF."""
        return self.articulation.coordinates[:, : self.dofs] // AXES

    def by_node(self, values: Array) -> Array:
        """Scatters (articulation, DOF) values to (articulation, node, 6)."""
        articulations, nodes = self.articulation.above.shape
        places = self.articulation.coordinates[:, : self.dofs]
        places = jnp.where(places < 0, nodes * AXES, places)
        table = jnp.zeros((articulations, nodes * AXES), values.dtype).at[arange(articulations)[:, None], places]
        return table.add(values, mode="drop").reshape(articulations, nodes, AXES)[..., :DERIVED]

    def by_dof(self, values: Array) -> Array:
        """Gathers (articulation, node, 6) values to (articulation, DOF), which undoes `by_node`."""
        padded = jnp.pad(values, ((0, 0), (0, 0), (0, 1))).reshape(len(values), -1)
        return picked(padded, self.articulation.coordinates[:, : self.dofs])

    def downwards(self, values: Array) -> Array:
        """Sums values over each node and its ancestors."""
        return contract("tkm,tmc->tkc", self.articulation.ancestry.astype(self.dtype), values)

    def origin(self, bases: Array) -> Array:
        """Returns a point near each articulation, so that float32 works far from the world's origin.

        `bases` are the positions of the bases.
        """
        on_world = (self.joint.bodies[:, :1, :1] < 0) & (self.joint.kind[:, :1, None] != JointKind.FREE)
        return jnp.where(on_world, self.joint.frames[:, :1, 0, :3], bases[:, :1])

    def placed(self, position: Array, bases: Pose, centers: Array) -> LinkFrames:
        """Computes the link frames by pointer jumping: each round doubles the number of joints that a pose spans."""
        above, frames = (
            self.articulation.above,
            (pose_of(self.joint.frames[:, :, 0]), pose_of(self.joint.frames[:, :, 1])),
        )
        pose = fused(_across, above < 0, bases, frames, columns(self.by_node(position)))
        for _ in range((above.shape[1] - 1).bit_length()):
            pose = fused(_joined, above >= 0, pose_of(picked(packed(pose), above)), pose)
            above = picked(above + 1, above) - 1
        return fused(link_frames, self.joint.kind, pose, frames[1], columns(centers))

    def motions(self, placed: LinkFrames) -> Array:
        """Returns the (articulation, DOF, 6) motion subspace, which is the motion of each DOF at unit speed."""
        turns = [vec(*cross(placed.anchor, axis), *axis) for axis in placed.frame]
        slides = [vec(*axis, *0 * axis) for axis in placed.frame]
        every = jnp.stack([stacked(x) for x in (*slides, *turns, 0 * turns[0])], 2)
        return picked(every.reshape(len(every), -1, 6), self.articulation.coordinates[:, : self.dofs])

    def own_motions(self, motions: Array, velocity: Array) -> Array:
        """Returns the motion of each node relative to its parent."""
        owns = self.nodes[:, None] == arange(self.articulation.above.shape[1])[None, :, None]
        return contract("tkn,tnc->tkc", owns.astype(self.dtype), motions * velocity[..., None])

    def twists(self, placed: LinkFrames, own_motions: Array) -> Array:
        """Returns each link's twist about its centre of mass, from the relative motions of the nodes."""
        return stacked(moved_twist(columns(self.downwards(own_motions)), placed.center))

    def derived(self, position: Array) -> tuple[Array, Array]:
        """Returns the positions of all coordinates, and the Jacobian of the derived ones with respect to the DOFs."""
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
        return jnp.concatenate([position, length], 1), rates


def with_derived(rates: Array, values: Array) -> Array:
    """Extends the speeds of the DOFs, or a like vector, to those of all coordinates."""
    return jnp.concatenate([values, times(rates, values)], 1)


def bases_of(above: Array, kind: Array, bodies: Array) -> Array:
    """Returns the slot whose pose each root node starts from, and -1 for other nodes. A floating root uses its own."""
    return jnp.where(above < 0, jnp.where(kind == JointKind.FREE, bodies[..., 1], bodies[..., 0]), -1)


def carriers_of(ancestry: np.ndarray, coordinates: np.ndarray, dofs: int) -> np.ndarray:
    """Computes `Articulations.carriers`. Parents come first, so a node's last moving DOF is the nearest."""
    nodes = coordinates[..., None, :dofs] // AXES
    moves = np.take_along_axis(ancestry, np.maximum(nodes, 0), -1) & (nodes >= 0)
    return np.where(moves, np.arange(dofs, dtype="int32"), np.int32(-1)).max(-1)
