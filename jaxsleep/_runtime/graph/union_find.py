"""Finds connected components inside `jit`, by parallel union-find."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._runtime.access import combine, only, put, take, used
from jaxsleep._runtime.lists import Rows, count_up
from jaxsleep._runtime.math import any_of

_Ends = Callable[[Array], Array]

# Every two rounds halve the number of sets. The cap is for a corrupt state, where an edge to an unlisted node would
# never converge.
_MOST_ROUNDS = 64
# Dense lists take so many rounds, of so many jumps, before they ask whether any more are needed.
_USUAL_ROUNDS, _USUAL_JUMPS = 2, 3


def components(parent: Array, nodes: Rows, edges: Sequence[tuple[Rows, _Ends]]) -> Array:
    """Points each listed node at the lowest node of its connected component.

    Each node must start at the lowest node of a set already known to be connected, such as itself. Each list of edges
    comes with a function from a chunk to its (2, lane) nodes, which are `NOWHERE` for a row that is no edge. Hooking
    and pointer jumping take a logarithmic number of rounds, whereas label propagation takes as many as the graph's
    diameter.
    """

    def hook(ends: _Ends, rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        parent, changed = carry
        both = ends(rows)
        a, b = take(parent, both)
        apart = used(both[0]) & (a != b)
        high = jnp.maximum(a, b)
        is_root = take(parent, high) == high if nodes.dense else True  # a usual round may leave a tree deep
        return combine("min", parent, only(apart & is_root, high), jnp.minimum(a, b)), changed | apart.any()

    def jump(rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        parent, changed = carry
        old = take(parent, rows)
        new = take(parent, old)
        return put(parent, rows, new), changed | (used(rows) & (new != old)).any()

    def hook_all(parent: Array) -> tuple[Array, Array]:
        hooked = jnp.bool_(False)
        for listed, ends in edges:
            parent, hooked = listed.fold(functools.partial(hook, ends), (parent, hooked))
        return parent, hooked

    def jump_all(parent: Array) -> tuple[Array, Array]:
        return nodes.fold(jump, (parent, jnp.bool_(False)))

    def merge(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        parent, hooked = hook_all(carry[0])
        flatten = lax.while_loop(lambda c: c[1], lambda c: jump_all(c[0]), (parent, hooked | nodes.dense))
        return flatten[0], hooked, carry[2] + 1

    def usual_round(_: Array, parent: Array) -> Array:
        return count_up(_USUAL_JUMPS, lambda _, parent: jump_all(parent)[0], hook_all(parent)[0])

    if nodes.dense:
        parent = count_up(_USUAL_ROUNDS, usual_round, parent)
        unfinished = hook_all(parent)[1] | jump_all(parent)[1]
    else:
        unfinished = any_of(listed.count > 0 for listed, _ in edges)
    return lax.while_loop(lambda c: c[1] & (c[2] < _MOST_ROUNDS), merge, (parent, unfinished, jnp.int32(0)))[0]
