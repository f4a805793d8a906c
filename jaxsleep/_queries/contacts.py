"""Reads the contacts of the last step. Sleeping bodies keep theirs."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxsleep._base.constants import POINTS, SOFT_TOUCH
from jaxsleep._geometry.bvh import EMPTY
from jaxsleep._runtime.access import add, only, put, take
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import (
    Vec,
    columns,
    cross,
    dot,
    minimum,
    ratio,
    reciprocal,
    rotate,
    select,
    stacked,
    total,
    unit,
    vec,
)
from jaxsleep._state.batch import per_world
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.handles import Body, Part, look_up, named_part, select_bodies
from jaxsleep._state.manifold import measure, touch_margin
from jaxsleep._state.records import Load, Manifold, Snapshot
from jaxsleep._state.soft import FACET_CONTACTS, SoftContactFlag, SoftContactPoint
from jaxsleep._state.state import State, check_state


class Contacts(struct.PyTreeNode):
    """Holds one row per contact point. A row that is not `valid` holds zeros, and -1 for its bodies."""

    valid: Array
    body_a: Array  # the lower slot
    body_b: Array
    point: Array  # (3,), m, halfway between the surfaces
    normal: Array  # (3,), from a to b
    depth: Array  # m; negative across a gap
    force: Array  # (3,), N, on b, averaged over the last step


def _sides(state: State) -> tuple[Array, Array, Array]:
    """Returns whether each pair is near and still valid, and the slots of its reference and incident bodies."""
    pairs = state.pairs
    colliders = pairs.bodies if pairs.colliders is None else pairs.colliders
    counts = has(pairs.flags, PairFlag.NEAR) & (take(state.bvh.paired_box[:, 0], colliders) != EMPTY).all(1)
    reference, incident = jnp.where(pairs.flipped[:, None], pairs.bodies[:, ::-1], pairs.bodies).T
    return counts, reference, incident


def _normal(state: State, reference: Array) -> Vec:
    """Returns each manifold's normal in the world frame, at the snapshot pose of its reference body."""
    orientation = take(stacked(Snapshot.unpack(columns(state.bodies.snapshot)).orientation), reference)
    return rotate(columns(orientation), Manifold.unpack(columns(state.pairs.manifold)).normal)


@per_world
def _contacts(state: State) -> Contacts:
    if state.soft is None:
        return _rigid_contacts(state)
    return jax.tree.map(lambda *x: jnp.concatenate(x), _rigid_contacts(state), _soft_contacts(state))


def _rigid_contacts(state: State) -> Contacts:
    pairs, bodies, (counts, *ends) = state.pairs, state.bodies, _sides(state)
    manifold, load = Manifold.unpack(columns(pairs.manifold)), Load.unpack(columns(pairs.load))
    orientations = [unit(columns(take(bodies.orientation, end))) for end in ends]
    centers = [
        columns(take(bodies.position, end)) + rotate(q, columns(take(bodies.center_of_mass, end)))
        for end, q in zip(ends, orientations, strict=True)
    ]
    normal, force_normal = rotate(orientations[0], manifold.normal), _normal(state, ends[0])
    levers = manifold.on_surface((rotate(orientations[1], point) for point in manifold.points), normal)
    gaps = Vec(dot(normal, centers[1] - centers[0] + lever) - manifold.offset for lever in levers)
    # Friction acts at the centre of pressure. Share it, and its twist, among the points as they share the pressure.
    weights = load.normal * reciprocal(total(load.normal))
    middle = total(lever * weight for lever, weight in zip(levers, weights, strict=True))
    around = Vec(cross(normal, lever - middle) for lever in levers)
    twist_scale = ratio(load.twist, dot(weights, (dot(v, v) for v in around)), 1e-10)
    widths = Snapshot.unpack(columns(bodies.snapshot)).width
    margin, side = touch_margin(minimum(*(take(widths, end) for end in ends))), jnp.where(pairs.flipped, -1.0, 1.0)

    def at(i: int) -> Contacts:
        valid = counts & (manifold.valid[i] > 0) & ((gaps[i] < margin) | (load.normal[i] > 0))
        force = force_normal * load.normal[i] + (load.friction + around[i] * twist_scale) * weights[i]
        vectors = centers[1] + levers[i] - normal * (gaps[i] / 2), normal * side, force * side
        point, towards, force_on_b = (jnp.where(valid[:, None], stacked(v), 0) for v in vectors)
        a, b = jnp.where(valid[:, None], pairs.bodies, -1).T
        return Contacts(valid, a, b, point, towards, jnp.where(valid, -gaps[i], 0), force_on_b)

    return jax.tree.map(lambda *rows: jnp.stack(rows, 1).reshape(-1, *rows[0].shape[1:]), *map(at, range(POINTS)))


