"""Finds the accelerations and the constraint forces of a state, by taking a step on a copy of it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._pipeline.step import take_steps
from jaxsleep._sleep.detect_writes import settings
from jaxsleep._state.flags import Pending, has
from jaxsleep._state.geoms import has_rigid_contacts
from jaxsleep._state.state import State, on_stepped_part, with_ledger, with_multibody

_SHORTER = 16  # so short a step leaves almost nothing to the integrator, and float32 still resolves its changes
_WARM_UP = 3  # idle steps, in which the solver's forces catch up with the state
_COLD_START = 30  # further ones, for a state that has no warm start


class ProbeStep(NamedTuple):
    """Holds the state after that step. Its manifolds are those of the start."""

    after: State
    acceleration: Array  # (body, 6), of each centre of mass and about it


def _stepped(state: State, steps: int) -> State:
    return on_stepped_part(lambda part: take_steps(part, steps, steps), state)


def probe(state: State) -> ProbeStep:
    """Works on one world. Sleepers stay asleep, with the forces that they had."""
    # The stiffness of rigid contacts follows from the step, so it stays as it is if there may be any.
    start = state.replace(dt=state.dt / (1 if has_rigid_contacts(state) else _SHORTER))
    # Nothing may fall asleep in it, and these changes of the settings must not wake anything.
    start = start.replace(sleep=state.sleep.replace(time=jnp.inf))
    seen = jnp.where(state.ledger.seen == settings(state), settings(start), state.ledger.seen)
    start = with_ledger(start, seen=seen, paused=False)
    if not has_rigid_contacts(state):
        placed = (has(state.bodies.pending, Pending.REFRESH) & state.bodies.alive).any()
        idle = start.replace(dt=start.dt / _SHORTER)
        idle = with_ledger(idle, seen=jnp.where(seen == settings(start), settings(idle), seen))
        warm = _stepped(with_ledger(_stepped(with_ledger(idle, paused=~placed), _COLD_START), paused=False), _WARM_UP)
        caches = {name: getattr(warm, name) for name in ("pairs", "bvh", "backlog")}
        start = with_ledger(start.replace(**caches), **warm.ledger.pick("pairs", "pair_reach", "backlog", "bvh_moves"))
        if state.multibody is not None:
            start = with_multibody(start, axes={"warm": warm.multibody.axes.warm})
    after = _stepped(start, 1)
    before, later = (jnp.concatenate([x.bodies.velocity, x.bodies.angular_velocity], 1) for x in (state, after))
    return ProbeStep(after, (later - before) / start.dt)
