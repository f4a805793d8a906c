"""Defines the read-only view that `state.particles` returns."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxsleep._state.soft import Soft


class ParticleView(struct.PyTreeNode):
    """Shows the vertices of all soft bodies in the order given, and then the spare particles."""

    position: Array  # (particle, 3), m
    velocity: Array  # (particle, 3), m/s
    mass: Array  # (particle,), kg; 0 unless it is alive
    awake: Array
    island: Array  # as that of a body, or -1
    body: Array  # the slot of its piece, or -1
    alive: Array

    @classmethod
    def of(cls, soft: Soft | None, bodies: Any) -> "ParticleView":
        if soft is None:
            empty = jnp.zeros((*bodies.mass.shape[:-1], 0), bodies.mass.dtype)
            vectors, slots = jnp.stack([empty] * 3, -1), empty.astype("int32")
            return cls(vectors, vectors, empty, empty > 0, slots, slots, empty > 0)
        own, alive = soft.particles, soft.particles.piece >= 0

        def at(table: Array, rows: Array, otherwise: Any) -> Array:
            return jnp.where(alive, jnp.take_along_axis(table, jnp.maximum(rows, 0), -1), otherwise)

        pieces = at(bodies.awake, own.piece, False), at(bodies.island, own.piece, -1), own.piece
        return cls(own.position, own.velocity, own.share * at(soft.materials.mass, own.soft, 0), *pieces, alive)
