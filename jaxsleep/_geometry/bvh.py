"""Builds an eight-way BVH of AABBs, which each lane traverses by itself, nearest child first.

An AABB is stored as (low, -high), so that one `min` merges two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import FAR
from jaxsleep._runtime.access import NOWHERE, combine, only, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import Rows, arange
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    best,
    least,
    maximum,
    most,
    reciprocal,
    root,
    select,
    sign,
    total,
    unstacked,
)

T = TypeVar("T")

FAN = 8
EMPTY = 4 * FAR  # in all six entries of an AABB that overlaps nothing
_ALL = 2**FAN - 1
_DEPTH = 9  # levels; a node's number has 23 bits, so no tree has more


class BVH(NamedTuple):
    """Stores the nodes of a bounding volume hierarchy, level by level from the root."""

    boxes: Any  # (node, FAN, 6), the AABBs of the children; the root is node 0
    first: Any  # (node,), the first child; for leaves, its complement


def spatial_order(points: np.ndarray) -> np.ndarray:
    """Orders points by median splits along the longest axis, as in a k-d tree, so each aligned run of 2ᵏ is compact."""
    size = 2 ** int(np.ceil(np.log2(len(points))))
    order, points = np.arange(size), np.pad(points.T, ((0, 0), (0, size - len(points))), constant_values=np.nan)
    count = np.count_nonzero(np.isfinite(points[0]))
    while size > FAN:
        rows = order[: -(-count // size) * size].reshape(-1, size)
        runs = points[:, rows]
        longest = (np.fmax.reduce(runs, 2) - np.fmin.reduce(runs, 2)).argmax(0)
        keys = np.take_along_axis(runs, longest[None, :, None], 0)[0]
        order, size = np.take_along_axis(rows, np.argsort(keys, 1, kind="stable"), 1).ravel(), size // 2
    return order[:count]


def build_bvh(xp: Any, leaves: Any) -> BVH:
    """Builds a BVH bottom-up over AABBs in the given order. `xp` is NumPy or `jax.numpy`."""
    levels: list[Any] = []
    while not levels or len(leaves) > 1:
        levels.insert(0, xp.pad(leaves, ((0, -len(leaves) % FAN), (0, 0)), constant_values=EMPTY).reshape(-1, FAN, 6))
        leaves = levels[0].min(1)
    ends = np.cumsum(list(map(len, levels)))
    first = [end + FAN * np.arange(len(level)) for end, level in zip(ends, levels[:-1], strict=False)]
    first.append(~(FAN * np.arange(len(levels[-1]))))
    return BVH(xp.concatenate(levels), np.concatenate(first).astype("int32"))


class Probe(Protocol):
    """Scores the AABBs of a BVH for a traversal."""

    def score(self, box: Vec) -> Scalar:
        """Returns a score that is lower for a nearer AABB. One that scores infinity is never visited."""


class SweptAABB(NamedTuple):
    """Sweeps an AABB along a line, and scores another AABB by the slab method.

    The score is the time of impact in multiples of the direction, -FAR if they overlap already, or infinity for a miss.
    """

    low: Vec
    high: Vec
    inverse: Vec  # the reciprocal of each component of the direction

    @classmethod
    def of(cls, center: Vec, half: Vec, direction: Vec) -> "SweptAABB":
        return cls(center - half, center + half, Vec(reciprocal(sign(x) * maximum(abs(x), 1e-12)) for x in direction))

    def score(self, box: Vec) -> Scalar:
        sides = zip((box[:3] - self.high) * self.inverse, (-box[3:] - self.low) * self.inverse, strict=True)
        enters, leaves = zip(
            *(select(k > 0, t, t[::-1]) for k, t in zip(self.inverse, sides, strict=True)), strict=True
        )
        enter = most(enters)
        return select(maximum(enter, 0.0) <= least(leaves) * (1 + 1e-6), select(enter > 0, enter, -FAR), np.inf)


class DistanceProbe(NamedTuple):
    """Bounds a shape by an AABB and a concentric sphere. It scores an AABB by a lower bound on the signed distance."""

    center: Vec
    half: Vec
    radius: Scalar

    def score(self, box: Vec) -> Scalar:
        beyond = Vec(map(maximum, box[:3] - self.center, box[3:] + self.center))

        def length(gaps: Vec) -> Scalar:
            return root(total(maximum(x, 0.0) ** 2 for x in gaps)) + select(most(gaps) < 0, most(gaps), 0.0)

        return select(box[0] < EMPTY, maximum(length(beyond) - self.radius, length(beyond - self.half)), np.inf)


class _Traversal(NamedTuple):
    """Holds the traversal stack of a lane, and the groups of leaves that it has collected in this round."""

    stack: Vec  # each entry is a node, followed by a bit for each child that is still to be visited; 0 is the bottom
    firsts: Vec  # the first leaf of each group that was found
    masks: Vec  # which leaves of that group are near enough

    @property
    def unfinished(self) -> Scalar:
        return (self.stack[0] != 0) & (self.masks[-1] == 0)


def _traversal_step(traversal: _Traversal, probe: Probe, bound: Scalar, boxes: Vec, first: Scalar) -> _Traversal:
    """Tests the children of the top node, and descends into the nearest, collects the leaves, or pops the node."""
    top, zero = traversal.stack[0], 0 * first
    scores = [probe.score(box) for box in boxes]
    near = [((top & 1 << k) != 0) & (score <= bound) & (score < FAR) for k, score in enumerate(scores)]
    mask = total(select(flag, zero + (1 << k), 0) for k, flag in enumerate(near))
    _, child = best((select(near[k], -score, -np.inf), zero + k) for k, score in enumerate(scores))
    rest, below = mask & ~(1 << child), (first + child) << FAN | _ALL
    stack = select(
        rest != 0, Vec([below, top & ~_ALL | rest, *traversal.stack[1:-1]]), Vec([below, *traversal.stack[1:]])
    )
    stack = select((mask != 0) & (first >= 0), stack, Vec([*traversal.stack[1:], zero]))
    groups = Vec([~first, *traversal.firsts[:-1]]), Vec([mask, *traversal.masks[:-1]])
    return select(
        traversal.unfinished, _Traversal(stack, *select((mask != 0) & (first < 0), groups, traversal[1:])), traversal
    )


class Items(NamedTuple):
    """Holds a chunk of the leaves that a traversal found. An unused item has `NOWHERE` for its lane and its place."""

    lane: Array
    leaf: Array
    place: Array  # in a table of shape (groups * FAN, lane), flattened; no two items of a round share one


def traverse_bvh(
    tree: BVH,
    roots: Array,
    probe: Probe,
    bound: Callable[[T], Array],
    visit: Callable[[Items, T], T],
    carry: T,
    *,
    groups: int = 1,
    finish: Callable[[T], T] = lambda carry: carry,
    shift: Any = 0,
) -> T:
    """Calls `visit` for the leaves whose score is within each lane's `bound(carry)`. A lane with root -1 is idle.

    In each round, every lane collects up to `groups` nodes of leaves, the leaves of all lanes are visited, and then
    `finish` runs. Lanes may have BVHs of their own with the same topology, whose nodes start `shift` rows on.
    """
    width, boxes, first = len(roots), jnp.asarray(tree.boxes), jnp.asarray(tree.first)
    zero = jnp.zeros_like(roots)

    def one_round(state: tuple[Vec, T]) -> tuple[Vec, T]:
        stack, carry = state
        limit = bound(carry)

        def step(traversal: _Traversal) -> _Traversal:
            node = traversal.stack[0] >> FAN
            return fused(
                _traversal_step,
                traversal,
                probe,
                limit,
                unstacked(take(boxes, node + shift)),
                take(first, node + shift),
            )

        traversal = lax.while_loop(
            lambda traversal: traversal.unfinished.any(), step, _Traversal(stack, *[Vec([zero] * groups)] * 2)
        )
        firsts, masks = (jnp.stack(list(x))[:, None] for x in traversal[1:])
        children = arange(FAN)[None, :, None]
        leaves = (firsts + children).ravel()

        def each(place: Array, carry: T) -> T:
            return visit(Items(only(used(place), lax.rem(place, np.int32(width))), take(leaves, place), place), carry)

        return traversal.stack, finish(Rows.of((masks >> children & 1).ravel() != 0, width).fold(each, carry))

    stack = Vec([jnp.where(roots < 0, 0, roots << FAN | _ALL), *[zero] * _DEPTH])
    return lax.while_loop(lambda state: (state[0][0] != 0).any(), one_round, (stack, carry))[1]


def rows_of(tree: T, index: Array) -> T:
    """Gathers these rows from every array of a pytree."""
    return jax.tree.map(lambda x: take(x, index), tree)


def keep_lowest(items: Items, found: T, kept: T) -> T:
    """Returns each lane's lowest-scoring item, if it beats the one `kept`. The score is the pytree's first leaf."""
    score, lowest = jax.tree.leaves(found)[0], jax.tree.leaves(kept)[0]
    lane = only(score < take(lowest, items.lane), items.lane)
    wins = only(score == take(combine("min", lowest, lane, score), lane), lane)
    winner = combine("min", jnp.full(lowest.shape, NOWHERE, "int32"), wins, arange(len(score)))
    return select(used(winner), rows_of(found, winner), kept)
