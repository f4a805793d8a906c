"""Takes one step: it finds contacts, labels islands, solves, and puts quiet islands to sleep."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._collision.ccd import clamp_motion
from jaxsleep._collision.collide import CollisionChoices, bits_of_floats, collide, collide_again, remember_contacts
from jaxsleep._forces.stage import apply_forces
from jaxsleep._pipeline.features import features_of
from jaxsleep._pipeline.template import state_template
from jaxsleep._runtime.lists import count_up, when
from jaxsleep._runtime.math import kahan_add
from jaxsleep._runtime.pool import Mode, Pool
from jaxsleep._runtime.primitives.pooled import pooled
from jaxsleep._runtime.primitives.template import Template
from jaxsleep._sleep.detect_writes import is_running, notice_writes
from jaxsleep._sleep.fall_asleep import sleep_quiet_islands
from jaxsleep._sleep.islands import anything_to_do, label_islands, list_active, wake_former_neighbours, wake_touched
from jaxsleep._sleep.moving import moving_bodies
from jaxsleep._sleep.quarantine import quarantine
from jaxsleep._solver.solve import solve
from jaxsleep._state.active import Active
from jaxsleep._state.bodies import TIMERS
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
    with_ledger,
    with_pairs,
)


class _Decisions(NamedTuple):
    """Holds the discrete choices of a step, so that its derivative needs no search, labelling or colouring."""

    pairs: CollisionChoices
    colour: Array
    health: Array
    island: Array
    moving: Array
    features: tuple[Any, ...]  # the `finish_choices` of each feature

    @classmethod
    def of(cls, worlds: State, pairs: CollisionChoices, health: Array, moving: Array) -> "_Decisions":
        choices = tuple(feature.finish_choices(worlds) for feature in features_of(worlds))
        return cls(pairs, worlds.pairs.colour, health, worlds.bodies.island, moving, choices)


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


def _simulate(worlds: State, pool: Pool) -> tuple[State, _Decisions]:
    worlds, active, found = find_contacts(worlds, pool)
    worlds, active = find_islands(worlds, pool, active)
    health = worlds.bodies.health
    worlds, moving = move(worlds, pool, active)
    return sleep_quiet_islands(worlds, pool, active), _Decisions.of(worlds, found, health, moving)


def _replay(worlds: State, pool: Pool, decided: _Decisions) -> State:
    """Repeats the stages of `_simulate` that have derivatives, with its recorded decisions."""
    worlds = with_pairs(decided.pairs.written_into(worlds, features_of(worlds)), colour=decided.colour)
    active = list_active(worlds, pool, features_of(worlds))
    worlds = with_bodies(collide_again(worlds, pool, active), health=decided.health, island=decided.island)
    worlds = solve(apply_forces(worlds, pool, active, decided.moving), pool, active, decided.moving, coloured=True)
    for feature, choices in zip(active.features, decided.features, strict=True):
        worlds = feature.finish(worlds, pool, decided.moving, choices)
    timers = worlds.bodies.pick(*TIMERS, "last_drift")
    return with_bodies(worlds.replace(bvh=lax.stop_gradient(worlds.bvh)), **lax.stop_gradient(timers))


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


def _step(state: State, notes: tuple[_Decisions, Array], mode: Mode) -> tuple[State, tuple[_Decisions, Array]]:
    """Takes one step in a dense run, and otherwise as many as the notes say, which is the same for all worlds."""
    pool, axes, (decided, steps) = pool_of(state, mode), len(batch_shape(state)), notes

    def plain_step(k: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        """Takes one step. After a step with nothing to do, it only advances the clocks."""
        worlds, busy = carry
        worlds, busy = when(busy, lambda carry: step_if_needed(begin(carry[0], pool, k == 0)), (worlds, busy))
        return advance_clock(worlds, pool), busy

    def step_if_needed(worlds: State) -> tuple[State, Array]:
        busy = anything_to_do(worlds, pool)
        return when(busy, lambda worlds: _simulate(worlds, pool)[0], worlds), busy

    if not mode.dense:
        return shaped_like(count_up(steps.max(), plain_step, (flattened(state), jnp.bool_(True)))[0], state), notes
    worlds = begin(flattened(state), pool)
    if mode.derivative:
        worlds = _replay(worlds, pool, jax.tree.map(lambda x: lax.collapse(x, 0, axes + 1), decided))
    else:
        worlds, decisions = _simulate(worlds, pool)
        decided = shaped_like(decisions, decided)
    return shaped_like(advance_clock(worlds, pool), state), (decided, steps)


def _blank_decisions(state: State, bits: Callable[[Array], Array] = bits_of_floats) -> _Decisions:
    found = CollisionChoices.of(state, features_of(state), state.pairs.flags, state.pairs.impact_time, bits)
    return _Decisions.of(state, found, state.bodies.health, state.bodies.awake)


def _template(state: State, notes: tuple[_Decisions, Array], modes: Any) -> Template:
    return state_template("the step", state, notes, (_blank_decisions(state, lambda x: x), notes[1]), modes)


@jax.jit
def take_steps(state: State, steps: Any) -> State:
    """Advances a `stepped_part` by `steps` steps. Only a single step has derivatives."""
    notes = _blank_decisions(state), jnp.full(batch_shape(state), steps, "int32")
    return pooled(_step, _template, len(batch_shape(state)), state, notes)[0]


def step(state: State) -> State:
    """Advances a state, or a batch of them, by `state.dt` seconds.

    Under `jax.vmap` it pays only for the bodies that are awake, in all worlds together. Under `jax.grad` or `jax.jvp`
    it simulates the sleepers too.
    """
    check_state(state)
    return refuse_lost_contacts(on_stepped_part(lambda state: take_steps(state, 1), state))
