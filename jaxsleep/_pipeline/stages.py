"""Runs each stage of the step as a function of its own, for `jaxsleep.stages`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsleep._collision.snapshots import take_snapshots
from jaxsleep._pipeline import simulate
from jaxsleep._pipeline.features import features_of
from jaxsleep._pipeline.template import state_template
from jaxsleep._runtime.pool import Mode, Pool
from jaxsleep._runtime.primitives.pooled import pooled
from jaxsleep._runtime.primitives.template import Template
from jaxsleep._sleep.detect_writes import is_running
from jaxsleep._sleep.fall_asleep import sleep_quiet_islands
from jaxsleep._sleep.islands import list_active
from jaxsleep._state.active import Active
from jaxsleep._state.flags import Pending, has
from jaxsleep._state.overflow import refuse_lost_contacts
from jaxsleep._state.state import (
    State,
    batch_shape,
    check_state,
    flattened,
    on_stepped_part,
    pool_of,
    shaped_like,
    with_bodies,
)

NAMES = "collide", "update_islands", "solve", "update_sleep"  # in the order of a step
_Stage = Callable[[State, Pool], State]


@functools.cache
def _compiled(stage: _Stage) -> Callable[[State], State]:
    @functools.wraps(stage)
    def on_pool(state: State, notes: None, mode: Mode) -> tuple[State, None]:
        return shaped_like(stage(flattened(state), pool_of(state, mode)), state), notes

    return jax.jit(lambda state: pooled(on_pool, _template, len(batch_shape(state)), state, None)[0])


def _template(state: State, notes: None, modes: Any) -> Template:
    return state_template("a stage", state, notes, notes, modes)


def _run(stage: _Stage, state: State) -> State:
    check_state(state)
    return refuse_lost_contacts(on_stepped_part(_compiled(stage), state))


def _clear_pending(worlds: State, active: Active, bit: int, unless: int = 0) -> State:
    """Clears a `Pending` bit that this stage has dealt with, so that one set by a later edit can be told apart."""
    pending = worlds.bodies.pending
    return with_bodies(worlds, pending=jnp.where(active.mask & ~has(pending, unless), pending & (255 - bit), pending))


def _collide_stage(worlds: State, pool: Pool) -> State:
    worlds = simulate.record_awake(worlds, pool, worlds.bodies.was_awake & 1)  # so that no body is reported twice
    worlds, active, _ = simulate.find_contacts(simulate.begin(worlds, pool), pool)
    return _clear_pending(worlds, active, Pending.REFRESH)


def _islands_stage(worlds: State, pool: Pool) -> State:
    worlds, active = simulate.find_islands(worlds, pool, list_active(worlds, pool, features_of(worlds)))
    return _clear_pending(worlds, active, Pending.DISTURB, unless=Pending.REFRESH)


def _solve_stage(worlds: State, pool: Pool) -> State:
    active = list_active(worlds, pool, features_of(worlds))
    worlds = take_snapshots(worlds, pool, active.bodies)  # again, for what was edited since `collide`
    return simulate.move(worlds, pool, active)[0]


def _sleep_stage(worlds: State, pool: Pool) -> State:
    edited = has(worlds.bodies.pending, Pending.REFRESH | Pending.DISTURB) & pool.spread(is_running(worlds))
    kept = jnp.where(edited, worlds.bodies.pending, 0)
    worlds = sleep_quiet_islands(worlds, pool, list_active(worlds, pool, features_of(worlds)))
    return simulate.advance_clock(with_bodies(worlds, pending=worlds.bodies.pending | kept), pool)


def collide(state: State) -> State:
    """Detects writes, and finds the contacts of the awake bodies. It moves nothing."""
    return _run(_collide_stage, state)


def update_islands(state: State) -> State:
    """Labels the islands, and wakes those that are touched."""
    return _run(_islands_stage, state)


def solve(state: State) -> State:
    """Moves the awake bodies by `state.dt` seconds."""
    return _run(_solve_stage, state)


def update_sleep(state: State) -> State:
    """Puts quiet islands to sleep, and advances the clock."""
    return _run(_sleep_stage, state)
