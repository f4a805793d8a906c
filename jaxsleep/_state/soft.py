"""Defines the tables of soft bodies. Shapes are given for one world, and -1 stands for no row.

A soft body consists of *particles* at the corners of *cells*, which are finite elements: segments, triangles or
tetrahedra. Each connected *piece* of it has a *proxy*: a body slot with a box around the piece, which stands for it in
the broad phase and in the island graph. Contacts act on *facets*: first come the faces of all surfaces, and then each
particle by itself.
"""

from typing import NamedTuple

from jax import Array

from jaxsleep._runtime.math import Record, Vec, field
from jaxsleep._state.node import Node

FEM_DIMENSIONS = {"rope": 1, "cloth": 2, "solid": 3}  # the dimension of the cells of each kind
CLUSTER = 16  # facets that share a bounding box
FACET_CONTACTS = 3  # rows that each facet owns


class SoftSizes(NamedTuple):
    """Holds the sizes of one soft body as it was added."""

    slot: int  # of its first piece
    dimension: int
    vertices: int
    cells: int
    hinges: int
    faces: int


class SoftStatic(NamedTuple):
    """Holds the facts about a scene's soft bodies that are compiled in."""

    bodies: tuple[SoftSizes, ...] = ()
    tears: bool = False
    meets: bool = False  # whether a soft body may collide with another, or with itself

    @property
    def faces(self) -> int:
        return sum(body.faces for body in self.bodies)

    @property
    def face_clusters(self) -> int:
        return max(-(-body.faces // CLUSTER) for body in self.bodies)

    def particles(self, number: int) -> range:
        """Returns the rows of the particles that this soft body was added with."""
        first = sum(body.vertices for body in self.bodies[:number])
        return range(first, first + self.bodies[number].vertices)


class Particles(Node):
    """Has a row for each particle, including the spare ones."""

    position: Array  # (particle, 3), m
    residual: Array  # (particle, 3), m, what rounding took from it
    velocity: Array  # (particle, 3), m/s
    rest: Array  # (particle, 3), m, as it was added
    share: Array  # (particle,), of its soft body's mass
    reaction: Array  # (particle, 3), N, of its pin, averaged over the last step
    soft: Array  # (particle,), the number of its soft body; -1 for a spare one
    piece: Array  # (particle,), a slot
    member: Array  # (particle,), its place in `FemMesh.members`
    pinned: Array  # (particle,)
    holder: Array  # (particle,), the slot that it is attached to, by the first of its contacts


class SoftMaterials(Node):
    """Has a row for each soft body."""

    mass: Array  # kg
    stiffness: Array  # N, N/m or Pa
    bending: Array  # N m² or N m
    poisson: Array
    internal_damping: Array  # s
    radius: Array  # m
    tear_strain: Array
    self_collision: Array
    rates: Array  # (2,), bounds on the squared frequencies of stretching and bending, at unit stiffness and mass
    clusters: Array  # (cluster, CLUSTER), facets; those of faces come first
    torn: Array  # (2,), the particle that the last step split, and the new one


class FemMesh(Node):
    """Has a row for each soft body with cells of dimension d, padded to the largest. Corners index `members`."""

    soft: Array
    members: Array  # (member,), particles
    cells: Array  # (d + 1, cell)
    gradients: Array  # (d, d, cell), 1/m, of the weights of all corners but the first, at rest
    measure: Array  # (cell,), length, area or volume at rest; 0 for padding
    memory: Array  # (d, d, cell), FᵀF - I, averaged over the recent past
    hinges: Array  # (d + 2, hinge), the corners of two neighbouring cells
    hinge_cells: Array  # (2, hinge)
    hinge_weights: Array  # (d + 2, hinge); the energy is bending × |Σ weight × position|² / 2


class Facets(Node):
    """Has a row for each facet."""

    particles: Array  # (facet, 3); a segment is (a, b, a)
    cell: Array  # (facet,), of a face


class SoftContactFlag:
    """Names the bits of `SoftContacts.flags`."""

    USED = 1
    ATTACHED = 2  # an attachment
    NEW = 4  # it has not been solved yet, so its force is inherited from another contact
    STALE = 8  # it is freed, unless this step's search renews it
    FRESH = 16  # this step's search found it
    IDLE = 32  # it is not expected to close in this step


class SoftContactPoint(Record):
    """Locates a soft contact on both of its sides."""

    weights: Vec = field(3)  # of the facet's particles
    anchor: Vec = field(3)  # m, from a rigid body's centre of mass in its frame; or the weights of another facet
    normal: Vec = field(3)  # towards the facet, in the world frame


class SoftContacts(Node):
    """Has a row for each contact point, which is kept for as long as its two sides hardly slide."""

    flags: Array  # (contact,), SoftContactFlag bits
    other: Array  # (contact,), a collider
    facet: Array  # (contact,), the other facet, if that collider is a proxy
    pair: Array  # (contact,); -1 within one piece, and for an attachment
    spot: Array  # (contact, SoftContactPoint)
    gap: Array  # (contact,), m
    warm: Array  # (contact, 3), N, on the facet, in the last substep
    load: Array  # (contact, 3), N, averaged over the last step


class Proxies(Node):
    """Holds the further columns that bodies have in a scene with soft bodies."""

    soft: Array  # (body,)
    pinned: Array  # (body,), whether any of its particles is


class Soft(Node):
    """Groups the tables of soft bodies."""

    particles: Particles
    materials: SoftMaterials
    fem_meshes: dict[str, FemMesh]
    facets: Facets
    contacts: SoftContacts
    proxies: Proxies
