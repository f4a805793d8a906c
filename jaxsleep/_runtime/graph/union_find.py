"""Finds connected components inside `jit`, by parallel union-find."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._runtime.access import combine, only, put, take, used
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.math import any_of

_Ends = Callable[[Array], Array]

# Every two rounds halve the number of sets. The cap is for a corrupt state, where an edge to an unlisted node would
# never converge.
_MOST_ROUNDS = 64


def components(parent: Array, nodes: Rows, edges: Sequence[tuple[Rows, _Ends]]) -> Array:
    """Points each listed node at the lowest node of its connected component.

    Each node must start at the lowest node of a set already known to be connected, such as itself. Each list of edges
    comes with a function from a chunk to its (2, lane) nodes, which are `NOWHERE` for a row that is no edge. Hooking
    and pointer jumping take a logarithmic number of rounds, whereas label propagation takes as many as the graph's
    diameter.
    """

    def hook(ends: _Ends, rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        parent, changed = carry
        nodes = ends(rows)
        a, b = take(parent, nodes)
        apart = used(nodes[0]) & (a != b)
        return combine("min", parent, only(apart, jnp.maximum(a, b)), jnp.minimum(a, b)), changed | apart.any()

    def jump(rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        parent, changed = carry
        old = take(parent, rows)
        new = take(parent, old)
        return put(parent, rows, new), changed | (used(rows) & (new != old)).any()

    def merge(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        parent, hooked = carry[0], jnp.bool_(False)
        for listed, ends in edges:
            parent, hooked = listed.fold(functools.partial(hook, ends), (parent, hooked))
        flatten = lax.while_loop(lambda c: c[1], lambda c: nodes.fold(jump, (c[0], jnp.bool_(False))), (parent, hooked))
        return flatten[0], hooked, carry[2] + 1

    start = parent, any_of(listed.count > 0 for listed, _ in edges), jnp.int32(0)
    return lax.while_loop(lambda c: c[1] & (c[2] < _MOST_ROUNDS), merge, start)[0]
