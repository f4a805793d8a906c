"""Takes many steps in one compiled call, for `advance` and `rollout`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.config import whole_number
from jaxsleep._base.constants import KEPT_PROGRAMS
from jaxsleep._pipeline.frames import default_frame
from jaxsleep._pipeline.progress import report_progress
from jaxsleep._pipeline.step import step, take_steps
from jaxsleep._runtime.lists import ceil_divide
from jaxsleep._runtime.primitives.overwrite import overwrite_worlds
from jaxsleep._state.batch import each_world
from jaxsleep._state.overflow import refuse_lost_contacts
from jaxsleep._state.state import State, batch_shape, check_state, on_stepped_part, with_ledger

# A gradient that keeps every state compiles and runs faster. It does so for a few steps, or for a world so small that
# even a batch of a thousand can afford it.
_KEPT_STEPS = 16
_KEPT_BYTES = 2**21
_TAPED_STEPS = 32  # plain steps that one call differentiates, unless the square root of their number is more


_Body = Callable[[Any, Any], tuple[Any, Any]]


def _blocked_scan(
    body: _Body, carry: Any, inputs: Any, length: int, wrap: Callable[[_Body], _Body] = lambda body: body
) -> tuple[Any, Any]:
    """Runs `lax.scan` with gradient checkpointing, which keeps about 2 √length carries and recomputes the others.

    `wrap` is applied to the outermost bodies, whose side effects a gradient does not repeat.
    """
    root = math.isqrt(length)
    # A remainder compiles the body once more, so a divisor near the root is preferred.
    size = next((n for n in range(root, max(root // 4, 1), -1) if length % n == 0), root if length > 128 else 1)
    blocks = length // size
    head = jax.tree.map(lambda x: x[: blocks * size].reshape(blocks, size, *x.shape[1:]), inputs)
    block = jax.checkpoint(lambda carry, x: lax.scan(body, carry, x, size), prevent_cse=False)
    carry, outputs = lax.scan(wrap(block), carry, head, blocks)
    outputs = jax.tree.map(lambda y: y.reshape(blocks * size, *y.shape[2:]), outputs)
    if rest := length - blocks * size:
        carry, tail = lax.scan(wrap(body), carry, jax.tree.map(lambda x: x[-rest:], inputs), rest)
        outputs = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), outputs, tail)
    return carry, outputs


class _RolloutProgram(NamedTuple):
    """Holds the static arguments of a run, which are the key of its compilation."""

    steps: int
    before_step: Callable[[State, Any], State] | None = None
    until: Callable[[State], Any] | None = None
    observe: Callable[[State], Any] | None = None
    every: int = 1
    progress: bool = False

    @property
    def is_plain(self) -> bool:
        """Returns whether nothing happens between the steps of a frame."""
        return self.before_step is None and self.until is None and not self.progress


def _edited(program: _RolloutProgram, state: State, x: Any) -> State:
    if program.before_step is None:
        return state
    result = program.before_step(state, x)
    if not isinstance(result, State):
        raise TypeError(f"before_step must return the new State, got {type(result).__name__}")
    if len({jax.tree.structure(result.user), jax.tree.structure(state.user)}) > 1:
        raise TypeError(
            "before_step changed the structure of state.user. Give it its first value before the run, with replace()."
        )
    return result


def _has_finished(until: Callable[[State], Any], state: State) -> Array:
    done = jnp.asarray(until(state))
    if done.shape != () or done.dtype != bool:
        raise TypeError(f"until must return one True or False for its world, got {done.dtype} of shape {done.shape}")
    return done


def _with_progress(steps: int, body: _Body) -> _Body:
    """Adds a progress bar of `steps` steps, unless that is 0, to a loop body whose carry ends with the step's index."""

    def reporting(carry: Any, x: Any) -> tuple[Any, Any]:
        after, output = body(carry, x)
        report_progress(steps, carry[-1], after[-1])
        return after, output

    return reporting if steps else body


def _run_world(program: _RolloutProgram, state: State, inputs: Any) -> tuple[State, Any]:
    """Runs a program on one world, and returns its final state and its frames."""
    # `before_step` goes on editing a world that has stopped, so such a world is set aside as it was.
    sets_aside = program.until is not None and program.before_step is not None

    small = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) * program.steps <= _KEPT_BYTES

    def scan(body: _Body, carry: Any, inputs: Any, length: int, outermost: bool) -> tuple[Any, Any]:
        wrap = functools.partial(_with_progress, program.steps if program.progress and outermost else 0)
        if small or length <= _KEPT_STEPS:
            return lax.scan(wrap(body), carry, inputs, length)
        return _blocked_scan(body, carry, inputs, length, wrap)

    count = program.steps // program.every
    few_frames = count <= _KEPT_STEPS

    def one_step(carry: tuple[State, Any, Array], x: Any) -> tuple[Any, None]:
        state, aside, t = carry
        if program.until is not None:
            stopped = state.ledger.paused
            state = with_ledger(state, paused=stopped | _has_finished(program.until, state))
            aside = overwrite_worlds(state.ledger.paused & ~stopped, state, aside) if sets_aside else None
        state = _edited(program, state, t if inputs is None else x)
        if sets_aside:
            state = with_ledger(state, paused=aside.ledger.paused)
        return (step(state), aside, t + 1), None

    def one_frame(carry: tuple[State, Any, Array], x: Any) -> tuple[Any, Any]:
        assert program.observe is not None
        if program.is_plain:
            carry = _advanced(carry[0], program.every), carry[1], carry[2] + program.every
        else:
            carry, _ = scan(one_step, carry, x, program.every, few_frames)
        state, aside, _ = carry
        frame = program.observe(state)
        if sets_aside:
            frame = jax.tree.map(lambda a, b: jnp.where(aside.ledger.paused, a, b), program.observe(aside), frame)
        return carry, frame

    carry = state, state if sets_aside else None, jnp.int32(0)
    if program.observe is None:
        (state, aside, _), frames = scan(one_step, carry, inputs, program.steps, True)
    else:
        grouped = jax.tree.map(lambda x: x.reshape(count, program.every, *x.shape[1:]), inputs)
        (state, aside, _), frames = scan(one_frame, carry, grouped, count, not few_frames)
    if sets_aside:
        state = overwrite_worlds(aside.ledger.paused, aside, state)
    return state if program.until is None else with_ledger(state, paused=False), frames


