"""Tells slow motion from rest: a body at rest stays within a tiny distance of one pose.

Contacts are springs, on which a stack sways and a heap trembles. So that distance depends on how friction holds it.
It grows for a body that keeps turning back, which vibrates about its place of rest.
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

_WEDGED = 3  # points that hold a body without slipping
_SEATED = 2**16  # what so many count for if they are those of one face below it


def step_travel(body: Any, start: Snapshot) -> Vec:
    """Of the centre of mass, and the turn times the radius; both in metres."""
    offset = body.residual + rotate(body.orientation, body.center_of_mass)
    turn = compose(body.orientation, conjugate(start.orientation))
    return vec(
        *(body.position - start.position) + (offset - start.offset), *turn[1:] * (2 * sign(turn[0]) * start.radius)
    )


def drift_of(travel: Vec, start: Snapshot, sleep: Any, world: Any) -> Scalar:
    """A travel in multiples of what a body may have that friction does not hold. Weak gravity moves things slowly."""
    weight = clip(norm(world.gravity) / EARTH_GRAVITY, WEAKEST_GRAVITY, 1.0)
    rounding = 8 * jnp.finfo(world.dt.dtype).eps * start.radius
    return (norm(travel[:3]) + norm(travel[3:])) / (
        DRIFT_RATE * sleep.linear * clip(sleep.time, *STEADY_WINDOW) * weight + rounding
    )


def _support(mix: str, pair: Any, sides: Any) -> Groups:
    (a, b), load = map(Snapshot.unpack, sides.snapshot), Load.unpack(pair.warm)
    friction = (
        Material.unpack(pair.material).friction if hasattr(pair, "material") else MIXES[mix](a.friction, b.friction)
    )
    force, normal = total(load.normal), rotate(a.orientation, Manifold.unpack(pair.manifold).normal)
    points = total((x > 0).astype("int32") for x in load.normal)
    points = select(norm(load.friction) < GRIP * friction * force, points, 0)
    carried = dot(normal, a.acceleration) > 0, dot(normal, b.acceleration) < 0
    return {"lane": {"points": Vec(select(x & (points >= _WEDGED), _SEATED, points) for x in carried)}}


def _allowed_drift(worlds: State, pool: Pool, active: Active, mask: Array) -> Array:
    """For the bodies in a mask, in the units of `drift_of`. One that sits on a face moves only as its support does."""
    table = worlds.pairs

    def count(rows: Array, points: Array) -> Array:
        ends = swapped(pair_ends(pool, table.bodies, rows), take(table.flipped, rows))
        pair, sides = table.rows(rows, "warm", "manifold", "material"), worlds.bodies.rows(ends, "snapshot")
        own = pool.lanes(_support, worlds.static.friction_mix, pair=pair, sides=sides)["points"].T
        for proxies in active.features.proxies(worlds):
            own = jnp.where(has_end_in(worlds, pool, proxies, rows)[None], _WEDGED, own)
        return combine("add", points, only(has(take(table.flags, rows), PairFlag.TOUCHING)[None], ends), own)

    near = active.pairs.filter(lambda rows: holds(mask, pair_ends(pool, table.bodies, rows)).any(0))
    points = near.fold(count, jnp.zeros(pool.size, "int32"))
    for pinned in active.features.pinned(worlds):
        points += pinned.astype("int32") * _WEDGED
    return jnp.where(points >= _SEATED, jnp.inf, take(jnp.asarray(HELD_DRIFT, worlds.dt.dtype), points))


def restart_drifters(
    worlds: State, pool: Pool, active: Active, drifters: Rows, drift: Array, carry: tuple[dict[str, Array], Array]
) -> tuple[dict[str, Array], Array]:
    """One that went too far must stay where it is for half of the time. The carry is the timers and busy islands."""
    mask = drifters.fold(lambda rows, mask: put(mask, rows, True), jnp.zeros(pool.size, bool))
    allowed = _allowed_drift(worlds, pool, active, mask)

    def restart(rows: Array, carry: tuple[dict[str, Array], Array]) -> tuple[dict[str, Array], Array]:
        (tables, busy), most = carry, take(allowed, rows)
        time, travel, last = (take(tables[name], rows) for name in ("quiet_time", "quiet_travel", "last_drift"))
        way, swings = columns(travel[:, :6]), travel[:, 6]
        fails = take(drift, rows) > most * take(jnp.asarray(SWINGING_DRIFT, most.dtype), swings.astype("int32"))
        turns = fails & ((swings == 0) | (dot(unit(way), columns(last)) < -0.5))
        new = {
            "quiet_time": jnp.minimum(time, take(worlds.sleep.time, world_of(rows, pool.slots)) / 2),
            "quiet_travel": stacked(vec(*0 * way, swings + turns.astype(swings.dtype))),
            "last_drift": stacked(unit(way)),
        }
        changed = {"quiet_time": fails, "quiet_travel": fails | jnp.isinf(most), "last_drift": turns}
        tables = tables | {name: put(tables[name], only(changed[name], rows), x) for name, x in new.items()}
        return tables, put(busy, only(fails, island_rows(pool, worlds.bodies.island, rows)), True)

    return drifters.fold(restart, carry)
