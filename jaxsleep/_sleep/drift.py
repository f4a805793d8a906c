"""Tells slow motion from rest: a body at rest stays within a tiny distance of one pose.

Contacts are springs, on which a stack sways and a heap trembles. So that distance depends on how friction holds the
body. It grows for a body that keeps reversing, because that one vibrates about its place of rest.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import (
    DRIFT_RATE,
    EARTH_GRAVITY,
    GRIP,
    HELD_DRIFT,
    STEADY_WINDOW,
    SWINGING_DRIFT,
    WEAKEST_GRAVITY,
)
from jaxsleep._runtime.access import combine, only, put, take
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    clip,
    columns,
    compose,
    conjugate,
    dot,
    norm,
    rotate,
    rotation_matrix,
    select,
    sign,
    stacked,
    total,
    unit,
    vec,
)
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import Active, has_end_in, holds, island_rows, pair_ends, swapped, world_of
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.mixing import MIXES
from jaxsleep._state.records import Load, Manifold, Material, Snapshot
from jaxsleep._state.state import State

_HOLDING_POINTS = 3  # contact points that fix a body if none slips
_FACE_SUPPORT = 2**16  # the count for that many points if they belong to one manifold that carries the body


def step_travel(body: Any, start: Snapshot) -> Vec:
    """Returns the displacement of the centre of mass in this step, and the rotation times the radius, in metres."""
    # Written so that an unchanged pose gives exactly zero. A rounding error would add up over the sleep time.
    orientation = unit(body.orientation)
    offset = body.residual + rotation_matrix(orientation) @ body.center_of_mass
    turn = compose(orientation - start.orientation, conjugate(start.orientation))
    travel = (body.position - start.position) + (offset - start.offset)
    return vec(*travel, *turn[1:] * (2 * sign(1 + turn[0]) * start.radius))


def drift_of(travel: Vec, start: Snapshot, sleep: Any, world: Any) -> Scalar:
    """Returns a travel as a multiple of the limit for a body that friction does not hold.

    The limit shrinks under weak gravity, which moves things slowly.
    """
    weight = clip(norm(world.gravity) / EARTH_GRAVITY, WEAKEST_GRAVITY, 1.0)
    rounding = 8 * jnp.finfo(world.dt.dtype).eps * start.radius
    return (norm(travel[:3]) + norm(travel[3:])) / (
        DRIFT_RATE * sleep.linear * clip(sleep.time, *STEADY_WINDOW) * weight + rounding
    )


def _support(mix: str, pair: Any, sides: Any) -> Groups:
    """Counts, for each side of a pair, the loaded contact points that hold it without slipping."""
    (a, b), load = map(Snapshot.unpack, sides.snapshot), Load.unpack(pair.warm)
    friction = (
        Material.unpack(pair.material).friction if hasattr(pair, "material") else MIXES[mix](a.friction, b.friction)
    )
    force, normal = total(load.normal), rotate(a.orientation, Manifold.unpack(pair.manifold).normal)
    points = total((x > 0).astype("int32") for x in load.normal)
    points = select(norm(load.friction) < GRIP * friction * force, points, 0)
    carried = dot(normal, a.acceleration) > 0, dot(normal, b.acceleration) < 0
    return {"lane": {"points": Vec(select(x & (points >= _HOLDING_POINTS), _FACE_SUPPORT, points) for x in carried)}}


def _allowed_drift(worlds: State, pool: Pool, active: Active, mask: Array) -> Array:
    """Returns the drift allowed to each body in a mask, in the units of `drift_of`.

    A body that rests on a face has no limit, because it moves only as its support does.
    """
    table = worlds.pairs

    def count(rows: Array, points: Array) -> Array:
        ends = swapped(pair_ends(pool, table.bodies, rows), take(table.flipped, rows))
        pair, sides = table.rows(rows, "warm", "manifold", "material"), worlds.bodies.rows(ends, "snapshot")
        own = pool.lanes(_support, worlds.static.friction_mix, pair=pair, sides=sides)["points"].T
        for proxies in active.features.proxies(worlds):
            own = jnp.where(has_end_in(worlds, pool, proxies, rows)[None], _HOLDING_POINTS, own)
        return combine("add", points, only(has(take(table.flags, rows), PairFlag.TOUCHING)[None], ends), own)

    near = active.pairs.filter(lambda rows: holds(mask, pair_ends(pool, table.bodies, rows)).any(0))
    points = near.for_kernels().fold(count, jnp.zeros(pool.size, "int32"))
    for pinned in active.features.pinned(worlds):
        points += pinned.astype("int32") * _HOLDING_POINTS
    return jnp.where(points >= _FACE_SUPPORT, jnp.inf, take(jnp.asarray(HELD_DRIFT, worlds.dt.dtype), points))


def restart_drifters(
    worlds: State, pool: Pool, active: Active, drifters: Rows, drift: Array, carry: tuple[dict[str, Array], Array]
) -> tuple[dict[str, Array], Array]:
    """Sets back the timer of each body that drifted too far, so that it must stay put for half of the sleep time.

    The carry holds the timer tables and the mask of the islands that may not sleep.
    """
    mask = drifters.fold(lambda rows, mask: put(mask, rows, True), jnp.zeros(pool.size, bool))
    allowed = _allowed_drift(worlds, pool, active, mask)

    def restart(rows: Array, carry: tuple[dict[str, Array], Array]) -> tuple[dict[str, Array], Array]:
        (tables, busy), most = carry, take(allowed, rows)
        time, travel, last = (take(tables[name], rows) for name in ("quiet_time", "quiet_travel", "last_drift"))
        direction, reversals = columns(travel[:, :6]), travel[:, 6]
        too_far = take(drift, rows) > most * take(jnp.asarray(SWINGING_DRIFT, most.dtype), reversals.astype("int32"))
        reverses = too_far & ((reversals == 0) | (dot(unit(direction), columns(last)) < -0.5))
        new = {
            "quiet_time": jnp.minimum(time, take(worlds.sleep.time, world_of(rows, pool.slots)) / 2),
            "quiet_travel": stacked(vec(*0 * direction, reversals + reverses.astype(reversals.dtype))),
            "last_drift": stacked(unit(direction)),
        }
        changed = {"quiet_time": too_far, "quiet_travel": too_far | jnp.isinf(most), "last_drift": reverses}
        tables = tables | {name: put(tables[name], only(changed[name], rows), x) for name, x in new.items()}
        return tables, put(busy, only(too_far, island_rows(pool, worlds.bodies.island, rows)), True)

    return drifters.fold(restart, carry)