def _soft_contacts(state: State) -> Contacts:
    """Lists the soft contacts between two different bodies, as the last step left them."""
    soft, soft_contacts = state.soft, state.soft.contacts
    corners, spot = (
        take(soft.facets.particles, arange(len(soft_contacts.flags)) // FACET_CONTACTS).T,
        SoftContactPoint.unpack(columns(soft_contacts.spot)),
    )
    ends, radius = (
        take(state.pairs.bodies, soft_contacts.pair),
        take(soft.materials.radius, take(soft.particles.soft, corners[0])),
    )
    load = jnp.where(has(soft_contacts.flags, SoftContactFlag.NEW)[:, None], 0, soft_contacts.load)
    valid = (
        has(soft_contacts.flags, SoftContactFlag.USED)
        & (soft_contacts.pair >= 0)
        & take(soft_pairs(state), soft_contacts.pair)
    )
    valid &= (soft_contacts.gap < SOFT_TOUCH * radius) | (load != 0).any(1)
    middle = dot(map(columns, take(soft.particles.position, corners)), spot.weights)
    side = jnp.where(ends[:, 1] == take(soft.particles.piece, corners[0]), 1.0, -1.0)
    vectors = middle - spot.normal * (radius + soft_contacts.gap / 2), spot.normal * side, columns(load) * side
    point, towards, force = (jnp.where(valid[:, None], stacked(v), 0) for v in vectors)
    a, b = jnp.where(valid[:, None], ends, -1).T
    return Contacts(valid, a, b, point, towards, jnp.where(valid, -soft_contacts.gap, 0), force)


def contacts(state: State) -> Contacts:
    """Returns all contact points: `valid`, `body_a`, `body_b`, `point`, `normal`, `depth` and `force`.

    The arrays have a fixed size. The normal points from a to b. The force, in N, acts on b and is averaged over the
    last step in which they moved.
    """
    check_state(state)
    return _contacts(state)


def soft_pairs(state: State) -> Array:
    """Returns a mask of the pairs in which a soft body touches something."""
    pairs = state.pairs
    present = (
        take(state.bvh.paired_box[:, 0], pairs.bodies if pairs.colliders is None else pairs.colliders) != EMPTY
    ).all(1)
    return has(pairs.flags, PairFlag.TOUCHING) & (take(state.soft.proxies.soft, pairs.bodies) >= 0).any(1) & present


def _soft_forces(state: State) -> Array:
    """Sums the forces of each pair's soft contacts on its second body."""
    soft_contacts, pairs = state.soft.contacts, state.pairs
    piece = take(
        state.soft.particles.piece,
        take(state.soft.facets.particles[:, 0], arange(len(soft_contacts.flags)) // FACET_CONTACTS),
    )
    counts = (
        has(soft_contacts.flags, SoftContactFlag.USED)
        & ~has(soft_contacts.flags, SoftContactFlag.NEW)
        & (soft_contacts.pair >= 0)
    )
    force = jnp.where(
        (take(pairs.bodies[:, 1], soft_contacts.pair) == piece)[:, None], soft_contacts.load, -soft_contacts.load
    )
    return add(jnp.zeros((len(pairs.flags), 3), force.dtype), only(counts, soft_contacts.pair), force)


def pair_forces(state: State) -> Array:
    """Returns the force in N on the second body of each pair that is NEAR or one of the `soft_pairs`."""
    load = Load.unpack(columns(state.pairs.load))
    force = _normal(state, _sides(state)[1]) * total(load.normal) + load.friction
    rigid = stacked(select(state.pairs.flipped, -force, force))
    return (
        rigid
        if state.soft is None
        else jnp.where(has(state.pairs.flags, PairFlag.NEAR)[:, None], rigid, _soft_forces(state))
    )


def _pair_wrench(manifold: Manifold, load: Load, torque: Vec, sides: list[Snapshot]) -> Vec:
    """Returns the wrenches on the reference and the incident body, each about its centre of mass."""
    measured, force = measure(manifold, *sides), total(load.normal)
    weights = load.normal * reciprocal(force)
    gaps = Vec(select(valid != 0, gap, 0.0) for valid, gap in zip(manifold.valid, measured.gaps, strict=True))
    lever = dot(measured.levers, weights) - measured.normal * (0.5 * dot(gaps, weights))
    force, torque = measured.normal * force + load.friction, torque + measured.normal * load.twist
    return vec(
        *(vec(*force, *torque + cross(arm, force)) * sign for arm, sign in ((measured.between + lever, -1), (lever, 1)))
    )


def contact_wrenches(state: State) -> Array:
    """Returns the force and the torque of each body's rigid contacts in the last substep, for one world."""
    pairs, (counts, *ends) = state.pairs, _sides(state)
    sides = [Snapshot.unpack(columns(take(state.bodies.snapshot, end))) for end in ends]
    own = Manifold.unpack(columns(pairs.manifold)), Load.unpack(columns(pairs.warm)), columns(pairs.torque)
    sums = jnp.zeros((len(state.bodies.mass), 6), state.dt.dtype)
    for end, wrench in zip(ends, fused(_pair_wrench, *own, sides), strict=True):
        sums = add(sums, only(counts, end), stacked(wrench))
    return sums


def _on_side(state: State, chosen: Body | Part) -> Array:
    """Returns a (pair, 2) mask of the sides that are this part, or among these bodies."""
    body = chosen.body if isinstance(chosen, Part) else chosen
    mask = put(jnp.zeros_like(state.bodies.alive), only(look_up(state, body)[0], jnp.asarray(body.index)), True)
    sides = take(mask, state.pairs.bodies)
    if isinstance(chosen, Part) and state.pairs.colliders is not None:
        sides &= take(state.colliders.number, state.pairs.colliders) == chosen.number
    return sides


@per_world
def _contact_force(state: State, body: Body | Part, other: Body | Part | None) -> Array:
    counts, force, ends = _sides(state)[0], pair_forces(state), state.pairs.bodies
    counts = counts if state.soft is None else counts | soft_pairs(state)
    counts = counts[:, None] & (take(state.bodies.alive, ends) if other is None else _on_side(state, other))[:, ::-1]
    if isinstance(body, Part):
        counts, body = counts & _on_side(state, body), body.body
    totals = add(jnp.zeros_like(state.bodies.position), only(counts[:, 1], ends[:, 1]), force)
    totals = add(totals, only(counts[:, 0], ends[:, 0]), -force)
    return jnp.where(look_up(state, body)[0][..., None], take(totals, jnp.asarray(body.index)), 0)


def _bodies_or_part(state: State, given: Any, masks: bool) -> Body | Part:
    """Resolves an argument of `contact_force`. A name is that of a body, if there is one, and otherwise a geom's."""
    if isinstance(given, str) and given not in dict(state.static.names):
        given = named_part(state, given) if any(x[0] == given for x in state.static.geom_names) else given
    chosen = select_bodies(state, given.body if isinstance(given, Part) else given, masks=masks)
    handle = jax.tree.map(lambda x: x.reshape(chosen.shape), chosen.handle)
    return Part(handle, jnp.asarray(given.number, "int32")) if isinstance(given, Part) else handle


def contact_force(state: State, body: Any, other: Any = None) -> Array:
    """Returns the total contact force on `body` in N, averaged over the last step. It holds during sleep too.

    With `other`, only the force from that body, or from those bodies together. Either may be a model's geom.
    """
    check_state(state)
    source = None if other is None else _bodies_or_part(state, other, True)
    return _contact_force(state, _bodies_or_part(state, body, False), source)
