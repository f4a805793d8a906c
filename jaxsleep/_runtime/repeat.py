"""Provides a loop with a dynamic trip count and a taped VJP, for use inside `whole` kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsleep._runtime.access import Block, put, scratch, take
from jaxsleep._runtime.lists import count_up

T = TypeVar("T")
# A loop body maps (round, carry, moving, fixed) to the next carry.
Round = Callable[[Array, T, Any, Any], T]


def _run(body: Round[T], _: int, count: Array, carry: T, moving: Any, fixed: Any) -> T:
    return count_up(count, lambda i, carry: body(i, carry, moving, fixed), carry)


def _forward(body: Round[T], most: int, count: Array, carry: T, moving: Any, fixed: Any) -> tuple[T, Any]:
    def record(i: Array, state: tuple[T, Any]) -> tuple[T, Any]:
        tape = jax.tree.map(lambda table, x: put(table, Block(i), x), state[1], state[0])
        return body(i, state[0], moving, fixed), tape

    blank = jax.tree.map(lambda x: scratch((most, *x.shape), x.dtype), carry)
    carry, tape = count_up(count, record, (carry, blank))
    return carry, (count, tape, moving, fixed)


def _backward(body: Round[T], _: int, saved: Any, cotangent: T) -> tuple[None, T, Any, None]:
    count, tape, moving, fixed = saved

    def reverse_round(done: Array, cotangents: tuple[T, Any]) -> tuple[T, Any]:
        i = count - 1 - done
        before = jax.tree.map(lambda table: take(table, Block(i)), tape)
        carry, more = jax.vjp(lambda *inputs: body(i, *inputs, fixed), before, moving)[1](cotangents[0])  # type: ignore[call-arg]
        return carry, jax.tree.map(jnp.add, cotangents[1], more)

    return None, *count_up(count, reverse_round, (cotangent, jax.tree.map(jnp.zeros_like, moving))), None


_taped = functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))(_run)
_taped.defvjp(_forward, _backward)


def repeat(reverse: bool, body: Round[T], most: int, count: Array, carry: T, moving: Any, fixed: Any) -> T:
    """Runs `carry = body(i, carry, moving, fixed)` for `count` rounds.

    It is differentiable in the carry and in `moving`, which hold floats, but not in `fixed`. With `reverse`, its VJP
    records the carry of each round on a tape of `most` entries, so `count` must not exceed `most`.
    """
    return (_taped if reverse else _run)(body, most, count, carry, moving, fixed)
