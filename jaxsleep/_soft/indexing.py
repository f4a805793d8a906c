"""Maps pooled rows of one soft-body table to those of another."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._runtime.access import integer, only, put, used
from jaxsleep._runtime.lists import Rows, arange, ceil_divide
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import holds, owners, pooled_rows
from jaxsleep._state.flags import has
from jaxsleep._state.soft import CLUSTER, FACET_CONTACTS, SoftContactFlag
from jaxsleep._state.state import State


class IndexMap(NamedTuple):
    """Follows the references between particles, facets, clusters, contacts and proxies, across pooled worlds."""

    worlds: State
    pool: Pool

    @property
    def width(self) -> int:
        """Returns the number of lanes in a chunk of facets or contacts."""
        return dataclasses.replace(
            self.pool, parts=self.per_world(self.worlds.soft.contacts.flags), crowding=1, chunk=0
        ).width

    @property
    def cluster_width(self) -> int:
        return ceil_divide(4 * self.width, CLUSTER)

    def per_world(self, table: Array) -> int:
        return self.pool.per_world(table)

    def follow(self, table: Array, rows: Array, into: Array) -> Array:
        """Reads per-world indices from these rows of `table`, and returns them as pooled rows of `into`."""
        return pooled_rows(table, rows, self.pool.worlds, self.per_world(into))

    def soft_of_pieces(self, bodies: Array) -> Array:
        return self.follow(self.worlds.soft.proxies.soft, bodies, self.worlds.soft.materials.mass)

    def soft_of(self, particles: Array) -> Array:
        return self.follow(self.worlds.soft.particles.soft, particles, self.worlds.soft.materials.mass)

    def piece_of(self, particles: Array) -> Array:
        return self.follow(self.worlds.soft.particles.piece, particles, self.worlds.bodies.mass)

    def corners(self, facets: Array) -> Array:
        """Returns the (3, lane) particles of these facets."""
        return self.follow(self.worlds.soft.facets.particles, facets, self.worlds.soft.particles.soft).T

    def vertex_facets(self, particles: Array) -> Array:
        """Returns the facet that consists of each of these particles alone."""
        faces = self.worlds.static.soft.faces
        world = lax.div(particles, integer(self.per_world(self.worlds.soft.particles.soft)))
        return only(used(particles), particles + (world + 1) * faces)

    def having(self, pieces: Array) -> Array:
        """Returns a mask of the soft bodies that have a piece in this mask."""
        soft = self.soft_of_pieces(only(pieces, arange(self.pool.size)))
        return put(jnp.zeros(self.worlds.soft.materials.mass.size, bool), soft, True)

    def clusters(self, soft: Array, faces: bool = True) -> Rows:
        """Lists the clusters in use by the soft bodies in a mask, or without `faces` only those of their vertices."""
        table, first = self.worlds.soft.materials.clusters, 0 if faces else self.worlds.static.soft.face_clusters
        wanted = soft[:, None] & (table[..., 0] >= 0) & (arange(table.shape[1]) >= first)[None]
        return Rows.of(wanted.ravel(), self.cluster_width)

    def facets_in(self, clusters: Array) -> Array:
        """Returns the (lane, CLUSTER) facets of these clusters."""
        soft = self.worlds.soft
        return self.follow(soft.materials.clusters.reshape(-1, CLUSTER), clusters, soft.facets.cell)

    def contacts_in(self, clusters: Rows, flags: Array) -> Rows:
        """Lists the contacts in use on the facets of these clusters."""

        def scan(clusters: Array, found: Rows) -> Rows:
            rows = contacts_of(self.facets_in(clusters)).ravel()
            return found.append(rows, holds(has(flags, SoftContactFlag.USED), rows))

        return clusters.fold(scan, Rows.empty(flags.size, self.width))

    def sides(self, rows: Array) -> "Sides":
        """Looks up the two sides of these contacts."""
        soft, colliders = self.worlds.soft, self.worlds.colliders
        own = self.corners(only(used(rows), lax.div(rows, np.int32(FACET_CONTACTS))))
        collider, facet = self.follow(soft.contacts.other, rows, colliders.kind), soft.contacts.facet
        others = self.corners(self.follow(facet, rows, soft.facets.cell)) if self.worlds.static.soft.meets else None
        pair = self.follow(soft.contacts.pair, rows, self.worlds.pairs.flags)
        return Sides(own, self.piece_of(own[0]), others, collider, owners(self.pool, colliders, collider), pair)


class Sides(NamedTuple):
    """Holds the pooled rows of the two sides of soft contacts: a facet of a piece, and a collider of a body."""

    corners: Array  # (3, lane)
    piece: Array
    others: Array | None  # (3, lane), the corners of another facet
    collider: Array
    body: Array
    pair: Array


def contacts_of(facets: Array) -> Array:
    """Returns the contact rows that these facets own, along a new last axis."""
    return only(
        used(facets)[..., None],
        facets[..., None] * FACET_CONTACTS + lax.expand_dims(arange(FACET_CONTACTS), range(facets.ndim)),
    )
