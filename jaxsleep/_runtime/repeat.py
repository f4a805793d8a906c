"""A loop inside a `whole` kernel whose length is known only at run time, with a reverse derivative."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsleep._runtime.access import Block, put, scratch, take
from jaxsleep._runtime.lists import count_up

T = TypeVar("T")
# From (round, carry, moving, fixed) to the carry.
Round = Callable[[Array, T, Any, Any], T]


def _plain(body: Round[T], _: int, count: Array, carry: T, moving: Any, fixed: Any) -> T:
    return count_up(count, lambda i, carry: body(i, carry, moving, fixed), carry)


def _recorded(body: Round[T], most: int, count: Array, carry: T, moving: Any, fixed: Any) -> tuple[T, Any]:
    def record(i: Array, state: tuple[T, Any]) -> tuple[T, Any]:
        tape = jax.tree.map(lambda table, x: put(table, Block(i), x), state[1], state[0])
        return body(i, state[0], moving, fixed), tape

    blank = jax.tree.map(lambda x: scratch((most, *x.shape), x.dtype), carry)
    carry, tape = count_up(count, record, (carry, blank))
    return carry, (count, tape, moving, fixed)


def _replayed(body: Round[T], _: int, saved: Any, cotangent: T) -> tuple[None, T, Any, None]:
    count, tape, moving, fixed = saved

    def undo(done: Array, cotangents: tuple[T, Any]) -> tuple[T, Any]:
        i = count - 1 - done
        before = jax.tree.map(lambda table: take(table, Block(i)), tape)
        carry, more = jax.vjp(lambda *inputs: body(i, *inputs, fixed), before, moving)[1](cotangents[0])  # type: ignore[call-arg]
        return carry, jax.tree.map(jnp.add, cotangents[1], more)

    return None, *count_up(count, undo, (cotangent, jax.tree.map(jnp.zeros_like, moving))), None


_taped = functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))(_plain)
_taped.defvjp(_recorded, _replayed)


def repeat(reverse: bool, body: Round[T], most: int, count: Array, carry: T, moving: Any, fixed: Any) -> T:
    """Runs `count` rounds, of `most` at most. The carry and `moving` are floats, and `fixed` has no derivative."""
    return (_taped if reverse else _plain)(body, most, count, carry, moving, fixed)
