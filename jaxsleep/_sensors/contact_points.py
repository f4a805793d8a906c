"""Lists the contact points of a state with their forces, and reads the sensors that depend on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import POINTS
from jaxsleep._edits.joints.articulations import gathered, rows_at
from jaxsleep._runtime.access import add, put, take
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import (
    Pose,
    Vec,
    columns,
    cross,
    dot,
    minimum,
    norm,
    ratio,
    reciprocal,
    select,
    stacked,
    total,
    vec,
)
from jaxsleep._runtime.pool import Mode
from jaxsleep._scene.models.enums import member
from jaxsleep._sensors.scope import SensorScope, pick
from jaxsleep._sensors.volumes import contains, ray_meets
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.geoms import GeomFinder, are_compliant, has_compliance
from jaxsleep._state.manifold import contact_axes, measure, touch_margin
from jaxsleep._state.records import Load, Manifold, Snapshot
from jaxsleep._state.state import pool_of

_FIELDS = "found", "force", "torque", "dist", "pos", "normal", "tangent", "linvel", "angvel"
_MIN_DISTANCE, _MAX_FORCE, _NET_FORCE = 1, 2, 3  # ways to reduce a contact sensor's matches


class ContactPoints(NamedTuple):
    """Has a row for each point, from its first side to its second. The vectors are in the model's frame."""

    valid: Any
    distance: Any
    position: Vec
    normal: Vec
    tangent: Vec
    force: Vec  # on the second side
    torque: Vec
    velocity: Vec  # of the second side against the first
    spin: Vec
    bodies: Any = None  # (2,), MuJoCo's ids, or -1 for a body that is not the model's
    geoms: Any = None

    def reversed(self, where: Array) -> "ContactPoints":
        names = "normal", "force", "torque", "velocity", "spin"
        return self._replace(**{name: select(where, -getattr(self, name), getattr(self, name)) for name in names})


def _points(frame: Pose, manifold: Manifold, load: Load, torque: Vec, sides: list[Snapshot], reach: Vec) -> Vec:
    """Describes the points of one manifold. They share its friction as they share the pressure."""
    (a, b), (margin, gap) = sides, reach
    measured, weights = measure(manifold, a, b), load.normal * reciprocal(total(load.normal))
    (normal, tangent, _), inward = (
        contact_axes(manifold, measured.normal, measured.levers),
        Pose(0 * frame.position, frame.orientation).inside,
    )
    middle = total(lever * weight for lever, weight in zip(measured.levers, weights, strict=True))
    around = Vec(cross(normal, lever - middle) for lever in measured.levers)
    twist = ratio(load.twist, dot(weights, (dot(x, x) for x in around)), 1e-10)
    gap = select(gap < 0, touch_margin(minimum(a.width, b.width)), gap)

    def point(i: int) -> ContactPoints:
        distance = select(manifold.valid[i] > 0, measured.gaps[i] + margin, 0.0)
        lever = measured.levers[i] - normal * (0.5 * distance)
        force = normal * load.normal[i] + (load.friction + around[i] * twist) * weights[i]
        velocity = b.velocity + cross(b.spin, lever) - a.velocity - cross(a.spin, measured.between + lever)
        vectors = normal, tangent, force, torque * weights[i], velocity, b.spin - a.spin
        valid = (manifold.valid[i] > 0) & ((measured.gaps[i] < gap) | (load.normal[i] > 0))
        return ContactPoints(valid, distance, frame.inside(b.position + b.offset + lever), *map(inward, vectors))

    return Vec(map(point, range(POINTS)))


