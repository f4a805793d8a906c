"""Orders the stages of a step: it finds contacts, labels islands, solves, and puts quiet islands to sleep."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsleep._collision.ccd import clamp_motion
from jaxsleep._collision.collide import CollisionChoices, collide, remember_contacts
from jaxsleep._forces.stage import apply_forces
from jaxsleep._pipeline.features import features_of
from jaxsleep._pipeline.replay import Decisions
from jaxsleep._runtime.math import kahan_add
from jaxsleep._runtime.pool import Pool
from jaxsleep._sleep.detect_writes import is_running, notice_writes
from jaxsleep._sleep.fall_asleep import sleep_quiet_islands
from jaxsleep._sleep.islands import label_islands, list_active, wake_former_neighbours, wake_touched
from jaxsleep._sleep.quarantine import quarantine
from jaxsleep._sleep.reached import moving_bodies
from jaxsleep._solver.solve import solve
from jaxsleep._state.active import Active
from jaxsleep._state.state import (
    State,
    with_bodies,
    with_ledger,
)


def find_contacts(worlds: State, pool: Pool) -> tuple[State, Active, CollisionChoices]:
    """Lists the active rows, wakes the neighbours of edited bodies, and runs collision detection."""
    active = list_active(worlds, pool, features_of(worlds))
    worlds = remember_contacts(worlds, pool, is_running(worlds))
    worlds = wake_former_neighbours(worlds, pool, active)
    worlds, active, found = collide(worlds, pool, active)
    return quarantine(worlds, pool, active), active, found


def find_islands(worlds: State, pool: Pool, active: Active) -> tuple[State, Active]:
    """Wakes the sleepers that are touched, and labels the islands."""
    worlds, active = wake_touched(worlds, pool, active)
    return label_islands(worlds, pool, active), active


def move(worlds: State, pool: Pool, active: Active) -> tuple[State, Array]:
    """Runs a model's forces, the solver, CCD and each feature's `finish`. Also marks the bodies that moved."""
    moving = moving_bodies(worlds, pool, active)
    worlds = solve(apply_forces(worlds, pool, active, moving), pool, active, moving)
    worlds = clamp_motion(worlds, pool, active)
    for feature in active.features:
        worlds = feature.finish(worlds, pool, moving)
    return quarantine(_update_counters(worlds, pool), pool, active), moving


def simulate(worlds: State, pool: Pool) -> tuple[State, Decisions]:
    """Runs all stages between `begin` and `advance_clock`."""
    worlds, active, found = find_contacts(worlds, pool)
    worlds, active = find_islands(worlds, pool, active)
    health = worlds.bodies.health
    worlds, moving = move(worlds, pool, active)
    return sleep_quiet_islands(worlds, pool, active), Decisions.of(worlds, found, health, active.mask, moving)


def begin(worlds: State, pool: Pool, exposed: Any = True) -> State:
    """Forgets the events of the last step, and detects writes."""
    for feature in features_of(worlds):
        worlds = feature.begin(worlds, is_running(worlds))
    return notice_writes(with_ledger(worlds, eventful=worlds.ledger.eventful & ~is_running(worlds)), pool, exposed)


def record_awake(worlds: State, pool: Pool, awake: Array) -> State:
    """Shifts one more bit for each body into `was_awake`."""
    was = worlds.bodies.was_awake
    now = (was & 1) * 2 | awake.astype("uint8")
    return with_bodies(worlds, was_awake=jnp.where(pool.spread(is_running(worlds)), now, was))


def _update_counters(worlds: State, pool: Pool) -> State:
    masks = {"awake_bodies": worlds.bodies.awake, "islands": worlds.bodies.island == pool.slot_numbers()}
    counts = {name: pool.by_world(mask).sum(1, dtype="int32") for name, mask in masks.items()}
    return with_ledger(
        worlds, **{n: jnp.where(is_running(worlds), x, getattr(worlds.ledger, n)) for n, x in counts.items()}
    )


def advance_clock(worlds: State, pool: Pool) -> State:
    """Ends the step of each running world: it records which bodies are awake, and advances the time and step count."""
    running, worlds = is_running(worlds), record_awake(worlds, pool, worlds.bodies.awake)
    time, residual = kahan_add(worlds.time, worlds.ledger.time_residual, jnp.where(running, worlds.dt, 0))
    return with_ledger(worlds.replace(time=time, steps=worlds.steps + running.astype("int32")), time_residual=residual)
