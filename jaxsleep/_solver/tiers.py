"""Chooses the width of the solver's chunks on an accelerator, so that sleep saves work there.

Each pass over bodies has a static size, since a loop that ended at the last awake body would wait for the host. So a
large batch has the solver twice, and takes the narrow one when the bodies that move fit into it.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from jax import lax

from jaxsleep._runtime.lists import Rows, ceil_divide
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.state import State

T = TypeVar("T")

_NARROWER = 8  # times
_LEAST_BODIES = 4096  # fewer cannot fill a device, so that a narrow solver would only lengthen the compilation


def _may_be_narrow(worlds: State, pool: Pool) -> bool:
    """Rules out scenes that are mostly robots or hold soft bodies, whose time does not go into passes over bodies."""
    joints = 0 if worlds.multibody is None else worlds.multibody.joints.kind.size
    return pool.size >= max(_LEAST_BODIES, joints * _NARROWER) and worlds.soft is None and not pool.mode.derivative


def in_tiers(
    worlds: State, pool: Pool, bodies: Rows, pairs: Rows, solve: Callable[[T, Pool, Rows, Rows], T], carry: T
) -> T:
    """Calls `solve(carry, pool, bodies, pairs)`. A colour has at most one pair per body, so both get one width."""
    sizes = pool.size, worlds.pairs.flags.size

    def run(sizes: tuple[int, ...], carry: T) -> T:
        own = dataclasses.replace(pool, chunk=sizes[0])
        return solve(carry, own, bodies.resized(sizes[0], own.width), pairs.resized(sizes[1], own.width))

    if not _may_be_narrow(worlds, pool):
        return run(sizes, carry)
    narrow = tuple(ceil_divide(size, _NARROWER) for size in sizes)
    fits = (bodies.count <= narrow[0]) & (pairs.count <= narrow[1])
    return lax.cond(fits, lambda carry: run(narrow, carry), lambda carry: run(sizes, carry), carry)
