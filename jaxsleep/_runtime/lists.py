"""Provides lists of row numbers with a dynamic length, and the loops that walk them chunk by chunk."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxsleep._runtime.access import NOWHERE, Span, combine, integer, only, put, scratch, take, used
from jaxsleep._runtime.primitives.make import make_primitive

T = TypeVar("T")

WORD = 16  # lanes whose flags are packed into one word; every chunk width is a multiple of it
_MOST_IDLE = 2**18  # lanes; about as many as a large GPU runs at once

_independent = make_primitive("independent", lambda k, count, grain: [k], lambda k, count, grain: [k])


def count_up(count: Any, body: Callable[[Array, T], T], carry: T, grain: int = 0) -> T:
    """Runs the equivalent of `lax.fori_loop(0, count, body, carry)` with an int32 counter.

    A nonzero `grain` promises that no iteration reads or writes a row of the carry that another writes. Native code
    then runs the loop in parallel, with `grain` iterations per task.
    """
    count = integer(count)

    def trip(state: tuple[Array, T]) -> tuple[Array, T]:
        k = _independent.bind(state[0], count, grain=grain)[0] if grain else state[0]
        return lax.add(k, np.int32(1)), body(k, state[1])

    return lax.while_loop(lambda state: lax.lt(state[0], count), trip, (integer(0), carry))[1]


def count_chunks(chunks: Any, body: Callable[[Array, T], T], carry: T, grain: int = 0) -> T:
    """Runs `count_up`, or only its body if the count is the Python integer 1."""
    return (
        body(jnp.int32(0), carry) if isinstance(chunks, int) and chunks == 1 else count_up(chunks, body, carry, grain)
    )


def when(condition: Array | bool, body: Callable[[T], T], carry: T) -> T:
    """Applies `body` to the carry if the condition holds."""
    return body(carry) if condition is True else lax.cond(condition, body, lambda carry: carry, carry)


def ceil_divide(a: Any, b: int) -> Any:
    return (a + (b - 1)) // b


def arange(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def ranks(flags: Array) -> tuple[Array, Array]:
    """Returns the exclusive prefix sum of the flags along the last axis, and their total.

    It packs the flags into words and counts their bits, which is faster than a `cumsum` of the flags.
    """
    size, batch = flags.shape[-1], flags.shape[:-1]
    flags = jnp.pad(flags, [*[(0, 0)] * len(batch), (0, -size % WORD)]).reshape(*batch, -1, WORD)
    bit = jnp.left_shift(1, lax.broadcasted_iota(jnp.int32, flags.shape, flags.ndim - 1))
    words = jnp.where(flags, bit, 0).sum(-1, dtype="int32")
    counts = lax.population_count(words)
    ends = lax.cumsum(counts, counts.ndim - 1)
    before = (ends - counts)[..., None] + lax.population_count(words[..., None] & (bit - 1))
    return before.reshape(*batch, -1)[..., :size], ends[..., -1]


def ranks_in_runs(keys: Array, flags: Array) -> Array:
    """Returns the segmented exclusive prefix sum of the flags. A segment is a run of lanes with the same key."""
    before, _ = ranks(flags)
    starts = keys != jnp.roll(keys, 1)
    return before - lax.cummax(jnp.where(starts, before, 0))


def ranks_among_equals(keys: Array) -> Array:
    """Returns, for each lane whose key is not `NOWHERE`, how many earlier lanes have the same key."""
    lanes = arange(len(keys))
    if len(keys) <= WORD:
        return ((keys[:, None] == keys[None]) & (lanes[None] < lanes[:, None])).sum(1, dtype="int32")
    ordered, lanes = lax.sort([keys, lanes])
    return put(jnp.zeros_like(keys), lanes, ranks_in_runs(ordered, used(ordered)))


def _compacted(entries: Array, length: Array, values: Array, keep: Array) -> list[Array]:
    before, count = ranks(keep)
    return [combine("set", entries, only(keep, length + before), values), length + count]


def _counted(counters: Array, keys: Array) -> list[Array]:
    buckets, width = len(counters), len(keys)
    if buckets > WORD:  # comparing each key with each bucket would cost their product
        return [combine("add", counters, keys, 1), take(counters, keys) + ranks_among_equals(keys)]
    before, counts = ranks(keys[None] == arange(buckets)[:, None])
    own = take(before.reshape(-1), jnp.minimum(keys, buckets - 1) * width + arange(width))
    return [counters + counts, take(counters, keys) + own]


# Appends the kept values to a list by stream compaction, and returns the list and its new length.
_compact = make_primitive("compact", lambda entries, length, *_: [entries, length], _compacted)
# Increments the counter of each key in lane order. Returns the counters, and each lane's count before its increment.
_fetch_and_add = make_primitive("fetch_and_add", lambda *avals: avals, _counted)


class Rows(struct.PyTreeNode):
    """Holds a list of row numbers at the front of a buffer, which has `WORD` spare entries for SIMD stores.

    The entries after the first `count` are uninitialised. The loops over a `dense` list ignore its count, and visit the
    whole buffer, most of them as one chunk. That suits light work on an accelerator, which would otherwise wait for its
    host at each chunk. Lists that are filtered from it are dense too.
    """

    index: Array
    count: Array
    width: int = struct.field(pytree_node=False)
    dense: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def empty(cls, size: int, width: int) -> Self:
        """Makes an empty list with room for `size` rows."""
        return cls(scratch((ceil_divide(size, width) * width + WORD,), "int32"), jnp.int32(0), width)

    @classmethod
    def of(cls, mask: Array, width: int) -> Self:
        """Lists the rows at which a flat mask is true."""
        return cls.empty(mask.size, width).append(arange(mask.size), mask)

    @property
    def chunks(self) -> Any:
        """Returns the number of chunks to visit, which is static if the list is dense."""
        return self.limit if self.dense else lax.div(self.count + (self.width - 1), np.int32(self.width))

    @property
    def limit(self) -> int:
        """Returns the largest number of chunks that the buffer can hold."""
        return (self.index.size - WORD) // self.width

    def span(self, start: Any, width: int) -> Array:
        """Returns `width` entries from `start` on, with `NOWHERE` past the end of the list."""
        return only(lax.lt(arange(width), lax.sub(self.count, start)), take(self.index, Span(start, width)))

    def chunk(self, k: Array) -> Array:
        return self.span(lax.mul(k, np.int32(self.width)), self.width)

    def cleared(self) -> Self:
        """Makes an empty list with the same capacity."""
        return self.empty(self.limit * self.width, self.width).replace(dense=self.dense)

    def sparse(self) -> Self:
        """Returns the list with loops that end at its count, for heavy work."""
        return self.replace(dense=False)

    def for_kernels(self) -> Self:
        """Keeps a list dense only if a kernel's idle lanes would cost less than a few waits."""
        return self.sparse() if self.dense and self.index.size > _MOST_IDLE else self

    def resized(self, size: int, width: int) -> Self:
        """Returns the list with another capacity, which must hold its rows, and another chunk width."""
        entries = ceil_divide(size, width) * width + WORD
        return self.replace(index=jnp.pad(self.index[:entries], (0, max(entries - self.index.size, 0))), width=width)

    def _for_folding(self) -> Self:
        return self.replace(width=self.limit * self.width) if self.dense and self.limit else self

    def append(self, rows: Array, keep: Array) -> Self:
        """Appends the rows at which `keep` is true, by stream compaction."""
        if not rows.size:
            return self
        index, count = _compact.bind(self.index, self.count, rows, keep)
        return self.replace(index=index, count=count)

    def fold(self, body: Callable[[Array, T], T], carry: T, needed: Any = True, grain: int = 0) -> T:
        """Runs `carry = body(rows, carry)` for each chunk, or for none if `needed` is false.

        See `count_up` for the `grain`.
        """
        listed = self._for_folding()
        if needed is not True:
            listed = listed.replace(count=jnp.where(needed, listed.count, 0))
        return count_chunks(listed.chunks, lambda k, carry: body(listed.chunk(k), carry), carry, grain)

    def sift(
        self, body: Callable[[Array, T], tuple[T, Array]], carry: T, needed: Any = True, grain: int = 0
    ) -> tuple[T, Self]:
        """Folds and filters in one loop. The body also returns a mask, and the rows that it keeps form a new list."""

        def append(rows: Array, state: tuple[T, Self]) -> tuple[T, Self]:
            carry, keep = body(rows, state[0])
            return carry, state[1].append(rows, used(rows) & keep)

        def mark(k: Array, state: tuple[T, Array]) -> tuple[T, Array]:
            carry, keep = body(rows := self.chunk(k), state[0])
            return carry, put(state[1], Span(k * self.width, self.width), only(keep, rows))

        def collect(k: Array, kept: Self) -> Self:
            rows = take(marked, Span(k * self.width, self.width))
            return kept.append(rows, used(rows))

        if not grain:
            return self.fold(append, (carry, self.cleared()), needed)
        # Threads cannot append to one list, so they mark the rows first.
        chunks = jnp.where(needed, self.chunks, 0)
        carry, marked = count_up(chunks, mark, (carry, scratch(self.index.shape, "int32")), grain)
        return carry, count_up(chunks, collect, self.cleared())

    def filter(self, keep: Callable[[Array], Array], needed: Any = True, grain: int = 0) -> Self:
        """Lists the rows that `keep` accepts. It maps a chunk of row numbers to a mask."""
        return self.sift(lambda rows, _: (None, keep(rows)), None, needed, grain)[1]

    def sort(self, key: Callable[[Array], Array], buckets: int) -> tuple[Self, Array]:
        """Sorts the rows by a stable counting sort, in which each bucket starts a new chunk.

        Rows with the key `NOWHERE` are left out. Returns the rows, with each bucket padded by `NOWHERE`, and the chunk
        at which each bucket ends. The result is not dense.
        """
        listed = self._for_folding()

        def count(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rows = listed.chunk(k)
            keys = only(used(rows), key(rows))
            return put(carry[0], Span(k * listed.width, listed.width), keys), combine("add", carry[1], keys, 1)

        blank = scratch(self.index.shape, "int32"), jnp.zeros(buckets, "int32")
        keys, counts = count_chunks(listed.chunks, count, blank)
        chunks = ceil_divide(counts, self.width)
        ends = lax.cumsum(chunks)

        def place(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            bucket = take(keys, Span(k * listed.width, listed.width))
            cursors, spots = _fetch_and_add.bind(carry[1], bucket)
            return put(carry[0], only(used(bucket), spots), listed.chunk(k)), cursors

        total = ends[-1] * self.width
        index = scratch((self.index.size + buckets * self.width,), "int32", total, NOWHERE)
        placed = listed.replace(count=jnp.where(total > 0, self.count, 0)).chunks
        index, _ = count_chunks(placed, place, (index, (ends - chunks) * self.width))
        return self.replace(index=index, count=total, dense=False), ends