def contact_points(scope: SensorScope) -> ContactPoints:
    """Reads the points of the probe's step."""
    after, m, parts = scope.probe.after, scope.m, scope.model.geoms
    pairs, pool, rows = after.pairs, pool_of(after, Mode(native=False)), arange(len(after.pairs.flags))
    ends, colliders = (jnp.where(pairs.flipped[:, None], x[:, ::-1], x) for x in (pairs.bodies, pairs.colliders))
    sides = [Snapshot.unpack(columns(take(after.bodies.snapshot, x))) for x in ends.T]
    # A compliant contact exists within its margin and gap. A gap of -1 stands for the margin at which rigid ones touch.
    compliant = are_compliant(after, pool, rows) if has_compliance(after) else jnp.zeros(len(rows), bool)
    reach = jnp.zeros((len(rows), 2), after.dt.dtype)
    if (finder := GeomFinder.of(after)) and after.geoms.margins is not None:
        reach = lax.stop_gradient(take(after.geoms.margins, finder.deciding(pool, pairs.colliders.T)).sum(0)[:, :2])
    reach = jnp.where(compliant[:, None], reach, scope.floats([[0, -1]]))
    solved = has(pairs.flags, PairFlag.NEAR)
    load, torque = select(
        solved, (columns(pairs.load), select(pairs.flipped, -columns(pairs.torque), columns(pairs.torque))), 0.0
    )
    each = fused(
        _points, scope.frame, Manifold.unpack(columns(pairs.manifold)), Load.unpack(load), torque, sides, columns(reach)
    )
    points = jax.tree.map(lambda *x: jnp.stack(x, 1).ravel(), *each)

    # The world's geoms are static bodies of their own.
    slots, numbers = np.array([(part.body.index, part.number) for part in parts], "int32").reshape(-1, 2).T
    own = (after.colliders.body[:, None] == slots[None]) & (after.colliders.number[:, None] == numbers[None])
    geoms = jnp.where(own & (slots >= 0)[None], np.arange(len(slots), dtype="int32")[None], -1).max(1, initial=-1)
    bodies = put(
        jnp.full(pool.slots, -1, "int32"),
        rows_at(jnp.asarray(slots)),
        m.geom_bodyid.astype("int32") * (m.geom_bodyid == 0),
    )
    bodies = put(bodies, rows_at(jnp.asarray(scope.slots)), arange(m.nbody))
    live = has(pairs.flags, PairFlag.LIVE) & ~has(pairs.flags, PairFlag.SENSOR | PairFlag.STALE)
    return points._replace(
        valid=points.valid & jnp.repeat(live, POINTS),
        bodies=jnp.repeat(take(bodies, ends), POINTS, 0),
        geoms=jnp.repeat(take(geoms, colliders), POINTS, 0),
    )


def contact_wrenches(scope: SensorScope, points: ContactPoints) -> Array:
    """Returns the (body, 6) wrenches of the contacts, about the model's origin."""
    wrench = stacked(
        select(points.valid, vec(*points.force, *points.torque + cross(points.position, points.force)), 0.0)
    )
    sums = add(jnp.zeros((scope.m.nbody, 6), wrench.dtype), rows_at(points.bodies[:, 1]), wrench)
    return add(sums, rows_at(points.bodies[:, 0]), -wrench)


def touches(scope: SensorScope, points: ContactPoints, sites: np.ndarray) -> Array:
    """Sums the normal forces on each site's body that act in the site, or whose normal out of the body hits it."""
    m, pressure, result = (
        scope.m,
        jnp.where(points.valid, dot(points.force, points.normal), 0),
        jnp.zeros(len(sites), scope.state.dt.dtype),
    )
    for kind in np.unique(m.site_type[sites]):
        own = np.flatnonzero(m.site_type[sites] == kind)
        frames, ends = (
            pick(scope.sites(sites[own]).pose, np.s_[:, None]),
            points.bodies[None] == m.site_bodyid[sites[own], None, None],
        )
        position, normal = pick((points.position, points.normal), None)
        meets = ray_meets(
            kind, scope.floats(m.site_size[sites[own], None]), frames, position, select(ends[..., 1], -normal, normal)
        )
        result = result.at[own].set(jnp.where(ends.any(-1) & meets, pressure[None], 0).sum(1))
    return result


