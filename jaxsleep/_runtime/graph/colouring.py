"""Colours the edges of a graph greedily and in parallel, so that no two edges of one colour share a node."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._runtime.access import combine, integer, only, put, take, used
from jaxsleep._runtime.lists import Rows, count_up

BLANK = -2  # marks an uncoloured edge
_USUAL_ROUNDS = 2  # a dense list takes so many before it asks whether more are needed


def colour_edges(
    colour: Array, edges: Rows, blank: Rows, ends: Callable[[Array], Array], nodes: int, colours: int, period: int
) -> Array:
    """Gives each `BLANK` edge the lowest colour that is free at both its ends, by Jones–Plassmann rounds.

    `blank` must list all such edges. The last colour takes the edges that find no free one, so its edges may share
    nodes. An edge's priority depends only on its row modulo `period`, so a world's colours do not depend on the rest of
    the batch.
    """
    last = colours - 1

    def occupy(taken: Array, nodes: Array, chosen: Array) -> Array:
        bit = jnp.where((chosen >= 0) & (chosen < last), jnp.left_shift(1, chosen.astype("int32")), 0)
        return combine("add", taken, nodes, jnp.stack([bit, bit]))

    def waiting(colour: Array, rows: Array) -> tuple[Array, Array, Array]:
        waits = used(rows) & (take(colour, rows) == BLANK)
        # Hashed priorities colour a third of a path in each round. An odd multiplier keeps them distinct.
        priority = lax.rem(rows, integer(period)).astype("uint32") * jnp.uint32(0x9E3779B1)
        return waits, only(waits[None], ends(rows)), priority

    def colour_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def claim(rows: Array, first: Array) -> Array:
            _, nodes, priority = waiting(carry[0], rows)
            return combine("min", first, nodes, jnp.stack([priority, priority]))

        first = blank.fold(claim, jnp.full(nodes, 2**32 - 1, "uint32"))

        def choose(rows: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            colour, taken, unfinished = carry
            waits, nodes, priority = waiting(colour, rows)
            wins = (~used(nodes) | (take(first, nodes) >= priority[None])).all(0)
            a, b = jnp.where(used(nodes), take(taken, nodes), 0)
            lowest = lax.population_count((a | b) & ~((a | b) + 1))
            done = waits & (wins | (lowest == last))
            taken = occupy(taken, only(done[None], nodes), lowest)
            return put(colour, only(done, rows), lowest), taken, unfinished | (waits & ~done).any()

        return blank.fold(choose, (carry[0], carry[1], jnp.bool_(False)))

    needed = blank.count > 0
    taken = edges.fold(lambda rows, t: occupy(t, ends(rows), take(colour, rows)), jnp.zeros(nodes, "int32"), needed)
    start = colour, taken, needed
    start = count_up(_USUAL_ROUNDS, lambda _, carry: colour_round(carry), start) if blank.dense else start
    return lax.while_loop(lambda c: c[2], colour_round, start)[0]
