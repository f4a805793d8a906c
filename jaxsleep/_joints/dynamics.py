"""Evaluates the link Jacobians, joint-space inertia and bias forces of articulations at one pose."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._joints.dense import contract, picked
from jaxsleep._joints.kinematics import LinkFrames, Skeleton, shifted
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    columns,
    cross,
    rotated_tensor,
    rotation_matrix,
    select,
    stacked,
    symmetric,
    vec,
)
from jaxsleep._state.joints import JointKind


class Inertia(NamedTuple):
    """Holds the spatial inertia of a link about its centre of mass."""

    mass: Scalar  # kg
    tensor: Vec  # kg m², symmetric, about the centre of mass, along the axes of the world

    @classmethod
    def of(cls, orientation: Vec, mass: Scalar, inertia: Vec) -> "Inertia":
        return cls(mass, rotated_tensor(rotation_matrix(orientation), symmetric(inertia * mass)))

    def times(self, twist: Vec) -> Vec:
        """Returns the linear and angular momentum for a twist about the centre of mass."""
        return vec(*twist[:3] * self.mass, *symmetric(self.tensor) @ twist[3:])


def _acceleration(free: Scalar, motion: Vec, own: Vec, base: Vec, pivot: Vec) -> Vec:
    """Returns the velocity-product acceleration that a node adds to its links while no DOF changes its speed.

    A base turns about its `pivot`.
    """
    mover = shifted(select(free, own, base), pivot)
    linear = cross(motion[3:], own[:3]) + cross(motion[:3], own[3:]) - cross(mover[3:], mover[:3])
    return vec(*linear, *cross(motion[3:], own[3:]))


def _wrench(inertia: Inertia, center: Vec, motion: Vec, acceleration: Vec) -> Vec:
    """Returns the wrench about a link's centre of mass that gives it this spatial acceleration."""
    # Newton–Euler: f = m (a + ω × v), and τ = I ω̇ + ω × I ω.
    twist, rate = shifted(motion, center), shifted(acceleration, center)
    wrench = inertia.times(vec(*rate[:3] + cross(twist[3:], twist[:3]), *rate[3:]))
    return vec(*wrench[:3], *wrench[3:] + cross(twist[3:], inertia.times(twist)[3:]))


def twists_of(jacobian: Array, velocity: Array) -> Array:
    """Maps the speeds of the DOFs to the twists of the links, J q̇."""
    return contract("tckn,tn->tkc", jacobian, velocity)


def forces_of(jacobian: Array, wrenches: Array) -> Array:
    """Maps wrenches on the links to generalised forces, Jᵀ f."""
    return contract("tckn,tkc->tn", jacobian, wrenches)


class Dynamics(NamedTuple):
    """Holds the inertias and Jacobians of the links at one pose."""

    skeleton: Skeleton
    placed: LinkFrames
    inertia: Inertia
    motions: Array  # (articulation, DOF, 6), the motion subspace
    jacobian: Array  # (articulation, 6, node, DOF), to the twists of the links

    @classmethod
    def of(cls, skeleton: Skeleton, placed: LinkFrames, mass: Array, inertia: Array) -> "Dynamics":
        motions = skeleton.motions(placed)
        moves = picked(skeleton.articulation.ancestry.swapaxes(1, 2), skeleton.nodes).swapaxes(1, 2)
        entries = shifted(columns(motions[:, None]), Vec(x[..., None] for x in placed.center))
        jacobian = jnp.stack([select(moves, x, 0.0) for x in entries], 1)
        return cls(
            skeleton, placed, fused(Inertia.of, placed.pose.orientation, mass, columns(inertia)), motions, jacobian
        )

    def mass_matrix(self) -> Array:
        """Computes the joint-space inertia, Σ Jᵀ I J over the links.

        Each term is taken about the link's own centre of mass, so that a light link loses no precision to a heavy one.
        """
        inertia = Inertia(self.inertia.mass[..., None], Vec(x[..., None] for x in self.inertia.tensor))
        momenta = jnp.stack(list(inertia.times(Vec(self.jacobian[:, i] for i in range(6)))), 1)
        return contract("tckn,tckm->tnm", self.jacobian, momenta)

    def bias(self, velocity: Array, bases: Array, pivots: Vec) -> Array:
        """Computes each link's Coriolis and centrifugal wrench, by the forward pass of recursive Newton–Euler.

        That is the wrench which the link needs to keep all speeds as they are. `bases` are the motions of the bases.
        """
        skeleton = self.skeleton
        own, free = skeleton.own_motions(self.motions, velocity), skeleton.joint.kind == JointKind.FREE
        motion = columns(skeleton.downwards(own + bases))
        added = stacked(fused(_acceleration, free, motion, columns(own), columns(bases), pivots))
        return stacked(fused(_wrench, self.inertia, self.placed.center, motion, columns(skeleton.downwards(added))))