def _matches(scope: SensorScope, points: ContactPoints, kind: int, item: int) -> Array:
    """Returns a (point, 2) mask of the sides that are this geom, body or subtree."""
    name = member(kind, "mjtObj") if item >= 0 else ""
    if name == "XBODY":
        return gathered(jnp.asarray(scope.subtrees(np.array([item]))[0]), points.bodies)
    return (
        (points.geoms if name == "GEOM" else points.bodies) == item if name in ("GEOM", "BODY") else points.bodies > -2
    )


def _net(points: ContactPoints, chosen: Array) -> dict[str, Any]:
    """Merges points into one at their centroid by force, with the axes of the world."""
    weights = jnp.where(chosen, norm(points.force), 0)

    def summed(vectors: Vec) -> Array:
        return jnp.where(chosen[:, None], stacked(vectors), 0).sum(0, keepdims=True)

    center = summed(points.position * weights) * reciprocal(weights.sum())
    torque = summed(points.torque + cross(points.position - columns(center), points.force))
    normal, tangent = jnp.eye(2, 3, dtype=center.dtype)[:, None]
    return {
        "force": summed(points.force),
        "torque": torque,
        "dist": 0 * center[:, :1],
        "pos": center,
        "normal": normal,
        "tangent": tangent,
    }


def contact_sensor(scope: SensorScope, points: ContactPoints, sensor: int) -> Array:
    """Matches, reduces and extracts the points of one contact sensor."""
    m = scope.m
    (fields, reduction, count), kind, item = (
        m.sensor_intprm[sensor, :3],
        m.sensor_objtype[sensor],
        m.sensor_objid[sensor],
    )
    first, second = (
        _matches(scope, points, kind, item),
        _matches(scope, points, m.sensor_reftype[sensor], m.sensor_refid[sensor]),
    )
    forwards, backwards = first[:, 0] & second[:, 1], first[:, 1] & second[:, 0]
    chosen = points.valid & (forwards | backwards)
    if item >= 0 and member(kind, "mjtObj") == "SITE":
        chosen &= contains(
            m.site_type[item], scope.floats(m.site_size[[item]]), scope.sites(np.array([item])).pose, points.position
        )
    # Where either direction matches, the normal leaves the geom that MuJoCo sorts first. The tangent turns with it.
    order = gathered(jnp.asarray(m.geom_type * m.ngeom + np.arange(m.ngeom), "int32"), points.geoms)
    unsorted = order[:, 0] > order[:, 1]
    reverse = ~forwards | (backwards & unsorted)
    points = points.reversed(reverse)._replace(tangent=select(reverse != unsorted, -points.tangent, points.tangent))
    found = chosen.sum(dtype=points.distance.dtype)
    if reduction == _NET_FORCE:
        values = {name: jnp.pad(x, ((0, count - 1), (0, 0))) for name, x in _net(points, chosen).items()}
        filled = (arange(count) == 0) & (found > 0)
    else:
        rank = {_MIN_DISTANCE: -points.distance, _MAX_FORCE: norm(points.force)}.get(reduction, 0 * points.distance)
        rank = jnp.pad(jnp.where(chosen, lax.stop_gradient(rank), -jnp.inf), (0, count), constant_values=-jnp.inf)
        rank, index = lax.top_k(rank, count) if count > 1 else (rank.max(keepdims=True), rank.argmax(keepdims=True))
        best, filled = jax.tree.map(lambda x: take(x, index.astype("int32")), points), rank > -jnp.inf
        axes = vec(best.normal, best.tangent, cross(best.normal, best.tangent))
        vectors = {
            "force": axes @ best.force,
            "torque": axes @ best.torque,
            "pos": best.position,
            "normal": best.normal,
        }
        vectors |= {"tangent": best.tangent, "linvel": axes @ best.velocity, "angvel": axes @ best.spin}
        values = {name: stacked(x) for name, x in vectors.items()} | {"dist": best.distance[:, None]}
    values["found"] = jnp.full((count, 1), found)
    return jnp.where(
        filled[:, None], jnp.concatenate([values[x] for i, x in enumerate(_FIELDS) if fields >> i & 1], 1), 0
    ).ravel()
