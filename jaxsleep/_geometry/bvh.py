"""A tree of boxes with eight children per node, and a search in which each lane walks it by itself, nearest first.

A box is stored as (low, -high), so that one `min` merges two.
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
EMPTY = 4 * FAR  # in all six entries of a box that overlaps nothing
_ALL = 2**FAN - 1
_DEPTH = 9  # levels; a node's number has 23 bits, so no tree has more


class BVH(NamedTuple):
    boxes: Any  # (node, FAN, 6), of the children; the root is node 0
    first: Any  # (node,), the first child; for leaves, its complement


def spatial_order(points: np.ndarray) -> np.ndarray:
    """An order in which each aligned run of 2ᵏ points is compact: it is half of the next, along its longest side."""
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


def group_boxes(xp: Any, leaves: Any) -> BVH:
    """The tree over boxes in this order. `xp` is NumPy or `jax.numpy`."""
    levels: list[Any] = []
    while not levels or len(leaves) > 1:
        levels.insert(0, xp.pad(leaves, ((0, -len(leaves) % FAN), (0, 0)), constant_values=EMPTY).reshape(-1, FAN, 6))
        leaves = levels[0].min(1)
    ends = np.cumsum(list(map(len, levels)))
    first = [end + FAN * np.arange(len(level)) for end, level in zip(ends, levels[:-1], strict=False)]
    first.append(~(FAN * np.arange(len(levels[-1]))))
    return BVH(xp.concatenate(levels), np.concatenate(first).astype("int32"))


class Probe(Protocol):
    def score(self, box: Vec) -> Scalar:
        """Lower is nearer, and infinity is never visited."""


class Beam(NamedTuple):
    """A box that moves along a line. Its score for another is how far it goes until they meet, or -FAR if they do."""

    low: Vec
    high: Vec
    inverse: Vec  # of the direction

    @classmethod
    def of(cls, center: Vec, half: Vec, direction: Vec) -> "Beam":
        return cls(center - half, center + half, Vec(reciprocal(sign(x) * maximum(abs(x), 1e-12)) for x in direction))

    def score(self, box: Vec) -> Scalar:
        sides = zip((box[:3] - self.high) * self.inverse, (-box[3:] - self.low) * self.inverse, strict=True)
        enters, leaves = zip(
            *(select(k > 0, t, t[::-1]) for k, t in zip(self.inverse, sides, strict=True)), strict=True
        )
        enter = most(enters)
        return select(maximum(enter, 0.0) <= least(leaves) * (1 + 1e-6), select(enter > 0, enter, -FAR), np.inf)


class Ball(NamedTuple):
    """A box in a sphere with the same centre. Its score for another box is a lower bound of their signed distance."""

    center: Vec
    half: Vec
    radius: Scalar

    def score(self, box: Vec) -> Scalar:
        beyond = Vec(map(maximum, box[:3] - self.center, box[3:] + self.center))

        def length(gaps: Vec) -> Scalar:
            return root(total(maximum(x, 0.0) ** 2 for x in gaps)) + select(most(gaps) < 0, most(gaps), 0.0)

        return select(box[0] < EMPTY, maximum(length(beyond) - self.radius, length(beyond - self.half)), np.inf)


class _Walk(NamedTuple):
    stack: Vec  # each entry is a node, followed by a bit for each child that is still to be visited; 0 is the bottom
    firsts: Vec  # the first leaf of each group that was found
    masks: Vec  # which leaves of that group are near enough

    @property
    def going(self) -> Scalar:
        return (self.stack[0] != 0) & (self.masks[-1] == 0)


def _step(walk: _Walk, probe: Probe, bound: Scalar, boxes: Vec, first: Scalar) -> _Walk:
    top, zero = walk.stack[0], 0 * first
    scores = [probe.score(box) for box in boxes]
    near = [((top & 1 << k) != 0) & (score <= bound) & (score < FAR) for k, score in enumerate(scores)]
    mask = total(select(flag, zero + (1 << k), 0) for k, flag in enumerate(near))
    _, child = best((select(near[k], -score, -np.inf), zero + k) for k, score in enumerate(scores))
    rest, below = mask & ~(1 << child), (first + child) << FAN | _ALL
    stack = select(rest != 0, Vec([below, top & ~_ALL | rest, *walk.stack[1:-1]]), Vec([below, *walk.stack[1:]]))
    stack = select((mask != 0) & (first >= 0), stack, Vec([*walk.stack[1:], zero]))
    groups = Vec([~first, *walk.firsts[:-1]]), Vec([mask, *walk.masks[:-1]])
    return select(walk.going, _Walk(stack, *select((mask != 0) & (first < 0), groups, walk[1:])), walk)


class Items(NamedTuple):
    """A chunk of the leaves that were found. An unused item has `NOWHERE` for its lane and its place."""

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
    """Calls `visit` for the leaves whose score is within each lane's `bound(carry)`. A lane with a root of -1 is idle.

    In each round a lane collects up to `groups` nodes of leaves; those of all lanes are visited; then comes `finish`.
    Lanes may have trees of their own with the same shape, whose nodes start `shift` rows on.
    """
    width, boxes, first = len(roots), jnp.asarray(tree.boxes), jnp.asarray(tree.first)
    zero = jnp.zeros_like(roots)

    def play_round(state: tuple[Vec, T]) -> tuple[Vec, T]:
        stack, carry = state
        limit = bound(carry)

        def step(walk: _Walk) -> _Walk:
            node = walk.stack[0] >> FAN
            return fused(_step, walk, probe, limit, unstacked(take(boxes, node + shift)), take(first, node + shift))

        walk = lax.while_loop(lambda walk: walk.going.any(), step, _Walk(stack, *[Vec([zero] * groups)] * 2))
        firsts, masks = (jnp.stack(list(x))[:, None] for x in walk[1:])
        children = arange(FAN)[None, :, None]
        leaves = (firsts + children).ravel()

        def each(place: Array, carry: T) -> T:
            return visit(Items(only(used(place), lax.rem(place, np.int32(width))), take(leaves, place), place), carry)

        return walk.stack, finish(Rows.of((masks >> children & 1).ravel() != 0, width).fold(each, carry))

    stack = Vec([jnp.where(roots < 0, 0, roots << FAN | _ALL), *[zero] * _DEPTH])
    return lax.while_loop(lambda state: (state[0][0] != 0).any(), play_round, (stack, carry))[1]


def rows_of(tree: T, index: Array) -> T:
    return jax.tree.map(lambda x: take(x, index), tree)


def keep_lowest(items: Items, found: T, kept: T) -> T:
    """For each lane, its item with the lowest score if that beats the one `kept`. The score is the first leaf."""
    score, lowest = jax.tree.leaves(found)[0], jax.tree.leaves(kept)[0]
    lane = only(score < take(lowest, items.lane), items.lane)
    wins = only(score == take(combine("min", lowest, lane, score), lane), lane)
    winner = combine("min", jnp.full(lowest.shape, NOWHERE, "int32"), wins, arange(len(score)))
    return select(used(winner), rows_of(found, winner), kept)
