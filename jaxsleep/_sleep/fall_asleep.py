"""Puts an island to sleep when all its bodies have been quiet for long enough, and at equilibrium."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import STEADY_RATE, STEADY_WINDOW
from jaxsleep._runtime.access import combine, only, put, scratch, take, used
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.math import all_of, clip, maximum, nonzero, norm, select, vec
from jaxsleep._runtime.pool import Pool
from jaxsleep._sleep.detect_writes import fingerprint
from jaxsleep._sleep.drift import drift_of, restart_drifters, step_travel
from jaxsleep._state.active import Active, island_rows, pair_ends, world_of
from jaxsleep._state.bodies import TIMERS, WRITABLE
from jaxsleep._state.feature import Feature
from jaxsleep._state.flags import Health, PairFlag, Pending, has
from jaxsleep._state.records import Snapshot
from jaxsleep._state.state import State, with_bodies

_UNTOUCHED, _TOUCHED, _RESTLESS = range(3)


def _contact_levels(worlds: State, pool: Pool, active: Active, needed: Array) -> Array:
    """Classifies each body as untouched, touched or restless, by the highest level among its contacts and edges."""

    def mark(rows: Array, levels: Array) -> Array:
        flags = take(worlds.pairs.flags, rows)
        level = jnp.where(has(flags, PairFlag.RESTLESS), _RESTLESS, _TOUCHED)
        ends = only(has(flags, PairFlag.TOUCHING)[None], pair_ends(pool, worlds.pairs.bodies, rows))
        return combine("max", levels, ends, jnp.stack([level, level]))

    def mark_edges(feature: Feature, rows: Array, levels: Array) -> Array:
        level = jnp.where(feature.is_restless(worlds, pool, rows), _RESTLESS, _TOUCHED)
        return combine("max", levels, feature.edge_ends(worlds, pool, rows), jnp.stack([level, level]))

    levels = active.pairs.fold(mark, jnp.full(pool.size, _UNTOUCHED, "int8"), needed)
    for pinned in active.features.pinned(worlds):
        levels = jnp.maximum(levels, pinned.astype("int8") * _TOUCHED)
    for edges in active.edges:
        levels = edges.rows.fold(functools.partial(mark_edges, edges.feature), levels, needed)
    return levels


def _run_timer(body: Any, sleep: Any, world: Any) -> Groups:
    """Advances a body's sleep timer if it is quiet, and resets it otherwise."""
    start, twist = Snapshot.unpack(body.snapshot), vec(*body.velocity, *body.angular_velocity)
    spin, change = norm(body.angular_velocity), twist - body.quiet_velocity
    # Slow is not enough: a body at the top of its swing is slow too. Its velocity must also have stayed the same.
    steady = norm(change[:3]) + norm(change[3:]) * start.radius <= STEADY_RATE * sleep.linear * clip(
        sleep.time, *STEADY_WINDOW
    )
    quiet = all_of(
        (
            sleep.enabled & body.can_sleep & body.awake & (body.quiet_time >= 0),
            (norm(body.velocity) + spin * start.radius < sleep.linear) & (spin < sleep.angular) & steady,
            ~nonzero((body.force, body.torque)),
            (body.contact == _TOUCHED) | ((body.contact == _UNTOUCHED) & ~nonzero(start.acceleration)),
        )
    )
    time = select(quiet, maximum(body.quiet_time, 0.0) + world.dt, 0.0)
    kept = maximum(1 - 2 * world.dt / clip(sleep.time, *STEADY_WINDOW), 0.0)
    travel = select(quiet, vec(*body.quiet_travel[:6] * kept + step_travel(body, start), body.quiet_travel[6]), 0.0)
    unsettled = (body.health != Health.SOUND) & nonzero((start.inverse_mass, start.velocity, start.spin))
    return {
        "lane": {
            "quiet_time": time,
            "quiet_velocity": select(quiet, body.quiet_velocity, twist),
            "quiet_travel": travel,
            "drift": drift_of(travel[:6], start, sleep, world),
            "ready": quiet & (time > sleep.time - 0.5 * world.dt),
            "unsettled": unsettled,  # it was quarantined after its snapshot was taken
        }
    }


def sleep_quiet_islands(original: State, pool: Pool, active: Active) -> State:
    """Runs the sleep timers of the active bodies, and puts to sleep each island whose bodies are all ready."""
    worlds = lax.stop_gradient(original)
    bodies = worlds.bodies
    levels = _contact_levels(worlds, pool, active, worlds.sleep.enabled.any())

    def run_timers(rows: Array, carry: tuple[dict[str, Array], Array]) -> tuple[tuple[dict[str, Array], Array], Array]:
        tables, busy = carry
        world, motion = world_of(rows, pool.slots), bodies.rows(rows, *WRITABLE)
        timers = {name: take(tables[name], rows) for name in TIMERS}
        body = motion | timers | bodies.rows(rows, "snapshot", "can_sleep", "awake", "force", "torque", "health")
        body |= bodies.rows(rows, "residual", "center_of_mass")
        new = pool.lanes(
            _run_timer,
            body=body | {"contact": take(levels, rows)},
            sleep={name: take(value, world) for name, value in vars(worlds.sleep).items()},
            world=worlds.rows(world, "dt", "gravity"),
        )
        new |= {"seen": fingerprint(motion), "pending": new["unsettled"].astype("uint8") * Pending.VISIT}
        busy = put(busy, only(~new["ready"], island_rows(pool, bodies.island, rows)), True)
        return ({name: put(table, rows, new[name]) for name, table in tables.items()}, busy), new["drift"] > 1

    tables = bodies.pick(*TIMERS, "seen", "pending") | {"drift": scratch((pool.size,), worlds.dt.dtype)}
    start = tables, jnp.zeros(pool.size, bool)
    (tables, busy), drifters = active.bodies.sift(run_timers, start, grain=pool.grain(16))
    drift = tables.pop("drift")
    tables |= bodies.pick("last_drift")
    restart = functools.partial(restart_drifters, worlds, pool, active, drifters, drift)
    tables, busy = pool.if_needed(drifters.count > 0, restart, (tables, busy))

    def fall_asleep(rows: Array, tables: dict[str, Array]) -> dict[str, Array]:
        # One more visit records the poses at which they stopped.
        new: dict[str, Any] = {"awake": False, "pending": Pending.VISIT} | dict.fromkeys(TIMERS, 0)
        if not pool.mode.derivative:
            still = {name: jnp.zeros((len(rows), 3), worlds.dt.dtype) for name in ("velocity", "angular_velocity")}
            new |= still | {"seen": fingerprint(bodies.rows(rows, "position", "orientation", "mass") | still)}
        return tables | {name: put(tables[name], rows, value) for name, value in new.items()}

    def is_done(rows: Array) -> Array:
        label = island_rows(pool, bodies.island, rows)
        return used(label) & ~take(busy, label)

    any_done = (active.mask & ~busy & (bodies.island == pool.slot_numbers())).any()
    tables |= bodies.pick("awake") | ({} if pool.mode.derivative else bodies.pick("velocity", "angular_velocity"))
    result = with_bodies(original, **active.bodies.filter(is_done, any_done).fold(fall_asleep, tables))
    if pool.mode.derivative or not active.features:
        return result
    stopped = bodies.awake & ~result.bodies.awake
    return active.features.stop(result, stopped, pool.worlds, not pool.mode.native or any_done)