@functools.lru_cache(KEPT_PROGRAMS)
def _compiled(program: _RolloutProgram) -> Callable[[State, Any], tuple[State, Any]]:
    """Gives each program its own `jit`, which is evicted with it. A shared one would keep the code of every lambda."""
    return jax.jit(functools.partial(each_world, functools.partial(_run_world, program)))


@functools.partial(jax.jit, static_argnums=1)
def _steps_in_blocks(state: State, steps: int) -> State:
    """A gradient keeps the state before each block, and tapes one block at a time."""
    if not steps:
        return state
    blocks = ceil_divide(steps, max(_TAPED_STEPS, math.isqrt(steps)))
    size = ceil_divide(steps, blocks)
    blocks, rest = divmod(steps, size)
    state = lax.scan(lambda state, _: (take_steps(state, size, size), None), state, length=blocks)[0]
    return take_steps(state, rest, rest) if rest else state


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _plain_steps(state: State, steps: int) -> State:
    """Takes any number of steps with one compilation. Only a derivative needs the number to be static."""
    return take_steps(state, steps)


@_plain_steps.defjvp
def _plain_steps_jvp(steps: int, primals: tuple[State], tangents: tuple[State]) -> tuple[State, State]:
    return jax.jvp(lambda state: _steps_in_blocks(state, steps), primals, tangents)


def _advanced(state: State, steps: int) -> State:
    return on_stepped_part(lambda part: _plain_steps(part, steps), state)


def _checked(state: State, program: _RolloutProgram, inputs: Any) -> tuple[_RolloutProgram, Any]:
    check_state(state)
    program = program._replace(
        steps=whole_number("steps", program.steps), every=whole_number("every", program.every, 1)
    )
    for name in ("before_step", "until", "observe"):
        if not (getattr(program, name) is None or callable(getattr(program, name))):
            raise TypeError(f"{name} must be a function of the state, got {getattr(program, name)!r}")
    if not isinstance(program.progress, bool):
        raise TypeError(f"progress must be True or False, got {program.progress!r}")
    if program.steps % program.every:
        raise ValueError(f"every must divide steps, but {program.every} does not divide {program.steps}")
    if inputs is not None and program.before_step is None:
        raise ValueError("inputs are handed to before_step, so give that too")
    if isinstance(inputs, list) and inputs and all(jnp.isscalar(x) for x in inputs):
        inputs = jnp.asarray(inputs)
    for leaf in jax.tree.leaves(inputs):
        if jnp.shape(leaf)[:1] != (program.steps,):
            raise ValueError(
                f"inputs must be arrays with one row for each of the {program.steps} steps, got shape {jnp.shape(leaf)}"
            )
    for leaf in jax.tree.leaves(state.user):
        if jnp.shape(leaf)[: len(batch_shape(state))] != batch_shape(state):
            raise ValueError(
                f"state.user must have the world axes {batch_shape(state)} first, but has shape {jnp.shape(leaf)}"
            )
    return program, inputs


def advance(
    state: State,
    steps: int,
    *,
    before_step: Callable[[State, Any], State] | None = None,
    inputs: Any = None,
    until: Callable[[State], Any] | None = None,
    progress: bool = False,
) -> State:
    """Takes `steps` steps.

    Args:
        before_step: `before_step(state, x)` returns the state to step. `x` is `inputs[t]`, or without inputs `t`, the
            index of the step within this call. On a batch it sees one world.
        inputs: A pytree of arrays with one row per step, shared by all worlds.
        until: A world stops, its clock included, once `until(state)` is true.
        progress: Shows a progress bar, also under `jit` and `vmap`.
    """
    program, inputs = _checked(state, _RolloutProgram(steps, before_step, until, progress=progress), inputs)
    if program.is_plain:
        return refuse_lost_contacts(_advanced(state, program.steps))
    return refuse_lost_contacts(_compiled(program)(state, inputs)[0])


def rollout(
    state: State,
    steps: int,
    *,
    observe: Callable[[State], Any] | None = None,
    every: int = 1,
    progress: bool = False,
    before_step: Callable[[State, Any], State] | None = None,
    inputs: Any = None,
    until: Callable[[State], Any] | None = None,
) -> tuple[State, Any]:
    """Runs like `advance`, and returns `(state, frames)`, with `observe(state)` stacked after every `every`-th step.

    Without `observe`, a frame holds the time, the poses, and which bodies are awake in which island. On a batch the
    world axis comes before the frame axis.
    """
    observe = default_frame if observe is None else observe
    program, inputs = _checked(state, _RolloutProgram(steps, before_step, until, observe, every, progress), inputs)
    return refuse_lost_contacts(_compiled(program)(state, inputs))
