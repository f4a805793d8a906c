"""Takes steps in one pooled call, for all worlds of a batch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxsleep._pipeline.derivatives import Extent, differentiate
from jaxsleep._pipeline.simulate import advance_clock, begin, simulate
from jaxsleep._pipeline.template import state_template
from jaxsleep._runtime.lists import count_up, when
from jaxsleep._runtime.pool import Mode
from jaxsleep._runtime.primitives.pooled import pooled
from jaxsleep._runtime.primitives.template import Template
from jaxsleep._sleep.islands import anything_to_do
from jaxsleep._state.overflow import refuse_lost_contacts
from jaxsleep._state.state import State, batch_shape, check_state, flattened, on_stepped_part, pool_of, shaped_like


class _Notes(struct.PyTreeNode):
    steps: Array  # to take, which is the same for all worlds
    pair_reach: Array  # after them
    room: Array  # (step, pair, 0); its shape sizes the tape of a derivative
    once: bool = struct.field(pytree_node=False)  # one step is known at tracing, so an accelerator needs no loop


def _steps(state: State, notes: _Notes, mode: Mode) -> tuple[State, _Notes]:
    pool = pool_of(state, mode)

    def one_step(k: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        """After a step with nothing to do, it only advances the clocks."""
        worlds, busy = carry
        worlds, busy = when(busy, lambda carry: step_if_needed(begin(carry[0], pool, k == 0)), (worlds, busy))
        return advance_clock(worlds, pool), busy

    def step_if_needed(worlds: State) -> tuple[State, Array]:
        busy = anything_to_do(worlds, pool)
        return when(busy, lambda worlds: simulate(worlds, pool)[0], worlds), busy

    if notes.once and not mode.native:
        worlds = advance_clock(step_if_needed(begin(flattened(state), pool))[0], pool)
    else:
        worlds = count_up(notes.steps.max(), one_step, (flattened(state), jnp.bool_(True)))[0]
    state = shaped_like(worlds, state)
    return state, notes.replace(pair_reach=state.ledger.pair_reach)


def _derivative(state: State, notes: _Notes, mode: Mode, vector: State, reverse: bool) -> State:
    extent = Extent(notes.room.shape[-3], notes.room.shape[-2], notes.pair_reach.max())
    return shaped_like(
        differentiate(flattened(state), pool_of(state, mode), extent, flattened(vector), reverse), vector
    )


def _template(state: State, notes: _Notes, modes: Any) -> Template:
    template = state_template("the step", state, notes, notes, modes)
    return template._replace(shapes=[*template.shapes[:-1], ("steps", "used", 0)])


@functools.partial(jax.jit, static_argnames="differentiable")
def take_steps(state: State, steps: Any, differentiable: int | None = None) -> State:
    """Advances a `stepped_part` by `steps` steps. Derivatives need that number to be static, as `differentiable`."""
    batch = batch_shape(state)
    room = jnp.zeros((*batch, differentiable or 1, state.pairs.flags.shape[-1], 0), bool)
    notes = _Notes(jnp.full(batch, steps, "int32"), state.ledger.pair_reach, room, differentiable == 1)
    return pooled(_steps, _template, len(batch), state, notes, _derivative)[0]


def step(state: State) -> State:
    """Advances a state, or a batch of them, by `state.dt` seconds.

    Under `jax.vmap` it pays only for the bodies that are awake, in all worlds together. A derivative also pays for
    the sleeping islands that it reaches.
    """
    check_state(state)
    return refuse_lost_contacts(on_stepped_part(lambda state: take_steps(state, 1, 1), state))
