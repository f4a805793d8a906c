"""Maintains a dynamic BVH of AABBs with 16 children per node, over leaves in Morton order.

A leaf that moves only enlarges its ancestors. The BVH of a world is rebuilt when each leaf has moved a few times on
average, so that a move has a constant amortised cost, and a search is logarithmic in the number of bodies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.bvh import EMPTY
from jaxsleep._runtime.access import NOWHERE, Span, combine, integer, only, put, scratch, take, used
from jaxsleep._runtime.lists import WORD, Rows, arange, ceil_divide, count_up
from jaxsleep._runtime.math import all_of
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import world_of
from jaxsleep._state.state import DynamicBVH

T = TypeVar("T")

FAN = 16
_MOST_LEVELS = 8  # for 2³² leaves
REBUILD_MOVES = 6  # for each leaf; sorting costs as much as several moves
UNSORTED_MOST = 64  # colliders; so few are searched as fast in any order
_USUAL_OVERLAPS = 4  # of one AABB, with its own


class Levels(NamedTuple):
    """Describes the layout of the BVH. Levels are counted up from the leaves, and stored from the root down."""

    starts: Any  # the first node of each level; 0 from the root on
    depth: Any
    nodes: Any

    @classmethod
    def of(cls, leaves: int) -> "Levels":
        """Lays out a BVH with so many leaves. For a symbolic number of leaves, the fields are traced."""
        xp: Any = np if isinstance(leaves, int) else jnp
        last = (integer(leaves) - 1) >> (4 * xp.arange(_MOST_LEVELS, dtype="int32"))  # the last node of each level
        exists = (last > 0) | (xp.arange(_MOST_LEVELS) == 0)
        sizes = xp.where(exists, (last | (FAN - 1)) + 1, 0)
        nodes = sizes.sum(dtype="int32")
        return cls(nodes - xp.cumsum(sizes, dtype="int32"), exists.sum(dtype="int32"), nodes)

    def start(self, level: Array) -> Array:
        return take(jnp.asarray(self.starts), level)


def overlap(a: Array, b: Array) -> Array:
    """Tells whether two AABBs overlap. Each is stored as (low, -high)."""
    return all_of((a[..., i] <= -b[..., i + 3]) & (b[..., i] <= -a[..., i + 3]) for i in range(3))


def leaf_rows(pool: Pool, bvh: DynamicBVH, colliders: Array) -> Array:
    """Returns the rows of `bvh.nodes` that hold the leaves of these colliders."""
    nodes = pool.per_world(bvh.nodes)
    first = world_of(colliders, pool.parts) * nodes + (nodes - ceil_divide(pool.parts, FAN) * FAN)
    return only(used(colliders), first + take(bvh.place, colliders))


def leaf_boxes(pool: Pool, bvh: DynamicBVH, colliders: Array) -> Array:
    """Returns the fat AABBs of these colliders."""
    return take(bvh.nodes, leaf_rows(pool, bvh, colliders))


def _enlarge_ancestors(levels: Levels, nodes: Array, first: Array, place: Array, boxes: Array) -> Array:
    def climb(i: Array, nodes: Array) -> Array:
        node = first + levels.start(i + 1) + jnp.right_shift(place, 4 * (i + 1))
        return combine("min", nodes, only(used(place), node), boxes)

    return count_up(levels.depth - 1, climb, nodes)


def _morton_keys(boxes: Array) -> list[Array]:
    """Returns a Morton code as two keys of 30 bits, so that one distant body does not crowd the rest into one cell."""
    bounded = (abs(boxes) < FAR / 2).all(1, keepdims=True)
    centers = jnp.where(bounded, boxes[:, :3] - boxes[:, 3:], 0)
    low = centers.min(0, keepdims=True)
    cells = ((centers - low) / ((centers - low).max() + 1e-9) * (2**20 - 1)).astype("int32")

    def interleave(x: Array) -> Array:
        for shift, mask in ((16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249)):
            x = (x | x << shift) & mask
        return jnp.where(bounded[:, 0], x[:, 0] | x[:, 1] << 1 | x[:, 2] << 2, NOWHERE)

    return [interleave(cells >> 10), interleave(cells & 1023)]


def _rebuild(pool: Pool, world: Array, bvh: DynamicBVH) -> DynamicBVH:
    levels, slots, first = Levels.of(pool.parts), arange(pool.parts), world * pool.per_world(bvh.nodes)
    colliders, leaves = world * pool.parts + slots, first + levels.starts[0] + slots
    boxes = take(bvh.nodes, leaves)
    *_, old_place, order = lax.sort([*_morton_keys(boxes), slots, take(bvh.order, colliders)], num_keys=3)
    boxes = take(boxes, old_place)
    nodes = put(put(bvh.nodes, first + arange(pool.per_world(bvh.nodes)), EMPTY), leaves, boxes)
    return bvh.replace(
        nodes=_enlarge_ancestors(levels, nodes, first, slots, boxes),
        order=put(bvh.order, colliders, order),
        place=put(bvh.place, order + world * pool.parts, slots),
    )


def refit(pool: Pool, bvh: DynamicBVH, moves: Array, movers: Rows) -> tuple[DynamicBVH, Array]:
    """Refits the BVH to the leaves that moved, and rebuilds it when due. `moves` counts the moves of each world."""
    levels = Levels.of(pool.parts)

    def grow(rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        nodes, moves = carry
        world, place = world_of(rows, pool.parts), only(used(rows), take(bvh.place, rows))
        boxes = take(nodes, leaf_rows(pool, bvh, rows))
        return _enlarge_ancestors(levels, nodes, world * levels.nodes, place, boxes), combine("add", moves, world, 1)

    nodes, moves = movers.fold(grow, (bvh.nodes, moves))
    bvh, degraded = bvh.replace(nodes=nodes), moves >= REBUILD_MOVES * integer(pool.parts)
    if pool.mode.native or pool.parts > UNSORTED_MOST:
        due = Rows.of(degraded & (integer(pool.parts) > UNSORTED_MOST), 1)
        bvh = due.fold(lambda world, bvh: _rebuild(pool, world[0], bvh), bvh)
    return bvh, jnp.where(degraded, 0, moves)


def _search_all_leaves(
    pool: Pool, bvh: DynamicBVH, owners: Array, boxes: Array, found: Callable[[Array, Array, T], T], carry: T
) -> T:
    """Does what `search` does in one pass, which an accelerator runs faster than a descent of a small BVH."""
    world = world_of(owners, pool.parts)
    leaves = pool.by_world(bvh.nodes)[:, Levels.of(pool.parts).starts[0] :][:, : pool.parts]
    hits = used(owners)[:, None] & overlap(take(leaves, world), boxes[:, None])

    def report(items: Array, carry: T) -> T:
        lane = world_of(items, pool.parts)
        first, valid = take(world, lane) * pool.parts, used(items)
        other = first + take(bvh.order, first + items - lane * pool.parts)
        return found(only(valid, take(owners, lane)), only(valid, other), carry)

    listed = Rows.of(hits.ravel(), len(owners) * min(_USUAL_OVERLAPS, pool.parts))
    return listed.replace(dense=True).for_kernels().fold(report, carry)


def search(
    pool: Pool, bvh: DynamicBVH, owners: Array, boxes: Array, found: Callable[[Array, Array, T], T], carry: T
) -> T:
    """Calls `carry = found(owner, collider, carry)` on chunks of the leaves that overlap each AABB of one chunk.

    `owners` are collider rows that give each AABB its world. The search is depth-first over chunks, which bounds its
    memory. It reports in the order of the owners and then of the leaves, whatever else is in the chunk.
    """
    if not pool.mode.native and pool.parts <= UNSORTED_MOST:
        return _search_all_leaves(pool, bvh, owners, boxes, found, carry)
    levels, width = Levels.of(pool.parts), len(owners)
    room = FAN * width  # per level, from the root; an item is node * width + lane
    most = _MOST_LEVELS if pool.mode.native else int(levels.depth)
    groups, world = bvh.nodes.reshape(-1, FAN, 6), world_of(owners, pool.parts)

    def items_at(queue: Array, level: Any, cursor: Array, count: Array) -> tuple[Array, Array, Array]:
        items = take(queue, Span(level * room + cursor, width))
        valid = arange(width) + cursor < count
        items = jnp.where(valid, items, 0)
        return valid, lax.div(items, np.int32(width)), lax.rem(items, np.int32(width))

    def expand(state: tuple[Array, Array, Array, T]) -> tuple[Array, Array, Array, T]:
        queue, cursors, counts, carry = state
        level = jnp.where(cursors < counts, arange(most), 0).max()
        valid, node, lane = items_at(queue, level, cursors[level], counts[level])
        group = take(world, lane) * (levels.nodes // FAN) + levels.start(levels.depth - 1 - level) // FAN + node
        hits = (valid[:, None] & overlap(take(groups, group), take(boxes, lane)[:, None])).reshape(-1)
        children = (node[:, None] * FAN + arange(FAN)[None]) * width + lane[:, None]
        below = Rows(queue, (level + 1) * room, width).append(children.reshape(-1), hits)
        queue, count = below.index, below.count - (level + 1) * room

        def report(k: Array, carry: T) -> T:
            valid, leaf, lane = items_at(queue, levels.depth, k * width, count)
            first = take(world, lane) * pool.parts
            return found(only(valid, take(owners, lane)), only(valid, first + take(bvh.order, first + leaf)), carry)

        carry = count_up(jnp.where(level == levels.depth - 1, ceil_divide(count, width), 0), report, carry)
        here, next_level = arange(most) == level, (arange(most) == level + 1) & (level + 1 < levels.depth)
        return (
            queue,
            jnp.where(next_level, 0, jnp.where(here, cursors + width, cursors)),
            jnp.where(next_level, count, counts),
            carry,
        )

    queue = put(scratch(((most + 1) * room + WORD,), "int32"), Span(jnp.int32(0), width), arange(width))
    counts = jnp.where(arange(most) == 0, used(owners).sum(dtype="int32"), 0)
    return lax.while_loop(lambda s: (s[1] < s[2]).any(), expand, (queue, jnp.zeros_like(counts), counts, carry))[3]
